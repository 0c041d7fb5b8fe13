"""Attention under a dense mask, by the fastest route that honours it.

Most masks say no more than where documents and padding lie, and those run as segment ids. Any
other runs as a mask. For a traced mask both routes are compiled, and the device picks one.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Call, Results
from te_compat._src.dispatch import attend
from te_compat._src.jax_ext import meshes
from te_compat._src.segments import debugging, masks
from te_compat._src.segments.arrays import Array, on_host
from te_compat._src.segments.bad_rows import find_bad_rows
from te_compat._src.te.kernel_call import KernelCall
from te_compat.errors import UnsupportedError

_MOST_LOGITS = 2**29
"""On each device. The route for any mask takes its memory even if it never runs."""


def attend_masked(read: Callable[..., Call], allowed: Array, bottom_right: bool) -> Results:
    """``read(segments, **changes)`` makes the call. `allowed` is ``[batch, heads or 1, q, kv]``."""
    plain = read(None)
    if on_host(allowed) and allowed.all():
        return attend(plain)
    if plain.context_parallel and plain.context_parallel._runs_in_steps:
        raise UnsupportedError(
            feature="context parallelism by ring or all-gather with a dense mask",
            needs="segment ids or a descriptor",
            found=str(plain.context_parallel),
            mend='Pass segment_descriptor(ids, positions), or use the strategy "all_to_all".',
        )

    def by_mask() -> Results:
        return attend(read(None, mask=allowed))

    band = plain.options.left, plain.options.right
    bottom_right = bottom_right and band != (None, None)
    kernel = _kernel_for_documents(plain)
    # Only the documents show where a bottom-right diagonal lies, so those are always looked for.
    if allowed.shape[1] > 1 or plain.context_parallel or not (kernel or bottom_right):
        return by_mask()
    # Without a packed kernel each document takes a row. A mask's padding may be a second one.
    limit = None if on_host(allowed) or kernel is None or kernel.packed else 2

    def as_documents(left: int | None) -> tuple[Callable[[], Results], Array]:
        def find(rows: Array) -> tuple[tuple[Array, Array], Array]:
            ids, fault = masks.documents(rows[:, 0], left, band[1], bottom_right, limit)
            return ids, fault.rows

        ids, bad = meshes.with_auto_axes(find, allowed, like=((0, 0), 0))
        changes = {"max_segments_per_seq": limit, "local_window_size": (left, band[1])}
        return lambda: attend(read(ids, **changes)), bad

    by_documents, bad = as_documents(band[0])
    is_small = kernel is None or _logits(plain) <= _MOST_LOGITS * kernel.devices
    if on_host(bad) or is_small:
        return _either(bad.any(), by_mask, by_documents)
    if not band[0]:
        debugging.report_bad_rows(
            lambda x: find_bad_rows([masks.documents(x[:, 0], *band, bottom_right, limit)[1]]),
            allowed,
        )
        return _marked(by_documents(), bad)
    # A window of (w, 0) sees w + 1 keys, and is often passed with a mask that means w.
    by_narrower, still_bad = as_documents(band[0] - 1)
    return _either(bad.any(), lambda: _marked(by_narrower(), still_bad), by_documents)


def _kernel_for_documents(call: Call) -> KernelCall | None:
    """The kernel that would serve a few documents in a row, if that beats passing the mask."""
    if call.implementations[0] != "te" or call.operands.bias is not None:
        return None
    from te_compat._src.te import describe, plan, refusals

    try:
        refusals.require_installation()
        wanted = describe.describe(call, None, None)
        documents = replace(wanted, layout="packed", slots=2, aligned=False, starts_at_zero=False)
        kernel = plan.make_plan(documents).route.kernel
    except UnsupportedError:
        return None
    return None if kernel.layout == "full" else kernel


def _logits(call: Call) -> int:
    return math.prod(call.operands.query.shape[:3]) * call.operands.key.shape[1]


def _either(
    test: Array, if_true: Callable[[], Results], if_false: Callable[[], Results]
) -> Results:
    if not isinstance(test, jax.Array):
        return if_true() if test else if_false()
    return jax.lax.cond(test, if_true, if_false)


def _marked(results: Results, bad: Array) -> Results:
    return results._replace(output=jnp.where(bad[:, None, None, None], jnp.nan, results.output))
