"""Weights in the order in which convolution.cl reads them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from inferd.graph import Array
from inferd_opencl.runtime.lowered_graph import padded
from inferd_opencl.runtime.values import divide_up

#: A block is so many output channels, which one work item computes.
BLOCK = 8


@dataclass(frozen=True)
class Tiling:
    """How a layer's weights are cut into tiles, each from one slice of inputs to one block of outputs.

    A block reads the slices that its groups lie in, with zero weights for other groups' channels.
    """

    channels: int
    groups: int
    group_inputs: int

    @property
    def blocks(self) -> int:
        return divide_up(self.channels, BLOCK)

    @property
    def group_outputs(self) -> int:
        return self.channels // self.groups

    @property
    def mixes_groups(self) -> bool:
        """Whether any output's block reads channels of another group."""
        return self.groups > 1 and (self.group_outputs % BLOCK != 0 or self.group_inputs % 4 != 0)

    @cached_property
    def _first_inputs(self) -> Array:
        """The first input channel of each output channel's group."""
        return np.arange(self.channels) // self.group_outputs * self.group_inputs

    @cached_property
    def depth(self) -> int:
        """How many slices each block reads."""
        lasts = np.minimum(np.arange(self.blocks) * BLOCK + BLOCK, self.channels) - 1
        ends = -(-(self._first_inputs[lasts] + self.group_inputs) // 4)
        return int(np.max(ends - self._first_inputs[::BLOCK] // 4))

    @cached_property
    def first_slices(self) -> Array:
        slices = divide_up(self.groups * self.group_inputs, 4)
        return np.asarray(np.minimum(self._first_inputs[::BLOCK] // 4, slices - self.depth))

    def arrange(self, weights: Array) -> Array:
        """Turns [channels, ..., group inputs] into [block][tap][input][channel in the block]."""
        weights = weights.reshape(self.channels, -1, self.group_inputs)
        if self.groups == 1:
            dense = padded(weights, 2)
        else:
            dense = np.zeros((*weights.shape[:2], 4 * self.depth), weights.dtype)
            starts = self._first_inputs - 4 * np.repeat(self.first_slices, BLOCK)[: self.channels]
            np.put_along_axis(dense, starts[:, None, None] + np.arange(self.group_inputs), weights, axis=2)
        return padded(dense, 0, BLOCK).reshape(self.blocks, BLOCK, -1).transpose(0, 2, 1)
