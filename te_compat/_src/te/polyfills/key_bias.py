"""A bias or mask over keys alone, carried in spare head dimensions, in linear memory.

A float32 number is the sum of three 16-bit ones. The keys get those as further entries, and each
query head has factors that pick its own. A mask is a bias so low that its keys have no weight.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.linear import with_transpose
from te_compat._src.mask import KeyRanges, Mask
from te_compat._src.plan import Attend
from te_compat._src.segments.arrays import materialized
from te_compat._src.te import levels
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, padded
from te_compat._src.te.polyfills.head_sizes import latent
from te_compat._src.te.sinks import shifted

_FACTORS = 2048.0, 1.0, 1.0
"""The first lets float16 hold large values."""
_HIDDEN = -(2.0**23)
"""Any lower, and the rounding of such a logit could overflow the kernel's exponential."""
_SMALLEST_SCALE = 2.0**-8
"""Below this, float16 cannot make a logit lower than `_LOWEST`."""
_MOST_KEYS = {"bfloat16": 2**17, "float16": 2**15}
"""The kernel adds the bias in float32. Over more keys, ALiBi grows so large that this would be
coarser than the dtype."""
_LOWEST = -(2.0**18)
"""A query whose whole bias lies further below its row's largest would be 2% off. It gets NaN."""
_ALL_WEIGHT = 1e30


def _terms(call: KernelCall) -> int:
    return len(_FACTORS) if call.has_bias else 1


def _members(call: KernelCall) -> int:
    """For how many query heads a key head carries a bias."""
    return call.heads // call.kv_heads if call.is_by_head else 1


def _head_size(call: KernelCall) -> int:
    size, _ = latent(call.qk_dim + _terms(call) * _members(call), call.v_dim)
    return size + -size % 16


def _simplify(call: KernelCall) -> KernelCall | None:
    if not (call.is_by_key and (call.has_bias or call.has_mask)) or call.split:
        return None
    if call.dtype == jnp.float16 and call.options.scale < _SMALLEST_SCALE:
        return None
    if call.has_bias and call.kv_length > _MOST_KEYS[call.dtype.name]:
        return None
    return replace(
        call,
        qk_dim=_head_size(call),
        bias_dtype=None,
        has_mask=False,
        has_sinks=False,
        merges_sinks=True,
        only_blinds=not call.has_sinks,
    )


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    bias, *_ = meshes.vary_together((_one_bias(call, operands, mask), operands, mask))
    is_hidden, whole = bias == -jnp.inf, mask.key_ranges(call.sizes)
    ranges = whole.without_gap()
    sees = _sees_any(~is_hidden, ranges)
    sinks = None if operands.sinks is None else operands.sinks.astype(jnp.float32)[None, None]
    shift, factors = None, _factors(call)
    if call.has_bias:
        bias, shifts = levels.closed_up(bias, lambda: _logit_spread(call, operands, mask, sees))
        factors = jnp.where(_sees_any(~(bias < _LOWEST), ranges)[..., None], factors, jnp.nan)
        if sinks is not None or call.options.returns_lse:
            shift = jnp.where(sees, levels.largest_in(shifts, ranges), 0)
    if sinks is not None and shift is not None:
        sinks, shift = shifted(sinks, shift)
    # A sink that takes all weight gives zero for a query that sees no key, in both passes.
    is_blind = ~sees & (whole.first < whole.stop)[..., None]
    sinks = jnp.where(is_blind, _ALL_WEIGHT, -jnp.inf if sinks is None else sinks)

    key, value = operands.key, operands.value
    if call.has_mask:  # Hidden keys and the queries that see none may hold NaN, as padding does.
        key, value = (jnp.where(is_hidden.all(axis=2)[..., None, None], 0, x) for x in (key, value))
    query = jnp.where(sees[..., None], _joined(call, operands.query, factors), 0)
    key = _joined(call, key, _stored(_entries(call, bias, is_hidden)))
    inner = operands._replace(query=query, key=key, value=value, bias=None, sinks=sinks)
    output, lse, _ = attend(inner, replace(mask, dense=None))
    if call.has_mask:
        output = _without_gradient(output, ~sees[..., None])
    if lse is not None:
        lse = jnp.where(sees, lse if shift is None else lse + shift, -jnp.inf)
    return Results(output, lse)


