"""A call as an implementation takes it: the operands, one mask, and the static options."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax

from te_compat._src.mask import Mask
from te_compat._src.segments.spans import Sizes


class Operands(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None
    """Broadcasts to ``[batch, heads, q_length, kv_length]``, and has all four axes."""
    sinks: jax.Array | None = None
    """``[heads]``. A polyfill may make it ``[batch, q_length, heads or 1]``."""
    seed: jax.Array | None = None
    """``uint32[2]``, present only with dropout."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.query.shape[0], self.query.shape[1], self.key.shape[1])

    @property
    def qkv(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.query, self.key, self.value

    def with_qkv(self, qkv: Iterable[jax.Array]) -> "Operands":
        query, key, value = qkv
        return self._replace(query=query, key=key, value=value)


class Results(NamedTuple):
    output: jax.Array
    lse: jax.Array | None = None
    """The log-sum-exp, ``float32[batch, q_length, heads]``. Minus infinity if no key is seen."""
    max_logit: jax.Array | None = None

    def by_token(self, change: Callable[[jax.Array], jax.Array]) -> "Results":
        """Apply `change` to the results that are ``[batch, q_length, heads, ...]``."""
        lse = None if self.lse is None else change(self.lse)
        return self._replace(output=change(self.output), lse=lse)


@dataclass(frozen=True)
class Options:
    """What is known at trace time, apart from what a query sees."""

    scale: float
    dropout_rate: float
    checkpoint_name: str
    """The name by which remat policies find the residuals."""
    soft_cap: float | None = None
    returns_lse: bool = False
    returns_max_logit: bool = False
    stacked: int = 0
    """How many of query, key and value, counted from the last, were cut out of one array."""


@dataclass(frozen=True)
class Call:
    """Planning reads only the shapes and dtypes of the operands."""

    operands: Operands
    mask: Mask
    options: Options
    devices: int
    """How many devices probably share the work."""
