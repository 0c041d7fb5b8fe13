"""Runs a TransformerEngine release's own Python on a CPU.

Three things are replaced, all at the native boundary: the loading of shared libraries (`loader`),
the extension module (`native`), and the lowering of the two innermost attention primitives
(`kernel`). Everything above them is the wheel as published.
"""

from te_compat._src.testing.loader import install
from te_compat._src.testing.native import machine

__all__ = ["install", "machine"]
