"""Lets a compiled program call a Python function, as it would call a native kernel.

JAX's own host callbacks cannot be used: a function under ``custom_partitioning``, which is where
TransformerEngine calls its kernels, may not hold one. So this registers a handler with XLA's
foreign function interface, through ctypes. The structures follow ``xla/ffi/api/c_api.h`` in jaxlib,
and each lists its fields only as far as the last one that is used here.
"""

import ctypes
import math
import traceback
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Function = Callable[[str, list[NDArray[Any]], list[NDArray[Any]]], None]
"""Takes the call's ``settings`` attribute, its operands, and the results to fill."""

# JAX 0.4 has this module under `jax.extend`.
_jax_ffi = import_module("jax.ffi" if hasattr(jax, "ffi") else "jax.extend.ffi")

_DTYPES: dict[int, Any] = {
    4: np.int32,
    6: np.uint8,
    8: np.uint32,
    10: np.float16,
    11: np.float32,
    16: jnp.bfloat16,
}
_API_VERSION = 0, 1
_METADATA_EXTENSION = 1
_INTERNAL_ERROR = 13


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEADER = dict(struct_size=c_size_t, extension=c_void_p)
_Version = _struct(**_HEADER, major=c_int, minor=c_int)
_Metadata = _struct(struct_size=c_size_t, version=_Version, traits=ctypes.c_uint32)
_Extension = _struct(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Buffer = _struct(**_HEADER, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _struct(**_HEADER, size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_String = _struct(data=c_void_p, size=c_size_t)
_Attributes = _struct(
    **_HEADER, size=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_String))
)
_Error = _struct(**_HEADER, message=c_char_p, code=c_int)
_Api = _struct(
    **_HEADER,
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error)),
)
_CallFrame = _struct(
    struct_size=c_size_t,
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)
_Handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_CallFrame))

_handlers: dict[str, Any] = {}
"""XLA holds bare pointers to these, so they live as long as the process."""


def register(target: str, function: Function) -> None:
    """Make the custom call `target` run `function` on the CPU. The first registration holds."""
    if target not in _handlers:
        _handlers[target] = handler = _Handler(lambda frame: _handle(function, frame.contents))
        _jax_ffi.register_ffi_target(target, _jax_ffi.pycapsule(handler), platform="cpu")


def lower(
    target: str, context: Any, values: Sequence[Any], settings: str, *, has_side_effect: bool
) -> Any:
    """Emit the custom call. Its operands and results have the types that `context` gives."""
    rule = _jax_ffi.ffi_lowering(target, has_side_effect=has_side_effect)
    return rule(context, *values, settings=settings)


def _handle(function: Function, frame: Any) -> int | None:
    """Serve one call from XLA. Returns a pointer to an error, or None."""
    if frame.extension and frame.extension.contents.type == _METADATA_EXTENSION:
        metadata = frame.extension.contents.metadata.contents
        metadata.version.major, metadata.version.minor = _API_VERSION
        metadata.traits = 0
        return None
    try:
        settings = frame.attributes.items[0].contents
        text = ctypes.string_at(settings.data, settings.size).decode()
        function(text, _arrays(frame.operands), _arrays(frame.results))
    except BaseException:  # ctypes would print the exception and let the program go on.
        message = f"te_compat's modelled kernel stopped:\n{traceback.format_exc()}".encode()
        error = _Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR)
        return frame.api.contents.create_error(ctypes.byref(error))
    return None


def _arrays(buffers: Any) -> list[NDArray[Any]]:
    """Views of XLA's buffers, valid until the handler returns."""
    arrays = []
    for pointer in buffers.items[: buffers.size]:
        buffer = pointer.contents
        shape, dtype = buffer.dims[: buffer.rank], np.dtype(_DTYPES[buffer.dtype])
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(
            buffer.data or 0
        )
        arrays.append(np.ndarray(shape, dtype, memory))
    return arrays
