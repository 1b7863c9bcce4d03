"""Pools over windows and over whole images."""

import math
from collections.abc import Sequence
from dataclasses import replace

from inferd.formats.composites.arranging import elements, full, iota, pad
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.composites.windows import Geometry, pool, positions_of_maxima, to_channels_first, to_channels_last
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.convolutions import MAX_WINDOW, read_geometry
from inferd.formats.onnx.quantization import as_integers, as_quantized
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require


def _read_window(node: OnnxNode, x: Tensor) -> tuple[list[int], Geometry]:
    """Returns the kernel's size and the geometry of a pool, for an input whose channels are last."""
    kernel = node.integers("kernel_shape")
    geometry = read_geometry(node, x.rank - 2, node.flag("ceil_mode"))
    geometry.check(x, kernel)
    require(all(0 < size <= MAX_WINDOW for size in kernel), "kernel_shape is out of range")
    if geometry.fit in (ops.Fit.SAME, ops.Fit.SAME_LOWER):
        return kernel, geometry
    # ONNX Runtime takes a window that is wider than the padded input.
    sides = zip(x.shape[1:-1], geometry.before, geometry.after, kernel, geometry.dilations, strict=True)
    may_overhang = any(
        size is None or before + size + after <= (length - 1) * dilation
        for size, before, after, length, dilation in sides
    )
    return kernel, replace(geometry, may_overhang=may_overhang)


@operator("MaxPool")
def max_pool(node: OnnxNode) -> Results:
    builder = node.builder
    by_columns = node.flag("storage_order")
    real = as_quantized(builder, node.input(0))
    x = to_channels_last(builder, real)
    kernel, geometry = _read_window(node, x)
    pooled = pool(builder, ops.MaxPool, x, kernel, geometry)
    result = as_integers(builder, to_channels_first(builder, pooled), real)
    if not node.is_output_used(1):
        return result
    batch, channels, *space = builder.sizes(real)
    within = Expr(builder, to_channels_first(builder, positions_of_maxima(builder, x, pooled, kernel, geometry)))
    if by_columns:
        rest = within
        within = Expr(builder, 0)
        for size in reversed(space):
            within = within * size + rest % size
            rest = rest // size
    plane = iota(builder, batch, 0, x.rank) * channels + iota(builder, channels, 1, x.rank)
    return result, plane * builder.product(space) + within


def _mean_with_zeros(builder: GraphBuilder, x: Tensor, kernel: Sequence[int], geometry: Geometry) -> Tensor:
    """Adds an average pool in which the padding counts as zeros, also that which SAME chooses."""
    if geometry.fit in (ops.Fit.SAME, ops.Fit.SAME_LOWER):
        amounts = [geometry.padding(builder, axis, builder.size(x, axis + 1), size) for axis, size in enumerate(kernel)]
        before, after = zip((0, 0), *amounts, (0, 0), strict=True)
        x = pad(builder, x, before, after)
        geometry = replace(geometry, fit=ops.Fit.FLOOR)
    return pool(builder, ops.AveragePool, x, kernel, geometry, count_padding=True)


