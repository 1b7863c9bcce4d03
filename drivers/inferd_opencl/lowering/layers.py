"""Convolutions, fully connected layers, pools and resizing."""

import math

import numpy as np

from inferd.graph import Array, Node, Tensor, ops
from inferd_opencl.lowering.elementwise import map_unary
from inferd_opencl.lowering.encodings import output_stage
from inferd_opencl.lowering.fusion import Epilogue
from inferd_opencl.lowering.movement import gathered
from inferd_opencl.lowering.table import lowering
from inferd_opencl.lowering.tiles import Tiling
from inferd_opencl.runtime.lowered_graph import TEAM, Argument, Constant, LoweredGraph, Value, divide_up, padded

#: One work item computes so many pixels.
_PIXELS = 4
#: These widths and strides each get a depthwise program of their own.
_UNROLLED = {(3, 1), (3, 2), (5, 1), (5, 2)}

_Pairs = tuple[tuple[int, ...], ...]


def _size(image: Value) -> tuple[int, int]:
    return image.shape[2], image.shape[1]


def _geometry(x: Value, result: Value, taps: tuple[int, ...], window: ops.Window, padding: ops.Padding) -> _Pairs:
    """Kernels take the width first."""
    pairs = (taps, window.strides, window.dilations, (padding[0][0], padding[1][0]))
    return _size(x), _size(result), *(pair[::-1] for pair in pairs)


def _refuse_layer(op: ops.Weighted, node: Node) -> str | None:
    return None if all(x.is_constant for x in node.inputs[1:]) else "its weights and bias must be constant"


