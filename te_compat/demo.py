"""Pack real text, attend, and check against a dense oracle: ``python -m te_compat.demo``."""

import argparse
import sys
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

from te_compat import TECompatError, check_segments, detect
from te_compat._src import self_check
from te_compat._src.implementations import IMPLEMENTATIONS

_BATCH, _LENGTH, _HEADS, _HEAD_SIZE = 4, 1024, 4, 64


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
    parser.add_argument("--implementation", choices=IMPLEMENTATIONS, help="default: te on a GPU")
    implementation = parser.parse_args().implementation

    tokens, ids = _pack()
    limit = check_segments(ids)
    print(f"Found {detect()}; JAX {jax.__version__} runs on {jax.devices()[0].device_kind}.")
    print(f"Packed {_BATCH} rows of {_LENGTH} bytes, with up to {limit} paragraphs in a row.")
    embeddings = np.random.default_rng(0).normal(size=(4, 256, _HEADS, _HEAD_SIZE))
    arrays = embeddings.astype(jnp.bfloat16)[:, tokens]
    try:
        ran, errors = self_check.run(
            arrays, ids, max_segments_per_seq=limit, implementation=implementation
        )
    except TECompatError as error:
        print(error, file=sys.stderr)
        return 1
    print(f'Ran implementation="{ran}", forward and backward. Error against the oracle:')
    for name, size in errors.items():
        print(f"  {name if name == 'output' else f'{name} gradient':15}{size:.2%}")
    is_right = all(size <= self_check.TOLERANCE for size in errors.values())
    print("Right to within rounding." if is_right else f"WRONG: over {self_check.TOLERANCE:.0%}.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(_main())
