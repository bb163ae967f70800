"""Training with `export_format`, and the export of the features that `transform` returns."""

import functools
import warnings

import lightgbm
import numpy as np
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from tests.tables import make_regression_data
from tests.test_refit import make_table

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")

SPEND = pl.col("spend")
TABLE = (
    make_table()
    .drop("sales", "status")
    .with_columns(
        bill=pl.when(SPEND > 8)
        .then(pl.lit("high"))
        .when(SPEND < 1)
        .then(pl.lit("low"))
        .when(SPEND.is_between(6.8, 7.2))
        .then(pl.format("remark {}", pl.int_range(600)))
        .otherwise(pl.col("bill").cast(str)),
        ticket=pl.when(SPEND > 4).then(pl.format("T{}x", pl.int_range(600))),
    )
)
"""It has every kind of feature that some format cannot represent."""


@functools.cache
def train_unrestricted_model():
    return gf.train(TABLE, "spend", n_estimators=20, combinations=True, max_features=0.3)


def test_refusal_names_export_format(tmp_path):
    model = train_unrestricted_model()
    with pytest.raises(gf.InputError, match="free text in 'note'.*`export_format`='onnx'"):
        model.to_onnx(tmp_path / "model.onnx")
    with pytest.raises(gf.InputError, match="`export_format`='lightgbm'.*`transformed`"):
        model.to_lightgbm(tmp_path / "model.txt")
    with pytest.raises(gf.InputError, match="`export_format`='onnx'.*`init_model`"):
        gf.train(TABLE, init_model=model, export_format="onnx")


@pytest.mark.parametrize("settings", [{}, {"n_estimators": 20, "combinations": True}], ids=str)
def test_restricted_model_exports_to_lightgbm(settings, tmp_path):
    dataset = gf.prepare(TABLE, "spend", learning_rate=0.3, validation_fraction=0.5)
    with pytest.warns(gf.DataWarning, match="`export_format` excludes.*'note'.*'joined'"):
        model = gf.train(dataset, export_format="lightgbm", **settings)
    model = gf.train(TABLE, init_model=model.refit(TABLE), n_estimators=3)
    model.to_lightgbm(tmp_path / "model.txt")
    rows = model.transform(TABLE).select(model.columns).to_numpy()
    predictions = lightgbm.Booster(model_file=tmp_path / "model.txt").predict(rows)
    assert_allclose(predictions, model.predict(TABLE), rtol=0, atol=1e-9)
    assert model.evaluate(TABLE)["r2"] > 0.7


def test_restricted_model_exports_to_onnx_with_its_interaction_features(tmp_path):
    table = make_table().select("width", "height", "note", "spend")
    model = gf.train(table, "spend", n_estimators=9, combinations=True, export_format="onnx")
    assert any(name.endswith("(ratio)") for name in model.transform(table).columns)
    model.to_onnx(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    inputs = {entry.name: table[entry.name].to_numpy() for entry in session.get_inputs()}
    assert_allclose(session.run(["prediction"], inputs)[0], model.predict(table), atol=1e-9)


def test_export_format_is_silent_if_it_excludes_nothing():
    with warnings.catch_warnings(action="error"):
        gf.train(*make_regression_data(100), n_estimators=1, export_format="lightgbm")


@pytest.mark.parametrize("function", [gf.train, gf.cross_validate])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offset": "width"}, "`offset`"),
        ({"exposure": "width"}, "`exposure`"),
        ({"quantile": [0.1, 0.9]}, "multiple quantiles"),
        ({"export_format": "pmml"}, "'pmml'"),
    ],
)
def test_unexportable_task_is_refused_before_training(function, settings, message):
    rounds = []
    settings = {"export_format": "lightgbm", "callbacks": [rounds.append]} | settings
    with pytest.raises(gf.InputError, match=f"`export_format`.*{message}"):
        function(TABLE.select("width", "age", "height"), "height", **settings)
    assert not rounds


def test_column_that_lightgbm_reads_as_zero_is_refused_before_training():
    table = TABLE.select("spend", tiny=pl.col("width") * 1e-40)
    with pytest.raises(gf.InputError, match="`export_format`.*'tiny'.*1e-35"):
        gf.train(table, "spend", export_format="lightgbm")


def test_any_features_export_with_transformed_inputs(tmp_path):
    model = train_unrestricted_model()
    model.to_lightgbm(tmp_path / "model.txt", transformed=True)
    booster = lightgbm.Booster(model_file=tmp_path / "model.txt")
    rows = TABLE.with_columns(pl.col("town").str.replace("town 1", "unseen"))
    features = model.transform(rows)
    assert set(features["bill (mark)"]) == {0, 1, 2, 3}
    assert set(model.trees_frame()["feature"].drop_nulls()) <= set(features.columns)
    assert_allclose(booster.predict(features.to_pandas()), model.predict(rows), rtol=0, atol=1e-9)


def test_transform_returns_the_same_features_for_any_input_format():
    model = train_unrestricted_model()
    features = model.transform(TABLE)
    assert features.columns[: len(model.columns)] == model.columns
    assert_array_equal(features["joined (month)"], TABLE["joined"].dt.month())
    assert_array_equal(model.transform(TABLE.row(3, named=True)), features[3])
    assert model.transform(TABLE.head(0)).shape == (0, features.width)

    X, y = make_regression_data(100)
    X[:, 1] = 7
    model = gf.train(X, y, n_estimators=1)
    assert_array_equal(model.transform(X), np.where(np.arange(5) == 1, np.nan, X))
    assert_array_equal(model.transform(scipy.sparse.csr_array(X)).toarray(), X)
    assert (X[:, 1] == 7).all()
