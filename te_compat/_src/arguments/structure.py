"""The arguments that place tokens within their documents, and the queries among the keys."""

from typing import Any, NamedTuple

from te_compat._src.mask import Band
from te_compat._src.segments.arrays import Array, as_array, namespace
from te_compat._src.segments.lengths import as_int32
from te_compat._src.segments.spans import Sizes
from te_compat.errors import ArgumentError, ArgumentTypeError


class Places(NamedTuple):
    bidirectional: Array | None = None
    branches: Array | None = None
    query_offset: Array | None = None
    """``int32[batch]``"""

    @property
    def are_given(self) -> bool:
        return any(field is not None for field in self)


def read_query_offset(value: Any, sizes: Sizes, segments: Any) -> Array | None:
    if value is None:
        return None
    offset = as_int32("query_offset", as_array("query_offset", value))
    if offset.shape not in ((), (sizes.batch,)):
        raise ArgumentError(
            f"query_offset must be one integer, or one a row in the shape ({sizes.batch},), not "
            f"{offset.shape}. From the queries' indices among the keys, take indices[:, 0]."
        )
    is_of_queries = getattr(segments, "shape", ())[-1:] == (sizes.q_length,) != (sizes.kv_length,)
    if type(segments) is tuple or is_of_queries:
        raise ArgumentError(
            "With query_offset, each query has the id of the key at its own index. Pass the ids of "
            f"the keys alone as segments: shape {(sizes.batch, sizes.kv_length)}, not a tuple."
        )
    return namespace(offset).broadcast_to(offset, (sizes.batch,))


def read_marks(name: str, value: Any, sizes: Sizes, *, has_offset: bool) -> Array | None:
    """The values of `bidirectional` or `branches`, one for each key."""
    if value is None:
        return None
    if sizes.q_length != sizes.kv_length and not has_offset:
        raise ArgumentError(
            f"{name} needs self-attention, but there are {sizes.q_length} queries and "
            f"{sizes.kv_length} keys. If the keys are a cache, pass query_offset."
        )
    array = as_array(name, value)
    if array.shape != (sizes.batch, sizes.kv_length):
        hint = " For attention without causality, pass is_causal=False." * (not array.ndim)
        raise ArgumentError(
            f"{name} must have one value for each key, shape {(sizes.batch, sizes.kv_length)}, "
            f"not {array.shape}.{hint}"
        )
    if array.dtype.kind not in "biu":
        raise ArgumentTypeError(
            f"{name} must hold integers or bools, not {array.dtype}. Create it as int32."
        )
    return array


def require_causal_self_attention(name: str, values: Array | None, band: Band) -> None:
    if values is not None and not band.causal:
        raise ArgumentError(f"{name} needs causal attention. Pass is_causal=True.")
    if values is not None and band.bottom_right:
        raise ArgumentError(
            f'{name} needs each query to stand at its own key, but causal_alignment="bottom_right" '
            "moves the queries if their lengths differ from the keys'. Leave it out."
        )
