"""Convolutions, and the operators that share their windows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from inferd.formats.composites.arranging import elements, full, iota, pad
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.composites.sampling import LINEAR, SamplePadding, Taps, axis_taps, blend, joined_taps, pixel_table
from inferd.formats.composites.windows import (
    Geometry,
    convolve,
    to_channels_first,
    to_channels_last,
    transposed_weights,
)
from inferd.formats.onnx.lists import of_fixed_length
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import compatible, require

#: This limit is far above any real stride, dilation, padding or kernel.
MAX_WINDOW = 2**24
_SAME = {"SAME_UPPER": ops.Fit.SAME, "SAME_LOWER": ops.Fit.SAME_LOWER}


def read_geometry(node: OnnxNode, axes: int, ceil: bool = False) -> Geometry:
    require(axes > 0, "the input has no spatial axis")
    mode = node.text("auto_pad", "NOTSET") or "NOTSET"
    if mode not in ("NOTSET", "VALID", *_SAME):
        raise UnsupportedError(f"auto_pad {mode}")
    pads = node.integers("pads", ()) or [0] * 2 * axes
    require(mode == "NOTSET" or not any(pads), "it has both auto_pad and pads")
    strides, dilations = (node.integers(name, ()) or [1] * axes for name in ("strides", "dilations"))
    require(len(strides) == len(dilations) == axes and len(pads) == 2 * axes, "a setting does not fit the input's rank")
    require(min(*strides, *dilations) > 0 and min(pads) >= 0, "a stride, a dilation or a padding is out of range")
    require(max(*strides, *dilations, *pads) <= MAX_WINDOW, "a stride, a dilation or a padding is too large")
    fit = _SAME.get(mode, ops.Fit.CEIL if ceil else ops.Fit.FLOOR)
    return Geometry(strides, dilations, pads[:axes], pads[axes:], fit)


def _kernel(node: OnnxNode, x: Tensor, weights: Tensor) -> list[Size]:
    """Returns the kernel's size from the weights. Where that is free, `kernel_shape` is only the exporter's example."""
    require(x.rank == weights.rank > 2, f"{x} and {weights} are no image and its weights")
    declared = tuple(node.integers("kernel_shape", ()))
    require(not declared or compatible(declared, weights.shape[2:]), "kernel_shape is not the weights'")
    return node.builder.sizes(weights)[2:]


def convolution(node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Adds a convolution with the node's attributes. Operands and result are in ONNX's order of axes."""
    builder = node.builder
    geometry = read_geometry(node, len(_kernel(node, x, weights)))
    x = to_channels_last(builder, x)
    weights = to_channels_last(builder, weights)
    return to_channels_first(builder, convolve(builder, x, weights, bias, geometry, node.integer("group", 1)))


@operator("Conv")
def conv(node: OnnxNode) -> Tensor:
    return convolution(node, node.input(0), node.input(1), node.optional(2))


