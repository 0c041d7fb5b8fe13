"""Attention under a dense mask, by the fastest route that honours it.

Most masks say no more than where documents and padding lie. If that is proved for a batch, it runs
as segment ids, and otherwise as a mask. For a traced mask both routes are compiled, and the device
picks one. The result is the same.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax

from te_compat._src.arguments.read import Arguments
from te_compat._src.call import Results
from te_compat._src.context_parallel.settings import order_of, runs_in_steps
from te_compat._src.dispatch.running import attend, make_call
from te_compat._src.implementations import Choice
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.control_flow import either
from te_compat._src.layers import mask_documents
from te_compat._src.mask import Mask
from te_compat._src.segments.arrays import Array, on_host
from te_compat._src.segments.spans import RowLengths
from te_compat._src.te.kernel_call import KernelCall
from te_compat.errors import UnsupportedError

_MOST_LOGITS = 2**29
"""On each device. The kernel takes a mask's memory even if that route never runs, and ``"xla"``
does not."""


def attend_masked(
    read: Callable[..., Arguments], find_allowed: Callable[[], Array], bottom_right: bool
) -> Results:
    """`read` takes the segments and any changes. `find_allowed` gives
    ``bool[batch, heads or 1, q, kv]`` from the caller's mask, so that no second one is kept."""
    plain, allowed = read(None), find_allowed()
    if on_host(allowed) and allowed.all():
        return attend(plain)
    if runs_in_steps(plain.context_parallel):
        raise UnsupportedError(
            feature="context parallelism by ring or all-gather with a dense mask",
            needs="segment ids or a descriptor",
            found=str(plain.context_parallel),
            mend='Pass segment_descriptor(ids, positions), or use the strategy "all_to_all".',
        )

    left, right = plain.band.left, plain.band.right
    ends = RowLengths()
    if bottom_right and right is not None:
        # That diagonal goes through a row's last query and key that are not padding.
        order = order_of(plain.context_parallel) if plain.context_parallel else None
        find_ends = partial(mask_documents.ends, order=order)
        ends = meshes.with_auto_axes(find_ends, allowed, like=0)

    def read_mask(allowed: Array) -> Arguments:
        return read(
            None, mask=allowed, query_seq_lengths=ends.query, key_value_seq_lengths=ends.key
        )

    kernel = (
        None if allowed.shape[1] > 1 or plain.context_parallel else _kernel_for_documents(plain)
    )
    if kernel is None:
        return attend(read_mask(allowed))
    # Without a packed kernel each document takes a row. A mask's padding may be a second one.
    limit = None if on_host(allowed) or kernel.packed else 2

    def by_documents(left: int | None, otherwise: Callable[[], Results]) -> Results:
        def find(arrays: tuple[Array, RowLengths]) -> mask_documents.Found:
            allowed, ends = arrays
            band = replace(plain.band, left=left)
            return mask_documents.documents(allowed[:, 0], plain.band, band, ends, limit)

        found = meshes.with_auto_axes(find, (allowed, ends), like=0)
        changes = {"max_segments_per_seq": limit, "local_window_size": (left, right), "pad_id": 0}
        return either(
            found.failed,
            otherwise,
            lambda: attend(read(found.ids, **changes)),
            has_dropout=plain.options.dropout_rate > 0,
        )

    if on_host(allowed):
        return by_documents(left, lambda: attend(read_mask(allowed)))
    is_large = _logits(plain) > _MOST_LOGITS * kernel.devices
    choice = Choice(plain.choice.portable) if is_large and plain.choice.portable else plain.choice
    # What a route keeps for the backward pass takes time and memory even if it never runs. So this
    # one keeps only the kernel's results. Those of "xla" are twice as large.
    kept = [plain.options.checkpoint_name] * choice.first.is_kernel
    as_a_mask = jax.checkpoint(
        lambda: attend(replace(read_mask(find_allowed()), choice=choice)),
        policy=jax.checkpoint_policies.save_only_these_names(*kept),
        prevent_cse=False,
    )
    if not (is_large and left):
        return by_documents(left, as_a_mask)
    # A window of (w, 0) sees w + 1 keys, and is often passed with a mask that means w.
    return by_documents(left, lambda: by_documents(left - 1, as_a_mask))


def _kernel_for_documents(arguments: Arguments) -> KernelCall | None:
    """The kernel that would serve a few documents in a row, if that beats passing the mask."""
    if not arguments.choice.first.is_kernel or arguments.operands.bias is not None:
        return None
    from te_compat._src.te import describe, planner, refusals

    try:
        refusals.require_installation()
        mask = Mask(replace(arguments.band, aligned=False))
        wanted = describe.describe(make_call(arguments, arguments.operands, mask), None)
        documents = replace(wanted, layout="packed", slots=2, starts_at_zero=False)
        kernel = planner.find_route(documents).kernel
    except UnsupportedError:
        return None
    return None if kernel.layout == "full" else kernel


def _logits(arguments: Arguments) -> int:
    return math.prod(arguments.operands.sizes) * arguments.operands.query.shape[2]
