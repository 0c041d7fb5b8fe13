"""A call of `fused_attention` after its arguments are checked. Both implementations take this."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from te_compat._src.context_parallel import ContextParallel
from te_compat._src.segments.orders import Order
from te_compat._src.segments.sources import Source
from te_compat._src.segments.spans import RowLengths


class Operands(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None
    """Broadcasts to ``[batch, heads, q_length, kv_length]``, and has all four axes."""
    sinks: jax.Array | None = None
    """``[heads]``. A polyfill may make it ``[batch or 1, q_length, heads]``."""
    seed: jax.Array | None = None
    """``uint32[2]``, present only with dropout."""
    mask: jax.Array | None = None
    """Shaped like a bias. True keeps."""


class Results(NamedTuple):
    output: jax.Array
    lse: jax.Array | None = None
    """The log-sum-exp, ``float32[batch, q_length, heads]``. Minus infinity if no key is seen."""
    max_logit: jax.Array | None = None


@dataclass(frozen=True)
class Options:
    """The options that are known at trace time.

    A query sees the keys of its document from `left` before its diagonal to `right` after it.
    None is no bound. So causal attention is ``right == 0``, however the caller asked for it.
    """

    left: int | None
    right: int | None
    bottom_right: bool
    """The diagonal ends at a document's last key. False wherever that makes no difference."""
    scale: float
    dropout_rate: float
    checkpoint_name: str
    """The name by which remat policies find the residuals."""
    soft_cap: float | None = None
    returns_lse: bool = False
    returns_max_logit: bool = False


@dataclass(frozen=True)
class Call:
    operands: Operands
    segments: Source | None
    """None if one document fills each row."""
    lengths: RowLengths
    max_segments: int | None
    aligned: bool
    """Every document is known to have as many keys as queries, as in self-attention."""
    options: Options
    context_parallel: ContextParallel | None
    implementations: tuple[str, ...]
    """In order of preference."""
    follows_backend: bool
    """Nobody named an implementation, so JAX's default backend chose it."""

    @property
    def may_fall_back(self) -> bool:
        """Whether ``"xla"`` may run what ``"te"`` refuses."""
        return self.follows_backend or "xla" in self.implementations

    @property
    def order(self) -> Order | None:
        """The order of the tokens under context parallelism."""
        return self.context_parallel._order if self.context_parallel else None
