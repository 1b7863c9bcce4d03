"""The body of an inference request, with Triton's extensions."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from inferd.errors import BadRequestError
from inferd.graph.model import Port
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.modelfiles.interface import Interface
from inferd.protocols.http.body import Body
from inferd.protocols.http.json_tensors import from_text, from_values
from inferd.protocols.http.json_text import lift_data, parse_leniently
from inferd.protocols.http.regions import Regions, Window
from inferd.protocols.http.sequences import MAX_ID_LENGTH, sequence_request
from inferd.protocols.http.tensors import DATATYPES, from_bytes
from inferd.scheduling.jobs import RequestOptions

JSON_LENGTH = "Inference-Header-Content-Length"

_MAX_ELEMENTS = 2**40
_LONGEST_TIMEOUT = 10**15
_SURROGATE = re.compile("[\ud800-\udfff]")


class TensorParameters(msgspec.Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    classification: Annotated[int, Meta(ge=0)] = 0
    shared_memory_region: str | None = None
    shared_memory_byte_size: Annotated[int, Meta(ge=0)] | None = None
    shared_memory_offset: Annotated[int, Meta(ge=0)] = 0


class NamedTensor(msgspec.Struct, kw_only=True):
    name: str
    parameters: TensorParameters | None = None


class InputTensor(NamedTensor):
    datatype: str
    shape: tuple[int, ...]
    data: Any = None


class RequestParameters(msgspec.Struct):
    binary_data_output: bool = False
    sequence_id: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=MAX_ID_LENGTH)] = 0
    sequence_start: bool | None = None
    sequence_end: bool = False
    priority: Annotated[int, Meta(ge=0)] = 0
    #: In microseconds.
    timeout: Annotated[int, Meta(ge=0)] = 0


class RequestBody(msgspec.Struct):
    inputs: list[InputTensor] = field(default_factory=list)
    outputs: list[NamedTensor] | None = None
    id: str | None = None
    parameters: RequestParameters | None = None


class Output(msgspec.Struct, frozen=True):
    #: In the model's order.
    position: int
    is_binary: bool = False
    #: If not 0, so many of its best classes are wanted in its place.
    classes: int = 0
    window: Window | None = None


class InferRequest(msgspec.Struct, frozen=True):
    id: str | None
    #: In the model's order, and with the shapes that it takes.
    inputs: list[ChunkedTensor]
    outputs: list[Output]
    wishes: RequestOptions = RequestOptions()
    #: What its inputs hold beside the body.
    decoded_bytes: int = 0


_NO_PARAMETERS = RequestParameters()
_NO_OPTIONS = RequestOptions()
_decode_plainly = msgspec.json.Decoder(RequestBody).decode


def _checked_length(header: str, body_size: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and (length := int(header)) <= body_size):
        raise BadRequestError(f"{JSON_LENGTH}: expected at most the body's {body_size} bytes, got {header!r:.40}")
    return length


async def decode_request(
    content: Body, json_length: str | None, interface: Interface, regions: Regions
) -> InferRequest:
    """Raises `BadRequestError`, or `OperandError` for a shape that the model does not take."""
    signature = interface.signature
    split = len(content) if json_length is None else _checked_length(json_length, len(content))
    if json_length and not split:
        return _raw(content, interface)
    text, lifted = lift_data(await content.take_joined(split))
    try:
        body = _decode_plainly(text)
    except (msgspec.DecodeError, ValueError):
        body = _typed(parse_leniently(text))
    parameters = body.parameters or _NO_PARAMETERS
    binary_bytes = len(content)
    inputs = await _inputs(body.inputs, lifted, content, signature.inputs, regions)
    return InferRequest(
        body.id,
        for_model(inputs, interface),
        _outputs(body.outputs, parameters.binary_data_output, interface, regions),
        _wishes(parameters) if body.parameters else _NO_OPTIONS,
        sum([tensor.nbytes for tensor in inputs]) - binary_bytes if lifted or regions.is_in_use else 0,
    )


def for_model(inputs: list[ChunkedTensor], interface: Interface) -> list[ChunkedTensor]:
    """Gives a client's inputs the shapes that the model takes."""
    for position, reshape in interface.input_reshapes.items():
        inputs[position] = replace(inputs[position], shape=reshape.apply(inputs[position].shape))
    return inputs


def _raw(content: Body, interface: Interface) -> InferRequest:
    """The body is the bytes of the only input."""
    signature = interface.signature
    if len(signature.inputs) != 1 or (port := signature.inputs[0]).shape.count(None) > 1:
        raise BadRequestError(f"{JSON_LENGTH} is 0, which needs a model with one input and at most one free dimension")
    free = len(content) // (port.dtype.size * math.prod(size for size in port.shape if size is not None) or 1)
    port.check_shape(shape := tuple(free if size is None else size for size in port.shape))
    tensor = from_bytes(port.name, content.take(len(content)), port.dtype, shape)
    outputs = [Output(position, True) for position in interface.default_outputs]
    return InferRequest(None, for_model([tensor], interface), outputs)


