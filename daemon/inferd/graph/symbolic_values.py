"""The elements of the small tensors in which a graph computes with sizes, as symbolic integers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from inferd.graph import ops, sizes
from inferd.graph.enums import ElementType
from inferd.graph.graph import Node
from inferd.graph.quantization import Array
from inferd.graph.shapes import element_count
from inferd.graph.sizes import Expression, Function, SymInt, equal, less, real_call, select
from inferd.graph.tensor import MAX_TRACKED_ELEMENTS, Tensor

if TYPE_CHECKING:
    from inferd.graph.symbolic import SymbolicShapes

_INTEGER = (ElementType.INT32, ElementType.INT64)
_REAL = (ElementType.FLOAT32, ElementType.FLOAT64)
_TRACKED = (*_INTEGER, *_REAL, ElementType.BOOL)

_Formula = Callable[..., SymInt]


def _truncating_divide(x: SymInt, divisor: SymInt) -> SymInt:
    rounds_up = 1 - equal(less(x, 0), less(divisor, 0))
    return select(rounds_up, -sizes.floor_divide(-x, divisor), sizes.floor_divide(x, divisor))


#: These tables give the formula of an operation by its label.
_INTEGER_FORMULAS: dict[str, _Formula] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncating_divide,
    "floor_divide": sizes.floor_divide,
    "modulo": lambda x, divisor: x - sizes.floor_divide(x, divisor) * divisor,
    "remainder": lambda x, divisor: x - _truncating_divide(x, divisor) * divisor,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "negate": operator.neg,
    "abs": lambda x: sizes.maximum(x, -x),
    "square": lambda x: x * x,
    "equal": equal,
    "not_equal": lambda a, b: 1 - equal(a, b),
    "less": less,
    "less_equal": lambda a, b: 1 - less(b, a),
    "greater": lambda a, b: less(b, a),
    "greater_equal": sizes.at_least,
}
_BOOL_FORMULAS: dict[str, _Formula] = {
    "not": lambda x: 1 - x,
    "and": sizes.minimum,
    "or": sizes.maximum,
    "xor": _INTEGER_FORMULAS["not_equal"],
    "equal": equal,
    "not_equal": _INTEGER_FORMULAS["not_equal"],
}
_REAL_FUNCTIONS = {
    "add": Function.REAL_ADD,
    "subtract": Function.REAL_SUBTRACT,
    "multiply": Function.REAL_MULTIPLY,
    "divide": Function.REAL_DIVIDE,
    "floor": Function.REAL_FLOOR,
    "ceil": Function.REAL_CEIL,
}
_DIVISIONS = ("divide", "floor_divide", "modulo", "remainder")
_REDUCTIONS: dict[ops.Reduction, _Formula] = {
    ops.Reduction.SUM: operator.add,
    ops.Reduction.PRODUCT: operator.mul,
    ops.Reduction.MAX: sizes.maximum,
    ops.Reduction.MIN: sizes.minimum,
}


def values_of_constant(x: Tensor) -> Array | None:
    if not is_tracked(x):
        return None
    whole = x.value.astype(np.float64).view(np.int64) if x.dtype in _REAL else x.value.astype(np.int64)
    return whole.astype(object)


def values_of_result(symbolic: SymbolicShapes, node: Node) -> Array | None:
    """Returns the symbolic elements of the node's output, or None unless they follow from those of its operands."""
    output = node.output
    if not is_tracked(output):
        return None
    if isinstance(node.op, ops.ShapeOf):
        return np.array(symbolic.shape(node.inputs[0]), object)
    operands = []
    for x in node.inputs:
        if (values := symbolic.values(x)) is None:
            return None
        operands.append(values)
    infer_values = _moved if node.op.moves_data else _computed
    result = infer_values(symbolic, node, *operands)
    if result is None:
        return None
    result = np.asarray(result, object).reshape(output.fixed_shape)
    may_wrap = output.dtype in _INTEGER and not all(_fits(x, output.dtype) for x in result.flat)
    return None if may_wrap else result


