"""TransformerEngine's ``SequenceDescriptor``: absent before 2.1, with three signatures since."""

from typing import Any

from te_compat._src.te import loading, signatures
from te_compat._src.te.detect import detect


def is_available() -> bool:
    return detect().status == "ok" and hasattr(loading.module("attention"), "SequenceDescriptor")


def from_ids(ids: tuple[Any, Any], positions: tuple[Any, Any], *, packed: bool) -> Any:
    return signatures.call(
        loading.module("attention").SequenceDescriptor.from_segment_ids_and_pos,
        segment_ids=ids,
        segment_pos=positions,
        # Required by 2.12 and 2.13, which read them only to derive missing positions.
        is_thd=packed,
        is_segment_ids_reordered=False,
    )


def from_lengths(lengths: tuple[Any, Any], offsets: tuple[Any, Any] | None) -> Any:
    factories = loading.module("attention").SequenceDescriptor
    if offsets is None:
        return factories.from_seqlens(seqlens=lengths)
    return factories.from_seqlens_and_offsets(seqlens=lengths, seq_offsets=offsets)
