"""Convolutions, fully connected layers, pools and resizing."""

import math

import numpy as np

from inferd.graph import Array, Node, Tensor, ops
from inferd_opencl.lowering.elementwise import mapped
from inferd_opencl.lowering.encodings import stage
from inferd_opencl.lowering.fusion import Ending
from inferd_opencl.lowering.movement import picked
from inferd_opencl.lowering.table import lowering
from inferd_opencl.lowering.tiles import Tiling
from inferd_opencl.runtime.lowered_graph import TEAM, Argument, Constant, Recipe, Value, in_groups, padded

#: The pixels of one work item.
_PIXELS = 4
#: The widths and strides that get a depthwise program of their own.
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
    def __init__(self, op: ops.Weighted, recipe: Recipe, node: Node, ending: Ending) -> None:
        self.recipe = recipe
        x, self.weights, *bias = node.inputs
        self.x = recipe[x]
        self.result = recipe.result(ending.result)
        if op.quantize_input:
            self.x = _rounded(recipe, self.x, op.row_rank(self.weights.shape))
        self.defines = [f"ACTIVATION={ending.activation.upper()}"] if ending.activation else []
        own_bias = bias[0] if bias else Tensor.constant(np.zeros(self.result.width, np.float32))
        #: What `ENDING` in layer.cl takes.
        self.ending: tuple[Argument, ...] = (
            recipe.packed(own_bias, "rows", lambda real: padded(real, 0), is_float=True),
            recipe[ending.residual] if ending.residual else None,
            self.result,
            self.result.width,
            ending.after_bias,
            *(stage() if given is None else given for given in (ending.after_activation, ending.after_residual)),
        )

    def tiles(self, groups: int) -> tuple[Tiling, Constant]:
        tiling = Tiling(self.result.width, groups, self.x.width // groups)
        return tiling, self.recipe.packed(self.weights, f"tiles of {groups} groups", tiling.arrange)

    def convolve(self, groups: int, geometry: _Pairs, lines: int, items_in_row: int, *defines: str) -> None:
        recipe = self.recipe
        tiling, weights = self.tiles(groups)
        tables = recipe.table(np.zeros(4 * tiling.depth, np.int32)), recipe.table(tiling.first_slices)
        sizes = (self.x.slices, tiling.depth, (tiling.group_inputs, tiling.group_outputs))
        arguments = (self.x, weights, *tables, *sizes, *geometry, items_in_row, *self.ending)
        if tiling.mixes_groups:
            defines += ("MIXED_GROUPS",)
        recipe.launch("convolve", (tiling.blocks, lines * items_in_row), *arguments, defines=[*self.defines, *defines])

    def convolve_depthwise(self, geometry: _Pairs, lines: int, items_in_row: int) -> None:
        weights = self.recipe.packed(self.weights, "taps", lambda real: padded(real.reshape(len(real), -1).T, 1))
        taps, stride, dilation = (pair[0] for pair in geometry[2:5])
        unrolled = [f"TAPS={taps}", f"STRIDE={stride}"] if (taps, stride) in _UNROLLED and dilation == 1 else []
        work = (self.x.slices, lines * items_in_row)
        defines = self.defines + unrolled
        self.recipe.launch(
            "convolve_depthwise", work, self.x, weights, *geometry, items_in_row, *self.ending, defines=defines
        )

    def mix_channels(self, groups: int) -> None:
        rows = self.x.rows
        if rows < _PIXELS and groups == 1 and self.x.slices >= TEAM:
            tiling, weights = self.tiles(groups)
            arguments = (self.x, weights, self.x.slices, *self.ending)
            self.recipe.launch_teams("multiply_vector", rows * tiling.blocks, *arguments, defines=self.defines)
        else:
            geometry = (rows, 1), (rows, 1), (1, 1), (1, 1), (1, 1), (0, 0)
            self.convolve(groups, geometry, 1, in_groups(rows, _PIXELS), "POINTWISE")


def _rounded(recipe: Recipe, x: Value, row_rank: int) -> Value:
    result = recipe.blank(x.shape)
    runs = math.prod(x.shape[:-row_rank])
    recipe.launch_teams("round_to_own_grid", runs, x, result, math.prod(x.shape[-row_rank:-1]) * x.slices)
    return result


@lowering(ops.FullyConnected, refusal=_refuse_layer)
def fully_connected(op: ops.FullyConnected, recipe: Recipe, node: Node, ending: Ending) -> None:
    _Layer(op, recipe, node, ending).mix_channels(1)


@lowering(ops.Conv, refusal=_refuse_layer)
def conv(op: ops.Conv, recipe: Recipe, node: Node, ending: Ending) -> None:
    layer = _Layer(op, recipe, node, ending)
    x = layer.x
    result = layer.result
    taps = layer.weights.fixed_shape[1:3]
    padding = op.window.resolve(x.shape[1:3], taps)
    geometry = _geometry(x, result, taps, op.window, padding)
    lines = math.prod(result.shape[:2])
    items_in_row = in_groups(result.shape[2], _PIXELS)
    if op.groups == x.width == result.width:
        layer.convolve_depthwise(geometry, lines, items_in_row)
    elif taps == op.window.strides == (1, 1) and padding == ops.NO_PADDING:
        layer.mix_channels(op.groups)
    else:
        layer.convolve(op.groups, geometry, lines, items_in_row)


@lowering(ops.ConvTranspose, refusal=_refuse_layer)
def conv_transpose(op: ops.ConvTranspose, recipe: Recipe, node: Node, ending: Ending) -> None:
    layer = _Layer(op, recipe, node, ending)
    stride = op.window.strides[1]
    geometry = _geometry(layer.x, layer.result, layer.weights.fixed_shape[1:3], op.window, op.window.padding)
    images, height, width, _ = layer.result.shape
    layer.convolve(op.groups, geometry, images * height, in_groups(width, _PIXELS * stride) * stride, "TRANSPOSED")


@lowering(ops.MaxPool, ops.AveragePool)
def pool(op: ops.Pool, recipe: Recipe, node: Node) -> None:
    x = recipe[node.inputs[0]]
    result = recipe.result(node.output)
    geometry = _geometry(x, result, op.kernel, op.window, op.window.resolve(x.shape[1:3], op.kernel))
    counts_padding = isinstance(op, ops.AveragePool) and op.count_padding
    (top, bottom), (left, right) = op.window.padding if counts_padding else ops.NO_PADDING
    counted = -left, -top, x.shape[2] + right, x.shape[1] + bottom
    is_average = isinstance(op, ops.AveragePool)
    settling = stage(node.output, op.activation)
    recipe.launch("pool", result.work, x, result, result.width, *geometry, is_average, counted, settling)


@lowering(ops.Resize)
def resize(op: ops.Resize, recipe: Recipe, node: Node) -> None:
    x = recipe[node.inputs[0]]
    shape = node.output.fixed_shape
    is_linear = op.interpolation is ops.Interpolation.LINEAR

    def positions(axis: int) -> Array:
        source = x.shape[axis]
        target = shape[axis]
        return np.arange(target) if is_linear and source == target else op.positions(axis - 1, source, target)

    if is_linear:
        result = recipe.result(node.output)
        tables = [recipe.table(positions(axis), np.float32) for axis in (2, 1)]
        recipe.launch("resize", result.work, x, result, x.width, _size(x), _size(result), *tables, stage(node.output))
        return
    nearest = picked(recipe, x, {axis: positions(axis).astype(np.int64) for axis in (1, 2)})
    keeps_grid = node.output.quantization in (None, node.inputs[0].quantization)
    recipe[node.output] = nearest if keeps_grid else mapped(recipe, "identity", nearest, stage(node.output))
