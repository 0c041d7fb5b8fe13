"""The forward and backward pass of the modelled kernel, in NumPy.

Like the real kernel, these see the batch as one flat buffer of tokens, in which the document in
slot i starts at ``offsets[i]`` and has ``lengths[i]`` tokens. Buffers go by TransformerEngine's
names. The logits exist for one block of one document's queries at a time.

Documents that overlap or leave the buffer make every result NaN. An error would not do, because
the other devices of a sharded program would wait for the failed one in their next collective.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from te_compat._src.testing.behaviour import Behaviour
from te_compat._src.testing.config import KernelConfig

Array = NDArray[Any]
Buffers = Mapping[str, Array]

UNWRITTEN = 77.0
"""Marks what the real kernel leaves unwritten, or what is unknown. In the statistics it is +inf."""
_CLEARED_STATISTIC = np.frombuffer(b"\xf0" * 4, np.float32)[0]
"""From 2.2 the extension fills the statistics of packed input with this, about -6e29."""
_BLOCK = 256
"""Queries in a block."""
_EXP_OVERFLOW = np.log(np.finfo(np.float32).max)


@dataclass(frozen=True)
class _Block:
    """Some queries of one document, with all of its keys."""

    slot: int
    positions: slice
    """The queries' positions in their document."""
    queries: slice
    keys: slice
    """Places in the flat buffers."""
    visible: Array
    """[queries, keys]"""


@dataclass(frozen=True, order=True)
class _Span:
    """Where a slot's document lies in the flat buffers."""

    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class _Call:
    """What both passes share. A block's arrays are float32 [heads, tokens, ...]."""

    def __init__(self, config: KernelConfig, behaviour: Behaviour, operands: Buffers) -> None:
        self.config, self.behaviour, self.operands = config, behaviour, operands
        self.query, self.key, self.value = self.split(operands["q"], operands["k"], operands["v"])
        self.q_spans = self._spans("q_cu_seqlen", "q_seq_offsets", config.q_length)
        self.kv_spans = self._spans("kv_cu_seqlen", "k_seq_offsets", config.kv_length)

    def split(self, query: Array, key: Array, value: Array) -> list[Array]:
        """Views of the three tensors as [tokens, heads, size], whichever of them share a buffer."""
        if "3HD" in self.config.layout:
            return list(query.reshape(-1, *query.shape[-3:]).swapaxes(0, 1))
        if "2HD" in self.config.layout:
            return [_flat(query), *key.reshape(-1, *key.shape[-3:]).swapaxes(0, 1)]
        return [_flat(query), _flat(key), _flat(value)]

    def _spans(self, cumulative: str, offsets: str, row_length: int) -> list[_Span]:
        config = self.config
        starts, lengths = np.arange(config.batch) * row_length, np.full(config.batch, row_length)
        if config.padding:
            lengths = np.diff(self.operands[cumulative].ravel())[: config.slots]
        if config.packed:
            starts = self.operands[offsets].ravel()[: config.slots]
            if self.behaviour.has_negative_unused_slots:
                lengths = lengths.clip(0)
        return [_Span(*span) for span in zip(starts.tolist(), lengths.tolist(), strict=True)]

    def has_valid_spans(self) -> bool:
        config = self.config
        for spans, row_length in (self.q_spans, config.q_length), (self.kv_spans, config.kv_length):
            size = config.batch * row_length
            longest = size if self.behaviour.has_stats_by_token else row_length
            end = 0
            for span in sorted(span for span in spans if span.length):
                if span.start < end or not 0 < span.length <= longest or span.end > size:
                    return False
                end = span.end
        return True

    def blocks(self) -> Iterator[_Block]:
        config, right = self.config, self.behaviour.right_bound
        for slot, (q_span, kv_span) in enumerate(zip(self.q_spans, self.kv_spans, strict=True)):
            # An unpacked row is read with its padding, so NaN there spreads, as it can on a GPU.
            keys = np.arange(kv_span.length if config.packed else config.kv_length)
            diagonal = (kv_span.length - q_span.length) * self.behaviour.aligns_bottom_right
            for first in range(0, q_span.length, _BLOCK):
                stop = min(first + _BLOCK, q_span.length)
                ahead = keys - np.arange(first, stop)[:, None] - diagonal
                visible = (keys < kv_span.length) & ((ahead <= right) | (right < 0))
                if config.left >= 0:
                    visible &= ahead >= -config.left
                queries = slice(q_span.start + first, q_span.start + stop)
                yield _Block(
                    slot,
                    slice(first, stop),
                    queries,
                    slice(kv_span.start, kv_span.start + len(keys)),
                    visible,
                )

    def load(self, tensor: Array, tokens: slice) -> Array:
        """Some tokens of a flat tensor, with each key head repeated for its query heads."""
        repeats = self.config.heads // tensor.shape[1]
        return tensor[tokens].astype(np.float32).swapaxes(0, 1).repeat(repeats, axis=0)

    def bias_of(self, bias: Array, block: _Block) -> Array:
        """A view of the block's part of the bias, or of its gradient."""
        rows = bias.reshape(-1, *bias.shape[-3:])
        return rows[block.slot % len(rows), :, block.positions]

    def stats_of(self, stats: Array, block: _Block) -> Array:
        """A view of the block's statistics, as [heads, queries, 1]."""
        heads = self.config.heads
        if self.behaviour.has_stats_by_token:
            return stats.reshape(-1, heads, 1)[block.queries].swapaxes(0, 1)
        return stats.reshape(-1, heads, self.config.q_length, 1)[block.slot, :, block.positions]

    def logits(self, block: _Block) -> Array:
        query, key = self.load(self.query, block.queries), self.load(self.key, block.keys)
        logits = query @ key.swapaxes(1, 2)
        logits *= self.config.scale
        if self.config.has_bias:
            logits += self.bias_of(self.operands["bias"], block).astype(np.float32)
        np.copyto(logits, -np.inf, where=~block.visible)
        return logits

    def sinks(self) -> Array:
        return self.operands["softmax_offset"].reshape(-1, 1, 1)

    def log_sum_exp(self, logits: Array) -> Array:
        largest = _largest(logits)
        lse = largest + np.log(_weights(logits, largest).sum(axis=2, keepdims=True))
        return np.logaddexp(lse, self.sinks()) if self.config.has_sinks else lse

    def dropout_factors(self, state: Array, block: _Block) -> Array:
        """0 for a weight that is dropped, and 1 / (1 - rate) for one that is kept."""
        rate = self.config.dropout
        generator = np.random.default_rng([*state.ravel()[:4], block.slot, block.positions.start])
        is_kept = generator.random((self.config.heads, *block.visible.shape), np.float32) >= rate
        return is_kept * np.float32(1 / (1 - rate))


