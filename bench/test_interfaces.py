"""The same work through each interface: arrays, frames, estimators, dicts and few rows."""

import functools
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gbdt_fast as gf
from bench import data
from bench.libraries import (
    FIT_FUNCTIONS,
    OURS,
    ModelSize,
    compute_test_loss,
    fit_gbdt_fast,
    make_our_settings,
)

CONVERTERS = {
    OURS: np.asarray,
    "from pandas": pd.DataFrame,
    "from Polars": pl.DataFrame,
    "estimator": np.asarray,
}


@pytest.mark.parametrize("step", ["Fit", "Predict"])
@pytest.mark.parametrize("form", CONVERTERS)
def test_frames(timer, form, step):
    table = data.make_dense_table(1_000_000, 28)
    X, X_test = CONVERTERS[form](table.X), CONVERTERS[form](table.X_test)

    def fit():
        return (
            gf.GBDTClassifier(**make_our_settings()).fit(X, table.y)
            if form == "estimator"
            else gf.train(X, table.y, **make_our_settings())
        )

    case = f"{step} by interface, 1M x 28"
    if step == "Fit":
        model, result = timer.time_function(case, form, fit, is_peer=False)
    else:
        model = fit()
        _, result = timer.time_function(
            case, form, lambda: model.predict_proba(X_test), is_peer=False
        )
    result.loss = compute_test_loss(table, model.predict_proba(X_test))


@functools.cache
def fit_cached_model(library):
    return FIT_FUNCTIONS[library](data.make_dense_table(100_000, 28), ModelSize())


@pytest.mark.parametrize("library", [OURS, "LightGBM", "XGBoost", "hessboost"])
@pytest.mark.parametrize("n_rows", [1, 100, 10_000])
def test_few_rows(timer, n_rows, library):
    """Each call gets other rows, so that the processor cannot learn their paths."""
    table, predict = data.make_dense_table(100_000, 28), fit_cached_model(library).predict
    batches = itertools.cycle(np.split(table.X_test, len(table.X_test) // n_rows))
    timer.time_function(
        f"Predict {n_rows:,} rows of an array", library, lambda: predict(next(batches))
    )


@functools.cache
def make_categorical_table():
    table, rng = data.make_dense_table(100_000, 10), np.random.default_rng(0)
    frame = pd.DataFrame(table.X, columns=list("abcdefghij"))
    for name, n_categories in (("plan", 4), ("region", 20), ("town", 300)):
        codes = np.digitize(
            frame.pop(frame.columns[0]) + rng.normal(size=len(frame)),
            np.linspace(-2, 3, n_categories - 1),
        )
        frame[name] = pd.Categorical([f"{name} {code}" for code in codes])
    return table._replace(X=frame)


@pytest.mark.parametrize(
    ("form", "library"),
    [("dict", OURS), ("dict", "CatBoost"), ("frame", OURS), ("frame", "LightGBM")],
)
def test_one_row_with_text(timer, form, library):
    table = make_categorical_table()
    predict, frame = FIT_FUNCTIONS[library](table, ModelSize()).predict, table.X[:1]
    record = frame.to_dict("records")[0]
    row = frame if form == "frame" else record if library == OURS else list(record.values())
    timer.time_function(f"Predict one {form} with text", library, lambda: predict(row))


@pytest.mark.parametrize("n_jobs", [2, 1])
def test_threads(timer, n_jobs):
    table = data.make_dense_table(1_000_000, 28)
    timer.time_function(
        "Two threads against one, 1M x 28",
        OURS if n_jobs == 2 else "one thread",
        lambda: fit_gbdt_fast(table, ModelSize(), n_jobs=n_jobs),
    )
