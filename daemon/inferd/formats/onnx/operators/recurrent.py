"""Recurrent layers. The inputs of all time steps are projected at once, and one scan then runs every direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from inferd.formats.composites.arranging import full, iota, move_axis, reverse, reverse_sequences, stack
from inferd.formats.composites.control import scan
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.named_activations import Activation, named_activation
from inferd.formats.onnx.operators.quantizing import dynamic_quantize
from inferd.formats.onnx.quantization import QuantParams
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import compatible, require

#: Each `direction` has a flag for each of its passes, which says whether that runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Direction:
    """The weights and settings of one direction of a layer. Weights are [gates * width, inputs]."""

    width: int
    weights: Tensor
    recurrence: Tensor
    input_bias: Tensor
    recurrent_bias: Tensor
    activations: Sequence[Activation]
    clip: float | None
    quantizes: bool

    def project(self, x: Expr, weights: Tensor, bias: Tensor | None = None) -> Expr:
        if not self.quantizes:
            return x.add(ops.FullyConnected(), weights, *filter(None, [bias]))
        quantized, scale, zero_point = dynamic_quantize(x)
        result = (quantized - zero_point).add(ops.FullyConnected(), weights) * scale
        return result + bias if bias else result

    def gates(self, x: Expr, first: int, count: int = 1, axis: int = -1) -> Expr:
        return Expr(x.builder, x.builder.slice(x.tensor, axis, first * self.width, (first + count) * self.width))

    def activate(self, which: int, x: Expr) -> Expr:
        return self.activations[which](x if self.clip is None else x.add(ops.Clamp((-self.clip, self.clip))))

    def bias(self, builder: GraphBuilder) -> Tensor:
        if self.input_bias.is_constant:
            return Tensor.constant(self.input_bias.value + self.recurrent_bias.value)
        return (Expr(builder, self.input_bias) + self.recurrent_bias).tensor


#: A cell takes a direction's index, its projected input at one time step, and its states, and returns the next states.
_Cell = Callable[[int, Expr, Sequence[Expr]], Sequence[Expr]]


def _widened(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Converts half precision to float32. A constant of any size stays one, so that a loop's body has it as its own."""
    if not x.dtype.is_half:
        return x
    return Tensor.constant(x.value.astype(np.float32)) if x.is_constant else builder.convert(x, ElementType.FLOAT32)


def _row(builder: GraphBuilder, x: Tensor, index: int) -> Tensor:
    return builder.squeeze(builder.slice(_widened(builder, x), 0, index, index + 1), [0])


def _backwards(node: OnnxNode) -> Sequence[bool]:
    return node.one_of("direction", "forward", _DIRECTIONS)


def _read_directions(node: OnnxNode, gates: int, defaults: Sequence[str], quantizes: bool = False) -> list[_Direction]:
    builder = node.builder
    count = len(_backwards(node))
    require(all(node.input(position).rank == 3 for position in range(3)), "the input and the weights must have rank 3")
    if not (node.input(1).is_fixed and node.input(2).is_fixed):
        raise UnsupportedError("weights that have a free dimension")
    require(node.input(1).shape[0] == node.input(2).shape[0] == count, "it needs weights for each direction")
    names = node.texts("activations", ()) or [*defaults] * count
    # The default of RNN lists two, also for one direction.
    require(
        len(names) == len(defaults) * count or (gates, len(names)) == (1, 2), "it has the wrong number of activations"
    )
    alphas = iter(node.reals("activation_alpha", ()))
    betas = iter(node.reals("activation_beta", ()))
    activations = [named_activation(name, alphas, betas) for name in names]
    clip = node.real("clip") if node.has("clip") else None

    def matrix(position: int, index: int) -> Tensor:
        stored = _row(builder, node.input(position), index)
        if not quantizes:
            return stored
        scale, zero_point = (_row(builder, node.input(2 * position + offset), index) for offset in (6, 7))
        return QuantParams(builder, scale, zero_point, axis=0).dequantize(builder.transpose(stored, (1, 0)))

    def direction(index: int) -> _Direction:
        weights = matrix(1, index)
        recurrence = matrix(2, index)
        rows, width = recurrence.fixed_shape
        require(node.integer("hidden_size", width) == width, "hidden_size is not that of the weights")
        require(rows == gates * width == weights.shape[0], f"the weights must have {gates * width} rows")
        bias = node.optional(3) or Tensor.constant(np.zeros((count, 2 * rows), node.input(0).dtype.numpy))
        require(compatible(bias.shape, (count, 2 * rows)), f"the bias must have {2 * rows} values for each direction")
        halves = builder.reshape(_row(builder, bias, index), [2, rows])
        own = activations[index * len(defaults) :]
        return _Direction(
            width, weights, recurrence, _row(builder, halves, 0), _row(builder, halves, 1), own, clip, quantizes
        )

    return [*map(direction, range(count))]


