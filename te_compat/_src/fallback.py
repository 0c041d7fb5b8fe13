"""The default on a GPU: where ``"te"`` cannot serve a call, ``"xla"`` does, with one warning."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from te_compat._src.jax_ext.flags import standard_flags
from te_compat.errors import FallbackWarning, UnsupportedError

_Arrays = TypeVar("_Arrays")
_Result = TypeVar("_Result")

_already_said: set[str] = set()


def warn(refusal: UnsupportedError) -> None:
    """Once for each call that differs, however many layers make it."""
    message = f'te_compat runs this call on the slower "xla" implementation. {refusal}'
    if message not in _already_said:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _already_said.add(message)


def if_differentiated(
    usual: Callable[[_Arrays], _Result], instead: Callable[[_Arrays], _Result], arrays: _Arrays
) -> _Result:
    """``usual(arrays)``, but both passes of `instead` where a gradient is asked for."""

    @standard_flags()
    def forward(arrays: _Arrays) -> tuple[_Result, Any]:
        return jax.vjp(instead, arrays)

    @standard_flags()
    def backward(pull_back: Any, cotangent: _Result) -> Any:
        return pull_back(cotangent)

    function = jax.custom_vjp(standard_flags()(usual))
    function.defvjp(forward, backward)
    return function(arrays)
