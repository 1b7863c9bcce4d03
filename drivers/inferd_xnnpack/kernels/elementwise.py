"""Elementwise operations of floats, integers and booleans. A chain of them is fused into one pass over memory."""

import math
from collections.abc import Sequence

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_xnnpack.kernels.table import INDEX_TYPES, NIBBLE_TYPES, kernel, kernel_for
from inferd_xnnpack.runtime.builder import ProgramBuilder, element_type
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Fields, Stage, extents, strided
from inferd_xnnpack.runtime.views import View

_KINDS = (ops.Unary, ops.Binary, ops.Compare, ops.Where, ops.Clamp, ops.Convert)
_TYPES = (ElementType.FLOAT32, ElementType.BOOL, *INDEX_TYPES)
_DIVISIONS = ("divide", "floor_divide", "modulo", "remainder")
#: An operand whose neighbours lie further apart is transposed first, which uses the cache better.
_MAX_INNER_STRIDE = 4


def _operation(node: Node) -> int | None:
    """The node's `element_operation` in `interface.h`, if it has one."""
    operand = node.inputs[-1]
    family = "FLOAT" if operand.dtype is ElementType.FLOAT32 else "INTEGER"
    number: int | None = getattr(native(), f"{family}_{node.op.label.upper()}", None)
    return number


def _takes(op: ops.Operation, node: Node) -> bool:
    readable = (*_TYPES, *NIBBLE_TYPES) if isinstance(op, ops.Convert) else _TYPES
    has_types = node.output.dtype in _TYPES and all(x.dtype in readable for x in node.inputs)
    return has_types and not any(x.quantization for x in node.tensors) and _operation(node) is not None


@kernel(*_KINDS, takes=_takes)
def add_alone(op: ops.Operation, builder: ProgramBuilder, node: Node) -> None:
    add_elementwise(builder, [node])


def is_elementwise(node: Node) -> bool:
    return isinstance(node.op, _KINDS) and kernel_for(node) is not None


def fits_one_stage(nodes: Sequence[Node]) -> bool:
    """A stage's rejection is blamed on its last node, so no other node may divide integers."""
    if any(node.op.label in _DIVISIONS and node.output.dtype.is_integer for node in nodes[:-1]):
        return False
    return bool(len(nodes) <= native().MAX_INSTRUCTIONS and len(_inputs_of(nodes)) <= native().MAX_OPERANDS)


def add_elementwise(builder: ProgramBuilder, nodes: Sequence[Node]) -> None:
    """Only the last node's result is stored. The others are computed at its shape."""
    inputs = _inputs_of(nodes)
    y = nodes[-1].output
    numbers = {x: number for number, x in enumerate([*inputs, *(node.output for node in nodes)])}
    views = [_operand(builder, x).broadcast(builder.shapes.shape(y)) for x in inputs]
    stage = Stage("elementwise", nodes)
    output = builder.placed_result(y, must_be_dense=True)
    stage.rejection = "an integer is divided by zero"
    stage.fill(
        shape=extents(output.shape),
        input_count=len(inputs),
        instruction_count=len(nodes),
        inputs=stage.array("strided", [*map(strided, views)]),
        input_types=stage.array("element_type", [element_type(x.dtype) for x in inputs]),
        instructions=stage.array("element_instruction", [_instruction(node, numbers) for node in nodes]),
        output=output,
    )
    builder.add(stage)


def _inputs_of(nodes: Sequence[Node]) -> list[Tensor]:
    made = {node.output for node in nodes}
    return [*dict.fromkeys(x for node in nodes for x in node.inputs if x not in made)]


def _operand(builder: ProgramBuilder, x: Tensor) -> View:
    view = builder.view(x)
    strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size != 1]
    inner_stride = strides[-1] if strides else 0
    is_near = isinstance(inner_stride, int) and abs(inner_stride) <= _MAX_INNER_STRIDE
    is_transposed = not is_near and 1 in view.strides
    return builder.dense(x) if is_transposed else view


def _instruction(node: Node, numbers: dict[Tensor, int]) -> Fields:
    op = node.op
    operands = [numbers[x] for x in node.inputs]
    condition = operands.pop(0) if isinstance(op, ops.Where) else operands[0]
    low = -math.inf
    high = math.inf
    if isinstance(op, ops.Unary):
        low = op.alpha
    elif isinstance(op, ops.Binary):
        low, high = op.activation
    elif isinstance(op, ops.Clamp):
        low, high = op.bounds
    return {
        "operation": _operation(node),
        "result_type": element_type(node.output.dtype),
        "a": operands[0],
        "b": operands[-1],
        "c": condition,
        "low": low,
        "high": high,
    }
