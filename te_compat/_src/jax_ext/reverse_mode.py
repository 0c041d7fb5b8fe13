"""A clear error for forward-mode differentiation, which a ``custom_vjp`` does not have.

The tangents pass through a primitive that can be transposed but not run. Reverse mode only
transposes it. Forward mode runs it, just before it would meet JAX's own error.
"""

import functools
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp

from te_compat.errors import UnsupportedError

Tree = TypeVar("Tree")


class _ForwardModeError(UnsupportedError, TypeError):
    """Also a TypeError, as JAX's own error is."""


def _refuse(*_: Any) -> NoReturn:
    raise _ForwardModeError(
        feature="forward-mode differentiation",
        needs="reverse mode, the only one that fused attention has",
        found="jax.jvp, jax.jacfwd or jax.linearize",
        mend="Use jax.grad, jax.vjp or jax.jacrev; or call jax.nn.dot_product_attention here.",
    )


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def transpose(cotangents: list[Any], *tangents: Any) -> list[Any]:
        pairs = zip(cotangents, tangents, strict=True)
        return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]

    primitive = Primitive("te_compat_reverse_mode_only")
    primitive.multiple_results = True
    primitive.def_impl(_refuse)
    primitive.def_abstract_eval(lambda *avals: avals)
    mlir.register_lowering(primitive, _refuse)
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = lambda arrays, axes: (primitive.bind(*arrays), axes)
    return primitive


@jax.custom_jvp
def _identity(arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays


@functools.partial(_identity.defjvp, symbolic_zeros=True)
def _identity_jvp(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[Any]]:
    zero = jax.custom_derivatives.SymbolicZero
    moving = [tangent for tangent in tangents[0] if not isinstance(tangent, zero)]
    guarded = iter(_primitive().bind(*moving) if moving else ())
    return primals[0], [x if isinstance(x, zero) else next(guarded) for x in tangents[0]]


def reverse_mode_only(tree: Tree) -> Tree:
    """The arrays of `tree` as they are."""
    leaves, structure = jax.tree.flatten(tree)
    floats = [at for at, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    for at, array in zip(floats, _identity([leaves[at] for at in floats]), strict=True):
        leaves[at] = array
    return jax.tree.unflatten(structure, leaves)