def _flat(tensor: Array) -> Array:
    return tensor.reshape(-1, *tensor.shape[-2:])


def _largest(logits: Array) -> Array:
    return logits.max(axis=2, keepdims=True, initial=-np.inf)


def _weights(logits: Array, lse: Array) -> Array:
    """``exp(logits - lse)``, but 0 for a logit of -inf, even where `lse` is -inf too."""
    return np.exp(logits - lse, out=np.zeros_like(logits), where=logits != -np.inf)


def _spoil(results: Buffers) -> None:
    for name, result in results.items():
        if name not in ("rng_state", "workspace"):
            result.fill(np.nan)


def forward(
    config: KernelConfig, behaviour: Behaviour, operands: Buffers, results: Buffers, count: int
) -> None:
    """Fill `results`. The dropout mask depends on the seed and on `count`."""
    call = _Call(config, behaviour, operands)
    state = results["rng_state"]
    state.fill(int(UNWRITTEN))
    state.reshape(-1)[:4] = [*operands["seed"].ravel()[:2], count % 2**32, 0]
    if not call.has_valid_spans():
        return _spoil(results)

    output, stats = _flat(results["output"]), results["softmax_aux"]
    output.fill(0)
    for name in results.keys() & {"softmax_aux", "max_logits"}:
        results[name].fill(_CLEARED_STATISTIC if behaviour.clears_stats else np.inf)
    if config.return_max_logit and not config.packed:
        results["max_logits"].fill(-np.inf)  # TransformerEngine relies on cuDNN masking these.
    for block in call.blocks():
        logits = call.logits(block)
        lse = call.log_sum_exp(logits)
        if not behaviour.is_short_kernel:
            call.stats_of(stats, block)[:] = lse
        if config.return_max_logit:
            call.stats_of(results["max_logits"], block)[:] = _largest(logits)
        weights = _weights(logits, lse)
        if config.dropout and config.training:
            weights *= call.dropout_factors(state, block)
        attended = weights @ call.load(call.value, block.keys)
        # What a query gets whose mask shows no key depends on the cuDNN release.
        attended[:, ~block.visible.any(axis=1)] = UNWRITTEN
        output[block.queries] = attended.swapaxes(0, 1)


