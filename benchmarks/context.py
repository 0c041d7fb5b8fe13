"""One rank's time and memory under each strategy of context parallelism, over one GPU's.

Rank 0 runs and XLA mocks the others, so the times leave out communication.
"""

import argparse
import contextlib
import os
import re
import warnings
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import side_by_side, tables, workloads
from benchmarks.side_by_side import Program
from benchmarks.workloads import Shape
from harness import checks, raw_te
from te_compat import ContextParallel, segment_descriptor

ROW = Shape(batch=1, length=32_768, heads=32, kv_heads=8, documents=56, spare_slots=8)
STRATEGIES = "all_to_all", "ring", "all_gather"
RUNS = [
    *((ROW._replace(documents=n, spare_slots=64 - n), 8) for n in (56, 9, 1)),
    (ROW, 64),
    (ROW._replace(length=327_680, documents=560, spare_slots=80), 8),
]


def moves_no_integers(executable):
    """A mocked collective returns rubbish, and rubbish lengths would crash the kernel."""
    collective = r"[su]\d+\[[^=]* (all-\w+|all-to-all|collective-permute|reduce-scatter)(-start)?\("
    return not re.search(collective, executable.as_text())


def tes_ring(shape, mesh):
    def attend(operands, ids):
        ring = raw_te.module().CPStrategy.RING
        described = segment_descriptor(ids, context_parallel=ContextParallel("x", mesh.size))
        return raw_te.fused_attn(
            *(operands, described, shape.limit),
            context_parallel_strategy=ring,
            context_parallel_causal_load_balanced=True,
            context_parallel_axis="x",
        )

    return attend


def programs(shape, ranks, with_tes_ring):
    os.environ["XLA_FLAGS"] = "--xla_gpu_shard_autotuning=false"  # Or it waits for other ranks.
    jax.config.update("jax_mock_gpu_topology", f"1x{ranks}x1")
    mesh = Mesh(np.array(jax.devices()), ("x",))
    options = dict(is_causal=True, max_segments_per_seq=shape.limit)
    ids = workloads.pack(shape).ids
    tokens, whole = NamedSharding(mesh, P(None, "x")), NamedSharding(mesh, P())

    def specified(tokens, whole):
        operands, d_output = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=tokens),
            workloads.specify(shape),
        )
        return operands, jax.ShapeDtypeStruct(ids.shape, ids.dtype, sharding=whole), d_output

    def on_one_gpu():
        operands, d_output = workloads.draw(shape)
        return operands, jax.device_put(ids), d_output

    def on_ranks():
        operands, d_output = workloads.draw(shape._replace(length=shape.length // ranks))
        return jax.tree.map(
            lambda x, own: jax.make_array_from_single_device_arrays(x.shape, x.sharding, [own]),
            specified(tokens, whole),
            (operands, jax.device_put(ids), d_output),
        )

    def split(attend, is_safe=moves_no_integers):
        shapes = specified(tokens, whole)
        return Program(attend, on_ranks, shapes, is_safe, jit_options={"out_shardings": tokens})

    found = {"one": Program(checks.attention("te", **options), on_one_gpu, specified(None, None))}
    for strategy in STRATEGIES:
        parallel = ContextParallel("x", ranks, strategy=strategy)
        found[strategy] = split(checks.attention("te", context_parallel=parallel, **options))
    if with_tes_ring:  # It passes lengths round the ring, so it is compiled and never run.
        found["TE's ring"] = split(tes_ring(shape, mesh), is_safe=lambda _: False)
        found["TE's ring"].context = partial(_tes_context, mesh)
    return found


@contextlib.contextmanager
def _tes_context(mesh):
    with warnings.catch_warnings(action="ignore"), mesh, raw_te.guard(cp_resource="x"):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    groups = {run: partial(programs, *run, with_tes_ring=run == RUNS[0]) for run in RUNS}
    rows = (
        (
            *(shape, 1 if name == "one" else ranks, name, tables.ms(result)),
            tables.time_over(result, results["one"]),
            *(tables.scratch_mib(result), f"{result.compile_seconds:.0f}"),
        )
        for (shape, ranks), results in side_by_side.race(groups, parser.parse_args().rounds)
        for name, result in results.items()
    )
    tables.show(("Shape", "Ranks", "Strategy", "ms", "Over one GPU", "MiB", "Compiling, s"), rows)


if __name__ == "__main__":
    main()
