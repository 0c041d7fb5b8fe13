"""Stand-in installations that break and recover as real ones do.

Each is a real virtual environment, filled by a real installer from small wheels. The loader is
TransformerEngine's own, of the release under test, and the dynamic linker is the system's. Only the
libraries are stand-ins: they have the names, links and symbols of the real ones, and no code.
"""

import base64
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

import packaging
import pytest

import te_compat
from harness.environment import current
from te_compat._src.doctor import inventory
from te_compat._src.te.detect import package_folder

INSTALLER = "uv pip"
GROUPED_GEMM = "cublasLtGroupedMatrixLayoutInit_internal"
JAX = "__version__ = '0.6.2'\ndefault_backend = lambda: 'cpu'"
_EXTENSION = """
#include <Python.h>
long cudnnGetVersion(void) __attribute__((weak));
static PyObject *version(PyObject *module, PyObject *unused) {
    return PyLong_FromLong(cudnnGetVersion ? cudnnGetVersion() : 99900);
}
static PyMethodDef methods[] = {{"get_cudnn_version", version, METH_NOARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "transformer_engine_jax", 0, -1, methods};
PyObject *PyInit_transformer_engine_jax(void) { return PyModule_Create(&module); }
"""
_BUILD_BACKEND = """
import pathlib, shutil
def build_wheel(folder, *args, **kwargs):
    (wheel,) = pathlib.Path().glob("*.whl")
    shutil.copy(wheel, folder)
    return wheel.name
"""
_SYSTEM = inventory.Inventory({}, system_folders=inventory._system_folders())
MARKS = [
    pytest.mark.te,
    pytest.mark.modelled,
    pytest.mark.skipif(
        any(_SYSTEM.in_system(f"lib{name}.so*") for name in ("cublas", "cudnn", "nvrtc", "curand")),
        reason="this machine's own CUDA libraries would replace those that the tests take away",
    ),
]


def between(first="0", end="99"):
    """Marks a fault that only the loaders of some releases can have."""
    is_outside = current.release is not None and (current.before(first) or not current.before(end))
    return pytest.mark.skipif(is_outside, reason="this release's loader cannot fail in this way")


def first_about_te(findings):
    """No stand-in has a GPU, which is always among its problems."""
    return next(problem for problem in findings["problems"] if problem["id"] != "no-gpu")


def leaves_te_alone(problem):
    return "transformer-engine" not in problem["mend"]


@functools.cache
def _compile(source, *flags, links=()):
    with tempfile.TemporaryDirectory() as folder:
        for name in links:
            Path(folder, name).write_bytes(library(name))
        command = "cc", "-shared", "-fPIC", "-nostdlib", "-o", "out", "-Wl,--no-as-needed"
        arguments = [*command, *flags, "-xc", "-", "-xnone", *links]
        subprocess.run(arguments, input=source, text=True, cwd=folder, check=True)
        return Path(folder, "out").read_bytes()


def library(name, defines=(), needs=(), links=(), returns=0):
    """The bytes of a shared library that has some symbols and needs others."""
    source = [f"long {symbol}(void) {{ return {returns}; }}" for symbol in defines]
    source += [f"long {symbol}(void); void *use_{symbol} = {symbol};" for symbol in needs]
    flags = f"-Wl,-soname,{name}", *["-Wl,-rpath,$ORIGIN"] * ("transformer" not in name)
    return _compile("\n".join(source), *flags, links=tuple(links))


def cuda_libraries(cuda, old=False):
    """The version and the files of each project. Old ones lack a symbol."""

    def files(*names, new=(), **rest):
        return {name: library(name, () if old else new, **rest) for name in names}

    cudnn = library(
        "libcudnn.so.9",
        ("cudnnGetVersion", *["cudnnNewer"] * (not old)),
        links=["libcudnn_graph.so.9"],
        returns=90800 if old else 92600,
    )
    minor = 1 if old else 4
    cublas = f"libcublas.so.{cuda}", f"libcublasLt.so.{cuda}"
    return {
        "cublas": (f"{cuda}.{minor}", files(*cublas, new=[GROUPED_GEMM])),
        "cuda_runtime": (f"{cuda}.{minor}", files(f"libcudart.so.{cuda}")),
        "cuda_nvrtc": (f"{cuda}.{minor}", files(f"libnvrtc.so.{cuda}", new=["nvrtcNewer"])),
        "curand": (f"10.{minor}", files("libcurand.so.10")),
        "cudnn": (
            "9.8" if old else "9.26",
            files("libcudnn_graph.so.9") | {"libcudnn.so.9": cudnn},
        ),
        "nccl": (f"2.2{minor}", files("libnccl.so.2", new=["ncclCommWindowRegister"])),
    }


