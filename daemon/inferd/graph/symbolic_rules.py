"""Each operation's shape rule for symbolic sizes, with the conditions under which it takes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from inferd.graph import ops, sizes
from inferd.graph.graph import Node
from inferd.graph.limits import MAX_ELEMENTS
from inferd.graph.ops.window import axis_padding
from inferd.graph.sizes import Function, SymInt, at_least, equal, less, maximum, minimum, real_call, select
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.symbolic import SymbolicShapes

SymShape = tuple[SymInt, ...]
#: None is a size that the rule cannot give.
_Result = Sequence[SymInt | None]
_Rule = TypeVar("_Rule", bound=Callable[..., _Result])

_RULES: dict[type[ops.Operation], Callable[..., _Result]] = {}


class Span(NamedTuple):
    """The positions that a slice takes along one axis."""

    first: SymInt
    length: SymInt


class _RuleContext:
    """The node that a shape rule is applied to. The rule records the node's conditions through it."""

    def __init__(self, symbolic: SymbolicShapes, node: Node) -> None:
        self.symbolic = symbolic
        self.node = node

    def sizes_in(self, position: int) -> list[SymInt]:
        return self.symbolic.sizes_in(self.node.inputs[position])

    def require(self, holds: SymInt) -> None:
        self.symbolic.require(holds, self.node)

    def require_equal(self, first: SymInt, second: SymInt) -> SymInt:
        """Requires two sizes to be equal, and returns the one that is a number, if either is."""
        if first != second:
            self.require(equal(first, second))
        return second if isinstance(second, int) else first

    def broadcast(self, *shapes: Sequence[SymInt]) -> SymShape:
        rank = max(map(len, shapes))
        padded: list[SymShape] = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        result = []
        for along in zip(*padded, strict=True):
            joint, conditions = _broadcast_axis(along) if len(set(along)) > 1 else (along[0], ())
            result.append(joint)
            for holds in conditions:
                self.require(holds)
        return tuple(result)

    def require_broadcasts_to(self, shape: SymShape, *others: SymShape) -> SymShape:
        """Requires the other shapes to broadcast to the first, and returns it."""
        return tuple(map(self.require_equal, shape, self.broadcast(shape, *others)))


@lru_cache(maxsize=256)  # the layers of a model repeat a few cases
def _broadcast_axis(along: SymShape) -> tuple[SymInt, tuple[SymInt, ...]]:
    """Returns the size that these broadcast to, and the conditions under which they do."""
    joint = sizes.broadcast(along)
    # If an operand has the joint size, its parts have been tested against each other.
    tested = {1, *sizes.broadcast_parts(joint)} if joint in along else {1}
    untested = (size for size in along if not tested.issuperset(sizes.broadcast_parts(size)))
    return joint, tuple(maximum(equal(size, joint), equal(size, 1)) for size in untested)


def shape_of_result(symbolic: SymbolicShapes, node: Node) -> _Result | None:
    """Applies the shape rule of the node's operation. Returns None if it has none."""
    rule = _RULES.get(type(node.op))
    return rule(node.op, _RuleContext(symbolic, node), *map(symbolic.shape, node.inputs)) if rule else None


