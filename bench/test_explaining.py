"""Explanations, drift, reports and export, on small and large inputs."""

import functools

import lightgbm
import pytest
import xgboost

import gbdt_fast as gf
from bench import data
from bench.libraries import N_THREADS, OURS, make_our_settings


@functools.cache
def train_cached_model(n_columns):
    table = data.make_dense_table(100_000, n_columns)
    return table, gf.train(table.X, table.y, **make_our_settings())


@pytest.mark.parametrize("library", [OURS, "XGBoost"])
@pytest.mark.parametrize(("n_rows", "n_columns"), [(1, 28), (300, 8), (300, 28), (100, 100)])
def test_interactions(timer, library, n_rows, n_columns):
    """Both explain the same 100 trees of depth 6."""
    table = data.make_dense_table(20_000, n_columns)
    booster = xgboost.train({"nthread": N_THREADS}, xgboost.DMatrix(table.X, table.y), 100)
    model, rows = gf.import_model(booster), table.X_test[:n_rows]
    calls = {
        OURS: lambda: model.shap_interactions(rows),
        "XGBoost": lambda: booster.predict(xgboost.DMatrix(rows), pred_interactions=True),
    }
    timer.time_function(f"Interactions, {n_rows} x {n_columns}", library, calls[library])


@pytest.mark.parametrize("n_rows", [1, 1000, 100_000])
@pytest.mark.parametrize(
    "method", ["predict", "shap_values", "reasons", "explain", "strongest_pairs", "drift", "report"]
)
def test_methods(timer, method, n_rows):
    table, model = train_cached_model(28)
    options = {"target": table.y[:n_rows]} if method == "report" else {}
    call = functools.partial(getattr(model, method), table.X[:n_rows], **options)
    timer.time_function(f"{method}, {n_rows:,} x 28", OURS, call)


def test_export(timer, tmp_path):
    (table, model), path = train_cached_model(28), tmp_path / "model.txt"
    timer.time_function("to_lightgbm, 100 trees", OURS, lambda: model.to_lightgbm(path))
    theirs = lightgbm.Booster(model_file=path).predict(table.X_test)
    assert theirs == pytest.approx(model.predict_proba(table.X_test)[:, 1], abs=1e-9)
