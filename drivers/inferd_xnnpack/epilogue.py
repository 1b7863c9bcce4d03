"""What the C helper does to a layer's sums, in its terms.

A quantised layer must give XNNPACK's result bit for bit. Its parameters are therefore derived as XNNPACK derives them
in `microparams-init.c`: with the same operations, in the same order, and in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from inferd.graph import Array, Node, Tensor, ops
from inferd_xnnpack.fixed_point import in_fixed_point, is_fixed_point
from inferd_xnnpack.fusion import FusedLayer
from inferd_xnnpack.lowering import scale_of, stored_as
from inferd_xnnpack.methods import Method
from inferd_xnnpack.weights import ACTIVATION_TYPES, integer_bias

#: Values for the fields of a C struct, by name.
Fields = dict[str, object]
#: Gives a pointer to an array, and keeps the array alive.
_Keep = Callable[[Array], Any]

#: The larger of an addition's two multipliers has this many bits after its leading one.
_MULTIPLIER_BITS = 20


def operand_of(x: Tensor) -> Fields:
    if not x.quantization:
        return {}
    flip = -x.dtype.limits[0]
    return {"is_bytes": True, "flip": flip, "zero": int(x.quantization.zero_point) + flip}


def epilogue_of(layer: FusedLayer, method: Method, keep: _Keep) -> Fields:
    """A scale that is known only at run time is bound later."""
    fields = _requantization(layer, keep) if layer.is_quantized else _float_scaling(layer, method, keep)
    if layer.residual:
        fields |= _addition(layer.nodes[-1], layer.head.output, layer.residual)
    return fields | {"channels": layer.channels, "output": operand_of(layer.output)}


def _float_scaling(layer: FusedLayer, method: Method, keep: _Keep) -> Fields:
    quantization = layer.weights.quantization
    scale = np.ones(layer.channels, np.float32)
    if quantization and method.element_bytes < 4:
        scale *= quantization.scale
    if layer.scale and layer.scale.is_constant:
        scale *= layer.scale.value
    bias = next((x.real_value() for x in (*layer.head.inputs[2:], layer.shift) if x), np.zeros(()))
    low, high = layer.op.activation
    return {"scale": keep(scale), "bias": keep(np.full(layer.channels, bias, np.float32)), "low": low, "high": high}


def _requantization(layer: FusedLayer, keep: _Keep) -> Fields:
    assert layer.weights.quantization
    result = stored_as(layer.head.output, ACTIVATION_TYPES[layer.arithmetic])
    scale = np.float32(scale_of(layer.input)) * layer.weights.quantization.scale / np.float32(scale_of(result))
    low, high = _in_steps(layer.op.activation, result)
    fields: Fields = {
        "scale": keep(np.full(layer.channels, scale, np.float32)),
        "bias": keep(integer_bias(layer.head)),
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
        "residual": operand_of(residual),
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
