"""A fully connected layer of floats whose weights stay in 8 or 4 bits. `interface.h` has their layout."""

import ml_dtypes
import numpy as np

from inferd.graph import Array, ElementType, Node, Tensor, ops, sizes
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.epilogue import epilogue_of
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.kernels.fusion import is_layer
from inferd_xnnpack.kernels.table import NIBBLE_TYPES, are_floats
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Stage

_BYTES = (ElementType.INT8, ElementType.UINT8)
#: The sum of so many products of two 8-bit values fits an int32.
_MAX_BLOCK = 2**14
#: Weights this near to their zero point, as quantisers write them for AVX2, need fewer multiplications.
_MAX_SMALL_WEIGHT = 64
#: Packed weights begin with their format, so that a worker need not read scales and zero points to learn it.
HEADER_BYTES = 64
#: So many weights are packed at a time, which bounds the memory that packing takes.
_WEIGHTS_AT_A_TIME = 2**22


def is_quantized_linear(node: Node) -> bool:
    if not (isinstance(node.op, ops.FullyConnected) and are_floats(node.inputs[0], node.output)):
        return False
    weights = node.inputs[1]
    quantization = weights.quantization
    has_constant_operands = all(x.is_constant for x in node.inputs[1:])
    if not (quantization and weights.dtype in NIBBLE_TYPES + _BYTES and has_constant_operands):
        return False
    has_scales_by_row = quantization.axis == 1 if quantization.block_size else quantization.axis in (None, 0)
    block_sizes = {size for size in (quantization.block_size, node.op.input_block) if size}
    blocks_fit = all(size % 4 == 0 and size <= _MAX_BLOCK for size in block_sizes)
    return has_scales_by_row and len(block_sizes) < 2 and blocks_fit


def uses_linear_kernel(layer: FusedLayer) -> bool:
    """An input of whole numbers needs no rounding, so such a layer is left to the integer algorithms of tuning."""
    return is_quantized_linear(layer.head) and not (is_layer(layer.head) and layer.has_integer_input)


def add_quantized_linear(builder: ProgramBuilder, layer: FusedLayer) -> None:
    op = layer.op
    weights = layer.weights
    assert isinstance(op, ops.FullyConnected)
    block = _block_of(op, weights)
    columns = native().panel_columns()
    has_nibbles = weights.dtype in NIBBLE_TYPES and block % 8 == 0
    packed = builder.resources.weights.packed(
        ("linear", columns, block, weights), lambda: _packed(weights, columns, block, has_nibbles)
    )
    has_zero_points, has_small_bytes, has_bfloat16_scales, zero_point = packed[:4].tolist()
    stage = linear_stage(builder, layer, packed).fill(
        input_quantization=getattr(native(), f"QUANTIZE_{op.input_grid.name if op.quantize_input else 'NONE'}"),
        block=block,
        format=native().IN_NIBBLES if has_nibbles else native().IN_BYTES,
        has_zero_points=has_zero_points,
        has_small_bytes=has_small_bytes,
        has_bfloat16_scales=has_bfloat16_scales,
        zero_point=zero_point,
    )
    builder.add(stage)


def linear_stage(builder: ProgramBuilder, layer: FusedLayer, packed: Array) -> Stage:
    """Gives a stage with the fields that do not depend on the weights' format. `packed` begins with its header."""
    source = builder.dense(layer.input)
    stage = Stage("quantized_linear", layer.nodes, has_resize=True).fill(
        input=source,
        rows=sizes.product(source.shape[:-1]),
        depth=layer.weights.fixed_shape[1],
        weights=packed[HEADER_BYTES:],
        epilogue=epilogue_of(builder, layer, Algorithm.GEMM, builder.result(layer.output)),
    )
    stage.retained.append(packed)
    return stage


