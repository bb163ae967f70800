"""The grammar that parses a cell's text as a number, boolean, duration or date.

Cells that differ only in their digits, such as `$1,234` and `$5,678`, form one `PatternGroup`. Each
regular expression is matched once per group, and the arithmetic on its fields is vectorized over
the group's cells. In the expressions below, `#` stands for a digit.
"""

import collections
import functools
import math
import re
import unicodedata
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.io import units
from gbdt_fast.io.units import BOOLEAN_UNIT, HOURS_MINUTES_UNIT, MINUTES_SECONDS_UNIT

# Column kinds, locale formats and units are stored in model files, so their values are fixed.
NUMBER = "number"
DATE = "date"
TEXT = "text"

LOCALE_FORMATS = {NUMBER: (".", ","), DATE: ("dmy", "mdy")}
"""The two locale formats of each kind: decimal separators for numbers, field orders for dates."""

MIN_COMPACT_DATE = 1800_01_01
MAX_COMPACT_DATE = 2199_12_31
"""Integers in this range may be dates of the form yyyymmdd."""

NULL_TOKENS = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "\\n", "?"])
"""Lowercase tokens that programs write for a missing value."""
_MISSING_TOKENS = NULL_TOKENS | {"", "none", "nil", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}

_MIN_VECTORIZED_CELLS = 12
"""Smaller groups are faster to parse one cell at a time than as an array."""


class ColumnFormat(NamedTuple):
    """How to parse a column's text. It is inferred during training and stored in the model."""

    kind: str
    """`NUMBER`, `DATE` or `TEXT`."""
    locale_format: str = ""
    """One of `LOCALE_FORMATS[kind]`, or empty if no cell depended on it."""
    unit: str = ""
    has_thousands_separator: bool = False
    century_start: int = 1969
    """The first year of the 100-year window that two-digit years map to."""
    sentinels: tuple[str, ...] = ()
    """Strings that replaced a value, such as `<0.5`. In a `TEXT` column they are missing values."""
    has_magnitudes: bool = False
    """Whether a suffix such as the `k` of `12.5k` multiplies the number."""
    is_legacy: bool = False
    """Whether to parse as model formats 1 and 2 do: zoned times as UTC, and `unit` verbatim."""


class ParsedGroup(NamedTuple):
    """The result of parsing a `PatternGroup`."""

    values: tuple[Any, Any]
    """A scalar or an array per locale format, with NaN where that format rejects the cell."""
    unit: str = ""
    two_digit_years: Any = ()
    utc_offsets: Any = 0
    """The seconds by which the local times in `values` are ahead of UTC."""


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("#", "[0-9]"))


_NEGATIVE_SIGNS = "-\N{MINUS SIGN}("


def _build_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """Compile the pattern of numbers with the given decimal and thousands separators."""
    separator = f"[{thousands}'\N{RIGHT SINGLE QUOTATION MARK} ]"
    integer = rf"(?P<leading_group>#{{1,3}})(?:{separator}#{{2,3}})*{separator}###|#+"
    mantissa = rf"(?:(?:{integer})(?:[{decimal}]#*)?|[{decimal}]#+)"
    digits = rf"{mantissa}(?:[eE][-+]?#+)?|(?i:inf(?:inity)?\b)"
    prefix = rf"(?:(?P<currency>{units.CURRENCY})(?:(?<=s)\.)?|(?P<word>{units.PREFIX_WORD})\.?) ?"
    # The two lookaheads only save time.
    return _compile_pattern(
        rf"(?P<sign>[{_NEGATIVE_SIGNS}+]?)(?:(?!#){prefix}(?P<inner_sign>[{_NEGATIVE_SIGNS}]?))?"
        rf"(?P<digits>{digits})(?:(?![0-9.,]|$)(?P<suffix>{units.SUFFIX})\.?)?(?P<trailing_sign>[-)]?)"
    )


_DECIMAL_POINT_PATTERN = _build_number_pattern(".", ",")
_DECIMAL_COMMA_PATTERN = _build_number_pattern(",", ".")

