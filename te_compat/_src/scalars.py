"""Checks of the options that must be plain Python values when a call is traced."""

import math
from typing import Any, TypeVar

import numpy as np

from te_compat.errors import ArgumentError, ArgumentTypeError

_Word = TypeVar("_Word", bound=str)


def _scalar(name: str, value: Any, kinds: str, wanted: str) -> Any:
    try:
        array = np.asarray(value)
    except TypeError as error:  # JAX refuses to convert a tracer.
        raise ArgumentTypeError(
            f"{name} is traced, but it shapes the compiled program and must be {wanted} known at "
            "trace time. Close over it, or name it in jit's static_argnames."
        ) from error
    except ValueError:
        array = np.empty(0)
    if "float" in array.dtype.name:  # NumPy does not know bfloat16 as a float.
        array = array.astype(np.float64)
    if array.ndim or array.dtype.kind not in kinds:
        raise ArgumentTypeError(f"{name} must be {wanted}, not {value!r}.")
    return array.item()


def integer(name: str, value: Any, *, least: int | None = None) -> int:
    number: int = _scalar(name, value, "iu", "an integer")
    if least is not None and number < least:
        raise ArgumentError(f"{name} must be {least} or more, not {number}.")
    return number


def real(name: str, value: Any) -> float:
    number = float(_scalar(name, value, "iuf", "a number"))
    if not math.isfinite(number):
        raise ArgumentError(f"{name} must be finite, not {number}.")
    return number


def flag(name: str, value: Any) -> bool:
    return bool(_scalar(name, value, "b", "a bool"))


def choice(name: str, value: Any, *allowed: _Word) -> _Word:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}.")
    return allowed[allowed.index(value)]


def pad_id(value: Any) -> int | None:
    return None if value is None else integer("pad_id", value)


def segment_limit(value: Any) -> int | None:
    if value is None:
        return None
    limit = integer("max_segments_per_seq", value)
    if limit < 1:
        raise ArgumentError(
            f"max_segments_per_seq must be 1 or more, not {limit}. Pass None for no limit."
        )
    return min(limit, np.iinfo(np.int32).max)
