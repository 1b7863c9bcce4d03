"""How one model takes a picture and what its outputs mean: from the config, or else from its file. It never guesses."""

import math
import re
from dataclasses import dataclass

from inferd.config.schema import ImageSettings
from inferd.errors import SetupError
from inferd.graph import ElementType
from inferd.graph.model import BoxUnits, Decoder, Port, Resize, Signature
from inferd.labels import Labels, OutputLabels

#: As TensorFlow's object detection exports call them.
_SSD_OUTPUTS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")
_NORMALIZATION = (
    "one number, or one for each channel. It gets (pixel - mean) / std, of pixels from 0 to 255, "
    'in RGB order unless channel_order = "bgr"'
)


@dataclass(frozen=True)
class Intake:
    port: Port
    width: int
    height: int
    channels: int
    is_planar: bool
    is_bgr: bool
    resize: Resize
    #: For each of the model's channels, a pixel becomes `pixel * gain + offset`.
    gains: tuple[float, ...]
    offsets: tuple[float, ...]

    @property
    def nbytes(self) -> int:
        return self.width * self.height * self.channels * self.port.dtype.size


@dataclass(frozen=True)
class Recipe:
    intake: Intake
    decoder: Decoder
    #: The outputs that the decoder reads, each with its position.
    outputs: tuple[tuple[int, Port], ...]
    classes: int | None
    box_units: BoxUnits | None
    labels: tuple[str, ...]
    settings: ImageSettings

    @property
    def finds_boxes(self) -> bool:
        return self.decoder != "classes"


def make_recipe(name: str, signature: Signature, settings: ImageSettings, labels: OutputLabels) -> Recipe:
    """Raises `SetupError`, which names the key that is missing."""
    return _Maker(name, signature, settings).recipe(labels)


def takes_pictures(signature: Signature) -> bool:
    return len(signature.inputs) == 1 and len(shape := signature.inputs[0].shape) == 4 and shape[0] in (1, None)


def finds_boxes(signature: Signature, settings: ImageSettings) -> bool:
    """Also if something else about the model is unknown."""
    return (settings.decoder or signature.vision.decoder or _plain_decoder(signature, settings)) not in (
        None,
        "classes",
    )


def detector_label_misfit(signature: Signature, settings: ImageSettings, labels: OutputLabels) -> str | None:
    told = signature.vision
    decoder = settings.decoder or told.decoder or "ssd"
    is_as_told = decoder == told.decoder and not settings.output
    try:
        outputs = told.outputs if is_as_told else _Maker("", signature, settings)._outputs(decoder)
    except SetupError:
        return None
    port = signature.outputs[outputs[decoder == "ssd"]]
    try:
        if own := labels.get(port.name) or labels.get(None):
            _fitted(own, decoder, told.classes if is_as_told else _classes_of(port, decoder))
    except SetupError as error:
        return str(error)
    return None


def vector_length(port: Port) -> int | None:
    return _classes_of(port, "classes")


def _fitted(labels: Labels, decoder: Decoder, classes: int | None) -> tuple[str, ...]:
    return labels.fitted_to_ssd(classes, 0) if decoder == "ssd" else labels.fitted(classes)


def _plain_decoder(signature: Signature, settings: ImageSettings) -> Decoder | None:
    """One that the outputs' names or shapes leave no doubt about."""
    if _ssd_outputs(signature):
        return "ssd"
    ports = [port for port in signature.outputs if settings.output in (None, port.name)]
    return "classes" if len(ports) == 1 and _is_vector(ports[0]) else None


def _ssd_outputs(signature: Signature) -> tuple[int, ...]:
    names = [port.name.removesuffix(":0") for port in signature.outputs]
    return tuple(map(names.index, _SSD_OUTPUTS)) if set(_SSD_OUTPUTS) <= set(names) else ()


def _is_vector(port: Port) -> bool:
    sizes = port.shape[1:] if len(port.shape) > 1 else port.shape
    return bool(sizes) and None not in sizes and sum(size != 1 for size in sizes) <= 1


