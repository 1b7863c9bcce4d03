"""Fills in a layer's epilogue: the scale, bias, activation and residual that turn its sums into its output.

A quantised layer must give XNNPACK's result bit for bit. Its parameters are therefore derived as XNNPACK derives them
in `microparams-init.c`: with the same operations, in the same order, and in float32.
"""

import math

import numpy as np

from inferd.graph import Array, ElementType, Node, Tensor, ops
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.byte_tables import table_of
from inferd_xnnpack.kernels.fixed_point import in_fixed_point, is_fixed_point
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.lowering.table import scale_of, stored_as
from inferd_xnnpack.lowering.weights import ACTIVATION_TYPES, integer_bias
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.native import native, native_for
from inferd_xnnpack.runtime.stage import Fields
from inferd_xnnpack.runtime.views import View

#: The larger of an addition's two multipliers has this many bits after its leading one.
_MULTIPLIER_BITS = 20


def operand_of(x: Tensor, data: View | None) -> Fields:
    fields: Fields = {"data": data, "stride": data.pixel_stride if data else x.shape[-1]}
    if not x.quantization:
        return fields
    sign_flip = -x.dtype.limits[0]
    return fields | {"is_bytes": True, "sign_flip": sign_flip, "zero_point": int(x.quantization.zero_point) + sign_flip}


def epilogue_of(builder: ProgramBuilder, layer: FusedLayer, algorithm: Algorithm, output: View | None) -> Fields:
    fields = _requantization(layer) if layer.is_quantized else _real_scaling(layer, algorithm) | _activation(layer)
    if layer.scale and not layer.scale.is_constant:
        fields["scale"] = builder.dense(layer.scale)
    if layer.byte_function:
        fields |= _table(builder, layer)
    if layer.addition and layer.residual:
        fields["residual"] = operand_of(layer.residual, builder.with_even_pixels(layer.residual))
        fields["adds_first"] = layer.addition is not layer.nodes[-1]
        fields |= _addition(layer.addition, layer.nodes[-2].output, layer.residual)
    fields["gives_halves"] = layer.gives_halves
    return fields | {"channels": layer.channels, "output": operand_of(layer.output, output)}


def _by_channel(layer: FusedLayer, values: Array | float, dtype: ElementType) -> Array:
    lanes = native_for(layer.real_type).vector_lanes()
    padded = allocate((layer.channels + -layer.channels % lanes,), dtype.numpy)
    with np.errstate(over="ignore"):
        padded[: layer.channels] = values
    return padded


def _real_scaling(layer: FusedLayer, algorithm: Algorithm) -> Fields:
    quantization = layer.weights.quantization
    scale = np.ones(layer.channels, np.float32)
    if quantization and algorithm.integer_bytes:
        scale *= quantization.scale
    if layer.scale and layer.scale.is_constant:
        scale *= layer.scale.value
    bias = next((x.real_value() for x in (*layer.head.inputs[2:], layer.shift) if x), np.zeros(()))
    return {
        "scale": None if np.all(scale == 1) else _by_channel(layer, scale, ElementType.FLOAT32),
        "bias": _by_channel(layer, bias, layer.real_type),
    }


def _activation(layer: FusedLayer) -> Fields:
    low, high = layer.op.activation
    name = "none" if layer.op.activation == ops.UNBOUNDED else "clamp"
    slopes = None
    if layer.activation:
        name, _, slopes = layer.activation
    return {
        "activation": getattr(native(), f"ACTIVATION_{name.upper()}"),
        "low": low,
        "high": high,
        "slopes": None if slopes is None else _by_channel(layer, slopes, layer.real_type),
    }


def _table(builder: ProgramBuilder, layer: FusedLayer) -> Fields:
    """The kernel's index is the lowest byte of the layer's result less its zero point."""
    x = layer.head.output
    y = layer.byte_function[-1].output
    assert x.quantization
    assert y.quantization
    table = np.roll(table_of(layer.byte_function, builder.resources.weights), -int(x.quantization.zero_point))
    sign_flip = -y.dtype.limits[0] if layer.residual else 0
    return {"table": table ^ np.uint8(sign_flip), "table_zero_point": int(y.quantization.zero_point) + sign_flip}


def _requantization(layer: FusedLayer) -> Fields:
    assert layer.weights.quantization
    result = stored_as(layer.head.output, ACTIVATION_TYPES[layer.arithmetic])
    scale = np.float32(scale_of(layer.input)) * layer.weights.quantization.scale / np.float32(scale_of(result))
    low, high = _quantized_bounds(layer.op.activation, result)
    fields: Fields = {
        "scale": _by_channel(layer, scale, ElementType.FLOAT32),
        "bias": _by_channel(layer, integer_bias(layer.head), ElementType.INT32),
        "low": low,
        "high": high,
    }
    if is_fixed_point(layer):
        fields.update(in_fixed_point(layer, float(scale)))
    return fields


def _addition(add: Node, layer_result: Tensor, residual: Tensor) -> Fields:
    assert isinstance(add.op, ops.Binary)
    if not add.output.quantization:
        low, high = add.op.activation
        return {"sum_low": low, "sum_high": high}
    ratios = [float(np.float32(scale_of(x)) / np.float32(scale_of(add.output))) for x in (layer_result, residual)]
    shift = _MULTIPLIER_BITS + 1 - math.frexp(max(ratios))[1]
    low, high = _quantized_bounds(add.op.activation, add.output)
    return {
        "layer_multiplier": round(ratios[0] * 2**shift),
        "residual_multiplier": round(ratios[1] * 2**shift),
        "sum_shift": shift,
        "sum_low": low,
        "sum_high": high,
    }


def _quantized_bounds(bounds: ops.Bounds, result: Tensor) -> list[float]:
    """The nearest values that the tensor can store, less its zero point."""
    assert result.quantization
    zero_point = result.quantization.zero_point.astype(np.float32)
    with np.errstate(over="ignore"):
        stored = np.array(bounds, np.float32) / result.quantization.scale + zero_point
    return [float(bound) for bound in np.rint(stored.clip(*result.dtype.limits)) - zero_point]
