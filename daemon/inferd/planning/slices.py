"""For each feature level, the part of a graph that complies with it.

A slice only serves to ask a driver what it supports. It is never run, and need not be connected as the graph is.
"""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, replace

from inferd.graph import Graph, Node, Tensor
from inferd.graph.errors import ModelError
from inferd.graph.levels import required_level
from inferd.graph.validation import validate


class SliceState(enum.Enum):
    """Whether the slice for a feature level has been made, and whether it is usable."""

    UNINITIALIZED = enum.auto()
    NORMAL = enum.auto()
    #: The graph has no compliant node, or none whose result is used.
    INVALID = enum.auto()


class SlicerError(RuntimeError):
    """A slice is not what it must be: a fault of the slicer's, or a graph that was not valid."""


@dataclass(frozen=True)
class Slice:
    """The nodes of a graph that one feature level covers, as a graph of their own."""

    graph: Graph
    #: For each of its nodes, the index of the one in the whole graph that it stands for.
    origins: tuple[int, ...]


class Slicer:
    """Makes each slice on first use and remembers it, also if it is invalid.

    A slice that fails its own checks counts as invalid; in strict mode it raises `SlicerError` instead.
    """

    def __init__(self, graph: Graph, strict: bool = False) -> None:
        self._graph = graph
        self._strict = strict
        self.needs = [required_level(node) for node in graph.nodes]
        self._own_level = max((need.level for need in self.needs), default=1)
        self._slices: dict[int, Slice | None] = {}

    def state(self, level: int) -> SliceState:
        level = min(level, self._own_level)
        if level not in self._slices:
            return SliceState.UNINITIALIZED
        return SliceState.NORMAL if self._slices[level] else SliceState.INVALID

    def slice(self, level: int) -> Slice | None:
        """Returns None if the slice is invalid. A graph that complies is its own slice."""
        level = min(level, self._own_level)
        if level not in self._slices:
            self._slices[level] = self._make(level)
        return self._slices[level]

    def _make(self, level: int) -> Slice | None:
        origins = tuple(index for index, need in enumerate(self.needs) if need.level <= level)
        graph = self._graph if level == self._own_level else _extract(self._graph, origins)
        if not (graph.nodes and graph.outputs):
            return None
        try:
            validate(graph)
            if any(required_level(node).level > level for node in graph.nodes):
                raise ModelError("it needs a higher level")
        except ModelError as error:
            if self._strict:
                raise SlicerError(f"the slice for feature level {level} is wrong: {error}") from error
            return None
        return Slice(graph, origins)


def _extract(graph: Graph, origins: tuple[int, ...]) -> Graph:
    kept = [graph.nodes[index] for index in origins]
    made = {tensor for node in kept for tensor in node.outputs}
    read_inside = {tensor for node in kept for tensor in node.inputs}
    inputs: dict[Hashable, Tensor] = {}

    def operand(tensor: Tensor) -> Tensor:
        """Inputs that a driver could not tell apart are one."""
        if tensor.is_constant or tensor in made:
            return tensor
        return inputs.setdefault((tensor.encoding, tensor.shape, tensor.known), tensor)

    nodes: list[Node] = [replace(node, inputs=tuple(map(operand, node.inputs))) for node in kept]
    results = set(graph.outputs)
    outputs = [
        tensor
        for node in kept
        for tensor in node.outputs
        if tensor in results or (tensor in graph.use_counts and tensor not in read_inside)
    ]
    return Graph(tuple(inputs.values()), tuple(nodes), tuple(outputs))
