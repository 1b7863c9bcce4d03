"""Resizing of images, and Fourier transforms."""

import numpy as np
import pytest

from inferd.graph import ops
from support.graphs import build, integers, quantized, real
from support.models import assert_close
from support.resizable import check_sizes, graph_of, kernels_of, requests_for, resizable

pytestmark = pytest.mark.usefixtures("each_build")


@pytest.mark.parametrize("sampling", ops.Sampling)
@pytest.mark.parametrize("interpolation", ops.Interpolation)
@pytest.mark.parametrize("scales", [None, (1.7, 0.6)])
def test_resizing_from_any_size_to_any_size(scales, interpolation, sampling):
    def resized(builder, x, like):
        return builder.add(ops.Resize(interpolation, sampling, scales), x, builder.add(ops.ShapeOf(), like))

    series = [
        (2, 3, 4, 3, 7, 9),
        (1, 1, 1, 1, 4, 1),
        (0, 2, 2, 2, 3, 3),
        (1, 14, 10, 17, 6, 10),
        (1, 6, 21, 33, 46, 49),
    ]
    graph = build(resized, real(None, None, None, None), real(None, None))
    assert kernels_of(check_sizes(graph, series, 1e-6, threads=2)) == ["resampling"]
    check_sizes(build(resized, quantized(None, None, None, None), real(None, None)), series, 1e-6)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("length", "kept"), [(2, 2), (6, 4), (9, 5), (62, 99), (400, 201), (512, 1), (8, 0)])
def test_the_first_frequencies_of_real_rows(length, kept, inverse):
    def spectrum(builder, x):
        pairs = builder.add(ops.Pad(), x, integers(0, 0, 0, 0, 0, 1))
        return builder.slice(builder.add(ops.Fourier(inverse), pairs), 1, 0, kept)

    check_sizes(build(spectrum, real(None, length, 1)), [3, 0, 1, 19], 1e-6, threads=2)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 8, 30, 31, 77, 400, 512, 13 * 17, 19 * 23, 58, 2**14])
def test_a_fourier_transform_is_numpys(length, inverse):
    graph = graph_of(ops.Fourier(inverse), real(None, length, 2))
    program = resizable(graph, threads=2)
    for (x,) in requests_for(graph, [3, 0, 1, 19][: 4 if length < 1000 else 1]):
        want = (np.fft.ifft if inverse else np.fft.fft)(x.astype(np.float64).view(np.complex128), axis=1)
        assert_close(program.run([x]), [want.astype(np.complex64).view(np.float32)], 1e-6)
