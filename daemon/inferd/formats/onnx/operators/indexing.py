"""Operators that read or write at positions that a tensor holds."""

from collections.abc import Callable

from inferd.formats.composites.arranging import full, iota, move_axis, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import scatter_elements, with_batch_positions
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction
from inferd.graph.shapes import positive_axis, require

#: This function takes the scatter operation, the target and the updates, and returns the result.
_Write = Callable[[ops.ScatterNd, Tensor, Tensor], Tensor]

_REDUCTIONS = {
    "none": None,
    "add": Reduction.SUM,
    "mul": Reduction.PRODUCT,
    "max": Reduction.MAX,
    "min": Reduction.MIN,
    "mean": Reduction.MEAN,
}


def _axis(node: OnnxNode, default: int = 0) -> int:
    return positive_axis(node.integer("axis", default), node.input(0).rank)


def _positions(node: OnnxNode) -> Tensor:
    indices = node.input(1)
    require(indices.rank, "the indices must not be a scalar")
    if indices.shape[-1] is None:
        raise UnsupportedError("positions of a length that is known only at run time")
    return indices


@operator("Gather")
def _gather(node: OnnxNode) -> Tensor:
    return node.builder.add(ops.Gather(_axis(node)), node.input(0), node.input(1))


@operator("GatherElements")
def _gather_elements(node: OnnxNode) -> Tensor:
    return node.builder.add(ops.GatherElements(_axis(node)), node.input(0), node.input(1))


@operator("GatherND")
def _gather_nd(node: OnnxNode) -> Expr:
    positions = with_batch_positions(node.builder, _positions(node), node.integer("batch_dims", 0))
    return node.expr(0).add(ops.GatherNd(), positions)


def _scatter(node: OnnxNode, x: Tensor, write: _Write, read: Callable[[Tensor], Tensor]) -> Tensor:
    """Adds a scatter with the node's `reduction`.

    `dequantize` gives, for each update, what a tensor like `x` has at the position that the update goes to.
    """
    builder = node.builder
    updates = node.input(2)
    combine = node.one_of("reduction", "none", _REDUCTIONS)
    if combine is not Reduction.MEAN:
        return write(ops.ScatterNd(combine=combine), x, updates)
    require(x.dtype is updates.dtype is not ElementType.BOOL, "a mean takes numbers of one type")
    wide_integer = x.dtype if x.dtype.size == 8 else ElementType.INT64
    wide = ElementType.FLOAT64 if x.dtype.is_float else wide_integer
    old, new = (Expr(builder, term).to(wide) for term in (x, updates))

    def summed(old: Expr, new: Expr) -> Expr:
        return Expr(builder, write(ops.ScatterNd(combine=Reduction.SUM), old.tensor, new.tensor))

    counts = summed(*(Expr(builder, full(builder, builder.sizes(term), 1, wide)) for term in (x, updates)))
    if wide.is_float:
        return (summed(old, new) / counts).to(x.dtype).tensor
    # Quotients and remainders are summed apart, since the plain sum may overflow.
    update_counts = read(counts.tensor)
    return (
        (summed(old // counts, new // update_counts) + summed(old % counts, new % update_counts) // counts)
        .to(x.dtype)
        .tensor
    )


@operator("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode) -> Tensor:
    builder = node.builder
    axis = _axis(node)
    indices = node.input(1)
    return _scatter(
        node,
        node.input(0),
        write=lambda op, x, new: scatter_elements(builder, op, x, axis, indices, new),
        read=lambda x: builder.add(ops.GatherElements(axis), x, indices),
    )


@operator("ScatterND")
def _scatter_nd(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    positions = _positions(node)
    is_whole = positions.shape[-1] == 0
    if is_whole:  # an empty position means the whole tensor, which is the only entry of a new first axis
        x = builder.unsqueeze(x, [0])
        positions = full(builder, [*builder.sizes(positions)[:-1], 1], 0, ElementType.INT64)
    result = _scatter(
        node,
        x,
        write=lambda op, x, new: builder.add(op, x, positions, new),
        read=lambda x: builder.add(ops.GatherNd(), x, positions),
    )
    return builder.squeeze(result, [0]) if is_whole else result


@operator("TensorScatter")
def _tensor_scatter(node: OnnxNode) -> Tensor:
    builder = node.builder
    cache = node.input(0)
    update = node.input(1)
    axis = _axis(node, -2)
    require(axis, "the axis must not be that of the batch")
    sizes = [builder.size(cache, 0), builder.size(update, axis)]
    starts = node.optional(2) or full(builder, sizes[:1], 0, ElementType.INT64)
    time_steps = Expr(builder, starts).to(ElementType.INT64).reshape([sizes[0], 1]) + iota(builder, sizes[1])
    if node.one_of("mode", "linear", {"linear": False, "circular": True}):
        time_steps %= builder.size(cache, axis)
    positions = stack(builder, [builder.broadcast(iota(builder, sizes[0], 0, 2).tensor, sizes), time_steps.tensor], -1)
    cache, update = (move_axis(builder, x, axis, 1) for x in (cache, update))
    return move_axis(builder, builder.add(ops.ScatterNd(wrap_negative=False), cache, positions, update), 1, axis)


@operator("OneHot")
def _one_hot(node: OnnxNode) -> Expr:
    indices = node.expr(0).to(ElementType.INT64)
    depth = node.expr(1).reshape([]).to(ElementType.INT64)
    rank = indices.tensor.rank + 1
    values = node.expr(2).reshape([2])
    axis = positive_axis(node.integer("axis", -1), rank)
    depth = depth.checked(depth >= 0, "the depth is negative")
    if node.opset >= 11:
        indices = (indices + depth).where(indices < 0, indices)
    is_hot = indices.unsqueeze(axis).equal(iota(node.builder, depth.size, axis, rank))
    return values.take(0, 1).where(is_hot, values.take(0, 0))
