"""All that is needed to give one model a picture and to read its answer. Nothing in it is guessed."""

from dataclasses import dataclass

from inferd.config.schema import ImageSettings
from inferd.errors import SetupError
from inferd.graph.model import BoxUnits, Signature
from inferd.labels import OutputLabels
from inferd.tasks.vision.decoders import DECODERS
from inferd.tasks.vision.decoders.base import Detector
from inferd.tasks.vision.head import Head, decoder_name, make_head
from inferd.tasks.vision.keys import missing_setting
from inferd.tasks.vision.preprocessing import Preprocessing, make_preprocessing


@dataclass(frozen=True)
class VisionPipeline:
    """The pre- and post-processing of one model. It is made once for a version, its settings and its labels."""

    preprocessing: Preprocessing
    head: Head
    #: The number of classes. None means that only a run can tell it, or nothing can.
    classes: int | None
    #: The names of the classes, by the numbers that the model reports.
    labels: tuple[str, ...]
    box_units: BoxUnits | None
    softmax: bool
    settings: ImageSettings

    @property
    def finds_boxes(self) -> bool:
        return isinstance(self.head.decoder, Detector)

    @property
    def stated_threshold(self) -> float | None:
        """The least confidence that the model's file recommends, unless the config gives another."""
        if self.settings.min_confidence is not None:
            return None
        return self.head.ports[self.head.decoder.scored_output].score_threshold


def make_pipeline(name: str, signature: Signature, settings: ImageSettings, labels: OutputLabels) -> VisionPipeline:
    """Raises `SetupError`, which names the key that is missing."""
    if not takes_pictures(signature):
        inputs = ", ".join(f"{port.name} {port.published_shape}" for port in signature.inputs)
        raise SetupError(
            f"model '{name}' takes no picture: that needs one input of rank 4 with a batch of 1, and it has {inputs}"
        )
    head = make_head(name, signature, settings, labels)
    box_units = _box_units(head, signature, settings)
    classes = head.count_classes()
    names = head.names(classes)
    try:
        preprocessing = make_preprocessing(name, signature, settings, head.decoder.resize)
    except SetupError as error:
        if signature.vision.problem:
            raise SetupError(f"{error} ({signature.vision.problem})") from None
        raise
    softmax = signature.vision.gives_logits if settings.softmax is None else settings.softmax
    return VisionPipeline(preprocessing, head, classes, names, box_units, softmax, settings)


def takes_pictures(signature: Signature) -> bool:
    if len(signature.inputs) != 1:
        return False
    shape = signature.inputs[0].shape
    return len(shape) == 4 and shape[0] in (1, None)


def finds_boxes(signature: Signature, settings: ImageSettings) -> bool:
    """Tells whether the model is a detector, also if something else about it is not known."""
    name = decoder_name(signature, settings, {})
    return name is not None and isinstance(DECODERS[name], Detector)


def _box_units(head: Head, signature: Signature, settings: ImageSettings) -> BoxUnits | None:
    if not isinstance(head.decoder, Detector):
        return None
    metadata = signature.vision
    matches_metadata = head.decoder.name == metadata.decoder and head.positions == metadata.outputs
    units = settings.box_units or (metadata.box_units if matches_metadata else None) or head.decoder.box_units
    if not units:
        raise missing_setting(head.model, "the units of its boxes", "box_units", '"pixels", or "relative" for 0 to 1')
    return units
