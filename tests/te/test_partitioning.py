"""Working out a mesh from where the query lies, and passes that are cut differently."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat._src.jax_ext import placement
from te_compat._src.te import bindings as kernel
from tests.meshes import legacy_context, modern_context


@pytest.mark.parametrize("shape", [(2, 2, 2), (4, 1, 2), (2, 3, 1), (3, 2, 1), (1, 1, 7)])
def test_the_mesh_says_what_the_sharding_says(shape):
    count = np.prod(shape)
    mesh = Mesh(np.array(jax.devices("cpu")[:count][::-1]).reshape(shape), tuple("xyz"))
    for order in itertools.permutations("xyz"):
        for places in itertools.product(range(3), repeat=3):  # Place 2 leaves that axis unused.
            spec = [tuple(a for a, p in zip(order, places, strict=True) if p == n) for n in (0, 1)]
            given = NamedSharding(mesh, P(*(names or None for names in spec)))
            found, cuts = placement.mesh_from_sharding(given, 2)
            assert list(found.devices.flat) == list(mesh.devices.flat)
            same = NamedSharding(found, P(*(names or None for names in cuts)))
            assert same.is_equivalent_to(given, 2), spec


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.parametrize("dropout_rate", [0.0, 0.5])
@pytest.mark.thorough
def test_a_backward_pass_on_other_shards_is_right_or_nan(dropout_rate):
    operands, d_output = Shape(batch=2, q_length=8, heads=2, qk_dim=8).draw()
    ids = np.int32([[1, 1, 1, 2, 2, 2, 3, 3]] * 2)
    options = dict(dropout_rate=dropout_rate, dropout_key=jax.random.key(0), max_segments_per_seq=3)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("x",))
    attend = checks.attention("te", **options)
    sharded = jax.device_put(operands, NamedSharding(mesh, P(None, None, "x")))
    output, pull_back = jax.vjp(lambda operands: attend(operands, ids), sharded)
    pull_back = jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, P("x") if x.shape[:1] == (2,) else P())),
        pull_back,
    )
    got = {"output": output, **pull_back(d_output)[0]}
    if dropout_rate or current.before("1.13"):
        assert np.isnan(checks.as_float(got["value"])).all()
    else:
        checks.assert_right(got, *checks.expected(operands, d_output, ids))


@pytest.mark.te
@pytest.mark.parametrize("context", [legacy_context, modern_context])
def test_te_sees_no_mesh_to_constrain_a_shard_by(context):
    with context(Mesh(np.array(jax.devices()[:1]), ("x",))), kernel.neutral_context():
        assert not raw_te.module("sharding").get_all_mesh_axes()
