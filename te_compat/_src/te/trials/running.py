"""Running one trial on one device, and saying what was wrong with its results."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from te_compat._src.call import Operands
from te_compat._src.jax_ext import flags, versions
from te_compat._src.te import differentiation
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.trials import problems, thread
from te_compat._src.te.trials.problems import Problem
from te_compat.errors import UnsupportedError

_TOLERANCE = {"bfloat16": 0.02, "float16": 0.004}
"""Of an array's largest true value. Rounding gives under half of that."""
_NAMES = {"output": "the output", "lse": "the log-sum-exp"}
_LACK_OF_MEMORY = "resource_exhausted", "out of memory", "alloc_failed", "allocation_failed"
_MOST_DIRTY_BYTES = 2**27
# Processes that share their autotuning wait for each other, and only this one may need the trial.
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}


class Verdict(NamedTuple):
    """What was wrong, in words. Empty if nothing was."""

    forward: str = ""
    backward: str = ""
    raised: bool = False
    """The cause is an exception, which may not recur."""


class NoVerdictError(Exception):
    """The trial could not run, and the kernel is not to blame."""


def run(kind: KernelCall, device: Any) -> Verdict:
    def work() -> Verdict:
        with _plain_settings(device):
            return _judge(problems.draw(kind), device)

    return thread.start(work).result()


