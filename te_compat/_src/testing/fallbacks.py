"""TransformerEngine's other kernels, such as normalisation and GEMM, which are not modelled.

Most have a fallback in plain JAX inside TransformerEngine. The rest raise an error that names them.
"""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from jax.interpreters import mlir

from te_compat._src.testing import native

_MODELLED = ("FusedAttnFwdPrimitive", "FusedAttnBwdPrimitive")


def register(base: Any) -> None:
    """Switch every subclass of `base`, TransformerEngine's ``BasePrimitive``, to its fallback."""
    # TransformerEngine asks this before each kernel that has a fallback, which attention has not.
    base.enabled = classmethod(lambda owner: False)
    for owner in _subclasses(base):
        primitive = vars(owner).get("inner_primitive")
        if primitive is not None and owner.__name__ not in _MODELLED:
            mlir.register_lowering(primitive, functools.partial(_refuse, owner), platform="cpu")


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _refuse(owner: Any, *arguments: Any, **parameters: Any) -> NoReturn:
    raise native.not_modelled(f"{owner.name} ({owner.__name__})")
