"""Parse one column with a fixed format, and count the cells that do not conform to it."""

import collections
import enum
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.io.cell_parsing import DATE, LOCALE_FORMATS, NUMBER, ColumnFormat, is_missing_token
from gbdt_fast.io.column_values import (
    DictionaryArray,
    is_missing,
    make_zoned_times,
    to_canonical_string,
)
from gbdt_fast.io.string_batch import MIN_LOCALE_FRACTION, StringBatch, classify_by_locale

_LOCALE_SETTINGS = {NUMBER: "decimal", DATE: "date_order"}
"""The user setting that selects each kind's locale format."""

_AMBIGUITY_DESCRIPTIONS = {
    NUMBER: "may have a decimal separator or a thousands separator",
    DATE: "may be day first or month first",
}

_MAX_UNPARSED_STRINGS = 1000
"""Distinct unparsed strings tracked per column. Further ones only add to the cell count."""

_MAX_EXAMPLE_LENGTH = 60
"""An unparsed string is truncated to this many characters in messages."""


class _LocaleIssue(enum.Enum):
    ALTERNATE_LOCALE = enum.auto()
    """The cell parses only in the locale format that the column does not use."""
    AMBIGUOUS = enum.auto()
    """The cell parses in both locale formats, to different values."""
    UNEXPECTED_THOUSANDS = enum.auto()
    """An ambiguous cell was parsed with a thousands separator, which training data lacked."""


class UnparsedCellSummary(NamedTuple):
    """The cells of a column that neither locale format parses."""

    n_cells: int
    message: str
    """The predicate of a sentence whose subject is the column."""
    first_row: int


def describe_ambiguity(kind: str) -> str:
    """Return the end of an error message about a cell that is valid in both locale formats."""
    choices = " or ".join(map(repr, LOCALE_FORMATS[kind]))
    return f"{_AMBIGUITY_DESCRIPTIONS[kind]}; set `{_LOCALE_SETTINGS[kind]}` to {choices}"


