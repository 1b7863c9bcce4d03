"""Pools over windows and over whole images."""

from collections.abc import Sequence
from dataclasses import replace

from inferd.formats.composites.arranging import elements, full, iota, pad
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.composites.windows import Geometry, pool, positions_of_maxima, to_channels_first, to_channels_last
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import as_real, as_stored
from inferd.formats.onnx.operators.convolutions import MAX_WINDOW, read_geometry
from inferd.formats.onnx.table import Results, operator
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require


def _read_window(call: Call, x: Tensor) -> tuple[list[int], Geometry]:
    kernel, geometry = (
        call.integers("kernel_shape"),
        read_geometry(call, x.rank - 2, call.flag("ceil_mode")),
    )
    geometry.check(x, kernel)
    require(all(0 < size <= MAX_WINDOW for size in kernel), "kernel_shape is out of range")
    return kernel, geometry


@operator("MaxPool")
def max_pool(call: Call) -> Results:
    builder, (kernel, geometry) = call.builder, _read_window(call, call.input(0))
    by_columns, real = call.flag("storage_order"), as_real(builder, call.input(0))
    x = to_channels_last(builder, real)
    pooled = pool(builder, ops.MaxPool, x, kernel, geometry)
    result = as_stored(builder, to_channels_first(builder, pooled), real)
    if not call.wants(1):
        return result
    batch, channels, *space = builder.sizes(real)
    within = Expr(builder, to_channels_first(builder, positions_of_maxima(builder, x, pooled, kernel, geometry)))
    if by_columns:
        rest, within = within, Expr(builder, 0)
        for size in reversed(space):
            rest, within = rest // size, within * size + rest % size
    plane = iota(builder, batch, 0, x.rank) * channels + iota(builder, channels, 1, x.rank)
    return result, plane * builder.product(space) + within


def _mean_with_zeros(builder: GraphBuilder, x: Tensor, kernel: Sequence[int], geometry: Geometry) -> Tensor:
    """The padding counts, also that which SAME chooses."""
    if geometry.fit in (ops.Fit.SAME, ops.Fit.SAME_LOWER):
        amounts = [geometry.padding(builder, axis, builder.size(x, axis + 1), size) for axis, size in enumerate(kernel)]
        before, after = zip((0, 0), *amounts, (0, 0), strict=True)
        x, geometry = pad(builder, x, before, after), replace(geometry, fit=ops.Fit.FLOOR)
    return pool(builder, ops.AveragePool, x, kernel, geometry, count_padding=True)


def average_channels_last(call: Call, x: Tensor) -> Tensor:
    kernel, geometry = _read_window(call, x)
    if call.flag("count_include_pad"):
        if geometry.fit is ops.Fit.CEIL and max(geometry.dilations) > 1:
            # ONNX's own test of this counts what lies past the padding, and ONNX Runtime does not.
            raise UnsupportedError("count_include_pad, ceil_mode and dilations together")
        return _mean_with_zeros(call.builder, x, kernel, geometry)
    return pool(call.builder, ops.AveragePool, x, kernel, geometry)


@operator("AveragePool")
def average_pool(call: Call) -> Tensor:
    return to_channels_first(call.builder, average_channels_last(call, to_channels_last(call.builder, call.input(0))))


def _powers(call: Call, x: Tensor) -> tuple[Expr, int]:
    values, p = Expr(call.builder, widened(call.builder, x)), call.integer("p", 2)
    require(p > 0, "p must be positive")
    return values.apply(UnaryFunction.SQUARE) if p == 2 else abs(values) if p == 1 else abs(values) ** p, p


def _root(total: Expr, p: int) -> Expr:
    return total.apply(UnaryFunction.SQRT) if p == 2 else total if p == 1 else total ** (1 / p)


@operator("LpPool")
def lp_pool(call: Call) -> Tensor:
    builder, x = call.builder, call.input(0)
    (kernel, geometry), (powers, p) = _read_window(call, x), _powers(call, to_channels_last(builder, x))
    if geometry.fit is ops.Fit.CEIL:  # the same windows, but all of full size
        settings = zip(geometry.after, geometry.strides, geometry.dilations, kernel, strict=True)
        after = [min(amount + stride - 1, (size - 1) * dilation) for amount, stride, dilation, size in settings]
        geometry = replace(geometry, after=after, fit=ops.Fit.FLOOR)
    total = Expr(builder, _mean_with_zeros(builder, powers.tensor, kernel, geometry)) * builder.product(kernel)
    return to_channels_first(builder, _root(total, p).to(x.dtype).tensor)


def _over_space(x: Expr, reduction: Reduction) -> Expr:
    require(x.tensor.rank >= 2, "the input has no channel axis")
    return x.reduce(reduction, range(2, x.tensor.rank), keep_dims=True)


@operator("GlobalAveragePool")
def global_average_pool(call: Call) -> Expr:
    return _over_space(call.expr(0), Reduction.MEAN)


@operator("GlobalMaxPool")
def global_max_pool(call: Call) -> Expr:
    return _over_space(call.expr(0), Reduction.MAX)


@operator("GlobalLpPool")
def global_lp_pool(call: Call) -> Expr:
    powers, p = _powers(call, call.input(0))
    return _root(_over_space(powers, Reduction.SUM), p).to(call.input(0).dtype)


@operator("MaxUnpool")
def max_unpool(call: Call) -> Expr:
    builder, x = call.builder, call.input(0)
    (kernel, geometry), sizes = _read_window(call, x), builder.sizes(x)
    if shape := call.optional(2):
        sizes = elements(builder, builder.reshape(shape, [x.rank]))
    else:
        for axis, size in enumerate(kernel):
            spread = (Expr(builder, sizes[axis + 2]) - 1) * geometry.strides[axis] + size
            sizes[axis + 2] = (spread - geometry.before[axis] - geometry.after[axis]).size
    count, zeros = builder.product(builder.sizes(x)), Expr(builder, full(builder, [builder.product(sizes)], 0, x.dtype))
    places, values = builder.reshape(call.input(1), [count, 1]), builder.reshape(x, [count])
    return zeros.add(ops.ScatterNd(wrap_negative=False), places, values).reshape(sizes)
