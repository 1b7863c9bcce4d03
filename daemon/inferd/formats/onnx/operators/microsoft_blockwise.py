"""Weights of a few bits, with a scale for each block, as ONNX Runtime's quantiser writes them."""

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import Grid
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType, Quantization, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
#: By `quant_type`: the share of its block's largest size that each code of bitsandbytes stands for.
_CODE_BOOKS = {0: (*_FP4, *(-share for share in _FP4)), 1: _NF4}


def _constant(call: Call, position: int) -> Array:
    if not call.input(position).is_constant:
        raise UnsupportedError(f"input {position} known only at run time")
    return call.input(position).value


def _bits(call: Call) -> int:
    if (bits := call.integer("bits", 4)) not in (2, 4, 8):
        raise UnsupportedError(f"{bits} bits")
    return bits


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis, low bits first."""
    require(packed.dtype == np.uint8 and packed.ndim, "packed values must be a list of bytes")
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.asarray(fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits))


def _rows(values: Array, rows: int, columns: int, role: str) -> Array:
    require(values.size == rows * columns, f"the {role} must be {rows} by {columns}")
    return values.reshape(rows, columns)


def _blockwise(steps: Array, scale: Array, zero_point: Array, block: int, dtype: ElementType) -> Tensor:
    """A quantised matrix where it can be one. A block with a negative scale is mirrored, which keeps its values."""
    last, blocks = dtype.limits[1], np.arange(steps.shape[1]) // block
    if zero_point.dtype != np.uint8 or not np.isfinite(scale).all():
        with np.errstate(all="ignore"):
            return Tensor.constant((steps - zero_point.astype(np.float32)[:, blocks]) * scale[:, blocks])
    zero_point = np.where(scale < 0, last - zero_point, zero_point)
    steps = np.where((scale < 0)[:, blocks], last - steps, steps)
    steps = np.where((scale == 0)[:, blocks], zero_point[:, blocks], steps)
    quantization = Quantization.of(np.where(scale == 0, 1, abs(scale)), zero_point, 1, block)
    return Tensor.constant(steps.astype(dtype.numpy), quantization)


@operator("com.microsoft.MatMulBnb4")
def matmul_with_coded_weights(call: Call) -> Expr:
    """The codes are not evenly spaced, so the weights become floats. Blocks run on from one row into the next."""
    rows, columns, block = call.integer("N"), call.integer("K"), call.integer("block_size")
    call.flag("training_mode")  # it concerns only gradients
    if (book := _CODE_BOOKS.get(call.integer("quant_type"))) is None or not call.flag("transB", True):
        raise UnsupportedError("this quant_type, or transB off")
    require(min(rows, columns, block) > 0, "N, K or block_size is out of range")
    count = rows * columns
    codes = _unpacked(_rows(_constant(call, 1), -(-count // 2), 1, "weights"), 4)[:, ::-1].ravel()[:count]
    largest = _rows(_constant(call, 2), 1, -(-count // block), "scales")[0].astype(np.float32)
    weights = np.array(book, np.float32)[codes] * largest.repeat(min(block, count))[:count]
    return call.expr(0).add(ops.FullyConnected(), Tensor.constant(weights.reshape(rows, columns)))


@operator("com.microsoft.MatMulNBits")
def matmul_with_packed_weights(call: Call) -> Expr:
    call.integer("accuracy_level", 0)  # the least that is allowed: computing in the input's type meets every one
    rows, columns, block, bits = call.integer("N"), call.integer("K"), call.integer("block_size"), _bits(call)
    require(min(rows, columns, block) > 0 and block % 8 == 0, "N, K or block_size is out of range")
    if call.integer("weight_prepacked", 0) or not _constant(call, 1).size:
        raise UnsupportedError("weights that are empty, or packed for a GPU")
    blocks = -(-columns // block)
    steps = _unpacked(_rows(_constant(call, 1), rows, blocks * block * bits // 8, "weights"), bits)[:, :columns]
    scale = _rows(_constant(call, 2), rows, blocks, "scales").astype(np.float32)
    if not call.optional(3):
        zero_point = np.full(scale.shape, 2 ** (bits - 1), np.uint8)
    elif call.input(3).dtype.is_float:
        zero_point = _rows(_constant(call, 3), rows, blocks, "zero points")
    else:
        zero_point = _unpacked(_rows(_constant(call, 3), rows, -(-blocks * bits // 8), "zero points"), bits)[:, :blocks]
    weights = _blockwise(steps, scale, zero_point, block, ElementType.UINT8 if bits == 8 else ElementType.UINT4)
    return call.expr(0).add(ops.FullyConnected(), weights, *filter(None, [call.optional(5)]))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(call: Call) -> Expr:
    """Only what is gathered is dequantised. An index that is out of range gives zeros."""
    builder, data, scale, bits = call.builder, _constant(call, 0), _constant(call, 2), _bits(call)
    zero_point = _constant(call, 3) if call.optional(3) else np.zeros(scale.shape, data.dtype)
    require(data.ndim == scale.ndim == zero_point.ndim > 0, "data, scales and zero points differ in rank")
    if data.dtype == np.uint8:
        data, middle = _unpacked(data, bits), np.full(scale.shape, 2 ** (bits - 1), np.uint8)
        zero_point = _unpacked(zero_point, bits)[..., : scale.shape[-1]] if call.optional(3) else middle
    axis = positive_axis(call.integer("gather_axis", 0), data.ndim)
    blocked, block = positive_axis(call.integer("quantize_axis", 1), data.ndim), call.integer("block_size", 128)
    require(block > 0, "block_size must be positive")
    shape = (*data.shape[:blocked], -(-data.shape[blocked] // block), *data.shape[blocked + 1 :])
    require(scale.shape == zero_point.shape == shape, "it needs a scale and a zero point for each block")
    indices, size = call.expr(1).to(ElementType.INT64), data.shape[axis]
    is_valid = (indices >= -size) & (indices < size)
    indices = indices.where(is_valid, 0) % size

    def picked(values: Array, at: Expr) -> Expr:
        return Expr(builder, Tensor.constant(values)).take(axis, at)

    steps, rank = picked(data, indices).tensor, indices.tensor.rank
    scales, zero_points = (
        picked(values, indices // block if axis == blocked else indices) for values in (scale, zero_point)
    )
    if axis == blocked:
        stored, zero, factor = (x.to(ElementType.FLOAT32) for x in (Expr(builder, steps), zero_points, scales))
        real = (stored - zero) * factor
    else:
        grid = Grid(builder, scales.tensor, zero_points.tensor, blocked + (rank - 1) * (blocked > axis), block)
        real = Expr(builder, grid.read_as_float(steps))
    return real.where(is_valid.unsqueeze(*range(rank, steps.rank - axis)), 0).to(call.input(2).dtype)