class ColumnParser:
    """Parses a column's batches during one pass. A value depends only on its cell and the format.

    A cell that parses only in the alternate locale format takes that value, and is reported.
    `has_explicit_locale` is true if the user set `decimal` or `date_order` for the column's kind.
    """

    def __init__(self, name: str, has_explicit_locale: bool) -> None:
        self.format = ColumnFormat(NUMBER)
        self.n_non_missing = 0
        self.first_unparsed_rows: dict[str, int] = {}
        """The first row of each unparsed string."""
        self._name = name
        self._has_explicit_locale = has_explicit_locale
        self._unparsed_counts: collections.Counter[str] = collections.Counter()
        self._issue_counts: collections.Counter[_LocaleIssue] = collections.Counter()
        self._issue_examples: dict[_LocaleIssue, str] = {}
        self._two_digit_years: set[int] = set()

    def parse_batch(
        self, cells: Any, format_: ColumnFormat, first_row: int
    ) -> tuple[Array, DictionaryArray | None]:
        """Return a `StringBatch` or an array as numbers or dates, and any unparsed cells."""
        self.format = format_
        is_date = format_.kind == DATE
        unparsed = None
        if isinstance(cells, StringBatch):
            values, unparsed = self._parse_strings(cells, first_row)
        elif (cells.dtype.kind == "M") == is_date:
            return cells, None
        elif is_missing(cells).all():
            values = np.full(len(cells), np.nan)
        else:
            raise InputError(
                f"column {self._name!r} must hold {format_.kind}s, but has dtype {cells.dtype}"
            )
        if is_date:
            values = np.round(values * 1e6).astype("datetime64[us]")
            if isinstance(cells, StringBatch):
                values = _attach_utc_times(values, cells, format_)
        return values, unparsed

    def validate_locale(self) -> None:
        """Raise `InputError` if the alternate locale may be the right one for ambiguous cells."""
        if self._has_explicit_locale or not self._issue_counts[_LocaleIssue.AMBIGUOUS]:
            return
        n_alternate = self._issue_counts[_LocaleIssue.ALTERNATE_LOCALE]
        if n_alternate >= MIN_LOCALE_FRACTION * self.n_non_missing:
            raise InputError(
                f"column {self._name!r} {self._describe_cells(_LocaleIssue.ALTERNATE_LOCALE)} in "
                f"a different locale format, so {self._issue_examples[_LocaleIssue.AMBIGUOUS]!r} "
                f"{describe_ambiguity(self.format.kind)}"
            )

    def summarize_unparsed_cells(
        self, ignore_sentinels: bool = False
    ) -> UnparsedCellSummary | None:
        """Summarize the unparsed cells, if any. `ignore_sentinels` omits those seen in training."""
        ignored = self.format.sentinels if ignore_sentinels else ()
        strings = [text for text in self._unparsed_counts if text not in ignored]
        if not strings:
            return None
        n_cells = sum(self._unparsed_counts[text] for text in strings)
        first_string = min(strings, key=self.first_unparsed_rows.__getitem__)
        expected = self.format.kind + (f" in {self.format.unit}" if self.format.unit else "")
        message = (
            f"has {format_count(n_cells, 'cell')} that cannot be read as a {expected}, "
            f"first {first_string[:_MAX_EXAMPLE_LENGTH]!r}"
        )
        return UnparsedCellSummary(n_cells, message, self.first_unparsed_rows[first_string])

    def collect_warnings(self, ignore_sentinels: bool, include_unparsed: bool) -> list[str]:
        """Describe unparsed cells and uncertain parses, without the column's name."""
        messages = []
        if include_unparsed and (summary := self.summarize_unparsed_cells(ignore_sentinels)):
            hint = "" if ignore_sentinels else ", unless `categorical_features` names the column"
            messages.append(
                f"{summary.message} (row {summary.first_row + 1:,}); "
                f"they are treated as missing values{hint}"
            )
        if self._issue_counts[_LocaleIssue.ALTERNATE_LOCALE]:
            messages.append(
                f"{self._describe_cells(_LocaleIssue.ALTERNATE_LOCALE)}, parsed with a different "
                f"`{_LOCALE_SETTINGS[self.format.kind]}` from the rest of the column"
            )
        if self._issue_counts[_LocaleIssue.UNEXPECTED_THOUSANDS]:
            messages.append(
                f"{self._describe_cells(_LocaleIssue.UNEXPECTED_THOUSANDS)}, read as thousands, "
                "although the training data had no thousands separator; set `decimal` explicitly"
            )
        if len(self._two_digit_years) == 100 and not ignore_sentinels:
            start = self.format.century_start
            messages.append(
                f"has all 100 two-digit years, parsed as {start} to {start + 99}; "
                "use four-digit years"
            )
        return messages

    def _describe_cells(self, issue: _LocaleIssue) -> str:
        count = format_count(self._issue_counts[issue], "cell")
        return f"has {count} such as {self._issue_examples[issue]!r}"

    def _parse_strings(
        self, batch: StringBatch, first_row: int
    ) -> tuple[Array, DictionaryArray | None]:
        """Return each row's value as a float, and any unparsed cells."""
        self.n_non_missing += batch.n_fast_values
        if batch.fast_values is None:
            values = np.empty(len(batch))
        else:
            self._record_decimal_mismatch(batch, batch.fast_values)
            if not batch.raw_strings.dictionary:
                return batch.fast_values, None
            values = batch.fast_values.copy()
        string_values = self._parse_distinct_strings(batch)
        values[batch.raw_rows] = batch.raw_strings.decode(string_values, np.nan)
        is_nan = np.isnan(string_values)
        self.n_non_missing += int(batch.counts[~is_nan].sum())
        nan_indices = np.flatnonzero(is_nan & (batch.counts > 0))
        return values, self._extract_unparsed_cells(batch, nan_indices, first_row)

    def _record_decimal_mismatch(self, batch: StringBatch, fast_values: Array) -> None:
        """Record the fast-path cells if their decimal separator is not the column's."""
        decimal = batch.fast_format.locale_format
        if decimal not in ("", self.format.locale_format):
            self._issue_counts[_LocaleIssue.ALTERNATE_LOCALE] += batch.n_fast_values
            example = f"{np.nanmax(fast_values)}".replace(".", decimal)
            self._issue_examples.setdefault(_LocaleIssue.ALTERNATE_LOCALE, example)

    def _parse_distinct_strings(self, batch: StringBatch) -> Array:
        """Return each distinct string's value in the column's locale, or else in the alternate."""
        format_ = self.format
        self._two_digit_years |= batch.parse_strings(format_).two_digit_years
        values = batch.parse_values(format_)
        if format_.locale_format == LOCALE_FORMATS[format_.kind][1]:
            values = values[::-1]
        primary, alternate = values
        _, is_alternate_only, is_ambiguous = classify_by_locale(values)
        if format_.locale_format:
            self._record_issue(_LocaleIssue.ALTERNATE_LOCALE, batch, is_alternate_only)
        self._record_issue(_LocaleIssue.AMBIGUOUS, batch, is_ambiguous)
        allows_thousands = format_.has_thousands_separator or self._has_explicit_locale
        if format_.kind == NUMBER and not allows_thousands:
            is_thousands = is_ambiguous & (abs(primary) > abs(alternate))
            self._record_issue(_LocaleIssue.UNEXPECTED_THOUSANDS, batch, is_thousands)
        return np.where(is_alternate_only, alternate, primary)

    def _record_issue(self, issue: _LocaleIssue, batch: StringBatch, string_mask: Array) -> None:
        if n_cells := int(batch.counts[string_mask].sum()):
            self._issue_counts[issue] += n_cells
            self._issue_examples.setdefault(issue, batch.strings[string_mask.argmax()])

    def _extract_unparsed_cells(
        self, batch: StringBatch, nan_indices: Array, first_row: int
    ) -> DictionaryArray | None:
        """Count the strings at `nan_indices`, except missing tokens, and return their column."""
        unparsed = {}
        for index in nan_indices.tolist():
            text = to_canonical_string(batch.raw_strings.dictionary[index])
            if not is_missing_token(text):
                unparsed[index] = text
        if not unparsed:
            return None
        code_table = np.full(len(batch.strings), -1, np.int32)
        code_table[list(unparsed)] = np.arange(len(unparsed))
        codes = np.full(len(batch), -1, np.int32)
        codes[batch.raw_rows] = batch.raw_strings.decode(code_table, np.int32(-1))
        rows = np.flatnonzero(codes >= 0)
        first_rows = rows[np.unique(codes[rows], return_index=True)[1]].tolist()
        for (index, text), row in zip(unparsed.items(), first_rows, strict=True):
            self._record_unparsed(text, int(batch.counts[index]), first_row + row)
        return DictionaryArray(list(unparsed.values()), codes)

    def _record_unparsed(self, text: str, n_cells: int, first_row: int) -> None:
        counts = self._unparsed_counts
        if len(counts) >= _MAX_UNPARSED_STRINGS and text not in counts:
            text = next(reversed(counts))
        counts[text] += n_cells
        self.n_non_missing += n_cells
        self.first_unparsed_rows.setdefault(text, first_row)


def _attach_utc_times(local: Array, batch: StringBatch, format_: ColumnFormat) -> Array:
    """Return the `local` times of `batch`, as `ZonedTimes` if any cell has a UTC offset."""
    offsets = batch.parse_strings(format_).utc_offsets
    if not offsets.any():
        return local
    utc = local.copy()
    utc[batch.raw_rows] -= batch.raw_strings.decode(offsets, 0).astype("timedelta64[s]")
    return make_zoned_times(local, utc)
