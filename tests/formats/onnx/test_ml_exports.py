"""What scikit-learn, XGBoost and LightGBM really export, against ONNX Runtime."""

from functools import partial

import numpy as np
import onnxmltools
import pandas as pd
import pytest
import tritonclient.http as triton
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRegressor

from inferd.graph.errors import ModelError, UnsupportedError
from support.daemon import put, serving
from support.onnx_graphs import onnx_runtime
from support.tabular import Loaded, assert_equal, assert_matches

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning", "ignore:Option zipmap is ignored"
)

RANDOM = np.random.default_rng(0)
TRAINED_ROWS = 120
#: The last column is a category. Models are asked about the rows that they were trained on, and about others.
X = np.column_stack([RANDOM.normal(0, 3, (180, 4)), RANDOM.integers(0, 6, 180)]).astype(np.float32)
WITH_GAPS = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)
SIGNAL = (X[:, 0] - X[:, 1] + X[:, 4] % 2 * 4 + RANDOM.normal(size=len(X)))[:TRAINED_ROWS]
TARGETS = {
    "binary": (SIGNAL > 2).astype(np.int64),
    "three": np.digitize(SIGNAL, [0, 4]),
    "spaced": np.digitize(SIGNAL, [-1, 2, 5]) * 10 - 7,
    "two names": np.where(SIGNAL > 2, "yes", "no"),
    "three names": np.array(["low", "médium", "high"])[np.digitize(SIGNAL, [0, 4])],
    "two targets": np.column_stack([SIGNAL > 0, SIGNAL > 4]).astype(np.int64),
    "two named targets": np.column_stack([np.where(SIGNAL > 0, "yes", "no"), np.where(SIGNAL > 4, "high", "low")]),
    "amount": np.abs(SIGNAL) + 1,
    "two amounts": np.column_stack([SIGNAL, SIGNAL**2]),
}

LOGISTIC = linear_model.LogisticRegression()
#: With an even number of trees, votes are often tied.
FOREST = ensemble.RandomForestClassifier(10, random_state=0)
MLP = MLPClassifier(8, max_iter=20, random_state=0)
xgb_classifier = partial(XGBClassifier, n_estimators=6, n_jobs=1)
xgb_regressor = partial(XGBRegressor, n_estimators=6, n_jobs=1)
LIGHT = {"n_estimators": 6, "n_jobs": 1, "verbose": -1, "min_child_samples": 3, "min_data_per_group": 3}


def fit(estimator, target, x=X):
    keywords = {"categorical_feature": [4]} if "LGBM" in type(estimator).__name__ else {}
    return clone(estimator).fit(x[:TRAINED_ROWS], TARGETS[target], **keywords)


def export(fitted, x=X, **options):
    converters = {"xgboost": onnxmltools.convert_xgboost, "lightgbm": onnxmltools.convert_lightgbm}
    if convert := converters.get(type(fitted).__module__.partition(".")[0]):
        return convert(fitted, initial_types=[("X", FloatTensorType([None, x.shape[1]]))], **options)
    return to_onnx(fitted, x[:1], options=options or None, target_opset={"": 21, "ai.onnx.ml": 3})


def short_name(value):
    return value if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize("target", ["binary", "spaced", "two names", "three names"])
