"""Operators that prepare features: scaling, imputing, selecting and encoding."""

import math

import numpy as np

from inferd.formats.composites.arranging import full, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.ml.common import (
    DOMAIN,
    constant_like,
    integer_array,
    look_up,
    real_array,
    working_type,
)
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require


@operator(f"{DOMAIN}.Scaler")
def scaler(node: OnnxNode) -> Expr:
    x = node.expr(0)
    x = x.to(working_type(x))
    offset = _per_feature(x, real_array(node, "offset"), "offsets")
    scale = _per_feature(x, real_array(node, "scale"), "scales")
    return ((x - offset) * scale).to(ElementType.FLOAT32)


@operator(f"{DOMAIN}.Normalizer")
def normalizer(node: OnnxNode) -> Expr:
    """`MAX` divides by the largest value, and not by the largest magnitude. A row whose norm is 0 stays as it is."""
    x = node.expr(0).to(ElementType.FLOAT32)
    require(x.tensor.rank in (1, 2), f"the input is {x.tensor}, and must have rank 1 or 2")
    norms = {
        "MAX": lambda: x.where(x.equal(x), -math.inf).reduce(Reduction.MAX, [-1], keep_dims=True),
        "L1": lambda: abs(x).reduce(Reduction.SUM, [-1], keep_dims=True),
        "L2": lambda: (x * x).reduce(Reduction.SUM, [-1], keep_dims=True).apply(UnaryFunction.SQRT),
    }
    norm = node.one_of("norm", "MAX", norms)()
    return x / norm.where(norm.not_equal(0), 1)


@operator(f"{DOMAIN}.Imputer")
def imputer(node: OnnxNode) -> Expr:
    x = node.expr(0)
    reals = real_array(node, "imputed_value_floats"), node.real("replaced_value_float", 0)
    integers = integer_array(node, "imputed_value_int64s"), node.integer("replaced_value_int64", 0)
    imputed, replaced = reals if x.tensor.dtype.is_float else integers
    is_present = x.equal(x) if math.isnan(replaced) else x.not_equal(replaced)
    return x.where(is_present, _per_feature(x, imputed, "imputed values"))


@operator(f"{DOMAIN}.Binarizer")
def binarizer(node: OnnxNode) -> Expr:
    x = node.expr(0)
    real = x.to(working_type(x))
    result = (real > node.real("threshold", 0)).to(x.tensor.dtype)
    return result.checked(real.equal(real), "Binarizer: a feature is NaN")


@operator(f"{DOMAIN}.ArrayFeatureExtractor")
def array_feature_extractor(node: OnnxNode) -> Expr:
    """A vector gives one row."""
    x = node.expr(0)
    require(x.tensor.rank, "the input must not be a scalar")
    if x.tensor.rank == 1:
        x = x.unsqueeze(0)
    indices = node.expr(1)
    count = node.builder.product(node.builder.sizes(indices.tensor))
    return x.add(ops.Gather(x.tensor.rank - 1, wrap_negative=False), indices.reshape([count]))


@operator(f"{DOMAIN}.FeatureVectorizer")
def feature_vectorizer(node: OnnxNode) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    builder = node.builder
    widths = node.integers("inputdimensions")
    require(len(widths) == node.input_count, f"it has {len(widths)} widths for {node.input_count} inputs")
    parts = []
    for x, width in zip(node.inputs(), widths, strict=True):
        require(x.rank and width >= 0, f"{x} cannot give {width} features")
        rows, *rest = builder.sizes(x) if x.rank > 1 else [1, builder.size(x, 0)]
        part = builder.reshape(builder.convert(x, ElementType.FLOAT32), [rows, builder.product(rest)])
        lacking = (width - Expr(builder, builder.size(part, 1))).size
        parts.append(builder.reshape(pad_axis(builder, part, 1, 0, lacking), [rows, width]))
    return builder.add(ops.Concat(1), *parts)


@operator(f"{DOMAIN}.OneHotEncoder")
def one_hot_encoder(node: OnnxNode) -> Expr:
    if node.texts("cats_strings", ()):
        raise UnsupportedError("string categories")
    categories = integer_array(node, "cats_int64s")
    require(categories.size, "it has no categories")
    x = node.expr(0)
    # A cast to an integer would turn NaN into the category 0 on Arm.
    whole = x.to(ElementType.FLOAT64).apply(UnaryFunction.TRUNC) if x.tensor.dtype.is_float else x.to(ElementType.INT64)
    matches = whole.unsqueeze(-1).equal(constant_like(whole, categories))
    result = matches.to(ElementType.FLOAT32)
    if node.integer("zeros", 1):
        return result
    is_known = matches.reduce(Reduction.MAX, [-1])
    return result.checked(is_known, "OneHotEncoder: a feature is not one of the model's categories")


@operator(f"{DOMAIN}.LabelEncoder")
def label_encoder(node: OnnxNode) -> Expr:
    """Of equal keys, the first counts. A key that is NaN matches every NaN."""
    x = node.expr(0)
    keys = _encoder_list(node, "keys")
    values = _encoder_list(node, "values")
    require(keys.dtype == x.tensor.dtype.numpy, f"its keys are {keys.dtype}, and the input is {x.tensor}")
    require(len(keys) == len(values) > 0, f"it has {len(keys)} keys and {len(values)} values")
    sorted_keys, firsts = np.unique(keys, return_index=True)
    positions = _last_not_above(sorted_keys, x)
    is_key = look_up(sorted_keys, positions).equal(x)
    result = look_up(values[firsts], positions).where(is_key, _encoder_default(node, values))
    if np.isnan(sorted_keys[-1]):
        return result.where(x.equal(x), Tensor.constant(values[firsts[-1]]))
    return result


def _per_feature(x: Expr, values: Array, name: str) -> Tensor:
    require(x.tensor.rank, "the input must not be a scalar")
    fits = len(values) == 1 or (len(values) and x.tensor.shape[-1] in (None, len(values)))
    require(fits, f"it has {len(values)} {name} for {x.tensor}")
    return constant_like(x, values)


def _encoder_list(node: OnnxNode, side: str) -> Array:
    if node.has(f"{side}_strings") or node.has("classes_strings"):
        raise UnsupportedError("strings")
    if node.has(f"{side}_tensor"):
        return node.tensor(f"{side}_tensor").value.ravel()
    return real_array(node, f"{side}_floats") if node.has(f"{side}_floats") else integer_array(node, f"{side}_int64s")


def _encoder_default(node: OnnxNode, values: Array) -> Tensor:
    """Exporters also write the defaults of the types that the values do not have."""
    node.text("default_string", "")
    real = node.real("default_float", -0.0)
    integer = node.integer("default_int64", -1)
    if not node.has("default_tensor"):
        return Tensor.constant(np.array(real if values.dtype.kind == "f" else integer).astype(values.dtype))
    return node.builder.reshape(node.tensor("default_tensor"), [])


def _last_not_above(sorted_keys: Array, x: Expr) -> Expr:
    """Returns the index of the last key that is not above each element, or 0 where all keys are above.

    It is a binary search, which needs no tensor of elements by keys.
    """
    positions = Expr(x.builder, full(x.builder, x.builder.sizes(x.tensor), 0, ElementType.INT64))
    span = len(sorted_keys)
    while half := span // 2:
        middle = positions + half
        positions = middle.where(look_up(sorted_keys, middle) <= x, positions)
        span -= half
    return positions
