"""Spans: where each document of a row lies, whatever form the caller gave it in."""

from typing import NamedTuple

import numpy as np

from te_compat._src.segments.arrays import (
    Array,
    are_known_equal,
    columns,
    cummax,
    materialized,
    namespace,
    on_host,
    put,
)


class Sizes(NamedTuple):
    batch: int
    q_length: int
    kv_length: int

    @property
    def is_decoding(self) -> bool:
        """One query or a few speculative ones, over more keys."""
        return self.q_length <= 16 and self.q_length < self.kv_length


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
        if self.query is None or self.key is None:
            return self.query is self.key
        return are_known_equal(self.query, self.key)


class Spans(NamedTuple):
    """Where each document lies, as ``int32[batch, slots]``, in the order of the row.

    The queries of a slot attend to the keys of that slot. An unused slot, which may stand
    anywhere, has length 0 on both sides. All slots of a bad row are unused.
    """

    q_start: Array
    q_length: Array
    kv_start: Array
    kv_length: Array

    @property
    def slots(self) -> int:
        return self.q_length.shape[1]

    def with_slots(self, slots: int) -> "Spans":
        """Cut or pad each row to this many slots."""
        xp, spare = namespace(*self), max(slots - self.slots, 0)
        return Spans._make(xp.pad(field[:, :slots], ((0, 0), (0, spare))) for field in self)

    def only(self, keep: Array) -> "Spans":
        """Empty the slots outside `keep`, and those that lack queries or keys."""
        xp = namespace(keep, self.q_length, self.kv_length)
        keep = keep & (self.q_length > 0) & (self.kv_length > 0)
        return self._replace(
            q_length=xp.where(keep, self.q_length, 0), kv_length=xp.where(keep, self.kv_length, 0)
        )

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

    def of_keys(self) -> "Spans":
        """The spans of self-attention among the keys."""
        return Spans(self.kv_start, self.kv_length, self.kv_start, self.kv_length)

    def covers(self, q_length: int) -> Array:
        """``bool[batch, q_length]``: the queries that lie in a document."""
        ends = put(q_length, self.q_start, self.q_start + self.q_length, where=self.q_length > 0)
        return cummax(ends) > columns(ends)


class Documents(NamedTuple):
    spans: Spans
    bad_tokens: Array | None
    """``int32[batch, 2]``: the first token of a bad row that gets NaN, and one past the last. The
    range of a good row is empty. None for concrete ids, where a bad row has raised an error."""

    def without(self, bad: Array, real: Array) -> "Documents":
        """With further bad rows, as for `without_bad_rows`."""
        if on_host(bad):
            return self
        found = without_bad_rows(self.spans, bad, real)
        if self.bad_tokens is None:
            return found
        tokens = namespace(bad).where(bad[:, None], found.bad_tokens, self.bad_tokens)
        return found._replace(bad_tokens=tokens)


def without_bad_rows(spans: Spans, bad: Array, real: Array) -> Documents:
    """Empty the `bad` rows, and note their queries from the first `real` one to the last."""
    spans = spans.only(~bad[:, None])
    if on_host(bad):
        return Documents(spans, None)
    xp, column, length = namespace(bad), columns(real), real.shape[1]
    # One reduction counts the padding at both ends of a row, which saves a kernel launch.
    is_end = xp.arange(2, dtype=np.int32)[None]
    from_the_edge = xp.where(is_end[..., None], length - 1 - column[None], column[None])
    padding = materialized(xp.where(real[:, None], from_the_edge, length).min(axis=2))
    padding = padding % length  # A row without a real token is marked from end to end.
    ends = xp.where(is_end, length - padding, padding)
    return Documents(spans, xp.where(bad[:, None], ends, 0))


def is_bad_token(bad_tokens: Array, positions: Array) -> Array:
    """``bool[batch, tokens]``, for the tokens at `positions`, ``int32[batch or 1, tokens]``."""
    return (bad_tokens[:, :1] <= positions) & (positions < bad_tokens[:, 1:])


def slot_of_tokens(start: Array, length: Array, tokens: int) -> Array:
    """``int32[batch, tokens]``: the last used slot that starts at or before each token, else 0."""
    return cummax(put(tokens, start, columns(start), where=length > 0))


def whole_rows(sizes: Sizes) -> Spans:
    """One document that fills each row."""
    zeros = np.zeros((sizes.batch, 1), np.int32)
    return Spans(zeros, zeros + sizes.q_length, zeros, zeros + sizes.kv_length)
