"""The shell commands that fixes are made of.

Two rules hold for all of them. An AMD user is never sent to PyPI's TransformerEngine, which is
NVIDIA's build. A source build is rebuilt from its own source, and never replaced by a wheel.
"""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from te_compat._src.doctor import libraries
from te_compat._src.doctor.inventory import META
from te_compat._src.doctor.libraries import CUBLAS, CUDNN, CURAND, NCCL, NVRTC, RUNTIME, Library
from te_compat._src.doctor.symptom import AMD_CORE, Symptom

# The shell stops at this if the variable is unset, so pip cannot fall back to its default index.
_AMD_INDEX = '"${AMD_INDEX:?set it to the AMD index that the core library came from}"'


def chain(*commands: str) -> str:
    return " && ".join(filter(None, commands))


def install(symptom: Symptom, *arguments: str) -> str:
    return f"{_pip(symptom)} install {shlex.join(arguments)}" if arguments else ""


def uninstall(symptom: Symptom, names: Iterable[str]) -> str:
    pip, joined = _pip(symptom), " ".join(names)
    return f"{pip} uninstall {'-y ' * (pip == 'pip')}{joined}" if joined else ""


def restore(symptom: Symptom, name: str) -> str:
    """Put back the files of an installed distribution, at the version that it has."""
    pinned = f"{name}=={symptom.inventory.distributions[name]}"
    return install(symptom, "--force-reinstall", "--no-deps", "--no-cache-dir", pinned)


def _pip(symptom: Symptom) -> str:
    """An environment that uv made has no pip, and `pip` would then change another one."""
    inventory = symptom.inventory
    by_uv = any(record.installer == "uv" for record in inventory.records.values())
    return "uv pip" if by_uv and "pip" not in inventory.build_tools else "pip"


def jax_for(symptom: Symptom, cuda: int) -> str:
    """The requirement for the installed version of JAX with its plugin for `cuda`."""
    version = symptom.inventory.distributions.get("jax")
    return f"jax[cuda{cuda}]" + (f"=={version}" if version else "")


def install_te(symptom: Symptom, *, fresh: bool = False, release: str | None = None) -> str:
    """Install the missing parts of TransformerEngine, or with `fresh` all of them anew.

    The parts share files, so uninstalling one breaks the others: they go and come together.
    """
    if symptom.is_source_build:
        return rebuild(symptom)
    if symptom.is_rocm:
        return install_amd_build(symptom)
    cuda, removal = symptom.cuda_to_install, uninstall(symptom, symptom.parts if fresh else ())
    release = release or (symptom.version.public if symptom.version else None)
    pin, from_pip = f"=={release}" if release else "", _lacking_for_compiler(symptom, cuda)
    steps = [install(symptom, *_build_requirements(symptom, cuda, from_pip)), removal]
    if NCCL in from_pip:  # The linker wants this name, which NCCL's wheel leaves out.
        link = pip_folder(symptom, NCCL, cuda) / "libnccl.so"
        steps.append(f"ln -sf libnccl.so.2 {shlex.quote(str(link))}")
    # pip's cache may hold an extension that was compiled for another JAX or CUDA.
    arguments = ["--no-cache-dir"] * bool(removal) + ["--no-build-isolation"]
    if _pip(symptom) == "uv pip" and cuda != 12:
        # uv believes the extension's published metadata, which asks for the core for CUDA 12.
        steps.append(install(symptom, f"{META}[core-cu{cuda}]{pin}"))
        arguments += "--no-deps", f"{META}-jax{pin}"
    else:
        extras = "jax" if symptom.is_before("2.9") else f"jax,core-cu{cuda}"
        arguments.append(f"{META}[{extras}]{pin}")
    variables = _compiler_variables(symptom, cuda, from_pip)
    steps.append(" ".join([*variables, install(symptom, *arguments)]))
    if not fresh:  # No release finds all of pip's libraries by itself.
        loaded = [x for x in from_pip if x not in libraries.HEADERS]
        steps.append(export(symptom, {x: pip_folder(symptom, x, cuda) for x in loaded}))
    return chain(*steps)


def _lacking_for_compiler(symptom: Symptom, cuda: int) -> list[Library]:
    """What the extension must be compiled against, where the system does not have it."""

    def has_headers(library: Library) -> bool:  # They come with the ``.so`` that has no number.
        return bool(symptom.inventory.in_system(f"lib{library.stem}.so"))

    toolkit = [RUNTIME, CUBLAS, NVRTC, CURAND]
    has_toolkit = symptom.inventory.in_system(f"libcudart.so.{cuda}")
    lacking = (
        [] if has_toolkit and all(map(has_headers, toolkit)) else [*toolkit, *libraries.HEADERS]
    )
    others = [CUDNN, *[NCCL] * (not symptom.is_before("2.8"))]
    return lacking + [library for library in others if not has_headers(library)]


def _compiler_variables(symptom: Symptom, cuda: int, from_pip: list[Library]) -> list[str]:
    """The extension's build does not find all of pip's headers and libraries by itself."""
    homes = {library: pip_folder(symptom, library, cuda).parent for library in from_pip}
    values = {"CPATH": ":".join(dict.fromkeys(f"{home}/include" for home in homes.values()))}
    if RUNTIME in homes:
        values["CUDA_HOME"] = str(homes[RUNTIME])
    if NCCL in homes:
        values |= dict.fromkeys(("LIBRARY_PATH", "LD_RUN_PATH"), f"{homes[NCCL]}/lib")
    return [f"{name}={shlex.quote(value)}" for name, value in values.items() if value]


