"""Saying why a call cannot be computed, and what the caller can do."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.plan import Refusal
from te_compat._src.te import bindings, capabilities, known_faults, obstacles
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.obstacles import Obstacle
from te_compat._src.te.parts import Cause
from te_compat.errors import UnsupportedError


class _Removable(NamedTuple):
    cause: Cause
    remove: Callable[[KernelCall], KernelCall]


_NO_KERNEL = Cause(
    "fused attention",
    "a GPU and libraries for which TransformerEngine has a kernel",
    "Run te-compat doctor",
)
_STRUCTURE = (
    "blocks and branches run without one only on the packed kernel of sm90 or sm100, and without "
    "query_offset, unequal lengths, a dense bias or mask, or a window beside branches"
)
_SWITCHES = (capabilities.NONDETERMINISM,)
_ROCM_SWITCHES = "NVTE_FUSED_ATTN", "NVTE_FUSED_ATTN_CK", "NVTE_FUSED_ATTN_AOTRITON"
_REMOVABLE = (
    _Removable(
        Cause(
            "this head size",
            "at most 128, or 256 on sm90. sm100 trains 192/128, and 256 from TransformerEngine "
            "2.18 with cuDNN 9.23, or 9.25 if packed",
            "Use smaller heads",
        ),
        lambda call: replace(call, qk_dim=64, v_dim=64),
    ),
    _Removable(
        Cause(
            "dropout",
            "a kernel that has it together with the call's other options",
            "Leave dropout out",
        ),
        lambda call: call.with_options(dropout_rate=0.0),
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


def explain(
    call: KernelCall, met: list[Obstacle], has_route: Callable[[KernelCall], bool]
) -> Refusal:
    """Why `call` has no route. `met` holds what stood in the way of each route, cheapest first."""
    if failure := next((obstacle for obstacle in met if obstacle.failed), None):
        return _refusal(
            call,
            "the backward pass of this call" if call.backward else "this call",
            f"a kernel that computes it right, but {failure.reason}",
            "Install another cuDNN or TransformerEngine; te-compat doctor --run tries each feature",
        )
    cause = _cause(call, has_route)
    answers = [obstacle.said for obstacle in met if obstacle.said is not None]
    reasons = list(filter(None, answers))
    return _refusal(
        call,
        cause.feature,
        cause.needs,
        _with_variables(cause.suggestion) if answers else cause.suggestion,
        "; ".join(dict.fromkeys(reasons[:1] + reasons[-1:])),
    )


def _cause(call: KernelCall, has_route: Callable[[KernelCall], bool]) -> Cause:
    """Features are taken away until the call has a route. The last is a true cause."""
    faults = known_faults.in_this_installation()
    for fault in faults:
        if fault.handling == "refused" and fault.affects(call):
            needs = f"a way round a known fault: {fault.effect}. {fault.link}".strip()
            return Cause(fault.feature, needs, fault.suggestion)
    if call.split and call.split.lack(call):
        return call.split.cause(call)
    if has_route(replace(call, is_quadratic=True)):
        obstacle = obstacles.find(call, faults) or Obstacle("the kernel lacks a feature")
        reason, ways_out = obstacle.reason, []
        if call.has_structure:
            reason = _STRUCTURE
        elif call.is_by_key and (call.has_bias or call.has_mask):
            reason = (
                "these heads cannot grow to carry the bias or mask, or rows are too long for that"
            )
        elif obstacle.fault or obstacle.said is not None:
            ways_out = [
                obstacle.fault.suggestion if obstacle.fault else "Upgrade TransformerEngine"
            ]
        if call.slots > 1 and has_route(replace(call, slots=4, has_limit=True)):
            ways_out.append("pass a max_segments_per_seq of at most 4")
        way_out = ", or ".join([*ways_out, "use fewer or shorter rows on each device"])
        return Cause(
            "a call of this size that needs a dense mask",
            f"at most 2**31 logits on each device, not {call.logits // call.devices:,}. The mask "
            f"is needed because {reason}",
            way_out[0].upper() + way_out[1:],
        )
    simpler, features = call, list(_REMOVABLE)
    if call.split:
        features.append(_Removable(call.split.cause(call), lambda call: replace(call, split=None)))
    for feature in features:
        before, simpler = simpler, feature.remove(simpler)
        if simpler != before and has_route(replace(simpler, is_quadratic=True)):
            return feature.cause
    return _NO_KERNEL


def _with_variables(suggestion: str) -> str:
    """Name the variables that turn kernels off, if any is set. The doctor would add nothing."""
    machine = capabilities.machine()
    switches = _SWITCHES + _ROCM_SWITCHES * (machine.installation.backend == "rocm")
    names = " and ".join(f"{name}=0" for name in switches if machine.is_zero(name))
    if not names:
        return suggestion
    unset = f"Some kernels are ruled out by {names}: unset that if you can"
    return unset if suggestion == _NO_KERNEL.suggestion else f"{unset}. {suggestion}"


@contextlib.contextmanager
def explaining(call: KernelCall) -> Iterator[None]:
    """Turn what TransformerEngine and cuDNN raise while they plan a kernel into a refusal."""
    try:
        yield
    except bindings.RejectedError as error:
        needs, advice = _NO_KERNEL.needs, _with_variables(_NO_KERNEL.suggestion)
        refusal = _refusal(call, "this fused attention call", needs, advice, str(error))
        raise refusal.error() from error.__cause__


def _refusal(
    call: KernelCall, feature: str, needs: str, suggestion: str, said: str = ""
) -> Refusal:
    machine = capabilities.machine()
    words = [str(machine.installation)]
    if machine.cudnn:
        words += ["cuDNN " + ".".join(map(str, machine.cudnn)), f"sm{machine.compute_capability}"]
    if not machine.installation.modelled:
        words.append(jax.devices()[0].device_kind)
    found = f"{', '.join(words)}; {call}" + (f"; it said: {said}" if said else "")
    way_out = 'Or pass implementation="xla", or ("te", "xla") to keep the kernel where it serves.'
    return Refusal(feature, needs, found, f"{suggestion}. {way_out}")