@dataclass(frozen=True)
class _Maker:
    name: str
    signature: Signature
    settings: ImageSettings

    def recipe(self, labels: OutputLabels) -> Recipe:
        signature, settings, told = self.signature, self.settings, self.signature.vision
        if not takes_pictures(signature):
            inputs = ", ".join(f"{port.name} {port.published_shape}" for port in signature.inputs)
            raise SetupError(
                f"model '{self.name}' takes no picture: "
                f"that needs one input of rank 4 with a batch of 1, and it has {inputs}"
            )
        if not (decoder := settings.decoder or told.decoder or _plain_decoder(signature, settings)):
            raise self._unknown(
                "what its outputs mean", "decoder", '"classes", "ssd", "yolo-v5", "yolo-v8" or "yolo-end2end"'
            )
        is_as_told = decoder == told.decoder and not settings.output
        outputs = tuple((at, signature.outputs[at]) for at in (told.outputs if is_as_told else self._outputs(decoder)))
        port = outputs[decoder == "ssd"][1]
        classes = told.classes if is_as_told else _classes_of(port, decoder)
        units = "relative" if decoder == "ssd" else told.box_units if is_as_told else None
        if not (units := settings.box_units or units) and decoder != "classes":
            raise self._unknown("the units of its boxes", "box_units", '"pixels", or "relative" for 0 to 1')
        own = labels.get(port.name) or labels.get(None)
        names = _fitted(own, decoder, classes) if own else port.labels
        resize = settings.resize or told.resize or ("letterbox" if decoder.startswith("yolo") else "stretch")
        return Recipe(self._intake(resize), decoder, outputs, classes, units, names, settings)

    def _outputs(self, decoder: Decoder) -> tuple[int, ...]:
        names, wanted = [port.name for port in self.signature.outputs], self.settings.output
        if decoder == "ssd" and not wanted and (found := _ssd_outputs(self.signature)):
            return found
        chosen = [wanted] if isinstance(wanted, str) else list(wanted or names * (len(names) == 1))
        if len(chosen) != (4 if decoder == "ssd" else 1) or not set(chosen) <= set(names):
            form = "a list of boxes, classes, scores and count" if decoder == "ssd" else "one"
            raise self._unknown("which output to read", "output", f"{form} of {names}")
        return tuple(map(names.index, chosen))

    def _intake(self, resize: Resize) -> Intake:
        (port,), settings = self.signature.inputs, self.settings
        layouts = [name for name, axis in (("nchw", 1), ("nhwc", 3)) if port.shape[axis] in (1, 3)]
        if not settings.layout and len(layouts) != 1:
            raise self._unknown(f"which axis of {port.published_shape} has the colours", "layout", '"nchw" or "nhwc"')
        is_planar = (settings.layout or layouts[0]) == "nchw"
        channels, height, width = port.shape[1:] if is_planar else (port.shape[3], *port.shape[1:3])
        if not (size := settings.size or (width and height and (width, height)) or self.signature.vision.size):
            raise self._unknown("the size of its pictures", "size", "[width, height]")
        if channels not in (1, 3, None) or width not in (size[0], None) or height not in (size[1], None):
            raise SetupError(f"{self._key('layout')} and size do not fit the input's shape, {port.published_shape}")
        gains, offsets = self._normalization(port, channels := channels or 3)
        return Intake(port, *size, channels, is_planar, settings.channel_order == "bgr", resize, gains, offsets)

    def _normalization(self, port: Port, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        settings = self.settings
        # As in LiteRT's task library, which does not apply a file's normalisation to unsigned bytes.
        if port.dtype is ElementType.UINT8 and (settings.mean, settings.std) == (None, None):
            return (1,) * channels, (0,) * channels
        values, is_all_unknown = [], not (port.mean or port.std) and (settings.mean, settings.std) == (None, None)
        for key, given, told in (("mean", settings.mean, port.mean), ("std", settings.std, port.std)):
            numbers = told if given is None else given if isinstance(given, tuple) else (given,)
            is_usable = all(map(math.isfinite, numbers)) and not (key == "std" and 0 in numbers)
            if len(numbers) not in (1, channels) or not is_usable:
                raise self._unknown(
                    "how its pixels are normalised", "mean and std" if is_all_unknown else key, _NORMALIZATION
                )
            values.append(numbers * (channels // len(numbers)))
        gains = tuple(1 / (std * port.scale) for std in values[1])
        return gains, tuple(port.zero_point - mean * gain for mean, gain in zip(values[0], gains, strict=True))

    def _key(self, key: str) -> str:
        table = self.name if re.fullmatch(r"[A-Za-z0-9_-]+", self.name) else f'"{self.name}"'
        return f"models.{table}.image.{key}"

    def _unknown(self, what: str, key: str, form: str) -> SetupError:
        return SetupError(f"model '{self.name}' does not say {what}: set {self._key(key)} to {form}")


def _classes_of(port: Port, decoder: Decoder) -> int | None:
    if decoder == "classes":
        return math.prod(size or 1 for size in port.shape) if _is_vector(port) else None
    if len(port.shape) != 3 or decoder not in ("yolo-v5", "yolo-v8"):
        return None
    size, others = (port.shape[2], 5) if decoder == "yolo-v5" else (port.shape[1], 4)
    return size and size - others
