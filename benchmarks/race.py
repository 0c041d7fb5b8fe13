"""Compiling, checking and timing contenders.

Each shape has a process of its own, so it starts with empty caches and memory. The processes
compile side by side, and then have the machine one at a time.
"""

import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import jax

from benchmarks import reference, timing, workloads
from benchmarks.contenders import CONTENDERS, CannotRun
from harness import checks, environment, raw_te

_MEMORY_SHARE = 0.6
_REPLAYS = 2
_ready = {}


@dataclass
class Result:
    excuse: str = ""
    """Why the contender has no time."""
    compile_seconds: float = 0
    """Tracing and compiling, cuDNN's plans included."""
    scratch_bytes: int = 0
    error: float = 0
    ms: list = field(default_factory=list)
    repeats_bitwise: bool = False


def race(shapes, names, rounds, *, passes=(True,)):
    """Each shape with its results, which are keyed by name and by whether backward is included."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.85")
    context, width = multiprocessing.get_context("spawn"), os.cpu_count()
    lost = []
    for at in range(0, len(shapes), width):
        pools = {
            shape: ProcessPoolExecutor(1, context, environment.start, ("real",))
            for shape in shapes[at : at + width]
        }
        try:
            jobs = [pool.submit(prepare, shape, names, passes) for shape, pool in pools.items()]
            described = [job.result() for job in jobs]
            if not at:
                print(f"{described[0]}\n", flush=True)
            for shape, pool in pools.items():
                job = pool.submit(measure, shape, rounds)
                pool.shutdown()
                if job.exception():  # The other shapes are still worth measuring.
                    traceback.print_exception(job.exception())
                    lost.append(str(shape))
                else:
                    yield shape, job.result()
        finally:
            for pool in pools.values():
                pool.shutdown(cancel_futures=True)
    if lost:
        sys.exit(f"Could not measure {' or '.join(lost)}.")


def prepare(shape, names, passes):
    _ready.clear()
    for backward in passes:
        cold, warm = Result(), Result()
        for result in (cold, warm):
            _compile(shape, "TE lengths", backward, result)
        for name in names:
            result = Result()
            if CONTENDERS[name].shares_plans:
                result.compile_seconds = max(cold.compile_seconds - warm.compile_seconds, 0)
            try:
                _ready[name, backward] = result, *_compile(shape, name, backward, result)
            except Exception as error:
                if name == "te_compat":
                    raise
                _ready[name, backward] = excused(result, error, f"{shape}: {name}"), None, None
    reference.precompile(shape)
    return str(environment.current)


def _compile(shape, name, backward, result):
    attend, segments = CONTENDERS[name].make(shape)
    operands, d_output = workloads.specify(shape)
    variables, options = {}, {}
    if CONTENDERS[name].deterministic:
        variables = {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}
        options = {"xla_gpu_deterministic_ops": True}
    jax.clear_caches()
    start = time.perf_counter()
    with raw_te.guard(), mock.patch.dict(os.environ, variables):
        function = jax.jit(checks.both_passes(attend, backward))
        program = function.lower(operands, segments, d_output).compile(options)
    result.compile_seconds += time.perf_counter() - start
    result.scratch_bytes = program.memory_analysis().temp_size_in_bytes
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", sys.maxsize)
    if result.scratch_bytes > _MEMORY_SHARE * memory:
        raise CannotRun(f"needs {result.scratch_bytes / 2**30:,.0f} GiB")
    return program, jax.device_put(segments)


def excused(result, error, name):
    if isinstance(error, CannotRun):
        result.excuse = str(error)
    elif isinstance(error, ModuleNotFoundError):
        result.excuse = "not installed"
    else:
        result.excuse = "out of memory" if "RESOURCE_EXHAUSTED" in str(error) else "fails"
        print(f"{name}: {type(error).__name__}: {str(error)[:600]}", file=sys.stderr)
    return result


def measure(shape, rounds):
    operands, d_output = workloads.draw(shape)
    packed = reference.compute(shape, operands, d_output)
    calls = {}
    # The hungriest first, so that the others fit in the memory that it leaves behind.
    for key in sorted(_ready, key=lambda key: -_ready[key][0].scratch_bytes):
        result, program, segments = _ready[key]
        if result.excuse:
            continue
        name, call = key[0], partial(program, operands, segments)
        right = packed
        if not CONTENDERS[name].packed:
            right = reference.compute(shape._replace(documents=1), operands, d_output)
        try:
            result.error = right.error(call(right.d_output))
            results = call(d_output)
            result.repeats_bitwise = not any(
                reference.difference(call(d_output), results) for _ in range(_REPLAYS)
            )
        except jax.errors.JaxRuntimeError as error:
            if name == "te_compat":
                raise
            excused(result, error, f"{shape}: {name}")
            continue
        calls[key] = partial(call, d_output)
    for (name, backward), call in list(calls.items()):
        result, ours = _ready[name, backward][0], calls["te_compat", backward]
        if CONTENDERS[name].packed and result.error <= reference.TOLERANCE:
            # The queries outside the sample are held against te_compat's.
            result.error = max(result.error, float(reference.difference(call(), ours())))
        if not result.error <= reference.TOLERANCE:
            assert name != "te_compat", f"{shape}: off by {result.error:.0%}"
            result.excuse = f"WRONG by {result.error:.0%}"
            del calls[name, backward]
    for backward in dict.fromkeys(backward for _, backward in _ready):
        alike = {key: calls[key] for key in _ready if key in calls and key[1] == backward}
        for key, times in timing.in_turns(alike, rounds).items():
            _ready[key][0].ms = times
    return {key: result for key, (result, _, _) in _ready.items()}
