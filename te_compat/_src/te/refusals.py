"""Saying why a call cannot be computed, and what the caller can do."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.te import bindings, capabilities, known_faults, obstacles
from te_compat._src.te.context import steps
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall
from te_compat.errors import UnsupportedError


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


_ANY_KERNEL = "a GPU and libraries for which TransformerEngine has a kernel", "Run te-compat doctor"
_FEATURES = (
    _Feature(
        "this head size",
        "at most 128, or 256 on sm90",
        "Use smaller heads",
        lambda call: replace(call, qk_dim=64, v_dim=64),
    ),
    _Feature(
        "dropout",
        "a kernel that has it together with the call's other options",
        "Leave dropout out",
        lambda call: call.with_options(dropout_rate=0.0),
    ),
    _Feature(
        "context parallelism by ring or all-gather",
        "the packed kernel with statistics by token: sm90 or sm100, TransformerEngine 1.13 (on "
        "ROCm, 2.2) and cuDNN 9.6; for a window, 2.1; for a causal all-gather over chunks, 2.2, "
        "or 2.1 with a multiple of 64 tokens on each rank",
        'Pass strategy="all_to_all" to ContextParallel',
        lambda call: replace(call, order=None, gathers=False, is_quadratic=True),
    ),
)


def require_installation() -> None:
    installation = detect()
    if installation.status == "ok":
        return
    suggestion = "Run te-compat doctor, which names the cause and its fix"
    if installation.status == "absent":
        suggestion = "Install it; te-compat doctor says how, for NVIDIA's GPUs and for AMD's"
    raise UnsupportedError(
        feature='implementation="te"',
        needs="a TransformerEngine whose JAX side imports",
        found=str(installation),
        mend=f'{suggestion}. Or pass implementation="xla".',
    ) from installation.error


def beyond_the_kernel(call: KernelCall) -> Refusal | None:
    """What no polyfill can serve on any release."""
    if call.dtype not in (jnp.float16, jnp.bfloat16):
        needs = "float16 or bfloat16"
        return _refusal(call, f"{call.dtype} input", needs, "Cast query, key and value")
    if call.options.soft_cap is not None:
        needs = "a kernel that changes the logits, which TransformerEngine lacks for this input"
        return _refusal(call, "logits_soft_cap", needs, "Leave the cap out")
    return None


def explain(call: KernelCall, has_plan: Callable[[KernelCall], bool]) -> Refusal:
    """Why `call` has no plan. Features are taken away until it has; the last is a true cause."""
    faults = known_faults.in_this_installation()
    for fault in faults:
        if fault.handling == "refused" and fault.affects(call):
            needs = f"a way round a known fault: {fault.effect}. {fault.link}".strip()
            return _refusal(call, fault.feature, needs, fault.suggestion)
    if call.order is not None and (lack := steps.lack(call)):
        return _refusal(
            call,
            f"context parallelism by ring or all-gather with {lack}",
            "a strategy in which each rank sees whole rows",
            'Pass strategy="all_to_all" to ContextParallel',
        )
    if has_plan(replace(call, is_quadratic=True)):
        reason, cause, _ = obstacles.find(call, faults) or ("the kernel lacks a feature", None, "")
        return _refusal(
            call,
            "a call of this size that needs a dense mask",
            f"at most 2**31 logits on each device, not {call.logits // call.devices:,}. The mask "
            f"is needed because {reason}",
            f"{cause.suggestion if cause else 'Upgrade TransformerEngine'}, or use fewer or "
            "shorter rows on each device",
        )
    simpler = call
    for feature in _FEATURES:
        before, simpler = simpler, feature.remove(simpler)
        if simpler != before and has_plan(replace(simpler, is_quadratic=True)):
            return _refusal(call, feature.name, feature.needs, feature.suggestion)
    return _refusal(call, "fused attention", *_ANY_KERNEL)


@contextlib.contextmanager
def explaining(call: KernelCall) -> Iterator[None]:
    """Turn what TransformerEngine and cuDNN raise while they plan a kernel into a refusal."""
    try:
        yield
    except bindings.RejectedError as error:
        refusal = _refusal(call, "this fused attention call", *_ANY_KERNEL, f"; it said: {error}")
        raise refusal.error() from error.__cause__


def _refusal(
    call: KernelCall, feature: str, needs: str, suggestion: str, detail: str = ""
) -> Refusal:
    installation, cudnn, capability = capabilities.machine()
    machine = [str(installation)]
    if cudnn:
        machine += ["cuDNN " + ".".join(map(str, cudnn)), f"sm{capability}"]
    if not installation.modelled:
        machine.append(jax.devices()[0].device_kind)
    found = f"{', '.join(machine)}; {call}{detail}"
    way_out = 'Or pass implementation="xla", or ("te", "xla") to keep the kernel where it serves.'
    return Refusal(feature, needs, found, f"{suggestion}. {way_out}")
