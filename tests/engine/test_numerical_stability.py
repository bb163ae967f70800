"""Numerical edge cases: extreme magnitudes, rescaling, missing values and outliers."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from tests import reference
from tests.tables import SINGLE_TREE_SETTINGS, make_regression_data, make_two_value_data


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (20180131, 20180132, np.int64),
        (20180131, 20180132, np.float64),
        ("2024-05-01T10:00:00", "2024-05-01T10:00:01", "datetime64[s]"),
        (1, np.inf, np.float64),
        (-np.inf, np.inf, np.float32),
        (-np.inf, -1e308, np.float64),
        (1, np.nan, np.float64),
        (np.inf, np.nan, np.float64),
        (1.0, math.nextafter(1.0, 2), np.float64),
        (0.0, 5e-324, np.float64),
        (False, True, bool),
    ],
)
def test_two_distinct_values_are_separated(low, high, dtype):
    X, y = make_two_value_data(low, high, dtype)
    model = gf.train(X, y, loss="squared_error", **SINGLE_TREE_SETTINGS)
    assert_allclose(model.predict(X), y, atol=1e-12)
    assert_allclose(model.predict(X[49:51]), [0, 1], atol=1e-12)


def test_prediction_paths_agree_at_and_adjacent_to_thresholds(tmp_path):
    X, y = make_regression_data(3000, 1)
    model = gf.train(X, y, n_estimators=5)
    thresholds = np.unique(model.forest.thresholds)
    adjacent_values = np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)
    rows = np.concatenate([thresholds, *adjacent_values])[:, None]
    model.save(tmp_path / "m.gbdt")
    predictions = model.predict(rows)
    assert_array_equal(predictions, [model.predict(row[None])[0] for row in rows])
    assert_array_equal(predictions, gf.load(tmp_path / "m.gbdt").predict(rows))
    at_threshold, above, below = predictions.reshape(3, -1)
    assert (at_threshold == below).all()
    assert (at_threshold != above).all()
    # Validation rows are binned with the training edges.
    validated_model = gf.train(X, y, n_estimators=5, valid=(rows, predictions))
    assert validated_model.history["valid_rmse"][-1] == 0


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
@pytest.mark.parametrize(
    ("shift", "y_scale", "x_scale"), [(1e9, 1, 1), (0, 1e-8, 1), (0, 1e30, 1), (0, 1, 1e-49)]
)
def test_model_is_invariant_to_shifting_and_scaling(loss, shift, y_scale, x_scale):
    X, y = make_regression_data(2000)
    y = np.round(y * 2**12) / 2**12  # Makes `y + shift` exact.
    expected = gf.train(X, y, loss=loss, n_estimators=10).predict(X)
    model = gf.train(X * x_scale, y * y_scale + shift, loss=loss, n_estimators=10)
    assert_allclose((model.predict(X * x_scale) - shift) / y_scale, expected, atol=1e-5)


@pytest.mark.parametrize("majority_value", [0, 1])
def test_nan_unseen_in_training_goes_to_the_larger_child(majority_value):
    x = np.repeat([majority_value, 1 - majority_value], [70, 30]).astype(float)
    model = gf.train(x[:, None], 5 * x, loss="squared_error", **SINGLE_TREE_SETTINGS)
    assert_allclose(model.predict(np.array([[np.nan]])), 5 * majority_value, atol=1e-12)


@pytest.mark.parametrize("n_estimators", [5, "auto"])
def test_degenerate_datasets_give_constant_models(n_estimators):
    X, y = make_regression_data(200, 3)
    X[:, 1], X[:, 2] = np.nan, 7
    columns = gf.train(X, y, n_estimators=n_estimators).schema.columns
    assert [column.unused_reason for column in columns] == ["", "empty", "constant"]
    assert len(set(gf.train(X[:, 1:], y, n_estimators=n_estimators).predict(X[:, 1:]))) == 1
    assert set(gf.train(X, np.full(200, 0.1), n_estimators=n_estimators).predict(X)) == {0.1}
    assert gf.train(X[:1], [4.5], n_estimators=n_estimators).predict(X[:3]).tolist() == [4.5] * 3
    assert (
        gf.train(X, ["only"] * 200, n_estimators=n_estimators).predict(X[:2]).tolist()
        == ["only"] * 2
    )


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("target", np.nan, "missing"),
        ("target", np.inf, "infinite"),
        ("weight", np.nan, "missing"),
        ("weight", np.inf, "infinite"),
        ("weight", -1, "negative"),
    ],
)
def test_invalid_target_or_weight_error_reports_count_and_first_row(name, value, problem):
    X, y = make_regression_data(100)
    metadata = {"target": y, "weight": np.ones(100)}
    metadata[name][[6, 40]] = value
    with pytest.raises(gf.InputError, match=f"{name} is {problem}.* in 2 rows, first row 7"):
        gf.train(X, **metadata)


@pytest.mark.parametrize("outlier", [1e4, 1e9])
def test_target_outlier_error_is_close_to_the_float64_reference(outlier, rng):
    X = rng.integers(-12, 13, (2000, 2)) / 6
    clean_target = np.sin(2 * X[:, 0]) + X[:, 1]
    y = np.append(outlier, clean_target[1:])
    settings = {
        "n_estimators": 40,
        "learning_rate": 0.5,
        "max_leaves": 12,
        "min_samples_leaf": 1,
        "l2_regularization": 0.0,
    }
    predictions = gf.train(X, y, **settings).predict(X)
    reference_predictions = reference.fit_predict_raw(X, y, "squared", **settings)
    reference_error = np.median(np.abs(reference_predictions - clean_target))
    assert np.median(np.abs(predictions - clean_target)) <= 1.2 * reference_error < 0.1


@pytest.mark.parametrize("weight", [np.append(1e6, np.ones(999)), np.full(1000, 1e-6)])
def test_min_samples_leaf_is_exact_with_extreme_weights(weight):
    x = np.tile([1.0, -1.0], 500)
    settings = SINGLE_TREE_SETTINGS | {"loss": "squared_error", "weight": weight}
    assert_allclose(
        gf.train(x[:, None], x, min_samples_leaf=500, **settings).predict(x[:, None]), x
    )
    assert gf.train(x[:, None], x, min_samples_leaf=501, **settings).forest.max_leaves == 1


@pytest.mark.parametrize("l2", [0.0, 1.0])
def test_leaf_values_stay_bounded_with_rare_classes(l2):
    X, _ = make_regression_data(100_000, 3)
    rank = X[:, 0].argsort().argsort()
    for y in (rank < 10, np.digitize(rank, [10, 23, 20_000])):
        model = gf.train(
            X, y, loss="log_loss", n_estimators=40, l2_regularization=l2, min_samples_leaf=5
        )
        assert np.abs(model.forest.nodes["value"]).max() <= 1 + 1e-12
        initial_loss = model.evaluate(X, y, rounds=0)["log_loss"]
        assert model.evaluate(X, y)["log_loss"] < 0.1 * initial_loss + 5e-4


def test_raw_scores_stay_finite_with_separable_classes():
    X, y = make_two_value_data(0, 1)
    model = gf.train(X, y, n_estimators=2000, learning_rate=1.0, l2_regularization=0)
    assert np.isfinite(model.predict_raw(X)).all()
    assert_allclose(model.predict_proba(X)[:, 1], y, atol=1e-12)
