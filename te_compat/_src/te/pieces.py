"""A batch with more rows or slots than one launch of the kernel takes, run in pieces.

The pieces are runs of rows. A row that alone has too many slots is run once for each run of its
slots, and those results add up, since the kernel gives zeros outside its documents. Both passes are
cut alike, so each piece keeps its own dropout mask.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.segments.spans import Spans
from te_compat._src.te import capabilities, known_faults
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Outputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.slots import covered


class Piece(NamedTuple):
    rows: slice
    slots: slice


def cut(call: KernelCall, inputs: Inputs) -> list[Piece]:
    batch, _, heads, _ = inputs.query.shape
    slots = 1 if inputs.spans is None else inputs.spans.slots
    if not known_faults.LARGE_BATCH.is_in(capabilities.machine()):
        return [Piece(slice(batch), slice(slots))]
    most = known_faults.MOST_SLOTS
    per_row = heads if call.moves_rows_to_heads(inputs.bias) else slots
    runs = _runs(batch, max(most // per_row, 1)), _runs(slots, most)
    return list(itertools.starmap(Piece, itertools.product(*runs)))


def _runs(size: int, most: int) -> list[slice]:
    """The fewest runs of at most that length. All but the last are alike, and share a kernel."""
    step = math.ceil(size / math.ceil(size / most))
    return [slice(start, start + step) for start in range(0, size, step)]


def forward(
    call: KernelCall, kernel: Callable[[Inputs], Outputs], count: int, inputs: Inputs
) -> Outputs:
    """The pieces' random states are stacked, and repeated until there are `count`."""
    pieces = cut(call, inputs)
    results = [kernel(_inputs_of(piece, inputs)) for piece in pieces]
    states: list[Any] = [result.rng_state for result in results]
    state = jnp.stack([states[at % len(states)] for at in range(count)])
    if len(results) == 1:
        return results[0]._replace(rng_state=state)

    def lse_of(piece: Piece, result: Outputs) -> jax.Array:
        assert result.lse is not None
        if piece.slots == pieces[0].slots == pieces[-1].slots:
            return result.lse
        spans = _inputs_of(piece, inputs).spans
        assert spans is not None
        inside = covered(spans.q_start, spans.q_length, call.q_length)
        return jnp.where(inside[..., None, None], result.lse, 0)

    output = _joined(pieces, [result.output for result in results])
    return Outputs(output, _joined(pieces, list(map(lse_of, pieces, results))), state)


def backward(
    call: KernelCall, kernel: Callable[[BackwardInputs], Gradients], arrays: BackwardInputs
) -> Gradients:
    """The random states are stacked as `forward` returns them."""
    inputs, outputs, cotangent = arrays.inputs, arrays.outputs, arrays.cotangent
    assert outputs.lse is not None and outputs.rng_state is not None
    pieces, results = cut(call, inputs), []
    for at, piece in enumerate(pieces):
        rows = piece.rows
        own = Outputs(outputs.output[rows], outputs.lse[rows], outputs.rng_state[at])
        results.append(kernel(BackwardInputs(_inputs_of(piece, inputs), own, cotangent[rows])))
    gradients = Gradients(
        query=_joined(pieces, [result.query for result in results]),
        key=_joined(pieces, [result.key for result in results]),
        value=_joined(pieces, [result.value for result in results]),
    )
    biases = [result.bias for result in results if result.bias is not None]
    if inputs.bias is None or not biases:
        return gradients
    return gradients._replace(
        bias=_sum(biases) if len(inputs.bias) == 1 else _joined(pieces, biases)
    )


def _inputs_of(piece: Piece, inputs: Inputs) -> Inputs:
    rows, bias, spans, seeds = piece.rows, inputs.bias, inputs.spans, inputs.seeds
    return inputs._replace(
        query=inputs.query[rows],
        key=inputs.key[rows],
        value=inputs.value[rows],
        bias=bias if bias is None or len(bias) == 1 else bias[rows],
        spans=spans and Spans._make(field[rows, piece.slots] for field in spans),
        seeds=None if seeds is None else seeds[rows],
    )


def _joined(pieces: list[Piece], results: Sequence[jax.Array]) -> jax.Array:
    by_rows = itertools.groupby(zip(pieces, results, strict=True), lambda pair: pair[0].rows)
    return jnp.concatenate([_sum([result for _, result in group]) for _, group in by_rows])


def _sum(results: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, results)
