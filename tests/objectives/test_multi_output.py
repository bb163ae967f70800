"""Multi-output targets, multi-output trees (`shared_trees`) and fractional targets."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import metrics

import gbdt_fast as gf
from gbdt_fast.engine.predictor.scorer import Scorer
from tests.tables import get_model_bytes, make_regression_data

X, Y = make_regression_data(1200, missing=0.02)
TARGETS = np.column_stack([Y, 1000 * (Y + np.nan_to_num(X[:, 1])), np.nan_to_num(X[:, 2]) ** 2])
CLASSES = np.digitize(Y, [-1, 0, 1]).astype(str)
TABLE = (
    pd.DataFrame(X)
    .add_prefix("x")
    .assign(a=Y, b=TARGETS[:, 1], big=Y > 0.5, sign=np.where(TARGETS[:, 1] > 0, "yes", "no"))
)
MULTI_OUTPUT_CASES = {
    "regression": (TARGETS, {}),
    "multilabel": (TARGETS > 0.5, {"threshold": 0.3}),
    "multiclass": (CLASSES, {}),
    "quantiles": (Y, {"quantile": [0.1, 0.5, 0.9]}),
    "absolute_error": (TARGETS, {"loss": "absolute_error"}),
}


def predict_with_onnx(model, output_directory):
    """Return the outputs of the model's ONNX export on `X`, or skip without ONNX Runtime."""
    onnxruntime = pytest.importorskip("onnxruntime")
    path = output_directory / "model.onnx"
    model.to_onnx(path)
    return onnxruntime.InferenceSession(path).run(None, {"X": X})


@pytest.fixture(scope="module", params=MULTI_OUTPUT_CASES)
def mixed_tree_models(request):
    """Return a model of multi-output trees, and its continuation with single-output trees."""
    y, settings = MULTI_OUTPUT_CASES[request.param]
    initial_model = gf.train(X, y, n_estimators=9, shared_trees=True, **settings)
    model = gf.train(X, y, init_model=initial_model, n_estimators=2, shared_trees=False)
    return initial_model, model


def test_mixed_tree_forest_is_consistent_across_apis(mixed_tree_models):
    initial_model, model = mixed_tree_models
    raw_scores = model.predict_raw(X)
    n_outputs = raw_scores.shape[1]
    assert (model.n_rounds, model.forest.n_trees) == (11, 9 + 2 * n_outputs)
    assert_array_equal(model.predict_raw(X, rounds=9), initial_model.predict_raw(X))
    assert_array_equal(model.predict_raw(X[:3]), raw_scores[:3])
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    single_output_scorer = Scorer(model.forest.to_single_output_trees())
    reference = gf.Model(dataclasses.replace(model.predictor, scorer=single_output_scorer))
    for actual, expected in zip(
        model.shap_values(X[:200]), reference.shap_values(X[:200]), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-8)
    assert model.trees_frame()["values"].drop_nulls().len() == len(model.forest.leaf_vectors)
    assert model.tree_rules(0).splitlines()[-1].count(".") == n_outputs


def test_mixed_tree_forest_matches_onnx_export(mixed_tree_models, tmp_path):
    _, model = mixed_tree_models
    outputs = predict_with_onnx(model, tmp_path)
    assert_allclose(outputs[-1], model.predict_raw(X), atol=1e-9)
    assert_allclose(outputs[0].astype(float), model.predict(X).astype(float), atol=1e-9)
    if model.task == "classification":
        assert_allclose(outputs[1], model.predict_proba(X))


def test_multi_output_leaf_has_newton_step_per_output():
    model = gf.train(
        X, TARGETS, shared_trees=True, n_estimators=1, learning_rate=1, l2_regularization=0
    )
    leaves = model.predict_leaves(X)[:, 0]
    assert_allclose(model.predict(X), pd.DataFrame(TARGETS).groupby(leaves).transform("mean"))


def test_multi_output_trees_are_independent_of_thread_count(tmp_path):
    X, y = make_regression_data(40_000)
    settings = {"shared_trees": True, "n_estimators": 4}
    models = (gf.train(X, np.c_[y, -X[:, :2]], n_jobs=n_jobs, **settings) for n_jobs in (1, 3))
    assert len({get_model_bytes(model, tmp_path) for model in models}) == 1