def _build_requirements(symptom: Symptom, cuda: int, from_pip: list[Library]) -> list[str]:
    """What compiling the extension needs and the environment lacks."""
    needed = ["setuptools", "pybind11", "flax"]
    if not symptom.is_before("2.17"):
        needed.append("nvidia-cudnn-frontend")
    present = {*symptom.inventory.build_tools, *symptom.inventory.distributions}
    missing = [name for name in needed if name not in present]
    missing += [x.requirement(cuda) for x in from_pip if x.package(cuda) not in present]
    return missing + [jax_for(symptom, cuda)] * (not symptom.jax_cudas)


def install_amd_build(symptom: Symptom) -> str:
    """AMD's wheels have a different address for each ROCm, so this is a sentence."""
    removal = uninstall(symptom, symptom.parts)
    version = next(iter(symptom.inventory.named(AMD_CORE).values()), None)
    which = f"AMD's build {version}" if version else "AMD's build"
    first = f"Run `{removal}`. Then install" if removal else "Install"
    return (
        f"{first} {which} of TransformerEngine, with its JAX extension, from AMD's own wheels or "
        "from github.com/ROCm/TransformerEngine. Do not take it from PyPI, which has NVIDIA's."
    )


def install_meta(symptom: Symptom, core: str) -> str:
    """Install ``transformer-engine`` alone, to match the core library's distribution."""
    command = install(symptom, "--no-deps", f"{META}=={symptom.inventory.distributions[core]}")
    if not symptom.is_rocm:
        return command
    if source := symptom.inventory.record(core).source:  # AMD publishes its wheels side by side.
        return f"{command} --no-index --find-links {shlex.quote(source.rpartition('/')[0] + '/')}"
    return f"{command} --index-url {_AMD_INDEX}"


def rebuild(symptom: Symptom) -> str:
    record, folder = symptom.inventory.record(META), symptom.inventory.folder
    if record.installer == "conda":
        return f"Reinstall {META} with conda, which installed it."
    source, is_editable = record.source, record.is_editable
    if not source and folder and (folder.parent / "setup.py").is_file():
        source, is_editable = str(folder.parent), True
    if not source or (source.startswith("/") and not Path(source).exists()):
        return (
            "This is a source build: build it again from its source, with `pip install "
            "--no-build-isolation .` in the checkout, or start from a fresh copy of its container."
        )
    flags = "--no-build-isolation", "--no-deps", "--force-reinstall", "--no-cache-dir"
    return install(symptom, *flags, *["-e"] * is_editable, source)


def supply(symptom: Symptom, cuda: int, file: str = "") -> str:
    """Make the missing `file` loadable, and every library that the import goes on to need."""
    inventory, missing = symptom.inventory, libraries.owner_of_file(file)
    unlinked = [libraries.owner_of_file(x) for x, path in inventory.linked.items() if not path]
    not_found = list(filter(None, [missing, *unlinked]))
    always = [CUDNN, CUBLAS, RUNTIME, NVRTC, *[CURAND] * (not symptom.is_before("2.8"))]
    to_install: list[Library] = []
    folders: dict[Library, Path] = {}
    for library in dict.fromkeys([*filter(None, [missing]), *always, *not_found]):
        major = str(cuda) if library.numbered_as_cuda else "*"
        is_exact = library == missing and libraries.major_of(file)
        in_system = inventory.in_system(file if is_exact else f"lib{library.stem}.so.{major}")
        if library.package(cuda) in inventory.distributions:
            folders[library] = pip_folder(symptom, library, cuda)
        elif not in_system:
            folders[library] = pip_folder(symptom, library, cuda)
            to_install.append(library)
        elif library in not_found:
            folders[library] = in_system[0].parent
    installing = install(symptom, *(library.requirement(cuda) for library in to_install))
    is_enough = (missing is None or missing in to_install) and set(folders) == set(always)
    if is_enough and _finds_pip_libraries(symptom, cuda):
        return installing
    return chain(installing, export(symptom, folders))


def _finds_pip_libraries(symptom: Symptom, cuda: int) -> bool:
    """Whether this release finds pip's libraries by itself, where there is no CUDA toolkit.

    2.4 to 2.10 know only the folders of CUDA 12. Later releases know those of CUDA 13, and look
    for the runtime of CUDA 12 under a name that its folder does not have.
    """
    has_toolkit = any(symptom.inventory.in_system(f"lib{x.stem}.so*") for x in (NVRTC, CURAND))
    if symptom.is_before("2.4") or has_toolkit:
        return False
    return cuda == (12 if symptom.is_before("2.11") else 13)


def pip_folder(symptom: Symptom, library: Library, cuda: int) -> Path:
    return symptom.inventory.nvidia_folder / library.pip_folder(cuda)


def export(symptom: Symptom, folders: Mapping[Library, Path]) -> str:
    """Have both the dynamic linker and TransformerEngine's own search take these copies first."""
    homes: dict[str, Path] = {}
    for library, folder in folders.items():
        if library == CUDNN or (library in (NVRTC, CURAND) and not symptom.is_before("2.11")):
            homes[f"{library.stem.upper()}_HOME"] = folder.parent
        elif library in (NVRTC, CURAND):  # Before 2.11, the two have no variable of their own.
            is_split = folder.parent.name in ("cuda_nvrtc", "curand")
            homes.setdefault("CUDA_HOME", folder.parents[1] if is_split else folder.parent)
    settings = [f"{name}={shlex.quote(str(home))}" for name, home in homes.items()]
    return " ".join([put_first_on_path(folders.values()), *settings]) if folders else ""


def put_first_on_path(folders: Iterable[Path]) -> str:
    joined = shlex.quote(":".join(map(str, dict.fromkeys(folders))))
    return f'export LD_LIBRARY_PATH={joined}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'
