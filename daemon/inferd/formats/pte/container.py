"""The outside of a `.pte`: its header, its segments, and the data that it and its `.ptd` hold by name."""

import struct

from inferd.files import ModelFiles
from inferd.formats.flatbuffer import Table, item, region
from inferd.formats.pte.program import DeclaredTensor
from inferd.graph.errors import ModelError, UnsupportedError

_MIN_EXTENDED_HEADER_BYTES = 24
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
    """A read-only view of a `.pte` and its `.ptd`, which finds the bytes of tensors and of delegates' payloads."""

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
        self.ptd_name = files.path.with_suffix(".ptd").name
        self._ptd = files.beside(self.ptd_name)
        if self._ptd is not None:
            external = _read_ptd(memoryview(self._ptd), self.ptd_name)
            if both := sorted(external.keys() & self._named.keys()):
                raise ModelError(f"both the program and {self.ptd_name} hold '{both[0]}'")
            self._named |= external

    @staticmethod
    def _segment_base(file: memoryview) -> int | None:
        if bytes(file[8:12]) != b"eh00":
            return None
        length, size, base = struct.unpack("<IQQ", region(file, 12, 20, "the header"))
        if length < _MIN_EXTENDED_HEADER_BYTES:
            raise ModelError(f"corrupt file: its header has {length} bytes, not {_MIN_EXTENDED_HEADER_BYTES} or more")
        region(file, 0, size, "the program")
        return int(base)

    def named(self, key: str) -> memoryview:
        if key not in self._named:
            where = "does not exist" if self._ptd is None else "does not have it"
            raise ModelError(f"weights '{key}' are not in the program, and {self.ptd_name} {where}")
        return self._named[key]

    def data(self, tensor: DeclaredTensor) -> memoryview:
        """Returns the bytes from the start of a tensor's data on.

        They may run past its end, since the file stores no length.
        """
        if tensor.is_external:
            return self.named(tensor.name)
        if tensor.allocation:
            initial_states = item(self._program.tables(6), tensor.state_segment, "mutable segment")
            return self._subsegment(initial_states, tensor.data_index)
        offsets = self._program.table(5)
        if offsets and len(offsets.array(1, "Q")):
            return self._subsegment(offsets, tensor.data_index)
        return item(self._inline_constants, tensor.data_index, "constant").data(0)

    def delegate_payload(self, delegate: Table) -> memoryview:
        reference = delegate.required(1, "a delegate's payload")
        if reference.integer(0, "b") == _IN_A_SEGMENT:
            return item(self._segments, reference.integer(1), "segment")
        return item(self._program.tables(3), reference.integer(1), "inline payload").data(0)

    def _subsegment(self, table: Table, index: int) -> memoryview:
        offsets = table.array(1, "Q")
        offset = int(offsets[item(range(len(offsets)), index, "constant")])
        return item(self._segments, table.integer(0), "segment")[offset:]
