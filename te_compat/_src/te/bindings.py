"""Every call into TransformerEngine: its descriptor, its gate, and its two passes on one shard.

The public ``fused_attn`` is not used. It partitions by a process-wide guard and the mesh in
context, sums bias gradients over the guard's axes, gets the gradient of sinks wrong, and hands the
kernel int64 under x64. We call the two functions beneath it, and do the partitioning and the
differentiation ourselves.
"""

import contextlib
import enum
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.jax_ext import flags, meshes, versions
from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans
from te_compat._src.te import loading, signatures
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Outputs
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall
from te_compat.errors import TECompatError

_Pair = tuple[Any, Any]


class RejectedError(TECompatError):
    """TransformerEngine or cuDNN raised an exception while it planned a kernel."""


def compute_capability() -> int:
    """Of the first GPU, as in 90 for sm90."""
    return int(loading.native_module().get_device_compute_capability(0))


def cudnn_version() -> tuple[int, ...]:
    return tuple(loading.module("cpp_extensions.misc").get_cudnn_version())


def has_descriptor() -> bool:
    """``SequenceDescriptor`` came with 2.1."""
    return detect().status == "ok" and hasattr(loading.module("attention"), "SequenceDescriptor")


def descriptor_from_ids(ids: _Pair, positions: _Pair, no_lengths: _Pair, *, packed: bool) -> Any:
    descriptor = signatures.call(
        loading.module("attention").SequenceDescriptor.from_segment_ids_and_pos,
        segment_ids=ids,
        segment_pos=positions,
        # 2.12 and 2.13 require these, but read them only to derive missing positions.
        is_thd=packed,
        is_segment_ids_reordered=False,
    )
    descriptor.seqlens = no_lengths
    return descriptor


@contextlib.contextmanager
def neutral_context() -> Iterator[None]:
    """Hide the caller's mesh, axis rules and flags from TransformerEngine.

    These belong to the thread. The guard belongs to the process, so it is left alone.
    """
    import flax.linen  # A dependency of TransformerEngine's JAX side.

    with contextlib.ExitStack() as stack:
        stack.enter_context(versions.enable_x64(False))
        stack.enter_context(meshes.no_abstract_mesh())
        stack.enter_context(flags.standard_flags())
        if loading.module("sharding").get_all_mesh_axes():
            with warnings.catch_warnings():
                # The caller is inside `with mesh:`, and has already had JAX's notice about that.
                warnings.filterwarnings("ignore", "`with mesh:`", DeprecationWarning)
                stack.enter_context(jax.sharding.Mesh(np.empty((), object), ()))
        # If there is no rule at all, TransformerEngine warns about sinks and asks the guard.
        stack.enter_context(flax.linen.logical_axis_rules([("te_compat", None)]))
        yield


def ask_gate(call: KernelCall) -> str | None:
    """None if this release can express `call` and its gate finds a fused kernel for it.

    Otherwise the gate's own reason, which is empty if it gives none.
    """
    te = loading.module("attention")
    gate = loading.unpatched(te.is_fused_attn_kernel_available)
    if (
        call.mask_name not in te.AttnMaskType.__members__
        or (call.window and not _takes("window_size"))
        or (call.has_sinks and not _takes("softmax_offset"))
        or (call.qk_dim != call.v_dim and not signatures.takes(gate, "head_dim_v"))
    ):
        return ""
    question = _question(call)
    try:
        return None if _call(gate, **question) else _gates_reason(call, question)
    except RejectedError as error:  # AMD's gate raises for some calls where NVIDIA's says no.
        return str(error)


def _question(call: KernelCall) -> dict[str, Any]:
    bias = {
        "bias_batch": 1,
        "bias_heads": call.heads,
        "bias_seqlen_q": call.q_length,
        "bias_seqlen_kv": call.kv_length,
    }
    return dict(
        batch_size=call.batch,
        max_segments_per_seq=call.kernel_slots,
        q_dtype=call.dtype,
        kv_dtype=call.dtype,
        q_num_heads=call.heads,
        kv_num_heads=call.kv_heads,
        q_max_seqlen=call.q_length,
        kv_max_seqlen=call.kv_length,
        head_dim=call.qk_dim,
        head_dim_qk=call.qk_dim,
        head_dim_v=call.v_dim,
        **(bias if call.has_bias else {}),
        **_shared_arguments(call),
    )