def _run(
    node: OnnxNode, directions: Sequence[_Direction], biases: Sequence[Tensor], states: int, cell: _Cell
) -> Results:
    builder = node.builder
    backwards = _backwards(node)
    lengths = node.optional(4)
    dtype = node.input(0).dtype
    is_batch_first = node.flag("layout")

    def swapped(x: Tensor) -> Tensor:
        return move_axis(builder, x, 0, 1) if is_batch_first else x

    def in_order(x: Tensor, index: int) -> Tensor:
        if not backwards[index]:
            return x
        return reverse_sequences(builder, x, lengths, 1, 0) if lengths else reverse(builder, x, [0])

    x = _widened(builder, swapped(node.input(0)))
    time_steps, batch, _ = builder.sizes(x)
    width = directions[0].width

    def initial(index: int, state: int) -> Tensor:
        if not (given := node.optional(5 + state)):
            return full(builder, [batch, width], 0, x.dtype)
        require(given.rank == 3, "an initial state must have rank 3")
        return _row(builder, builder.reshape(swapped(given), [len(directions), batch, width]), index)

    indices = range(len(directions))
    sequences = [
        direction.project(Expr(builder, in_order(x, index)), direction.weights, biases[index]).tensor
        for index, direction in enumerate(directions)
    ]
    if lengths:
        ends = Expr(builder, lengths).to(ElementType.INT64)
        ends = ends.checked((ends >= 0) & (ends <= time_steps), "a sequence length is out of range").reshape([batch, 1])
        is_running = iota(builder, time_steps, 0, 3) < ends

    def iteration(inner: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        carried = values[: states * len(indices)]
        rows = values[states * len(indices) :]
        following: list[Tensor] = []
        for index in indices:
            old = [Expr(inner, state) for state in carried[index * states :][:states]]
            new = cell(index, Expr(inner, rows[index]), old)
            following += [(a.where(rows[-1], b) if lengths else a).tensor for a, b in zip(new, old, strict=True)]
        return [*following, *(following[::states] if node.is_output_used(0) else [])]

    carried = [initial(index, state) for index in indices for state in range(states)]
    results = scan(builder, carried, [*sequences, *([is_running.tensor] if lengths else [])], iteration)
    outputs: list[Expr | None] = [None]
    if stacks := results[len(carried) :]:
        every = Expr(builder, stack(builder, [*map(in_order, stacks, indices)], 1))
        every = every.where(is_running.unsqueeze(1), 0) if lengths else every
        outputs[0] = (every.transpose((2, 0, 1, 3)) if is_batch_first else every).to(dtype)
    for state in range(states):
        last = Expr(builder, stack(builder, results[state : len(carried) : states], 0))
        last = last.where(ends > 0, 0) if lengths else last  # as in ONNX Runtime, not the initial state
        outputs.append(Expr(builder, swapped(last.tensor)).to(dtype))
    return outputs


@operator("RNN")
def rnn(node: OnnxNode) -> Results:
    directions = _read_directions(node, 1, ["Tanh"])

    def cell(index: int, row: Expr, states: Sequence[Expr]) -> list[Expr]:
        layer = directions[index]
        return [layer.activate(0, row + layer.project(states[0], layer.recurrence))]

    return _run(node, directions, [layer.bias(node.builder) for layer in directions], 1, cell)


@operator("GRU")
def gru(node: OnnxNode) -> Results:
    """The gates are update, reset, candidate."""
    directions = _read_directions(node, 3, ["Sigmoid", "Tanh"])
    resets_last = node.flag("linear_before_reset")

    def cell(index: int, row: Expr, states: Sequence[Expr]) -> list[Expr]:
        layer = directions[index]
        (hidden,) = states
        if resets_last:
            memory = layer.project(hidden, layer.recurrence, layer.recurrent_bias)
            gates = layer.activate(0, layer.gates(row, 0, 2) + layer.gates(memory, 0, 2))
            recalled = layer.gates(gates, 1) * layer.gates(memory, 2)
        else:
            recurrence = Expr(row.builder, layer.recurrence)
            of_gates, of_candidate = (layer.gates(recurrence, *part, axis=0).tensor for part in ((0, 2), (2, 1)))
            gates = layer.activate(0, layer.gates(row, 0, 2) + layer.project(hidden, of_gates))
            recalled = layer.project(layer.gates(gates, 1) * hidden, of_candidate)
        update = layer.gates(gates, 0)
        return [(1 - update) * layer.activate(1, layer.gates(row, 2) + recalled) + update * hidden]

    biases = [layer.input_bias if resets_last else layer.bias(node.builder) for layer in directions]
    return _run(node, directions, biases, 1, cell)


def _lstm(node: OnnxNode, quantizes: bool) -> Results:
    """The gates are input, output, forget, candidate."""
    builder = node.builder
    directions = _read_directions(node, 4, ["Sigmoid", "Tanh", "Tanh"], quantizes)
    is_coupled = node.flag("input_forget")
    peepholes = []
    if given := node.optional(7):
        table = builder.reshape(given, [3 * len(directions), directions[0].width])
        peepholes = [_row(builder, table, index) for index in range(3 * len(directions))]

    def cell(index: int, row: Expr, states: Sequence[Expr]) -> list[Expr]:
        layer = directions[index]
        hidden, memory = states
        sums = row + layer.project(hidden, layer.recurrence)

        def gate(which: int, memory: Expr) -> Expr:
            own = layer.gates(sums, which)
            return layer.activate(0, own + memory * peepholes[3 * index + which] if peepholes else own)

        admit = gate(0, memory)
        forget = 1 - admit if is_coupled else gate(2, memory)
        memory = forget * memory + admit * layer.activate(1, layer.gates(sums, 3))
        return [gate(1, memory) * layer.activations[2](memory), memory]

    return _run(node, directions, [layer.bias(builder) for layer in directions], 2, cell)


@operator("LSTM")
def lstm(node: OnnxNode) -> Results:
    return _lstm(node, quantizes=False)


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamically_quantized_lstm(node: OnnxNode) -> Results:
    return _lstm(node, quantizes=True)
