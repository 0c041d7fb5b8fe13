"""The small call that stands for all calls which run the same kernel code."""

from te_compat._src.call import Options
from te_compat._src.mask import Band
from te_compat._src.te.kernel_call import KernelCall

_TILE = 128
_LONG = 1024
"""Past this many keys, a window and a few queries can take other code."""
_FEW = 16
"""So few queries over more keys are a step of decoding."""


def kinds_of(call: KernelCall) -> list[KernelCall]:
    """The kinds of the kernel's calls. One that is split into parts makes several."""
    calls = call.split.kernel_calls(call) if call.split else [call]
    return list(dict.fromkeys(map(_kind_of, calls)))


def _kind_of(call: KernelCall) -> KernelCall:
    """`call` without what cannot select other code, such as its batch or its window's width."""
    band, group = call.band, call.heads // call.kv_heads
    is_long = call.kv_length > _LONG and (band.left is not None or call.q_length <= _FEW)
    q_length, kv_length = _lengths(call, is_long)
    # The reference takes time for each logit, so a large group stands alone in long rows.
    kv_heads = 1 if q_length > _LONG and group > 2 else min(call.kv_heads, 2)
    return KernelCall(
        options=Options(
            scale=call.qk_dim**-0.5,
            # Only the backward pass can show which weights were dropped.
            dropout_rate=0.25 if call.options.dropout_rate and call.backward else 0.0,
            checkpoint_name="trial",
            returns_lse=call.keeps_lse,
        ),
        band=Band(
            left=band.left and 37,
            right=band.right and 21,
            bottom_right=band.bottom_right,
            aligned=band.aligned and q_length == kv_length,
        ),
        layout=call.layout,
        has_limit=True,
        backward=call.backward,
        dtype=call.dtype,
        # A lone query in a lone row has kernel code of its own.
        batch={"padded": 3, "packed": 2, "full": min(q_length, 2)}[call.layout],
        slots=5 if call.packed else 1,
        q_length=q_length,
        kv_length=kv_length,
        heads=group * kv_heads,
        kv_heads=kv_heads,
        qk_dim=call.qk_dim,
        v_dim=call.v_dim,
        bias_dtype=call.bias_dtype,
        bias_is_mask=call.bias_is_mask,
        has_sinks=call.has_sinks,
        stacked=call.stacked,
    )


def _lengths(call: KernelCall, is_long: bool) -> tuple[int, int]:
    """Rows of two or three tiles. The longer side stays the longer one."""
    q_length, kv_length = call.q_length, call.kv_length

    def shrunk(length: int, other: int) -> int:
        if length == 1:
            return 1
        if length == q_length <= _FEW and length < other and not call.packed:
            return 4
        # The unpacked kernel differs for a last tile that is whole, half or ragged.
        last = _TILE if call.packed else {0: _TILE, 64: 64}.get(length % _TILE, 73)
        return _TILE * (1 + (length > other)) + last + _LONG * (is_long and length >= other)

    spare = _LONG * (is_long and q_length > kv_length)
    return shrunk(q_length, kv_length), shrunk(kv_length, q_length) + spare
