"""Kernels of convolutions, matrix products, pools and normalisations."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from inferd.graph import Array, ops
from inferd_reference.kernel import kernel


def _taps(x: Array, window: ops.Window, size: Sequence[int], fill: float) -> Iterator[tuple[int, int, Array]]:
    """Yields, for each position in the kernel, its row, its column, and the pixel under it in every window."""
    padded = np.pad(x, [(0, 0), *window.resolve(x.shape[1:3], size), (0, 0)], constant_values=fill)
    spans = [padded.shape[axis + 1] - window.extent(axis, size[axis]) + 1 for axis in (0, 1)]
    for row, column in np.ndindex(*size):
        top = row * window.dilations[0]
        left = column * window.dilations[1]
        rows = slice(top, top + spans[0], window.strides[0])
        columns = slice(left, left + spans[1], window.strides[1])
        yield row, column, padded[:, rows, columns]


def _pointwise(x: Array, weights: Array, groups: int) -> Array:
    """Applies [output channels, input channels / groups] weights to the last axis."""
    channels, group_channels = weights.shape
    if group_channels == 1 and channels == groups:
        return np.asarray(x * weights[:, 0])
    rows = x.reshape(-1, groups, group_channels).transpose(1, 0, 2)
    mixed = rows @ np.ascontiguousarray(weights).reshape(groups, -1, group_channels).transpose(0, 2, 1)
    return np.asarray(mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], channels))


def _as_input(op: ops.Weighted, x: Array, weights: Array) -> Array:
    """The input after its round trip through dynamic quantisation, if there is one."""
    if not op.quantize_input:
        return x
    if isinstance(op, ops.FullyConnected) and op.input_grid is not ops.InputGrid.ROWS:
        return _fake_quantized_by_blocks(x, op.input_block) if op.input_block else _fake_quantized_per_tensor(x)
    axes = tuple(range(-op.row_rank(weights.shape), 0))
    low = x.min(axes, keepdims=True, initial=0)
    high = x.max(axes, keepdims=True, initial=0)
    inverse_scale = np.where(low == high, 1, 255 / (high - low))
    zero_point = np.rint(-128 - low * inverse_scale)
    quantized = np.clip(np.rint(x * inverse_scale) + zero_point, -128, 127)
    return np.asarray((quantized - zero_point) / inverse_scale)


def _fake_quantized_per_tensor(x: Array) -> Array:
    low = x.min(initial=0)
    high = x.max(initial=0)
    scale = 1 if low == high else (high - low) / 255
    zero_point = np.rint(-low / scale).clip(0, 255)
    quantized = (np.rint(x / scale) + zero_point).clip(0, 255)
    return np.asarray((quantized - zero_point) * scale)


def _fake_quantized_by_blocks(x: Array, length: int) -> Array:
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], length), -1)
    largest = largest[..., np.arange(x.shape[-1]) // length]
    quantized = np.rint(x * np.where(largest == 0, 0, 127 / largest))
    return np.asarray(quantized * (largest / 127))


def _biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else np.asarray(x + bias)


@kernel(ops.Conv)
def conv(op: ops.Conv, x: Array, weights: Array, bias: Array | None = None) -> Array:
    taps = _taps(_as_input(op, x, weights), op.window, weights.shape[1:3], 0)
    terms = (_pointwise(pixels, weights[:, row, column], op.groups) for row, column, pixels in taps)
    return _biased(reduce(np.add, terms), bias)


@kernel(ops.ConvTranspose)
def conv_transpose(op: ops.ConvTranspose, x: Array, weights: Array, bias: Array | None = None) -> Array:
    x = _as_input(op, x, weights)
    window = op.window
    spans = [(x.shape[axis + 1] - 1) * window.strides[axis] + 1 for axis in (0, 1)]
    height, width = (spans[i] - 1 + window.extent(i, weights.shape[i + 1]) + op.output_padding[i] for i in (0, 1))
    total = np.zeros((len(x), height, width, len(weights)), x.dtype)
    for row, column in np.ndindex(*weights.shape[1:3]):
        target = total[:, row * window.dilations[0] :, column * window.dilations[1] :]
        term = _pointwise(x, weights[:, row, column], op.groups)
        target[:, : spans[0] : window.strides[0], : spans[1] : window.strides[1]] += term
    (top, bottom), (left, right) = window.padding
    return _biased(total[:, top : height - bottom, left : width - right], bias)


@kernel(ops.FullyConnected)
def fully_connected(op: ops.FullyConnected, x: Array, weights: Array, bias: Array | None = None) -> Array:
    return _biased(_pointwise(_as_input(op, x, weights), weights, 1), bias)


@kernel(ops.Matmul)
def matmul(op: ops.Matmul, left: Array, right: Array) -> Array:
    return np.asarray(left @ right)


@kernel(ops.MaxPool)
def max_pool(op: ops.MaxPool, x: Array) -> Array:
    return np.asarray(reduce(np.maximum, (pixels for *_, pixels in _taps(x, op.window, op.kernel, -np.inf))))


@kernel(ops.AveragePool)
def average_pool(op: ops.AveragePool, x: Array) -> Array:
    def window_sums(image: Array, window: ops.Window) -> Array:
        return np.asarray(reduce(np.add, (pixels for *_, pixels in _taps(image, window, op.kernel, 0))))

    resolved = op.window.resolve(x.shape[1:3], op.kernel)
    counted = np.pad(np.ones(x.shape[1:3], x.dtype), resolved)
    if op.count_padding and op.window.padding != ops.NO_PADDING:
        height, width = (sum(op.window.padding[axis]) + x.shape[axis + 1] for axis in (0, 1))
        counted[:height, :width] = 1
    unpadded = ops.Window(op.window.strides, op.window.dilations)
    return np.asarray(window_sums(x, op.window) / window_sums(counted[None, :, :, None], unpadded))


@kernel(ops.Resize)
def resize(op: ops.Resize, x: Array, size: Array) -> Array:
    for axis in (1, 2):
        if op.interpolation is ops.Interpolation.LINEAR and x.shape[axis] == size[axis - 1]:
            continue
        positions = op.positions(axis - 1, x.shape[axis], int(size[axis - 1]))
        before = positions.astype(np.intp)
        if op.interpolation is ops.Interpolation.FLOOR:
            x = x.take(before, axis)
        else:
            fraction = (positions - before).astype(x.dtype).reshape(-1, *[1] * (3 - axis))
            x = x.take(before, axis) * (1 - fraction) + x.take(before + 1, axis, mode="clip") * fraction
    return x


@kernel(ops.Softmax)
def softmax(op: ops.Softmax, x: Array, mask: Array | None = None) -> Array:
    if mask is not None:
        x = np.where(mask != 0, mask, x) if op.mask_replaces else x + mask
    largest = x.max(op.axis, keepdims=True, initial=-np.inf)
    exponentials = np.exp(x - largest)
    probabilities = np.asarray(exponentials / exponentials.sum(op.axis, keepdims=True))
    if not op.zero_empty_rows:
        return probabilities
    if op.empty_rows is ops.EmptyRows.BY_RESULT:
        return np.where(np.isfinite(largest), probabilities, 0)
    if op.empty_rows is ops.EmptyRows.BY_MASK and mask is not None:
        largest = np.atleast_1d(mask).max(-1, keepdims=True, initial=-np.inf)
    return np.where(largest == -np.inf, 0, probabilities)


@kernel(ops.LogSoftmax)
def log_softmax(op: ops.LogSoftmax, x: Array) -> Array:
    shifted = x - x.max(op.axis, keepdims=True, initial=-np.inf)
    # The largest exponential is 1. It is summed apart, so that it does not swallow the others, on which the result for
    # the largest element rests.
    is_largest = shifted == 0
    ties = is_largest.sum(op.axis, x.dtype, keepdims=True)
    others = np.where(is_largest, 0, np.exp(shifted)).sum(op.axis, keepdims=True)
    return np.asarray(shifted - np.log1p(ties - 1 + others))


@kernel(ops.Attention)
def attention(op: ops.Attention, queries: Array, keys: Array, values: Array, mask: Array | None = None) -> Array:
    if op.group_size > 1:
        keys, values = (x.repeat(op.group_size, -3) for x in (keys, values))
    scores = queries @ keys.swapaxes(-1, -2) * op.scale
    return np.asarray(softmax(op.softmax(axis=-1), scores, mask) @ values)


@kernel(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, x: Array, scale: Array, shift: Array) -> Array:
    axes = tuple(range(op.axis, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    variance = np.square(centred).mean(axes, keepdims=True)
    return np.asarray(centred / np.sqrt(variance + op.epsilon) * scale + shift)
