"""One batch of a string column. Each distinct string is parsed once.

The *fast path* is Polars' native conversion of plain integers, floats and ISO timestamps. It gives
the same values as `cell_parsing`, which handles every other cell.
"""

import collections
import datetime
import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.cell_parsing import (
    DATE,
    LOCALE_FORMATS,
    MAX_COMPACT_DATE,
    MIN_COMPACT_DATE,
    NUMBER,
    ColumnFormat,
    PatternGroup,
    get_unit_factor,
    group_by_pattern,
    mask_digits,
    parse_cell,
    parse_group,
    scale_values,
)
from gbdt_fast.io.column_values import DictionaryArray, is_number_type, to_canonical_string
from gbdt_fast.io.units import MINUTES_SECONDS_UNIT

MIN_LOCALE_FRACTION = 0.1
"""Cells that need a locale format count as evidence for it, not as typos, from this fraction."""

FAST_PATH_SAMPLE_SIZE = 32
"""The number of cells per column from which the fast-path format is inferred."""

NO_RAW_STRINGS = DictionaryArray([], np.empty(0, np.int64))


class ParsedStrings(NamedTuple):
    """The distinct strings of a batch, parsed as one kind."""

    values: Array
    """Shape (2, n_strings): one row per locale format."""
    utc_offsets: Array
    indices_by_unit: dict[str, list[int]]
    two_digit_years: set[int]
    separators: set[str]
    """Which of `.` and `,` occur in the parsed strings."""


class StringBatch:
    """Dictionary-encoded `raw_strings`, plus any cells that the fast path has already parsed.

    `fast_values` has one value per row, parsed in `fast_format`. If it is present, `raw_strings`
    covers only `raw_rows`, the rows that the fast path rejected.
    """

    def __init__(
        self,
        raw_strings: DictionaryArray,
        fast_values: Array | None = None,
        fast_format: ColumnFormat = ColumnFormat(NUMBER),  # noqa: B008
        raw_rows: Array = NO_RAW_STRINGS.codes,
    ) -> None:
        self.raw_strings = raw_strings
        self.fast_values = fast_values
        self.fast_format = fast_format
        self.raw_rows: Array | slice = slice(None) if fast_values is None else raw_rows
        self._groups: list[PatternGroup] | None = None
        self._parse_cache: dict[tuple[str, bool, int, bool], ParsedStrings] = {}

    def __len__(self) -> int:
        return len(self.raw_strings.codes if self.fast_values is None else self.fast_values)

    @functools.cached_property
    def n_fast_values(self) -> int:
        """The number of cells that the fast path parsed."""
        if self.fast_values is None:
            return 0
        return int(np.count_nonzero(self.fast_values == self.fast_values))

    @functools.cached_property
    def counts(self) -> Array:
        """The row count of each distinct string."""
        return self.raw_strings.count_values()

    @functools.cached_property
    def strings(self) -> list[str]:
        """The distinct strings, stripped. A numeric object is empty, since no locale applies."""
        return [
            value.strip() if isinstance(value, str) else _format_object(value)
            for value in self.raw_strings.dictionary
        ]

    def parse_strings(self, format_: ColumnFormat, excluded: Container[str] = ()) -> ParsedStrings:
        """Parse the distinct strings as `format_.kind`, in any unit.

        The first call's `excluded` strings, which are known not to parse, are skipped in all calls.
        """
        if self._groups is None:
            self._groups = group_by_pattern(self.strings, excluded)
        prefers_minutes = format_.unit == MINUTES_SECONDS_UNIT
        key = format_.kind, prefers_minutes, format_.century_start, format_.is_legacy
        if key not in self._parse_cache:
            self._parse_cache[key] = self._parse_groups(self._groups, format_)
        return self._parse_cache[key]

    def parse_values(self, format_: ColumnFormat) -> Array:
        """Return values of shape (2, n_strings), with NaN where the unit is incompatible."""
        parsed = self.parse_strings(format_)
        values = parsed.values.copy()
        for unit, indices in parsed.indices_by_unit.items():
            if (factor := get_unit_factor(format_, unit)) != 1:
                values[:, indices] = scale_values(values[:, indices], factor)
        return values

    def is_locale_dependent(self, format_: ColumnFormat) -> bool:
        """Return whether any cell parses differently in the two locale formats."""
        if self.fast_format.locale_format:
            return True
        return bool(classify_by_locale(self.parse_values(format_)).any())

    def find_first_row(self, text: str) -> int:
        """Return the index of the first row that holds `text`."""
        is_match = self.raw_strings.codes == self.strings.index(text)
        return int(np.arange(len(self))[self.raw_rows][is_match.argmax()])

    def _parse_groups(self, groups: list[PatternGroup], format_: ColumnFormat) -> ParsedStrings:
        values = np.full((2, len(self.strings)), np.nan)
        utc_offsets = np.zeros(len(self.strings), np.int32)
        result = ParsedStrings(values, utc_offsets, collections.defaultdict(list), set(), set())
        for group in groups:
            if not group.text and format_.kind == NUMBER:
                values[:, group.indices] = [
                    _convert_numeric_object(self.raw_strings.dictionary[index])
                    for index in group.indices
                ]
                result.indices_by_unit[""] += group.indices
            elif parsed := parse_group(group, format_):
                indices = group.indices[0] if len(group.indices) == 1 else np.array(group.indices)
                values[0, indices], values[1, indices] = parsed.values
                utc_offsets[indices] = parsed.utc_offsets
                result.indices_by_unit[parsed.unit] += group.indices
                result.two_digit_years.update(np.ravel(parsed.two_digit_years).tolist())
                result.separators.update({*group.text} & {".", ","})
        return result


