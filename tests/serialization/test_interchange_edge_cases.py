"""Imported and exported models agree with the other library on unusual categories and values."""

import json

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from numpy.testing import assert_allclose

import gbdt_fast as gf

LIGHTGBM_PARAMETERS = {
    "n_estimators": 4,
    "min_child_samples": 1,
    "min_data_per_group": 1,
    "cat_smooth": 0,
    "max_cat_to_onehot": 32,
    "n_jobs": 1,
    "verbose": -1,
}
XGBOOST_PARAMETERS = {"n_estimators": 4, "enable_categorical": True, "n_jobs": 1}
SETTINGS = {"n_estimators": 5, "n_jobs": 1, "loss": "squared_error"}


def export_to_booster(model, directory):
    model.to_lightgbm(directory / "model.txt")
    return lightgbm.Booster(model_file=directory / "model.txt")


def import_through_file(source, directory):
    gf.import_model(source).save(directory / "model.gbdt")
    return gf.load(directory / "model.gbdt")


@pytest.mark.parametrize(
    ("n_categories", "limit"), [(2, 2), (4, 4), (9, 70), (32, 40), (33, 1000), (90, 100_000)]
)
def test_exported_integer_categories_are_their_own_codes(n_categories, limit, tmp_path):
    rng = np.random.default_rng(n_categories)
    categories = rng.choice(limit, n_categories, replace=False)
    indices = rng.permutation(np.arange(n_categories).repeat(rng.integers(15, 40, n_categories)))
    X = np.column_stack([categories[indices], rng.random(len(indices))])
    X[::17, 0] = np.nan
    y = rng.normal(size=n_categories)[indices] + X[:, 1]
    model = gf.train(X, y, categorical_features=[0], **SETTINGS)
    booster = export_to_booster(model, tmp_path)
    X[::5, 0] = rng.integers(limit + 3, size=len(X[::5]))  # Mostly unseen.
    expected = model.predict(X, on_unknown="ignore")
    frame = pd.DataFrame(X).astype({0: "Int64"}).astype({0: "category"})
    assert_allclose(booster.predict(X), expected, atol=1e-9)
    assert_allclose(booster.predict(frame), expected, atol=1e-9)
    assert_allclose(gf.import_model(booster).predict(X, on_unknown="ignore"), expected, atol=1e-9)


def test_exported_boolean_categories_are_their_own_codes(tmp_path):
    flags = np.arange(200) % 4 > 0
    frame = pd.DataFrame({"flag": pd.Categorical(flags)})
    model = gf.train(frame, flags * 2.5, **SETTINGS)
    booster = export_to_booster(model, tmp_path)
    for data in (frame, flags[:, None]):
        assert_allclose(booster.predict(data), model.predict(frame))


@pytest.mark.parametrize("categories", [[-1, 0, 1], [0.5, 1, 2], [1, 2, 1 << 20]])
def test_export_names_numeric_categories_that_cannot_be_codes(categories, tmp_path):
    frame = pd.DataFrame({"code": pd.Categorical(categories * 60)})
    model = gf.train(frame, [3.0, 1.0, 2.0] * 60, **SETTINGS)
    with pytest.warns(gf.DataWarning, match="numeric categories of 'code'"):
        booster = export_to_booster(model, tmp_path)
    assert_allclose(booster.predict(frame), model.predict(frame))


@pytest.mark.parametrize("scale", [1e-300, -1e-50, 1e-40, 1e-35, 1e-30, -1.0])
def test_export_is_exact_or_rejects_tiny_feature(scale, tmp_path, rng):
    steps = rng.choice([-3, -1, 0, 1, 2], 300)
    frame = pd.DataFrame({"sign": rng.choice([-1.0, 1.0], 300), "tiny": steps * scale})
    model = gf.train(frame, steps + frame["sign"], **SETTINGS)
    if abs(scale) <= 1e-35:
        with pytest.raises(gf.InputError, match=r"represent the splits of 'tiny'.*1e-35"):
            model.to_lightgbm(tmp_path / "model.txt")
    else:
        assert_allclose(export_to_booster(model, tmp_path).predict(frame), model.predict(frame))


@pytest.mark.parametrize(
    "estimator",
    [lightgbm.LGBMRegressor(**LIGHTGBM_PARAMETERS), xgboost.XGBRegressor(**XGBOOST_PARAMETERS)],
)
def test_imported_splits_at_zero_are_exported(estimator, tmp_path, rng):
    X = rng.integers(-1, 2, (200, 1)).astype(float)
    model = gf.import_model(estimator.fit(X, X[:, 0]))
    assert_allclose(export_to_booster(model, tmp_path).predict(X), estimator.predict(X), atol=1e-6)


