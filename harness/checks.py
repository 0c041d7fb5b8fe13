"""Drawing problems, running them forward and backward, and comparing with the oracle."""

import itertools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from harness import gaps, structure
from te_compat import fused_attention
from te_compat._src import reference

_MASK_OPTIONS = ("pad_id", "is_causal", "causal_alignment", "local_window_size")
_LOGIT_OPTIONS = ("scale", "logits_soft_cap")
PLACES = ("bidirectional", "branches", "query_offset")
ROUNDING = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5, "float64": 2e-5}


@dataclass(frozen=True)
class Shape:
    """Most tests keep these sizes, so that the real library builds few kernels."""

    batch: int = 3
    q_length: int = 136
    kv_length: int | None = None
    heads: int = 4
    kv_heads: int | None = None
    qk_dim: int = 64
    v_dim: int | None = None
    dtype: str = "bfloat16"
    extras: dict = field(default_factory=dict)
    """The shapes of bias and sinks."""

    def draw(self, seed=0):
        """Operands, and a cotangent for the output, as NumPy arrays."""
        rng = np.random.default_rng(seed)
        kv = self.batch, self.kv_length or self.q_length, self.kv_heads or self.heads
        q, v_dim = (self.batch, self.q_length, self.heads), self.v_dim or self.qk_dim
        shapes = {"query": (*q, self.qk_dim), "key": (*kv, self.qk_dim), "value": (*kv, v_dim)}
        shapes |= self.extras | {"d_output": (*q, v_dim)}
        arrays = {k: rng.normal(size=s).astype(jnp.dtype(self.dtype)) for k, s in shapes.items()}
        if "sinks" in arrays:
            arrays["sinks"] = arrays["sinks"].astype(np.float32) + 2
        return arrays, arrays.pop("d_output")

    def unpacked_ids(self):
        return tuple(
            np.ones((self.batch, n), int) for n in (self.q_length, self.kv_length or self.q_length)
        )


def random_row(rng, length, ids):
    """A row with one run for each of `ids`, and padding at random between and around them."""
    runs = [0] * rng.integers(0, 3) + [1] * len(ids)
    runs = rng.permutation(runs or [0])
    if len(ids) > 1 and not runs[0]:  # Two documents after a leading 0 would need pad_id.
        runs[runs.argmax()], runs[0] = 0, 1
    sizes = np.diff([0, *np.sort(rng.choice(length - 1, len(runs) - 1, replace=False)) + 1, length])
    runs[runs == 1] = ids
    return np.repeat(runs, sizes)


def random_ids(rng, shape, most):
    """Self-attention ids of every awkward kind: unordered, repeated, huge, padded with -1."""
    rows = []
    for _ in range(shape.batch):
        ids = rng.choice([1, 2, 3, 7, 900001, 2**31 - 1], rng.integers(0, most + 1))
        ids = [value for value, _ in itertools.groupby(ids)]  # Or padding could make a hole.
        row = random_row(rng, shape.q_length, ids)
        rows.append(np.where(row == 0, rng.choice([0, -1, -100]), row))
    return np.array(rows, np.int32)


def random_pairs(rng, shape, most):
    """Cross-attention ids: in no order of value, and some on one side only."""
    sides = [], []
    for _ in range(shape.batch):
        ids = rng.permutation(50)[:most] + 1
        for rows, length in zip(sides, (shape.q_length, shape.kv_length), strict=True):
            rows.append(random_row(rng, length, ids[rng.random(most) < 0.8]))
    return tuple(np.array(rows, np.int32) for rows in sides)


def visibility(segments, mask=None, query_seq_lengths=None, key_value_seq_lengths=None, **options):
    """``[batch, heads or 1, q, kv]``. Lengths make padding of the tokens past them."""
    if any(options.get(name) is not None for name in PLACES):
        visible = _with_places(segments, **options)
        for axis, ends in (1, query_seq_lengths), (2, key_value_seq_lengths):
            if ends is not None:
                visible &= np.expand_dims(np.arange(visible.shape[axis]) < np.c_[ends], 3 - axis)
        return visible[:, None] & (True if mask is None else mask)
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        if not isinstance(segments, tuple):
            segments = (numbered(segments, options.pop("pad_id", 0)),) * 2
        segments = tuple(
            ids if ends is None else np.where(np.arange(ids.shape[1]) < np.c_[ends], ids, 0)
            for ids, ends in zip(segments, (query_seq_lengths, key_value_seq_lengths), strict=True)
        )
    masks = {name: options[name] for name in _MASK_OPTIONS if options.get(name) is not None}
    return reference.visibility(segments, **masks)[:, None] & (True if mask is None else mask)


def numbered(segments, pad_id=0):
    """Ids with a number of its own for each document, and 0 at padding."""
    numbers = np.zeros(np.shape(segments), int)
    for row, ids in zip(numbers, segments, strict=True):
        for _, start, length in reference.documents(ids, pad_id):
            row[start : start + length] = start + 1
    return np.where(np.asarray(segments) == pad_id, 0, numbers)


def _with_places(segments, q_length, query_offset=None, local_window_size=None, **options):
    window = local_window_size
    left, right = window if isinstance(window, tuple) else (window, window)
    visible = structure.whole_rows(
        numbered(segments),
        (left, 0 if options.get("is_causal") else right),
        *map(options.get, ("bidirectional", "branches")),
    )
    return structure.from_offset(visible, 0 if query_offset is None else query_offset, q_length)


def expected(operands, d_output, segments, **options):
    """The results that `both_passes` should give, and the keys that any head of a query sees."""
    visible = visibility(segments, q_length=d_output.shape[1], **options)
    scale, cap = map(options.get, _LOGIT_OPTIONS)
    want = reference.attention(operands, visible, d_output, scale, cap)
    if options.get("return_residual") or options.get("return_max_logit"):
        want["lse"], want["max_logit"] = reference.statistics(operands, visible, scale, cap)
    return want, visible.any(axis=1)


def with_nan_at(padding, array):
    return np.where(padding[..., None, None], np.nan, array).astype(array.dtype)


def both_passes(attend, backward=True):
    """From ``attend(operands, segments)``, a function that also returns every gradient."""

    def split(operands, segments):
        results = attend(operands, segments)
        return results if isinstance(results, tuple) else (results, {})

    def run(operands, segments, d_output):
        if not backward:
            output, extras = split(operands, segments)
            return {"output": output, **extras}
        output, pull_back, extras = jax.vjp(lambda x: split(x, segments), operands, has_aux=True)
        return {"output": output, **extras, **pull_back(d_output)[0]}

    return run


def attention(implementation, **options):
    """With extra results, the function returns the output and a dict of those."""
    extras = {"lse": "return_residual", "max_logit": "return_max_logit"}
    names = [name for name, flag in extras.items() if options.get(flag)]

    def attend(operands, segments):
        results = fused_attention(
            **operands, segments=segments, implementation=implementation, **options
        )
        return (results[0], dict(zip(names, results[1:], strict=True))) if names else results

    return attend


def checked(implementation, operands, d_output, ids, traced, **options):
    """Check both passes against the oracle, with NaN in whatever sees or is seen by nothing.

    `ids` may be None. They and the arguments in the dict `traced` are inputs of the program.
    """

    def attend(operands, arrays):
        return attention(implementation, **options, **arrays[1])(operands, arrays[0])

    backward = has_backward(implementation)
    oracle_ids = np.ones(operands["key"].shape[:2], int) if ids is None else ids
    want, visible = expected(operands, d_output, oracle_ids, **options, **traced)
    blind, unseen = ~visible.any(axis=2), ~visible.any(axis=1)
    idle = dict(query=blind, key=unseen, value=unseen)
    spoiled = operands | {name: with_nan_at(idle[name], operands[name]) for name in idle}
    arguments = spoiled, (ids, traced), with_nan_at(blind, d_output)
    program = compiled(implementation, both_passes(attend, backward), *arguments, backward=backward)
    assert_right(program(*arguments), want, visible)


def has_backward(implementation, uses=""):
    """False where the backward pass is a known gap; `test_features` checks that it is refused."""
    return not gaps.gaps_of(implementation, f"{uses} backward")


def compiled(implementation, function, *arguments, backward=True):
    """`function` compiled, with proof from the program that the right kernel is in it."""
    program = jax.jit(function).lower(*arguments).compile()
    text = program.as_text()
    assert ("te_fused_attn_forward" in text) == (implementation == "te")
    assert ("te_fused_attn_backward" in text) == (implementation == "te" and backward)
    assert "python_cpu_callback" not in text and "python_gpu_callback" not in text
    return program


def prepared(implementation, operands, segments, d_output, uses="", **options):
    """Attention compiled for these shapes, with its backward pass wherever there is one."""
    backward = has_backward(implementation, uses)
    function = both_passes(attention(implementation, **options), backward)
    return compiled(implementation, function, operands, segments, d_output, backward=backward)


def as_float(array):
    return np.asarray(array).astype(np.float32)


def assert_right(got, want, visible=None, rows=slice(None)):
    """Equal to within rounding, and exactly zero at tokens that see or are seen by nothing."""
    rounding = ROUNDING[str(got["output"].dtype)]
    for name, array in got.items():
        found, right = as_float(array), want[name]
        assert found.shape == right.shape, name
        if name in ("lse", "max_logit"):
            assert array.dtype == np.float32
            at = rows if name == "lse" else ...
            np.testing.assert_allclose(found[at], right[at], 1e-5, rounding, err_msg=name)
            continue
        if visible is not None and name not in ("bias", "sinks"):
            idle = ~visible.any(axis=2 if name in ("output", "query") else 1)
            assert not found[rows][idle[rows]].any(), f"{name} is not zero at padding"
        error = np.abs(found[rows] - right[rows]).max()
        assert error <= rounding * max(np.abs(right[rows]).max(), 1), f"{name} is off by {error}"
