"""Weights of a few bits, with a scale for each block, as ONNX Runtime's quantiser writes them."""

import hashlib

import numpy as np

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType, Quantization, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require
from inferd.graph.tensor import to_bytes

_INT8_ACCURACY = 4
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
#: For each `quant_type`, this has the fraction of its block's largest magnitude that each code of bitsandbytes means.
_CODE_BOOKS = {0: (*_FP4, *(-fraction for fraction in _FP4)), 1: _NF4}


def _constant(node: OnnxNode, position: int) -> Array:
    if not node.input(position).is_constant:
        raise UnsupportedError(f"input {position} known only at run time")
    return node.input(position).value


def _bits(node: OnnxNode) -> int:
    if (bits := node.integer("bits", 4)) not in (2, 4, 8):
        raise UnsupportedError(f"{bits} bits")
    return bits


def _unpacked(packed: Array, bits: int) -> Array:
    """Unpacks fields of that many bits along the last axis, low bits first."""
    require(packed.dtype == np.uint8 and packed.ndim, "packed values must be a list of bytes")
    count = 8 // bits
    fields = np.empty((*packed.shape[:-1], packed.shape[-1] * count), np.uint8)
    for position in range(count):
        np.bitwise_and(packed >> position * bits, 2**bits - 1, out=fields[..., position::count])
    return fields


def _rows(values: Array, rows: int, columns: int, role: str) -> Array:
    require(values.size == rows * columns, f"the {role} must be {rows} by {columns}")
    return values.reshape(rows, columns)


def _blockwise(packed: Array, scale: Array, zero_point: Array, bits: int, columns: int) -> Tensor:
    """Returns a block-wise quantised matrix, or a float one if its parameters allow no `Quantization`.

    `packed` is [rows, blocks, bytes], and the others are [rows, blocks]. A block with a negative scale is mirrored,
    which keeps its values.
    """
    rows = len(packed)
    block = packed.shape[2] * 8 // bits
    last = 2**bits - 1
    if zero_point.dtype != np.uint8 or not np.isfinite(scale).all():
        with np.errstate(all="ignore"):
            real = (_unpacked(packed, bits) - zero_point.astype(np.float32)[..., None]) * scale[..., None]
        return Tensor.constant(real.reshape(rows, -1)[:, :columns])
    is_mirrored = scale < 0
    zero_point = np.where(is_mirrored, last - zero_point, zero_point)
    quantized = _unpacked(packed ^ (is_mirrored * np.uint8(255))[..., None], bits)
    quantized[scale == 0] = zero_point[scale == 0][:, None]
    dtype = ElementType.UINT8 if bits == 8 else ElementType.UINT4
    quantization = Quantization.of(np.where(scale == 0, 1, abs(scale)), zero_point, 1, block)
    return Tensor.constant(quantized.reshape(rows, -1)[:, :columns].view(dtype.numpy), quantization)


