"""A prediction does not depend on other rows, and excluded columns and rows raise warnings."""

import datetime
import os

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.io import delimited
from tests.tables import SINGLE_TREE_SETTINGS, make_customers, run_python

DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(day) for day in range(366)]
MONTHS = np.array([day.month + 0.5 for day in DAYS])


def fit_exact_tree(table, y, **settings):
    return gf.train(
        table,
        y,
        **{"loss": "squared_error", "min_samples_leaf": 1, **SINGLE_TREE_SETTINGS, **settings},
    )


def format_days(date_format):
    return [day.strftime(date_format) for day in DAYS]


def test_number_in_another_locale_does_not_affect_other_rows(rng):
    cells = [f"{x:.3f}" for x in rng.uniform(1, 9, 500)]
    model = fit_exact_tree({"x": cells}, np.array(cells, float))
    with pytest.warns(gf.DataWarning, match="1 cell such as '2,5'.*`decimal`"):
        scores = model.predict({"x": [*cells, "2,5"]})
    assert_array_equal(scores, model.predict({"x": [*map(float, cells), 2.5]}))
    with pytest.raises(gf.InputError, match="'2,5'"):
        model.predict({"x": [*cells, "2,5"]}, on_unknown="error")
    with pytest.warns(gf.DataWarning, match="'6,091', read as thousands"):
        assert model.predict({"x": "6,091"}) == model.predict({"x": 6091})
    with pytest.warns(gf.DataWarning, match="'2,5'"):
        assert gf.read_table({"x": [*cells, "2,5"]})["x"].max() < 9


def test_date_in_another_order_does_not_affect_other_rows():
    model = fit_exact_tree({"day": format_days("%d/%m/%Y")}, MONTHS)
    with pytest.warns(gf.DataWarning, match="'11/25/2024'.*`date_order`"):
        assert_allclose(model.predict({"day": ["01/11/2024"] * 20 + ["11/25/2024"]}), 11.5)
    with pytest.raises(gf.InputError, match="'01/11/2024'.*`date_order`"):
        model.predict({"day": ["01/11/2024", "11/25/2024"]})
    assert_allclose(model.predict({"day": format_days("%m/%d/%Y")}, date_order="mdy"), MONTHS)
    assert_allclose(model.predict({"day": format_days("%F")}), MONTHS)


@pytest.mark.parametrize("delimiter", ",;")
def test_date_order_is_stored_per_column(tmp_path, delimiter):
    table = pl.DataFrame({"a": format_days("%m/%d/%Y"), "b": format_days("%d.%m.%Y")[::-1]})
    model = fit_exact_tree(table, MONTHS + 2 * MONTHS[::-1])
    table[41:42].write_csv(tmp_path / "row.csv", separator=delimiter)
    assert table.row(41) == ("02/11/2024", "20.11.2024")
    assert (
        model.predict(tmp_path / "row.csv")
        == model.predict(table[41:42])
        == model.predict(table)[41]
    )


def test_iso_date_model_infers_date_order_from_later_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 50)
    monkeypatch.setattr(delimited, "BLOCK_BYTES_PER_COLUMN", 1)
    model = fit_exact_tree({"day": DAYS}, MONTHS)
    pl.DataFrame({"day": format_days("%m/%d/%Y")[:90]}).write_csv(tmp_path / "new.csv")
    assert_allclose(model.predict(tmp_path / "new.csv"), MONTHS[:90])
    with pytest.raises(gf.InputError, match="ambiguous.*`date_order`"):
        model.predict({"day": "01/02/2024"})


@pytest.mark.parametrize("n_rows", [1, 16, 17])
def test_float32_categories_match_at_any_row_count(n_rows):
    frame = pd.DataFrame({"dose": np.float32([0.1, 0.2, 0.3] * 10)})
    model = fit_exact_tree(frame, y := np.tile([1.5, 7, 3], 10), categorical_features=["dose"])
    for data in (frame[:n_rows], pl.from_pandas(frame[:n_rows]), frame[:n_rows].astype("category")):
        assert_allclose(model.predict(data), y[:n_rows])


