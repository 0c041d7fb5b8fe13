"""Puts the modelled kernel in the place of TransformerEngine's two attention kernels.

As on a GPU, each pass is one custom call in the compiled program. On the CPU that call runs
`passes`, so there is no attention for XLA to compile.
"""

import collections
import dataclasses
import functools
import inspect
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

from te_compat._src.te.trials import thread
from te_compat._src.testing import behaviour, calls, faults, ffi, passes
from te_compat._src.testing.config import KernelConfig, ModelledMachine, name_of

_FORWARD, _BACKWARD = "te_fused_attn_forward_modelled", "te_fused_attn_backward_modelled"

# The real library counts forward calls on the thread that launches them, and mixes the count into
# the dropout mask. Each device of a sharded program has its own thread, and so its own count.
_counts: Mapping[tuple[int, int], Iterator[int]] = collections.defaultdict(itertools.count)


def register(module: Any, machine: ModelledMachine) -> None:
    """Give the primitives of ``cpp_extensions.attention`` a lowering for the CPU."""
    for owner, target in (
        (module.FusedAttnFwdPrimitive, _FORWARD),
        (module.FusedAttnBwdPrimitive, _BACKWARD),
    ):
        ffi.register(target, _run)
        names = [name.lstrip("_") for name in inspect.signature(owner.lowering).parameters][1:]
        rule = functools.partial(_lower, target, names, machine)
        mlir.register_lowering(owner.inner_primitive, rule, platform="cpu")


def _lower(
    target: str,
    names: list[str],
    machine: ModelledMachine,
    context: Any,
    *values: Any,
    **parameters: Any,
) -> Any:
    backward = target == _BACKWARD
    # The kernel never reads the segment ids and positions, which come last.
    names = [name for name in names[: len(values)] if "segment" not in name]
    operands, values = list(context.avals_in[: len(names)]), values[: len(names)]
    results = _result_names(len(context.avals_out), backward)
    buffers = dict(zip(names + results, [*operands, *context.avals_out], strict=True))
    config = _read_config(parameters.get("config") or SimpleNamespace(**parameters), buffers)
    faults.check(config, machine, buffers, backward=backward)

    devices = _device_count(context)
    draws_mask = config.dropout > 0 and not backward
    if draws_mask and devices > 1:
        names, values = [*names, "device"], (*values, stablehlo.partition_id())
        operands.append(jax.core.ShapedArray((), np.uint32))
    settings = dict(
        config=dataclasses.asdict(config),
        behaviour=dataclasses.asdict(behaviour.of(config, machine)),
        backward=backward,
        is_trial=thread.is_current(),
        devices=devices,
        operands=names,
        results=results,
    )
    calls.note_kernel_in_use()
    context = context.replace(avals_in=operands)
    # On a CPU, XLA can merge a forward pass with its repetition under remat, which it does not on
    # a GPU. With dropout that would hide a fault, and a side effect rules it out.
    return ffi.lower(target, context, values, json.dumps(settings), has_side_effect=draws_mask)


def _result_names(count: int, backward: bool) -> list[str]:
    """The gradient of the sinks came with 2.10, and the largest logits with 2.19."""
    if backward:
        return ["dq", "dk", "dv", "dbias", *["dsoftmax_offset"] * (count - 5), "workspace"]
    return ["output", "softmax_aux", *["max_logits"] * (count - 4), "rng_state", "workspace"]


def _device_count(context: Any) -> int:
    """How many devices run the code that is being lowered, each on a shard of its own."""
    axes = context.module_context.axis_context
    mesh = getattr(axes, "mesh", None)
    return mesh.size if mesh is not None and set(mesh.axis_names) <= axes.manual_axes else 1


def _read_config(options: Any, buffers: Mapping[str, Any]) -> KernelConfig:
    """From the primitive's parameters, of which older releases have fewer."""
    layout = name_of(options.qkv_layout)
    query, key, value = (buffers[name].shape for name in "qkv")
    if "3HD" in layout:
        query = key = value = query[:-3] + query[-2:]
    elif "2HD" in layout:
        key = value = key[:-3] + key[-2:]
    bias = buffers["bias"].shape
    window = getattr(options, "window_size", (-1, -1))
    left, right = getattr(options, "cp_striped_window_size", None) or window
    softmax = getattr(options, "softmax_type", None)
    return KernelConfig(
        dtype=str(buffers["q"].dtype),
        layout=layout,
        mask=name_of(options.attn_mask_type),
        bias=name_of(options.attn_bias_type),
        softmax="VANILLA_SOFTMAX" if softmax is None else name_of(softmax),
        batch=math.prod(query[:-3]),
        heads=query[-2],
        kv_heads=key[-2],
        q_length=query[-3],
        kv_length=key[-3],
        qk_dim=query[-1],
        v_dim=value[-1],
        bias_batch=math.prod(bias[:-3]) if len(bias) >= 3 else 0,
        bias_heads=bias[-3] if len(bias) >= 3 else 0,
        left=int(left),
        right=int(right),
        scale=float(options.scaling_factor),
        dropout=float(options.dropout_probability),
        training=bool(options.is_training),
        max_segments=int(options.max_segments_per_seq),
        return_max_logit=bool(getattr(options, "return_max_logit", False)),
    )


def _run(text: str, operand_list: list[passes.Array], result_list: list[passes.Array]) -> None:
    """Run one pass on one device. XLA calls this, often on a thread of its own."""
    settings = json.loads(text)
    config = KernelConfig(**settings["config"])
    how = behaviour.Behaviour(**settings["behaviour"])
    operands = dict(zip(settings["operands"], operand_list, strict=True))
    results = dict(zip(settings["results"], result_list, strict=True))
    with np.errstate(all="ignore"):
        if settings["backward"]:
            passes.backward(config, how, operands, results)
        else:
            device = settings["devices"], int(operands.get("device", 0))
            count = next(_counts[device]) if config.dropout and not settings["is_trial"] else 0
            passes.forward(config, how, operands, results, count)
    if not settings["is_trial"]:
        calls.record(config, backward=settings["backward"])
