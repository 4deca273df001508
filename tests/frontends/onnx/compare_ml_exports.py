"""Real exports of scikit-learn, LightGBM and XGBoost models, against onnxruntime.

The converters are not among the test dependencies, so pytest collects this only by name:

    pip install skl2onnx onnxmltools lightgbm xgboost-cpu
    pytest tests/frontends/onnx/compare_ml_exports.py
"""

import lightgbm
import numpy as np
import onnxmltools
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common import data_types
from sklearn import (
    base,
    calibration,
    compose,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    neighbors,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import mlrt
from tests.frontends.onnx.builders import load, onnxruntime_session
from tests.frontends.onnx.ml_builders import assert_same_outputs

pytestmark = pytest.mark.filterwarnings("ignore")  # The converters use much that is deprecated.

RNG = np.random.default_rng(0)
TRAIN, TEST = slice(300), slice(300, None)
X = RNG.normal(size=(400, 6)).astype(np.float32)
X[:, 5] = RNG.integers(40, size=len(X))  # A category.
GAPS = np.where(RNG.random(X.shape) < 0.15, np.nan, X)
Y = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(X[:, 5])
LABELS = {
    "binary": (Y > 0).astype(int),
    "multiclass": np.digitize(Y, [-1, 0, 1]),
    "strings": np.array(["z", "b", "x"])[np.digitize(Y, [-1, 1])],
}
INPUT_TYPES = [("x", FloatTensorType([None, X.shape[1]]))]


def name_of(value):
    return type(value).__name__ if hasattr(value, "fit") else None


@pytest.fixture
def check(tmp_path):
    def check(model, x):
        program = load(model)
        feed = dict.fromkeys(program.inputs, x)
        want = onnxruntime_session(model).run(None, feed)
        program.save(tmp_path / "model.mlrt")
        for each in (program, mlrt.load(tmp_path / "model.mlrt")):
            assert_same_outputs(each.run_sync(feed).values(), want, 2e-4)

    return check


def export(estimator, x, y, **options):
    return skl2onnx.to_onnx(base.clone(estimator).fit(x[TRAIN], y[TRAIN]), x[:1], **options)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "estimator",
    [
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(10),
        ensemble.GradientBoostingClassifier(n_estimators=8),
        ensemble.AdaBoostClassifier(n_estimators=4),
        calibration.CalibratedClassifierCV(ensemble.RandomForestClassifier(3), cv=2),
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        svm.SVC(),
        svm.SVC(probability=True, gamma="auto"),
        make_pipeline(preprocessing.StandardScaler(), svm.NuSVC(nu=0.2, probability=True)),
    ],
    ids=name_of,
)
def test_classifiers(check, estimator, labels):
    check(export(estimator, X, LABELS[labels]), X[TEST])


@pytest.mark.parametrize(
    ("estimator", "x", "y", "options"),
    [
        (ensemble.HistGradientBoostingClassifier(max_iter=8), GAPS, LABELS["binary"], None),
        (ensemble.HistGradientBoostingRegressor(max_iter=8), GAPS, Y, None),
        (ensemble.RandomForestClassifier(5), GAPS, LABELS["strings"], None),
        (ensemble.RandomForestClassifier(5), X.astype(float), LABELS["multiclass"], None),
        (ensemble.RandomForestRegressor(5), X, np.c_[Y, -Y], None),
        (
            tree.DecisionTreeClassifier(),
            X,
            LABELS["multiclass"],
            {"decision_path": True, "zipmap": False},
        ),
        (ensemble.IsolationForest(n_estimators=5), X, Y, None),
        (make_pipeline(impute.SimpleImputer(), svm.SVR()), GAPS, Y, None),
        (svm.OneClassSVM(), X, Y, None),
        (neighbors.KNeighborsRegressor(), X, Y, {"optim": "cdist"}),
    ],
    ids=name_of,
)
def test_other_estimators(check, estimator, x, y, options):
    opsets = {"": 18, "ai.onnx.ml": 3}
    check(export(estimator, x, y, options=options, target_opset=opsets), x[TEST])


def test_columns_of_strings(check):
    x = RNG.choice(["", "é", *"abcdefghijk"], (len(Y), 3)).astype(object)
    x[-1] = "unseen"
    fill = impute.SimpleImputer(strategy="constant", missing_values="", fill_value="none")
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    ordinal = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = [("a", make_pipeline(fill, one_hot), [0, 1]), ("b", ordinal, [2])]
    model = make_pipeline(compose.ColumnTransformer(columns), ensemble.RandomForestClassifier(5))
    types = [("x", data_types.StringTensorType([None, 3]))]
    check(export(model, x, LABELS["strings"], initial_types=types), x[TEST])


def test_tf_idf(check):
    words = ["".join(RNG.choice(list("abcD"), 3)) for _ in range(50)]
    x = np.array([" ".join(RNG.choice(words, RNG.integers(1, 20))) for _ in Y], object)
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2))
    model = make_pipeline(vectorizer, linear_model.LogisticRegression())
    options = {type(vectorizer): {"locale": "C.UTF-8"}}
    types = [("x", data_types.StringTensorType([None]))]
    check(export(model, x, LABELS["binary"], initial_types=types, options=options), x[TEST])


@pytest.mark.parametrize("categorical", [[], [5]])
@pytest.mark.parametrize(
    ("kind", "y", "options"),
    [
        *((lightgbm.LGBMClassifier, y, {}) for y in LABELS.values()),
        (lightgbm.LGBMRegressor, Y, {}),
        (lightgbm.LGBMRanker, LABELS["multiclass"], {"group": [100] * 3}),
    ],
)
def test_lightgbm(check, kind, y, options, categorical):
    small = {"min_child_samples": 3, "min_data_per_group": 3, "cat_smooth": 1}
    model = kind(n_estimators=12, n_jobs=1, verbose=-1, **small)
    model.fit(GAPS[TRAIN], y[TRAIN], categorical_feature=categorical, **options)
    check(onnxmltools.convert_lightgbm(model, initial_types=INPUT_TYPES), GAPS[TEST])


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (xgboost.XGBClassifier, LABELS["binary"]),
        (xgboost.XGBClassifier, LABELS["multiclass"]),
        (xgboost.XGBRFClassifier, LABELS["binary"]),
        (xgboost.XGBRegressor, Y),
        (xgboost.XGBRegressor, np.c_[Y, -Y]),
    ],
)
def test_xgboost(check, kind, y):
    model = kind(n_estimators=12, n_jobs=1).fit(GAPS[TRAIN], y[TRAIN])
    check(onnxmltools.convert_xgboost(model, initial_types=INPUT_TYPES), GAPS[TEST])
