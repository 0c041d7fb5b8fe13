"""How the audited files import each other. All paths are absolute."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path


class ImportGraph:
    def __init__(self, paths: Collection[Path]) -> None:
        self._paths = paths
        self._modules: defaultdict[str, list[Path]] = defaultdict(list)
        """Each module's file, by the module's last name."""
        for path in sorted(paths):
            if path.suffix == ".py":
                self._modules[_module_parts(path)[-1]].append(path)
        self._imports: defaultdict[str, list[tuple[Path, str]]] = defaultdict(list)
        """The imports that are not resolved yet, by their last name."""
        self._importers: defaultdict[Path | None, list[Path]] = defaultdict(list)
        self._dotted: defaultdict[Path, list[str]] = defaultdict(list)
        self.resolve = functools.cache(self._resolve)

    def add_imports(self, importer: Path, modules: Iterable[str]) -> None:
        for dotted in sorted(modules):
            name = dotted.rpartition(".")[2] or _relative(importer, dotted)[-1]
            if name in self._modules:
                self._imports[name].append((importer, dotted))
                self._dotted[importer].append(dotted)

    def imported_by(self, importer: Path) -> list[Path]:
        return [x for dotted in self._dotted[importer] if (x := self.resolve(importer, dotted))]

    def importers(self, path: Path) -> list[Path]:
        for importer, dotted in self._imports.pop(_module_parts(path)[-1], ()):
            self._importers[self.resolve(importer, dotted)].append(importer)
        return self._importers[path]

    def dependents(self, path: Path) -> set[Path]:
        """The file, and all those that run it by importing it, directly or not."""
        found = [path]
        if path.stem == "__init__":  # Importing any module of a package runs this first.
            found += (x for x in self._paths if x != path and x.is_relative_to(path.parent))
        seen = set(found)
        for member in found:
            found += (new := set(self.importers(member)) - seen)
            seen |= new
        return seen

    def _resolve(self, importer: Path, dotted: str) -> Path | None:
        """The nearest file that the import could find, whatever is on ``sys.path``."""
        wanted = _relative(importer, dotted) if dotted[:1] == "." else tuple(dotted.split("."))
        modules = self._modules.get(wanted[-1], ())
        matches = [path for path in modules if _module_parts(path)[-len(wanted) :] == wanted]
        matches.sort(key=lambda path: -len(os.path.commonpath([path, importer])))
        for path in matches:
            root = Path(*_module_parts(path)[: -len(wanted)])
            if root == importer.parent or root / "__init__.py" not in self._paths:
                return None if path == importer else path
        return None

    def is_whole(self, path: Path) -> bool:
        """False if the file is part of a package whose top is outside the audit."""
        inits = (folder / "__init__.py" for folder in path.parents)
        return all(init in self._paths for init in inits if os.path.exists(init))


def _module_parts(path: Path) -> tuple[str, ...]:
    return path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)


def _relative(importer: Path, dotted: str) -> tuple[str, ...]:
    names = dotted.lstrip(".")
    package = importer.parts[: -(len(dotted) - len(names))] or importer.parts[:1]
    return *package, *filter(None, names.split("."))
