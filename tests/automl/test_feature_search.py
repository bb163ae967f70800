"""The features that AutoML adds: interaction features, ID encodings and time trends."""

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.automl import training as automl_training
from gbdt_fast.feature_engineering.interactions import InteractionFeature
from tests.tables import get_model_bytes


def make_interaction_data(n_rows, seed=0):
    """Return data whose target depends on a small difference of two large columns, and a ratio."""
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(n_rows, 5)).round(2) + 0.5
    X[:, 0] = (100 * X[:, 1] + rng.normal(size=n_rows)).round(2)
    X[:, 1] *= 100
    return X, X[:, 0] - X[:, 1] + 2 * np.log(X[:, 2] / X[:, 3]) + rng.normal(0, 0.2, n_rows)


def make_id_table(n_rows, seed=0):
    """Return a table with two integer ID columns, whose numeric order is uninformative."""
    effect_rng = np.random.default_rng(9)
    rng = np.random.default_rng(seed)
    store, product, age = (rng.integers(size, size=n_rows) for size in (600, 900, 80))
    effects = effect_rng.normal(size=600)[store] + effect_rng.normal(size=900)[product]
    sales = effects + np.sin(age / 15) + rng.normal(0, 0.3, n_rows)
    return pl.DataFrame(
        {"store": store * 7, "product": product + 10**12, "age": age, "sales": sales}
    )


def make_time_series(n_days, slope=0.05):
    """Return four rows per day, with a linear trend and a weekly effect."""
    rng = np.random.default_rng(0)
    days = np.arange(n_days).repeat(4)
    price = rng.normal(size=len(days))
    demand = slope * days + 2 * (days % 7 == 0) + price + rng.normal(0, 0.5, len(days))
    return pl.DataFrame(
        {"day": np.datetime64("2020-01-01") + days, "price": price, "demand": demand}
    )


def get_interaction_sources(model):
    return [
        set(feature.sources)
        for feature in model.schema.derived_features
        if isinstance(feature, InteractionFeature)
    ]


