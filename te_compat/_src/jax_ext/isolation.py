"""Running a function inside a context manager, both when it is traced and when it is lowered.

TransformerEngine does most of its tracing inside its lowering rules, long after a ``with`` block
around the call has ended. Only a primitive's own lowering rule can hold a context there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

In = TypeVar("In")
Out = TypeVar("Out")
Context = Callable[[], AbstractContextManager[Any]]

_isolated_p = Primitive("te_compat_isolated")
_isolated_p.multiple_results = True


def isolated(context: Context, function: Callable[[In], Out], arrays: In) -> Out:
    """``function(arrays)`` inside ``context()``. It sees shapes and dtypes, but no sharding."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    with context():
        program, results = jax.make_jaxpr(function, return_shape=True)(shapes)
    flat = _isolated_p.bind(*jax.tree.leaves(arrays), program=program, context=context)
    return jax.tree.unflatten(jax.tree.structure(results), flat)


@_isolated_p.def_abstract_eval
def _abstract_eval(*avals: Any, program: Any, context: Context) -> list[Any]:
    # Under shard_map the results vary as the operands do, and those all vary alike.
    return [
        avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False) for x in program.out_avals
    ]


@_isolated_p.def_impl
def _run(*arrays: Any, program: Any, context: Context) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *arrays: _isolated_p.bind(*arrays, program=program, context=context))(
            *arrays
        )


def _lower(rule: Any, *values: Any, program: Any, context: Context) -> Any:
    rule = rule.replace(avals_in=program.in_avals, avals_out=program.out_avals)
    with context():
        return mlir.lower_fun(jaxpr_as_fun(program), multiple_results=True)(rule, *values)


mlir.register_lowering(_isolated_p, _lower)
