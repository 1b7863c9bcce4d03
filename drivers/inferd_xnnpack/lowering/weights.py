"""Chooses the arithmetic of a convolution or a fully connected layer, and defines its operands to match."""

import enum
import math

import ml_dtypes
import numpy as np

from inferd.graph import Array, ElementType, Node, Quantization, Tensor, ops
from inferd_xnnpack.lowering.subgraph import FLOATS, Subgraph, are_normal
from inferd_xnnpack.lowering.table import scale_of
from inferd_xnnpack.runtime.library import NO_ID, Datatype, library

_BLOCK_MULTIPLE = 32
_MAX_RESCALE = 256
#: XNNPACK's 4-bit weights are unsigned, with this zero point.
_NIBBLE_ZERO_POINT = 8
#: A centred value is a quantised one less its zero point. With 8 bits, none is further from 0 than this.
MAX_CENTERED = 255


class Arithmetic(enum.Enum):
    """The family of XNNPACK's kernels that computes a layer: f32 or f16, qd8, qs8 or qu8."""

    FLOAT = enum.auto()
    DYNAMIC = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()


#: The integer kernels take and give these types.
ACTIVATION_TYPES = {Arithmetic.SIGNED: ElementType.INT8, Arithmetic.UNSIGNED: ElementType.UINT8}


def arithmetic_of(op: ops.Weighted, node: Node) -> Arithmetic:
    """The arithmetic is float where XNNPACK has no kernel for the node's mix of encodings."""
    x, weights = node.inputs[:2]
    output = node.output
    if op.quantize_input:
        lacks_half = isinstance(op, ops.ConvTranspose) and x.dtype is ElementType.FLOAT16
        has_kernel = _has_dynamic_kernel(op, weights) and not lacks_half
        if has_kernel and _sums_fit(weights, ElementType.INT32.limits[1]):
            return Arithmetic.DYNAMIC
        return Arithmetic.FLOAT
    if not (x.quantization and weights.quantization and output.quantization):
        return Arithmetic.FLOAT
    products = np.float64(scale_of(x)) * weights.quantization.scale
    if weights.quantization.block_size or products.max() / scale_of(output) >= _MAX_RESCALE:
        return Arithmetic.FLOAT
    if not (are_normal(weights.quantization.scale) and are_normal(products)):
        return Arithmetic.FLOAT
    is_per_tensor = weights.quantization.is_per_tensor and weights.dtype in (ElementType.INT8, ElementType.UINT8)
    if is_per_tensor and (x.dtype is weights.dtype is ElementType.UINT8 or not _is_symmetric(weights)):
        return Arithmetic.UNSIGNED if _accumulator_suffices(node) else Arithmetic.FLOAT
    return Arithmetic.SIGNED if _is_symmetric(weights) and _accumulator_suffices(node) else Arithmetic.FLOAT


def _accumulator_suffices(node: Node) -> bool:
    """Whether an int32 holds the bias to a fraction of the output's scale, and no input can then make it wrap."""
    x, weights = node.inputs[:2]
    scales = _accumulator_scales(x, weights)
    output_scale = scale_of(node.output)
    real = _real_bias(node)
    if not np.all(np.isfinite(real)):
        return False
    bias = integer_bias(node).astype(np.float64)
    if np.any(np.abs(bias * scales - real) > output_scale / 8):
        return False
    # With a large scale, Arm's kernels shift the accumulator left before they multiply it, by up to this factor.
    growth = np.maximum(4 * scales / output_scale, 1)
    return _sums_fit(weights, ElementType.INT32.limits[1] / growth - np.abs(bias))


def _sums_fit(weights: Tensor, limit: Array | float) -> bool:
    """Whether each channel's sum of products with 8-bit inputs stays within its limit.

    The shape nearly always settles that, and then a worker need not read the weights.
    """
    if np.all(math.prod(weights.fixed_shape[1:]) * MAX_CENTERED**2 <= limit):
        return True
    return bool(np.all(np.abs(centered_values(weights)).sum(1, np.int64) * MAX_CENTERED <= limit))


def centered_values(weights: Tensor) -> Array:
    """Small integer weights less their zero points, as int16, with one row for each output channel."""
    assert weights.quantization
    rows = weights.value.reshape(len(weights.value), -1).astype(np.int16)
    # All blocks of a row have the same zero point.
    zero_points = np.atleast_1d(weights.quantization.zero_point).astype(np.int16)
    return rows - zero_points.reshape(len(zero_points), -1)[:, :1]


def _is_symmetric(weights: Tensor) -> bool:
    """Whether the weights less their zero point fit a signed type, with at most one scale a channel (or a block)."""
    middle = {ElementType.INT8: 0, ElementType.UINT8: 128, ElementType.INT4: 0, ElementType.UINT4: _NIBBLE_ZERO_POINT}
    quantization = weights.quantization
    return (
        quantization is not None
        and are_normal(quantization.scale)
        and quantization.axis in ((1,) if quantization.block_size else (None, 0))
        and bool(np.all(quantization.zero_point == middle.get(weights.dtype, np.nan)))
    )


def _is_4_bit(weights: Tensor) -> bool:
    return weights.dtype in (ElementType.INT4, ElementType.UINT4)


def _has_dynamic_kernel(op: ops.Weighted, weights: Tensor) -> bool:
    if not (weights.quantization and _is_symmetric(weights)):
        return False
    # XNNPACK's dynamic depthwise kernel is twenty times slower than the float one.
    if isinstance(op, ops.Conv) and op.groups > 1:
        return False
    if not (block := weights.quantization.block_size):
        return True
    scales = weights.quantization.scale
    return (
        isinstance(op, ops.FullyConnected)
        and _is_4_bit(weights)
        and block % _BLOCK_MULTIPLE == 0
        and weights.fixed_shape[1] % block == 0
        and np.array_equal(scales.astype(ml_dtypes.bfloat16).astype(np.float32), scales)
    )


