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


class _Site:
    """The node that a shape rule is applied to. The rule records the node's conditions through it."""

    def __init__(self, known: SymbolicShapes, node: Node) -> None:
        self.known = known
        self.node = node

    def sizes_in(self, position: int) -> list[SymInt]:
        return self.known.sizes_in(self.node.inputs[position])

    def require(self, holds: SymInt) -> None:
        self.known.require(holds, self.node)

    def same(self, first: SymInt, second: SymInt) -> SymInt:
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

    def fits(self, shape: SymShape, *others: SymShape) -> SymShape:
        """Requires the other shapes to broadcast to the first, and returns it."""
        return tuple(map(self.same, shape, self.broadcast(shape, *others)))


@lru_cache(maxsize=256)  # the layers of a model repeat a few cases
def _broadcast_axis(along: SymShape) -> tuple[SymInt, tuple[SymInt, ...]]:
    """Returns the size that these broadcast to, and the conditions under which they do."""
    joint = sizes.broadcast(along)
    # If an operand has the joint size, its parts have been tested against each other.
    tested = {1, *sizes.broadcast_parts(joint)} if joint in along else {1}
    untested = (size for size in along if not tested.issuperset(sizes.broadcast_parts(size)))
    return joint, tuple(maximum(equal(size, joint), equal(size, 1)) for size in untested)


def shape_of_result(known: SymbolicShapes, node: Node) -> _Result | None:
    """Applies the shape rule of the node's operation. Returns None if it has none."""
    rule = _RULES.get(type(node.op))
    return rule(node.op, _Site(known, node), *map(known.shape, node.inputs)) if rule else None


