"""Convolutions and pools over any number of spatial axes, on our 2-D ones. Tensors are [batch, *space, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from msgspec.structs import replace

from inferd.formats.composites.arranging import dilate, iota, move_axis, pad_axis, reverse
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.shapes import require


@dataclass(frozen=True)
class Geometry:
    """The strides, dilations and padding of a window over any number of spatial axes, with one value for each."""

    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    fit: ops.Fit = ops.Fit.FLOOR
    may_overhang: bool = False

    def check(self, x: Tensor, *others: Sequence[object]) -> None:
        lengths = {len(values) for values in (self.strides, self.dilations, self.before, self.after, *others)}
        require(x.rank > 2 and lengths == {x.rank - 2}, f"{x} needs one of each setting for each spatial axis")
        require(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")

    def __getitem__(self, axes: slice) -> "Geometry":
        return Geometry(
            self.strides[axes], self.dilations[axes], self.before[axes], self.after[axes], self.fit, self.may_overhang
        )

    @property
    def window(self) -> ops.Window:
        """Returns the 2-D window of a geometry that has one or two axes."""
        top, left = _pair(self.before, 0)
        bottom, right = _pair(self.after, 0)
        padding = (top, bottom), (left, right)
        return ops.Window(_pair(self.strides, 1), _pair(self.dilations, 1), padding, self.fit, self.may_overhang)

    def padding(self, builder: GraphBuilder, axis: int, size: Size, kernel: Size) -> tuple[Size, Size]:
        """Returns the padding before and after an axis: explicit, or as SAME chooses it. It leaves out any overhang."""
        if self.fit in (ops.Fit.FLOOR, ops.Fit.CEIL):
            return self.before[axis], self.after[axis]
        stride = self.strides[axis]
        length = Expr(builder, size)
        reach = (Expr(builder, kernel) - 1) * self.dilations[axis]
        total = ((length - 1) // stride * stride + reach + 1 - length).maximum(0)
        less = (total // 2).size
        more = (total - total // 2).size
        return (less, more) if self.fit is ops.Fit.SAME else (more, less)


def _pair(values: Sequence[int], missing: int) -> ops.Pair:
    """Returns a height and a width. A 1-D layer runs on images one pixel high, with `missing` for the height."""
    return (missing, values[0]) if len(values) == 1 else (values[0], values[1])


def to_channels_last(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Transposes [batch, channels, *space], or weights likewise. A pass cancels the transposes between layers."""
    return move_axis(builder, x, 1, -1)


def to_channels_first(builder: GraphBuilder, x: Tensor) -> Tensor:
    return move_axis(builder, x, -1, 1)


def transposed_weights(builder: GraphBuilder, weights: Tensor, groups: int) -> Tensor:
    """Rearranges a transposed convolution's [input channels, output channels / groups, *kernel] for `convolve`."""
    require(weights.rank > 2 and groups > 0, "the weights have no kernel, or there are no groups")
    if groups == 1:
        return move_axis(builder, weights, 0, -1)
    _, per_group, *kernel = builder.sizes(weights)
    grouped = move_axis(builder, builder.reshape(weights, [groups, -1, per_group, *kernel]), 1, -1)
    return builder.reshape(grouped, [builder.product([groups, per_group]), *kernel, -1])


def convolve(
    builder: GraphBuilder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int = 1,
    output_padding: Sequence[int] | None = None,
) -> Tensor:
    """Adds a convolution, which is transposed if `output_padding` is given.

    Weights are [output channels, *kernel, input channels / groups].
    """
    geometry.check(x, weights.shape[2:], *([] if output_padding is None else [output_padding]))
    if not weights.is_fixed:
        if output_padding is not None:
            x, weights, geometry = _as_forward(builder, x, weights, geometry, output_padding)
        return _product_of_patches(builder, x, weights, bias, geometry, groups)
    if x.rank > 4:
        return _sum_over_depth(builder, x, weights, bias, geometry, groups, output_padding)
    op: ops.Operation = ops.Conv(geometry.window, groups)
    if output_padding is not None:
        op = ops.ConvTranspose(geometry.window, groups, _pair(output_padding, 0))
    height_axes = [1] if x.rank == 3 else []
    image, kernel = (builder.unsqueeze(operand, height_axes) for operand in (x, weights))
    return builder.squeeze(builder.add(op, image, kernel, *filter(None, [bias])), height_axes)


