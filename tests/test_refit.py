"""`Model.refit` reproduces a model on its original rows, and keeps its structure on new rows."""

import dataclasses
import functools
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from gbdt_fast.automl import search
from gbdt_fast.automl import training as automl_training
from gbdt_fast.automl.trials import WeightedEnsemble
from gbdt_fast.boosting.run import BoostingRun
from tests.tables import make_customers, make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")


def make_table(n_rows=600, seed=0):
    """Return customers with an integer ID column, a ratio effect, free text and a trend."""
    rng = np.random.default_rng(seed)
    table = make_customers(n_rows, seed)
    store, width, height = rng.integers(40, size=n_rows), *rng.uniform(1, 3, (2, n_rows))
    spend = table["spend"].to_numpy() + 2 * np.sin(store * 7) + 4 * width / height
    words = np.array([f"{stem}{suffix}" for stem in "klmnp" for suffix in ("at", "ore", "ind")])
    notes = [
        " ".join([*rng.choice(words, 8), "great" if is_high else "poor"])
        for is_high in spend + rng.normal(0, 3, n_rows) > 4
    ]
    days = table["joined"].cast(pl.Int64).to_numpy()
    return table.with_columns(
        store=store, width=width, height=height, spend=spend, note=np.array(notes)
    ).with_columns(sales=spend + (days - days.min()) / 10)


TABLE = make_table()
BASE_SETTINGS = {"drop": ["sales", "status", "note"], "n_jobs": 1}
FAST_AUTOML = {"learning_rate": 0.3, "validation_fraction": 0.5}


@functools.cache
def train_default_model():
    """Train an ensemble of every trial, so that only one member has interaction features."""

    def select_all_trials(trials, _n_steps):
        return WeightedEnsemble(dict(zip(trials, (0.25, 0.5, 0.25), strict=True)))

    with mock.patch.object(search, "select_ensemble", select_all_trials):
        return gf.train(TABLE, "spend", **BASE_SETTINGS, **FAST_AUTOML)


def list_features(model):
    return [(feature.kind, feature.sources) for feature in model.schema.derived_features]


def assert_refit_reproduces(model, directory, data=TABLE, *arguments, **keywords):
    model.save(directory / "model.gbdt")
    refitted = gf.load(directory / "model.gbdt").refit(data, *arguments, n_jobs=1, **keywords)
    assert list_features(refitted) == list_features(model)
    assert refitted.trees_frame().equals(model.trees_frame())
    assert_array_equal(refitted.predict_raw(data), model.predict_raw(data))
    assert refitted.settings | {"n_jobs": 1} == model.settings | {"n_jobs": 1}
    return refitted


