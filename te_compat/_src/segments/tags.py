"""What `segment_descriptor` notes in a descriptor for `fused_attention` to read.

TransformerEngine's class has no field to spare, so the notes stand where it never looks. Both
survive ``jax.jit`` and ``jax.device_put``.
"""

from typing import Any

import numpy as np

BAD_ROW = -(2**30)
"""The position of each token of a bad row. The row's ids are all padding."""

LAYOUT_DTYPES = {"thd": np.uint8, "bshd": np.uint16}
"""The dtype of the empty ``seqlens``, for each layout. TransformerEngine's own is float32."""


def layout_of(descriptor: Any) -> str | None:
    """None if `segment_descriptor` did not make this descriptor of ids."""
    dtype = getattr(descriptor.seqlens[0], "dtype", None)
    return next((layout for layout, tag in LAYOUT_DTYPES.items() if dtype == tag), None)
