"""Turns an ONNX model into a graph."""

from collections.abc import Sequence

import onnx
from google.protobuf.message import DecodeError

from inferd.files import ModelFiles
from inferd.formats import rf_detr, ultralytics
from inferd.formats.onnx.choices import single_tensor
from inferd.formats.onnx.class_labels import extract_class_labels
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.lowering import Lowering
from inferd.formats.onnx.tensors import dim_names, read_input
from inferd.graph import ElementType, Tensor
from inferd.graph.builder import Evaluator
from inferd.graph.errors import ModelError, UnsupportedError, refuse_all
from inferd.graph.model import Method, Model, Port, Signature, Vision


def read(files: ModelFiles, evaluate: Evaluator) -> Model:
    parsed = parse(files.model())
    files.release(files.path.name)  # Protobuf has a copy of the weights, and the graph is about to make another.
    class_labels = extract_class_labels(parsed.graph)
    lowering = Lowering(parsed, files)
    metadata = {entry.key: entry.value for entry in parsed.metadata_props}
    refuse_all(lowering.missing())
    main = lowering.main
    builder = Float16Builder(evaluate)
    inputs = [*map(read_input, main.declared_inputs)]
    input_ports = _ports(main.declared_inputs, inputs)
    results = zip(main.outputs, lowering.outputs(builder, inputs), main.output_ranks, strict=True)
    named = {name: single_tensor(builder, value, rank, f"the output '{name}'") for name, value, rank in results}
    outputs = list(named.values())
    declared = {value.name: value for value in main.declared_outputs}
    output_ports = tuple(map(class_labels.attach, _ports([declared[name] for name in named], outputs)))
    graph = builder.finish(inputs, outputs)
    signature = rf_detr.described(Signature(input_ports, output_ports, vision=Vision.of(graph)), metadata)
    return Model("onnx", {"forward": Method(ultralytics.described(signature, graph, metadata), graph)})


def _ports(declared: Sequence[onnx.ValueInfoProto], tensors: Sequence[Tensor]) -> tuple[Port, ...]:
    # Protobuf gives bytes for a name that is not UTF-8.
    ports = tuple(Port.of(str(value.name), x, dim_names(value)) for value, x in zip(declared, tensors, strict=True))
    for port in ports:
        if port.dtype in (ElementType.INT4, ElementType.UINT4):  # the protocol has no such type
            raise UnsupportedError(f"{port.dtype} as the input or output '{port.name}'")
    return ports


def parse(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        bytes(2 * len(content))  # Protobuf says the same when memory runs out, in which case this raises `MemoryError`.
        raise ModelError("truncated or corrupt file: it does not parse as an ONNX model") from None
    # Protobuf has no end marker, so a file that is cut between two fields parses.
    if not (model.graph.output and model.opset_import):
        raise ModelError("truncated or corrupt file: it has no graph outputs, or no opset")
    return model
