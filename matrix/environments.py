"""What the sessions share: an environment for each stack, the wheels, and compiled programs."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from matrix import ROOT
from te_compat._src.testing.fetch import fetch
from te_compat._src.testing.releases import NEWEST

PROJECT = ROOT / "pyproject.toml"
CACHE = ROOT / ".nox" / "shared"
WHEELS = CACHE / "wheels"
# TransformerEngine's Python imports pydantic. The decoder example needs tqdm, and flax brings its
# optax. The tests of the pytest options run pytest-xdist.
_FOR_TESTS = ("pytest", "pytest-xdist", "hypothesis", "pydantic", "tqdm")


def _uv(*arguments, **options):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    if not uv:
        sys.exit("The sessions make their environments with uv. Run: pip install uv")
    return subprocess.run([uv, "--quiet", *arguments], check=True, **options)


def python_for(stack, *, upgrade=False):
    """The Python of the stack's environment, which is made or brought in line with the project.

    With `upgrade` it gets the versions that a new environment would get.
    """
    folder = CACHE / stack.name
    python, stamp = folder / "bin" / "python", folder / ".recipe"
    requirements = *stack.requirements, *_FOR_TESTS
    recipe = f"{requirements}\n{PROJECT.read_text()}"
    if upgrade or not (stamp.exists() and stamp.read_text() == recipe):
        if not python.exists():
            _uv("venv", "--clear", "--python", sys.executable, folder)
        _uv("pip", "install", "--upgrade", "--python", python, "-r", PROJECT, *requirements)
        stamp.write_text(recipe)
    return python


def xla_flags(stack):
    """A flag that compiles small programs faster, unless this JAX would abort on it."""
    python, flag = python_for(stack), "--xla_cpu_parallel_codegen_split_count=1"
    (jaxlib,) = (CACHE / stack.name).glob("lib/*/site-packages/jaxlib-*.dist-info")
    accepted = CACHE / stack.name / f".{jaxlib.stem}-takes-the-flag"
    if not accepted.exists():
        trial = python, "-c", "import jax; jax.jit(abs)(1)"
        if subprocess.run(trial, env=os.environ | {"XLA_FLAGS": flag}).returncode:
            return ""
        accepted.touch()
    return flag


def upgrade(stacks):
    """Upgrade the stacks. If the newest one's JAX is not the newest, returns a sentence on that."""
    python = python_for(NEWEST)
    resolve = "pip", "compile", "-", "--no-deps", "--no-header", "--no-annotate"
    try:
        for stack in stacks:
            python_for(stack, upgrade=True)
        # No release of JAX is too new for this Python version.
        newest = _output_of_uv(*resolve, "--python-version=3.99", input="jax").strip()
    except subprocess.CalledProcessError:
        return "The package index did not answer, so JAX may NOT be the newest."
    installed = _output_of_uv("pip", "freeze", "--python", python).split()
    if newest in installed:
        return None
    (found,) = (pin for pin in installed if pin.startswith("jax=="))
    return (
        f"The sessions on the newest JAX got {found}, NOT {newest}. That may need a newer Python "
        f"than the one of {python}: delete its environment and run nox under the newer one."
    )


def _output_of_uv(*arguments, **options):
    return _uv(*arguments, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(version):
    """The folder that holds this release's Python, as published. It need not be in the table."""
    return fetch(version, WHEELS)


def variables(folder):
    """The environment variables under which the wheel in `folder` is importable."""
    return {"PYTHONPATH": os.fspath(folder)}


@contextlib.contextmanager
def compilation_cache(stack):
    """Gives the environment variables for a JAX cache that holds earlier sessions' programs.

    Releases lower to many of the same programs. JAX's cache is not safe for two writers, so each
    session works on hard links in a folder of its own, and links its new programs back at the end.
    """
    shared = CACHE / "compiled" / stack.name
    shared.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shared.parent) as own:
        _link_missing(shared, Path(own))
        yield {
            "JAX_COMPILATION_CACHE_DIR": own,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            # JAX 0.6 would put the folder's path into each key, so no session would find a program.
            "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
        }
        _link_missing(Path(own), shared)


def forget_compiled_programs():
    shutil.rmtree(CACHE / "compiled", ignore_errors=True)


def _link_missing(source, target):
    for name in set(os.listdir(source)) - set(os.listdir(target)):
        with contextlib.suppress(FileExistsError):  # Another session has just added it.
            os.link(source / name, target / name)
