"""A call in TransformerEngine's terms, run as `fused_attention` runs one.

Our layer and the patch both go through here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp

from te_compat._src.arguments.read import Arguments, read_arguments
from te_compat._src.call import Results
from te_compat._src.dispatch.running import attend as attend_plainly
from te_compat._src.layers import te_fields
from te_compat._src.layers.dense_masks import attend_masked

Reader = Callable[..., Arguments]
"""`read_arguments`, still to be given the segments and any changes."""


def reader(query: Any, key: Any, value: Any, mask: te_fields.MaskOptions, **options: Any) -> Reader:
    te_fields.check_lone_query(mask, query.shape[1], key.shape[1])
    return partial(
        read_arguments,
        query,
        key,
        value,
        is_causal=mask.is_causal,
        causal_alignment=mask.alignment,
        local_window_size=mask.window,
        **options,
    )


def attend(read: Reader, segments: Any, mask: te_fields.MaskOptions) -> Results:
    """`segments` may also be a dense mask, in which true hides a key."""
    if not te_fields.is_dense_mask(segments):
        return attend_plainly(read(segments))
    operands = read(None).operands
    find_allowed = partial(te_fields.allowed_by, segments, operands.sizes, operands.query.shape[2])
    return attend_masked(read, find_allowed, mask.alignment == "bottom_right")


def stand_ins(read: Reader) -> Results:
    """For ``init``: the parameters do not depend on the inputs, so these may have any size."""
    query, _, value = read(None, context_parallel=None).operands.qkv
    return Results(
        output=jnp.full((*query.shape[:3], value.shape[3]), jnp.nan, query.dtype),
        max_logit=jnp.full(query.shape[2], jnp.nan, jnp.float32),
    )
