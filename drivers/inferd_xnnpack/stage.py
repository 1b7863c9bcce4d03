"""A part of a program that the C helper runs with one call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inferd.graph import Array, Node, Tensor
from inferd_xnnpack.library import library, readable
from inferd_xnnpack.packing import WeightsCache
from inferd_xnnpack.threads import ThreadPool


@dataclass(frozen=True)
class Resources:
    weights: WeightsCache
    #: XNNPACK's memory for the values within a segment.
    workspace: Any
    pool: ThreadPool


class Stage(ABC):
    nodes: tuple[Node, ...]
    #: What it reads and writes, other than constants.
    tensors: tuple[Tensor, ...]
    #: The C function, and its argument.
    function: Any
    context: Any
    #: For people, if there is more than one way to compute the nodes.
    method = ""
    scratch_bytes = 0

    def __init__(self) -> None:
        self._retained: list[object] = []

    @abstractmethod
    def bind(self, pointers: Mapping["Tensor | Stage", Any]) -> None:
        """Before the first run, and whenever a tensor has moved. The stage itself stands for its scratch memory."""

    def _keep(self, array: Array) -> Any:
        """A pointer that is valid for as long as the stage lives."""
        self._retained.append(array := readable(array))
        return library().pointer(array)
