"""The node kinds of an XNNPACK payload, as our operations. Numbers in calls are slots in the node's table."""

from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from inferd.formats.composites.accumulating import with_accumulator_scale
from inferd.formats.flatbuffer import Table
from inferd.formats.pte.xnn_values import XnnValue
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.graph.shapes import require

_NO_VALUE = 0xFFFFFFFF
_TRANSPOSED_WEIGHTS = _TRANSPOSED_RIGHT = 0x1
_TRANSPOSED_LEFT = 0x2
_SAME_PADDING = _LEGACY_SAMPLING = 0x4
_ALIGN_CORNERS = _FLOAT32_WEIGHTS = 0x8
_KEEP_DIMS = 0x40
_FLOAT32_BIAS = 0x80


class NodeReader:
    """One XNNPACK node, as its lowering sees it. It writes the node's results into the delegate's table of tensors."""

    def __init__(
        self, builder: GraphBuilder, node: Table, values: Mapping[int, XnnValue], tensors: dict[int, Tensor]
    ) -> None:
        self.builder = builder
        self._values = values
        self._tensors = tensors
        self.kind, self.table = node.union(0, "an XNNPACK node")
        bounds = node.table(3)
        self.bounds = (bounds.real(0), bounds.real(1)) if bounds else ops.UNBOUNDED

    def value(self, slot: int) -> XnnValue:
        if (value := self._values.get(self.table.integer(slot))) is None:
            raise ModelError(f"corrupt file: there is no XNNPACK value {self.table.integer(slot)}")
        return value

    def input(self, slot: int, dynamic_axes: int | None = None) -> Tensor:
        """A dynamically quantised value is read as the floats that it was made of, if the node can quantise them."""
        value = self.value(slot)
        if value.dynamic_axes not in (None, dynamic_axes):
            raise UnsupportedError(
                f"XNNPACK node kind {self.kind} on an input quantised over {value.dynamic_axes} axes"
            )
        if value.id not in self._tensors:
            raise ModelError(f"corrupt file: XNNPACK value {value.id} is read before it is written")
        return self._tensors[value.id]

    def pair(self, slot: int) -> ops.Pair:
        return self.table.integer(slot), self.table.integer(slot + 1)

    def flags(self, slot: int, known: int) -> int:
        if unknown := self.table.integer(slot) & ~known:
            raise UnsupportedError(f"flags {unknown:#x} on XNNPACK node kind {self.kind}")
        return self.table.integer(slot)

    def window(self, flags: int) -> ops.Window:
        """Convolutions and pools keep their padding, kernel, strides and dilations in the same slots."""
        top, right, bottom, left = map(self.table.integer, range(4))
        fit = ops.Fit.SAME if flags & _SAME_PADDING else ops.Fit.FLOOR
        return ops.Window(self.pair(6), self.pair(8), ((top, bottom), (left, right)), fit)

    def emit(self, slot: int, op: ops.Operation, *inputs: Tensor) -> None:
        encoding = self.value(slot).encoding
        stores_directly = encoding.quantization and not op.moves_data
        self.set(slot, self.builder.add(op, *inputs, encoding=encoding if stores_directly else None))

    def set(self, slot: int, tensor: Tensor) -> None:
        value = self.value(slot)
        self._tensors[value.id] = tensor if value.dynamic_axes else self.builder.convert(tensor, value.encoding)

    def emit_weighted(self, first: int, op: ops.Weighted, weights: Tensor) -> None:
        """The input, the weights, the bias and the output are in four slots from `first` on."""
        x = self.input(first, dynamic_axes=weights.rank - 1)
        bias = [self.input(first + 2)] if self.table.integer(first + 2) != _NO_VALUE else []
        if bias and bias[0].dtype is ElementType.INT32 and bias[0].is_constant:
            bias = [with_accumulator_scale(self.builder, bias[0], x.encoding, weights)]
        op = msgspec.structs.replace(op, activation=self.bounds, quantize_input=bool(self.value(first).dynamic_axes))
        self.emit(first + 3, op, x, weights, *bias)


def _copy(node: NodeReader) -> None:
    node.set(1, node.input(0))


def _unary(function: UnaryFunction, node: NodeReader) -> None:
    node.emit(1, ops.Unary(function), node.input(0))


