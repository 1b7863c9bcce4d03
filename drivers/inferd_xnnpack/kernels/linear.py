"""A fully connected layer of floats whose weights stay in 8 or 4 bits. `interface.h` has their layout."""

import ml_dtypes
import numpy as np

from inferd.graph import Array, ElementType, Node, Tensor, ops, sizes
from inferd_xnnpack.kernels.algorithms import Method
from inferd_xnnpack.kernels.epilogue import epilogue_of
from inferd_xnnpack.kernels.fusion import FusedLayer, is_layer
from inferd_xnnpack.kernels.table import NIBBLE_TYPES, are_floats
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Stage

_BYTES = (ElementType.INT8, ElementType.UINT8)
#: So many products of two steps fit an int32.
_MAX_BLOCK = 2**14
#: Weights within so many steps of their zero point, as quantisers write them for AVX2, need fewer multiplications.
_SMALL = 64
#: Packed weights begin with their format, so that a worker need not read scales and zero points to learn it.
_HEADER_BYTES = 64
#: So many weights are packed at a time, which bounds the memory that packing takes.
_WEIGHTS_AT_A_TIME = 2**22


def is_quantized_linear(node: Node) -> bool:
    if not (isinstance(node.op, ops.FullyConnected) and are_floats(node.inputs[0], node.output)):
        return False
    weights = node.inputs[1]
    grid = weights.quantization
    if not (grid and weights.dtype in NIBBLE_TYPES + _BYTES and all(x.is_constant for x in node.inputs[1:])):
        return False
    has_rows = grid.axis == 1 if grid.block_size else grid.axis in (None, 0)
    blocks = {grid.block_size, node.op.input_block} - {None, 0}
    return has_rows and len(blocks) < 2 and all(block and block % 4 == 0 and block <= _MAX_BLOCK for block in blocks)


def uses_linear_kernel(layer: FusedLayer) -> bool:
    """An input of whole numbers needs no rounding, so such a layer is left to the integer algorithms of tuning."""
    return is_quantized_linear(layer.head) and not (is_layer(layer.head) and layer.has_whole_input)


def add_quantized_linear(assembly: Assembly, layer: FusedLayer) -> None:
    op = layer.op
    weights = layer.weights
    assert isinstance(op, ops.FullyConnected)
    block = _block_of(op, weights)
    columns = native().panel_columns()
    has_nibbles = weights.dtype in NIBBLE_TYPES and block % 8 == 0
    packed = assembly.resources.weights.packed(
        ("linear", columns, block, weights), lambda: _packed(weights, columns, block, has_nibbles)
    )
    has_zeros, has_small_bytes, has_short_scales, zero = packed[:4].tolist()
    source = assembly.dense(layer.input)
    stage = Stage("quantized_linear", layer.nodes, has_resize=True).fill(
        input=source,
        rows=sizes.product(source.shape[:-1]),
        depth=weights.fixed_shape[1],
        grid=getattr(native(), f"GRID_{op.input_grid.name if op.quantize_input else 'NONE'}"),
        weights=packed[_HEADER_BYTES:],
        block=block,
        has_nibbles=has_nibbles,
        has_zeros=has_zeros,
        has_small_bytes=has_small_bytes,
        has_short_scales=has_short_scales,
        zero=zero,
        epilogue=epilogue_of(assembly, layer, Method.IM2COL, assembly.result(layer.output)),
    )
    stage.retained.append(packed)
    assembly.add(stage)


