"""What more than one format needs: constants from bytes, NCHW layers on our NHWC operations, composites."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from inferd.graph import Array, ElementType, GraphBuilder, Quantization, Tensor, ops
from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.graph.shapes import format_shape, require
from inferd.graph.tensor import MAX_RANK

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
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
        raise ModelError(f"corrupt file: a tensor has the shape {format_shape(shape[: MAX_RANK + 1])}")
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


def widened(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Half precision as float32. Runtimes round a result once, and so must a lowering of several steps."""
    return builder.convert(x, ElementType.FLOAT32) if x.dtype.is_half else x


def batch_norm(
    builder: GraphBuilder, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Inference-mode batch norm over axis 1, as a product and a sum."""
    require(x.rank >= 2, "batch norm needs a channel axis")
    dtype = x.dtype
    x = widened(builder, x)
    scale, shift, mean, variance = (builder.convert(operand, x.dtype) for operand in (scale, shift, mean, variance))
    deviation = builder.unary(UnaryFunction.SQRT, builder.binary(BinaryFunction.ADD, variance, epsilon))
    factor = builder.binary(BinaryFunction.DIVIDE, scale, deviation)
    offset = builder.binary(BinaryFunction.SUBTRACT, shift, builder.binary(BinaryFunction.MULTIPLY, mean, factor))
    per_channel = [-1] + [1] * (x.rank - 2)
    factor, offset = (builder.reshape(term, per_channel) for term in (factor, offset))
    result = builder.binary(BinaryFunction.ADD, builder.binary(BinaryFunction.MULTIPLY, x, factor), offset)
    return builder.convert(result, dtype)


def log_softmax(builder: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    """Not as the logarithm of a softmax, whose small values underflow."""
    largest = builder.add(ops.Reduce(ops.Reduction.MAX, (axis,), keep_dims=True), x)
    shifted = builder.binary(BinaryFunction.SUBTRACT, x, largest)
    total = builder.add(
        ops.Reduce(ops.Reduction.SUM, (axis,), keep_dims=True), builder.unary(UnaryFunction.EXP, shifted)
    )
    return builder.binary(BinaryFunction.SUBTRACT, shifted, builder.unary(UnaryFunction.LOG, total))
