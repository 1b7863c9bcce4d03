"""The bodies of an inference's request and reply, with Triton's binary tensors and sequences."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from inferd.api.tensors import DATATYPES, from_bytes, from_json, parse_json, to_json
from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.graph.model import Port, Signature
from inferd.graph.tensor import to_bytes
from inferd.scheduling.sequences import SequenceRequest

JSON_LENGTH = "Inference-Header-Content-Length"

_MOST_ELEMENTS = 2**40
_LONGEST_TIMEOUT = 10**15
_SURROGATE = re.compile("[\ud800-\udfff]")


class _TensorParameters(msgspec.Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    # Extensions that we lack. To ignore them would be to answer another question.
    classification: Any = None
    shared_memory_region: Any = None


class _Named(msgspec.Struct, kw_only=True):
    name: str
    parameters: _TensorParameters | None = None


class _Input(_Named):
    datatype: str
    shape: tuple[int, ...]
    data: Any = None


class _Parameters(msgspec.Struct):
    binary_data_output: bool = False
    sequence_id: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=256)] = 0
    sequence_start: bool | None = None
    sequence_end: bool = False
    priority: Annotated[int, Meta(ge=0)] = 0
    #: In microseconds.
    timeout: Annotated[int, Meta(ge=0)] = 0


class _Body(msgspec.Struct):
    inputs: list[_Input] = field(default_factory=list)
    outputs: list[_Named] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class InferRequest:
    id: str | None
    #: In the model's order. Binary ones are views of the body.
    inputs: list[Array]
    #: The position of each wanted output in the model's order, and whether it goes out as bytes.
    outputs: list[tuple[int, bool]]
    sequence: SequenceRequest | None = None
    #: For both, 0 stands for the model's own. The timeout is in seconds.
    priority: int = 0
    timeout: float = 0


def _checked_length(header: str, body_size: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and (length := int(header)) <= body_size):
        raise BadRequestError(f"{JSON_LENGTH}: expected at most the body's {body_size} bytes, got {header!r:.40}")
    if not length:
        raise BadRequestError(f"{JSON_LENGTH} is 0: a body of raw bytes with no JSON is not supported")
    return length


def decode_request(content: bytes, json_length: str | None, signature: Signature) -> InferRequest:
    """Raises `BadRequestError`, or `OperandError` for a shape that the model does not take."""
    view = memoryview(content)
    split = len(view) if json_length is None else _checked_length(json_length, len(view))
    body = _typed(parse_json(view[:split]))
    parameters = body.parameters or _Parameters()
    if any(isinstance(text, str) and _SURROGATE.search(text) for text in (body.id, parameters.sequence_id)):
        raise BadRequestError("the id is not valid Unicode")
    for tensor in (*body.inputs, *(body.outputs or ())):
        for key in ("classification", "shared_memory_region"):
            if getattr(tensor.parameters, key, None):
                raise BadRequestError(f"tensor '{tensor.name}': the parameter '{key}' is not supported")
    return InferRequest(
        body.id,
        _inputs(body.inputs, view[split:], signature.inputs),
        _outputs(body.outputs, parameters.binary_data_output, signature.outputs),
        _sequence(parameters),
        parameters.priority,
        min(parameters.timeout, _LONGEST_TIMEOUT) / 1e6,
    )


def _typed(document: Any) -> _Body:
    try:
        return msgspec.convert(document, _Body)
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


def _positions(tensors: Iterable[_Named], ports: Sequence[Port], role: str) -> list[int]:
    known = {port.name: position for position, port in enumerate(ports)}
    positions: list[int] = []
    for tensor in tensors:
        if tensor.name not in known:
            raise BadRequestError(f"unknown {role} {tensor.name!r:.200}: the model has {list(known)}")
        if known[tensor.name] in positions:
            raise BadRequestError(f"{role} '{tensor.name}' is given twice")
        positions.append(known[tensor.name])
    return positions


def _inputs(tensors: Sequence[_Input], binary: memoryview, ports: Sequence[Port]) -> list[Array]:
    arrays: dict[int, Array] = {}
    for tensor, position in zip(tensors, _positions(tensors, ports, "input"), strict=True):
        port, size = ports[position], tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.datatype != (datatype := DATATYPES.encode(port.dtype)):
            raise BadRequestError(f"input '{port.name}': expected datatype {datatype}, got {tensor.datatype}")
        port.check_shape(tensor.shape)
        if math.prod(filter(None, tensor.shape)) > _MOST_ELEMENTS:
            raise BadRequestError(f"input '{port.name}': the shape {list(tensor.shape)} is too large")
        if (size is None) == (tensor.data is None):
            raise BadRequestError(f"input '{port.name}': expected either 'data' or the parameter 'binary_data_size'")
        if size is None:
            arrays[position] = from_json(port.name, tensor.data, port.dtype, tensor.shape)
        elif size > len(binary):
            raise BadRequestError(f"input '{port.name}': expected {size} bytes after the JSON, got {len(binary)}")
        else:
            arrays[position], binary = from_bytes(port.name, binary[:size], port.dtype, tensor.shape), binary[size:]
    if missing := [port.name for position, port in enumerate(ports) if position not in arrays]:
        raise BadRequestError(f"missing inputs {missing}: the model takes {[port.name for port in ports]}")
    if binary:
        raise BadRequestError(f"the body has {len(binary)} bytes more than its inputs' binary_data_size add up to")
    return [arrays[position] for position in range(len(ports))]


def _outputs(tensors: Sequence[_Named] | None, as_bytes: bool, ports: Sequence[Port]) -> list[tuple[int, bool]]:
    if not tensors:
        return [(position, as_bytes) for position in range(len(ports))]
    own = [tensor.parameters.binary_data if tensor.parameters else None for tensor in tensors]
    return list(
        zip(_positions(tensors, ports, "output"), [as_bytes if flag is None else flag for flag in own], strict=True)
    )


def _sequence(parameters: _Parameters) -> SequenceRequest | None:
    if isinstance(parameters.sequence_id, int) and parameters.sequence_id >= 2**64:
        raise BadRequestError("sequence_id must fit 64 bits")
    if parameters.sequence_id:
        return SequenceRequest(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    if parameters.sequence_start or parameters.sequence_end:
        raise BadRequestError("sequence_start and sequence_end need a sequence_id that is not 0 or empty")
    return None


def encode_reply(
    request: InferRequest, model: str, version: int, ports: Sequence[Port], outputs: Sequence[Array]
) -> tuple[bytes, int | None]:
    """The body and, if binary tensors follow its JSON, the length of that."""
    tensors: list[dict[str, object]] = []
    binary: list[memoryview] = []
    for position, as_bytes in request.outputs:
        port, array = ports[position], outputs[position]
        tensors.append({"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": array.shape})
        if as_bytes:
            tensors[-1]["parameters"] = {"binary_data_size": array.nbytes}
            binary.append(to_bytes(array))
        else:
            tensors[-1]["data"] = to_json(array)
    echo = {} if request.id is None else {"id": request.id}
    head = msgspec.json.encode({"model_name": model, "model_version": str(version), **echo, "outputs": tensors})
    return (b"".join([head, *binary]), len(head)) if binary else (head, None)
