"""One typing rule for features and targets, and the spellings of numbers, dates and durations."""

import datetime
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from gbdt_fast.io import type_inference
from gbdt_fast.io.cell_parsing import NUMBER, ColumnFormat, parse_cell

FAST_SETTINGS = {"n_estimators": 3, "min_samples_leaf": 2, "n_jobs": 1}


def list_containers(columns, directory):
    frame = pl.DataFrame(columns)
    frame.write_csv(directory / "t.csv")
    frame.write_parquet(directory / "t.parquet")
    return [columns, frame, frame.to_pandas(), directory / "t.csv", directory / "t.parquet"]


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("n_ranges", [200, 201, 999])
@pytest.mark.parametrize("order", ["shuffled", "ranges first", "ranges last"])
def test_mostly_numeric_column_is_numeric_at_any_count(n_ranges, order, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(type_inference, "_MAX_TRACKED_STRINGS", 500)
    cells = [f"{low} - {low + 50}" for low in range(n_ranges)] + [f"{n}.5" for n in range(1200)]
    cells = {"shuffled": rng.permutation(cells).tolist(), "ranges first": cells}.get(
        order, cells[::-1]
    )
    expected = [None if "-" in cell else float(cell) for cell in cells]
    for data in list_containers({"x": cells, "z": range(len(cells))}, tmp_path)[::3]:
        with pytest.warns(gf.DataWarning, match=f"{n_ranges} cells that cannot be read"):
            assert gf.read_table(data)["x"].to_list() == expected


@pytest.mark.parametrize(
    "values",
    [["0", "1", "2", "3+"], [f"{n} {unit}" for n in range(50) for unit in ("g", "kg", "t")]],
)
def test_mostly_numeric_column_that_stays_categorical_warns(values):
    with pytest.warns(gf.DataWarning, match="mostly numbers, but is read as categories"):
        assert gf.read_table({"x": values * 3})["x"].to_list() == values * 3
    assert gf.read_table({"x": values}, categorical_features=["x"])["x"].to_list() == values


@pytest.mark.parametrize("template", ["No. {}", "Lot {}", "ID{}", "{}A", "town {}", "v{}.1"])
def test_labels_with_digits_stay_categorical(template):
    cells = [template.format(number) for number in range(60)]
    assert gf.read_table({"x": cells})["x"].to_list() == cells


@pytest.mark.parametrize(
    "template",
    [
        *(
            "Rs. {}",
            "Rs{}",
            "kr {}",
            "Rp{}",
            "руб. {}",
            "₴{}",
            "৳ {}",
            "₦{}",
            "INR {}",
            "रु {}",
            "S/ {}",
            "US ${}",
            "د.إ {}",
        ),
        *("{} руб.", "{} zł", "{} Kč", "{} ₸", "{}円", "{} रुपये", "{} ر.س", "{} บาท", "{} р."),
    ],
)
def test_currency_in_any_script_is_numeric(template, rng, tmp_path):
    amounts = (rng.integers(1, 10**5, 30) / 100).tolist()
    decimal = rng.choice([".", ","])
    cells = [template.format(f"{amount:.2f}".replace(".", decimal)) for amount in amounts]
    for data in list_containers({"x": cells, "z": range(30)}, tmp_path)[::3]:
        assert gf.read_table(data)["x"].to_list() == amounts


@pytest.mark.parametrize(
    ("template", "factors"),
    [
        ("{}{}", {"k": 10**3}),
        ("{}{}", {"M": 10**6}),
        ("{}{}", {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}),
        ("€{}{}", {"k": 10**3, "m": 10**6, "bn": 10**9}),
        ("${}{}", {"m": 10**6}),
        ("{} {} руб.", {"тыс.": 10**3, "млн": 10**6}),
        ("Rs. {} {}", {"Lakh": 10**5, "Cr": 10**7}),
        ("{}{}元", {"": 1, "万": 10**4, "亿": 10**8}),
        ("{}{}", {"m": 1}),
        ("{} {}", {"K": 1}),
    ],
)
def test_magnitude_suffix_multiplies_number(template, factors, rng):
    suffixes = rng.choice(list(factors), 80).tolist()
    hundredths = rng.integers(100, 10**4, 80).tolist()
    cells = [template.format(n / 100, s) for n, s in zip(hundredths, suffixes, strict=True)]
    expected = [n * factors[s] / 100 for n, s in zip(hundredths, suffixes, strict=True)]
    assert gf.read_table({"x": cells})["x"].to_list() == expected
    model = gf.train({"x": cells}, np.log(expected), **FAST_SETTINGS)
    predictions = model.predict({"x": expected})
    assert_array_equal([model.predict({"x": cell})[0] for cell in cells], predictions)


def test_magnitude_letter_beside_other_letters_is_a_code():
    with pytest.warns(gf.DataWarning, match="3 cells"):
        column = gf.read_table({"x": [*map(str, range(60)), "12A", "12K", "3B"]})["x"]
    assert column.to_list() == [*range(60), None, None, None]


@pytest.mark.parametrize("n_ranges", [150, 400])
def test_frequent_sentinels_stay_distinct_beside_many_rare_ones(n_ranges, rng):
    cells = [*map(str, range(900)), *(f"{n} - {n + 5}" for n in range(n_ranges))]
    cells = rng.permutation(cells + ["unknown", "withheld"] * 30).tolist()
    y = [float(cell == "withheld") for cell in cells]
    with pytest.warns(gf.DataWarning, match="cannot be read"):
        model = gf.train({"x": cells}, y, loss="squared_error", n_estimators=30, n_jobs=1)
    assert model.predict({"x": ["unknown", "withheld"]}) == pytest.approx([0, 1], abs=0.2)


def test_ordinals_are_numbers():
    assert gf.read_table({"x": ["1st", "2nd", "3rd", "4th"]})["x"].to_list() == [1, 2, 3, 4]


def test_integer_dates_beside_a_sentinel_are_dates():
    with pytest.warns(gf.DataWarning, match="as a date, first 'unknown'"):
        column = gf.read_table({"x": [*range(20240101, 20240111), "unknown"]})["x"]
    assert column.dt.day().to_list() == [*range(1, 11), None]


def test_one_magnitude_does_not_rescale_a_column_of_metres():
    with pytest.warns(gf.DataWarning, match="'2k'"):
        column = gf.read_table({"x": [f"{n}m" for n in range(200)] + ["2k"]})["x"]
    assert column.to_list() == [*range(200), None]


@pytest.mark.parametrize(
    ("singular", "plural"),
    [("year", "years"), ("hr", "hrs"), ("Jahr", "Jahre"), ("mese", "mesi"), ("час", "часов")],
)
@pytest.mark.parametrize("n_singular", [1, 100])
def test_singular_and_plural_are_one_unit(singular, plural, n_singular, rng):
    numbers = rng.permutation([1] * n_singular + list(range(2, 30))).tolist()
    cells = [f"{number} {singular if number == 1 else plural}" for number in numbers]
    assert gf.read_table({"x": cells})["x"].to_list() == numbers


@pytest.mark.parametrize(("unit", "other"), [("m", "ms"), ("kW", "kWh"), ("degC", "degF")])
def test_similar_units_are_distinct(unit, other):
    assert math.isnan(parse_cell(f"5 {other}", ColumnFormat(NUMBER, unit=unit))[0])


@pytest.mark.parametrize("cell", ["1 year", "2k years", "1:30"])
def test_released_format_rejects_other_spellings_of_its_unit(cell):
    assert math.isnan(parse_cell(cell, ColumnFormat(NUMBER, unit="years", is_legacy=True))[0])


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: f"{time:%d%b%Y}".upper(),
        lambda time: f"{time:%d%b%y:%H:%M:%S}".upper(),
        lambda time: time.ctime(),
        lambda time: f"{time:%a %b %d %H:%M:%S} CEST {time:%Y}",
        lambda time: f"{time:%Y%m%dT%H%M%S}",
        lambda time: f"{time:%Y%m%d}",
        lambda time: int(f"{time:%Y%m%d}"),
        lambda time: float(f"{time:%Y%m%d}"),
    ],
)
def test_date_spellings_parse_in_every_container(format_time, rng, tmp_path):
    start = datetime.datetime(2019, 12, 1)
    has_clock = format_time(start) != format_time(start.replace(hour=1))
    steps = (rng.integers(900, size=40) * (86_400 + 3661 * has_clock)).tolist()
    times = [start + datetime.timedelta(seconds=step) for step in steps]
    cells = [None, *map(format_time, times)]
    model = gf.train({"x": cells[1:]}, np.array(steps), **FAST_SETTINGS)
    expected = model.predict({"x": [None, *times]})
    for data in list_containers({"x": cells, "z": range(41)}, tmp_path):
        assert gf.read_table(data)["x"].to_list() == [None, *times]
        assert_array_equal(model.predict(data), expected)
    assert model.predict({"x": cells[1]}) == expected[1]


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("n_others", [20, 600])
def test_integers_are_dates_only_if_nearly_all_are_valid(n_others, tmp_path):
    dates = pd.date_range("2020-01-01", periods=600).strftime("%Y%m%d").astype(int).tolist()
    for numbers in (dates + list(range(n_others)), list(range(20240101, 20240201 + n_others))):
        for data in list_containers({"x": numbers, "z": range(len(numbers))}, tmp_path)[::3]:
            assert gf.read_table(data)["x"].to_list() == numbers
    assert gf.read_table({"x": dates}, numeric_features=["x"])["x"].to_list() == dates
    assert gf.read_table(np.array([dates]).T)["x0"].to_list() == dates


