"""Timing groups of programs. Each group has a process of its own.

The processes compile at the same time, unless that is timed too, and then have the GPU in turn.
"""

import contextlib
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache, partial

import jax
import jax.numpy as jnp

from benchmarks import reference, timing
from benchmarks.race import Result, excused
from harness import checks, environment


@dataclass
class Program:
    """``attend(operands, segments)``, and by default its backward pass."""

    attend: object
    arguments: object
    """The operands, the segments and the cotangent, or a function that makes them."""
    shapes: object = None
    """What to compile for, if `arguments` is a function."""
    is_safe: object = lambda executable: True
    """Whether the compiled program may be run."""
    equals: str = ""
    """The name of a program whose results this one must match."""
    jit_options: dict = field(default_factory=dict)
    context: object = contextlib.nullcontext
    """Makes the context in which it is compiled."""
    backward: bool = True
    is_peer: bool = False
    """If it fails or is wrong, the table says so, and the others are still measured."""


_compiled = {}


def race(groups, rounds, *, compile_alone=False):
    """`groups` maps names to functions that return programs by name. Yields names and results."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in groups}
    if compile_alone:
        wait([pool.submit(_warm_up) for pool in pools.values()])
    jobs = {}
    for name, make in groups.items():
        jobs[name] = pools[name].submit(_compile, make)
        if compile_alone:
            wait([jobs[name]])
    failures = {name: job.exception() for name, job in jobs.items()}
    print(next((jobs[name].result() for name in jobs if not failures[name]), ""), "\n")
    for name, pool in pools.items():
        job = jobs[name] if failures[name] else pool.submit(_measure, rounds)
        pool.shutdown()
        failures[name] = job.exception()
        if failures[name]:
            traceback.print_exception(failures[name])  # The other groups are still worth measuring.
        else:
            yield name, job.result()
    if lost := [str(name) for name in failures if failures[name]]:
        raise SystemExit(f"Could not measure {' or '.join(lost)}.")


@cache
def _warm_up():
    """A process's first compilation also loads the libraries, which is no program's fault."""
    environment.start("real")
    x = jax.ShapeDtypeStruct((2, 128, 2, 64), jnp.bfloat16)
    checks.prepared("te", dict(query=x, key=x, value=x), None, x)


def _compile(make):
    programs = make()
    _warm_up()
    for name, program in programs.items():
        start = time.perf_counter()
        passes = jax.jit(
            checks.both_passes(program.attend, program.backward), **program.jit_options
        )
        try:
            with program.context():
                executable = passes.lower(*program.shapes or program.arguments).compile()
        except Exception as error:
            if not program.is_peer:
                raise
            _compiled[name] = program, None, excused(Result(), error, name)
            continue
        scratch = executable.memory_analysis().temp_size_in_bytes
        result = Result(compile_seconds=time.perf_counter() - start, scratch_bytes=scratch)
        _compiled[name] = program, executable, result
    return str(environment.current)


def _measure(rounds):
    calls = {}
    for name, (program, executable, result) in _compiled.items():
        if result.excuse or not program.is_safe(executable):
            result.excuse = result.excuse or "-"
            continue
        arguments = program.arguments() if program.shapes else program.arguments
        calls[name] = partial(executable, *arguments)
        if program.equals:
            error = float(reference.difference(calls[name](), calls[program.equals]()))
            if not error <= reference.TOLERANCE:
                assert program.is_peer, f"{name} is off by {error:.1%}"
                result.excuse = f"WRONG by {error:.0%}"
                del calls[name]
    for name, times in timing.in_turns(calls, rounds).items():
        _compiled[name][2].ms = times
    return {name: result for name, (_, _, result) in _compiled.items()}
