"""Running a function in `kernel.neutral_context`, when it is traced and again when it is lowered.

TransformerEngine does most of its tracing inside its lowering rules, long after a ``with`` block
around the call has ended. Only a primitive's own lowering rule can hold a context there.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from te_compat._src.te import bindings as kernel
from te_compat._src.te.bindings import Arrays

_isolated_p = Primitive("te_compat_isolated")
_isolated_p.multiple_results = True


def isolated(function: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
    """``function(arrays)``. It sees bare shapes and dtypes, with no mesh or varying axes."""
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    with kernel.neutral_context():
        program, results = jax.make_jaxpr(function, return_shape=True)(shapes)
    flat = _isolated_p.bind(*jax.tree.leaves(arrays), program=program)
    return dict(jax.tree.unflatten(jax.tree.structure(results), flat))


@_isolated_p.def_abstract_eval
def _abstract_eval(*avals: Any, program: Any) -> list[Any]:
    # Under shard_map the results vary as the operands do, and those all vary alike.
    return [
        avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False) for x in program.out_avals
    ]


@_isolated_p.def_impl
def _run(*arrays: Any, program: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *arrays: _isolated_p.bind(*arrays, program=program))(*arrays)


def _lower(context: Any, *values: Any, program: Any) -> Any:
    context = context.replace(avals_in=program.in_avals, avals_out=program.out_avals)
    with kernel.neutral_context():
        return mlir.lower_fun(jaxpr_as_fun(program), multiple_results=True)(context, *values)


mlir.register_lowering(_isolated_p, _lower)
