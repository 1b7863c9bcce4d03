"""What the metadata of an Ultralytics export, YOLOv5's too, says about its pictures and its results."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from inferd.graph.model import Decoder, Port, Signature, Vision

_MOST_CHARACTERS = 2**22
#: The other tasks give no upright boxes.
_TASKS_WITH_BOXES = ("detect", "segment", "pose")


def described(signature: Signature, metadata: Mapping[str, Any], is_tflite: bool) -> Signature:
    """As it is, unless the metadata is theirs. Values may be Python's text for them."""
    names = _names(_value(metadata.get("names")))
    if not (names and "stride" in metadata and len(signature.inputs) == 1):
        return signature
    task, (picture,) = metadata.get("task"), signature.inputs
    size = _value(metadata.get("imgsz"))
    is_size = isinstance(size, list | tuple) and len(size) == 2 and all(type(each) is int for each in size)
    vision = Vision(resize="crop" if task == "classify" else "letterbox", size=(size[1], size[0]) if is_size else None)
    outputs = list(signature.outputs)
    for position, port in enumerate(outputs):
        if not vision.decoder and (decoder := _decoder(port, len(names), metadata)):
            # Of TFLite's two converters, the newer keeps channels first, and leaves finished boxes in pixels.
            are_relative = is_tflite and (decoder != "yolo-end2end" or picture.shape[-1] in (1, 3))
            units = "relative" if are_relative else "pixels"
            vision = replace(vision, decoder=decoder, outputs=(position,), classes=len(names), box_units=units)
            outputs[position] = replace(port, labels=names)
    inputs = (replace(picture, mean=(0.0,), std=(255.0,)),)
    return replace(signature, inputs=inputs, outputs=tuple(outputs), vision=vision)


def _decoder(port: Port, classes: int, metadata: Mapping[str, Any]) -> Decoder | None:
    task, arguments = metadata.get("task"), _value(metadata.get("args"))
    if len(port.shape) == 2 and port.shape[1] == classes and task in ("classify", None):
        return "classes"
    is_detr = "detr" in f"{metadata.get('head')} {metadata.get('description')}".lower()
    if len(port.shape) != 3 or is_detr or task not in (*_TASKS_WITH_BOXES, None):
        return None
    if _value(metadata.get("end2end")) or (isinstance(arguments, dict) and arguments.get("nms")):
        return "yolo-end2end"
    _, rows, columns = port.shape
    if task is None:  # YOLOv5's own exporter, or one of YOLOv8's first
        return "yolo-v5" if columns == 5 + classes else "yolo-v8" if rows == 4 + classes else None
    return "yolo-end2end" if columns == 6 else "yolo-v8"


def _value(text: Any) -> Any:
    if isinstance(text, str) and len(text) <= _MOST_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return text


def _names(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or None in names:
        return ()
    return tuple(str(name).encode(errors="replace").decode() for name in names)
