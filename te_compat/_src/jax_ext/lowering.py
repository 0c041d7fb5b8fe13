"""Running Python when a program is lowered, which is when its platform and shards are known."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

Hook = Callable[[Sequence[str]], None]
"""Takes the platforms that the program is lowered for."""


def _lower(context: Any, value: Any, *, hook: Hook) -> list[Any]:
    hook(context.module_context.platforms)
    return [value]


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    primitive = Primitive("te_compat_on_lowering")
    primitive.def_impl(lambda array, hook: array)
    primitive.def_abstract_eval(lambda aval, hook: aval)
    mlir.register_lowering(primitive, _lower)
    batching.defvectorized(primitive)
    return primitive


def with_hook(integers: Any, hook: Hook) -> jax.Array:
    """`integers` as they are. If a program that uses them is lowered, `hook` is called."""
    return _primitive().bind(jax.numpy.asarray(integers), hook=hook)