_SECOND = r"(?P<second>##)(?:[.,](?P<fraction>#{1,9}))?"
_MERIDIEM = r"(?: ?(?P<meridiem>[AaPp])\.?(?:[Mm]\.?)?)?"
_FULL_DURATION_PATTERN = _compile_pattern(
    r"(?:(?P<days_sign>-?)(?P<days>#{1,5}) days?,? \+?)?"
    rf"(?P<hour>#{{1,4}})(?P<colon>[:.])(?P<minute>##)(?P=colon){_SECOND}{_MERIDIEM}"
)
_MINUTES_SECONDS_PATTERN = _compile_pattern(rf"(?P<minute>#{{1,4}}):{_SECOND}")
_HOURS_MINUTES_PATTERN = _compile_pattern(rf"(?P<hour>#{{1,4}}):(?P<minute>##){_MERIDIEM}")

_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_OFFSET = r"(?P<zone_sign>[-+])(?P<zone_hour>##):?(?P<zone_minute>##)?"
_ZONE = rf" ?(?:Z|UTC|GMT)?(?:{_OFFSET})?(?: [A-Z]{{2,3}}T|\[[A-Za-z/_]+\])?"
_CLOCK = rf"(?P<hour>##?)[:.](?P<minute>##)(?:[:.]{_SECOND})?{_MERIDIEM}{_ZONE}"
_TIME = rf"(?:(?:[T:]|,? +){_CLOCK})?"
_WEEKDAY = r"(?:(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*),? )?"
_DAY = r"(?P<day>##?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>##?)"
_MONTH_NAME = rf"(?P<month_name>(?i:(?:{'|'.join(_MONTH_NAMES)})[a-z]*))"
_YEAR = r"(?P<year>####|##)"
_DAY_FIRST_PATTERN = _compile_pattern(
    rf"{_WEEKDAY}{_DAY}(?:[-/. ]|\. ){_MONTH}(?:[-/. ]|[.,] ){_YEAR}{_TIME}"
)
# Dots are not accepted as separators here: 1.2.2024 is always day first.
_MONTH_FIRST_PATTERN = _compile_pattern(rf"{_WEEKDAY}{_MONTH}[-/ ]{_DAY}(?:[-/ ]|, ){_YEAR}{_TIME}")
_UNAMBIGUOUS_DATE_PATTERNS = [
    _compile_pattern(pattern)
    for pattern in (
        rf"{_WEEKDAY}(?P<year>####)[-/.年](?:{_MONTH}|{_MONTH_NAME})[-/.月]{_DAY}日?{_TIME}",
        rf"{_WEEKDAY}{_DAY}(?:[-/. ]|\. )?{_MONTH_NAME}(?:[-/. ]|[.,] )?{_YEAR}{_TIME}",
        rf"{_WEEKDAY}{_MONTH_NAME}(?:[-/ ]|\. ){_DAY}(?:[-/ ]|, ){_YEAR}{_TIME}",
        rf"(?P<year>####)(?:[-/M年]{_MONTH}月?|[- ]{_MONTH_NAME}|[- ]?Q(?P<quarter>#))",
        rf"(?:{_MONTH}[-/]|{_MONTH_NAME}[-/ ]?|Q(?P<quarter>#)[-/ ])(?P<year>####)",
        rf"{_WEEKDAY}{_MONTH_NAME} +{_DAY} {_CLOCK} (?P<year>####)",
        r"(?P<compact_date>(?P<year>####)(?P<month>##)(?P<day>##))"
        rf"(?:\.0|T(?P<hour>##)(?P<minute>##){_SECOND}{_ZONE})?",
    )
]

_DIGIT_SEPARATORS = ".,'\N{RIGHT SINGLE QUOTATION MARK} "
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_NONZERO_DIGITS_TO_ONE = str.maketrans("23456789", "1" * 8)


