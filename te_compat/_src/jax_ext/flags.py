"""Shielding our own code from the debugging flags that a caller sets for theirs."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_flags() -> Iterator[None]:
    """JAX's defaults for promotion, transfers and jit, in this thread. Also a decorator.

    JAX calls gradient, vmap and partitioning rules after the call has returned, so each of those
    needs this as well.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
    ):
        yield
