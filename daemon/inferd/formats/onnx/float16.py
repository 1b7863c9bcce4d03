"""Float16 arithmetic, computed in float32 and rounded only where a value must be stored.

ONNX Runtime's CPU provider puts casts around each float16 node and then removes those that meet. Exported models rely
on that: the square in an RMS norm, or a residual sum, passes 65504 on its way to an ordinary result.

Lowerings still see the types that the file declares. Each float16 result has an unrounded float32 tensor behind it,
which later arithmetic reads instead. The rounding is then dead, unless an output, a branch or a loop needs it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from inferd.graph import Array, ElementType, Encoding, Graph, GraphBuilder, Tensor, ops
from inferd.graph.builder import SHAPE_FOLD_LIMIT, Evaluator, scalar
from inferd.graph.ops import BinaryFunction, Comparison, Reduction, UnaryFunction

_HALF = ElementType.FLOAT16
_SINGLE = ElementType.FLOAT32
#: A layer with more weights keeps them in float16. In a smaller one, guarding the range would cost more than it saves.
_MAX_WIDENED_WEIGHTS = 2**16
#: This is half of float16's range, which leaves room for the rounding of partial sums.
_MAX_SCALED_VALUE = 2.0**15
_FACTOR_RANGE = (1e-30, 1e38)


@dataclass
class _Results:
    """What is known about the float16 tensors of one model. The builders of all its bodies add to it."""

    unrounded: dict[Tensor, Tensor] = field(default_factory=dict)
    #: These tensors come from a `Cast`, and have at most been moved since.
    cast: set[Tensor] = field(default_factory=set)


class Float16Builder(GraphBuilder):
    """The builder of an ONNX model, which computes float16 nodes in float32. Other nodes are added as they are."""

    def __init__(self, evaluate: Evaluator | None = None, fold_limit: int = SHAPE_FOLD_LIMIT) -> None:
        super().__init__(evaluate, fold_limit)
        self._results = _Results()
        self._widened: dict[Tensor, Tensor] = {}
        #: Lowerings keep here the weights that they have unpacked, by what they were made of. All bodies share it.
        self.unpacked: dict[Hashable, Tensor] = {}

    @staticmethod
    def of(builder: GraphBuilder) -> "Float16Builder":
        """Returns the builder that an ONNX lowering was given, as this class."""
        assert isinstance(builder, Float16Builder)
        return builder

    def nested(self) -> "Float16Builder":
        inner = self.of(super().nested())
        inner._results = self._results
        inner.unpacked = self.unpacked
        return inner

    def add_node(
        self,
        op: ops.Operation,
        inputs: Sequence[Tensor],
        bodies: Sequence[Graph] = (),
        encodings: Sequence[Encoding] | None = None,
    ) -> tuple[Tensor, ...]:
        # The node as written checks its operands, and gives the declared types.
        declared = super().add_node(op, inputs, bodies, encodings)
        if all(tensor.dtype is not _HALF for tensor in (*inputs, *declared)):
            return declared
        match op:
            case ops.ControlFlow() | ops.Bitcast() | ops.Reinterpret():
                return declared
            case ops.Weighted() if inputs[0].dtype is not _HALF:
                return declared
            case ops.ShapeOf():
                return super().add_node(op, [self.unrounded(inputs[0])])
            case ops.Convert():
                return (self._converted(inputs[0], declared[0].encoding),)
            case ops.Weighted() | ops.Matmul() if _has_large_weights(inputs):
                return (self._converted(self._scaled_layer(op, *inputs), declared[0].encoding),)
        if op.moves_data and not (isinstance(op, ops.ScatterNd) and op.combine):
            self._move_unrounded(op, inputs, declared[0])
            return declared
        results = super().add_node(op, [*map(self._widen, inputs)])
        return tuple(self.convert(result, like.encoding) for result, like in zip(results, declared, strict=True))

    def scalar(self, value: float, dtype: ElementType) -> Tensor:
        return self.convert(scalar(value, _SINGLE), _HALF) if dtype is _HALF else scalar(value, dtype)

    def unrounded(self, x: Tensor) -> Tensor:
        """Returns the float32 tensor behind a float16 result, and any other tensor as it is."""
        return self._results.unrounded.get(x, x)

    def set_unrounded(self, x: Tensor, unrounded: Tensor) -> None:
        self._results.unrounded[x] = unrounded

    def rounded(self, x: Tensor) -> Tensor:
        """Returns the values that a float16 tensor would store, as float32, and any other tensor as it is."""
        return self._convert_as_written(x, Encoding(_SINGLE)) if x.dtype is _HALF else x

    def cast(self, x: Tensor, dtype: ElementType) -> Tensor:
        """Lowers a `Cast`. A cast to float16 and straight back is meant to round, and does."""
        if x.encoding == Encoding(dtype):
            return x
        result = self.convert(self.rounded(x) if x in self._results.cast else x, dtype)
        if dtype is _HALF:
            self._results.cast.add(result)
        return result

    def _convert_as_written(self, x: Tensor, encoding: Encoding) -> Tensor:
        return x if x.encoding == encoding else super().add_node(ops.Convert(), [x], encodings=[encoding])[0]

    def _widen(self, x: Tensor) -> Tensor:
        if x in self._results.unrounded:
            return self._results.unrounded[x]
        if x not in self._widened:
            self._widened[x] = self.rounded(x)
        return self._widened[x]

    def _converted(self, x: Tensor, encoding: Encoding) -> Tensor:
        x = self.unrounded(x)
        if encoding.dtype is not _HALF or x.dtype is _HALF:
            return self._convert_as_written(x, encoding)
        if (weights := self._stored_weights(x)) is not None:
            with np.errstate(over="ignore"):
                return Tensor.constant(weights.astype(np.float16))
        result = self._convert_as_written(x, encoding)
        self.set_unrounded(result, self._convert_as_written(x, Encoding(_SINGLE)))
        return result

    def _stored_weights(self, x: Tensor) -> Array | None:
        """Returns the values of a large constant, also if it is being dequantised."""
        node = self.producer(x)
        if node and isinstance(node.op, ops.Convert) and node.inputs[0].quantization:
            x = node.inputs[0]
        return x.real_value() if x.is_constant and x.value.size > SHAPE_FOLD_LIMIT else None

    def _move_unrounded(self, op: ops.Operation, inputs: Sequence[Tensor], declared: Tensor) -> None:
        """Applies a data movement to the unrounded tensors too.

        A table that is stored in float16 has nothing unrounded, so only what is taken from it is ever widened.
        """
        computed = [x for x in inputs if x in self._results.unrounded]
        if not computed:
            return
        (moved,) = super().add_node(op, [*map(self._widen, inputs)])
        self.set_unrounded(declared, moved)
        if self._results.cast.issuperset(computed):
            self._results.cast.add(declared)

    def _scaled_layer(self, op: ops.Operation, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns the float32 result of a layer that multiplies in float16, so that its weights keep their size.

        Each row of the input is divided by a factor at which no sum can overflow, and the result is multiplied by it.
        An infinity or a NaN reaches only the sums that it is part of.
        """
        assert not isinstance(op, ops.Weighted) or op.activation == ops.UNBOUNDED, "only passes fuse activations"
        x = self._widen(x)
        row_rank = op.row_rank(weights.shape) if isinstance(op, ops.Weighted) else 1
        over_rows = ops.Reduce(Reduction.MAX, tuple(range(x.rank - row_rank, x.rank)), keep_dims=True)
        magnitudes = self.unary(UnaryFunction.ABS, x)
        # In other layers such a value is part of every sum of its row, so any finite factor will do.
        if isinstance(op, ops.Convolution):
            is_finite = self.add(ops.Compare(Comparison.LESS), magnitudes, scalar(np.inf, _SINGLE))
            magnitudes = self.add(ops.Where(), is_finite, magnitudes, scalar(0, _SINGLE))
        peaks = self.add(over_rows, magnitudes)
        per_peak = scalar(_largest_gain(op, weights) / _MAX_SCALED_VALUE, _SINGLE)
        factors = self.add(ops.Binary(BinaryFunction.MULTIPLY, activation=_FACTOR_RANGE), peaks, per_peak)
        scaled = self._convert_as_written(self.binary(BinaryFunction.DIVIDE, x, factors), Encoding(_HALF))
        (product,) = super().add_node(op, [scaled, weights])
        result = self.binary(BinaryFunction.MULTIPLY, self.rounded(product), factors)
        return self.binary(BinaryFunction.ADD, result, self.convert(bias, _SINGLE)) if bias else result


def _has_large_weights(operands: Sequence[Tensor]) -> bool:
    return operands[1].is_constant and operands[1].value.size > _MAX_WIDENED_WEIGHTS


def _largest_gain(op: ops.Operation, weights: Tensor) -> float:
    """Returns how many times larger than the input's peak a sum can be, and at least 1, so that the input fits too."""
    summed_axes = tuple(range(1, weights.rank)) if isinstance(op, ops.Weighted) else (-2,)
    gains = np.abs(weights.real_value()).sum(summed_axes, dtype=np.float32)
    return float(gains[np.isfinite(gains)].max(initial=1))
