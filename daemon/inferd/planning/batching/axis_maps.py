"""For each operation, the axes along which it treats every position by itself, and where they go in its output."""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops

#: For each axis of an operand, the output's axis that it becomes. None is an axis whose positions are mixed or moved.
AxisMap = Sequence[int | None]


def axis_maps_of(node: Node) -> list[AxisMap]:
    """Gives a map for each of the first operands. Later operands have none, nor has an operation that is not listed."""
    x = node.inputs[0]
    rank = node.outputs[0].rank
    match op := node.op:
        case ops.Convert() | ops.Reinterpret() | ops.Unary() | ops.Clamp() | ops.Binary() | ops.Compare() | ops.Where():
            return _aligned(node.inputs, rank)
        case ops.Softmax(axis) | ops.LogSoftmax(axis) | ops.Cumulative(_, axis) | ops.Concat(axis):
            return _aligned(node.inputs, rank, [axis])
        case ops.GatherElements(axis):
            return _aligned(node.inputs, rank, [axis])
        case ops.LayerNorm(axis):
            return _aligned(node.inputs, rank, range(axis, rank))
        case ops.RmsNorm() | ops.Rotary():
            return _aligned(node.inputs, rank, [rank - 1])
        case ops.FullyConnected() if op.input_grid is not ops.InputGrid.TENSOR:
            return _aligned([x], rank, [rank - 1])
        case ops.Conv() | ops.ConvTranspose() | ops.TreeEnsemble():
            return [_leading(x, 1)]
        case ops.MaxPool() | ops.AveragePool():
            return _aligned([x], rank, [axis + 1 for axis in (0, 1) if _pools_along(op, axis)])
        case ops.Resize():
            return _aligned([x], rank, [1, 2])
        case ops.TopK(axis):
            return _aligned([x], rank, [axis])
        case ops.Broadcast() | ops.Pad() | ops.Slice():  # The rules check that the axis keeps its size and order.
            return _aligned([x], rank)
        case ops.Transpose(permutation):
            return [[permutation.index(axis) for axis in range(rank)]]
        case ops.Bitcast():
            return [_leading(x, rank)]
        case ops.Fourier() | ops.Determinant():
            return [_leading(x, x.rank - 2)]
        case ops.Reduce(_, axes):
            return [_reduced(x, axes, op.keep_dims)]
        case ops.ArgReduce(_, axis):
            return [_reduced(x, [axis], op.keep_dims)]
        case ops.Matmul():
            left, right = _aligned(node.inputs, rank)
            return [[*left[:-1], None], [*right[:-2], None, right[-1]]]
        case ops.Attention():
            queries, keys, values, *mask = _aligned(node.inputs, rank, [rank - 1])
            return [queries, [*keys[:-2], None, None], [*values[:-2], None, None], *mask]
        case ops.SpanAttention():
            return [_leading(operand, int(operand.rank > 1)) for operand in node.inputs]
        case ops.UpdateCache():
            return [_leading(operand, 1) for operand in node.inputs[:3]]
        case ops.Gather(axis):
            end = axis + node.inputs[1].rank
            return [[*range(axis), None, *range(end, rank)], range(axis, end)]
        case ops.GatherNd():
            indices = node.inputs[1]
            return [_trailing(x, rank - indices.rank + 1, rank), _leading(indices, indices.rank - 1)]
        case ops.ScatterNd():
            _, indices, updates = node.inputs
            whole = updates.rank - indices.rank + 1
            return [_trailing(x, whole, rank), _leading(indices, 0), _trailing(updates, whole, rank)]
    return []


def _pools_along(op: ops.Pool, axis: int) -> bool:
    return (op.kernel[axis], op.window.strides[axis], op.window.padding[axis]) != (1, 1, (0, 0))


def _aligned(operands: Sequence[Tensor], rank: int, mixed: Sequence[int] = ()) -> list[AxisMap]:
    """Aligns the operands' last axes with the output's, as broadcasting does. `mixed` are axes of the output."""
    return [[None if axis in mixed else axis for axis in range(rank - x.rank, rank)] for x in operands]


def _leading(x: Tensor, count: int) -> AxisMap:
    return [axis if axis < count else None for axis in range(x.rank)]


def _trailing(x: Tensor, count: int, rank: int) -> AxisMap:
    return [*[None] * (x.rank - count), *range(rank - count, rank)]


def _reduced(x: Tensor, axes: Sequence[int], keep_dims: bool) -> AxisMap:
    kept = [axis for axis in range(x.rank) if keep_dims or axis not in axes]
    return [None if axis in axes else kept.index(axis) for axis in range(x.rank)]
