"""Gathers and scatters at indices that are known only at run time, and the update of a cache."""

from inferd.graph import ElementType, Node, SymInt, Tensor, ops, sizes
from inferd_xnnpack.kernels.table import INDEX_TYPES, OUT_OF_RANGE, kernel
from inferd_xnnpack.runtime.builder import ProgramBuilder, element_type
from inferd_xnnpack.runtime.stage import Stage, extents, strided
from inferd_xnnpack.runtime.views import View


def _has_plain_indices(op: ops.Operation, node: Node) -> bool:
    return node.inputs[1].dtype in INDEX_TYPES


def _table(builder: ProgramBuilder, x: Tensor) -> View:
    """A gather reads no further than its rows, so a large constant is never copied to give it padding."""
    return builder.constant(x.value) if x.is_constant else builder.dense(x)


def _lookup(kind: str, node: Node, data: View, axes: range, indices: View, dtype: ElementType, rows: View) -> Stage:
    has_index_tuples = isinstance(node.op, ops.GatherNd | ops.ScatterNd)
    stage = Stage(kind, [node], struct="lookup", has_resize=kind == "scatter")
    stage.rejection = OUT_OF_RANGE
    return stage.fill(
        data=data,
        rows=rows,
        indices=indices,
        index_type=element_type(dtype),
        addressed=extents(data.shape[axes.start : axes.stop]),
        outer=sizes.product(data.shape[: axes.start]),
        count=sizes.product(indices.shape[:-1] if has_index_tuples else indices.shape),
        inner=sizes.product(data.shape[axes.stop :]),
        element_bytes=data.buffer.element_bytes,
        wraps=isinstance(node.op, ops.Indexed) and node.op.wrap_negative,
    )


def add_gather(
    builder: ProgramBuilder, node: Node, data: View, axes: range, indices: View, dtype: ElementType, output: View
) -> None:
    """The data, the indices and the output must be dense."""
    builder.add(_lookup("gather", node, data, axes, indices, dtype, output))


def _addressed_axes(indices: Tensor) -> range:
    return range(indices.shape[-1] or 0)


@kernel(ops.Gather, ops.GatherNd, takes=_has_plain_indices)
def gather(op: ops.Gather | ops.GatherNd, builder: ProgramBuilder, node: Node) -> None:
    x, indices = node.inputs
    if isinstance(op, ops.Gather) and indices.is_constant and not indices.rank:
        view = builder.view(x)
        index = int(indices.value)
        size = view.shape[op.axis]
        if not isinstance(size, int) or index in op.valid_indices(size):
            position: SymInt = index + size if index < 0 and op.wrap_negative else index
            builder.require(sizes.at_least(position, 0) * sizes.less(position, size))
            builder.alias(node.output, view.at(op.axis, position))
            return
    axes = range(op.axis, op.axis + 1) if isinstance(op, ops.Gather) else _addressed_axes(indices)
    data = _table(builder, x)
    positions = builder.dense(indices)
    add_gather(builder, node, data, axes, positions, indices.dtype, builder.result(node.output))


@kernel(ops.ScatterNd, takes=lambda op, node: _has_plain_indices(op, node) and not op.combine)
def scatter(op: ops.ScatterNd, builder: ProgramBuilder, node: Node) -> None:
    """For state that is updated in place, the input is the result, so the copy does nothing."""
    x, indices, updates = node.inputs
    source = builder.view(x)
    positions = builder.dense(indices)
    rows = builder.dense(updates)
    output = builder.result(node.output)
    builder.copy(source, output, node)
    stage = _lookup("scatter", node, output, _addressed_axes(indices), positions, indices.dtype, rows)
    builder.add(stage.fill(may_be_in_place=builder.is_in_place(node.output)))


@kernel(ops.GatherElements, takes=_has_plain_indices)
def gather_elements(op: ops.GatherElements, builder: ProgramBuilder, node: Node) -> None:
    x, indices = node.inputs
    data = builder.view(x)
    positions = builder.dense(indices)
    stage = Stage("gather_elements", [node]).fill(
        shape=extents(positions.shape),
        data=strided(data),
        indices=positions,
        index_type=element_type(indices.dtype),
        output=builder.result(node.output),
        axis=op.axis,
        size=data.shape[op.axis],
        element_bytes=data.buffer.element_bytes,
        wraps=op.wrap_negative,
    )
    stage.rejection = OUT_OF_RANGE
    builder.add(stage)


@kernel(ops.UpdateCache, takes=lambda op, node: node.inputs[2].dtype is ElementType.INT64)
def update_cache(op: ops.UpdateCache, builder: ProgramBuilder, node: Node) -> None:
    past, update = map(builder.with_dense_rows, node.inputs[:2])
    starts = builder.dense(node.inputs[2])
    output = builder.result(node.output)
    batch, heads, length, width = output.shape
    stage = Stage("update_cache", [node]).fill(
        past=strided(past),
        update=strided(update),
        output=strided(output),
        starts=starts,
        batch=batch,
        heads=heads,
        past_length=past.shape[2],
        update_length=update.shape[2],
        length=length,
        width=width,
        element_bytes=output.buffer.element_bytes,
        is_in_place=builder.is_in_place(node.output),
    )
    stage.rejection = "position {value} is outside a past of {size} tokens"
    builder.add(stage)
