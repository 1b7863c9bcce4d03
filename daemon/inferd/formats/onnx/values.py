"""What a name in an ONNX graph can stand for. Only tensors exist at run time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from inferd.graph import Tensor


@dataclass(frozen=True, eq=False)
class TensorList:
    """A sequence whose length is known at load."""

    items: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class SplitSequence:
    """A sequence of equal cuts of a tensor, whose number depends on the request. The last may be shorter."""

    whole: Tensor
    axis: int
    #: This positive int64 scalar is the length of each part.
    length: Tensor
    keeps_axis: bool


@dataclass(frozen=True, eq=False)
class Choice:
    """A value that no one tensor can describe, as a rule because its rank depends on the request.

    Each side is meaningful only where the condition, a bool scalar, picks it.
    """

    condition: Tensor
    if_true: "Value"
    if_false: "Value"


Value: TypeAlias = Tensor | TensorList | SplitSequence | Choice


def variants(value: Value) -> list[Value]:
    return [*variants(value.if_true), *variants(value.if_false)] if isinstance(value, Choice) else [value]


def given(value: Value, condition: Tensor, holds: bool) -> Value:
    """Returns what is left of the value once that condition is decided."""
    if not isinstance(value, Choice):
        return value
    if value.condition is condition:
        return given(value.if_true if holds else value.if_false, condition, holds)
    return Choice(value.condition, given(value.if_true, condition, holds), given(value.if_false, condition, holds))


def map_tensors(function: Callable[[Tensor], Tensor], value: Value) -> Value:
    if isinstance(value, Choice):
        sides = (map_tensors(function, side) for side in (value.if_true, value.if_false))
        return Choice(function(value.condition), *sides)
    if isinstance(value, SplitSequence):
        return replace(value, whole=function(value.whole), length=function(value.length))
    return TensorList(tuple(map(function, value.items))) if isinstance(value, TensorList) else function(value)
