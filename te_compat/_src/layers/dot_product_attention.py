"""TransformerEngine's ``DotProductAttention`` over `fused_attention`. Needs the ``flax`` extra."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from te_compat._src import scalars
from te_compat._src.arguments.read import Arguments, read_arguments
from te_compat._src.call import Results
from te_compat._src.context_parallel.settings import ContextParallel, read_context_parallel
from te_compat._src.dispatch.running import attend
from te_compat._src.implementations import Names
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.layers import te_fields
from te_compat._src.layers.dense_masks import attend_masked
from te_compat._src.segments.types import SegmentsLike
from te_compat.errors import ArgumentError, UnsupportedError

try:
    import flax.linen as nn
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "te_compat.flax needs flax. Install it with pip install flax.", name=error.name
    ) from error

# Where TE's layer keeps learnable sinks. It depends on whether it ran fused; so does a checkpoint.
_FUSED, _UNFUSED = "_FusedDotProductAttention_0", "_UnfusedDotProductAttention_0"


class _Sinks(nn.Module):
    @nn.compact
    def __call__(self, heads: int) -> jax.Array:
        return self.param("softmax_offset", _boxed_zeros, (1, heads, 1, 1)).reshape(heads)


def _boxed_zeros(key: jax.Array, shape: tuple[int, ...]) -> Any:
    zeros = nn.with_logical_partitioning(nn.initializers.zeros, (None, "nvte_head", None, None))
    box = zeros(key, shape, jnp.float32)
    # The NNX bridge passes this on. Without it, it demands a mesh and a rule for TE's axis name.
    vars(box)["eager_sharding"] = False
    return box


class DotProductAttention(nn.Module):
    """Takes the fields and call arguments of ``transformer_engine.jax.flax.DotProductAttention``.

    It never runs TE's unfused attention, and reads neither ``NVTE_FUSED_ATTN`` nor the guard.

    Attributes:
        head_dim, num_attention_heads, num_gqa_groups: As in TE, the arrays' shapes decide.
        attn_mask_type: Says whether attention is causal, and how it is aligned. A descriptor or
            mask is honoured with every type.
        dtype: If given, it must be that of the inputs.
        float32_logits: Logits are float32 either way.
        window_size: ``(left, right)``, with -1 for no bound. ``(w, 0)`` sees ``w + 1`` keys.
        max_segments_per_seq: None, the default, allows any number. TE's default is 1.
        softmax_type: ``"vanilla"``, ``"off_by_one"`` or ``"learnable"``.
        score_mod, score_mod_bprop: Raise `UnsupportedError`.
        return_max_logit: The call returns ``(output, max_logit)``, with ``float32[heads]``.
        context_parallel: In place of TE's three fields for it; needs no mesh in context.
        implementation: As for `fused_attention`.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    dtype: DTypeLike | None = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = False
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int | None = None
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str | None = ""
    context_parallel_strategy: str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None
    return_max_logit: bool = False
    context_parallel: ContextParallel | None = None
    implementation: Names | None = None

    @nn.compact
    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike | None = None,
        value: ArrayLike | None = None,
        sequence_descriptor: SegmentsLike | None = None,
        bias: ArrayLike | None = None,
        *,
        deterministic: bool = False,
        mask: SegmentsLike | None = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> Any:
        """Attend. `sequence_descriptor`, formerly `mask`, is a descriptor, a dense mask in which
        true hides a key, or whatever else `fused_attention` takes as segments."""
        self._refuse_score_mod(score_mod_tensors, score_mod_bprop_tensors)
        if mask is not None and sequence_descriptor is not None:
            raise ArgumentError("mask is the old name of sequence_descriptor. Pass one of them.")
        segments = sequence_descriptor if mask is None else mask
        layout = te_fields.layout(self.qkv_layout)
        with standard_flags():
            query, key, value = map(self._swapped, te_fields.unpack(layout, query, key, value))
            read = self._reader(query, key, value, bias, deterministic)
            parallel = self._context_parallel(layout, query)
            if self.is_initializing() and not te_fields.fit(query, key, segments, parallel):
                # The parameters do not depend on the inputs, so init takes stand-ins of any size.
                read(None)
                results = Results(
                    output=jnp.full((*query.shape[:3], value.shape[3]), jnp.nan, query.dtype),
                    max_logit=jnp.full(query.shape[2], jnp.nan, jnp.float32),
                )
            else:
                results = self._attend(partial(read, context_parallel=parallel), segments)
            output = self._swapped(results.output)
        return (output, results.max_logit) if self.return_max_logit else output

    def _attend(self, read: Callable[..., Arguments], segments: Any) -> Results:
        if not te_fields.is_dense_mask(segments):
            return attend(read(segments))
        operands = read(None).operands
        allowed = te_fields.allowed_by(segments, operands.sizes, heads=operands.query.shape[2])
        alignment = te_fields.mask_options(self.attn_mask_type, self.window_size).alignment
        return attend_masked(read, allowed, alignment == "bottom_right")

    def _swapped(self, array: Any) -> Any:
        return array.swapaxes(0, 1) if self.transpose_batch_sequence else array

    def _refuse_score_mod(self, *tensors: Any) -> None:
        if any(x is not None for x in (self.score_mod, self.score_mod_bprop, *tensors)):
            raise UnsupportedError(
                feature="score_mod",
                needs="TransformerEngine's own layer",
                found="te_compat.flax.DotProductAttention with score_mod",
                mend="Use TE's layer here. For a soft cap, call fused_attention with "
                'logits_soft_cap and implementation="xla".',
            )

    def _reader(
        self, query: Any, key: Any, value: Any, bias: Any, deterministic: Any
    ) -> Callable[..., Arguments]:
        """`read_arguments` with the fields bound, which leaves it to be given the segments."""
        _, _, heads, size = query.shape
        if self.dtype is not None and np.dtype(self.dtype) != query.dtype:
            raise ArgumentError(
                f"dtype is {np.dtype(self.dtype)}, but the inputs are {query.dtype}. Leave dtype "
                "out, and cast the inputs."
            )
        if self.scale_factor is None and self.head_dim != size:
            raise ArgumentError(
                f"head_dim is {self.head_dim}, but the query's heads have size {size}, and TE's "
                "releases differ on which gives the scale. Correct head_dim, or pass scale_factor."
            )
        scale = size**-0.5 if self.scale_factor is None else self.scale_factor
        rate = scalars.real("attention_dropout", self.attention_dropout)
        rate = 0.0 if scalars.flag("deterministic", deterministic) else rate
        mask = te_fields.mask_options(self.attn_mask_type, self.window_size)
        te_fields.check_lone_query(mask, query.shape[1], key.shape[1])
        return partial(
            read_arguments,
            query,
            key,
            value,
            max_segments_per_seq=self.max_segments_per_seq,
            is_causal=mask.is_causal,
            causal_alignment=mask.alignment,
            local_window_size=mask.window,
            scale=scale,
            bias=te_fields.post_scale_bias(self.attn_bias_type, bias, scale),
            sinks=self._sinks(heads),
            dropout_rate=rate,
            dropout_key=self.make_rng(self.dropout_rng_name) if rate else None,
            return_max_logit=self.return_max_logit,
            implementation=self.implementation,
            checkpoint_name=self.context_checkpoint_name,
        )

    def _sinks(self, heads: int) -> jax.Array | None:
        kinds = "vanilla", "off_by_one", "learnable"
        kind = te_fields.word("softmax_type", self.softmax_type, *kinds)
        if kind == "learnable":
            return _Sinks(name=_UNFUSED if self.has_variable("params", _UNFUSED) else _FUSED)(heads)
        return jnp.zeros(heads, jnp.float32) if kind == "off_by_one" else None

    def _context_parallel(self, layout: str, query: Any) -> ContextParallel | None:
        axis, balanced = self.context_parallel_axis, self.context_parallel_causal_load_balanced
        if self.context_parallel is None:
            strategy, is_init = self.context_parallel_strategy, self.is_initializing()
            return te_fields.context_parallel(axis, strategy, balanced, layout, query, is_init)
        if axis or balanced or self.context_parallel_strategy != "DEFAULT":
            raise ArgumentError(
                "context_parallel stands in for the other context_parallel fields. Leave them out."
            )
        return read_context_parallel(self.context_parallel)
