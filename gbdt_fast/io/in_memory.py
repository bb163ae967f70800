"""Adapters for NumPy, SciPy, pandas, Polars, Arrow and dicts. Numeric columns are not copied."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.engine.binning.feature_matrix import is_sparse
from gbdt_fast.errors import CellTypeError, InputError
from gbdt_fast.io.column_names import make_positional_names, make_unique_names
from gbdt_fast.io.column_values import (
    Batch,
    ColumnValues,
    DictionaryArray,
    ZonedTimes,
    convert_array,
    convert_objects,
    infer_native_dtype,
    make_zoned_times,
)
from gbdt_fast.io.source import RequestedColumns, Source

type _Records = Sequence[Mapping[Any, Any]]

_MAX_RECORD_ROWS = 16
"""Up to this many rows are faster to encode as dicts than as columns."""

_MAX_FLOAT32_INTEGER = 1 << 24
"""float32 represents every integer up to this magnitude exactly."""


class MemorySource(Source):
    """A single batch, whose columns are converted on demand by `get_column(name, index)`."""

    def __init__(
        self, names: list[str], has_names: bool, get_column: Callable[[str, int], Any]
    ) -> None:
        self.names = names
        self.has_names = has_names
        self._get_column = get_column

    def iter_batches(self, requested: RequestedColumns) -> Iterator[Batch]:
        yield {name: self._get_column(name, self.column_indices[name]) for name in requested}


def open_in_memory(data: Any) -> Source:
    """Wrap any supported input other than a path."""
    if is_sparse(data):
        return open_sparse_matrix(data, {})
    if _is_instance(data, "pandas", "DataFrame"):
        return _open_pandas_frame(data)
    if _is_instance(data, "polars", "LazyFrame"):
        data = data.collect()
    if hasattr(data, "__arrow_c_stream__") and getattr(data, "ndim", 2) == 2:
        return _open_arrow_table(data)
    if isinstance(data, Mapping) and data and all(np.ndim(cells) == 1 for cells in data.values()):
        return _open_column_mapping(data)
    records = _extract_records(data)
    return _open_array(data) if records is None else _open_records(records)


def try_convert_to_records(data: Any) -> _Records | None:
    """Return the rows as dicts if there are at most `_MAX_RECORD_ROWS`, or else None."""
    if isinstance(data, list | tuple):
        return _extract_records(data) if len(data) <= _MAX_RECORD_ROWS else None
    if (
        _is_instance(data, "pandas", "DataFrame")
        and 0 < len(data) <= _MAX_RECORD_ROWS
        and data.columns.is_unique
    ):
        names = data.columns.tolist()
        return [dict(zip(names, row, strict=True)) for row in data.to_numpy(object).tolist()]
    if _is_instance(data, "polars", "DataFrame") and 0 < len(data) <= _MAX_RECORD_ROWS:
        return list(data.to_dicts())
    return _extract_records(data)


def _extract_records(data: Any) -> _Records | None:
    """Return a dict, a list of dicts or one pandas row as a sequence of dicts, or else None."""
    if isinstance(data, Mapping) and not is_sparse(data):
        return [data]
    if _is_instance(data, "pandas", "Series") and data.index.inferred_type == "string":
        return [data.to_dict()]
    is_list = isinstance(data, list | tuple) and len(data) > 0
    return data if is_list and all(isinstance(row, Mapping) for row in data) else None


def convert_column(name: str, column: Any) -> ColumnValues:
    """Convert a standalone column, such as a target that was passed separately from the table."""
    if _is_instance(column, "pandas", "Series"):
        return _convert_pandas_series(name, column)
    if _is_instance(column, "polars", "Series"):
        from gbdt_fast.io.polars_series import convert_polars_series, encode_string_series

        converted = convert_polars_series(column)
        if isinstance(converted, np.ndarray | DictionaryArray):
            return converted
        return encode_string_series(converted)
    array = _to_array(column)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(
            f"{name} must be a column name or have one value per row; got shape {array.shape}"
        )
    return convert_array(name, array)


def to_canonical_csr(matrix: Any) -> Any:
    """Convert a SciPy matrix to CSR with sorted, unique indices, without modifying the input."""
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise InputError(
            f"sparse data must be real and 2-D; got dtype {matrix.dtype} and shape {matrix.shape}"
        )
    csr = matrix.tocsr()
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def open_sparse_matrix(matrix: Any, dense_columns: Batch) -> Source:
    """Wrap a SciPy matrix, followed by `dense_columns`."""
    csr = to_canonical_csr(matrix)

    def get_column(name: str, index: int) -> Any:
        return dense_columns[name] if name in dense_columns else csr[:, [index]].toarray()[:, 0]

    names = make_positional_names(csr.shape[1]) + list(dense_columns)
    source = MemorySource(names, False, get_column)
    source.sparse_matrix = csr
    return source


def _open_pandas_frame(frame: Any) -> Source:
    columns = [column for _, column in frame.items()]
    has_names = list(frame.columns) != list(range(len(columns)))
    return MemorySource(
        make_unique_names(frame.columns),
        has_names,
        lambda name, index: _convert_pandas_series(name, columns[index]),
    )


def _open_arrow_table(table: Any) -> Source:
    from gbdt_fast.io.polars_series import convert_polars_series, to_polars_frame

    frame = to_polars_frame(table)
    return MemorySource(
        make_unique_names(frame.columns),
        True,
        lambda _, index: convert_polars_series(frame.to_series(index)),
    )


def _convert_pandas_series(name: str, series: Any) -> ColumnValues:
    dtype = series.dtype
    if dtype == "category":
        column = DictionaryArray(
            dtype.categories.tolist(),
            series.array.codes,
            has_categorical_dtype=True,
            is_ordered=bool(dtype.ordered),
        )
        return infer_native_dtype(column)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return convert_array(name, series.to_numpy())
    if dtype.kind == "M" and not dtype.name.startswith(("date32", "date64")):
        local, utc = (
            times.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us"))
            for times in (series.dt.tz_localize(None), series)
        )
        return make_zoned_times(local, utc)
    if dtype.kind in "fiub" and not series.hasnans:
        return np.asarray(series.to_numpy())
    if dtype.kind == "f":
        return np.asarray(series.to_numpy(getattr(dtype, "numpy_dtype", float), na_value=np.nan))
    try:
        codes, unique = series.factorize()
    except (TypeError, NotImplementedError) as error:
        raise CellTypeError(name, error) from None
    values = infer_native_dtype(DictionaryArray(unique.tolist(), codes))
    return convert_objects(name, series.tolist()) if isinstance(values, ZonedTimes) else values


def _to_array(data: Any) -> Any:
    if isinstance(data, np.ma.MaskedArray):
        return data
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("all rows must have the same number of values") from None
    # NumPy converts every value of a mixed list to a string, including NaN.
    is_mixed_list = array.dtype.kind in "US" and isinstance(data, list | tuple)
    return np.array(data, object) if is_mixed_list else array


def _open_array(data: Any) -> Source:
    array = _to_array(data)
    if array.dtype.names:
        return _open_column_mapping({name: array[name] for name in array.dtype.names})
    if array.ndim == 0:
        raise InputError(f"cannot read a table from an object of type {type(data).__name__}")
    # scikit-learn's estimator checks require the wording of the next two messages.
    if array.ndim != 2:
        raise InputError(
            f"expected a 2-D array, got shape {array.shape}. Reshape your data with "
            "reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row"
        )
    if array.shape[1] == 0:
        raise InputError(
            f"found 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
    if _has_only_small_integers(array):
        array = array.astype(np.float32)  # Converting column by column would miss the CPU cache.
    names = make_positional_names(array.shape[1])
    return MemorySource(names, False, lambda name, index: convert_array(name, array[:, index]))


def _has_only_small_integers(array: Any) -> bool:
    if array.dtype.kind not in "iu" or not array.size:
        return False
    return bool(-_MAX_FLOAT32_INTEGER <= array.min() <= array.max() <= _MAX_FLOAT32_INTEGER)


def _open_column_mapping(mapping: Mapping[Any, Any]) -> Source:
    columns = list(mapping.values())
    if len(lengths := set(map(len, columns))) > 1:
        raise InputError(
            f"all columns must have the same length; got {min(lengths):,} and {max(lengths):,}"
        )
    return MemorySource(
        make_unique_names(mapping), True, lambda name, index: convert_column(name, columns[index])
    )


def _open_records(records: _Records) -> Source:
    keys = list(dict.fromkeys(key for row in records for key in row))
    return MemorySource(
        make_unique_names(keys),
        True,
        lambda name, index: convert_objects(name, (row.get(keys[index]) for row in records)),
    )


def _is_instance(data: Any, module_name: str, class_name: str) -> bool:
    """Test for an instance of a library's class without importing the library."""
    return isinstance(data, getattr(sys.modules.get(module_name), class_name, ()))