def test_refit_reproduces_ensemble_with_learned_features(tmp_path):
    model = train_default_model()
    assert {"mean", "count", "ratio"} <= {kind for kind, _ in list_features(model)}
    refitted = assert_refit_reproduces(model, tmp_path)
    assert refitted.validation == {}
    assert_refit_reproduces(refitted, tmp_path)


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("spend", {"n_estimators": 50, "early_stopping_rounds": 2, "learning_rate": 0.8}),
        ("spend", {"n_estimators": 50, "early_stopping_rounds": 2, "valid": make_table(100, 1)}),
        ("spend", {"n_estimators": 50, "callbacks": [lambda progress: progress.round == 4]}),
        ("spend", {"n_estimators": 5, "combinations": True, "subsample": 0.5, "random_state": 3}),
        ("spend", {"valid": make_table(100, 1), "learning_rate": 0.6}),
        ("status", {"n_estimators": 5, "drop": ["sales"], "class_weight": "balanced"}),
        ("plan", {"effort": "low", "drop": ["sales"], "weight": "width", **FAST_AUTOML}),
        (["spend", "width"], {"n_estimators": 5, "groups": "store"}),
        ("bill", {"n_estimators": 5, "event": "member", "loss": "aft"}),
        ("bill", {"n_estimators": 5, "exposure": "width", "monotone_constraints": {"age": 1}}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
def test_refit_reproduces_model(target, settings, tmp_path):
    model = gf.train(TABLE, target, **BASE_SETTINGS | settings)
    assert bool(model.schema.text_columns) == ("drop" in settings)
    assert_refit_reproduces(model, tmp_path)


@pytest.mark.parametrize("is_large", [False, True])
def test_refit_reproduces_trend(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", 100)
    settings = {"drop": ["spend", "note"], "effort": "low", "time": "joined"}
    model = gf.train(TABLE, "sales", n_jobs=1, **settings)
    future = TABLE.with_columns(pl.col("joined") + pl.duration(days=700))
    refitted = assert_refit_reproduces(model, tmp_path)
    assert refitted.predict(future).mean() > TABLE["sales"].max()


def test_refit_reproduces_large_table_model(tmp_path, monkeypatch):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", 100)
    model = gf.train(TABLE, "spend", **BASE_SETTINGS)
    assert assert_refit_reproduces(model, tmp_path).validation == model.validation


def test_refit_reproduces_intervals(tmp_path):
    model = gf.train(TABLE, "spend", intervals=True, effort="low", **BASE_SETTINGS)
    refitted = assert_refit_reproduces(model, tmp_path)
    assert_array_equal(refitted.predict_interval(TABLE), model.predict_interval(TABLE))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_refit_reproduces_model_of_arrays(convert, tmp_path):
    X, y = make_regression_data(200)
    model = gf.train(convert(X), y, n_estimators=5)
    assert_refit_reproduces(model, tmp_path, convert(X), y)
    with pytest.raises(gf.InputError, match="`target` is required"):
        model.refit(convert(X))


def test_refit_on_sparse_data_keeps_interaction_features():
    X, y = make_regression_data(200)
    model = gf.train(X, y, n_estimators=2, combinations=True)
    assert list_features(model.refit(scipy.sparse.csr_array(X), y)) == list_features(model) != []


def test_refit_reproduces_model_of_a_file(tmp_path):
    path = tmp_path / "table.csv"
    TABLE.with_row_index("id").with_columns(
        bill=pl.when(pl.col("spend") < 7).then(pl.col("bill").cast(str)).otherwise(pl.lit("high"))
    ).write_csv(path, separator=";")
    assert_refit_reproduces(gf.train(path, "member", n_estimators=5), tmp_path, path)


def test_refit_on_new_rows_keeps_structure_and_learns_new_categories(monkeypatch):
    model = train_default_model()
    new_rows, test_rows = (
        make_table(900, seed).with_columns(
            pl.col("town") + " north", pl.col("store") + 100, -pl.col("spend"), extra=1
        )
        for seed in (1, 2)
    )
    runs = []
    initialize_run = BoostingRun.__init__

    def record_run(run, *arguments, **keywords):
        runs.append(run)
        initialize_run(run, *arguments, **keywords)

    monkeypatch.setattr(BoostingRun, "__init__", record_run)
    refitted = model.refit(new_rows.select(reversed(new_rows.columns)))
    members = model.predictor.training_summary.ensemble
    assert [len(run.rounds) for run in runs] == [member["n_estimators"] for member in members]
    assert (refitted.columns, refitted.n_rounds) == (model.columns, model.n_rounds)
    assert list_features(refitted) == list_features(model)
    original_rmse = model.evaluate(make_table(900, 2))["rmse"]
    assert refitted.evaluate(test_rows, on_unknown="error")["rmse"] < 1.1 * original_rmse


def test_refit_handles_columns_whose_cardinality_changes():
    model = train_default_model()
    rng = np.random.default_rng(0)
    plans = rng.integers(40, size=len(TABLE))
    table = TABLE.with_columns(
        plan=np.char.add("plan ", plans.astype(str)),
        town=pl.col("town").str.head(6),
        width=1.0,
        spend=plans % 2 * 1.0,
    )
    with pytest.warns(gf.DataWarning, match="constant.*'width'"):
        refitted = model.refit(table)
    assert refitted.evaluate(table)["r2"] > 0.9


def test_loaded_model_requires_its_custom_loss(tmp_path):
    def compute_gradients(target, raw_scores):
        return raw_scores - target, np.ones_like(target)

    model = gf.train(TABLE, "spend", loss=compute_gradients, n_estimators=3, **BASE_SETTINGS)
    assert_refit_reproduces(model, tmp_path, loss=compute_gradients)
    with pytest.raises(gf.InputError, match="custom loss.*`loss`"):
        gf.load(tmp_path / "model.gbdt").refit(TABLE)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (TABLE.drop("age"), {}, "lacks 1 column.*'age'"),
        (TABLE.filter(pl.col("plan") != "One year"), {}, "`target` must have the model's classes"),
        (TABLE.with_columns(bill="town"), {}, "column 'bill'"),
        (TABLE, {"max_leaves": 4}, "`max_leaves` does not apply"),
        (TABLE, {"weight": "width"}, "`weight` does not apply"),
        (TABLE, {"n_jobs": "all"}, "`n_jobs`"),
    ],
    ids=["column", "classes", "type", "setting", "metadata", "value"],
)
def test_invalid_argument_is_named_in_error(data, arguments, message):
    model = gf.train(TABLE, "plan", n_estimators=1, **BASE_SETTINGS)
    with pytest.raises(gf.InputError, match=message):
        model.refit(data, **arguments)


