"""The persistent cache and export, on one device and on several."""

import re

import jax
import numpy as np
import pytest
from jax import export
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks
from harness.checks import Shape
from tests import cases

pytestmark = pytest.mark.thorough

OPERANDS, D_OUTPUT = Shape(batch=2, q_length=8).draw()
ARGUMENTS = OPERANDS, cases.GOOD[0].ids, D_OUTPUT
MESH = Mesh(np.array(jax.devices("cpu")[:2]), ("x",))


def passes(implementation, *, in_shard_map=False):
    attend = checks.attention(implementation, is_causal=True, max_segments_per_seq=3)
    if in_shard_map:
        attend = jax.shard_map(attend, mesh=MESH, in_specs=P("x"), out_specs=P("x"))
    return jax.jit(checks.both_passes(attend, checks.has_backward(implementation)))


def exported(function, arguments):
    targets = set(re.findall(r"@(te_fused_attn\w+)", function.lower(*arguments).as_text()))
    allowed = [export.DisabledSafetyCheck.custom_call(target) for target in targets]
    return export.export(function, disabled_checks=allowed)(*arguments)


def test_on_one_device_it_exports_and_lowers_to_the_same_text_each_time(implementation):
    texts, kept = set(), []
    for _ in range(2):
        jax.clear_caches()
        kept.append(passes(implementation).lower(*ARGUMENTS))
        texts.add(kept[-1].as_text())
    assert len(texts) == 1
    got = exported(passes(implementation), ARGUMENTS).call(*ARGUMENTS)
    checks.assert_right(got, *checks.expected(OPERANDS, D_OUTPUT, ARGUMENTS[1], is_causal=True))


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs the shard_map of JAX 0.6")
def test_inside_a_shard_map_no_address_enters_the_program():
    """JAX's custom partitioning holds the address of a Python object, for raw TE as for us."""
    arguments = jax.device_put(ARGUMENTS, NamedSharding(MESH, P("x")))
    assert "CustomSPMDPartitioning" in passes("te").lower(*arguments).as_text()
    mapped = passes("te", in_shard_map=True)
    assert "CustomSPMDPartitioning" not in exported(mapped, arguments).mlir_module()
    stored = serialize_executable.serialize(mapped.lower(*arguments).compile())
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:2])
    want = checks.expected(OPERANDS, D_OUTPUT, ARGUMENTS[1], is_causal=True)
    checks.assert_right(loaded(*arguments), *want)
