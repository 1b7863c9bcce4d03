"""The structure of a file: subgraphs of operators, and which of them call which."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from inferd.formats.flatbuffer import Table, item, region
from inferd.formats.tflite.codes import operator_name
from inferd.formats.tflite.options import CustomOptions, Options
from inferd.formats.tflite.tensors import Declarations
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.limits import MAX_NESTING

_SCHEMA_VERSION = 3
#: This stands in place of the index of an optional tensor that is left out.
ABSENT = -1
#: These options of each operator name a subgraph.
_CALLEES = {
    "CALL_ONCE": ("init",),
    "IF": ("then", "else"),
    "STABLEHLO_COMPOSITE": ("decomposition",),
    "STABLEHLO_REDUCE_WINDOW": ("body",),
    "STABLEHLO_SCATTER": ("body",),
    "WHILE": ("cond", "body"),
}


class Operator:
    """An operator as the file states it, with its tensors and its subgraphs as indices. It is read-only."""

    def __init__(self, name: str, table: Table, file: memoryview) -> None:
        self.name = name
        self._table = table
        self._file = file
        self.inputs = table.integers(1)
        self.outputs = table.integers(2)
        self.intermediates = table.integers(8)
        self.options = Options(name, table)
        self.callees = tuple(self.options[field] for field in _CALLEES.get(name, ()))
        if name == "STABLEHLO_CASE":
            self.callees = self.options.integers("branches")

    @cached_property
    def custom_options(self) -> CustomOptions:
        return CustomOptions(_data(self._file, self._table, 5, 9))


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A subgraph as the file states it. Its inputs and outputs are indices into its tensors."""

    index: int
    tensors: Declarations
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: list[Operator]


class Program:
    """A `.tflite` file, whose subgraphs are parsed on demand. Only `load` adds to them."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._file = memoryview(content)
        self.root = Table.root(self._file, [b"TFL3"], "a TFLite model")
        if self.root.integer(0) != _SCHEMA_VERSION:
            raise UnsupportedError(f"TFLite schema version {self.root.integer(0)}")
        self._names = [*map(operator_name, self.root.tables(1))]
        self._tables = self.root.tables(2)
        self._buffers = self.root.tables(4)
        #: These are the subgraphs that have been loaded. Each comes after all that it calls.
        self.subgraphs: dict[int, Subgraph] = {}

    def buffer(self, index: int) -> memoryview:
        return _data(self._file, item(self._buffers, index, "buffer"), 0, 1)

    def load(self, indices: Iterable[int], depth: int = 0) -> None:
        """Loads these subgraphs, and those that they call. Others, such as a delegate's self-test, are never read."""
        for index in indices:
            if index in self.subgraphs:
                continue
            if depth > MAX_NESTING:
                raise ModelError(f"subgraphs call themselves, or are nested deeper than the limit of {MAX_NESTING}")
            table = item(self._tables, index, "subgraph")
            operators = [
                Operator(item(self._names, entry.integer(0), "operator code"), entry, self._file)
                for entry in table.tables(3)
            ]
            self.load((callee for operator in operators for callee in operator.callees), depth + 1)
            tensors = Declarations(table.tables(0), self.buffer)
            self.subgraphs[index] = Subgraph(index, tensors, table.integers(1), table.integers(2), operators)


def _data(file: memoryview, table: Table, inline_slot: int, offset_slot: int) -> memoryview:
    """Returns bytes that are in the table, or past the end of the flatbuffer, which cannot be longer than 2 GiB."""
    offset = table.integer(offset_slot, "Q")
    if offset > 1:
        return region(file, offset, table.integer(offset_slot + 1, "Q"), "a buffer")
    return table.data(inline_slot)
