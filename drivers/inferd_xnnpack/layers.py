"""Lowers convolutions, matrix products, pools, resizing and softmax."""

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_xnnpack.lowering import define_in_float32, emit, lowering, same_encoding, sides
from inferd_xnnpack.subgraph import Subgraph
from inferd_xnnpack.weights import Arithmetic, arithmetic_of, define_operands

_SAMPLING_FLAGS = {ops.Sampling.HALF_PIXEL: 0, ops.Sampling.ASYMMETRIC: 0x4, ops.Sampling.ALIGN_CORNERS: 0x8}


def _refuse_weighted(op: ops.Weighted, node: Node) -> str | None:
    x, weights = node.inputs[:2]
    if not all(operand.is_constant for operand in node.inputs[1:]):
        return "it needs constant weights"
    if arithmetic_of(op, node) is None:
        source = "dynamically quantised input" if op.quantize_input else x.encoding
        return f"it has no kernel from {source} through these {weights.encoding} weights to {node.output.encoding}"
    if isinstance(op, ops.ConvTranspose) and any(np.greater_equal(op.output_padding, op.window.strides)):
        return "its output padding must be less than the stride"
    return None


def _is_integer(op: ops.Weighted, node: Node) -> bool:
    return arithmetic_of(op, node) in (Arithmetic.SIGNED, Arithmetic.UNSIGNED)


@lowering(ops.Conv, ops.ConvTranspose, refusal=_refuse_weighted, takes_quantized=_is_integer)
def convolution(op: ops.Convolution, subgraph: Subgraph, node: Node) -> None:
    if op.row_rank(node.inputs[1].shape) == 1:  # pointwise
        fully_connected(op, subgraph, node)
        return
    channels, *kernel, group_channels = node.inputs[1].fixed_shape
    padding = sides(op.window.resolve(node.inputs[0].fixed_shape[1:3], kernel))
    geometry = (*kernel, *op.window.strides, *op.window.dilations, op.groups, group_channels, channels // op.groups)
    rest = (*geometry, *op.activation, *define_operands(op, subgraph, node), node.output)
    if isinstance(op, ops.ConvTranspose):
        subgraph.node("deconvolution_2d", *padding, *op.output_padding, *rest)
    else:
        subgraph.node("convolution_2d", *padding, *rest)


@lowering(ops.FullyConnected, refusal=_refuse_weighted, takes_quantized=_is_integer)
def fully_connected(op: ops.Weighted, subgraph: Subgraph, node: Node) -> None:
    subgraph.node("fully_connected", *op.activation, *define_operands(op, subgraph, node), node.output)


@lowering(ops.Matmul)
def matmul(op: ops.Matmul, subgraph: Subgraph, node: Node) -> None:
    rank = node.output.rank
    left, right = (subgraph.reshaped(x, (1,) * (rank - x.rank) + x.fixed_shape) for x in node.inputs)
    subgraph.node("batch_matrix_multiply", left, right, node.output)


def _refuse_pool(op: ops.Pool, node: Node) -> str | None:
    if op.kernel == (1, 1):
        return "it has no pool of one pixel"
    if op.window.dilations != (1, 1):
        # Its average pool has no dilation. Its max pool has, but that is not tested against the reference.
        return "it has no dilated pool"
    return None


@lowering(ops.MaxPool, refusal=_refuse_pool, takes_quantized=same_encoding)
def max_pool(op: ops.MaxPool, subgraph: Subgraph, node: Node) -> None:
    padding = sides(op.window.resolve(node.inputs[0].fixed_shape[1:3], op.kernel))
    geometry = (*padding, *op.kernel, *op.window.strides, *op.window.dilations)
    subgraph.node("max_pooling_2d", *geometry, *op.activation, *node.tensors)


@lowering(ops.AveragePool, refusal=_refuse_pool)
def average_pool(op: ops.AveragePool, subgraph: Subgraph, node: Node) -> None:
    (x,) = node.inputs
    if x.dtype is ElementType.FLOAT16:  # the sum of a window would overflow
        define_in_float32(subgraph, node)
        return
    padding = op.window.resolve(x.fixed_shape[1:3], op.kernel)
    if op.count_padding and op.window.padding != ops.NO_PADDING:
        # XNNPACK never counts its own padding, so the part that counts becomes zeros in the input.
        counted = np.minimum(op.window.padding, padding)
        amounts = Tensor.constant(np.pad(counted.T, [(0, 0), (1, 1)]).ravel())
        x, padding = emit(subgraph, ops.Pad(), x, amounts), (padding - counted).tolist()
    subgraph.node("average_pooling_2d", *sides(padding), *op.kernel, *op.window.strides, *op.activation, x, node.output)


def _refuse_resize(op: ops.Resize, node: Node) -> str | None:
    if op.interpolation is not ops.Interpolation.LINEAR:
        return "it resizes only by linear interpolation"
    return "it takes the scale of a resize only from the sizes" if op.scales else None


@lowering(ops.Resize, refusal=_refuse_resize, takes_quantized=same_encoding)
def resize(op: ops.Resize, subgraph: Subgraph, node: Node) -> None:
    size, flags = node.output.shape[1:3], _SAMPLING_FLAGS[op.sampling]
    subgraph.node("static_resize_bilinear_2d", *size, node.inputs[0], node.output, flags=flags)


@lowering(ops.Softmax)
def softmax(op: ops.Softmax, subgraph: Subgraph, node: Node) -> None:
    (x,) = node.inputs
    if op.axis == x.rank - 1:
        subgraph.node("softmax", x, node.output)
        return
    order = list(range(x.rank))
    order[op.axis], order[-1] = order[-1], order[op.axis]
    swap = ops.Transpose(tuple(order))
    result = emit(subgraph, ops.Softmax(x.rank - 1), emit(subgraph, swap, x))
    emit(subgraph, swap, result, into=node.output)