def test_datetime_categories_match_csv_strings(tmp_path):
    frame = pd.DataFrame({"launch": pd.to_datetime(DAYS[:3] * 10)})
    model = fit_exact_tree(frame, y := np.tile([1.5, 7, 3], 10), categorical_features=["launch"])
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert_allclose(model.predict(tmp_path / "t.csv"), y)
    assert_allclose(model.predict({"launch": DAYS[1]}), 7)


def test_integer_column_labels_are_matched_as_names(rng):
    frame = pd.DataFrame(rng.normal(size=(50, 3)), columns=[2, 0, 1])
    model = fit_exact_tree(frame, 3 * frame[2])
    assert_array_equal(model.predict(frame[[0, 1, 2]]), model.predict(frame))


def test_case_insensitive_match_requires_unique_candidate():
    model = fit_exact_tree(
        {"town": ["Leeds", "ny", "Ny"] * 9, "p": [1, 2, 2] * 9, "P": [2, 2, 1] * 9},
        [1.5, 7, 3] * 9,
    )
    assert_allclose(model.predict({"TOWN": ["LEEDS", "Ｌｅｅｄｓ"], "p": [1, 1], "P": [2, 2]}), 1.5)
    with pytest.warns(gf.DataWarning, match="unseen.*'NY'"):
        model.predict({"town": "NY", "p": 1, "P": 2})
    with pytest.raises(gf.InputError, match="lacks 1 column.*'P'"):
        model.predict({"town": "ny", "p": 1})


@pytest.fixture(scope="module")
def sentinel_case():
    """Return a table, a target that depends on its sentinels and missing IDs, and a model."""
    sentinels = {0: "E12", 1: "<0.5", 2: None}
    x = [sentinels.get(row % 125, str(row % 20)) for row in range(1000)]
    ticket = [f"T-{row}" if row % 3 else None for row in range(1000)]
    x_effects = [{"E12": 50, "<0.5": -50, None: 99}.get(cell) or float(cell) for cell in x]
    has_ticket = np.arange(1000) % 3 > 0
    y = x_effects + 200.5 * has_ticket
    with pytest.warns(gf.DataWarning) as caught:
        model = fit_exact_tree({"x": x, "ticket": ticket}, y, max_leaves=64)
    assert "'ticket' is used only as a missing-value indicator" in str(caught[1].message)
    return pl.DataFrame({"x": x, "ticket": ticket}), y, model


def test_sentinels_and_id_missingness_are_features(sentinel_case, tmp_path):
    table, y, model = sentinel_case
    model.save(tmp_path / "m.gbdt")
    model = gf.load(tmp_path / "m.gbdt")
    assert_allclose(model.predict(table), y, atol=0.01)
    assert_allclose(
        model.predict({"x": "E12", "ticket": "new"}, on_unknown="error"), 250.5, atol=0.01
    )
    assert "x (mark) in {" in model.tree_rules()
    with pytest.warns(gf.DataWarning, match="'E13'"):
        assert_allclose(model.predict({"x": "E13", "ticket": None}), 99, atol=0.01)


def test_sentinels_and_id_missingness_export_to_onnx(sentinel_case, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    table, _, model = sentinel_case
    model.to_onnx(tmp_path / "m.onnx")
    strings = table.fill_null("").to_numpy()
    inputs = {
        "x": table["x"].cast(float, strict=False).to_numpy(),
        "x (mark)": strings[:, 0],
        "ticket": strings[:, 1],
    }
    (scores,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["prediction"], inputs)
    assert_allclose(scores, model.predict(table))


def test_column_with_repeats_only_in_later_batches_is_not_an_id(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 16)
    keys = [f"k{row}" for row in range(40_000)] + ["late"] * 20_000
    pl.DataFrame({"key": keys, "y": np.arange(60_000) / 7}).write_csv(tmp_path / "t.csv")
    [column] = gf.prepare(tmp_path / "t.csv", "y").schema.columns
    assert (column.categories, column.unseen_fraction) == (("late",), pytest.approx(2 / 3))


@pytest.mark.parametrize("name", ["", "id", "CustomerID", "Row No."])
def test_row_number_column_is_excluded_with_warning(tmp_path, name, rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "y": ["a"] * 100 + ["b"] * 100})
    frame.to_csv(path := tmp_path / "t.csv", index_label=name)
    name = name or "column_1"
    with pytest.warns(
        gf.DataWarning, match=f"{name!r} is excluded as a row number; .*`features` or `time`"
    ):
        model = gf.train(path, "y", n_estimators=5)
    assert (model.predict(frame) == frame.y).mean() < 0.9
    for arguments in ({"features": [name, "x"]}, {"time": name}):
        assert not gf.prepare(path, "y", **arguments).schema.columns[0].unused_reason


