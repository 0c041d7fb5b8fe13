"""Marks for tests that some stacks cannot run. They go by version, so where a stack should have
what a test needs and lacks it, the test fails."""

import jax
import pytest

from harness import gaps
from harness.environment import current


def jax_from(*version, feature):
    needed = ".".join(map(str, version))
    return pytest.mark.skipif(
        jax.__version_info__ < version, reason=f"{feature} needs JAX {needed}"
    )


def te_from(release, feature):
    is_older = current.kernel != "none" and current.before(release)
    return pytest.mark.skipif(is_older, reason=f"{feature} needs TransformerEngine {release}")


explicit_axes = jax_from(0, 6, feature="an explicit mesh axis")
some_axes = jax_from(0, 6, feature="a shard_map over some axes")
nested_shard_map = jax_from(0, 7, feature="a shard_map inside another")
symbolic_tangents = jax_from(0, 6, feature="a custom_vjp that keeps no tangents of zeros")
remat3 = jax_from(0, 11, feature="jax_remat3")
nnx_is_causal = jax_from(0, 11, feature="an NNX that passes is_causal")
descriptor = te_from("2.1", "SequenceDescriptor")
backward = pytest.mark.skipif(
    current.kernel != "none" and bool(gaps.gaps_of("te", "backward")),
    reason="this release has no backward pass with this cuDNN",
)
# TE's layer and sinks constrain arrays by axis names that TE has itself deprecated.
own_axis_names = pytest.mark.filterwarnings(
    "ignore:TransformerEngine logical axes:DeprecationWarning"
)
