"""LSTMs: in floats, with quantised weights, and in integers throughout.

The integer kind is computed in float32, with the saturation and the rounding of its state that the kernel has.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inferd.formats.composites.arranging import split
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.sequences import (
    Direction,
    activated,
    bidirectional,
    in_file_layout,
    scan_over_time,
    state_of,
    time_first,
)
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import accumulator_bias, dense, signed_weights
from inferd.graph import ElementType, Encoding, GraphBuilder, OperandError, Quantization, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_REAL = ElementType.FLOAT32
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
# These are positions among one direction's inputs. The weights of the backward direction come 17 later.
_WEIGHTS = 1
_RECURRENT_WEIGHTS = 5
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_BIASES = 12
_PROJECTION = 16
_PROJECTION_BIAS = 17
_NORM_GAINS = 20

_BASIC_KERNEL = 1
_NORM_EPSILON = 1e-8
#: The integer kernel holds the sum that goes into a gate in 16 bits, 12 of them after the point.
_GATE_SCALE = 2**-12
#: The integer kernel normalises to 10 bits after the point.
_NORMALIZED = Encoding(ElementType.INT32, Quantization.of(2**-10))


def _joined(builder: GraphBuilder, parts: Sequence[Tensor]) -> Tensor:
    """Joins the gates' parts along the first axis, so that all are one product.

    Constants stay constant, and quantised.
    """
    first = parts[0]
    require(first.rank and all((x.dtype, x.shape) == (first.dtype, first.shape) for x in parts), "the gates differ")
    if not all(part.is_constant for part in parts):
        return builder.add(ops.Concat(0), *(builder.convert(part, part.real_type) for part in parts))
    quantizations = [part.quantization for part in parts if part.quantization]
    if not quantizations:
        return Tensor.constant(np.concatenate([part.value for part in parts]))
    if len(quantizations) < len(parts) or any(
        quantization.axis or quantization.block_size or quantization.zero_point.any() for quantization in quantizations
    ):
        raise UnsupportedError("weights that are not symmetric, or are quantised by column or by block")
    scales = np.concatenate(
        [np.broadcast_to(quantization.scale, first.fixed_shape[:1]) for quantization in quantizations]
    )
    return Tensor.constant(np.concatenate([part.value for part in parts]), Quantization.of(scales, axis=0))


def _clipped(x: Expr, limit: float) -> Expr:
    return x.add(ops.Clamp((-limit, limit))) if limit > 0 else x


def _quantization_of(encoding: Encoding) -> Quantization:
    if not (encoding.quantization and encoding.quantization.is_per_tensor):
        raise OperandError("a tensor of an integer LSTM lacks its scale")
    return encoding.quantization


class _Cell:
    """Lowers one direction of an LSTM. Without an input gate, what the forget gate lets go is replaced."""

    def __init__(self, node: TfliteNode, direction: Direction) -> None:
        self._node = node
        self._direction = direction
        self._offset = 17 if direction.is_backward else 0
        is_bidirectional = node.operator.name.startswith("BIDIRECTIONAL")
        self._state_position = 18
        if is_bidirectional:
            self._state_position = 37 if direction.is_backward else 35
        self._gates = [gate for gate in range(4) if gate != _INPUT or node.optional(self._offset + _WEIGHTS)]
        self._is_normalized = not is_bidirectional and node.optional(_NORM_GAINS + _FORGET) is not None
        self._is_integer = direction.x.quantization is not None
        if self._is_integer and len(node.operator.intermediates) != 5:
            raise UnsupportedError("8-bit gates")
        self._recurrent = self._of_all_gates(self._offset + _RECURRENT_WEIGHTS)
        self._width = node.builder.size(node.input(self._offset + _WEIGHTS + _OUTPUT), 0)

    def run(self) -> Tensor:
        node = self._node
        builder = self._node.builder
        position = self._state_position
        rows = self._projected_input()
        batch = builder.size(rows, 1)
        outputs = builder.size(self._recurrent, 1) if self._recurrent.rank > 1 else self._width
        cell = builder.convert(state_of(node, position + 1, batch, self._width), _REAL)
        start = [state_of(node, position, batch, outputs), cell]
        hidden, cell, sequence = scan_over_time(builder, start, rows, self._iteration, self._direction.is_backward)
        node.update(position, hidden)
        node.update(position + 1, cell)
        return sequence

    def _weights(self, position: int) -> Tensor:
        weights = self._node.input(position)
        return weights if self._is_integer else signed_weights(weights)

    def _of_all_gates(self, first: int) -> Tensor:
        return _joined(self._node.builder, [self._weights(first + gate) for gate in self._gates])

    def _intermediate(self, index: int) -> Encoding:
        """Returns the encoding of a gate before it is normalised, or at 4 that of the output before it is projected."""
        return self._node.scope.subgraph.tensors[self._node.operator.intermediates[index]].scaled

    def _projected_input(self) -> Tensor:
        """Returns the input's contribution to every gate, for all time steps at once."""
        node = self._node
        builder = self._node.builder
        is_backward, x, auxiliary = self._direction
        biases = [node.input(self._offset + _BIASES + gate) for gate in self._gates]
        bias = None if self._is_normalized else _joined(builder, biases)
        rows = Expr(builder, dense(builder, x, self._of_all_gates(self._offset + _WEIGHTS), bias))
        if auxiliary:
            rows += dense(builder, auxiliary, self._of_all_gates(44 if is_backward else 40))
        if self._is_integer and not self._is_normalized:
            rows = _clipped(rows, 2**15 * _GATE_SCALE)
        return rows.tensor

    def _iteration(self, body: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        hidden, cell, row = (Expr(body, value) for value in values)
        if self._recurrent.rank == 1:  # only the diagonals
            repeated = hidden.add(ops.Concat(1), *[hidden] * (len(self._gates) - 1))
            total = row + repeated * self._recurrent
        else:
            total = row + dense(body, hidden.tensor, self._recurrent)
        sums = dict(zip(self._gates, split(body, total.tensor, 1, [self._width] * len(self._gates)), strict=True))

        def gate(index: int, cell: Expr) -> Expr:
            before = self._before_activation(index, Expr(body, sums[index]), cell)
            return self._cell_activation(before) if index == _CELL else before.apply(UnaryFunction.SIGMOID)

        kept = gate(_FORGET, cell)
        cell = kept * cell + (gate(_INPUT, cell) if _INPUT in sums else 1 - kept) * gate(_CELL, cell)
        cell = _clipped(cell, self._cell_limit())
        output = self._output(gate(_OUTPUT, cell) * self._cell_activation(cell), hidden.tensor.encoding)
        return [output, cell.tensor, output]

    def _cell_activation(self, x: Expr) -> Expr:
        return x.apply(UnaryFunction.TANH) if self._is_integer else activated(self._node, x)

    def _cell_limit(self) -> float:
        clip = self._node.options.real("cell_clip")
        if not self._is_integer:
            return clip
        limit = 2**15 * float(_quantization_of(self._node.input(self._state_position + 1).encoding).scale)
        return min(clip, limit) if clip > 0 else limit

    def _before_activation(self, gate: int, total: Expr, cell: Expr) -> Expr:
        node = self._node
        if gate in _PEEPHOLES and node.optional(self._offset + _PEEPHOLES[gate]):
            total += cell * self._weights(self._offset + _PEEPHOLES[gate])
        if self._is_normalized:
            gain = node.input(_NORM_GAINS + gate)
            bias = node.input(_BIASES + gate)
            if self._is_integer:
                total = _clipped(total, 2**15 * float(_quantization_of(self._intermediate(gate)).scale))
            normalized = total.add(ops.LayerNorm(1, _NORM_EPSILON), scalar(1, _REAL), scalar(0, _REAL))
            total = normalized * gain + accumulator_bias(total.builder, bias, _NORMALIZED, gain)
        return _clipped(total, 2**15 * _GATE_SCALE) if self._is_integer else total

    def _output(self, x: Expr, encoding: Encoding) -> Tensor:
        node = self._node
        body = x.builder
        clip = self._node.options.real("proj_clip")
        projection, bias = (node.optional(self._offset + position) for position in (_PROJECTION, _PROJECTION_BIAS))
        if not self._is_integer:
            return (
                _clipped(Expr(body, dense(body, x.tensor, projection, bias)), clip).tensor if projection else x.tensor
            )
        quantization = _quantization_of(self._intermediate(4))
        if not projection:
            return body.reinterpret(body.convert(x.tensor, Encoding(encoding.dtype, quantization)), encoding)
        # On this path the kernel negates the zero point, and clips the stored integers.
        negated = replace(quantization, zero_point=np.minimum(-quantization.zero_point, 127))
        stored = body.convert(x.tensor, Encoding(ElementType.INT8, negated))
        result = Expr(body, dense(body, stored, projection, bias))
        quantization = _quantization_of(encoding)
        stored_clip = int(min(clip / float(quantization.scale), 127)) if clip > 0 else 0
        if stored_clip:
            low, high = quantization.dequantize(np.array([-stored_clip, stored_clip])).tolist()
            result = result.add(ops.Clamp((low, high)))
        return body.convert(result.tensor, encoding)


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(node: TfliteNode) -> Tensor | list[Tensor]:
    if kernel := node.options.get("kernel_type", 0):
        if kernel != _BASIC_KERNEL:
            raise UnsupportedError(f"kernel type {kernel}")
        return _basic_lstm(node)
    return in_file_layout(node, _Cell(node, Direction(False, time_first(node, 0), None)).run())


@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(node: TfliteNode) -> list[Tensor]:
    return bidirectional(node, 39, 41, lambda direction: _Cell(node, direction).run())


def _basic_lstm(node: TfliteNode) -> list[Tensor]:
    """Lowers the kernel with one matrix for input and state together.

    Its scales are fixed, and the file repeats them.
    """
    builder = node.builder
    require(node.input(0).rank == node.input(4).rank == 2, "input and state must have rank 2")
    both = builder.add(ops.Concat(1), node.input(0), builder.reinterpret(node.input(1), node.input(0).encoding))
    sums = Expr(builder, dense(builder, both, node.input(2), node.input(3)))
    if both.quantization:
        sums = _clipped(sums, 2**15 * _GATE_SCALE)
    parts = split(builder, sums.tensor, 1, [builder.size(node.input(4), 1)] * 4)
    input_gate, candidate, forget_gate, output_gate = (Expr(builder, part) for part in parts)
    cell = input_gate.apply(UnaryFunction.SIGMOID) * candidate.apply(UnaryFunction.TANH)
    cell += forget_gate.apply(UnaryFunction.SIGMOID) * node.input(4)
    hidden = output_gate.apply(UnaryFunction.SIGMOID) * cell.apply(UnaryFunction.TANH)
    node.update(1, hidden.tensor)
    node.update(4, cell.tensor)
    return [hidden.tensor, cell.tensor, both, sums.tensor]
