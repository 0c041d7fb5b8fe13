"""Pickles of `te_compat.ContextParallel` name this module, so it must stay."""

from te_compat._src.context_parallel.settings import ContextParallel

__all__ = ["ContextParallel"]