@pytest.mark.filterwarnings("ignore:training ended at its cap")
@pytest.mark.parametrize("settings", [{}, {"n_estimators": 20, "shared_trees": True}])
def test_training_is_invariant_to_target_scales(settings):
    scales = np.array([1, 2.0**-10, 2.0**20])
    predictions = gf.train(X, TARGETS, **settings).predict(X)
    scaled_predictions = gf.train(X, TARGETS * scales, **settings).predict(X)
    assert_allclose(scaled_predictions / scales, predictions, atol=1e-6)
    assert metrics.r2_score(TARGETS, predictions, multioutput="raw_values").min() > 0.5


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson"])
def test_missing_target_excludes_row_from_that_output_only(loss):
    y = np.abs(TARGETS[:, ::2])
    y[X[:, 0] > 0, 0] = np.nan
    is_observed = ~np.isnan(y[:, 0])
    settings = {"loss": loss, "n_estimators": 30, "min_samples_leaf": 1, "l2_regularization": 1.0}
    model = gf.train(X, y, **settings)
    predictions = model.predict(X)
    single_output_predictions = gf.train(X, y[:, 1], **settings).predict(X)
    assert np.corrcoef(predictions[:, 1], single_output_predictions)[0, 1] > 0.99
    assert np.isfinite(predictions).all()
    scores = model.evaluate(X, y)
    assert scores["mae (0)"] == pytest.approx(np.abs(predictions - y)[is_observed, 0].mean())
    assert scores["mae"] == pytest.approx((scores["mae (0)"] + scores["mae (1)"]) / 2)
    assert scores["r2 (0)"] > 0.4


def test_cli_multilabel_targets_keep_their_class_labels(run_cli):
    TABLE.drop(columns=["a", "b"]).to_csv("t.csv", index=False)
    target_flags = ("--target", "big", "--target", "sign")
    run_cli("train", "t.csv", *target_flags, "--valid", "t.csv", "--n-estimators", 40, "-o", "m")
    model = gf.load("m")
    assert model.columns == ["x0", "x1", "x2", "x3", "x4"]
    assert (model.predict(TABLE) == TABLE[["big", "sign"]].to_numpy()).mean() > 0.95
    expected = metrics.log_loss(TABLE["sign"], model.predict_proba(TABLE)[:, 1])
    assert model.evaluate("t.csv")["log_loss (sign)"] == pytest.approx(expected)
    header = run_cli("predict", "m", "t.csv").partition("\n")[0]
    assert header == "prediction_big,prediction_sign,probability_big,probability_sign"


def test_cross_validation_and_estimators_accept_multi_output_targets():
    table = TABLE.drop(columns=["big", "sign"])
    result = gf.cross_validate(table, ["a", "b"], folds=3, n_estimators=40, metric="mae")
    assert result.predictions.shape == (1200, 2)
    assert result.scores["r2 (b)"] > 0.7
    regressor = gf.GBDTRegressor(n_estimators=40).fit(table, ["a", "b"])
    assert regressor.score(table, ["a", "b"]) == pytest.approx(
        regressor.score(table, table[["a", "b"]])
    )
    classifier = gf.GBDTClassifier(n_estimators=40).fit(X, TARGETS > 0.5)
    assert classifier.score(X, TARGETS > 0.5) > 0.85


def test_target_columns_are_matched_by_name():
    X = TABLE.iloc[:, :5]
    model = gf.train(TABLE.iloc[:, :7], ["a", "b"], n_estimators=9)
    expected = model.evaluate(TABLE)
    assert model.evaluate(TABLE, ["b", "a"]) == model.evaluate(X, TABLE[["b", "a"]]) == expected
    assert gf.train(X, TABLE[["a", "b"]], n_estimators=9).evaluate(X, TABLE[["b", "a"]]) == expected
    with pytest.raises(gf.InputError, match="targets are 'a', 'b', not 'b', 'big'"):
        model.evaluate(TABLE, ["b", "big"])


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_log_link_training_is_invariant_to_target_scales(loss):
    y = np.exp(TARGETS[:, ::2] / 4)
    scales = np.array([1e-4, 1e4])
    settings = {"loss": loss, "shared_trees": True, "n_estimators": 3}
    assert_allclose(
        gf.train(X, y * scales, **settings).predict(X) / scales,
        gf.train(X, y, **settings).predict(X),
        rtol=1e-3,
    )


