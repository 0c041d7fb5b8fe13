"""The types in which callers describe documents. They need no JAX."""

from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike

IdsLike: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]
"""One array, or those of the queries and the keys. JAX arrays and lists of rows count as arrays."""


class Descriptor(Protocol):
    """TransformerEngine's ``SequenceDescriptor``. Each field holds the queries' and the keys'."""

    @property
    def seqlens(self) -> Any: ...
    @property
    def seq_offsets(self) -> Any: ...
    @property
    def segment_ids(self) -> Any: ...
    @property
    def segment_pos(self) -> Any: ...


SegmentsLike: TypeAlias = IdsLike | Descriptor
