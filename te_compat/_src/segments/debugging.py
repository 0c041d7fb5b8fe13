"""``TE_COMPAT_DEBUG``: saying at run time why a traced row is bad."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from te_compat._src import environment_variables
from te_compat._src.segments.arrays import is_traced
from te_compat.errors import SegmentError

Tree = TypeVar("Tree")


def report_bad_rows(read: Callable[[Tree], Any], tree: Tree) -> None:
    """In debug mode, print what `read` raises for each row of the arrays in `tree`.

    This adds a host callback to the program, so it is off unless the variable is set.
    """
    leaves, structure = jax.tree.flatten(tree)
    if not (environment_variables.debug() and any(map(is_traced, leaves))):
        return
    arrays = {at: leaf for at, leaf in enumerate(leaves) if np.ndim(leaf)}
    constants = {at: leaf for at, leaf in enumerate(leaves) if at not in arrays}

    def report(arrays: dict[int, Any]) -> None:
        arrays = {at: np.asarray(array) for at, array in arrays.items()}
        for row in range(min(map(len, arrays.values()))):
            found = constants | {at: array[row : row + 1] for at, array in arrays.items()}
            try:
                read(jax.tree.unflatten(structure, [found[at] for at in sorted(found)]))
            except SegmentError as error:
                print(f"te_compat: {SegmentError(row, error.cause, error.mend)}", file=sys.stderr)

    jax.debug.callback(report, arrays)
