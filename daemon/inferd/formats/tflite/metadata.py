"""What a file may say of its labels, its normalisation and its scores. No damage to that refuses the model."""

import ast
import io
import json
import math
import zipfile
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from inferd.formats import ultralytics
from inferd.formats.flatbuffer import Table, item
from inferd.formats.tflite.program import Program, Subgraph
from inferd.graph.errors import ModelError
from inferd.graph.model import Method, Port, ScoreCalibration, Sigmoid, Signature

# These are the kinds of process unit.
_NORMALIZATION = 1
_CALIBRATION = 2
_THRESHOLDING = 3

# These kinds of associated file name the positions along a tensor's last axis, name its values, or calibrate it.
_AXIS_LABELS = 2
_VALUE_LABELS = 3
_CALIBRATION_TABLE = 4

_TRANSFORMATIONS: tuple[Literal["identity", "log", "inverse_logistic"], ...] = ("identity", "log", "inverse_logistic")
_MAX_LABEL_BYTES = 4 * 2**20
_DETECTION = "TFLite_Detection_PostProcess (custom)"
#: These are the names that today's exporter, YOLOv8's first and YOLOv5's give the file.
_ULTRALYTICS_FILES = ("metadata.json", "temp_meta.txt", "meta.txt")


class Metadata:
    """Reads the `TFLITE_METADATA` of a program, and the files in the archive that follows it.

    All files that one instance reads count towards one limit of bytes.
    """

    def __init__(self, program: Program) -> None:
        self._content = program.content
        self._program = program
        self._subgraphs: list[Table] = []
        self._bytes_left = _MAX_LABEL_BYTES
        with suppress(ModelError):
            for entry in program.root.tables(6):
                if entry.string(0) == "TFLITE_METADATA":
                    self._subgraphs = Table.root(program.buffer(entry.integer(1)), [b"M001"], "metadata").tables(3)
                    break

    def described(self, method: Method, subgraph: int) -> Signature:
        signature = self._as_in_schema(method.signature, subgraph)
        signature = ultralytics.described(signature, method.graph, self._from_ultralytics(), is_tflite=True)
        return _with_detections(signature, self._program.subgraphs[subgraph])

    def _from_ultralytics(self) -> dict[str, object]:
        for name in _ULTRALYTICS_FILES:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                text = self._file(name).decode()
                fields = json.loads(text) if name.endswith("json") else ast.literal_eval(text)
                if isinstance(fields, dict):
                    return fields
        return {}

    def _as_in_schema(self, signature: Signature, subgraph: int) -> Signature:
        with suppress(ModelError):
            table = item(self._subgraphs, subgraph, "subgraph")
            inputs = self._ports(signature.inputs, table.tables(2))
            outputs = self._ports(signature.outputs, table.tables(3))
            return replace(signature, inputs=inputs, outputs=outputs)
        return signature

    def _ports(self, ports: tuple[Port, ...], tables: list[Table]) -> tuple[Port, ...]:
        return tuple(map(self._port, ports, tables)) if len(ports) == len(tables) else ports

    def _port(self, port: Port, table: Table) -> Port:
        for unit in table.tables(4):
            kind, options = unit.union(0, "a process unit's options")
            if kind == _NORMALIZATION:
                mean, std = (tuple(options.array(slot, "f").tolist()) for slot in (0, 1))
                port = replace(port, mean=mean, std=std)
            elif kind == _CALIBRATION:
                port = replace(port, calibration=self._calibration(options, table.tables(6)))
            elif kind == _THRESHOLDING and math.isfinite(threshold := options.real(0)):
                port = replace(port, score_threshold=threshold)
        # The first file is in the default language.
        for file in table.tables(6):
            if (kind := file.integer(2, "b")) in (_AXIS_LABELS, _VALUE_LABELS):
                lines = self._file(file.string(0)).splitlines()
                labels = tuple(line.decode("utf-8-sig", errors="replace") for line in lines)
                return replace(port, labels=labels, labels_name_values=bool(labels) and kind == _VALUE_LABELS)
        return port

    def _calibration(self, options: Table, files: list[Table]) -> ScoreCalibration:
        """A damaged table gives an empty calibration, so that raw scores never pass for calibrated ones."""
        name = next((file.string(0) for file in files if file.integer(2, "b") == _CALIBRATION_TABLE), "")
        content = self._file(name)
        with suppress(ValueError, ModelError):
            transformation = item(_TRANSFORMATIONS, options.integer(0, "b"), "score transformation")
            if content and math.isfinite(default_score := options.real(1)):
                sigmoids = tuple(map(_sigmoid, content.decode("utf-8-sig").split("\n")))
                return ScoreCalibration(sigmoids, transformation, default_score)
        return ScoreCalibration(())

    def _file(self, name: str) -> bytes:
        """Returns a file from the zip archive that follows the model, or no bytes if it cannot be read."""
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


def _sigmoid(line: str) -> Sigmoid | None:
    """Raises `ValueError` unless the line is blank, or has a scale, a slope, an offset and perhaps a minimum score."""
    if not line.strip():
        return None
    numbers = [float(text) for text in line.split(",")]
    if len(numbers) not in (3, 4) or numbers[0] < 0 or not all(map(math.isfinite, numbers)):
        raise ValueError(line)
    return Sigmoid(*numbers)


def _with_detections(signature: Signature, subgraph: Subgraph) -> Signature:
    """Converters put the four outputs of the post-processing in any order, under any names."""
    for operator in subgraph.operators:
        is_detection = operator.name == _DETECTION and len(operator.outputs) == 4
        if is_detection and set(operator.outputs) <= set(subgraph.outputs):
            outputs = tuple(map(subgraph.outputs.index, operator.outputs))
            classes = operator.custom_options.integer("num_classes")
            vision = replace(signature.vision, decoder="ssd", outputs=outputs, classes=classes, box_units="relative")
            return replace(signature, vision=vision)
    return signature
