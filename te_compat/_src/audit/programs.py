"""Whether a setting, such as a guard or an environment variable, holds where a file is run.

A tree holds several programs. What one script or launcher sets does not cover the others.
"""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from te_compat._src.audit.files import launchers, source
from te_compat._src.audit.project import Project

_CHECKS_MAIN = re.compile(r"""__name__\s*==\s*["']__main__""")
_MOST_NAMED = 3


class Coverage(NamedTuple):
    """Sets of releases, since a file may make a setting on only some."""

    somewhere: int
    """Those on which any audited file makes the setting."""
    everywhere: int
    """Those on which it is made for every script that imports the file."""
    doubt: str
    """For the releases between the two, where it is lacking."""


class Programs:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._dependents = functools.cache(project.imports.dependents)
        self._setters: defaultdict[str, defaultdict[Path, int]]
        self._setters = defaultdict(lambda: defaultdict(int))
        for path, traces in project.traces.items():
            for trace in traces:
                for setting in trace.settings:
                    self._setters[setting][path] |= trace.releases

    def has(self, setting: str) -> bool:
        return bool(self._setters[setting])

    def coverage(self, path: Path, setting: str) -> Coverage:
        somewhere = self._releases(setting, lambda _: True)
        if not somewhere:
            return Coverage(0, 0, "")
        scripts: Sequence[Path | None] = sorted(filter(self._is_script, self._dependents(path)))
        everywhere, lacking = somewhere, []
        for script in scripts or [None]:
            covered = self._releases(setting, functools.partial(self._covers, setting, script))
            everywhere &= covered
            if covered != somewhere:
                lacking.append(script or path)
        setters = self._listed(sorted(self._setters[setting]))
        doubt = f"it is set in {setters}, which may not cover {self._listed(lacking)}"
        return Coverage(somewhere, everywhere, doubt)

    def _releases(self, setting: str, counts: Callable[[Path], bool]) -> int:
        found = (among for setter, among in self._setters[setting].items() if counts(setter))
        return functools.reduce(operator.or_, found, 0)

    def _covers(self, setting: str, script: Path | None, setter: Path) -> bool:
        """`script` is None for a library, whose programs are outside the audit."""
        if setter not in self._project.launchers:
            return script is None or script in self._dependents(setter)
        launcher = self._project.sources[setter]
        is_for_it = script is None or launchers.may_run(launcher, script)
        return is_for_it and launchers.always_sets(launcher, setting.partition("=")[0])

    def _is_script(self, path: Path) -> bool:
        """Tests are left out: their runner loads files that they do not import."""
        project = self._project
        if path.stem.startswith("test_") or path.stem.endswith(("_test", "conftest")):
            return False
        if path.stem == "__main__" or source.is_notebook(path):
            return True
        is_alone = not (project.imports.importers(path) or path.with_name("__init__.py").exists())
        return is_alone or bool(_CHECKS_MAIN.search(project.texts.get(path, "")))

    def _listed(self, paths: list[Path]) -> str:
        names = ", ".join(self._project.name(path) for path in paths[:_MOST_NAMED])
        return names + (f" and {len(paths) - _MOST_NAMED} more" if paths[_MOST_NAMED:] else "")
