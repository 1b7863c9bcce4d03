"""Fourier transforms."""

from inferd.formats.composites.arranging import iota, move_axis, pad_axis
from inferd.formats.pte.aten.complex_numbers import complex_operator, from_interleaved, interleaved
from inferd.formats.pte.aten.table import Int, KernelContext, size
from inferd.formats.pte.memory import Complex
from inferd.graph import Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: For each normalisation, this is the power of the length that the result is divided by.
_POWERS = {0: 0, 1: 0.5, 2: 1}


def _transformed(ctx: KernelContext, signal: Tensor, dims: list[int], normalization: int, is_forward: bool) -> Tensor:
    """Transforms a signal whose last axis holds the real and the imaginary part. `dims` do not count that axis."""
    if normalization not in _POWERS:
        raise UnsupportedError(f"normalisation {normalization}")
    builder = ctx.builder
    axes = [positive_axis(dim, signal.rank - 1) for dim in dims]
    length = builder.product(builder.size(signal, axis) for axis in axes)
    for axis in axes:
        spectrum = builder.add(ops.Fourier(inverse=not is_forward), move_axis(builder, signal, axis, -2))
        signal = move_axis(builder, spectrum, -2, axis)
    # Our inverse has divided by the length already.
    power = (not is_forward) - _POWERS[normalization]
    return (ctx.expr(signal) * ctx.wide(length) ** power).tensor if power else signal


@complex_operator("_fft_c2c.out")
def transform(ctx: KernelContext, x: Complex, dims: list[int], normalization: int, is_forward: bool) -> Complex:
    return from_interleaved(ctx, _transformed(ctx, ctx.widen(interleaved(ctx, x)), dims, normalization, is_forward))


@complex_operator("_fft_r2c.out")
def transform_real(ctx: KernelContext, x: Tensor, dims: list[int], normalization: int, is_one_sided: bool) -> Complex:
    require(dims, "it needs an axis")
    builder = ctx.builder
    signal = pad_axis(builder, builder.unsqueeze(ctx.widen(x), [-1]), -1, 0, 1)
    spectrum = _transformed(ctx, signal, dims, normalization, True)
    if is_one_sided:
        half = ctx.length(x, dims[-1]) // 2 + 1
        spectrum = builder.slice(spectrum, positive_axis(dims[-1], x.rank), 0, half.size)
    return from_interleaved(ctx, spectrum)


@complex_operator("_fft_c2r.out")
def transform_to_real(ctx: KernelContext, x: Complex, dims: list[int], normalization: int, length: Int) -> Tensor:
    """The last of the axes holds half a spectrum; the other half is its mirror image, conjugated."""
    require(dims, "it needs an axis")
    rank = x.real.rank
    x = transform(ctx, x, dims[:-1], normalization, False)
    axis = positive_axis(dims[-1], rank)
    bins = iota(ctx.builder, size(length))
    mirrored = ctx.expr(length) - bins
    real, imaginary = (ctx.expr(part).take(axis, bins.minimum(mirrored)) for part in (x.real, x.imaginary))
    is_given = (bins <= mirrored).unsqueeze(*range(1, x.real.rank - axis))
    whole = Complex(real.tensor, imaginary.where(is_given, -imaginary).tensor)
    return transform(ctx, whole, [axis], normalization, False).real