def _packed_matrix(node: OnnxNode, position: int, rows: int, columns: int, block: int) -> Tensor:
    """Reads a matrix from the bytes at that input, the scales at input 2, and any zero points at input 3.

    A language model's embedding and its head may be the same bytes, and are then one constant.
    """
    bits = _bits(node)
    blocks = -(-columns // block)
    given = [_constant(node, at) for at in (position, 2, 3) if at != 3 or node.optional(3)]
    packed = _rows(given[0], rows, blocks * block * bits // 8, "weights").reshape(rows, blocks, -1)
    scale = _rows(given[1], rows, blocks, "scales").astype(np.float32, copy=False)
    if not given[2:]:
        zero_point = np.full(scale.shape, 2 ** (bits - 1), np.uint8)
    elif node.input(3).dtype.is_float:
        zero_point = _rows(given[2], rows, blocks, "zero points")
    else:
        zero_point = _unpacked(_rows(given[2], rows, -(-blocks * bits // 8), "zero points"), bits)[:, :blocks]
    require(packed.dtype == np.uint8, "packed values must be a list of bytes")
    key = (rows, columns, block, bits, *((x.dtype, hashlib.sha256(to_bytes(x)).digest()) for x in given))
    known = Float16Builder.of(node.builder).unpacked
    if key not in known:
        known[key] = _blockwise(packed, scale, zero_point, bits, columns)
    return known[key]


@operator("com.microsoft.MatMulBnb4")
def matmul_with_coded_weights(node: OnnxNode) -> Expr:
    """The codes are not evenly spaced, so the weights become floats. Blocks run on from one row into the next."""
    rows = node.integer("N")
    columns = node.integer("K")
    block = node.integer("block_size")
    node.flag("training_mode")  # it concerns only gradients
    if (book := _CODE_BOOKS.get(node.integer("quant_type"))) is None or not node.flag("transB", True):
        raise UnsupportedError("this quant_type, or transB off")
    require(min(rows, columns, block) > 0, "N, K or block_size is out of range")
    count = rows * columns
    codes = _unpacked(_rows(_constant(node, 1), -(-count // 2), 1, "weights"), 4)[:, ::-1].ravel()[:count]
    largest = _rows(_constant(node, 2), 1, -(-count // block), "scales")[0].astype(np.float32)
    weights = np.array(book, np.float32)[codes] * largest.repeat(min(block, count))[:count]
    return node.expr(0).add(ops.FullyConnected(), Tensor.constant(weights.reshape(rows, columns)))


@operator("com.microsoft.MatMulNBits")
def matmul_with_packed_weights(node: OnnxNode) -> Expr:
    rows = node.integer("N")
    columns = node.integer("K")
    block = node.integer("block_size")
    require(min(rows, columns, block) > 0 and block % 8 == 0, "N, K or block_size is out of range")
    if node.integer("weight_prepacked", 0) or not _constant(node, 1).size:
        raise UnsupportedError("weights that are empty, or packed for a GPU")
    weights = _packed_matrix(node, 1, rows, columns, block)
    op = ops.FullyConnected()
    # The level is the minimum accuracy, so floats meet every level. Only integer weights gain from a lower one.
    if node.integer("accuracy_level", 0) == _INT8_ACCURACY and weights.quantization:
        op = ops.FullyConnected(quantize_input=True, input_grid=ops.InputGrid.BLOCKS, input_block=block)
    return node.expr(0).add(op, weights, *filter(None, [node.optional(5)]))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(node: OnnxNode) -> Expr:
    """Only what is gathered is dequantised. An index that is out of range gives zeros."""
    builder = node.builder
    rank = node.input(0).rank
    block = node.integer("block_size", 128)
    require(rank > 0 and block > 0, "the data must not be a scalar, and block_size must be positive")
    axis = positive_axis(node.integer("gather_axis", 0), rank)
    blocked = positive_axis(node.integer("quantize_axis", 1), rank)
    data, scale, zero_point = _table(node, blocked, block)
    wanted = node.expr(1).to(ElementType.INT64)
    size = data.shape[axis]
    indices = wanted.maximum(-size).minimum(size - 1)
    is_valid = indices.equal(wanted).unsqueeze(*range(wanted.tensor.rank, wanted.tensor.rank + rank - axis - 1))

    def picked(values: Array, at: Expr) -> Expr:
        return Expr(builder, Tensor.constant(values)).take(axis, at).to(ElementType.FLOAT32)

    places = indices % size // block if axis == blocked else indices
    quantized = picked(data, indices)
    scales = picked(scale, places)
    zero_points = picked(zero_point, places)
    scales = scales.where(is_valid, 0)
    if axis == blocked:
        return ((quantized - zero_points) * scales).to(node.input(2).dtype)
    moved = blocked + (wanted.tensor.rank - 1) * (blocked > axis)
    return _scaled_blocks(quantized, scales, zero_points, moved, block).to(node.input(2).dtype)


def _table(node: OnnxNode, blocked: int, block: int) -> tuple[Array, Array, Array]:
    """Returns the integers, and a scale and a zero point for each block along that axis."""
    data = _constant(node, 0)
    scale = _constant(node, 2)
    bits = _bits(node)
    zero_point = _constant(node, 3) if node.optional(3) else np.zeros(scale.shape, data.dtype)
    require(data.ndim == scale.ndim == zero_point.ndim, "data, scales and zero points differ in rank")
    require(node.input(0).dtype.is_integer and node.input(2).dtype.is_float, "it needs integers, and real scales")
    require(zero_point.dtype == data.dtype, "the zero point has another type")
    if data.dtype == np.uint8:
        columns = data.shape[-1] * 8 // bits
        is_matrix = data.ndim == 2 and blocked == 1 and data.size and block % 8 == columns % block == 0
        if is_matrix and scale.shape == (len(data), columns // block):
            matrix = _packed_matrix(node, 0, len(data), columns, block)
            if quantization := matrix.quantization:
                return matrix.value, quantization.scale, quantization.zero_point
        data = _unpacked(data, bits)
        middle = np.full(scale.shape, 2 ** (bits - 1), np.uint8)
        zero_point = _unpacked(zero_point, bits)[..., : scale.shape[-1]] if node.optional(3) else middle
    shape = (*data.shape[:blocked], -(-data.shape[blocked] // block), *data.shape[blocked + 1 :])
    require(scale.shape == zero_point.shape == shape, "it needs a scale and a zero point for each block")
    return data, scale, zero_point


def _scaled_blocks(quantized: Expr, scales: Expr, zero_points: Expr, axis: int, block: int) -> Expr:
    builder = quantized.builder
    sizes = quantized.builder.sizes(quantized.tensor)
    length = quantized.tensor.shape[axis] or 0
    if length % block:
        blocks = iota(builder, length) // block
        return (quantized - zero_points.take(axis, blocks)) * scales.take(axis, blocks)
    quantized = quantized.reshape([*sizes[:axis], length // block, block, *sizes[axis + 1 :]])
    return ((quantized - zero_points.unsqueeze(axis + 1)) * scales.unsqueeze(axis + 1)).reshape(sizes)
