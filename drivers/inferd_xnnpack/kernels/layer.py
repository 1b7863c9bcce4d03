"""Convolutions and fully connected layers as stages of our own kernels, alone or as a chain."""

from collections.abc import Collection, Sequence

from inferd.graph import Node, Tensor, ops, sizes
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.epilogue import epilogue_of, operand_of
from inferd_xnnpack.kernels.fused_layer import DepthwiseChain, FusedLayer
from inferd_xnnpack.kernels.matrices import packed_for, signed_zero_points
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Fields, Stage
from inferd_xnnpack.runtime.views import View

#: A layer reads NCHW images in place if they have at most so many channels, as the first of a network does.
_MAX_PLANES = 4
_ARITHMETIC = {0: "OF_REALS", 1: "OF_INT8", 2: "OF_INT16"}
_AXIS_FIELDS = ("size", "output_size", "kernel", "stride", "dilation", "pad_before")


def add_layer(builder: ProgramBuilder, layer: FusedLayer, algorithm: Algorithm) -> None:
    fields = _fields(builder, layer, algorithm)
    kernel = "depthwise" if algorithm is Algorithm.DEPTHWISE else "dense"
    builder.add(_stage(kernel, layer.nodes, algorithm, layer).fill(**fields))


def add_chain(builder: ProgramBuilder, chain: DepthwiseChain) -> None:
    """The layers pass single lines of pixels to each other, so the tensors between them are never stored."""
    stage = _stage("depthwise", chain.graph.nodes, "by-lines", chain.depthwise)
    unstored = [layer.output for layer in chain.layers if layer.output not in chain.graph.outputs]
    if chain.producer:
        stage.fill(producer=stage.struct("layer", _fields(builder, chain.producer, Algorithm.GEMM, unstored)))
    if chain.consumer:
        stage.fill(consumer=stage.struct("layer", _fields(builder, chain.consumer, Algorithm.GEMM, unstored)))
    stage.fill(**_fields(builder, chain.depthwise, Algorithm.DEPTHWISE, unstored))
    if chain.pool:
        pooled = builder.placed_result(chain.pool.output)
        _, height, width, _ = pooled.shape
        builder.require(sizes.at_least(height, 1))
        stage.fill(epilogue={"output": operand_of(chain.pool.output, pooled)}, pooled_height=height, pooled_width=width)
    builder.add(stage)


def _stage(kernel: str, nodes: Sequence[Node], algorithm: str, layer: FusedLayer) -> Stage:
    return Stage(kernel, nodes, struct="layer", has_resize=True, algorithm=algorithm, real_type=layer.real_type)


def _fields(
    builder: ProgramBuilder, layer: FusedLayer, algorithm: Algorithm, unstored: Collection[Tensor] = ()
) -> Fields:
    x = layer.input
    y = layer.output
    weights = packed_for(algorithm, layer, builder.resources.weights)
    planes = None if x in unstored else _planes(builder, layer, algorithm)
    return {
        "input": {"data": planes} if planes else operand_of(x, None if x in unstored else builder.with_even_pixels(x)),
        "is_planar": bool(planes),
        "largest_input": layer.largest_input,
        "is_gated": bool(layer.gate),
        "gates": layer.gate and builder.dense(layer.gate),
        "epilogue": epilogue_of(builder, layer, algorithm, None if y in unstored else builder.placed_result(y)),
        "weights": weights,
        "weights_bytes": weights.nbytes // algorithm.weight_matrices,
        "tile": algorithm.tile,
        "is_line": algorithm is Algorithm.WINOGRAD_LINE,
        "is_strided": algorithm is Algorithm.WINOGRAD_STRIDED,
        "arithmetic": getattr(native(), _ARITHMETIC[algorithm.integer_bytes]),
        "has_weight_zero_points": algorithm is Algorithm.GEMM_INT8 and bool(signed_zero_points(layer.weights).any()),
        "has_padding": not layer.is_pointwise,
        **_geometry(builder, layer),
    }


def can_read_planes(layer: FusedLayer, algorithm: Algorithm) -> bool:
    """Whether the kernel could interleave NCHW images as it goes."""
    is_direct = algorithm is Algorithm.GEMM and isinstance(layer.op, ops.Conv)
    return is_direct and not (layer.is_quantized or layer.gate) and 1 < layer.weights.fixed_shape[-1] <= _MAX_PLANES


def _planes(builder: ProgramBuilder, layer: FusedLayer, algorithm: Algorithm) -> View | None:
    view = builder.view(layer.input)
    return view if can_read_planes(layer, algorithm) and view.transposed((0, 3, 1, 2)).is_dense else None


def _geometry(builder: ProgramBuilder, layer: FusedLayer) -> Fields:
    """A pointwise layer takes each image as one line of pixels, and a fully connected one has one image."""
    *outer, _ = builder.shapes.shape(layer.input)
    images = outer.pop(0) if isinstance(layer.op, ops.Conv) else 1
    if isinstance(layer.op, ops.FullyConnected) or layer.is_pointwise:
        pixels = sizes.product(outer)
        axes: list[tuple[object, ...]] = [(1, 1, 1, 1, 1, 0), (pixels, pixels, 1, 1, 1, 0)]
    else:
        window = layer.op.window
        kernel = layer.weights.fixed_shape[1:3]
        before = [pair[0] for pair in builder.shapes.padding(layer.input, window, kernel)]
        output_sizes = builder.shapes.shape(layer.output)[1:3]
        axes = [*zip(outer, output_sizes, kernel, window.strides, window.dilations, before, strict=True)]
    y, x = (dict(zip(_AXIS_FIELDS, axis, strict=True)) for axis in axes)
    channels = layer.weights.fixed_shape[-1] * (layer.op.groups if isinstance(layer.op, ops.Conv) else 1)
    return {"images": images, "channels": channels, "y": y, "x": x}
