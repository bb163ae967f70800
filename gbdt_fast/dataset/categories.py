"""Map values to category codes by value, never by the codes of a dataframe's categorical dtype."""

import collections
import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.cell_parsing import DATE, ColumnFormat, parse_cell
from gbdt_fast.io.column_names import normalize_text
from gbdt_fast.io.column_values import MAX_EXACT_INTEGER, DictionaryArray, to_canonical_string

UNSEEN = -1
"""The code of a value that matches no category."""

_NUMBER_PATTERN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ZERO_PADDED_PATTERN = re.compile(r"0[0-9]")
_ISO_DATE_PREFIX_PATTERN = re.compile(r"[0-9]{4}-[0-9]{2}")
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


def parse_numeric_category(text: str) -> float:
    """Parse `text` as a number or a boolean.

    Returns NaN for any other string, and for a magnitude at which float64 merges integers.
    """
    if _NUMBER_PATTERN.fullmatch(text):
        number = float(text)
    else:
        number = _BOOLEAN_VALUES.get(text.lower(), math.nan)
    return number if abs(number) < MAX_EXACT_INTEGER else math.nan


def make_natural_sort_key(text: str) -> tuple[float, str]:
    """Return a key that sorts numeric strings by value, followed by all other strings."""
    number = parse_numeric_category(text)
    return (math.inf if math.isnan(number) else number), text


class CategoryIndex:
    """A lookup table from values to category codes.

    An exact string match takes priority. Otherwise a value matches the category with the same
    normalized form (see `_normalize_category`), provided that only one category has that form.
    """

    def __init__(self, categories: Sequence[str]) -> None:
        self._code_by_string = {category: code for code, category in enumerate(categories)}

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether the categories are distinct numbers without leading zeros."""
        numbers = {
            parse_numeric_category(category)
            for category in self._code_by_string
            if not _ZERO_PADDED_PATTERN.match(category)
        }
        return len(numbers) == len(self._code_by_string) and not any(map(math.isnan, numbers))

    @functools.cached_property
    def has_verbatim_categories(self) -> bool:
        """Whether a category is blank or padded, which only those of an imported model can be."""
        return any(not text or text != text.strip() for text in self._code_by_string)

    @functools.cached_property
    def _code_by_normalized_form(self) -> dict[Hashable, int]:
        forms = list(map(_normalize_category, self._code_by_string))
        counts = collections.Counter(forms)
        return {
            form: code
            for form, code in zip(forms, self._code_by_string.values(), strict=True)
            if counts[form] == 1
        }

    def __contains__(self, text: object) -> bool:
        return text in self._code_by_string

    def get_code(self, value: Any) -> int:
        """Return the code of a non-missing `value`, or `UNSEEN`."""
        if isinstance(value, str) and value in self._code_by_string:
            return self._code_by_string[value]
        text = to_canonical_string(value)
        code = self._code_by_string.get(text)
        if code is None:
            return self._code_by_normalized_form.get(_normalize_category(text), UNSEEN)
        return code

    def build_code_table(self, values: DictionaryArray) -> Array:
        """Return the category code of each entry of `values.dictionary`."""
        return np.array([self.get_code(value) for value in values.dictionary], np.int64)


def _normalize_category(text: str) -> Hashable:
    """Return a key that ignores letter case, Unicode form, and number and date formatting."""
    normalized = normalize_text(text)
    if normalized[:1].isalpha() and normalized not in _BOOLEAN_VALUES:
        return normalized
    number = parse_numeric_category(normalized)
    if not math.isnan(number):
        # A float32 0.1 becomes 0.10000000149011612 when it is cast to float64.
        is_float32 = not number.is_integer() and float(np.float32(number)) == number
        return float(str(np.float32(number))) if is_float32 else number
    if _ISO_DATE_PREFIX_PATTERN.match(text):
        # As a category, a zoned time is identified by its instant in UTC.
        seconds = parse_cell(text, ColumnFormat(DATE, is_legacy=True))[0]
        if not math.isnan(seconds):
            return DATE, seconds
    return normalized
