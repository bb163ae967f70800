"""Infer each column's format from all of its cells, independently of row order and batching."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.io import units
from gbdt_fast.io.cell_parsing import (
    DATE,
    LOCALE_FORMATS,
    NULL_TOKENS,
    NUMBER,
    TEXT,
    ColumnFormat,
    expand_two_digit_year,
    get_unit_factor,
    is_missing_token,
)
from gbdt_fast.io.column_values import (
    MAX_EXACT_INTEGER,
    DictionaryArray,
    is_missing,
    to_canonical_string,
    to_floats,
)
from gbdt_fast.io.string_batch import MIN_LOCALE_FRACTION, StringBatch, classify_by_locale
from gbdt_fast.io.units import (
    BOOLEAN_UNIT,
    DURATION_UNITS,
    HOURS_MINUTES_UNIT,
    MINUTES_SECONDS_UNIT,
)

INFER_FEATURE_TYPE = "auto"
"""The type request that infers a feature column's kind."""

INFER_TARGET_TYPE = "target"
"""The same for a file's target, except that two values, or a few dates, are class labels."""

INFER_IN_MEMORY_TARGET_TYPE = "in-memory target"
"""The same for other targets. Class labels stay strings, as do a few integers such as `"7"`."""

INFER_LABEL_TYPE = "label"
"""The type request for a file's target that should hold class labels, if they are plausible."""

_MAX_CLASS_LIKE_VALUES = 20
"""With more distinct values, a column is numeric or a date if most of its cells parse."""

_MAX_UNPARSED_FRACTION = 0.01
"""A column is numeric or a date if at most this fraction of its non-missing cells fail to parse."""

_MIN_VALUES_PER_SENTINEL = 5
"""With more failures, it needs this many distinct values per distinct unparsed string."""

_MAX_TRACKED_VALUES = 1000
"""Distinct values are collected up to this count, per kind and unit."""

_MAX_SENTINELS = 200
"""A format lists this many unparsed strings, the most frequent."""

_MAX_TRACKED_STRINGS = 10_000
"""Unparsed strings are collected up to this count. Past it, plain text is only sampled."""

_TEXT_SAMPLE_SIZE = 64
_MAX_CODE_COUNT = 32
"""Categories up to this count get subset splits, which can represent any function of them."""
_MAX_CANDIDATE_UNITS = 3
_CODE_PATTERN = re.compile("[0-9]+[A-Za-z]")

_KIND_AND_UNIT_BY_DTYPE = {
    "M": (DATE, ""),
    "m": (NUMBER, HOURS_MINUTES_UNIT),
    "b": (NUMBER, BOOLEAN_UNIT),
}


@dataclasses.dataclass
class ParseCounts:
    """Statistics of the cells of a column that parse as one kind and unit."""

    n_cells: int = 0
    values: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    """The distinct values, up to `_MAX_TRACKED_VALUES`."""
    raw_strings: set[str] = dataclasses.field(default_factory=set)
    """The distinct strings, collected until `values` is full."""
    locale_counts: Array = dataclasses.field(default_factory=lambda: np.zeros(3, np.int64))
    """The number of cells in each class of `classify_by_locale`."""
    ambiguous_example: str = ""
    """The first cell that is valid in both locale formats with different values, if any."""

    def __add__(self, other: Self) -> ParseCounts:
        if not (self.n_cells and other.n_cells):
            return self if self.n_cells else other
        is_full = len(self.values) >= _MAX_TRACKED_VALUES
        return ParseCounts(
            self.n_cells + other.n_cells,
            self.values if is_full else _merge_unique_values(self.values, other.values),
            self.raw_strings | other.raw_strings,
            self.locale_counts + other.locale_counts,
            self.ambiguous_example or other.ambiguous_example,
        )

    def infer_locale_format(self, kind: str, has_default: bool) -> str:
        """Return the locale format that more cells require, or an empty string if undecided.

        With `has_default`, they must be `MIN_LOCALE_FRACTION` of the locale-dependent cells.
        """
        n_first, n_second, _ = self.locale_counts
        if n_first == n_second:
            return ""
        if has_default and max(n_first, n_second) < MIN_LOCALE_FRACTION * self.locale_counts.sum():
            return ""
        return LOCALE_FORMATS[kind][int(n_second > n_first)]


