"""A call as a list of parts. Each is an ordinary kernel call over some of the queries and keys.

Every pair of query and key that the mask allows lies in exactly one part, and `merging` puts the
parts' results together. A `Split` is one way to list them.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from te_compat._src.mask import Mask
from te_compat._src.segments.spans import Spans
from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall

if TYPE_CHECKING:
    from te_compat._src.te.polyfills.base import Polyfill


class View(NamedTuple):
    """Tokens as one part takes them, from ``[batch, ranks, tokens, ...]`` to the same axes. The
    second then counts the rows that the part makes of each."""

    arrange: Callable[[jax.Array], jax.Array]
    restore: Callable[[jax.Array, float], jax.Array]
    """Also takes the value for the tokens that the view leaves out."""
    real: jax.Array | None = None
    """``bool[batch, rows, tokens]``: the tokens that the part means. The others become zeros."""

    def take(self, array: jax.Array) -> jax.Array:
        return self._only_real(self.arrange(array), 0)

    def put_back(self, array: jax.Array, fill: float) -> jax.Array:
        return self.restore(self._only_real(array, fill), fill)

    def _only_real(self, array: jax.Array, fill: float) -> jax.Array:
        if self.real is None:
            return array
        return jnp.where(jnp.expand_dims(self.real, range(3, array.ndim)), array, fill)


class Part(NamedTuple):
    call: KernelCall
    inputs: Inputs
    """All of the queries, with the part's own keys and spans. Any views are still to be taken."""
    is_often_empty: bool = False
    """It pays to look at the spans before the kernel is launched."""
    is_rare: bool = False
    """The same, for a last part that most calls skip. The others' sum is rounded before it, so
    that it passes through memory only once."""
    queries: View | None = None
    keys: View | None = None


class Keys(NamedTuple):
    """Keys and values, or their gradients."""

    key: jax.Array
    value: jax.Array


class Cause(NamedTuple):
    """Why a call has no route, in the words of an `UnsupportedError`."""

    feature: str
    needs: str
    suggestion: str


class Split(Protocol):
    """Hashable, and named by its ``str``.

    On a device, tensors are ``[batch, ranks, tokens, heads, size]``. Usually a device holds one
    rank, and `over` names the mesh axes along which the ranks lie. If it holds all, that is empty.
    """

    @property
    def ranks(self) -> int:
        """Into how many equal shares the tokens are cut."""

    @property
    def polyfills(self) -> "tuple[Polyfill, ...]":
        """Its own, which the planner tries around all others."""

    def lack(self, call: KernelCall) -> str | None:
        """What in `call` its parts cannot compute."""

    def cause(self, call: KernelCall) -> Cause:
        """What to say if `call` has no route because it is split."""

    def kernel_calls(self, call: KernelCall) -> list[KernelCall]:
        """Those of the parts, which the planner checks and the trials try."""

    def position(self, token: jax.Array, length: int) -> jax.Array:
        """Where in their row the operands' tokens with these indices stand."""

    def spans(self, call: KernelCall, mask: Mask) -> dict[str, Spans]:
        """Any spans that its parts need beside the documents'."""

    def parts(self, call: KernelCall, inputs: Inputs, over: tuple[str, ...]) -> list[Part]:
        """The parts of one device."""

    def key_gradients(
        self, call: KernelCall, inputs: Inputs, over: tuple[str, ...], of_parts: list[Keys]
    ) -> Keys:
        """The gradients of this device's own keys, from those of each part's keys."""


class OnOneRank:
    """What the splits share whose parts need nothing from another device."""

    ranks = 1
    polyfills: "tuple[Polyfill, ...]" = ()

    def lack(self, call: KernelCall) -> None:
        """The polyfill that makes the split has checked the call."""

    def cause(self, call: KernelCall) -> Cause:
        return Cause(str(self), "a kernel for each part", "Upgrade TransformerEngine")

    def position(self, token: jax.Array, length: int) -> jax.Array:
        return token

    def spans(self, call: KernelCall, mask: Mask) -> dict[str, Spans]:
        return {}

    def key_gradients(
        self, call: KernelCall, inputs: Inputs, over: tuple[str, ...], of_parts: list[Keys]
    ) -> Keys:
        return jax.tree.map(lambda *each: functools.reduce(jnp.add, each), *of_parts)

    def plain(self, call: KernelCall) -> KernelCall:
        """`call` as one of its parts."""
        return replace(call.with_options(returns_lse=True), split=None, merges_sinks=False)
