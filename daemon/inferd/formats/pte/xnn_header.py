"""The `XH00` header in front of an XNNPACK payload, which says where its graph and its constants are."""

import struct
from typing import NamedTuple

from inferd.graph.errors import ModelError

# Four bytes of padding, the magic, the header's length, and the offset and size of each region. As in ExecuTorch, the
# padding and the length are not read: a longer header only moves the regions.
_LAYOUT = struct.Struct("<4x4s2xIIIQ")
_MAGIC = b"XH00"
_MIN_FLATBUFFER_BYTES = 8


class ShortHeaderError(ModelError):
    """The payload is too short to tell whether it has a header."""


class CorruptHeaderError(ModelError):
    """The header's regions do not fit the payload."""


class Header(NamedTuple):
    """Where the graph and the constants lie in a payload."""

    graph: slice
    constants: slice


def parse_header(payload: bytes | memoryview) -> Header | None:
    """Returns None if there is no header, which means that the whole payload is a flatbuffer."""
    if len(payload) < _LAYOUT.size:
        raise ShortHeaderError(f"truncated XNNPACK payload: {len(payload)} bytes, and a header has {_LAYOUT.size}")
    magic, graph_start, graph_size, constants_start, constants_size = _LAYOUT.unpack_from(payload)
    if magic != _MAGIC:
        return None
    graph = slice(graph_start, graph_start + graph_size)
    constants = slice(constants_start, constants_start + constants_size)
    if graph_size < _MIN_FLATBUFFER_BYTES:
        raise CorruptHeaderError(f"corrupt XNNPACK header: a graph of {graph_size} bytes")
    for name, part in (("graph", graph), ("constants", constants)):
        if part.stop > len(payload):
            raise CorruptHeaderError(f"corrupt XNNPACK header: the {name} would end at {part.stop} of {len(payload)}")
    if constants.start < graph.stop:
        raise CorruptHeaderError("corrupt XNNPACK header: the constants start before the graph ends")
    return Header(graph, constants)
