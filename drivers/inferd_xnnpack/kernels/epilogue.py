"""What our kernels do to a layer's sums, in their terms.

A quantised layer must give XNNPACK's result bit for bit. Its parameters are therefore derived as XNNPACK derives them
in `microparams-init.c`: with the same operations, in the same order, and in float32.
"""

import math

import numpy as np

from inferd.graph import Node, Tensor, ops
from inferd_xnnpack.kernels.algorithms import Method
from inferd_xnnpack.kernels.fixed_point import in_fixed_point, is_fixed_point
from inferd_xnnpack.kernels.fusion import FusedLayer
from inferd_xnnpack.lowering.table import scale_of, stored_as
from inferd_xnnpack.lowering.weights import ACTIVATION_TYPES, integer_bias
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.stage import Fields
from inferd_xnnpack.runtime.views import View

#: The larger of an addition's two multipliers has this many bits after its leading one.
_MULTIPLIER_BITS = 20


def operand_of(x: Tensor, place: View | None) -> Fields:
    if not x.quantization:
        return {"data": place}
    flip = -x.dtype.limits[0]
    return {"data": place, "is_bytes": True, "flip": flip, "zero": int(x.quantization.zero_point) + flip}


def epilogue_of(assembly: Assembly, layer: FusedLayer, method: Method, output: View | None) -> Fields:
    fields = _requantization(layer) if layer.is_quantized else _float_scaling(layer, method)
    if layer.scale and not layer.scale.is_constant:
        fields["scale"] = assembly.dense(layer.scale)
    if layer.residual:
        fields["residual"] = operand_of(layer.residual, assembly.dense(layer.residual))
        fields |= _addition(layer.nodes[-1], layer.head.output, layer.residual)
    return fields | {"channels": layer.channels, "output": operand_of(layer.output, output)}


def _float_scaling(layer: FusedLayer, method: Method) -> Fields:
    quantization = layer.weights.quantization
    scale = np.ones(layer.channels, np.float32)
    if quantization and method.element_bytes < 4:
        scale *= quantization.scale
    if layer.scale and layer.scale.is_constant:
        scale *= layer.scale.value
    bias = next((x.real_value() for x in (*layer.head.inputs[2:], layer.shift) if x), np.zeros(()))
    low, high = layer.op.activation
    return {"scale": scale, "bias": np.full(layer.channels, bias, np.float32), "low": low, "high": high}


def _requantization(layer: FusedLayer) -> Fields:
    assert layer.weights.quantization
    result = stored_as(layer.head.output, ACTIVATION_TYPES[layer.arithmetic])
    scale = np.float32(scale_of(layer.input)) * layer.weights.quantization.scale / np.float32(scale_of(result))
    low, high = _in_steps(layer.op.activation, result)
    fields: Fields = {
        "scale": np.full(layer.channels, scale, np.float32),
        "bias": integer_bias(layer.head),
        "low": low,
        "high": high,
    }
    if is_fixed_point(layer):
        fields.update(in_fixed_point(layer, float(scale)))
    return fields


def _addition(add: Node, own: Tensor, residual: Tensor) -> Fields:
    assert isinstance(add.op, ops.Binary)
    if not add.output.quantization:
        low, high = add.op.activation
        return {"last_low": low, "last_high": high}
    ratios = [float(np.float32(scale_of(x)) / np.float32(scale_of(add.output))) for x in (own, residual)]
    shift = _MULTIPLIER_BITS + 1 - math.frexp(max(ratios))[1]
    low, high = _in_steps(add.op.activation, add.output)
    return {
        "own_multiplier": round(ratios[0] * 2**shift),
        "residual_multiplier": round(ratios[1] * 2**shift),
        "sum_shift": shift,
        "last_low": low,
        "last_high": high,
    }


def _in_steps(bounds: ops.Bounds, result: Tensor) -> list[float]:
    """The nearest steps that the tensor can store, counted from its zero point."""
    assert result.quantization
    zero_point = result.quantization.zero_point.astype(np.float32)
    with np.errstate(over="ignore"):
        stored = np.array(bounds, np.float32) / result.quantization.scale + zero_point
    return [float(step) for step in np.rint(stored.clip(*result.dtype.limits)) - zero_point]
