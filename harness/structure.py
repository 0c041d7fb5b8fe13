"""The keys that queries see with blocks, branches or an offset. It uses nothing of te_compat."""

import itertools

import numpy as np


def whole_rows(documents, window, bidirectional=None, branches=None):
    """``bool[batch, length, length]``. `documents` has a number for each, and 0 at padding.

    Each branch is laid out as a document of the prefix and itself, and judged as one.
    """
    visible = np.zeros((*documents.shape, documents.shape[1]), bool)
    blocks, branches = (
        np.zeros_like(documents) if x is None else x for x in (bidirectional, branches)
    )
    left, right = (np.inf if side is None else side for side in window)
    for row, numbers in enumerate(documents):
        for number in set(numbers) - {0}:
            runs = _runs(np.flatnonzero(numbers == number), branches[row])
            prefix = runs[0] if branches[row][runs[0][0]] == 0 else []
            for run in runs:
                tokens = run if run is prefix else prefix + run
                # A hole counts in a window, as it does without branches.
                place = np.array(tokens)
                if tokens != run:
                    place[len(prefix) :] -= run[0] - runs[1][0]
                ahead = place - place[:, None]
                visible[row][np.ix_(run, tokens)] = ((-left <= ahead) & (ahead <= right))[
                    -len(run) :
                ]
                for block in _runs(run, blocks[row]):
                    visible[row][np.ix_(block, block)] |= blocks[row][block[0]] != 0
    return visible


def from_offset(visible, query_offset, q_length):
    """The queries from each row's offset on. Those past the row's end see nothing."""
    offsets = np.broadcast_to(query_offset, len(visible))
    longer = np.pad(visible, ((0, 0), (0, q_length), (0, 0)))
    return np.stack([row[at : at + q_length] for row, at in zip(longer, offsets, strict=True)])


def random_runs(rng, documents, *, as_branches, most=5):
    """Values for `bidirectional`, or for `branches`. At padding they are anything."""
    values = rng.integers(0, 3, documents.shape)
    for row, numbers in zip(values, documents, strict=True):
        for number in set(numbers) - {0}:
            tokens = np.flatnonzero(numbers == number)
            cuts = np.sort(rng.integers(0, len(tokens) + 1, rng.integers(0, most + 1)))
            for at, run in enumerate(np.split(tokens, cuts)):
                row[run] = rng.choice([1, 2, -7]) * (at > 0) if as_branches else rng.integers(0, 3)
    return values.astype(np.int32)


def _runs(tokens, values):
    return [list(run) for _, run in itertools.groupby(tokens, lambda token: values[token])]
