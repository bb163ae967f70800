"""In-memory columns: NumPy arrays, and `DictionaryArray` for strings and categories."""

import collections
import datetime
import decimal
import itertools
import numbers
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import CellTypeError, InputError

MAX_EXACT_INTEGER = 2**53
"""float64 represents every integer up to this magnitude exactly."""


class DictionaryArray(NamedTuple):
    """A dictionary-encoded column."""

    dictionary: list[Any]
    """The distinct values."""
    codes: Array
    """Each row's index into `dictionary`, or -1 for a missing value."""
    has_categorical_dtype: bool = False
    """If true, the column is categorical even if its values parse as numbers."""
    is_ordered: bool = False
    verbatim: DictionaryArray | None = None
    """The column before its strings were stripped and its blanks became missing, if that changed
    it. An imported model can have blank or padded categories."""

    def take(self, rows: Array | slice) -> DictionaryArray:
        """Select rows, keeping the dictionary."""
        verbatim = self.verbatim and self.verbatim.take(rows)
        return self._replace(codes=self.codes[rows], verbatim=verbatim)

    def decode(self, lookup_table: Any, fill_value: Any) -> Array:
        """Return `lookup_table[code]` for each row, and `fill_value` for missing rows."""
        return np.asarray(np.append(lookup_table, fill_value)[self.codes])

    def count_values(self) -> Array:
        """Count the rows of each dictionary entry."""
        return np.bincount(self.codes.astype(np.int64) + 1, minlength=len(self.dictionary) + 1)[1:]


class ZonedTimes(np.ndarray):
    """The local times of a zoned column, as a source yields them. Derived arrays lose `utc`."""

    utc: Array


def make_zoned_times(local: Array, utc: Array) -> ZonedTimes:
    """Pair the `local` times of a column with the same instants in `utc`."""
    times = local.view(ZonedTimes)
    times.utc = utc
    return times


def get_utc_values(values: Any) -> Any:
    """Return `ZonedTimes` as a plain array in UTC, and any other column unchanged."""
    return values.utc if isinstance(values, ZonedTimes) else values


type ColumnValues = Array | DictionaryArray
"""A typed column. Arrays hold numbers, booleans, `datetime64` or `timedelta64`."""

type Batch = dict[str, Any]
"""Consecutive rows, by column name. Before parsing, a column may be a Polars string series."""


def count_column_rows(values: Any) -> int:
    """Count the rows of a column."""
    return len(values.codes if isinstance(values, DictionaryArray) else values)


def count_batch_rows(batch: Batch) -> int:
    """Count the rows of a batch."""
    return count_column_rows(next(iter(batch.values())))


def take_values(values: ColumnValues, rows: Array | slice) -> ColumnValues:
    """Select rows of a column."""
    return values.take(rows) if isinstance(values, DictionaryArray) else values[rows]


def is_missing(values: ColumnValues) -> Array:
    """Return the boolean mask of missing rows."""
    return values.codes < 0 if isinstance(values, DictionaryArray) else np.asarray(values != values)


def concatenate_values(batches: Sequence[ColumnValues]) -> ColumnValues:
    """Concatenate a column's batches. The result is dictionary-encoded if any batch is."""
    if len(batches) == 1:
        return batches[0]
    arrays = [batch for batch in batches if not isinstance(batch, DictionaryArray)]
    if len(arrays) == len(batches):
        return np.concatenate(arrays)
    code_by_value: dict[Any, int] = {}
    codes = []
    for batch in map(to_dictionary_array, batches):
        new_codes = [
            code_by_value.setdefault(value, len(code_by_value)) for value in batch.dictionary
        ]
        codes.append(batch.decode(np.array(new_codes, np.int64), -1))
    return to_dictionary_array(batches[0])._replace(
        dictionary=list(code_by_value), codes=np.concatenate(codes), verbatim=None
    )


def to_dictionary_array(values: ColumnValues) -> DictionaryArray:
    """Dictionary-encode a column. Dates and durations become strings."""
    if isinstance(values, DictionaryArray):
        return values
    unique = np.unique(values)
    unique = unique[unique == unique]
    if len(unique) == 2:  # On a binary target, a binary search mispredicts half of its branches.
        codes = np.where(values == values, values == unique[1], np.int64(-1))
    else:
        codes = np.searchsorted(unique, values)
        codes[codes == len(unique)] = -1
    if unique.dtype.kind in "Mm":
        return DictionaryArray(unique.astype(str).tolist(), codes)
    if unique.dtype == np.float32:  # Convert through text, so that float32 0.1 is the category 0.1.
        return DictionaryArray(list(map(float, unique.astype(str).tolist())), codes)
    return DictionaryArray(unique.tolist(), codes)


def to_floats(values: Array) -> Array:
    """Convert to float32 if that is lossless, or else float64.

    Dates become Unix timestamps in seconds, and durations become seconds.
    """
    kind = values.dtype.kind
    itemsize = values.dtype.itemsize
    if kind == "M":
        values = values.astype("datetime64[us]") - np.datetime64(0, "us")
    if kind in "Mm":
        return np.asarray(values / np.timedelta64(1, "s"))
    fits_float32 = itemsize <= 2 or (kind == "f" and itemsize == 4)
    return values.astype(np.float32 if fits_float32 else np.float64, copy=False)


