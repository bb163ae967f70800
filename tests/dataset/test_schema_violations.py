"""`on_unknown` treats a row alike in any batch and container, and integer IDs as categories."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import gbdt_fast as gf
from gbdt_fast.engine.binning.value_summary import MAX_SAMPLE_ROWS

NAMES = ["store", "complete", "partial"]
STORES = np.arange(60) * 10.0
BATCH_SIZES = [1, 2, 3, 40, 700]
CONTAINERS = {
    "array": np.asarray,
    "float32": lambda rows: rows.astype(np.float32),
    "sparse": scipy.sparse.csr_array,
    "pandas": lambda rows: pd.DataFrame(rows, columns=NAMES),
    "polars": lambda rows: pl.DataFrame(rows, NAMES, orient="row").fill_nan(None),
    "records": lambda rows: CONTAINERS["polars"](rows).to_dicts(),
}


def make_rows(rng, n_rows):
    rows = np.column_stack([rng.choice(STORES, n_rows), rng.random((n_rows, 2))])
    rows[1::2, 2] = np.nan
    return rows


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    rows = make_rows(rng, 900)
    y = rng.normal(size=len(STORES))[STORES.searchsorted(rows[:, 0])] + rng.normal(size=900) / 2
    return gf.train(CONTAINERS["polars"](rows), y, effort="low", n_jobs=1)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (1, np.nan, "'complete' is missing in (all )?{} row"),
        (0, 15, "'store' has IDs unseen in training in {} row.*'15'"),
        (0, 10.5, "'store' has IDs unseen in training in {} row"),
        (0, 1e6, "'store' has IDs unseen in training in {} row"),
    ],
)
def test_batch_is_rejected_if_any_row_would_be(model, container, column, value, message, rng):
    for n_rows in BATCH_SIZES:
        rows = make_rows(rng, n_rows)
        assert len(model.predict(CONTAINERS[container](rows), on_unknown="error")) == n_rows
        for n_invalid in sorted({1, rng.integers(n_rows) + 1, n_rows}):
            invalid_rows = rows.copy()
            invalid_rows[rng.permutation(n_rows)[:n_invalid], column] = value
            data = CONTAINERS[container](invalid_rows)
            with pytest.raises(gf.InputError, match=message.format(n_invalid)):
                model.predict(data, on_unknown="error")
            assert len(model.predict(data, on_unknown="ignore")) == n_rows


@pytest.mark.parametrize("container", CONTAINERS)
def test_unseen_id_raises_a_warning(model, container, rng):
    for n_rows in BATCH_SIZES:
        rows = make_rows(rng, n_rows)
        rows[-1, 0] = 15
        with pytest.warns(gf.DataWarning, match="'store' has IDs unseen") as caught:
            model.predict(CONTAINERS[container](rows))
        assert [entry.message.kind for entry in caught] == [gf.WarningKind.UNSEEN_CATEGORIES]


@pytest.mark.parametrize("unseen_fraction", [0, 0.3, 1])
def test_unseen_ids_are_drift(model, unseen_fraction, rng):
    rows = make_rows(rng, 1000)
    rows[: int(1000 * unseen_fraction), 0] += 1
    store = next(column for column in model.drift(rows).columns if column.name == "store")
    assert store.has_drifted == (unseen_fraction > 0)
    assert store.change.startswith(f"{unseen_fraction:.0%} unseen") == (unseen_fraction > 0)
    assert store.missing_share == 0


@pytest.mark.parametrize(
    ("exponent", "settings"),
    [
        (1.5, {"effort": "low"}),
        (1.4, {"n_estimators": 2, "categorical_features": [0]}),
        (3.0, {"n_estimators": 2, "categorical_features": [0]}),
    ],
)
def test_only_an_excess_of_unseen_values_raises_a_warning(exponent, settings, rng):
    ranks = (rng.zipf(exponent, 6000) * 30 - rng.integers(30, size=6000)) % 5000
    X = 2.0 * rng.permutation(5000)[ranks, None]
    y = rng.normal(size=5000)[ranks] + rng.normal(size=6000) / 2
    model = gf.train(X[:2000], y[:2000], n_jobs=1, **settings)
    for n_rows in (1, 10, 100, 4000):
        for start in range(2000, 6000, max(n_rows, 100)):
            model.predict(X[start : start + n_rows])
    assert not model.drift(X[2000:]).has_drifted
    with pytest.raises(gf.InputError, match="unseen in training"):
        model.predict(X[2000:], on_unknown="error")
    with pytest.warns(gf.DataWarning, match="unseen in training in 4,000 rows") as caught:
        model.predict(X[2000:] + 1)
    assert "closest" not in str(caught[0].message)


def test_future_times_are_not_unseen_ids(rng):
    weeks = np.arange(600) // 10
    y = rng.normal(size=60)[weeks] + rng.normal(size=600) / 2
    model = gf.train({"week": weeks}, y, time="week", features=["week"], effort="low", n_jobs=1)
    assert len(model.predict({"week": 61}, on_unknown="error")) == 1


@pytest.mark.parametrize("n_rows", BATCH_SIZES)
def test_missing_category_is_distinguished_from_an_unseen_one(n_rows):
    table = {"plan": ["basic", "premium"] * 30}
    model = gf.train(table, np.arange(60.0), n_estimators=1, on_unknown="error")
    known_cells = ["basic"] * (n_rows - 1)
    with pytest.raises(gf.InputError, match=r"^column 'plan' is missing in 1 row [^;]*$"):
        model.predict({"plan": [*known_cells, None]})
    with pytest.raises(gf.InputError, match=r"closest known category is 'premium'.*as missing$"):
        model.predict({"plan": [*known_cells, "premum"]})


def test_imported_model_accepts_missing_values(rng):
    rows = make_rows(rng, 100)
    booster = lightgbm.train({"verbose": -1, "n_jobs": 1}, lightgbm.Dataset(rows, rows[:, 1]), 1)
    for n_rows in BATCH_SIZES:
        scores = gf.import_model(booster).predict(np.full((n_rows, 3), np.nan), on_unknown="error")
        assert np.isfinite(scores).all()


def test_missing_value_outside_the_binning_sample_is_known(rng):
    X = rng.random((MAX_SAMPLE_ROWS + 1, 8), np.float32)
    X[np.arange(8), np.arange(8)] = np.nan  # About half of these rows are not sampled.
    model = gf.train(X, rng.random(len(X)), n_estimators=0, n_jobs=1)
    assert len(model.predict(X[:8], on_unknown="error")) == 8
