"""Validation metrics, early stopping, holdouts and callbacks."""

import numpy as np
import polars as pl
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

X, Y = make_regression_data(3000)
VALID = make_regression_data(1000, seed=1)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classification_metrics_match_scikit_learn(n_classes, rng):
    y = np.digitize(Y, [0, 1][: n_classes - 1])
    weight = rng.random(len(Y))
    model = gf.train(X, y, loss="log_loss", n_estimators=2, max_leaves=4)  # Few leaves give ties.
    probabilities = model.predict_proba(X)
    columns = np.s_[:, 1] if n_classes == 2 else np.s_[:]
    ranking_arguments = np.eye(n_classes)[y][columns], probabilities[columns]
    assert dict(list(model.evaluate(X, y, weight=weight).items())[:4]) == pytest.approx(
        {
            "log_loss": metrics.log_loss(y, probabilities, sample_weight=weight),
            "auc": metrics.roc_auc_score(*ranking_arguments, sample_weight=weight),
            "average_precision": metrics.average_precision_score(
                *ranking_arguments, sample_weight=weight
            ),
            "accuracy": metrics.accuracy_score(y, model.predict(X), sample_weight=weight),
        }
    )


@pytest.mark.parametrize(
    ("settings", "name", "reference_metric", "options"),
    [
        ({}, "rmse", metrics.root_mean_squared_error, {}),
        ({}, "mae", metrics.mean_absolute_error, {}),
        ({"loss": "gamma"}, "r2", metrics.r2_score, {}),
        ({"loss": "gamma"}, "deviance", metrics.mean_gamma_deviance, {}),
        ({"loss": "poisson"}, "deviance", metrics.mean_poisson_deviance, {}),
        (
            {"loss": "tweedie", "tweedie_power": 1.2},
            "deviance",
            metrics.mean_tweedie_deviance,
            {"power": 1.2},
        ),
        ({"quantile": 0.8}, "pinball", metrics.mean_pinball_loss, {"alpha": 0.8}),
    ],
)
def test_regression_metrics_match_scikit_learn(settings, name, reference_metric, options, rng):
    y = np.exp(Y / 3)
    weight = rng.random(len(Y))
    model = gf.train(X, y, n_estimators=5, **settings)
    expected = reference_metric(y, model.predict(X), sample_weight=weight, **options)
    assert model.evaluate(X, y, weight=weight)[name] == pytest.approx(expected)


def test_valid_without_early_stopping_does_not_change_the_model():
    settings = {"n_estimators": 30, "learning_rate": 1.0}
    assert_array_equal(
        gf.train(X, Y, valid=VALID, **settings).predict(X), gf.train(X, Y, **settings).predict(X)
    )


@pytest.mark.parametrize(
    ("function", "name"), [(metrics.roc_auc_score, "auc"), (metrics.log_loss, "log_loss")]
)
def test_direction_of_custom_metric_is_inferred(function, name):
    settings = {"n_estimators": 200, "early_stopping_rounds": 5, "learning_rate": 0.4}
    custom, builtin = (gf.train(X, Y > 0, metric=metric, **settings) for metric in (function, name))
    assert 3 < custom.n_rounds == builtin.n_rounds
    assert_allclose(custom.history[f"valid_{function.__name__}"], builtin.history[f"valid_{name}"])


def test_validation_uses_weights_and_exposure(rng):
    table = pl.DataFrame(
        {
            "x": X[:, 0],
            "weight": rng.random(3000),
            "years": rng.uniform(0.1, 3, 3000),
            "claims": rng.poisson(2, 3000),
        }
    )
    table[2500, "weight"] = 0.0
    valid = table[2000:]
    model = gf.train(
        table[:2000], "claims", weight="weight", exposure="years", valid=valid, n_estimators=3
    )
    expected = metrics.mean_poisson_deviance(
        valid["claims"], model.predict(valid), sample_weight=valid["weight"]
    )
    assert model.history["valid_deviance"][-1] == pytest.approx(expected)
    assert model.evaluate(valid)["deviance"] == pytest.approx(expected)


def test_valid_without_the_training_offset_raises():
    with pytest.raises(gf.InputError, match="requires its own offset"):
        gf.train(X, Y, offset=Y, valid=VALID)


@pytest.mark.parametrize("settings", [{"n_estimators": 100, "early_stopping_rounds": 10}, {}])
@pytest.mark.parametrize(
    ("argument", "expected_text"), [("groups", "whole groups"), ("time", "latest in time")]
)
def test_holdout_respects_groups_or_time(argument, expected_text, settings, rng):
    # Each day has a random effect, which leaks into the holdout only with a random split.
    day = np.arange(6000) // 30
    y = rng.normal(size=200)[day] + 0.01 * X[:, 0].repeat(2)
    table = {"day": day, "day_feature": day, "y": y}
    random_split = gf.train(table, "y", groups=np.arange(6000), **settings).validation
    assert random_split["metrics"]["r2"] > 0.8
    validation = gf.train(
        table, "y", features=["day_feature"], **{argument: "day"}, **settings
    ).validation
    assert validation["metrics"]["r2"] < 0.2
    assert expected_text in validation["split"]


def test_date_column_without_time_adds_validation_caveat():
    settings = {"n_estimators": 5, "early_stopping_rounds": 5}
    validation = gf.train(make_customers(), "spend", **settings).validation
    assert "does not measure the future" in validation["caveat"]
    assert "caveat" not in gf.train(make_customers(), "spend", time="joined", **settings).validation


def test_target_drift_over_dates_without_time_warns(rng):
    days = rng.integers(700, size=2000)
    table = {"day": np.datetime64("2024-01-01") + days, "y": days / 100 + rng.normal(size=2000)}
    with pytest.warns(gf.DataWarning, match="does not measure the future"):
        assert "does not measure the future" in repr(gf.train(table, "y"))


@pytest.mark.parametrize("n_estimators", [50, "auto"])
def test_callback_stop_and_keyboard_interrupt_keep_completed_rounds(n_estimators):
    updates = []
    callbacks = [updates.append, lambda progress: progress.round >= 10]
    stopped_model = gf.train(X, Y, n_estimators=n_estimators, callbacks=callbacks)
    assert updates[-1].round == 10
    assert "train_rmse" in updates[-1].metrics

    def raise_interrupt(progress):
        if progress.round >= 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as exception_info:
        gf.train(X, Y, n_estimators=n_estimators, callbacks=[raise_interrupt])
    assert_array_equal(exception_info.value.model.predict(X), stopped_model.predict(X))
    assert n_estimators == "auto" or stopped_model.n_rounds == 10


def test_custom_metric_may_be_nan_for_constant_predictions():
    def compute_rank_correlation(target, predictions):
        is_constant = np.ptp(predictions) == 0
        return np.nan if is_constant else scipy.stats.spearmanr(target, predictions).statistic

    assert gf.train(X, Y, metric=compute_rank_correlation).evaluate(*VALID)["r2"] > 0.8


def test_early_stopping_uses_loss_until_metric_improves_on_base_score(rng):
    X, signal = make_regression_data(40_000)
    y = rng.logistic(size=len(signal)) < signal - 5.5
    model = gf.train(X[:10_000], y[:10_000], metric="accuracy")
    assert model.evaluate(X[10_000:], y[10_000:])["auc"] > 0.7
