"""Has NumPy announce each array before it allocates it, through the memory handlers of its C API (NEP 49).

So no kernel of the reference driver, and no other driver that uses NumPy, has to work out what its temporaries take.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_size_t, c_void_p, py_object
from functools import cache
from typing import Any

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from inferd.allowance import reserve_memory

#: These are positions in NumPy's table of functions, which is a stable ABI.
_SET_HANDLER = 304
_GET_HANDLER = 305
_CAPSULE_NAME = b"mem_handler"
#: An array's Python object takes about this much, which is most of the cost of a loop that stacks scalars.
_OBJECT_BYTES = 256

_Malloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Calloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)
_Realloc = PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
_pointer_in = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule_of = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, in its version 1."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", _Malloc),
        ("calloc", _Calloc),
        ("realloc", _Realloc),
        ("free", c_void_p),
    )


def announce_arrays() -> None:
    """From now on, the arrays that this thread makes go through `reserve_memory`."""
    capsule = _capsule_of(ctypes.addressof(_announcing_handler()), _CAPSULE_NAME, None)
    PYFUNCTYPE(py_object, py_object)(_numpy_function(_SET_HANDLER))(capsule)


def _numpy_function(position: int) -> int:
    return int(ctypes.cast(_pointer_in(_multiarray_umath._ARRAY_API, None), POINTER(c_void_p))[position])


@cache
def _announcing_handler() -> _Handler:
    """Wraps NumPy's own handler. It is kept for good, since each array is freed through the handler that made it."""
    own = _Handler.from_address(_pointer_in(PYFUNCTYPE(py_object)(_numpy_function(_GET_HANDLER))(), _CAPSULE_NAME))
    malloc: Callable[..., Any] = own.malloc
    calloc: Callable[..., Any] = own.calloc
    realloc: Callable[..., Any] = own.realloc
    return _Handler(
        b"inferd",
        1,
        own.context,
        _Malloc(lambda context, size: _is_granted(size) and malloc(context, size)),
        _Calloc(lambda context, count, size: _is_granted(count * size) and calloc(context, count, size)),
        _Realloc(lambda context, block, size: _is_granted(size) and realloc(context, block, size)),
        own.free,
    )


def _is_granted(size: int) -> bool:
    """False becomes a null pointer, for which NumPy raises `MemoryError` itself."""
    try:
        reserve_memory(size + _OBJECT_BYTES)
    except MemoryError:
        return False
    return True
