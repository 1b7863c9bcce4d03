"""Linear models."""

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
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
def linear_regressor(call: Call) -> Expr:
    scores = _scores(call, call.integer("targets", 1), real_array(call, "intercepts"))
    return transformed(scores, read_transform(call))


@operator(f"{DOMAIN}.LinearClassifier")
def linear_classifier(call: Call) -> list[Expr]:
    call.integer("multi_class", 0)  # It only says how the model was trained.
    classes = read_classes(call, "classlabels_ints")
    transform = read_transform(call)
    intercepts = real_array(call, "intercepts")
    if len(classes) == 2 and len(intercepts) == 1:
        score = _scores(call, 1, intercepts)
        return [binary_class(classes, score, 0), both_classes(score, transform, is_probability=True)]
    scores = _scores(call, len(classes), intercepts)
    return [best_class(classes, scores), transformed(scores, transform)]


def _scores(call: Call, count: int, intercepts: Array) -> Expr:
    require(len(intercepts) in (0, count), f"it has {len(intercepts)} intercepts for {count} scores")
    x = feature_rows(call).to(ElementType.FLOAT32)
    products = dot_rows(x, matrix(real_array(call, "coefficients"), count, "coefficients"))
    return products + constant_like(x, intercepts) if len(intercepts) else products