def _as_forward(
    builder: GraphBuilder, x: Tensor, weights: Tensor, geometry: Geometry, output_padding: Sequence[int]
) -> tuple[Tensor, Tensor, Geometry]:
    """Returns the input, weights and geometry of the plain convolution that equals a transposed one."""
    space = range(x.rank - 2)
    for axis in space:
        reach = (Expr(builder, builder.size(weights, axis + 1)) - 1) * geometry.dilations[axis]
        before = reach - geometry.before[axis]
        after = reach - geometry.after[axis] + output_padding[axis]
        x = pad_axis(builder, dilate(builder, x, axis + 1, geometry.strides[axis]), axis + 1, before.size, after.size)
    flipped = reverse(builder, weights, [axis + 1 for axis in space])
    return x, flipped, Geometry([1] * len(space), geometry.dilations, [0] * len(space), [0] * len(space))


def _product_of_patches(
    builder: GraphBuilder, x: Tensor, weights: Tensor, bias: Tensor | None, geometry: Geometry, groups: int
) -> Tensor:
    """Adds a convolution as im2col and a matrix product for each group, which needs no size to be known at load."""
    batch, *sizes, input_channels = builder.sizes(x)
    channels, *kernel, group_channels = builder.sizes(weights)
    require(groups > 0, "there are no groups")
    fits = (Expr(builder, group_channels) * groups).equal(input_channels) & (Expr(builder, channels) % groups).equal(0)
    if bias:
        require(bias.rank == 1, "the bias must be a list")
        fits &= Expr(builder, channels).equal(builder.size(bias, 0))
    per_group = (Expr(builder, channels) // groups).checked(fits, "the channels of the operands do not fit").size

    # Each spatial axis becomes two: the windows, and the taps within one.
    patches = x
    windows = []
    for axis, (size, length) in enumerate(zip(sizes, kernel, strict=True)):
        before, after = geometry.padding(builder, axis, size, length)
        slack = Expr(builder, size) + before + after - (Expr(builder, length) - 1) * geometry.dilations[axis] - 1
        slack = slack.checked((slack >= 0) & (Expr(builder, length) > 0), "the kernel does not fit the input")
        windows.append((slack // geometry.strides[axis] + 1).size)
        starts = iota(builder, windows[-1], 0, 2) * geometry.strides[axis]
        tap_offsets = iota(builder, length, 1, 2) * geometry.dilations[axis]
        padded = pad_axis(builder, patches, 2 * axis + 1, before, after)
        patches = Expr(builder, padded).take(2 * axis + 1, starts + tap_offsets).tensor

    last = patches.rank - 1
    by_window = Expr(builder, patches).transpose([0, *range(1, last, 2), *range(2, last, 2), last])
    rows = builder.product([batch, *windows])
    taps = builder.product(kernel)
    depth = builder.product([taps, group_channels])
    left = by_window.reshape([rows, taps, groups, group_channels]).transpose((2, 0, 1, 3))
    right = Expr(builder, weights).to(x.real_type).reshape([groups, per_group, depth]).transpose((0, 2, 1))
    product = left.reshape([groups, rows, depth]).add(ops.Matmul(), right)
    result = product.transpose((1, 0, 2)).reshape([batch, *windows, channels])
    return (result + Expr(builder, bias).to(x.real_type) if bias else result).tensor


def _sum_over_depth(
    builder: GraphBuilder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    output_padding: Sequence[int] | None,
) -> Tensor:
    """Sums one convolution of the later axes for each tap along the first spatial axis, which joins the batch."""
    dtype = x.real_type
    depth = weights.fixed_shape[1]
    x = builder.convert(x, ElementType.FLOAT32 if dtype.is_half else dtype)
    stride = geometry.strides[0]
    dilation = geometry.dilations[0]
    reach = (depth - 1) * dilation
    taps = range(depth)
    before, after = geometry.padding(builder, 0, builder.size(x, 1), depth)
    if output_padding is not None:
        x = dilate(builder, x, 1, stride)
        stride = 1
        taps = taps[::-1]
        before = reach - geometry.before[0]
        after = reach - geometry.after[0] + output_padding[0]
    x = pad_axis(builder, x, 1, before, after)
    span = Expr(builder, builder.size(x, 1)) - reach
    span = span.checked(span > 0, "the input is too small for the kernel")
    batch, _, *rest = builder.sizes(x)
    planes = ((span - 1) // stride + 1).size

    def term(tap: int) -> Expr:
        part = builder.slice(x, 1, tap * dilation, (span + tap * dilation).size, stride)
        merged = builder.reshape(part, [builder.product([batch, planes]), *rest])
        kernel = Expr(builder, weights).to(weights.real_type).take(1, taps[tap]).tensor
        inner = None if output_padding is None else output_padding[1:]
        return Expr(builder, convolve(builder, merged, kernel, None if tap else bias, geometry[1:], groups, inner))

    require(depth, "the kernel is empty")
    total = reduce(Expr.__add__, map(term, range(depth)))
    return total.reshape([batch, planes, *builder.sizes(total.tensor)[1:]]).to(dtype).tensor


def pool(
    builder: GraphBuilder,
    kind: type[ops.Pool],
    x: Tensor,
    kernel: Sequence[int],
    geometry: Geometry,
    count_padding: bool = False,
) -> Tensor:
    """Adds a max or an average pool. Both are separable, so the axes before the last two are pooled one at a time."""
    geometry.check(x, kernel)

    def of_images(images: Tensor, size: Sequence[int], part: Geometry) -> Tensor:
        op = kind(_pair(size, 1), part.window)
        return builder.add(replace(op, count_padding=True) if count_padding else op, images)

    if x.rank <= 4:
        lifted = [1] if x.rank == 3 else []
        return builder.squeeze(of_images(builder.unsqueeze(x, lifted), kernel, geometry), lifted)
    batch, depth, *rest = builder.sizes(x)
    merged = builder.reshape(x, [builder.product([batch, depth]), *rest])
    inner = pool(builder, kind, merged, kernel[1:], geometry[1:], count_padding)
    rest = builder.sizes(inner)[1:]
    outer = of_images(builder.reshape(inner, [batch, 1, depth, builder.product(rest)]), kernel[:1], geometry[:1])
    return builder.reshape(outer, [batch, builder.size(outer, 2), *rest])


def positions_of_maxima(
    builder: GraphBuilder, x: Tensor, pooled: Tensor, kernel: Sequence[int], geometry: Geometry
) -> Tensor:
    """Returns, for each result of a max pool, the row-major position in its image of the first pixel that holds it."""
    space = range(x.rank - 2)
    pixels = Expr(builder, x)
    position = Expr(builder, 0)
    is_inside = Expr(builder, 0).equal(0)
    # Each spatial axis becomes two: the windows, and the taps within one.
    for axis in space:
        size = builder.size(x, axis + 1)
        rank = 2 * len(space) + 2
        starts = iota(builder, builder.size(pooled, axis + 1), 0, 2) * geometry.strides[axis]
        tap_offsets = iota(builder, kernel[axis], 1, 2) * geometry.dilations[axis]
        at = starts + tap_offsets - geometry.padding(builder, axis, size, kernel[axis])[0]
        pixels = pixels.take(2 * axis + 1, at.maximum(0).minimum(Expr(builder, size) - 1))
        at = at.unsqueeze(*range(2 * axis + 1), *range(2 * axis + 3, rank))
        position = position * size + at
        is_inside = is_inside & (at >= 0) & (at < size)
    within = [2 * axis + 2 for axis in space]
    wins = pixels.equal(Expr(builder, pooled).unsqueeze(*within)) | pixels.not_equal(pixels)  # a NaN wins, too
    return position.where(wins & is_inside, TO_THE_END).reduce(ops.Reduction.MIN, within).tensor
