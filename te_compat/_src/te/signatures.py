"""Calling a function whose parameters differ between releases, by reading its signature."""

import inspect
from collections.abc import Callable
from typing import Any

from te_compat._src.te.detect import detect
from te_compat.errors import UnsupportedError


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def call(function: Callable[..., Any], **offered: Any) -> Any:
    return function(**select(function, offered))


def select(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the `offered` arguments that `function` names.

    The caller must have checked, with `takes`, any argument whose loss would change the result.
    """
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in offered:
            arguments[name] = offered[name]
        elif parameter.default is parameter.empty and not variadic:
            raise UnsupportedError(
                feature=f"this build's {function.__name__}",
                needs="a signature whose required arguments te_compat knows",
                found=f"{detect()}, which also requires {name!r}",
                mend="Upgrade te_compat, or install a TransformerEngine release that it lists.",
            )
    return arguments
