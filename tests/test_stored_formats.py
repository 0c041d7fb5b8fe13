"""What users stored with version 0.1.1 still loads. These bytes were written by that version."""

import base64
import pickle

import flax.serialization
import numpy as np

import te_compat
from harness import checks
from te_compat.flax import DotProductAttention

PICKLES = base64.b64decode(
    "gASVkgEAAAAAAABdlCiMGnRlX2NvbXBhdC5jb250ZXh0X3BhcmFsbGVslIwPQ29udGV4dFBhcmFsbGVslJOUKYGUfZQo"
    "jARheGlzlIwHY29udGV4dJSMBHNpemWUSwSMCHN0cmF0ZWd5lIwKYWxsX2dhdGhlcpSMDWxvYWRfYmFsYW5jZWSUiIwG"
    "bGF5b3V0lIwEYnNoZJR1YowQdGVfY29tcGF0LmVycm9yc5SMDFNlZ21lbnRFcnJvcpSTlEsDjAVjYXVzZZSMBU1lbmQu"
    "lIeUUpR9lCiMA3Jvd5RLA2gRaBGMBG1lbmSUaBJ1YmgOjBBVbnN1cHBvcnRlZEVycm9ylJOUKIwBZpSMAW6UjAFklIwB"
    "bZR0lFKUfZQojAdmZWF0dXJllGgajAVuZWVkc5RoG4wFZm91bmSUaBxoF2gddWJoDowNQXJndW1lbnRFcnJvcpSTlIwB"
    "YZSFlFKUaA6MEUFyZ3VtZW50VHlwZUVycm9ylJOUjAFilIWUUpRoDowNVEVDb21wYXRFcnJvcpSTlIwBY5SFlFKUZS4="
)
REFUSAL_OF_FORWARD_MODE = base64.b64decode(  # From version 0.2.0.
    "gASVgAAAAAAAAACMI3RlX2NvbXBhdC5fc3JjLmpheF9leHQucmV2ZXJzZV9tb2RllIwRX0ZvcndhcmRNb2RlRXJyb3KU"
    "k5QojAFmlIwBbpSMAWSUjAFtlHSUUpR9lCiMB2ZlYXR1cmWUaAOMBW5lZWRzlGgEjAVmb3VuZJRoBYwEbWVuZJRoBnVi"
    "Lg=="
)
CHECKPOINT = base64.b64decode(
    "gaZwYXJhbXOBu19GdXNlZERvdFByb2R1Y3RBdHRlbnRpb25fMIGuc29mdG1heF9vZmZzZXTHIAGTlAEEAQGnZmxvYXQz"
    "MsQQAAAAAAAAgD8AAABAAABAQA=="
)


def test_pickles():
    parallel, segment, unsupported, *others = pickle.loads(PICKLES)
    wanted = te_compat.ContextParallel("context", 4, strategy="all_gather", layout="bshd")
    assert parallel == wanted and hash(parallel) == hash(wanted)
    assert parallel.reorder([list(range(8))]).tolist() == [[0, 7, 1, 6, 2, 5, 3, 4]]
    assert b"_src" not in pickle.dumps(wanted)
    assert isinstance(segment, te_compat.SegmentError)
    assert (segment.row, segment.cause, segment.mend) == (3, "cause", "Mend.")
    assert isinstance(unsupported, te_compat.UnsupportedError)
    assert vars(unsupported) == dict(feature="f", needs="n", found="d", mend="m")
    kinds = te_compat.ArgumentError, te_compat.ArgumentTypeError, te_compat.TECompatError
    assert [(type(error), str(error)) for error in others] == list(zip(kinds, "abc", strict=True))


def test_a_pickled_refusal_of_forward_mode():
    error = pickle.loads(REFUSAL_OF_FORWARD_MODE)
    assert isinstance(error, te_compat.UnsupportedError)
    assert vars(error) == dict(feature="f", needs="n", found="d", mend="m")


def test_a_checkpoint_with_learned_sinks():
    operands, cotangent = checks.Shape(batch=1, q_length=8).draw()
    layer = DotProductAttention(64, 4, softmax_type="learnable", implementation="xla")
    output = layer.apply(flax.serialization.msgpack_restore(CHECKPOINT), **operands)
    operands["sinks"] = np.arange(4.0)
    want = checks.expected(operands, cotangent, np.ones((1, 8)), is_causal=True)
    checks.assert_right({"output": output}, *want)
