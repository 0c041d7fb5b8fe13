"""Trials run in a thread of their own, which has none of the caller's tracers, mesh or settings."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


class _TrialThread(threading.Thread):
    pass


def start(function: Callable[[], _Result]) -> Future[_Result]:
    """An executor would not do: it takes no work once the main thread has ended."""
    outcome: Future[_Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    _TrialThread(target=work, name="te_compat trial").start()
    return outcome


def is_current() -> bool:
    return isinstance(threading.current_thread(), _TrialThread)
