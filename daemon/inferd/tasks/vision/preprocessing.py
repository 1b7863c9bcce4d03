"""How one model takes a picture: its size, its layout and its normalisation."""

import math
from dataclasses import dataclass

from inferd.config.schema import ImageSettings
from inferd.errors import SetupError
from inferd.graph import ElementType
from inferd.graph.model import Port, Resize, Signature
from inferd.tasks.vision.keys import image_key, missing_setting

_NORMALIZATION = (
    "one number, or one for each channel. It gets (pixel - mean) / std, of pixels from 0 to 255, "
    'in RGB order unless channel_order = "bgr"'
)


@dataclass(frozen=True)
class Preprocessing:
    """A model's preprocessing: all that is needed to turn a picture into its input."""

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
    def shape(self) -> tuple[int, ...]:
        """The shape of the input that is made of one picture."""
        size = (self.height, self.width)
        return (1, self.channels, *size) if self.is_planar else (1, *size, self.channels)


def make_preprocessing(
    model: str, signature: Signature, settings: ImageSettings, usual_resize: Resize
) -> Preprocessing:
    """Takes a model with one input of rank 4. Raises `SetupError`, which names the key that is missing."""
    (port,) = signature.inputs
    layouts = [name for name, axis in (("nchw", 1), ("nhwc", 3)) if port.shape[axis] in (1, 3)]
    if not settings.layout and len(layouts) != 1:
        raise missing_setting(
            model, f"which axis of {port.published_shape} has the colours", "layout", '"nchw" or "nhwc"'
        )
    is_planar = (settings.layout or layouts[0]) == "nchw"
    channels, height, width = port.shape[1:] if is_planar else (port.shape[3], *port.shape[1:3])

    size = settings.size or ((width, height) if width and height else signature.vision.size)
    if not size:
        raise missing_setting(model, "the size of its pictures", "size", "[width, height]")
    if channels not in (1, 3, None) or width not in (size[0], None) or height not in (size[1], None):
        raise SetupError(f"{image_key(model, 'layout')} and size do not fit the input's shape, {port.published_shape}")

    channels = channels or 3
    gains, offsets = _normalization(model, port, settings, channels)
    resize = settings.resize or signature.vision.resize or usual_resize
    return Preprocessing(port, *size, channels, is_planar, settings.channel_order == "bgr", resize, gains, offsets)


def _normalization(
    model: str, port: Port, settings: ImageSettings, channels: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Gives the gains and the offsets, with the input's quantisation folded in."""
    if settings.mean is None and settings.std is None:
        # LiteRT's task library does not apply a file's normalisation to unsigned bytes either.
        if port.dtype is ElementType.UINT8:
            return (1,) * channels, (0,) * channels
        if not port.mean and not port.std:
            raise missing_setting(model, "how its pixels are normalised", "mean and std", _NORMALIZATION)

    def for_each_channel(key: str, given: float | tuple[float, ...] | None) -> tuple[float, ...]:
        numbers: tuple[float, ...]
        if given is None:
            numbers = getattr(port, key)
        elif isinstance(given, tuple):
            numbers = given
        else:
            numbers = (given,)
        is_usable = all(map(math.isfinite, numbers)) and not (key == "std" and 0 in numbers)
        if len(numbers) not in (1, channels) or not is_usable:
            raise missing_setting(model, "how its pixels are normalised", key, _NORMALIZATION)
        return numbers * (channels // len(numbers))

    means = for_each_channel("mean", settings.mean)
    gains = tuple(1 / (std * port.scale) for std in for_each_channel("std", settings.std))
    return gains, tuple(port.zero_point - mean * gain for mean, gain in zip(means, gains, strict=True))
