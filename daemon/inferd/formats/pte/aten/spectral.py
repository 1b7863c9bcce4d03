"""Fourier transforms."""

from inferd.formats.composites.arranging import full, iota, move_axis
from inferd.formats.pte.aten.complex_numbers import complex_operator, from_interleaved, interleaved
from inferd.formats.pte.aten.table import Call, Int, size
from inferd.formats.pte.memory import Complex
from inferd.graph import Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: For each normalisation, the power of the length that the result is divided by.
_POWERS = {0: 0, 1: 0.5, 2: 1}


@complex_operator("_fft_c2c.out")
def transform(call: Call, x: Complex, dims: list[int], normalization: int, is_forward: bool) -> Complex:
    if normalization not in _POWERS:
        raise UnsupportedError(f"normalisation {normalization}")
    builder, signal = call.builder, call.widen(interleaved(call, x))
    for axis in (positive_axis(dim, x.real.rank) for dim in dims):
        spectrum = builder.add(ops.Fourier(inverse=not is_forward), move_axis(builder, signal, axis, -2))
        signal = move_axis(builder, spectrum, -2, axis)
    # Our inverse has divided by the length already.
    if power := (not is_forward) - _POWERS[normalization]:
        length = call.wide(builder.product(builder.size(x.real, dim) for dim in dims))
        signal = (call.expr(signal) * length**power).tensor
    return from_interleaved(call, signal)


@complex_operator("_fft_r2c.out")
def transform_real(call: Call, x: Tensor, dims: list[int], normalization: int, is_one_sided: bool) -> Complex:
    require(dims, "it needs an axis")
    builder = call.builder
    spectrum = transform(call, Complex(x, full(builder, builder.sizes(x), 0, x.dtype)), dims, normalization, True)
    half = call.length(x, dims[-1]) // 2 + 1
    return spectrum.map(lambda part: builder.slice(part, dims[-1], 0, half.size)) if is_one_sided else spectrum


@complex_operator("_fft_c2r.out")
def transform_to_real(call: Call, x: Complex, dims: list[int], normalization: int, length: Int) -> Tensor:
    """The last of the axes holds half a spectrum; the other half is its mirror image, conjugated."""
    require(dims, "it needs an axis")
    x, axis = transform(call, x, dims[:-1], normalization, False), positive_axis(dims[-1], x.real.rank)
    bins = iota(call.builder, size(length))
    mirrored = call.expr(length) - bins
    real, imaginary = (call.expr(part).take(axis, bins.minimum(mirrored)) for part in (x.real, x.imaginary))
    is_given = (bins <= mirrored).unsqueeze(*range(1, x.real.rank - axis))
    whole = Complex(real.tensor, imaginary.where(is_given, -imaginary).tensor)
    return transform(call, whole, [axis], normalization, False).real
