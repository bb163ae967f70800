"""Parsing of individual cells, and type inference for columns of strings."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from gbdt_fast.io.cell_parsing import DATE, NUMBER, ColumnFormat, parse_cell
from gbdt_fast.io.column_values import convert_objects, to_floats
from gbdt_fast.io.polars_series import parse_with_polars
from gbdt_fast.io.string_batch import StringBatch
from gbdt_fast.io.units import HOURS_MINUTES_UNIT

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")

NUMBER_TEMPLATES = [
    "#",
    "-##.###",
    "#,###",
    "#.###,##",
    "$#,###.##",
    "(###)",
    "# ###,# €",
    "#e-#",
    "##.#%",
    "#.# m#",
    "Rs. #.##",
    "#" * 19 + "." + "#" * 5,
]
DURATION_TEMPLATES = ["##:##", "#:##.###", "#:##:##", "##.##.##", "#:## pm", "-# days +##:##:##"]
DATE_TEMPLATES = [
    "0#/1#/20##",
    "##.0#.##",
    "20##-0#-##",
    "20##-0#-1# ##:##:##",
    "20##-0#-1#T0#:##:##.###+0#:30",
    "Feb ##, 2###",
    "##-Mar-##",
    "20##-##",
    "20##Q#",
    "##JAN20##",
    "2###0###",
    "Mon Jan  # 1#:##:## 20##",
]
TEMPLATES = [*NUMBER_TEMPLATES, *DURATION_TEMPLATES, *DATE_TEMPLATES]


def generate_cells(template, rng, count=60):
    """Return `count` copies of `template`, with a random digit for each `#`."""
    return [
        "".join(str(rng.integers(10)) if character == "#" else character for character in template)
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    "format_",
    [ColumnFormat(NUMBER, unit=HOURS_MINUTES_UNIT), ColumnFormat(DATE, century_start=1930)],
)
def test_vectorized_parsing_matches_single_cell_parsing(format_, rng):
    cells = list(
        dict.fromkeys(cell for template in TEMPLATES for cell in generate_cells(template, rng))
    )
    vectorized = StringBatch(convert_objects("x", cells)).parse_values(format_)
    assert_array_equal(vectorized.T, [parse_cell(cell, format_) for cell in cells])
    assert np.isfinite(vectorized).sum() > 300


@pytest.mark.parametrize(
    "format_",
    [
        ColumnFormat(NUMBER),
        ColumnFormat(NUMBER, "."),
        ColumnFormat(NUMBER, ","),
        ColumnFormat(DATE),
    ],
)
def test_polars_fast_path_matches_cell_parser(format_, rng):
    cells = [
        cell for template in [*TEMPLATES, "#,##", "+#."] for cell in generate_cells(template, rng)
    ]
    fast_values = to_floats(parse_with_polars(pl.Series(cells), format_).to_numpy())
    expected = np.array([parse_cell(cell, format_)[format_.locale_format == ","] for cell in cells])
    is_parsed = ~np.isnan(fast_values)
    assert_array_equal(fast_values[is_parsed], expected[is_parsed])
    assert is_parsed.sum() > 3


def test_dates_match_standard_library(rng):
    times = [
        datetime.datetime.min + datetime.timedelta(seconds=int(seconds))
        for seconds in rng.integers(315 * 10**9, size=500)
    ]
    assert gf.read_table({"x": list(map(str, times))})["x"].to_list() == times
    assert np.isnan(
        [parse_cell(day, ColumnFormat(DATE)) for day in ("2100-02-29", "2024-04-31")]
    ).all()


@pytest.mark.parametrize("sentinel", ["unknown", "***", "n.a.", "<0.5", "未知"])
@pytest.mark.parametrize("period", [50, 2])
def test_column_with_one_sentinel_is_numeric_at_any_frequency(sentinel, period):
    cells = [sentinel if row % period == 0 else f"{row / 4}" for row in range(500)]
    assert gf.read_table({"x": cells})["x"].to_list() == [
        None if cell == sentinel else float(cell) for cell in cells
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["123.45 m2", "7 m²"], [123.45, 7]),
        (["1.37kg", "2 kg", "0"], [1.37, 2, 0]),
        (["74 bhp", "103.52 bhp"], [74, 103.52]),
        (
            ["1:26.572", "0:59.5", "58.25"],
            [datetime.timedelta(seconds=seconds) for seconds in (86.572, 59.5, 58.25)],
        ),
        (["59:30", "1:02:10"], [datetime.timedelta(seconds=seconds) for seconds in (3570, 3730)]),
        (
            ["18:30", "9:05:10"],
            [datetime.timedelta(seconds=seconds) for seconds in (66_600, 32_710)],
        ),
        (["2021-03", "Mar-2021", "03/2021", "2021M03"], [datetime.datetime(2021, 3, 1)] * 4),
        (["2021Q2", "Q2 2021", "2021-Q2"], [datetime.datetime(2021, 4, 1)] * 3),
        (
            pd.period_range("2021-03", periods=2, freq="M"),
            [datetime.datetime(2021, month, 1) for month in (3, 4)],
        ),
        ([1.234, "2,5", "3,5"], [1.234, 2.5, 3.5]),
    ],
)
def test_units_durations_and_periods_parse_to_expected_values(cells, expected):
    assert gf.read_table(pd.DataFrame({"x": cells}))["x"].to_list() == expected


@pytest.mark.parametrize("units", [("kg", "lb"), (" m2", " m3"), ("$", "€"), ("B", "")])
def test_column_with_mixed_units_stays_text(units):
    cells = [f"{number}{unit}" for number in range(1, 40) for unit in units]
    assert gf.read_table({"x": cells})["x"].to_list() == cells


def test_zero_dates_in_every_tenth_row_are_missing():
    days = [
        datetime.datetime(2024, 1, 1) + datetime.timedelta(day) if day % 10 else None
        for day in range(200)
    ]
    cells = [f"{day:%F}" if day else "0000-00-00" for day in days]
    assert gf.read_table({"x": cells})["x"].to_list() == days


@pytest.mark.parametrize("years", [range(1945, 1999), range(1930, 2010), range(2019, 2025)])
def test_two_digit_years_stay_in_chronological_order(years):
    column = gf.read_table({"born": [f"23-May-{year % 100:02}" for year in years]})["born"]
    assert column.dt.year().to_list() == list(years)


def test_all_two_digit_years_emit_data_warning():
    with pytest.warns(gf.DataWarning, match="two-digit years.*1969"):
        gf.read_table({"born": [f"23-May-{year:02}" for year in range(100)]})