def _block_of(op: ops.FullyConnected, weights: Tensor) -> int:
    assert weights.quantization
    depth = weights.fixed_shape[1]
    if given := weights.quantization.block_size or op.input_block:
        return min(given, depth + -depth % 8)
    length = -(-depth // -(-depth // _MAX_BLOCK))
    return length + -length % 8


def _packed(weights: Tensor, columns: int, block: int, has_nibbles: bool) -> Array:
    assert weights.quantization
    count, depth = weights.fixed_shape
    lowest = weights.dtype.limits[0]
    blocks = -(-depth // block)
    scales, zeros = (
        np.broadcast_to(each.reshape(len(each) if each.ndim else 1, -1), (count, blocks))
        for each in (weights.quantization.scale, weights.quantization.zero_point)
    )
    # A block with a negative scale comes mirrored. Turned back, it may have the zero point of all others.
    last = weights.dtype.limits[1] - lowest
    zeros = zeros - lowest
    zero = int(zeros.max())
    is_mirrored = zeros != zero
    has_zeros = bool(np.any(is_mirrored & (zeros != last - zero)))
    if not has_zeros:
        scales = np.where(is_mirrored, -scales, scales)
    has_small_bytes = not (has_nibbles or has_zeros or block % 8) and _are_small(weights.value, zero + lowest)
    has_small_bytes &= not is_mirrored.any()
    shift = _SMALL - zero if has_small_bytes else 0
    has_short_scales = np.array_equal(scales.astype(ml_dtypes.bfloat16).astype(np.float32), scales)

    def panels(part: slice) -> Array:
        steps = (weights.value[part].astype(np.int16) - lowest).astype(np.uint8)
        own_zeros = (zeros[part] if has_zeros else np.full(zeros[part].shape, zero)).astype(np.uint8)
        if not has_zeros and is_mirrored[part].any():
            steps = np.where(is_mirrored[part].repeat(block, 1)[:, :depth], last - steps, steps)
        totals = np.add.reduceat(steps, np.arange(0, depth, block), 1, np.int64)
        lengths = np.minimum(block, depth - np.arange(0, depth, block))
        column_sums = ((totals - own_zeros * lengths) * scales[part].astype(np.float64)).sum(1).astype(np.float32)
        parts = [scales[part].astype(ml_dtypes.bfloat16 if has_short_scales else np.float32), *[own_zeros] * has_zeros]
        parts = [_by_panel(each[..., None], columns) for each in parts]
        parts.append(_by_panel(_words(steps + np.uint8(shift % 256), blocks, block, has_nibbles), columns))
        body = np.concatenate(parts, 2).reshape(len(parts[0]), -1)
        return np.concatenate([_by_panel(column_sums[:, None, None], columns)[:, 0], body], 1).ravel()

    step = max(_WEIGHTS_AT_A_TIME // (depth * columns), 1) * columns
    pieces = [panels(slice(first, first + step)) for first in range(0, count, step)]
    packed = allocate((_HEADER_BYTES + sum(map(len, pieces)),), np.dtype(np.uint8))
    packed[:4] = has_zeros, has_small_bytes, has_short_scales, zero + shift
    np.concatenate(pieces, out=packed[_HEADER_BYTES:])
    return packed


def _are_small(values: Array, zero_point: int) -> bool:
    """Four products with -128 would overflow 16 bits only if all four weights were the lowest."""
    lowest = int(values.min()) - zero_point
    highest = int(values.max()) - zero_point
    if lowest < -_SMALL or highest > _SMALL:
        return False
    is_lowest = (
        np.pad(values == zero_point - _SMALL, [(0, 0), (0, -values.shape[1] % 8)]) if lowest == -_SMALL else None
    )
    return is_lowest is None or not is_lowest.reshape(len(values), -1, 2, 2, 2).all((2, 4)).any()


def _words(steps: Array, blocks: int, block: int, has_nibbles: bool) -> Array:
    """As [columns, blocks, words of a block]."""
    padded = np.pad(steps, [(0, 0), (0, blocks * block - steps.shape[1])])
    if has_nibbles:
        halves = padded.reshape(len(steps), -1, 2, 4)
        padded = halves[:, :, 0] | halves[:, :, 1] << 4
    return np.ascontiguousarray(padded).reshape(len(steps), blocks, -1).view(np.uint32)


def _by_panel(values: Array, columns: int) -> Array:
    """From [columns, blocks, items] to the bytes of [panels, blocks, items, columns], with the last two merged."""
    whole = np.zeros((len(values) + -len(values) % columns, *values.shape[1:]), values.dtype)
    whole[: len(values)] = values
    arranged = np.ascontiguousarray(whole.reshape(-1, columns, *values.shape[1:]).transpose(0, 2, 3, 1))
    return arranged.reshape(*arranged.shape[:2], -1).view(np.uint8)