def is_tracked(x: Tensor) -> bool:
    """Returns whether the tensor is small and simple enough to have symbolic elements."""
    count = element_count(x.shape)
    return x.dtype in _TRACKED and not x.quantization and x.is_fixed and (count or 0) <= MAX_TRACKED_ELEMENTS


def _fits(x: SymInt, dtype: ElementType) -> bool:
    """Returns whether `x` is safe from overflow.

    Arithmetic on actual sizes does not wrap, but on a huge constant it may.
    """
    numbers = x.terms.values() if isinstance(x, Expression) else [x]
    limits = (-(2**31), 2**31 - 1) if isinstance(x, Expression) else dtype.limits
    return all(limits[0] <= number <= limits[1] for number in numbers)


def _are_numbers(*operands: Array) -> bool:
    return all(isinstance(value, int) for operand in operands for value in operand.flat)


def _moved(symbolic: SymbolicShapes, node: Node, x: Array, *others: Array) -> Array | None:
    match op := node.op:
        case ops.Reshape():
            return x if x.size == element_count(node.output.shape) else None
        case ops.Transpose():
            return x.transpose(op.permutation)
        case ops.Broadcast():
            return np.broadcast_to(x, node.output.fixed_shape)
        case ops.Concat():
            return np.concatenate([x, *others], op.axis)
        case ops.Slice() if _are_numbers(*others):
            index = [slice(None)] * x.ndim
            for axis, start, stop, step in zip(op.axes, *others, op.steps, strict=True):
                index[axis] = slice(start, stop, step)
            return x[tuple(index)]
        case ops.Gather() if _are_numbers(*others):
            valid = op.valid_indices(x.shape[op.axis])
            return x.take(others[0].astype(np.intp), op.axis) if all(at in valid for at in others[0].flat) else None
        case ops.Check():
            for holds in others[0].flat:
                symbolic.require(holds, node)
            return x
    return None


def _computed(symbolic: SymbolicShapes, node: Node, *operands: Array) -> Array | None:
    op = node.op
    source = node.inputs[0].dtype if node.inputs else None
    if isinstance(op, ops.Reduce) and source not in _REAL and operands[0].size and op.function in _REDUCTIONS:
        result = operands[0]
        for axis in op.axes:
            result = np.frompyfunc(_REDUCTIONS[op.function], 2, 1).reduce(result, axis, keepdims=True)
        return result
    formula = _formula(node)
    if formula is None:
        return None
    if op.label in _DIVISIONS and source in _INTEGER:
        for divisor in operands[1].flat:
            symbolic.require(1 - equal(divisor, 0), node)
    return np.asarray(np.frompyfunc(formula, len(operands), 1)(*operands), object)


def _formula(node: Node) -> _Formula | None:
    op = node.op
    target = node.output.dtype
    if isinstance(op, ops.Where):
        return select
    if isinstance(op, ops.Convert):
        return _conversion(node.inputs[0].dtype, target)
    if not isinstance(op, ops.Unary | ops.Binary | ops.Compare):
        return None
    if isinstance(op, ops.Binary) and op.activation != ops.UNBOUNDED:
        return None
    if node.inputs[0].dtype not in _REAL:
        return (_INTEGER_FORMULAS if node.inputs[0].dtype in _INTEGER else _BOOL_FORMULAS).get(op.label)
    if op.label not in _REAL_FUNCTIONS:
        return None
    return lambda *operands: _stored(real_call(_REAL_FUNCTIONS[op.label], *operands), target)


def _conversion(source: ElementType, target: ElementType) -> _Formula | None:
    if target in _REAL:
        return lambda x: _stored(x if source in _REAL else real_call(Function.TO_REAL, x), target)
    if source in _REAL:
        return partial(real_call, Function.TRUNCATE) if target in _INTEGER else None
    return (lambda x: x) if target in _INTEGER else (lambda x: 1 - equal(x, 0))


def _stored(real: SymInt, dtype: ElementType) -> SymInt:
    return real_call(Function.TO_SINGLE, real) if dtype is ElementType.FLOAT32 else real
