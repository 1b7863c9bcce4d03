"""Support vector machines, laid out as libsvm has them."""

from collections.abc import Callable, Sequence

import numpy as np

from inferd.formats.composites.arranging import full
from inferd.formats.composites.control import loop, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.ml.common import (
    DOMAIN,
    constant_like,
    dot_rows,
    feature_rows,
    integer_array,
    matrix,
    pick,
    real_array,
)
from inferd.formats.onnx.operators.ml.scores import (
    Transform,
    best_class,
    both_classes,
    read_classes,
    read_transform,
    transformed,
)
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

# These three are libsvm's. Its iteration stops early, so other values would give other probabilities.
_MIN_PROBABILITY = 1e-7
_COUPLING_TOLERANCE = 0.005
_MAX_SWEEPS = 100

_MAX_FLOAT = float(np.finfo(np.float32).max)


@operator(f"{DOMAIN}.SVMRegressor")
def svm_regressor(node: OnnxNode) -> Expr:
    kernels = _kernels(node, node.integer("n_supports", 0))
    score = _linear_scores(node, kernels, 1)
    if node.integer("one_class", 0):
        score = (score > 0).to(ElementType.FLOAT32) * 2 - 1
    return transformed(score, read_transform(node))


@operator(f"{DOMAIN}.SVMClassifier")
def svm_classifier(node: OnnxNode) -> list[Expr]:
    """Each pair of classes has a score and a vote. The label follows the votes, even where probabilities are given."""
    classes = read_classes(node, "classlabels_ints")
    transform = read_transform(node)
    vectors_per_class = integer_array(node, "vectors_per_class")
    slopes = real_array(node, "prob_a")
    intercepts = real_array(node, "prob_b")
    kernels = _kernels(node, sum(vectors_per_class.tolist()))
    if not vectors_per_class.any():
        scores = _linear_scores(node, kernels, len(classes))
        return [best_class(classes, scores), transformed(scores, transform)]

    fits = len(vectors_per_class) == len(classes) > 1 and vectors_per_class.min() >= 0
    require(fits, f"vectors_per_class does not fit {len(classes)} classes")
    scores = _pair_scores(node, kernels, vectors_per_class)
    votes = _against_each_class((scores > 0).to(ElementType.FLOAT32), len(classes)).reduce(Reduction.SUM, [2])
    label = best_class(classes, votes)
    if slopes.size or intercepts.size:
        require(len(slopes) == len(intercepts) == scores.tensor.shape[1], "prob_a and prob_b do not fit the classes")
        probabilities = (-(scores * Tensor.constant(slopes) + Tensor.constant(intercepts))).apply(UnaryFunction.SIGMOID)
        probabilities = probabilities.add(ops.Clamp((_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))
        return [label, transformed(_couple(_against_each_class(probabilities, len(classes)), len(classes)), transform)]
    if len(classes) == 2:
        return [label, both_classes(scores, transform, is_probability=transform is not Transform.NONE)]
    return [label, transformed(scores, transform)]


def _kernels(node: OnnxNode, vector_count: int) -> Expr:
    """Gives [rows, vectors] in float64, or the features themselves if there are no vectors.

    Distances and scores are both small differences of large sums, which float32 would lose.
    """
    x = feature_rows(node).to(ElementType.FLOAT32).to(ElementType.FLOAT64)
    parameters = node.reals("kernel_params", ()) or [0, 0, 0]
    require(len(parameters) == 3, "kernel_params must be gamma, coef0 and degree")
    gamma, coef0, degree = parameters
    values = real_array(node, "support_vectors").astype(np.float64)
    require(np.isfinite(values).all(), "a support vector is not finite")
    vectors = matrix(values, vector_count, "numbers of support vectors") if vector_count else values
    kinds: dict[str, Callable[[], Expr]] = {
        "LINEAR": lambda: dot_rows(x, vectors),
        "POLY": lambda: (dot_rows(x, vectors) * gamma + coef0) ** degree,
        "SIGMOID": lambda: (dot_rows(x, vectors) * gamma + coef0).apply(UnaryFunction.TANH),
        "RBF": lambda: (_squared_distances(x, vectors) * -gamma).apply(UnaryFunction.EXP),
    }
    kernel = node.one_of("kernel_type", "LINEAR", kinds)
    return kernel() if vector_count else x


def _squared_distances(x: Expr, vectors: Array) -> Expr:
    # An infinite feature must give a large distance, and not the difference of two infinities.
    x = x.add(ops.Clamp((-_MAX_FLOAT, _MAX_FLOAT)))
    centre = vectors.mean(0)
    x = x - constant_like(x, centre)
    vectors = vectors - centre
    lengths = (x * x).reduce(Reduction.SUM, [1], keep_dims=True)
    return dot_rows(x, -2 * vectors) + constant_like(x, (vectors * vectors).sum(1)) + lengths


def _linear_scores(node: OnnxNode, kernels: Expr, count: int) -> Expr:
    """All scores share the first `rho`."""
    rho = node.reals("rho")
    require(rho, "rho is empty")
    coefficients = matrix(real_array(node, "coefficients"), count, "coefficients")
    return (dot_rows(kernels, coefficients) + rho[0]).to(ElementType.FLOAT32)


def _pair_scores(node: OnnxNode, kernels: Expr, vectors_per_class: Array) -> Expr:
    """Gives a column for each pair (0, 1), (0, 2) ... (1, 2) ..., which is positive where the first class wins.

    The vectors are sorted by class, and each has a coefficient against every class but its own.
    """
    builder = node.builder
    class_count = len(vectors_per_class)
    rivals = class_count - 1
    rho = real_array(node, "rho")
    require(len(rho) == class_count * rivals // 2, f"rho does not fit {class_count} classes")
    coefficients = matrix(real_array(node, "coefficients"), rivals, "coefficients")
    require(coefficients.shape[1] == kernels.tensor.shape[1], "the coefficients do not fit the support vectors")
    ends = vectors_per_class.cumsum().tolist()
    first_term, *other_terms = (
        dot_rows(Expr(builder, builder.slice(kernels.tensor, 1, start, end)), coefficients[:, start:end])
        for start, end in zip([0, *ends], ends, strict=False)
    )
    terms = first_term.add(ops.Concat(1), *other_terms)
    first, second = np.triu_indices(class_count, 1)
    scores = pick(terms, 1, first * rivals + second - 1) + pick(terms, 1, second * rivals + first)
    return (scores + constant_like(scores, rho)).to(ElementType.FLOAT32)


def _against_each_class(probabilities: Expr, class_count: int) -> Expr:
    """Spreads each pair's probability that its first class wins over [rows, class, rival]. The diagonal is 0."""
    first, second = np.triu_indices(class_count, 1)
    pairs = np.zeros((class_count, class_count), np.int64)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    is_first = np.triu(np.ones_like(pairs), 1)
    square = pick(probabilities, 1, pairs)
    return square * constant_like(square, is_first) + (1 - square) * constant_like(square, is_first.T)


def _couple(wins: Expr, class_count: int) -> Expr:
    """Computes probabilities of classes from those of pairs, by the second method of Wu, Lin and Weng (2004).

    It minimises `p @ q @ p` one class at a time. Each row stops by itself, so its answer is the same in any batch.
    """
    builder = wins.builder
    identity = constant_like(wins, np.eye(class_count))
    diagonal = (wins * wins).reduce(Reduction.SUM, [1], keep_dims=True)
    q = diagonal * identity - wins * wins.transpose([0, 2, 1])
    q_by_class = q.transpose([1, 0, 2]).tensor

    def dot(left: Expr, right: Expr) -> Expr:
        return (left * right).reduce(Reduction.SUM, [1], keep_dims=True)

    def improve_class(inner: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        p, qp, q_row, unit = (Expr(inner, value) for value in values)
        change = (dot(p, qp) - dot(qp, unit)) / dot(q_row, unit)
        return [((p + change * unit) / (1 + change)).tensor, ((qp + change * q_row) / (1 + change)).tensor]

    def sweep(inner: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        _, sweeps, p = (Expr(inner, value) for value in values)
        qp = (p.unsqueeze(1) * q).reduce(Reduction.SUM, [2])
        is_far = abs(qp - dot(p, qp)) >= _COUPLING_TOLERANCE / class_count
        is_open = is_far.reduce(Reduction.MAX, [1], keep_dims=True)
        improved, _ = scan(inner, [p.tensor, qp.tensor], [q_by_class, identity], improve_class)
        sweeps += 1
        goes_on = is_open.reduce(Reduction.MAX, [0, 1]) & (sweeps < _MAX_SWEEPS)
        return [goes_on.tensor, sweeps.tensor, Expr(inner, improved).where(is_open, p).tensor]

    uniform = full(builder, [builder.size(wins.tensor, 0), class_count], 1 / class_count, ElementType.FLOAT32)
    *_, result = loop(builder, [scalar(True, ElementType.BOOL), scalar(0, ElementType.INT64), uniform], sweep)
    return Expr(builder, result)
