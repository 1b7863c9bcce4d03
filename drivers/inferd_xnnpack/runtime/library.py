"""Loads XNNPACK, and names the constants of its C API.

The numbers are those of the build that `hatch_build.py` pins. They are no stable ABI: the driver cases in the tests
check each through a numeric result.
"""

import enum
import hashlib
import importlib
import mmap
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from inferd.driver import DriverError, reserve_memory
from inferd.graph import Array

_PACKAGE = Path(__file__).parents[1]
_SOURCES = _PACKAGE / "kernels" / "csrc"
LIBRARIES = _PACKAGE / "lib"

XNN_MAX_RANK = 6
NO_ID = 0xFFFFFFFF
#: XNNPACK's kernels and ours may read this far past the end of any array.
_OVERREAD = 64
_ALIGNMENT = 128
_MIN_PAGE_BYTES = 4096


class Datatype(enum.IntEnum):
    """XNNPACK's `xnn_datatype`."""

    FP32 = 1
    FP16 = 2
    QINT8 = 3
    QUINT8 = 4
    QINT32 = 5
    QCINT8 = 6
    QCINT32 = 7
    QCINT4 = 8
    QDINT8 = 9
    QBINT4 = 12


_STATUSES = {
    1: "not initialised",
    2: "invalid parameter",
    3: "invalid state",
    4: "unsupported parameter",
    5: "unsupported hardware",
}
_OUT_OF_MEMORY = 6


@cache
def declarations() -> Any:
    """Gives the `ffi` that the build has made of `xnnpack_api.h` and `interface.h`. It needs no C parser."""
    return importlib.import_module("inferd_xnnpack.lib.declarations").ffi


def check(action: str, status: int) -> None:
    """A lack of memory is no `DriverError`, for which a plan without this driver would be made and cached."""
    if status == _OUT_OF_MEMORY:
        raise MemoryError
    if status:
        raise DriverError(f"{action} failed: {_STATUSES.get(status, status)}")


def _is_granted(size: int) -> bool:
    try:
        reserve_memory(size)
    except MemoryError:  # XNNPACK then reports it.
        return False
    return True


class Library:
    """The loaded XNNPACK, which all threads of a process share. CFFI releases the GIL for the length of each call."""

    def __init__(self) -> None:
        ffi = declarations()
        try:
            self.ffi = ffi
            self._own = ffi.dlopen(str(LIBRARIES / "libkernels_base.so"))  # `allocator.c` says why this comes first.
            self.c = ffi.dlopen(str(LIBRARIES / "libexecutorch_backend_xnnpack.so"))
        except OSError as error:
            raise DriverError(f"cannot load XNNPACK: {error}") from None
        self._is_granted = ffi.callback("bool(size_t)", _is_granted)
        self.call("initialize", self._own.asking_allocator(self._is_granted))
        size = self.c.xnn_experimental_get_build_identifier_size()
        self.build: str = ffi.unpack(self.c.xnn_experimental_get_build_identifier_data(), size).hex()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.c, f"xnn_{name}")(*arguments):
            check(f"xnn_{name}", status)

    def create(self, name: str, destructor: str, *arguments: object) -> Any:
        """Returns a handle that is destroyed with its last reference."""
        handle = self.ffi.new("void**")
        self.call(name, *arguments, handle)
        return self.ffi.gc(handle[0], getattr(self.c, f"xnn_{destructor}"))

    def pointer(self, array: Array | None) -> Any:
        """The pointer does not keep the array alive."""
        return self.ffi.NULL if array is None else self.ffi.cast("void*", array.ctypes.data)


@cache
def library() -> Library:
    return Library()


@cache
def build_digest() -> str:
    """A digest of XNNPACK and of this package, which together decide what packed weights look like."""
    sources = (path.read_bytes() for path in sorted([*_PACKAGE.rglob("*.py"), *_SOURCES.iterdir()]))
    return hashlib.sha256(b"".join([library().build.encode(), *sources])).hexdigest()


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A zeroed array that is aligned, and padded for XNNPACK's overreads."""
    size = int(np.prod(shape)) * dtype.itemsize
    block = np.zeros(size + _ALIGNMENT + _OVERREAD, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def is_readable(array: Array) -> bool:
    """Whether the array is dense, and an overread stays in its last page or in the memory that it is a view of."""
    end = array.ctypes.data + array.nbytes
    whole = array.base
    has_room = -end % _MIN_PAGE_BYTES >= _OVERREAD
    if not has_room and isinstance(whole, mmap.mmap | np.ndarray):
        memory = np.frombuffer(whole, np.uint8) if isinstance(whole, mmap.mmap) else whole
        has_room = memory.flags.c_contiguous and memory.ctypes.data + memory.nbytes - end >= _OVERREAD
    return has_room and array.flags.c_contiguous and array.flags.aligned


def readable(array: Array) -> Array:
    """The array itself if it is readable; otherwise a padded copy."""
    if is_readable(array):
        return array
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy
