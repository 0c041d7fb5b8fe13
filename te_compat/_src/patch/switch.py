"""`patch`: turning the patch on and off. Imports neither JAX nor TransformerEngine."""

import sys
import threading
from contextlib import ExitStack

from te_compat._src.patch import hook


class Patch:
    """What `patch` returns. ``undo()``, or the end of its ``with`` block, takes that call back."""

    def __init__(self, written_for: str | None) -> None:
        self._written_for = written_for

    def undo(self) -> None:
        with _lock:
            if self in _calls:
                _calls.remove(self)
                _update()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(written_for: str | None = None) -> Patch:
    """Make TransformerEngine's (TE's) own attention run on te_compat, in the whole process.

    TE's attention functions and its flax layers then take the spelling of every release, and give
    the result of `fused_attention`. Call it before or after TE is imported: it imports nothing, and
    it also serves names that were imported earlier. If TE is imported already, it clears JAX's
    caches, so that a jitted function is traced again. It may be called several times, and stays on
    until every call is undone.

    Args:
        written_for: The release whose defaults the program relies on, such as ``"2.9"``. None is
            the release that an earlier call named, or else the installed one.

    Returns:
        An object whose ``undo()`` takes this call back. So does the end of a ``with`` block on it.

    Raises:
        ArgumentError: `written_for` is no release that this te_compat knows.
    """
    if written_for is not None:
        from te_compat._src.patch import defaults

        defaults.release(written_for)
    return turn_on(written_for)


def turn_on(written_for: str | None) -> Patch:
    """For a release that has been checked. Until TE is imported, this needs no other package."""
    with _lock:
        _calls.append(call := Patch(written_for))
        try:
            _update()
        except BaseException:
            call.undo()
            raise
    return call


def _update(is_importing: bool = False) -> None:
    """Bring TransformerEngine to the state that the calls ask for."""
    global _applied
    with _lock:
        if _calls and _finder not in sys.meta_path:
            hook.put_first(_finder)
        elif not _calls and _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
        named = [call._written_for for call in _calls if call._written_for]
        wanted = [named[-1] if named else None] if _calls else []
        if not is_importing and (wanted == _applied or not hook.is_imported()):
            return
        _changes.close()
        _applied = []
        if wanted:
            from te_compat._src.patch import names

            _changes.enter_context(names.served(*wanted))
            _applied = wanted
        if not is_importing:
            sys.modules["jax"].clear_caches()


_lock = threading.RLock()
_calls: list[Patch] = []
"""Those that are not undone, oldest first."""
_changes = ExitStack()
_applied: list[str | None] = []
"""The `written_for` that is in force; empty while TransformerEngine is as it came."""
_finder = hook.AfterImport(lambda: _update(is_importing=True))