class TypeInferenceStats:
    """Mergeable statistics from which one column's format is inferred.

    `type_request` is one of the `INFER_*` constants, or a forced kind: `NUMBER` or `DATE`.
    """

    def __init__(self, type_request: str) -> None:
        self.type_request = type_request
        self.n_rows = 0
        self.n_non_missing = 0
        self.two_digit_years: set[int] = set()
        self.separators: set[str] = set()
        self._is_kind_forced = type_request in LOCALE_FORMATS
        self._is_categorical = False
        self._parse_counts: dict[tuple[str, str], ParseCounts] = collections.defaultdict(
            ParseCounts
        )
        """Keyed by kind and unit."""
        self._unparsed_strings = collections.Counter[str]()
        self._missing_tokens: set[str] = set()
        """The subset of `_unparsed_strings` that denote missing values."""
        self._has_untracked_strings = False

    def add_batch(self, column: Any) -> None:
        """Accumulate a `StringBatch`, an array, or a `DictionaryArray` of categorical dtype."""
        if isinstance(column, DictionaryArray):
            self._is_categorical = True
        elif isinstance(column, StringBatch):
            self._add_string_batch(column)
        elif column.dtype.kind in _KIND_AND_UNIT_BY_DTYPE and not is_missing(column).all():
            self._add_values(_KIND_AND_UNIT_BY_DTYPE[column.dtype.kind], column[:1], len(column))
        elif column.dtype.kind in "fiu":
            self._add_values((NUMBER, ""), column, int((column == column).sum()))

    def merge(self, other: Self) -> None:
        """Accumulate the statistics of other rows of the same column."""
        self.n_rows += other.n_rows
        self.n_non_missing += other.n_non_missing
        self._unparsed_strings.update(other._unparsed_strings)
        self._missing_tokens |= other._missing_tokens
        self.two_digit_years |= other.two_digit_years
        self.separators |= other.separators
        for key, counts in other._parse_counts.items():
            self._parse_counts[key] += counts
        self._is_categorical |= other._is_categorical
        self._has_untracked_strings |= other._has_untracked_strings

    def select_format(self) -> tuple[ColumnFormat, ParseCounts]:
        """Return the format that parses the most cells, without its locale, and its counts."""
        format_, counts = self._find_best_candidate()
        sentinels = self._find_sentinels(counts)
        if self._is_kind_forced or self._is_acceptable(format_, counts, len(sentinels)):
            ranked = sorted(sentinels, key=lambda text: (-self._unparsed_strings[text], text))
            return format_._replace(
                century_start=_infer_century_start(self.two_digit_years),
                sentinels=tuple(sorted(map(to_canonical_string, ranked[:_MAX_SENTINELS]))),
            ), counts
        null_labels: tuple[str, ...] = ()
        if self.type_request in (INFER_TARGET_TYPE, INFER_LABEL_TYPE):
            null_labels = _find_null_labels({*self._unparsed_strings}, bool(self._parse_counts))
        return ColumnFormat(TEXT, sentinels=null_labels), ParseCounts()

    def describe_mostly_numeric_text(self) -> str:
        """For a `TEXT` column, say why it is not numeric if most cells and values are numbers."""
        numbers = [
            counts
            for (kind, unit), counts in self._parse_counts.items()
            if kind == NUMBER and (units.PREFIX_WORD_END not in unit or counts.locale_counts.any())
        ]
        n_rejected = self.n_non_missing - self._find_best_candidate()[1].n_cells
        n_words = len(self._unparsed_strings.keys() - self._missing_tokens)
        if (
            not n_rejected
            or 2 * sum(counts.n_cells for counts in numbers) <= self.n_non_missing
            or sum(len(counts.values) for counts in numbers) <= 2 * n_words
        ):
            return ""
        return (
            "holds mostly numbers, but is read as categories because of "
            f"{format_count(n_rejected, 'cell')} with other text or another unit"
        )

    def is_equivalent_format(self, provisional: ColumnFormat, final: ColumnFormat) -> bool:
        """Return whether the two formats parse this column to the same values."""
        if final.kind == TEXT:
            return provisional == final
        return (
            provisional.kind == final.kind
            and provisional.locale_format == final.locale_format
            and provisional.unit == final.unit
            and provisional.has_magnitudes == final.has_magnitudes
            and all(
                expand_two_digit_year(year, provisional.century_start)
                == expand_two_digit_year(year, final.century_start)
                for year in self.two_digit_years
            )
        )

    def _find_best_candidate(self) -> tuple[ColumnFormat, ParseCounts]:
        kinds = [self.type_request] if self._is_kind_forced else [DATE, NUMBER]
        keys = sorted(self._parse_counts, key=lambda key: (-self._parse_counts[key].n_cells, key))
        has_magnitudes = self._has_magnitudes()
        candidates = [
            self._build_candidate(kind, unit, has_magnitudes and kind == NUMBER)
            for index, (kind, unit) in enumerate(keys)
            if kind in kinds and (index < _MAX_CANDIDATE_UNITS or not unit)
        ]
        default = ColumnFormat(kinds[-1]), ParseCounts()
        return max(candidates, key=_rank_candidate, default=default)

    def _has_magnitudes(self) -> bool:
        """Return whether there are magnitudes, other than one ambiguous suffix such as `m`."""
        n_magnitudes = 0
        ambiguous_counts = collections.Counter({"": 0})
        for (_, unit), counts in self._parse_counts.items():
            n_magnitudes += counts.n_cells * (units.split_unit(unit, True)[0] != 1)
            ambiguous_counts[unit.strip()] += counts.n_cells * units.is_ambiguous_magnitude(unit)
        excess = n_magnitudes - (1 + _MAX_UNPARSED_FRACTION) * max(ambiguous_counts.values())
        # Beside codes such as `12A`, `12K` is a code too.
        codes = filter(_CODE_PATTERN.fullmatch, self._unparsed_strings)
        return excess > 0 and excess > _MIN_VALUES_PER_SENTINEL * len(list(codes))

    def _build_candidate(
        self, kind: str, unit: str, has_magnitudes: bool
    ) -> tuple[ColumnFormat, ParseCounts]:
        """Combine the cells that convert to `unit` with the unitless ones, if they may share it."""
        format_ = ColumnFormat(kind, has_magnitudes=has_magnitudes)
        base_unit = units.split_unit(unit, has_magnitudes)[1]
        with_unit = unitless = ParseCounts()
        for (other_kind, other_unit), counts in sorted(
            self._parse_counts.items(), key=lambda item: item[0]
        ):
            other_base_unit = units.split_unit(other_unit, has_magnitudes)[1]
            if other_kind == kind and not other_base_unit:
                unitless += counts
            elif units.get_conversion_factor(other_base_unit, base_unit) > 0 and base_unit:
                with_unit += counts
        # `kr 12.50` is an amount, but `No. 12` is a label.
        is_label = units.PREFIX_WORD_END in unit and not with_unit.locale_counts.any()
        if is_label or (base_unit and not _can_share_unit(base_unit, with_unit, unitless)):
            return ColumnFormat(kind), ParseCounts()
        if unit in DURATION_UNITS and (kind, MINUTES_SECONDS_UNIT) in self._parse_counts:
            base_unit = MINUTES_SECONDS_UNIT
        return format_._replace(unit=base_unit), with_unit + unitless

    def _find_sentinels(self, selected: ParseCounts) -> set[str]:
        """Return the non-missing strings that the selected candidate does not parse."""
        if selected.n_cells >= self.n_non_missing:
            return set()
        parsed = set[str]().union(*(counts.raw_strings for counts in self._parse_counts.values()))
        return (parsed - selected.raw_strings) | (
            self._unparsed_strings.keys() - self._missing_tokens
        )

    def _may_be_codes(self, format_: ColumnFormat, counts: ParseCounts) -> bool:
        """Return whether a few recurring strings, such as `401k` or `iOS 3.10`, need no parsing.

        As categories they lose little, whereas as numbers distinct codes can become equal.
        """
        has_prefix_word = any(units.PREFIX_WORD_END in unit for _, unit in self._parse_counts)
        has_letters = format_.has_magnitudes or (has_prefix_word and bool(format_.unit))
        return (
            has_letters
            and not units.is_optional_unit(format_.unit)
            and len(counts.values) <= min(_MAX_CODE_COUNT, counts.n_cells // 3)
        )

    def _is_acceptable(self, format_: ColumnFormat, counts: ParseCounts, n_sentinels: int) -> bool:
        """Return whether to parse the column with `format_` instead of keeping it as `TEXT`."""
        n_values = len(counts.values)
        n_unparsed = self.n_non_missing - counts.n_cells
        has_few_unparsed = n_unparsed <= _MAX_UNPARSED_FRACTION * self.n_non_missing
        if self._is_categorical or self._may_be_codes(format_, counts):
            return False
        if self._may_be_class_labels(format_, counts):
            is_file = self.type_request != INFER_IN_MEMORY_TARGET_TYPE
            if not (is_file and _is_plain_number_format(format_) and has_few_unparsed):
                return False
        if not counts.n_cells:  # Only an entirely missing column is still numeric.
            return not self.n_non_missing and len(self._missing_tokens) <= 1
        if self.type_request == INFER_FEATURE_TYPE and _has_float_collisions(counts.values):
            return False
        is_majority = counts.n_cells > n_unparsed and self.type_request != INFER_LABEL_TYPE
        if has_few_unparsed or (is_majority and n_values > _MAX_CLASS_LIKE_VALUES):
            return True
        n_failures = max(n_sentinels, min(n_unparsed, self._count_other_kind_values(format_.kind)))
        return n_values >= _MIN_VALUES_PER_SENTINEL * n_failures and not self._has_untracked_strings

    def _may_be_class_labels(self, format_: ColumnFormat, counts: ParseCounts) -> bool:
        """Return whether this is a target whose strings are labels, even if they parse."""
        if self.type_request == INFER_FEATURE_TYPE or len(counts.values) > _MAX_CLASS_LIKE_VALUES:
            return False
        if self.type_request == INFER_LABEL_TYPE or len(counts.values) <= 2 or format_.kind == DATE:
            return True
        return (
            self.type_request == INFER_IN_MEMORY_TARGET_TYPE
            and format_ == ColumnFormat(NUMBER)
            and counts.n_cells == self.n_non_missing
            and bool((counts.values == counts.values.round()).all())
        )

    def _count_other_kind_values(self, kind: str) -> int:
        """Return the largest distinct value count among the candidates of another kind."""
        sizes = [len(counts.values) for key, counts in self._parse_counts.items() if key[0] != kind]
        return max(sizes, default=0)

    def _add_values(self, key: tuple[str, str], values: Array, n_cells: int) -> None:
        counts = self._parse_counts[key]
        self.n_non_missing += n_cells
        counts.n_cells += n_cells
        # A short prefix usually reaches the limit, which avoids sorting the whole batch.
        for sample in (values[: 2 * _MAX_TRACKED_VALUES], values):
            if len(counts.values) < _MAX_TRACKED_VALUES:
                counts.values = _merge_unique_values(counts.values, to_floats(sample))

    def _add_string_batch(self, batch: StringBatch) -> None:
        self.n_rows += len(batch)
        if batch.fast_values is not None:
            kind = batch.fast_format.kind
            self._add_values((kind, ""), batch.fast_values, batch.n_fast_values)
            if locale_format := batch.fast_format.locale_format:
                locale_index = LOCALE_FORMATS[kind].index(locale_format)
                self._parse_counts[kind, ""].locale_counts[locale_index] += batch.n_fast_values
        if batch.raw_strings.dictionary and not self._try_skip_text(batch.raw_strings):
            self._add_raw_strings(batch)

    def _try_skip_text(self, strings: DictionaryArray) -> bool:
        """Count `strings` as unparsed, if they are too many to track and a sample is text."""
        n_tracked = sum(len(counts.values) for counts in self._parse_counts.values())
        n_strings = n_tracked + len(self._unparsed_strings) + len(strings.dictionary)
        if self._is_kind_forced or n_strings <= _MAX_TRACKED_STRINGS:
            return False
        codes = strings.codes[strings.codes >= 0]
        sample_codes = codes[:: len(codes) // _TEXT_SAMPLE_SIZE + 1].tolist()
        sample = [strings.dictionary[code] for code in sample_codes]
        stats = TypeInferenceStats(self.type_request)
        stats._add_raw_strings(StringBatch(DictionaryArray(sample, np.arange(len(sample)))))
        if 4 * stats._find_best_candidate()[1].n_cells >= stats.n_non_missing:
            return False
        self.n_non_missing += len(codes) * stats.n_non_missing // len(sample)
        self._has_untracked_strings = True
        return True

    def _add_raw_strings(self, batch: StringBatch) -> None:
        is_unparsed = batch.counts > 0
        for kind in [self.type_request] if self._is_kind_forced else [NUMBER, DATE]:
            is_unparsed &= ~self._add_parsed_strings(batch, kind)
        indices = np.flatnonzero(is_unparsed)
        has_capacity = len(self._unparsed_strings) < _MAX_TRACKED_STRINGS
        for index, count in zip(indices.tolist(), batch.counts[indices].tolist(), strict=True):
            text = batch.strings[index]
            is_tracked = text in self._unparsed_strings
            if not is_tracked and is_missing_token(text):
                self._missing_tokens.add(text)
            if is_tracked or has_capacity:
                self._unparsed_strings[text] += count
        is_present = [text not in self._missing_tokens for text in batch.strings]
        self.n_non_missing += int(batch.counts[is_present].sum())

    def _add_parsed_strings(self, batch: StringBatch, kind: str) -> Array:
        """Accumulate the distinct strings that parse as `kind`, and return their mask."""
        parsed = batch.parse_strings(ColumnFormat(kind), self._unparsed_strings)
        self.two_digit_years |= parsed.two_digit_years
        self.separators |= parsed.separators
        is_valid = ~np.isnan(parsed.values).all(axis=0) & (batch.counts > 0)
        for unit, indices in parsed.indices_by_unit.items():
            valid_indices = np.compress(is_valid[indices], indices)
            if len(valid_indices):
                values = parsed.values[:, valid_indices]
                counts = _count_parsed(batch, values, valid_indices)
                if len(self._parse_counts[kind, unit].values) >= _MAX_TRACKED_VALUES:
                    counts.raw_strings = set()
                self._parse_counts[kind, unit] += counts
        return is_valid


def merge_type_stats(
    partitions: Iterable[Mapping[str, TypeInferenceStats]],
) -> dict[str, TypeInferenceStats]:
    """Merge the per-column statistics of a table's partitions."""
    merged: dict[str, TypeInferenceStats] = {}
    for partition in partitions:
        for name, stats in partition.items():
            merged.setdefault(name, TypeInferenceStats(stats.type_request)).merge(stats)
    return merged


def _count_parsed(batch: StringBatch, values: Array, indices: Array) -> ParseCounts:
    """Summarize the distinct strings at `indices`, whose `values` have shape (2, len(indices))."""
    locale_masks = classify_by_locale(values)
    ambiguous_indices = indices[locale_masks[2]]
    row_counts = batch.counts[indices]
    dictionary = batch.raw_strings.dictionary
    tracked_indices = indices[:_MAX_TRACKED_VALUES].tolist()
    return ParseCounts(
        n_cells=int(row_counts.sum()),
        values=_merge_unique_values(np.fmin(*values)),
        raw_strings={to_canonical_string(dictionary[index]) for index in tracked_indices},
        locale_counts=locale_masks @ row_counts,
        ambiguous_example=batch.strings[ambiguous_indices[0]] if len(ambiguous_indices) else "",
    )


def _merge_unique_values(*arrays: Array) -> Array:
    """Return the `_MAX_TRACKED_VALUES` smallest distinct values, sorted and without NaN."""
    values = np.unique(np.concatenate(arrays))[:_MAX_TRACKED_VALUES]
    return values[values == values]


def _can_share_unit(unit: str, with_unit: ParseCounts, unitless: ParseCounts) -> bool:
    """Return whether a column's unitless numbers can be assumed to be in `unit`."""
    if unit == BOOLEAN_UNIT or unit in DURATION_UNITS:
        return unitless.n_cells <= with_unit.n_cells
    # A single repeated value, typically 0, is often written without its unit.
    max_ratio = 1 if len(unitless.values) == 1 else _MAX_UNPARSED_FRACTION
    return unitless.n_cells <= max_ratio * with_unit.n_cells or units.is_optional_unit(unit)


def _is_plain_number_format(format_: ColumnFormat) -> bool:
    is_plain = get_unit_factor(ColumnFormat(NUMBER), format_.unit) == 1
    return format_.kind == NUMBER and is_plain and not format_.has_magnitudes


def _has_float_collisions(values: Array) -> bool:
    """Return whether sorted `values` are 64-bit identifiers too close for float64 to separate."""
    magnitudes = np.abs(values)
    is_identifier = (magnitudes > MAX_EXACT_INTEGER) & (magnitudes <= 2.0**64)
    if len(values) >= _MAX_TRACKED_VALUES or not is_identifier.all():
        return False
    return len(values) == 1 or bool((np.diff(values) <= np.spacing(magnitudes[1:])).any())


def _rank_candidate(candidate: tuple[ColumnFormat, ParseCounts]) -> tuple[float, bool]:
    """Rank by parsed cell count. Dates win near ties: `10.03.04` and `20240131` are dates."""
    format_, counts = candidate
    weight = 1 + _MAX_UNPARSED_FRACTION * (format_.kind == DATE)
    return weight * counts.n_cells, format_.unit in DURATION_UNITS


def _find_null_labels(labels: set[str], has_numbers: bool) -> tuple[str, ...]:
    """Return the target labels that mean missing. Among codes such as `EU`, `NA` is a class."""
    null_labels = {label for label in labels if label.lower() in NULL_TOKENS}
    classes = labels - null_labels
    are_codes = all(label.isupper() and len(label) > 1 for label in classes)
    if are_codes and classes != {"YES", "NO"}:
        null_labels.discard("NA")
    return tuple(sorted(null_labels)) if len(classes) > 1 or has_numbers else ()


def _infer_century_start(two_digit_years: set[int]) -> int:
    """Start the 100-year window in the middle of the longest run of years that no cell has."""
    if len(two_digit_years) in (0, 100):
        return ColumnFormat(DATE).century_start
    years = np.array(sorted(two_digit_years))
    intervals = np.diff(years, append=years[0] + 100)
    return 1900 + int(years[intervals.argmax()] + (intervals.max() + 1) // 2) % 100


class FormatSelection(NamedTuple):
    """The formats inferred for a table's columns."""

    formats: dict[str, ColumnFormat]
    locale_defaults: dict[str, str]
    """The table-wide locale format of each kind."""
    ambiguous_cells: dict[str, str]
    """An example cell from each column whose locale format could not be determined."""


def select_formats(
    type_stats: Mapping[str, TypeInferenceStats],
    explicit_locales: Mapping[str, str],
    locale_defaults: Mapping[str, str],
    has_semicolons: bool,
) -> FormatSelection:
    """Select every column's format.

    A column's locale format is the first of these that exists: the one in `explicit_locales`, the
    one that its cells require, the one that the other columns agree on, the one in
    `locale_defaults`, and a decimal point if `has_semicolons` is false.
    """
    selected = {name: stats.select_format() for name, stats in type_stats.items()}
    fallbacks = {}
    inferred = {}
    for name, (format_, counts) in selected.items():
        fallbacks[name] = "" if has_semicolons else _get_fallback_locale(format_, counts)
        inferred[name] = counts.infer_locale_format(format_.kind, bool(fallbacks[name]))
    table_locales = {**locale_defaults, **_find_consensus(inferred.values()), **explicit_locales}

    selection = FormatSelection({}, table_locales, {})
    for name, (format_, counts) in selected.items():
        kind = format_.kind
        if kind == DATE and DATE not in explicit_locales:
            _validate_year_position(name, type_stats[name].two_digit_years)
        locale_format = explicit_locales.get(kind) or inferred[name]
        if counts.ambiguous_example and not locale_format:
            locale_format = table_locales.get(kind) or fallbacks[name]
            if not locale_format:
                selection.ambiguous_cells[name] = counts.ambiguous_example
        other_separators = type_stats[name].separators - {locale_format}
        selection.formats[name] = format_._replace(
            locale_format=locale_format,
            has_thousands_separator=kind == NUMBER and bool(other_separators),
        )
    return selection


def _get_fallback_locale(format_: ColumnFormat, counts: ParseCounts) -> str:
    """Default to a decimal point for cells such as `1.234`. `1,234` and dates have no default."""
    example = counts.ambiguous_example
    return "." if format_.kind == NUMBER and example and "," not in example else ""


def _validate_year_position(name: str, two_digit_years: set[int]) -> None:
    """Raise `InputError` if the fields parsed as two-digit years look like days of the month."""
    if len(two_digit_years) > 27 and two_digit_years <= set(range(1, 32)):
        raise InputError(
            f"column {name!r} appears to hold yy/mm/dd dates, which are indistinguishable from "
            "dd/mm/yy; use four-digit years, or set `date_order` if the year is the last field"
        )


def update_locale_formats(
    formats: Mapping[str, ColumnFormat],
    type_stats: Mapping[str, TypeInferenceStats],
    get_default_locale: Callable[[ColumnFormat], str],
) -> tuple[FormatSelection, bool]:
    """Infer the locale formats of a trained model's columns again, from new data.

    Return the formats of the columns that have locale-dependent cells, and whether each of them
    was determined by its own cells. One table may mix date orders, so a date column keeps its
    training order unless its own cells contradict it.
    """
    all_counts = {name: stats.select_format()[1] for name, stats in type_stats.items()}
    dependent = {name: counts for name, counts in all_counts.items() if counts.locale_counts.any()}
    inferred = {}
    for name, counts in dependent.items():
        has_default = bool(get_default_locale(formats[name]))
        inferred[name] = counts.infer_locale_format(formats[name].kind, has_default)

    selection = FormatSelection({}, _find_consensus(inferred.values()), {})
    for name, counts in dependent.items():
        trained = formats[name]
        trained_order = trained.locale_format if trained.kind == DATE else ""
        observed = inferred[name] or trained_order or selection.locale_defaults.get(trained.kind)
        locale_format = observed or get_default_locale(trained)
        selection.formats[name] = trained._replace(
            locale_format=locale_format,
            has_thousands_separator=trained.has_thousands_separator or bool(observed),
        )
        if counts.ambiguous_example and not locale_format:
            selection.ambiguous_cells[name] = counts.ambiguous_example
    return selection, all(inferred.values())


def _find_consensus(column_locales: Iterable[str]) -> dict[str, str]:
    """Return the locale format of each kind for which exactly one occurs in `column_locales`."""
    observed = set(column_locales)
    by_kind = {kind: observed.intersection(choices) for kind, choices in LOCALE_FORMATS.items()}
    return {kind: locales.pop() for kind, locales in by_kind.items() if len(locales) == 1}
