"""Leaks are found by their values: counters, copies of metadata columns, and misaligned indexes."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.dataset import raw_column_selection
from gbdt_fast.io import delimited

NAMES = ("id", "seq", "year", "номер", "受付", "a b")
pytestmark = pytest.mark.filterwarnings("error::gbdt_fast.DataWarning")

CONTAINERS = ("pandas", "polars", "array", "sparse", "csv")


def prepare_quietly(data, target, **arguments):
    with warnings.catch_warnings(action="ignore", category=gf.DataWarning):
        return gf.prepare(data, target, n_jobs=1, **arguments)


def list_unused_indices(dataset):
    return [index for index, column in enumerate(dataset.schema.columns) if column.unused_reason]


def make_table(rng, column, container, directory):
    """Return `column` among noise columns under a random name, its index, and its name there."""
    index = int(rng.integers(3))
    columns = [(f"noise {number}", rng.normal(size=len(column))) for number in range(2)]
    columns.insert(index, (name := str(rng.choice(NAMES)), column))
    frame = pd.DataFrame(dict(columns))
    if container in ("array", "sparse"):
        array = frame.to_numpy(float)
        return array if container == "array" else scipy.sparse.csr_array(array), index, f"x{index}"
    if container == "csv":
        frame.to_csv(directory / "table.csv", index=False)
        return directory / "table.csv", index, name
    return frame if container == "pandas" else pl.from_pandas(frame), index, name


def make_sorted_target(rng, n_rows, kind):
    if kind == "regression":
        return np.sort(rng.normal(size=n_rows)).round(3)[::-1]
    if kind == "blocks":
        return np.concatenate(
            [np.sort(block) for block in np.array_split(rng.random(n_rows) < 0.5, 3)]
        )
    if kind == "noisy":
        return (np.arange(n_rows) > n_rows / 2) ^ (rng.random(n_rows) < 0.02)
    return rng.permutation(["a", "b", "c", "d"])[np.sort(rng.integers(4, size=n_rows))]


@pytest.mark.parametrize("seed", range(40))
def test_counter_that_sorts_the_target_is_excluded(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([200, 900, 2500]))
    target = make_sorted_target(rng, n_rows, ("regression", "blocks", "noisy", "classes")[seed % 4])
    gaps = rng.geometric(rng.choice([1, 0.99, 0.3]), n_rows) * rng.choice([1, 10, -1])
    counter = gaps.cumsum() + rng.choice([0, 1900, 10**9])
    rows = rng.permutation(n_rows) if rng.random() < 0.6 else np.arange(n_rows)
    table, index, name = make_table(rng, counter[rows], CONTAINERS[seed % 5], tmp_path)
    dataset = prepare_quietly(table, target[rows])
    assert list_unused_indices(dataset) == [index]
    assert any(f"{name!r} is excluded as a row number" in text for text in dataset.warnings)


@pytest.mark.parametrize("variant", ["oversampled", "large gaps", "many batches", "missing"])
def test_irregular_counter_is_excluded(variant, rng, tmp_path, monkeypatch):
    n_rows = 40_000 if variant == "many batches" else 500
    frame = pd.DataFrame({"n": np.arange(n_rows), "x": rng.normal(size=n_rows).round(4)})
    frame["y"] = frame.n > 0.7 * n_rows
    if variant == "oversampled":
        frame = frame.sample(frac=3, replace=True, random_state=0)
    elif variant == "large gaps":
        frame["n"] = rng.integers(1, 10**5, n_rows).cumsum()
    elif variant == "missing":
        frame["n"] = frame.n.where(frame.n % 50 > 0)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 16)
    frame.to_csv(tmp_path / "table.csv", index=False)
    assert list_unused_indices(prepare_quietly(tmp_path / "table.csv", "y")) == [0]


def test_reported_score_of_a_table_sorted_by_class_holds_on_new_rows(rng):
    def draw_rows(n_rows):
        y = np.sort(rng.integers(2, size=n_rows))
        return pd.DataFrame({"seq": np.arange(n_rows), "x": y + rng.normal(size=n_rows), "y": y})

    with pytest.warns(gf.DataWarning, match="'seq' is excluded as a row number"):
        model = gf.train(draw_rows(1500).drop(index=7), "y", effort="low", n_jobs=1)
    new_auc = model.evaluate(draw_rows(5000).drop(columns="seq"))["auc"]
    assert new_auc > 0.73
    assert model.validation["metrics"]["auc"] == pytest.approx(new_auc, abs=0.04)


@pytest.mark.parametrize("effect", ["trend", "cycle", "interaction", "exact"])
@pytest.mark.parametrize("n_rows", [300, 3000])
def test_day_index_with_an_effect_is_kept_and_named(effect, n_rows, rng):
    day, x = rng.permutation(n_rows), rng.normal(size=n_rows)
    signal = {
        "trend": 2 * day / n_rows,
        "cycle": np.sin(day / 8),
        "interaction": x * np.sign(day - n_rows / 2),
        "exact": 1e6 * np.sqrt(day + 9),
    }[effect]
    table = {"day": day, "x": x, "y": signal + rng.normal(0, 0.5, n_rows)}
    with pytest.warns(gf.DataWarning, match="counter that is kept as a feature: 'day'"):
        assert not list_unused_indices(gf.prepare(table, "y"))
    for arguments in ({"time": "day"}, {"time": day}, {"features": ["day", "x"]}):
        assert not list_unused_indices(gf.prepare(table, "y", **arguments))


@pytest.mark.parametrize("seed", range(20))
def test_integer_measurements_are_kept_without_a_warning(seed):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([25, 100, 2000]))
    table = {
        "year": np.sort(rng.integers(1990, 2020, n_rows)),
        "shop_id": np.arange(n_rows) // 2,
        "number": rng.integers(10 ** rng.integers(1, 9), size=n_rows),
        "price": rng.lognormal(12, 1, n_rows).round(),
    }
    dataset = gf.prepare(table, table["year"] / 10 + rng.normal(size=n_rows))
    assert not list_unused_indices(dataset)


@pytest.mark.parametrize("seed", range(30))
def test_copy_of_a_metadata_array_is_treated_as_named(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([40, 600]))
    argument = ("target", "weight", "exposure", "offset", "groups", "target")[seed % 6]
    values = rng.integers(1, 60, n_rows) / rng.choice([1, 7])
    table, index, name = make_table(rng, values, CONTAINERS[seed % 5], tmp_path)
    arguments = {"target": rng.poisson(3, n_rows) + 0.5, "n_estimators": 3, "task": "regression"}
    with pytest.warns(gf.DataWarning, match=f"column {name!r} equals `{argument}`"):
        model = gf.train(table, **arguments | {argument: values})
    assert model.predictor.metadata_columns[argument] == [name]
    if not scipy.sparse.issparse(table):
        expected = gf.train(table, **arguments | {argument: name}).predict(table)
        assert_allclose(model.predict(table), expected)
    assert not model.importance().get(name)
    assert model.schema.columns[index].unused_reason


@pytest.mark.parametrize(
    "labels", [["no", "yes"], [False, True], [1, 2], pd.Categorical([3, 4]), ["1", "x"]]
)
def test_target_series_of_the_frame_is_no_feature(labels, rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "z": rng.normal(size=200)})
    frame["y"] = pd.Series(labels).take(rng.integers(2, size=200)).reset_index(drop=True)
    model = gf.train(frame, frame.y, n_estimators=3)
    assert model.evaluate(frame) == gf.train(frame, "y", n_estimators=3).evaluate(frame)
    assert_array_equal(model.predict(frame[["x", "z"]].to_numpy()), model.predict(frame))
    with pytest.warns(gf.DataWarning, match="column 'label' equals `target`"):
        duplicated = gf.train(frame.assign(label=frame.y), "y", n_estimators=3)
    assert_array_equal(duplicated.predict_proba(frame), model.predict_proba(frame))


def test_rate_at_unit_exposure_ignores_the_exposure_column(rng):
    frame = pd.DataFrame({"x": rng.normal(size=2000), "years": rng.uniform(0.1, 4, 2000)})
    claims = rng.poisson(0.5 * frame.years)
    with pytest.warns(gf.DataWarning, match="'years' equals `exposure`"):
        model = gf.train(frame.astype(np.float32), claims, exposure=frame.years, n_estimators=5)
    assert_array_equal(model.predict(frame, exposure=1), model.predict(frame[["x"]], exposure=1))
    assert model.predict(frame, exposure=1).mean() == pytest.approx(0.5, rel=0.1)
    kept = gf.prepare(frame, claims, exposure=frame.years, features=["x", "years"])
    assert not list_unused_indices(kept)


@pytest.mark.parametrize("seed", range(20))
def test_almost_perfect_predictor_is_kept_and_named(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([400, 3000]))
    values = rng.normal(size=n_rows)
    is_positive = values > 0.8
    column, target = (
        (np.exp(values), values + rng.normal(0, 0.02, n_rows)),
        (values, np.abs(values) > 1),
        (np.where(is_positive, rng.random(n_rows), np.nan), is_positive),
        (np.where(is_positive, 7, rng.integers(5, size=n_rows)), np.where(is_positive, "a", "b")),
    )[seed % 4]
    table, _, name = make_table(rng, column, CONTAINERS[seed % 5], tmp_path)
    with pytest.warns(gf.DataWarning, match=f"column {name!r} alone predicts") as caught:
        assert not list_unused_indices(gf.prepare(table, target))
    assert caught[0].message.kind is gf.WarningKind.LEAKAGE


def test_relabeled_target_is_named_but_duplicate_rows_are_not(rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "z": rng.normal(size=200)})
    frame["status"] = rng.choice(["open", "paid", "late"], 200)
    with pytest.warns(gf.DataWarning, match="column 'status' alone predicts"):
        gf.prepare(frame, frame.status == "late")
    assert gf.prepare(pd.concat([frame] * 60), "status").warnings == ()


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(60),
        pd.Index([f"k{row // 2}" for row in range(60)]),
        pd.Index([*range(58), "total", None]),
        pd.date_range("2020-01-01", periods=60),
        pd.MultiIndex.from_product([range(6), list("abcdefghij")]),
    ],
)
def test_indexes_with_the_same_labels_in_different_orders_are_an_error(index, rng):
    frame = pd.DataFrame(rng.random((60, 2)), index, ["x", "z"])
    y, weight = (pd.Series(rng.random(60), index) for _ in range(2))
    reordered = frame.sort_values("x")
    model = gf.train(frame, y, n_estimators=1)
    for call in (
        lambda: gf.prepare(reordered, y),
        lambda: gf.prepare(frame, reordered * 2),
        lambda: gf.prepare(frame.to_numpy(), y, weight=weight.sort_values()),
        lambda: gf.prepare({"x": frame.x, "z": reordered.z}, y.to_numpy()),
        lambda: gf.train(frame, y, valid=(reordered, y), n_estimators=1),
        lambda: model.evaluate(reordered, y),
        lambda: model.predict(reordered, offset=weight),
    ):
        with pytest.raises(gf.InputError, match="same labels in different orders"):
            call()
    assert gf.prepare(reordered, y.to_numpy()).n_rows == 60
    assert gf.prepare(frame[30:].reset_index(drop=True), y[30:]).n_rows == 30


@pytest.mark.parametrize("n_stores", [30, 1500])
def test_id_candidates_are_ranked_by_their_values(n_stores, rng, monkeypatch):
    monkeypatch.setattr(raw_column_selection, "_MAX_ID_CANDIDATE_CELLS", 0)
    table = {f"key {index} id": rng.integers(200, size=5000) for index in range(12)}
    table["store"] = rng.integers(n_stores, size=5000)
    y = rng.normal(size=n_stores)[table["store"]] + table["key 0 id"] / 50 + rng.normal(size=5000)
    candidates = gf.prepare(table, y).id_candidates
    assert len(candidates) == 4
    assert 12 in candidates
