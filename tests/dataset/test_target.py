"""Task inference, class labels, class weights and thresholds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

X, Y = make_regression_data(600)


@pytest.mark.parametrize("n_estimators", [30, "auto"])
@pytest.mark.parametrize(
    "labels", [[1, 2, 5], [-1, 1], [False, True], ["no", "yes"], ["10", "9", "b"], [0.5, 1.5]]
)
def test_predictions_preserve_label_values_and_types(labels, n_estimators):
    y = np.array(labels)[np.digitize(X[:, 0], np.linspace(-1, 1, len(labels) + 1)[1:-1])]
    model = gf.train(X, y, loss="log_loss", n_estimators=n_estimators)
    assert model.classes.tolist() == labels
    assert type(model.predict(X).tolist()[0]) is type(labels[0])
    assert (model.predict(X) == y).mean() > 0.97
    assert_array_equal(model.classes[model.predict_proba(X).argmax(axis=1)], model.predict(X))


@pytest.mark.parametrize("settings", [{}, {"n_estimators": 20, "early_stopping_rounds": 3}])
@pytest.mark.parametrize("n_rows", [20, 600])
def test_class_with_single_row_gets_probability_column(settings, n_rows):
    y = np.where(np.arange(n_rows) == 3, "rare", np.where(Y[:n_rows] > 0, "high", "low"))
    probabilities = gf.train(X[:n_rows], y, **settings).predict_proba(X)
    assert probabilities.shape == (600, 3)
    assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.parametrize(
    ("y", "arguments", "task"),
    [
        (Y, {}, "regression"),
        (np.digitize(Y, [0, 1]), {"task": "regression"}, "regression"),
        (np.digitize(Y, [0, 1]), {"task": "classification"}, "classification"),
        (np.round(100 * Y), {}, "regression"),
        (np.digitize(Y, [0]), {}, "classification"),
        (pd.Series(np.digitize(Y, [0, 1]), dtype="category"), {}, "classification"),
        ([f"${value:.2f}" for value in np.abs(Y)], {}, "regression"),
        (np.digitize(Y, [0]), {"loss": "squared_error"}, "regression"),
        (np.digitize(Y, [0]), {"exposure": np.ones(600)}, "regression"),
        (np.digitize(Y, [0]), {"query": np.arange(600) // 10}, "ranking"),
    ],
)
def test_task_inference_follows_documented_rule(y, arguments, task):
    assert gf.train(X, y, n_estimators=1, **arguments).task == task


def test_positive_class_and_threshold_are_saved(tmp_path):
    table = make_customers().drop("spend")
    model = gf.train(table, "status", n_estimators=20, threshold=0.2, positive_class="Churned")
    model.save(tmp_path / "m.gbdt")
    model = gf.load(tmp_path / "m.gbdt")
    assert model.positive_class == "Churned"
    assert_allclose(model.predict_proba(table)[:, 0], 1 / (1 + np.exp(-model.predict_raw(table))))
    assert_array_equal(model.predict(table) == "Churned", model.predict_proba(table)[:, 0] > 0.2)
    default_model = gf.train(table, "status", n_estimators=1)
    assert default_model.predict_raw(table).mean() > 0 > model.predict_raw(table).mean()
    with pytest.raises(gf.InputError, match="did you mean 'Stayed'"):
        gf.train(table, "status", positive_class="stayd")


def test_class_weights_multiply_row_weights(rng):
    y = Y > 1
    weight = rng.uniform(1, 2, 600)
    by_class = gf.train(X, y, weight=weight, class_weight={True: 3}, n_estimators=5)
    by_row = gf.train(X, y, weight=weight * (1 + 2 * y), n_estimators=5)
    assert_allclose(by_class.predict_raw(X), by_row.predict_raw(X))
    balanced = gf.train(X, y, class_weight="balanced", n_estimators=0)
    assert balanced.predict_proba(X[:1])[0] == pytest.approx([0.5, 0.5])


def test_class_weights_do_not_affect_metrics():
    y = Y > 1
    X_valid, valid_values = make_regression_data(2000, seed=1)
    y_valid = valid_values > 1
    model = gf.train(X, y, class_weight="balanced", valid=(X_valid, y_valid))
    expected = metrics.log_loss(y_valid, model.predict_proba(X_valid))
    assert model.evaluate(X_valid, y_valid)["log_loss"] == pytest.approx(expected)
    assert model.validation["metrics"]["log_loss"] == pytest.approx(expected)
    assert model.history["valid_log_loss"][model.n_rounds - 1] == pytest.approx(expected)
    result = gf.cross_validate(X, y, class_weight="balanced", n_estimators=10)
    default_threshold_row = next(row for row in result.thresholds if row["threshold"] == 0.5)
    assert default_threshold_row["precision"] == pytest.approx(
        metrics.precision_score(y, result.predictions)
    )


def test_class_weight_allows_unknown_label_if_all_classes_have_weights():
    y = np.where(Y > 0, "a", "b")
    with_unknown_label = gf.train(X, y, class_weight={"a": 1, "b": 3, "c": 9}, n_estimators=2)
    expected_model = gf.train(X, y, class_weight={"b": 3}, n_estimators=2)
    assert_array_equal(with_unknown_label.predict_raw(X), expected_model.predict_raw(X))
    with pytest.raises(gf.InputError, match="has no class 'c'"):
        gf.train(X, y, class_weight={"a": 1, "c": 9})


@pytest.mark.parametrize("positive_weight", [0.01, 1, 100])
def test_positive_class_does_not_depend_on_counts_or_weights(positive_weight):
    y = np.where(X[:, 0] + Y < -1, "Yes", "No")
    weight = np.where(y == "Yes", positive_weight, 1.0)
    model = gf.train(X, y, weight=weight, monotone_constraints={0: -1}, n_estimators=20)
    assert model.positive_class == "Yes"
    low, high = model.predict_proba(np.array([[-2.0, 0, 0, 0, 0], [2, 0, 0, 0, 0]]))[:, 1]
    assert low > high


@pytest.mark.parametrize("labels", [range(10), range(1, 27), [3, 5, 8]])
def test_label_like_integer_target_emits_warning(labels):
    with pytest.warns(gf.DataWarning, match="set `task`"):
        assert gf.train(X, np.resize(labels, 600), n_estimators=1).task == "regression"


def test_identifier_target_is_rejected():
    with pytest.raises(gf.InputError, match="50,000 distinct values"):
        gf.train(np.zeros((50_000, 1)), [f"id-{row}" for row in range(50_000)])


def test_unseen_class_error_names_the_label():
    model = gf.train(X, np.where(Y > 0, "a", "b"), n_estimators=1)
    with pytest.raises(gf.InputError, match="class unseen in training, 'c'"):
        model.evaluate(X[:2], ["a", "c"])


def test_predicted_labels_preserve_whitespace():
    y = np.where(X[:, 0] > 0, " >50K", " <=50K")
    assert gf.GBDTClassifier(n_estimators=20).fit(X, y).score(X, y) > 0.99


@pytest.mark.parametrize("variant", ["YES", "Yes.", "\N{FULLWIDTH LATIN CAPITAL LETTER Y}es"])
def test_near_duplicate_class_labels_emit_warning(variant):
    y = [variant, *np.where(Y[1:] > 0, "Yes", "No")]
    with pytest.warns(gf.DataWarning, match=f"both .*'{variant}'.* different classes"):
        assert len(gf.train(X, y, n_estimators=1).classes) == 3
