"""Quantisation parameters, which ONNX keeps in tensors of their own, beside plain integers."""

from dataclasses import dataclass

import numpy as np

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.graph import ElementType, Encoding, GraphBuilder, Quantization, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import element_count, positive_axis, require

_ONE = scalar(1, ElementType.FLOAT32)


@dataclass(frozen=True)
class QuantParams:
    """The scale and zero point inputs of a node.

    Where they are constants that a `Quantization` can hold, they become the quantisation of a tensor. Otherwise their
    arithmetic is added as nodes.
    """

    builder: GraphBuilder
    scale: Tensor
    zero_point: Tensor | None
    #: A list of scales, or the blocks, run along this axis. With no axis, only one scale is allowed.
    axis: int | None = None
    block_size: int = 0
    #: If this is set, scales of a higher rank may broadcast against the tensor.
    broadcasts: bool = False

    def __post_init__(self) -> None:
        require(self.scale.dtype.is_float, f"the scale is {self.scale}, and must be real")
        require(not self.zero_point or self.zero_point.dtype.is_integer, "the zero point must be an integer")
        require(self.block_size >= 0, "the block size is negative")

    @classmethod
    def from_inputs(
        cls, node: OnnxNode, position: int, axis: int | None = None, broadcasts: bool = False
    ) -> "QuantParams":
        """Reads the scale from the input at that position, and an optional zero point from the next."""
        return cls(node.builder, node.input(position), node.optional(position + 1), axis, broadcasts=broadcasts)

    @classmethod
    def from_zero_point(
        cls, node: OnnxNode, position: int, axis: int | None = None, broadcasts: bool = False
    ) -> "QuantParams":
        """Reads an optional zero point from the input at that position. The scale is 1."""
        return cls(node.builder, _ONE, node.optional(position), axis, broadcasts=broadcasts)

    def dequantize(self, stored: Tensor) -> Tensor:
        """Returns what the integers stand for, as a quantised tensor if it can, and otherwise as float32."""
        require(stored.dtype.is_integer, f"{stored} must be integers")
        require(not self.zero_point or self.zero_point.dtype is stored.dtype, "the zero point has another type")
        if not (quantization := self._quantization(stored)):
            return self.dequantize_to_float(stored)
        real = self.builder.reinterpret(stored, Encoding(stored.dtype, quantization))
        # Only a constant can be rearranged with its scales.
        is_movable = real.is_constant or quantization.is_per_tensor
        return real if is_movable else self.builder.convert(real, ElementType.FLOAT32)

    def dequantize_to_float(self, stored: Tensor) -> Tensor:
        """Returns `(stored - zero_point) * scale`, computed by nodes in float32."""
        real = Expr(self.builder, stored).to(ElementType.FLOAT32)
        if self.zero_point:
            real -= self._broadcastable(self.zero_point, stored)
        if self.scale is not _ONE:
            real *= self._broadcastable(self.scale, stored)
        return self._shaped_like(real, stored)

    def quantize(self, real: Tensor, dtype: ElementType, precision: ElementType = ElementType.FLOAT32) -> Tensor:
        """Returns the nearest integers, as a tensor with no quantisation.

        `precision` is that of the division by the scale.
        """
        self._check_type(dtype)
        if precision is ElementType.FLOAT32 and (quantization := self._quantization(real)):
            real = real if real.real_type.is_float else self.builder.convert(real, precision)
            return self.builder.reinterpret(self.builder.convert(real, Encoding(dtype, quantization)), Encoding(dtype))
        quantized = Expr(self.builder, real).to(precision) / self._broadcastable(self.scale, real).to(precision)
        quantized = quantized.to(ElementType.FLOAT32).apply(UnaryFunction.ROUND)
        if self.zero_point:
            quantized += self._broadcastable(self.zero_point, real)
        low, high = map(float, dtype.limits)
        return self._shaped_like(quantized.add(ops.Clamp((low, high))).to(dtype), real)

    def quantize_result(self, real: Tensor, dtype: ElementType) -> Tensor:
        """Does as `quantize`, but makes the operation that gave `real` from quantised operands round its own result."""
        self._check_type(dtype)
        if not ((quantization := self._quantization(real)) and quantization.is_per_tensor):
            return self.quantize(real, dtype)
        return self.builder.reinterpret(
            _with_output_encoding(self.builder, real, Encoding(dtype, quantization)), Encoding(dtype)
        )

    def for_bias(self, weights: "QuantParams") -> "QuantParams":
        """Returns the parameters of an int32 bias, which joins the products of these integers and the weights'."""
        require(self.scale.rank <= 1 and weights.scale.rank <= 1, "a bias needs at most one scale for each channel")
        if self.scale.is_constant and weights.scale.is_constant and self.scale.value.size == 1:
            scale = Tensor.constant(self.scale.value.astype(np.float32) * weights.scale.value.astype(np.float32))
        else:
            scale = (Expr(self.builder, self.scale) * weights.scale).tensor
        return QuantParams(self.builder, scale, None, axis=-1)

    def _shaped_like(self, result: Expr, x: Tensor) -> Tensor:
        """Rejects parameters that have widened an axis of size 1."""
        is_per_tensor = all(element_count(part.shape) == 1 for part in (self.scale, self.zero_point) if part)
        return result.tensor if is_per_tensor else self.builder.reshape(result.tensor, self.builder.sizes(x))

    def _check_type(self, dtype: ElementType) -> None:
        require(dtype.is_integer and dtype.size <= 2, f"it cannot quantise to {dtype}")
        require(not self.zero_point or self.zero_point.dtype is dtype, "the zero point has another type")

    def _axis(self, x: Tensor) -> int:
        require(self.axis is not None, "it takes only one scale and one zero point")
        return positive_axis(self.axis or 0, x.rank)

    def _quantization(self, x: Tensor) -> Quantization | None:
        parameters = [self.scale, self.zero_point or scalar(0, ElementType.INT32)]
        if not all(parameter.is_constant for parameter in parameters):
            return None
        scale = self.scale.value.astype(np.float32)
        zero_point = parameters[1].value.astype(np.int64)
        if not np.all(np.isfinite(scale) & (scale > 0)):
            return None
        if scale.size == zero_point.size == 1:
            return Quantization.of(scale.reshape(()), zero_point.reshape(()))
        require(1 in (scale.size, zero_point.size) or scale.shape == zero_point.shape, "scales and zero points differ")
        scale, zero_point = np.broadcast_arrays(scale, zero_point)
        axis = self._axis(x)
        if self.block_size:
            return Quantization.of(scale, zero_point, axis, self.block_size) if x.is_fixed else None
        return Quantization.of(scale, zero_point, axis) if scale.ndim == 1 and x.shape[axis] is not None else None

    def _broadcastable(self, parameter: Tensor, x: Tensor) -> Expr:
        """Returns a parameter in float32, in a shape that broadcasts against `x`."""
        values = Expr(self.builder, parameter).to(ElementType.FLOAT32)
        if element_count(parameter.shape) == 1 or (self.axis is None and not parameter.is_fixed):
            return values.reshape([])
        axis = self._axis(x)
        if self.block_size:
            require(parameter.rank == x.rank, "the scales of blocks must have the input's rank")
            size = Expr(self.builder, self.builder.size(x, axis))
            fits = ((size - 1) // self.block_size + 1).equal(self.builder.size(parameter, axis))
            size = size.checked(fits, "it needs one scale for each block")
            return values.take(axis, iota(self.builder, size.size) // self.block_size)
        require(parameter.rank == 1 or self.broadcasts, "it takes at most a list of scales")
        return values.unsqueeze(*range(1, x.rank - axis)) if parameter.rank == 1 else values


def _with_output_encoding(builder: GraphBuilder, real: Tensor, encoding: Encoding) -> Tensor:
    node = builder.producer(real)
    if node and isinstance(node.op, ops.Transpose | ops.Reshape):
        return builder.add(node.op, _with_output_encoding(builder, node.inputs[0], encoding), *node.inputs[1:])
    if node and any(x.quantization for x in node.inputs) and node.op.can_encode(real, encoding):
        return builder.add(node.op, *node.inputs, encoding=encoding)
    return builder.convert(real, encoding)


def as_quantized(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Treats 8-bit integers as a quantised tensor, for an operation that gives the same integers at any scale.

    It uses the parameters that they came with, if there are any, so that the two reinterpretations cancel.
    """
    if x.dtype not in (ElementType.INT8, ElementType.UINT8):
        return x
    node = builder.producer(x)
    known = node.inputs[0].quantization if node and isinstance(node.op, ops.Reinterpret) else None
    return builder.reinterpret(x, Encoding(x.dtype, known if known and known.is_per_tensor else Quantization.of(1)))


def as_integers(builder: GraphBuilder, result: Tensor, real: Tensor) -> Tensor:
    """Turns the result of an operation on `real`, which `as_quantized` gave, into plain integers again."""
    if not real.quantization:
        return result
    return builder.reinterpret(_with_output_encoding(builder, result, real.encoding), Encoding(real.dtype))