class _Layer:
    """Holds the arguments that all kernels of one convolution or fully connected layer share, and adds its launch."""

    def __init__(self, op: ops.Weighted, lowered: LoweredGraph, node: Node, epilogue: Epilogue) -> None:
        self.lowered = lowered
        x, self.weights, *bias = node.inputs
        self.x = lowered[x]
        self.result = lowered.result(epilogue.result)
        if op.quantize_input:
            self.x = _fake_quantized(lowered, self.x, op.row_rank(self.weights.shape))
        self.defines = [f"ACTIVATION={epilogue.activation.upper()}"] if epilogue.activation else []
        own_bias = bias[0] if bias else Tensor.constant(np.zeros(self.result.width, np.float32))
        #: These are the arguments that `EPILOGUE` in layer.cl declares.
        self.epilogue: tuple[Argument, ...] = (
            lowered.packed(own_bias, "rows", lambda real: padded(real, 0), is_float=True),
            lowered[epilogue.residual] if epilogue.residual else None,
            self.result,
            self.result.width,
            epilogue.after_bias,
            *(
                output_stage() if given is None else given
                for given in (epilogue.after_activation, epilogue.after_residual)
            ),
        )

    def tiles(self, groups: int) -> tuple[Tiling, Constant]:
        tiling = Tiling(self.result.width, groups, self.x.width // groups)
        return tiling, self.lowered.packed(self.weights, f"tiles of {groups} groups", tiling.arrange)

    def convolve(self, groups: int, geometry: _Pairs, lines: int, items_in_row: int, *defines: str) -> None:
        lowered = self.lowered
        tiling, weights = self.tiles(groups)
        tables = lowered.table(np.zeros(4 * tiling.depth, np.int32)), lowered.table(tiling.first_slices)
        sizes = (self.x.slices, tiling.depth, (tiling.group_inputs, tiling.group_outputs))
        arguments = (self.x, weights, *tables, *sizes, *geometry, items_in_row, *self.epilogue)
        if tiling.mixes_groups:
            defines += ("MIXED_GROUPS",)
        lowered.launch("convolve", (tiling.blocks, lines * items_in_row), *arguments, defines=[*self.defines, *defines])

    def convolve_depthwise(self, geometry: _Pairs, lines: int, items_in_row: int) -> None:
        weights = self.lowered.packed(self.weights, "taps", lambda real: padded(real.reshape(len(real), -1).T, 1))
        taps, stride, dilation = (pair[0] for pair in geometry[2:5])
        unrolled = [f"TAPS={taps}", f"STRIDE={stride}"] if (taps, stride) in _UNROLLED and dilation == 1 else []
        work = (self.x.slices, lines * items_in_row)
        defines = self.defines + unrolled
        self.lowered.launch(
            "convolve_depthwise", work, self.x, weights, *geometry, items_in_row, *self.epilogue, defines=defines
        )

    def convolve_pointwise(self, groups: int) -> None:
        rows = self.x.rows
        if rows < _PIXELS and groups == 1 and self.x.slices >= TEAM:
            tiling, weights = self.tiles(groups)
            arguments = (self.x, weights, self.x.slices, *self.epilogue)
            self.lowered.launch_teams("multiply_vector", rows * tiling.blocks, *arguments, defines=self.defines)
        else:
            geometry = (rows, 1), (rows, 1), (1, 1), (1, 1), (1, 1), (0, 0)
            self.convolve(groups, geometry, 1, divide_up(rows, _PIXELS), "POINTWISE")


def _fake_quantized(lowered: LoweredGraph, x: Value, row_rank: int) -> Value:
    result = lowered.temporary(x.shape)
    runs = math.prod(x.shape[:-row_rank])
    lowered.launch_teams("quantize_dynamically", runs, x, result, math.prod(x.shape[-row_rank:-1]) * x.slices)
    return result


@lowering(ops.FullyConnected, refusal=_refuse_layer)
def fully_connected(op: ops.FullyConnected, lowered: LoweredGraph, node: Node, epilogue: Epilogue) -> None:
    _Layer(op, lowered, node, epilogue).convolve_pointwise(1)


@lowering(ops.Conv, refusal=_refuse_layer)
def conv(op: ops.Conv, lowered: LoweredGraph, node: Node, epilogue: Epilogue) -> None:
    layer = _Layer(op, lowered, node, epilogue)
    x = layer.x
    result = layer.result
    taps = layer.weights.fixed_shape[1:3]
    padding = op.window.resolve(x.shape[1:3], taps)
    geometry = _geometry(x, result, taps, op.window, padding)
    lines = math.prod(result.shape[:2])
    items_in_row = divide_up(result.shape[2], _PIXELS)
    if op.groups == x.width == result.width:
        layer.convolve_depthwise(geometry, lines, items_in_row)
    elif taps == op.window.strides == (1, 1) and padding == ops.NO_PADDING:
        layer.convolve_pointwise(op.groups)
    else:
        layer.convolve(op.groups, geometry, lines, items_in_row)


@lowering(ops.ConvTranspose, refusal=_refuse_layer)
def conv_transpose(op: ops.ConvTranspose, lowered: LoweredGraph, node: Node, epilogue: Epilogue) -> None:
    layer = _Layer(op, lowered, node, epilogue)
    stride = op.window.strides[1]
    geometry = _geometry(layer.x, layer.result, layer.weights.fixed_shape[1:3], op.window, op.window.padding)
    images, height, width, _ = layer.result.shape
    layer.convolve(op.groups, geometry, images * height, divide_up(width, _PIXELS * stride) * stride, "TRANSPOSED")


@lowering(ops.MaxPool, ops.AveragePool)
def pool(op: ops.Pool, lowered: LoweredGraph, node: Node) -> None:
    x = lowered[node.inputs[0]]
    result = lowered.result(node.output)
    geometry = _geometry(x, result, op.kernel, op.window, op.window.resolve(x.shape[1:3], op.kernel))
    counts_padding = isinstance(op, ops.AveragePool) and op.count_padding
    (top, bottom), (left, right) = op.window.padding if counts_padding else ops.NO_PADDING
    counted = -left, -top, x.shape[2] + right, x.shape[1] + bottom
    is_average = isinstance(op, ops.AveragePool)
    stage = output_stage(node.output, op.activation)
    lowered.launch("pool", result.work, x, result, result.width, *geometry, is_average, counted, stage)


@lowering(ops.Resize)
def resize(op: ops.Resize, lowered: LoweredGraph, node: Node) -> None:
    x = lowered[node.inputs[0]]
    shape = node.output.fixed_shape
    is_linear = op.interpolation is ops.Interpolation.LINEAR

    def positions(axis: int) -> Array:
        source = x.shape[axis]
        target = shape[axis]
        return np.arange(target) if is_linear and source == target else op.positions(axis - 1, source, target)

    if is_linear:
        result = lowered.result(node.output)
        tables = [lowered.table(positions(axis), np.float32) for axis in (2, 1)]
        lowered.launch(
            "resize", result.work, x, result, x.width, _size(x), _size(result), *tables, output_stage(node.output)
        )
        return
    nearest = gathered(lowered, x, {axis: positions(axis).astype(np.int64) for axis in (1, 2)})
    keeps_quantization = node.output.quantization in (None, node.inputs[0].quantization)
    lowered[node.output] = (
        nearest if keeps_quantization else map_unary(lowered, "identity", nearest, output_stage(node.output))
    )
