"""Real-world CSV variants parse to the reference table, or raise a descriptive error."""

import csv
import datetime
import io
import unicodedata

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal

import gbdt_fast as gf
from gbdt_fast.io import batch_cache, delimited
from tests.tables import get_model_bytes, make_customers

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")

REFERENCE_TABLE = make_customers(300)


def format_csv(delimiter=",", quoting=csv.QUOTE_MINIMAL, missing="", header=True, **formatters):
    """Format the reference table. `formatters` maps a type's name to its formatting function."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    if header:
        writer.writerow(REFERENCE_TABLE.columns)
    for row in REFERENCE_TABLE.iter_rows():
        writer.writerow(
            missing if cell is None else formatters.get(type(cell).__name__, str)(cell)
            for cell in row
        )
    return buffer.getvalue()


def insert_lines(index, *new_lines):
    lines = format_csv().splitlines()
    return "\n".join([*lines[:index], *new_lines, *lines[index:]]) + "\n"


def format_european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


VARIANTS = {
    **{f"delimiter {delimiter!r}": format_csv(delimiter) for delimiter in ";\t|"},
    "decimal comma": format_csv(";", float=lambda x: str(x).replace(".", ",")),
    "european thousands": format_csv(";", float=format_european),
    "quoted european": format_csv(float=format_european),
    "thousands": format_csv(float="{:,}".format),
    "spaced thousands": format_csv(";", float=lambda x: format_european(x).replace(".", "\u202f")),
    "dollars": format_csv(float=lambda x: f"{'-' if x < 0 else ''}${abs(x):,} "),
    "euros": format_csv(";", float=lambda x: f"{format_european(x)} €"),
    "accounting": format_csv(float=lambda x: f"({-x})" if x < 0 else x),
    "percent": format_csv(float="{}%".format),
    "exponents": format_csv(float="{:.12E}".format),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "padded": format_csv().replace(",", " , "),
    "space before quotes": format_csv(quoting=csv.QUOTE_ALL).replace(",", ", "),
    **{
        f"missing {token!r}": format_csv(missing=token)
        for token in ("NA", "?", "NULL", "-", " ", "n/a", "nan")
    },
    "booleans": format_csv(bool=lambda x: "TRUE" if x else "false"),
    **{
        f"dates {date_format}": format_csv(
            date=lambda day, date_format=date_format: day.strftime(date_format)
        )
        for date_format in (
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%b %d, %Y",
            "%d-%b-%y",
            "%A, %d %B %Y",
            "%Y-%m-%dT00:00:00Z",
            "%m/%d/%y 12:00 AM",
            "%Y-%m-%d 00:00+05:30",
        )
    },
    "crlf": format_csv().replace("\n", "\r\n"),
    "cr": format_csv().replace("\n", "\r"),
    "doubled cr": format_csv().replace("\n", "\r\r\n"),
    "no final newline": format_csv().rstrip(),
    "title": insert_lines(0, "Customers, as of May", ""),
    "padded title": insert_lines(0, "Customers,,,,,,,", ",,,,,,,"),
    "blank rows": insert_lines(100, "", ",,,,,,,") + "\n\n",
    "second section": insert_lines(100, "", "Other region", ",".join(REFERENCE_TABLE.columns)),
    "footer": format_csv() + "Exported by the billing system\n",
    "units": insert_lines(1, "text,text,years,EUR,date,,EUR,"),
    "one unit": insert_lines(1, ",,-,EUR,,,-,"),
    "totals": format_csv()
    + "Total,,{age},{bill},,,{spend},\n".format_map(
        REFERENCE_TABLE.select("age", "bill", "spend").sum().row(0, named=True)
    ),
    "decomposed accents": unicodedata.normalize("NFD", format_csv()),
    "full-width digits": format_csv(
        int=lambda x: str(x).translate({ord("0") + n: ord("０") + n for n in range(10)})
    ),
    "trailing delimiters": format_csv().replace("ed\n", "ed,\n"),
    **{
        encoding: format_csv().encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")
    },
}


def assert_equals_reference(frame):
    assert_frame_equal(frame, REFERENCE_TABLE.cast({"joined": pl.Datetime("us")}), check_exact=True)


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variant_parses_to_reference_table(read_content, variant):
    assert_equals_reference(read_content(VARIANTS[variant]))


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_compressed_file_parses_to_reference_table(read_content, suffix):
    assert_equals_reference(read_content(format_csv("\t"), f"table.tsv.{suffix}"))


def test_headerless_file_gets_generated_column_names(read_content):
    frame = read_content(format_csv(header=False))
    assert frame.columns[::7] == ["column_1", "column_8"]
    assert_equals_reference(
        frame.rename(dict(zip(frame.columns, REFERENCE_TABLE.columns, strict=True)))
    )
    assert read_content("2020,2021\n1,2\n3,4\n", header=True).columns == ["2020", "2021"]


def test_column_names_are_normalized_and_deduplicated(read_content):
    assert read_content(' a ,,a,"two\nlines",a_2\n1,2,3,4,5\n').columns == [
        "a",
        "column_2",
        "a_3",
        "two lines",
        "a_2",
    ]


@pytest.mark.usefixtures("_block_size")
def test_short_rows_quoted_newlines_and_unmatched_quotes_keep_all_rows(read_content):
    frame = read_content(
        "n,part,size\n" + '1,"two\nlines",3\n' * 400 + '2,5" nail\n3,"a ""b""",4\n'
    )
    assert frame.height == 402
    assert frame.tail(3).rows() == [(1, "two\nlines", 3), (2, '5" nail', None), (3, 'a "b"', 4)]


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize(
    ("early_cell", "late_cell", "expected_first", "expected_last"),
    [
        ("1", "2.5", 1.0, 2.5),
        ("007", "A7", "007", "A7"),
        ("", "word", None, "word"),
        ("NA", "EU", "NA", "EU"),
        ("1.234", "2,5", 1234.0, 2.5),
        ("1,234", "2,5", 1.234, 2.5),
        ("plain", "café", "plain", "café"),
        ("01/02/2024", "01/25/2024", datetime.datetime(2024, 1, 2), datetime.datetime(2024, 1, 25)),
        ("18.00.00", "6:30 pm", datetime.timedelta(hours=18), datetime.timedelta(hours=18.5)),
    ],
)
def test_late_rows_determine_column_format(
    read_content, early_cell, late_cell, expected_first, expected_last
):
    column = read_content(
        ("id;x\n" + f"1;{early_cell}\n" * 2000 + f"2;{late_cell}\n" * 50).encode("cp1252")
    )["x"]
    assert (column[0], column[-1]) == (expected_first, expected_last)


