"""Marking the bad rows of traced ids with NaN. To an implementation they are rows of padding."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.context_parallel.orders import Order
from te_compat._src.jax_ext.linear import overwritten
from te_compat._src.mask import Mask
from te_compat._src.plan import Bound
from te_compat._src.segments.spans import is_bad_token


@partial(jax.jit, static_argnums=(0, 1, 2))
def attend_and_mark(
    attend: Bound, marks_bad_rows: bool, order: Order | None, operands: Operands, mask: Mask
) -> Results:
    """The first two are those of a `Plan`. The operands' tokens are in `order`."""
    results = attend(operands, mask if marks_bad_rows else replace(mask, bad_tokens=None))
    if mask.bad_tokens is None:
        return results
    length = operands.sizes.q_length
    tokens = jnp.arange(length, dtype=jnp.int32)[None]
    is_bad = is_bad_token(mask.bad_tokens, order.position(tokens, length) if order else tokens)
    if results.lse is not None:
        results = results._replace(lse=jnp.where(is_bad[..., None], jnp.nan, results.lse))
    if marks_bad_rows:
        return results
    return results._replace(output=overwritten(results.output, is_bad[..., None, None], jnp.nan))
