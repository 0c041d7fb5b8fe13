"""Where the default runs a call in plain JAX, and the warnings that say so."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from te_compat._src.call import Call
from te_compat._src.jax_ext import lowering
from te_compat.errors import FallbackWarning, UnsupportedError

_already_said: set[str] = set()


def warn(refusal: UnsupportedError) -> None:
    """Once for each call that differs, however many layers make it."""
    message = f'te_compat runs this call on the slower "xla" implementation. {refusal}'
    if message not in _already_said:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _already_said.add(message)


def warning_on_a_gpu(call: Call) -> Call:
    """The same call. A program that holds it warns if it is lowered for a GPU."""
    spans = call.mask.spans_for(call.operands.sizes)
    spans = spans._replace(q_length=lowering.with_hook(spans.q_length, _warn_on_a_gpu))
    return replace(call, mask=replace(call.mask, spans=spans))


def _warn_on_a_gpu(platforms: Sequence[str]) -> None:
    if {"cuda", "rocm", "gpu"} & set(platforms):
        warnings.warn(
            'te_compat chose the slower "xla" attention, because JAX\'s default backend is no GPU, '
            'but this program is lowered for one. Pass implementation="te" or "xla", or set '
            "TE_COMPAT_IMPLEMENTATION.",
            stacklevel=2,
        )
