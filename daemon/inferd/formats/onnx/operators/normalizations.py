"""Normalisations."""

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import batch_norm, group_norm, local_response_norm, widened
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.operators.convolutions import MAX_WINDOW
from inferd.formats.onnx.table import Results, operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import compatible, positive_axis, require


def _epsilon(call: Call) -> float:
    return call.real("epsilon", 1e-5)


def _check_stash_type(call: Call) -> None:
    """Statistics are float32, or float64 for such an input."""
    kind = element_type(call.integer("stash_type", 1))
    is_double = kind is call.input(0).dtype is ElementType.FLOAT64 and not (call.wants(1) or call.wants(2))
    if not (kind is ElementType.FLOAT32 or is_double):
        raise UnsupportedError(f"stash_type {kind}")


def _one_for_each_channel(x: Tensor, *parameters: Tensor) -> None:
    require(x.rank >= 2, "the input has no channel axis")
    for parameter in parameters:
        require(compatible(parameter.shape, x.shape[1:2]), f"{parameter} is not one value for each channel of {x}")


@operator("BatchNormalization")
def batch_normalization(call: Call) -> Results:
    builder = call.builder
    momentum = call.real("momentum", 0.9)
    x, *parameters = map(call.input, range(5))
    sizes = builder.sizes(x)
    require(sizes, "the input must not be a scalar")
    if not call.flag("spatial", True) or x.rank == 1:  # each element of an example is a channel
        x = builder.reshape(x, [sizes[0], builder.product(sizes[1:])])
        parameters = [builder.reshape(parameter, [-1]) for parameter in parameters]
    _one_for_each_channel(x, *parameters)
    scale, shift, *statistics = parameters
    running = []
    saved = []
    # Before opset 14, a node trains if it has the outputs of training, even if nothing reads them.
    if call.flag("training_mode") or (call.opset < 14 and call.output_count > 1):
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
        saved = [current[0].to(x.dtype), (variance + _epsilon(call)).apply(UnaryFunction.RSQRT).to(x.dtype)]
    result = batch_norm(builder, x, scale, shift, statistics[0], statistics[1], _epsilon(call))
    return result if result.rank == len(sizes) else builder.reshape(result, sizes), *running, *saved


@operator("InstanceNormalization")
def instance_normalization(call: Call) -> Tensor:
    x, scale, shift = map(call.input, range(3))
    _one_for_each_channel(x, scale, shift)
    groups = scale.shape[0] or call.builder.size(x, 1)
    return group_norm(call.builder, x, groups, scale, shift, _epsilon(call))


@operator("GroupNormalization")
def group_normalization(call: Call) -> Tensor:
    builder = call.builder
    groups = call.integer("num_groups")
    x, scale, shift = map(call.input, range(3))
    _check_stash_type(call)
    require(groups > 0 and x.rank >= 2, "it needs channels, and groups of them")
    if call.opset >= 21:
        _one_for_each_channel(x, scale, shift)
        return group_norm(builder, x, groups, scale, shift, _epsilon(call))
    # Until then, scale and shift had one value for each group.
    sizes = builder.sizes(x)
    rows = builder.reshape(x, [sizes[0], groups, (Expr(builder, sizes[1]) // groups).size, *sizes[2:]])
    _one_for_each_channel(rows, scale, shift)
    return builder.reshape(group_norm(builder, rows, groups, scale, shift, _epsilon(call)), sizes)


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
def layer_normalization(call: Call) -> Results:
    x = call.expr(0)
    axis = call.integer("axis", -1)
    epsilon = _epsilon(call)
    _check_stash_type(call)
    result = layer_norm(x, axis, epsilon, call.input(1), call.optional(2))
    if not (call.wants(1) or call.wants(2)):
        return result
    return result, *layer_statistics(x, axis, epsilon)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(call: Call) -> Results:
    _check_stash_type(call)
    return rms_norm(call.expr(0), call.integer("axis", -1), _epsilon(call), call.input(1))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(call: Call) -> Expr:
    """Its older functions are invalid in float16, and lose the variance of data that lies far from zero."""
    x = Expr(call.builder, widened(call.builder, call.input(0)))
    if call.opset < 9:
        axes = [0, 1, 2, 3] if call.flag("across_channels") else [0, 2, 3]
    else:
        axes = call.integers("axes", (0, 2, 3)) or [*range(x.tensor.rank)]
    result = x - x.reduce(Reduction.MEAN, axes, keep_dims=True)
    if call.opset >= 9 or call.flag("normalize_variance", True):
        variance = result.apply(UnaryFunction.SQUARE).reduce(Reduction.MEAN, axes, keep_dims=True)
        result /= variance.apply(UnaryFunction.SQRT) + call.real("epsilon", 1e-9)
    return result.to(call.input(0).dtype)


@operator("LpNormalization")
def lp_normalization(call: Call) -> Expr:
    x = Expr(call.builder, widened(call.builder, call.input(0)))
    axes = [call.integer("axis", -1)]
    p = call.integer("p", 2)
    if p not in (1, 2):
        raise UnsupportedError(f"p = {p}")
    require(x.tensor.dtype.is_float, "it takes real numbers")
    tiny = float(np.finfo(x.tensor.dtype.numpy).tiny)
    # The values are scaled to about 1 first, so that squares neither overflow nor vanish. Zeros stay zeros.
    x = x / abs(x).reduce(Reduction.MAX, axes, keep_dims=True).maximum(tiny)
    total = (abs(x) if p == 1 else x.apply(UnaryFunction.SQUARE)).reduce(Reduction.SUM, axes, True).maximum(tiny)
    return (x / (total if p == 1 else total.apply(UnaryFunction.SQRT))).to(call.input(0).dtype)


@operator("LRN")
def local_response_normalization(call: Call) -> Tensor:
    size = call.integer("size")
    require(0 < size <= MAX_WINDOW, "the size is out of range")
    bias = call.real("bias", 1.0)
    alpha = call.real("alpha", 1e-4)
    beta = call.real("beta", 0.75)
    return local_response_norm(call.builder, call.input(0), 1, ((size - 1) // 2, size // 2), bias, alpha / size, beta)
