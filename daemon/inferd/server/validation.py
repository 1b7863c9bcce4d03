"""The checks that a request must pass, whichever protocol brought it. Each raises `BadRequestError`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from inferd.errors import BadRequestError
from inferd.graph import ElementType
from inferd.graph.enums import ELEMENT_TYPES, EnumTable
from inferd.graph.model import Port
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.ipc.messages import SequenceId
from inferd.modelfiles.interface import Interface
from inferd.pacing import Bytes
from inferd.scheduling.sequences import SequenceRequest

#: Clients know element types by these names, such as FP32.
DATATYPES = EnumTable(
    "datatype", {kind: kind.name.replace("BFLOAT", "BF").replace("FLOAT", "FP") for kind in ELEMENT_TYPES}
)
MAX_SEQUENCE_ID_LENGTH = 256

_MAX_ELEMENTS = 2**40


def positions_of(names: Sequence[str], ports: Sequence[Port], role: str) -> list[int]:
    """Finds each name among the ports, and refuses one that is unknown or repeated. `role` is "input" or "output"."""
    if len(names) == len(ports) == 1 and names[0] == ports[0].name:
        return [0]
    known = {port.name: position for position, port in enumerate(ports)}
    positions: list[int] = []
    for name in names:
        if name not in known:
            raise BadRequestError(f"unknown {role} {name!r:.200}: the model has {list(known)}")
        if known[name] in positions:
            raise BadRequestError(f"{role} '{name}' is given twice")
        positions.append(known[name])
    return positions


def check_input(port: Port, datatype: str, shape: tuple[int, ...]) -> None:
    """Checks what a client declares, before any element is read. A shape that does not fit is an `OperandError`."""
    if datatype != (expected := DATATYPES.encode(port.dtype)):
        raise BadRequestError(f"input '{port.name}': expected datatype {expected}, got {datatype}")
    port.check_shape(shape)
    if shape != port.shape and math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise BadRequestError(f"input '{port.name}': the shape {list(shape)} is too large")


def check_element_count(port: Port, shape: Sequence[int], count: int) -> None:
    if count != math.prod(shape):
        raise BadRequestError(f"input '{port.name}': shape {list(shape)} has {math.prod(shape)} elements, got {count}")


def tensor_from_bytes(port: Port, buffers: Sequence[Bytes], shape: tuple[int, ...]) -> ChunkedTensor:
    """Checks the number of bytes, and that each BOOL is 0 or 1. It copies nothing."""
    dtype = port.dtype
    tensor = ChunkedTensor(dtype, shape, buffers)
    if tensor.nbytes != (size := math.prod(shape) * dtype.size):
        raise BadRequestError(
            f"input '{port.name}': {DATATYPES.encode(dtype)}{list(shape)} has {size} bytes, got {tensor.nbytes}"
        )
    for buffer in buffers if dtype is ElementType.BOOL else ():
        if (largest := np.frombuffer(buffer, np.uint8).max(initial=0)) > 1:
            raise BadRequestError(f"input '{port.name}': a BOOL byte must be 0 or 1, got {largest}")
    return tensor


def inputs_for_model(given: Mapping[int, ChunkedTensor], interface: Interface) -> list[ChunkedTensor]:
    """Takes a client's inputs by position, and returns them in the model's order and shapes. None may be missing."""
    ports = interface.signature.inputs
    if len(given) < len(ports):
        missing = [port.name for position, port in enumerate(ports) if position not in given]
        raise BadRequestError(f"missing inputs {missing}: the model takes {[port.name for port in ports]}")
    inputs = [given[position] for position in range(len(ports))]
    for position, reshape in interface.input_reshapes.items():
        inputs[position] = replace(inputs[position], shape=reshape.apply(inputs[position].shape))
    return inputs


def sequence_request(sequence: SequenceId, start: bool, end: bool) -> SequenceRequest | None:
    """As in Triton, an id that is 0 or empty stands for no sequence."""
    if isinstance(sequence, int) and sequence >= 2**64:
        raise BadRequestError("sequence_id must fit 64 bits")
    if isinstance(sequence, str) and len(sequence) > MAX_SEQUENCE_ID_LENGTH:
        raise BadRequestError(f"sequence_id may have {MAX_SEQUENCE_ID_LENGTH} characters")
    if sequence:
        return SequenceRequest(sequence, start, end)
    if start or end:
        raise BadRequestError("sequence_start and sequence_end need a sequence_id that is not 0 or empty")
    return None
