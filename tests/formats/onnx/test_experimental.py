"""The experimental operators of old conversions, against ONNX Runtime."""

import numpy as np
from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from inferd.formats.onnx.operators import EXPANDED, OPERATORS
from support.onnx_graphs import ints
from support.onnx_layers import Fed, check_at_every_level, each, node, noise, pinned

IMAGE = Fed(noise(2, 3, 6, 7))


@each(
    node("Affine", IMAGE, alpha=0.5, beta=-2.0, opset=7),
    node("Affine", IMAGE, opset=9),
    node("Scale", IMAGE, scale=0.25, opset=7),
    node("ScaledTanh", IMAGE, alpha=1.7, beta=0.6, opset=8),
    node("ParametricSoftplus", IMAGE, alpha=0.3, beta=80.0, opset=7),
    node("ImageScaler", IMAGE, scale=0.004, bias=[0.1, -0.2, 0.3], opset=7),
    node("ImageScaler", IMAGE, bias=[0.1, -0.2, 0.3], opset=1),
    node("ImageScaler", Fed(noise(1, 3, 2, 2).astype(np.float16)), scale=2.0, bias=[1.0, 2.0, 3.0], opset=8),
    node("Crop", IMAGE, border=[1, 2, 3, 0], opset=7),
    node("Crop", IMAGE, border=[2, 1, 0, 0], scale=[3, 4], opset=7),
    node("DynamicSlice", IMAGE, ints(1, -4), ints(100, -1), ints(3, 2), opset=9),
    node("DynamicSlice", IMAGE, pinned(np.int32([0, 1])), pinned(np.int32([1, 3])), opset=9),
    node("ThresholdedRelu", IMAGE, alpha=0.3, opset=7),
    node("ThresholdedRelu", IMAGE, opset=6),
    node("MeanVarianceNormalization", IMAGE, opset=7),
    node("MeanVarianceNormalization", IMAGE, across_channels=1, opset=8),
    node("MeanVarianceNormalization", IMAGE, normalize_variance=0, opset=7),
    node("MeanVarianceNormalization", IMAGE, axes=[1, -1], opset=9),
    node("MemcpyToHost", IMAGE, opset=7),
)
def test_retired_operators(case, tmp_path):
    check_at_every_level(case, tmp_path)


def test_all_that_onnx_runtime_runs_beyond_the_standard_are_read():
    kernels = {kernel.op_name for kernel in get_all_opkernel_def() if not kernel.domain}
    beyond = {name for name in kernels if not defs.has(name)}
    assert "ImageScaler" in beyond
    assert beyond <= OPERATORS.keys() | EXPANDED