def backward(
    config: KernelConfig, behaviour: Behaviour, operands: Buffers, results: Buffers
) -> None:
    """Fill `results` with the gradients."""
    call = _Call(config, behaviour, operands)
    if not call.has_valid_spans():
        return _spoil(results)
    for name in results.keys() - {"workspace"}:
        results[name].fill(UNWRITTEN)
    d_query, d_key, d_value = call.split(results["dq"], results["dk"], results["dv"])
    for gradient in d_query, d_key, d_value:
        gradient.fill(0)
    d_bias = np.zeros(operands["bias"].shape, np.float32)
    d_sinks = np.zeros(config.heads, np.float32)

    for slot, blocks in itertools.groupby(call.blocks(), lambda block: block.slot):
        span = call.kv_spans[slot]
        sums = [np.zeros((span.length, *x.shape[1:]), np.float32) for x in (d_key, d_value)]
        for block in blocks:
            of_query, *of_keys = _block_gradients(call, block, d_bias, d_sinks)
            d_query[block.queries] = of_query.swapaxes(0, 1)
            for total, part in zip(sums, of_keys, strict=True):
                by_key_head = part.reshape(
                    config.kv_heads, len(part) // config.kv_heads, *part.shape[1:]
                )
                total += by_key_head.sum(axis=1).swapaxes(0, 1)[: span.length]
        d_key[span.start : span.end], d_value[span.start : span.end] = sums
    for q_span, span in zip(call.q_spans, call.kv_spans, strict=True):
        if behaviour.skips_idle_keys and not q_span.length:
            d_key[span.start : span.end] = d_value[span.start : span.end] = np.nan

    if behaviour.has_bias_gradient:
        results["dbias"][:] = d_bias
    if config.has_sinks:
        results["dsoftmax_offset"].reshape(-1)[:] = d_sinks


def _block_gradients(
    call: _Call, block: _Block, d_bias: Array, d_sinks: Array
) -> tuple[Array, Array, Array]:
    """A block's gradients of query, key and value. Those of bias and sinks are added in place."""
    config, operands = call.config, call.operands
    output, d_output = (call.load(_flat(operands[x]), block.queries) for x in ("output", "doutput"))
    logits = call.logits(block)
    if call.behaviour.is_short_kernel:
        lse = call.log_sum_exp(logits)
    else:
        lse = call.stats_of(operands["softmax_aux"], block)
    weights = _weights(logits, lse)
    d_weights = d_output @ call.load(call.value, block.keys).swapaxes(1, 2)
    kept_weights = weights
    if config.dropout:
        factors = call.dropout_factors(operands["rng_state"], block)
        kept_weights, d_weights = weights * factors, d_weights * factors
    delta = (output * d_output).sum(axis=2, keepdims=True)
    d_products = weights * (d_weights - delta) * np.float32(config.scale)

    if config.has_bias:
        # cuDNN divides the scale out again, so a scale of 0 gives NaN.
        d_logits, part = d_products / np.float32(config.scale), call.bias_of(d_bias, block)
        part += d_logits.sum(axis=0) if len(part) == 1 else d_logits
    if config.has_sinks:
        sinks = 0 if call.behaviour.loses_sinks else call.sinks()
        d_sinks -= (np.exp(sinks - lse) * delta).sum(axis=(1, 2))

    d_query = d_products @ call.load(call.key, block.keys)
    d_key = d_products.swapaxes(1, 2) @ call.load(call.query, block.queries)
    d_value = kept_weights.swapaxes(1, 2) @ d_output
    overflows = lse[..., 0] < -_EXP_OVERFLOW
    if call.behaviour.spoils_query_gradient:
        d_query[overflows] = np.nan
    if call.behaviour.spoils_key_gradients:
        d_key[overflows[:, 0]] = d_value[overflows[:, 0]] = np.nan
    return d_query, d_key, d_value
