"""`nox` runs everything that needs no GPU. docs/testing.md describes the sessions."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from matrix import ROOT, environments, new_releases, real_kernel
from matrix.mutations import MUTATIONS, is_caught
from te_compat._src.testing.releases import (
    BUILDS,
    BY_VERSION,
    JAX_0_4,
    NEWEST,
    RELEASES,
    THOROUGH,
    Stack,
)

nox.options.sessions = ["lint", "matrix"]
nox.options.default_venv_backend = "none"  # Most sessions share the environments of their stack.

LINT = Stack("lint", (*NEWEST.requirements, "ruff", "mypy"))
CORE_STACKS = (NEWEST, JAX_0_4)
ON_NEWEST = [release for release in RELEASES if release.has_shardy]


def each(name, values, label):
    return nox.parametrize(name, [nox.param(value, id=label(value)) for value in values])


def each_release(releases):
    return each("release", releases, lambda release: release.version)


def recording(session, tier, name):
    """A run that was given arguments of its own may be partial, so it leaves no record."""
    return session.posargs or [f"--results={ROOT}/matrix/results/{tier}/{name}.json"]


def pytest(session, stack, *arguments, wheel=None):
    kernel = "--kernel=modelled" if wheel else "--kernel=none"
    command = environments.python_for(stack), "-m", "pytest", "-q", "-p", "no:cacheprovider"
    variables = environments.variables(wheel) if wheel else {}
    if stack != NEWEST:  # Faster for small programs. A JAX that lacked the flag would abort.
        variables["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    session.run(*command, kernel, *arguments, env=variables)


def in_parallel(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


@nox.session
def lint(session):
    """ruff on all code, mypy on the source."""
    python = environments.python_for(LINT)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-m", "mypy")


@nox.session
def matrix(session):
    """The core, package, te, newest and build sessions, one for each CPU at a time."""
    in_parallel(environments.python_for, {release.stack for release in RELEASES} | {NEWEST})
    in_parallel(environments.wheel, BY_VERSION)
    names = [
        *(f"core({stack.name})" for stack in CORE_STACKS),
        *(f"te({release.version})" for release in RELEASES),
        "package",
        *(f"newest({release.version})" for release in reversed(ON_NEWEST)),
        *(f"build({build.name})" for build in BUILDS),
    ]

    def passes(name):
        start = time.monotonic()
        command = sys.executable, "-m", "nox", "--no-color", "-s", name
        # Neighbouring releases lower to many of the same programs. JAX's cache is not safe for
        # two writers, so each worker has its own.
        variables = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": f"{compiled}/{threading.get_ident()}",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1" if "core" in name else "0.1",
        }
        done = subprocess.run(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        shown = done.stdout if done.returncode else "\n".join(done.stdout.splitlines()[-3:])
        print(f"==== {name}, {time.monotonic() - start:.0f} s\n{shown}", flush=True)
        return done.returncode == 0

    with tempfile.TemporaryDirectory() as compiled:
        outcomes = in_parallel(passes, names)
    failed = [name for name, ok in zip(names, outcomes, strict=True) if not ok]
    if failed:
        session.error(f"failed: {', '.join(failed)}")
    session.log(f"All {len(names)} sessions passed.")
    session.notify("support", ["--check"])


@nox.session
@each("stack", CORE_STACKS, lambda stack: stack.name)
def core(session, stack):
    """The tests that need no TransformerEngine, on the newest and the oldest JAX."""
    pytest(session, stack, "-m", "" if stack == NEWEST else "not thorough", *session.posargs)


@nox.session
@each_release(RELEASES)
def te(session, release):
    """The release's own Python over the modelled kernel."""
    marks = "te" if release.version in THOROUGH else "te and not thorough"
    arguments = "-m", marks, *recording(session, "cpu", release.version)
    pytest(session, release.stack, *arguments, wheel=environments.wheel(release.version))


