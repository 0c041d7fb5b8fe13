"""Deciding whether the kernel computes a call right, and saying why not.

TransformerEngine is the judge of its hardware and libraries. When it says no, features are taken
away one by one until it says yes. The last one taken away is a true cause.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.te import bindings, capabilities
from te_compat._src.te.capabilities import has_lse_by_token, suffers
from te_compat._src.te.context import steps
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.known_faults import KNOWN_FAULTS
from te_compat.errors import TECompatError, UnsupportedError


class Refusal(NamedTuple):
    feature: str
    needs: str
    found: str
    suggestion: str

    def error(self) -> UnsupportedError:
        return UnsupportedError(*self)


class _Feature(NamedTuple):
    name: str
    needs: str
    suggestion: str
    remove: Callable[[KernelCall], KernelCall]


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
        lambda p: p.with_options(right=0) if p.window else p,
    ),
    _Feature(
        "a sliding window",
        "TransformerEngine 1.12 and cuDNN 9.2, or later; with segments, 2.1 and 9.6; with bias or "
        "dropout, TransformerEngine 2.20",
        f"{_UPGRADE}, or leave out bias and dropout",
        lambda p: p.with_options(left=None),
    ),
    _Feature(
        "bottom-right alignment",
        "TransformerEngine 2.1 and cuDNN 9.7, or later; older ones need lengths that are "
        "multiples of 64 and no bias or dropout, and before 2.1 no segments (from 1.11)",
        _UPGRADE,
        lambda p: p.with_options(bottom_right=False),
    ),
    _Feature(
        "bias",
        "a kernel that takes one for these shapes",
        _UPGRADE,
        lambda p: replace(p, bias_dtype=None),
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
        lambda p: p.with_options(dropout_rate=0.0),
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


def find(call: KernelCall) -> Refusal | None:
    """Why the fused kernel does not get `call` right, or None if it does."""
    if call.dtype not in (jnp.float16, jnp.bfloat16):
        return _refusal(
            call, f"{call.dtype} input", "float16 or bfloat16", "Cast query, key and value"
        )
    if call.order is not None:
        return _find_in_steps(call)
    if call.has_bias and call.layout != "full":
        return _refusal(
            call,
            "bias together with a padding mask",
            "no segments, no two-sided window and, with a window or bottom-right alignment, no "
            "more queries than keys: the fused kernel masks each of these as padding",
            "Fold that mask into the bias",
        )
    with explaining(call):
        for fault in KNOWN_FAULTS:
            if suffers(call, fault):
                return _refusal(call, fault.feature, fault.needs, fault.suggestion)
        if bindings.has_kernel(call):
            return _find_in_lse(call)
        simpler = call
        for feature in _FEATURES:
            before, simpler = simpler, feature.remove(simpler)
            if simpler != before and bindings.has_kernel(simpler):
                return _refusal(call, feature.name, feature.needs, feature.suggestion)
    return _refusal(call, "fused attention", *_ANY_KERNEL)


def _find_in_steps(call: KernelCall) -> Refusal | None:
    if call.window and not call.causal:
        return _refusal(
            call,
            "context parallelism with a window that reaches past the diagonal",
            "a causal mask, or none",
            "Pass is_causal=True",
        )
    if call.window and call.order and not (call.gathers or call.order.kind == "striped"):
        return _refusal(
            call,
            "ring attention with a window over chunks of the row",
            'the order of load_balanced=True and layout="thd", or strategy="all_gather"',
            "Choose one of those",
        )
    calls = dict.fromkeys(step.call for step in steps.schedule(call))
    return next(filter(None, map(find, calls)), None)


def _find_in_lse(call: KernelCall) -> Refusal | None:
    """Context parallelism and the sinks' gradient read a packed log-sum-exp by token."""
    reads_lse = call.keeps_lse or (call.has_sinks and call.backward)
    if call.packed and reads_lse and not has_lse_by_token(call):
        return _refusal(
            call,
            "context parallelism" if call.keeps_lse else "the packed backward pass with sinks",
            "a kernel that keeps the softmax's statistics token by token: TransformerEngine 1.13 "
            "(on ROCm, 2.2) and cuDNN 9.6, or later, and no sm120 GPU",
            _UPGRADE,
        )
    return None


_ANY_KERNEL = "a GPU and libraries for which TransformerEngine has a kernel", "Check both"


@contextlib.contextmanager
def explaining(call: KernelCall) -> Iterator[None]:
    """Turn what TransformerEngine and cuDNN raise while they plan a kernel into a refusal."""
    try:
        yield
    except TECompatError:
        raise
    except (AssertionError, RuntimeError, ValueError) as error:
        said = f"; it said: {type(error).__name__}: {error}"
        raise _refusal(call, "this fused attention call", *_ANY_KERNEL, said).error() from error


def _refusal(
    call: KernelCall, feature: str, needs: str, suggestion: str, detail: str = ""
) -> Refusal:
    cudnn, options = capabilities.cudnn(), call.options
    machine = [str(detect()), jax.devices()[0].device_kind]
    if cudnn:
        machine.insert(1, "cuDNN " + ".".join(map(str, cudnn)))
    extras = {
        "causal": call.causal,
        "bottom-right": options.bottom_right,
        f"window {(options.left, options.right)}": call.window,
        "bias": call.has_bias,
        "sinks": call.has_sinks,
        "dropout": options.dropout_rate,
        "context-parallel": call.order or call.keeps_lse,
        "backward": call.backward,
    }
    words = [
        f"{'packed' if call.packed else 'unpacked'} {call.dtype}",
        f"lengths {call.q_length}/{call.kv_length}",
        f"heads {call.heads}/{call.kv_heads} of size {call.qk_dim}/{call.v_dim}",
        *(word for word, present in extras.items() if present),
    ]
    found = f"{', '.join(machine)}; {', '.join(words)}{detail}"
    return Refusal(feature, needs, found, f'{suggestion}, or pass implementation="xla".')
