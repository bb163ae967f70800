"""Fit and batch prediction, like for like, on generated tables of many shapes and on real ones."""

import functools
from statistics import geometric_mean

import pandas as pd
import pytest

from bench import data
from bench.libraries import FIT_FUNCTIONS, OURS, OURS_EXACT, ModelSize, compute_test_loss
from bench.suite import read_index, split_table

CASES = {
    "1M x 28, 31 leaves": (lambda: data.make_dense_table(1_000_000, 28), ModelSize()),
    "1M x 28, 255 leaves": (lambda: data.make_dense_table(1_000_000, 28), ModelSize(255)),
    "1M x 28, depth 10": (lambda: data.make_dense_table(1_000_000, 28), ModelSize(1024, 10)),
    "1M x 20 low-cardinality": (
        lambda: data.make_low_cardinality_table(1_000_000, 20),
        ModelSize(),
    ),
    "1k x 20": (lambda: data.make_dense_table(1000, 20), ModelSize()),
    "10k x 20": (lambda: data.make_dense_table(10_000, 20), ModelSize()),
    "50k x 500": (lambda: data.make_dense_table(50_000, 500), ModelSize()),
    "200k x 40, 7 classes": (lambda: data.make_dense_table(200_000, 40, 7), ModelSize()),
    "sparse 200k x 5,000": (lambda: data.make_sparse_table(200_000, 5000, 25), ModelSize()),
    "sparse ones 200k x 5,000": (
        lambda: data.make_sparse_table(200_000, 5000, 25, is_binary=True),
        ModelSize(),
    ),
    "huge 10k x 5,000": (lambda: data.make_dense_table(10_000, 5000), ModelSize()),
    "huge 10M x 28": (lambda: data.make_dense_table(10_000_000, 28), ModelSize()),
}
DENSE_ONLY = {"hessboost", "scikit-learn"}  # hessboost takes minutes on a sparse table.
LARGE_ROWS, REAL_ROWS = 50_000, 20_000
LOSS_BOUND = 1.005
"""Our loss over LightGBM's: on each large generated table, and on average over the real ones."""
MAX_CATEGORIES = 32
FITTED = {}


@functools.lru_cache(maxsize=1)
def make_table(case):
    return CASES[case][0]()


def time_fit(timer, case, library, table, shape):
    """Time one library, after a small fit that imports it."""
    train = FIT_FUNCTIONS[library]
    train(table._replace(X=table.X[:5000], y=table.y[:5000]), ModelSize(rounds=1))
    fitted, result = timer.time_function(
        f"Fit {case}", library, lambda: train(table, shape), is_peer=library != OURS_EXACT
    )
    result.loss = compute_test_loss(table, fitted.predict(table.X_test))
    return fitted


def compute_loss_ratio(timer, case):
    results = timer.get_results(f"Fit {case}")
    return results[OURS].loss / results["LightGBM"].loss if OURS in results else 1.0


@pytest.mark.parametrize("step", ["fit", "predict"])
@pytest.mark.parametrize("library", FIT_FUNCTIONS)
@pytest.mark.parametrize("case", CASES)
def test_shape(timer, case, library, step):
    if case.startswith("sparse") and library in DENSE_ONLY:
        pytest.skip("the library cannot take this table")
    table, shape = make_table(case), CASES[case][1]
    if step == "fit":
        FITTED.clear()
        FITTED[case, library] = time_fit(timer, case, library, table, shape)
        if library == "LightGBM" and len(table.y) >= LARGE_ROWS:
            assert compute_loss_ratio(timer, case) <= LOSS_BOUND
        return
    fitted = FITTED.pop((case, library), None) or FIT_FUNCTIONS[library](table, shape)
    name = f"Predict {table.X_test.shape[0]:,} rows, {case}"
    is_peer = library not in ("CatBoost", OURS_EXACT)
    timer.time_function(name, library, lambda: fitted.predict(table.X_test), is_peer)


def read_real_tables(suite):
    """Give all libraries the same frames. A text column of high cardinality becomes plain
    numbers, so that no library computes a target encoding."""
    for name, entry in read_index(suite).items():
        if entry["rows"] >= REAL_ROWS and entry["task"] in ("binary", "multiclass", "regression"):
            X, X_test, y, y_test = split_table(suite, entry, 0)
            all_rows = pd.concat([X, X_test])
            for column in all_rows.select_dtypes(exclude="number"):
                categorical = all_rows[column].fillna("missing").astype("category")
                all_rows[column] = (
                    categorical
                    if categorical.nunique() <= MAX_CATEGORIES
                    else categorical.cat.codes
                )
            n_classes = 0 if entry["task"] == "regression" else y.nunique()
            y, y_test = y.to_numpy(), y_test.to_numpy()
            yield name, data.Table(all_rows[: len(X)], y, all_rows[len(X) :], y_test, n_classes)


@pytest.mark.parametrize("library", FIT_FUNCTIONS)
def test_real_tables(timer, suite, library):
    names = []
    for name, table in read_real_tables(suite):
        time_fit(timer, name, library, table, ModelSize())
        names.append(name)
    if library == "LightGBM":
        assert geometric_mean(compute_loss_ratio(timer, name) for name in names) <= LOSS_BOUND
