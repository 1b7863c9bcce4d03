"""Convolutions, fully connected layers, pools and resizing."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import Array, Node, Tensor, ops
from inferd_opencl.lowering.encodings import output_stage
from inferd_opencl.lowering.fusion import FusedLayer, is_pointwise
from inferd_opencl.lowering.layouts import dense, gathered, in_rows, reshaped
from inferd_opencl.lowering.table import lowering
from inferd_opencl.lowering.tiles import Tiling
from inferd_opencl.lowering.unary import map_unary
from inferd_opencl.runtime.lowered_graph import TEAM, Argument, LoweredGraph, padded
from inferd_opencl.runtime.values import Constant, Value, divide_up

#: One work item computes so many pixels.
_PIXELS = 4
#: These widths and strides each get a depthwise program of their own.
_UNROLLED = {(3, 1), (3, 2), (5, 1), (5, 2)}
#: These arguments stand for a tensor in rows that is not there.
_NO_ROWS: tuple[Argument, ...] = (None, (0, 0))

_Pairs = tuple[tuple[int, ...], ...]


def _size(image: Value) -> tuple[int, int]:
    return image.shape[2], image.shape[1]


def _geometry(x: Value, result: Value, taps: tuple[int, ...], window: ops.Window, padding: ops.Padding) -> _Pairs:
    """Kernels take the width first."""
    pairs = (taps, window.strides, window.dilations, (padding[0][0], padding[1][0]))
    return _size(x), _size(result), *(pair[::-1] for pair in pairs)


def _refuse_layer(op: ops.Weighted, node: Node) -> str | None:
    return None if all(x.is_constant for x in node.inputs[1:]) else "its weights and bias must be constant"


def _defines(fused: FusedLayer) -> list[str]:
    defines = [f"ACTIVATION={fused.activation.upper()}"] if fused.activation else []
    if fused.after_gate is not None:
        defines.append("GATED")
    if fused.is_residual_first:
        defines.append("RESIDUAL_FIRST")
    return defines


class _Layer:
    """Holds the arguments that all kernels of one convolution or fully connected layer share, and adds its launch."""

    def __init__(self, op: ops.Weighted, lowered: LoweredGraph, node: Node, fused: FusedLayer) -> None:
        self.lowered = lowered
        _, self.weights, *bias = node.inputs
        self.x = in_rows(lowered, lowered[fused.input])
        if op.quantize_input:
            self.x = _fake_quantized(lowered, dense(lowered, self.x), op.row_rank(self.weights.shape))
        self.scales = None
        if fused.channel_scales:
            scales = in_rows(lowered, lowered[fused.channel_scales])
            self.scales = scales.broadcast((self.x.shape[0], 1, 1, self.x.width))
        shape = node.output.fixed_shape
        wanted = lowered.destination(fused.result).reshaped(shape)
        self.result = wanted if wanted and wanted.is_in_rows else lowered.temporary(shape)
        self._result_tensor = fused.result
        self.defines = _defines(fused)
        own_bias = bias[0] if bias else Tensor.constant(np.zeros(self.result.width, np.float32))
        residual = in_rows(lowered, reshaped(lowered, lowered[fused.residual], shape)) if fused.residual else None
        stages = fused.after_bias, fused.after_gate, fused.after_activation, fused.after_residual
        #: These are the arguments that `EPILOGUE` in layer.cl declares.
        self.epilogue: tuple[Argument, ...] = (
            lowered.packed(own_bias, "rows", lambda real: padded(real, 0), is_float=True),
            *(residual.as_rows if residual else _NO_ROWS),
            *self.result.as_rows,
            self.result.width,
            *(output_stage() if given is None else given for given in stages),
        )

    def _launch(self, kernel: str, work: tuple[int, int] | int, *arguments: Argument, defines: Sequence[str]) -> None:
        """`work` is a global size, or a number of teams. The reshapes that the layer has absorbed follow the launch."""
        lowered = self.lowered
        arguments = (*self.x.as_rows, *arguments, *self.epilogue)
        defines = [*self.defines, *defines]
        if isinstance(work, int):
            lowered.launch_teams(kernel, work, *arguments, defines=defines)
        else:
            lowered.launch(kernel, work, *arguments, defines=defines)
        lowered[self._result_tensor] = reshaped(lowered, self.result, self._result_tensor.fixed_shape)

    def tiles(self, groups: int) -> tuple[Tiling, Constant]:
        tiling = Tiling(self.result.width, groups, self.x.width // groups)
        return tiling, self.lowered.packed(self.weights, f"tiles of {groups} groups", tiling.arrange)

    def convolve(self, groups: int, geometry: _Pairs, lines: int, items_in_row: int, *defines: str) -> None:
        lowered = self.lowered
        tiling, weights = self.tiles(groups)
        tables = lowered.table(np.zeros(4 * tiling.depth, np.int32)), lowered.table(tiling.first_slices)
        sizes = (tiling.depth, (tiling.group_inputs, tiling.group_outputs))
        scales = self.scales.as_rows if self.scales else _NO_ROWS
        arguments = (*scales, weights, *tables, *sizes, *geometry, items_in_row)
        if tiling.mixes_groups:
            defines += ("MIXED_GROUPS",)
        self._launch("convolve", (tiling.blocks, lines * items_in_row), *arguments, defines=defines)

    def convolve_depthwise(self, geometry: _Pairs, lines: int, items_in_row: int) -> None:
        weights = self.lowered.packed(self.weights, "taps", lambda real: padded(real.reshape(len(real), -1).T, 1))
        taps, stride, dilation = (pair[0] for pair in geometry[2:5])
        unrolled = [f"TAPS={taps}", f"STRIDE={stride}"] if (taps, stride) in _UNROLLED and dilation == 1 else []
        work = (self.x.slices, lines * items_in_row)
        self._launch("convolve_depthwise", work, weights, *geometry, items_in_row, defines=unrolled)

    def convolve_pointwise(self, groups: int) -> None:
        rows = self.x.rows
        if self.scales:
            self._convolve_lines(groups, self.x.shape[0], math.prod(self.x.shape[1:3]), "SCALED")
        elif rows < _PIXELS and groups == 1 and self.x.slices >= TEAM:
            tiling, weights = self.tiles(groups)
            self._launch("multiply_vector", rows * tiling.blocks, weights, self.x.slices, defines=())
        else:
            self._convolve_lines(groups, 1, rows)

    def _convolve_lines(self, groups: int, lines: int, pixels: int, *defines: str) -> None:
        geometry = (pixels, 1), (pixels, 1), (1, 1), (1, 1), (1, 1), (0, 0)
        self.convolve(groups, geometry, lines, divide_up(pixels, _PIXELS), "POINTWISE", *defines)


def _fake_quantized(lowered: LoweredGraph, x: Value, row_rank: int) -> Value:
    result = lowered.temporary(x.shape)
    runs = math.prod(x.shape[:-row_rank])
    lowered.launch_teams("quantize_dynamically", runs, x, result, math.prod(x.shape[-row_rank:-1]) * x.slices)
    return result


@lowering(ops.FullyConnected, refusal=_refuse_layer)
def fully_connected(op: ops.FullyConnected, lowered: LoweredGraph, node: Node, fused: FusedLayer) -> None:
    _Layer(op, lowered, node, fused).convolve_pointwise(1)


@lowering(ops.Conv, refusal=_refuse_layer)
def conv(op: ops.Conv, lowered: LoweredGraph, node: Node, fused: FusedLayer) -> None:
    layer = _Layer(op, lowered, node, fused)
    x = layer.x
    result = layer.result
    taps = layer.weights.fixed_shape[1:3]
    padding = op.window.resolve(x.shape[1:3], taps)
    geometry = _geometry(x, result, taps, op.window, padding)
    lines = math.prod(result.shape[:2])
    items_in_row = divide_up(result.shape[2], _PIXELS)
    if op.groups == x.width == result.width and not layer.scales:
        layer.convolve_depthwise(geometry, lines, items_in_row)
    elif is_pointwise(op, node):
        layer.convolve_pointwise(op.groups)
    else:
        layer.convolve(op.groups, geometry, lines, items_in_row)


@lowering(ops.ConvTranspose, refusal=_refuse_layer)
def conv_transpose(op: ops.ConvTranspose, lowered: LoweredGraph, node: Node, fused: FusedLayer) -> None:
    layer = _Layer(op, lowered, node, fused)
    stride = op.window.strides[1]
    geometry = _geometry(layer.x, layer.result, layer.weights.fixed_shape[1:3], op.window, op.window.padding)
    images, height, width, _ = layer.result.shape
    layer.convolve(op.groups, geometry, images * height, divide_up(width, _PIXELS * stride) * stride, "TRANSPOSED")


@lowering(ops.MaxPool, ops.AveragePool)
def pool(op: ops.Pool, lowered: LoweredGraph, node: Node) -> None:
    x = in_rows(lowered, lowered[node.inputs[0]])
    result = lowered.result_in_rows(node.output)
    geometry = _geometry(x, result, op.kernel, op.window, op.window.resolve(x.shape[1:3], op.kernel))
    counts_padding = isinstance(op, ops.AveragePool) and op.count_padding
    (top, bottom), (left, right) = op.window.padding if counts_padding else ops.NO_PADDING
    counted = -left, -top, x.shape[2] + right, x.shape[1] + bottom
    is_average = isinstance(op, ops.AveragePool)
    stage = output_stage(node.output, op.activation)
    lowered.launch(
        "pool", result.work, *x.as_rows, *result.as_rows, result.width, *geometry, is_average, counted, stage
    )


@lowering(ops.Resize)
def resize(op: ops.Resize, lowered: LoweredGraph, node: Node) -> None:
    x = lowered[node.inputs[0]]
    shape = node.output.fixed_shape
    is_linear = op.interpolation is ops.Interpolation.LINEAR

    def positions(axis: int) -> Array:
        source = x.shape[axis]
        target = shape[axis]
        return np.arange(target) if is_linear and source == target else op.positions(axis - 1, source, target)

    result = lowered.result_in_rows(node.output)
    stage = output_stage(node.output)
    if is_linear:
        tables = [lowered.table(positions(axis), np.float32) for axis in (2, 1)]
        rows = *in_rows(lowered, x).as_rows, *result.as_rows
        lowered.launch("resize", result.work, *rows, x.width, _size(x), _size(result), *tables, stage)
        return
    nearest = {axis: positions(axis).astype(np.int64) for axis in (1, 2)}
    if node.output.quantization in (None, node.inputs[0].quantization):
        gathered(lowered, x, nearest, result=result)
    else:
        map_unary(lowered, "identity", gathered(lowered, x, nearest), stage, result)
