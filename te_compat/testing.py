"""Test code that uses TransformerEngine on any release, on a CPU.

Each release's own Python runs over a model of its attention kernel. Importing this module imports
neither JAX nor TransformerEngine, and does not use the network. `RELEASES` holds the version of
every known release as a string, oldest first.
"""

from te_compat._src.testing.calls import kernel_calls
from te_compat._src.testing.choices import RELEASES
from te_compat._src.testing.dependencies import requirements
from te_compat._src.testing.installation import install

__all__ = ["RELEASES", "install", "kernel_calls", "requirements"]