def _taps(builder: GraphBuilder, x: Tensor, means: Tensor, kernel: Sequence[int], geometry: Geometry) -> Expr:
    """Returns what `_mean_with_zeros` divided each sum by: the kernel's taps, less those that lie past the padding."""
    if geometry.fit is not ops.Fit.CEIL and not geometry.may_overhang:
        return Expr(builder, builder.product(kernel))
    taps = Expr(builder, 1)
    for axis, length in enumerate(kernel):
        padded = Expr(builder, builder.size(x, axis + 1)) + geometry.before[axis] + geometry.after[axis]
        starts = iota(builder, builder.size(means, axis + 1), axis + 1, x.rank) * geometry.strides[axis]
        taps *= ((padded - starts - 1) // geometry.dilations[axis] + 1).minimum(length)
    return taps


def average_channels_last(node: OnnxNode, x: Tensor) -> Tensor:
    builder = node.builder
    kernel, geometry = _read_window(node, x)
    if not node.flag("count_include_pad"):
        return pool(builder, ops.AveragePool, x, kernel, geometry)
    if geometry.fit is ops.Fit.CEIL and max(geometry.dilations) > 1:
        # ONNX's own test of this counts what lies past the padding, and ONNX Runtime does not.
        raise UnsupportedError("count_include_pad, ceil_mode and dilations together")
    means = _mean_with_zeros(builder, x, kernel, geometry)
    if node.opset < 19 and geometry.may_overhang and geometry.fit is ops.Fit.FLOOR and max(geometry.strides) > 1:
        # Until opset 19, ONNX Runtime counts what overhangs as padding too.
        fractions = _taps(builder, x, means, kernel, geometry).to(ElementType.FLOAT32) / math.prod(kernel)
        return (Expr(builder, means) * fractions.to(means.real_type)).tensor
    return means


@operator("AveragePool")
def average_pool(node: OnnxNode) -> Tensor:
    return to_channels_first(node.builder, average_channels_last(node, to_channels_last(node.builder, node.input(0))))


def _powers(node: OnnxNode, x: Tensor) -> tuple[Expr, int]:
    values = Expr(node.builder, widened(node.builder, x))
    p = node.integer("p", 2)
    require(p > 0, "p must be positive")
    if p == 2:
        return values.apply(UnaryFunction.SQUARE), p
    return (abs(values) if p == 1 else abs(values) ** p), p


def _root(total: Expr, p: int) -> Expr:
    if p == 2:
        return total.apply(UnaryFunction.SQRT)
    return total if p == 1 else total ** (1 / p)


@operator("LpPool")
def lp_pool(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = to_channels_last(builder, node.input(0))
    kernel, geometry = _read_window(node, x)
    powers, p = _powers(node, x)
    means = _mean_with_zeros(builder, powers.tensor, kernel, geometry)
    total = Expr(builder, means) * _taps(builder, x, means, kernel, geometry).to(means.dtype)
    return to_channels_first(builder, _root(total, p).to(x.dtype).tensor)


def _over_space(x: Expr, reduction: Reduction) -> Expr:
    require(x.tensor.rank >= 2, "the input has no channel axis")
    result = x.reduce(reduction, range(2, x.tensor.rank), keep_dims=True)
    # A pool before this one may have left nothing. The check is on a size, where it splits no driver's partition.
    builder = x.builder
    sizes = x.builder.sizes(result.tensor)
    has_pixels = Expr(builder, builder.product(builder.sizes(x.tensor)[2:])) > 0
    last = Expr(builder, sizes[-1]).checked(has_pixels, "the image is empty")
    return result.reshape([*sizes[:-1], last.size]).reshape(sizes)


@operator("GlobalAveragePool")
def global_average_pool(node: OnnxNode) -> Expr:
    return _over_space(node.expr(0), Reduction.MEAN)


@operator("GlobalMaxPool")
def global_max_pool(node: OnnxNode) -> Expr:
    return _over_space(node.expr(0), Reduction.MAX)


@operator("GlobalLpPool")
def global_lp_pool(node: OnnxNode) -> Expr:
    powers, p = _powers(node, node.input(0))
    return _root(_over_space(powers, Reduction.SUM), p).to(node.input(0).dtype)


@operator("MaxUnpool")
def max_unpool(node: OnnxNode) -> Expr:
    builder = node.builder
    x = node.input(0)
    kernel, geometry = _read_window(node, to_channels_last(builder, x))
    sizes = builder.sizes(x)
    if shape := node.optional(2):
        sizes = elements(builder, builder.reshape(shape, [x.rank]))
    else:
        for axis, size in enumerate(kernel):
            spread = (Expr(builder, sizes[axis + 2]) - 1) * geometry.strides[axis] + size
            sizes[axis + 2] = (spread - geometry.before[axis] - geometry.after[axis]).size
    count = builder.product(builder.sizes(x))
    zeros = Expr(builder, full(builder, [builder.product(sizes)], 0, x.dtype))
    places = builder.reshape(node.input(1), [count, 1])
    values = builder.reshape(x, [count])
    return zeros.add(ops.ScatterNd(wrap_negative=False), places, values).reshape(sizes)
