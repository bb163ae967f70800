"""One call raises at most one warning of each kind, and loses no message."""

import contextvars
import pickle
import warnings

import numpy as np
import polars as pl
import pytest

import gbdt_fast as gf
from gbdt_fast import WarningKind
from gbdt_fast.cli.main import run_command
from gbdt_fast.errors import emit_data_warnings, merge_data_warnings

SETTINGS = {"n_estimators": 2, "n_jobs": 1}


def record_warnings(function, *arguments, **keywords):
    """Return the result of the call and its warnings by kind, and check that no kind repeats."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = function(*arguments, **keywords)
    by_kind = {entry.message.kind: entry.message for entry in caught}
    assert len(by_kind) == len(caught)
    assert WarningKind.OTHER not in by_kind
    assert {entry.filename for entry in caught} <= {__file__}
    return result, by_kind


def make_table(rng, n_columns, categories="abc", n_rows=120):
    """Return a table with `n_columns` of each: unparsed cells, categories, numbers, unique IDs."""
    columns = {"y": rng.normal(size=n_rows)}
    for index in range(n_columns):
        columns[f"cells{index}"] = [*map(str, rng.random(n_rows - 1)), f"broken{categories}"]
        columns[f"category{index}"] = rng.choice(list(categories), n_rows)
        columns[f"number{index}"] = rng.random(n_rows)
        columns[f"token{index}"] = [rng.bytes(6).hex() + "x" for _ in range(n_rows)]
    return pl.DataFrame(columns)


def store_table(table, container, directory):
    if container == "pandas":
        return table.to_pandas()
    if container == "polars":
        return table
    directory.mkdir()
    table = table.with_columns(y=pl.when(pl.int_range(pl.len()) != 5).then("y"))
    paths = [str(directory / f"{index}.csv") for index in range(3)]
    for path, part in zip(paths, table.iter_slices(len(table) // 3), strict=True):
        with open(path, "w") as file:
            file.write("Monthly export\n\n" + part.write_csv())
    return paths


def assert_columns_named(warning, prefix, n_columns):
    text = "\n".join(warning.messages)
    assert all(f"'{prefix}{index}'" in text for index in range(n_columns))


@pytest.mark.parametrize(
    ("n_columns", "container"), [(1, "polars"), (2, "files"), (7, "pandas"), (23, "polars")]
)
def test_each_call_raises_one_warning_per_kind(n_columns, container, tmp_path):
    rng = np.random.default_rng(n_columns)
    data = store_table(make_table(rng, n_columns), container, tmp_path / "train")
    new_table = make_table(rng, n_columns, "xyz").with_columns(pl.col("^number.*$") * np.nan)
    new_data = store_table(new_table, container, tmp_path / "new")
    file_kinds = (
        {WarningKind.FILE_STRUCTURE, WarningKind.METADATA} if container == "files" else set()
    )
    new_kinds = file_kinds | {
        WarningKind.CELL_PARSING,
        WarningKind.UNSEEN_CATEGORIES,
        WarningKind.MISSING_VALUES,
    }

    valid = {"first": new_data, "second": data}
    model, by_kind = record_warnings(gf.train, data, "y", valid=valid, **SETTINGS)
    assert set(by_kind) == new_kinds | {WarningKind.EXCLUDED_COLUMNS}
    if container == "files":  # The dropped rows of the training set and of both validation sets.
        assert len(by_kind[WarningKind.METADATA].messages) == 3
    assert_columns_named(by_kind[WarningKind.EXCLUDED_COLUMNS], "token", n_columns)
    assert record_warnings(gf.prepare, data, "y")[1]
    result, _ = record_warnings(gf.cross_validate, data, "y", folds=2, **SETTINGS)

    for method in (model.predict, model.evaluate, model.shap_values, result.predict):
        _, by_kind = record_warnings(method, new_data)
        assert set(by_kind) - {WarningKind.METADATA} == new_kinds - {WarningKind.METADATA}
        assert_columns_named(by_kind[WarningKind.CELL_PARSING], "cells", n_columns)
        assert_columns_named(by_kind[WarningKind.UNSEEN_CATEGORIES], "category", n_columns)
        assert_columns_named(by_kind[WarningKind.MISSING_VALUES], "number", n_columns)
    lines = str(by_kind[WarningKind.MISSING_VALUES]).splitlines()
    assert lines[20:] == (["and 3 more of this kind"] if n_columns == 23 else [])


def test_command_prints_one_warning_per_kind(tmp_path, capsys):
    rng = np.random.default_rng(0)
    paths = store_table(make_table(rng, 4), "files", tmp_path / "train")
    new_paths = store_table(make_table(rng, 4, "xyz"), "files", tmp_path / "new")
    model_path = str(tmp_path / "model.gbdt")
    options = ["--target", "y", "--n-estimators", "2", "--json", "--valid", new_paths[0]]
    assert run_command(["train", *paths, *options, "--output", model_path]) == 0
    assert capsys.readouterr().err.count("warning: ") == 5
    assert run_command(["predict", model_path, *new_paths]) == 0
    error_output = capsys.readouterr().err
    assert error_output.count("warning: ") == 3
    assert all(f"'category{index}'" in error_output for index in range(4))


def test_reading_warnings_precede_boosting():
    table = make_table(np.random.default_rng(0), 1)
    rounds = []
    with pytest.raises(gf.DataWarning):  # The test configuration turns warnings into errors.
        gf.train(table, "y", callbacks=[rounds.append], **SETTINGS)
    assert not rounds


def test_deferred_warning_is_raised_after_an_error():
    @merge_data_warnings()
    def emit_and_fail():
        emit_data_warnings(["text"], WarningKind.TARGET)
        raise KeyError

    with pytest.warns(gf.DataWarning, match="text") as caught, pytest.raises(KeyError):
        emit_and_fail()
    assert pickle.loads(pickle.dumps(caught[0].message)).kind == "target"


def test_context_that_outlives_a_call_still_warns():
    with merge_data_warnings():
        context = contextvars.copy_context()
    with pytest.warns(gf.DataWarning, match="text"):
        context.run(emit_data_warnings, ["text"], WarningKind.TARGET)


@pytest.mark.parametrize("labels", [[1, 2, 3], ["yes", "YES", "no"]])
def test_doubtful_target_has_its_own_kind(labels, rng):
    _, by_kind = record_warnings(gf.train, rng.random((90, 2)), labels * 30, **SETTINGS)
    assert set(by_kind) == {WarningKind.TARGET}
