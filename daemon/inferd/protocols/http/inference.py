"""The second step in decoding an inference request: its tensors, against the interface of a model."""

import math
from collections.abc import Sequence

import msgspec

from inferd.errors import BadRequestError
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.modelfiles.interface import Interface
from inferd.pacing import Bytes
from inferd.protocols.http.body import Body, Room
from inferd.protocols.http.envelope import JSON_LENGTH, Envelope, NamedTensor, TensorParameters
from inferd.protocols.http.json_tensors import from_text, from_values
from inferd.protocols.http.regions import Regions, Window
from inferd.server.validation import check_input, inputs_for_model, positions_of, tensor_from_bytes


class Output(msgspec.Struct, frozen=True):
    """An output that the reply is to carry, and its form."""

    #: This is its position among the model's outputs.
    position: int
    is_binary: bool = False
    #: If it is not 0, so many of the output's best classes are wanted in its place.
    classes: int = 0
    window: Window | None = None


class InferRequest(msgspec.Struct, frozen=True):
    """A request that has been decoded for one interface."""

    id: str | None
    #: They are in the model's order, and have the shapes that it takes.
    inputs: list[ChunkedTensor]
    outputs: list[Output]


async def decode_tensors(envelope: Envelope, interface: Interface, regions: Regions, room: Room) -> InferRequest:
    """Raises `BadRequestError`, or `OperandError` for a shape that the model does not take."""
    if (request := envelope.json) is None:
        return _raw(envelope.binary, interface)
    ports = interface.signature.inputs
    positions = positions_of([tensor.name for tensor in request.inputs], ports, "input")
    binary = Body(envelope.binary)
    given: dict[int, ChunkedTensor] = {}
    for tensor, position in zip(request.inputs, positions, strict=True):
        port = ports[position]
        shape = tensor.shape
        check_input(port, tensor.datatype, shape)
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        window = tensor.parameters and _window(tensor.parameters, regions)
        if (size is not None) + (tensor.data is not None) + bool(window) != 1:
            raise BadRequestError(
                f"input '{port.name}': expected either 'data' or the parameter 'binary_data_size', or shared memory"
            )
        if window:
            size = math.prod(shape) * port.dtype.size
            await room.make_room(min(size, window.size, window.max_bytes))
            given[position] = tensor_from_bytes(port, await window.read(size), shape)
        elif isinstance(tensor.data, memoryview):
            # A shape may claim more elements than the text has, and each takes a digit and a comma at the least.
            await room.make_room(min(math.prod(shape), len(tensor.data) // 2) * port.dtype.size)
            given[position] = await from_text(port, tensor.data, shape)
        elif size is None:
            given[position] = from_values(port, tensor.data, shape)
        elif size > len(binary):
            raise BadRequestError(f"input '{port.name}': expected {size} bytes after the JSON, got {len(binary)}")
        else:
            given[position] = tensor_from_bytes(port, binary.take(size), shape)
    inputs = inputs_for_model(given, interface)
    if binary:
        raise BadRequestError(f"the body has {len(binary)} bytes more than its inputs' binary_data_size add up to")
    as_bytes = request.parameters is not None and request.parameters.binary_data_output
    return InferRequest(request.id, inputs, _outputs(request.outputs, as_bytes, interface, regions))


def _raw(chunks: list[Bytes], interface: Interface) -> InferRequest:
    """The body is the bytes of the only input."""
    signature = interface.signature
    if len(signature.inputs) != 1 or (port := signature.inputs[0]).shape.count(None) > 1:
        raise BadRequestError(f"{JSON_LENGTH} is 0, which needs a model with one input and at most one free dimension")
    row_bytes = port.dtype.size * math.prod(size for size in port.shape if size is not None)
    free = sum(map(len, chunks)) // (row_bytes or 1)
    port.check_shape(shape := tuple(free if size is None else size for size in port.shape))
    inputs = inputs_for_model({0: tensor_from_bytes(port, chunks, shape)}, interface)
    return InferRequest(None, inputs, [Output(position, True) for position in interface.default_outputs])


def _outputs(
    tensors: Sequence[NamedTensor] | None, as_bytes: bool, interface: Interface, regions: Regions
) -> list[Output]:
    if not tensors:
        return [Output(position, as_bytes) for position in interface.default_outputs]
    outputs = []
    positions = positions_of([tensor.name for tensor in tensors], interface.signature.outputs, "output")
    for tensor, position in zip(tensors, positions, strict=True):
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
