"""Prepared datasets, scalar metadata arguments, and continued training with `init_model`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

X, Y = make_regression_data(3000)
VALID = make_regression_data(1000, seed=1)


def test_prepared_dataset_trains_identical_model():
    table = make_customers().drop("spend")
    dataset = gf.prepare(table, "status", max_bins=63)
    for max_leaves in (4, 9):
        expected = gf.train(table, "status", max_bins=63, n_estimators=5, max_leaves=max_leaves)
        model = gf.train(dataset, n_estimators=5, max_leaves=max_leaves)
        assert_array_equal(model.predict_raw(table), expected.predict_raw(table))
    with pytest.raises(gf.InputError, match="pass `max_bins` to `prepare`"):
        gf.train(dataset, max_bins=255)


def test_scalar_metadata_argument_is_broadcast(rng):
    X = np.exp(VALID[0])
    claims = rng.poisson(2, 1000)
    model = gf.train(X, claims, exposure=np.full(1000, 4.0), weight=1, offset=0, n_estimators=2)
    assert model.columns == ["x0", "x1", "x2", "x3", "x4"]
    rates = model.predict(X, exposure=1, offset=0)
    assert rates.mean() == pytest.approx(0.5, rel=0.1)
    assert_allclose(model.predict(X, exposure=2.5, offset=0), 2.5 * rates)


def test_early_stopped_model_can_be_saved_pickled_and_continued(tmp_path):
    arguments = {"learning_rate": 0.5, "valid": VALID, "metric": ["rmse", "mae"]}
    model = gf.train(X, Y, n_estimators=500, early_stopping_rounds=7, **arguments)
    history = model.history["valid_rmse"]
    best_rmse = min(history)
    assert model.n_rounds == np.argmin(history) + 1 == len(history) - 7
    assert set(model.history) == {"valid_rmse", "valid_mae", "train_rmse", "train_mae"}
    path = tmp_path / "model.gbdt"
    model.save(path)
    for loaded in (gf.load(path), pickle.loads(pickle.dumps(model))):
        assert loaded.evaluate(*VALID)["rmse"] == best_rmse == loaded.validation["metrics"]["rmse"]
        assert loaded.evaluate(*VALID, rounds=3)["rmse"] == history[2]
    continued = gf.train(X, Y, init_model=path, n_estimators=7, valid=VALID)
    assert_allclose(continued.history["valid_rmse"], history[-7:])
    assert continued.evaluate(*VALID, rounds=model.n_rounds)["rmse"] == best_rmse


def test_continued_training_with_target_encoding_matches_uninterrupted_training():
    table = make_customers().drop("spend")
    settings = {"subsample": 0.7, "max_features": 0.6}
    init_model = gf.train(table, "status", n_estimators=5, **settings)
    uninterrupted = gf.train(table, "status", n_estimators=12, **settings)
    continued = gf.train(table, init_model=init_model, n_estimators=7)
    assert continued.evaluate(table)["log_loss"] == pytest.approx(
        uninterrupted.evaluate(table)["log_loss"], rel=0.02
    )
    updated = gf.train(make_customers(seed=1).drop("spend"), init_model=init_model)
    assert updated.evaluate(table)["log_loss"] < 0.8 * init_model.evaluate(table)["log_loss"]
    with pytest.raises(gf.InputError, match="`loss` must keep its value.*got 'poisson'"):
        gf.train(table, init_model=init_model, loss="poisson")


def test_continued_training_inherits_metadata_columns_and_settings(rng):
    table = {"x": X[:, 0], "weight": rng.random(3000), "y": np.exp(Y)}
    arguments = {"weight": "weight", "loss": "tweedie", "tweedie_power": 1.2}
    init_model = gf.train(table, "y", n_estimators=2, **arguments)
    uninterrupted = gf.train(table, "y", n_estimators=5, **arguments)
    continued = gf.GBDTRegressor(init_model=init_model, n_estimators=3).fit(table, "y")
    assert_allclose(continued.predict(table), uninterrupted.predict(table))


@pytest.mark.parametrize("n_rows", [1, 3, 30])
def test_continued_training_on_few_rows_adds_no_rounds(n_rows):
    init_model = gf.train(X, Y)
    with pytest.warns(gf.DataWarning, match="no rounds were added"):
        continued = gf.train(*make_regression_data(n_rows, seed=5), init_model=init_model)
    assert_array_equal(continued.predict(X), init_model.predict(X))
