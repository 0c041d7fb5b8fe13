"""The orders in which context parallelism deals a row's tokens out to its ranks.

In each of them a rank's tokens keep their order, so a document stays one run on every rank.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from te_compat._src.segments.arrays import Array, Same, namespace
from te_compat._src.segments.sources import Segments, Source
from te_compat.errors import ArgumentError


class Order(NamedTuple):
    kind: Literal["striped", "mirrored", "contiguous"]
    """Rank r holds every `ranks`-th stripe from r on; chunk r and the r-th chunk from the end; or
    chunk r alone."""
    ranks: int
    stripe: int = 1
    """The tokens in a stripe."""

    @property
    def _chunks(self) -> int:
        return self.ranks * (2 if self.kind == "mirrored" else 1)

    def fits(self, length: int) -> bool:
        """Whether a row of this length can be dealt out."""
        return length % (self._chunks * self.stripe) == 0

    def chunk_size(self, length: int) -> int:
        if not self.fits(length):
            raise ArgumentError(
                f"Context parallelism over {self.ranks} devices needs a length that is a multiple "
                f"of {self._chunks * self.stripe}, not {length}. Pad the rows."
            )
        return length // self._chunks

    def chunk_starts(self, rank: Array, length: int) -> list[Array]:
        """Where each of the rank's chunks starts in the row. Not for the striped order."""
        size = self.chunk_size(length)
        return [rank * size, length - (rank + 1) * size][: 2 if self.kind == "mirrored" else 1]

    def tokens_before(self, rank: Array, position: Array, length: int) -> Array:
        """How many of the rank's tokens stand before `position` in the original row."""
        if self.kind == "striped" and self.stripe > 1:
            rounds, rest = divmod(position, self.ranks * self.stripe)
            clip = namespace(rank, position).clip
            return rounds * self.stripe + clip(rest - rank * self.stripe, 0, self.stripe)
        if self.kind == "striped":
            return (position - rank + self.ranks - 1) // self.ranks
        xp, size = namespace(rank, position), self.chunk_size(length)
        held = [xp.clip(position - start, 0, size) for start in self.chunk_starts(rank, length)]
        return sum(held[1:], held[0])

    def position(self, token: Same, length: int) -> Same:
        """Where in the original row the reordered tokens with these indices stand."""
        if self.kind == "contiguous":
            return token
        chunk, offset = divmod(token, self.chunk_size(length))
        if self.kind == "striped":
            rounds, rest = divmod(offset, self.stripe)
            return (rounds * self.ranks + chunk) * self.stripe + rest
        early, late = self.chunk_starts(chunk // 2, length)
        return namespace(token).where(chunk % 2, late, early) + offset

    def reorder(self, array: Same, axis: int = 1) -> Same:
        return self._permute(array, axis, inverse=False)

    def restore(self, array: Same, axis: int = 1) -> Same:
        return self._permute(array, axis, inverse=True)

    def reorder_sides(self, sides: Sequence[Array]) -> list[Array]:
        """The queries' array, and any for the keys. Keys that do not fit are not dealt out."""
        return self._permute_sides(sides, inverse=False)

    def restore_sides(self, sides: Sequence[Array]) -> list[Array]:
        return self._permute_sides(sides, inverse=True)

    def _permute_sides(self, sides: Sequence[Array], inverse: bool) -> list[Array]:
        return [
            side if at and not self.fits(side.shape[1]) else self._permute(side, 1, inverse)
            for at, side in enumerate(sides)
        ]

    def restore_descriptor(self, source: Source) -> Source:
        """A descriptor's ids come in this order. Plain ids and lengths do not."""
        if not isinstance(source, Segments) or source.positions is None:
            return source
        sides, positions = tuple(self.restore_sides(source.sides)), self.restore(source.positions)
        return source._replace(sides=sides, positions=positions, is_restored=True)

    def restore_logits(self, array: Same | None) -> Same | None:
        """Restore both token axes of a bias or a mask, as far as they are dealt out."""
        for axis in 2, 3:
            if array is not None and self.fits(array.shape[axis]):
                array = self.restore(array, axis)
        return array

    def _permute(self, array: Same, axis: int, inverse: bool) -> Same:
        shape, size = array.shape, self.chunk_size(array.shape[axis])
        if self.kind == "contiguous":
            return array
        if self.kind == "striped":
            rounds = size // self.stripe
            split = (self.ranks, rounds) if inverse else (rounds, self.ranks)
            array = array.reshape(*shape[:axis], *split, self.stripe, *shape[axis + 1 :])
            return array.swapaxes(axis, axis + 1).reshape(shape)
        xp, last = namespace(array), 2 * self.ranks - 1
        at = xp.arange(last + 1, dtype=np.int32)
        if inverse:
            chunks = xp.minimum(2 * at, 2 * (last - at) + 1)
        else:
            chunks = xp.where(at % 2, last - at // 2, at // 2)
        array = array.reshape(*shape[:axis], last + 1, size, *shape[axis + 1 :])
        return xp.take(array, chunks, axis=axis, mode="clip").reshape(shape)
