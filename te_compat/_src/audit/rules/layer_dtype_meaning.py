"""In 2.1 a layer's ``dtype`` turns from the type of its output into that of its parameters."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import BoundCall, Effect, Recorder
from te_compat._src.audit.rules.base import Case, Rule
from te_compat._src.audit.rules.layer_dtype_omitted import has_float32

_OF_PARAMETERS = releases.starting_at("2.1")
_LAYERS = keys.LAYERS_WITH_PARAMETERS - {"jax.flax.transformer:RelativePositionBiases"}


class LayerDtypeMeaning(Rule):
    id = "layer-dtype-meaning"
    severity = "silent"

    def behaviour(self, run: Recorder, call: BoundCall) -> Effect | None:
        if call.key not in _LAYERS:
            return None
        is_plain = "dtype" in call.enabled and not has_float32(call)
        doubt = "" if is_plain else "with float32 for both dtype and input, nothing changes"
        return Effect("parameters" if run.release.is_among(_OF_PARAMETERS) else "output", doubt)

    def message(self, case: Case) -> str:
        return (
            f"{case.name} computes in the type of its input, no longer in dtype, and stores its "
            "parameters in dtype, no longer in float32"
        )

    def suggestion(self, case: Case) -> str:
        return "From 2.1 on, cast the input to the old dtype, and leave dtype at float32."
