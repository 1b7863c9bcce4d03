"""A program in the making: its stages so far, and where each tensor lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from inferd.graph import Array, ElementType, Graph, Node, SymbolicShapes, SymInt, Tensor, ops, sizes
from inferd_xnnpack.runtime.library import readable
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Stage, extents, strided
from inferd_xnnpack.runtime.state import InPlaceState, in_place_states
from inferd_xnnpack.runtime.threads import ThreadPool
from inferd_xnnpack.runtime.views import Buffer, Region, View, dense_strides
from inferd_xnnpack.runtime.weights_cache import WeightsCache


@dataclass(frozen=True)
class Resources:
    """What a driver lends to each program that it builds."""

    weights: WeightsCache
    #: XNNPACK keeps the values within a segment here.
    workspace: Any
    pool: ThreadPool
    #: Whether our layers take float16 tensors, and decline a run in which one overflows.
    in_half: bool = False


class ProgramBuilder:
    """Collects one program's stages, in the order in which they are to run. Kernels add to it until it is linked.

    Reshapes, transposes, slices and broadcasts only give new views. A copy is made once a kernel needs dense memory.
    """

    def __init__(self, graph: Graph, resources: Resources, carried: Mapping[int, int] = MappingProxyType({})) -> None:
        self.graph = graph
        self.resources = resources
        self.shapes = SymbolicShapes(graph)
        self.stages: list[Stage] = []
        #: The program takes only sizes for which none of these is 0.
        self.conditions: dict[SymInt, None] = dict.fromkeys(condition.holds for condition in self.shapes.conditions)
        #: These nodes read each tensor's elements, and not only its shape.
        self.readers: dict[Tensor, list[Node]] = {x: [] for x in (*graph.inputs, *graph.use_counts, *graph.producers)}
        for node in graph.nodes:
            if not isinstance(node.op, ops.ShapeOf):
                for x in dict.fromkeys(node.inputs):
                    self.readers[x].append(node)
        self.states: list[InPlaceState] = in_place_states(graph, carried, self.shapes, self.readers)
        self._views = {x: self._new_view(x, Region.PORTS) for x in graph.inputs}
        self._views.update((graph.inputs[state.input], state.before) for state in self.states)
        self._targets = {graph.outputs[state.output]: state.after for state in self.states}
        self._copies: dict[Tensor, View] = {}
        #: The results of these concatenations have their memory before their turn, so that parts can be written there.
        self._concatenations: dict[Tensor, View] = {}
        self.inputs = [self._views[x] for x in graph.inputs]

    def add(self, stage: Stage) -> None:
        self.stages.append(stage)

    def require(self, condition: SymInt) -> None:
        if condition != 1:
            self.conditions[condition] = None

    def is_computed_from_sizes(self, node: Node) -> bool:
        """Such a node needs no stage, since the registers hold its values."""
        return self.shapes.values(node.outputs[0]) is not None

    def is_in_place(self, y: Tensor) -> bool:
        """Whether the tensor is state that is written where the old state lies."""
        return y in self._targets

    def view(self, x: Tensor) -> View:
        """The tensor as it lies, with any strides."""
        if x not in self._views:
            self._views[x] = self.constant(readable(x.value)) if x.is_constant else self._stored_sizes(x)
        return self._views[x]

    def dense(self, x: Tensor) -> View:
        view = self.view(x)
        if view.is_dense:
            return view
        if x not in self._copies:
            self._copies[x] = self._new_view(x)
            self.copy(view, self._copies[x], self.graph.producers.get(x))
        return self._copies[x]

    def with_dense_rows(self, x: Tensor) -> View:
        return self.view(x) if self.view(x).has_dense_rows else self.dense(x)

    def with_even_pixels(self, x: Tensor) -> View:
        """A view that has a `pixel_stride`, as a slice of the channels does."""
        return self.dense(x) if self.view(x).pixel_stride is None else self.view(x)

    def constant(self, array: Array) -> View:
        """The array must be contiguous."""
        buffer = Buffer(array.size, array.itemsize, Region.NO_REGION, np.asarray(array, order="C"))
        return View(buffer, array.shape, dense_strides(array.shape))

    def temporary(self, shape: Sequence[SymInt], element_bytes: int, region: Region = Region.ARENA) -> View:
        return View(Buffer(sizes.product(shape), element_bytes, region), tuple(shape), dense_strides(shape))

    def result(self, y: Tensor) -> View:
        """Memory for a kernel to write to. It is dense, unless it is state that grows."""
        self._views[y] = self._targets.get(y) or self._new_view(y)
        return self._views[y]

    def placed_result(self, y: Tensor, must_be_dense: bool = False) -> View:
        """Memory with a `pixel_stride`. It is the tensor's place in a concatenation if it can be, to save a copy."""
        place = self.place_of(y)
        if place is None or place.pixel_stride is None or (must_be_dense and not place.is_dense):
            return self.result(y)
        self._views[y] = place
        return place

    def place_of(self, y: Tensor) -> View | None:
        """Where the first concatenation that reads the tensor will have it. State is never placed, nor placed in."""
        for node in self.readers[y]:
            if isinstance(node.op, ops.Concat) and not (self.is_in_place(y) or self.is_in_place(node.output)):
                axis = node.op.axis
                before = node.inputs[: node.inputs.index(y)]
                first = sum(self.shapes.shape(x)[axis] for x in before)
                return self.concatenation(node.output).sliced(axis, first, self.shapes.shape(y)[axis])
        return None

    def concatenation(self, y: Tensor) -> View:
        """The memory of a concatenation's result, in which some parts may lie already."""
        if y not in self._concatenations:
            self._concatenations[y] = self.placed_result(y)
        return self._concatenations[y]

    def strided_result(self, y: Tensor) -> View:
        """Memory for a kernel that can write with any strides. If a transpose follows, its result is made dense."""
        if len(self.readers[y]) != 1:
            return self.result(y)
        (reader,) = self.readers[y]
        if not isinstance(reader.op, ops.Transpose) or reader.op.permutation[-1] != y.rank - 1:
            return self.result(y)
        inverse = np.argsort(reader.op.permutation).tolist()
        self._views[y] = self._new_view(reader.output).transposed(inverse)
        return self._views[y]

    def alias(self, y: Tensor, view: View) -> None:
        self._views[y] = view

    def copy(self, source: View, target: View, node: Node | None) -> None:
        """The source has the target's shape. The time counts as the node's."""
        ends = {"from": strided(source), "to": strided(target)}
        stage = Stage("copy", [node] if node else [])
        self.add(stage.fill(shape=extents(target.shape), element_bytes=target.buffer.element_bytes, **ends))

    def outputs(self) -> list[View]:
        """Must be called once, at the end. Each view is dense and outlasts the run, or else is in-place state."""
        inputs = {view.buffer for view in self.inputs}
        views = []
        for y in self.graph.outputs:
            view = self.view(y)
            if not self.is_in_place(y):
                if not view.is_dense or view.buffer in inputs or view.buffer.region is Region.NO_REGION:
                    source = view
                    view = self._new_view(y)
                    self.copy(source, view, self.graph.producers.get(y))
                view.buffer.region = Region.PORTS
            views.append(view)
        return views

    def _new_view(self, x: Tensor, region: Region = Region.ARENA) -> View:
        return self.temporary(self.shapes.shape(x), x.dtype.numpy.itemsize, region)

    def _stored_sizes(self, x: Tensor) -> View:
        """Stores the values that have been computed from sizes, for a kernel that reads them as data."""
        values = self.shapes.values(x)
        assert values is not None
        stage = Stage("size_values")
        view = self._new_view(x)
        # The registers hold the bits of a float64 as they are.
        stored_as = ElementType.INT64 if x.dtype is ElementType.FLOAT64 else x.dtype
        listed = stage.array("int64_t", list(values.flat))
        self.add(stage.fill(values=listed, count=values.size, type=element_type(stored_as), output=view))
        return view


def element_type(dtype: ElementType) -> int:
    return int(getattr(native(), dtype.name))
