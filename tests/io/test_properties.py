"""Property tests of parsing, over random tables and cell formats."""

import csv
import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")

WORDS = [
    "red",
    "a,b",
    "c;d",
    "e|f",
    "g\th",
    'say "hi"',
    "two\nlines",
    "it's",
    "é €",
    "x y",
    "#1",
    "q\\",
]


def format_date(number, date_format):
    return (datetime.datetime(2021, 1, 1) + datetime.timedelta(hours=7 * int(number))).strftime(
        date_format
    )


CELL_FORMATTERS = [
    lambda n: f"{n / 1000:.3f}",
    lambda n: f"{n * 1.25:,}",
    lambda n: f"{n / 8:,}".translate(str.maketrans(",.", ".,")),
    lambda n: f"${n:,}.50",
    lambda n: f"{n / 4} kg",
    lambda n: f"{n / 4}" if n % 9 else ["unknown", "<0.5"][n % 2],
    lambda n: f"{n // 60 % 60}:{n % 60:02}",
    lambda n: ["true", "FALSE"][n % 2],
    lambda n: WORDS[n % len(WORDS)],
    lambda n: f"00{n % 5}" if n % 7 else "A",
    *(
        lambda n, date_format=date_format: format_date(n, date_format)
        for date_format in ("%d/%m/%Y", "%m/%d/%y %H:%M", "%d.%m.%Y", "%F %T", "%b-%Y")
    ),
]


@pytest.mark.parametrize("seed", range(12))
def test_row_prediction_is_independent_of_batch_and_input_format(seed, tmp_path):
    rng = np.random.default_rng(seed)
    values = rng.integers(9000, size=(4, 200))
    table = {
        f"c{index}": [None if rng.random() < 0.1 else CELL_FORMATTERS[kind](int(n)) for n in column]
        for index, (kind, column) in enumerate(
            zip(rng.permutation(len(CELL_FORMATTERS)), values, strict=False)
        )
    }
    frame = pl.DataFrame(table)
    y = values.sum(axis=0) / 7 + (values % 9 == 0).sum(axis=0) * 500
    frame.write_csv(tmp_path / "train.csv")
    model = gf.train(tmp_path / "train.csv", y, n_estimators=10, min_samples_leaf=2)
    expected = model.predict(frame)
    unpickled = pickle.loads(pickle.dumps(model))
    assert len(set(expected)) > 100
    assert_array_equal(
        gf.train(frame, y, n_estimators=10, min_samples_leaf=2).predict(frame), expected
    )
    for size in (1, 1, 2, 16, 17, 200):
        rows = rng.permutation(200)[:size]
        subset = frame[rows]
        subset.write_csv(tmp_path / "t.csv")
        subset.write_parquet(tmp_path / "t.parquet")
        for data in (
            subset,
            subset.to_pandas(),
            subset.to_dicts(),
            subset.rows(),
            tmp_path / "t.csv",
            tmp_path / "t.parquet",
        ):
            assert_array_equal(unpickled.predict(data), expected[rows])
    assert [model.predict(row)[0] for row in frame[:40].to_dicts()] == expected[:40].tolist()


def generate_table(rng):
    n_rows = int(rng.choice([3, 20, 300]))
    generators = [
        lambda: int(rng.integers(-500, 500)),
        lambda: round(float(rng.normal() * 2000), 2) + 0.0625,
        lambda: (
            datetime.datetime(2020, 1, 1) + datetime.timedelta(seconds=int(rng.integers(10**8)))
        ),
        lambda: WORDS[rng.integers(len(WORDS))],
        lambda: bool(rng.integers(2)),
    ]
    generator_indices = [0, *rng.integers(len(generators), size=rng.integers(1, 5))]
    return {
        f"name {index}": [
            None if index and row and rng.random() < 0.2 else generators[kind]()
            for row in range(n_rows)
        ]
        for index, kind in enumerate(generator_indices)
    }


def write_with_csv_module(table, path, delimiter, rng):
    styles = [
        {"quoting": csv.QUOTE_ALL},
        {"quoting": csv.QUOTE_NONNUMERIC},
        {"lineterminator": "\n"},
        {},
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, **styles[rng.integers(len(styles))])
        writer.writerows([table, *zip(*table.values(), strict=True)])


def write_with_pandas(table, path, delimiter, rng):
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    decimal = rng.choice([".", ","])
    pd.DataFrame(table).to_csv(
        path, sep=delimiter, index=False, encoding=str(encoding), decimal=str(decimal)
    )


def write_with_polars(table, path, delimiter, rng):
    style = rng.choice(["necessary", "always", "non_numeric"])
    line_ending = rng.choice(["\n", "\r\n"])
    pl.DataFrame(table).write_csv(
        path, separator=delimiter, quote_style=str(style), line_terminator=str(line_ending)
    )


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("delimiter", ",;\t| ")
@pytest.mark.parametrize("writer", [write_with_csv_module, write_with_pandas, write_with_polars])
def test_table_round_trips_through_csv(writer, delimiter, tmp_path):
    rng = np.random.default_rng(ord(delimiter))
    for _ in range(8):
        table = generate_table(rng)
        writer(table, tmp_path / "t.csv", delimiter, rng)
        assert gf.read_table(tmp_path / "t.csv").to_dict(as_series=False) == table


EDGE_CASE_CELLS = [
    "",
    " ",
    "1",
    "-2.5",
    "NA",
    "a",
    '"',
    '"x"',
    '5"',
    "é",
    "true",
    "31/12/2020",
    "2020-13-45",
    "25:61",
    "$",
    "1e999",
    "9" * 30,
]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_every_row_of_arbitrary_cells_gets_a_prediction(write_file, delimiter, rng):
    for _ in range(40):
        n_rows = int(rng.integers(1, 7))
        rows = [
            [str(row), *rng.choice(EDGE_CASE_CELLS, 2), str(row + 0.5)] for row in range(n_rows)
        ]
        # Omit the rows in which the two middle cells date_format one validly quoted cell.
        rows = [row for row in rows if row[1] != '"' or row[2] not in ('"', '5"')]
        path = write_file(
            "\n".join(map(delimiter.join, [["a", "b", "c", "y"], ["9", "1", "1", "9.5"], *rows]))
        )
        predictions = gf.train(path, "y", loss="squared_error", n_estimators=1).predict(path)
        assert np.isfinite(predictions).sum() == len(rows) + 1


def test_fuzzed_text_yields_table_or_single_line_error(write_file, rng):
    tokens = [*EDGE_CASE_CELLS, *",,,,;\n\n\n\r\0'\\", "1,5", "1.234"]
    messages = []
    for _ in range(300):
        try:
            assert gf.read_table(write_file("a,b,c\n" + "".join(rng.choice(tokens, 12)))).width
        except gf.InputError as error:
            messages.append(str(error))
    assert 0 < len(messages) < 150
    assert not any("\n" in message for message in messages)
