"""Convert a workbook sheet to CSV, so that the CSV reader skips its titles, notes and totals."""

import contextlib
import csv
import datetime
import io
from typing import Any

import python_calamine as calamine

from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_list
from gbdt_fast.io.column_names import match_names
from gbdt_fast.io.column_values import to_canonical_string
from gbdt_fast.io.csv_structure import STRUCTURE_SAMPLE_ROWS, detect_structure
from gbdt_fast.io.decoding import InputFile
from gbdt_fast.io.source import ReadOptions, TableHints


def convert_sheet_to_csv(file: InputFile, options: ReadOptions, hints: TableHints) -> InputFile:
    """Convert `options.sheet`, or else the visible sheet that has most of the expected columns."""
    try:
        sheets = _load_nonempty_sheets(file, options.sheet)
    except calamine.CalamineError as error:
        raise InputError(f"{file.path} is an archive or a corrupt workbook ({error})") from None
    if not sheets:
        raise InputError(f"{file.path} is empty")
    if len(sheets) == 1:
        return _write_csv(file, sheets[0])

    headers = [_detect_names(file, sheet, options, hints) for sheet in sheets]
    counts = [len(match_names(hints.column_names, names)) for names in headers]
    best = [index for index, count in enumerate(counts) if count == max(counts)]
    sheet_names = format_list([sheets[index].name for index in best])
    if max(counts) and len({frozenset(headers[index]) for index in best}) > 1:
        raise InputError(
            f"{file.path} has the required columns in the sheets {sheet_names}; set `sheet`"
        )
    converted = _write_csv(file, sheets[best[0]])
    if len(best) > 1:
        converted.warnings.append(
            f"{file.path.name} has the sheets {sheet_names} and only {sheets[best[0]].name!r} was "
            "read; set `sheet` to select another"
        )
    return converted


def _detect_names(
    file: InputFile, sheet: calamine.CalamineSheet, options: ReadOptions, hints: TableHints
) -> list[str]:
    try:
        return detect_structure(
            _write_csv(file, sheet, STRUCTURE_SAMPLE_ROWS), options, hints
        ).names
    except InputError:  # The sheet has only whitespace.
        return []


def _load_nonempty_sheets(file: InputFile, sheet: str | int | None) -> list[calamine.CalamineSheet]:
    """Load the requested sheet, or all visible sheets if `sheet` is None."""
    workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.read_bytes()))
    if sheet is None:
        names = [
            metadata.name
            for metadata in workbook.sheets_metadata
            if metadata.visible == calamine.SheetVisibleEnum.Visible
        ]
    else:
        names = [_resolve_sheet_name(workbook.sheet_names, sheet, file)]
    try:
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names]
    except calamine.MergedCellsNotSupported:
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    return [loaded for loaded in sheets if loaded.height]


def _write_csv(
    file: InputFile, sheet: calamine.CalamineSheet, n_rows: int | None = None
) -> InputFile:
    """Convert the first `n_rows` rows. Each cell of a merged range gets the range's value."""
    first_row, first_column = sheet.start or (0, 0)
    rows = sheet.to_python(skip_empty_area=False, nrows=n_rows and first_row + n_rows)
    with contextlib.suppress(calamine.MergedCellsNotSupported):
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            for row in rows[top : bottom + 1]:
                for column in range(left, min(right + 1, len(row))):
                    # A title or a note that spans its row stays a single cell.
                    if column == left or len({*row, ""}) > 2:
                        row[column] = rows[top][left]
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_cell, row[first_column:]) for row in rows[first_row:])
    return InputFile(file.path, "utf-8", buffer.getvalue().encode())


def _resolve_sheet_name(names: list[str], sheet: str | int, file: InputFile) -> str:
    reference = str(sheet)
    if matches := match_names([reference], names):
        return matches[reference]
    if reference.isdecimal() and int(reference) < len(names):
        return names[int(reference)]
    raise InputError(f"{file.path} has no `sheet` {sheet!r}; its sheets are {format_list(names)}")


def _format_cell(value: Any) -> str:
    """Format a cell so that it parses unambiguously."""
    if isinstance(value, str):
        return value
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    text = to_canonical_string(value)
    if isinstance(value, float) and text[-4:-3] == "." and "e" not in text:
        return text + "0"  # The point in `1.234` could be a thousands separator, unlike `1.2340`.
    return text
