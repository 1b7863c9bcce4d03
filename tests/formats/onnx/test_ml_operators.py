"""The operators of `ai.onnx.ml` but the trees, in the forms that the common exporters do not write."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from inferd.graph import OperandError
from inferd.graph.errors import ModelError, UnsupportedError
from support.tabular import Loaded, assert_matches, ml_model, ml_node, one_ml_node

NAN, INF = np.nan, np.inf
X = np.array([[1.5, -2, 3], [0, 0, 0], [-1, -2, -4], [7, 2.5, -0.0]], np.float32)
ODD = np.array([[NAN, 1, 2], [INF, -1, 0], [1, 2, NAN]], np.float32)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def reals(count):
    return np.random.default_rng(count).normal(size=count).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int32])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Scaler", {"offset": [0.5, 1.0, 2.0], "scale": [2.0, 0.1, -1.0]}),
        ("Scaler", {"offset": [0.5], "scale": [3.0]}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        *(("FeatureVectorizer", {"inputdimensions": [width]}) for width in (2, 3, 5)),
        ("LinearClassifier", {"coefficients": reals(9), "intercepts": [0.0] * 3, "classlabels_ints": [4, 2, 9]}),
    ],
    ids=str,
)
def test_every_input_type(tmp_path, kind, attributes, dtype):
    x = X.astype(dtype)
    assert_matches(tmp_path, one_ml_node(kind, x, **attributes), x)


@pytest.mark.parametrize(
    ("kind", "x", "attributes"),
    [
        ("Scaler", ODD, {"offset": [0.5], "scale": [3.0]}),
        ("Normalizer", ODD, {"norm": "MAX"}),
        ("Normalizer", ODD, {"norm": "L1"}),
        ("Normalizer", X[0], {"norm": "L2"}),
        ("Imputer", ODD, {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": NAN}),
        ("Imputer", ODD, {"imputed_value_floats": [7.0], "replaced_value_float": 1.0}),
        ("Imputer", X.astype(np.int64), {"imputed_value_int64s": [2**60 + 1], "replaced_value_int64": -2}),
        ("Binarizer", X, {}),
        ("Binarizer", X, {"threshold": 1.5}),
        ("OneHotEncoder", X, {"cats_int64s": [2, -1, 0, 1]}),
        ("OneHotEncoder", np.array([2**60, 2**60 + 1]), {"cats_int64s": [2**60 + 1, 0]}),
        ("LabelEncoder", X, {"keys_floats": [3.0, 0.0, -2.0, 3.0, 7.0], "values_int64s": [1, 2, 3, 4, 5]}),
        ("LabelEncoder", ODD, {"keys_floats": [2.0, NAN], "values_floats": [1.0, 2.0], "default_float": 9.0}),
        ("LabelEncoder", np.arange(-3, 40), {"keys_int64s": range(33, 0, -3), "values_floats": reals(11)}),
        (
            "LabelEncoder",
            X.astype(np.float64),
            {
                "keys_tensor": numpy_helper.from_array(np.array([1.5])),
                "values_tensor": numpy_helper.from_array(np.array([0.1])),
                "default_tensor": numpy_helper.from_array(np.array([0.2])),
            },
        ),
        ("LinearRegressor", X, {"coefficients": reals(3)}),
        ("LinearRegressor", X, {"coefficients": [0.01] * 3, "intercepts": [0.3], "post_transform": "PROBIT"}),
        ("SVMRegressor", X, {"coefficients": reals(3), "rho": [1.0], "kernel_params": [0.0] * 3, "n_supports": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_edges(tmp_path, kind, x, attributes):
    assert_matches(tmp_path, one_ml_node(kind, x, version=4, **attributes), x)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("scores", "classes"), [(1, [5, 9]), (2, [5, 9]), (3, [5, 9, 1])])
def test_linear_classifiers(tmp_path, scores, classes, transform):
    attributes = {"coefficients": reals(3 * scores), "intercepts": [0.0, 0.5, 0.5][:scores]}
    model = one_ml_node("LinearClassifier", X, **attributes, classlabels_ints=classes, post_transform=transform)
    assert_matches(tmp_path, model, X)


def svm(vectors_per_class, **attributes):
    classes, vectors = len(vectors_per_class), sum(vectors_per_class)
    return {
        "classlabels_ints": range(3, 3 + classes),
        "vectors_per_class": vectors_per_class,
        "support_vectors": reals(vectors * 3),
        "coefficients": reals(vectors * (classes - 1)),
        "rho": reals(classes * (classes - 1) // 2),
        "kernel_type": "RBF",
        "kernel_params": [0.2, 0.5, 3.0],
        **attributes,
    }


@pytest.mark.parametrize(
    "attributes",
    [
        *(svm([2, 3], post_transform=transform) for transform in TRANSFORMS),
        *(svm([2, 1, 3], kernel_type=kernel) for kernel in ("LINEAR", "POLY", "SIGMOID")),
        svm([2, 1, 3], post_transform="SOFTMAX"),
        svm([2, 1, 3, 1, 2, 2], prob_a=[-1.5] * 15, prob_b=reals(15)),
        {"classlabels_ints": [1, 2, 3], "coefficients": reals(9), "rho": [0.5], "kernel_params": [0.0] * 3},
    ],
)
def test_support_vector_classifiers(tmp_path, attributes):
    assert_matches(tmp_path, one_ml_node("SVMClassifier", X, **attributes), X)


def test_distances_survive_features_that_are_far_from_zero_or_infinite(tmp_path):
    vectors = (X + 1e6).ravel().tolist()
    x = np.concatenate([X[::-1] + 1e6 + 0.5, ODD])
    attributes = {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 0.0], "coefficients": reals(4), "rho": [0.1]}
    assert_matches(tmp_path, one_ml_node("SVMRegressor", x, n_supports=4, support_vectors=vectors, **attributes), x)


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("Binarizer", {}, "a feature is NaN"),
        ("OneHotEncoder", {"cats_int64s": [0, 1], "zeros": 0}, "not one of the model's categories"),
    ],
)
def test_a_feature_that_the_model_rejects(tmp_path, kind, attributes, message):
    model = Loaded(tmp_path, one_ml_node(kind, X, **attributes))
    model(np.ones((1, 3), np.float32))
    with pytest.raises(OperandError, match=message):
        model(np.array([[1, NAN, 1]], np.float32))


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("Scaler", {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "2 offsets for float32"),
        ("Imputer", {"imputed_value_int64s": [1]}, "0 imputed values"),
        ("LinearRegressor", {"coefficients": reals(4)}, "inner sizes"),
        ("LinearRegressor", {"coefficients": reals(3), "targets": 2}, "3 coefficients do not make 2 rows"),
        ("LinearRegressor", {"coefficients": reals(3), "post_transform": "CUBE"}, "post_transform 'CUBE'"),
        ("LinearClassifier", {"coefficients": reals(3)}, "no classes"),
        ("SVMClassifier", svm([2, 3], rho=[1.0, 2.0]), "rho does not fit"),
        ("SVMClassifier", svm([6, -1]), "vectors_per_class does not fit"),
        ("SVMClassifier", svm([2, 3], prob_a=[1.0]), "prob_a and prob_b"),
        ("LabelEncoder", {"keys_strings": ["a"], "values_floats": [1.0]}, "LabelEncoder with strings"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "string categories"),
        ("CategoryMapper", {}, "operator ai.onnx.ml.CategoryMapper"),
    ],
)
def test_refusals(tmp_path, kind, attributes, message):
    with pytest.raises(ModelError, match=message):
        Loaded(tmp_path, one_ml_node(kind, X, **attributes))


def classifier(label, names, scores="unused"):
    count = len(names)
    attributes = {"coefficients": reals(3 * count), "intercepts": reals(count), "classlabels_strings": names}
    return ml_node("LinearClassifier", ["x"], [label, scores], **attributes)


def test_classifiers_that_are_not_joined_have_their_own_names(tmp_path):
    nodes = [
        classifier("a", ["cat", "dog", "owl"], "scores"),
        classifier("b", ["owl", "bat"]),
        ml_node("ZipMap", ["scores"], ["map"], classlabels_strings=["cat", "dog", "owl"]),
    ]
    ports = assert_matches(tmp_path, ml_model(nodes, X, ["a", "b", "map"]), X).ports
    assert [port.labels for port in ports] == [("cat", "dog", "owl"), ("owl", "bat"), ("cat", "dog", "owl")]


def branch_that_gives(name):
    return helper.make_graph([], "branch", [], [helper.make_empty_tensor_value_info(name)])


@pytest.mark.parametrize(
    "reader",
    [
        helper.make_node("Cast", ["label"], ["y"], to=TensorProto.INT64),
        helper.make_node("Equal", ["label", "label"], ["y"]),
        helper.make_node("Gather", ["numbers", "label"], ["y"]),
        helper.make_node("Concat", ["label", "numbers"], ["y"], axis=0),
        helper.make_node(
            "If", ["yes"], ["y"], then_branch=branch_that_gives("label"), else_branch=branch_that_gives("label")
        ),
    ],
    ids=lambda node: node.op_type,
)
def test_the_index_of_a_name_is_never_taken_for_a_number(tmp_path, reader):
    constants = {"numbers": np.array([5, 6]), "yes": np.True_}
    with pytest.raises(UnsupportedError, match=f"{reader.op_type} with strings"):
        Loaded(tmp_path, ml_model([classifier("label", ["10", "20"]), reader], X, ["y"], constants))
