"""Read any supported input as a typed Polars data frame."""

from typing import Any

import polars as pl

from gbdt_fast.errors import InputError, WarningKind, emit_data_warnings
from gbdt_fast.io.cell_parsing import TEXT, ColumnFormat
from gbdt_fast.io.column_values import MAX_EXACT_INTEGER, concatenate_values
from gbdt_fast.io.polars_series import to_polars_series, validate_not_forked
from gbdt_fast.io.source import ReadOptions
from gbdt_fast.io.table import ColumnSelection, TypedTable, build_type_requests, open_source
from gbdt_fast.io.units import BOOLEAN_UNIT, DURATION_UNITS
from gbdt_fast.settings import SettingGroup, Settings


def read_table(data: Any, **settings: Any) -> pl.DataFrame:
    """Read a table with the parsing and type inference that `train` uses.

    Args:
        data: A path, a glob pattern, a list of either, a directory of Parquet files, or `"-"` for
            standard input. Files may be delimited text (optionally compressed), Excel or
            OpenDocument workbooks, Parquet, Feather or JSON Lines; the format is detected from
            the content. Alternatively, a pandas, Polars or Arrow table, a 2-D NumPy array, a list
            of rows, a dict of columns, a list of dicts, or one dict as a single row.
        **settings: Column settings (`features`, `drop`, `numeric_features`,
            `categorical_features`, `text_features`) and parsing settings (`delimiter`,
            `encoding`, `header`, `decimal`, `date_order`, `sheet`). Parsing settings that are
            omitted are detected.

    Returns:
        A Polars data frame of the selected columns. Text that was parsed becomes `Int64`,
        `Float64`, `Boolean`, `Duration` or `Datetime` (naive local time). Categorical and text
        columns are `String`. Missing values and cells that failed to parse are null.

    Raises:
        InputError: If a file is missing, empty, malformed, undecodable or in an unsupported
            format; a setting is invalid or names an unknown column; a column's decimal separator
            or date order is ambiguous; `data` is sparse (SciPy or LibSVM); or the process was
            forked from one that had already read a table with Polars.

    Warns:
        DataWarning: If rows were skipped, cells failed to parse, the file has no header, or its
            encoding or sheet was guessed.
    """
    validate_not_forked()
    validated = Settings.from_arguments(settings, (SettingGroup.COLUMNS, SettingGroup.PARSING))
    options = ReadOptions.from_settings(validated)
    source = open_source(data, options)
    if source.sparse_matrix is not None:
        raise InputError("`read_table` does not support sparse data; pass it to `train` directly")
    requests = build_type_requests(source.names, ColumnSelection.from_settings(validated))
    table = TypedTable(source, requests, options)
    batches = list(table)
    emit_data_warnings(source.warnings, WarningKind.FILE_STRUCTURE)
    emit_data_warnings(table.collect_warnings(requests), WarningKind.CELL_PARSING)
    columns = []
    for name in requests:
        series = to_polars_series(name, concatenate_values([batch[name] for batch in batches]))
        columns.append(_restore_dtype(series, table.formats.get(name)))
    return pl.DataFrame(columns)


def _restore_dtype(series: pl.Series, format_: ColumnFormat | None) -> pl.Series:
    """Cast floats that were parsed from durations, booleans or integers to that type."""
    if format_ is None or format_.kind == TEXT or series.dtype != pl.Float64:
        return series
    # A `Duration` is an int64 of microseconds. Larger values stay in seconds.
    if format_.unit in DURATION_UNITS and (series.abs() < 2**63 / 1e6).all():
        return (series * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))
    if format_.unit == BOOLEAN_UNIT and series.is_in([0.0, 1.0]).all():
        return series.cast(pl.Boolean)
    return series.cast(pl.Int64) if _is_integer_valued(series) else series


def _is_integer_valued(series: pl.Series) -> bool:
    if series.null_count() == len(series):
        return False
    return ((series == series.round()) & (series.abs() <= MAX_EXACT_INTEGER)).all()
