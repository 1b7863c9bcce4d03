"""Linear models."""

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.ml.common import DOMAIN, constant_like, dot_rows, feature_rows, matrix, real_array
from inferd.formats.onnx.operators.ml.scores import (
    best_class,
    binary_class,
    both_classes,
    read_classes,
    read_transform,
    transformed,
)
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType
from inferd.graph.shapes import require


@operator(f"{DOMAIN}.LinearRegressor")
def linear_regressor(node: OnnxNode) -> Expr:
    scores = _scores(node, node.integer("targets", 1), real_array(node, "intercepts"))
    return transformed(scores, read_transform(node))


@operator(f"{DOMAIN}.LinearClassifier")
def linear_classifier(node: OnnxNode) -> list[Expr]:
    node.integer("multi_class", 0)  # It only says how the model was trained.
    classes = read_classes(node, "classlabels_ints")
    transform = read_transform(node)
    intercepts = real_array(node, "intercepts")
    if len(classes) == 2 and len(intercepts) == 1:
        score = _scores(node, 1, intercepts)
        return [binary_class(classes, score, 0), both_classes(score, transform, is_probability=True)]
    scores = _scores(node, len(classes), intercepts)
    return [best_class(classes, scores), transformed(scores, transform)]


def _scores(node: OnnxNode, count: int, intercepts: Array) -> Expr:
    require(len(intercepts) in (0, count), f"it has {len(intercepts)} intercepts for {count} scores")
    x = feature_rows(node).to(ElementType.FLOAT32)
    products = dot_rows(x, matrix(real_array(node, "coefficients"), count, "coefficients"))
    return products + constant_like(x, intercepts) if len(intercepts) else products
