"""Features that we build from others, one in each file.

A polyfill is an ordinary function around a simpler call. `POLYFILLS` lists them from the
outermost to the innermost. The planner takes the cheapest choice of them that the kernel serves.
"""

from te_compat._src.te.polyfills import (
    blocks_and_branches,
    cache_in_window,
    centred_bias,
    closed_window,
    decoding,
    document_per_row,
    equal_sides,
    halved_rows,
    head_sizes,
    key_bias,
    lengths_as_mask,
    mask_as_bias,
    merged_sinks,
    padded_rows,
    padding_mask,
    positive_scale,
    repeated_keys,
    spare_keys,
    stacked_operands,
)

POLYFILLS = (
    positive_scale.POLYFILL,
    decoding.POLYFILL,
    cache_in_window.POLYFILL,
    lengths_as_mask.POLYFILL,
    equal_sides.POLYFILL,
    key_bias.POLYFILL,
    *blocks_and_branches.POLYFILLS,
    *document_per_row.POLYFILLS,
    halved_rows.POLYFILL,
    mask_as_bias.POLYFILL,
    closed_window.POLYFILL,
    padding_mask.POLYFILL,
    spare_keys.POLYFILL,
    padded_rows.POLYFILL,
    centred_bias.POLYFILL,
    repeated_keys.POLYFILL,
    *head_sizes.POLYFILLS,
    merged_sinks.POLYFILL,
    stacked_operands.POLYFILL,
)