@pytest.mark.parametrize("time", [None, np.arange(300)])
def test_automl_handles_mostly_missing_target_column(time):
    y = np.c_[Y[:300], np.where(np.arange(300) >= 296, 1000.0, np.nan)]
    model = gf.train(X[:300], y, time=time)
    assert model.validation["metrics"]["rmse"] < 1.2
    assert_allclose(model.predict(X)[:, 1], 1000)


def test_multilabel_columns_accept_any_two_labels_or_a_constant():
    labels = pd.DataFrame(
        {"a": np.where(Y > 0, "yes", "no"), "b": "no", "c": np.sign(Y).astype(int)}
    )
    estimator = gf.GBDTClassifier(n_estimators=30).fit(X, labels)
    assert gf.train(X, labels, n_estimators=1).classes.tolist() == [["no", "yes"]] * 2 + [[-1, 1]]
    assert estimator.score(X, labels) > 0.9


def test_automl_uses_multi_output_trees_for_100_classes(rng):
    y = np.arange(600) % 100
    X = rng.normal(size=(100, 6))[y] + rng.normal(0, 0.2, (600, 6))
    model = gf.train(X[:500], y[:500], task="classification")
    assert model.forest.n_trees == model.n_rounds
    assert model.evaluate(X[500:], y[500:])["accuracy"] > 0.8


def test_log_loss_accepts_fractional_target(rng, tmp_path):
    probabilities = expit(np.nan_to_num(X[:, 0]))
    fractions = rng.binomial(10, probabilities) / 10
    model = gf.train(X, fractions, loss="log_loss", weight=10)
    assert model.task == "regression"
    assert np.abs(model.predict(X) - probabilities).mean() < 0.03
    with pytest.raises(gf.InputError, match="outside 0 to 1"):
        gf.train(X, Y, loss="log_loss")
    # Last, because it skips the rest of the test without ONNX Runtime.
    assert_allclose(predict_with_onnx(model, tmp_path)[0], model.predict(X))


@pytest.mark.parametrize(
    ("target", "settings", "pattern"),
    [
        (["a", "bb"], {}, "no column 'bb'"),
        (["a", "big"], {"task": "classification"}, "two classes, but the target 'a' does not"),
        (["a", "sign"], {}, "target 'sign' must be numbers"),
        (["a", "b"], {"quantile": [0.1, 0.9]}, "multi-output target supports neither"),
        (["big", "sign"], {"class_weight": "balanced"}, "does not apply to a multi-output"),
        (["a", "b"], {"shared_trees": True, "monotone_constraints": {"x0": 1}}, "a tree for each"),
        (np.c_[-Y, Y * np.nan], {}, "target 1 is missing in every row"),
        (np.c_[Y > 0, np.where(Y > 1, 1, np.nan)], {}, "target 1 has only '1' and missing values"),
    ],
)
def test_invalid_multi_output_input_raises_input_error(target, settings, pattern):
    with pytest.raises(gf.InputError, match=pattern):
        gf.train(TABLE, target, **settings)


@pytest.mark.parametrize("settings", [{}, {"subsample": 0.8, "sampling": "uniform"}], ids=len)
def test_missing_targets_do_not_count_toward_min_samples_leaf(settings):
    targets = np.c_[Y, np.where(np.arange(len(Y)) < 100, Y, np.nan)]
    leaves = gf.train(X, targets, n_estimators=1, **settings).predict_leaves(X[:100])[:, 1]
    _, row_counts = np.unique(leaves, return_counts=True)
    assert len(row_counts) > 1
    assert row_counts.min() >= 20


def test_fractional_target_intervals_are_clipped_to_unit_interval(rng):
    fractions = expit(3 * Y + rng.normal(0, 2, len(Y)))
    bounds = gf.train(X, fractions, loss="log_loss", intervals=True).predict_interval(X)
    assert (bounds.min(), bounds.max()) == (0, 1)
