"""One module for each kind of head: which shapes it has, and what its numbers mean."""

from inferd.graph.model import DecoderName
from inferd.vision.decoders.base import Decoder
from inferd.vision.decoders.classes import Classes
from inferd.vision.decoders.ssd import Ssd
from inferd.vision.decoders.yolo_end2end import YoloEnd2End
from inferd.vision.decoders.yolo_v5 import YoloV5
from inferd.vision.decoders.yolo_v8 import YoloV8

DECODERS: dict[DecoderName, Decoder] = {
    decoder.name: decoder for decoder in (Classes(), Ssd(), YoloV5(), YoloV8(), YoloEnd2End())
}
