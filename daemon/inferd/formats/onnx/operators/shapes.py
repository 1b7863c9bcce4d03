"""Operators that read a shape, or give the same elements another."""

from collections.abc import Sequence
from functools import partial

from inferd.formats.composites.arranging import elements, full
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.choices import either
from inferd.formats.onnx.lists import all_known, integer_list, of_fixed_length, other_axes, positive_axes
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.values import Value
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import element_count, positive_axis, require

#: Each free axis doubles the number of shapes that a `Squeeze` without axes can give.
_MAX_FREE_AXES_TO_SQUEEZE = 4


@operator("Identity", "MemcpyFromHost", "MemcpyToHost")
def _identity(node: OnnxNode) -> Value:
    return node.value(0)


@operator("Shape")
def _shape(node: OnnxNode) -> Tensor:
    x = node.input(0)
    shape = node.builder.add(ops.ShapeOf(), x)
    axes = range(x.rank)
    wanted = axes[node.integer("start", 0) : node.integer("end", x.rank)]
    return shape if wanted == axes else node.builder.slice(shape, 0, wanted.start, wanted.stop)


@operator("Size")
def _size(node: OnnxNode) -> Expr:
    return Expr(node.builder, node.builder.product(node.builder.sizes(node.input(0))))


@operator("Reshape")
def _reshape(node: OnnxNode) -> Tensor:
    """A size of 0 copies the input's, unless `allowzero` is set."""
    builder = node.builder
    x = node.input(0)
    shape = of_fixed_length(node.input(1), "sizes")
    require(shape.rank == 1, "the shape must be a list")
    sizes = elements(builder, shape)
    if node.flag("allowzero"):
        return builder.reshape(x, sizes)
    require(0 not in sizes[x.rank :], "a size of 0 has no axis to copy")
    copied = [axis for axis, size in enumerate(sizes) if size == 0]
    # Free sizes that are copied cancel, which may leave the inferred one known.
    rest = element_count([dim for axis, dim in enumerate(x.shape) if axis not in copied])
    stated = all_known([size for size in sizes if size not in (0, -1)])
    if rest and stated is not None and sizes.count(-1) == 1 and (divisor := element_count(stated)):
        sizes[sizes.index(-1)] = max(rest // divisor, 1)
    for axis, size in enumerate(sizes[: x.rank]):
        if axis in copied:
            sizes[axis] = builder.size(x, axis)
        elif isinstance(size, Tensor):
            sizes[axis] = Expr(builder, builder.size(x, axis)).where(Expr(builder, size).equal(0), size).size
    return builder.reshape(x, sizes)


@operator("Flatten")
def _flatten(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    axis = node.integer("axis", 1)
    axis = axis if axis == x.rank else positive_axis(axis, x.rank)
    sizes = builder.sizes(x)
    return builder.reshape(x, [builder.product(sizes[:axis]), builder.product(sizes[axis:])])


@operator("Unsqueeze")
def _unsqueeze(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    axes = integer_list(node, "axes", 1, 13)
    rank = x.rank + len(axes)
    if (known := all_known(axes)) is not None:
        return builder.unsqueeze(x, positive_axes(known, rank))
    places = builder.unsqueeze(other_axes(builder, axes, rank), [1])
    ones = full(builder, [rank], 1, ElementType.INT64)
    return builder.add(ops.Reshape(), x, builder.add(ops.ScatterNd(), ones, places, builder.add(ops.ShapeOf(), x)))


@operator("Squeeze")
def _squeeze(node: OnnxNode) -> Tensor | Sequence[Value]:
    builder = node.builder
    x = node.input(0)
    axes = integer_list(node, "axes", 1, 13, ())
    if not axes:
        if x.shape.count(None) > _MAX_FREE_AXES_TO_SQUEEZE:
            raise UnsupportedError(f"no axes, on more than {_MAX_FREE_AXES_TO_SQUEEZE} free dimensions")
        return _squeeze_all(x, builder.sizes(x), [], builder)
    if (known := all_known(axes)) is None:
        return builder.add(
            ops.Reshape(), x, Expr(builder, x).add(ops.ShapeOf()).take(0, other_axes(builder, axes, x.rank)).tensor
        )
    for axis in positive_axes(known, x.rank):
        require(x.shape[axis] in (1, None), f"axis {axis} of {x} does not have a size of 1")
    return builder.squeeze(x, known)


def _squeeze_all(x: Tensor, undecided: Sequence[Size], kept: Sequence[Size], builder: GraphBuilder) -> Sequence[Value]:
    """A free size goes too in a request where it is 1, so the rank may depend on the request."""
    if not undecided:
        return [builder.reshape(x, kept)]
    size, *rest = undecided
    arms = partial(_squeeze_all, x, rest, kept), partial(_squeeze_all, x, rest, [*kept, size])
    return either(builder, Expr(builder, size).equal(1).tensor, *arms)


@operator("Expand")
def _expand(node: OnnxNode) -> Tensor:
    builder = node.builder
    return builder.add(ops.Broadcast(), node.input(0), builder.reshape(of_fixed_length(node.input(1), "sizes"), [-1]))
