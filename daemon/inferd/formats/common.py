"""What more than one format needs: constants from bytes, NCHW layers on our NHWC operations, composites."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from inferd.graph import Array, ElementType, GraphBuilder, Quantization, Tensor, ops
from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from inferd.graph.limits import MAX_ELEMENTS, MAX_RANK
from inferd.graph.shapes import format_shape, require

TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)


@contextmanager
def blaming(operator: str) -> Iterator[None]:
    """Put the file's own name for an operator into the errors of its lowering."""
    try:
        yield
    except OperandError as error:
        raise OperandError(f"{operator}: {error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(*(f"{operator} with {feature}" for feature in error.features)) from None


def checked_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > MAX_RANK:
        raise ModelError(f"a tensor has rank {len(shape)}, over the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ModelError(f"corrupt file: a tensor has the shape {format_shape(shape)}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ModelError(f"a tensor has the shape {format_shape(shape)}, over the limit of {MAX_ELEMENTS} elements")
    return shape


def array_from(data: memoryview | bytes, dtype: ElementType, shape: Sequence[int]) -> Array:
    """A view of the start of `data`."""
    count = math.prod(checked_sizes(shape))
    if len(data) < count * dtype.size:
        raise ModelError(
            f"truncated or corrupt file: {dtype}{format_shape(shape)} needs {count * dtype.size} bytes "
            f"and has {len(data)}"
        )
    return np.frombuffer(data, dtype.numpy, count).reshape(shape)


def with_accumulator_scale(bias: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Runtimes add an int32 bias straight to the accumulator, whatever scale the file gives it."""
    if not (bias.dtype is ElementType.INT32 and bias.is_constant and x.quantization and weights.quantization):
        return bias
    require(x.quantization.is_per_tensor, "the input has more than one scale")
    scale = x.quantization.scale * weights.quantization.scale
    bias = Tensor.constant(bias.value, Quantization.of(scale, axis=0 if scale.ndim else None))
    bias.check()
    return bias


def spatial_pair(values: Sequence[int], rank: int, missing: int) -> ops.Pair:
    """A per-axis setting of a 1-D or 2-D layer, as (height, width). A 1-D layer runs on images one pixel high."""
    if rank not in (3, 4):
        raise UnsupportedError(f"convolution or pooling of rank {rank}")
    require(len(values) == rank - 2, f"{list(values)} is not one value for each of {rank - 2} axes")
    return (missing, values[0]) if rank == 3 else (values[0], values[1])


def make_window(
    rank: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    fit: ops.Fit = ops.Fit.FLOOR,
) -> ops.Window:
    (top, left), (bottom, right) = spatial_pair(before, rank, 0), spatial_pair(after, rank, 0)
    padding = ((top, bottom), (left, right))
    return ops.Window(spatial_pair(strides, rank, 1), spatial_pair(dilations, rank, 1), padding, fit)


def to_nhwc(builder: GraphBuilder, x: Tensor) -> Tensor:
    """From [N, C, H, W] or [N, C, W]; weights in OIHW become OHWI in the same way."""
    if x.rank == 3:
        is_plain_constant = x.is_constant and not x.quantization
        x = Tensor.constant(x.value[:, :, None]) if is_plain_constant else builder.unsqueeze(x, [2])
    return builder.transpose(x, TO_NHWC)


def channels_first(builder: GraphBuilder, op: ops.Operation, x: Tensor, *others: Tensor) -> Tensor:
    """Apply an NHWC operation to a channels-first input. A pass cancels the transposes between such layers."""
    result = builder.transpose(builder.add(op, to_nhwc(builder, x), *others), TO_NCHW)
    return builder.squeeze(result, [2]) if x.rank == 3 else result
