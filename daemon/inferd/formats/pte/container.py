"""The outside of a `.pte`: its header, its segments, and the data that it and its `.ptd` hold by name."""

import struct

from inferd.files import ModelFiles
from inferd.formats.flatbuffer import Table, item, region
from inferd.graph.errors import ModelError, UnsupportedError

_SHORTEST_EXTENDED_HEADER = 24
_IN_A_SEGMENT = 1


def _segments(tables: list[Table], file: memoryview, base: int) -> list[memoryview]:
    bounds = [(table.integer(0, "Q"), table.integer(1, "Q")) for table in tables]
    return [region(file, base + offset, size, "a segment") if size else file[:0] for offset, size in bounds]


def _named(tables: list[Table], segments: list[memoryview]) -> dict[str, memoryview]:
    return {table.string(0): item(segments, table.integer(1), "segment") for table in tables}


def _read_ptd(file: memoryview, name: str) -> dict[str, memoryview]:
    try:
        root = Table.root(file, [b"FT01"], "an ExecuTorch data file")
        magic, _, _, _, base, _ = struct.unpack("<4sI4Q", region(file, 8, 40, "the header"))
        if magic != b"FH01":
            raise ModelError("corrupt file: it has no FH01 header")
        return _named(root.tables(2), _segments(root.tables(1), file, base))
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None


class Container:
    def __init__(self, files: ModelFiles) -> None:
        file = memoryview(files.model())
        self._program = Table.root(file, [b"ET12"], "an ExecuTorch program")
        base = self._segment_base(file)
        if version := self._program.integer(0):
            raise UnsupportedError(f"ExecuTorch program version {version}")
        self.methods = self._program.tables(1)
        self._segments = _segments(self._program.tables(4), file, base or 0)
        if base is None and any(self._segments):
            raise ModelError("corrupt file: it has segments, and no header to say where")
        self._inline_constants = self._program.tables(2)
        self._named = _named(self._program.tables(7), self._segments)
        self._ptd_name = files.path.with_suffix(".ptd").name
        self._ptd = files.beside(self._ptd_name)
        if self._ptd is not None:
            external = _read_ptd(memoryview(self._ptd), self._ptd_name)
            if both := sorted(external.keys() & self._named.keys()):
                raise ModelError(f"both the program and {self._ptd_name} hold '{both[0]}'")
            self._named |= external

    @staticmethod
    def _segment_base(file: memoryview) -> int | None:
        if bytes(file[8:12]) != b"eh00":
            return None
        length, size, base = struct.unpack("<IQQ", region(file, 12, 20, "the header"))
        if length < _SHORTEST_EXTENDED_HEADER:
            raise ModelError(f"corrupt file: its header has {length} bytes, not {_SHORTEST_EXTENDED_HEADER} or more")
        region(file, 0, size, "the program")
        return int(base)

    def named(self, key: str) -> memoryview:
        if key not in self._named:
            where = "does not exist" if self._ptd is None else "does not have it"
            raise ModelError(f"weights '{key}' are not in the program, and {self._ptd_name} {where}")
        return self._named[key]

    def constant(self, index: int) -> memoryview:
        """Starts at the constant and may run past its end, since the file stores no length."""
        offsets = self._program.table(5)
        if offsets and len(offsets.array(1, "Q")):
            return self._subsegment(offsets, index)
        return item(self._inline_constants, index, "constant").data(0)

    def initial_state(self, segment: int, index: int) -> memoryview:
        return self._subsegment(item(self._program.tables(6), segment, "mutable segment"), index)

    def delegate_payload(self, reference: Table) -> memoryview:
        if reference.integer(0, "b") == _IN_A_SEGMENT:
            return item(self._segments, reference.integer(1), "segment")
        return item(self._program.tables(3), reference.integer(1), "inline payload").data(0)

    def _subsegment(self, table: Table, index: int) -> memoryview:
        offsets = table.array(1, "Q")
        offset = int(offsets[item(range(len(offsets)), index, "constant")])
        return item(self._segments, table.integer(0), "segment")[offset:]
