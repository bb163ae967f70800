"""Continued training: scores and intervals on partly old rows, new categories and new columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.dataset.row_filter import SEEN_ROWS_KEY

OVERFIT = {"n_estimators": 40, "learning_rate": 0.3, "min_samples_leaf": 2, "n_jobs": 1}
EARLY_STOPPING = {"n_estimators": 20, "early_stopping_rounds": 3, "validation_fraction": 0.2}


def draw_rows(rng, n_rows, shops=range(5), shop_effect=1.0):
    shop = rng.choice(shops, n_rows)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    frame["shop"] = [f"shop {number}" for number in shop]
    frame["y"] = frame.a + shop_effect * np.sin(shop * 2.4) + rng.normal(0, 0.5, n_rows)
    return frame


def get_seen_mask(model, *data):
    return gf.prepare(*data, init_model=model).metadata.auxiliary_columns[SEEN_ROWS_KEY]


@pytest.mark.parametrize("container", ["polars", "csv", "float32", "array", "sparse"])
def test_training_rows_are_recognized_in_any_container_and_order(container, rng, tmp_path):
    n_old, n_new = rng.integers(100, 2000, 2)
    frame = draw_rows(rng, n_old + n_new).drop(columns="shop")
    frame.loc[::7, "b"] = np.nan
    model = pickle.loads(pickle.dumps(gf.train(frame[:n_old], "y", n_estimators=1)))
    frame = frame.sample(frac=0.7, random_state=0)
    frame.to_csv(tmp_path / "table.csv", index=False)
    features = frame[["a", "b", "c"]].to_numpy()
    data = {
        "polars": (pl.from_pandas(frame[["y", "c", "b", "a"]]),),
        "csv": (tmp_path / "table.csv",),
        "float32": (frame.astype(np.float32),),
        "array": (features, frame.y),
        "sparse": (scipy.sparse.csr_array(features), frame.y),
    }[container]
    is_seen = get_seen_mask(model, *data)
    assert is_seen[frame.index < n_old].all()
    assert is_seen[frame.index >= n_old].mean() < 0.2


def test_rows_of_every_earlier_training_are_recognized(rng):
    batches = [draw_rows(rng, 300, range(5 + index)) for index in range(8)]
    model = None
    for batch in batches:
        model = gf.train(batch, "y", init_model=model, n_estimators=1)
    is_seen = get_seen_mask(model, pd.concat([*batches, draw_rows(rng, 1000)]))
    assert is_seen[:2400].all()
    assert is_seen[2400:].mean() < 0.2
    assert not get_seen_mask(model, draw_rows(rng, 1000)).any()


@pytest.mark.parametrize(
    ("old_fraction", "n_new", "n_shops"), [(1, 250, 5), (1, 900, 60), (0.2, 200, 60)]
)
def test_reported_score_on_old_and_new_rows_holds_on_fresh_rows(old_fraction, n_new, n_shops, rng):
    old, new, fresh = (draw_rows(rng, n_rows, range(n_shops)) for n_rows in (2500, n_new, 4000))
    model = gf.train(old, "y", **OVERFIT)
    table = pd.concat([old.sample(frac=old_fraction, random_state=0), new])
    table = table.sample(frac=1, random_state=0)
    continued = gf.train(table, init_model=model, **EARLY_STOPPING)
    fresh_rmse = continued.evaluate(fresh)["rmse"]
    assert model.evaluate(old)["rmse"] < 0.7 * fresh_rmse
    relative_error = (2 * continued.validation["rows"]) ** -0.5
    assert continued.validation["metrics"]["rmse"] > fresh_rmse * (1 - 2.5 * relative_error)
    result = gf.cross_validate(table, init_model=model, folds=2, n_estimators=1)
    assert result.scores["rmse"] > 0.85 * fresh_rmse


def test_holdout_of_new_rows_follows_time(rng):
    table = draw_rows(rng, 1500).assign(day=np.arange(1500) // 5)
    model = gf.train(table[:1200], "y", time="day", **OVERFIT)
    continued = gf.train(table, init_model=model, **EARLY_STOPPING)
    assert 70 < continued.validation["rows"] <= 100
    assert continued.validation["metrics"]["rmse"] > 0.5


def test_score_is_withheld_or_qualified_without_known_new_rows(rng):
    table = draw_rows(rng, 500)
    model = gf.train(table, "y", n_estimators=2)
    with pytest.warns(gf.DataWarning, match="no validation score is reported"):
        assert gf.train(table, init_model=model, **EARLY_STOPPING).validation == {}
    with pytest.raises(gf.InputError, match="cannot be cross-validated"):
        gf.cross_validate(table, init_model=model, n_estimators=1)
    words = rng.choice(["red", "tan", "sky", "sea", "fog", "ash"], (500, 9))
    texts = {"note": [" ".join(row) for row in words], "y": table.y}
    text_model = gf.train(texts, "y", n_estimators=2, text_features=["note"])
    with pytest.warns(gf.DataWarning, match="optimistic if `init_model` was trained on these"):
        gf.train(texts, init_model=text_model, **EARLY_STOPPING)


@pytest.mark.parametrize("n_new", [0, 150, 1500])
def test_intervals_are_kept_and_cover_fresh_rows(n_new, rng):
    old, fresh = draw_rows(rng, 1500), draw_rows(rng, 3000)
    model = gf.train(old, "y", intervals=True, **OVERFIT)
    table = pd.concat([old, draw_rows(rng, n_new)]) if n_new else old
    continued = gf.train(table, init_model=model, n_estimators=2)
    lower, upper = continued.predict_interval(fresh, coverage=0.8).T
    assert fresh.y.between(lower, upper).mean() == pytest.approx(0.8, abs=0.06)
    assert (continued.predictor.calibration is model.predictor.calibration) == (n_new < 300)


def test_few_old_rows_do_not_leak_through_target_encodings(rng):
    old, fresh = (draw_rows(rng, 3000, range(400), 0.4) for _ in range(2))
    model = gf.train(old, "y", n_estimators=30, on_unknown="ignore")
    continued = gf.train(old[:900], init_model=model, n_estimators=10, on_unknown="ignore")
    schema = continued.schema
    new_nodes = continued.predictor.forest.nodes[len(model.predictor.forest.nodes) :]
    names = set(map(schema.get_feature_name, new_nodes["feature"][new_nodes["left"] > 0]))
    assert "shop (target mean)" in set(map(schema.get_feature_name, range(schema.n_features)))
    assert "shop (target mean)" not in names
    assert continued.evaluate(fresh)["rmse"] < 1.05 * model.evaluate(fresh)["rmse"]


@pytest.mark.parametrize(("n_old", "n_new"), [(2, 1), (10, 10), (28, 10), (60, 10)])
@pytest.mark.parametrize("has_rare_shops", [False, True])
def test_new_rounds_use_new_categories(n_old, n_new, has_rare_shops, rng, tmp_path):
    old = draw_rows(rng, 2000, range(n_old))
    if has_rare_shops:
        old.loc[:29, "shop"] = [f"rare {row}" for row in range(30)]
    old.loc[30:60, "shop"] = None
    new, fresh = (draw_rows(rng, 2000, range(n_old + n_new)) for _ in range(2))
    settings = {"n_estimators": 30, "learning_rate": 0.2, "max_leaves": 12, "n_jobs": 1}
    model = gf.train(old, "y", **settings)
    gf.train(new, init_model=model, n_estimators=30).save(tmp_path / "model.gbdt")
    continued = gf.load(tmp_path / "model.gbdt")
    unknown = pd.concat([fresh, old, fresh.assign(shop="unknown")])
    assert_allclose(
        continued.predict(unknown, rounds=30, on_unknown="ignore"),
        model.predict(unknown, on_unknown="ignore"),
    )
    new_shops = fresh[~fresh.shop.isin(old.shop)]
    scratch = gf.train(new, "y", **settings)
    assert continued.evaluate(new_shops)["rmse"] < 1.12 * scratch.evaluate(new_shops)["rmse"]


def test_pair_encodings_keep_their_values_when_categories_are_added(rng):
    def draw_pairs(n_codes):
        first, second = rng.integers(n_codes, size=(2, 6000))
        y = np.sin(first * second) + rng.normal(0, 0.1, 6000)
        return {"p": [f"p{code}" for code in first], "q": [f"q{code}" for code in second], "y": y}

    old = draw_pairs(35)
    model = gf.train(old, "y", n_estimators=3, combinations=True)
    assert any(len(feature.sources) == 2 for feature in model.schema.derived_features)
    continued = gf.train(draw_pairs(40), init_model=model, n_estimators=0)
    assert len(continued.schema.columns[1].categories) == 40
    assert_array_equal(continued.predict(old), model.predict(old))


@pytest.mark.parametrize(
    ("constant", "values"),
    [
        (0, [0, 1]),
        ("no", ["no", "yes"]),
        (None, ["no", "yes"]),
        (np.nan, [2.5, np.nan]),
        (pd.Timestamp("2024-01-01"), pd.to_datetime(["2024-01-01", "2024-06-01"])),
    ],
)
@pytest.mark.filterwarnings("ignore:constant or empty")
def test_new_rounds_use_a_once_constant_column(constant, values, rng):
    def draw_varying_rows():
        frame, is_second = draw_rows(rng, 800), rng.integers(2, size=800)
        return frame.assign(flag=pd.Series(values).to_numpy()[is_second], y=frame.y + 4 * is_second)

    model = gf.train(draw_rows(rng, 800).assign(flag=constant, one=1), "y", n_estimators=30)
    continued = gf.train(draw_varying_rows().assign(one=1), init_model=model, n_estimators=30)
    assert pickle.loads(pickle.dumps(continued)).evaluate(draw_varying_rows())["r2"] > 0.9
    assert model.schema.columns[4].unused_reason