def test_unparsed_cells_emit_data_warning(read_content):
    with pytest.warns(
        gf.DataWarning,
        match="'x' has 2 cells that cannot be read as a number, first 'oops' .row 301",
    ):
        column = read_content("x,y\n" + "1.5,1\n" * 300 + "oops,1\n" * 2)["x"]
    assert (column.sum(), column.null_count()) == (450, 2)


@pytest.mark.parametrize(
    ("cell", "setting", "expected_values"),
    [
        (
            "01/02/2024",
            "date_order",
            {"dmy": datetime.datetime(2024, 2, 1), "mdy": datetime.datetime(2024, 1, 2)},
        ),
        ("1,234", "decimal", {",": 1.234, ".": 1234}),
        ("1.234", "decimal", {",": 1234, ".": 1.234}),
    ],
)
def test_ambiguous_locale_error_names_the_setting(read_content, cell, setting, expected_values):
    content = f"id;x\n1;\n2;{cell}\n3;{cell}\n"
    with pytest.raises(gf.InputError, match=f"column 'x' is ambiguous.*line 3.*`{setting}`"):
        read_content(content)
    for choice, value in expected_values.items():
        assert read_content(content, **{setting: choice})["x"][1] == value


def test_other_columns_resolve_ambiguous_locale(read_content):
    assert read_content("a;b;c;d\n1,234;0,5;01/02/2024;25/12/2024\n").row(0)[::2] == (
        1.234,
        datetime.datetime(2024, 2, 1),
    )


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (insert_lines(250, "a,b,1,2,3,4,5,6,7"), "line 251: 9 cells where the table has 8"),
        ("", "is empty"),
        (b"PK\x03\x04rest", "workbook"),
        (bytes(range(256)) * 9, "not text"),
        (b"PAR1junk", "cannot read"),
    ],
    ids=lambda value: value[:12],
)
def test_malformed_file_raises_descriptive_error(read_content, content, message):
    with pytest.raises(gf.InputError, match=message):
        read_content(content)


