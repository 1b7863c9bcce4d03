"""Writes ExecuTorch programs and XNNPACK payloads without the exporter."""

import struct

import numpy as np
from numpy import int16, int32, uint8, uint32, uint64

from support.flat import flatbuffer

NONE, INPUT, OUTPUT = uint32(0xFFFFFFFF), 1, 2
FP32, QCINT8, QDINT8, QBINT4, INT32 = 1, 6, 9, 10, 12


def tensor(*sizes, scalar_type=6, offset=None, constant=0, external=None):
    fields = {0: np.int8(scalar_type), 2: int32(sizes), 3: np.arange(len(sizes), dtype=uint8), 5: uint32(constant)}
    if external:
        fields[9] = {1: external, 2: np.int8(1)}
    return {0: uint8(5), 1: fields | ({} if offset is None else {6: {0: uint32(1), 1: uint32(offset)}})}


def program(values, instructions, outputs, operators=(), payload=None, backend="XnnpackBackend", constants=()):
    method = {0: "forward", 2: values, 3: int32([0]), 4: int32(outputs), 5: [{2: instructions}]}
    method |= {6: [{0: name, 1: "out"} for name in operators], 7: [{0: backend, 1: {}}] if payload else []}
    buffers = [{}, *({0: data.view(uint8)} for data in constants)]
    return flatbuffer({1: [method], 2: buffers, 3: [{0: np.frombuffer(payload or b"", uint8)}]}, b"ET12")


def delegated(payload, *tensors, **options):
    call = {0: uint8(2), 1: {1: np.arange(len(tensors), dtype=int32)}}
    return program(list(tensors), [call], list(range(1, len(tensors))), payload=payload, **options)


def value(number, dims, datatype=FP32, flags=0, external=0, constant=0, quantization=None, extra=None):
    fields = {0: int16(datatype), 2: uint32(dims), 3: uint32(constant), 4: uint32(external), 5: uint32(flags)}
    fields |= {6: uint32(number), **(extra or {})}
    return (
        {0: uint8(2), 1: {0: fields, 1: uint8(quantization[0]), 2: quantization[1]}}
        if quantization
        else {0: uint8(1), 1: fields}
    )


def node(kind, *fields):
    return {0: uint8(kind), 1: {slot: x if isinstance(x, np.generic) else uint32(x) for slot, x in enumerate(fields)}}


def bare(nodes, values, *constants):
    """As the first exporter wrote it: no header, and constants inside the graph."""
    return flatbuffer({1: nodes, 2: values, 6: [{}, *({0: data.view(uint8)} for data in constants)]}, b"XN00")


def with_header(nodes, values, data):
    graph = flatbuffer({1: nodes, 2: values, 8: [{}, {0: uint64(0), 1: uint64(data.nbytes)}]}, b"XN01")
    header = struct.pack("<4x4sHIIIQ", b"XH00", 48, 48, len(graph), 48 + len(graph), data.nbytes)
    return header.ljust(48, b"\xff") + graph + data.tobytes()


def kernel(operator, *arguments):
    return {0: uint8(1), 1: {0: int32(operator), 1: int32(arguments)}}


def data_file(base=384, **named):
    """A `.ptd`. Its header lies inside the flatbuffer, between the identifier and the tables."""
    sizes = [data.nbytes for data in named.values()]
    segments = [{0: uint64(sum(sizes[:index])), 1: uint64(size)} for index, size in enumerate(sizes)]
    tables = flatbuffer({1: segments, 2: [{0: name, 1: uint32(index)} for index, name in enumerate(named)]}, b"FT01")
    header_size = 40
    root = struct.unpack_from("<I", tables)[0] + header_size
    header = struct.pack("<I4s4sI4Q", root, b"FT01", b"FH01", header_size, 48, len(tables) - 8, base, sum(sizes))
    return (header + tables[8:]).ljust(base, b"\0") + b"".join(data.tobytes() for data in named.values())
