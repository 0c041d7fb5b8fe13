"""Installs the modelled kernel as Python starts, in the children of a process that has it.

This folder is on their PYTHONPATH. Any Python may import this file, so it acts only in the
environment that the parent runs in.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_hidden_sitecustomize() -> None:
    """Run the module of this name that Python would have found without this one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _install_model() -> None:
    import json

    fields = json.loads(os.environ.get("TE_COMPAT_MODELLED") or "{}")
    if os.path.realpath(fields.pop("prefix", os.devnull)) != os.path.realpath(sys.prefix):
        return
    # The parent's te_compat, which may be a checkout that is not installed.
    root = os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4))
    sys.path.insert(0, root)
    from te_compat._src.testing import installation

    sys.path.remove(root)
    installation.activate(installation.Setup(**fields))


try:
    _install_model()
except Exception:
    # Python would print one line and go on, and the program might then pass without the model.
    import traceback

    traceback.print_exc()
    sys.stderr.flush()
    os._exit(2)
_run_hidden_sitecustomize()
