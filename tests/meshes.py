"""Mesh contexts on every JAX, and the implementations that can run on several CPU devices."""

import contextlib
import warnings

import jax
import pytest

on_a_mesh = pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("te", marks=[pytest.mark.te, pytest.mark.modelled])]
)


@contextlib.contextmanager
def legacy_context(mesh):
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            # JAX 0.12 deprecates this context, which training stacks still use.
            warnings.filterwarnings("ignore", "`with mesh:`", DeprecationWarning)
            stack.enter_context(mesh)
        yield


def modern_context(mesh):
    """`jax.set_mesh`, its forerunner, or before both the only context that there was."""
    setter = getattr(jax, "set_mesh", None) or getattr(jax.sharding, "use_mesh", legacy_context)
    return setter(mesh)


def shard_map(function, **mapping):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, **mapping)
    from jax.experimental.shard_map import shard_map

    # Its check of replication knows neither while loops nor custom partitioning.
    return shard_map(function, check_rep=False, **mapping)
