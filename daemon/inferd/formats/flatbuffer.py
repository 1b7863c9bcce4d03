"""A view of FlatBuffers tables that checks every offset, which Python's `flatbuffers` does not."""

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from inferd.graph import Array
from inferd.graph.errors import ModelError

_Item = TypeVar("_Item")


def item(items: Sequence[_Item], index: int, what: str) -> _Item:
    """Returns the item at an index that a file gave. Raises `ModelError` if there is none."""
    if not 0 <= index < len(items):
        raise ModelError(f"corrupt file: there is no {what} {index}, only {len(items)} of them")
    return items[index]


def region(buffer: memoryview, offset: int, size: int, what: str) -> memoryview:
    if offset < 0 or offset + size > len(buffer):
        raise ModelError(f"truncated or corrupt file: {what} ends at byte {offset + size} of {len(buffer)}")
    return buffer[offset : offset + size]


def _unpack(buffer: memoryview, code: str, offset: int) -> Any:
    return struct.unpack(f"<{code}", region(buffer, offset, struct.calcsize(code), "a field"))[0]


class Table:
    """A read-only view of one table.

    A field is addressed by its slot, which is its position in the schema. A union takes two slots. Type codes are those
    of `struct`.
    """

    __slots__ = ("_buffer", "_position", "_slots", "_vtable")

    def __init__(self, buffer: memoryview, position: int) -> None:
        self._buffer = buffer
        self._position = position
        self._vtable: int = position - _unpack(buffer, "i", position)
        self._slots: int = (_unpack(buffer, "H", self._vtable) - 4) // 2

    @classmethod
    def root(cls, buffer: memoryview, identifiers: Sequence[bytes], what: str) -> "Table":
        if len(buffer) < 8:
            raise ModelError(f"truncated file: {len(buffer)} bytes are too few for {what}")
        if (found := bytes(buffer[4:8])) not in identifiers:
            wanted = " or ".join(identifier.decode() for identifier in identifiers)
            raise ModelError(f"not {what}: its identifier is {str(found)[1:]}, not {wanted}")
        return cls(buffer, _unpack(buffer, "I", 0))

    def has(self, slot: int) -> bool:
        return self._field(slot) is not None

    def integer(self, slot: int, code: str = "I", default: int = 0) -> int:
        field = self._field(slot)
        return default if field is None else int(_unpack(self._buffer, code, field))

    def real(self, slot: int, code: str = "f") -> float:
        field = self._field(slot)
        return 0.0 if field is None else float(_unpack(self._buffer, code, field))

    def table(self, slot: int) -> "Table | None":
        field = self._field(slot)
        return None if field is None else Table(self._buffer, self._follow(field))

    def required(self, slot: int, what: str) -> "Table":
        if (table := self.table(slot)) is None:
            raise ModelError(f"corrupt file: {what} is missing")
        return table

    def union(self, slot: int, what: str) -> "tuple[int, Table]":
        return self.integer(slot, "B"), self.required(slot + 1, what)

    def tables(self, slot: int) -> "list[Table]":
        start, offsets = self._vector(slot, 4)
        jumps = struct.iter_unpack("<I", offsets)
        return [Table(self._buffer, start + 4 * index + jump) for index, (jump,) in enumerate(jumps)]

    def data(self, slot: int, item_size: int = 1) -> memoryview:
        return self._vector(slot, item_size)[1]

    def string(self, slot: int) -> str:
        return str(self.data(slot), errors="replace")

    def array(self, slot: int, code: str) -> Array:
        return np.frombuffer(self.data(slot, struct.calcsize(code)), f"<{code}")

    def integers(self, slot: int, code: str = "i") -> tuple[int, ...]:
        return tuple(self.array(slot, code).tolist())

    def _field(self, slot: int) -> int | None:
        offset: int = _unpack(self._buffer, "H", self._vtable + 4 + 2 * slot) if slot < self._slots else 0
        return self._position + offset if offset else None

    def _follow(self, field: int) -> int:
        return field + int(_unpack(self._buffer, "I", field))

    def _vector(self, slot: int, item_size: int) -> tuple[int, memoryview]:
        """Returns where a vector's items start, and their bytes. An absent vector is empty."""
        if (field := self._field(slot)) is None:
            return 0, self._buffer[:0]
        start = self._follow(field) + 4
        return start, region(self._buffer, start, item_size * _unpack(self._buffer, "I", start - 4), "a vector")
