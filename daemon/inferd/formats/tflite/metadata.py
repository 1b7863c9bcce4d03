"""The labels and the normalisation that a file may describe. A model runs without them, so damage only drops them."""

import io
import zipfile
from contextlib import suppress

from msgspec.structs import replace

from inferd.formats.flatbuffer import Table, item
from inferd.formats.tflite.program import Program
from inferd.graph.errors import ModelError
from inferd.graph.model import Port, Signature

_NORMALIZATION = 1
#: The kinds of associated file that name the positions along a tensor's last axis, or its values.
_AXIS_LABELS, _VALUE_LABELS = 2, 3
_MAX_LABEL_BYTES = 4 * 2**20


class Metadata:
    def __init__(self, program: Program) -> None:
        self._content = program.content
        self._subgraphs: list[Table] = []
        self._bytes_left = _MAX_LABEL_BYTES
        with suppress(ModelError):
            for entry in program.root.tables(6):
                if entry.string(0) == "TFLITE_METADATA":
                    self._subgraphs = Table.root(program.buffer(entry.integer(1)), [b"M001"], "metadata").tables(3)
                    break

    def described(self, signature: Signature, subgraph: int) -> Signature:
        with suppress(ModelError):
            table = item(self._subgraphs, subgraph, "subgraph")
            inputs, outputs = (
                self._ports(signature.inputs, table.tables(2)),
                self._ports(signature.outputs, table.tables(3)),
            )
            return replace(signature, inputs=inputs, outputs=outputs)
        return signature

    def _ports(self, ports: tuple[Port, ...], tables: list[Table]) -> tuple[Port, ...]:
        return tuple(map(self._port, ports, tables)) if len(ports) == len(tables) else ports

    def _port(self, port: Port, table: Table) -> Port:
        for unit in table.tables(4):
            if unit.integer(0, "B") == _NORMALIZATION:
                mean, std = (tuple(unit.required(1, "options").array(slot, "f").tolist()) for slot in (0, 1))
                port = replace(port, mean=mean, std=std)
        # The first file is in the default language.
        for file in table.tables(6):
            if (kind := file.integer(2, "b")) in (_AXIS_LABELS, _VALUE_LABELS):
                labels = self._lines(file.string(0))
                return replace(port, labels=labels, labels_name_values=bool(labels) and kind == _VALUE_LABELS)
        return port

    def _lines(self, name: str) -> tuple[str, ...]:
        """Of a file in the zip archive that follows the model."""
        try:
            with zipfile.ZipFile(io.BytesIO(self._content)) as archive:
                entry = archive.getinfo(name)
                # The other methods of compression expand without a bound, whatever size the entry states.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    return ()
                if entry.file_size > self._bytes_left:
                    return ()
                self._bytes_left -= entry.file_size
                with archive.open(entry) as file:
                    text = file.read(entry.file_size)
        except Exception:  # damage shows as any of a dozen exceptions, from `zipfile` and from `zlib`
            return ()
        return tuple(line.decode("utf-8-sig", errors="replace") for line in text.splitlines())
