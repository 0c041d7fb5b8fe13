"""Running one draw, and saying what is wrong with its results."""

import copy
import warnings

import numpy as np

from harness.checks import ROUNDING
from te_compat import UnsupportedError
from tests.fuzz import dense, problems
from tests.fuzz.calls import Program

REFUSED = "refused"
_SHARED = "sinks", "scale", "max_logit"


class WrongError(Exception):
    """The arguments are what is wrong, which shrinking keeps the same, and by how much."""


def verdict(chosen):
    """None, `REFUSED`, or a pair of what is wrong and the details."""
    s = problems.settle(chosen)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _check(s)
    except WrongError as error:
        return error.args
    except Exception as error:
        if isinstance(error, UnsupportedError) and _may_be_refused(s):
            return REFUSED
        return type(error).__name__, str(error)[:600]
    return None


def _may_be_refused(s):
    """The limits that docs/context-parallelism.md and docs/attention.md state."""
    in_steps = s.strategy in ("ring", "all_gather")
    return (in_steps and (s.implementation == "te" or s.is_dense)) or s.mesh == "partial shard_map"


def _check(s):
    program, arrays = Program(s), problems.draw_arrays(s, seed=0)
    visible = problems.visible(s, arrays)
    want, magnitudes = dense.attention(s, arrays, visible)
    got = program(_spoiled(s, arrays))
    if s.bad_row and not np.isnan(got["output"][1][arrays["q_documents"][1] > 0]).all():
        raise WrongError("a bad row is not NaN at every real token", "")
    _check_padding(s, got, visible)
    if s.dropout:
        _check_dropout(s, got, arrays)
        return
    _compare("against the reference", s, got, want, magnitudes)

    if s.traced:  # These run the same compiled program again.
        others = problems.draw_arrays(s, seed=1)
        first = _by_row(s, program(_spoiled(s, others)), [0])
        _compare("if other rows change", s, first, _by_row(s, got, [0]), magnitudes, slice(None))
        _check_unseen_keys(s, program, arrays, visible, got)
    if s.other_route:
        plain = copy.copy(s)
        plain.implementation, plain.transform = "xla", "jit"
        plain.mesh = plain.strategy = None
        _compare("on another route", s, got, Program(plain)(arrays), magnitudes)


def _spoiled(s, arrays):
    if not s.nan_in_padding:
        return arrays
    queries, keys = problems.real_documents(arrays)
    sides = dict(query=queries, d_output=queries, d_lse=queries, key=keys, value=keys)
    spoiled = {name: arrays[name].copy() for name in sides}
    for name, documents in sides.items():
        spoiled[name][documents == 0] = np.nan
    return arrays | spoiled


def _good_rows(s):
    return [row for row in range(s.batch) if not (s.bad_row and row == 1)]


def _by_row(s, results, rows):
    """These rows of the results that have rows."""
    shared = _SHARED + ("bias",) * (s.bias is not None and s.bias[0] == "1")
    return {name: array[rows] for name, array in results.items() if name not in shared}


def _compare(how, s, got, want, magnitudes, rows=None):
    if s.bad_row and rows is None:
        got, want = (_by_row(s, results, _good_rows(s)) for results in (got, want))
    for name, found in got.items():
        right, rounding = want[name], 1.5 * ROUNDING[s.dtype]
        if name in ("lse", "max_logit"):
            is_close = np.isclose(found, right, 1e-5, max(2 * rounding, 0.01))
        else:
            size = max(np.abs(right).max(), magnitudes.get(name, 0), 1)
            is_close = np.abs(found - right) <= rounding * size
        if not is_close.all():
            at = tuple(map(int, np.argwhere(np.atleast_1d(~is_close))[0][: found.ndim]))
            kind = "NaN" if np.isnan(found[at]) else "wrong"
            raise WrongError(f"{name} is {kind} {how}", f"{found[at]} for {right[at]} at {at}")


def _check_padding(s, got, visible):
    rows = _good_rows(s)
    for name, axes in dict(output=(1, 3), query=(1, 3), key=(1, 2), value=(1, 2)).items():
        if got[name][rows][~visible.any(axis=axes)[rows]].any():
            raise WrongError(f"{name} is not zero at padding", "")


def _check_dropout(s, got, arrays):
    """The output is linear in the values, so both passes must have drawn one mask."""
    rows = _good_rows(s)
    if not all(np.isfinite(got[name][rows]).all() for name in ("output", "query", "key", "value")):
        raise WrongError("dropout gives NaN", "")
    terms = [
        (got[name] * arrays[other].astype(np.float64))[rows]
        for name, other in (("output", "d_output"), ("value", "value"))
    ]
    if abs(terms[0].sum() - terms[1].sum()) > 0.05 * np.sqrt((terms[0] ** 2).sum()):
        raise WrongError("the passes drop different weights", f"{[x.sum() for x in terms]}")


def _check_unseen_keys(s, program, arrays, visible, got):
    query = s.data % s.q_length
    unseen = ~visible[:, :, query].any(axis=1)[..., None, None]
    changed = {
        name: np.where(unseen, -2 * arrays[name], arrays[name]).astype(arrays[name].dtype)
        for name in ("key", "value")
    }
    after, before = ({"output": x["output"][:, query]} for x in (program(arrays | changed), got))
    _compare("if keys change that it does not see", s, after, before, {})