def _typed(document: Any) -> RequestBody:
    try:
        body = msgspec.convert(document, RequestBody)
    except UnicodeEncodeError:
        raise BadRequestError("invalid request: a key is not valid Unicode") from None
    except msgspec.ValidationError as error:
        subject = "request"
        if place := re.search(r"`\$\.(input|output)s\[(\d+)\]", str(error)):
            tensor = document[f"{place[1]}s"][int(place[2])]
            subject = (
                f"{place[1]} {tensor['name']!r:.200}" if isinstance(tensor, dict) and "name" in tensor else subject
            )
        raise BadRequestError(f"invalid {subject}: {error}") from None
    if _SURROGATE.search(f"{body.id}{body.parameters and body.parameters.sequence_id}"):
        raise BadRequestError("the id is not valid Unicode")
    return body


def _positions(tensors: Sequence[NamedTensor], ports: Sequence[Port], role: str) -> list[int]:
    if len(tensors) == len(ports) == 1 and tensors[0].name == ports[0].name:
        return [0]
    known = {port.name: position for position, port in enumerate(ports)}
    positions: list[int] = []
    for tensor in tensors:
        if tensor.name not in known:
            raise BadRequestError(f"unknown {role} {tensor.name!r:.200}: the model has {list(known)}")
        if known[tensor.name] in positions:
            raise BadRequestError(f"{role} '{tensor.name}' is given twice")
        positions.append(known[tensor.name])
    return positions


async def _inputs(
    tensors: Sequence[InputTensor],
    lifted: Mapping[str, memoryview],
    binary: Body,
    ports: Sequence[Port],
    regions: Regions,
) -> list[ChunkedTensor]:
    arrays: dict[int, ChunkedTensor] = {}
    for tensor, position in zip(tensors, _positions(tensors, ports, "input"), strict=True):
        port = ports[position]
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.datatype != (datatype := DATATYPES.encode(port.dtype)):
            raise BadRequestError(f"input '{port.name}': expected datatype {datatype}, got {tensor.datatype}")
        port.check_shape(tensor.shape)
        if tensor.shape != port.shape and math.prod(filter(None, tensor.shape)) > _MAX_ELEMENTS:
            raise BadRequestError(f"input '{port.name}': the shape {list(tensor.shape)} is too large")
        window = tensor.parameters and _window(tensor.parameters, regions)
        if (size is not None) + (tensor.data is not None) + bool(window) != 1:
            raise BadRequestError(
                f"input '{port.name}': expected either 'data' or the parameter 'binary_data_size', or shared memory"
            )
        if window:
            buffers = await window.read(math.prod(tensor.shape) * port.dtype.size)
            arrays[position] = from_bytes(port.name, buffers, port.dtype, tensor.shape)
        elif isinstance(tensor.data, str) and tensor.data in lifted:
            arrays[position] = await from_text(port, lifted[tensor.data], tensor.shape)
        elif size is None:
            arrays[position] = from_values(port, tensor.data, tensor.shape)
        elif size > len(binary):
            raise BadRequestError(f"input '{port.name}': expected {size} bytes after the JSON, got {len(binary)}")
        else:
            arrays[position] = from_bytes(port.name, binary.take(size), port.dtype, tensor.shape)
    if len(arrays) < len(ports):
        missing = [port.name for position, port in enumerate(ports) if position not in arrays]
        raise BadRequestError(f"missing inputs {missing}: the model takes {[port.name for port in ports]}")
    if binary:
        raise BadRequestError(f"the body has {len(binary)} bytes more than its inputs' binary_data_size add up to")
    return [arrays[position] for position in range(len(ports))]


def _outputs(
    tensors: Sequence[NamedTensor] | None, as_bytes: bool, interface: Interface, regions: Regions
) -> list[Output]:
    if not tensors:
        return [Output(position, as_bytes) for position in interface.default_outputs]
    outputs = []
    for tensor, position in zip(tensors, _positions(tensors, interface.signature.outputs, "output"), strict=True):
        own = tensor.parameters or TensorParameters()
        if (window := _window(own, regions)) and own.classification:
            raise BadRequestError(f"output '{tensor.name}': classification cannot go to shared memory")
        outputs.append(
            Output(position, as_bytes if own.binary_data is None else own.binary_data, own.classification, window)
        )
    return outputs


def _window(parameters: TensorParameters, regions: Regions) -> Window | None:
    if not (name := parameters.shared_memory_region):
        return None
    return regions.window(name, parameters.shared_memory_offset, parameters.shared_memory_byte_size)


def _wishes(parameters: RequestParameters) -> RequestOptions:
    sequence = sequence_request(parameters.sequence_id, bool(parameters.sequence_start), parameters.sequence_end)
    return RequestOptions(sequence, parameters.priority, min(parameters.timeout, _LONGEST_TIMEOUT) / 1e6)
