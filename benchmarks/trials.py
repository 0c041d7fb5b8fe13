"""What a trial adds to tracing a call: once on a machine, and then in each later process."""

import os
import tempfile
import time
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import tables
from te_compat import fused_attention
from te_compat._src.te import planner
from te_compat._src.te.trials import verdicts

CALLS = {
    "Packed, 32/8 heads of 128": {},
    "Packed, 8/4 heads of 256": dict(heads=8, kv_heads=4, size=256),
    "A window and sinks, 64/8 heads of 64": dict(
        heads=64, size=64, sinks=[0.0] * 64, local_window_size=(128, 0)
    ),
    "Dropout": dict(dropout_rate=0.1),
    "Unpacked": dict(packed=False),
    "One query": dict(packed=False, queries=1, is_causal=False),
}


def seconds_in_trials(heads=32, kv_heads=8, size=128, packed=True, queries=8192, **options):
    """While one call is traced."""
    query = jax.ShapeDtypeStruct((4, queries, heads, size), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((4, 8192, kv_heads, size), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((4, 8192), jnp.int32) if packed else None
    options = dict(is_causal=True, max_segments_per_seq=16, implementation="te") | options
    spent, failures = [], planner._failures

    def timed(kernel):
        start = time.perf_counter()
        found = failures(kernel)
        spent.append(time.perf_counter() - start)
        return found

    def attend(query, key, ids):
        return fused_attention(query, key, key, ids, dropout_key=jax.random.key(0), **options)

    with mock.patch.object(planner, "_failures", timed):
        jax.eval_shape(attend, query, key, ids)
    return sum(spent)


def main():
    rows = []
    jax.block_until_ready(jnp.ones(8) + 1)  # Any program pays for starting the GPU.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TE_COMPAT_VERIFY="1", TE_COMPAT_CACHE_DIR=cache)
        for name, call in CALLS.items():
            first = seconds_in_trials(**call)
            verdicts.known.clear()
            verdicts._libraries.cache_clear()
            stored, known = (1e3 * seconds_in_trials(**call) for _ in range(2))
            rows.append((name, f"{first:.1f}", f"{stored:.1f}", f"{known:.2f}"))
    tables.show(("Call", "The trial, s", "From the disk, ms", "From memory, ms"), rows)


if __name__ == "__main__":
    main()
