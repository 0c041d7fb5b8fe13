"""What a polyfill consists of."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from te_compat._src.call import Operands
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall

Attend = Callable[[Operands, Spans | None], jax.Array]


class Polyfill(NamedTuple):
    name: str
    simplify: Callable[[KernelCall], KernelCall | None]
    """The simpler call that this polyfill makes, or None if it does not apply."""
    run: Callable[[KernelCall, Attend, Operands, Spans | None], jax.Array]
    """Computes a call, given a function that computes the simpler one."""
