"""Elementwise operations of floats, integers and truths. A chain of them is one pass over memory."""

import math
from collections.abc import Sequence

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_xnnpack.kernels.table import INDEX_TYPES, NIBBLE_TYPES, kernel, kernel_for
from inferd_xnnpack.runtime.builder import Assembly, element_type
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Fields, Stage, extents, strided
from inferd_xnnpack.runtime.views import View

_KINDS = (ops.Unary, ops.Binary, ops.Compare, ops.Where, ops.Clamp, ops.Convert)
_TYPES = (ElementType.FLOAT32, ElementType.BOOL, *INDEX_TYPES)
_DIVISIONS = ("divide", "floor_divide", "modulo", "remainder")
#: An operand whose neighbours lie further apart is transposed first, which uses the cache better.
_MAX_STEP = 4


def _operation(node: Node) -> int | None:
    """Its number in `interface.h`, if it has one."""
    operand = node.inputs[-1]
    family = "FLOAT" if operand.dtype is ElementType.FLOAT32 else "INTEGER"
    number: int | None = getattr(native(), f"{family}_{node.op.label.upper()}", None)
    return number


def _takes(op: ops.Operation, node: Node) -> bool:
    readable = (*_TYPES, *NIBBLE_TYPES) if isinstance(op, ops.Convert) else _TYPES
    has_types = node.output.dtype in _TYPES and all(x.dtype in readable for x in node.inputs)
    return has_types and not any(x.quantization for x in node.tensors) and _operation(node) is not None


@kernel(*_KINDS, takes=_takes)
def add_alone(op: ops.Operation, assembly: Assembly, node: Node) -> None:
    add_formula(assembly, [node])


def is_elementwise(node: Node) -> bool:
    return isinstance(node.op, _KINDS) and kernel_for(node) is not None


def fits_one_formula(nodes: Sequence[Node]) -> bool:
    """A formula's rejection is blamed on its last node, so no other may divide integers."""
    if any(node.op.label in _DIVISIONS and node.output.dtype.is_integer for node in nodes[:-1]):
        return False
    return bool(len(nodes) <= native().MAX_STEPS and len(_inputs_of(nodes)) <= native().MAX_OPERANDS)


def add_formula(assembly: Assembly, nodes: Sequence[Node]) -> None:
    """Only the last node's result is stored. The others are computed at its shape."""
    inputs = _inputs_of(nodes)
    y = nodes[-1].output
    numbers = {x: number for number, x in enumerate([*inputs, *(node.output for node in nodes)])}
    views = [_operand(assembly, x).broadcast(assembly.shapes.shape(y)) for x in inputs]
    stage = Stage("formula", nodes)
    output = assembly.result(y)
    stage.rejection = "an integer is divided by zero"
    stage.fill(
        shape=extents(output.shape),
        input_count=len(inputs),
        step_count=len(nodes),
        inputs=stage.array("strided", [*map(strided, views)]),
        input_types=stage.array("element_type", [element_type(x.dtype) for x in inputs]),
        steps=stage.array("formula_step", [_step(node, numbers) for node in nodes]),
        output=output,
    )
    assembly.add(stage)


def _inputs_of(nodes: Sequence[Node]) -> list[Tensor]:
    made = {node.output for node in nodes}
    return [*dict.fromkeys(x for node in nodes for x in node.inputs if x not in made)]


def _operand(assembly: Assembly, x: Tensor) -> View:
    view = assembly.view(x)
    step = next((stride for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True) if size != 1), 0)
    is_transposed = not (isinstance(step, int) and abs(step) <= _MAX_STEP) and 1 in view.strides
    return assembly.dense(x) if is_transposed else view


def _step(node: Node, numbers: dict[Tensor, int]) -> Fields:
    op = node.op
    operands = [numbers[x] for x in node.inputs]
    condition = operands.pop(0) if isinstance(op, ops.Where) else operands[0]
    low = -math.inf
    high = math.inf
    if isinstance(op, ops.Unary):
        low = op.alpha
    elif isinstance(op, ops.Binary | ops.Clamp):
        low, high = op.activation if isinstance(op, ops.Binary) else op.bounds
    return {
        "operation": _operation(node),
        "type": element_type(node.output.dtype),
        "a": operands[0],
        "b": operands[-1],
        "c": condition,
        "low": low,
        "high": high,
    }
