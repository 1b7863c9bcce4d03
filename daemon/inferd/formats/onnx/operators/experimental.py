"""The experimental operators that ONNX dropped in opset 10, and that ONNX Runtime still runs.

Conversions from Core ML, Caffe and CNTK have them. Those that became standard are with their families.
"""

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.lists import integer_list
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.movement import sliced
from inferd.formats.onnx.table import operator
from inferd.graph import Tensor
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

#: ONNX has no schema for these in the opsets before 7, where they meant what they mean in 7.
EXPERIMENTAL = frozenset(
    {
        "Affine",
        "Crop",
        "DynamicSlice",
        "ImageScaler",
        "MeanVarianceNormalization",
        "ParametricSoftplus",
        "Scale",
        "ScaledTanh",
        "ThresholdedRelu",
    }
)


@operator("Affine")
def _affine(node: OnnxNode) -> Expr:
    return node.expr(0) * node.real("alpha", 1.0) + node.real("beta", 0.0)


@operator("Scale")
def _scale(node: OnnxNode) -> Expr:
    return node.expr(0) * node.real("scale", 1.0)


@operator("ScaledTanh")
def _scaled_tanh(node: OnnxNode) -> Expr:
    return (node.expr(0) * node.real("beta")).apply(UnaryFunction.TANH) * node.real("alpha")


@operator("ParametricSoftplus")
def _parametric_softplus(node: OnnxNode) -> Expr:
    return (node.expr(0) * node.real("beta")).apply(UnaryFunction.SOFTPLUS) * node.real("alpha")


@operator("ImageScaler")
def _image_scaler(node: OnnxNode) -> Expr:
    builder = node.builder
    x = node.input(0)
    require(x.rank == 4 and x.dtype.is_float, f"{x} is not a batch of real images")
    result = Expr(builder, widened(builder, x)) * node.real("scale", 1.0)
    if bias := node.reals("bias", ()):
        batch, channels, height, width = builder.sizes(x)
        require(x.shape[1] in (None, len(bias)), f"it has {len(bias)} biases for {channels} channels")
        per_channel = Tensor.constant(np.array(bias, result.tensor.dtype.numpy).reshape(-1, 1, 1))
        result = result.reshape([batch, len(bias), height, width]) + per_channel
    return result.to(x.dtype)


@operator("Crop")
def _crop(node: OnnxNode) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is a height and a width, which replace the last two."""
    builder = node.builder
    x = node.input(0)
    border = node.integers("border")
    lengths = node.integers("scale", ())
    require(x.rank == 4, f"{x} is not a batch of images")
    require(len(border) == 4 and len(lengths) in (0, 2), "it needs four borders, and two sizes or none")
    require(min(*border, *lengths) >= 0, "a border or a size is negative")
    left, top, right, bottom = border
    for at, (start, margin) in enumerate([(top, bottom), (left, right)]):
        size = Expr(builder, builder.size(x, at + 2))
        stop = Expr(builder, start) + lengths[at] if lengths else size - margin
        stop = stop.checked((stop >= start) & (stop <= size), "the image is too small for the crop")
        x = builder.slice(x, at + 2, start, stop.size)
    return x


@operator("DynamicSlice")
def _dynamic_slice(node: OnnxNode) -> Tensor:
    starts = integer_list(node, "starts", 1)
    stops = integer_list(node, "ends", 2)
    axes = integer_list(node, "axes", 3, default=range(len(starts)))
    return sliced(node.builder, node.input(0), starts, stops, axes, [1] * len(starts))