def test_truncated_gzip_file_raises_input_error(read_content, tmp_path):
    read_content(format_csv(), "table.csv.gz")
    path = tmp_path / "table.csv.gz"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(gf.InputError, match="cannot read"):
        gf.read_table(path)


def test_unusable_target_warns_and_unparsed_weight_raises(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("x,y\n" + "1,2.5\n2,3.5\n3,1\n" * 100 + "4,\n5,NA\n")
    with pytest.warns(gf.DataWarning, match="dropped 2 rows with a missing target"):
        assert gf.train(path, "y", n_estimators=1).predictor.training_summary.row_count == 300
    path.write_text(path.read_text() + "6,high\n")
    with pytest.warns(gf.DataWarning, match="column 'y'.*'high'.*line 304"):
        assert gf.prepare(path, "y").n_rows == 300
    path.write_text("x,y,w\n" + "1,2.5,1\n2,3.5,2\n" * 100 + "3,1,heavy\n")
    with pytest.raises(gf.InputError, match="column 'w'.*'heavy'.*line 202"):
        gf.prepare(path, "y", weight="w")


def test_model_is_independent_of_block_size_and_batch_cache(tmp_path, monkeypatch):
    make_customers(3000).sort("town").write_csv(path := tmp_path / "sorted.csv")
    expected = get_model_bytes(gf.train(path, "status", n_estimators=5), tmp_path)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4000)
    assert get_model_bytes(gf.train(path, "status", n_estimators=5), tmp_path) == expected
    monkeypatch.setattr(batch_cache, "MAX_CACHE_BYTES", 0)
    assert get_model_bytes(gf.train(path, "status", n_estimators=5), tmp_path) == expected


def test_model_predicts_from_file_with_different_locale(tmp_path):
    reference_path = tmp_path / "reference.csv"
    european_path = tmp_path / "european.csv"
    reference_path.write_text(format_csv())
    european_path.write_text(
        format_csv(";", float=format_european, date=lambda day: day.strftime("%m/%d/%Y"))
    )
    expected = gf.train(reference_path, "spend", n_estimators=10).predict(reference_path)
    model = gf.train(european_path, "spend", n_estimators=10)
    assert_array_equal(model.predict(reference_path), expected)
    # These cells are ambiguous in isolation, so the training file's locale formats apply.
    row = REFERENCE_TABLE.row(0, named=True)
    string_cells = {"bill": "1,500", "joined": "02/03/2023"}
    typed_cells = {"bill": 1.5, "joined": datetime.date(2023, 2, 3)}
    assert model.predict(row | string_cells) == model.predict(row | typed_cells)


def test_skipped_rows_in_validation_and_prediction_data_emit_warning(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text(VARIANTS["totals"])
    with pytest.warns(gf.DataWarning, match="validation data.*1 totals row"):
        model = gf.train(REFERENCE_TABLE, "spend", n_estimators=1, valid=path)
    with pytest.warns(gf.DataWarning, match="1 totals row"):
        assert len(model.predict(path)) == 300


def test_known_category_is_never_skipped_as_footnote_or_total(tmp_path):
    model = gf.train({"kind": ["sum", "max"] * 50}, np.tile([1.0, 5.0], 50), n_estimators=1)
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for path in paths:
        path.write_text("kind,id,note\nmax,1,\nmax\nsum,3,\n")
    assert len(model.predict(paths[0])) == 3
    assert len(model.predict(paths)) == 6


@pytest.mark.parametrize(
    "ending", ["Total,780,80\n,,\nSource: ONS,,\n", "Total,780,80\nAverage,19.5,2\n"]
)
def test_totals_row_is_skipped_before_footnote_or_average(ending, tmp_path):
    rows = "".join(f"town {row % 7},{row},{row % 5}\n" for row in range(40))
    (tmp_path / "t.csv").write_text(f"town,x,y\n{rows}{ending}")
    with pytest.warns(gf.DataWarning, match="totals row"):
        assert gf.read_table(tmp_path / "t.csv")["x"].to_list() == list(range(40))


def test_two_digit_year_first_dates_raise_input_error():
    days = [f"24/{month:02}/{day:02}" for month in range(1, 7) for day in range(1, 29)]
    with pytest.raises(gf.InputError, match="yy/mm/dd"):
        gf.read_table({"day": days})
