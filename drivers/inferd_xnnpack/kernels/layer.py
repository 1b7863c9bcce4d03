"""Convolutions and fully connected layers as stages of our own kernels, alone or as a chain."""

from collections.abc import Collection

from inferd.graph import Tensor, ops, sizes
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.epilogue import epilogue_of, operand_of
from inferd_xnnpack.kernels.fusion import DepthwiseChain, FusedLayer
from inferd_xnnpack.kernels.matrices import matrix_count, packed_for, signed_zero_points
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.stage import Fields, Stage

_FLOAT_BYTES = 4
_AXIS_FIELDS = ("size", "output_size", "kernel", "stride", "dilation", "pad_before")


def add_layer(builder: ProgramBuilder, layer: FusedLayer, algorithm: Algorithm) -> None:
    fields = _fields(builder, layer, algorithm)
    kernel = "depthwise" if algorithm is Algorithm.DEPTHWISE else "dense"
    builder.add(Stage(kernel, layer.nodes, struct="layer", has_resize=True, algorithm=algorithm).fill(**fields))


def add_chain(builder: ProgramBuilder, chain: DepthwiseChain) -> None:
    """The layers pass single lines of pixels to each other, so the tensors between them are never stored."""
    stage = Stage("depthwise", chain.graph.nodes, struct="layer", has_resize=True, algorithm="by-lines")
    unstored = [layer.output for layer in chain.layers[:-1]]
    if chain.producer:
        stage.fill(producer=stage.struct("layer", _fields(builder, chain.producer, Algorithm.IM2COL, unstored)))
    if chain.consumer:
        stage.fill(consumer=stage.struct("layer", _fields(builder, chain.consumer, Algorithm.IM2COL, unstored)))
    builder.add(stage.fill(**_fields(builder, chain.depthwise, Algorithm.DEPTHWISE, unstored)))


def _fields(
    builder: ProgramBuilder, layer: FusedLayer, algorithm: Algorithm, unstored: Collection[Tensor] = ()
) -> Fields:
    x = layer.input
    y = layer.output
    weights = packed_for(algorithm, layer, builder.resources.weights)
    is_pointwise = layer.op.row_rank(layer.weights.shape) == 1
    return {
        "input": operand_of(x, None if x in unstored else builder.dense(x)),
        "epilogue": epilogue_of(builder, layer, algorithm, None if y in unstored else builder.result(y)),
        "weights": weights,
        "weights_bytes": weights.nbytes // matrix_count(algorithm),
        "tile": algorithm.tile,
        "is_line": algorithm is Algorithm.WINOGRAD_LINE,
        "element_bytes": algorithm.element_bytes,
        "has_weight_zero_points": algorithm is Algorithm.IM2COL_INT8 and bool(signed_zero_points(layer.weights).any()),
        "reads_in_place": is_pointwise and algorithm.element_bytes == _FLOAT_BYTES and not x.quantization,
        **_geometry(builder, layer),
    }


def _geometry(builder: ProgramBuilder, layer: FusedLayer) -> Fields:
    """A fully connected layer is a pointwise convolution of one line of pixels."""
    *outer, _ = builder.shapes.shape(layer.input)
    if isinstance(layer.op, ops.FullyConnected):
        pixels = sizes.product(outer)
        images: object = 1
        axes: list[tuple[object, ...]] = [(1, 1, 1, 1, 1, 0), (pixels, pixels, 1, 1, 1, 0)]
    else:
        window = layer.op.window
        kernel = layer.weights.fixed_shape[1:3]
        before = [pair[0] for pair in builder.shapes.padding(layer.input, window, kernel)]
        output_sizes = builder.shapes.shape(layer.output)[1:3]
        images = outer[0]
        axes = [*zip(outer[1:], output_sizes, kernel, window.strides, window.dilations, before, strict=True)]
    y, x = (dict(zip(_AXIS_FIELDS, axis, strict=True)) for axis in axes)
    channels = layer.weights.fixed_shape[-1] * (layer.op.groups if isinstance(layer.op, ops.Conv) else 1)
    return {"images": images, "channels": channels, "y": y, "x": x}
