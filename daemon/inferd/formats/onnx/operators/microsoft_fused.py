"""The fused layers and activations that ONNX Runtime's optimisers write."""

from collections.abc import Callable

from inferd.formats.composites.arranging import full, iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import Grid
from inferd.formats.onnx.operators.convolutions import conv
from inferd.formats.onnx.operators.named_activations import named_activation
from inferd.formats.onnx.operators.normalizations import layer_norm, layer_statistics, rms_norm
from inferd.formats.onnx.operators.products import gemm, matrix_product, scaled, swapped
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_EPSILON = 1e-12


def _biased(call: Call, position: int) -> Expr:
    """Returns the first input, plus the one at that position if it is given."""
    x = call.expr(0)
    bias = call.optional(position)
    return x + bias if bias else x


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(call: Call) -> Expr:
    return _biased(call, 1).apply(UnaryFunction.GELU)


@operator("com.microsoft.FastGelu")
def fast_gelu(call: Call) -> Expr:
    return _biased(call, 1).apply(UnaryFunction.GELU_TANH)


@operator("com.microsoft.QuickGelu")
def quick_gelu(call: Call) -> Expr:
    x = call.expr(0)
    return x * scaled(x, call.real("alpha", 1.702)).apply(UnaryFunction.SIGMOID)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(call: Call) -> Expr:
    def operand(position: int, letter: str) -> Tensor:
        x = widened(call.builder, call.input(position))
        if call.integer(f"transBatch{letter}", 0):
            x = move_axis(call.builder, x, 0, -2)
        return swapped(call.builder, x, call.integer(f"trans{letter}", 0))

    product = Expr(call.builder, matrix_product(call.builder, operand(0, "A"), operand(1, "B")))
    return scaled(product, call.real("alpha", 1.0)).to(call.input(0).dtype)


@operator("com.microsoft.FusedGemm")
def fused_gemm(call: Call) -> Expr:
    alpha = iter([call.real("activation_alpha")] if call.has("activation_alpha") else [])
    beta = iter([call.real("activation_beta")] if call.has("activation_beta") else [])
    name = call.text("activation", "")
    return named_activation(name, alpha, beta)(gemm(call)) if name else gemm(call)


@operator("com.microsoft.FusedConv")
def fused_conv(call: Call) -> Expr:
    result = Expr(call.builder, conv(call))
    term = call.optional(3)
    result = result + term if term else result
    name = call.text("activation", "")
    parameters = iter(call.reals("activation_params", ()))
    return named_activation(name, parameters, parameters)(result) if name else result


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(call: Call) -> Results:
    total = _biased(call, 4) + call.input(1)
    epsilon = call.real("epsilon", _EPSILON)
    result = layer_norm(total, -1, epsilon, call.input(2), call.optional(3))
    statistics = layer_statistics(total, -1, epsilon) if call.wants(1) or call.wants(2) else (None, None)
    return result, *statistics, total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(call: Call) -> Results:
    total = _biased(call, 3) + call.input(1)
    result, factor = rms_norm(total, -1, call.real("epsilon", _EPSILON), call.input(2))
    # Nothing is subtracted, so the mean counts as zero.
    mean = full(call.builder, call.builder.sizes(factor.tensor), 0, ElementType.FLOAT32) if call.wants(1) else None
    return result, mean, factor, total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(call: Call) -> Results:
    call.integer("mask_index_type", 1)  # it concerns only the inference of shapes
    return _embedded(call, call.input, call.optional(8))


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(call: Call) -> Results:
    """The scales of the five tables follow the mask, and then their zero points."""

    def table(at: int) -> Tensor:
        return Grid(call.builder, call.input(at + 6), call.input(at + 11)).read(call.input(at))

    return _embedded(call, table, None)[:2]


def _embedded(call: Call, table: Callable[[int], Tensor], positions: Tensor | None) -> list[Expr | Tensor]:
    builder = call.builder
    words = call.input(0)
    mask = call.optional(7)
    require(words.rank == 2, "the ids must have rank 2")

    def rows(position: int, ids: Tensor) -> Expr:
        require(call.input(position).rank == 2, "an embedding must have rank 2")
        return Expr(builder, table(position)).add(ops.Gather(0, wrap_negative=False), ids)

    total = rows(2, words) + rows(3, positions or iota(builder, builder.size(words, 1)).tensor)
    if segments := call.optional(1):
        total += rows(4, segments)
    scale, shift = (builder.convert(table(at), total.tensor.dtype) for at in (5, 6))
    result = layer_norm(total, -1, call.real("epsilon", _EPSILON), scale, shift)
    if not mask:
        return [result, full(builder, [builder.size(words, 0)], 0, ElementType.INT32), total]
    return [result, Expr(builder, mask).equal(1).to(ElementType.INT32).reduce(ops.Reduction.SUM, [1]), total]
