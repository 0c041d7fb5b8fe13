"""Environments that sessions share: one for each stack, and a folder for each release's wheel."""

import os
import re
import shutil
import subprocess
import sys

from matrix import ROOT

CACHE = ROOT / ".nox" / "shared"
# TransformerEngine's Python imports pydantic. The wheel is installed without its dependencies,
# because those are its CUDA libraries. The decoder example needs tqdm, and flax brings its optax.
_FOR_TESTS = ("pytest", "hypothesis", "packaging", "tokenize-rt", "tomli", "pydantic", "tqdm")


def _pip_install(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)


def _made_once(folder, recipe, make):
    """Make `folder` anew, unless it was finished before from the same `recipe`."""
    stamp = folder / ".recipe"
    if not (stamp.exists() and stamp.read_text() == recipe):
        shutil.rmtree(folder, ignore_errors=True)
        make()
        stamp.write_text(recipe)
    return folder


def python_for(stack):
    folder = CACHE / stack.name
    python = folder / "bin" / "python"
    requirements = *stack.requirements, *_FOR_TESTS

    def make():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        _pip_install(python, *requirements)

    _made_once(folder, f"{sys.version} {requirements}", make)
    return python


def wheel(version):
    """The folder that holds this release's Python layer, as published."""
    folder = CACHE / f"te-{version}"
    # Some wheels exclude Python 3.13 for the sake of the extension, which is not used here.
    options = "--no-deps", "--ignore-requires-python", "--no-compile", f"--target={folder}"
    requirement = f"transformer-engine=={version}"
    return _made_once(folder, version, lambda: _pip_install(sys.executable, *options, requirement))


def relabelled(build):
    """The folder of a real wheel whose metadata gives `build`'s version string."""
    folder = CACHE / f"te-{build.name}"

    def make():
        shutil.copytree(wheel(build.behaves_as), folder)
        (metadata,) = folder.glob("*.dist-info/METADATA")
        text = metadata.read_text(encoding="utf-8")
        text = re.sub(r"(?m)^Version: .*", f"Version: {build.version}", text, count=1)
        metadata.write_text(text, encoding="utf-8")

    return _made_once(folder, build.name, make)


def variables(folder):
    """The environment variables under which the wheel in `folder` is importable."""
    return {"PYTHONPATH": os.fspath(folder)}