class PatternGroup:
    """Cells that differ only in their digits.

    `text` is the first cell, and `indices` locate the cells in the list that they came from.
    Extracted fields are arrays, or Python scalars if the group has one cell.
    """

    def __init__(self, texts: Sequence[str], indices: Sequence[int] = ()) -> None:
        self.text = texts[0]
        self.indices = indices
        self._code_points = None
        if len(texts) > 1 and self.text:
            encoded = "".join(texts).encode("utf-32-le", "surrogatepass")
            self._code_points = np.frombuffer(encoded, np.uint32).reshape(len(texts), -1)

    def extract_integers(self, match: re.Match[str]) -> dict[str, Any]:
        """Return the all-digit capture groups of `match`, other than `digits`, as integers."""
        fields = {
            name: text
            for name, text in match.groupdict().items()
            if text and text.isdigit() and name != "digits"
        }
        if self._code_points is None:
            return {name: int(text) for name, text in fields.items()}
        return {
            name: (self._code_points[:, slice(*match.span(name))] - ord("0"))
            @ 10 ** np.arange(len(text), dtype=np.int64)[::-1]
            for name, text in fields.items()
        }

    def extract_floats(self, match: re.Match[str], decimal: str) -> Any:
        """Return the `digits` capture group of `match` as floats, ignoring thousands separators."""
        ignored = _DIGIT_SEPARATORS.replace(decimal, "")
        offsets = [
            offset for offset in range(*match.span("digits")) if self.text[offset] not in ignored
        ]
        if self._code_points is None:
            return float("".join(self.text[offset] for offset in offsets).replace(",", "."))
        characters = self._code_points[:, offsets].astype(np.uint8, order="C")
        characters[characters == ord(",")] = ord(".")
        with np.errstate(over="ignore"):
            return characters.view(f"S{len(offsets)}")[:, 0].astype(np.float64)


def group_by_pattern(texts: Sequence[str], excluded: Container[str] = ()) -> list[PatternGroup]:
    """Group the cells that differ only in their digits, omitting those in `excluded`."""
    normalized = [unicodedata.normalize("NFKC", text) for text in texts]
    indices_by_pattern = collections.defaultdict(list)
    for index, text in enumerate(normalized):
        if text not in excluded:
            pattern = text.encode("utf-8", "surrogatepass").translate(_DIGITS_TO_ZERO)
            indices_by_pattern[pattern].append(index)
    groups = []
    for pattern, indices in indices_by_pattern.items():
        subsets = [indices]
        if pattern[-2:-1].isalpha():  # The last digit of `5 m2` belongs to the unit.
            subsets = _split_by_last_character(normalized, indices)
        for subset in subsets:
            if len(subset) >= _MIN_VECTORIZED_CELLS:
                groups.append(PatternGroup([normalized[index] for index in subset], subset))
            else:
                groups += [PatternGroup([normalized[index]], [index]) for index in subset]
    return groups


def _split_by_last_character(texts: Sequence[str], indices: list[int]) -> list[list[int]]:
    characters = sorted({texts[index][-1] for index in indices})
    return [[index for index in indices if texts[index][-1] == last] for last in characters]


def parse_group(group: PatternGroup, format_: ColumnFormat) -> ParsedGroup | None:
    """Parse a group as `format_.kind` in any unit, or return None if no pattern matches."""
    if format_.kind == DATE:
        return _parse_date(group, format_)
    point_match = _DECIMAL_POINT_PATTERN.fullmatch(group.text)
    comma_match = _DECIMAL_COMMA_PATTERN.fullmatch(group.text)
    if match := point_match or comma_match:
        point_value = comma_value = _compute_number(group, point_match, ".")
        if "." in group.text or "," in group.text:
            comma_value = _compute_number(group, comma_match, ",")
        prefix = match["word"] + units.PREFIX_WORD_END if match["word"] else match["currency"]
        return ParsedGroup((point_value, comma_value), (prefix or "") + (match["suffix"] or ""))
    if group.text.lower() in ("true", "false"):
        value = float(group.text.lower() == "true")
        return ParsedGroup((value, value), BOOLEAN_UNIT)
    return _parse_duration(group, format_.unit == MINUTES_SECONDS_UNIT)


def parse_cell(text: str, format_: ColumnFormat) -> tuple[float, float]:
    """Return a cell's value in each locale format, or NaN. Dates and durations are in seconds."""
    parsed = parse_group(_make_single_cell_group(text), format_)
    if parsed is None:
        return math.nan, math.nan
    if parsed.unit in ("", format_.unit) and not format_.has_magnitudes:
        return parsed.values
    factor = get_unit_factor(format_, parsed.unit)
    return scale_values(parsed.values[0], factor), scale_values(parsed.values[1], factor)


