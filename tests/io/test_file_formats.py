"""Non-CSV files parse to the table that was written, or raise an error that names the format."""

import datetime
import io
import pickle
import sqlite3

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

TABLE = make_customers(200)
EXPECTED_TABLE = TABLE.cast({"joined": pl.Datetime("us")})


@pytest.mark.parametrize(
    "writer", ["write_excel", "write_ndjson", "write_ipc", "write_parquet", "write_csv"]
)
def test_format_is_detected_from_content_of_file_or_stdin(writer, write_file, monkeypatch):
    getattr(TABLE, writer)(content := io.BytesIO())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.getvalue())))
    for data in (write_file(content.getvalue(), "table"), "-"):
        assert_frame_equal(
            gf.read_table(data), EXPECTED_TABLE, check_dtypes=False, check_exact=True
        )


def test_workbook_sheet_selection_with_titles_and_mixed_cells(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "workbook.xlsx") as workbook:
        workbook.add_worksheet("Empty")
        for name in ("Sales", "Costs"):
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(
                [["Report"], [], [name, "code", "n"], [1.234, "007", 1], ["2,5", "A", 2]]
            ):
                sheet.write_row(row_index + 1, 1, row)
    with pytest.warns(gf.DataWarning) as caught:
        assert gf.read_table(path).rows() == [(1.234, "007", 1), (2.5, "A", 2)]
    assert "only 'Sales' was read; set `sheet`" in str(caught[0].message)
    with pytest.warns(gf.DataWarning):
        first_names = [gf.read_table(path, sheet=sheet).columns[0] for sheet in ("costs", 2)]
    assert first_names == ["Costs", "Costs"]
    with pytest.raises(gf.InputError, match="no `sheet` 'Tax'; its sheets are 'Empty'"):
        gf.read_table(path, sheet="Tax")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("% Iris\n@RELATION iris\n@ATTRIBUTE a REAL\n@DATA\n1\n", "ARFF"),
        ('[{"a": 1, "b": 2}]', "JSON"),
        ('{\n  "a": [1, 2]\n}', "JSON"),
        ('{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}', "JSON other than"),
        ('{"columns": ["a"], "data": [[1], [2]]}', "JSON other than"),
        ('{"a": 1}\n{"a": 2\n', "line 2 is not a JSON object"),
        ("<?xml version='1.0'?><rows/>", "XML"),
        (pickle.dumps([1]), "pickle"),
        (b"PK\x03\x04rest", "archive"),
    ],
)
def test_unsupported_format_error_names_the_format(read_content, content, message):
    with pytest.raises(gf.InputError, match=message):
        read_content(content)


def test_sqlite_error_names_the_format(tmp_path):
    sqlite3.connect(tmp_path / "db").execute("create table t (a)").connection.close()
    with pytest.raises(gf.InputError, match="SQLite"):
        gf.read_table(tmp_path / "db")


def test_hive_partitioned_directory_reads_all_rows_and_columns(tmp_path):
    TABLE.to_pandas().to_parquet(tmp_path / "out", partition_cols=["plan", "member"])
    (tmp_path / "out" / "_SUCCESS").touch()
    for data in (tmp_path / "out", f"{tmp_path}/out/**/*.parquet"):
        frame = gf.read_table(data).select(TABLE.columns).sort("bill")
        assert_frame_equal(frame, EXPECTED_TABLE.sort("bill"), check_dtypes=False)


@pytest.mark.filterwarnings("ignore:column 'key' is excluded as an index")
@pytest.mark.parametrize("name", [None, "key"])
def test_stored_pandas_index_is_not_a_feature(tmp_path, name):
    frame = TABLE.to_pandas().sample(frac=1, random_state=0).rename_axis(name)
    frame.to_parquet(tmp_path / "t.parquet")
    models = [gf.train(data, "spend", n_estimators=3) for data in (frame, tmp_path / "t.parquet")]
    assert_array_equal(*(model.predict(frame) for model in models))


def test_pandas_dtypes_round_trip_through_parquet_and_arrow(tmp_path):
    zone = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
    frame = pd.DataFrame(
        {
            "shop": pd.Categorical([3, 1, None]),
            "month": pd.PeriodIndex(["2021-03", None, "1960-01"], freq="M"),
            "quarter": pd.period_range("2021-03", periods=3, freq="Q"),
            "day": pd.array([datetime.date(2020, 1, 1), None, None], "date32[pyarrow]"),
            "zoned": pd.date_range("2024-01-01", periods=3, tz=zone),
        }
    )
    frame.to_parquet(tmp_path / "t.parquet")
    expected = gf.read_table(frame)
    starts = [(2021, 3, 1), (2021, 1, 1), (2020, 1, 1), (2024, 1, 1)]
    assert expected.row(0) == ("3", *(datetime.datetime(*start) for start in starts))
    for data, categorical in ((tmp_path / "t.parquet", []), (pa.table(frame), ["shop"])):
        actual = gf.read_table(data, categorical_features=categorical)
        assert_frame_equal(actual[:, 1:], expected[:, 1:])
    assert gf.read_table(tmp_path / "t.parquet")["shop"].to_list() == ["3", "1", None]


def test_monotone_constraint_on_parquet_category_raises_input_error(tmp_path):
    size = pd.Categorical(["low", "mid", "high"] * 20, ["low", "mid", "high"], ordered=True)
    pd.DataFrame({"size": size, "y": np.arange(60) / 7}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(gf.InputError, match="categories of 'size' have no order"):
        gf.train(tmp_path / "t.parquet", "y", monotone_constraints={"size": 1})


def test_spark_int96_timestamps_support_year_9999(tmp_path):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 1)]
    pq.write_table(
        pa.table({"end": days}),
        tmp_path / "t",
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    assert gf.read_table(tmp_path / "t")["end"].to_list() == days


@pytest.mark.parametrize("lines", ["# made by a, b\n1 1:2 2:3 # x, y\n", "1\tqid:1 1:2 2:3\n"])
def test_libsvm_is_not_detected_as_csv(write_file, lines):
    path = write_file(lines + lines.replace("1:2", "1:5").replace("1\t", "0\t"))
    assert gf.prepare(path, "label").schema.names == ["x0", "x1", "x2"]


def test_one_based_libsvm_matches_model_trained_on_its_matrix(tmp_path, write_file):
    dump_svmlight_file(
        *make_regression_data(300), path := str(tmp_path / "one.txt"), zero_based=False
    )
    X, y = load_svmlight_file(path)
    model = gf.train(X, y, n_estimators=5)
    assert_array_equal(model.predict(path), model.predict(X))
    with pytest.raises(gf.InputError, match="start at 0 or 1"):
        model.predict(write_file("0 1:1 2:1\n"))
