"""Wheels that import like TransformerEngine's and hold nothing, for tests that start processes."""

from importlib import metadata

_MAJOR, _OTHER = (1, 2) if metadata.version("jax").startswith("0.4.") else (2, 1)
FITTING = OLD, MIDDLE, NEW = [f"{_MAJOR}.{minor}.0" for minor in (11, 12, 13)]
"""Three releases in a row that the installed JAX can run."""
MISFIT = f"{_OTHER}.13.0"

_PACKAGE = """
import sys
from importlib import metadata
from te_compat._src.testing import calls

__version__ = metadata.version("transformer-engine")
for name in "jax", "jax.flax":
    sys.modules[f"transformer_engine.{name}"] = sys.modules[__name__]

def attend(packed):
    for listener in calls.listeners:
        listener(calls.RecordedCall(packed, False, "", "", ()))
"""


def files(version):
    about = f"transformer_engine-{version}.dist-info"
    return {
        "transformer_engine/__init__.py": _PACKAGE,
        "transformer_engine/jax/__init__.py": "",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: transformer_engine\n"
        f"Version: {version}\nRequires-Dist: transformer-engine-cu12\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
