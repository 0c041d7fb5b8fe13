"""The ``"xla"`` implementation: block-wise attention in plain JAX, with linear memory."""

from functools import partial

import jax
import jax.numpy as jnp

from te_compat._src import recent_keys
from te_compat._src.call import Call, Operands, Options, Results
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.control_flow import if_differentiated
from te_compat._src.mask import KeyRanges, Mask
from te_compat._src.plan import Bound, Plan
from te_compat._src.segments.arrays import materialized
from te_compat._src.xla import blocks, decoding, passes


def plan(call: Call) -> Plan:
    return Plan(Bound(attend, (call.options,)))


def attend(options: Options, operands: Operands, mask: Mask) -> Results:
    if mask.has_neighbouring_queries and (keys := recent_keys.count(mask.band, operands.sizes)):
        operands, mask = recent_keys.cut(operands, mask, keys)
    in_blocks = partial(_in_blocks, options)
    if operands.sizes.is_decoding and operands.seed is None:
        at_once = partial(decoding.attend, options)
        return if_differentiated(at_once, in_blocks)(*meshes.vary_together((operands, mask)))
    return in_blocks(operands, mask)


def _in_blocks(options: Options, operands: Operands, mask: Mask) -> Results:
    batch, q_length, heads, _ = operands.query.shape
    ranges = _within(mask.dense, mask.key_ranges(operands.sizes))
    # A precaution: XLA in JAX 0.6 can fold constant ranges wrongly into loops like ours.
    cut = blocks.cut(operands, mask.dense, jax.tree.map(materialized, ranges))
    output, stats = passes.attend(meshes.vary_together(cut), options)

    def rows(array: jax.Array) -> jax.Array:
        return array.reshape(batch, -1, heads, *array.shape[5:])[:, :q_length]

    fixed = jax.tree.map(rows, jax.lax.stop_gradient(stats))
    lse = fixed.peak + rows(stats.log_total) + (0 if fixed.shift is None else fixed.shift)
    lse = jnp.where(fixed.largest == -jnp.inf, -jnp.inf, lse)
    return Results(
        rows(output).astype(operands.query.dtype),
        lse.astype(jnp.float32) if options.returns_lse else None,
        fixed.largest.max(axis=(0, 1)).astype(jnp.float32) if options.returns_max_logit else None,
    )


def _within(dense: jax.Array | None, ranges: KeyRanges) -> KeyRanges:
    """Narrow each query's range of keys to those that `dense` keeps, so that blocks are skipped."""
    if dense is None or dense.shape[3] == 1:
        return ranges
    kept = KeyRanges.around(dense)
    return ranges._replace(
        first=jnp.maximum(ranges.first, kept.first), stop=jnp.minimum(ranges.stop, kept.stop)
    )
