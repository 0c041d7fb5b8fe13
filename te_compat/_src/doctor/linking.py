"""Diagnoses from the dynamic linker's errors: a library or a symbol that it cannot find.

Each names the library that owns the file or symbol, its version, and the copy that is in use.
"""

import platform
import re
from pathlib import Path

from packaging.version import InvalidVersion, Version

from te_compat._src.doctor import commands, libraries, probe
from te_compat._src.doctor.inventory import META
from te_compat._src.doctor.libraries import CUDNN, CURAND, NVRTC, RUNTIME, Library
from te_compat._src.doctor.symptom import AMD_CORE, NVIDIA_CORE, Diagnosis, Symptom

NEEDS_GPU = (
    "For the kernel, run where nvidia-smi lists a GPU; give a container --gpus all.\n"
    "Without a GPU, `te-compat run` tests your code on any release of TransformerEngine,\n"
    'and implementation="xla" needs only JAX.'
)


def missing_file(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    file = match["file"] if ".so" in match["file"] else f"lib{match['file']}.so"
    file, stem = Path(file).name, libraries.stem_of(file)
    if re.match(r"transformer_engine|aotriton|(te_)?mha_|ck_fused|nccl_ep", stem):
        cause = f"{file}, which is part of TransformerEngine itself, is missing."
        return Diagnosis("no-core", cause, commands.install_te(symptom, fresh=True))
    if symptom.is_rocm:
        return _missing_on_system(symptom, file)
    if re.fullmatch(libraries.DRIVER_FILES, stem):
        cause = f"It needs NVIDIA's driver even to be imported, and {file} is not found."
        return Diagnosis("no-driver", cause, NEEDS_GPU)
    library = libraries.owner_of_file(file)
    if library is None:
        return _missing_on_system(symptom, file)
    if symptom.installed_cudas and symptom.cuda not in symptom.installed_cudas:
        return _other_cuda(symptom, file)
    return _missing_nvidia_file(symptom, library, file)


def _missing_nvidia_file(symptom: Symptom, library: Library, file: str) -> Diagnosis:
    cuda, inventory = symptom.cuda, symptom.inventory
    package, major = library.package(cuda), libraries.major_of(file)
    installed = inventory.distributions.get(package)
    owner = f"{library.name} {major}" if library == CUDNN and major else library.name
    cause = f"It cannot find {file}, which is part of {owner} for CUDA {cuda}."
    if not installed:
        return Diagnosis("missing-library", cause, commands.supply(symptom, cuda, file))
    if library == CUDNN and major and not installed.startswith(f"{major}."):
        cause += f" {package} {installed} is installed."
        if _is_older(installed, str(major)):
            return Diagnosis("missing-library", cause, _upgrade(symptom, library, cuda, str(major)))
        cause += " TransformerEngine was compiled against an older cuDNN than that."
        return Diagnosis("missing-library", cause, commands.install_te(symptom, fresh=True))
    if any(x.name.startswith(file) and not x.exists() for x in inventory.record(package).files):
        # The packages of one library for CUDA 12 and 13 can share files.
        cause += f" {package} {installed} installed that file, but it has since been deleted."
        return Diagnosis("missing-library", cause, commands.restore(symptom, package))
    cause += f" {package} {installed} is installed, in a folder that is not searched."
    return Diagnosis("missing-library", cause, commands.supply(symptom, cuda, file))


def _other_cuda(symptom: Symptom, file: str) -> Diagnosis:
    is_published = symptom.cuda_to_install in symptom.installed_cudas
    built_for = symptom.cuda
    here = symptom.cuda_to_install if is_published else max(symptom.installed_cudas)
    who = "JAX uses" if symptom.jax_cudas else "this environment has"
    cause = f"It cannot find {file}: it was built for CUDA {built_for}, but {who} CUDA {here}."
    if symptom.is_source_build:
        cause += f" The fix builds it again, and CUDA_HOME must then be a toolkit of CUDA {here}."
        return Diagnosis("cuda-mismatch", cause, commands.rebuild(symptom))
    if not is_published:
        cause += f" This release has no wheel for CUDA {here}, so the fix moves JAX to {built_for}."
        return Diagnosis("cuda-mismatch", cause, _move_to(symptom, built_for))
    release = None
    if symptom.version == Version("2.6.0"):
        release = "2.6.0.post1"
        cause += f" The wheel of 2.6.0 is misnamed, and {release} corrects it."
    elif len(symptom.inventory.named(NVIDIA_CORE)) > 1:
        cause += " Two core wheels are installed, and one has overwritten the other's library."
    else:
        cause += f" The fix puts {META}-cu{here} in place of the core library."
    swap = commands.install_te(symptom, fresh=True, release=release)
    return Diagnosis("cuda-mismatch", cause, commands.chain(swap, commands.supply(symptom, here)))


def _move_to(symptom: Symptom, cuda: int) -> str:
    """Replace JAX's plugin and pip's libraries by those for `cuda`."""
    inventory = symptom.inventory
    others = [major for major in symptom.installed_cudas if major != cuda]
    names = [library.package(major) for major in others for library in libraries.NVIDIA]
    names += [f"jax-cuda{major}-{part}" for major in others for part in ("plugin", "pjrt")]
    present = {*inventory.distributions, *inventory.build_tools}
    return commands.chain(
        commands.uninstall(symptom, [name for name in names if name in present]),
        commands.install(symptom, commands.jax_for(symptom, cuda)),
        commands.supply(symptom, cuda),
    )


def _missing_on_system(symptom: Symptom, file: str) -> Diagnosis:
    """A library that no package on PyPI provides: one of ROCm's, or any other."""
    stem = libraries.stem_of(file)
    is_rocms = re.fullmatch(libraries.ROCM_FILES, stem)
    part = libraries.rocm_owner(stem)
    owner = f"ROCm's {part}" if part else "ROCm"
    cause = f"It cannot find {file}" + (f", which is part of {owner}." if is_rocms else ".")
    if copies := symptom.inventory.in_system(file):
        cause += f" There is a copy in {copies[0].parent}, which is not searched."
        return Diagnosis("missing-library", cause, commands.put_first_on_path(copies[0].parent))
    if other_versions := symptom.inventory.in_system(f"lib{stem}.so.*"):
        cause += f" This machine has another version, {other_versions[0]}."
    if is_rocms:
        return Diagnosis("missing-library", cause, _match_rocm(symptom, file))
    fix = f"Install the system package that provides {file}, or add its folder to LD_LIBRARY_PATH."
    return Diagnosis("missing-library", cause, fix)


def _match_rocm(symptom: Symptom, file: str = "") -> str:
    """AMD's builds name their ROCm, as in ``transformer-engine-rocm7 2.17.0+rocm7.14.0``."""
    named = symptom.inventory.named(f"{META}|{AMD_CORE}")
    match = re.search(r"rocm(\d+(\.\d+)?)", " ".join([*named.values(), *named]))
    hip = libraries.major_of(file) if "amdhip64" in file else None
    built_for = match[1] if match else hip
    rocm = f"ROCm {built_for}, which" if built_for else "the ROCm that"
    return (
        f"Install {rocm} this build is for, and put its lib folder first in LD_LIBRARY_PATH. "
        "Or install AMD's build of TransformerEngine for the ROCm that you have."
    )


def other_rocm(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = f"It was built for ROCm {match['built']}, but this machine has ROCm {match['here']}."
    fix = (
        f"Set ROCM_PATH to an installation of ROCm {match['built']}, or install AMD's build of "
        f"TransformerEngine for ROCm {match['here']}."
    )
    return Diagnosis("rocm-mismatch", cause, fix)


def missing_symbol(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    symbol, user, tag = match["symbol"], Path(match["user"] or "TransformerEngine"), match["tag"]
    needs = f"{user.name} needs the symbol {symbol}"
    anew = commands.install_te(symptom, fresh=True)
    if re.match(r"nvte_|_Z\w{1,4}18transformer_engine", symbol):
        cause = f"{needs}, TransformerEngine's own: its libraries are not from one complete build."
        return Diagnosis("mixed-builds", cause, anew)
    if re.match(r"_?Py", symbol):
        return other_python(symptom, match)
    if re.match(r"XLA_|_Z\w{1,4}3xla", symbol):
        cause = f"{needs}, of XLA: the extension was compiled against another JAX."
        return Diagnosis("jax-mismatch", cause, anew)
    if re.match(r"_Z(N|NK|T[VIST]N?)?S[tsaoid]|__cxa_|__gxx_", symbol):
        return _old_system_library(symptom, f"{needs}, of the C++ library", "libstdc++.so.6")
    if symptom.is_rocm and (part := libraries.rocm_owner(symbol)):
        cause = f"{needs}, of ROCm's {part}: it was built against another ROCm than is loaded."
        return Diagnosis("rocm-mismatch", cause, _match_rocm(symptom))
    if not symptom.is_rocm:
        if re.match(libraries.DRIVER_SYMBOLS, symbol):
            driver = f" {symptom.inventory.driver}" if symptom.inventory.driver else ""
            cause = f"{needs}, which NVIDIA's driver{driver} on this machine lacks."
            fix = f"Upgrade the driver to one for the newest CUDA {symptom.cuda}."
            return Diagnosis("old-driver", cause, fix)
        if library := libraries.owner_of_symbol(symbol) or libraries.owner_of_file(tag or ""):
            return _old_nvidia_library(symptom, library, symbol, user, tag or "")
    cause = f"{needs}{f' (version {tag})' if tag else ''}, which no loaded library has."
    fix = f"Find its library among those that `ldd {user}` lists, and upgrade that library."
    return Diagnosis("missing-symbol", cause, fix)


def _old_nvidia_library(
    symptom: Symptom, library: Library, symbol: str, user: Path, tag: str
) -> Diagnosis:
    """`tag` is the symbol's version, which for NVIDIA's libraries is the name of their file."""
    cuda = (library.numbered_as_cuda and libraries.major_of(tag)) or symptom.cuda
    needs = f"{user.name} needs the symbol {symbol}"
    if libraries.owner_of_file(user.name) == library:
        cause = f"{needs}. Both belong to {library.name}, so two versions of it are mixed."
        if library.package(cuda) in symptom.inventory.distributions:
            repair = commands.restore(symptom, library.package(cuda))
        else:
            repair = commands.install(symptom, library.requirement(cuda))
        fix = commands.chain(repair, _prefer(symptom, library, cuda))
        return Diagnosis("mixed-library", cause, fix)
    minimum = libraries.first_version_with(symbol)
    since = f"{library.name} {minimum} added" if minimum else f"is in a newer {library.name}"
    cause = f"{needs}, which {since}. {_describe_copy(symptom, library, cuda)}".strip()
    id_ = f"old-{library.stem}" if library in (libraries.CUBLAS, CUDNN) else "old-library"
    return Diagnosis(id_, cause, _upgrade(symptom, library, cuda, minimum, state_minimum=False))


def old_cudnn(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    needed = match[1] if match.groups() else "9.22"
    failing = "the import" if symptom.step == probe.IMPORTING else "training"
    cause = f"With the cuDNN in use, {failing} fails. It needs cuDNN {needed} or later."
    cause = f"{cause} {_describe_copy(symptom, CUDNN, symptom.cuda)}".strip()
    return Diagnosis("old-cudnn", cause, _upgrade(symptom, CUDNN, symptom.cuda, needed))


def _copy_in_use(symptom: Symptom, library: Library) -> Path | None:
    """The file that was loaded or, failing that, the one that the linker would load."""
    candidates = [*map(Path, symptom.loaded), *filter(None, symptom.inventory.linked.values())]
    return next((x for x in candidates if libraries.owner_of_file(x.name) == library), None)


def _is_outside_pip(symptom: Symptom, file: Path | None) -> bool:
    nvidia = symptom.inventory.nvidia_folder.resolve()
    return file is not None and not file.parent.resolve().is_relative_to(nvidia)


def _describe_copy(symptom: Symptom, library: Library, cuda: int) -> str:
    package, file = library.package(cuda), _copy_in_use(symptom, library)
    installed = symptom.inventory.distributions.get(package)
    if file and _is_outside_pip(symptom, file):
        hidden = f", which comes before pip's {package} {installed}" if installed else ""
        return f"The copy in use is {file.resolve()}{hidden}."
    return f"{package} {installed} is installed." if installed else ""


def _upgrade(
    symptom: Symptom, library: Library, cuda: int, minimum: str | None, state_minimum: bool = True
) -> str:
    """Get a new enough copy from pip, and have it loaded in place of any other."""
    installed = symptom.inventory.distributions.get(library.package(cuda))
    if installed and minimum and not _is_older(installed, minimum):
        return _prefer(symptom, library, cuda)
    if minimum and state_minimum:
        upgrade = commands.install(symptom, f"{library.package(cuda)}>={minimum}")
    else:
        upgrade = commands.install(symptom, "--upgrade", library.requirement(cuda))
    is_hidden = _is_outside_pip(symptom, _copy_in_use(symptom, library))
    return commands.chain(upgrade, _prefer(symptom, library, cuda) if is_hidden else "")


def _prefer(symptom: Symptom, library: Library, cuda: int) -> str:
    """Have pip's copy loaded in place of any other."""
    chosen = [library]
    if library in (NVRTC, CURAND):  # Pointing at these stops the search for pip's other libraries.
        installed = symptom.inventory.distributions
        chosen += [x for x in libraries.NVIDIA if x.package(cuda) in installed]
    return commands.export(symptom, {x: commands.pip_folder(symptom, x, cuda) for x in chosen})


def _is_older(version: str, other: str) -> bool:
    try:
        return Version(version) < Version(other)
    except InvalidVersion:
        return True


def missing_version(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    """The linker's "version `GLIBCXX_3.4.32' not found"."""
    file, needs = match["file"], f"It needs version {match['tag']} of {match['file']}"
    library = libraries.owner_of_file(file)
    if library and not symptom.is_rocm:
        cause = f"{needs}, part of {library.name}, and that file is of another version."
        supply = commands.install(symptom, "--upgrade", library.requirement(symptom.cuda))
        fix = commands.chain(supply, _prefer(symptom, library, symptom.cuda))
        return Diagnosis("old-library", cause, fix)
    if re.fullmatch(libraries.ROCM_FILES, libraries.stem_of(file)):
        cause = f"{needs}: it was built against a newer ROCm than is loaded."
        return Diagnosis("rocm-mismatch", cause, _match_rocm(symptom))
    return _old_system_library(symptom, needs, file)


def _old_system_library(symptom: Symptom, needs: str, file: str) -> Diagnosis:
    cause = f"{needs}, and the copy that is loaded is too old."
    if libraries.stem_of(file) in ("c", "m"):
        cause += f" This system has {' '.join(platform.libc_ver())}."
        fix = "Use a newer OS or container, or build TransformerEngine from source on this one."
    elif (Path(file).resolve().parents[1] / "conda-meta").is_dir():
        fix = "conda install -c conda-forge --update-deps libstdcxx-ng"
    else:
        fix = f"Upgrade {Path(file).name}, or put the folder of a newer one in LD_LIBRARY_PATH."
    return Diagnosis("old-system-library", cause, fix)


def other_python(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = f"Its extension was compiled for another Python than this {platform.python_version()}."
    return Diagnosis("python-mismatch", cause, commands.install_te(symptom, fresh=True))


def damaged_file(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    file = Path(match["file"])
    cause = f"{file} is damaged, or is for another kind of machine: {match['reason']}."
    owner = symptom.inventory.distribution_of(file)
    if owner and not owner.startswith(META):
        return Diagnosis("damaged-library", cause, commands.restore(symptom, owner))
    if owner or "transformer_engine" in file.name:
        return Diagnosis("damaged-library", cause, commands.install_te(symptom, fresh=True))
    return Diagnosis("damaged-library", cause, f"Reinstall the package that provides {file}.")


def two_runtimes(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cuda, inventory = symptom.cuda, symptom.inventory
    cause = (
        f"The runtimes of two CUDA majors can both be loaded, and this build, for CUDA {cuda}, "
        "refuses to choose."
    )
    others = sorted(inventory.named(r"nvidia-cuda-runtime.*").keys() - {RUNTIME.package(cuda)})
    if not others:
        fix = f"Leave only CUDA {cuda} in LD_LIBRARY_PATH and in /etc/ld.so.conf.d."
    elif set(symptom.jax_cudas) - {cuda}:
        fix = _move_to(symptom, cuda)
    else:
        fix = commands.uninstall(symptom, others)
    return Diagnosis("two-cuda-runtimes", cause, fix)
