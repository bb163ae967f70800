"""Totals and extra header rows are found by their properties, whatever their words."""

import numpy as np
import polars as pl
import pytest

import gbdt_fast as gf
from gbdt_fast.io import totals

LABELS = ["Total", "合計", "Итого", "المجموع", "Yhteensä", "World", ""]
NUMBER_FORMATTERS = [
    "{:.2f}".format,
    '"${:,.2f}"'.format,
    lambda number: f'"{number:,.2f}"'.translate(str.maketrans(",.", ".,")),
]


def join_rows(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("seed", range(18))
def test_totals_row_is_skipped_for_any_label_position_and_format(read_content, seed):
    rng = np.random.default_rng(seed)
    n_rows = int(rng.choice([12, 70, 300]))
    values = rng.gamma(2, 20, (n_rows, rng.integers(1, 5)))
    format_number = NUMBER_FORMATTERS[seed // 3 % 3]
    rows = [[f"shop {index}", *map(format_number, row)] for index, row in enumerate(values)]
    summary = [[rng.choice(LABELS), *map(format_number, values.sum(axis=0))]]
    if seed % 3 == 2 and seed % 2:
        summary.insert(rng.integers(2), ["Ø", *map(format_number, values.mean(axis=0))])
    position = [0, rng.integers(n_rows), n_rows][seed % 3]
    rows[position:position] = summary
    header = ["name", *(f"x{index}" for index in range(values.shape[1]))]
    order = rng.permutation(len(header))
    with pytest.warns(gf.DataWarning, match=f"skipped {len(summary)} totals row"):
        frame = read_content(join_rows(np.array([header, *rows])[:, order]))
    np.testing.assert_allclose(frame[header[1:]], values, atol=0.006)


@pytest.mark.parametrize("position", [0, 150, 300])
def test_totals_row_with_means_and_a_label_among_numbers_is_skipped(write_file, position, rng):
    rows = [[index, *rng.integers(-30, 90, 2), rng.integers(50) / 4] for index in range(300)]
    model = gf.train(
        write_file(join_rows([["id", "a", "y", "rate"], *rows])), "y", drop=["id"], n_estimators=1
    )
    _, a, y, rate = np.sum(rows, axis=0)
    rows.insert(position, ["Summa", a, y, rate / 300])
    with pytest.warns(gf.DataWarning, match="1 totals row"):
        assert len(model.predict(write_file(join_rows([["id", "a", "y", "rate"], *rows])))) == 300


def test_totals_above_and_below_the_data_are_skipped(read_content):
    rows = [("x",), (4950,), *((index,) for index in range(100)), (4950,)]
    with pytest.warns(gf.DataWarning, match="2 totals rows"):
        assert read_content(join_rows(rows))["x"].to_list() == list(range(100))


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("position", [0, 1, 777, 1999, 2000])
def test_total_of_many_short_rows_is_skipped(read_content, position, rng):
    values = rng.integers(9, size=2000).tolist()
    rows = [["a", value] for value in values]
    rows.insert(position, ["Σ", sum(values)])
    with pytest.warns(gf.DataWarning, match="1 totals row"):
        assert read_content(join_rows([["kind", "x"], *rows]))["x"].to_list() == values


def test_row_labeled_total_is_data_unless_it_is_the_sum(read_content):
    rows = [["kind", "size"], *([f"kind {index}", index] for index in range(30)), ["Total", 500]]
    assert read_content(join_rows(rows)).height == 31


def test_row_with_known_category_is_predicted_even_if_it_is_the_sum(write_file):
    model = gf.train(
        {"kind": ["a", "b"] * 20, "x": np.arange(40)}, np.arange(40) / 7, n_estimators=1
    )
    assert (
        len(model.predict(write_file(join_rows([["kind", "x"], *[["a", 1]] * 20, ["b", 20]]))))
        == 21
    )


def test_random_tables_have_no_totals(rng):
    generators = [
        lambda shape: rng.integers(-3, 4, shape),
        lambda shape: rng.integers(-500, 500, shape),
        lambda shape: rng.random(shape) < 0.1,
        lambda shape: rng.poisson(2, shape),
        lambda shape: rng.lognormal(size=shape).round(1),
        lambda shape: np.repeat(rng.random(shape), 2, axis=0),
        lambda shape: np.cumsum(rng.random(shape), axis=0),
    ]
    for generate in generators * 60:
        values = generate((rng.choice([2, 3, 5, 12, 40, 200]), rng.integers(1, 5))).astype(float)
        assert not totals.find_summary_rows(values, len(values))
        assert totals.find_subtotal_row(values) is None


def test_ordinary_block_needs_no_second_pass(rng):
    frame = pl.DataFrame(
        {"id": np.arange(9999), "x": rng.normal(size=9999), "y": rng.gamma(2, size=9999)}
    )
    assert not totals.may_have_totals(
        frame, is_first=True, is_last=True, prefers_decimal_comma=False
    )


@pytest.mark.parametrize(
    ("group_size", "has_grand_total"), [(2, True), (6, False), (25, True), (25, False), (90, False)]
)
@pytest.mark.parametrize("step", [1, -1])
def test_subtotals_raise_input_error(read_content, group_size, step, has_grand_total, rng):
    groups = rng.integers(50, 99, (5, group_size, 2))
    rows = [row for group in groups for row in (*group, group.sum(axis=0))]
    rows += [groups.sum(axis=(0, 1))] * has_grand_total
    with pytest.raises(gf.InputError, match=r"line \d+ is the sum .* remove the subtotals"):
        read_content(join_rows([["a", "b"], *rows[::step]]))


NAMES = ["id", "age", "colour", "Ответ"]
EXTRA_HEADERS = {
    "survey": ([], [["", "", "Response", "Response"]]),
    "one label": ([], [["", "", "", "回答"]]),
    "descriptions": ([], [["Who?", "How old?", "Which?", "Why?"], ["q1", "q2", "q3", "q4"]]),
    "groups and units": ([["Person", "Person", "Vote", "Vote"]], [["-", "years", "text", "text"]]),
    "sparse groups": ([["Key", "Person", "Vote", ""]], [["", "years", "", ""]]),
    "merged": ([["id", "Vote", "Vote", "Vote"]], [["id", "age", "text", "text"]]),
}


@pytest.mark.parametrize("layout", EXTRA_HEADERS)
@pytest.mark.parametrize("n_rows", [40, 400])
def test_extra_header_rows_are_skipped_and_names_are_kept(read_content, layout, n_rows, rng):
    above, below = EXTRA_HEADERS[layout]
    rows = [
        (index, int(rng.integers(90)), rng.choice(["red", "blue"]), rng.choice(["да", "нет"]))
        for index in range(n_rows)
    ]
    with pytest.warns(gf.DataWarning, match=f"skipped {len(above + below)} extra header row"):
        frame = read_content(join_rows([*above, NAMES, *below, *rows]))
    assert frame.columns == NAMES
    assert frame.rows() == rows


@pytest.mark.parametrize("first_row", [["u", "rare", "yes"], ["u", "rare", ""], ["u", "red", "?"]])
def test_first_row_with_rare_category_is_data(read_content, first_row):
    rows = [[f"user {index}", "red", ["yes", "no"][index % 2]] for index in range(60)]
    assert read_content(join_rows([["name", "colour", "y"], first_row, *rows])).height == 61
