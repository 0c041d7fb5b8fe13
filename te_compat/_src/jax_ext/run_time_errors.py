"""Raising a Python exception from a compiled program.

The host callback stands in a branch that is not taken until then. JAX sees no side effect in it,
and drops it if its result is unused. XLA sees one, so that it stays even if the operation that
takes the result ignores it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

Complain = Callable[[Sequence[np.ndarray]], Any]


def raise_if(bad: jax.Array, complain: Complain, rows: Sequence[Any]) -> jax.Array:
    """If any row is `bad`, call ``complain(rows)`` on the host. Use the result, which is False.

    Under ``vmap``, the rows of all examples are joined.
    """

    @custom_vmap
    def check(bad: jax.Array, rows: list[jax.Array]) -> jax.Array:
        flag = bad.any()
        return jax.lax.cond(
            flag, lambda: _primitive().bind(flag, *rows, complain=complain), lambda: flag
        )

    @check.def_vmap
    def check_all(size: int, batched: Any, *arrays: Any) -> tuple[jax.Array, bool]:
        def joined(array: jax.Array, is_mapped: bool) -> jax.Array:
            array = array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
            return array.reshape(-1, *array.shape[2:])

        return check(*jax.tree.map(joined, list(arrays), list(batched))), False

    return check(bad, [jax.lax.stop_gradient(jnp.asarray(array)) for array in rows])


def _call(flag: Any, *rows: Any, complain: Complain) -> Any:
    complain([np.asarray(array) for array in rows])
    return flag


def _lower(context: Any, *values: Any, complain: Complain) -> Any:
    """``jax.pure_callback`` would run on the first device alone, and the others would wait for it
    for ever. A callback without a sharding runs on each."""
    from jax.interpreters import mlir

    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *arrays: (np.asarray(_call(*arrays, complain=complain)),),
        None,
        list(values),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
    )

    def with_side_effect(flag: jax.Array) -> jax.Array:
        jax.debug.callback(lambda _: None, flag)
        return flag

    of_one_value = context.replace(avals_in=context.avals_out)
    return mlir.lower_fun(with_side_effect, multiple_results=False)(of_one_value, *results)


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    primitive = Primitive("te_compat_raise")
    primitive.def_impl(_call)
    primitive.def_abstract_eval(lambda flag, *_, complain: flag)
    mlir.register_lowering(primitive, _lower)
    return primitive
