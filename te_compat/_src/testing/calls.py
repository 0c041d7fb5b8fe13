"""Lists the modelled kernel's calls as they run."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from te_compat._src.testing.config import KernelConfig


@dataclass(frozen=True)
class RecordedCall:
    """One pass of the fused attention kernel, on one device."""

    packed: bool
    """Whether it took packed input, which TransformerEngine calls THD."""
    backward: bool
    layout: str
    """The name of the ``QKVLayout``, such as ``"THD_THD_THD"``."""
    mask: str
    """The name of the ``AttnMaskType``, such as ``"PADDING_CAUSAL_MASK"``."""
    query_shape: tuple[int, int, int, int]
    """The batch, length, heads and head size on that device."""


listeners: list[Callable[[RecordedCall], None]] = []
"""Each is called with every call, on the thread that ran the kernel. None may use JAX."""
_is_kernel_in_use = False


class RecordedCalls(Sequence[RecordedCall]):
    """The calls of a `kernel_calls` block, in the order in which they finished."""

    def __init__(self) -> None:
        self._calls: list[RecordedCall] = []

    def _current(self) -> list[RecordedCall]:
        if self._calls.append in listeners:  # The block is still open.
            wait()
        return self._calls

    def __len__(self) -> int:
        return len(self._current())

    def __getitem__(self, index: Any) -> Any:
        return self._current()[index]

    def __iter__(self) -> Iterator[RecordedCall]:
        return iter(self._current().copy())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(self._calls)


@contextlib.contextmanager
def kernel_calls() -> Iterator[RecordedCalls]:
    """List each run of the modelled attention kernel in this process while the block is open.

    A call is listed when it runs, whenever it was compiled. One that is only traced or compiled,
    or whose result the compiler finds unused, is not. A loop lists a call for each step, and a
    sharded program one for each device. Blocks may nest. JAX runs programs in the background, so
    entering the block, leaving it and reading the list all wait for those that have been started.
    On JAX 0.4, keep a sharded program's results until the block ends, or its calls may be missed.

    Returns:
        A context manager that gives a sequence of the calls, in the order in which they finished.
        Each is one pass on one device. It has the bools ``packed`` and ``backward``; ``layout`` and
        ``mask``, the names of TransformerEngine's ``QKVLayout`` and ``AttnMaskType``; and
        ``query_shape``, which is ``(batch, length, heads, head_dim)`` on that device.
    """
    calls = RecordedCalls()
    wait()
    listeners.append(calls._calls.append)
    try:
        yield calls
    finally:
        try:
            wait()
        finally:
            listeners.remove(calls._calls.append)


def record(config: KernelConfig, *, backward: bool) -> None:
    shape = config.batch, config.q_length, config.heads, config.qk_dim
    call = RecordedCall(config.packed, backward, config.layout, config.mask, shape)
    for listener in listeners.copy():
        listener(call)


@functools.cache
def note_kernel_in_use() -> None:
    """Until a program holds the kernel, `wait` has nothing to wait for and leaves JAX alone."""
    global _is_kernel_in_use
    _is_kernel_in_use = True
    atexit.register(wait)  # A kernel that starts while Python shuts down would hang or crash it.


def wait() -> None:
    """Return when every program that has been started on the CPU has finished."""
    if _is_kernel_in_use:
        from te_compat._src.testing import barrier

        barrier.wait_for_programs()
