"""Deciding, at trace time, whether TransformerEngine computes a problem right, and saying why not.

TransformerEngine is the judge of its hardware and libraries. When it says no, features are taken
away one by one until it says yes; the last one taken is a true cause.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.te import bindings as kernel
from te_compat._src.te import loading, signatures
from te_compat._src.te.context import steps
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import Problem
from te_compat._src.te.known_faults import KNOWN_FAULTS, KnownFault
from te_compat.errors import TECompatError, UnsupportedError


class _Feature(NamedTuple):
    name: str
    needs: str
    mend: str
    remove: Callable[[Problem], Problem]


def _without(problem: Problem, **options: Any) -> Problem:
    return replace(problem, options=replace(problem.options, **options))


_UPGRADE = "Upgrade what falls short"
_FEATURES = (
    _Feature(
        "sinks",
        "TransformerEngine 2.10 and cuDNN 9.13.1, or later",
        _UPGRADE,
        lambda p: replace(p, has_sinks=False),
    ),
    _Feature(
        "a window that reaches past the diagonal",
        "TransformerEngine 2.12 and cuDNN 9.6, or later, or with dropout 2.20; top-left alignment",
        f"{_UPGRADE}, or pass is_causal=True",
        lambda p: _without(p, right=0) if p.window else p,
    ),
    _Feature(
        "a sliding window",
        "TransformerEngine 1.12 and cuDNN 9.2, or later; with segments, 2.1 and 9.6; with bias or "
        "dropout, TransformerEngine 2.20",
        f"{_UPGRADE}, or leave out bias and dropout",
        lambda p: _without(p, left=None),
    ),
    _Feature(
        "bottom-right alignment",
        "TransformerEngine 2.1 and cuDNN 9.7, or later; older ones need lengths that are "
        "multiples of 64 and no bias or dropout, and before 2.1 no segments (from 1.11)",
        _UPGRADE,
        lambda p: _without(p, bottom_right=False),
    ),
    _Feature(
        "bias",
        "a kernel that takes one for these shapes",
        _UPGRADE,
        lambda p: replace(p, has_bias=False),
    ),
    _Feature(
        "unequal head sizes for keys and values",
        "TransformerEngine 2.5 or later; to train on Hopper, one of them under 128, or 192 and 128",
        f"{_UPGRADE}, or pad the smaller with zeros and pass scale",
        lambda p: replace(p, v_dim=p.qk_dim),
    ),
    _Feature(
        "this head size",
        "a multiple of 8, at most 128 (256 on Hopper)",
        "Pad the heads with zeros to such a size and pass scale",
        lambda p: replace(p, qk_dim=64, v_dim=64),
    ),
    _Feature(
        "fewer key heads than query heads",
        "with packed input, TransformerEngine 1.13 and cuDNN 9.6, or later",
        f"{_UPGRADE}, or repeat the key and value heads with jnp.repeat",
        lambda p: replace(p, kv_heads=p.heads),
    ),
    _Feature(
        "dropout",
        "a kernel that has it for this mask",
        _UPGRADE,
        lambda p: _without(p, dropout_rate=0.0),
    ),
    _Feature(
        "this length",
        "more than one token; before cuDNN 9, a multiple of 64",
        "Pad the rows",
        lambda p: replace(p, q_length=128, kv_length=128),
    ),
    _Feature(
        "packed input",
        "on NVIDIA, a Hopper GPU (sm90) or later",
        "Run on such a GPU",
        lambda p: replace(p, layout="full", slots=1),
    ),
)


def require_installation() -> None:
    installation = detect()
    if installation.status != "ok":
        raise UnsupportedError(
            feature='implementation="te"',
            needs="a TransformerEngine whose JAX side imports",
            found=str(installation),
            mend="Install it with pip install --no-build-isolation 'transformer-engine[jax]', "
            'or pass implementation="xla".',
        ) from installation.error


def require(problem: Problem) -> None:
    """Raise `UnsupportedError` unless the fused kernel gets `problem` right."""
    if problem.dtype not in (jnp.float16, jnp.bfloat16):
        raise _refusal(
            problem, f"{problem.dtype} input", "float16 or bfloat16", "Cast query, key and value"
        )
    if problem.order is not None:
        return _require_steps(problem)
    if problem.has_bias and problem.layout != "full":
        raise _refusal(
            problem,
            "bias together with a padding mask",
            "no segments, no two-sided window and, with a window or bottom-right alignment, no "
            "more queries than keys: the fused kernel masks each of these as padding",
            "Fold that mask into the bias",
        )
    with explaining(problem):
        for fault in KNOWN_FAULTS:
            if suffers(problem, fault):
                raise _refusal(problem, fault.feature, fault.needs, fault.mend)
        if _is_accepted(problem):
            return _require_stats(problem)
        simpler = problem
        for feature in _FEATURES:
            before, simpler = simpler, feature.remove(simpler)
            if simpler != before and _is_accepted(simpler):
                raise _refusal(problem, feature.name, feature.needs, feature.mend)
    raise _refusal(problem, "fused attention", *_ANY_KERNEL)


def suffers(problem: Problem, fault: KnownFault) -> bool:
    return fault.affects(problem) and fault.is_in(detect(), _cudnn())


def _require_steps(problem: Problem) -> None:
    if problem.window and not problem.causal:
        raise _refusal(
            problem,
            "context parallelism with a window that reaches past the diagonal",
            "a causal mask, or none",
            "Pass is_causal=True",
        )
    if (
        problem.window
        and problem.order
        and not (problem.gathers or problem.order.kind == "striped")
    ):
        raise _refusal(
            problem,
            "ring attention with a window over chunks of the row",
            'the order of load_balanced=True and layout="thd", or strategy="all_gather"',
            "Choose one of those",
        )
    for call in dict.fromkeys(step.problem for step in steps.plan(problem)):
        require(call)


def _require_stats(problem: Problem) -> None:
    """Context parallelism and the sinks' gradient read the statistics of packed input by token."""
    if not (problem.packed and (problem.keeps_stats or (problem.has_sinks and problem.backward))):
        return
    shape = kernel.stats_shape(problem)
    if detect().backend == "rocm":
        by_token = shape[1:] == (problem.q_length, problem.heads, 1)
    else:
        capability = str(getattr(jax.devices()[0], "compute_capability", ""))
        by_token = shape[-1] == 1 and not capability.startswith("12.")
    if not by_token:
        raise _refusal(
            problem,
            "context parallelism" if problem.keeps_stats else "the packed backward pass with sinks",
            "a kernel that keeps the softmax's statistics token by token: TransformerEngine 1.13 "
            "(on ROCm, 2.2) and cuDNN 9.6, or later, and no sm120 GPU",
            _UPGRADE,
        )


