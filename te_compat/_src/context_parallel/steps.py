"""What the ring and the all-gather share: both split a call into steps, and each is one part.

In each step a rank's queries meet some of the keys. They differ in how those keys get there.
"""

import abc
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.context_parallel.orders import Order
from te_compat._src.jax_ext.partitioning import MeshAxes
from te_compat._src.mask import Mask
from te_compat._src.segments.spans import Spans
from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import Cause, Keys, Part
from te_compat._src.te.polyfills.base import Polyfill

_FEATURE = "context parallelism by ring or all-gather"
_WAY_OUT = 'Pass strategy="all_to_all" to ContextParallel'


class Step(NamedTuple):
    call: KernelCall
    """The kernel's call, on one rank."""
    hops: int | None
    """The step takes the keys of the rank this many places back. None means the whole row."""
    chunk: int | None = None
    """With the whole row's keys, the one chunk of the rank's queries that meets them."""
    is_often_empty: bool = False


@dataclass(frozen=True)
class InSteps(abc.ABC):
    """A `Split`."""

    order: Order
    polyfills: ClassVar[tuple[Polyfill, ...]]

    @abc.abstractmethod
    def key_gradients(
        self, call: KernelCall, inputs: Inputs, over: MeshAxes, of_parts: list[Keys]
    ) -> Keys:
        """Send the gradients back to the ranks that own the keys, and sum them."""

    @abc.abstractmethod
    def over_chunks(self, call: KernelCall) -> list[Step]:
        """The steps, unless the call is causal and its tokens are striped."""

    @abc.abstractmethod
    def keys_of_steps(self, call: KernelCall, inputs: Inputs, over: MeshAxes) -> list[Keys]:
        """Fetch the keys of each step from the other ranks."""

    @abc.abstractmethod
    def prefers_chunks(self, call: KernelCall) -> bool:
        """Whether a causal call gains by having its stripes dealt out again as chunks."""

    @property
    def ranks(self) -> int:
        return self.order.ranks

    def lack(self, call: KernelCall) -> str | None:
        return " and ".join(name for name, lacks in self.lacks(call).items() if lacks) or None

    def lacks(self, call: KernelCall) -> dict[str, Any]:
        band, stripe = call.band, self.order.stripe
        return {
            "bias": call.has_bias,
            "a dense mask": call.has_mask,
            "blocks or branches": call.has_structure,
            "dropout": call.options.dropout_rate,
            "cross-attention": not band.aligned,
            "a window that reaches past the diagonal": band.has_window and not band.causal,
            f"stripes of {stripe} tokens": band.causal and stripe > 1,
        }

    def cause(self, call: KernelCall) -> Cause:
        if lack := self.lack(call):
            needs = "a strategy in which each rank sees whole rows"
            return Cause(f"{_FEATURE} with {lack}", needs, _WAY_OUT)
        needs = (
            "the packed kernel with statistics by token: sm90 or sm100, TransformerEngine 1.13 (on "
            "ROCm, 2.2) and cuDNN 9.6; for a window, 2.1; for a causal all-gather over chunks, "
            "2.2, or 2.1 with a multiple of 64 tokens on each rank"
        )
        return Cause(_FEATURE, needs, _WAY_OUT)

    def kernel_calls(self, call: KernelCall) -> list[KernelCall]:
        return [step.call for step in self.steps(call)]

    def position(self, token: jax.Array, length: int) -> jax.Array:
        return self.order.position(token, length)

    def spans(self, call: KernelCall, mask: Mask) -> dict[str, Spans]:
        return {}

    def parts(self, call: KernelCall, inputs: Inputs, over: MeshAxes) -> list[Part]:
        assert inputs.spans is not None and inputs.rank is not None
        start = inputs.spans.q_start[:, None]
        end = start + inputs.spans.q_length[:, None]
        rank, start, end = jnp.broadcast_arrays(inputs.rank[..., None], start, end)

        def part(step: Step, keys: Keys) -> Part:
            spans = self._spans_of(call, step, rank, start, end)
            own = Inputs(inputs.query, keys.key, keys.value, spans=spans)
            return Part(step.call, own, step.is_often_empty)

        return list(map(part, self.steps(call), self.keys_of_steps(call, inputs, over)))

    def steps(self, call: KernelCall) -> list[Step]:
        if not (call.band.causal and self.order.kind == "striped"):
            return self.over_chunks(call)
        # The keys from `hops` places back lie that far behind a query, plus a multiple of `ranks`.
        left, ranks = call.band.left, self.ranks

        def step(hops: int) -> Step:
            reach = None if left is None else (left - hops) // ranks
            return Step(self.on_rank(call).with_band(aligned=True, left=reach), hops)

        return list(map(step, range(ranks if left is None else min(ranks, left + 1))))

    def on_rank(self, call: KernelCall) -> KernelCall:
        """The call of one rank's queries over one rank's keys."""
        return replace(
            call.with_options(returns_lse=True).with_band(aligned=False),
            split=None,
            merges_sinks=False,
            devices=max(call.devices // self.ranks, 1),
            q_length=call.q_length // self.ranks,
            kv_length=call.q_length // self.ranks,
        )

    def _spans_of(
        self, call: KernelCall, step: Step, rank: jax.Array, start: jax.Array, end: jax.Array
    ) -> Spans:
        """The step's spans for `rank`, given the documents' extents in the original row."""
        order, length = self.order, call.q_length

        def extent(rank: jax.Array, start: jax.Array, end: jax.Array) -> tuple[Any, Any]:
            first = order.tokens_before(rank, start, length)
            return first, order.tokens_before(rank, end, length) - first

        if step.hops is None:
            first = start
            if step.chunk is not None:
                # The chunk's last query and the last key up to it make the bottom-right corner.
                chunk = order.chunk_starts(rank, length)[step.chunk]
                first = jnp.maximum(start, chunk)
                end = jnp.minimum(end, chunk + order.chunk_size(length))
            return Spans(*extent(rank, first, end), start, end - start).only(end > start)
        source = (rank - step.hops) % order.ranks
        if call.band.causal and order.kind == "striped":
            # Starting at the first query that sees the first key puts both on the diagonal.
            kv_start = order.tokens_before(source, start, length)
            q_start = kv_start + (source > rank)
            tokens = order.tokens_before(rank, end, length) - q_start
            spans = Spans(q_start, tokens, kv_start, tokens)
        elif call.band.causal and step.hops:
            # Chunks of different ranks do not overlap, so what is left needs no mask.
            first = jnp.maximum(start, order.chunk_starts(source, length)[0])
            last = jnp.minimum(end, order.chunk_starts(rank, length)[-1] + order.chunk_size(length))
            spans = Spans(*extent(rank, first, end), *extent(source, start, last))
        else:
            spans = Spans(*extent(rank, start, end), *extent(source, start, end))
        return spans.only(end > start)