def classify_by_locale(values: Array) -> Array:
    """Classify cells, given their values of shape (2, ...) in the two locale formats.

    Return three masks: valid only in the first format, valid only in the second, and ambiguous
    (valid in both, with different values).
    """
    is_first_valid, is_second_valid = values == values
    return np.array(
        [
            is_first_valid & ~is_second_valid,
            is_second_valid & ~is_first_valid,
            is_first_valid & is_second_valid & (values[0] != values[1]),
        ]
    )


def infer_fast_format(sample: Sequence[str]) -> ColumnFormat | None:
    """Infer a column's fast-path format from sampled cells, or None if they are inconclusive."""
    classes = [flags for cell in sample if (flags := _classify_number(mask_digits(cell)))]
    if not classes:
        has_iso_timestamp = any(cell[4:5] == "-" and ":" in cell for cell in sample)
        return ColumnFormat(DATE) if has_iso_timestamp else None
    n_point, n_comma, n_ambiguous = map(sum, zip(*classes, strict=True))
    if (n_point and n_comma) or n_point + n_comma < MIN_LOCALE_FRACTION * n_ambiguous:
        return None
    decimal_point, decimal_comma = LOCALE_FORMATS[NUMBER]
    if n_comma:
        return ColumnFormat(NUMBER, decimal_comma)
    return ColumnFormat(NUMBER, decimal_point if n_point else "")


@functools.lru_cache(1 << 12)
def _classify_number(cell: str) -> list[bool] | None:
    """Return the `classify_by_locale` flags of one cell, or None if it is not a number."""
    values = np.array(parse_cell(cell, ColumnFormat(NUMBER)))
    return None if np.isnan(values).all() else classify_by_locale(values).tolist()


def may_hold_compact_dates(values: Array) -> bool:
    """Return whether nearly all of a sample of the numbers `values` look like yyyymmdd dates."""
    # Most columns are rejected by three values. float32 cannot hold eight digits.
    probes = values[:: len(values) // 3 + 1].tolist()
    if all(probe < MIN_COMPACT_DATE for probe in probes) or values.dtype == np.float32:
        return False
    sample = values[:: len(values) // FAST_PATH_SAMPLE_SIZE + 1]
    if not (sample == sample).any():
        sample = values[values == values][:FAST_PATH_SAMPLE_SIZE]
    numbers = sample[sample == sample].tolist()
    return sum(map(_resembles_compact_date, numbers)) > 0.8 * len(numbers)


def _resembles_compact_date(number: Any) -> bool:
    is_in_range = MIN_COMPACT_DATE <= number <= MAX_COMPACT_DATE and number % 1 == 0
    return bool(is_in_range and number % 10_000 <= 1231 and number % 100 <= 31)


def can_use_fast_format(fast_format: ColumnFormat, column_format: ColumnFormat | None) -> bool:
    """Return whether `fast_format` gives the values that `column_format`, if known, would."""
    if column_format is None:
        return True
    if fast_format.kind != column_format.kind:
        return False
    locale_format = fast_format.locale_format
    return not locale_format or column_format.locale_format in ("", locale_format)


def _is_numeric_object(value: Any) -> bool:
    return is_number_type(type(value)) or isinstance(value, datetime.timedelta)


def _format_object(value: Any) -> str:
    if not _is_numeric_object(value):
        return to_canonical_string(value)
    return str(int(value)) if is_number_type(type(value)) and _resembles_compact_date(value) else ""


def _convert_numeric_object(value: Any) -> float:
    """Convert a number or a duration to a float, and any other object to NaN."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    try:
        return float(value) if _is_numeric_object(value) else np.nan
    except OverflowError:
        return np.inf if value > 0 else -np.inf