_ANY_KERNEL = "a GPU and libraries for which TransformerEngine has a kernel", "Check both"


@contextlib.contextmanager
def explaining(problem: Problem) -> Iterator[None]:
    """Turn what TransformerEngine and cuDNN raise while they plan a kernel into a refusal."""
    try:
        yield
    except TECompatError:
        raise
    except (AssertionError, RuntimeError, ValueError) as error:
        said = f"; it said: {type(error).__name__}: {error}"
        raise _refusal(problem, "this fused attention call", *_ANY_KERNEL, said) from error


def _is_accepted(problem: Problem) -> bool:
    te = loading.module("attention")
    gate = te.is_fused_attn_kernel_available
    if (
        problem.mask_name not in te.AttnMaskType.__members__
        or (problem.window and not kernel.takes("window_size"))
        or (problem.has_sinks and not kernel.takes("softmax_offset"))
        or (problem.qk_dim != problem.v_dim and not signatures.takes(gate, "head_dim_v"))
    ):
        return False
    bias = {
        "bias_batch": 1,
        "bias_heads": problem.heads,
        "bias_seqlen_q": problem.q_length,
        "bias_seqlen_kv": problem.kv_length,
    }
    accepted = signatures.call(
        gate,
        batch_size=problem.batch,
        max_segments_per_seq=problem.slots,
        q_dtype=problem.dtype,
        kv_dtype=problem.dtype,
        q_num_heads=problem.heads,
        kv_num_heads=problem.kv_heads,
        q_max_seqlen=problem.q_length,
        kv_max_seqlen=problem.kv_length,
        head_dim=problem.qk_dim,
        head_dim_qk=problem.qk_dim,
        head_dim_v=problem.v_dim,
        **(bias if problem.has_bias else {}),
        **problem.te_arguments(),
    )
    return bool(accepted)


def _cudnn() -> tuple[int, ...] | None:
    return kernel.cudnn_version() if detect().backend == "nvidia" else None


def _refusal(
    problem: Problem, feature: str, needs: str, mend: str, detail: str = ""
) -> UnsupportedError:
    cudnn, options = _cudnn(), problem.options
    machine = [str(detect()), jax.devices()[0].device_kind]
    if cudnn:
        machine.insert(1, "cuDNN " + ".".join(map(str, cudnn)))
    extras = {
        "causal": problem.causal,
        "bottom-right": options.bottom_right,
        f"window {(options.left, options.right)}": problem.window,
        "bias": problem.has_bias,
        "sinks": problem.has_sinks,
        "dropout": options.dropout_rate,
        "context-parallel": problem.order or problem.keeps_stats,
        "backward": problem.backward,
    }
    call = [
        f"{'packed' if problem.packed else 'unpacked'} {problem.dtype}",
        f"lengths {problem.q_length}/{problem.kv_length}",
        f"heads {problem.heads}/{problem.kv_heads} of size {problem.qk_dim}/{problem.v_dim}",
        *(word for word, present in extras.items() if present),
    ]
    found = f"{', '.join(machine)}; {', '.join(call)}{detail}"
    return UnsupportedError(feature, needs, found, f'{mend}, or pass implementation="xla".')
