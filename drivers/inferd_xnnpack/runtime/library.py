"""Loads XNNPACK and declares the part of its C API that we call.

The numbers are those of the build that `hatch_build.py` pins. They are no stable ABI: the driver cases in the tests
check each through a numeric result.
"""

import enum
import hashlib
import mmap
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from inferd.driver import DriverError
from inferd.graph import Array

_PACKAGE = Path(__file__).parents[1]
_SOURCES = _PACKAGE / "kernels" / "csrc"
LIBRARIES = _PACKAGE / "lib"

_DECLARATIONS = """
typedef uint32_t u32;
typedef struct { u32 seed; void* kernel; void* bias; u32 fingerprint; } weights_key;
typedef struct {
    void* context;
    size_t (*look_up)(void*, weights_key*);
    void* (*reserve_space)(void*, size_t);
    size_t (*look_up_or_insert)(void*, weights_key*, void*, size_t);
    bool (*is_finalized)(void*);
    void* (*offset_to_addr)(void*, size_t);
    int (*delete_cache)(void*);
    int (*alias_data)(void*, void*, void*);
} weights_provider;

void* pthreadpool_create(size_t threads);
size_t pthreadpool_set_threads_count(void*, size_t threads);

int xnn_initialize(void* allocator);
char* xnn_experimental_get_build_identifier_data(void);
size_t xnn_experimental_get_build_identifier_size(void);

int xnn_create_subgraph(u32 externals, u32 flags, void** out);
int xnn_delete_subgraph(void*);
int xnn_create_workspace(void** out);
int xnn_release_workspace(void*);
int xnn_create_runtime_v4(void* subgraph, weights_provider*, void* workspace, void* pool, u32 flags, void** out);
int xnn_delete_runtime(void*);

int xnn_define_tensor_value(void*, int type, size_t rank, size_t* dims, void* data, u32 external, u32 flags, u32* out);
int xnn_define_quantized_tensor_value(
    void*, int type, int32_t zero, float scale, size_t rank, size_t* dims, void* data, u32 external, u32 flags,
    u32* out);
int xnn_define_channelwise_quantized_tensor_value_v2(
    void*, int type, int32_t zero, void* scales, size_t rank, size_t axis, size_t* dims, void* data, u32 external,
    u32 flags, u32* out);
int xnn_define_blockwise_quantized_tensor_value(
    void*, int type, int32_t zero, void* scales, size_t rank, size_t axis, size_t block, size_t* dims, void* data,
    u32 external, u32 flags, u32* out);
int xnn_define_dynamically_quantized_tensor_value(
    void*, int type, size_t rank, size_t row_rank, size_t* dims, u32 external, u32 flags, u32* out);

int xnn_define_unary(void*, int function, float* parameters, u32 x, u32 out, u32 flags);
int xnn_define_binary(void*, int function, double* bounds, u32 left, u32 right, u32 out, u32 flags);
int xnn_define_convolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    u32 dilation_h, u32 dilation_w, u32 groups, size_t group_in, size_t group_out, float low, float high,
    u32 x, u32 weights, u32 bias, u32 out, u32 flags);
int xnn_define_deconvolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 extra_h, u32 extra_w, u32 kernel_h, u32 kernel_w,
    u32 stride_h, u32 stride_w, u32 dilation_h, u32 dilation_w, u32 groups, size_t group_in, size_t group_out,
    float low, float high, u32 x, u32 weights, u32 bias, u32 out, u32 flags);
int xnn_define_fully_connected(void*, float low, float high, u32 x, u32 weights, u32 bias, u32 out, u32 flags);
int xnn_define_batch_matrix_multiply(void*, u32 left, u32 right, u32 out, u32 flags);
int xnn_define_max_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    u32 dilation_h, u32 dilation_w, float low, float high, u32 x, u32 out, u32 flags);
int xnn_define_average_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    float low, float high, u32 x, u32 out, u32 flags);
int xnn_define_static_resize_bilinear_2d(void*, size_t height, size_t width, u32 x, u32 out, u32 flags);
int xnn_define_softmax(void*, u32 x, u32 out, u32 flags);
int xnn_define_static_reduce(void*, int function, size_t count, size_t* axes, u32 x, u32 out, u32 flags);
int xnn_define_copy(void*, u32 x, u32 out, u32 flags);
int xnn_define_static_expand_dims(void*, size_t count, size_t* axes, u32 x, u32 out, u32 flags);
int xnn_define_static_transpose(void*, size_t rank, size_t* permutation, u32 x, u32 out, u32 flags);
int xnn_define_static_constant_pad_v2(
    void*, size_t rank, size_t* before, size_t* after, float value, u32 x, u32 out, u32 flags);
"""

_TYPES = """
void* void** char* u32* int32_t[] int64_t[] uintptr_t double[] weights_provider*
program* loop* stage[] size_instruction[] relocation[] buffer[] transfer[] strided[] segment_value[]
element_instruction[] element_type[] segment* layer* quantized_linear* norm* rotary* attention* copy* elementwise*
size_values* index_range* lookup* gather_elements* update_cache* reduction* assertion* resampling* fourier* range_check*
"""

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
    import cffi  # The front imports this package, and has no use for CFFI.

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS + (_SOURCES / "interface.h").read_text())
    for name in _TYPES.split():
        ffi.typeof(name)  # CFFI remembers the type, so that no worker has to run the parser.
    return ffi


def check(action: str, status: int) -> None:
    """A lack of memory is no `DriverError`, for which a plan without this driver would be made and cached."""
    if status == _OUT_OF_MEMORY:
        raise MemoryError
    if status:
        raise DriverError(f"{action} failed: {_STATUSES.get(status, status)}")


class Library:
    """The loaded XNNPACK, which all threads of a process share. CFFI releases the GIL for the length of each call."""

    def __init__(self) -> None:
        ffi = declarations()
        try:
            self.ffi = ffi
            self.c = ffi.dlopen(str(LIBRARIES / "libexecutorch_backend_xnnpack.so"))
        except OSError as error:
            raise DriverError(f"cannot load XNNPACK: {error}") from None
        self.call("initialize", ffi.NULL)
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
