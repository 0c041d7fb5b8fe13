"""Wrong ranks, shapes, dtypes and option values get an error of ours that names the argument."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_compat
from te_compat import ArgumentError, ArgumentTypeError, TECompatError, fused_attention
from te_compat._src.attention import Keywords
from te_compat._src.descriptor import _Descriptor


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


IDS = ones(2, 8, dtype=np.int32)
GOOD = dict(query=ones(2, 8, 4, 16), key=ones(2, 8, 2, 16), value=ones(2, 8, 2, 16), segments=IDS)
NONE = (np.zeros(0),) * 2
WRONG_VALUES = [
    (dict(query=ones(8, 4, 16)), r"\[batch, length, heads, head_dim\].*query \(8, 4, 16\)"),
    (dict(query=ones(2, 0, 4, 16)), "no empty axis"),
    (dict(query=ones(3, 8, 4, 16)), "same batch"),
    (dict(query=ones(2, 8, 3, 16)), "multiple of key's"),
    (dict(query=ones(2, 8, 4, 8)), "same head_dim"),
    (dict(value=ones(2, 7, 2, 16)), "same batch, length and heads"),
    (dict(segments=IDS[0]), r"segments must have shape \[batch, length\]"),
    (dict(segments=IDS[:, :7]), r"segments has shape \(2, 7\)"),
    (dict(segments=[IDS, IDS]), "as a tuple"),
    (dict(segments=(IDS,) * 3), "needs 2 items"),
    (dict(segments=(IDS, IDS[:1])), "same batch"),
    (dict(segments=[[1] * 8, [1] * 7]), "unequal length"),
    (dict(key=ones(2, 9, 2, 16), value=ones(2, 9, 2, 16)), "for cross-attention"),
    (dict(segments=te_compat.segment_descriptor(IDS), pad_id=5), "a descriptor pads with 0"),
    (dict(segments=_Descriptor(NONE, NONE, (IDS, IDS), NONE)), "one position a token"),
    (dict(segments=_Descriptor((IDS, IDS), NONE, NONE, NONE)), "one length a row"),
    (dict(segments=_Descriptor((IDS[0], IDS[0]), NONE, NONE, NONE)), r"shape \[2\]"),
    (dict(max_segments_per_seq=0), "max_segments_per_seq must be 1 or more"),
    (dict(causal_alignment="lower_right"), "'top_left' or 'bottom_right'"),
    (dict(local_window_size=(-1, 0)), "Write None"),
    (dict(local_window_size=(1, 2, 3)), "pair"),
    (dict(scale=float("nan")), "scale must be finite"),
    (dict(bias=ones(2, 2, 8, 8)), "bias must broadcast"),
    (dict(bias=ones(1, 1, 1, 1, 1)), "bias must broadcast"),
    (dict(sinks=ones(1, 4, 1, 1)), r"shape \(4,\)"),
    (dict(dropout_rate=0.1), "needs a dropout_key"),
    (dict(dropout_rate=1.0), "less than 1"),
    (dict(implementation="cudnn"), "'te' or 'xla'"),
    (dict(implementation=("te", "cudnn")), "'te' or 'xla'"),
    (dict(implementation=()), "implementation is empty"),
    (dict(max_segments_per_seq=-1), "Pass None for no limit"),
    (dict(segments=ones(2, 4, 8, 8)), "looks like a bias. Pass it by name"),
    (dict(segments=ones(2, 1, 8, 8, dtype=bool)), "looks like a mask. Pass it by name"),
    (dict(segments=np.int32([0, 3, 8])), "cu_seqlens.*to_segment_ids"),
    (dict(segments=_Descriptor((np.int64([2**32 + 3, 1]),) * 2, NONE, NONE, NONE)), "int32"),
    (dict(query_seq_lengths=np.int64([2**32 + 3, 1])), "4294967299, which is outside int32"),
    (dict(key_value_seq_lengths=[[3, 5]] * 2), r"one length a row, shape \(2,\)"),
    (dict(mask=ones(2, 8, 8, dtype=bool)), r"mask must broadcast.*\[:, None\]"),
    (dict(logits_soft_cap=0), "must be positive"),
]
WRONG_TYPES = [
    (dict(query=ones(2, 8, 4, 16, dtype=np.int32)), "query must have a float dtype"),
    (dict(query=ones(2, 8, 4, 16, dtype=np.float16)), "one dtype"),
    (dict(mask=ones(8, 8)), "mask must be bool"),
    (dict(query_seq_lengths=[1.5, 2]), "must hold integers"),
    (dict(return_residual="yes"), "return_residual must be a bool"),
    (dict(key="k"), "key must be an array"),
    (dict(segments=ones(2, 8)), "not dtype bfloat16"),
    (dict(segments={"ids": IDS}), "not dict"),
    (dict(segments=_Descriptor((np.ones(2),) * 2, NONE, NONE, NONE)), "must hold integers"),
    (dict(max_segments_per_seq=2.0), "must be an integer"),
    (dict(max_segments_per_seq=True), "must be an integer"),
    (dict(pad_id=0.5), "pad_id must be an integer"),
    (dict(is_causal="no"), "is_causal must be a bool"),
    (dict(local_window_size=1.5), "local_window_size must be an integer"),
    (dict(scale=[1.0]), "scale must be a number"),
    (dict(bias=ones(8, 8, dtype=bool)), "bias must have a float dtype"),
    (dict(dropout_rate=0.1, dropout_key=0), "one key"),
    (dict(dropout_rate=0.1, dropout_key=jax.random.split(jax.random.key(0))), "one key"),
]


@pytest.mark.parametrize(("change", "message"), WRONG_VALUES + WRONG_TYPES)
def test_wrong_argument(implementation, change, message):
    with pytest.raises(ArgumentError, match=message) as raised:
        fused_attention(**GOOD | {"implementation": implementation} | change)
    assert isinstance(raised.value, ValueError) and isinstance(raised.value, TECompatError)
    assert isinstance(raised.value, TypeError) == any(change is c for c, _ in WRONG_TYPES)


@pytest.mark.parametrize(
    "option",
    [dict(logits_soft_cap=0.5), dict(is_causal=True), dict(max_segments_per_seq=2)],
    ids=str,
)
def test_a_traced_option_says_how_to_make_it_static(option):
    with pytest.raises(ArgumentTypeError, match=r"is traced.*static_argnames"):
        jax.jit(lambda option: fused_attention(**GOOD, **option))(option)


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (te_compat.SegmentError(3, "cause", "Mend."), ValueError),
        (te_compat.UnsupportedError("feature", "needs", "found", "mend"), NotImplementedError),
    ],
)
def test_errors_can_leave_a_worker_process(error, builtin):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, builtin) and isinstance(copy, TECompatError)
    assert (str(copy), vars(copy)) == (str(error), vars(error))


def test_the_overloads_have_the_keywords_of_the_signature():
    parameters = inspect.signature(fused_attention).parameters.values()
    keywords = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
    assert keywords == Keywords.__annotations__ | dict(return_residual=bool, return_max_logit=bool)
