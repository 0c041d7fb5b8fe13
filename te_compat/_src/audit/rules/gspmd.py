"""From 2.14 the rules for JAX's old partitioner, GSPMD, warn; beyond JAX 0.9.1 they are absent.

See ``register_primitive`` in ``transformer_engine/jax/cpp_extensions/base.py``.
"""

from te_compat._src.audit.api import releases
from te_compat._src.audit.files.source import Site
from te_compat._src.audit.interpreter.trace import USES_TE, Recorder
from te_compat._src.audit.interpreter.values import Constant, Value
from te_compat._src.audit.rules.base import Case, Rule

_WARNS = releases.starting_at("2.14")
_OFF = {"false", "f", "no", "n", "off", "0"}


class Gspmd(Rule):
    id = "gspmd"
    severity = "deprecated"
    only_beside = USES_TE

    def on_setting(self, run: Recorder, site: Site, name: str, value: Value) -> None:
        if name.lower() != "jax_use_shardy_partitioner":
            return
        if isinstance(value, Constant) and str(value.value).lower() not in _OFF:
            return
        run.passes(site)
        if run.release.is_among(_WARNS):
            doubt = "" if isinstance(value, Constant) else "Shardy may be on here"
            run.note(site, self.id, f"${name}", doubt=doubt)

    def message(self, case: Case) -> str:
        return (
            f"turning {case.name} off selects TransformerEngine's GSPMD rules, which are "
            "deprecated, and which it does not register at all beyond JAX 0.9.1"
        )

    def suggestion(self, case: Case) -> str:
        return "Leave Shardy on."
