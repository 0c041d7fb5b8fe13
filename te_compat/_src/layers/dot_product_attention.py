"""TransformerEngine's ``DotProductAttention`` over `fused_attention`. Needs the ``flax`` extra."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from te_compat._src import scalars
from te_compat._src.context_parallel.settings import ContextParallel, read_context_parallel
from te_compat._src.implementations import Names
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.layers import te_call, te_fields
from te_compat._src.segments.types import SegmentsLike
from te_compat.errors import ArgumentError, UnsupportedError

try:
    import flax.linen as nn
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "te_compat.flax needs flax. Install it with pip install flax.", name=error.name
    ) from error

from te_compat._src.layers import softmax_offset  # It imports flax too.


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
        segments = te_fields.descriptor_or_mask(sequence_descriptor, mask)
        layout = te_fields.layout(self.qkv_layout)
        options = te_fields.mask_options(self.attn_mask_type, self.window_size)
        with standard_flags():
            query, key, value = map(self._swapped, te_fields.unpack(layout, query, key, value))
            keywords = self._keywords(query, bias, deterministic)
            parallel = self._context_parallel(layout, query)
            keywords |= dict(context_parallel=parallel, stacked=te_fields.stacked(layout))
            read = te_call.reader(query, key, value, options, **keywords)
            if self.is_initializing() and not te_fields.fit(query, key, segments, parallel):
                results = te_call.stand_ins(read)
            else:
                results = te_call.attend(read, segments, options)
            output = self._swapped(results.output)
        return (output, results.max_logit) if self.return_max_logit else output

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

    def _keywords(self, query: Any, bias: Any, deterministic: Any) -> dict[str, Any]:
        """The fields that do not shape the mask, as `fused_attention` names them."""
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
        return dict(
            max_segments_per_seq=self.max_segments_per_seq,
            scale=scale,
            bias=te_fields.post_scale_bias(self.attn_bias_type, bias, scale),
            sinks=softmax_offset.sinks(self, self.softmax_type, heads),
            dropout_rate=rate,
            dropout_key=self.make_rng(self.dropout_rng_name) if rate else None,
            return_max_logit=self.return_max_logit,
            implementation=self.implementation,
            checkpoint_name=self.context_checkpoint_name,
        )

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
