"""Normalisations."""

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import batch_norm, group_norm, local_response_norm, widened
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.convolutions import MAX_WINDOW
from inferd.formats.onnx.table import Results, operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import compatible, positive_axis, require


def _epsilon(node: OnnxNode) -> float:
    return node.real("epsilon", 1e-5)


def _check_stash_type(node: OnnxNode) -> None:
    """Statistics are float32, or float64 for such an input."""
    kind = element_type(node.integer("stash_type", 1))
    is_double = kind is node.input(0).dtype is ElementType.FLOAT64 and not (
        node.is_output_used(1) or node.is_output_used(2)
    )
    if not (kind is ElementType.FLOAT32 or is_double):
        raise UnsupportedError(f"stash_type {kind}")


def _one_for_each_channel(x: Tensor, *parameters: Tensor) -> None:
    require(x.rank >= 2, "the input has no channel axis")
    for parameter in parameters:
        require(compatible(parameter.shape, x.shape[1:2]), f"{parameter} is not one value for each channel of {x}")


@operator("BatchNormalization")
def batch_normalization(node: OnnxNode) -> Results:
    builder = node.builder
    momentum = node.real("momentum", 0.9)
    x, *parameters = map(node.input, range(5))
    sizes = builder.sizes(x)
    require(sizes, "the input must not be a scalar")
    if not node.flag("spatial", True) or x.rank == 1:  # each element of an example is a channel
        x = builder.reshape(x, [sizes[0], builder.product(sizes[1:])])
        parameters = [builder.reshape(parameter, [-1]) for parameter in parameters]
    _one_for_each_channel(x, *parameters)
    scale, shift, *statistics = parameters
    running = []
    saved = []
    # Before opset 14, a node trains if it has the outputs of training, even if nothing reads them.
    if node.flag("training_mode") or (node.opset < 14 and node.output_count > 1):
        values = Expr(builder, widened(builder, x))
        axes = [0, *range(2, x.rank)]
        mean = values.reduce(Reduction.MEAN, axes, keep_dims=True)
        variance = (values - mean).apply(UnaryFunction.SQUARE).reduce(Reduction.MEAN, axes)
        current = [mean.reshape([-1]), variance]
        running = [
            (Expr(builder, old).to(new.tensor.dtype) * momentum + new * (1 - momentum)).to(old.dtype).tensor
            for old, new in zip(statistics, current, strict=True)
        ]
        statistics = [new.tensor for new in current]
        # As in ONNX Runtime and cuDNN, the saved variance is the inverse of the deviation.
        saved = [current[0].to(x.dtype), (variance + _epsilon(node)).apply(UnaryFunction.RSQRT).to(x.dtype)]
    result = batch_norm(builder, x, scale, shift, statistics[0], statistics[1], _epsilon(node))
    return result if result.rank == len(sizes) else builder.reshape(result, sizes), *running, *saved


@operator("InstanceNormalization")
def instance_normalization(node: OnnxNode) -> Tensor:
    x, scale, shift = map(node.input, range(3))
    _one_for_each_channel(x, scale, shift)
    groups = scale.shape[0] or node.builder.size(x, 1)
    return group_norm(node.builder, x, groups, scale, shift, _epsilon(node))