@pytest.mark.parametrize(
    "estimator",
    [
        LOGISTIC,
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(probability=True, random_state=0),
        FOREST,
        ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
        KNeighborsClassifier(),
        MLP,
    ],
    ids=short_name,
)
def test_classifiers(tmp_path, estimator, target):
    assert assert_matches(tmp_path, export(fit(estimator, target)), X).batching.obstacle is None


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (linear_model.Ridge(), "two amounts"),
        (linear_model.RidgeClassifier(), "three"),
        (svm.SVC(kernel="poly", coef0=0.5), "three"),
        (svm.SVC(kernel="sigmoid", gamma=0.01), "binary"),
        (svm.SVR(), "amount"),
        (svm.OneClassSVM(), "binary"),
        (ensemble.RandomForestRegressor(5, random_state=0), "two amounts"),
        (ensemble.AdaBoostClassifier(n_estimators=3, random_state=0), "three names"),
        (ensemble.IsolationForest(n_estimators=3, random_state=0), "binary"),
        (KNeighborsRegressor(), "amount"),
        (CalibratedClassifierCV(svm.LinearSVC(), cv=2), "three names"),
        (CalibratedClassifierCV(GaussianNB(), method="isotonic", cv=2), "binary"),
        (MultiOutputClassifier(LOGISTIC), "two targets"),
        (MultiOutputClassifier(LOGISTIC), "two named targets"),
        (make_pipeline(preprocessing.Normalizer(), preprocessing.Binarizer(), linear_model.Ridge()), "amount"),
        (make_column_transformer((preprocessing.OrdinalEncoder(), [4]), remainder="passthrough"), "binary"),
    ],
    ids=short_name,
)
def test_other_estimators(tmp_path, estimator, target):
    assert assert_matches(tmp_path, export(fit(estimator, target)), X).batching.obstacle is None


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (xgb_classifier(), "binary"),
        (xgb_classifier(), "three"),
        (xgb_classifier(objective="binary:hinge"), "binary"),
        (xgb_classifier(enable_categorical=True, feature_types=[*"qqqqc"], max_cat_to_onehot=1), "three"),
        (xgb_regressor(), "amount"),
        (xgb_regressor(), "two amounts"),
        (xgb_regressor(objective="count:poisson"), "amount"),
        (LGBMClassifier(**LIGHT), "binary"),
        (LGBMClassifier(**LIGHT), "spaced"),
        (LGBMClassifier(**LIGHT), "three names"),
        (LGBMRegressor(**LIGHT), "amount"),
        (ensemble.HistGradientBoostingClassifier(max_iter=5), "two names"),
        (FOREST, "three"),
    ],
    ids=short_name,
)
def test_trees_with_missing_values_and_categories(tmp_path, estimator, target):
    assert assert_matches(tmp_path, export(fit(estimator, target, WITH_GAPS)), WITH_GAPS).batching.obstacle is None


@pytest.mark.parametrize(
    ("estimator", "dtype"),
    [(FOREST, np.int64), (LOGISTIC, np.int64), (LOGISTIC, np.float64), (FOREST, np.float64)],
    ids=short_name,
)
def test_integers_and_doubles(tmp_path, estimator, dtype):
    """ONNX Runtime refuses the doubles that a forest's export declares as its output, so scikit-learn is the judge."""
    x = X.astype(dtype)
    fitted = fit(estimator, "three", x)
    _, probabilities = Loaded(tmp_path, export(fitted, x))(x)
    np.testing.assert_allclose(probabilities, fitted.predict_proba(x), atol=1e-5)


def test_a_pipeline_with_an_input_for_each_column(tmp_path):
    frame = pd.DataFrame({"age": WITH_GAPS[:, 0], "income": X[:, 1], "region": X[:, 4].astype(np.int64)})
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), ["age", "income"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["region"]),
    )
    model = to_onnx(fit(make_pipeline(columns, LOGISTIC), "two names", frame), frame[:1])
    frame.loc[3, "region"] = 99
    assert_matches(tmp_path, model, *(frame[[name]].to_numpy() for name in frame))


@pytest.mark.parametrize(
    "estimator",
    [LOGISTIC, FOREST, MLP, KNeighborsClassifier(), LGBMClassifier(**LIGHT)],
    ids=short_name,
)
def test_scores_have_their_classes_without_a_zip_map(tmp_path, estimator):
    fitted = fit(estimator, "three names")
    label, scores = assert_matches(tmp_path, export(fitted, zipmap=False), X).ports
    assert label.labels == scores.labels == tuple(fitted.classes_)
    assert (label.labels_name_values, scores.labels_name_values) == (True, False)


