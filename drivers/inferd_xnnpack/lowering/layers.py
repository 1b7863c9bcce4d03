"""Lowers convolutions, fully connected layers, pools and resizing."""

import math
from functools import partial

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd_xnnpack.lowering.subgraph import Subgraph
from inferd_xnnpack.lowering.table import combine, emit, lowering, same_encoding, stored_as
from inferd_xnnpack.lowering.weights import ACTIVATION_TYPES, Arithmetic, arithmetic_of, define_operands
from inferd_xnnpack.lowering.windows import padding_of, sides

_SAMPLING_FLAGS = {ops.Sampling.HALF_PIXEL: 0, ops.Sampling.ASYMMETRIC: 0x4, ops.Sampling.ALIGN_CORNERS: 0x8}


def _refuse_weighted(op: ops.Weighted, node: Node) -> str | None:
    if not all(operand.is_constant for operand in node.inputs[1:]):
        return "it needs constant weights"
    if isinstance(op, ops.FullyConnected) and op.input_grid is not ops.InputGrid.ROWS:
        return f"it has no dynamic quantisation by {op.input_grid} for such weights"
    if isinstance(op, ops.ConvTranspose) and any(np.greater_equal(op.output_padding, op.window.strides)):
        return "its output padding must be less than the stride"
    return None


def _is_integer(op: ops.Weighted, node: Node) -> bool:
    return arithmetic_of(op, node) in ACTIVATION_TYPES


@lowering(ops.Conv, ops.ConvTranspose, ops.FullyConnected, refusal=_refuse_weighted, takes_quantized=_is_integer)
def layer(op: ops.Weighted, subgraph: Subgraph, node: Node) -> None:
    x = node.inputs[0]
    output = node.output
    arithmetic = arithmetic_of(op, node)
    if arithmetic in ACTIVATION_TYPES:  # The weights decide whether the kernel is signed.
        x, output = (stored_as(tensor, ACTIVATION_TYPES[arithmetic]) for tensor in (x, output))
        if x is not node.inputs[0]:
            emit(subgraph, ops.Convert(), node.inputs[0], into=x)
    elif op.quantize_input and arithmetic is Arithmetic.FLOAT:
        x = _fake_quantized_by_rows(subgraph, x, op.row_rank(node.inputs[1].shape))
    operands = define_operands(op, arithmetic, subgraph, Node(op, (x, *node.inputs[1:]), (output,)))
    rest = (*op.activation, *operands, output)
    if isinstance(op, ops.Convolution) and op.row_rank(node.inputs[1].shape) > 1:
        channels, *kernel, group_channels = node.inputs[1].fixed_shape
        padding, flags = padding_of(node)
        geometry = (*kernel, *op.window.strides, *op.window.dilations, op.groups, group_channels, channels // op.groups)
        if isinstance(op, ops.ConvTranspose):
            subgraph.node("deconvolution_2d", *sides(padding), *op.output_padding, *geometry, *rest)
        else:
            subgraph.node("convolution_2d", *sides(padding), *geometry, *rest, flags=flags)
    else:
        subgraph.node("fully_connected", *rest)
    if output is not node.output:
        emit(subgraph, ops.Convert(), output, into=node.output)


def _fake_quantized_by_rows(subgraph: Subgraph, x: Tensor, row_rank: int) -> Tensor:
    """Quantises dynamically and dequantises again, for weights that have no dynamic kernel."""
    apply = partial(combine, subgraph)
    real = subgraph.converted(x, ElementType.FLOAT32)
    axes = tuple(range(x.rank - row_rank, x.rank))
    rounded = partial(emit, subgraph, ops.Unary(UnaryFunction.ROUND))
    low = apply(BinaryFunction.MINIMUM, emit(subgraph, ops.Reduce(Reduction.MIN, axes, True), real), 0)
    high = apply(BinaryFunction.MAXIMUM, emit(subgraph, ops.Reduce(Reduction.MAX, axes, True), real), 0)
    extent = apply(BinaryFunction.SUBTRACT, high, low, bounds=(1e-30, math.inf))
    inverse_scale = apply(BinaryFunction.DIVIDE, 255, extent)
    zero_point = rounded(apply(BinaryFunction.SUBTRACT, -128, apply(BinaryFunction.MULTIPLY, low, inverse_scale)))
    scaled = rounded(apply(BinaryFunction.MULTIPLY, real, inverse_scale))
    quantized = apply(BinaryFunction.ADD, scaled, zero_point, bounds=(-128, 127))
    centered = apply(BinaryFunction.SUBTRACT, quantized, zero_point)
    return subgraph.converted(apply(BinaryFunction.DIVIDE, centered, inverse_scale), x.dtype)


def _refuse_pool(op: ops.Pool, node: Node) -> str | None:
    if op.kernel == (1, 1):
        return "it has no pool of one pixel"
    if op.window.dilations != (1, 1):
        # XNNPACK's average pool has no dilation. Its max pool has, but that is not tested against the reference.
        return "it has no dilated pool"
    return None


@lowering(ops.MaxPool, refusal=_refuse_pool, takes_quantized=same_encoding)
def max_pool(op: ops.MaxPool, subgraph: Subgraph, node: Node) -> None:
    padding, flags = padding_of(node)
    geometry = (*sides(padding), *op.kernel, *op.window.strides, *op.window.dilations)
    subgraph.node("max_pooling_2d", *geometry, *op.activation, *node.tensors, flags=flags)


@lowering(ops.AveragePool, refusal=_refuse_pool, takes_half=False)  # A window's sum would overflow.
def average_pool(op: ops.AveragePool, subgraph: Subgraph, node: Node) -> None:
    (x,) = node.inputs
    padding, flags = padding_of(node)
    if op.count_padding and op.window.padding != ops.NO_PADDING:
        # XNNPACK never counts its own padding, so the part that counts becomes zeros in the input.
        counted = np.minimum(op.window.padding, padding)
        amounts = np.pad(counted.T, [(0, 0), (1, 1)])
        if counted.any():
            padded = ops.Pad().infer(x, Tensor.constant(amounts.ravel()))
            subgraph.node("static_constant_pad_v2", x.rank, *amounts.tolist(), 0, x, padded)
            x = padded
        padding = (padding - counted).tolist()
    geometry = (*sides(padding), *op.kernel, *op.window.strides)
    subgraph.node("average_pooling_2d", *geometry, *op.activation, x, node.output, flags=flags)


def _refuse_resize(op: ops.Resize, node: Node) -> str | None:
    is_plain = op.interpolation is ops.Interpolation.LINEAR and not op.scales
    return None if is_plain and node.inputs[1].is_constant else "it resizes only linearly, and to a fixed size"


@lowering(ops.Resize, refusal=_refuse_resize, takes_quantized=same_encoding)
def resize(op: ops.Resize, subgraph: Subgraph, node: Node) -> None:
    x, size = node.inputs
    subgraph.node("static_resize_bilinear_2d", *size.value.tolist(), x, node.output, flags=_SAMPLING_FLAGS[op.sampling])
