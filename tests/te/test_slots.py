"""The numbers of slots that the device chooses among when there is no limit."""

import pytest

from te_compat._src.te.slots import sizes_on_offer


@pytest.mark.parametrize("length", [512, 2503, 8192, 131_072])
@pytest.mark.parametrize("heads", [1, 8, 32, 1024])
def test_few_slots_go_unused_and_few_kernels_are_built(length, heads):
    sizes = sizes_on_offer(4, length, heads)
    assert len(sizes) <= 2 and sizes[0] <= max(length * heads // 2048, 8)
    assert 8 * sizes[-1] > length // 16, "documents of 128 tokens must not need a slot a token"


def test_blocks_and_branches_get_a_smaller_size_too():
    assert sizes_on_offer(4, 8192, 32, expects_few=True) == [16, *sizes_on_offer(4, 8192, 32)]
