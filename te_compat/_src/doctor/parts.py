"""Diagnoses of TransformerEngine's own parts: missing, doubled, or from different builds.

The import's error rarely says so, which is why these checks read the inventory instead.
"""

import re
import shlex
from pathlib import Path

from te_compat._src.doctor import commands
from te_compat._src.doctor.inventory import META
from te_compat._src.doctor.symptom import AMD_CORE, NVIDIA_CORE, Diagnosis, Symptom, listed

_WHEELS = rf"{NVIDIA_CORE}|{AMD_CORE}|{META}(-rocm)?-(jax|torch)"
_FROM_NVIDIAS_BUILD = (
    r"(?i)\b(lib)?(cudnn|cublas|cudart|nvrtc|curand)|`transformer-engine-cu"
    r"|Found empty `transformer-engine`(?!.*rocm)"
)


def diagnose(symptom: Symptom) -> Diagnosis | None:
    checks = _wrong_vendor, _hidden, _two_builds, _version_mismatch, _no_metadata, _missing_part
    return next(filter(None, (check(symptom) for check in checks)), None)


def _wrong_vendor(symptom: Symptom) -> Diagnosis | None:
    if not symptom.is_rocm:
        return None
    nvidia = {} if symptom.is_source_build else symptom.inventory.named(NVIDIA_CORE)
    if nvidia:
        cause = f"This is a ROCm installation, but {listed(nvidia)} is NVIDIA's build."
    elif re.search(_FROM_NVIDIAS_BUILD, symptom.text.strip().rpartition("\n")[2]):
        cause = "This is a ROCm installation, but the error comes from NVIDIA's build."
        cause += " The fix replaces this source build with AMD's." * symptom.is_source_build
    else:
        return None
    return Diagnosis("wrong-vendor", cause, commands.install_amd_build(symptom))


def _hidden(symptom: Symptom) -> Diagnosis | None:
    """A checkout in the current folder or on PYTHONPATH comes before the installed package."""
    inventory = symptom.inventory
    suffix = "transformer_engine/__init__.py"
    installed = [file for file in inventory.record(META).files if file.match(suffix)]
    if not (inventory.folder and installed and installed[0].is_file()):
        return None
    if installed[0].parent.samefile(inventory.folder):
        return None
    cause = f"{inventory.folder} is imported in place of the installed {installed[0].parent}."
    fix = f"Run from outside {inventory.folder.parent}, and keep that folder off PYTHONPATH."
    return Diagnosis("hidden-package", cause, fix)


def _two_builds(symptom: Symptom) -> Diagnosis | None:
    inventory = symptom.inventory
    if symptom.is_source_build and META in symptom.parts and (wheels := inventory.named(_WHEELS)):
        return _source_build_over_wheels(symptom, wheels)
    doubled = [x for found in (inventory.cores, inventory.extensions) if found[1:] for x in found]
    if not doubled:
        return None
    cause = f"Its loader wants one copy of each library, and finds {', '.join(map(str, doubled))}."
    unowned = [file for file in doubled if not inventory.distribution_of(file)]
    if len(unowned) < len(doubled):
        cause += " Those that no distribution owns were left behind by an earlier build."
        return Diagnosis("two-builds", cause, _remove(unowned) or commands.rebuild(symptom))
    fix = commands.install_te(symptom, fresh=True)
    return Diagnosis("two-builds", cause, f"Delete these files. Then install it again:\n{fix}")


def _source_build_over_wheels(symptom: Symptom, wheels: dict[str, str]) -> Diagnosis:
    inventory = symptom.inventory
    cause = (
        f"The source build {META} {symptom.parts[META]} was installed over wheels that "
        f"are still there: {listed(wheels)}. The fix removes the wheels and keeps the source build."
    )
    build_files = inventory.record(META).files
    wheel_files = {file for name in wheels for file in inventory.record(name).files}
    if not wheel_files & build_files:
        return Diagnosis("two-builds", cause, commands.uninstall(symptom, wheels))
    cause += " `pip uninstall` would also delete the Python files that they share with it."
    metadata = {file.parent for file in wheel_files if file.match("*.dist-info/METADATA")}
    libraries = {file for file in wheel_files - build_files if ".so" in file.suffixes}
    return Diagnosis("two-builds", cause, _remove(sorted(libraries) + sorted(metadata)))


def _remove(paths: list[Path]) -> str:
    return f"rm -r {shlex.join(map(str, paths))}" if paths else ""


def _version_mismatch(symptom: Symptom) -> Diagnosis | None:
    parts = symptom.parts
    torch = symptom.inventory.named(rf"{META}-torch")
    if len(set(parts.values())) > 1:
        fix = commands.install_te(symptom, fresh=True)
    elif torch and re.search(r"version mismatch\. Found transformer_engine_torch", symptom.text):
        # Importing TransformerEngine also imports its PyTorch side, if PyTorch is installed.
        parts = parts | torch
        fix = commands.install(symptom, "--no-build-isolation", f"{META}-torch=={symptom.version}")
        fix = commands.install_te(symptom, fresh=True) if symptom.is_rocm else fix
    else:
        return None
    cause = f"Its distributions must have one version, but these are installed: {listed(parts)}."
    return Diagnosis("version-mismatch", cause, fix)


def _no_metadata(symptom: Symptom) -> Diagnosis | None:
    """The core wheel brings the Python files too, but they check for the other distribution."""
    checked = r"Could not find `transformer[-_]engine`|PackageNotFoundError.*transformer[-_]engine"
    if META in symptom.parts or not re.search(checked, symptom.text):
        return None
    cause = f"Its Python is there, but the distribution {META}, which it checks for, is not."
    cores = list(symptom.inventory.named(f"{NVIDIA_CORE}|{AMD_CORE}"))
    if not cores:
        return Diagnosis("no-metadata", cause, commands.install_te(symptom, fresh=True))
    if symptom.is_rocm:
        cause += " It must be AMD's, from where the core library came from: PyPI's is NVIDIA's."
    return Diagnosis("no-metadata", cause, commands.install_meta(symptom, cores[0]))


def _missing_part(symptom: Symptom) -> Diagnosis | None:
    inventory, parts = symptom.inventory, symptom.parts
    anew = commands.install_te(symptom, fresh=True)
    if inventory.folder is None:
        return Diagnosis("no-package", f"The Python package, {META}, is missing.", anew)
    if not inventory.cores:
        if symptom.is_source_build:
            cause = f"The source build in {inventory.folder} has no compiled core library."
            return Diagnosis("no-core", cause, anew)
        if list(parts) != [META]:
            return Diagnosis("no-core", "Its core library is missing.", anew)
        cause = f"Only {META} is installed, which is Python without the libraries that it calls."
        return Diagnosis("meta-wheel-alone", cause, commands.install_te(symptom))
    if inventory.extensions:
        return None
    if symptom.is_source_build:
        cause = "This source build was made without the extension for JAX."
        has_torch = any(inventory.cores[0].parent.glob("transformer_engine_torch*"))
        setting = f"NVTE_FRAMEWORK=jax{',pytorch' * has_torch}"
        is_command = anew.startswith(("pip ", "uv "))
        fix = f"{setting} {anew}" if is_command else f"{anew} Set {setting} for the build."
        return Diagnosis("no-extension", cause, fix)
    cause = f"The compiled extension for JAX, {META}-jax, is missing."
    is_listed = any(name.endswith("-jax") for name in parts)
    fix = anew if is_listed else commands.install_te(symptom)
    return Diagnosis("no-extension", cause, fix)