def convert_array(name: str, array: Array) -> ColumnValues:
    """Convert a 1-D NumPy array of any dtype to the column `name`."""
    if isinstance(array, np.ma.MaskedArray):
        if array.dtype.kind in "Mm":  # `tolist` would convert nanosecond values to integers.
            return np.where(array.mask, np.array("NaT", array.dtype), array.data)
        return convert_objects(name, array.tolist())
    if array.dtype.kind == "c":  # scikit-learn's estimator checks require this wording.
        raise InputError(f"Complex data not supported, in column {name!r}")
    return array if array.dtype.kind in "fiubMm" else convert_objects(name, array.tolist())


def convert_objects(name: str, cells: Iterable[Any]) -> ColumnValues:
    """Convert hashable Python objects to the column `name`."""
    cells = cells if isinstance(cells, list) else list(cells)
    code_by_value: dict[Any, int] = collections.defaultdict(lambda: len(code_by_value))
    try:
        codes = np.fromiter(map(code_by_value.__getitem__, cells), np.int64)
    except TypeError as error:
        raise CellTypeError(name, error) from None
    column = infer_native_dtype(DictionaryArray(list(code_by_value), codes))
    if isinstance(column, ZonedTimes) and len(code_by_value) < len(cells):
        # Zoned datetimes that compare equal may differ in their local time or their UTC offset.
        return infer_native_dtype(DictionaryArray(cells, np.arange(len(cells))))
    return column


def infer_native_dtype(column: DictionaryArray) -> ColumnValues:
    """Make blank entries missing, and decode to an array if all are numbers, dates or durations."""
    column = _remove_blank_entries(column)
    if column.has_categorical_dtype or (column.verbatim and not column.dictionary):
        return column
    value_types = set(map(type, column.dictionary))
    if value_types and all(map(_is_duration_type, value_types)):
        durations = np.array(column.dictionary, "timedelta64[us]")
        return column.decode(durations, np.timedelta64("NaT", "us"))
    if value_types and all(map(_is_date_type, value_types)):
        local = _decode_dates(column, to_utc=False)
        is_zoned = any(getattr(value, "tzinfo", None) for value in column.dictionary)
        return make_zoned_times(local, _decode_dates(column, to_utc=True)) if is_zoned else local
    return _decode_numbers(column) if all(map(is_number_type, value_types)) else column


def _decode_dates(column: DictionaryArray, to_utc: bool) -> Array:
    dates = np.array([to_naive_time(value, to_utc) for value in column.dictionary], "M8[us]")
    return column.decode(dates, np.datetime64("NaT", "us"))


def _remove_blank_entries(column: DictionaryArray) -> DictionaryArray:
    is_present = np.array([not is_blank(value) for value in column.dictionary], bool)
    if is_present.all():
        return column
    has_blank_string = any(isinstance(column.dictionary[i], str) for i in np.where(~is_present)[0])
    return column._replace(
        dictionary=list(itertools.compress(column.dictionary, is_present)),
        codes=column.decode(np.where(is_present, is_present.cumsum() - 1, -1), -1),
        verbatim=column.verbatim or (column if has_blank_string else None),
    )


def _decode_numbers(column: DictionaryArray) -> ColumnValues:
    """Decode a column of numbers, unless converting it to float64 would round an integer."""
    entries = np.array(column.dictionary)
    if entries.dtype.kind in "iub" and (column.codes >= 0).all():
        return np.asarray(entries[column.codes])
    if entries.dtype.kind in "iu" and any(map(is_large_integer, (entries.min(), entries.max()))):
        return column
    if entries.dtype == object and any(map(is_large_integer, column.dictionary)):
        return column
    return column.decode(entries.astype(np.float64), np.nan)


def _is_duration_type(value_type: type) -> bool:
    return issubclass(value_type, datetime.timedelta | np.timedelta64)


def _is_date_type(value_type: type) -> bool:
    # `pandas.Period` is recognized by name, because pandas is an optional dependency.
    return issubclass(value_type, datetime.date | np.datetime64) or value_type.__name__ == "Period"


def is_number_type(value_type: type) -> bool:
    """Return whether a type is real-valued. `np.timedelta64` is not, though it is an integer."""
    is_real = issubclass(value_type, numbers.Real | decimal.Decimal | np.bool_)
    return is_real and value_type is not np.timedelta64


def is_large_integer(value: Any) -> bool:
    """Return whether `value` is an integer that float64 may not represent exactly."""
    return isinstance(value, int | np.integer) and abs(int(value)) > MAX_EXACT_INTEGER


def starts_with_large_integer(values: Array) -> bool:
    """Return whether the first value suggests that the array holds 64-bit identifiers."""
    return len(values) > 0 and is_large_integer(values[0])


def is_blank(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT, `pandas.NA` or a whitespace-only string."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def to_naive_time(value: Any, to_utc: bool) -> Any:
    """Convert a zoned datetime to naive local time or UTC, and a `pandas.Period` to its start."""
    value = getattr(value, "start_time", value)
    if getattr(value, "tzinfo", None) is None:
        return value
    return (value.astimezone(datetime.UTC) if to_utc else value).replace(tzinfo=None)


def to_canonical_string(value: Any) -> str:
    """Return a value's category name: stripped, NFC-normalized, and the same for 1 and 1.0."""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())
