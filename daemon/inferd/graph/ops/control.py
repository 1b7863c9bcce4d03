"""Branches and loops. A body is a closed graph: whatever it needs from outside is among the node's operands."""

from collections.abc import Sequence
from typing import ClassVar

from inferd.graph.enums import ElementType
from inferd.graph.graph import Graph
from inferd.graph.ops.base import Operation
from inferd.graph.shapes import common_shape, compatible, require
from inferd.graph.tensor import Tensor


class ControlFlow(Operation, frozen=True):
    feature_level: ClassVar[int] = 4


def _require_fit(given: Sequence[Tensor], taken: Sequence[Tensor], what: str) -> None:
    fits = len(given) == len(taken) and all(
        a.encoding == b.encoding and compatible(a.shape, b.shape) for a, b in zip(given, taken, strict=True)
    )
    require(fits, f"{what}: {list(given)} do not fit {list(taken)}")


def _require_condition(operands: Sequence[Tensor]) -> None:
    require(operands and operands[0].dtype is ElementType.BOOL and not operands[0].rank, "the condition must be a bool")


class If(ControlFlow, frozen=True):
    """Operands: a condition, then the inputs of both bodies. The first body runs if it is true, else the second."""

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        _require_condition(operands)
        require(len(bodies) == 2, "it needs two bodies")
        for body in bodies:
            _require_fit(operands[1:], body.inputs, "the inputs of a branch")
        taken, other = (body.outputs for body in bodies)
        require([a.encoding for a in taken] == [b.encoding for b in other], "the branches give different types")
        return tuple(a.with_shape(common_shape(a.shape, b.shape)) for a, b in zip(taken, other, strict=True))


class While(ControlFlow, frozen=True):
    """Operands: the carried values, of which the first is the condition, then values that never change.

    The body takes all of them and gives the next carried values. It runs for as long as the condition is true, perhaps
    never. The outputs are the last carried values.
    """

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        _require_condition(operands)
        require(len(bodies) == 1 and bodies[0].outputs, "it needs one body, which gives the next condition")
        (body,) = bodies
        carried = body.inputs[: len(body.outputs)]
        _require_fit(operands, body.inputs, "the inputs of a loop")
        _require_fit(body.outputs, carried, "the results of a loop")
        return tuple(tensor.with_shape(tensor.shape) for tensor in carried)
