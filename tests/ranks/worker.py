"""One of several JAX processes that real NCCL joins. Run as ``worker RANK COUNT PORT``.

It prints the name of each case in which its own shards of the results match the oracle.
"""

import faulthandler
import os
import sys
import traceback

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks
from harness.checks import Shape
from te_compat import ContextParallel
from tests.meshes import modern_context

SHAPE = Shape(batch=4, q_length=256, heads=4, kv_heads=2, extras={"sinks": (4,)})
TOKENS = P(None, "x")
CASES = {
    "batch": (P("x"), None),
    "heads": (P(None, None, "x"), None),
    "explicit mesh": (P("x"), None),
    "ring": (TOKENS, dict(strategy="ring")),
    "all-gather": (TOKENS, dict(strategy="all_gather", stripe_size=2)),
    "all-to-all": (TOKENS, dict(strategy="all_to_all")),
}


def check(name):
    spec, fields = CASES[name]
    kind = jax.sharding.AxisType["Explicit" if name == "explicit mesh" else "Auto"]
    mesh = Mesh(np.array(jax.devices()), ("x",), axis_types=(kind,))
    parallel = fields and ContextParallel("x", mesh.size, **fields)
    options = dict(is_causal=True, max_segments_per_seq=4, local_window_size=(90, 0))
    operands, d_output = SHAPE.draw()
    ids = checks.random_ids(np.random.default_rng(1), SHAPE, 4)
    want, _ = checks.expected(operands, d_output, ids, **options)

    def ordered(array):
        return parallel.reorder(array) if parallel and array.ndim == 4 else array

    def placed(array):
        fits = array.ndim == 4 and array.shape[len(spec) - 1] % mesh.size == 0
        sharding = NamedSharding(mesh, spec if fits else P())
        return jax.make_array_from_callback(array.shape, sharding, ordered(array).__getitem__)

    arguments = jax.tree.map(placed, (operands, ids, d_output))
    with modern_context(mesh):
        passes = checks.both_passes(checks.attention("te", context_parallel=parallel, **options))
        got = checks.compiled("te", passes, *arguments)(*arguments)
    shards = {key: array.addressable_shards[0] for key, array in got.items()}
    assert shards["output"].data.size * mesh.size == d_output.size, "the output is not sharded"
    # Rounding is judged by the whole array. A shard may be one head's gradient of its sink, which
    # is a sum that can cancel. So the shard goes into a copy of the right result.
    want = {key: ordered(want[key]) for key in shards}
    filled = {key: want[key].astype(got[key].dtype) for key in shards}
    for key, shard in shards.items():
        filled[key][shard.index] = shard.data
    checks.assert_right(filled, want)


def main(rank, count, port):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        *(address, count, rank),
        local_device_ids=[0],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    for name in CASES:
        check(name)
        print(f"right: {name}", flush=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, repeat=True)  # If ranks hang, their logs show where.
    try:
        main(*map(int, sys.argv[1:]))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # At a normal exit JAX waits for the other ranks, which wait for this one.