def test_integer_sequences_that_are_not_row_numbers_are_kept():
    sequence = np.arange(50)
    for data in (sequence[:, None], {"year": sequence}, {"shop_id": sequence // 2}):
        assert not gf.prepare(data, sequence / 7).schema.columns[0].unused_reason


def test_constant_and_empty_columns_warn_unless_dropped():
    table = make_customers(100).with_columns(one=1, none=None)
    with pytest.warns(gf.DataWarning, match="constant or empty.*`drop`.*'one', 'none'") as caught:
        gf.prepare(table, "spend")
    assert len(caught) == 1
    assert gf.prepare(table, "spend", drop=["one", "none"]).warnings == ()


@pytest.mark.parametrize(
    ("labels", "last_cell", "expected_row_count"),
    [
        (['"yes"', '"no"'], "NA", 40),
        (["1.5", "2.5", "7"], "***", 300),
        (["EU", "US"], "NA", 41),
        (["mild", "bad"], "None", 41),
    ],
)
@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
def test_rows_with_missing_target_are_dropped_and_counted(
    tmp_path, labels, last_cell, expected_row_count
):
    repeat_count = 100 if last_cell == "***" else 20
    cells = [*labels * repeat_count, last_cell]
    (tmp_path / "t.csv").write_text(
        "x,y\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    )
    dataset = gf.prepare(tmp_path / "t.csv", "y")
    assert dataset.n_rows == expected_row_count
    has_warning = "dropped 1 row with a missing target" in dataset.warnings
    assert has_warning == (expected_row_count < len(cells))


def test_sparse_matrix_with_a_million_columns_is_accepted(rng):
    rows = np.arange(400)
    columns = np.where(rows % 2, 1_048_575, rng.integers(1000, size=400))
    X = scipy.sparse.csr_array((np.ones(400), (rows, columns)), (400, 1 << 20))
    assert_allclose(fit_exact_tree(X, rows % 2 * 1.5).predict(X), rows % 2 * 1.5, atol=1e-6)


def test_date_strings_in_records_are_scored_without_polars(tmp_path):
    """Polars' threads do not survive a fork, so a pre-forking server would hang in it."""
    fit_exact_tree({"day": format_days("%d/%m/%Y")}, MONTHS).save(tmp_path / "m.gbdt")
    code = """
        import sys, gbdt_fast as gf
        scores = gf.load("m.gbdt").predict([{"day": "2024-03-01"}, {"day": "01/04/2024"}])
        print(scores.round(1), "polars" in sys.modules)
    """
    assert "[3.5 4.5] False" in run_python(code, tmp_path)


def test_free_text_in_record_is_scored_without_polars(tmp_path):
    texts = [f"order {row} came {'late and broken' if row % 2 else 'in time'}" for row in range(99)]
    fit_exact_tree({"note": texts}, np.arange(99) % 2 * 1.5, text_features=["note"]).save(
        tmp_path / "m.gbdt"
    )
    code = """
        import sys, gbdt_fast as gf
        print(gf.load("m.gbdt").predict({"note": "order 500 came late and broken"}).round(1))
        print("polars" in sys.modules)
    """
    assert "[1.5]\nFalse" in run_python(code, tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_scores_record_and_rejects_calls_that_need_polars(tmp_path):
    make_customers(100).write_csv(tmp_path / "t.csv")
    code = """
        import os, signal, gbdt_fast as gf
        model = gf.train("t.csv", "spend", features=["joined"], n_estimators=1)
        if os.fork() == 0:
            signal.alarm(20)
            print("scored", len(model.predict({"joined": "25/03/2024"})), flush=True)
            for call in ('predict("t.csv")', 'reasons({"joined": "25/03/2024"})', "trees_frame()"):
                try:
                    eval(f"model.{call}")
                except gf.InputError as error:
                    print(str(error)[:6], flush=True)
            os._exit(0)
        os.wait()
    """
    assert "scored 1\nPolars\nPolars\nPolars" in run_python(code, tmp_path)