def test_model_without_a_plan_names_the_cause(tmp_path):
    X, y = make_regression_data(100)
    model = gf.train(X, y, n_estimators=1)
    model.to_lightgbm(tmp_path / "model.txt")
    for cause, unsupported in {
        "imported": gf.import_model(tmp_path / "model.txt"),
        "`init_model`": gf.train(X, y, init_model=model, n_estimators=1),
        "before 0.3.0": gf.load(min((Path(__file__).parent / "models").rglob("*.gbdt"))),
    }.items():
        with pytest.raises(gf.InputError, match=f"`refit` does not apply.*{cause}"):
            unsupported.refit(X, y)


@pytest.mark.parametrize(
    "change",
    [{"boosters": []}, {"n_rounds": "all"}, {"features": [{"kind": "mean", "sources": [99]}]}],
    ids=str,
)
def test_malformed_plan_is_rejected(change):
    predictor = train_default_model().predictor
    record = predictor.training_summary.refit_record
    summary = dataclasses.replace(
        predictor.training_summary, refit_record=record | {"plan": record["plan"] | change}
    )
    with pytest.raises(gf.InputError, match="corrupt"):
        gf.Model(dataclasses.replace(predictor, training_summary=summary)).refit(TABLE)


def test_single_booster_learns_features_with_combinations():
    test_rows = make_table(900, 2)
    plain, combined = (
        gf.train(TABLE, "spend", n_estimators=40, combinations=combinations, **BASE_SETTINGS)
        for combinations in (None, True)
    )
    assert combined.evaluate(test_rows)["rmse"] < 0.9 * plain.evaluate(test_rows)["rmse"]


def test_refit_command_reproduces_model(run_cli):
    TABLE.write_csv("table.csv")
    options = ["--n-estimators", 3, "--export-format", "lightgbm"]
    run_cli("train", "table.csv", "--target", "status", "--output", "old.gbdt", *options)
    assert "3 rounds on 600 rows" in run_cli("refit", "old.gbdt", "table.csv", "-o", "new.gbdt")
    for name in ("old", "new"):
        run_cli("export", f"{name}.gbdt", "--output", f"{name}.txt")
    assert Path("new.txt").read_text() == Path("old.txt").read_text()


def test_refit_matches_columns_as_prediction_does():
    table = TABLE.drop(BASE_SETTINGS["drop"]).with_row_index("id")
    model = gf.train(table, table["spend"], n_estimators=3)
    renamed = table.rename({"town": "TOWN"}).drop("id")
    assert model.refit(renamed).trees_frame().equals(model.trees_frame())
