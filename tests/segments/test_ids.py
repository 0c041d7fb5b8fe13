"""Ids in every accepted form mean the same, on the host and traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_compat import SegmentError, segment_descriptor


def numbered(ids, **options):
    return segment_descriptor(ids, **options).segment_ids[0]


def both_ways(ids, **options):
    concrete = numbered(ids, **options).tolist()
    assert jax.jit(lambda ids: numbered(ids, **options))(ids).tolist() == concrete
    return concrete


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64", "float32"]
)
def test_dtypes(dtype):
    assert both_ways(np.array([[9, 9, 0, 3, 127]], dtype)) == [[1, 1, 0, 2, 3]]


def test_bools_lists_and_jax_arrays():
    assert both_ways(np.array([[False, True, True, False]])) == [[0, 1, 1, 0]]
    assert both_ways([[5, 5, 2, 0]]) == both_ways(jnp.array([[5, 5, 2, 0]])) == [[1, 1, 2, 0]]


@pytest.mark.parametrize(
    ("ids", "pad_id", "want"),
    [
        (np.uint8([[0, 255, 255]]), -1, [1, 2, 2]),
        (np.uint8([[0, 44, 44]]), 300, [1, 2, 2]),
        (np.uint32([[2**32 - 1, 2**31, 0]]), 0, [1, 2, 0]),
        (np.uint32([[2**32 - 1, 2**31, 0]]), 2**32 - 1, [0, 1, 2]),
        (np.int32([[0, 5, -3, 4]]), 5, [1, 0, 0, 2]),
    ],
)
def test_pad_id_is_compared_without_wrapping_around(ids, pad_id, want):
    assert both_ways(ids, pad_id=pad_id) == [want]


def test_int64_ids_stay_distinct_on_the_host():
    ids = np.int64([[1, 2**32 + 1, 2**32]])
    assert numbered(ids).tolist() == [[1, 2, 3]]
    assert numbered((ids, ids[:, 1:])).tolist() == [[0, 1, 2]]
    with pytest.raises(SegmentError, match="outside int32"):
        jax.jit(lambda kv_ids: numbered((ids, kv_ids)))(np.int32([[1]]))


def test_sides_of_different_dtypes_are_matched_by_value():
    q_ids, kv_ids = np.float32([[3, 3, 200, 7]]), np.uint8([[3, 200, 0]])
    assert both_ways((q_ids, kv_ids)) == [[1, 1, 2, 0]]
    assert jax.jit(lambda q: numbered((q, kv_ids)))(q_ids).tolist() == [[1, 1, 2, 0]]


def test_a_traced_fraction_spoils_its_row_alone():
    assert jax.jit(numbered)(np.float32([[1, 1.5], [4, 2]])).tolist() == [[0, 0], [1, 2]]
