"""What the C helper does to a layer's sums, in its terms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from inferd.graph import Array, Tensor, ops
from inferd_xnnpack.fusion import FusedLayer
from inferd_xnnpack.lowering import scale_of
from inferd_xnnpack.methods import Method


def operand_of(x: Tensor) -> dict[str, object]:
    if not x.quantization:
        return {}
    flip = -x.dtype.limits[0]
    return {"is_bytes": True, "flip": flip, "zero": int(x.quantization.zero_point) + flip}


def epilogue_of(layer: FusedLayer, method: Method, keep: Callable[[Array], Any]) -> dict[str, object]:
    """Sums count steps of the input, and results count steps of their own grid. A variable scale is bound later."""
    own, grid = layer.head.output, layer.weights.quantization
    scale = np.float64(scale_of(layer.input)) * (grid.scale if grid and method.element_bytes < 4 else 1)
    if layer.scale and layer.scale.is_constant:
        scale = scale * layer.scale.value
    bias = next((x.real_value() for x in (*layer.head.inputs[2:], layer.shift) if x), np.zeros(()))
    low, high = _in_steps(layer.op.activation, own)
    fields = {"channels": layer.channels, "low": low, "high": high, "output": operand_of(layer.output)}
    with np.errstate(over="ignore"):
        for name, real in (("scale", scale), ("bias", bias)):
            fields[name] = keep(np.full(layer.channels, real.astype(np.float64) / scale_of(own), np.float32))
    if layer.residual:
        add = layer.nodes[-1].op
        assert isinstance(add, ops.Binary)
        fields["last_low"], fields["last_high"] = _in_steps(add.activation, layer.output)
        fields["own_factor"], fields["residual_factor"] = (
            scale_of(x) / scale_of(layer.output) for x in (own, layer.residual)
        )
        fields |= {"residual": operand_of(layer.residual), "rounds_first": bool(own.quantization)}
    return fields


def _in_steps(bounds: ops.Bounds, result: Tensor) -> ops.Bounds:
    zero_point = int(result.quantization.zero_point) if result.quantization else 0
    lowest, highest = result.dtype.limits if result.quantization else (-math.inf, math.inf)
    low, high = (min(max(bound / scale_of(result), lowest - zero_point), highest - zero_point) for bound in bounds)
    return low, high
