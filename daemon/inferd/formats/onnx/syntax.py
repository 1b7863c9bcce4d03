"""Graphs and functions, parsed once: their nodes in an order in which they can run, and the outer names they read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from heapq import heappop, heappush

import onnx
from onnx import AttributeProto

from inferd.files import ModelFiles
from inferd.formats.onnx.dynamic_layers import fuse_dynamic_layers
from inferd.formats.onnx.tensors import declared_rank, read_constant, read_sparse
from inferd.graph import Tensor
from inferd.graph.errors import ModelError


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else str(domain)


def qualified_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if canonical_domain(domain) else str(name)


def versions_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Returns the opset of each domain. Of two imports of one domain, the higher counts."""
    return {canonical_domain(entry.domain): entry.version for entry in sorted(imports, key=lambda entry: entry.version)}


class Attribute:
    """An attribute of a node. A subgraph in it is parsed at once, and a tensor on first use."""

    def __init__(self, proto: AttributeProto, files: ModelFiles) -> None:
        self.proto = proto
        self._files = files
        is_graph = proto.type == AttributeProto.GRAPH and not proto.ref_attr_name
        self.graph = ParsedGraph(proto.g, files) if is_graph else None

    @cached_property
    def constant(self) -> Tensor:
        """Returns the tensor in the attribute. It is read once, however often its node is lowered."""
        if self.proto.type == AttributeProto.SPARSE_TENSOR:
            return read_sparse(self.proto.sparse_tensor, self._files)
        return read_constant(self.proto.t, self._files)


class ParsedNode:
    """A node of the file, before it is lowered. Only its `ParsedGraph` changes it, and only while that is made.

    An empty name is an input that is left out, or an output that is left out or that nothing reads.
    """

    def __init__(self, proto: onnx.NodeProto, files: ModelFiles) -> None:
        self.domain = canonical_domain(proto.domain)
        self.op_type = str(proto.op_type)
        self.name = qualified_name(self.domain, self.op_type)
        self.overload = str(proto.overload)
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        #: Messages call the node by this. A node with no name goes by its first result.
        self.label = str(proto.name or next(filter(None, self.outputs), ""))
        self.attributes = {str(attribute.name): Attribute(attribute, files) for attribute in proto.attribute}
        if len(self.attributes) < len(proto.attribute):
            raise ModelError(f"corrupt file: a {self.name} has one attribute twice")
        self.subgraphs = [attribute.graph for attribute in self.attributes.values() if attribute.graph]
        captured = (name for graph in self.subgraphs for name in graph.free_names)
        #: These are the names of its inputs, and those that its subgraphs take from around them.
        self.reads = tuple(filter(None, dict.fromkeys([*self.inputs, *captured])))


class ParsedGraph:
    """A graph or the body of a function, with its nodes in topological order. It does not change once it is made."""

    def __init__(self, proto: onnx.GraphProto | onnx.FunctionProto, files: ModelFiles) -> None:
        graph = proto if isinstance(proto, onnx.GraphProto) else onnx.GraphProto()
        self._graph = graph
        self._files = files
        constants = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        # Old exporters list the initializers among the inputs too.
        self.declared_inputs = [value for value in graph.input if value.name not in constants]
        self.output_ranks = [*map(declared_rank, graph.output)]
        self.declared_outputs = list(graph.output)
        if isinstance(proto, onnx.GraphProto):
            self.inputs = [x.name for x in self.declared_inputs]
            self.outputs = [x.name for x in graph.output]
        else:
            self.inputs = list(proto.input)
            self.outputs = list(proto.output)
        nodes = [ParsedNode(fused, files) for fused in fuse_dynamic_layers(proto.node, self.outputs)]
        own: set[str] = set()
        for name in filter(None, [*self.inputs, *constants, *(name for x in nodes for name in x.outputs)]):
            if name in own:
                raise ModelError(f"corrupt file: tensor '{name}' is written twice")
            own.add(name)
        self.nodes = _in_order(nodes)
        read = [*(name for node in nodes for name in node.reads), *self.outputs]
        self.free_names: list[str] = [name for name in dict.fromkeys(read) if name not in own]
        unread = own.difference(read)
        for node in nodes:
            node.outputs = tuple("" if name in unread else name for name in node.outputs)

    @cached_property
    def constants(self) -> dict[str, Tensor]:
        dense = {proto.name: read_constant(proto, self._files) for proto in self._graph.initializer}
        return dense | {proto.values.name: read_sparse(proto, self._files) for proto in self._graph.sparse_initializer}

    def walk(self) -> Iterator[ParsedNode]:
        """Yields its nodes, and those of the subgraphs in it."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


def _in_order(nodes: Sequence[ParsedNode]) -> list[ParsedNode]:
    """Sorts nodes topologically, and keeps the file's own order wherever that is valid."""
    written = {name for node in nodes for name in node.outputs}
    readers: dict[str, list[int]] = defaultdict(list)
    waits = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in written.intersection(node.reads):
            readers[name].append(index)
            waits[index] += 1
    ready = [index for index, count in enumerate(waits) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heappop(ready)])
        for index in (index for name in ordered[-1].outputs for index in readers[name]):
            waits[index] -= 1
            if not waits[index]:
                heappush(ready, index)
    if len(ordered) < len(nodes):
        raise ModelError("corrupt file: its nodes form a cycle")
    return ordered
