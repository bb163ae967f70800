"""Conformal prediction intervals."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from tests.tables import make_regression_data


@pytest.mark.parametrize("n_estimators", [100, "auto"])
def test_intervals_have_nominal_coverage_and_widen_with_noise(n_estimators, tmp_path, rng):
    X = rng.random((30_000, 3))
    y = 5 * X[:, 0] + (0.1 + 2 * X[:, 1]) * rng.exponential(size=len(X))
    X_test, y_test = X[20_000:], y[20_000:]
    path = tmp_path / "model.gbdt"
    gf.train(X[:20_000], y[:20_000], intervals=True, n_estimators=n_estimators).save(path)
    model = gf.load(path)
    assert model.forest.get_tree_nodes(0)[0]["count"] == 20_000
    for coverage in (0.5, 0.9, 0.98):
        lower, upper = model.predict_interval(X_test, coverage).T
        assert ((lower <= y_test) & (y_test <= upper)).mean() == pytest.approx(coverage, abs=0.02)
    widths = upper - lower
    assert widths[X_test[:, 1] > 0.8].mean() > 3 * widths[X_test[:, 1] < 0.2].mean()
    with pytest.raises(gf.InputError, match="calibration rows"):
        model.predict_interval(X_test, 0.99999)


def test_predict_interval_requires_intervals_setting():
    X, y = make_regression_data(3000)
    with pytest.raises(gf.InputError, match="`intervals`=True"):
        gf.train(X, y, n_estimators=1).predict_interval(X)


def test_intervals_cover_a_trend_without_changing_the_forecast(rng):
    X, _ = make_regression_data(3000)
    table = pl.DataFrame({"day": np.arange(6000) // 10, "x": X[:, 0].repeat(2)}).with_columns(
        y=pl.col("day") / 100 + pl.col("x") + rng.normal(0, 0.3, 6000)
    )
    past, future = table[:5000], table[5000:]
    with pytest.warns(gf.DataWarning, match="time span of the latest 1,6[67]0 rows"):
        model = gf.train(past, "y", time="day", intervals=True)
    assert_array_equal(model.predict(future), gf.train(past, "y", time="day").predict(future))
    lower, upper = model.predict_interval(future, 0.9).T
    assert future["y"].is_between(lower, upper).mean() > 0.88
