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
_THEN = " &&\n"
_OLD_PATH = "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"


def chain(*commands: str) -> str:
    """One step on each line. Pasted into a shell, they stop at the first that fails."""
    steps = (step for command in commands if command for step in command.split(_THEN))
    return _THEN.join(dict.fromkeys(steps))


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

    These are the steps of docs/installing.md. The parts share files, so uninstalling one breaks
    the others: they go and come together.
    """
    if symptom.is_source_build:
        return rebuild(symptom)
    if symptom.is_rocm:
        return install_amd_build(symptom)
    cuda = symptom.cuda_to_install
    release = release or (symptom.version.public if symptom.version else None)
    pin, from_pip = f"=={release}" if release else "", _lacking_for_compiler(symptom, cuda)
    core = "" if symptom.is_before("2.9") else f"[core-cu{cuda}]"
    return chain(
        _install_build_requirements(symptom, cuda, from_pip),
        uninstall(symptom, symptom.parts if fresh else ()),
        install(symptom, f"{META}{core}{pin}"),
        _compile(symptom, cuda, from_pip, f"{META}-jax{pin}"),
        "" if fresh else _load_from_pip(symptom, cuda, from_pip),
    )


def _lacking_for_compiler(symptom: Symptom, cuda: int) -> list[Library]:
    """What the extension must be compiled against, where the system does not have it."""

    def has_headers(library: Library) -> bool:  # They come with the ``.so`` that has no number.
        return bool(symptom.inventory.in_system(f"lib{library.stem}.so"))

    toolkit = [RUNTIME, CUBLAS, NVRTC, CURAND]
    has_toolkit = symptom.inventory.in_system(f"libcudart.so.{cuda}")
    is_complete = has_toolkit and all(map(has_headers, toolkit))
    lacking = [] if is_complete else [*toolkit, *libraries.HEADERS]
    others = [CUDNN, *[NCCL] * (not symptom.is_before("2.8"))]
    return lacking + [library for library in others if not has_headers(library)]


def _install_build_requirements(symptom: Symptom, cuda: int, from_pip: list[Library]) -> str:
    """Install what compiling the extension needs and the environment lacks."""
    present = {*symptom.inventory.build_tools, *symptom.inventory.distributions}
    tools = ["setuptools", "pybind11", "flax"]
    tools += ["nvidia-cudnn-frontend"] * (not symptom.is_before("2.17"))
    if not symptom.jax_cudas:
        tools.append(f"jax[cuda{cuda}]")  # Not pinned: the newest JAX may have no plugin yet.
        present |= {library.package(cuda) for library in libraries.BROUGHT_BY_JAX}
    wheels = [x.requirement(cuda) for x in from_pip if x.package(cuda) not in present]
    return chain(
        install(symptom, *(x for x in tools if x not in present)), install(symptom, *wheels)
    )


def _compile(symptom: Symptom, cuda: int, from_pip: list[Library], extension: str) -> str:
    """Compile the extension, telling its build where pip's headers and libraries are."""
    nvidia, link, settings = symptom.inventory.nvidia_folder, "", []
    if RUNTIME in from_pip and not symptom.is_before("2.20"):
        settings.append("NVTE_BUILD_USE_NVIDIA_WHEELS=1")
    else:
        headers = [f"{_quote(nvidia)}/*/include"] * bool(from_pip)
        if symptom.is_before("2.18") and not symptom.is_before("2.17"):  # For cuDNN's frontend.
            headers.append(_quote(nvidia.parent / "include"))
        if headers:
            settings.append(f"CPATH={_with_colons(' '.join(headers))}")
        if RUNTIME in from_pip:
            settings.append(f"CUDA_HOME={_quote(pip_folder(symptom, RUNTIME, cuda).parent)}")
        if NCCL in from_pip:  # The linker wants a name that NCCL's wheel leaves out.
            nccl = pip_folder(symptom, NCCL, cuda)
            link = f"ln -sf libnccl.so.2 {_quote(nccl / 'libnccl.so')}"
            settings += f"LIBRARY_PATH={_quote(nccl)}", f"LD_RUN_PATH={_quote(nccl)}"
    # Its metadata asks for the core for CUDA 12, and a cached build may be for another JAX or CUDA.
    command = install(symptom, "--no-build-isolation", "--no-deps", "--no-cache-dir", extension)
    return chain(link, " \\\n  ".join([*settings, command]))


def _load_from_pip(symptom: Symptom, cuda: int, from_pip: list[Library]) -> str:
    """No release finds all of pip's libraries by itself."""
    if RUNTIME not in from_pip:
        return export(symptom, {x: pip_folder(symptom, x, cuda) for x in from_pip})
    folders = _with_colons('"$CUDA_HOME"/*/lib')
    return chain(
        f"export CUDA_HOME={_quote(symptom.inventory.nvidia_folder)}",
        f'export LD_LIBRARY_PATH="{folders}{_OLD_PATH}"',
    )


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
    settings = (f"export {name}={_quote(home)}" for name, home in homes.items())
    return chain(*map(put_first_on_path, reversed(list(folders.values()))), *settings)


def put_first_on_path(folder: Path) -> str:
    return f'export LD_LIBRARY_PATH={_quote(folder)}"{_OLD_PATH}"'


def _with_colons(patterns: str) -> str:
    return f"$(ls -d {patterns} | paste -sd:)"


def _quote(path: Path) -> str:
    return shlex.quote(str(path))
