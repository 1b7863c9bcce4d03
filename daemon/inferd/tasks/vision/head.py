"""What one model's outputs mean: from the config, or else from its file, and checked against their shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from inferd.config.schema import ImageSettings
from inferd.errors import SetupError
from inferd.graph.model import DecoderName, Port, Signature, mask_coefficients, picture_size
from inferd.graph.shapes import Shape, format_shape
from inferd.labels import Labels, OutputLabels
from inferd.tasks.vision.decoders import DECODERS
from inferd.tasks.vision.decoders.anchor_table import AnchorTable
from inferd.tasks.vision.decoders.base import Decoder, Layout, MismatchError
from inferd.tasks.vision.decoders.classes import BOX_LENGTHS, vector_length
from inferd.tasks.vision.keys import image_key, missing_setting
from inferd.tasks.vision.ssd_labels import fitted_to_ssd

#: TensorFlow's object detection exports have these outputs, and count their classes from 1.
_TENSORFLOW_OUTPUTS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")
#: The newer ones also give the scores of all classes.
_TENSORFLOW_SCORES = ("detection_multiclass_scores", "raw_detection_scores")
#: YOLO's exporters give a segmenter's prototypes this name, and have so many of them.
_EXPORTED_PROTOTYPES = ("output1", 32)


@dataclass(frozen=True)
class Head:
    """A model's output head: a decoder, with the outputs that it reads and what is known of them."""

    model: str
    decoder: Decoder
    #: These are the outputs that the decoder reads, and their positions among all.
    ports: tuple[Port, ...]
    positions: tuple[int, ...]
    layout: Layout
    labels: Labels | None
    #: Nothing but the output's shape says that this is a classifier.
    is_guessed_from_shape: bool = False

    def count_classes(self, shapes: Sequence[Shape] | None = None) -> int | None:
        """Checks the declared shapes, or else those of one run. Raises `SetupError` if they do not fit the decoder."""
        shapes = shapes or [port.shape for port in self.ports]
        try:
            return self.decoder.count_classes(shapes, self.layout)
        except MismatchError as error:
            shown = ", ".join(map(format_shape, shapes))
            raise self.mismatch_error(f"it gives {shown}, and that decoder reads {error}") from None

    def names(self, classes: int | None) -> tuple[str, ...]:
        """Gives the labels by the numbers that the model reports. Raises `SetupError` if they do not fit."""
        if self.labels is None:
            return ()
        try:
            if self.decoder.name == "ssd":
                return fitted_to_ssd(self.labels, self.layout, self.key("first_class"))
            return self.labels.fitted(classes)
        except SetupError as error:
            surplus = (classes or 0) - (self.layout.label_count or math.inf)
            if isinstance(self.decoder, AnchorTable) and not self.layout.classes and surplus > 0:
                raise SetupError(f"{error}; if the others are keypoints, set {self.key('keypoints')}") from None
            raise

    def key(self, key: str) -> str:
        return image_key(self.model, key)

    def mismatch_error(self, why: str) -> SetupError:
        return SetupError(f"model '{self.model}' does not fit {self.key('decoder')} = \"{self.decoder.name}\": {why}")


def make_head(model: str, signature: Signature, settings: ImageSettings, labels: OutputLabels) -> Head:
    """Raises `SetupError`, which names the key that is missing. The labels are not checked yet."""
    metadata = signature.vision
    if not (name := decoder_name(signature, settings, labels)):
        raise _no_decoder(model, signature)
    decoder = DECODERS[name]
    positions = _positions(model, decoder, signature, settings)
    ports = tuple(signature.outputs[position] for position in positions)

    labelled = ports[decoder.labelled_output]
    given = labels.get(labelled.name) or labels.get(None)
    names = given or _labels_in_file(model, labelled)

    layout = _layout(decoder, signature, settings, positions, names)
    is_guessed_from_shape = not (settings.decoder or metadata.decoder or names)
    head = Head(model, decoder, ports, positions, layout, names, is_guessed_from_shape)
    if (
        positions == metadata.outputs
        and metadata.decoder not in (None, name)
        and _fits_its_metadata(signature, settings)
    ):
        raise head.mismatch_error(f'its metadata and its shapes are those of "{metadata.decoder}"')
    try:
        head.count_classes()
    except SetupError:
        if not (settings.decoder and given):
            raise
        # A head that was cut after its export keeps metadata that is out of date. The user's labels then count.
        head = replace(head, layout=replace(layout, classes=None))
        head.count_classes()
    return head


def decoder_name(signature: Signature, settings: ImageSettings, labels: OutputLabels) -> DecoderName | None:
    """Gives the config's, the file's, or else one that the outputs' names or shapes leave no doubt about."""
    if name := settings.decoder or signature.vision.decoder:
        return name
    if _tensorflow_outputs(signature):
        return "ssd"
    ports = [port for port in signature.outputs if settings.output in (None, port.name, (port.name,))]
    if len(ports) != 1:
        return None
    (port,) = ports
    return "classes" if holds_class_scores(port, signature, labels.get(port.name) or labels.get(None)) else None