@operator("GroupNormalization")
def group_normalization(node: OnnxNode) -> Tensor:
    builder = node.builder
    groups = node.integer("num_groups")
    x, scale, shift = map(node.input, range(3))
    _check_stash_type(node)
    require(groups > 0 and x.rank >= 2, "it needs channels, and groups of them")
    if node.opset >= 21:
        _one_for_each_channel(x, scale, shift)
        return group_norm(builder, x, groups, scale, shift, _epsilon(node))
    # Until then, scale and shift had one value for each group.
    sizes = builder.sizes(x)
    rows = builder.reshape(x, [sizes[0], groups, (Expr(builder, sizes[1]) // groups).size, *sizes[2:]])
    _one_for_each_channel(rows, scale, shift)
    return builder.reshape(group_norm(builder, rows, groups, scale, shift, _epsilon(node)), sizes)


def layer_norm(x: Expr, axis: int, epsilon: float, scale: Tensor, shift: Tensor | None) -> Expr:
    return x.add(ops.LayerNorm(positive_axis(axis, x.tensor.rank), epsilon), scale, shift or scalar(0, scale.dtype))


def _inverse_root_mean_square(x: Expr, axis: int, epsilon: float) -> Expr:
    axes = range(positive_axis(axis, x.tensor.rank), x.tensor.rank)
    return (x.apply(UnaryFunction.SQUARE).reduce(Reduction.MEAN, axes, True) + epsilon).apply(UnaryFunction.RSQRT)


def layer_statistics(x: Expr, axis: int, epsilon: float) -> tuple[Expr, Expr]:
    """Returns the mean and the inverse of the deviation, in float32."""
    values = x.to(ElementType.FLOAT32)
    mean = values.reduce(Reduction.MEAN, range(positive_axis(axis, x.tensor.rank), x.tensor.rank), keep_dims=True)
    return mean, _inverse_root_mean_square(values - mean, axis, epsilon)


def rms_norm(x: Expr, axis: int, epsilon: float, scale: Tensor) -> tuple[Expr, Expr]:
    """Returns the result, of the scale's type, and the factor that normalised it."""
    wide = Expr(x.builder, widened(x.builder, x.tensor))
    factor = _inverse_root_mean_square(wide, axis, epsilon)
    gain = Expr(x.builder, scale).to(wide.tensor.dtype)
    is_last_axis = positive_axis(axis, x.tensor.rank) == x.tensor.rank - 1
    result = wide.add(ops.RmsNorm(epsilon), gain) if is_last_axis else wide * factor * gain
    require(compatible(result.tensor.shape, x.tensor.shape), "the scale must fit the input")
    return result.to(scale.dtype), factor.to(ElementType.FLOAT32)


@operator("LayerNormalization")
def layer_normalization(node: OnnxNode) -> Results:
    x = node.expr(0)
    axis = node.integer("axis", -1)
    epsilon = _epsilon(node)
    _check_stash_type(node)
    result = layer_norm(x, axis, epsilon, node.input(1), node.optional(2))
    if not (node.is_output_used(1) or node.is_output_used(2)):
        return result
    return result, *layer_statistics(x, axis, epsilon)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: OnnxNode) -> Results:
    _check_stash_type(node)
    return rms_norm(node.expr(0), node.integer("axis", -1), _epsilon(node), node.input(1))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(node: OnnxNode) -> Expr:
    """Its older functions are invalid in float16, and lose the variance of data that lies far from zero."""
    x = Expr(node.builder, widened(node.builder, node.input(0)))
    if node.opset < 9:
        axes = [0, 1, 2, 3] if node.flag("across_channels") else [0, 2, 3]
    else:
        axes = node.integers("axes", (0, 2, 3)) or [*range(x.tensor.rank)]
    result = x - x.reduce(Reduction.MEAN, axes, keep_dims=True)
    if node.opset >= 9 or node.flag("normalize_variance", True):
        variance = result.apply(UnaryFunction.SQUARE).reduce(Reduction.MEAN, axes, keep_dims=True)
        result /= variance.apply(UnaryFunction.SQRT) + node.real("epsilon", 1e-9)
    return result.to(node.input(0).dtype)


@operator("LpNormalization")
def lp_normalization(node: OnnxNode) -> Expr:
    x = Expr(node.builder, widened(node.builder, node.input(0)))
    axes = [node.integer("axis", -1)]
    p = node.integer("p", 2)
    if p not in (1, 2):
        raise UnsupportedError(f"p = {p}")
    require(x.tensor.dtype.is_float, "it takes real numbers")
    tiny = float(np.finfo(x.tensor.dtype.numpy).tiny)
    # The values are scaled to about 1 first, so that squares neither overflow nor vanish. Zeros stay zeros.
    x = x / abs(x).reduce(Reduction.MAX, axes, keep_dims=True).maximum(tiny)
    total = (abs(x) if p == 1 else x.apply(UnaryFunction.SQUARE)).reduce(Reduction.SUM, axes, True).maximum(tiny)
    return (x / (total if p == 1 else total.apply(UnaryFunction.SQRT))).to(node.input(0).dtype)


@operator("LRN")
def local_response_normalization(node: OnnxNode) -> Tensor:
    size = node.integer("size")
    require(0 < size <= MAX_WINDOW, "the size is out of range")
    bias = node.real("bias", 1.0)
    alpha = node.real("alpha", 1e-4)
    beta = node.real("beta", 0.75)
    return local_response_norm(node.builder, node.input(0), 1, ((size - 1) // 2, size // 2), bias, alpha / size, beta)
