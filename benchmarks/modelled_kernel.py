"""The modelled kernel's time and memory on a CPU, as the batch and the documents grow.

python -m benchmarks.modelled_kernel [RELEASE]
"""

import argparse
import multiprocessing
import resource
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import tables
from te_compat import fused_attention, testing

HEADS, HEAD_SIZE = 8, 64
SHAPES = (1, 2048, 8), (8, 2048, 8), (32, 2048, 8), (8, 2048, 1), (1, 8192, 1)
"""The batch, the length, and the documents in each row."""


def measure(release, batch, length, documents):
    """Seconds for both passes, the bytes that the kernel allocates, and those of the process."""
    testing.install(release)
    ids = np.tile(np.arange(length, dtype=np.int32) * documents // length + 1, (batch, 1))
    noise = np.random.default_rng(0).standard_normal((batch, length, HEADS, HEAD_SIZE), np.float32)
    operands = [jnp.asarray(noise.astype(jnp.bfloat16))] * 3

    def loss(operands, ids):
        options = dict(is_causal=True, max_segments_per_seq=documents, implementation="te")
        return fused_attention(*operands, ids, **options).sum()

    step = jax.jit(jax.grad(loss)).lower(operands, ids).compile()
    start = time.process_time()
    with testing.kernel_calls() as calls:
        jax.block_until_ready(step(operands, ids))
    seconds = time.process_time() - start
    assert [call.backward for call in calls] == [False, True]
    tracemalloc.start()  # It sees NumPy's arrays, and not XLA's buffers.
    jax.block_until_ready(step(operands, ids))
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, tracemalloc.get_traced_memory()[1], peak_kib * 1024


def rows(release):
    for batch, length, documents in SHAPES:
        # A process's peak memory never falls, so each shape gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, *sizes = pool.submit(measure, release, batch, length, documents).result()
        mibs = [tables.figure(size / 2**20) for size in sizes]
        yield f"{batch} x {length:,}", documents, tables.figure(seconds), *mibs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", default=testing.RELEASES[-1])
    header = "Batch x length", "Documents a row", "CPU seconds", "Kernel, MiB", "Process, MiB"
    tables.show(header, rows(parser.parse_args().release))


if __name__ == "__main__":
    main()