def _one_bias(call: KernelCall, operands: Operands, mask: Mask) -> jax.Array:
    """``float32[batch or 1, kv_length, heads or 1]``, with minus infinity at hidden keys."""
    bias = jnp.zeros((1, 1, 1, 1)) if operands.bias is None else operands.bias
    bias = bias.astype(jnp.float32)
    if mask.dense is not None:
        bias = jnp.where(mask.dense, bias, -jnp.inf)
    shape = len(bias), call.heads if call.is_by_head else 1, call.kv_length
    return jnp.broadcast_to(bias[:, :, 0], shape).swapaxes(1, 2)


def _sees_any(is_shown: jax.Array, ranges: list[KeyRanges]) -> jax.Array:
    """``bool[batch, q_length, heads or 1]``"""
    keys = jnp.arange(is_shown.shape[1], dtype=jnp.int32)[None, :, None]
    next_shown = jax.lax.cummin(jnp.where(is_shown, keys, keys.size), axis=1, reverse=True)
    found = [
        (levels.at_keys(next_shown, x.first) < x.stop[..., None]) & (x.first < x.stop)[..., None]
        for x in ranges
    ]
    return found[0] | found[-1]


def _logit_spread(call: KernelCall, operands: Operands, mask: Mask, sees: jax.Array) -> jax.Array:
    """No two logits lie further apart than this, without their bias."""

    def longest(array: jax.Array, counts: jax.Array) -> jax.Array:
        length = jnp.linalg.norm(jax.lax.stop_gradient(array).astype(jnp.float32), axis=3)
        return jnp.where(counts & jnp.isfinite(length), length, 0).max()

    real = jnp.asarray(mask.spans_for(call.sizes).of_keys().covers(call.kv_length))[..., None]
    return 2 * call.options.scale * longest(operands.query, sees) * longest(operands.key, real)


def _factors(call: KernelCall) -> jax.Array:
    """``[1, 1, heads, spare dimensions]``"""
    members = _members(call)
    own = jnp.arange(call.heads)[:, None] % members == jnp.arange(members)[None]
    factors = jnp.where(own[..., None], jnp.array([[_FACTORS[: _terms(call)]]], call.dtype), 0)
    return factors.reshape(1, 1, call.heads, -1)


def _entries(call: KernelCall, bias: jax.Array, is_hidden: jax.Array) -> jax.Array:
    """``[batch or 1, keys, kv_heads or 1, spare dimensions]``. The last term has the gradient."""
    kind = jnp.finfo(call.dtype)
    hidden = max(_HIDDEN / call.options.scale, float(kind.min) * _FACTORS[0])
    rest, terms = jnp.maximum(jnp.where(is_hidden, 0, bias) / call.options.scale, hidden), []
    for factor in _FACTORS[: _terms(call) - 1]:
        # XLA would drop a cast to 16 bits and back.
        term = jax.lax.stop_gradient(rest) / factor
        terms.append(jax.lax.reduce_precision(term, kind.nexp, kind.nmant))
        rest = rest - terms[-1] * factor
    terms.append(rest)
    terms[0] = jnp.where(is_hidden, hidden / _FACTORS[0], terms[0])
    entries = jnp.stack(terms, axis=3).astype(call.dtype)
    return entries.reshape(*bias.shape[:2], -1, _terms(call) * _members(call))


def _joined(call: KernelCall, array: jax.Array, spare: jax.Array) -> jax.Array:
    spare = padded(spare, 3, _head_size(call) - call.qk_dim)
    return jnp.concatenate([array, jnp.broadcast_to(spare, (*array.shape[:3], spare.shape[3]))], 3)


_stored = with_transpose(materialized, lambda cotangent: cotangent)
"""XLA would compute the entries inside the concatenation, which then takes three times as long."""
_without_gradient = with_transpose(
    lambda array, _: array, lambda cotangent, where: jnp.where(where, 0, cotangent)
)

POLYFILL = Polyfill(
    "the keys' bias or mask in spare head dimensions", 20, _simplify, _run, keeps_output=True
)
