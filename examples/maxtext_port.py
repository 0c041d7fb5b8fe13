"""MaxText's `attention=cudnn_flash_te`, on te_compat. docs/maxtext.md says how to use it.

Call `apply()` before MaxText trains, or run this file in place of its trainer, with the same
arguments. To port a fork for good, move this file's functions into its source.
"""

import functools

import jax.numpy as jnp
from flax import nnx
from maxtext.common.common_types import (
    DECODING_ACTIVE_SEQUENCE_INDICATOR,
    MODEL_MODE_AUTOREGRESSIVE,
    MODEL_MODE_TRAIN,
    AttentionType,
    ReorderStrategy,
)
from maxtext.layers.attention_op import AttentionOp
from maxtext.utils import max_utils

from te_compat import ContextParallel, fused_attention

# Arguments of MaxText's attention that this port has no translation for.
_NOT_PORTED = ("indexer_mask", "compressed_mask", "decoder_segment_ids_kv")
_PORTED_TYPES = ("global", "mla", "local_sliding", "chunk", "full")


def attention(
    op, query, key, value, ids, *, sinks=None, image_tokens=None, max_logits=False, offset=None
):
    """What `op`, an AttentionOp, computes with `dot_product`, in training and in prefill."""
    config, kind = op.config, op.attention_type
    context_parallel = _context_parallel(config, op.mesh)
    if ids is None:
        ids = jnp.ones(key.shape[:2], jnp.int32)
    elif context_parallel:
        ids = context_parallel.restore(ids)  # The loader reordered them along with the tokens.

    limit = config.max_segments_per_seq if config.packing else 1
    if limit <= 0:  # MaxText's -1 means no limit.
        limit = None

    visibility = dict(is_causal=kind != AttentionType.FULL)
    if kind != AttentionType.FULL:
        visibility["bidirectional"] = image_tokens  # The tokens of one image see each other.
    if kind == AttentionType.LOCAL_SLIDING:
        # MaxText's window counts the query's own token, and a bound of w sees w + 1 keys.
        visibility["local_window_size"] = op.sliding_window_size - 1, 0
    elif kind == AttentionType.CHUNK:
        ids, limit = _cut_into_chunks(ids, limit, op.chunk_attn_window_size)

    result = fused_attention(
        query,
        key,
        value,
        ids,
        max_segments_per_seq=limit,
        query_offset=offset,
        sinks=sinks,
        dropout_rate=op.dropout_rate,
        dropout_key=op.rngs.aqt() if op.dropout_rate else None,
        context_parallel=context_parallel,
        return_max_logit=max_logits,
        **_logits(op),
        **visibility,
    )
    if max_logits:
        result, largest = result
        op.max_logits = nnx.Intermediate(jnp.broadcast_to(largest, (len(query), len(largest))))
    return result


def decode(op, query, key, value, ids, *, sinks=None):
    """One step over one of MaxText's two caches, with the statistics by which it merges them."""
    in_use = None if ids is None else ids[:, None, None] == DECODING_ACTIVE_SEQUENCE_INDICATOR
    output, lse = fused_attention(
        query, key, value, mask=in_use, sinks=sinks, return_residual=True, **_logits(op)
    )
    return output, lse[..., None], jnp.ones_like(lse[..., None])


def _logits(op):
    soft_cap = op.attn_logits_soft_cap or None
    return dict(
        scale=1.0,  # MaxText has scaled the query already.
        logits_soft_cap=soft_cap,
        implementation=("te", "xla") if soft_cap else "te",  # TE's kernel has no soft cap.
    )


def _cut_into_chunks(ids, limit, size):
    """A document ends at each multiple of `size`. Each cut may add one document to a row."""
    length = ids.shape[1]
    in_odd_chunk = jnp.arange(length) // size % 2
    return jnp.where(ids > 0, 2 * ids + in_odd_chunk, 0), limit and limit + (length - 1) // size


def _context_parallel(config, mesh):
    """Describes the order in which MaxText's loader has put the tokens."""
    size, order = mesh.shape[config.context_sharding], config.context_parallel_reorder_strategy
    if size == 1:
        return None
    strategy = config.context_parallel_strategy.lower()
    if order == ReorderStrategy.AUTO:
        is_striped = config.packing and strategy == "ring" and config.hardware.startswith("gpu")
    else:
        is_striped = order == ReorderStrategy.STRIPED
    return ContextParallel(
        config.context_sharding,
        size,
        strategy=strategy,
        load_balanced=config.context_parallel_load_balance,
        layout="thd" if is_striped else "bshd",
    )


def reorder(batch, cp_size, reorder_strategy, hardware=None):
    """MaxText's `reorder_causal_load_balanced`, without TransformerEngine's function."""
    layout = "thd" if reorder_strategy == ReorderStrategy.STRIPED else "bshd"
    order = ContextParallel("context", cp_size, layout=layout)
    by_token = "inputs", "targets", "corruption_mask"
    return {
        name: order.reorder(array) if name.startswith(by_token) and array.ndim == 2 else array
        for name, array in batch.items()
    }


def _unported(op, given):
    """The features of this call that the port lacks, so that none is dropped without a word."""
    is_sharded = _context_parallel(op.config, op.mesh) is not None
    has_images = given.get("bidirectional_mask") is not None
    mode, kind = given["model_mode"], op.attention_type
    is_local = kind in (AttentionType.LOCAL_SLIDING, AttentionType.CHUNK)
    has_extras = is_local or has_images or given.get("record_max_logits")
    is_used = {name: given.get(name) is not None for name in _NOT_PORTED} | {
        kind.value: kind.value not in _PORTED_TYPES,
        "moba": op.config.moba,
        "images with context parallelism": has_images and is_sharded,
        "images with chunks": has_images and kind == AttentionType.CHUNK,
        "a quantised or sharded cache": mode != MODEL_MODE_TRAIN and (op.kv_quant or is_sharded),
        "decoding with a window, chunks, images or max logits": (
            mode == MODEL_MODE_AUTOREGRESSIVE and has_extras
        ),
    }
    return ", ".join(name for name, used in is_used.items() if used)


def apply():
    """Make `attention=cudnn_flash_te` use this module. Other kernels are left as they are."""
    original = AttentionOp.apply_attention

    @functools.wraps(original)
    def apply_attention(op, **given):
        if op.attention_kernel != "cudnn_flash_te":
            return original(op, **given)
        if unported := _unported(op, given):
            raise NotImplementedError(f"Not ported: {unported}. Use attention=dot_product.")
        arrays = [given[name] for name in ("query", "key", "value", "decoder_segment_ids")]
        if given["model_mode"] == MODEL_MODE_AUTOREGRESSIVE:
            return decode(op, *arrays, sinks=given.get("sinks"))
        earlier = given.get("previous_chunk")
        output = attention(
            op,
            *arrays,
            offset=None if earlier is None else earlier.shape[1],
            sinks=given.get("sinks"),
            image_tokens=given.get("bidirectional_mask"),
            max_logits=given.get("record_max_logits", False),
        )
        return output, None, None  # The output is normalised, so it needs no statistics.

    AttentionOp.apply_attention = apply_attention
    max_utils.reorder_causal_load_balanced = reorder


if __name__ == "__main__":
    from absl import app
    from maxtext.trainers.pre_train import train

    apply()
    app.run(train.main)
