"""Pack real text, attend, and check against a dense oracle: ``python -m te_compat.demo``."""

import argparse
import sys
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

from te_compat import TECompatError, _oracle, check_segments, detect, fused_attention

_BATCH, _LENGTH, _HEADS, _HEAD_SIZE = 4, 1024, 4, 64
_TOLERANCE = 0.02  # Of the largest value. Rounding to bfloat16 gives under a third of that.


def _pack() -> tuple[np.ndarray, np.ndarray]:
    """Paragraphs of Python's own help as bytes, and their numbers in it as segment ids."""
    paragraphs = "\n\n".join(topics[name] for name in sorted(topics)).split("\n\n")
    tokens, ids = np.zeros((2, _BATCH, _LENGTH), np.int32)
    row = used = 0
    for number, paragraph in enumerate(paragraphs, 1):
        text = list(paragraph.encode()[:_LENGTH])
        if used + len(text) > _LENGTH:
            row, used = row + 1, 0
        if row == _BATCH:
            break
        tokens[row, used : used + len(text)], ids[row, used : used + len(text)] = text, number
        used += len(text)
    return tokens, ids


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m te_compat.demo", description=__doc__)
    parser.add_argument("--implementation", choices=("te", "xla"), help="default: te on a GPU")
    implementation = parser.parse_args().implementation

    tokens, ids = _pack()
    limit = check_segments(ids)
    print(f"Found {detect()}; JAX {jax.__version__} runs on {jax.devices()[0].device_kind}.")
    print(f"Packed {_BATCH} rows of {_LENGTH} bytes, with up to {limit} paragraphs in a row.")
    embeddings = np.random.default_rng(0).normal(size=(4, 256, _HEADS, _HEAD_SIZE))
    query, key, value, d_output = embeddings.astype(jnp.bfloat16)[:, tokens]
    operands = {"query": query, "key": key, "value": value}

    def both_passes(operands: dict[str, jax.Array], ids: jax.Array) -> dict[str, jax.Array]:
        output, pull_back = jax.vjp(
            lambda operands: fused_attention(
                **operands,
                segments=ids,
                max_segments_per_seq=limit,
                is_causal=True,
                implementation=implementation,
            ),
            operands,
        )
        return {"output": output, **pull_back(d_output)[0]}

    try:
        program = jax.jit(both_passes).lower(operands, ids).compile()
    except TECompatError as error:
        print(error, file=sys.stderr)
        return 1
    ran = "te" if "te_fused_attn_forward" in str(program.as_text()) else "xla"
    print(f'Ran implementation="{ran}", forward and backward. Error against the oracle:')
    got = program(operands, ids)
    errors = []
    for name, want in _oracle.attention(
        operands, _oracle.visibility(ids, is_causal=True), d_output
    ).items():
        errors.append(np.abs(np.asarray(got[name], np.float32) - want).max() / np.abs(want).max())
        print(f"  {name if name == 'output' else f'{name} gradient':15}{errors[-1]:.2%}")
    is_right = all(error <= _TOLERANCE for error in errors)
    print("Right to within rounding." if is_right else f"WRONG: over {_TOLERANCE:.0%}.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(_main())