def _unary_with_alpha(function: UnaryFunction, node: NodeReader) -> None:
    node.emit(2, ops.Unary(function, node.table.real(0)), node.input(1))


def _binary(function: BinaryFunction, node: NodeReader) -> None:
    # Half-precision models keep some constants in float32.
    encoding = node.value(2).encoding
    operands = (
        node.builder.convert(x, encoding) if encoding.dtype.is_half else x for x in (node.input(0), node.input(1))
    )
    node.emit(2, ops.Binary(function, activation=node.bounds), *operands)


def _clamp(node: NodeReader) -> None:
    node.emit(1, ops.Clamp(node.bounds), node.input(0))


def _softmax(node: NodeReader) -> None:
    node.emit(1, ops.Softmax(node.input(0).rank - 1), node.input(0))


def _fully_connected(node: NodeReader) -> None:
    transposed = node.flags(4, _TRANSPOSED_WEIGHTS | _FLOAT32_WEIGHTS | _FLOAT32_BIAS) & _TRANSPOSED_WEIGHTS
    weights = node.builder.transpose(node.input(1), (1, 0)) if transposed else node.input(1)
    node.emit_weighted(0, ops.FullyConnected(), weights)


def _matmul(node: NodeReader) -> None:
    flags = node.flags(3, _TRANSPOSED_LEFT | _TRANSPOSED_RIGHT)
    operands = [
        node.builder.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if flags & flag else x
        for x, flag in ((node.input(0), _TRANSPOSED_LEFT), (node.input(1), _TRANSPOSED_RIGHT))
    ]
    node.emit(2, ops.Matmul(), *operands)


def _convolution(node: NodeReader, is_depthwise: bool = False, is_transposed: bool = False) -> None:
    window = node.window(node.flags(19, _SAME_PADDING | _FLOAT32_WEIGHTS | _FLOAT32_BIAS))
    groups = node.table.integer(12)
    weights = node.builder.transpose(node.input(16), (3, 1, 2, 0)) if is_depthwise else node.input(16)
    require(weights.shape[1:3] == node.pair(4), f"weights of {weights} are given a kernel of {node.pair(4)}")
    op = ops.ConvTranspose(window, groups, node.pair(13)) if is_transposed else ops.Conv(window, groups)
    node.emit_weighted(15, op, weights)


def _pool(kind: type[ops.Pool], node: NodeReader) -> None:
    window = node.window(node.flags(12, _SAME_PADDING | _KEEP_DIMS))
    if kind is ops.AveragePool:
        window = msgspec.structs.replace(window, dilations=(1, 1))  # the exporter writes 0
    node.emit(11, kind(node.pair(4), window, activation=node.bounds), node.input(10))


def _global_average_pool(node: NodeReader) -> None:
    x = node.input(0)
    keep_dims = bool(node.flags(2, _KEEP_DIMS))
    mean = ops.Reduce(ops.Reduction.MEAN, (x.rank - 3, x.rank - 2), keep_dims)
    if node.bounds == ops.UNBOUNDED:
        node.emit(1, mean, x)
    else:
        node.emit(1, ops.Clamp(node.bounds), node.builder.add(mean, x))


def _arg_max_pool(node: NodeReader) -> None:
    """Windows do not overlap, and an index counts down the columns of its window."""
    if node.flags(9, _SAME_PADDING | _KEEP_DIMS) & _SAME_PADDING or any(map(node.table.integer, range(4))):
        raise UnsupportedError("XNNPACK ArgMaxPooling2d with padding")
    builder = node.builder
    x = node.input(6)
    kernel = node.pair(4)
    values = builder.add(ops.MaxPool(kernel, ops.Window(strides=kernel)), x)
    batch, rows, columns, channels = builder.sizes(values)
    x = builder.slice(x, 1, 0, builder.product([rows, kernel[0]]))
    x = builder.slice(x, 2, 0, builder.product([columns, kernel[1]]))
    windows = builder.reshape(x, [batch, rows, kernel[0], columns, kernel[1], channels])
    windows = builder.transpose(windows, (0, 1, 3, 5, 4, 2))
    windows = builder.reshape(windows, [batch, rows, columns, channels, kernel[0] * kernel[1]])
    node.set(7, values)
    node.set(8, builder.convert(builder.add(ops.ArgReduce(ops.Reduction.MAX, 4), windows), ElementType.INT32))