def _gates_reason(call: KernelCall, question: dict[str, Any]) -> str:
    """From 2.20 the class beneath the gate gives a reason with its no, which the gate drops."""
    details = {
        "window_size": call.window or (-1, -1),
        "bottom_right_diagonal": call.band.bottom_right,
    }
    with contextlib.suppress(Exception):  # The class is private, and the no stands without it.
        helper = loading.module("cpp_extensions").FusedAttnHelper
        _, reason = signatures.call(helper, **question | details).get_fused_attn_backend()
        return str(reason).strip()
    return ""


def forward(call: KernelCall, inputs: Inputs) -> Outputs:
    """The log-sum-exp and the random state come in the shapes that the release declares."""
    seed = unused_words((2,)) if inputs.seeds is None else inputs.seeds[0, 0]
    function = loading.module("cpp_extensions").fused_attn_fwd
    return Outputs(*_call(function, seed=seed, **_pass_arguments(call, inputs))[:3])


def backward(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    """The gradients of query, key, value and any bias.

    The call must have no sinks: TransformerEngine would read the bias buffer in their place.
    """
    qkv, bias, *_ = _call(
        loading.module("cpp_extensions").fused_attn_bwd,
        softmax_aux=arrays.outputs.lse,
        rng_state=arrays.outputs.rng_state,
        output=arrays.outputs.output,
        doutput=arrays.cotangent,
        **_pass_arguments(call, arrays.inputs),
    )
    query, key, value = (*qkv[:-1], *jnp.unstack(qkv[-1], axis=2)) if call.stacked else qkv
    return Gradients(query, key, value, bias if call.has_bias and not call.bias_is_mask else None)


def packed_lse_shape(call: KernelCall) -> tuple[int, ...]:
    """The shape that the release declares for the log-sum-exp of one packed row."""
    plain = replace(call, has_sinks=False)
    with neutral_context():
        return jax.eval_shape(partial(forward, plain), _one_packed_row(call, 2)).lse.shape


def packed_scratch(call: KernelCall) -> int:
    """The bytes of scratch memory that the backward kernel asks for, for one packed row."""
    plain = replace(call, has_sinks=False)
    owner = loading.module("cpp_extensions.attention").FusedAttnBwdPrimitive

    def both_passes(inputs: Inputs) -> Gradients:
        outputs = forward(plain, inputs)
        return backward(plain, BackwardInputs(inputs, outputs, outputs.output))

    with neutral_context():
        program = jax.make_jaxpr(both_passes)(_one_packed_row(call, call.kernel_slots))
        (kernel,) = (x for x in program.eqns if x.primitive.name.startswith(owner.name))
        *_, scratch = owner.abstract(*(x.aval for x in kernel.invars), **kernel.params)
    return int(scratch.size * scratch.dtype.itemsize)


def _one_packed_row(call: KernelCall, slots: int) -> Inputs:
    shape: Any = jax.ShapeDtypeStruct
    return Inputs(
        shape((1, call.q_length, call.heads, call.qk_dim), call.dtype),
        shape((1, call.kv_length, call.kv_heads, call.qk_dim), call.dtype),
        shape((1, call.kv_length, call.kv_heads, call.v_dim), call.dtype),
        spans=Spans(*[shape((1, slots), jnp.int32)] * 4),
    )


def unused_words(shape: tuple[int, ...]) -> jax.Array:
    """A random state for a call without dropout. Zeros would cost XLA a kernel to fill in."""
    return jnp.asarray(np.arange(math.prod(shape), 0, -1, dtype=np.uint32).reshape(shape))


def _call(function: Any, **offered: Any) -> Any:
    """Only what TransformerEngine itself raises counts as its refusal."""
    arguments = signatures.select(function, offered)
    try:
        return function(**arguments)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RejectedError(f"{type(error).__name__}: {error}") from error


def _takes(parameter: str) -> bool:
    return signatures.takes(loading.module("cpp_extensions").fused_attn_fwd, parameter)


def _takes_native_enums() -> bool:
    """Up to 2.1 the two passes take the extension's enums, which the public ones wrap."""
    annotations = loading.module("cpp_extensions").fused_attn_fwd.__annotations__
    return "NVTE_" in str(annotations.get("qkv_layout"))


def _shared_arguments(call: KernelCall) -> dict[str, Any]:
    """The keyword arguments that the gate and both passes take."""
    te = loading.module("attention")
    arguments = {
        "attn_bias_type": te.AttnBiasType["POST_SCALE_BIAS" if call.has_bias else "NO_BIAS"],
        "attn_mask_type": te.AttnMaskType[call.mask_name],
        "qkv_layout": te.QKVLayout[call.layout_name],
        "dropout_probability": call.options.dropout_rate,
        "is_training": call.backward or call.keeps_lse or call.options.dropout_rate > 0,
        "window_size": call.window,
    }
    if hasattr(te, "AttnSoftmaxType"):
        name = "LEARNABLE_SOFTMAX" if call.has_sinks else "VANILLA_SOFTMAX"
        arguments["softmax_type"] = te.AttnSoftmaxType[name]
    return arguments


def _pass_arguments(call: KernelCall, inputs: Inputs) -> dict[str, Any]:
    arguments = _shared_arguments(call)
    if _takes_native_enums():
        arguments = {k: v.value if isinstance(v, enum.Enum) else v for k, v in arguments.items()}
    lengths, offsets = _lengths_and_offsets(call, inputs)
    if _takes("sequence_descriptor"):
        factories = loading.module("attention").SequenceDescriptor
        arguments["sequence_descriptor"] = (
            factories.from_seqlens_and_offsets(seqlens=lengths, seq_offsets=offsets)
            if offsets
            else factories.from_seqlens(seqlens=lengths)
        )
    else:
        arguments["q_seqlen"], arguments["kv_seqlen"] = lengths
        arguments["q_seq_offsets"], arguments["kv_seq_offsets"] = offsets or (None, None)
    qkv = [inputs.query, inputs.key, inputs.value]
    if call.stacked:
        qkv[-call.stacked :] = [jnp.stack(qkv[-call.stacked :], axis=2)]
    return arguments | {
        "qkv": tuple(qkv),
        "bias": inputs.bias,
        "softmax_offset": None if inputs.sinks is None else inputs.sinks.reshape(1, -1, 1, 1),
        "scaling_factor": call.options.scale,
        "max_segments_per_seq": lengths[0].shape[1] if call.packed else 1,
        # Without a name TransformerEngine asks the guard for one. On one shard it is never used.
        "context_parallel_axis": "te_compat_unused",
    }


def _lengths_and_offsets(call: KernelCall, inputs: Inputs) -> tuple[_Pair, _Pair | None]:
    """Both for queries and for keys. Only packed input has offsets."""
    spans = inputs.spans
    if spans is None:
        q, kv = (jnp.full(len(x), x.shape[1], jnp.int32) for x in (inputs.query, inputs.key))
        return (q, kv), None
    if not call.packed:
        return (spans.q_length[:, 0], spans.kv_length[:, 0]), None

    def offsets(start: Array, length: Array) -> jax.Array:
        # TransformerEngine compacts the lengths and the offsets separately, over the whole batch.
        # So there must be exactly one offset for each positive length, and one spare slot.
        return jnp.pad(jnp.where(length > 0, start, -1), ((0, 0), (0, 1)), constant_values=-1)

    lengths = spans.q_length, spans.kv_length
    return lengths, (offsets(spans.q_start, lengths[0]), offsets(spans.kv_start, lengths[1]))
