import contextlib

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
from numpy.testing import assert_allclose

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

QUOTED_NAME = 'monthly "bill"'
TABLE = (
    make_customers()
    .drop("joined")
    .rename({"bill": QUOTED_NAME})
    .with_columns(
        town=pl.when(pl.int_range(1500) % 9 > 0).then("town"),
        floor=pl.int_range(1500) % 5 * 10,
        calls=pl.col("spend").exp().round(),
        fraction=1 / (1 + (-pl.col("spend")).exp()),
    )
)
FEATURES = ["plan", "town", "age", QUOTED_NAME, "member", "floor"]


def export_to_booster(model, directory):
    model.to_lightgbm(directory / "model.txt")
    return lightgbm.Booster(model_file=directory / "model.txt")


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("spend", {}),
        ("spend", {"n_estimators": 0}),
        ("spend", {"quantile": 0.8}),
        ("calls", {"loss": "tweedie"}),
        ("fraction", {"loss": "log_loss"}),
        ("status", {"positive_class": "Churned"}),
        ("plan", {"features": FEATURES[1:]}),
        ("plan", {"features": FEATURES[1:], "shared_trees": True}),
    ],
    ids=str,
)
def test_exported_and_reimported_models_match_predictions(target, settings, tmp_path):
    defaults = {"n_estimators": 12, "features": FEATURES, "categorical_features": ["floor"]}
    model = gf.train(TABLE, target, **defaults | settings)
    booster = export_to_booster(model, tmp_path)
    rows = TABLE.select(model.columns).to_pandas()
    rows.loc[::7, "floor"] = 7
    rows.loc[::11, "town"] = "unseen"
    rows.loc[::13, QUOTED_NAME] = np.nan
    rows = rows.astype({name: "category" for name in ("plan", "town", "floor") if name in rows})
    predict = model.predict if model.classes is None else model.predict_proba
    expected = predict(rows, on_unknown="ignore")
    if target == "status":
        expected = expected[:, 0]  # LightGBM returns only the positive class's probability.
    assert_allclose(booster.predict(rows), expected, rtol=0, atol=1e-9)
    reimported_scores = gf.import_model(tmp_path / "model.txt").predict_raw(
        rows.set_axis(booster.feature_name(), axis=1), on_unknown="ignore"
    )
    expected_scores = model.predict_raw(rows, on_unknown="ignore")
    assert_allclose(reimported_scores, expected_scores, rtol=0, atol=1e-9)


def test_export_command_matches_at_thresholds_and_in_shap_tree_explainer(run_cli):
    X, y = make_regression_data(1000, missing=0.1)
    model = gf.train(X, y + np.isnan(X[:, 2]), n_estimators=9)
    model.save("model.gbdt")
    run_cli("export", "model.gbdt", "--output", "model.txt")
    booster = lightgbm.Booster(model_file="model.txt")
    thresholds = model.forest.thresholds
    boundary_values = np.concatenate([thresholds, np.nextafter(thresholds, 9), [np.inf, -np.inf]])
    rows = np.tile(boundary_values[:, None], 5)
    assert_allclose(booster.predict(rows), model.predict(rows), rtol=0, atol=1e-9)
    explainer = shap.TreeExplainer(booster)
    assert_allclose(explainer.shap_values(X[:50]), model.shap_values(X[:50])[0], atol=1e-9)


def test_unseen_category_gets_next_code_and_warning(tmp_path, rng):
    users = np.array([f"user {user_id}" for user_id in rng.zipf(1.4, 2000)], object)
    users[::5] = None
    model = gf.train({"user": users}, np.arange(2000) % 5 * 0.7, n_estimators=5)
    with pytest.warns(gf.DataWarning, match="unseen category as missing.*'user'"):
        booster = export_to_booster(model, tmp_path)
    unseen_code = len(booster.pandas_categorical[0])
    expected = model.predict({"user": ["unseen", None]}, on_unknown="ignore")
    assert_allclose(booster.predict([[unseen_code], [np.nan]]), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": ["joined"]}, "the .*'joined'.*`drop`"),
        ({"features": ["bill"], "quantile": [0.1, 0.9]}, "multiple quantiles"),
        ({"features": ["bill"], "offset": 1}, "an `offset`"),
        ({"features": ["with_sentinel"]}, "the .*'with_sentinel'.*`categorical_features`"),
    ],
)
def test_unsupported_feature_is_named_in_error(settings, message, tmp_path):
    spend = pl.col("spend")
    table = make_customers().with_columns(
        with_sentinel=pl.when(spend > 2)
        .then(pl.lit("high"))
        .when(spend > -2)
        .then(pl.col("bill").cast(str))
    )
    has_sentinel = "with_sentinel" in settings["features"]
    with pytest.warns(gf.DataWarning) if has_sentinel else contextlib.nullcontext():
        model = gf.train(table, "spend", n_estimators=5, **settings)
    with pytest.raises(gf.InputError, match=f"cannot represent {message}"):
        model.to_lightgbm(tmp_path / "model.txt")


@pytest.mark.parametrize("categories", [["10001", "10002", "94110"], ["true", "false"], [1, 2, 3]])
def test_exported_categories_keep_training_type(categories, tmp_path):
    table = pd.DataFrame({"zip": pd.Categorical(categories * 100)})
    y = np.resize(np.sqrt(np.arange(len(categories))), len(table))
    model = gf.train(table, y, loss="squared_error", n_estimators=5)
    assert_allclose(export_to_booster(model, tmp_path).predict(table), model.predict(table))


def test_interval_categories_are_exported_as_strings_with_warning(tmp_path):
    table = pd.DataFrame({"band": pd.cut(np.arange(200), 4)})
    model = gf.train(table, np.arange(200.0), n_estimators=2)
    with pytest.warns(gf.DataWarning, match="categories of 'band' as stripped strings"):
        model.to_lightgbm(tmp_path / "model.txt")
