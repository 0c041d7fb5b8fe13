"""Gathers TransformerEngine's warnings in a pytest run, and fails tests that ran unfused."""

import contextlib
import importlib.util
import os
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Generator
from types import FrameType
from typing import Any

import pytest

from te_compat._src.text import printable

_FRAMEWORKS = {
    *("transformer_engine", "te_compat", "jax", "jaxlib", "flax", "equinox", "haiku", "praxis"),
    *("optax", "_pytest", "pluggy", *sys.stdlib_module_names),
}
_UNFUSED = "unfused attention"
_QUIET_FALLBACK = f"Ran {_UNFUSED} without a warning: NVTE_FUSED_ATTN defaults to 0 before 2.10."


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("te-compat").addoption(
        "--te-fail-on-unfused",
        action="store_true",
        help="fail a test in which a TransformerEngine layer falls back to unfused attention",
    )


def pytest_configure(config: pytest.Config) -> None:
    gatherer = _Gatherer(config)
    config.pluginmanager.register(gatherer)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(warnings, "warn", gatherer.warn)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        self._root = f"{config.rootpath}{os.sep}"
        self._is_strict = config.getoption("--te-fail-on-unfused")
        self._original_warn = warnings.warn
        self._fresh: list[str] = []
        """The warnings that have not been attached to a test's report yet."""
        self._counts: Counter[str] = Counter()

    def _record(self, frame: FrameType, text: str) -> None:
        callers = (caller for caller, _ in traceback.walk_stack(frame))
        user = next((caller for caller in callers if _package(caller) not in _FRAMEWORKS), frame)
        path = user.f_code.co_filename.removeprefix(self._root)
        self._fresh.append(printable(f"{path}:{user.f_lineno}: {' '.join(text.split())}"))

    def warn(
        self, message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **options: Any
    ) -> None:
        __tracebackhide__ = True
        if _package(caller := sys._getframe(1)) == "transformer_engine":
            kind = type(message) if isinstance(message, Warning) else category or UserWarning
            self._record(caller, f"{kind.__name__}: {message}")
        level = max(stacklevel, 2 if options.get("skip_file_prefixes") else 1)
        self._original_warn(message, category, level + 1, *rest, **options)

    def _intercept(self, method: Any, arguments: Any, options: Any, context: Any) -> Any:
        is_unfused = type(context.module).__name__ == "_UnfusedDotProductAttention"
        was_told = any(_UNFUSED in text for text in self._fresh)
        if is_unfused and not was_told and "NVTE_FUSED_ATTN" not in os.environ:
            self._record(sys._getframe(), _QUIET_FALLBACK)
        return method(*arguments, **options)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        with contextlib.ExitStack() as stack:
            if self._is_strict and importlib.util.find_spec("flax"):
                import flax.linen

                stack.enter_context(flax.linen.intercept_methods(self._intercept))
            yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        # pytest-xdist sends each report to the main process, and the warnings travel with it.
        report.te_compat_warnings, self._fresh = self._fresh, []
        fallbacks = [text for text in report.te_compat_warnings if _UNFUSED in text]
        if fallbacks and self._is_strict and not report.failed:
            vars(report).pop("wasxfail", None)
            report.outcome = "failed"
            lines = [f"TransformerEngine fell back to {_UNFUSED}:", *dict.fromkeys(fallbacks)]
            report.longrepr = "\n".join(lines)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._counts.update(getattr(report, "te_compat_warnings", ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self._counts + Counter(self._fresh)
        if counts:
            terminalreporter.section("TransformerEngine warnings")
        for text, count in sorted(counts.items()):
            terminalreporter.line(text + f" ({count} times)" * (count > 1))
