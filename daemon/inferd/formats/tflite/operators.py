"""Builtin operators, as our operations. Numbers in calls are slots in the operator's options table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from inferd.formats.common import with_accumulator_scale
from inferd.formats.flatbuffer import Table, item
from inferd.graph import Encoding, GraphBuilder, Tensor, ops
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

_ACTIVATIONS = {0: ops.UNBOUNDED, 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_FITS = (ops.Fit.SAME, ops.Fit.FLOOR)


@dataclass(frozen=True)
class Call:
    builder: GraphBuilder
    #: None for an optional one that is left out.
    inputs: Sequence[Tensor | None]
    #: Of the output.
    encoding: Encoding
    options: Table | None

    def input(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise ModelError(f"corrupt file: an operator lacks its input {position}")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def option(self, slot: int, code: str = "i", default: int = 0) -> int:
        return self.options.integer(slot, code, default) if self.options else default

    def activation(self, slot: int) -> ops.Bounds:
        if (code := self.option(slot, "b")) not in _ACTIVATIONS:
            raise UnsupportedError(f"fused activation {code}")
        return _ACTIVATIONS[code]

    def window(self, dilations: ops.Pair = (1, 1)) -> ops.Window:
        """The options of convolutions and pools all start with the padding and the strides, width first."""
        return ops.Window((self.option(2), self.option(1)), dilations, fit=item(_FITS, self.option(0, "b"), "padding"))

    def emit(self, op: ops.Operation, *inputs: Tensor) -> Tensor:
        return self.builder.add(op, *inputs, encoding=self.encoding)

    def emit_weighted(self, op: ops.Weighted, x: Tensor, weights: Tensor) -> Tensor:
        """Float input on quantised weights is dynamic-range quantisation, which we compute in float."""
        bias = self.optional(2)
        return self.emit(op, x, weights, *([with_accumulator_scale(bias, x, weights)] if bias else []))


def _conv(call: Call) -> Tensor:
    x, weights = call.input(0), call.input(1)
    require(x.rank == weights.rank == 4 and weights.shape[3], "input and weights must have rank 4")
    groups = (x.shape[3] or 0) // weights.fixed_shape[3] or 1
    window = call.window((call.option(5, default=1), call.option(4, default=1)))
    return call.emit_weighted(ops.Conv(window, groups, activation=call.activation(3)), x, weights)


def _depthwise_conv(call: Call) -> Tensor:
    x, weights = call.input(0), call.builder.transpose(call.input(1), (3, 1, 2, 0))
    require(x.rank == 4 and x.shape[3], "the input must have rank 4 and a fixed number of channels")
    window = call.window((call.option(6, default=1), call.option(5, default=1)))
    return call.emit_weighted(ops.Conv(window, x.shape[3] or 0, activation=call.activation(4)), x, weights)


def _fully_connected(call: Call) -> Tensor:
    if call.option(1, "b"):
        raise UnsupportedError("shuffled weights")
    x, weights = call.input(0), call.input(1)
    if not call.option(2, "B") and (x.rank != 2 or x.shape[1:] != weights.shape[1:]):
        x = call.builder.reshape(x, [-1, call.builder.size(weights, -1)])
    return call.emit_weighted(ops.FullyConnected(activation=call.activation(0)), x, weights)


def _pool(kind: type[ops.Pool], call: Call) -> Tensor:
    op = kind((call.option(4), call.option(3)), call.window(), activation=call.activation(5))
    return call.emit(op, call.input(0))


def _binary(function: BinaryFunction, call: Call) -> Tensor:
    if call.activation(0) != ops.UNBOUNDED and not call.input(0).real_type.is_float:
        raise UnsupportedError("a fused activation on integers")
    return call.emit(ops.Binary(function, activation=call.activation(0)), call.input(0), call.input(1))


def _elementwise(op: ops.Operation, call: Call) -> Tensor:
    return call.emit(op, call.input(0))


def _convert(call: Call) -> Tensor:
    return call.builder.convert(call.input(0), call.encoding)


def _reshape(call: Call) -> Tensor:
    shape = call.optional(1)
    if not shape or shape.rank != 1:
        sizes = call.options.integers(0) if call.options else ()
        shape = call.builder.pack(() if sizes == (0,) else sizes)  # old converters write a scalar's shape so
    return call.builder.reinterpret(call.builder.add(ops.Reshape(), call.input(0), shape), call.encoding)


def _concatenate(call: Call) -> Tensor:
    if call.activation(1) != ops.UNBOUNDED:
        raise UnsupportedError("a fused activation")
    parts = (call.builder.convert(call.input(position), call.encoding) for position in range(len(call.inputs)))
    return call.emit(ops.Concat(positive_axis(call.option(0), call.input(0).rank)), *parts)


def _softmax(call: Call) -> Tensor:
    x, beta = call.input(0), call.options.real(0) if call.options else 0.0
    if beta != 1:
        x = call.builder.binary(BinaryFunction.MULTIPLY, x, beta)
    return call.emit(ops.Softmax(x.rank - 1), x)


OPERATORS: dict[str, Callable[[Call], Tensor]] = {
    "ADD": partial(_binary, BinaryFunction.ADD),
    "AVERAGE_POOL_2D": partial(_pool, ops.AveragePool),
    "CONCATENATION": _concatenate,
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "DEQUANTIZE": _convert,
    "FULLY_CONNECTED": _fully_connected,
    "LOGISTIC": partial(_elementwise, ops.Unary(UnaryFunction.SIGMOID)),
    "MAX_POOL_2D": partial(_pool, ops.MaxPool),
    "MUL": partial(_binary, BinaryFunction.MULTIPLY),
    "QUANTIZE": _convert,
    "RELU": partial(_elementwise, ops.Clamp(_ACTIVATIONS[1])),
    "RELU6": partial(_elementwise, ops.Clamp(_ACTIVATIONS[3])),
    "RESHAPE": _reshape,
    "SOFTMAX": _softmax,
    "SUB": partial(_binary, BinaryFunction.SUBTRACT),
    "TANH": partial(_elementwise, ops.Unary(UnaryFunction.TANH)),
}
