"""Turns an ONNX model into a graph."""

import onnx
from google.protobuf.message import DecodeError

from inferd.files import ModelFiles
from inferd.formats.common import blaming
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.operators import OPERATORS
from inferd.formats.onnx.tensors import read_constant, read_input
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.builder import Evaluator
from inferd.graph.errors import ModelError, UnsupportedError, refuse_all
from inferd.graph.model import Method, Model, Port, Signature

_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7


def read(files: ModelFiles, evaluate: Evaluator) -> Model:
    model = _parse(files.model())
    graph = model.graph
    refuse_all(f"operator {name}" for name in map(_qualified_name, graph.node) if name not in OPERATORS)
    opset = _opset(model)
    if graph.sparse_initializer:
        raise UnsupportedError("sparse initializer")

    builder = GraphBuilder(evaluate)
    tensors = {proto.name: read_constant(proto, files) for proto in graph.initializer}
    # Old exporters list the initializers among the inputs too.
    inputs = {value.name: read_input(value) for value in graph.input if value.name not in tensors}
    tensors |= inputs

    def tensor(name: str) -> Tensor:
        if name not in tensors:
            raise ModelError(f"corrupt file: tensor '{name}' is read before it is written")
        return tensors[name]

    for node in graph.node:
        call = Call(builder, node, [tensor(name) if name else None for name in node.input], opset, files)
        with blaming(node.op_type):
            results = OPERATORS[_qualified_name(node)](call)
            given = dict(enumerate([results] if isinstance(results, Tensor | Expr) else results))
            for position, name in enumerate(node.output):
                if name:
                    if (result := given.get(position)) is None:
                        raise UnsupportedError(f"{len(node.output)} outputs")
                    tensors[name] = result.tensor if isinstance(result, Expr) else result
            call.refuse_the_unread()

    outputs = {value.name: tensor(value.name) for value in graph.output}
    signature = Signature(_ports(inputs), _ports(outputs))
    return Model("onnx", {"forward": Method(signature, builder.finish(inputs.values(), outputs.values()))})


def _ports(tensors: dict[str, Tensor]) -> tuple[Port, ...]:
    # Protobuf gives bytes for a name that is not UTF-8.
    return tuple(Port.of(str(name), tensor) for name, tensor in tensors.items())


def _parse(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError("truncated or corrupt file: it does not parse as an ONNX model") from None
    # Protobuf has no end marker, so a file that is cut between two fields parses.
    if not (model.graph.output and model.opset_import):
        raise ModelError("truncated or corrupt file: it has no graph outputs, or no opset")
    return model


def _qualified_name(node: onnx.NodeProto) -> str:
    return str(node.op_type) if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"


def _opset(model: onnx.ModelProto) -> int:
    version: int = max((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), default=0)
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= version <= newest:
        raise UnsupportedError(f"ONNX opset {version} (we read {_OLDEST_OPSET} to {newest})")
    return version
