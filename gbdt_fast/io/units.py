"""The text around a number's digits: currencies, magnitudes and units of measure.

A *unit* is that text, joined: `$k` for `$12k`, and ` years` for `27 years`.
"""

import functools
import math
import re
import unicodedata

BOOLEAN_UNIT = "true/false"
HOURS_MINUTES_UNIT = "h:m"
MINUTES_SECONDS_UNIT = "m:s"
DURATION_UNITS = (HOURS_MINUTES_UNIT, MINUTES_SECONDS_UNIT)
"""The two interpretations of a two-field duration such as `18:30`."""

PREFIX_WORD_END = "\N{NO-BREAK SPACE}"
"""It follows a word that preceded the digits: a currency (`kr 5`) or a label (`No. 5`)."""

_SECONDS_PER_UNIT = {"day": 86_400, "days": 86_400, HOURS_MINUTES_UNIT: 1}
"""pandas writes a column of whole-day timedeltas as `3 days`."""

_MAGNITUDES = {
    1e3: "k|K|千|(?i:thousand|tsd|тыс)",
    1e4: "万|萬|만",
    1e5: "(?i:lakhs?)",
    1e6: "m|M|MM|(?i:millions?|mn|mln|mio|млн)",
    1e7: "Cr|(?i:crores?)",
    1e8: "亿|億|억",
    1e9: "b|B|(?i:billions?|bn|mrd|млрд)",
    1e12: "T|(?i:trillions?)",
}
_AMBIGUOUS_MAGNITUDE_PATTERN = re.compile(" ?[mbBT]| [KM]")
"""Without a currency, these may be metres, bytes, kelvins or part of a code."""


def _list_characters(*categories: str) -> str:
    """List the characters of Unicode `categories`, up to the end of the Currency Symbols block."""
    return "".join(c for c in map(chr, range(0x20D0)) if unicodedata.category(c) in categories)


_LETTER = rf"(?:[^\W\d_]|[{_list_characters('Mn', 'Mc')}])"
_MAGNITUDE = "|".join(_MAGNITUDES.values())
CURRENCY = rf"(?:[A-Z]{{1,2}} ?)?[{_list_characters('Sc')}]|USD|EUR|GBP|CHF|JPY|CNY|Rs|元"
# Without a separator, a word before digits is a code (ID123), unless they have decimals (RM12.50).
PREFIX_WORD = rf"{_LETTER}{{1,3}}(?:/|\.{_LETTER})?(?=\.? )|{_LETTER}{{2,3}}(?=\.|[0-9]+[.,])"
# A single letter directly after digits is usually part of a code (12A).
_NAME = rf"{_LETTER}{{2,10}}|(?<=[ °/]){_LETTER}(?:\.{_LETTER})?|[ghlLmsVW]|[^\W\d_a-zA-Z]"
_MEASURE = rf"{CURRENCY}|%|[°/]?(?:{_NAME})(?:/{_LETTER}{{1,5}})?[23]?"
_MAGNITUDE_END = rf"(?:\.? |(?={CURRENCY}))"
SUFFIX = rf" ?(?:(?:(?:{_MAGNITUDE}){_MAGNITUDE_END})?(?:{_MEASURE})|{_MAGNITUDE})"

_OPTIONAL_UNIT_PATTERN = re.compile(rf"{CURRENCY}|%|{BOOLEAN_UNIT}")
# A singular and its plural share a stem, and differ in a short lowercase ending. The
# endings of ordinals are also one unit.
_ENDING = r"[^\W\d_A-Z]{0,2}"
_INFLECTION_PATTERN = re.compile(
    rf"({_LETTER}{{3,}}){_ENDING} \1{_ENDING}|(\w\w)s? \2s?|(?:(?:st|nd|rd|th)\b ?){{2}}"
)
_MAGNITUDE_UNIT_PATTERN = re.compile(
    rf"({CURRENCY}|.+{PREFIX_WORD_END})? ?({_MAGNITUDE})(?:{_MAGNITUDE_END}(.+))?"
)


def is_optional_unit(unit: str) -> bool:
    """Return whether exporters may add or omit `unit`: a currency, a percent sign or a boolean."""
    return bool(_OPTIONAL_UNIT_PATTERN.fullmatch(unit))


@functools.lru_cache(1 << 10)
def split_unit(unit: str, has_magnitudes: bool) -> tuple[float, str]:
    """Return the factor of any magnitude in `unit`, and the *base unit*: the rest, unspaced."""
    factor = 1.0
    if has_magnitudes and (match := _MAGNITUDE_UNIT_PATTERN.fullmatch(unit)):
        prefix, name, suffix = match.groups("")
        factor = next(factor for factor, names in _MAGNITUDES.items() if re.fullmatch(names, name))
        unit = prefix + suffix
    return factor, "".join(unit.split())


def is_ambiguous_magnitude(unit: str) -> bool:
    """Return whether `unit` is a magnitude only in a column that also has other magnitudes."""
    return bool(_AMBIGUOUS_MAGNITUDE_PATTERN.fullmatch(unit))


def get_conversion_factor(source: str, destination: str) -> float:
    """Return the factor from one base unit to another, or NaN if they are incompatible."""
    if source == destination or {source, destination} <= {*DURATION_UNITS}:
        return 1.0
    if {source, destination} <= _SECONDS_PER_UNIT.keys():
        return _SECONDS_PER_UNIT[source] / _SECONDS_PER_UNIT[destination]
    return 1.0 if _INFLECTION_PATTERN.fullmatch(f"{source} {destination}") else math.nan
