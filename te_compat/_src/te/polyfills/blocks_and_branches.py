"""Bidirectional blocks and branches as two or three calls of the packed kernel.

The first is causal within each document, or within each prefix and branch. With branches, all of
a document's then see its prefix at once. With blocks, each token then sees the later ones of its
block, and any earlier ones that the window has left out.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from te_compat._src.mask import Band, Mask
from te_compat._src.segments.arrays import columns, take
from te_compat._src.segments.spans import RowLengths, Spans
from te_compat._src.segments.structure import at_tokens
from te_compat._src.te.buffers import Inputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import OnOneRank, Part, View
from te_compat._src.te.polyfills.base import Polyfill

_FLIPPED = View(lambda x: x[:, :, ::-1], lambda x, _: x[:, :, ::-1])
_CAUSAL = Band(right=0, aligned=True)


@dataclass(frozen=True)
class BlocksAndBranches(OnOneRank):
    block_slots: int
    branch_slots: int
    flips: bool
    """In a flipped row the later keys are the earlier ones, which needs no two-sided window."""

    def __str__(self) -> str:
        return " and ".join(
            ["blocks"] * bool(self.block_slots) + ["branches"] * bool(self.branch_slots)
        )

    def kernel_calls(self, call: KernelCall) -> list[KernelCall]:
        return list(self._calls(call).values())

    def spans(self, call: KernelCall, mask: Mask) -> dict[str, Spans]:
        documents, length = mask.spans_for(call.sizes), call.q_length
        blocks, branches = mask.structure
        # Lengths and bad rows have cut the documents since the runs were found.
        ends = documents.q_start + documents.q_length
        end = jnp.where(documents.q_length > 0, ends, 0).max(axis=1)
        found = {"causal": documents}
        if branches is not None:
            found["causal"] = Spans(*branches[:2], *branches[:2]).cut_to(RowLengths(end, end))
            *_, stop = at_tokens(branches, length, ends - 1)
            start = documents.q_start
            over_prefix = Spans(stop, ends - stop, start, stop - start)
            found["prefix"] = over_prefix.only(documents.q_length > 0)
        if blocks is not None:
            start, size, *_ = Spans(*blocks, *blocks).cut_to(RowLengths(end, end))
            later = Spans(start, size - 1, start + 1, size - 1).only(size > 1)
            found["later"] = _flipped(later, length) if self.flips else later
            if call.band.left is not None:
                seen = call.band.left + 1
                found["earlier"] = Spans(start + seen, size - seen, start, size - seen).only(
                    size > 1
                )
        return {
            name: found[name].with_slots(x.kernel_slots) for name, x in self._calls(call).items()
        }

    def parts(self, call: KernelCall, inputs: Inputs, over: tuple[str, ...]) -> list[Part]:
        def part(name: str, own: KernelCall) -> Part:
            assert inputs.spans_of_parts is not None
            spans = jax.tree.map(lambda x: x[:, None], inputs.spans_of_parts[name])
            view = _FLIPPED if self.flips and name == "later" else None
            tensors = Inputs(inputs.query, inputs.key, inputs.value, spans=spans)
            return Part(own, tensors, queries=view, keys=view, is_rare=name == "earlier")

        return [part(*named) for named in self._calls(call).items()]

    def _calls(self, call: KernelCall) -> dict[str, KernelCall]:
        plain = self.plain(call)

        def over_runs(slots: int, band: Band) -> KernelCall:
            return replace(
                plain, band=band, slots=slots, has_limit=slots < call.q_length, expects_few=True
            )

        calls = {"causal": plain}
        if self.branch_slots:
            calls["causal"] = over_runs(self.branch_slots, call.band)
            calls["prefix"] = replace(plain, band=Band())
        if self.block_slots:
            band = _CAUSAL if self.flips else Band(0, call.q_length, aligned=True)
            calls["later"] = over_runs(self.block_slots, band)
            if call.band.left is not None:
                calls["earlier"] = over_runs(self.block_slots, _CAUSAL)
        return calls


def _flipped(spans: Spans, length: int) -> Spans:
    """The used slots stay the first ones, and in the order of the row."""
    slot = columns(spans.q_length)
    mirror = jnp.where(spans.q_length > 0, slot, -1).max(axis=1, keepdims=True) - slot
    q_start, size, kv_start, _ = (take(field, mirror) for field in spans)
    return Spans(length - q_start - size, size, length - kv_start - size, size).only(mirror >= 0)


def _polyfill(name: str, cost: float, flips: bool) -> Polyfill:
    def simplify(call: KernelCall) -> KernelCall | None:
        if not call.has_structure or call.split or call.has_bias or call.has_mask:
            return None
        # With a window, each branch sees another part of the prefix, and slots cannot share keys.
        if not call.band.aligned or (call.branch_slots and call.band.has_window):
            return None
        split = BlocksAndBranches(call.block_slots, call.branch_slots, flips)
        return replace(call, layout="packed", split=split, block_slots=0, branch_slots=0)

    return Polyfill(name, cost, simplify)


POLYFILLS = (
    _polyfill("blocks and branches as parts", 20, flips=False),
    _polyfill("blocks and branches as parts, one of them flipped", 25, flips=True),
)
