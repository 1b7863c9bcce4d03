"""The bodies of an inference's request and reply, with Triton's binary tensors and sequences."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from inferd.api.body import Body
from inferd.api.json_tensors import from_text, from_values, to_text
from inferd.api.json_text import lift_data, parse_leniently
from inferd.api.tensors import DATATYPES, from_bytes
from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.graph.model import Port, Signature
from inferd.graph.tensor import to_bytes
from inferd.pacing import Bytes, Pace
from inferd.runtime.pieces import Pieces
from inferd.scheduling.jobs import Wishes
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


class InferRequest(msgspec.Struct, frozen=True):
    id: str | None
    #: In the model's order.
    inputs: list[Pieces]
    #: The position of each wanted output in the model's order, and whether it goes out as bytes.
    outputs: list[tuple[int, bool]]
    wishes: Wishes = Wishes()
    #: What its inputs hold beside the body.
    decoded_bytes: int = 0


_NO_PARAMETERS, _NO_WISHES = _Parameters(), Wishes()
_decode_plainly = msgspec.json.Decoder(_Body).decode


def _checked_length(header: str, body_size: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and (length := int(header)) <= body_size):
        raise BadRequestError(f"{JSON_LENGTH}: expected at most the body's {body_size} bytes, got {header!r:.40}")
    if not length:
        raise BadRequestError(f"{JSON_LENGTH} is 0: a body of raw bytes with no JSON is not supported")
    return length


async def decode_request(content: Body, json_length: str | None, signature: Signature) -> InferRequest:
    """Raises `BadRequestError`, or `OperandError` for a shape that the model does not take."""
    split = len(content) if json_length is None else _checked_length(json_length, len(content))
    text, lifted = lift_data(await content.take_joined(split))
    try:
        body = _decode_plainly(text)
    except (msgspec.DecodeError, ValueError):
        body = _typed(parse_leniently(text))
    for tensor in body.inputs + body.outputs if body.outputs else body.inputs:
        for key in ("classification", "shared_memory_region") if tensor.parameters else ():
            if getattr(tensor.parameters, key):
                raise BadRequestError(f"tensor '{tensor.name}': the parameter '{key}' is not supported")
    parameters, binary_bytes = body.parameters or _NO_PARAMETERS, len(content)
    inputs = await _inputs(body.inputs, lifted, content, signature.inputs)
    return InferRequest(
        body.id,
        inputs,
        _outputs(body.outputs, parameters.binary_data_output, signature.outputs),
        _wishes(parameters) if body.parameters else _NO_WISHES,
        sum([tensor.nbytes for tensor in inputs]) - binary_bytes if lifted else 0,
    )


def _typed(document: Any) -> _Body:
    try:
        body = msgspec.convert(document, _Body)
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


def _positions(tensors: Sequence[_Named], ports: Sequence[Port], role: str) -> list[int]:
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
    tensors: Sequence[_Input], lifted: Mapping[str, memoryview], binary: Body, ports: Sequence[Port]
) -> list[Pieces]:
    arrays: dict[int, Pieces] = {}
    for tensor, position in zip(tensors, _positions(tensors, ports, "input"), strict=True):
        port, size = ports[position], tensor.parameters.binary_data_size if tensor.parameters else None
        if tensor.datatype != (datatype := DATATYPES.encode(port.dtype)):
            raise BadRequestError(f"input '{port.name}': expected datatype {datatype}, got {tensor.datatype}")
        port.check_shape(tensor.shape)
        if tensor.shape != port.shape and math.prod(filter(None, tensor.shape)) > _MOST_ELEMENTS:
            raise BadRequestError(f"input '{port.name}': the shape {list(tensor.shape)} is too large")
        if (size is None) == (tensor.data is None):
            raise BadRequestError(f"input '{port.name}': expected either 'data' or the parameter 'binary_data_size'")
        if isinstance(tensor.data, str) and tensor.data in lifted:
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


def _outputs(tensors: Sequence[_Named] | None, as_bytes: bool, ports: Sequence[Port]) -> list[tuple[int, bool]]:
    if not tensors:
        return [(position, as_bytes) for position in range(len(ports))]
    own = [tensor.parameters.binary_data if tensor.parameters else None for tensor in tensors]
    return list(
        zip(_positions(tensors, ports, "output"), [as_bytes if flag is None else flag for flag in own], strict=True)
    )


def _wishes(parameters: _Parameters) -> Wishes:
    return Wishes(_sequence(parameters), parameters.priority, min(parameters.timeout, _LONGEST_TIMEOUT) / 1e6)


def _sequence(parameters: _Parameters) -> SequenceRequest | None:
    if isinstance(parameters.sequence_id, int) and parameters.sequence_id >= 2**64:
        raise BadRequestError("sequence_id must fit 64 bits")
    if parameters.sequence_id:
        return SequenceRequest(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    if parameters.sequence_start or parameters.sequence_end:
        raise BadRequestError("sequence_start and sequence_end need a sequence_id that is not 0 or empty")
    return None


async def encode_reply(
    request: InferRequest, model: str, version: int, ports: Sequence[Port], outputs: Sequence[Array]
) -> tuple[list[Bytes], int | None]:
    """The parts of the body and, if binary tensors follow its JSON, the length of that."""
    echo = {} if request.id is None else {"id": request.id}
    text: list[Bytes] = [_opened({"model_name": model, "model_version": str(version), **echo}), b',"outputs":[']
    binary, pace = [], Pace()
    for number, (position, as_bytes) in enumerate(request.outputs):
        port, array = ports[position], outputs[position]
        text += [
            b"," * bool(number),
            _opened({"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": array.shape}),
        ]
        if as_bytes:
            text.append(b',"parameters":{"binary_data_size":%d}}' % array.nbytes)
            binary.append(to_bytes(array))
            continue
        text.append(b',"data":[')
        for part in to_text(array):
            text.append(part)
            await pace.keep()
        text.append(b"]}")
    text.append(b"]}")
    return [*text, *binary], sum(map(len, text)) if binary else None


def _opened(members: Mapping[str, object]) -> bytes:
    """An object without its closing brace."""
    return msgspec.json.encode(members)[:-1]
