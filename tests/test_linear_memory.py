"""No array of these programs has an entry for each pair of query and key. They are only traced."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from harness import checks
from harness.environment import current
from te_compat import UnsupportedError
from te_compat._src.te import bindings

pytestmark = pytest.mark.thorough

LENGTH = 2**16
TOKENS = jax.ShapeDtypeStruct((1, LENGTH), jnp.int32)
ARRAYS = {
    "blocks and branches": dict(bidirectional=TOKENS, branches=TOKENS),
    "bias and mask over keys": dict(
        bias=jax.ShapeDtypeStruct((2, 1, LENGTH), jnp.float32),
        mask=jax.ShapeDtypeStruct((LENGTH,), bool),
    ),
    "offset and lengths": dict.fromkeys(
        ("query_offset", "key_value_seq_lengths"), jax.ShapeDtypeStruct((1,), jnp.int32)
    ),
    "no packed kernel": {},
}


def largest_array(implementation, arrays, **options):
    def attend(operands, arrays):
        ids, others = arrays
        given = dict(options, is_causal=True, max_segments_per_seq=8, **others)
        return checks.attention(implementation, **given)(operands, ids)

    x = jax.ShapeDtypeStruct((1, LENGTH, 2, 64), jnp.bfloat16)
    passes = checks.both_passes(attend, checks.has_backward(implementation))
    program = str(jax.make_jaxpr(passes)(dict(query=x, key=x, value=x), (TOKENS, arrays), x))
    shapes = set(re.findall(r":\w+\[([\d,]+)\]", program))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.nvidia
@pytest.mark.parametrize("name", ARRAYS)
def test_no_array_is_quadratic(monkeypatch, implementation, name):
    if implementation == "te" and name == "no packed kernel":
        monkeypatch.setattr(bindings, "compute_capability", lambda: 80)
    elif implementation == "te" and current.before("2.2"):
        pytest.skip("older releases lack statistics by token, or a bottom-right diagonal")
    assert 128 * LENGTH <= largest_array(implementation, ARRAYS[name]) <= 2048 * LENGTH


@pytest.mark.te
@pytest.mark.nvidia
def test_branches_with_a_window_are_left_to_xla():
    arrays, window = dict(branches=TOKENS), dict(local_window_size=(99, 0))
    with pytest.raises(UnsupportedError, match=r"(?s)a window beside branches.*Use fewer"):
        largest_array("te", arrays, **window)
    assert largest_array(("te", "xla"), arrays, **window) <= 2048 * LENGTH
