"""Keeping a value through ``jax.checkpoint``, whatever its policy.

This writes to JAX's internal tables, so it happens on first use and not on import.
"""

import functools
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from te_compat._src.jax_ext.versions import find


def _split_for_remat(policy: Any, unknown: Any, instantiated: Any, equation: Any) -> Any:
    """Stage the equation with the first pass alone, which makes its result a residual."""
    if any(unknown):
        return None, equation, [True], [True], []
    return equation, None, [False], [False], []


def _split_for_remat3(trace: Any, array: jax.Array) -> Any:
    """With ``jax_remat3``: the second pass ignores its own value, and takes that of the first."""
    array = _saved(array)  # An outer remat may split the first pass again.
    if jax.__version_info__ < (0, 12):
        return array, lambda _: array
    return array, array, lambda kept, _: kept


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir, partial_eval

    primitive = Primitive("te_compat_saved")
    primitive.def_impl(lambda array: array)
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, lambda context, value: [value])
    batching.defvectorized(primitive)
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _split_for_remat
    if (rules := find("jax._src.interpreters.remat:rules")) is not None:
        rules[primitive] = _split_for_remat3
    return primitive


def mark(arrays: Any, name: str, *, always_save: bool) -> Any:
    """`arrays`, under a name that remat policies can save them by."""
    arrays = jax.tree.map(lambda array: checkpoint_name(array, name), arrays)
    return jax.tree.map(_saved, arrays) if always_save else arrays


def _saved(array: jax.Array) -> jax.Array:
    """`array`, which remat will keep from the forward pass and never compute again."""
    return _primitive().bind(array)
