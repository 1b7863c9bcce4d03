"""Top-k, and the index of the largest or smallest element. Both are a merge sort that keeps only the best."""

from inferd.graph import Node, ops
from inferd_opencl.lowering.encodings import ALL_INTEGERS
from inferd_opencl.lowering.integers import as_on_the_cpu
from inferd_opencl.lowering.layouts import in_rows, reshaped, swap_with_last
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import Value, is_wide_integer

#: One launch merges so many sorted runs into one.
_FAN_IN = 16


def _refuse_integers(op: ops.TopK | ops.ArgReduce, node: Node) -> str | None:
    x = node.inputs[0]
    return f"it has no {op.label} of {x.encoding}" if is_wide_integer(x) else None


@lowering(ops.TopK, refusal=_refuse_integers, integers=ALL_INTEGERS)
def top_k(op: ops.TopK, lowered: LoweredGraph, node: Node) -> None:
    count = node.output.fixed_shape[op.axis]
    lowered[node.output] = _best(lowered, node, op.axis, count, op.largest, is_nan_best=op.largest)


@lowering(ops.ArgReduce, refusal=_refuse_integers, integers=ALL_INTEGERS)
def arg_reduce(op: ops.ArgReduce, lowered: LoweredGraph, node: Node) -> None:
    best = _best(lowered, node, op.axis, 1, op.function is ops.Reduction.MAX, is_nan_best=True)
    lowered[node.output] = reshaped(lowered, best, node.output.fixed_shape)


def _best(lowered: LoweredGraph, node: Node, axis: int, count: int, largest: bool, is_nan_best: bool) -> Value:
    """Returns the indices of the best `count` elements along the axis. Of equal ones, the earlier comes first."""
    swap = swap_with_last(axis, node.inputs[0].rank)
    x = in_rows(lowered, as_on_the_cpu(lowered, node.inputs[0]).transposed(swap))

    def entries(width: int) -> tuple[Value, Value]:
        shape = (*x.shape[:-1], width)
        return lowered.temporary(shape, is_integer=True), lowered.temporary(shape, is_integer=True)

    if not count:
        return entries(0)[1].transposed(swap)
    keys, indices = entries(x.width)
    lowered.launch("make_keys", x.work, *x.as_rows, largest, is_nan_best, keys, indices, x.width)
    run = 1
    while keys.width > run:
        merged_run = min(run * _FAN_IN, count)
        groups, rest = divmod(keys.width, run * _FAN_IN)
        merged = entries(groups * merged_run + min(rest, count))
        work = keys.width, keys.rows
        lowered.launch("merge_runs", work, keys, indices, run, _FAN_IN, *merged, merged_run, merged[0].width)
        keys, indices = merged
        run = merged_run
    return indices.transposed(swap)
