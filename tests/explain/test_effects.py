"""Feature importance and partial dependence."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import gbdt_fast as gf
from tests.tables import make_customers

TABLE = make_customers()


def test_importance_and_partial_dependence_recover_known_effects(rng):
    X = rng.random((4000, 3))
    model = gf.train(X, 3 * X[:, 1] + (X[:, 2] > 0.5), n_estimators=100, max_leaves=4)
    assert list(model.importance()) == list(model.importance("splits")) == ["x1", "x2", "x0"]
    assert model.importance("shap", X) == pytest.approx({"x1": 0.75, "x2": 0.5, "x0": 0}, abs=0.03)
    values, predictions = model.partial_dependence(X, "x1")
    assert_allclose(predictions, 3 * values + 0.5, atol=0.1)


def test_partial_dependence_grid_has_categories_and_dates():
    table = TABLE.drop("status")
    model = gf.train(table, "spend", n_estimators=100, max_leaves=6)
    mean_by_plan = dict(zip(*model.partial_dependence(table, "plan"), strict=True))
    assert mean_by_plan["Deux années"] - mean_by_plan["Month-to-month"] == pytest.approx(2, abs=0.2)
    assert model.partial_dependence(table, "joined").values.min() >= np.datetime64("2023-01-01")


def test_two_column_partial_dependence_equals_mean_prediction():
    model = gf.train(TABLE, "status", drop=["spend"], n_estimators=30)
    (towns, bills), means = model.partial_dependence(TABLE, ["town", "bill"], points=4)
    modified_table = TABLE.with_columns(town=pl.lit(towns[1]), bill=bills[2])
    assert means[1, 2] == pytest.approx(model.predict_proba(modified_table)[:, 1].mean())
    with pytest.raises(gf.InputError, match="two different"):
        model.partial_dependence(TABLE, ["bill", "bill"])


def test_partial_dependence_separates_date_trend_from_weekday():
    days = np.arange(1400) % 700
    table = {"day": np.datetime64("2024-01-01") + days}
    model = gf.train(table, days / 350 + 3 * (days % 7 >= 5), time="day", n_estimators=60)
    trend = model.partial_dependence(table, "day", 5).predictions
    assert_allclose(np.diff(trend), 0.49, atol=0.1)
    weekdays, means = model.partial_dependence(table, "day", cycle="weekday")
    assert_allclose(means - means[0], 3 * (weekdays >= 5), atol=0.1)