def test_the_list_of_classes_may_be_an_output(tmp_path):
    fitted = fit(LOGISTIC, "three names")
    loaded = Loaded(tmp_path, export(fitted, zipmap=False, output_class_labels=True))
    assert list(loaded(X)[2]) == list(fitted.classes_)


def test_the_scores_of_pairs_are_not_named_as_classes(tmp_path):
    """Three classes make three pairs, so the number of columns does not tell them apart."""
    model = export(fit(svm.SVC(decision_function_shape="ovo"), "three names"), zipmap=False)
    assert assert_matches(tmp_path, model, X).ports[1].labels == ()


def test_a_forest_with_two_targets_runs_also_with_its_zip_map(tmp_path):
    """ONNX Runtime takes it only without."""
    fitted = fit(DecisionTreeClassifier(random_state=0), "two targets")
    wanted = onnx_runtime(export(fitted, zipmap=False))([X])
    for got, want in zip(Loaded(tmp_path, export(fitted))(X), wanted, strict=True):
        assert_equal(got, want)


@pytest.mark.parametrize(
    "estimator",
    [
        xgb_classifier(objective="multi:softprob", num_class=2),
        LGBMClassifier(**LIGHT, objective="multiclass", num_class=2),
    ],
    ids=short_name,
)
def test_a_softmax_over_two_classes_follows_the_library(tmp_path, estimator):
    """ONNX Runtime reads the two scores as if they were one."""
    fitted = fit(estimator, "binary")
    label, probabilities = Loaded(tmp_path, export(fitted))(X)
    np.testing.assert_allclose(probabilities, fitted.predict_proba(X), atol=1e-5)
    np.testing.assert_array_equal(label, fitted.predict_proba(X).argmax(1))


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    colours = np.array([["red"], ["blue"]])
    declared = [("colour", data_types.StringTensorType([None, 1]))]
    with pytest.raises(UnsupportedError, match="strings as the input 'colour'"):
        Loaded(tmp_path, to_onnx(preprocessing.OneHotEncoder().fit(colours), initial_types=declared))
    # The exporter treats every LightGBM forest as binary.
    forest = LGBMClassifier(**LIGHT, boosting_type="rf", subsample=0.5, subsample_freq=1)
    with pytest.raises(ModelError, match="ZipMap 'ZipMap': it has 3 classes for the scores"):
        Loaded(tmp_path, export(fit(forest, "three")))


def test_through_the_daemon_also_from_its_cache(tmp_path):
    models = {
        "sklearn": export(fit(make_pipeline(SimpleImputer(), FOREST), "three names", WITH_GAPS)),
        "xgboost": export(fit(xgb_classifier(), "binary", WITH_GAPS)),
        "lightgbm": export(fit(LGBMClassifier(**LIGHT), "spaced", WITH_GAPS), zipmap=False),
    }
    for name, model in models.items():
        put(tmp_path / "models" / f"{name}.onnx", model.SerializeToString())

    def infer(client, name, x, outputs=None):
        given = triton.InferInput("X", list(x.shape), "FP32").set_data_from_numpy(x)
        return client.infer(name, [given], outputs=outputs)

    for _ in range(2):
        with (
            serving(tmp_path / "models", tmp_path) as daemon,
            triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client,
        ):
            for name in ("xgboost", "lightgbm"):
                result = infer(client, name, WITH_GAPS)
                label, probabilities = onnx_runtime(models[name])([WITH_GAPS])
                assert_equal(result.as_numpy("label"), label)
                assert_equal(result.as_numpy("probabilities"), probabilities)

            names, maps = onnx_runtime(models["sklearn"])([WITH_GAPS])
            indices = infer(client, "sklearn", WITH_GAPS).as_numpy("output_label")
            assert np.unique(TARGETS["three names"])[indices].tolist() == names.tolist()
            best = triton.InferRequestedOutput("output_probability", class_count=1)
            (text,) = infer(client, "sklearn", WITH_GAPS[:1], [best]).as_numpy("output_probability").ravel()
            assert text.decode() == f"{maps[0][names[0]]:f}:{indices[0]}:{names[0]}"
