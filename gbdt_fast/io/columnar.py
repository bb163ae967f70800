"""Read file formats that have typed columns: Parquet, Feather and JSON Lines."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_list
from gbdt_fast.io.column_names import make_unique_names
from gbdt_fast.io.column_values import Batch, to_dictionary_array
from gbdt_fast.io.decoding import InputFile
from gbdt_fast.io.file_formats import FileFormat
from gbdt_fast.io.polars_series import convert_polars_series, drop_pandas_index
from gbdt_fast.io.source import RequestedColumns, Source

_CELLS_PER_BATCH = 1 << 22
"""The target batch size, which bounds memory use."""

_MIN_BATCH_ROWS = 1 << 12
"""Wide tables still use this many rows per batch, to amortize the per-column overhead."""

_JSON_BLOCK_BYTES = 1 << 24


class ColumnarSource(Source):
    """A Parquet or Feather file, or JSON Lines files, read with Polars.

    The fields of a nested object are columns such as `user.age`. Lists are missing values.
    """

    is_file = True

    def __init__(self, files: list[InputFile], file_format: FileFormat) -> None:
        self._path = files[0].path if len(files) == 1 else f"{files[0].path} and its other parts"
        self._numeric_categorical_names: set[str] = set()
        with self._translate_polars_errors():
            parts = [self._scan_file(file, file_format) for file in files]
            frame = drop_pandas_index(pl.concat(parts, how="diagonal_relaxed"))
            dtypes = frame.collect_schema()
            self.names = make_unique_names(dtypes)
            self._list_names = {name for name, dtype in dtypes.items() if dtype.is_nested()}
            self._frame = frame.with_columns(pl.lit(None).alias(name) for name in self._list_names)

    def iter_batches(self, requested: RequestedColumns) -> Iterator[Batch]:
        frame = self._frame.select(pl.nth([self.column_indices[name] for name in requested]))
        batch_rows = max(_MIN_BATCH_ROWS, _CELLS_PER_BATCH // len(requested))
        with self._translate_polars_errors():
            n_rows = self._frame.select(pl.len()).collect().item()
            for start in range(0, max(1, n_rows), batch_rows):
                columns = frame.slice(start, batch_rows).collect()
                yield {
                    name: self._convert_column(name, series)
                    for name, series in zip(requested, columns, strict=True)
                }
        if names := sorted(self._list_names.intersection(requested)):
            self.warnings = [f"the lists in {format_list(names)} are read as missing values"]

    def describe_row_location(self, row: int) -> str:
        return f"{self._path}, {super().describe_row_location(row)}"

    def _convert_column(self, name: str, series: pl.Series) -> Any:
        values = convert_polars_series(series)
        if name in self._numeric_categorical_names:
            return to_dictionary_array(values)._replace(has_categorical_dtype=True)
        return values

    def _scan_file(self, file: InputFile, file_format: FileFormat) -> pl.LazyFrame:
        if file_format is FileFormat.JSON_LINES:
            frame = _read_json_lines(file).lazy()
        else:
            source = file.read_bytes() if file.is_compressed else file.content or file.path
            is_parquet = file_format is FileFormat.PARQUET
            frame = self._scan_parquet(source) if is_parquet else pl.scan_ipc(source, glob=False)
        while pl.Struct in (dtypes := frame.collect_schema()).values():
            frame = frame.unnest(pl.selectors.struct(), separator=".")
        return frame.with_columns(
            pl.lit(value, pl.String).alias(name)
            for name, value in file.partitions.items()
            if name not in dtypes
        )

    def _scan_parquet(self, source: Path | bytes) -> pl.LazyFrame:
        dtypes = pl.scan_parquet(source, glob=False).collect_schema()
        self._read_pandas_metadata(source, dtypes)
        # Polars reads Spark's INT96 timestamps as nanoseconds, which overflow for the year 9999.
        schema = {
            name: pl.Datetime("us") if dtype == pl.Datetime("ns") else dtype
            for name, dtype in dtypes.items()
        }
        cast_options = pl.ScanCastOptions(datetime_cast="nanosecond-downcast")
        frame = pl.scan_parquet(source, glob=False, schema=schema, cast_options=cast_options)
        return frame.drop("__null_dask_index__", strict=False)

    def _read_pandas_metadata(self, source: Path | bytes, dtypes: pl.Schema) -> None:
        """Find the index columns, and the categorical columns that Parquet stores as numbers."""
        metadata = json.loads(pl.read_parquet_metadata(source).get("pandas", "{}"))
        self.index_names = [
            name for name in metadata.get("index_columns", ()) if isinstance(name, str)
        ]
        self._numeric_categorical_names = {
            column["field_name"]
            for column in metadata.get("columns", ())
            if column["pandas_type"] == "categorical"
            and dtypes.get(column["field_name"], pl.Null).is_numeric()
        }

    @contextlib.contextmanager
    def _translate_polars_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise InputError(f"cannot read {self._path}: {str(error).splitlines()[0]}") from None


def _read_json_lines(file: InputFile) -> pl.DataFrame:
    content = b"".join(file.iter_blocks(_JSON_BLOCK_BYTES))
    try:
        frame = pl.read_ndjson(content, infer_schema_length=None)
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        # Polars rejects the NaN that Python writes, and a key whose values have different types.
        records = []
        for index, line in enumerate(content.split(b"\n")):
            try:
                records += [dict(_flatten_object(json.loads(line)))] if line.strip() else []
            except ValueError, AttributeError, RecursionError:
                raise InputError(f"{file.path}, line {index + 1:,} is not a JSON object") from None
        keys = dict.fromkeys(key for record in records for key in record)
        frame = pl.DataFrame({key: _to_series([row.get(key) for row in records]) for key in keys})
    if frame.height == 1 and all(dtype.is_nested() for dtype in frame.dtypes):
        # A table in one object has lists of rows or cells, or the same keys for every column.
        keys_by_column = [tuple(cell) if isinstance(cell, dict) else () for cell in frame.row(0)]
        if not all(keys_by_column) or len(set(keys_by_column)) == 1 < frame.width:
            raise InputError(
                f"{file.path} is {FileFormat.JSON.value}; convert it to CSV or Parquet"
            )
    return frame


def _to_series(values: list[Any]) -> pl.Series:
    """Convert JSON values to a series. Mixed types, other than numbers, become strings."""
    types = set(map(type, values)) - {type(None)}
    if list in types:
        return pl.Series([[]] * len(values))
    is_mixed = len(types) > 1 and types != {int, float}
    return pl.Series(values, dtype=pl.String if is_mixed else None, strict=False)


def _flatten_object(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf by its dotted path. NaN becomes None."""
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if value == value else None