def holds_class_scores(port: Port, signature: Signature, labels: Labels | None) -> bool:
    """A list of boxes can look like a batch of scores, and a list of class numbers like one vector of them."""
    length = vector_length(port.shape)
    is_wide_integer = port.dtype.is_integer and port.dtype.size > 2
    if not length or is_wide_integer or port.labels_name_values or signature.vision.suppresses_boxes:
        return False
    if len(port.shape) > 1 and port.shape[0] is None:
        follows_the_input = any(None in each.shape for each in signature.inputs)
        if not follows_the_input or signature.vision.filters_rows:
            return False
    may_be_one_box = len(port.shape) > 2 and port.shape[-1] in BOX_LENGTHS
    return not may_be_one_box or length == (labels.count if labels else len(port.labels))


def _layout(
    decoder: Decoder, signature: Signature, settings: ImageSettings, positions: tuple[int, ...], labels: Labels | None
) -> Layout:
    metadata = signature.vision
    ports = [signature.outputs[position] for position in positions]
    matches_metadata = positions == metadata.outputs
    layout = Layout(
        classes=metadata.classes if matches_metadata else None,
        label_count=labels.count if labels else None,
        picture_size=settings.size or picture_size(signature.inputs[0].shape) or metadata.size,
    )
    if decoder.name == "ssd":
        counts_from_1 = not matches_metadata and _plain_name(ports[decoder.labelled_output]) == "detection_classes"
        all_scores = [port for port in signature.outputs if _plain_name(port) in _TENSORFLOW_SCORES]
        return replace(
            layout,
            first_class=int(counts_from_1) if settings.first_class is None else settings.first_class,
            is_first_class_stated=settings.first_class is not None,
            score_columns=next((port.shape[-1] for port in all_scores if port.shape and port.shape[-1]), None),
        )

    if settings.keypoints:
        layout = replace(layout, extra_values=math.prod(settings.keypoints))
    elif matches_metadata:
        layout = replace(layout, extra_values=metadata.extra_values)
    elif prototypes := mask_coefficients(signature):
        are_exported = any((port.name, prototypes) == _EXPORTED_PROTOTYPES for port in signature.outputs)
        layout = replace(layout, prototypes=prototypes, extra_values=prototypes if are_exported else 0)
    return decoder.with_declared_shapes([port.shape for port in ports], layout)


def _fits_its_metadata(signature: Signature, settings: ImageSettings) -> bool:
    """Tells whether fixed shapes bear out the decoder that the file gives."""
    metadata = signature.vision
    assert metadata.decoder
    decoder = DECODERS[metadata.decoder]
    shapes = [signature.outputs[position].shape for position in metadata.outputs]
    try:
        decoder.count_classes(shapes, _layout(decoder, signature, settings, metadata.outputs, None))
    except MismatchError:
        return False
    return not any(None in shape[1:] for shape in shapes)


def _positions(model: str, decoder: Decoder, signature: Signature, settings: ImageSettings) -> tuple[int, ...]:
    metadata = signature.vision
    wanted = settings.output
    names = [port.name for port in signature.outputs]
    if wanted:
        chosen = [wanted] if isinstance(wanted, str) else wanted
        positions = tuple(map(names.index, chosen)) if set(chosen) <= set(names) else ()
    elif len(metadata.outputs) == len(decoder.roles):
        positions = metadata.outputs
    elif decoder.name == "ssd":
        positions = _tensorflow_outputs(signature)
    elif decoder.name.startswith("yolo") and sorted(len(port.shape) for port in signature.outputs) == [3, 4]:
        positions = tuple(at for at, port in enumerate(signature.outputs) if len(port.shape) == 3)
    else:
        positions = tuple(range(len(names)))

    if len(positions) != len(decoder.roles):
        form = "one" if len(decoder.roles) == 1 else f"a list of [{', '.join(decoder.roles)}], out"
        raise missing_setting(model, "which output to read", "output", f"{form} of {names}")
    return positions


def _no_decoder(model: str, signature: Signature) -> SetupError:
    metadata = signature.vision
    if metadata.outputs:  # The family is known, so no decoder is worth offering.
        return SetupError(f"model '{model}' gives only tensors, on the route /v2/models/NAME/infer: {metadata.problem}")
    *others, last = (f'"{name}"' for name in DECODERS)
    problem = f" ({metadata.problem})" if metadata.problem else ""
    return missing_setting(model, f"what its outputs mean{problem}", "decoder", f"{', '.join(others)} or {last}")


def _tensorflow_outputs(signature: Signature) -> tuple[int, ...]:
    names = [_plain_name(port) for port in signature.outputs]
    return tuple(map(names.index, _TENSORFLOW_OUTPUTS)) if set(_TENSORFLOW_OUTPUTS) <= set(names) else ()


def _plain_name(port: Port) -> str:
    return port.name.removesuffix(":0")


def _labels_in_file(model: str, port: Port) -> Labels | None:
    if not any(port.labels):
        return None
    return Labels(f"the metadata of model '{model}'", port.labels, may_be_numbered=False)
