"""The ways to compute packed causal attention in JAX.

Each takes a shape and returns ``attend(operands, segments)`` with its segments. Whatever is made
of those is made inside the ``jit``. Peers get the form and the limits that suit them best.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.workloads import HEAD_SIZE, pack
from harness import checks, raw_te
from te_compat import segment_descriptor
from te_compat.flax import DotProductAttention

LONGEST_DENSE_ROW = 32_768


class Contender(NamedTuple):
    make: Callable
    packed: bool = True
    """If not, it treats each row as one document, and is checked as such."""
    deterministic: bool = False
    """It is compiled with the settings that fix the order of the backward pass's sums."""
    shares_plans: bool = False
    """TransformerEngine builds cuDNN's plans once for all that have this set."""


class CannotRun(Exception):
    """Says why, in a few words."""


def _ours(shape, ids, limit, implementation="te"):
    options = dict(is_causal=True, local_window_size=shape.window, max_segments_per_seq=limit)
    return checks.attention(implementation, **options), ids


def with_limit(shape, implementation="te"):
    return _ours(shape, pack(shape).ids, shape.limit, implementation)


def without_limit(shape):
    return _ours(shape, pack(shape).ids, None)


def unpacked(shape):
    return _ours(shape, None, None)


def _described(call, describe, shape, fields):
    return lambda x, fields: call(x, describe(**fields), shape.limit, window=shape.window), fields


def from_ids(call, describe, shape):
    rows = pack(shape)
    return _described(call, describe, shape, dict(segment_ids=rows.ids, segment_pos=rows.positions))


def te_from_lengths(shape):
    rows, describe = pack(shape), partial(raw_te.make_descriptor, "from_seqlens_and_offsets")
    fields = dict(seqlens=rows.lengths, seq_offsets=rows.offsets)
    return _described(raw_te.fused_attn, describe, shape, fields)


def jax_packed(shape):
    """JAX's own cuDNN call. Only its private module takes offsets."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    def attend(x, segments):
        lengths, offsets = segments
        return dot_product_attention(
            *(x["query"], x["key"], x["value"]),
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=HEAD_SIZE**-0.5,
            mask_type=MaskType.PADDING_CAUSAL,
            sliding_window_length=shape.window and shape.window[0] + 1,
        )

    rows = pack(shape)
    return attend, (np.where(rows.lengths > 0, rows.lengths, -1), rows.offsets)


def dense_mask(shape):
    if shape.length > LONGEST_DENSE_ROW:
        raise CannotRun(f"mask of {shape.batch * shape.length**2 * 2 / 2**30:.0f} GiB")

    def attend(x, ids):
        return jax.nn.dot_product_attention(
            **x,
            mask=ids[:, None, :, None] == ids[:, None, None, :],
            is_causal=True,
            local_window_size=shape.window,
            implementation="cudnn",
        )

    return attend, pack(shape).ids


def tokamax(shape):
    """Its Hopper kernel, told each query's first key. Its public function takes a dense mask."""
    from tokamax._src.ops.attention.base import Mask
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

    def attend(x, first_key):
        mask = Mask(k_start=first_key[:, None], is_causal=True)
        return PallasMosaicGpuFlashAttention()(x["query"], x["key"], x["value"], mask=mask)

    behind = np.minimum(pack(shape).positions, shape.window[0] if shape.window else shape.length)
    return attend, np.arange(shape.length, dtype=np.int32) - behind


def flash_attn_jax(shape):
    """FlashAttention 2. It is told the longest document, which must be known when it compiles."""
    from flash_attn_jax import flash_mha_varlen

    lengths = pack(shape).lengths
    longest = int(lengths.max())

    def attend(x, edges):
        return flash_mha_varlen(
            *(x[name].reshape(-1, *x[name].shape[2:]) for name in ("query", "key", "value")),
            edges,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            is_causal=True,
            window_size=shape.window or (-1, -1),
        ).reshape(x["query"].shape)

    return attend, np.append(0, lengths[lengths > 0].cumsum()).astype(np.int32)


def _given_ids(call, describe):
    return Contender(partial(from_ids, call, describe), shares_plans=True)


_tes_descriptor = partial(raw_te.make_descriptor, "from_segment_ids_and_pos")
_our_layer = partial(raw_te.flax_layer, layer=DotProductAttention)
CONTENDERS = {
    "te_compat": Contender(with_limit, shares_plans=True),
    "no limit": Contender(without_limit),
    "unpacked": Contender(unpacked, packed=False),
    "deterministic": Contender(with_limit, deterministic=True),
    "unpacked, deterministic": Contender(unpacked, packed=False, deterministic=True),
    "xla, deterministic": Contender(partial(with_limit, implementation="xla"), deterministic=True),
    "TE ids": _given_ids(raw_te.fused_attn, _tes_descriptor),
    "TE lengths": Contender(te_from_lengths, shares_plans=True),
    "JAX packed": Contender(jax_packed),
    "dense mask": Contender(dense_mask),
    "tokamax": Contender(tokamax),
    "flash-attn-jax": Contender(flash_attn_jax),
    "layer": _given_ids(_our_layer, _tes_descriptor),
    "mended layer": _given_ids(_our_layer, segment_descriptor),
    "TE layer": _given_ids(raw_te.flax_layer, _tes_descriptor),
    "mended TE layer": _given_ids(raw_te.flax_layer, segment_descriptor),
}
