"""`check_segments`."""

import jax
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from te_compat import ArgumentTypeError, SegmentError, check_segments
from te_compat._src import reference
from tests import cases


@pytest.mark.parametrize("case", cases.GOOD, ids=cases.named)
def test_it_returns_the_most_documents_in_a_row(case):
    most = check_segments(case.ids.tolist(), **case.options)
    assert type(most) is int and most == max(len(case.lengths_by_start), 2)


@pytest.mark.parametrize("case", cases.BAD, ids=cases.named)
def test_it_names_the_first_bad_row(case):
    with pytest.raises(SegmentError, match=f"row 1: {case.cause}") as raised:
        check_segments([cases.ORDINARY, case.row, *(bad.row for bad in cases.BAD)], **case.options)
    assert raised.value.row == 1 and raised.value.mend in str(raised.value)


def test_it_warns_of_ids_that_look_like_positions():
    with pytest.warns(UserWarning, match="to_segment_ids"):
        check_segments([[0, 1, 2, 0, 1, 2, 3, 4]], pad_id=0)


def test_it_counts_like_the_oracle():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = Shape(q_length=20, kv_length=12)
        ids, pair = checks.random_ids(rng, shape, 8), checks.random_pairs(rng, shape, 6)
        assert check_segments(ids) == max(len(reference.documents(row)) for row in ids)
        assert check_segments(pair) == max(
            len(reference.documents(r)) for side in pair for r in side
        )
    assert check_segments([[0, 0]]) == 0


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.int64([[1, 2**32 + 1]]), "4294967297 is outside int32"),
        (np.int64([[1, -(2**32)]]), "outside int32"),
        (np.uint32([[1, 2**31]]), "outside int32"),
        (np.uint64([[1, 2**64 - 1]]), "outside int32"),
        (np.float32([[1, 1.5]]), "1.5 is not a whole number"),
        (np.float32([[1, np.nan]]), "nan is not a whole number"),
        (np.float32([[1, 2**25]]), "float32 holds exactly"),
        (([[1, 2, 1]], [[1, 2]]), "more than one run"),
        (([[1, 2]], [[3, 1, 3]]), "more than one run"),
        (([[1, 2, 3]], [[3, 5, 1]]), "different orders"),
        (([[1, 2]], [[1, 2, 3, 4]]), "4 documents, limit 3 on the key side"),
        (([[1, 0, -1]], [[1]]), "both 0 and negative ids on the query side"),
    ],
)
def test_bad_rows(ids, message):
    with pytest.raises(SegmentError, match=message):
        check_segments(ids, max_segments_per_seq=3)


def test_it_refuses_traced_ids():
    with pytest.raises(ArgumentTypeError, match="outside jit"):
        jax.jit(check_segments)(np.ones((1, 2), np.int32))
