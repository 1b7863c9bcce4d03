"""Fourier transforms and mel filters."""

from collections.abc import Sequence

from inferd.formats.composites.arranging import iota, move_axis, pad_axis
from inferd.formats.composites.control import branch
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import frames
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require


def _positive(node: OnnxNode, position: int, role: str) -> Expr:
    value = node.integer_input(position)
    return value.checked(value > 0, f"{role} must be positive")


def _fitted(x: Expr, axis: int, length: Size) -> Expr:
    """Cuts an axis to that length, or pads it with zeros."""
    builder = x.builder
    sizes = x.builder.sizes(x.tensor)
    missing = (Expr(builder, length) - sizes[axis]).size
    sizes[axis] = length
    return Expr(builder, pad_axis(builder, x.tensor, axis, 0, missing)).reshape(sizes)


def _complex(x: Expr) -> Expr:
    parts = Expr(x.builder, x.builder.size(x.tensor, -1))
    two = Expr(x.builder, 2).checked((parts >= 1) & (parts <= 2), "a number must have one part, or two")
    return _fitted(x, -1, two.size)


def _spectrum(x: Expr, is_one_sided: bool) -> Expr:
    """Returns the Fourier transform of [..., length, parts]."""
    whole = _complex(x).add(ops.Fourier())
    if not is_one_sided:
        return whole
    length, parts = (Expr(x.builder, size) for size in x.builder.sizes(x.tensor)[-2:])
    length = length.checked(parts.equal(1), "the spectrum of a complex signal has two sides")
    return _fitted(whole, -2, (length // 2 + 1).size)


def _real_signal(half: Expr, length: Expr) -> Expr:
    """Recovers a real signal from one side of its spectrum.

    Each bin with a mirror image counts twice, and the imaginary parts cancel.
    """
    bins = iota(half.builder, (length // 2 + 1).size, 0, 2)
    copies = ((bins > 0) & (2 * bins < length)).to(half.tensor.dtype) + 1
    side = _fitted(_complex(half), -2, (length // 2 + 1).size) * copies
    return _fitted(_fitted(side, -2, length.size).add(ops.Fourier(inverse=True)), -1, 1)


@operator("DFT")
def fourier_transform(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    is_inverse = node.flag("inverse")
    is_one_sided = node.flag("onesided")

    def along(builder: GraphBuilder, axis: int) -> Tensor:
        signal = Expr(builder, move_axis(builder, x, axis, -2))
        size = Expr(builder, builder.size(x, axis))
        if given:
            length = Expr(builder, given)
        elif is_inverse and is_one_sided:
            length = 2 * (size - 1)
        else:
            length = size
        if is_inverse and is_one_sided:
            result = _real_signal(signal, length)
        elif is_inverse:
            result = _complex(_fitted(signal, -2, length.size)).add(ops.Fourier(inverse=True))
        else:
            result = _spectrum(_fitted(signal, -2, length.size), is_one_sided)
        return move_axis(builder, result.tensor, -2, axis)

    def along_one_of(builder: GraphBuilder, axis: Tensor, last: int) -> Sequence[Tensor]:
        """The axis may be known only at run time, and is at most `last`."""
        if not last:
            return [along(builder, 0)]
        is_last = Expr(builder, axis).equal(last).tensor
        return branch(
            builder, is_last, lambda inner: [along(inner, last)], lambda inner: along_one_of(inner, axis, last - 1)
        )

    require(x.rank >= 2, "the input must have rank 2 or more")
    given = _positive(node, 1, "dft_length").tensor if node.optional(1) else None
    given_axis = node.integer("axis", 1) if node.opset < 20 else node.optional(2) or -2
    axis = Expr(builder, given_axis).reshape([])
    axis = (axis + x.rank).where(axis < 0, axis)
    axis = axis.checked((axis >= 0) & (axis < x.rank - 1), "the axis is out of range")
    return along_one_of(builder, axis.tensor, x.rank - 2)[0]


@operator("STFT")
def short_time_fourier_transform(node: OnnxNode) -> Expr:
    builder = node.builder
    x = node.input(0)
    window = node.optional(2)
    require(x.rank in (2, 3) and not (window and window.rank != 1), "the signal or the window has the wrong rank")
    signal = Expr(builder, x).unsqueeze(*[2] * (x.rank == 2))
    step = _positive(node, 1, "frame_step")
    samples = Expr(builder, builder.size(x, 1))
    length = Expr(builder, builder.size(window, 0)) if window else samples
    length = _positive(node, 3, "frame_length") if node.optional(3) else length
    slack = (samples - length).checked(samples >= length, "the signal is shorter than a frame")
    windows = Expr(builder, frames(builder, signal.tensor, 1, (slack // step + 1).size, length.size, step.size))
    if window:
        windows *= builder.reshape(window, [length.size, 1])
    return _spectrum(windows, node.flag("onesided", True))


@operator("MelWeightMatrix")
def mel_weight_matrix(node: OnnxNode) -> Expr:
    """The filters are triangles whose corners lie on whole bins."""
    builder = node.builder
    wide = ElementType.FLOAT64
    bands, length, rate = (_positive(node, *each) for each in enumerate(("num_mel_bins", "dft_length", "sample_rate")))
    edges = [node.expr(position).reshape([]).to(wide) for position in (3, 4)]
    # These are mels but for a constant factor, which cancels.
    low, high = ((hertz / 700).apply(UnaryFunction.LOG1P) for hertz in edges)
    count = (length // 2 + 1).to(wide)
    is_valid = (edges[0] >= 0) & (edges[0] <= edges[1]) & (edges[1] * (length + 1).to(wide) / rate.to(wide) < count)
    spacing = ((high - low) / (bands + 2).to(wide)).checked(is_valid, "the edges are outside the spectrum")

    def corner(offset: int) -> Expr:
        hertz = 700 * ((iota(builder, bands.size, 1, 2) + offset).to(wide) * spacing + low).apply(UnaryFunction.EXPM1)
        return ((length + 1).to(wide) * hertz) // rate.to(wide)

    left, peak, right = map(corner, range(3))
    bins = iota(builder, (length // 2 + 1).size, 0, 2).to(wide)
    slopes = ((peak - bins) / (peak - left).maximum(1)).maximum((bins - peak) / (right - peak).maximum(1))
    return (1 - slopes).maximum(0).to(element_type(node.integer("output_datatype", 1)))