@operator("ConvTranspose")
def conv_transpose(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    bias = node.optional(2)
    groups = node.integer("group", 1)
    kernel = _kernel(node, x, node.input(1))
    geometry = read_geometry(node, len(kernel))
    none = [0] * len(kernel)
    extra = node.integers("output_padding", ()) or none
    require(len(extra) == len(kernel) and min(extra) >= 0, "output_padding does not fit the input")
    before, after = _crops(node, builder.sizes(x)[2:], kernel, geometry, extra)
    x = to_channels_last(builder, x)
    weights = transposed_weights(builder, node.input(1), groups)
    first, last = ([amount for amount in side if isinstance(amount, int)] for side in (before, after))
    if len(first) == len(last) == len(kernel):
        net = [more - less for more, less in zip(extra, last, strict=True)]
        geometry = replace(geometry, before=first, after=[max(-amount, 0) for amount in net], fit=ops.Fit.FLOOR)
        result = convolve(builder, x, weights, bias, geometry, groups, [max(amount, 0) for amount in net])
        return to_channels_first(builder, result)
    whole = convolve(
        builder, x, weights, None, Geometry(geometry.strides, geometry.dilations, none, none), groups, extra
    )
    starts, ends = ([0, *((-Expr(builder, amount)).size for amount in side), 0] for side in (before, after))
    cropped = Expr(builder, pad(builder, whole, starts, ends))
    return to_channels_first(builder, (cropped + bias if bias else cropped).tensor)


def _crops(
    node: OnnxNode, sizes: Sequence[Size], kernel: Sequence[Size], geometry: Geometry, extra: Sequence[int]
) -> tuple[Sequence[Size], Sequence[Size]]:
    """Returns what a transposed convolution crops off each end. A negative amount, only ever at the far end, adds."""
    wanted = node.integers("output_shape", ())
    if not wanted and geometry.fit is ops.Fit.FLOOR:
        return geometry.before, geometry.after
    require(len(wanted) in (0, len(kernel), len(kernel) + 2), "output_shape does not fit the input")
    before = []
    after = []
    for axis, stride in enumerate(geometry.strides):
        overhang = (Expr(node.builder, kernel[axis]) - 1) * geometry.dilations[axis] + 1 + extra[axis] - stride
        total = overhang.maximum(0)
        if wanted:
            total = Expr(node.builder, sizes[axis]) * stride + overhang - wanted[axis - len(kernel)]
        first = (total.maximum(0) + int(geometry.fit is not ops.Fit.SAME)) // 2
        before.append(first.size)
        after.append((total - first).size)
    return before, after


def _window_pixels(
    builder: GraphBuilder, geometry: Geometry, axis: int, sizes: Sequence[Size], kernel: Sequence[Size]
) -> tuple[Size, Expr]:
    """Returns how many windows an axis has, and its index under each tap of each, in [*kernel, *windows]."""
    stride = geometry.strides[axis]
    dilation = geometry.dilations[axis]
    before = geometry.before[axis]
    padded = Expr(builder, sizes[axis]) + before + geometry.after[axis]
    slack = padded - (Expr(builder, kernel[axis]) - 1) * dilation - 1
    count = (slack.checked(slack >= 0, "the image is too small for the kernel") // stride + 1).size
    taps = iota(builder, kernel[axis], axis, 2 * len(sizes))
    windows = iota(builder, count, len(sizes) + axis, 2 * len(sizes))
    return count, taps * dilation + windows * stride - before


@operator("Col2Im")
def columns_to_image(node: OnnxNode) -> Expr:
    builder = node.builder
    x = node.input(0)
    sizes, block = (elements(builder, of_fixed_length(node.input(position), "sizes")) for position in (1, 2))
    require(x.rank == 3 and len(sizes) == len(block), "it needs an input of rank 3, and a block of the image's rank")
    geometry = read_geometry(node, len(sizes))
    area = builder.product(sizes)
    place = Expr(builder, 0)
    is_inside = Expr(builder, 0).equal(0)
    windows = []
    for axis, size in enumerate(sizes):
        count, pixels = _window_pixels(builder, geometry, axis, sizes, block)
        place = place * size + pixels
        is_inside = is_inside & (pixels >= 0) & (pixels < size)
        windows.append(count)
    batch, rows, length = builder.sizes(x)
    channels = Expr(builder, rows) // builder.product(block)
    has_all_columns = Expr(builder, length).equal(builder.product(windows))
    channels = channels.checked(has_all_columns, "it needs a column for each block")
    planes = builder.product([batch, channels.size])
    terms = Expr(builder, x).reshape([planes, builder.product([*block, length])]).transpose((1, 0))
    # The padding is summed in one more pixel, which is then dropped.
    image = Expr(builder, full(builder, [(Expr(builder, area) + 1).size, planes], 0, x.dtype))
    image = image.add(ops.ScatterNd(combine=ops.Reduction.SUM), place.where(is_inside, area).reshape([-1, 1]), terms)
    kept = Expr(builder, builder.slice(image.tensor, 0, 0, area))
    return kept.transpose((1, 0)).reshape([batch, channels.size, *sizes])


@operator("DeformConv")
def deformable_conv(node: OnnxNode) -> Tensor:
    """Lays the samples of each window side by side, in an image that a plain convolution reads."""
    builder = node.builder
    x = node.input(0)
    weights = node.input(1)
    kernel = _kernel(node, x, weights)
    fields = node.integer("offset_group", 1)
    require(fields > 0, "offset_group must be positive")
    geometry = read_geometry(node, len(kernel))
    batch, channels, *sizes = builder.sizes(x)
    windows, pixels = zip(
        *(_window_pixels(builder, geometry, at, sizes, kernel) for at in range(len(kernel))), strict=True
    )
    images = builder.product([batch, fields])
    tap_count = builder.product(kernel)
    area = builder.product(windows)

    def per_window(position: int, sizes: Sequence[Size]) -> Expr:
        """Reads an input whose later axes run over the windows."""
        given = node.input(position)
        require(given.rank == x.rank, "the offsets and the mask must have the input's rank")
        fits = reduce(Expr.__and__, map(Expr.equal, (Expr(builder, n) for n in windows), builder.sizes(given)[2:]))
        count = Expr(builder, images).checked(fits, "the offsets or the mask do not fit the windows")
        return Expr(builder, widened(builder, given)).reshape([count.size, tap_count, *sizes])

    offsets = per_window(2, [len(kernel), area])

    def taps(axis: int) -> Taps:
        regular = Expr(builder, builder.broadcast(pixels[axis].tensor, [*kernel, *windows])).reshape([tap_count, area])
        return axis_taps(
            offsets.take(2, axis) + regular.to(offsets.tensor.dtype), sizes[axis], LINEAR, SamplePadding.ZEROS
        )

    field_channels = (Expr(builder, channels) // fields).size
    table = pixel_table(builder, to_channels_last(builder, builder.reshape(x, [images, field_channels, *sizes])))
    samples = blend(table, joined_taps(iota(builder, images, 0, 3), sizes, [*map(taps, range(len(kernel)))]))
    if node.optional(4):
        samples *= per_window(4, [area, 1])
    columns = samples.to(x.dtype).reshape([batch, fields, tap_count, area, field_channels]).transpose((0, 3, 2, 1, 4))
    row = builder.reshape(to_channels_last(builder, weights), [builder.size(weights, 0), 1, tap_count, -1])
    image = columns.reshape([batch, area, tap_count, channels]).tensor
    unpadded = Geometry([1, 1], [1, 1], [0, 0], [0, 0])
    result = convolve(builder, image, row, node.optional(3), unpadded, node.integer("group", 1))
    return to_channels_first(builder, builder.reshape(result, [batch, *windows, builder.size(weights, 0)]))
