"""Workbooks, directories of parts and JSON Lines are read as the table that was written."""

import gzip
import io
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import gbdt_fast as gf
from gbdt_fast.io.files import expand_paths


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def write_parts(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        pl.DataFrame(frame).write_parquet(directory / f"part.{index}.parquet")
    return directory


@pytest.mark.parametrize("seed", range(4))
def test_merged_cells_have_the_merged_value(tmp_path, seed):
    rng = np.random.default_rng(seed)
    top, left = rng.integers(3, size=2).tolist()
    expected = []
    with xlsxwriter.Workbook(path := tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range(top, left, top, left + 2, "Annual report")
        sheet.write_row(top + 1, left, ["from", "to", "x"])
        for group, size in enumerate(rng.integers(2, 30, 5).tolist()):
            first = top + 2 + len(expected)
            sheet.merge_range(first, left, first + size - 1, left + 1, f"区{group}")
            sheet.write_column(first, left + 2, range(size))
            expected += [(f"区{group}", f"区{group}", x) for x in range(size)]
        last = top + 2 + len(expected)
        sheet.merge_range(last, left, last, left + 2, "Source: the archive")
    with pytest.warns(gf.DataWarning, match="1 line above the table, 1 title or footnote row"):
        assert gf.read_table(path).rows() == expected


@pytest.mark.parametrize("position", range(3))
def test_sheet_with_the_target_or_the_features_is_read(tmp_path, position):
    sheets = [
        ("Pivot", [["x", "Mean of prix"], [1, 2.5], [2, 3.5]]),
        ("Legend", [["column", "meaning"], ["x", "size"], ["z", "age"], ["prix", "price"]]),
    ]
    rows = [["x", "z", "prix"], *([row % 7, row % 5, row / 8] for row in range(50))]
    sheets.insert(position, ("Data", rows))
    path = write_workbook(tmp_path / "t.xlsx", dict(sheets))
    assert len(gf.train(path, "prix", n_estimators=1).predict(path)) == 50


def test_target_in_differently_shaped_sheets_raises_input_error(tmp_path):
    sheets = {"Pivot": [["k", "y"], [1, 2]], "Data": [["a", "b", "y"], [1, 2, 3]]}
    with pytest.raises(gf.InputError, match="'Pivot'.*'Data'; set `sheet`"):
        gf.prepare(write_workbook(tmp_path / "t.xlsx", sheets), "y")


@pytest.mark.parametrize("suffix", ["", "/*.parquet", "/**", "/.."])
def test_delta_table_raises_input_error(tmp_path, suffix):
    directory = write_parts(tmp_path / "table" / "day=1", [{"x": [1]}, {"x": [2]}])
    (tmp_path / "table" / "_delta_log").mkdir()
    with pytest.raises(gf.InputError, match="is a Delta table"):
        gf.read_table(f"{directory}{suffix}")


@pytest.mark.parametrize(("n_parts", "suffix"), [(1, ""), (12, ""), (23, "/*.parquet")])
def test_parts_are_read_in_numeric_order_without_index_or_lone_partition(tmp_path, n_parts, suffix):
    frames = [{"__null_dask_index__": [0], "x": [index]} for index in range(n_parts)]
    frame = gf.read_table(f"{write_parts(tmp_path / 'seed=3', frames)}{suffix}")
    assert frame.to_dict(as_series=False) == {"x": list(range(n_parts))}


def test_partition_column_is_available_from_a_single_file(tmp_path):
    for index, region in enumerate("ab"):
        frame = {"x": np.arange(40) % 3, "y": np.arange(40) / 99 + index}
        write_parts(tmp_path / "seed=3" / f"region={region}", [frame])
    model = gf.train(tmp_path / "seed=3", "y", n_estimators=3)
    expected = model.predict(tmp_path / "seed=3")[40:]
    np.testing.assert_array_equal(model.predict(tmp_path / "seed=3" / "region=b"), expected)
    # A Dask worker receives one pickled file.
    file = pickle.loads(pickle.dumps(expand_paths([tmp_path / "seed=3"])[1]))
    assert gf.read_table(file).columns == ["x", "y", "region"]


@pytest.mark.parametrize("name", ["a.parquet.gz", "a.zst", "a.parquet"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_compression_is_detected_from_content(tmp_path, name, compress):
    pd.DataFrame({"x": [1, 2]}).to_parquet(content := io.BytesIO(), compression="gzip")
    (tmp_path / name).write_bytes(compress(content.getvalue()))
    assert gf.read_table(tmp_path / name)["x"].to_list() == [1, 2]


@pytest.mark.parametrize("seed", range(8))
def test_json_lines_with_nested_missing_and_mixed_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    missing = [None, float("nan")][seed % 2]
    code = [["A", "B"], ["A", 7, True]][seed // 2 % 2]
    records = [
        {
            "x": row / 8 if row % 5 else missing,
            "user": {"名前": "NaN x", "home": {"floor": row}},
            "tags": ["a"] * (row % 3),
            "code": code[row % len(code)],
        }
        | ({"late": 1} if row == 29 else {})
        for row in range(30)
    ]
    (tmp_path / "_SUCCESS").touch()
    for index, rows in enumerate(np.split(np.arange(30), np.sort(rng.integers(30, size=seed * 2)))):
        lines = (json.dumps(records[row]) + "\n" for row in rows)
        (tmp_path / f"part-{index}.json").write_text("".join(lines))
    assert gf.read_table(tmp_path, drop=["tags"]).to_dict(as_series=False) == {
        "x": [row / 8 if row % 5 else None for row in range(30)],
        "user.名前": ["NaN x"] * 30,
        "user.home.floor": list(range(30)),
        "code": [json.dumps(record["code"]).strip('"') for record in records],
        "late": [None] * 29 + [1],
    }
    with pytest.warns(gf.DataWarning, match="the lists in 'tags' are read as missing"):
        assert gf.read_table(tmp_path)["tags"].null_count() == 30


def test_single_json_line_of_nested_objects_is_a_row(read_content):
    assert read_content('{"user": {"age": 3}, "item": {"price": 4}}').rows() == [(3, 4)]