def _resize(node: NodeReader) -> None:
    flags = node.flags(4, _ALIGN_CORNERS | _LEGACY_SAMPLING)
    without_alignment = {0: ops.Sampling.HALF_PIXEL, _LEGACY_SAMPLING: ops.Sampling.ASYMMETRIC}
    sampling = without_alignment.get(flags, ops.Sampling.ALIGN_CORNERS)
    node.emit(3, ops.Resize(ops.Interpolation.LINEAR, sampling), node.input(2), node.builder.pack(node.pair(0)))


def _transpose(node: NodeReader) -> None:
    node.set(3, node.builder.transpose(node.input(2), node.table.integers(1, "I")))


def _reshape(node: NodeReader) -> None:
    node.set(3, node.builder.reshape(node.input(2), [size or -1 for size in node.table.integers(1, "I")]))


def _pad(node: NodeReader) -> None:
    amounts = node.builder.pack(node.table.integers(0, "I") + node.table.integers(1, "I"))
    node.emit(4, ops.Pad(node.table.real(2)), node.input(3), amounts)


def _slice(node: NodeReader) -> None:
    builder = node.builder
    starts = node.table.integers(1, "I")
    sizes = node.table.integers(2, "I")
    require(len(starts) == len(sizes), "a slice has offsets and sizes of different ranks")
    stops = builder.pack([start + size for start, size in zip(starts, sizes, strict=True)])
    op = ops.Slice(tuple(range(len(sizes))), (1,) * len(sizes))
    # Our slices clamp and XNNPACK's fail, so the reshape is there to reject an input that is too small.
    node.set(4, builder.reshape(builder.add(op, node.input(3), builder.pack(starts), stops), sizes))


def _concatenate(count: int, node: NodeReader) -> None:
    parts = (node.builder.convert(node.input(slot), node.value(5).encoding) for slot in (1, 2, 3, 4, 7)[:count])
    node.emit(5, ops.Concat(node.table.integer(0)), *parts)


#: The key is the tag of the node's union.
NODES: dict[int, Callable[[NodeReader], None]] = {
    1: partial(_binary, BinaryFunction.ADD),
    2: _fully_connected,
    3: _softmax,
    4: partial(_unary, UnaryFunction.SIGMOID),
    5: _transpose,
    6: _clamp,
    7: _convolution,
    8: partial(_binary, BinaryFunction.DIVIDE),
    9: _resize,
    10: _pad,
    11: partial(_pool, ops.AveragePool),
    12: partial(_binary, BinaryFunction.MINIMUM),
    13: partial(_convolution, is_depthwise=True),
    14: partial(_pool, ops.MaxPool),
    15: partial(_binary, BinaryFunction.MULTIPLY),
    16: partial(_binary, BinaryFunction.SUBTRACT),
    17: partial(_unary, UnaryFunction.FLOOR),
    18: _copy,  # Convert: the output's encoding says what to
    19: _global_average_pool,
    20: _reshape,
    21: _arg_max_pool,
    22: partial(_unary, UnaryFunction.SQRT),
    23: partial(_unary, UnaryFunction.CEIL),
    24: partial(_unary, UnaryFunction.HARD_SWISH),
    25: partial(_unary_with_alpha, UnaryFunction.LEAKY_RELU),
    26: partial(_binary, BinaryFunction.MAXIMUM),
    27: partial(_unary, UnaryFunction.NEGATE),
    28: partial(_unary, UnaryFunction.SQUARE),
    29: partial(_unary_with_alpha, UnaryFunction.ELU),
    30: partial(_unary, UnaryFunction.ABS),
    31: partial(_binary, BinaryFunction.PRELU),
    32: partial(_concatenate, 2),
    33: partial(_concatenate, 3),
    34: partial(_concatenate, 4),
    35: _slice,
    37: _matmul,
    38: partial(_concatenate, 5),
    39: partial(_convolution, is_transposed=True),
    40: partial(_unary, UnaryFunction.RSQRT),
    41: partial(_unary, UnaryFunction.LOG),
    42: partial(_unary, UnaryFunction.GELU),
    43: partial(_unary, UnaryFunction.TANH),
    44: partial(_unary, UnaryFunction.EXP),
    45: partial(_unary, UnaryFunction.SIN),
    46: _copy,
    47: partial(_unary, UnaryFunction.COS),
    48: partial(_unary, UnaryFunction.GELU_TANH),
}
