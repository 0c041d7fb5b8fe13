"""A plan: how an implementation will compute a call. The log, the doctor and the tests read it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat.errors import UnsupportedError

Attend = Callable[[Operands, Mask], Results]


@dataclass(frozen=True)
class Bound:
    """Like ``functools.partial``, but equal if its parts are, so that ``jit`` traces it once."""

    function: Callable[..., Results]
    fixed: tuple[Hashable, ...]

    def __call__(self, operands: Operands, mask: Mask) -> Results:
        return self.function(*self.fixed, operands, mask)


class Refusal(NamedTuple):
    """An `UnsupportedError` that is not raised yet."""

    feature: str
    needs: str
    found: str
    suggestion: str

    def error(self) -> UnsupportedError:
        return UnsupportedError(self.feature, self.needs, self.found, self.suggestion)


@dataclass(frozen=True)
class Plan:
    attend: Bound
    kernel: str = ""
    """The fused kernel's call, in words. Empty in plain JAX."""
    polyfills: tuple[str, ...] = ()
    """Their names, from the outermost in."""
    reason: str = ""
    """Why the kernel needs them."""
    extra_pass: str = ""
    """Any further forward pass, and what it is for."""
    untried: str = ""
    """Why a trial that was due did not run."""
    around: str = ""
    """What context parallelism does around all this."""
    backward_refusal: Refusal | None = None
    """Raised if the call is differentiated."""
    marks_bad_rows: bool = False
    """`attend` writes NaN into the output itself. That pays where the output is the buffer which
    the backward pass keeps: marking it afterwards would take a pass over it, and a copy to keep."""

    @property
    def is_native(self) -> bool:
        """Whether nothing is built around the kernel."""
        return not (self.polyfills or self.extra_pass)

    def __str__(self) -> str:
        text = f"the fused kernel ({self.kernel})" if self.kernel else "plain JAX"
        if self.around:
            text = f"{self.around} around {text}"
        if self.polyfills:
            text += f", with {' and '.join(self.polyfills)}, because {self.reason}"
        if self.untried:
            text += f"; its trial was skipped, as {self.untried}"
        return f"{text}; {self.extra_pass}" if self.extra_pass else text


_recording: ContextVar[list[Plan] | None] = ContextVar("recording", default=None)


@contextlib.contextmanager
def recorded_plans() -> Iterator[list[Plan]]:
    """The plan of each call that this thread traces inside the block."""
    plans: list[Plan] = []
    token = _recording.set(plans)
    try:
        yield plans
    finally:
        _recording.reset(token)


def record(plan: Plan) -> None:
    if (plans := _recording.get()) is not None:
        plans.append(plan)
