"""Convolutions, matrix products, pools and normalisations. Images are NHWC."""

import enum
from typing import TYPE_CHECKING

import numpy as np

from inferd.graph.ops.base import Activated, Operation, require_float, require_rank, require_same_type, sizes_in
from inferd.graph.ops.window import NO_PADDING, Fit, Pair, Window
from inferd.graph.quantization import Array
from inferd.graph.shapes import (
    Dim,
    Shape,
    broadcast_shapes,
    check_axes,
    compatible,
    min_element_count,
    require,
    same_dim,
)
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Node


class Weighted(Activated, frozen=True, kw_only=True):
    """Takes an input, weights whose first axis is the output's channels, and perhaps a bias for each channel.

    Weights and bias may have any real encoding; the output has the input's real type.
    """

    #: This selects dynamic quantisation: on each run, each row of the input is rounded to 8 bits over its own range.
    quantize_input: bool = False

    def row_rank(self, weights_shape: Shape) -> int:
        """Returns how many trailing axes make a row: a whole image, unless each output reads only one pixel."""
        return len(weights_shape) - 1

    def check_weights(self, x: Tensor, weights: Tensor, bias: Tensor | None, rank: int) -> tuple[int, ...]:
        require_float(x, weights, bias)
        require_rank(weights, rank, "weight tensor")
        require(weights.is_fixed and 0 not in weights.shape, "the weights must have a fixed shape that is not empty")
        require(not bias or compatible(bias.shape, weights.shape[:1]), "the bias must have one value for each channel")
        require(not (self.quantize_input and x.quantization), "the input is quantised already")
        return weights.fixed_shape

    def multiply_adds(self, node: "Node") -> int:
        return min_element_count(node.output.shape) * min_element_count(node.inputs[1].shape[1:])


