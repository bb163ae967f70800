"""WAPE, the Gini index for regression, and custom metrics of labels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import metrics

import gbdt_fast as gf
from tests.tables import make_regression_data

X, Y = make_regression_data(400)


def compute_pairwise_gini(scores, rates, weights):
    signs = np.sign(scores[:, None] - scores)
    differences = np.outer(weights, weights) * (rates[:, None] - rates)
    return (signs * differences).sum() / np.abs(differences).sum()


def test_wape_is_total_absolute_error_over_total_absolute_target(rng):
    weights = rng.uniform(0.5, 2, len(Y))
    model = gf.train(X, Y, n_estimators=5)
    expected = weights @ np.abs(Y - model.predict(X)) / (weights @ np.abs(Y))
    assert model.evaluate(X, Y, weight=weights)["wape"] == pytest.approx(expected)


def test_regression_gini_ranks_rates_and_weights_by_exposure(rng):
    exposure = rng.uniform(0.1, 3, len(Y))
    claims = rng.poisson(exposure * np.exp(Y / 2))
    model = gf.train(X, claims, exposure=exposure, n_estimators=2, max_leaves=4)
    expected = compute_pairwise_gini(model.predict(X, exposure=1), claims / exposure, exposure)
    assert model.evaluate(X, claims, exposure=exposure)["gini"] == pytest.approx(expected)
    assert model.evaluate(X, claims, exposure=exposure, rounds=0)["gini"] == pytest.approx(0)


def test_regression_gini_of_a_binary_target_follows_from_the_auc():
    model = gf.train(X, 1.0 * (Y > 0), task="regression", n_estimators=3)
    expected = 2 * metrics.roc_auc_score(Y > 0, model.predict(X)) - 1
    assert model.evaluate(X, 1.0 * (Y > 0))["gini"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "labels", [Y > 0, np.digitize(Y, [-1, 1]).astype(str), np.c_[Y > 0, X[:, 0] > 0]]
)
@pytest.mark.parametrize("metric", [metrics.hamming_loss, metrics.accuracy_score])
def test_custom_metric_of_labels_gets_predicted_labels(metric, labels):
    model = gf.train(
        X, labels, valid=(X, labels), metric=metric, n_estimators=8, early_stopping_rounds=8
    )
    history = model.history[f"valid_{metric.__name__}"]
    best = min(history) if metric is metrics.hamming_loss else max(history)
    assert best == pytest.approx(metric(labels.ravel(), model.predict(X).ravel()))


def test_validation_rows_do_not_change_a_huber_model():
    targets = np.c_[Y, X[:, 0] + Y]
    settings = {"loss": "huber", "shared_trees": True, "n_estimators": 6}
    validated = gf.train(X, targets, valid=(X[:50], 9 * targets[:50]), **settings)
    assert_array_equal(validated.predict(X), gf.train(X, targets, **settings).predict(X))
