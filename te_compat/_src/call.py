"""The normalised form of a call, which both implementations take."""

from dataclasses import dataclass
from typing import NamedTuple

import jax


class Operands(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    """Rank 4; any axis may be 1."""
    sinks: jax.Array | None
    seed: jax.Array | None
    """``uint32[2]``, present only with dropout."""


@dataclass(frozen=True)
class Options:
    """What is known at trace time.

    A query sees the keys of its document from `left` before its diagonal to `right` after it;
    None is unbounded. So causal attention is ``right == 0``, however the caller spelled it.
    """

    left: int | None
    right: int | None
    bottom_right: bool
    """The diagonal ends at a document's last key. False wherever that changes nothing."""
    scale: float
    dropout_rate: float
    checkpoint_name: str
    """What remat policies call the arrays that the backward pass needs."""
