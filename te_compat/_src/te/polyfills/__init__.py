"""Features that we build from others, one in each file.

A polyfill is an ordinary function around a simpler call. `POLYFILLS` lists them from the
outermost to the innermost.
"""

from te_compat._src.te.polyfills import bias_dtype, padding_mask, spare_keys, zero_scale

POLYFILLS = (
    zero_scale.POLYFILL,
    spare_keys.POLYFILL,
    bias_dtype.POLYFILL,
    padding_mask.POLYFILL,
)