def get_unit_factor(format_: ColumnFormat, unit: str) -> float:
    """Return the factor from `unit` to a column's unit, or NaN if the column rejects `unit`."""
    return _get_unit_factor(unit, format_.unit, format_.has_magnitudes, format_.is_legacy)


@functools.lru_cache(1 << 10)
def _get_unit_factor(unit: str, column_unit: str, has_magnitudes: bool, is_legacy: bool) -> float:
    factor, unit = units.split_unit(unit, has_magnitudes)
    is_unitless_column = column_unit in ("", BOOLEAN_UNIT, HOURS_MINUTES_UNIT)
    if unit in ("", column_unit) or (is_unitless_column and units.is_optional_unit(unit)):
        return factor
    if is_legacy and not {unit, column_unit} <= {*units.DURATION_UNITS}:
        return math.nan
    return factor * units.get_conversion_factor(unit, column_unit)


def scale_values(values: Any, factor: float) -> Any:
    """Multiply by `factor`, so that `8.73M` equals `8730000` despite binary rounding."""
    if factor == 1:
        return values
    with np.errstate(over="ignore"):
        return np.rint(values * 1e9) * factor / 1e9


def is_missing_token(text: str) -> bool:
    """Return whether `text` denotes a missing value in a numeric or date column."""
    return text.strip().lower() in _MISSING_TOKENS


def is_typed_string(text: str) -> bool:
    """Return whether `text` has the syntax of a number, boolean, duration or date."""
    return _is_typed_pattern(mask_digits(text))


def mask_digits(text: str) -> str:
    """Replace each nonzero digit with 1. A column has few such patterns, so they cache well."""
    return text.translate(_NONZERO_DIGITS_TO_ONE)


@functools.lru_cache(1 << 12)
def _is_typed_pattern(pattern: str) -> bool:
    group = _make_single_cell_group(pattern)
    number_format = ColumnFormat(NUMBER, unit=HOURS_MINUTES_UNIT)
    parsed = parse_group(group, number_format)
    if parsed and get_unit_factor(number_format, parsed.unit) == 1:
        return True
    return parse_group(group, ColumnFormat(DATE)) is not None


def _make_single_cell_group(text: str) -> PatternGroup:
    return PatternGroup([unicodedata.normalize("NFKC", text.strip())])


def expand_two_digit_year(year: Any, century_start: int) -> Any:
    """Map a two-digit year into the 100-year window that begins at `century_start`."""
    return century_start + (year - century_start) % 100


def _compute_number(group: PatternGroup, match: re.Match[str] | None, decimal: str) -> Any:
    """Return the signed values. A thousands-separated number with a leading zero is NaN."""
    if match is None:
        return math.nan
    signs = match["sign"] + (match["inner_sign"] or "") + match["trailing_sign"]
    value = group.extract_floats(match, decimal) * (-1 if {*signs} & {*_NEGATIVE_SIGNS} else 1)
    if not match["leading_group"]:
        return value
    min_leading_group = 10 ** (len(match["leading_group"]) - 1)
    return _mask_invalid(value, group.extract_integers(match)["leading_group"] >= min_leading_group)


def _parse_duration(group: PatternGroup, prefer_minutes: bool) -> ParsedGroup | None:
    """Parse durations to seconds. With `prefer_minutes`, `18:30` is minutes and seconds."""
    minutes_match = _MINUTES_SECONDS_PATTERN.fullmatch(group.text)
    hours_match = _HOURS_MINUTES_PATTERN.fullmatch(group.text)
    two_field_match = (
        (minutes_match or hours_match) if prefer_minutes else (hours_match or minutes_match)
    )
    match = _FULL_DURATION_PATTERN.fullmatch(group.text) or two_field_match
    if match is None:
        return None
    fields = group.extract_integers(match)
    microseconds, is_valid = _compute_time_microseconds(match, fields)
    days = fields.get("days", 0) * (-1 if match.groupdict().get("days_sign") else 1)
    value = _mask_invalid((days * 86_400 * 10**6 + microseconds) / 1e6, is_valid)
    # A first field above 24 cannot be an hour of the day.
    is_minutes = match is minutes_match or (minutes_match and np.any(fields["hour"] > 24))
    return ParsedGroup((value, value), MINUTES_SECONDS_UNIT if is_minutes else HOURS_MINUTES_UNIT)


