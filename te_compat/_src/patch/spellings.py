"""Reading a call in the spelling of any release.

Releases have put new parameters between old ones, but never changed the order of two. So one list
holds them all, and a value's type shows whether a call has left one out.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from enum import Enum
from numbers import Integral
from typing import Any

from te_compat._src.te.detect import detect
from te_compat.errors import UnsupportedError

_logger = logging.getLogger("te_compat")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_member(value: Any) -> bool:
    return isinstance(value, Enum)


_PUT_BETWEEN: dict[str, Callable[[Any], bool]] = {
    "softmax_type": _is_member,
    "max_segments_per_seq": _is_count,
    "window_size": lambda value: value is None or isinstance(value, tuple | list),
    "context_parallel_strategy": _is_member,
    "strategy": _is_member,
    "tensor_format": _is_member,
    "batch_size": _is_count,
    "head_dim_v": _is_count,
}
"""Parameters that some releases lack before others that they have, and what each one takes."""
_FIRST_IN_THE_GATE = "is_training"
_OLD_NAMES = {"mask": "sequence_descriptor", "head_dim": "head_dim_qk"}
SCORE_MOD = "score_mod", "score_mod_bprop", "score_mod_tensors", "score_mod_bprop_tensors"


def read(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name. `names` has the parameters of all releases, in their order."""
    tests = _PUT_BETWEEN
    if names[0] == _FIRST_IN_THE_GATE:
        tests = tests | {_FIRST_IN_THE_GATE: lambda value: isinstance(value, Integral)}
    rest, given = iter(names), {}
    for at, value in enumerate(args):
        name = next((x for x in rest if x not in tests or tests[x](value)), None)
        if name is None:
            raise TypeError(f"no release takes {value!r} as positional argument {at + 1}")
        given[name] = value
    for word, value in kwargs.items():
        name = word if word in names else _OLD_NAMES.get(word, word)
        if name in given:
            raise TypeError(f"got multiple values for argument {word!r}")
        given[name] = value
    return given


def served_by(
    ours: Callable[..., Any], theirs: Callable[..., Any] | None, unserved: tuple[str, ...] = ()
) -> Callable[..., Any]:
    """`ours`, whose parameters are those of all releases, in any release's spelling.

    `theirs` is the installed release's own function. It gets a call that uses one of the `unserved`
    parameters, or one that is new to us.
    """
    names = list(inspect.signature(ours).parameters)
    installed = inspect.signature(theirs).parameters if theirs else {}
    foreign = dict.fromkeys(unserved) | {
        name: parameter.default
        for name, parameter in installed.items()
        if name not in names and _OLD_NAMES.get(name) not in names
    }
    at = names.index("return_max_logit") if unserved and "return_max_logit" in names else len(names)
    order = list(dict.fromkeys([*names[:at], *unserved, *names[at:], *foreign]))

    @functools.wraps(ours)
    def serve(*args: Any, **kwargs: Any) -> Any:
        given = read(order, args, kwargs)
        if used := in_use(given, foreign):
            leave_to_te(ours.__name__, used, installed)
            assert theirs is not None
            return theirs(*args, **kwargs)
        return ours(**{name: x for name, x in given.items() if name not in foreign})

    return serve


def in_use(given: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """Those of the `defaults` that are given another value."""

    def differ(value: Any, default: Any) -> bool:
        return value is not default and (type(value) is not type(default) or value != default)

    return [name for name, x in defaults.items() if name in given and differ(given[name], x)]


def leave_to_te(function: str, used: list[str], installed: Iterable[str]) -> None:
    """Say that TransformerEngine's own code gets the call, or raise if this release has none."""
    if lacking := [name for name in used if name not in installed]:
        raise UnsupportedError(
            feature=f"{function} with {', '.join(lacking)}",
            needs="a TransformerEngine release that has it, since te_compat does not serve it",
            found=str(detect()),
            mend="Upgrade TransformerEngine. For a soft cap, call te_compat.fused_attention with "
            "logits_soft_cap.",
        )
    _logger.info(
        "%s runs on TransformerEngine's own code, because te_compat does not serve %s.",
        function,
        ", ".join(used),
    )
