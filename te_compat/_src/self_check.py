"""One packed, causal forward and backward pass, compared with the reference."""

from typing import Any

import jax
import numpy as np

from te_compat._src import reference
from te_compat._src.attention import fused_attention

TOLERANCE = 0.02  # Of the largest value. Rounding to bfloat16 gives under a third of that.


def run(arrays: np.ndarray, ids: np.ndarray, **options: Any) -> tuple[str, dict[str, float]]:
    """The implementation that ran, and the errors relative to the largest true values.

    `arrays` stacks the query, key, value and the output's cotangent.
    """
    query, key, value, d_output = arrays
    operands = {"query": query, "key": key, "value": value}

    def both_passes(operands: dict[str, jax.Array], ids: jax.Array) -> dict[str, jax.Array]:
        output, pull_back = jax.vjp(
            lambda given: fused_attention(**given, segments=ids, is_causal=True, **options),
            operands,
        )
        return {"output": output, **pull_back(d_output)[0]}

    program = jax.jit(both_passes).lower(operands, ids).compile()
    got = program(operands, ids)
    wanted = reference.attention(operands, reference.visibility(ids, is_causal=True), d_output)
    return "te" if "te_fused_attn_forward" in str(program.as_text()) else "xla", {
        name: float(np.abs(np.asarray(got[name], np.float32) - want).max() / np.abs(want).max())
        for name, want in wanted.items()
    }