def _widens_in_kernel(op: ops.Weighted, node: Node) -> bool:
    """Whether float arithmetic can keep the weights as bytes. That kernel would scale a bias along with them."""
    x, weights, *bias = node.inputs
    is_blockwise = weights.quantization and weights.quantization.block_size
    is_single = isinstance(op, ops.FullyConnected) and x.dtype is ElementType.FLOAT32
    return is_single and _is_symmetric(weights) and not (is_blockwise or bias)


def define_operands(
    op: ops.Weighted, arithmetic: Arithmetic, subgraph: Subgraph, node: Node
) -> tuple[Tensor, int, int]:
    """Returns the layer's input, and the ids of its weights and its bias."""
    x, weights = node.inputs[:2]
    # A transposed convolution takes float32 weights even if it computes in half precision.
    floats = ElementType.FLOAT32 if isinstance(op, ops.ConvTranspose) else x.dtype
    layer = subgraph.weights.layer(node, lambda: _bias(node, arithmetic, floats))
    subgraph.retained.append(layer)
    bias = (layer.bias.shape, library().pointer(layer.bias), NO_ID, 0)

    if arithmetic is Arithmetic.FLOAT and weights.quantization and _widens_in_kernel(op, node):
        weights_id = _define_symmetric(subgraph, weights, weights.quantization, in_nibbles=False)
        return x, weights_id, subgraph.value("tensor_value", Datatype.FP32, 1, *bias)
    quantization = weights.quantization
    if arithmetic is Arithmetic.FLOAT or not quantization:
        values = subgraph.borrow(weights.real_value().astype(floats.numpy, copy=False))
        weights_id = subgraph.value("tensor_value", FLOATS[floats], weights.rank, weights.shape, values, NO_ID, 0)
        return x, weights_id, subgraph.value("tensor_value", FLOATS[floats], 1, *bias)
    if arithmetic is Arithmetic.UNSIGNED:
        shift = -weights.dtype.limits[0]
        parameters = int(quantization.zero_point) + shift, scale_of(weights), weights.rank, weights.shape
        values = subgraph.borrow(weights.value.view(np.uint8) ^ shift if shift else weights.value)
        weights_id = subgraph.value("quantized_tensor_value", Datatype.QUINT8, *parameters, values, NO_ID, 0)
        bias_scale = scale_of(x) * scale_of(weights)
        return x, weights_id, subgraph.value("quantized_tensor_value", Datatype.QINT32, 0, bias_scale, 1, *bias)
    if arithmetic is Arithmetic.DYNAMIC:
        # Rows of 4-bit weights must fill whole bytes; other such weights are widened, which is exact.
        in_nibbles = _is_4_bit(weights) and weights.rank == 2 and weights.fixed_shape[1] % 2 == 0
        weights_id = _define_symmetric(subgraph, weights, quantization, in_nibbles)
        rows = subgraph.dynamically_quantized(x, op.row_rank(weights.shape))
        return rows, weights_id, subgraph.value("tensor_value", Datatype.FP32, 1, *bias)
    weights_id = _define_symmetric(subgraph, weights, quantization, in_nibbles=False)
    scales = subgraph.borrow(_accumulator_scales(x, weights).astype(np.float32))
    bias_id = subgraph.value("channelwise_quantized_tensor_value_v2", Datatype.QCINT32, 0, scales, 1, 0, *bias)
    return x, weights_id, bias_id


def _define_symmetric(subgraph: Subgraph, weights: Tensor, quantization: Quantization, in_nibbles: bool) -> int:
    signed = weights.value
    if weights.dtype is not ElementType.INT8:
        signed = signed.astype(np.int8) - quantization.zero_point.flat[0].astype(np.int8)
    if in_nibbles:
        nibbles = (signed + _NIBBLE_ZERO_POINT).view(np.uint8)
        signed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    rest = (weights.shape, subgraph.borrow(signed), NO_ID, 0)
    if quantization.block_size:
        scales = subgraph.borrow(quantization.scale.astype(ml_dtypes.bfloat16))
        layout = (2, 0, quantization.block_size)
        return subgraph.value(
            "blockwise_quantized_tensor_value", Datatype.QBINT4, _NIBBLE_ZERO_POINT, scales, *layout, *rest
        )
    scales = subgraph.borrow(np.broadcast_to(quantization.scale, weights.fixed_shape[:1]))
    kind = (Datatype.QCINT4, _NIBBLE_ZERO_POINT) if in_nibbles else (Datatype.QCINT8, 0)
    return subgraph.value("channelwise_quantized_tensor_value_v2", *kind, scales, weights.rank, 0, *rest)


def _accumulator_scales(x: Tensor, weights: Tensor) -> Array:
    scales = weights.quantization.scale if weights.quantization else 1
    return np.broadcast_to(np.float64(scale_of(x)) * scales, weights.fixed_shape[:1])


def _bias(node: Node, arithmetic: Arithmetic, floats: ElementType) -> Array:
    if arithmetic in ACTIVATION_TYPES:
        return integer_bias(node)
    return _real_bias(node).astype(floats.numpy if arithmetic is Arithmetic.FLOAT else np.float32)


def _real_bias(node: Node) -> Array:
    _, weights, *given = node.inputs
    return given[0].real_value() if given else np.zeros(weights.fixed_shape[0])


def integer_bias(node: Node) -> Array:
    """The value at which each channel's int32 accumulator starts."""
    quantized = np.rint(_real_bias(node) / _accumulator_scales(*node.inputs[:2]))
    return quantized.clip(*ElementType.INT32.limits).astype(np.int32)
