"""In 2.4 the layers box their parameters with the axis names, and drop ``params_axes``."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import BoundCall, Effect, Recorder
from te_compat._src.audit.rules.base import Case, Rule

_BOXES = releases.starting_at("2.4")
_AXES_OF_PARAMETERS = "kernel_", "bias_", "scale_", "ln_bias_", "embedding_"


class BoxedParameters(Rule):
    id = "boxed-parameters"
    severity = "silent"

    def behaviour(self, run: Recorder, call: BoundCall) -> Effect | None:
        if call.key not in keys.LAYERS_WITH_PARAMETERS:
            return None
        # Axes such as input_axes are for activations, and are not stored.
        names_axes = any(x.startswith(_AXES_OF_PARAMETERS) and "axes" in x for x in call.enabled)
        doubt = "" if names_axes else "that matters only to code that reads the variables"
        return Effect("boxed" if run.release.is_among(_BOXES) else "plain", doubt)

    def message(self, case: Case) -> str:
        return (
            f"{case.name} boxes its parameters in LogicallyPartitioned and makes no params_axes "
            "collection, so sharding that is read from that collection is lost"
        )

    def suggestion(self, case: Case) -> str:
        return (
            "Read the axes with flax.linen.get_partition_spec(variables), and the plain arrays "
            "with flax.linen.unbox(variables)."
        )