def slice_spans(symbolic: SymbolicShapes, node: Node) -> dict[int, Span]:
    """Returns the span that a slice takes of each axis that it cuts."""
    op = node.op
    assert isinstance(op, ops.Slice)
    x, starts, stops = node.inputs
    spans = {}
    for axis, start, stop, step in zip(
        op.axes, symbolic.sizes_in(starts), symbolic.sizes_in(stops), op.steps, strict=True
    ):
        size = symbolic.shape(x)[axis]
        shift = int(step < 0)
        first, end = (_clamped(symbolic, bound, size, shift) for bound in (start, stop))
        distance = end - first if step > 0 else first - end
        distance = select(symbolic.is_negative(distance), 0, distance) if distance == size else maximum(distance, 0)
        stride = min(abs(step), MAX_ELEMENTS)  # a longer one takes the same, and would overflow a driver's 64 bits
        spans[axis] = Span(first, (distance + stride - 1) // stride)
    return spans


def _clamped(symbolic: SymbolicShapes, bound: SymInt, size: SymInt, shift: int) -> SymInt:
    """Clamps a slice's bound to its axis. `shift` is 1 for a slice that runs backwards, whose bounds are one lower."""
    if bound == 0 and not shift:
        return 0
    if isinstance(bound, int) and abs(bound) > MAX_ELEMENTS:  # no axis is so long
        return size - shift if bound > 0 else -shift
    return select(symbolic.is_negative(bound), maximum(bound + size, -shift), minimum(bound, size - shift))


def _rule(*kinds: type[ops.Operation]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@_rule(ops.Convert, ops.Reinterpret, ops.Unary, ops.Clamp, ops.LogSoftmax, ops.Cumulative)
def _same(op: Any, ctx: _RuleContext, x: SymShape) -> _Result:
    return x


@_rule(ops.Check)
def _check(op: ops.Check, ctx: _RuleContext, x: SymShape, _: SymShape) -> _Result:
    conditions = ctx.symbolic.values(ctx.node.inputs[1])
    if conditions is not None:
        for holds in conditions.flat:
            ctx.require(holds)
    return x


@_rule(ops.Binary, ops.Compare, ops.Where, ops.Softmax)
def _broadcasting(op: Any, ctx: _RuleContext, *operands: SymShape) -> _Result:
    return ctx.broadcast(*operands)


@_rule(ops.LayerNorm, ops.RmsNorm)
def _norm(op: Any, ctx: _RuleContext, x: SymShape, *parameters: SymShape) -> _Result:
    return ctx.require_broadcasts_to(x, *parameters)


@_rule(ops.Rotary)
def _rotary(op: ops.Rotary, ctx: _RuleContext, x: SymShape, cos: SymShape, sin: SymShape) -> _Result:
    return *ctx.broadcast(x[:-1], cos[:-1], sin[:-1]), x[-1]


@_rule(ops.Bitcast)
def _bitcast(op: ops.Bitcast, ctx: _RuleContext, x: SymShape) -> _Result:
    output = ctx.node.output
    if output.rank < len(x):
        ctx.require_equal(x[-1], op.dtype.size // ctx.node.inputs[0].dtype.size)
    return (*x, None)[: output.rank]


@_rule(ops.Fourier)
def _fourier(op: ops.Fourier, ctx: _RuleContext, x: SymShape) -> _Result:
    return *x[:-1], ctx.require_equal(x[-1], 2)


def _windows(ctx: _RuleContext, window: ops.Window, x: SymShape, kernel: Sequence[SymInt]) -> list[SymInt]:
    counts = []
    for axis, (size, taps) in enumerate(zip(x[1:3], kernel, strict=True)):
        assert isinstance(taps, int)
        stride = window.strides[axis]
        if window.fit is not ops.Fit.FLOOR:
            ctx.require(at_least(size, 1))
        if window.fit in (ops.Fit.SAME, ops.Fit.SAME_LOWER):
            counts.append((size - 1) // stride + 1)
            continue
        before, after = axis_padding(window, axis, size, taps)
        slack = size + before + after - window.extent(axis, taps)
        is_empty = at_least(size, 1) * less(-2 * stride, slack) * less(slack, 0) if window.may_overhang else 0
        ctx.require(maximum(at_least(slack, 0), is_empty))
        counts.append(select(is_empty, 0, slack // stride + 1))
    return counts


@_rule(ops.Conv)
def _conv(op: ops.Conv, ctx: _RuleContext, x: SymShape, weights: SymShape, *_: SymShape) -> _Result:
    ctx.require_equal(x[3], weights[3] * op.groups)
    return x[0], *_windows(ctx, op.window, x, weights[1:3]), weights[0]


@_rule(ops.ConvTranspose)
def _conv_transpose(op: ops.ConvTranspose, ctx: _RuleContext, x: SymShape, weights: SymShape, *_: SymShape) -> _Result:
    ctx.require_equal(x[3], weights[3] * op.groups)
    result = []
    for axis, taps in enumerate(ctx.node.inputs[1].fixed_shape[1:3]):
        spread = (x[axis + 1] - 1) * op.window.strides[axis] + op.window.extent(axis, taps)
        result.append(spread + op.output_padding[axis] - sum(op.window.padding[axis]))
        ctx.require(at_least(x[axis + 1], 1))
        ctx.require(at_least(result[-1], 1))
    return x[0], *result, weights[0]


@_rule(ops.MaxPool, ops.AveragePool)
def _pool(op: ops.Pool, ctx: _RuleContext, x: SymShape) -> _Result:
    for size in x[1:3]:
        ctx.require(at_least(size, 1))
    return x[0], *_windows(ctx, op.window, x, op.kernel), x[3]


@_rule(ops.Resize)
def _resize(op: ops.Resize, ctx: _RuleContext, x: SymShape, _: SymShape) -> _Result:
    for size in (*x[1:3], *ctx.sizes_in(1)):
        ctx.require(at_least(size, 1))
    return x[0], *ctx.sizes_in(1), x[3]


@_rule(ops.FullyConnected)
def _fully_connected(op: Any, ctx: _RuleContext, x: SymShape, weights: SymShape, *_: SymShape) -> _Result:
    ctx.require_equal(x[-1], weights[1])
    return *x[:-1], weights[0]


@_rule(ops.Matmul)
def _matmul(op: Any, ctx: _RuleContext, left: SymShape, right: SymShape) -> SymShape:
    ctx.require_equal(left[-1], right[-2])
    return *ctx.broadcast(left[:-2], right[:-2]), left[-2], right[-1]


@_rule(ops.Attention)
def _attention(
    op: ops.Attention, ctx: _RuleContext, queries: SymShape, keys: SymShape, values: SymShape, *mask: SymShape
) -> _Result:
    if op.group_size > 1:
        keys, values = ((*x[:-3], x[-3] * op.group_size, *x[-2:]) for x in (keys, values))
    scores = _matmul(op, ctx, queries, (*keys[:-2], keys[-1], keys[-2]))
    return _matmul(op, ctx, ctx.broadcast(scores, *mask), values)


@_rule(ops.SpanAttention)
def _span_attention(
    op: ops.SpanAttention, ctx: _RuleContext, queries: SymShape, keys: SymShape, values: SymShape, *spans: SymShape
) -> _Result:
    for ours, theirs in zip((queries[0], queries[3], *values[:3]), (keys[0], keys[3], *keys[:3]), strict=True):
        ctx.require_equal(ours, theirs)
    ctx.require_broadcasts_to((queries[0], queries[2]), *spans)
    return *queries[:3], values[3]


@_rule(ops.UpdateCache)
def _update_cache(op: Any, ctx: _RuleContext, past: SymShape, new: SymShape, starts: SymShape, _: SymShape) -> _Result:
    (length,) = ctx.sizes_in(3)
    ctx.require(at_least(length, 0))
    batch, heads, width = (ctx.require_equal(new[axis], past[axis]) for axis in (0, 1, 3))
    ctx.require_equal(batch, starts[0])
    return batch, heads, length, width


@_rule(ops.Reduce, ops.ArgReduce)
def _reduce(op: ops.Reduce | ops.ArgReduce, ctx: _RuleContext, x: SymShape) -> _Result:
    axes = op.axes if isinstance(op, ops.Reduce) else (op.axis,)
    if isinstance(op, ops.ArgReduce):
        ctx.require(at_least(x[op.axis], 1))
    return [1 if axis in axes else size for axis, size in enumerate(x) if op.keep_dims or axis not in axes]


@_rule(ops.TopK)
def _top_k(op: ops.TopK, ctx: _RuleContext, x: SymShape, _: SymShape) -> _Result:
    (count,) = ctx.sizes_in(1)
    ctx.require(at_least(count, 0) * at_least(x[op.axis], count))
    return *x[: op.axis], count, *x[op.axis + 1 :]


@_rule(ops.Random)
def _random(op: ops.Random, ctx: _RuleContext, _: SymShape) -> _Result:
    return _require_non_negative(ctx, ctx.sizes_in(0))


@_rule(ops.Range)
def _range(op: ops.Range, ctx: _RuleContext, *_: SymShape) -> _Result:
    if not ctx.node.output.real_type.is_integer:
        return [_length_of_real_range(ctx)]
    (start,), (stop,), (step,) = map(ctx.sizes_in, range(3))
    ctx.require(1 - equal(step, 0))
    length = -((start - stop) // step) if step != 0 else 0
    length = length if ctx.symbolic.is_negative(length) == 0 else maximum(length, 0)
    last = start + (length - 1) * step
    if isinstance(step, int):
        ctx.symbolic.extremes[ctx.node.output] = (start, last) if step > 0 else (last, start)
    return [length]


def _length_of_real_range(ctx: _RuleContext) -> SymInt | None:
    bounds = [values.item() for values in map(ctx.symbolic.values, ctx.node.inputs) if values is not None]
    if len(bounds) < len(ctx.node.inputs):
        return None
    start, stop, step = bounds
    count = real_call(Function.REAL_DIVIDE, real_call(Function.REAL_SUBTRACT, stop, start), step)
    ctx.require(equal(real_call(Function.REAL_SUBTRACT, count, count), 0))  # only a finite number leaves zero
    length = real_call(Function.TRUNCATE, real_call(Function.REAL_CEIL, count))
    # Positive floats sort as their bits do. A count past 64 bits would be truncated to 0.
    ctx.require(less(count, sizes.bits_of_real(2.0**63)))
    return maximum(length, 0)


def _require_non_negative(ctx: _RuleContext, listed: list[SymInt]) -> list[SymInt]:
    for size in listed:
        ctx.require(1 - ctx.symbolic.is_negative(size))
    return listed


def _keep_extremes(ctx: _RuleContext) -> None:
    if (extremes := ctx.symbolic.extremes.get(ctx.node.inputs[0])) is not None:
        ctx.symbolic.extremes[ctx.node.output] = extremes


@_rule(ops.Reshape)
def _reshape(op: ops.Reshape, ctx: _RuleContext, x: SymShape, _: SymShape) -> _Result:
    _keep_extremes(ctx)
    listed = ctx.sizes_in(1)
    total = sizes.product(x)
    if all(ctx.symbolic.is_negative(size) == 0 for size in listed):
        ctx.require_equal(total, sizes.product(listed))
        return listed
    are_inferred = [0 if ctx.symbolic.is_negative(size) == 0 else equal(size, -1) for size in listed]
    inferred_as_one = [select(is_inferred, 1, size) for is_inferred, size in zip(are_inferred, listed, strict=True)]
    given = _require_non_negative(ctx, inferred_as_one)
    inferred_count = sum(are_inferred)
    divisor = sizes.product(given)
    ctx.require(at_least(1, inferred_count))
    ctx.require(select(inferred_count, at_least(divisor, 1), 1))
    quotient = sizes.floor_divide(total, divisor) if inferred_count != 0 else 1
    ctx.require(equal(total, divisor * select(inferred_count, quotient, 1)))
    return [select(is_inferred, quotient, size) for is_inferred, size in zip(are_inferred, given, strict=True)]


@_rule(ops.Transpose)
def _transpose(op: ops.Transpose, ctx: _RuleContext, x: SymShape) -> _Result:
    _keep_extremes(ctx)
    return [x[axis] for axis in op.permutation]


@_rule(ops.Broadcast)
def _broadcast(op: ops.Broadcast, ctx: _RuleContext, x: SymShape, _: SymShape) -> _Result:
    _keep_extremes(ctx)
    return ctx.broadcast(x, _require_non_negative(ctx, ctx.sizes_in(1)))


@_rule(ops.Concat)
def _concat(op: ops.Concat, ctx: _RuleContext, first: SymShape, *others: SymShape) -> _Result:
    result = list(first)
    for other in others:
        # The later operand's sizes are kept. For a cache, those are the ones that the rest of the graph has too.
        result = [
            a + b if axis == op.axis else ctx.require_equal(b, a)
            for axis, (a, b) in enumerate(zip(result, other, strict=True))
        ]
    return result


@_rule(ops.Slice)
def _slice(op: ops.Slice, ctx: _RuleContext, x: SymShape, *_: SymShape) -> _Result:
    spans = slice_spans(ctx.symbolic, ctx.node)
    return [spans[axis].length if axis in spans else size for axis, size in enumerate(x)]


@_rule(ops.Pad)
def _pad(op: ops.Pad, ctx: _RuleContext, x: SymShape, _: SymShape) -> _Result:
    amounts = _require_non_negative(ctx, ctx.sizes_in(1))
    result = [before + size + after for size, before, after in zip(x, amounts, amounts[len(x) :], strict=False)]
    if op.mode is not ops.PadMode.CONSTANT:
        for old, new in zip(x, result, strict=True):
            ctx.require(maximum(at_least(old, 1), equal(new, old)))
    return result


def _require_in_range(op: ops.Indexed, ctx: _RuleContext, indices: Tensor, size: SymInt) -> None:
    if (extremes := ctx.symbolic.extremes.get(indices)) is not None:
        are_valid = at_least(extremes[0], -size if op.wrap_negative else 0) * less(extremes[1], size)
        ctx.require(maximum(are_valid, equal(ctx.symbolic.count(indices), 0)))


@_rule(ops.Gather)
def _gather(op: ops.Gather, ctx: _RuleContext, x: SymShape, indices: SymShape) -> _Result:
    _require_in_range(op, ctx, ctx.node.inputs[1], x[op.axis])
    return *x[: op.axis], *indices, *x[op.axis + 1 :]


@_rule(ops.GatherElements)
def _gather_elements(op: ops.GatherElements, ctx: _RuleContext, x: SymShape, indices: SymShape) -> _Result:
    for axis, (size, wanted) in enumerate(zip(x, indices, strict=True)):
        ctx.require(1 if axis == op.axis else at_least(size, wanted))
    return indices


@_rule(ops.GatherNd)
def _gather_nd(op: Any, ctx: _RuleContext, x: SymShape, indices: SymShape) -> SymShape:
    depth = indices[-1]
    assert isinstance(depth, int)
    return *indices[:-1], *x[depth:]


@_rule(ops.ScatterNd)
def _scatter_nd(op: ops.ScatterNd, ctx: _RuleContext, x: SymShape, indices: SymShape, updates: SymShape) -> _Result:
    for wanted, size in zip(_gather_nd(op, ctx, x, indices), updates, strict=True):
        ctx.require_equal(wanted, size)
    return x
