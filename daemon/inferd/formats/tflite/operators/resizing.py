"""Changing the size of images."""

import numpy as np

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Interpolation, Sampling, UnaryFunction
from inferd.graph.shapes import Dim, require


def _resize(node: TfliteNode, interpolation: Interpolation, sampling: Sampling) -> Tensor:
    x = node.copied(0)
    if x.real_type.is_integer:  # pixels with no scale
        x = node.builder.reinterpret(x, Encoding(x.dtype, Quantization.of(1)))
    return node.builder.add(ops.Resize(interpolation, sampling), x, node.input(1), encoding=x.encoding)


@operator("RESIZE_BILINEAR")
def _resize_bilinear(node: TfliteNode) -> Tensor:
    corners = node.options["align_corners"]
    centres = node.options["half_pixel_centers"]
    require(not (corners and centres), "it cannot align both the corners and the centres")
    if corners:
        return _resize(node, Interpolation.LINEAR, Sampling.ALIGN_CORNERS)
    sampling = Sampling.HALF_PIXEL if centres else Sampling.ASYMMETRIC
    return _resize(node, Interpolation.LINEAR, sampling)


@operator("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(node: TfliteNode) -> Tensor | Expr:
    x = node.copied(0)
    targets = node.sizes(1)
    require(x.rank == 4 and len(targets) == 2, "it needs an input of rank 4, and two sizes")
    corners = bool(node.options["align_corners"])
    centres = bool(node.options["half_pixel_centers"])
    repeats = all(map(_repeats, x.shape[1:3], targets))
    if not corners and (repeats or not centres) and (x.real_type.is_float or x.dtype.size == 1):
        # With half-pixel centres, this sampling is the same only where it repeats each pixel.
        return _resize(node, Interpolation.FLOOR, Sampling.ASYMMETRIC)
    result = Expr(node.builder, x)
    for axis, target in enumerate(targets, 1):
        source = Expr(node.builder, node.builder.size(x, axis))
        result = result.take(axis, _nearest(source, target, corners, centres))
    return result


def _repeats(source: Dim, target: Size) -> bool:
    """Returns whether `ops.Resize` repeats each pixel equally.

    A ratio that is rounded down would start each pixel late.
    """
    if not (isinstance(target, int) and source and target and target % source == 0):
        return False
    return float(np.float32(source / target)) * target >= source


def _nearest(source: Expr, target: Size, corners: bool, centres: bool) -> Expr:
    """Finds the nearest pixels in float32, exactly as LiteRT does: the last bit can decide which is taken."""
    count = Expr(source.builder, target)
    real = ElementType.FLOAT32
    count = count.checked((count > 0) & (source > 0), "an image must not be empty")
    inset = (count > 1).to(ElementType.INT64) * int(corners)
    scale = (source - inset).to(real) / (count - inset).to(real)
    positions = (iota(source.builder, target).to(real) + 0.5 * centres) * scale
    # The half is added in float64, since in float32 the sum would round a position just below a tie up to it.
    pixels = (positions.to(ElementType.FLOAT64) + 0.5 * corners).apply(UnaryFunction.FLOOR)
    return pixels.to(ElementType.INT64).minimum(source - 1)