@pytest.mark.parametrize("key", ["values", "utf8_bytes"])
def test_xgboost_text_categories_are_read_in_both_layouts(key, tmp_path):
    """XGBoost stores signed bytes under "values" up to 3.4, and unsigned "utf8_bytes" from 3.5."""
    towns = ["café", "東京", "x"]
    table = pl.DataFrame({"x": [0.0] * 60, "town": pl.Series(towns * 20, dtype=pl.Enum(towns))})
    estimator = xgboost.XGBRegressor(**XGBOOST_PARAMETERS).fit(table, [1, 5, 2] * 20)
    document = json.loads(estimator.get_booster().save_raw("json"))
    encoded = np.frombuffer("".join(towns).encode(), np.int8 if key == "values" else np.uint8)
    document["learner"]["gradient_booster"]["model"]["cats"]["enc"] = [
        {"offsets": [], key: []},
        {"offsets": [0, 5, 11, 12], key: encoded.tolist()},
    ]
    (tmp_path / "model.json").write_text(json.dumps(document))
    model = gf.import_model(tmp_path / "model.json")
    assert_allclose(model.predict(table), estimator.predict(table), atol=1e-5)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_xgboost_integer_categories_keep_their_sign(dtype, suffix, tmp_path):
    values = np.array([np.iinfo(dtype).min, 7, np.iinfo(dtype).max] * 20, dtype)
    frame = pd.DataFrame({"code": pd.Categorical(values)})
    estimator = xgboost.XGBRegressor(**XGBOOST_PARAMETERS).fit(frame, [1, 5, 2] * 20)
    estimator.save_model(tmp_path / f"model.{suffix}")
    model = gf.import_model(tmp_path / f"model.{suffix}")
    assert_allclose(model.predict(frame), estimator.predict(frame), atol=1e-5)


@pytest.mark.parametrize(
    ("objective", "label"),
    [
        ("binary:logistic", 0),
        ("binary:logistic", 1),
        ("reg:logistic", 0.99999),
        ("count:poisson", 0),
        ("count:poisson", 1e-9),
        ("reg:gamma", 1e-9),
    ],
)
def test_xgboost_model_of_a_constant_target_is_imported(objective, label, tmp_path, rng):
    X = rng.random((50, 2))
    data = xgboost.DMatrix(X, np.full(50, label))
    booster = xgboost.train({"objective": objective, "nthread": 1}, data, 2)
    scores = import_through_file(booster, tmp_path).predict_raw(X)
    expected = booster.predict(data, output_margin=True)
    assert_allclose(scores.clip(-80), expected.clip(-80), atol=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [lightgbm.LGBMClassifier(**LIGHTGBM_PARAMETERS), xgboost.XGBClassifier(**XGBOOST_PARAMETERS)],
)
def test_one_class_estimator_is_imported(estimator, tmp_path, rng):
    X = rng.random((50, 2))
    model = import_through_file(estimator.fit(X, np.zeros(50, int)), tmp_path)
    assert model.predict(X).tolist() == [0] * 50
    assert_allclose(model.predict_proba(X), estimator.predict_proba(X), atol=1e-6)


def test_one_class_model_without_a_second_class_is_rejected(rng):
    X = rng.random((50, 2))
    with pytest.raises(gf.InputError, match=r"2 classes but only the labels \['a'\]"):
        gf.import_model(lightgbm.LGBMClassifier(**LIGHTGBM_PARAMETERS).fit(X, ["a"] * 50))
    parameters = {"objective": "multi:softprob", "num_class": 1, "nthread": 1}
    with pytest.raises(gf.InputError, match="`num_class`=1"):
        gf.import_model(xgboost.train(parameters, xgboost.DMatrix(X, np.zeros(50)), 1))


@pytest.mark.parametrize("exponent", [24, 26, 30, 40])
def test_large_integers_are_rounded_as_in_lightgbm(exponent, tmp_path):
    rng = np.random.default_rng(exponent)
    spacing = 1 << (exponent - 23)
    X = (1 << exponent) + rng.integers(8 * spacing, size=(300, 1))
    estimator = lightgbm.LGBMRegressor(**LIGHTGBM_PARAMETERS)
    booster = estimator.fit(X.astype(float), X[:, 0] - X.min()).booster_
    model = import_through_file(booster, tmp_path)
    assert (booster.predict(X) != booster.predict(X.astype(float))).any()
    for data in (X, X[:1], X.astype(np.uint64), X.tolist(), X.astype(float), pd.DataFrame(X)):
        assert_allclose(model.predict(data), booster.predict(data), rtol=1e-12)


@pytest.mark.parametrize(
    "categories",
    [
        ["", " ", "a"],
        [" ", "  ", "\t"],
        ["a", "a ", " a", "b "],
        ["1", " 1", ""],
        ["2", "1"],
        ["é", "e\u0301"],
    ],
    ids=ascii,
)
def test_categories_that_differ_in_whitespace_stay_distinct(categories, tmp_path, rng):
    indices = rng.integers(len(categories) + 1, size=400)
    cells = np.array([*categories, None], object)[indices]
    frame = pd.DataFrame({"town": pd.Categorical(cells)})
    estimator = lightgbm.LGBMRegressor(**LIGHTGBM_PARAMETERS).fit(frame, indices**2)
    expected = estimator.predict(frame)
    assert len(set(expected)) == len(categories) + 1
    model = import_through_file(estimator, tmp_path)
    strings = pl.DataFrame({"town": cells.tolist()})
    tables = [
        *(frame.astype(dtype) for dtype in ("category", object, "str")),
        *(strings.cast(dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(categories))),
        strings.to_dicts(),
    ]
    for table in tables:
        for n_rows in (1, 7, 400):
            assert_allclose(model.predict(table[:n_rows], on_unknown="error"), expected[:n_rows])
    for index in range(len(categories)):  # No other spelling is in the batch.
        rows = indices == index
        assert_allclose(model.predict(strings.filter(rows)), expected[rows])
    assert_allclose(export_to_booster(model, tmp_path).predict(frame), expected)
