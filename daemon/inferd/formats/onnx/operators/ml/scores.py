"""Turns a model's raw scores into its outputs: transformed scores, and labels."""

import enum
import math

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.ml.common import DOMAIN, integer_array, look_up
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

#: `SOFTMAX_ZERO` takes a score that is no larger than this for zero.
_NEARLY_ZERO = 1e-7
#: The constant in Winitzki's approximation of the inverse error function.
_WINITZKI = 0.147


class Transform(enum.IntEnum):
    """The values of `post_transform`, with the numbers that `TreeEnsemble` gives them."""

    NONE = 0
    SOFTMAX = 1
    LOGISTIC = 2
    SOFTMAX_ZERO = 3
    PROBIT = 4


@operator(f"{DOMAIN}.ZipMap")
def zip_map(node: OnnxNode) -> Expr:
    """Gives the scores as the tensor that they are. `inferd.formats.onnx.class_labels` names its columns."""
    scores = node.expr(0)
    count = len(node.integers("classlabels_int64s", ())) + len(node.texts("classlabels_strings", ()))
    require(scores.tensor.rank, "the input must not be a scalar")
    # A classifier with several targets has a third axis, and its exporter lists the classes of only one.
    fits = scores.tensor.rank > 2 or scores.tensor.shape[-1] in (count, None)
    require(fits, f"it has {count} classes for the scores {scores.tensor}")
    return scores


def read_transform(node: OnnxNode) -> Transform:
    return node.one_of("post_transform", "NONE", Transform.__members__)


def read_classes(node: OnnxNode, name: str) -> Array:
    """Names of classes have become indices by now, wherever they can: see `inferd.formats.onnx.class_labels`."""
    if node.texts("classlabels_strings", ()):
        raise UnsupportedError("string classes inside a subgraph or a function")
    classes = integer_array(node, name)
    require(classes.size, "it has no classes")
    return classes


def transformed(scores: Expr, transform: Transform) -> Expr:
    """A softmax leaves a single column as it is, instead of making it 1."""
    if transform is Transform.LOGISTIC:
        return scores.apply(UnaryFunction.SIGMOID)
    if transform is Transform.PROBIT:
        return _probit(scores)
    if transform is Transform.NONE or scores.tensor.shape[1] == 1:
        return scores
    if transform is Transform.SOFTMAX:
        return scores.add(ops.Softmax(1))
    powers = (scores - scores.reduce(Reduction.MAX, [1], keep_dims=True)).apply(UnaryFunction.EXP)
    powers = powers.where(~(abs(scores) <= _NEARLY_ZERO), 0)
    return powers / powers.reduce(Reduction.SUM, [1], keep_dims=True)


def both_classes(score: Expr, transform: Transform, is_probability: bool) -> Expr:
    """Returns both columns of a binary classifier that computes only the second, as a probability or as a margin."""
    other = 1 - score if is_probability and transform is not Transform.LOGISTIC else -score
    pair = other.add(ops.Concat(1), score)
    return pair if transform in (Transform.SOFTMAX, Transform.SOFTMAX_ZERO) else transformed(pair, transform)


def best_class(classes: Array, scores: Expr) -> Expr:
    """Of equal scores, the first wins."""
    return look_up(classes, scores.add(ops.ArgReduce(Reduction.MAX, 1)))


def binary_class(classes: Array, score: Expr, threshold: float) -> Expr:
    """Returns the second class where the score, of [rows, 1], is above the threshold."""
    return look_up(classes, (score > threshold).to(ElementType.INT64).reshape([-1]))


def _probit(probability: Expr) -> Expr:
    """Computes the probit by the approximation that ONNX Runtime and ONNX's reference both use."""
    centred = probability * 2 - 1
    log = ((1 - centred) * (1 + centred)).apply(UnaryFunction.LOG)
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    root = (middle * middle - log / _WINITZKI).apply(UnaryFunction.SQRT)
    return centred.apply(UnaryFunction.SIGN) * (abs(root - middle) * 2).apply(UnaryFunction.SQRT)
