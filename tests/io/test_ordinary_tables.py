"""Clean tables that resemble magnitudes, currencies, totals or extra headers are read whole."""

import pytest

import gbdt_fast as gf


@pytest.mark.parametrize(
    "codes",
    [
        ["401k", "403b", "457b"],
        ["100m", "200m", "5k", "10k"],
        ["5B", "5M", "5K", "6B", "5000K"],
        ["iOS 3.1", "iOS 3.10"],
        ["ISO 9.1", "ISO 9.2", "ISO 14.1"],
    ],
)
def test_recurring_codes_stay_categories(codes):
    table = {"x": [0.5, 1.5, 2.5] * 20 * len(codes), "code": codes * 60}
    assert gf.read_table(table)["code"].to_list() == table["code"]
    assert sorted(gf.train(table, "code", n_estimators=1).classes) == sorted(codes)


@pytest.mark.parametrize(
    "counts",
    [[1] * 10 + [10, 3, 4], [1] * 10 + [10] + [2, 3] * 99, [50, 10, 8, 7, 6, 5, 4, 3, 3, 2, 1, 1]],
)
def test_small_counts_that_sum_by_chance_are_data(read_content, counts):
    rows = "".join(f"item {chr(65 + row % 26)},{count}\n" for row, count in enumerate(counts))
    assert read_content(f"name,y\n{rows}")["y"].to_list() == counts


def test_first_row_with_a_sentinel_and_a_rare_category_is_data(read_content):
    rows = "".join(f"name{row}x,{20 + row},{['Rome', 'Paris'][row % 2]}\n" for row in range(50))
    with pytest.warns(gf.DataWarning, match="unknown"):
        assert read_content(f"name,age,city\nAnn,unknown,Oslo\n{rows}").height == 51
