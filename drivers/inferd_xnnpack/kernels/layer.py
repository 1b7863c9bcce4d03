"""Convolutions and fully connected layers as stages of our own kernels, alone or as a chain."""

from collections.abc import Collection

from inferd.graph import Tensor, ops, sizes
from inferd_xnnpack.kernels.algorithms import Method
from inferd_xnnpack.kernels.epilogue import epilogue_of, operand_of
from inferd_xnnpack.kernels.fusion import Chain, FusedLayer
from inferd_xnnpack.kernels.matrices import matrix_count, packed_for, signed_zero_points
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.stage import Fields, Stage

_FLOAT_BYTES = 4
_AXIS_FIELDS = ("size", "output_size", "kernel", "stride", "dilation", "before")


def add_layer(assembly: Assembly, layer: FusedLayer, method: Method) -> None:
    fields = _fields(assembly, layer, method)
    kernel = "depthwise" if method is Method.DEPTHWISE else "dense"
    assembly.add(Stage(kernel, layer.nodes, struct="layer", has_resize=True, method=method).fill(**fields))


def add_chain(assembly: Assembly, chain: Chain) -> None:
    """The layers pass single lines to each other, so the tensors between them are never stored."""
    stage = Stage("depthwise", chain.graph.nodes, struct="layer", has_resize=True, method="by-lines")
    unstored = [layer.output for layer in chain.layers[:-1]]
    before, after = (
        layer and stage.struct("layer", _fields(assembly, layer, Method.IM2COL, unstored))
        for layer in (chain.before, chain.after)
    )
    assembly.add(
        stage.fill(before=before, after=after, **_fields(assembly, chain.depthwise, Method.DEPTHWISE, unstored))
    )


def _fields(assembly: Assembly, layer: FusedLayer, method: Method, unstored: Collection[Tensor] = ()) -> Fields:
    x = layer.input
    y = layer.output
    weights = packed_for(method, layer, assembly.resources.weights)
    is_pointwise = layer.op.row_rank(layer.weights.shape) == 1
    return {
        "input": operand_of(x, None if x in unstored else assembly.dense(x)),
        "epilogue": epilogue_of(assembly, layer, method, None if y in unstored else assembly.result(y)),
        "weights": weights,
        "weights_bytes": weights.nbytes // matrix_count(method),
        "tile": method.tile,
        "is_line": method is Method.WINOGRAD_LINE,
        "element_bytes": method.element_bytes,
        "has_weight_zeros": method is Method.IM2COL_INT8 and bool(signed_zero_points(layer.weights).any()),
        "reads_in_place": is_pointwise and method.element_bytes == _FLOAT_BYTES and not x.quantization,
        **_geometry(assembly, layer),
    }


def _geometry(assembly: Assembly, layer: FusedLayer) -> Fields:
    """A fully connected layer is a pointwise convolution of one line of pixels."""
    *outer, _ = assembly.shapes.shape(layer.input)
    if isinstance(layer.op, ops.FullyConnected):
        pixels = sizes.product(outer)
        images: object = 1
        axes: list[tuple[object, ...]] = [(1, 1, 1, 1, 1, 0), (pixels, pixels, 1, 1, 1, 0)]
    else:
        window = layer.op.window
        kernel = layer.weights.fixed_shape[1:3]
        before = [pair[0] for pair in assembly.shapes.padding(layer.input, window, kernel)]
        made = assembly.shapes.shape(layer.output)[1:3]
        images = outer[0]
        axes = [*zip(outer[1:], made, kernel, window.strides, window.dilations, before, strict=True)]
    y, x = (dict(zip(_AXIS_FIELDS, axis, strict=True)) for axis in axes)
    channels = layer.weights.fixed_shape[-1] * (layer.op.groups if isinstance(layer.op, ops.Conv) else 1)
    return {"images": images, "channels": channels, "y": y, "x": x}
