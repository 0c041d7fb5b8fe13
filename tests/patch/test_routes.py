"""A traced mask picks its route on the device: by lengths, by documents or as a mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks
from te_compat._src.layers import dense_masks
from tests import needs
from tests.context import make_mesh
from tests.meshes import modern_context, shard_map
from tests.patch import calls
from tests.patch.calls import D_OUTPUT, OPERANDS, PACKED, PADDED, WHOLE, hidden
from tests.test_transformations import assert_dropped, dropout_problem, scanned, use_remat3

pytestmark = [pytest.mark.te, pytest.mark.thorough, pytest.mark.usefixtures("te"), needs.backward]
MASKS = [hidden(ids, is_causal=True) for ids in (PADDED, PACKED, WHOLE)]
MASKS[2][1, 0, 60:, 20] = True
BY_NAME = jax.checkpoint_policies.save_only_these_names("context")


@pytest.fixture(params=["as a bias", "on xla"])
def dense_route(request, monkeypatch):
    if request.param == "on xla":
        monkeypatch.setattr(dense_masks, "_MOST_LOGITS", 0)
    return request.param


def check_each_route(attend, place=lambda arrays: arrays):
    passes = jax.jit(checks.both_passes(attend))
    for mask in MASKS:
        got = passes(*place((OPERANDS, mask, D_OUTPUT)))
        checks.assert_right(got, *checks.expected(OPERANDS, D_OUTPUT, WHOLE, mask=~mask))


@pytest.mark.usefixtures("dense_route")
def test_each_route_is_right_in_scanned_layers_under_remat():
    check_each_route(scanned(jax.checkpoint(calls.fused_attn, policy=BY_NAME)))


@pytest.mark.modelled
@pytest.mark.usefixtures("dense_route")
@pytest.mark.parametrize(
    "axes", ["auto", "manual", pytest.param("explicit", marks=needs.explicit_axes)]
)
def test_each_route_is_right_on_a_mesh(axes):
    types = dict(axis_types=(jax.sharding.AxisType.Explicit,) * 2) if axes == "explicit" else {}
    mesh, attend = make_mesh(1, **types), calls.fused_attn
    if axes == "manual":
        attend = shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with modern_context(mesh):
        check_each_route(attend, partial(jax.device_put, device=NamedSharding(mesh, P("data"))))


@pytest.mark.parametrize("remat", ["remat", pytest.param("remat3", marks=needs.remat3)])
def test_each_route_draws_one_dropout_mask(remat, request):
    if remat == "remat3":
        use_remat3(request)
    operands, d_output = dropout_problem(length=128)
    attend = partial(calls.fused_attn, seed=jnp.uint32([1, 2]), dropout_probability=0.25)
    passes = jax.jit(checks.both_passes(scanned(jax.checkpoint(attend))))
    for mask in MASKS:
        assert_dropped(passes(operands, mask, d_output), d_output, ~mask[:, 0], 0.25)


@pytest.mark.parametrize("rate", [0.0, pytest.param(0.25, marks=needs.symbolic_tangents)])
def test_the_backward_pass_keeps_no_second_copy(dense_route, rate):
    """The dense kernel's own output is the one large array that a route adds."""

    attend = partial(calls.fused_attn, seed=np.uint32([1, 2]), dropout_probability=rate)

    def residuals(operands, mask):
        output, pull_back = jax.vjp(lambda x: attend(x, mask), operands)
        return output, jax.tree.leaves(pull_back)

    program = jax.make_jaxpr(residuals)(OPERANDS, MASKS[0].astype(np.uint8)).jaxpr
    added = set(map(id, program.outvars[1:])) - set(map(id, [*program.invars, program.outvars[0]]))
    kept = [x.aval for x in program.outvars if id(x) in added and x.aval.dtype != jax.dtypes.float0]
    large = [x for x in kept if x.size >= MASKS[0].size]
    assert len(large) == (dense_route == "as a bias"), large
