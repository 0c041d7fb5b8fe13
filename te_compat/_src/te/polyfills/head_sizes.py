"""Heads padded with zeros to a size that the kernel has. Zeros add nothing to a product."""

from collections.abc import Callable
from dataclasses import replace

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, padded

_Sizes = tuple[int, int]
"""The head size of query and key, and that of value."""


def _polyfill(name: str, cost: float, grow: Callable[[int, int], _Sizes]) -> Polyfill:
    def simplify(call: KernelCall) -> KernelCall:
        qk_dim, v_dim = grow(call.qk_dim, call.v_dim)
        return replace(call, qk_dim=qk_dim, v_dim=v_dim)

    def run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
        qk_dim, v_dim = grow(call.qk_dim, call.v_dim)
        qkv = map(padded, operands.qkv, (3, 3, 3), (qk_dim, qk_dim, v_dim))
        results = attend(operands.with_qkv(qkv), mask)
        return results._replace(output=results.output[..., : call.v_dim])

    return Polyfill(f"heads padded to {name}", cost, simplify, run)


def _multiples_of(step: int) -> Callable[[int, int], _Sizes]:
    return lambda qk_dim, v_dim: (qk_dim + -qk_dim % step, v_dim + -v_dim % step)


def latent(qk_dim: int, v_dim: int) -> _Sizes:
    """DeepSeek's sizes, for which there are kernels that take no others above 128."""
    return (192, 128) if 128 < qk_dim <= 192 and v_dim <= 128 else (qk_dim, v_dim)


POLYFILLS = (
    _polyfill("a multiple of 8", 3, _multiples_of(8)),
    _polyfill("a multiple of 16", 3.5, _multiples_of(16)),
    _polyfill("192 and 128", 4, latent),
    _polyfill("one size", 5, lambda *sizes: (max(sizes), max(sizes))),
    _polyfill("256", 10, lambda *sizes: (256, 256) if 128 < max(sizes) < 256 else sizes),
)
