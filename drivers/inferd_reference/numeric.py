"""Kernels of Fourier transforms, determinants and random numbers."""

import numpy as np

from inferd.graph import Array, ops
from inferd_reference.kernel import kernel


@kernel(ops.Fourier)
def fourier(op: ops.Fourier, x: Array) -> Array:
    if not x.size:
        return x
    signal = np.ascontiguousarray(x, np.float64).view(np.complex128)[..., 0]
    spectrum = np.fft.ifft(signal) if op.inverse else np.fft.fft(signal)
    # Every bin depends on every sample, though NumPy skips the products with 0 that would show it.
    spectrum[~np.isfinite(signal).all(-1)] = complex(np.nan, np.nan)
    return np.stack([spectrum.real, spectrum.imag], -1)


@kernel(ops.Determinant)
def determinant(op: ops.Determinant, x: Array) -> Array:
    return np.asarray(np.linalg.det(x))


# The quotes keep `numpy.random` from being imported, which would cost each daemon 3 MB.
@kernel(ops.Random)
def random(op: ops.Random, generator: "np.random.Generator", shape: Array) -> Array:
    """This kernel alone takes more than its operands. The generator lives as long as its node is prepared."""
    draw = generator.random if op.distribution is ops.Distribution.UNIFORM else generator.standard_normal
    return np.asarray(draw(shape.tolist(), np.float32))
