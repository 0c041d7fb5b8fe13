"""Under a mask type without padding, a mask is neither dropped nor given a new meaning."""

from functools import partial

import jax
import numpy as np
import pytest

from harness import checks
from te_compat import ArgumentError
from te_compat._src.layers import te_fields
from te_compat._src.mask import Band
from te_compat._src.patch import ignored, unpacked
from te_compat._src.patch.descriptor import SequenceDescriptor
from te_compat._src.segments.spans import Sizes
from tests.patch import calls
from tests.patch.calls import OPERANDS, PACKED, PADDED, WHOLE, hidden

CAUSAL = hidden(WHOLE, is_causal=True)
LEFT_PADDED = PADDED[:, ::-1]
by_ids = SequenceDescriptor.from_segment_ids_and_pos


def by_lengths(q, kv):
    return SequenceDescriptor.from_seqlens((np.int32([q, 128]), np.int32([kv, 128])))


CASES = {
    "the causal mask": ("causal", CAUSAL, False),
    "one row for all": ("causal", CAUSAL[0, 0], False),
    "five axes": ("causal", CAUSAL[:, None], False),
    "nothing hidden": ("no_mask", hidden(WHOLE), False),
    "right padding": ("causal", hidden(PADDED, is_causal=True), False),
    "right padding of the keys": ("causal", PADDED[:, None, None] == 0, False),
    "true shows": ("causal", ~CAUSAL, False),
    "true shows, with the rows last": ("causal", np.dstack([~CAUSAL[0, 0]] * 2), False),
    "ones": ("no_mask", ~hidden(WHOLE)[:, 0], False),
    "documents": ("causal", hidden(PACKED), True),
    "documents, where true shows": ("causal", ~hidden(PACKED, is_causal=True), True),
    "documents in an unknown shape": ("causal", np.dstack([~hidden(PACKED)[:, 0]] * 2), True),
    "left padding": ("causal", hidden(LEFT_PADDED), True),
    "a window": ("causal", hidden(WHOLE, local_window_size=(126, 0)), True),
    "padding that the queries would see": ("no_mask", hidden(PADDED), True),
    "causality": ("no_mask", CAUSAL, True),
    "ids of right padding": ("causal", by_ids(PADDED), False),
    "ids of whole rows": ("no_mask", by_ids(WHOLE * 5), False),
    "ids of documents": ("causal", by_ids(PACKED), True),
    "ids of left padding": ("causal", by_ids(LEFT_PADDED), True),
    "ids of padding that the queries would see": ("no_mask", by_ids(PADDED), True),
    "fewer queries than keys": ("causal", by_lengths(10, 20), False),
    "fewer keys than queries": ("causal", by_lengths(20, 10), True),
    "lengths that keep the last diagonal": ("causal_bottom_right", by_lengths(20, 20), False),
    "lengths that move it": ("causal_bottom_right", by_lengths(10, 20), True),
}


@pytest.mark.parametrize(("mask_type", "described", "matters"), CASES.values(), ids=CASES)
def test_it_raises_just_if_a_real_token_would_change(mask_type, described, matters):
    options = te_fields.mask_options(mask_type, None)
    check = partial(ignored.checked, "query", described, options, Sizes(2, 128, 128), None)
    if not matters:
        assert check() == "query"
        return
    with pytest.raises(ArgumentError, match=r'To apply it, use attn_mask_type="padding.*pass None'):
        check()


def test_one_pass_clears_the_usual_masks_and_none_that_matters():
    cleared, sizes = [], Sizes(2, 128, 128)
    for name, (mask_type, described, _) in CASES.items():
        if hasattr(described, "shape") and unpacked.is_one_mask_a_row(described, sizes):
            options = te_fields.mask_options(mask_type, None)
            rows = unpacked.of_mask(described, Band(*options.window), sizes)
            cleared += [name] * (not ignored._lengths_matter(rows, options, sizes))
    assert cleared == [
        "the causal mask",
        "five axes",
        "nothing hidden",
        "right padding",
        "true shows",
    ]


@pytest.mark.te
@pytest.mark.thorough
@pytest.mark.usefixtures("te")
@pytest.mark.parametrize("form", ["mask", "descriptor"])
def test_a_compiled_program_raises_and_both_ways_out_work(form):
    describe = calls.by_ids if form == "descriptor" else lambda ids: hidden(ids) * np.float32(-1e9)
    backward = checks.has_backward("te")
    attend = jax.jit(checks.both_passes(partial(calls.fused_attn, mask_type="CAUSAL"), backward))
    got = attend(OPERANDS, describe(PADDED), calls.D_OUTPUT)
    checks.assert_right(got, *checks.expected(OPERANDS, calls.D_OUTPUT, WHOLE, is_causal=True))
    with pytest.raises(Exception, match=f"ignores the {form} of this call"):
        jax.block_until_ready(attend(OPERANDS, describe(PACKED), calls.D_OUTPUT))
    calls.check(calls.fused_attn, describe(PACKED), PACKED)
    calls.check(partial(calls.fused_attn, mask_type="CAUSAL"), None, WHOLE)
