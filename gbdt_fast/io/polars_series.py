"""Convert between Polars series and this package's column types."""

import datetime
import functools
import json
import os
from typing import Any

import numpy as np
import polars as pl

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import CellTypeError, InputError
from gbdt_fast.io.cell_parsing import DATE, ColumnFormat
from gbdt_fast.io.column_values import (
    MAX_EXACT_INTEGER,
    DictionaryArray,
    convert_objects,
    infer_native_dtype,
    make_zoned_times,
    to_canonical_string,
    to_floats,
)
from gbdt_fast.io.string_batch import (
    FAST_PATH_SAMPLE_SIZE,
    NO_RAW_STRINGS,
    StringBatch,
    can_use_fast_format,
    infer_fast_format,
)

# Polars otherwise panics on a time zone such as +05:30. `_convert_zoned_times` applies those.
os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")

_ISO_TIMESTAMP = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-5][0-9]$"
_NUMPY_UNIT_BY_PERIOD_FREQUENCY = {
    "Y-DEC": "Y",
    "Q-DEC": "3M",
    "M": "M",
    "D": "D",
    "h": "h",
    "min": "m",
    "s": "s",
}

_get_first_pid = functools.cache(os.getpid)


def validate_not_forked() -> None:
    """Raise `InputError` in a forked child, which would deadlock on Polars' thread pool."""
    if _get_first_pid() != os.getpid():
        raise InputError(
            "Polars, which reads files and builds data frames, cannot run in a process forked "
            "from one that used it; pass dicts, NumPy arrays or pandas data frames, or use the "
            "'spawn' start method"
        )


def to_polars_frame(data: Any) -> pl.DataFrame:
    """Convert an Arrow-compatible table to a Polars data frame."""
    return drop_pandas_index(data if isinstance(data, pl.DataFrame) else pl.DataFrame(data))


def drop_pandas_index(frame: Any) -> Any:
    """Drop the columns in which pandas stores an unnamed index, from an eager or lazy frame."""
    names = [name for name in frame.collect_schema() if name.startswith("__index_level_")]
    return frame.drop(names) if names else frame


def convert_polars_series(series: pl.Series) -> Any:
    """Convert a series to `ColumnValues`. A string series is returned unchanged, to be parsed."""
    dtype = series.dtype
    if dtype == pl.String:
        return series
    if isinstance(dtype, pl.Enum):
        codes = series.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        categories = dtype.categories.to_list()
        return infer_native_dtype(
            DictionaryArray(categories, codes, has_categorical_dtype=True, is_ordered=True)
        )
    if dtype == pl.Categorical:
        return encode_string_series(series.cast(pl.String))._replace(has_categorical_dtype=True)
    if isinstance(dtype, pl.Extension) and dtype.ext_name() == "pandas.period":
        return _convert_periods(series, json.loads(dtype.ext_metadata() or "")["freq"])
    if dtype.is_nested():
        raise CellTypeError(series.name, f"found {dtype}")
    if dtype in (pl.Object, pl.Binary) or _has_nullable_large_integers(series):
        return convert_objects(series.name, series.to_list())
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return _convert_zoned_times(series, dtype.time_zone)
    if dtype == pl.Time:
        return series.to_physical().cast(pl.Duration("ns")).to_numpy()
    if dtype in (pl.Decimal, pl.Null, pl.Int128) or (dtype == pl.Boolean and series.has_nulls()):
        series = series.cast(pl.Float64)
    return series.to_numpy()


def _convert_zoned_times(series: pl.Series, time_zone: str) -> Any:
    utc = series.to_numpy()
    if time_zone[0] not in "+-":
        return make_zoned_times(series.dt.replace_time_zone(None).to_numpy(), utc)
    offset = datetime.datetime.strptime(time_zone, "%z").utcoffset()
    return make_zoned_times(utc + np.timedelta64(offset).astype("m8[s]"), utc)