def package(project, cuda):
    is_plain = cuda == 13 and project not in ("cudnn", "nccl")
    return f"nvidia-{project.replace('_', '-')}" + ("" if is_plain else f"-cu{cuda}")


def write_wheel(folder, name, version, files=(), requires=(), is_pure=True):
    stem = f"{name.replace('-', '_')}-{version}"
    extras = dict.fromkeys(re.findall(r'extra == "(.*?)"', " ".join(requires)))
    fields = [f"Name: {name}", f"Version: {version}", *(f"Provides-Extra: {x}" for x in extras)]
    fields += [f"Requires-Dist: {requirement}" for requirement in requires]
    files = dict(files) | {
        f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        f"{stem}.dist-info/WHEEL": (
            f"Wheel-Version: 1.0\nRoot-Is-Purelib: {str(is_pure).lower()}\nTag: py3-none-any\n"
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    record = ""
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record += f"{path},sha256={digest},{len(data)}\n"
            wheel.writestr(path, data)
        wheel.writestr(f"{stem}.dist-info/RECORD", f"{record}{stem}.dist-info/RECORD,,\n")
    return Path(wheel.filename)


@functools.cache
def _python():
    """The release's own loader, without the rest of its Python."""
    real = {
        name: (package_folder() / name).read_text(encoding="utf-8")
        for name in ("__init__.py", "common/__init__.py", "jax/__init__.py")
    }
    real["jax/__init__.py"] = real["jax/__init__.py"].partition("\nfrom .")[0]
    files = real | {"jax/attention.py": "import flax"}
    return {f"transformer_engine/{name}": text for name, text in files.items()}


def _core(links, needs=()):
    return library("libtransformer_engine.so", ["cudaRuntimeGetVersion"], needs, links)


def _cuda_core(cuda, needs=(), links=()):
    toolkit = [f"lib{name}.so.{cuda}" for name in ("cublas", "cublasLt", "cudart")]
    return _core([*toolkit, "libcudnn.so.9", "libcudnn_graph.so.9", *links], needs)


def _extension(folder):
    name = f"transformer_engine_jax{sysconfig.get_config_var('EXT_SUFFIX')}"
    return {f"{folder}/{name}": _compile(_EXTENSION, f"-I{sysconfig.get_path('include')}")}


class StandIn:
    """A virtual environment, the index that it installs from, and its shell's variables."""

    def __init__(self, root, release):
        self.root, self.release, self.index = root, str(release), root / "index"
        venv.create(root / "venv", symlinks=True)
        (self.site,) = root.glob("venv/lib/*/site-packages")
        for module in (packaging, te_compat):
            (self.site / module.__name__).symlink_to(Path(module.__file__).parent)
        self.variables = {
            "PATH": f"{root}/venv/bin:{os.environ['PATH']}",
            "VIRTUAL_ENV": f"{root}/venv",
            "HOME": str(root),
            "UV_CONFIG_FILE": f"{root}/uv.toml",
            "UV_CACHE_DIR": f"{root}/cache",
            "UV_LINK_MODE": "copy",
        }
        self.use_index(self.index)
        has_wheel_lib = "wheel_lib" in _python()["transformer_engine/common/__init__.py"]
        self.wheel_lib = "transformer_engine" + "/wheel_lib" * has_wheel_lib
        self._publish_others()
        self.publish_te(self.release)

    def use_index(self, folder):
        (self.root / "uv.toml").write_text(f'no-index = true\nfind-links = ["{folder}"]')

    def _publish_others(self):
        for name in ("setuptools", "pybind11", "nvidia-cudnn-frontend"):
            write_wheel(self.index, name, "1")
        write_wheel(self.index, "flax", "1", {"flax.py": ""})
        write_wheel(self.index, "jax-rocm7-plugin", "0.6.2")
        requires = []
        for cuda in (12, 13):
            write_wheel(self.index, f"jax-cuda{cuda}-plugin", "0.6.2")
            for headers in ("cuda_nvcc", "cuda_cccl", "nvtx"):
                write_wheel(self.index, package(headers, cuda), str(cuda))
            # As on PyPI, JAX's extra brings every library that TransformerEngine needs but cuRAND.
            brought = [package(x, cuda) for x in cuda_libraries(cuda) if x != "curand"]
            requires += [
                f'{x}; extra == "cuda{cuda}"' for x in [f"jax-cuda{cuda}-plugin", *brought]
            ]
            for old in (True, False):
                for project, (version, files) in cuda_libraries(cuda, old).items():
                    name = package(project, cuda)
                    folder = project if "-cu1" in name else "cu13"
                    paths = {f"nvidia/{folder}/lib/{file}": data for file, data in files.items()}
                    paths |= {"nvidia/__init__.py": ""}
                    write_wheel(self.index, name, version, paths)
        write_wheel(self.index, "jax", "0.6.2", {"jax.py": JAX}, requires)

    def publish_te(self, version, needs=(), links=(), misnamed=False):
        """As on PyPI, the core wheels hold the Python too, and the two hold the same library."""
        extras = {"jax": "jax", "core-cu12": "cu12", "core-cu13": "cu13"}
        requires = [f'transformer-engine-{v}=={version}; extra == "{k}"' for k, v in extras.items()]
        if tuple(map(int, version.split(".")[:2])) < (2, 9):
            requires = [requires[0], f"transformer-engine-cu12=={version}"]
        write_wheel(self.index, "transformer-engine", version, _python(), requires)
        # The extension's published metadata asks for the core for CUDA 12, whatever JAX has.
        extension = _extension(self.wheel_lib), ["jax", "flax", "transformer-engine-cu12"]
        write_wheel(self.index, "transformer-engine-jax", version, *extension)
        for cuda in (12, 13):
            core = _cuda_core(13 if misnamed else cuda, needs, links)
            files = _python() | {f"{self.wheel_lib}/libtransformer_engine.so": core}
            write_wheel(self.index, f"transformer-engine-cu{cuda}", version, files, is_pure=False)

    def publish_amd_build(self):
        """Its loader looks for AMD's core distribution, and loads none of NVIDIA's libraries."""
        folder, python = self.root / "amd", _python()
        loader = python["transformer_engine/common/__init__.py"]
        loader = re.sub(r"(transformer.engine.)cu1[23]", r"\1rocm7", loader)
        loader = re.sub(r"(?ms)(^    sanity_checks_for_pypi_installation\(\)\n).*", r"\1", loader)
        loader += "    _load_core_library()\nte_rocm_build = True\n"
        python = python | {"transformer_engine/common/__init__.py": loader}
        core = {f"{self.wheel_lib}/libtransformer_engine.so": _core(["libamdhip64.so.7"])}
        return [
            write_wheel(folder, "transformer-engine", self.release, python),
            write_wheel(folder, "transformer-engine-rocm7", self.release, python | core, [], False),
            write_wheel(folder, "transformer-engine-jax", self.release, _extension(self.wheel_lib)),
        ]

    def checkout(self, version, cuda, with_jax=True):
        """A folder that "compiles" to one distribution, with the libraries beside the Python."""
        folder = self.root / "checkout"
        files = _python() | {"transformer_engine/libtransformer_engine.so": _cuda_core(cuda)}
        files |= _extension("transformer_engine") if with_jax else {}
        write_wheel(folder, "transformer-engine", version, files, is_pure=False)
        (folder / "backend.py").write_text(_BUILD_BACKEND)
        (folder / "pyproject.toml").write_text(
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
        )
        return folder

    def install(self, *arguments):
        self.shell(f"{INSTALLER} install {shlex.join(map(str, arguments))}")

    def install_te(self, cuda, *others):
        parts = [f"transformer-engine{part}=={self.release}" for part in ("", f"-cu{cuda}", "-jax")]
        self.install("--no-deps", *parts)
        self.install("jax", "flax", *others)

    def is_before(self, *release):
        return tuple(map(int, self.release.split(".")[:2])) < release

    def toolkit(self, cuda, without=(), old=False, on_path=True):
        """CUDA's libraries outside the virtual environment, as a system's installer puts them."""
        folder = self.root / "cuda/lib64"
        folder.mkdir(parents=True)
        for project, (_, files) in cuda_libraries(cuda, old).items():
            for name, data in files.items() if project not in without else ():
                (folder / name).write_bytes(data)
        self.variables["CUDA_HOME"] = str(folder.parent)
        if on_path:
            self.variables["LD_LIBRARY_PATH"] = str(folder)

    def shell(self, command, check=True):
        done = subprocess.run(
            ["sh", "-c", command], env=self.variables, cwd=self.root, capture_output=True, text=True
        )
        assert not (check and done.returncode), f"{command}\n{done.stderr}"
        return done

    def doctor(self):
        done = self.shell("python -m te_compat doctor --json", check=False)
        assert not done.stderr
        return json.loads(done.stdout)

    def fix(self, expected, status="broken"):
        """Check that the doctor finds this problem, and that the import works after its fix."""
        found = self.doctor()
        problem = first_about_te(found)
        assert (found["status"], problem["id"]) == (status, expected), problem
        self.shell(f"{problem['mend']} && python -c 'import transformer_engine.jax.attention'")
        assert len(list(self.site.glob("transformer_engine_cu*.dist-info"))) <= 1
        return problem

    def version_of(self, name):
        found = [x.name for x in self.site.glob(f"{name.replace('-', '_')}-*.dist-info")]
        return found[0].removesuffix(".dist-info").partition("-")[2] if found else None