class Convolution(Weighted, frozen=True):
    """The base of 2-D convolutions. Weights are [output channels, height, width, input channels / groups]."""

    window: Window = Window()
    groups: int = 1

    def check_operands(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> tuple[int, Pair]:
        """Returns the output channels and the kernel's size."""
        require_rank(x, 4, "input")
        channels, height, width, group_channels = self.check_weights(x, weights, bias, 4)
        require(self.groups > 0 and channels % self.groups == 0, f"{channels} channels make no {self.groups} groups")
        same_dim(x.shape[3], group_channels * self.groups, "the channels of input and weights")
        return channels, (height, width)


class Conv(Convolution, frozen=True):
    """A 2-D convolution, which is depthwise if it has a group for each input channel."""

    def row_rank(self, weights_shape: Shape) -> int:
        is_dense = self.groups == 1 and self.window.strides == (1, 1) and self.window.padding == NO_PADDING
        return 1 if is_dense and weights_shape[1:3] == (1, 1) else 3

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        channels, kernel = self.check_operands(x, weights, bias)
        return Tensor(x.real_type, (x.shape[0], *self.window.output_sizes(x.shape[1:3], kernel), channels))


class ConvTranspose(Convolution, frozen=True):
    """A transposed convolution. Each input pixel adds the kernel, times its value, to the output.

    The window's padding is then cropped off.
    """

    #: The output gets this many more rows at the bottom, and columns on the right.
    output_padding: Pair = (0, 0)

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        channels, kernel = self.check_operands(x, weights, bias)
        self.window.check(kernel)
        require(self.window.fit is Fit.FLOOR and min(self.output_padding) >= 0, "the padding must be explicit")
        sizes = (self._output_size(axis, x.shape[axis + 1], kernel[axis]) for axis in (0, 1))
        return Tensor(x.real_type, (x.shape[0], *sizes, channels))

    def _output_size(self, axis: int, size: Dim, kernel: int) -> Dim:
        if size is None:
            return None
        spread = (size - 1) * self.window.strides[axis] + self.window.extent(axis, kernel)
        output = spread + self.output_padding[axis] - sum(self.window.padding[axis])
        require(size > 0 and output > 0, f"a size of {size} leaves no output")
        return output

    def multiply_adds(self, node: "Node") -> int:
        return min_element_count(node.inputs[0].shape[:3]) * min_element_count(node.inputs[1].shape)


class InputGrid(enum.StrEnum):
    """Says which elements of an input share one scale and zero point in dynamic quantisation."""

    ROWS = "rows"
    TENSOR = "tensor"  # all of them, by the formulas of ONNX's DynamicQuantizeLinear
    BLOCKS = "blocks"  # each block of a row; its largest magnitude becomes 127, and its zero point is 0


class FullyConnected(Weighted, frozen=True):
    """A dense layer over the input's last axis. Weights are [output channels, input channels]."""

    #: It counts only with `quantize_input`.
    input_grid: InputGrid = InputGrid.ROWS
    #: This is the length of the blocks, for `InputGrid.BLOCKS`. The last one of a row may be shorter.
    input_block: int = 0

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        require(self.quantize_input or self.input_grid is InputGrid.ROWS, "it has an input_grid, and quantises nothing")
        require((self.input_block > 0) == (self.input_grid is InputGrid.BLOCKS), "only blocks have a length")
        channels, input_channels = self.check_weights(x, weights, bias, 2)
        require(x.rank > 0, "the input must not be a scalar")
        same_dim(x.shape[-1], input_channels, "the channels of input and weights")
        return Tensor(x.real_type, (*x.shape[:-1], channels))


class Matmul(Operation, frozen=True):
    """The matrix product over the last two axes; those before them broadcast."""

    def infer(self, left: Tensor, right: Tensor) -> Tensor:
        require_same_type(left, right)
        require(min(left.rank, right.rank) >= 2, "operands must have rank 2 or more")
        same_dim(left.shape[-1], right.shape[-2], "the inner sizes")
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return Tensor(left.real_type, (*batch, left.shape[-2], right.shape[-1]))

    def multiply_adds(self, node: "Node") -> int:
        return min_element_count((*node.output.shape, node.inputs[0].shape[-1]))


class Pool(Activated, frozen=True):
    """The base of 2-D pools."""

    kernel: Pair
    window: Window = Window()

    def infer(self, x: Tensor) -> Tensor:
        require_float(x)
        require_rank(x, 4, "input")
        sizes = self.window.output_sizes(x.shape[1:3], self.kernel)
        for axis in (0, 1):
            extent = self.window.extent(axis, self.kernel[axis])
            has_pixels = x.shape[axis + 1] != 0 and max(self.window.padding[axis]) < extent
            require(has_pixels, "a window would hold nothing but padding")
        return Tensor(x.real_type, (x.shape[0], *sizes, x.shape[3]))

    def work(self, node: "Node") -> int:
        return min_element_count((*node.output.shape, *self.kernel))


class MaxPool(Pool, frozen=True):
    """Takes the maximum of each window. Padding is never the maximum."""


class AveragePool(Pool, frozen=True):
    """Takes the mean of each window."""

    #: If this is set, the window's explicit padding counts as zeros. Padding that its fit adds never counts.
    count_padding: bool = False


class Sampling(enum.StrEnum):
    """Where in the input an output index `i` lies, for a scale `s`."""

    HALF_PIXEL = "half_pixel"  # (i + 0.5) / s - 0.5
    ASYMMETRIC = "asymmetric"  # i / s
    ALIGN_CORNERS = "align_corners"  # the first and the last pixels coincide


class Interpolation(enum.StrEnum):
    """How `Resize` computes a value that lies between pixels."""

    LINEAR = "linear"
    FLOOR = "floor"  # the pixel at or before the position


class Resize(Operation, frozen=True):
    """Resizes images to a height and a width.

    Linear interpolation leaves an axis alone if its size stays the same, whatever its scale.
    """

    shape_operands = (1,)
    element_cost = 4

    interpolation: Interpolation
    sampling: Sampling
    #: These are the scales of the two axes, if they are not the output's sizes over the input's.
    scales: tuple[float, float] | None = None

    def positions(self, axis: int, source: int, target: int) -> Array:
        """Returns where each output pixel lies in the input, along the height (0) or the width (1)."""
        # The makers' runtimes compute this in float32, and the last bit can decide which pixel is taken.
        index = np.arange(target, dtype=np.float32)
        if self.sampling is Sampling.ALIGN_CORNERS:
            positions = index * np.float32((source - 1) / max(target - 1, 1))
        else:
            offset = 0.5 if self.sampling is Sampling.HALF_PIXEL else 0
            inverse_scale = 1 / self.scales[axis] if self.scales else source / target
            positions = (index + offset) * np.float32(inverse_scale) - offset
        return np.asarray(np.clip(positions, 0, source - 1))

    def infer(self, x: Tensor, size: Tensor) -> Tensor:
        require_float(x)
        require_rank(x, 4, "input")
        sizes = sizes_in(size, "size", 2)
        require(0 not in (*sizes, *x.shape[1:3]), "an image must not be empty")
        require(self.scales is None or min(self.scales) > 0, "scales must be positive")
        return Tensor(x.real_type, (x.shape[0], *sizes, x.shape[3]))


class EmptyRows(enum.StrEnum):
    """Which rows of a softmax count as empty. The tests agree wherever the scores are finite before they are masked."""

    BY_SCORES = "by_scores"  # all of its masked scores are minus infinity
    BY_MASK = "by_mask"  # all of its mask is minus infinity
    BY_RESULT = "by_result"  # its result would be NaN


class Softmax(Operation, frozen=True):
    """Softmax along `axis`. A mask is added to the scores first, and both broadcast. With one, the axis is the last."""

    element_cost = 10

    axis: int
    #: If this is set, a row that is all masked gives zeros and not NaN.
    zero_empty_rows: bool = False
    empty_rows: EmptyRows = EmptyRows.BY_SCORES
    #: If this is set, the mask replaces each score where it is not 0, instead of being added. There it is -1 or less.
    mask_replaces: bool = False

    def infer(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        require_float(x)
        if mask is None:
            require(not self.mask_replaces and self.empty_rows is not EmptyRows.BY_MASK, "it lacks its mask")
            check_axes([self.axis], x.rank)
            return Tensor(x.real_type, x.shape)
        require_same_type(x, mask)
        shape = broadcast_shapes(x.shape, mask.shape)
        require(self.axis == len(shape) - 1 >= 0, "with a mask, its axis must be the last one")
        return Tensor(x.real_type, shape)


class LogSoftmax(Operation, frozen=True):
    """The logarithm of softmax. It is accurate also where a probability would underflow, or would round to 1."""

    element_cost = 10

    axis: int

    def infer(self, x: Tensor) -> Tensor:
        return Softmax(self.axis).infer(x)


class Attention(Operation, frozen=True):
    """`softmax(scale * queries @ keys.T + mask) @ values` over the last two axes; those before them broadcast.

    The scores are never held in half precision, where they could overflow.
    """

    scale: float = 1.0
    #: These three are as for `Softmax`.
    zero_empty_rows: bool = False
    empty_rows: EmptyRows = EmptyRows.BY_SCORES
    mask_replaces: bool = False
    #: So many neighbouring heads share their keys and values. The heads are the third axis from the end.
    group_size: int = 1

    def softmax(self, axis: int) -> Softmax:
        """Returns the softmax that turns its scaled scores and its mask into probabilities."""
        return Softmax(axis, self.zero_empty_rows, self.empty_rows, self.mask_replaces)

    def infer(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        require_float(queries)
        require_same_type(queries, mask or queries)
        return Matmul().infer(self.scores(queries, keys, mask), self._for_each_head(values))

    def _for_each_head(self, x: Tensor) -> Tensor:
        if self.group_size == 1:
            return x
        require(self.group_size > 1 and x.rank > 2 and x.shape[-3], "shared heads need an axis of fixed size")
        return x.with_shape((*x.shape[:-3], (x.shape[-3] or 0) * self.group_size, *x.shape[-2:]))

    def scores(self, queries: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
        keys = self._for_each_head(keys)
        scores = Matmul().infer(queries, keys.with_shape((*keys.shape[:-2], *keys.shape[:-3:-1])))
        return scores.with_shape(broadcast_shapes(scores.shape, mask.shape)) if mask else scores

    def multiply_adds(self, node: "Node") -> int:
        queries, keys, values = node.inputs[:3]
        first = min_element_count((*self.scores(queries, keys).shape, queries.shape[-1]))
        return first + min_element_count((*node.output.shape, values.shape[-2]))


class LayerNorm(Operation, frozen=True):
    """Normalises to zero mean and unit variance over the axes from `axis` on, then applies a scale and a shift."""

    element_cost = 8

    axis: int
    epsilon: float

    def infer(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        require_float(x, scale, shift)
        check_axes([self.axis], x.rank)
        shape = broadcast_shapes(x.shape, scale.shape, shift.shape)
        require(compatible(shape, x.shape), "the scale and the shift must fit the input")
        return Tensor(x.real_type, shape)