@nox.session
@each_release(ON_NEWEST)
def newest(session, release):
    """The smoke tests on the newest JAX; for the last release, all tests."""
    marks = "te" if release == RELEASES[-1] else "te and smoke"
    pytest(
        session, NEWEST, "-m", marks, *session.posargs, wheel=environments.wheel(release.version)
    )


@nox.session
@each("record", BUILDS, lambda build: build.name)
def build(session, record):
    """The smoke tests on a release's Python under the version string of another build."""
    arguments = [f"--modelled-release={record.behaves_as}", "-m", "te and smoke and not modelled"]
    arguments += ["--modelled-rocm"] * record.is_rocm + recording(session, "builds", record.name)
    stack = BY_VERSION[record.behaves_as].stack
    pytest(session, stack, *arguments, wheel=environments.relabelled(record))


@nox.session(venv_backend="venv")
def package(session):
    """The demo and the audit outside the checkout, installed from a wheel and from a git URL."""
    scratch = Path(session.create_tmp()).absolute()
    session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, ROOT)
    session.chdir(scratch)
    for source in (*scratch.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        session.install(source)
        session.run("python", "-m", "te_compat.demo", "--implementation", "xla")
        session.run("te-compat", "audit", ROOT / "examples")
        typed = "import importlib.resources as r; r.files('te_compat').joinpath('py.typed').open()"
        session.run("python", "-c", typed)
        session.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "te-compat")


@nox.session(venv_backend="venv")
@each_release(RELEASES)
def gpu(session, release):
    """Install the release with its libraries and run the suite on the real kernel, or fail."""
    variables = real_kernel.install(session, release)
    arguments = "--kernel=real", "-m", "te", *recording(session, "gpu", release.version)
    session.run("python", "-m", "pytest", *arguments, env=variables)


@nox.session
def support(session):
    """Write docs/support.md from the sessions' records. With --check, fail if it changes."""
    page = ROOT / "docs" / "support.md"
    before = page.exists() and page.read_text()
    session.run(environments.python_for(NEWEST), "-m", "matrix.support")
    if "--check" in session.posargs and page.read_text() != before:
        session.error("docs/support.md was out of date and has been rewritten: commit it")


@nox.session
def api(session):
    """Write the audit's API data from the wheels of all releases."""
    session.run(environments.python_for(NEWEST), "-m", "matrix.api")


@nox.session
def mutations(session):
    """Take each workaround out in turn, or those whose name has a given word; a test must fail."""
    chosen = [m for m in MUTATIONS if all(word in m.workaround for word in session.posargs)]
    in_parallel(environments.python_for, {release.stack for release in RELEASES} | {NEWEST})
    in_parallel(environments.wheel, {mutation.release for mutation in chosen})
    caught = in_parallel(is_caught, chosen)
    session.log(f"{sum(caught)} of {len(caught)} removals made a test fail.")
    if not all(caught):
        missed = [m.workaround for m, ok in zip(chosen, caught, strict=True) if not ok]
        session.error(f"no test misses these: {'; '.join(missed)}")


@nox.session(name="new-releases")
def unknown_releases(session):
    """Try each release on PyPI that the table lacks, and fail if there is one."""
    versions = new_releases.missing(new_releases.published())
    outcomes = []
    for version in versions:
        known, wheel = new_releases.predecessor(version), environments.wheel(version)
        changes = new_releases.changes(environments.wheel(known), wheel)
        session.log("\n".join([f"Signatures from {known} to {version}:", *(changes or ["same"])]))
        try:
            pytest(session, NEWEST, "-m", "te", wheel=wheel)
            outcomes.append(f"{version} (passes)")
        except nox.command.CommandFailed:
            outcomes.append(f"{version} (FAILS)")
    if outcomes:
        session.error(f"add to te_compat/_src/testing/releases.py: {', '.join(outcomes)}")
    session.log("The table has every release on PyPI.")
