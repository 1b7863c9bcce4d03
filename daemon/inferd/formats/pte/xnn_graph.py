"""One XNNPACK delegate of a program."""

from collections.abc import Callable, Iterator

from inferd.formats.flatbuffer import Table
from inferd.formats.pte.xnn_header import parse_header
from inferd.formats.pte.xnn_nodes import NODES, NodeReader
from inferd.formats.pte.xnn_values import Constants, ValueReader
from inferd.formats.storage import StoredTensor
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import ModelError, OperandError

_ATTENTION = 36  # in the schema, but no exporter writes it and no runtime runs it


def _open(payload: memoryview, constants: Constants) -> tuple[Table, ValueReader]:
    header = parse_header(payload)
    graph = Table.root(payload[header.graph] if header else payload, [b"XN00", b"XN01"], "an XNNPACK graph")
    return graph, ValueReader(graph, payload[header.constants] if header else None, constants)


def stored_constants(payload: memoryview, constants: Constants) -> Iterator[StoredTensor]:
    graph, values = _open(payload, constants)
    return values.stored(graph.tables(2))


class Delegate:
    """The parsed XNNPACK subgraph of one delegate. It is read-only, so it can be inlined at each of its uses."""

    def __init__(self, payload: memoryview, constants: Constants) -> None:
        graph, values = _open(payload, constants)
        self._values = {value.id: value for value in map(values.read, graph.tables(2))}
        self._nodes = graph.tables(1)

    def missing(self) -> Iterator[str]:
        for node in self._nodes:
            if (kind := node.integer(0, "B")) not in NODES:
                yield f"XNNPACK node {'ScaledDotProductAttention' if kind == _ATTENTION else f'kind {kind}'}"

    def inline(self, builder: GraphBuilder, fetch: Callable[[int], Tensor]) -> dict[int, Tensor]:
        """Adds the delegate's nodes to a graph. Inputs and results go by their position in the call's arguments."""
        tensors = {value.id: value.constant for value in self._values.values() if value.constant}
        for value in self._values.values():
            if value.is_input:
                argument = fetch(value.external_id)
                if argument.dtype is not value.encoding.dtype:
                    raise OperandError(f"a delegate takes {value.encoding}, and is given {argument}")
                tensors[value.id] = builder.reinterpret(argument, value.encoding)
        for node in self._nodes:
            reader = NodeReader(builder, node, self._values, tensors)
            NODES[reader.kind](reader)
        outputs = [value for value in self._values.values() if value.is_output]
        if any(value.id not in tensors or value.dynamic_axes for value in outputs):
            raise ModelError("corrupt file: a delegate does not compute one of its outputs")
        return {value.external_id: tensors[value.id] for value in outputs}
