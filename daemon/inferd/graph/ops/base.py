"""The base classes of operations, and the checks that their shape rules share."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from inferd.graph.errors import OperandError
from inferd.graph.quantization import Encoding
from inferd.graph.shapes import Dim, min_element_count, require
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Graph, Node

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


class Operation(msgspec.Struct, frozen=True, tag_field="op", tag=_snake_case, omit_defaults=True):
    """The immutable definition of what a node computes.

    Its fields are the attributes. The parameters of `infer` are the operands, and its body is the shape rule.

    Operations are defined on real values. A quantised operand is read as the numbers that it stands for, and a
    quantised output is the result quantised with the output's parameters. Axes count from the front, and are never
    negative.
    """

    #: This is the lowest feature level that knows the operation. One added after a release gets a new level.
    feature_level: ClassVar[int] = 1
    #: These are the positions of the operands whose values, not only whose shapes, decide the output's shape.
    shape_operands: ClassVar[tuple[int, ...]] = ()
    #: If this is set, the operation only picks and arranges stored elements, and keeps its first operand's encoding.
    moves_data: ClassVar[bool] = False
    #: If this is set, equal operands give equal results, so a node can be folded or merged with its like.
    is_pure: ClassVar[bool] = True
    #: This is the rough cost of one element, in additions.
    element_cost: ClassVar[int] = 1

    @property
    def label(self) -> str:
        """Returns the name by which messages and passes refer to the operation."""
        return str(self.__struct_config__.tag)

    def infer(self, *operands: Any, **_: Any) -> Tensor:
        """Returns the output for these operands, as far as it can be known.

        Raises `OperandError` if they do not fit.
        """
        raise NotImplementedError

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        min_count, max_count = _arity(type(self))
        has_right_count = min_count <= len(operands) <= max_count
        require(has_right_count and not bodies, f"{len(operands)} is the wrong number of operands")
        if self.moves_data and operands[0].quantization:
            require(operands[0].quantization.is_per_tensor, "it cannot move elements that have their own scales")
        return (self.infer(*operands),)

    def can_encode(self, inferred: Tensor, encoding: Encoding) -> bool:
        """Returns whether the output may be stored in another encoding than the inferred one."""
        return not self.moves_data and inferred.dtype.is_float and encoding.quantization is not None

    def multiply_adds(self, node: Node) -> int:
        return 0

    def work(self, node: Node) -> int:
        """Returns the rough cost of the node, in additions."""
        largest = max(min_element_count(tensor.shape) for tensor in (node.inputs[:1] + node.outputs))
        return node.multiply_adds + self.element_cost * largest


class Activated(Operation, frozen=True, kw_only=True):
    """An operation whose result is clamped before it is stored."""

    activation: Bounds = UNBOUNDED

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        outputs = super().infer_outputs(operands, bodies)
        if self.activation != UNBOUNDED:
            require(self.activation[0] <= self.activation[1], f"the activation range {self.activation} is empty")
            require(outputs[0].real_type.is_float, "only a real result can have an activation")
        return outputs


@cache
def _arity(kind: type[Operation]) -> tuple[int, float]:
    _, *operands = inspect.signature(kind.infer).parameters.values()
    named = [operand for operand in operands if operand.kind is not operand.VAR_POSITIONAL]
    min_count = sum(operand.default is operand.empty for operand in named)
    max_count = len(named) if named == operands else math.inf
    return min_count, max_count


def require_float(*operands: Tensor | None) -> None:
    for operand in operands:
        if operand and not operand.real_type.is_float:
            raise OperandError(f"{operand} is not a tensor of real numbers")


def require_rank(operand: Tensor, rank: int, role: str) -> None:
    if operand.rank != rank:
        raise OperandError(f"the {role} is {operand}, and must have rank {rank}")


def require_same_type(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.real_type is not first.real_type:
            raise OperandError(f"{first} and {other} differ in type")


def require_indices(operand: Tensor) -> None:
    if not operand.real_type.is_integer:
        raise OperandError(f"the indices are {operand}, and must be integers")


def sizes_in(operand: Tensor, role: str, count: int | None = None) -> tuple[Dim, ...]:
    """Returns what is known of the values of a shape operand."""
    values = operand.integers()
    if values is None or operand.rank != 1 or count not in (None, len(values)):
        raise OperandError(f"the {role} is {operand}, and must be a list of {count or 'a few'} integers")
    return values
