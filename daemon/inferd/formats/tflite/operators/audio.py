"""The custom operators that turn sound into features."""

import numpy as np

from inferd.formats.composites.arranging import iota, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.complex_numbers import real_transform
from inferd.formats.tflite.operators.table import operator
from inferd.graph import Array, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

_MIN_ENERGY = 1e-12
#: This limits the elements of a window or a filter bank, which are made from a few numbers in the file.
_MAX_TABLE_ELEMENTS = 2**24


def _real(values: Array) -> Tensor:
    return Tensor.constant(values.astype(np.float32))


@operator("AudioSpectrogram (custom)")
def _spectrogram(node: TfliteNode) -> Expr:
    """Turns [samples, channels] into [channels, frames, frequencies]."""
    builder = node.builder
    options = node.operator.custom_options
    length = options.integer("window_size")
    stride = options.integer("stride")
    require(2 <= length <= _MAX_TABLE_ELEMENTS and 0 < stride < 2**31, "the window or the stride is out of range")
    sound = node.expr(0).transpose((1, 0))
    count = ((Expr(builder, builder.size(sound.tensor, 1)) - length) // stride + 1).maximum(0)
    frames = sound.take(1, iota(builder, count.size, 0, 2) * stride + iota(builder, length, 1, 2))
    windowed = frames * _real(np.hanning(length + 1)[:-1])
    padded = pad_axis(builder, windowed.tensor, -1, 0, 2 ** (length - 1).bit_length() - length)
    power = real_transform(Expr(builder, padded)).apply(UnaryFunction.SQUARE).reduce(Reduction.SUM, [-1])
    return power if options.integer("magnitude_squared") else power.apply(UnaryFunction.SQRT)


@operator("Mfcc (custom)")
def _mfcc(node: TfliteNode) -> Expr:
    options = node.operator.custom_options
    rates = node.constants(1, "a sample rate")
    bands = options.integer("filterbank_channel_count")
    count = options.integer("dct_coefficient_count")
    low = options.integer("lower_frequency_limit")
    high = options.integer("upper_frequency_limit")
    require(node.input(0).rank == 3 and len(rates) == 1, "it needs a spectrogram and one sample rate")
    if (bins := node.input(0).shape[2]) is None:
        raise UnsupportedError("a free number of frequencies")
    require(0 < count <= bands and bands * max(bins, count) <= _MAX_TABLE_ELEMENTS, "the counts are out of range")
    require(bins > 1 and 0 <= low < high <= rates[0] / 2, "the limits must lie below half the sample rate")
    filters = _mel_filters(np.linspace(0, rates[0] / 2, bins), low, high, bands)
    cosines = np.sqrt(2 / bands) * np.cos(np.outer(np.arange(count), np.arange(bands) + 0.5) * np.pi / bands)
    energies = node.expr(0).apply(UnaryFunction.SQRT).add(ops.FullyConnected(), _real(filters))
    return energies.maximum(_MIN_ENERGY).apply(UnaryFunction.LOG).add(ops.FullyConnected(), _real(cosines))


def _mel_filters(frequencies: Array, low: int, high: int, bands: int) -> Array:
    """Returns triangles that are evenly spaced in mels. The frequency that is nearest to `low` is in none of them."""
    mels, first, last = (np.log1p(np.divide(hertz, 700)) for hertz in (frequencies, low, high))
    places = (mels - first) / (last - first) * (bands + 1)
    triangles = np.maximum(1 - np.abs(places - np.arange(1, bands + 1)[:, None]), 0)
    return np.asarray(triangles * (np.arange(len(frequencies)) >= int(1.5 + low / frequencies[1])))
