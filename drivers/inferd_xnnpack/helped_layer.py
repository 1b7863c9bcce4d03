"""A layer as a stage of the C helper."""

import math
from collections.abc import Mapping
from typing import Any

from inferd.graph import Tensor, ops
from inferd_xnnpack.blocking import blocking_of_line, choose_blocking
from inferd_xnnpack.epilogue import epilogue_of, operand_of
from inferd_xnnpack.fusion import FusedLayer
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import library
from inferd_xnnpack.matrices import matrix_count, packed_for, signed_zero_points
from inferd_xnnpack.methods import Method
from inferd_xnnpack.stage import Resources, Stage

_LINE_BYTES = 64
_FLOAT_BYTES = 4
_ROW_TERM_BYTES = 8


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple


def _geometry(layer: FusedLayer) -> dict[str, object]:
    """A fully connected layer is a pointwise convolution of one line of pixels."""
    *outer, channels = layer.input.fixed_shape
    if isinstance(layer.op, ops.FullyConnected):
        pixels = math.prod(outer)
        return {"images": 1, "channels": channels, "y": (1, 1, 1, 1, 1, 0), "x": (pixels, pixels, 1, 1, 1, 0)}
    window, kernel = layer.op.window, layer.weights.fixed_shape[1:3]
    before = [pair[0] for pair in window.resolve(outer[1:], kernel)]
    y, x = zip(outer[1:], layer.output.fixed_shape[1:3], kernel, window.strides, window.dilations, before, strict=True)
    return {"images": outer[0], "channels": channels, "y": y, "x": x}


class HelpedLayer(Stage):
    def __init__(self, layer: FusedLayer, method: Method, resources: Resources, by_lines: bool = False) -> None:
        super().__init__()
        self.nodes, self.tensors, self.method = layer.nodes, (*layer.graph.inputs, layer.output), method
        self._input, self._output, self._residual, self._scale = layer.input, layer.output, layer.residual, layer.scale
        self._retained.append(weights := packed_for(method, layer, resources.weights))
        fields = {"input": operand_of(layer.input), "epilogue": epilogue_of(layer, method, self._keep)}
        self.context = c = library().ffi.new("layer*", fields | _geometry(layer))
        c.weights, c.threads = library().pointer(weights), resources.pool.size
        if method is Method.DEPTHWISE:
            self.function, c.thread_bytes = (
                glue().run_depthwise,
                _padded(glue().depthwise_scratch_bytes(c), _LINE_BYTES),
            )
        else:
            self.function = glue().run_dense
            self._lay_out_matrices(layer, method, weights.nbytes, by_lines)
        self.scratch_bytes += c.threads * c.thread_bytes

    def _lay_out_matrices(self, layer: FusedLayer, method: Method, weight_bytes: int, by_lines: bool) -> None:
        c, lanes, matrices, span = self.context, glue().vector_lanes(), matrix_count(method), method.tile or 1
        c.element_bytes, is_integer = method.element_bytes, method.element_bytes < _FLOAT_BYTES
        depth = c.channels * (1 if method.tile else c.y.kernel * c.x.kernel)
        is_in_place = layer.op.row_rank(layer.weights.shape) == 1 and not (is_integer or layer.input.quantization)
        c.tile, c.weights_bytes = method.tile, weight_bytes // matrices
        c.rows = c.images * -(-c.y.output_size // span) * -(-c.x.output_size // span)
        # Whole vectors are written, and a patch's last one may begin at its last element.
        vector = lanes * _FLOAT_BYTES // c.element_bytes
        if is_in_place:
            c.left_stride = depth
        else:
            c.left_stride = _padded(depth, vector) if method.tile else _padded(depth + vector - 1, lanes)
        if method is Method.IM2COL_INT8:
            c.left_stride = _padded(depth + vector - 1 + _ROW_TERM_BYTES, vector)
            c.has_weight_zeros = bool(signed_zero_points(layer.weights).any())
        c.sums_stride = _padded(layer.channels, lanes)
        left, sums = c.left_stride * c.element_bytes, c.sums_stride * _FLOAT_BYTES
        if by_lines:
            c.block_rows, c.shares_blocks = blocking_of_line(c.x.output_size, left + sums)
        else:
            c.block_rows, c.shares_blocks = choose_blocking(c.rows, matrices * (left + sums), weight_bytes, c.threads)
        # An odd number of cache lines, so that the matrices do not compete for the same sets.
        c.left_bytes, c.sums_bytes = (
            _padded(c.block_rows * row, 2 * _LINE_BYTES) + _LINE_BYTES for row in (left, sums)
        )
        if is_in_place:
            c.left_bytes = 0
        block_bytes = matrices * (c.left_bytes + c.sums_bytes)
        c.thread_bytes = _padded(method.tile**2 * sums, _LINE_BYTES) + (0 if c.shares_blocks else block_bytes)
        self.scratch_bytes = block_bytes if c.shares_blocks else 0

    def bind(self, pointers: Mapping[Tensor | Stage, Any]) -> None:
        c = self.context
        c.input.data, c.epilogue.output.data, c.scratch = pointers[self._input], pointers[self._output], pointers[self]
        if self._residual:
            c.epilogue.residual.data = pointers[self._residual]
        if self._scale and not self._scale.is_constant:
            c.epilogue.scale = pointers[self._scale]