def _compute_time_microseconds(match: re.Match[str], fields: dict[str, Any]) -> tuple[Any, Any]:
    """Return a time of day or a duration in microseconds, and whether its fields are in range."""
    hour = fields.get("hour", 0)
    minute = fields.get("minute", 0)
    second = fields.get("second", 0)
    captures = match.groupdict()
    if meridiem := captures.get("meridiem"):
        hour = hour % 12 + (12 if meridiem in "Pp" else 0)
    fraction = fields.get("fraction", 0) * 10**6 // 10 ** len(captures.get("fraction") or "")
    is_valid = ((minute < 60) | ("hour" not in fields)) & (second <= 60)
    return ((hour * 60 + minute) * 60 + second) * 10**6 + fraction, is_valid


def _parse_date(group: PatternGroup, format_: ColumnFormat) -> ParsedGroup | None:
    for pattern in _UNAMBIGUOUS_DATE_PATTERNS:
        if match := pattern.fullmatch(group.text):
            return _compute_timestamps(group, match, format_)
    if not (match := _DAY_FIRST_PATTERN.fullmatch(group.text)):
        return None
    (day_first, _), *details = _compute_timestamps(group, match, format_)
    month_first = math.nan
    if match := _MONTH_FIRST_PATTERN.fullmatch(group.text):
        month_first = _compute_timestamps(group, match, format_).values[0]
    return ParsedGroup((day_first, month_first), *details)


def _compute_timestamps(
    group: PatternGroup, match: re.Match[str], format_: ColumnFormat
) -> ParsedGroup:
    """Return the seconds from 1970-01-01 00:00 to each cell's local time."""
    fields = group.extract_integers(match)
    captures = match.groupdict()
    year = fields["year"]
    two_digit_years: Any = ()
    if len(match["year"]) == 2:
        two_digit_years = year
        year = expand_two_digit_year(year, format_.century_start)
    if month_name := captures.get("month_name"):
        month = _MONTH_NAMES.index(month_name[:3].casefold()) + 1
    else:
        month = fields.get("month", 3 * fields.get("quarter", 0) - 2)
    day = fields.get("day", 1)
    epoch_days = _count_epoch_days(year, month) + day - 1

    microseconds, is_valid = _compute_time_microseconds(match, fields)
    is_valid &= (month >= 1) & (month <= 12)
    is_valid &= (day >= 1) & (epoch_days < _count_epoch_days(year, month + 1))
    # Without a day, only a plausible year distinguishes a month from a code such as 1234-05.
    is_valid &= year >= 1 if "day" in fields else (year >= 1700) & (year < 2300)
    if (compact_date := fields.get("compact_date")) is not None:
        is_valid &= (compact_date >= MIN_COMPACT_DATE) & (compact_date <= MAX_COMPACT_DATE)

    utc_offset = (fields.get("zone_hour", 0) * 60 + fields.get("zone_minute", 0)) * 60
    if captures.get("zone_sign") == "-":
        utc_offset = -utc_offset
    seconds = epoch_days * 86_400
    if format_.is_legacy:
        seconds, utc_offset = seconds - utc_offset, 0
    timestamps = _mask_invalid((seconds * 10**6 + microseconds) / 1e6, is_valid)
    return ParsedGroup((timestamps, timestamps), "", two_digit_years, utc_offset)


def _count_epoch_days(year: Any, month: Any) -> Any:
    """Count the days from 1970-01-01 to the first day of `month`."""
    # Start each year in March, so that the leap day is its last day.
    year = year + (month - 3) // 12
    month = (month - 3) % 12
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719_468


def _mask_invalid(value: Any, is_valid: Any) -> Any:
    if isinstance(is_valid, np.ndarray):
        return np.where(is_valid, value, np.nan)
    return value if is_valid else math.nan
