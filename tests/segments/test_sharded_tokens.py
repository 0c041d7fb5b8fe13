"""Ids that are sharded along their tokens, in lengths that the devices do not divide."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from te_compat import segment_descriptor
from te_compat._src.mask import Band, Mask
from te_compat._src.segments.sources import Segments
from te_compat._src.segments.spans import Sizes

LENGTHS = 16, 16, 13, 3
# Two of these ids become equal if a partitioner adds up two copies of them.
IDS = np.repeat(np.uint32([[1, 2, 3, 4], [5, 2**31 + 5, 7, 0]]), LENGTHS, axis=1)
POSITIONS = np.tile(np.concatenate([np.arange(n, dtype=np.int32) for n in LENGTHS]), (2, 1))


def shifted(array, sides):
    """As a model's inputs are cut from its tokens."""
    return (array[:, :-1], array[:, :-5])[:sides]


def spans(ids, _, sides, limit):
    found = Segments(shifted(ids, sides)).documents(limit, False)
    ranges = Mask(Band(right=0), found.spans).key_ranges(Sizes(len(ids), 47, 47))
    return found, found.spans.covers(47), ranges


def descriptor(ids, positions, sides, limit):
    ids, positions = shifted(ids, sides), shifted(positions, sides)
    if sides == 1:
        (ids,), (positions,) = ids, positions
    found = segment_descriptor(ids, positions, max_segments_per_seq=limit)
    return found.segment_ids, found.segment_pos[0]


@pytest.mark.parametrize("limit", [None, pytest.param(5, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("read", [spans, descriptor])
def test_unevenly_sharded_ids_have_the_same_documents(read, sides, limit):
    mesh = Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("tokens", "spare"))
    sharded = jax.device_put((IDS, POSITIONS), NamedSharding(mesh, PartitionSpec(None, "tokens")))
    run = jax.jit(read, static_argnums=(2, 3))
    got, want = (run(*arrays, sides, limit) for arrays in (sharded, (IDS, POSITIONS)))
    jax.tree.map(np.testing.assert_array_equal, got, want)
