"""The labels and the normalisation that a file may describe. A model runs without them, so damage only drops them."""

import ast
import io
import json
import zipfile
from contextlib import suppress

from msgspec.structs import replace

from inferd.formats import ultralytics
from inferd.formats.flatbuffer import Table, item
from inferd.formats.tflite.program import Program, Subgraph
from inferd.graph.errors import ModelError
from inferd.graph.model import Port, Signature, Vision

_NORMALIZATION = 1
#: The kinds of associated file that name the positions along a tensor's last axis, or its values.
_AXIS_LABELS, _VALUE_LABELS = 2, 3
_MAX_LABEL_BYTES = 4 * 2**20
_DETECTION = "TFLite_Detection_PostProcess (custom)"
#: Today's, YOLOv8's first, and YOLOv5's.
_ULTRALYTICS_FILES = ("metadata.json", "temp_meta.txt", "meta.txt")


class Metadata:
    def __init__(self, program: Program) -> None:
        self._content, self._program = program.content, program
        self._subgraphs: list[Table] = []
        self._bytes_left = _MAX_LABEL_BYTES
        with suppress(ModelError):
            for entry in program.root.tables(6):
                if entry.string(0) == "TFLITE_METADATA":
                    self._subgraphs = Table.root(program.buffer(entry.integer(1)), [b"M001"], "metadata").tables(3)
                    break

    def described(self, signature: Signature, subgraph: int) -> Signature:
        signature = ultralytics.described(self._as_in_schema(signature, subgraph), self._from_ultralytics(), True)
        return signature if signature.vision.decoder else _with_detections(signature, self._program.subgraphs[subgraph])

    def _from_ultralytics(self) -> dict[str, object]:
        for name in _ULTRALYTICS_FILES:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                text = self._file(name).decode()
                if isinstance(fields := json.loads(text) if name.endswith("json") else ast.literal_eval(text), dict):
                    return fields
        return {}

    def _as_in_schema(self, signature: Signature, subgraph: int) -> Signature:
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
                labels = tuple(
                    line.decode("utf-8-sig", errors="replace") for line in self._file(file.string(0)).splitlines()
                )
                return replace(port, labels=labels, labels_name_values=bool(labels) and kind == _VALUE_LABELS)
        return port

    def _file(self, name: str) -> bytes:
        """From the zip archive that follows the model. Empty if it cannot be had."""
        try:
            with zipfile.ZipFile(io.BytesIO(self._content)) as archive:
                entry = archive.getinfo(name)
                # The other methods of compression expand without a bound, whatever size the entry states.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    return b""
                if entry.file_size > self._bytes_left:
                    return b""
                self._bytes_left -= entry.file_size
                with archive.open(entry) as file:
                    return file.read(entry.file_size)
        except Exception:  # damage shows as any of a dozen exceptions, from `zipfile` and from `zlib`
            return b""


def _with_detections(signature: Signature, subgraph: Subgraph) -> Signature:
    """Converters put the four outputs of the post-processing in any order, under any names."""
    for operator in subgraph.operators:
        if (
            operator.name == _DETECTION
            and len(operator.outputs) == 4
            and set(operator.outputs) <= set(subgraph.outputs)
        ):
            outputs, classes = (
                tuple(map(subgraph.outputs.index, operator.outputs)),
                operator.custom_options.integer("num_classes"),
            )
            return replace(signature, vision=Vision("ssd", outputs, classes, "relative"))
    return signature