@contextlib.contextmanager
def _plain_settings(device: Any) -> Iterator[None]:
    """These can also be set for the whole process."""
    with (
        flags.standard_flags(),
        versions.enable_x64(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.default_device(device),
    ):
        yield


def _judge(problem: Problem, device: Any) -> Verdict:
    kind = problem.kind
    try:
        operands = jax.block_until_ready(jax.device_put(problem.operands, device))
    except RuntimeError as error:
        raise NoVerdictError(f"the device takes no array ({_first_line(error)})") from error
    seed: Any = np.array([1, 2], np.uint32) if kind.options.dropout_rate else None

    def attend(operands: dict[str, Any]) -> tuple[jax.Array, jax.Array | None]:
        call, given = replace(kind, backward=False), Operands(**operands, seed=seed)
        results = differentiation.attend(call, None, given, problem.mask)
        return results.output, results.lse

    def forward(operands: dict[str, Any]) -> tuple[Any, Any]:
        # With dropout, only the backward pass shows which weights the forward pass kept.
        inference = attend(operands) if seed is None else None
        return inference, jax.vjp(attend, operands, has_aux=True) if kind.backward else None

    # With dropout, the right results depend on the weights that the kernel keeps.
    expected = thread.start(problem.expected) if seed is None else None
    is_forward_right = False
    try:
        inference, training = _compiled(forward, operands)(operands)
        want = expected.result() if expected else {}
        if inference:
            if wrong := _compare(problem, dict(zip(_NAMES, inference, strict=True)), want):
                return Verdict(wrong, wrong)
            is_forward_right = True
        if not training:
            return Verdict()
        output, pull_back, lse = training
        backward = _compiled(lambda pull_back, x: pull_back(x)[0], pull_back, problem.cotangent)
        got, wrong = {"output": output, "lse": lse, **backward(pull_back, problem.cotangent)}, ""
        if seed is not None:
            kept = _kept_weights(kind, lambda x: backward(pull_back, x, dirty=False)["value"])
            wrong = _compare_dropout(problem, kept)
            want = problem.expected(kept / np.float32(1 - kind.options.dropout_rate))
        if kind.bias_is_mask:
            del got["bias"]
        wrong = wrong or _compare(problem, got, want)
        return Verdict("" if is_forward_right else wrong, wrong)
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, UnsupportedError) else error
        if isinstance(cause, MemoryError) or any(x in str(cause).lower() for x in _LACK_OF_MEMORY):
            raise NoVerdictError(f"memory is short ({_first_line(cause)})") from error
        wrong = f"it raised {_first_line(cause)}"
        return Verdict("" if is_forward_right else wrong, wrong, raised=True)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _compiled(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`function`, run in memory that holds NaN, so that a read of what was never written shows."""
    lowered = jax.jit(function).lower(*examples)
    program = lowered.compile(_COMPILER_OPTIONS)
    sizes = [math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(lowered.out_info)]
    sizes.append(getattr(program.memory_analysis(), "temp_size_in_bytes", 0))

    def call(*arguments: Any, dirty: bool = True) -> Any:
        arguments = jax.device_put(arguments)
        if dirty:  # The allocator hands the program the blocks that were just freed.
            blocks = [np.full(min(size, _MOST_DIRTY_BYTES), 0xFF, np.uint8) for size in sizes]
            jax.block_until_ready(jax.device_put(blocks))
        return jax.block_until_ready(program(*arguments))

    return call


def _kept_weights(kind: KernelCall, value_gradient: Callable[[np.ndarray], Any]) -> np.ndarray:
    """``bool[batch, heads, q, kv]``. A cotangent with a single 1 in each column gives the weights
    of those queries as the value's gradient."""
    group = kind.heads // kind.kv_heads
    kept = np.zeros((kind.batch, kind.heads, kind.q_length, kind.kv_length), bool)
    for member, first in itertools.product(range(group), range(0, kind.q_length, kind.v_dim)):
        cotangent = np.zeros((kind.batch, kind.q_length, kind.heads, kind.v_dim), kind.dtype)
        cotangent[:, :, member::group] = np.eye(kind.q_length, kind.v_dim, -first)[:, None]
        weights = np.asarray(value_gradient(cotangent)).transpose(0, 2, 3, 1)
        kept[:, member::group, first : first + kind.v_dim] = (
            weights[:, :, : kind.q_length - first] != 0
        )
    return kept


def _compare_dropout(problem: Problem, kept: np.ndarray) -> str:
    rate, candidates = problem.kind.options.dropout_rate, problem.visible[:, None]
    candidates = candidates & np.isfinite(problem.operands.get("bias", 0))
    if "sinks" in problem.operands:  # A sink takes all the weight of a query with low logits.
        shifts = problem.operands["query"][..., :1] * problem.kind.options.scale
        candidates = candidates & (shifts.swapaxes(1, 2) >= 0)
    sample = kept[np.broadcast_to(candidates, kept.shape)]
    dropped = 1 - sample.mean()
    is_likely = abs(dropped - rate) <= 0.02 + 3 / np.sqrt(sample.size)
    return "" if is_likely else f"dropout at a rate of {rate:.0%} drops {dropped:.0%}"


def _compare(problem: Problem, got: dict[str, Any], want: dict[str, np.ndarray]) -> str:
    tolerance = _TOLERANCE[np.dtype(problem.kind.dtype).name]
    for name, error in _errors(problem, got, want).items():
        what = _NAMES.get(name, f"the gradient of the {name}")
        if not np.isfinite(error):
            return f"{what} is not finite"
        if error > tolerance:
            return f"{what} is off by {error:.1%}"
    return ""


def _errors(problem: Problem, got: dict[str, Any], want: dict[str, np.ndarray]) -> dict[str, float]:
    """Each array's largest error, over its largest true value. Infinite for a NaN."""
    found = {}
    for name, array in got.items():
        if array is None:
            continue
        values, right = np.asarray(array).astype(np.float32), want[name]
        with np.errstate(invalid="ignore"):
            difference = np.where(values == right, 0, np.abs(values - right))
        if not np.isfinite(difference).all():
            found[name] = np.inf
        elif name == "lse":  # Its error is that of the weights, and rounding grows with its size.
            found[name] = float((difference / (1 + np.abs(right) / 8)).max())
        else:
            if name in ("query", "key"):  # The large first coordinate magnifies their rounding.
                difference, right = difference[..., 1:], right[..., 1:]
            found[name] = float(difference.max() / max(np.abs(right).max(), 0.5))
    return found
