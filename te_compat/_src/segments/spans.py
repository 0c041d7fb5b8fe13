"""Spans, the form in which both implementations take documents."""

from typing import NamedTuple

import numpy as np

from te_compat._src.segments.arrays import (
    Array,
    columns,
    cummax,
    materialized,
    namespace,
    on_host,
    put,
    take,
)


class RowLengths(NamedTuple):
    """How many of each row's tokens count, as ``int32[batch]``. None means all."""

    query: Array | None = None
    key: Array | None = None

    @property
    def are_given(self) -> bool:
        return self.query is not None or self.key is not None

    @property
    def are_equal(self) -> bool:
        """Whether the two sides are known to be equal at trace time."""
        query: Array = self.query
        return query is self.key or (on_host(*self) and bool((query == self.key).all()))


class Spans(NamedTuple):
    """Where each document lies, as ``int32[batch, slots]``, in the order of the row.

    The queries of a slot attend to the keys of that slot. An unused slot, which may stand
    anywhere, has length 0 on both sides. All slots of a bad row are unused.
    """

    q_start: Array
    q_length: Array
    kv_start: Array
    kv_length: Array
    nan_tokens: Array | None = None
    """``int32[batch, 2]``: the first token of a bad row that gets NaN, and one past the last. The
    range of a good row is empty."""

    def with_slots(self, slots: int) -> "Spans":
        """Cut or pad each row to this many slots."""
        xp, spare = namespace(*self[:4]), max(slots - self.q_length.shape[1], 0)
        fields = (xp.pad(field[:, :slots], ((0, 0), (0, spare))) for field in self[:4])
        return Spans._make([*fields, self.nan_tokens])

    def only(self, keep: Array) -> "Spans":
        """Empty the slots outside `keep`, and those that lack queries or keys."""
        xp = namespace(keep, self.q_length, self.kv_length)
        keep = keep & (self.q_length > 0) & (self.kv_length > 0)
        return self._replace(
            q_length=xp.where(keep, self.q_length, 0), kv_length=xp.where(keep, self.kv_length, 0)
        )

    def without(self, bad: Array, real: Array) -> "Spans":
        """Empty the `bad` rows, and mark their queries from the first `real` one to the last."""
        spans = self.only(~bad[:, None])
        if on_host(bad):  # A concrete bad row has already raised an error.
            return spans
        xp, column, length = namespace(bad), columns(real), real.shape[1]
        # One reduction counts the padding at both ends of a row, which saves a kernel launch.
        is_end = xp.arange(2, dtype=np.int32)[None]
        from_the_edge = xp.where(is_end[..., None], length - 1 - column[None], column[None])
        padding = materialized(xp.where(real[:, None], from_the_edge, length).min(axis=2))
        padding = padding % length  # A row without a real token is marked from end to end.
        ends = xp.where(is_end, length - padding, padding)
        return spans._replace(nan_tokens=xp.where(bad[:, None], ends, 0))

    def cut_to(self, lengths: RowLengths) -> "Spans":
        """Make padding of the tokens past these lengths."""

        def cut(start: Array, length: Array, end: Array | None) -> Array:
            if end is None:
                return length
            return namespace(start, length, end).minimum(length, end[:, None] - start)

        return self._replace(
            q_length=cut(self.q_start, self.q_length, lengths.query),
            kv_length=cut(self.kv_start, self.kv_length, lengths.key),
        ).only(np.ones((1, 1), bool))

    def covers(self, q_length: int) -> Array:
        """``bool[batch, q_length]``: the queries that lie in a document."""
        ends = put(q_length, self.q_start, self.q_start + self.q_length, where=self.q_length > 0)
        return cummax(ends) > columns(ends)

    def is_nan_token(self, q_length: int) -> Array:
        """``bool[batch, q_length]``: the queries that mark a bad row."""
        assert self.nan_tokens is not None
        tokens = namespace(self.nan_tokens).arange(q_length, dtype=np.int32)[None]
        return (self.nan_tokens[:, :1] <= tokens) & (tokens < self.nan_tokens[:, 1:])

    def key_ranges(
        self, q_length: int, left: int | None, right: int | None, bottom_right: bool
    ) -> tuple[Array, Array]:
        """For each query, the first key that it sees and one past the last; empty at padding."""
        xp = namespace(*self[:4])
        slot = cummax(put(q_length, self.q_start, columns(self.q_start), where=self.q_length > 0))
        q_start, queries, first, keys = (take(field, slot) for field in self[:4])
        position = columns(slot) - q_start
        diagonal = first + position + (keys - queries if bottom_right else 0)
        stop = xp.where((position >= 0) & (position < queries), first + keys, 0)
        return (
            first if left is None else xp.maximum(first, diagonal - left),
            stop if right is None else xp.minimum(stop, diagonal + right + 1),
        )

    def trimmed(self, left: int | None, right: int | None, bottom_right: bool) -> "Spans":
        """Drop the queries that see no key, which leaves each diagonal where it was."""
        xp = namespace(self.q_length, self.kv_length)
        reach = right if bottom_right else left
        if reach is None:
            return self
        queries = xp.minimum(self.q_length, self.kv_length + reach)
        start = self.q_start + (self.q_length - queries if bottom_right else 0)
        return self._replace(q_start=start, q_length=queries)


def whole_rows(batch: int, q_length: int, kv_length: int) -> Spans:
    """One document that fills each row."""
    zeros = np.zeros((batch, 1), np.int32)
    return Spans(zeros, zeros + q_length, zeros, zeros + kv_length)
