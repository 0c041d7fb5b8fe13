"""The numbers of slots that the device chooses among when there is no limit."""

import pytest

from te_compat._src.te.slots import sizes_on_offer


@pytest.mark.parametrize("length", [512, 2503, 8192, 131_072])
@pytest.mark.parametrize("heads", [1, 8, 32, 1024])
def test_few_slots_go_unused_and_few_kernels_are_built(length, heads):
    sizes = sizes_on_offer(length, heads)
    assert len(sizes) <= 6 and sizes[0] <= max(length * heads // 8192, 8)
    for documents in range(sizes[0], length // 16 + 1):
        assert min(size for size in sizes if size >= documents) < 4 * documents
