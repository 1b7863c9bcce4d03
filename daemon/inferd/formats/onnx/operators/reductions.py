"""Operators that combine the elements along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from inferd.formats.composites.accumulating import cumulative
from inferd.formats.composites.arranging import reverse
from inferd.formats.composites.control import branch
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.lists import all_known, axis_matches, integer_list, other_axes, select
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis


class _Axes:
    """The axes that one node reduces, which may be known only at run time."""

    def __init__(self, node: OnnxNode, since: int) -> None:
        self._builder = node.builder
        self._rank = node.input(0).rank
        self._keep_dims = node.flag("keepdims", True)
        none_means_none = node.flag("noop_with_empty_axes")
        self._axes: Sequence[Size] = integer_list(node, "axes", 1, since, ()) or range(
            0 if none_means_none else self._rank
        )
        known = all_known(self._axes)
        self._known = None if known is None else {positive_axis(axis, self._rank) for axis in known}

    def reduce(self, function: Reduction, x: Expr) -> Expr:
        """Reduces `x` to the node's output shape."""
        if self._known is not None:
            return x.reduce(function, self._known, self._keep_dims) if self._known else x
        return self.finish(self.reduce_in_place(function, x))

    def reduce_in_place(self, function: Reduction, x: Expr) -> Expr:
        """Reduces `x`, and keeps each reduced axis with a size of 1."""
        if self._known is not None:
            return x.reduce(function, self._known, keep_dims=True) if self._known else x
        uses = axis_matches(self._builder, self._axes, self._rank).reduce(Reduction.SUM, [0])
        result = x.tensor

        def arm(axes: tuple[int, ...], x: Tensor, builder: GraphBuilder) -> list[Tensor]:
            return [builder.add(ops.Reduce(function, axes, keep_dims=True), x) if axes else x]

        for axis in range(self._rank):
            arms = partial(arm, (axis,), result), partial(arm, (), result)
            (result,) = branch(self._builder, uses.take(0, axis).tensor, *arms)
        return Expr(self._builder, result)

    def finish(self, x: Expr) -> Expr:
        """Reshapes a result of `reduce_in_place` to the node's output shape."""
        if self._keep_dims:
            return x
        if self._known is not None:
            return Expr(self._builder, self._builder.squeeze(x.tensor, [*self._known]))
        return x.add(ops.Reshape(), x.add(ops.ShapeOf()).take(0, other_axes(self._builder, self._axes, self._rank)))


def _real(x: Expr) -> Expr:
    return Expr(x.builder, widened(x.builder, x.tensor)) if x.tensor.real_type.is_float else x.to(ElementType.FLOAT64)


def _squares(x: Expr) -> Expr:
    return Expr(x.builder, widened(x.builder, x.tensor)).apply(UnaryFunction.SQUARE)


def _mean(axes: _Axes, x: Expr) -> Expr:
    if x.tensor.real_type.is_float:
        return axes.reduce(Reduction.MEAN, x)
    builder = x.builder
    wide = x if x.tensor.dtype.size == 8 else x.to(ElementType.INT64)
    total = axes.reduce(Reduction.SUM, wide)
    terms, sums = (Expr(builder, builder.product(builder.sizes(part.tensor))) for part in (x, total))
    return total / (terms // sums.maximum(1)).maximum(1).to(wide.tensor.dtype)


def _log_sum_exp(axes: _Axes, x: Expr) -> Expr:
    x = _real(x)
    largest = axes.reduce_in_place(Reduction.MAX, x)
    shift = largest.where(abs(largest) < math.inf, 0)
    total = axes.reduce_in_place(Reduction.SUM, (x - shift).apply(UnaryFunction.EXP))
    return axes.finish(total.apply(UnaryFunction.LOG) + shift)


_FORMULAS: dict[str, Callable[[_Axes, Expr], Expr]] = {
    "ReduceSum": lambda axes, x: axes.reduce(Reduction.SUM, x),
    "ReduceProd": lambda axes, x: axes.reduce(Reduction.PRODUCT, x),
    "ReduceMax": lambda axes, x: axes.reduce(Reduction.MAX, x),
    "ReduceMin": lambda axes, x: axes.reduce(Reduction.MIN, x),
    "ReduceMean": _mean,
    "ReduceL1": lambda axes, x: axes.reduce(Reduction.SUM, abs(x)),
    "ReduceSumSquare": lambda axes, x: axes.reduce(Reduction.SUM, _squares(x)),
    "ReduceL2": lambda axes, x: axes.reduce(Reduction.SUM, _squares(_real(x))).apply(UnaryFunction.SQRT),
    "ReduceLogSum": lambda axes, x: axes.reduce(Reduction.SUM, _real(x)).apply(UnaryFunction.LOG),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(name: str, node: OnnxNode) -> Expr:
    axes = _Axes(node, since=13 if name == "ReduceSum" else 18)
    return _FORMULAS[name](axes, node.expr(0)).to(node.input(0).real_type)


def _arg_reduce(function: Reduction, node: OnnxNode) -> Tensor | Expr:
    builder = node.builder
    x = node.input(0)
    op = ops.ArgReduce(function, positive_axis(node.integer("axis", 0), x.rank), node.flag("keepdims", True))
    if not node.flag("select_last_index"):
        return builder.add(op, x)
    return Expr(builder, builder.size(x, op.axis)) - 1 - builder.add(op, reverse(builder, x, [op.axis]))


def _cumulative(function: Reduction, node: OnnxNode) -> Tensor:
    x = node.input(0)
    is_exclusive = node.flag("exclusive")
    is_reversed = node.flag("reverse")

    def along(builder: GraphBuilder, axis: int) -> Tensor:
        return cumulative(builder, function, x, axis, is_exclusive, is_reversed)

    return select(node.builder, node.integer_input(1).size, x.rank, along, "axis")


for _name in _FORMULAS:
    operator(_name)(partial(_reduce, _name))
operator("ArgMax")(partial(_arg_reduce, Reduction.MAX))
operator("ArgMin")(partial(_arg_reduce, Reduction.MIN))
operator("CumSum")(partial(_cumulative, Reduction.SUM))
operator("CumProd")(partial(_cumulative, Reduction.PRODUCT))
