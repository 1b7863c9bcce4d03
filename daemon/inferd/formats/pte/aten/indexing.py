"""Operators that look up and update elements by position."""

from dataclasses import dataclass

from inferd.formats.pte.aten.movement import take_slice
from inferd.formats.pte.aten.table import Call, Int, as_tensor, operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.ops import BinaryFunction
from inferd.graph.shapes import inverse_permutation, positive_axis, require


@operator("embedding.out")
def embedding(call: Call, table: Tensor, ids: Tensor, padding_id: int, by_frequency: bool, sparse: bool) -> Tensor:
    return call.builder.add(ops.Gather(0, wrap_negative=False), table, ids)


@operator("select_copy.int_out")
def select(call: Call, x: Tensor, dim: int, index: Int) -> Tensor:
    return call.builder.add(ops.Gather(positive_axis(dim, x.rank)), x, as_tensor(index))


@operator("index_select.out")
def index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    op = ops.Gather(positive_axis(dim, x.rank), wrap_negative=False)
    return call.builder.add(op, x, indices if indices.rank else call.builder.reshape(indices, [1]))


@operator("gather.out")
def gather(call: Call, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    return call.builder.add(ops.GatherElements(positive_axis(dim, x.rank), wrap_negative=False), x, indices)


@operator("nonzero.out")
def nonzero(call: Call, x: Tensor) -> Tensor:
    return call.builder.add(ops.NonZero(), x)


@dataclass(frozen=True)
class _Addressing:
    """Advanced indexing in terms of `GatherNd`, which indexes leading axes only."""

    #: Brings the indexed axes to the front.
    order: tuple[int, ...]
    positions: Tensor
    #: Takes what `GatherNd` gives to what PyTorch does.
    result_order: tuple[int, ...]


def _address(builder: GraphBuilder, x: Tensor, indices: list[Tensor | None]) -> _Addressing:
    per_axis: list[Tensor | None] = []
    for index in indices:
        if index and index.dtype in (ElementType.BOOL, ElementType.UINT8):
            found = builder.add(ops.NonZero(), index)
            per_axis += [builder.add(ops.Gather(1), found, as_tensor(axis)) for axis in range(index.rank)]
        else:
            per_axis.append(index and builder.convert(index, ElementType.INT64))
    indexed = {axis: index for axis, index in enumerate(per_axis) if index}
    require(indexed and len(per_axis) <= x.rank, "the indices do not fit the rank")
    first, *others = indexed.values()
    for other in others:  # only for its shape, which is that of all indices broadcast together
        first = builder.binary(BinaryFunction.MAXIMUM, first, other)
    shape = builder.sizes(first)
    columns = (builder.unsqueeze(builder.broadcast(index, shape), [-1]) for index in indexed.values())
    rest = [axis for axis in range(x.rank) if axis not in indexed]
    # The axes of the indices take the place of indexed axes that are adjacent, and otherwise come first.
    leading = min(indexed) if max(indexed) - min(indexed) == len(indexed) - 1 else 0
    kept = range(first.rank, first.rank + len(rest))
    return _Addressing(
        (*indexed, *rest),
        builder.add(ops.Concat(first.rank), *columns),
        (*kept[:leading], *range(first.rank), *kept[leading:]),
    )


@operator("index.Tensor_out")
def index(call: Call, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    builder, address = call.builder, _address(call.builder, x, indices)
    found = builder.add(ops.GatherNd(), builder.transpose(x, address.order), address.positions)
    return builder.transpose(found, address.result_order)


@operator("index_put.out", "index_put_")
def index_put(call: Call, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    builder, address = call.builder, _address(call.builder, x, indices)
    x, positions = builder.transpose(x, address.order), address.positions
    shape = builder.sizes(positions)[:-1] + builder.sizes(x)[positions.shape[-1] :]
    if values.rank > len(shape):
        values = builder.squeeze(values, range(values.rank - len(shape)))
    values = builder.broadcast(call.cast(values), [shape[axis] for axis in address.result_order])
    updates = builder.transpose(values, inverse_permutation(address.result_order))
    updated = builder.add(ops.ScatterNd(combine=ops.Reduction.SUM if accumulate else None), x, positions, updates)
    return builder.transpose(updated, inverse_permutation(address.order))


@operator("slice_scatter.out")
def slice_scatter(
    call: Call, x: Tensor, values: Tensor, dim: int, start: Int | None, stop: Int | None, step: int
) -> Tensor:
    axis = positive_axis(dim, x.rank)
    every = call.builder.add(ops.Range(), *map(as_tensor, (0, call.builder.size(x, axis), 1)))
    return index_put(call, x, [*[None] * axis, take_slice(call, every, 0, start, stop, step)], values, False)
