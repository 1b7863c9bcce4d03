"""Matrix products."""

import math

import numpy as np

from inferd.formats.composites.arranging import move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import (
    accumulator_bias,
    fake_quantize_rows,
    is_dynamic_range,
    layer,
    signed_weights,
)
from inferd.graph import ElementType, Encoding, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require

_SHUFFLED = 1
#: A larger rotation is done as several smaller ones.
_MAX_HADAMARD_SIZE = 128


@operator("FULLY_CONNECTED")
def _fully_connected(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    weights = node.input(1)
    bias = node.optional(2)
    if node.options.integers("quant_spec"):
        raise UnsupportedError("a quant_spec")
    require(weights.rank == 2, "the weights must have rank 2")
    if layout := node.options["weights_format"]:
        weights = _unshuffled(weights, layout)
    if not node.options["keep_num_dims"] and (x.rank != 2 or x.shape[1:] != weights.shape[1:]):
        x = builder.reshape(x, [-1, builder.size(weights, 1)])
    if weights.is_constant or is_dynamic_range(x, weights) or x.rank < 2:
        return layer(builder, ops.FullyConnected(activation=node.activation), x, weights, bias, node.output().scaled)
    # Drivers pack the weights of a layer once. These change, as in attention.
    result = Expr(builder, x).add(ops.Matmul(), Expr(builder, weights).to(x.real_type).transpose((1, 0)))
    if bias:
        result += Expr(builder, accumulator_bias(builder, bias, x.encoding, weights)).to(x.real_type)
    return builder.convert(node.clamped(result), node.output().scaled)


def _unshuffled(weights: Tensor, layout: int) -> Tensor:
    """Restores weights that are stored in tiles of 4 rows by 16 columns, with the sign bit flipped."""
    if layout != _SHUFFLED or not weights.is_constant or weights.dtype is not ElementType.UINT8:
        raise UnsupportedError(f"weights format {layout}")
    rows, columns = weights.fixed_shape
    require(rows % 4 == columns % 16 == 0, "shuffled weights must be whole tiles")
    tiles = weights.value.reshape(rows // 4, columns // 16, 4, 16)
    return Tensor.constant(tiles.transpose(0, 2, 1, 3).reshape(rows, columns) ^ 0x80, weights.quantization)


@operator("BATCH_MATMUL")
def _batch_matmul(node: TfliteNode) -> Tensor:
    builder = node.builder
    left = node.input(0)
    right = node.input(1)
    require(min(left.rank, right.rank) >= 2, "operands must have rank 2 or more")
    left = move_axis(builder, left, -1, -2) if node.options["adj_x"] else left
    right = move_axis(builder, right, -1, -2) if node.options["adj_y"] else right
    if node.encoding.dtype is ElementType.INT32:  # the stored integers are multiplied, whatever their zero points
        wide = (builder.convert(builder.reinterpret(x, Encoding(x.dtype)), node.encoding) for x in (left, right))
        return builder.add(ops.Matmul(), *wide)
    is_layer = right.is_constant and right.real_type.is_float and math.prod(right.fixed_shape[:-2]) == 1
    if is_layer and 0 not in right.shape and not (right.quantization and right.quantization.zero_point.any()):
        weights = builder.transpose(builder.reshape(right, right.fixed_shape[-2:]), (1, 0))
        left = builder.unsqueeze(left, range(right.rank - left.rank))
        return layer(builder, ops.FullyConnected(), left, weights, None, node.encoding)
    if is_dynamic_range(left, right):
        left = fake_quantize_rows(Expr(builder, left), [-1]).tensor
        right = signed_weights(right)
    return node.emit(ops.Matmul(), left, right)


@operator("aeq.hadamard_rotation (custom)")
def _hadamard_rotation(node: TfliteNode) -> Expr:
    """LiteRT's kernel takes no notice of the option `random_binary_vector`."""
    x = node.expr(0)
    size = node.operator.custom_options.integer("hadamard_size")
    sizes = node.builder.sizes(x.tensor)
    require(
        0 < size < 2**31 and size.bit_count() == 1 and len(sizes) in (2, 3), "it needs a power of 2, and rank 2 or 3"
    )
    x = x.reshape([*sizes[:-1], (Expr(node.builder, sizes[-1]) // size).size, size])
    left = size
    while left > 1:
        part = min(left, _MAX_HADAMARD_SIZE)
        index = np.arange(part)
        left = left // part
        matrix = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1) / math.sqrt(part)
        x = x.reshape([-1, size // part, part]).add(ops.FullyConnected(), Tensor.constant(matrix.astype(np.float32)))
        x = x if part == size else x.transpose((0, 2, 1))
    return x.reshape(sizes)