def test_timedelta_strings_match_timedelta_dtype(rng, tmp_path):
    frame = pd.DataFrame({"x": pd.to_timedelta(rng.integers(-(10**9), 10**9, 60), "ms"), "z": 1})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for data in (tmp_path / "t.csv", {"x": [str(span.to_pytimedelta()) for span in frame.x]}):
        assert gf.read_table(data)["x"].to_list() == frame.x.tolist()


def test_whole_day_timedeltas_match_their_csv_form(tmp_path):
    frame = pd.DataFrame({"x": pd.to_timedelta(range(40), "D"), "y": np.arange(40) / 3})
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    for training_data in (frame, path):
        model = gf.train(training_data, "y", **FAST_SETTINGS)
        assert_array_equal(model.predict(frame), model.predict(path))


@pytest.mark.parametrize("cell", [str(2**60), "inf"])
def test_duration_beyond_int64_microseconds_stays_in_seconds(cell):
    assert gf.read_table({"x": ["1:30"] * 5 + [cell]})["x"].to_list() == [5400] * 5 + [float(cell)]


RATINGS = [f"{half / 2:g}" for half in range(2, 13)]


@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
@pytest.mark.parametrize(
    "values",
    [
        [*RATINGS, "Not yet rated"],
        [*map(str, range(1, 7)), "未評価"],
        [f"{n}k" for n in range(100, 315)],
        ["1 год", "2 года", "3 года"],
        [*map(str, range(30)), *(f"{n} to {n + 1}" for n in range(15))],
        ["1", "2", "3+"],
        [*"0123456789", *"ABCDEF"],
    ],
)
def test_target_is_regression_exactly_if_feature_is_numeric(values, rng, tmp_path):
    cells = rng.permutation(values * 4).tolist()
    feature = gf.read_table({"y": cells})["y"]
    for data in list_containers({"x": rng.random(len(cells)), "y": cells}, tmp_path):
        model = gf.train(data, "y", n_estimators=0, n_jobs=1)
        assert (model.task == "regression") == feature.dtype.is_numeric()
        if model.task == "regression":
            assert model.predict({"x": 0.5})[0] == pytest.approx(feature.mean())
            assert model.evaluate(data)["rmse"] == pytest.approx(feature.std(ddof=0))


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ([*RATINGS, "Not yet rated"], {"task": "classification"}),
        (["10 mg", "20 mg", "5 mg"], {"class_weight": "balanced"}),
        (["36 months", "60 months"], {}),
        (["2021-01", "2021-02", "2021-03"], {}),
    ],
)
def test_class_labels_keep_their_spelling(labels, settings, rng, tmp_path):
    columns = {"x": rng.random(len(labels) * 4), "y": labels * 4}
    for data in list_containers(columns, tmp_path)[::3]:
        model = gf.train(data, "y", **FAST_SETTINGS, **settings)
        assert model.classes.tolist() == labels
        assert model.evaluate(data) == model.evaluate({"x": columns["x"]}, columns["y"])


@pytest.mark.parametrize("cell", ["unknown", "inf"])
def test_invalid_target_error_names_input_row_after_dropped_rows(cell):
    y = [cell if row == 17 else f"{row}.5" for row in range(30)]
    with pytest.raises(gf.InputError, match="row 18"):
        gf.train({"x": range(30)}, y, weight=[0] * 10 + [1] * 20, **FAST_SETTINGS)
