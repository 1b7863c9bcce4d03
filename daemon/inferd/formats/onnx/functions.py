"""Operators that are defined by other operators: a model's own functions, and those in ONNX's schemas."""

from collections.abc import Mapping, Sequence
from functools import cache

import onnx
from onnx import AttributeProto, defs, helper

from inferd.files import ModelFiles
from inferd.formats.onnx.syntax import Attribute, ParsedGraph, ParsedNode, qualified_name, versions_of
from inferd.formats.onnx.tensors import type_code
from inferd.formats.onnx.values import TensorList, Value
from inferd.graph import OperandError, Tensor
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


class Function:
    """An ONNX function: its body, the opsets that it imports, and the attributes that it takes."""

    def __init__(self, proto: onnx.FunctionProto, files: ModelFiles, defaults: Sequence[AttributeProto] = ()) -> None:
        self.graph = ParsedGraph(proto, files)
        self.opsets = versions_of(proto.opset_import)
        self.defaults = {str(x.name): Attribute(x, files) for x in (*defaults, *proto.attribute_proto)}
        self.parameters = {*map(str, proto.attribute), *self.defaults}


@cache
def expandable() -> frozenset[str]:
    """Returns the operators whose newest schema has a function."""
    schemas = (x for x in defs.get_all_schemas() if x.has_function or x.has_context_dependent_function)  # type: ignore[attr-defined]
    return frozenset(qualified_name(schema.domain, schema.name) for schema in schemas)


def expansion(
    node: ParsedNode,
    version: int,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Value | None],
    files: ModelFiles,
) -> Function:
    """Returns the function that the schema of that version gives for such a node."""
    try:
        schema = defs.get_schema(node.op_type, version, node.domain)
    except (defs.SchemaError, TypeError):
        raise UnsupportedError(f"opset {version}, which has no such operator") from None
    _check_against(schema, node, attributes)
    tailored: list[int] = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions: list[int] = tailored or schema.function_opset_versions  # type: ignore[attr-defined]
    if not versions:
        raise UnsupportedError(f"opset {version}")
    # A body may need a newer opset than the operator that it defines.
    chosen = max((at for at in versions if at <= version), default=min(versions))
    if tailored:
        proto = helper.make_node(node.op_type, _numbered(node.inputs), _numbered(node.outputs))
        for name, attribute in attributes.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        types = [_type_of(value).SerializeToString() for value in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(chosen, proto.SerializeToString(), types)  # type: ignore[attr-defined]
        except (RuntimeError, ValueError, defs.SchemaError, onnx.shape_inference.InferenceError) as error:
            raise OperandError(str(error)) from None
    else:
        body = schema.get_function_with_opset_version(chosen)  # type: ignore[attr-defined]
    if not body:
        raise UnsupportedError("attributes or input shapes for which its schema has no function")
    defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
    function = Function(onnx.FunctionProto.FromString(body), files, defaults)
    function.parameters.update(schema.attributes)
    function.opsets.setdefault(node.domain, chosen)
    return function


def _check_against(schema: defs.OpSchema, node: ParsedNode, attributes: Mapping[str, AttributeProto]) -> None:
    """Checks a node against its schema, since ONNX's code that writes a body takes a valid node for granted."""
    formal = schema.attributes
    if unknown := attributes.keys() - formal.keys():
        raise UnsupportedError(*(f"attribute {name}" for name in sorted(unknown)))
    for name, wanted in formal.items():
        kind = wanted.type.value  # type: ignore[attr-defined]
        require(name in attributes or not wanted.required, f"attribute {name} is missing")
        require(name not in attributes or attributes[name].type == kind, f"attribute {name} has the wrong type")
    require(schema.min_input <= len(node.inputs) <= schema.max_input, "it has the wrong number of inputs")
    require(schema.min_output <= len(node.outputs) <= schema.max_output, "it has the wrong number of outputs")
    for position, (name, parameter) in enumerate(zip(node.inputs, schema.inputs, strict=False)):
        require(
            name or parameter.option == defs.OpSchema.FormalParameterOption.Optional, f"input {position} is missing"
        )


def _numbered(names: Sequence[str]) -> list[str]:
    return [f"_{position}" if name else "" for position, name in enumerate(names)]


def _type_of(value: Value | None) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        return helper.make_tensor_type_proto(type_code(value.real_type), value.shape)
    if isinstance(value, TensorList):
        return helper.make_sequence_type_proto(_type_of(value.items[0] if value.items else None))
    return onnx.TypeProto()