def predict_raw_with_onnx(model, inputs, directory):
    """Call this last in a test: it skips the rest where ONNX Runtime is not installed."""
    model.to_onnx(directory / "model.onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    return onnxruntime.InferenceSession(directory / "model.onnx").run(["raw"], inputs)[0][:, 0]


X, Y = make_interaction_data(2000)
X_TEST, Y_TEST = make_interaction_data(1000, seed=1)


@pytest.fixture(scope="module")
def model():
    return gf.train(X, Y)


def test_interaction_features_reduce_test_error(model):
    baseline = gf.train(X, Y, combinations=False)
    assert not baseline.schema.derived_features
    baseline_rmse = baseline.evaluate(X_TEST, Y_TEST)["rmse"]
    assert model.evaluate(X_TEST, Y_TEST)["rmse"] < 0.45 * baseline_rmse


def test_difference_of_two_dates_is_learned(rng):
    start = rng.integers(3000, size=1500)
    duration = rng.integers(9, size=1500)
    table = {
        "start": start.astype("datetime64[D]"),
        "end": (start + duration).astype("datetime64[D]"),
    }
    assert gf.cross_validate(table, duration > 4, folds=2).scores["accuracy"] > 0.99


def test_interaction_predictions_are_identical_across_input_formats(model, tmp_path):
    rows = X_TEST[:60].copy()
    rows[:10].flat[::3] = np.resize([np.nan, 0.0, -0.0, np.inf, -np.inf, 1e308, -1], 17)
    expected = model.predict(rows)
    model.save(tmp_path / "model.gbdt")
    for data in (np.asfortranarray(rows), scipy.sparse.csr_array(rows), pl.DataFrame(rows)):
        assert_array_equal(model.predict(data), expected)
    assert_array_equal([model.predict(row[None])[0] for row in rows], expected)
    records = [dict(zip(model.columns, row, strict=True)) for row in rows.tolist()]
    assert_array_equal([model.predict(record)[0] for record in records], expected)
    assert_array_equal(gf.load(tmp_path / "model.gbdt").predict(rows), expected)
    assert_allclose(predict_raw_with_onnx(model, {"X": rows}, tmp_path), expected, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_interaction_features_support_sparse_input_of_any_dtype(dtype, rng):
    counts = rng.integers(100, size=(1000, 4))
    target = counts[:, 0] - counts[:, 1] + 0.0
    sparse = scipy.sparse.csr_array(counts.astype(dtype))
    model = gf.train(counts, target + rng.normal(size=1000), valid=(sparse, target))
    assert get_interaction_sources(model)
    assert_array_equal(model.predict(sparse), model.predict(counts))


def test_max_depth_one_disables_interaction_features():
    model = gf.train(X[:500], Y[:500], max_depth=1, learning_rate=0.5, early_stopping_rounds=2)
    assert not model.schema.derived_features


def test_explanations_attribute_interaction_features_to_input_columns(model):
    rows = X_TEST[:50]
    shap_values, base_values = model.shap_values(rows)
    assert_allclose(shap_values.sum(axis=1) + base_values, model.predict(rows), atol=1e-9)
    assert_allclose(model.shap_interactions(rows).sum(axis=2), shap_values, atol=1e-9)
    assert list(model.importance())[-1] == "x4"
    dependence = model.partial_dependence(X_TEST, "x2").predictions
    assert dependence[-1] - dependence[0] > 3
    assert "x0 & x1 (difference)" in {
        name.replace("x1 & x0", "x0 & x1") for name in model.trees_frame()["feature"].drop_nulls()
    }


def test_lightgbm_export_error_suggests_disabling_combinations(model, tmp_path):
    with pytest.raises(gf.InputError, match="`combinations`=False"):
        model.to_lightgbm(tmp_path / "model.txt")
    gf.train(X, Y, combinations=False).to_lightgbm(tmp_path / "model.txt")


def test_monotone_column_is_excluded_from_interaction_features():
    model = gf.train(X, Y, monotone_constraints={2: 1})
    assert get_interaction_sources(model)
    assert not any(2 in sources for sources in get_interaction_sources(model))
    assert (np.diff(model.partial_dependence(X, 2, 50).predictions) >= 0).all()


def test_interaction_features_respect_interaction_constraints():
    model = gf.train(X, Y, interaction_constraints=[[0, 1], [2, 4]])
    assert {0, 1} in get_interaction_sources(model)
    interacts = np.abs(model.shap_interactions(X[:100])).max(axis=0) > 1e-12
    assert {*zip(*np.triu(interacts, 1).nonzero(), strict=True)} <= {(0, 1), (2, 4)}


def test_prepared_dataset_gives_identical_interaction_features(model):
    dataset = gf.prepare(X, Y, n_estimators=5)
    assert_array_equal(gf.train(dataset, n_estimators="auto").predict(X), model.predict(X))


@pytest.mark.parametrize("large_table_rows", [1000, automl_training.LARGE_TABLE_ROWS])
def test_integer_id_columns_are_target_encoded(large_table_rows, monkeypatch, tmp_path):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", large_table_rows)
    table = make_id_table(15_000)
    test_table = make_id_table(2000, seed=1)
    model = gf.train(table, "sales")
    numeric_model = gf.train(table, "sales", numeric_features=["store", "product"])
    assert model.evaluate(test_table)["rmse"] < 0.6 * numeric_model.evaluate(test_table)["rmse"]
    features = model.schema.derived_features
    assert {feature.sources for feature in features if feature.kind == "mean"} >= {(0,), (1,)}
    assert (2,) not in {feature.sources for feature in features}
    rows = test_table.head(30).drop("sales").cast(pl.Float64)
    rows = rows.with_columns(
        store=pl.Series([np.nan, 7.5, -7, 1e300, np.inf, 3, *rows["store"][6:]], strict=False)
    )
    expected = model.predict(rows, on_unknown="ignore")
    assert_array_equal(
        [model.predict(row, on_unknown="ignore")[0] for row in rows.to_dicts()], expected
    )
    inputs = {name: rows[name].to_numpy() for name in rows.columns}
    assert_allclose(predict_raw_with_onnx(model, inputs, tmp_path), expected, atol=1e-9)


def test_id_value_that_determines_a_rare_class_is_learned(rng):
    X = np.c_[rng.random((8000, 6)), rng.integers(200, size=8000)]
    y = np.where(X[:, 6] == 77, 15, np.clip(15 * X[:, 0] + X[:, 1], 0, 14) // 1)
    model = gf.train(X[:6000], y[:6000], task="classification", effort="low")
    assert (model.predict(X[6000:][y[6000:] == 15]) == 15).all()


def test_continued_training_does_not_leak_through_id_encodings():
    table = make_id_table(5000)
    test_table = make_id_table(2000, seed=1)
    init_model = gf.train(table, "sales", effort="low")
    initial_rmse = init_model.evaluate(test_table)["rmse"]
    sparse = scipy.sparse.csr_array(table.drop("sales").to_numpy())
    for data, target in ((table, "sales"), (table[300:], "sales"), (sparse, table["sales"])):
        continued = gf.train(data, target, init_model=init_model, n_estimators=30)
        assert continued.evaluate(test_table, "sales")["rmse"] < 1.03 * initial_rmse


@pytest.mark.parametrize(
    ("settings", "is_large_table"),
    [
        ({}, False),
        ({"effort": "low"}, False),
        ({"loss": "absolute_error"}, False),
        ({"quantile": [0.4, 0.6]}, False),
        ({}, True),
    ],
    ids=str,
)
def test_linear_trend_is_extrapolated(settings, is_large_table, monkeypatch):
    if is_large_table:
        monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", 1000)
    table = make_time_series(800)
    past, future = table[:2400], table[2400:]
    model = gf.train(past, "demand", time="day", **settings)
    errors = model.predict(future).reshape(800, -1) - future["demand"].to_numpy()[:, None]
    assert np.abs(errors).mean() < 0.7  # A constant forecast has an error of 5.


def test_time_array_is_matched_to_its_feature_column():
    table = make_time_series(800)
    past = table[:2400].sample(fraction=1, shuffle=True, seed=0)
    by_name, by_array = (gf.train(past, "demand", time=time) for time in ("day", past["day"]))
    assert_array_equal(by_array.predict(table[2400:]), by_name.predict(table[2400:]))


def test_trend_is_detected_under_strong_seasonality():
    seasonality = 15 * (pl.int_range(5600) / 232.5).sin()
    table = make_time_series(1400).with_columns(pl.col("demand") + seasonality)
    assert gf.train(table[:4400], "demand", time="day").evaluate(table[4400:])["rmse"] < 3


@pytest.mark.parametrize("outlier_date", ["1900-01-01", "2081-01-01"])
def test_trend_is_robust_to_one_outlier_date(outlier_date):
    table = make_time_series(800)
    outlier_row = table[1200:1201].with_columns(day=pl.lit(outlier_date).str.to_date())
    model = gf.train(pl.concat([table[:2400], outlier_row]), "demand", time="day")
    assert model.evaluate(table[2400:])["rmse"] < 3


def test_time_accepts_year_and_month_columns():
    months = np.arange(18 * 40) // 40
    table = {"year": months // 12, "month": months % 12, "y": months + np.sin(np.arange(720))}
    assert gf.train(table, "y", time=["year", "month"]).evaluate(table)["r2"] > 0.9


def test_decreasing_trend_of_positive_target_is_clipped_at_zero():
    table = make_time_series(400, slope=-0.1).with_columns(pl.col("demand") + 46)
    model = gf.train(table, "demand", time="day")
    assert model.predict(make_time_series(790)[-40:]).mean() == pytest.approx(0, abs=1.5)


def test_exponential_trend_is_extrapolated_with_poisson_loss(rng):
    days = np.arange(3000) // 5
    counts = rng.poisson(5 * np.exp(days / 200))
    model = gf.train({"day": days[:2500]}, counts[:2500], time="day", loss="poisson")
    assert model.predict({"day": [599]})[0] == pytest.approx(5 * np.exp(599 / 200), rel=0.1)


def test_saturated_trend_is_not_extrapolated():
    saturating_trend = (pl.int_range(2400) / 50).clip(0, 34)
    table = make_time_series(600, slope=0).with_columns(pl.col("demand") + saturating_trend)
    future = make_time_series(900, slope=0)[2400:]
    model = gf.train(table, "demand", time="day")
    assert model.predict(future).mean() == pytest.approx(34.3, abs=1)


@pytest.mark.filterwarnings("ignore:intervals are calibrated for a forecast horizon")
def test_trend_model_supports_shap_intervals_and_serialization(tmp_path):
    table = make_time_series(800)
    past, future = table[:2400], table[2400:]
    model = gf.train(past, "demand", time="day", intervals=True)
    expected = model.predict(future)
    shap_values, base_values = model.shap_values(future)
    assert_allclose(shap_values.sum(axis=1) + base_values, expected, atol=1e-9)
    assert next(iter(model.importance())) == "day"
    assert model.validation["metrics"]["rmse"] == pytest.approx(0.55, abs=0.1)

    lower, upper = model.predict_interval(future).T
    target = future["demand"].to_numpy()
    assert ((lower < target) & (target < upper)).mean() > 0.8
    assert (upper - lower).mean() < 3

    # The trend is extrapolated for the length of the training period, and is constant after that.
    distant_dates = [np.datetime64("2030-01-01"), np.datetime64("2060-01-01")]
    distant_predictions = model.predict({"day": distant_dates, "price": [0, 0]})
    assert distant_predictions == pytest.approx([60, 60], abs=3)
    assert gf.cross_validate(table, "demand", time="day", folds=3).scores["rmse"] < 0.8

    model.save(tmp_path / "model.gbdt")
    assert_array_equal(gf.load(tmp_path / "model.gbdt").predict(future), expected)
    inputs = {
        "day": future["day"].dt.epoch("s").to_numpy() * 1.0,
        "price": future["price"].to_numpy(),
    }
    assert_allclose(predict_raw_with_onnx(model, inputs, tmp_path), expected, atol=1e-9)


@pytest.mark.parametrize("effort", ["low", "medium", "high"])
def test_each_effort_is_deterministic_across_thread_counts(effort, tmp_path):
    serial, parallel = (
        gf.train(X[:500], Y[:500], effort=effort, n_jobs=n_jobs) for n_jobs in (1, 3)
    )
    assert get_model_bytes(serial, tmp_path) == get_model_bytes(parallel, tmp_path)
    assert_array_equal(gf.train(X[:500], Y[:500], **serial.settings).predict(X), serial.predict(X))


def test_low_effort_trains_one_booster_without_interaction_features(model):
    low_effort_model = gf.train(X, Y, effort="low")
    assert len(low_effort_model.predictor.training_summary.ensemble) == 1
    assert not low_effort_model.schema.derived_features
    assert low_effort_model.n_rounds < model.n_rounds