def slice_spans(known: SymbolicShapes, node: Node) -> dict[int, Span]:
    """Returns the span that a slice takes of each axis that it cuts."""
    op = node.op
    assert isinstance(op, ops.Slice)
    x, starts, stops = node.inputs
    spans = {}
    for axis, start, stop, step in zip(op.axes, known.sizes_in(starts), known.sizes_in(stops), op.steps, strict=True):
        size = known.shape(x)[axis]
        shift = int(step < 0)
        first, end = (_clamped(known, bound, size, shift) for bound in (start, stop))
        distance = end - first if step > 0 else first - end
        distance = select(known.is_negative(distance), 0, distance) if distance == size else maximum(distance, 0)
        stride = min(abs(step), MAX_ELEMENTS)  # a longer one takes the same, and would overflow a driver's 64 bits
        spans[axis] = Span(first, (distance + stride - 1) // stride)
    return spans


def _clamped(known: SymbolicShapes, bound: SymInt, size: SymInt, shift: int) -> SymInt:
    """Clamps a slice's bound to its axis. `shift` is 1 for a slice that runs backwards, whose bounds are one lower."""
    if bound == 0 and not shift:
        return 0
    if isinstance(bound, int) and abs(bound) > MAX_ELEMENTS:  # no axis is so long
        return size - shift if bound > 0 else -shift
    return select(known.is_negative(bound), maximum(bound + size, -shift), minimum(bound, size - shift))


def _rule(*kinds: type[ops.Operation]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@_rule(ops.Convert, ops.Reinterpret, ops.Unary, ops.Clamp, ops.LogSoftmax, ops.Cumulative)
def _same(op: Any, site: _Site, x: SymShape) -> _Result:
    return x


@_rule(ops.Check)
def _check(op: ops.Check, site: _Site, x: SymShape, _: SymShape) -> _Result:
    conditions = site.known.values(site.node.inputs[1])
    if conditions is not None:
        for holds in conditions.flat:
            site.require(holds)
    return x


@_rule(ops.Binary, ops.Compare, ops.Where, ops.Softmax)
def _broadcasting(op: Any, site: _Site, *operands: SymShape) -> _Result:
    return site.broadcast(*operands)


@_rule(ops.LayerNorm, ops.RmsNorm)
def _norm(op: Any, site: _Site, x: SymShape, *parameters: SymShape) -> _Result:
    return site.fits(x, *parameters)


@_rule(ops.Rotary)
def _rotary(op: ops.Rotary, site: _Site, x: SymShape, cos: SymShape, sin: SymShape) -> _Result:
    return *site.broadcast(x[:-1], cos[:-1], sin[:-1]), x[-1]


@_rule(ops.Bitcast)
def _bitcast(op: ops.Bitcast, site: _Site, x: SymShape) -> _Result:
    output = site.node.output
    if output.rank < len(x):
        site.same(x[-1], op.dtype.size // site.node.inputs[0].dtype.size)
    return (*x, None)[: output.rank]


@_rule(ops.Fourier)
def _fourier(op: ops.Fourier, site: _Site, x: SymShape) -> _Result:
    return *x[:-1], site.same(x[-1], 2)


def _windows(site: _Site, window: ops.Window, x: SymShape, kernel: Sequence[SymInt]) -> list[SymInt]:
    counts = []
    for axis, (size, taps) in enumerate(zip(x[1:3], kernel, strict=True)):
        assert isinstance(taps, int)
        stride = window.strides[axis]
        if window.fit is not ops.Fit.FLOOR:
            site.require(at_least(size, 1))
        if window.fit in (ops.Fit.SAME, ops.Fit.SAME_LOWER):
            counts.append((size - 1) // stride + 1)
            continue
        before, after = axis_padding(window, axis, size, taps)
        slack = size + before + after - window.extent(axis, taps)
        is_empty = at_least(size, 1) * less(-2 * stride, slack) * less(slack, 0) if window.may_overhang else 0
        site.require(maximum(at_least(slack, 0), is_empty))
        counts.append(select(is_empty, 0, slack // stride + 1))
    return counts


@_rule(ops.Conv)
def _conv(op: ops.Conv, site: _Site, x: SymShape, weights: SymShape, *_: SymShape) -> _Result:
    site.same(x[3], weights[3] * op.groups)
    return x[0], *_windows(site, op.window, x, weights[1:3]), weights[0]


@_rule(ops.ConvTranspose)
def _conv_transpose(op: ops.ConvTranspose, site: _Site, x: SymShape, weights: SymShape, *_: SymShape) -> _Result:
    site.same(x[3], weights[3] * op.groups)
    result = []
    for axis, taps in enumerate(site.node.inputs[1].fixed_shape[1:3]):
        spread = (x[axis + 1] - 1) * op.window.strides[axis] + op.window.extent(axis, taps)
        result.append(spread + op.output_padding[axis] - sum(op.window.padding[axis]))
        site.require(at_least(x[axis + 1], 1))
        site.require(at_least(result[-1], 1))
    return x[0], *result, weights[0]


@_rule(ops.MaxPool, ops.AveragePool)
def _pool(op: ops.Pool, site: _Site, x: SymShape) -> _Result:
    for size in x[1:3]:
        site.require(at_least(size, 1))
    return x[0], *_windows(site, op.window, x, op.kernel), x[3]


@_rule(ops.Resize)
def _resize(op: ops.Resize, site: _Site, x: SymShape, _: SymShape) -> _Result:
    for size in (*x[1:3], *site.sizes_in(1)):
        site.require(at_least(size, 1))
    return x[0], *site.sizes_in(1), x[3]


@_rule(ops.FullyConnected)
def _fully_connected(op: Any, site: _Site, x: SymShape, weights: SymShape, *_: SymShape) -> _Result:
    site.same(x[-1], weights[1])
    return *x[:-1], weights[0]


@_rule(ops.Matmul)
def _matmul(op: Any, site: _Site, left: SymShape, right: SymShape) -> SymShape:
    site.same(left[-1], right[-2])
    return *site.broadcast(left[:-2], right[:-2]), left[-2], right[-1]


@_rule(ops.Attention)
def _attention(
    op: ops.Attention, site: _Site, queries: SymShape, keys: SymShape, values: SymShape, *mask: SymShape
) -> _Result:
    if op.group_size > 1:
        keys, values = ((*x[:-3], x[-3] * op.group_size, *x[-2:]) for x in (keys, values))
    scores = _matmul(op, site, queries, (*keys[:-2], keys[-1], keys[-2]))
    return _matmul(op, site, site.broadcast(scores, *mask), values)


@_rule(ops.SpanAttention)
def _span_attention(
    op: ops.SpanAttention, site: _Site, queries: SymShape, keys: SymShape, values: SymShape, *spans: SymShape
) -> _Result:
    for ours, theirs in zip((queries[0], queries[3], *values[:3]), (keys[0], keys[3], *keys[:3]), strict=True):
        site.same(ours, theirs)
    site.fits((queries[0], queries[2]), *spans)
    return *queries[:3], values[3]


@_rule(ops.UpdateCache)
def _update_cache(op: Any, site: _Site, past: SymShape, new: SymShape, starts: SymShape, _: SymShape) -> _Result:
    (length,) = site.sizes_in(3)
    site.require(at_least(length, 0))
    batch, heads, width = (site.same(new[axis], past[axis]) for axis in (0, 1, 3))
    site.same(batch, starts[0])
    return batch, heads, length, width


@_rule(ops.Reduce, ops.ArgReduce)
def _reduce(op: ops.Reduce | ops.ArgReduce, site: _Site, x: SymShape) -> _Result:
    axes = op.axes if isinstance(op, ops.Reduce) else (op.axis,)
    if isinstance(op, ops.ArgReduce):
        site.require(at_least(x[op.axis], 1))
    return [1 if axis in axes else size for axis, size in enumerate(x) if op.keep_dims or axis not in axes]


@_rule(ops.TopK)
def _top_k(op: ops.TopK, site: _Site, x: SymShape, _: SymShape) -> _Result:
    (count,) = site.sizes_in(1)
    site.require(at_least(count, 0) * at_least(x[op.axis], count))
    return *x[: op.axis], count, *x[op.axis + 1 :]


@_rule(ops.Random)
def _random(op: ops.Random, site: _Site, _: SymShape) -> _Result:
    return _natural(site, site.sizes_in(0))


@_rule(ops.Range)
def _range(op: ops.Range, site: _Site, *_: SymShape) -> _Result:
    if not site.node.output.real_type.is_integer:
        return [_length_of_real_range(site)]
    (start,), (stop,), (step,) = map(site.sizes_in, range(3))
    site.require(1 - equal(step, 0))
    length = -((start - stop) // step) if step != 0 else 0
    length = length if site.known.is_negative(length) == 0 else maximum(length, 0)
    last = start + (length - 1) * step
    if isinstance(step, int):
        site.known.extremes[site.node.output] = (start, last) if step > 0 else (last, start)
    return [length]


def _length_of_real_range(site: _Site) -> SymInt | None:
    bounds = [values.item() for values in map(site.known.values, site.node.inputs) if values is not None]
    if len(bounds) < len(site.node.inputs):
        return None
    start, stop, step = bounds
    count = real_call(Function.REAL_DIVIDE, real_call(Function.REAL_SUBTRACT, stop, start), step)
    site.require(equal(real_call(Function.REAL_SUBTRACT, count, count), 0))  # only a finite number leaves zero
    length = real_call(Function.TRUNCATE, real_call(Function.REAL_CEIL, count))
    # Positive floats sort as their bits do. A count past 64 bits would be truncated to 0.
    site.require(less(count, sizes.bits_of_real(2.0**63)))
    return maximum(length, 0)


def _natural(site: _Site, listed: list[SymInt]) -> list[SymInt]:
    for size in listed:
        site.require(1 - site.known.is_negative(size))
    return listed


def _keep_extremes(site: _Site) -> None:
    if (extremes := site.known.extremes.get(site.node.inputs[0])) is not None:
        site.known.extremes[site.node.output] = extremes


@_rule(ops.Reshape)
def _reshape(op: ops.Reshape, site: _Site, x: SymShape, _: SymShape) -> _Result:
    _keep_extremes(site)
    listed = site.sizes_in(1)
    total = sizes.product(x)
    if all(site.known.is_negative(size) == 0 for size in listed):
        site.same(total, sizes.product(listed))
        return listed
    are_inferred = [0 if site.known.is_negative(size) == 0 else equal(size, -1) for size in listed]
    inferred_as_one = [select(is_inferred, 1, size) for is_inferred, size in zip(are_inferred, listed, strict=True)]
    given = _natural(site, inferred_as_one)
    inferred_count = sum(are_inferred)
    divisor = sizes.product(given)
    site.require(at_least(1, inferred_count))
    site.require(select(inferred_count, at_least(divisor, 1), 1))
    quotient = sizes.floor_divide(total, divisor) if inferred_count != 0 else 1
    site.require(equal(total, divisor * select(inferred_count, quotient, 1)))
    return [select(is_inferred, quotient, size) for is_inferred, size in zip(are_inferred, given, strict=True)]


@_rule(ops.Transpose)
def _transpose(op: ops.Transpose, site: _Site, x: SymShape) -> _Result:
    _keep_extremes(site)
    return [x[axis] for axis in op.permutation]


@_rule(ops.Broadcast)
def _broadcast(op: ops.Broadcast, site: _Site, x: SymShape, _: SymShape) -> _Result:
    _keep_extremes(site)
    return site.broadcast(x, _natural(site, site.sizes_in(1)))


@_rule(ops.Concat)
def _concat(op: ops.Concat, site: _Site, first: SymShape, *others: SymShape) -> _Result:
    result = list(first)
    for other in others:
        # The later operand's sizes are kept. For a cache, those are the ones that the rest of the graph has too.
        result = [
            a + b if axis == op.axis else site.same(b, a) for axis, (a, b) in enumerate(zip(result, other, strict=True))
        ]
    return result


@_rule(ops.Slice)
def _slice(op: ops.Slice, site: _Site, x: SymShape, *_: SymShape) -> _Result:
    spans = slice_spans(site.known, site.node)
    return [spans[axis].length if axis in spans else size for axis, size in enumerate(x)]


@_rule(ops.Pad)
def _pad(op: ops.Pad, site: _Site, x: SymShape, _: SymShape) -> _Result:
    amounts = _natural(site, site.sizes_in(1))
    result = [before + size + after for size, before, after in zip(x, amounts, amounts[len(x) :], strict=False)]
    if op.mode is not ops.PadMode.CONSTANT:
        for old, new in zip(x, result, strict=True):
            site.require(maximum(at_least(old, 1), equal(new, old)))
    return result


def _require_in_range(op: ops.Indexed, site: _Site, indices: Tensor, size: SymInt) -> None:
    if (extremes := site.known.extremes.get(indices)) is not None:
        are_valid = at_least(extremes[0], -size if op.wrap_negative else 0) * less(extremes[1], size)
        site.require(maximum(are_valid, equal(site.known.count(indices), 0)))


@_rule(ops.Gather)
def _gather(op: ops.Gather, site: _Site, x: SymShape, indices: SymShape) -> _Result:
    _require_in_range(op, site, site.node.inputs[1], x[op.axis])
    return *x[: op.axis], *indices, *x[op.axis + 1 :]


@_rule(ops.GatherElements)
def _gather_elements(op: ops.GatherElements, site: _Site, x: SymShape, indices: SymShape) -> _Result:
    for axis, (size, wanted) in enumerate(zip(x, indices, strict=True)):
        site.require(1 if axis == op.axis else at_least(size, wanted))
    return indices


@_rule(ops.GatherNd)
def _gather_nd(op: Any, site: _Site, x: SymShape, indices: SymShape) -> SymShape:
    depth = indices[-1]
    assert isinstance(depth, int)
    return *indices[:-1], *x[depth:]


@_rule(ops.ScatterNd)
def _scatter_nd(op: ops.ScatterNd, site: _Site, x: SymShape, indices: SymShape, updates: SymShape) -> _Result:
    for wanted, size in zip(_gather_nd(op, site, x, indices), updates, strict=True):
        site.same(wanted, size)
    return x
