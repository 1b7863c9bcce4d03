"""One module for each kind of head: which shapes it has, and what its numbers mean."""

from inferd.graph.model import DecoderName
from inferd.tasks.vision.decoders.base import Decoder
from inferd.tasks.vision.decoders.classes import Classes
from inferd.tasks.vision.decoders.ssd import Ssd
from inferd.tasks.vision.decoders.yolo_end2end import YoloEnd2End
from inferd.tasks.vision.decoders.yolo_v5 import YoloV5
from inferd.tasks.vision.decoders.yolo_v8 import YoloV8

DECODERS: dict[DecoderName, Decoder] = {
    decoder.name: decoder for decoder in (Classes(), Ssd(), YoloV5(), YoloV8(), YoloEnd2End())
}
