"""`to_segment_ids`."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from te_compat import ArgumentError, SegmentError, check_segments, to_segment_ids
from tests.test_installation import python


def every_way(name, value, **options):
    """The ids from a list, from a JAX array and under jit, which must agree."""

    def convert(value):
        return to_segment_ids(**{name: value}, **options)

    host, *others = convert(value), convert(jax.numpy.asarray(value))
    others.append(jax.jit(convert)(np.int32(value)))
    assert type(host) is np.ndarray and host.dtype == np.int32
    assert all(isinstance(ids, jax.Array) and ids.tolist() == host.tolist() for ids in others)
    return host.tolist()


@pytest.mark.parametrize(
    ("name", "value", "ids"),
    [
        ("positions", [[0, 1, 2, 0, 1, 0]], [1, 1, 1, 2, 2, 3]),
        ("positions", [[7, 8, 0, 1, -1, -1]], [1, 1, 2, 2, 0, 0]),
        ("positions", [[1, 2, 3, 1, 2, 3]], [1, 1, 1, 2, 2, 2]),
        ("positions", [[2, 3, 4, 2, 3, -1]], [1, 1, 1, 2, 2, 0]),
        ("positions", [[0, 1, -1, 2, -1, 4]], [1, 1, 0, 1, 0, 1]),
        ("lengths", [[2, 3, 0, -1]], [1, 1, 2, 2, 2, 0]),
        ("lengths", [[2, 0, 4]], [1, 1, 3, 3, 3, 3]),
        ("cu_seqlens", [0, 2, 5], [1, 1, 2, 2, 2, 0]),
        ("cu_seqlens", [[0, 2, 5, 5, 5]], [1, 1, 2, 2, 2, 0]),
        ("cu_seqlens", [[0, 2, 6, 0, -1]], [1, 1, 2, 2, 2, 2]),
    ],
)
def test_each_form(name, value, ids):
    assert every_way(name, value, length=6) == [ids]


@hypothesis.given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_the_three_forms_agree(lengths):
    want, length = [np.repeat(np.arange(len(lengths)) + 1, lengths).tolist()], sum(lengths)
    positions = np.concatenate([np.arange(n) for n in lengths])[None]
    assert to_segment_ids(positions=positions).tolist() == want
    assert to_segment_ids(lengths=[lengths], length=length).tolist() == want
    assert to_segment_ids(cu_seqlens=np.cumsum([0, *lengths]), length=length).tolist() == want


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("lengths", [4, 3, 0], "more than the 6 tokens"),
        ("lengths", [2**31 - 1, 2**31 - 1, 4], "more than the 6 tokens"),
        ("cu_seqlens", [0, 4, 2], "decrease"),
        ("cu_seqlens", [3, 5], "start with 3"),
        ("positions", [2, 3, 4, 2, 3, 1], "position 2 follows 4"),
        ("positions", [0, 1, 2, 3, 1, 1], "position 1 follows 3"),
        ("positions", [0, 0, 0, 2, 3, 0], "position 2 follows 0.*M-RoPE"),
        ("positions", [5, 5, 5, 6, 7, 8], "position 5 follows 5"),
    ],
)
def test_a_row_that_does_not_fit_raises_or_becomes_a_bad_row(name, row, cause):
    rows = np.int32([np.arange(len(row)), row])
    with pytest.raises(SegmentError, match=f"row 1: .*{cause}"):
        to_segment_ids(**{name: rows}, length=6)
    ids = jax.jit(lambda rows: to_segment_ids(**{name: rows}, length=6))(rows)
    with pytest.raises(SegmentError, match="row 1"):
        check_segments(ids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        (dict(positions=[[0]], lengths=[[1]]), "exactly one"),
        (dict(lengths=[[1]]), "Pass that as length"),
        (dict(lengths=[1, 2], length=4), r"lengths\[None\].*lengths\[:, None\]"),
        (dict(positions=[[0, 1]], length=4), "Leave length out"),
        (dict(positions=np.zeros((3, 1, 4), int)), "M-RoPE"),
        (dict(positions=[[0.5]]), "must hold integers"),
        (dict(lengths=[[2**32 + 3]], length=4), "outside int32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        to_segment_ids(**arguments)


def test_a_data_loader_need_not_import_jax():
    python(
        "import sys, te_compat\n"
        "te_compat.to_segment_ids(lengths=[[1, 2]], length=4)\n"
        "assert 'jax' not in sys.modules"
    )
