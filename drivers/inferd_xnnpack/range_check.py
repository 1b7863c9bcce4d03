"""A stage of the C helper that ends the run if a tensor holds a value out of range."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferd.graph import ElementType, Tensor
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import library
from inferd_xnnpack.ranges import Range
from inferd_xnnpack.stage import Stage


class RangeCheck(Stage):
    """It computes no node. A NaN is out of every range."""

    def __init__(self, x: Tensor, allowed: Range) -> None:
        super().__init__()
        self.nodes = ()
        self.tensors = () if x.is_constant else (x,)
        self.function = glue().run_range_check
        largest = float(np.finfo(x.dtype.numpy).max)
        bounds = [end if math.isinf(end) else min(max(end, -largest), largest) for end in (allowed.low, allowed.high)]
        low, high = np.array(bounds, x.dtype.numpy).view(f"i{x.dtype.size}").tolist()
        fields = {
            "count": math.prod(x.fixed_shape),
            "is_half": x.dtype is ElementType.FLOAT16,
            "low": low,
            "high": high,
        }
        self.context = library().ffi.new("range_check*", fields)
        if x.is_constant:
            self.context.data = self._keep(x.value)

    def bind(self, pointers: Mapping[Tensor | Stage, Any]) -> None:
        for x in self.tensors:
            self.context.data = pointers[x]
