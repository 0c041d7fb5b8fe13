"""All use of JAX's internals. Nothing here knows of TransformerEngine."""

import sys
from types import ModuleType

from te_compat.errors import UnsupportedError

# Pickles of 0.2.0's refusal of forward mode name this module. They open as an UnsupportedError.
_pickled = sys.modules.setdefault(f"{__name__}.reverse_mode", ModuleType("reverse_mode"))
vars(_pickled)["_ForwardModeError"] = UnsupportedError
