"""Convolutions and pools over any number of spatial axes, on our 2-D ones. Tensors are [batch, *space, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from msgspec.structs import replace

from inferd.formats.composites.arranging import dilate, iota, move_axis, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.shapes import require


@dataclass(frozen=True)
class Geometry:
    """An `ops.Window` with one value for each spatial axis."""

    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    fit: ops.Fit = ops.Fit.FLOOR

    def check(self, x: Tensor, *others: Sequence[object]) -> None:
        lengths = {len(values) for values in (self.strides, self.dilations, self.before, self.after, *others)}
        require(x.rank > 2 and lengths == {x.rank - 2}, f"{x} needs one of each setting for each spatial axis")
        require(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")

    def __getitem__(self, axes: slice) -> "Geometry":
        return Geometry(self.strides[axes], self.dilations[axes], self.before[axes], self.after[axes], self.fit)

    @property
    def window(self) -> ops.Window:
        """Of one or two axes."""
        (top, left), (bottom, right) = _pair(self.before, 0), _pair(self.after, 0)
        return ops.Window(_pair(self.strides, 1), _pair(self.dilations, 1), ((top, bottom), (left, right)), self.fit)

    def padding(self, builder: GraphBuilder, axis: int, size: Size, kernel: int) -> tuple[Size, Size]:
        """Explicit, or as SAME chooses it. What `Fit.CEIL` adds is not in it."""
        if self.fit in (ops.Fit.FLOOR, ops.Fit.CEIL):
            return self.before[axis], self.after[axis]
        stride, length = self.strides[axis], Expr(builder, size)
        total = ((length - 1) // stride * stride + (kernel - 1) * self.dilations[axis] + 1 - length).maximum(0)
        less, more = (total // 2).size, (total - total // 2).size
        return (less, more) if self.fit is ops.Fit.SAME else (more, less)


def _pair(values: Sequence[int], missing: int) -> ops.Pair:
    """A 1-D layer runs on images one pixel high."""
    return (missing, values[0]) if len(values) == 1 else (values[0], values[1])


def to_channels_last(builder: GraphBuilder, x: Tensor) -> Tensor:
    """From [batch, channels, *space], and likewise for weights. A pass cancels the transposes between layers."""
    return move_axis(builder, x, 1, -1)


def to_channels_first(builder: GraphBuilder, x: Tensor) -> Tensor:
    return move_axis(builder, x, -1, 1)


def transposed_weights(builder: GraphBuilder, weights: Tensor, groups: int) -> Tensor:
    """From [input channels, output channels / groups, *kernel] to what `convolve` takes."""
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
    """Weights are [output channels, *kernel, input channels / groups]. With `output_padding`, it is transposed."""
    geometry.check(x, weights.shape[2:], *([] if output_padding is None else [output_padding]))
    require(weights.is_fixed, "the weights must have a fixed shape")
    if x.rank > 4:
        return _sum_over_depth(builder, x, weights, bias, geometry, groups, output_padding)
    op: ops.Operation = ops.Conv(geometry.window, groups)
    if output_padding is not None:
        op = ops.ConvTranspose(geometry.window, groups, _pair(output_padding, 0))
    image, kernel = (builder.unsqueeze(operand, [1] * (x.rank == 3)) for operand in (x, weights))
    return builder.squeeze(builder.add(op, image, kernel, *filter(None, [bias])), [1] * (x.rank == 3))


def _sum_over_depth(
    builder: GraphBuilder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    output_padding: Sequence[int] | None,
) -> Tensor:
    """One convolution of the later axes for each step of the kernel along the first, which joins the batch."""
    dtype, depth = x.real_type, weights.fixed_shape[1]
    x = builder.convert(x, ElementType.FLOAT32 if dtype.is_half else dtype)
    stride, dilation = geometry.strides[0], geometry.dilations[0]
    reach, taps = (depth - 1) * dilation, range(depth)
    before, after = geometry.padding(builder, 0, builder.size(x, 1), depth)
    if output_padding is not None:
        x, stride, taps = dilate(builder, x, 1, stride), 1, taps[::-1]
        before, after = reach - geometry.before[0], reach - geometry.after[0] + output_padding[0]
    x = pad_axis(builder, x, 1, before, after)
    span = Expr(builder, builder.size(x, 1)) - reach
    span = span.checked(span > 0, "the input is too small for the kernel")
    batch, _, *rest = builder.sizes(x)
    planes = ((span - 1) // stride + 1).size

    def term(step: int) -> Expr:
        part = builder.slice(x, 1, step * dilation, (span + step * dilation).size, stride)
        merged = builder.reshape(part, [builder.product([batch, planes]), *rest])
        kernel = Expr(builder, weights).to(weights.real_type).take(1, taps[step]).tensor
        inner = None if output_padding is None else output_padding[1:]
        return Expr(builder, convolve(builder, merged, kernel, None if step else bias, geometry[1:], groups, inner))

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
    """Both kinds are separable, so the axes before the last two are pooled one at a time."""
    geometry.check(x, kernel)

    def of_images(images: Tensor, size: Sequence[int], part: Geometry) -> Tensor:
        op = kind(_pair(size, 1), part.window)
        return builder.add(replace(op, count_padding=True) if count_padding else op, images)

    if x.rank <= 4:
        lifted = [1] * (x.rank == 3)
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
    """For each result of a max pool, the row-major position in its image of the first pixel that holds it."""
    space = range(x.rank - 2)
    pixels, position, is_inside = Expr(builder, x), Expr(builder, 0), Expr(builder, 0).equal(0)
    # Each spatial axis becomes two: the windows, and the steps within one.
    for axis in space:
        size, rank = builder.size(x, axis + 1), 2 * len(space) + 2
        starts = iota(builder, builder.size(pooled, axis + 1), 0, 2) * geometry.strides[axis]
        steps = iota(builder, kernel[axis], 1, 2) * geometry.dilations[axis]
        at = starts + steps - geometry.padding(builder, axis, size, kernel[axis])[0]
        pixels = pixels.take(2 * axis + 1, at.maximum(0).minimum(Expr(builder, size) - 1))
        at = at.unsqueeze(*range(2 * axis + 1), *range(2 * axis + 3, rank))
        position, is_inside = position * size + at, is_inside & (at >= 0) & (at < size)
    within = [2 * axis + 2 for axis in space]
    wins = pixels.equal(Expr(builder, pooled).unsqueeze(*within)) | pixels.not_equal(pixels)  # a NaN wins, too
    return position.where(wins & is_inside, TO_THE_END).reduce(ops.Reduction.MIN, within).tensor