def _convert_periods(series: pl.Series, frequency: str) -> Any:
    """Convert pandas periods to their start times."""
    unit = _NUMPY_UNIT_BY_PERIOD_FREQUENCY.get(frequency)
    if unit is None:
        raise InputError(
            f"column {series.name!r} has the unsupported period frequency {frequency!r}; "
            "convert it to timestamps"
        )
    # The minimum int64 is NaT.
    ordinals = series.ext.storage().fill_null(np.iinfo(np.int64).min).to_numpy()
    return ordinals.view(f"datetime64[{unit}]").astype("datetime64[us]")


def _has_nullable_large_integers(series: pl.Series) -> bool:
    """Return whether `to_numpy` would round integers, by converting to float64 to hold nulls."""
    if series.dtype not in (pl.Int64, pl.UInt64) or not series.has_nulls():
        return False
    return (series.abs() > MAX_EXACT_INTEGER).any()


def to_string_batch(strings: pl.Series, column_format: ColumnFormat | None) -> StringBatch:
    """Wrap a string series, parsing the cells that the fast path supports."""
    validate_not_forked()
    sample = strings.gather_every(len(strings) // FAST_PATH_SAMPLE_SIZE + 1).drop_nulls()
    fast_format = infer_fast_format(sample.to_list())
    if fast_format is None or not can_use_fast_format(fast_format, column_format):
        return StringBatch(encode_string_series(strings))
    parsed = parse_with_polars(strings, fast_format)
    values = to_floats(parsed.to_numpy())
    if parsed.null_count() == strings.null_count():
        return StringBatch(NO_RAW_STRINGS, values, fast_format)
    rejected_rows = (parsed.is_null() & strings.is_not_null()).arg_true()
    raw_strings = encode_string_series(strings.gather(rejected_rows))
    return StringBatch(raw_strings, values, fast_format, rejected_rows.to_numpy())


def parse_with_polars(strings: pl.Series, format_: ColumnFormat) -> pl.Series:
    """Parse plain integers, floats or ISO timestamps (the fast path). Other cells become null."""
    if format_.kind == DATE:
        timestamps = strings.str.replace("T", " ", literal=True).str.to_datetime(
            "%Y-%m-%d %H:%M:%S", strict=False, time_unit="us", cache=False
        )
        return timestamps.set(~strings.str.contains(_ISO_TIMESTAMP).fill_null(False), None)
    if format_.locale_format == ",":
        strings = strings.str.replace_many([",", "."], [".", ","])
    return strings.cast(pl.Float64 if format_.locale_format else pl.Int64, strict=False)


def encode_string_series(series: pl.Series) -> DictionaryArray:
    """Strip and dictionary-encode a string series. Empty strings become missing values."""
    validate_not_forked()
    unique, codes = _factorize_strings(series)
    verbatim = DictionaryArray(unique.to_list(), codes)
    stripped = unique.str.strip_chars().replace("", None)
    if stripped.equals(unique):
        return verbatim
    unique, code_table = _factorize_strings(stripped)
    codes = verbatim.decode(code_table, np.int32(-1))
    return DictionaryArray(unique.to_list(), codes, verbatim=verbatim)


def _factorize_strings(series: pl.Series) -> tuple[pl.Series, Array]:
    """Return the distinct strings, and each row's index into them or -1 for null."""
    unique = series.unique(maintain_order=True).drop_nulls()
    codes = series.cast(pl.Enum(unique)).to_physical().cast(pl.Int32).fill_null(-1)
    return unique, codes.to_numpy()


def to_polars_series(name: str, values: Any) -> pl.Series:
    """Convert a `DictionaryArray`, an array or a series to a series. NaN in arrays becomes null."""
    if isinstance(values, DictionaryArray):
        # The code -1 selects the trailing null.
        categories = [*map(to_canonical_string, values.dictionary), None]
        return pl.Series(name, categories, pl.String).gather(values.codes.astype(np.int64))
    if isinstance(values, np.ndarray) and values.dtype == object:
        return pl.Series(name, values.tolist())
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        values = values.astype(f"{values.dtype.kind}8[us]")
    if isinstance(values, pl.Series):
        return values.alias(name)
    return pl.Series(name, values, nan_to_null=True)