def _block_of(op: ops.FullyConnected, weights: Tensor) -> int:
    assert weights.quantization
    depth = weights.fixed_shape[1]
    if given := weights.quantization.block_size or op.input_block:
        return min(given, depth + -depth % 8)
    block_count = -(-depth // _MAX_BLOCK)
    length = -(-depth // block_count)
    return length + -length % 8


def _packed(weights: Tensor, columns: int, block: int, has_nibbles: bool) -> Array:
    assert weights.quantization
    count, depth = weights.fixed_shape
    lowest, highest = weights.dtype.limits
    max_unsigned = highest - lowest
    blocks = -(-depth // block)
    scales = _for_each_block(weights.quantization.scale, count, blocks)
    zero_points = _for_each_block(weights.quantization.zero_point, count, blocks) - lowest

    # A block with a negative scale comes mirrored. Turned back, it may have the zero point of all others.
    common_zero_point = int(zero_points.max())
    is_mirrored = zero_points != common_zero_point
    has_zero_points = bool(np.any(is_mirrored & (zero_points != max_unsigned - common_zero_point)))
    if not has_zero_points:
        scales = np.where(is_mirrored, -scales, scales)
    may_be_small = not has_nibbles and block % 8 == 0 and not is_mirrored.any()
    has_small_bytes = may_be_small and _are_small(weights.value, common_zero_point + lowest)
    shift = _MAX_SMALL_WEIGHT - common_zero_point if has_small_bytes else 0
    has_bfloat16_scales = np.array_equal(scales.astype(ml_dtypes.bfloat16).astype(np.float32), scales)
    block_starts = np.arange(0, depth, block)
    block_lengths = np.minimum(block, depth - block_starts)

    def panels(part: slice) -> Array:
        unsigned = (weights.value[part].astype(np.int16) - lowest).astype(np.uint8)
        part_zero_points = zero_points[part].astype(np.uint8)
        if not has_zero_points and is_mirrored[part].any():
            unsigned = np.where(is_mirrored[part].repeat(block, 1)[:, :depth], max_unsigned - unsigned, unsigned)
            part_zero_points.fill(common_zero_point)
        block_sums = np.add.reduceat(unsigned, block_starts, 1, np.int64) - part_zero_points * block_lengths
        column_sums = (block_sums * scales[part].astype(np.float64)).sum(1).astype(np.float32)

        stored_scales = scales[part].astype(ml_dtypes.bfloat16 if has_bfloat16_scales else np.float32)
        sections = [stored_scales[..., None]]
        if has_zero_points:
            sections.append(part_zero_points[..., None])
        sections.append(_words(unsigned + np.uint8(shift % 256), blocks, block, has_nibbles))
        body = np.concatenate([_by_panel(section, columns) for section in sections], 2)
        head = _by_panel(column_sums[:, None, None], columns)[:, 0]
        return np.concatenate([head, body.reshape(len(body), -1)], 1).ravel()

    columns_at_a_time = max(_WEIGHTS_AT_A_TIME // (depth * columns), 1) * columns
    pieces = [panels(slice(first, first + columns_at_a_time)) for first in range(0, count, columns_at_a_time)]
    packed = allocate((HEADER_BYTES + sum(map(len, pieces)),), np.dtype(np.uint8))
    packed[:4] = has_zero_points, has_small_bytes, has_bfloat16_scales, common_zero_point + shift
    np.concatenate(pieces, out=packed[HEADER_BYTES:])
    return packed


def _for_each_block(parameters: Array, count: int, blocks: int) -> Array:
    """Broadcasts scales or zero points to [columns, blocks]."""
    rows = len(parameters) if parameters.ndim else 1
    return np.broadcast_to(parameters.reshape(rows, -1), (count, blocks))


def _are_small(values: Array, zero_point: int) -> bool:
    """Four products with -128 would overflow 16 bits only if all four weights were the lowest."""
    lowest = int(values.min()) - zero_point
    highest = int(values.max()) - zero_point
    if lowest < -_MAX_SMALL_WEIGHT or highest > _MAX_SMALL_WEIGHT:
        return False
    if lowest > -_MAX_SMALL_WEIGHT:
        return True
    is_lowest = np.pad(values == zero_point - _MAX_SMALL_WEIGHT, [(0, 0), (0, -values.shape[1] % 8)])
    return not is_lowest.reshape(len(values), -1, 2, 2, 2).all((2, 4)).any()


def _words(unsigned: Array, blocks: int, block: int, has_nibbles: bool) -> Array:
    """Packs the weights into words of 32 bits, as [columns, blocks, words of a block]."""
    padded = np.pad(unsigned, [(0, 0), (0, blocks * block - unsigned.shape[1])])
    if has_nibbles:
        halves = padded.reshape(len(unsigned), -1, 2, 4)
        padded = halves[:, :, 0] | halves[:, :, 1] << 4
    return np.ascontiguousarray(padded).reshape(len(unsigned), blocks, -1).view(np.uint32)


def _by_panel(values: Array, columns: int) -> Array:
    """Turns [columns, blocks, items] into the bytes of [panels, blocks, items, columns], with the last two merged."""
    whole = np.zeros((len(values) + -len(values) % columns, *values.shape[1:]), values.dtype)
    whole[: len(values)] = values
    arranged = np.ascontiguousarray(whole.reshape(-1, columns, *values.shape[1:]).transpose(0, 2, 3, 1))
    return arranged.reshape(*arranged.shape[:2], -1).view(np.uint8)
