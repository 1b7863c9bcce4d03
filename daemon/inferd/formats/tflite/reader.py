"""Turns each signature of a model, or else its first subgraph, into a graph."""

from inferd.files import ModelFiles
from inferd.formats.common import blaming
from inferd.formats.flatbuffer import Table, item
from inferd.formats.tflite.codes import BUILTINS
from inferd.formats.tflite.operators import OPERATORS, Call
from inferd.formats.tflite.tensors import read_tensor
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.builder import Evaluator
from inferd.graph.errors import ModelError, UnsupportedError, refuse_all
from inferd.graph.model import Method, Model, Port, Signature

_SCHEMA_VERSION = 3


def read(files: ModelFiles, evaluate: Evaluator) -> Model:
    file = memoryview(files.model())
    root = Table.root(file, [b"TFL3"], "a TFLite model")
    if root.integer(0) != _SCHEMA_VERSION:
        raise UnsupportedError(f"TFLite schema version {root.integer(0)}")
    names, subgraphs, buffers = [_operator_name(code) for code in root.tables(1)], root.tables(2), root.tables(4)
    used = {item(names, operator.integer(0), "operator code") for table in subgraphs for operator in table.tables(3)}
    refuse_all(f"operator {name}" for name in used - OPERATORS.keys())

    def method(index: int, signature: Table | None) -> Method:
        table = item(subgraphs, index, "subgraph")
        declared = [read_tensor(tensor, buffers, file) for tensor in table.tables(0)]
        return _read_subgraph(table, declared, names, signature, GraphBuilder(evaluate))

    methods = {signature.string(2): method(signature.integer(4), signature) for signature in root.tables(7)}
    return Model("tflite", methods or {"forward": method(0, None)})


def _operator_name(code: Table) -> str:
    # Old files set only the first field, and new ones cap it at 127.
    number = max(code.integer(0, "b"), code.integer(3, "i"))
    name = BUILTINS[number] if 0 <= number < len(BUILTINS) else f"with code {number}"
    return f"{code.string(1)} (custom)" if name == "CUSTOM" else name


def _read_subgraph(
    table: Table, declared: list[Tensor], names: list[str], signature: Table | None, builder: GraphBuilder
) -> Method:
    inputs, outputs, tables = table.integers(1), table.integers(2), table.tables(0)
    tensors = {index: tensor for index, tensor in enumerate(declared) if tensor.is_constant}
    tensors |= {index: item(declared, index, "tensor").with_shape(declared[index].shape) for index in inputs}
    graph_inputs = [tensors[index] for index in inputs]

    def tensor(index: int) -> Tensor:
        if index not in tensors:
            raise ModelError(f"corrupt file: tensor {index} is read before it is written")
        return tensors[index]

    def ports(indices: tuple[int, ...], slot: int) -> tuple[Port, ...]:
        public = {entry.integer(1): entry.string(0) for entry in signature.tables(slot)} if signature else {}
        return tuple(Port.of(public.get(at) or item(tables, at, "tensor").string(3), tensor(at)) for at in indices)

    for operator in table.tables(3):
        name, result = names[operator.integer(0)], item(operator.integers(2), 0, "output")
        operands = [None if index == -1 else tensor(index) for index in operator.integers(1)]
        with blaming(name):
            call = Call(builder, operands, item(declared, result, "tensor").encoding, operator.table(4))
            tensors[result] = OPERATORS[name](call)
    return Method(Signature(ports(inputs, 0), ports(outputs, 1)), builder.finish(graph_inputs, map(tensor, outputs)))
