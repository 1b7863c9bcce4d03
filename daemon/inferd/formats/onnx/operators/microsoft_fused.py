"""The fused layers and activations that ONNX Runtime's optimisers write."""

from collections.abc import Callable

from inferd.formats.composites.arranging import full, iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.convolutions import conv
from inferd.formats.onnx.operators.named_activations import named_activation
from inferd.formats.onnx.operators.normalizations import layer_norm, layer_statistics, rms_norm
from inferd.formats.onnx.operators.products import gemm, matrix_product, scaled, swapped
from inferd.formats.onnx.quantization import QuantParams
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_EPSILON = 1e-12


def _biased(node: OnnxNode, position: int) -> Expr:
    """Returns the first input, plus the one at that position if it is given."""
    x = node.expr(0)
    bias = node.optional(position)
    return x + bias if bias else x


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(node: OnnxNode) -> Expr:
    return _biased(node, 1).apply(UnaryFunction.GELU)


@operator("com.microsoft.FastGelu")
def fast_gelu(node: OnnxNode) -> Expr:
    return _biased(node, 1).apply(UnaryFunction.GELU_TANH)


@operator("com.microsoft.QuickGelu")
def quick_gelu(node: OnnxNode) -> Expr:
    x = node.expr(0)
    return x * scaled(x, node.real("alpha", 1.702)).apply(UnaryFunction.SIGMOID)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(node: OnnxNode) -> Expr:
    def operand(position: int, letter: str) -> Tensor:
        x = widened(node.builder, node.input(position))
        if node.integer(f"transBatch{letter}", 0):
            x = move_axis(node.builder, x, 0, -2)
        return swapped(node.builder, x, node.integer(f"trans{letter}", 0))

    product = Expr(node.builder, matrix_product(node.builder, operand(0, "A"), operand(1, "B")))
    return scaled(product, node.real("alpha", 1.0)).to(node.input(0).dtype)


@operator("com.microsoft.FusedGemm")
def fused_gemm(node: OnnxNode) -> Expr:
    alpha = iter([node.real("activation_alpha")] if node.has("activation_alpha") else [])
    beta = iter([node.real("activation_beta")] if node.has("activation_beta") else [])
    name = node.text("activation", "")
    return named_activation(name, alpha, beta)(gemm(node)) if name else gemm(node)


@operator("com.microsoft.FusedConv")
def fused_conv(node: OnnxNode) -> Expr:
    result = Expr(node.builder, conv(node))
    term = node.optional(3)
    result = result + term if term else result
    name = node.text("activation", "")
    parameters = iter(node.reals("activation_params", ()))
    return named_activation(name, parameters, parameters)(result) if name else result


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(node: OnnxNode) -> Results:
    total = _biased(node, 4) + node.input(1)
    epsilon = node.real("epsilon", _EPSILON)
    result = layer_norm(total, -1, epsilon, node.input(2), node.optional(3))
    statistics = (
        layer_statistics(total, -1, epsilon) if node.is_output_used(1) or node.is_output_used(2) else (None, None)
    )
    return result, *statistics, total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(node: OnnxNode) -> Results:
    total = _biased(node, 3) + node.input(1)
    result, factor = rms_norm(total, -1, node.real("epsilon", _EPSILON), node.input(2))
    # Nothing is subtracted, so the mean counts as zero.
    mean = (
        full(node.builder, node.builder.sizes(factor.tensor), 0, ElementType.FLOAT32)
        if node.is_output_used(1)
        else None
    )
    return result, mean, factor, total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(node: OnnxNode) -> Results:
    node.integer("mask_index_type", 1)  # it concerns only the inference of shapes
    return _embedded(node, node.input, node.optional(8))


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(node: OnnxNode) -> Results:
    """The scales of the five tables follow the mask, and then their zero points."""

    def table(at: int) -> Tensor:
        return QuantParams(node.builder, node.input(at + 6), node.input(at + 11)).dequantize(node.input(at))

    return _embedded(node, table, None)[:2]


def _embedded(node: OnnxNode, table: Callable[[int], Tensor], positions: Tensor | None) -> list[Expr | Tensor]:
    builder = node.builder
    words = node.input(0)
    mask = node.optional(7)
    require(words.rank == 2, "the ids must have rank 2")

    def rows(position: int, ids: Tensor) -> Expr:
        require(node.input(position).rank == 2, "an embedding must have rank 2")
        return Expr(builder, table(position)).add(ops.Gather(0, wrap_negative=False), ids)

    total = rows(2, words) + rows(3, positions or iota(builder, builder.size(words, 1)).tensor)
    if segments := node.optional(1):
        total += rows(4, segments)
    scale, shift = (builder.convert(table(at), total.tensor.dtype) for at in (5, 6))
    result = layer_norm(total, -1, node.real("epsilon", _EPSILON), scale, shift)
    if not mask:
        return [result, full(builder, [builder.size(words, 0)], 0, ElementType.INT32), total]
    return [result, Expr(builder, mask).equal(1).to(ElementType.INT32).reduce(ops.Reduction.SUM, [1]), total]
