import json
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.sparse

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

NEW_ROWS = make_customers(3000, seed=1).drop("spend", "status")


@pytest.fixture(scope="module")
def model():
    return gf.train(make_customers(3000), "status", drop=["spend"], n_estimators=40)


def list_drifted_columns(drift):
    return [column.name for column in drift.columns if column.has_drifted]


@pytest.mark.parametrize("n_rows", [1, 5, 30, 200, 3000])
def test_rows_from_training_distribution_have_no_drift(model, n_rows):
    assert not any(model.drift(make_customers(n_rows, seed)).has_drifted for seed in range(1, 15))


def test_overfit_model_with_rare_categories_has_no_false_drift(rng):
    def make_table():
        users = [f"user {user_id}" for user_id in rng.zipf(1.15, 2000)]
        return {"user": users, "x": rng.lognormal(0, 3, 2000), "n": rng.poisson(0.1, 2000)}

    model = gf.train(make_table(), rng.random(2000) < 0.1, n_estimators=200, min_samples_leaf=1)
    drift = model.drift(make_table())
    assert max(entry.shift for entry in (drift.predictions, *drift.columns)) < 0.1
    rows = make_table()
    renamed = rows | {"user": [f"new {name}" for name in rows["user"]]}
    assert list_drifted_columns(model.drift(renamed)) == ["user"]


@pytest.mark.parametrize(
    ("name", "expression", "expected_text"),
    [
        ("bill", pl.col("bill") * 100, "% above"),
        ("member", pl.col("member") * 100, "% above 1.5, against 0%"),
        ("age", pl.when(pl.int_range(3000) % 10 == 0).then("age"), "91% missing, against 10%"),
        (
            "plan",
            pl.col("plan").replace("One year", "12 months"),
            "% unseen categories, against 0%",
        ),
        ("town", pl.lit("town 7"), "100% in 'town"),
        ("joined", pl.col("joined").dt.offset_by("2y"), "100% from 2024-"),
    ],
)
def test_changed_column_is_ranked_first_and_described(model, name, expression, expected_text):
    changed = NEW_ROWS.with_columns(expression.alias(name))
    drift = model.drift(changed)
    assert list_drifted_columns(drift) == [name] == [drift.columns[0].name]
    assert expected_text in drift.columns[0].change
    assert list_drifted_columns(model.drift(changed, ignore=name)) == []


def test_columns_rank_by_reliance_and_unused_columns_never_drift():
    X = make_regression_data(4000, 3)[0]
    model = gf.train(
        X,
        9 * np.sign(X[:, 2]) + np.sign(X[:, 1]),
        n_estimators=9,
        max_leaves=4,
        min_split_gain=99,
        task="regression",
    )
    for convert_matrix in (np.asarray, scipy.sparse.csr_array):
        drift = model.drift(convert_matrix(X + np.array([9, 3, 1])))
        assert [column.name for column in drift.columns] == ["x2", "x1", "x0"]
        assert list_drifted_columns(drift) == ["x2", "x1"]
        assert drift.predictions.has_drifted


def test_later_values_in_time_column_are_not_drift():
    model = gf.train(make_customers(), "spend", drop=["status"], time="joined", n_estimators=9)
    assert (
        list_drifted_columns(
            model.drift(NEW_ROWS.with_columns(pl.col("joined").dt.offset_by("2y")))
        )
        == []
    )


def test_drift_command_exits_with_3_and_prints_json(run_cli, model):
    model.save("model.gbdt")
    NEW_ROWS.write_csv("unchanged.csv")
    NEW_ROWS.with_columns(pl.col("bill") * 100).write_csv("shifted.csv")
    assert run_cli("drift", "model.gbdt", "unchanged.csv").startswith("No drift in 3,000 rows")
    run_cli("drift", "model.gbdt", "shifted.csv", code=3)
    drift = json.loads(run_cli("drift", "model.gbdt", "shifted.csv", "--threshold", 99, "--json"))
    assert drift["columns"][0]["shift"] == model.drift("shifted.csv").columns[0].shift
    assert drift == model.drift("shifted.csv", threshold=99).to_dict()


def test_stored_drift_profile_has_few_edges(model, tmp_path):
    model.save(tmp_path / "model.gbdt")
    with zipfile.ZipFile(tmp_path / "model.gbdt") as archive:
        profile = json.loads(archive.read("model.json"))["training"]["profile"]
    assert len(profile["columns"]["bill"]["edges"]) <= 12


def test_model_without_drift_profile_is_rejected():
    with pytest.raises(gf.InputError, match="no drift profile"):
        gf.load(Path(__file__).parents[1] / "models/1-binary.gbdt").drift(NEW_ROWS)


def test_continued_training_rebuilds_drift_profile(model):
    shifted = make_customers(3000).with_columns(pl.col("bill") * 100)
    continued_model = gf.train(shifted, init_model=model, n_estimators=0)
    assert not continued_model.drift(shifted).has_drifted


def test_malformed_drift_profile_is_rejected(model):
    continued_model = gf.train(make_customers(3000), init_model=model, n_estimators=0)
    continued_model.predictor.training_summary.drift_profile["columns"]["bill"]["edges"].pop()
    with pytest.raises(gf.InputError, match="corrupt: its drift profile"):
        continued_model.drift(NEW_ROWS)


def test_rescoring_known_ids_is_not_drift(rng):
    users = rng.integers(2000, size=3000)
    table = pl.DataFrame({"user": [f"user {user_id}" for user_id in users]})
    model = gf.train(table, rng.normal(size=2000)[users], n_estimators=10)
    assert not model.drift(table[:1000]).has_drifted


@pytest.mark.parametrize("factor", [0.01, 100])
def test_scale_change_is_detected_in_mostly_zero_column(factor, rng):
    claims = (rng.random(10_000) < 0.08) * rng.lognormal(3, 1, 10_000)
    model = gf.train({"claims": claims[:5000]}, claims[:5000] > 10, n_estimators=10)
    assert not model.drift({"claims": claims[5000:]}).has_drifted
    assert list_drifted_columns(model.drift({"claims": factor * claims[5000:]})) == ["claims"]
