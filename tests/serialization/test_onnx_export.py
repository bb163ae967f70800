"""ONNX export. A test that runs a graph is skipped if ONNX Runtime is not installed."""

import sys

import numpy as np
import onnx
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data


def export_and_check(model, directory):
    """Export the model, run ONNX's static checks on the file, and return its path."""
    path = directory / "model.onnx"
    model.to_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    return path


def run_onnx(path, table):
    """Return the graph's outputs by name, or skip the test without ONNX Runtime."""
    onnxruntime = pytest.importorskip("onnxruntime")  # Its builds lag behind Python's releases.
    session = onnxruntime.InferenceSession(path)
    inputs = {
        graph_input.name: convert_input(table[graph_input.name], graph_input.type)
        for graph_input in session.get_inputs()
    }
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, inputs), strict=True))


def convert_input(column, onnx_type):
    if onnx_type == "tensor(string)":
        return column.fill_null("").to_numpy()
    if isinstance(column, pl.Series) and column.dtype.is_temporal():
        column = column.dt.epoch("s")
    return np.asarray(column, np.float64)


def make_mixed_table(seed):
    """Return `customers` with timestamps around 1970, two more categoricals and an exposure."""
    rng = np.random.default_rng(seed + 100)
    return make_customers(seed=seed).with_columns(
        joined=pl.Series(np.datetime64("1960-01-01", "ms") + rng.integers(5e9, size=1500) * 1000),
        zone=pl.Series(rng.integers(30, size=1500)).cast(pl.String) + "z",
        area=pl.Series(rng.integers(30, size=1500)).cast(pl.String) + "a",
        years=rng.uniform(1, 2, 1500),
    )


@pytest.fixture(
    scope="module",
    params=[
        ("status", {"threshold": 0.3}),
        ("member", {}),
        ("plan", {}),
        ("spend", {"quantile": [0.4, 0.5, 0.6]}),
        ("spend", {"categorical_features": ["age"], "n_estimators": "auto"}),
        ("spend", {"max_leaves": 400, "min_samples_leaf": 1, "features": ["zone", "area"]}),
        ("spend", {"min_split_gain": 1e9}),
        ("bill", {"loss": "gamma", "exposure": "years", "offset": "spend"}),
    ],
    ids=str,
)
def mixed_table_model(request):
    target, settings = request.param
    return gf.train(make_mixed_table(seed=0), target, **{"n_estimators": 30} | settings)


def test_graph_is_valid_and_has_documented_outputs(mixed_table_model, tmp_path):
    graph = onnx.load(export_and_check(mixed_table_model, tmp_path)).graph
    expected = ["prediction", "probabilities", "raw"]
    if mixed_table_model.classes is None:
        expected.remove("probabilities")
    assert [output.name for output in graph.output] == expected


def test_graph_matches_predictions_for_categorical_and_date_columns(mixed_table_model, tmp_path):
    model = mixed_table_model
    rows = make_mixed_table(seed=1).with_columns(
        pl.col("plan", "town", "zone").replace({"One year": "unseen", "town 3": None, "7z": None})
    )
    outputs = run_onnx(export_and_check(model, tmp_path), rows)
    options = {"on_unknown": "ignore"}
    assert_allclose(outputs["raw"].squeeze(), model.predict_raw(rows, **options), atol=1e-12)
    if model.classes is None:
        assert_allclose(outputs["prediction"], model.predict(rows, **options), atol=1e-12)
    else:
        assert_array_equal(outputs["prediction"], model.predict(rows, **options))
        assert_allclose(outputs["probabilities"], model.predict_proba(rows, **options), atol=1e-12)


def test_graph_matches_predictions_at_thresholds(tmp_path, rng):
    X, y = make_regression_data(2000, missing=0.1)
    X[:, 3] = np.where(y > 1, np.nan, 1)
    model = gf.train(X, y + 1e6, n_estimators=20)
    thresholds = model.forest.thresholds
    boundary_values = np.concatenate(
        [thresholds, np.nextafter(thresholds, np.inf), [np.nan, np.inf] * 50]
    )
    rows = rng.choice(boundary_values, (3000, 5))
    outputs = run_onnx(export_and_check(model, tmp_path), {"X": rows})
    assert_allclose(outputs["prediction"], model.predict(rows), rtol=1e-14)


def test_missing_onnx_extra_error_gives_install_command(monkeypatch, tmp_path):
    for name in ("gbdt_fast.serialization.onnx_export", "gbdt_fast.serialization.onnx_graph"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    model = gf.train(make_customers(), "spend", n_estimators=1)
    with pytest.raises(ImportError, match=r"pip install 'gbdt-fast\[onnx\]'"):
        model.to_onnx(tmp_path / "model.onnx")
