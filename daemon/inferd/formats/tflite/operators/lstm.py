"""LSTMs: in floats, with quantised weights, and in integers throughout.

The integer kind is computed in float32, with the saturation and the rounding of its state that the kernel has.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inferd.formats.composites.arranging import split
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.operators.sequences import (
    Direction,
    activated,
    as_given,
    both_ways,
    recur,
    state_of,
    time_first,
)
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import accumulated, dense, signed_weights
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
    grids = [part.quantization for part in parts if part.quantization]
    if not grids:
        return Tensor.constant(np.concatenate([part.value for part in parts]))
    if len(grids) < len(parts) or any(grid.axis or grid.block_size or grid.zero_point.any() for grid in grids):
        raise UnsupportedError("weights that are not symmetric, or are quantised by column or by block")
    scales = np.concatenate([np.broadcast_to(grid.scale, first.fixed_shape[:1]) for grid in grids])
    return Tensor.constant(np.concatenate([part.value for part in parts]), Quantization.of(scales, axis=0))


def _within(x: Expr, limit: float) -> Expr:
    return x.add(ops.Clamp((-limit, limit))) if limit > 0 else x


def _grid(encoding: Encoding) -> Quantization:
    if not (encoding.quantization and encoding.quantization.is_per_tensor):
        raise OperandError("a tensor of an integer LSTM lacks its scale")
    return encoding.quantization


class _Cell:
    """Lowers one direction of an LSTM. Without an input gate, what the forget gate lets go is replaced."""

    def __init__(self, call: Call, direction: Direction) -> None:
        self._call = call
        self._direction = direction
        self._offset = 17 if direction.is_backward else 0
        is_two_way = call.operator.name.startswith("BIDIRECTIONAL")
        self._state_position = 18
        if is_two_way:
            self._state_position = 37 if direction.is_backward else 35
        self._gates = [gate for gate in range(4) if gate != _INPUT or call.optional(self._offset + _WEIGHTS)]
        self._is_normalized = not is_two_way and call.optional(_NORM_GAINS + _FORGET) is not None
        self._is_integer = direction.x.quantization is not None
        if self._is_integer and len(call.operator.intermediates) != 5:
            raise UnsupportedError("8-bit gates")
        self._recurrent = self._of_all_gates(self._offset + _RECURRENT_WEIGHTS)
        self._width = call.builder.size(call.input(self._offset + _WEIGHTS + _OUTPUT), 0)

    def run(self) -> Tensor:
        call = self._call
        builder = self._call.builder
        position = self._state_position
        rows = self._projected_input()
        batch = builder.size(rows, 1)
        outputs = builder.size(self._recurrent, 1) if self._recurrent.rank > 1 else self._width
        cell = builder.convert(state_of(call, position + 1, batch, self._width), _REAL)
        start = [state_of(call, position, batch, outputs), cell]
        hidden, cell, sequence = recur(builder, start, rows, self._turn, self._direction.is_backward)
        call.update(position, hidden)
        call.update(position + 1, cell)
        return sequence

    def _weights(self, position: int) -> Tensor:
        weights = self._call.input(position)
        return weights if self._is_integer else signed_weights(weights)

    def _of_all_gates(self, first: int) -> Tensor:
        return _joined(self._call.builder, [self._weights(first + gate) for gate in self._gates])

    def _intermediate(self, index: int) -> Encoding:
        """Returns the encoding of a gate before it is normalised, or at 4 that of the output before it is projected."""
        return self._call.scope.subgraph.tensors[self._call.operator.intermediates[index]].scaled

    def _projected_input(self) -> Tensor:
        """Returns the input's contribution to every gate, for all time steps at once."""
        call = self._call
        builder = self._call.builder
        is_backward, x, auxiliary = self._direction
        biases = [call.input(self._offset + _BIASES + gate) for gate in self._gates]
        bias = None if self._is_normalized else _joined(builder, biases)
        rows = Expr(builder, dense(builder, x, self._of_all_gates(self._offset + _WEIGHTS), bias))
        if auxiliary:
            rows += dense(builder, auxiliary, self._of_all_gates(44 if is_backward else 40))
        if self._is_integer and not self._is_normalized:
            rows = _within(rows, 2**15 * _GATE_SCALE)
        return rows.tensor

    def _turn(self, body: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        hidden, cell, row = (Expr(body, value) for value in values)
        if self._recurrent.rank == 1:  # only the diagonals
            repeated = hidden.add(ops.Concat(1), *[hidden] * (len(self._gates) - 1))
            total = row + repeated * self._recurrent
        else:
            total = row + dense(body, hidden.tensor, self._recurrent)
        sums = dict(zip(self._gates, split(body, total.tensor, 1, [self._width] * len(self._gates)), strict=True))

        def gate(index: int, cell: Expr) -> Expr:
            before = self._before_activation(index, Expr(body, sums[index]), cell)
            return self._squashed(before) if index == _CELL else before.apply(UnaryFunction.SIGMOID)

        kept = gate(_FORGET, cell)
        cell = kept * cell + (gate(_INPUT, cell) if _INPUT in sums else 1 - kept) * gate(_CELL, cell)
        cell = _within(cell, self._cell_limit())
        output = self._output(gate(_OUTPUT, cell) * self._squashed(cell), hidden.tensor.encoding)
        return [output, cell.tensor, output]

    def _squashed(self, x: Expr) -> Expr:
        return x.apply(UnaryFunction.TANH) if self._is_integer else activated(self._call, x)

    def _cell_limit(self) -> float:
        clip = self._call.options.real("cell_clip")
        if not self._is_integer:
            return clip
        limit = 2**15 * float(_grid(self._call.input(self._state_position + 1).encoding).scale)
        return min(clip, limit) if clip > 0 else limit

    def _before_activation(self, gate: int, total: Expr, cell: Expr) -> Expr:
        call = self._call
        if gate in _PEEPHOLES and call.optional(self._offset + _PEEPHOLES[gate]):
            total += cell * self._weights(self._offset + _PEEPHOLES[gate])
        if self._is_normalized:
            gain = call.input(_NORM_GAINS + gate)
            bias = call.input(_BIASES + gate)
            if self._is_integer:
                total = _within(total, 2**15 * float(_grid(self._intermediate(gate)).scale))
            normalized = total.add(ops.LayerNorm(1, _NORM_EPSILON), scalar(1, _REAL), scalar(0, _REAL))
            total = normalized * gain + accumulated(total.builder, bias, _NORMALIZED, gain)
        return _within(total, 2**15 * _GATE_SCALE) if self._is_integer else total

    def _output(self, x: Expr, encoding: Encoding) -> Tensor:
        call = self._call
        body = x.builder
        clip = self._call.options.real("proj_clip")
        projection, bias = (call.optional(self._offset + position) for position in (_PROJECTION, _PROJECTION_BIAS))
        if not self._is_integer:
            return _within(Expr(body, dense(body, x.tensor, projection, bias)), clip).tensor if projection else x.tensor
        grid = _grid(self._intermediate(4))
        if not projection:
            return body.reinterpret(body.convert(x.tensor, Encoding(encoding.dtype, grid)), encoding)
        # On this path the kernel negates the zero point, and clips the stored integers.
        negated = replace(grid, zero_point=np.minimum(-grid.zero_point, 127))
        stored = body.convert(x.tensor, Encoding(ElementType.INT8, negated))
        result = Expr(body, dense(body, stored, projection, bias))
        grid = _grid(encoding)
        stored_clip = int(min(clip / float(grid.scale), 127)) if clip > 0 else 0
        if stored_clip:
            low, high = grid.dequantize(np.array([-stored_clip, stored_clip])).tolist()
            result = result.add(ops.Clamp((low, high)))
        return body.convert(result.tensor, encoding)


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(call: Call) -> Tensor | list[Tensor]:
    if kernel := call.options.get("kernel_type", 0):
        if kernel != _BASIC_KERNEL:
            raise UnsupportedError(f"kernel type {kernel}")
        return _basic_lstm(call)
    return as_given(call, _Cell(call, Direction(False, time_first(call, 0), None)).run())


@operator("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(call: Call) -> list[Tensor]:
    return both_ways(call, 39, 41, lambda direction: _Cell(call, direction).run())


def _basic_lstm(call: Call) -> list[Tensor]:
    """Lowers the kernel with one matrix for input and state together.

    Its scales are fixed, and the file repeats them.
    """
    builder = call.builder
    require(call.input(0).rank == call.input(4).rank == 2, "input and state must have rank 2")
    both = builder.add(ops.Concat(1), call.input(0), builder.reinterpret(call.input(1), call.input(0).encoding))
    sums = Expr(builder, dense(builder, both, call.input(2), call.input(3)))
    if both.quantization:
        sums = _within(sums, 2**15 * _GATE_SCALE)
    parts = split(builder, sums.tensor, 1, [builder.size(call.input(4), 1)] * 4)
    input_gate, candidate, forget_gate, output_gate = (Expr(builder, part) for part in parts)
    cell = input_gate.apply(UnaryFunction.SIGMOID) * candidate.apply(UnaryFunction.TANH)
    cell += forget_gate.apply(UnaryFunction.SIGMOID) * call.input(4)
    hidden = output_gate.apply(UnaryFunction.SIGMOID) * cell.apply(UnaryFunction.TANH)
    call.update(1, hidden.tensor)
    call.update(4, cell.tensor)
    return [hidden.tensor, cell.tensor, both, sums.tensor]
