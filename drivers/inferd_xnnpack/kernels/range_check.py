"""A stage that declines the run if a tensor holds a value out of range."""

import math

import numpy as np

from inferd.graph import ElementType, Tensor, ops
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.stage import Stage


def add_range_check(builder: ProgramBuilder, x: Tensor, allowed: ops.Bounds) -> None:
    """A NaN is out of every range."""
    largest = float(np.finfo(x.dtype.numpy).max)
    bounds = [end if math.isinf(end) else min(max(end, -largest), largest) for end in allowed]
    low, high = np.array(bounds, x.dtype.numpy).view(f"i{x.dtype.size}").tolist()
    stage = Stage("range_check").fill(data=builder.dense(x), count=builder.shapes.count(x))
    builder.add(stage.fill(is_half=x.dtype is ElementType.FLOAT16, low=low, high=high))
