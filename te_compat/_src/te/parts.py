"""A call as a list of parts. Each is an ordinary kernel call over some of the queries and keys.

Every pair of query and key that the mask allows lies in exactly one part, and `merging` puts the
parts' results together. A `Split` is one way to list them.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax

from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall

if TYPE_CHECKING:
    from te_compat._src.te.polyfills.base import Polyfill


class Part(NamedTuple):
    call: KernelCall
    inputs: Inputs
    """All of the queries, with the part's own keys and spans."""
    is_often_empty: bool = False
    """It pays to look at the spans before the kernel is launched."""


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

    def parts(self, call: KernelCall, inputs: Inputs, over: tuple[str, ...]) -> list[Part]:
        """The parts of one device."""

    def key_gradients(
        self, call: KernelCall, inputs: Inputs, over: tuple[str, ...], of_parts: list[Keys]
    ) -> Keys:
        """The gradients of this device's own keys, from those of each part's keys."""
