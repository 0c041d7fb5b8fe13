"""Keeping a value through ``jax.checkpoint``, whatever its policy.

TransformerEngine mixes a counter on the host into its dropout mask. A forward pass that is run
again for the backward pass draws another mask, and the gradient is then that of a function that
never ran. So with dropout the forward pass's results are saved, never recomputed.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

_saved_p = Primitive("te_compat_saved")
_saved_p.def_impl(lambda array: array)
_saved_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_saved_p, lambda context, value: [value])
batching.defvectorized(_saved_p)


def _split_for_remat(policy: Any, unknown: Any, instantiated: Any, equation: Any) -> Any:
    """Stage the equation with the first pass alone, which makes its result a residual."""
    if any(unknown):
        return None, equation, [True], [True], []
    return equation, None, [False], [False], []


partial_eval.partial_eval_jaxpr_custom_rules[_saved_p] = _split_for_remat


def saved(array: jax.Array) -> jax.Array:
    return _saved_p.bind(array)
