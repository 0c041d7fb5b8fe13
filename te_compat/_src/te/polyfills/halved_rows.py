"""Packed self-attention on the unpacked kernel, at any length and in linear memory.

Within each chunk of a row, the documents are a small dense mask. Above that, the row is halved
again and again. Only the document that crosses a cut joins its two sides. With the tokens of each
side ordered by their distance from the cut, that document starts a row, which the kernel takes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.mask import Band
from te_compat._src.segments.spans import Spans
from te_compat._src.te import slots
from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import OnOneRank, Part, View
from te_compat._src.te.polyfills.base import Polyfill, padded, whole_tiles

CHUNK = 512
"""The work within chunks grows with their size, and each halving passes over half the tokens."""


class _Stretches(NamedTuple):
    """So many stretches of a row, each as a row of its own. Tokens lie along axis 2."""

    start: int
    step: int
    rows: int
    tokens: int
    is_flipped: bool = False
    front: int = 0
    """So many unused tokens stand before them."""

    @property
    def length(self) -> int:
        return whole_tiles(self.front + self.tokens)

    def take(self, array: jax.Array) -> jax.Array:
        whole = self.rows * self.step
        array = padded(array[:, :, self.start : self.start + whole], 2, whole)
        array = array.reshape(len(array), self.rows, self.step, *array.shape[3:])
        array = array[:, :, : self.tokens]
        return padded(
            array[:, :, ::-1] if self.is_flipped else array, 2, self.length, 0, self.front
        )

    def put_back(self, length: int, array: jax.Array, fill: float) -> jax.Array:
        array = array[:, :, self.front : self.front + self.tokens]
        array = padded(array[:, :, ::-1] if self.is_flipped else array, 2, self.step, fill)
        array = array.reshape(len(array), 1, -1, *array.shape[3:])
        return padded(array[:, :, : length - self.start], 2, length, fill, self.start)

    def view(self, length: int, real: jax.Array) -> View:
        return View(self.take, partial(self.put_back, length), real)


class _Cuts(NamedTuple):
    """The queries on one side of some cuts, and the keys on the other."""

    queries: _Stretches
    keys: _Stretches
    is_triangle: bool
    """A window ends within the stretches. The queries are then ordered towards the cut, and the
    farthest that the window allows comes first. So each sees one key more, which is causal."""


@dataclass(frozen=True)
class HalvedRows(OnOneRank):
    chunk: int

    def __str__(self) -> str:
        return "halved rows"

    def kernel_calls(self, call: KernelCall) -> list[KernelCall]:
        return [self._in_chunks(call), *(self._across(call, x) for x in self._cuts(call))]

    def parts(self, call: KernelCall, inputs: Inputs, over: tuple[str, ...]) -> list[Part]:
        assert inputs.spans is not None
        length, spans = call.q_length, inputs.spans
        ids = slots.document_ends(spans.q_start, spans.q_length, length)[:, None]
        tensors = Inputs(inputs.query, inputs.key, inputs.value)

        def across(cuts: _Cuts) -> Part:
            of_queries, of_keys = cuts.queries.take(ids), cuts.keys.take(ids)
            nearest = of_keys[..., :1]
            queries = (of_queries == nearest) & (nearest > 0)
            crosses = queries.any(axis=2, keepdims=True)
            keys = (of_keys == nearest) & crosses
            q_length, kv_length = (x.sum(2, jnp.int32, keepdims=True) for x in (queries, keys))
            if cuts.is_triangle:
                q_length = crosses * jnp.int32(cuts.queries.front + cuts.queries.tokens)
            zeros = jnp.zeros_like(q_length)
            return Part(
                self._across(call, cuts),
                tensors._replace(spans=Spans(zeros, q_length, zeros, kv_length)),
                queries=cuts.queries.view(length, queries),
                keys=cuts.keys.view(length, keys),
            )

        chunks = self._chunks(call)
        own = chunks.take(ids)
        bias, view = _within_chunks(call, own), chunks.view(length, own > 0)
        first = Part(self._in_chunks(call), tensors._replace(bias=bias), queries=view, keys=view)
        return [first, *map(across, self._cuts(call))]

    def _chunks(self, call: KernelCall) -> _Stretches:
        return _Stretches(0, self.chunk, math.ceil(call.q_length / self.chunk), self.chunk)

    def _cuts(self, call: KernelCall) -> Iterator[_Cuts]:
        """With a window, one last set of cuts joins all neighbouring stretches as long as it."""
        for reach, looks_back in (call.band.left, True), (call.band.right, False):
            half, most = self.chunk, 2 * call.q_length if reach is None else reach
            while most and half < call.q_length:
                is_last, is_triangle = most <= half, most < 2 * half - 1
                step, tokens = half if is_last else 2 * half, min(half, most)
                rows = math.ceil((call.q_length - half) / step)
                before = _Stretches(half - tokens, step, rows, tokens, is_flipped=True)
                after = _Stretches(half, step, rows, min(tokens, call.q_length - half))
                queries, keys = (after, before) if looks_back else (before, after)
                if is_triangle:
                    queries = queries._replace(is_flipped=looks_back, front=most - queries.tokens)
                yield _Cuts(queries, keys, is_triangle)
                half = call.q_length if is_last else 2 * half

    def _in_chunks(self, call: KernelCall) -> KernelCall:
        chunks = self._chunks(call)
        band = Band(right=0 if call.band.causal else None, aligned=True)
        own = self._unpacked(call, chunks, chunks, band)
        return replace(own, layout="full", bias_dtype=call.dtype, bias_is_mask=True)

    def _across(self, call: KernelCall, cuts: _Cuts) -> KernelCall:
        band = Band(right=0 if cuts.is_triangle else None)
        return self._unpacked(call, cuts.queries, cuts.keys, band)

    def _unpacked(
        self, call: KernelCall, queries: _Stretches, keys: _Stretches, band: Band
    ) -> KernelCall:
        return replace(
            self.plain(call),
            band=band,
            layout="padded",
            has_clean_padding=True,
            has_limit=True,
            batch=call.batch * queries.rows,
            slots=1,
            q_length=queries.length,
            kv_length=keys.length,
        )


def _within_chunks(call: KernelCall, ids: jax.Array) -> jax.Array:
    """The mask as a bias. Padding sees padding, so that every query sees a key."""
    visible, tokens = ids[..., None] == ids[..., None, :], jnp.arange(ids.shape[2], dtype=jnp.int32)
    ahead = (tokens[None] - tokens[:, None])[None, None]
    # Causality is left to the kernel.
    visible &= Band(call.band.left, call.band.right or None).holds(ahead)
    return jnp.where(visible, 0, -jnp.inf).astype(call.dtype)[:, :, None]


def _simplify(call: KernelCall) -> KernelCall | None:
    if call.layout == "full" or not call.band.aligned or call.q_length <= 2 * CHUNK:
        return None
    if call.split or call.has_bias or call.has_mask or call.has_structure:
        return None
    chunk = whole_tiles(math.ceil(call.q_length / math.ceil(call.q_length / CHUNK)))
    return replace(call, layout="packed", split=HalvedRows(chunk))


POLYFILL = Polyfill("rows halved down to small dense masks", 60, _simplify)
