"""The small kernels of a model's bookkeeping: ranges, running totals, reductions of integers, and assertions."""

from inferd.graph import ElementType, Node, SymInt, ops, sizes
from inferd.graph.ops import Reduction
from inferd_xnnpack.kernels.table import INDEX_TYPES, kernel
from inferd_xnnpack.kernels.weighted_sum import WeightedSum, add_weighted_sum, is_short_sum
from inferd_xnnpack.runtime.builder import ProgramBuilder, element_type
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.registers import UnboundSizeError
from inferd_xnnpack.runtime.stage import Stage
from inferd_xnnpack.runtime.views import View

_REAL_TYPES = (ElementType.FLOAT32, ElementType.FLOAT64)


def add_index_range(
    builder: ProgramBuilder,
    node: Node,
    output: View,
    dtype: ElementType,
    *,
    first: SymInt,
    step: SymInt = 1,
    mode: ops.PadMode = ops.PadMode.CONSTANT,
    size: SymInt = 0,
) -> None:
    """Writes a range of indices. In a padding mode, each becomes the index below `size` that the padding repeats."""
    stage = Stage("index_range", [node]).fill(mode=getattr(native(), f"PAD_{mode.name}"), size=size)
    builder.add(stage.fill(first=first, step=step, count=output.shape[0], type=element_type(dtype), output=output))


@kernel(ops.Range, takes=lambda op, node: node.output.dtype in (*INDEX_TYPES, *_REAL_TYPES))
def make_range(op: ops.Range, builder: ProgramBuilder, node: Node) -> None:
    if node.output.dtype in _REAL_TYPES:
        _add_real_range(builder, node)
        return
    (first,), _, (step,) = map(builder.shapes.sizes_in, node.inputs)
    add_index_range(builder, node, builder.result(node.output), node.output.dtype, first=first, step=step)


def _add_real_range(builder: ProgramBuilder, node: Node) -> None:
    first, _, step = map(builder.shapes.values, node.inputs)
    if first is None or step is None:
        raise UnboundSizeError
    output = builder.result(node.output)
    stage = Stage("real_range", [node]).fill(first=first.item(), step=step.item(), count=output.shape[0])
    builder.add(stage.fill(is_double=node.output.dtype is ElementType.FLOAT64, output=output))


def _axes_of(op: ops.Reduce | ops.Cumulative) -> list[int]:
    return sorted(op.axes) if isinstance(op, ops.Reduce) else [op.axis]


def _is_simple_reduction(op: ops.Reduce | ops.Cumulative, node: Node) -> bool:
    """Whether it reduces neighbouring axes of integers, or is cumulative. XNNPACK has the reductions of floats."""
    x = node.inputs[0]
    axes = _axes_of(op)
    types = [*INDEX_TYPES, ElementType.BOOL]
    if isinstance(op, ops.Cumulative):
        types.append(ElementType.FLOAT32)
    is_plain = x.dtype in types and x.encoding == node.output.encoding and not x.quantization
    return is_plain and bool(axes) and axes[-1] - axes[0] == len(axes) - 1


@kernel(ops.Reduce, ops.Cumulative, takes=lambda op, node: _is_simple_reduction(op, node) or is_short_sum(node))
def reduce(op: ops.Reduce | ops.Cumulative, builder: ProgramBuilder, node: Node) -> None:
    (x,) = node.inputs
    if is_short_sum(node):
        add_weighted_sum(builder, WeightedSum((node,), x))
        return
    axes = _axes_of(op)
    source = builder.dense(x)
    lowest, highest = x.dtype.limits if x.dtype.is_integer else (0, 1)
    initial = {Reduction.SUM: 0, Reduction.PRODUCT: 1, Reduction.MAX: lowest, Reduction.MIN: highest}
    stage = Stage("reduction", [node]).fill(
        input=source,
        output=builder.result(node.output),
        type=element_type(x.dtype),
        function=getattr(native(), f"REDUCE_{op.function.name}"),
        is_cumulative=isinstance(op, ops.Cumulative),
        outer=sizes.product(source.shape[: axes[0]]),
        length=sizes.product(source.shape[axes[0] : axes[-1] + 1]),
        inner=sizes.product(source.shape[axes[-1] + 1 :]),
        initial=initial[op.function],
    )
    builder.add(stage)


@kernel(ops.Check)
def check(op: ops.Check, builder: ProgramBuilder, node: Node) -> None:
    x, condition = node.inputs
    stage = Stage("assertion", [node])
    stage.rejection = op.message
    builder.add(stage.fill(conditions=builder.dense(condition), count=builder.shapes.count(condition)))
    builder.alias(node.output, builder.view(x))
