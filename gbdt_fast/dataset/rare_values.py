"""Decide which strings of the training rows a model may store.

A string that fewer than `MIN_STORED_ROWS` rows hold may identify a person. Such strings are pooled
rather than hashed, because the hash of a name or an email address can be confirmed by guessing.
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.categories import UNSEEN, CategoryIndex, make_natural_sort_key
from gbdt_fast.dataset.column import MAX_LOW_CARDINALITY
from gbdt_fast.dataset.derived_features import SentinelIndicator
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.cell_parsing import TEXT
from gbdt_fast.io.column_names import normalize_text

MIN_STORED_ROWS = 3
"""A model stores a string only if at least this many training rows hold it."""

_MAX_CODE_LENGTH = 6
"""A longer number may be a telephone, account or identity number, so it is treated as a string."""

_WORD_PATTERN = re.compile(r"\b[^\W\d_]{3,}\b")
_STRING_LITERAL_PATTERN = re.compile(r"""(?<![\w=])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)""")
"""Matches the `repr` of a string, unless it is the value in `setting='value'`."""
_REDACTED = "<redacted>"


class CategorySelection(NamedTuple):
    """The strings of a categorical column that a model stores."""

    row_counts: dict[str, int]
    """The number of rows that match each category, in descending order."""
    variant_spellings: tuple[str, ...]
    """The frequent spellings that match a category, such as `PARIS` for `Paris`."""


def are_numeric_codes(strings: Collection[str]) -> bool:
    """Return whether `strings` are all short numbers, which a numeric column would store too."""
    return (
        all(len(text) <= _MAX_CODE_LENGTH for text in strings)
        and CategoryIndex(list(strings)).is_numeric
    )


def select_categories(
    counts: Mapping[str, int],
    max_categories: int,
    min_rows: int = MIN_STORED_ROWS,
    merge_variants: bool = True,
) -> CategorySelection:
    """Select the categories among the strings whose row count in `counts` is at least `min_rows`.

    Every other string is matched as it is at prediction, by `CategoryIndex`.
    """
    frequent = [text for text, count in counts.items() if count >= min_rows]
    frequent.sort(key=make_natural_sort_key)
    frequent.sort(key=counts.__getitem__, reverse=True)
    variants = _find_variant_spellings(frequent) if merge_variants else set()
    categories = [text for text in frequent if text not in variants][:max_categories]
    index = CategoryIndex(categories)
    row_counts = {text: counts[text] for text in categories}
    for text, count in counts.items():
        if text not in row_counts and (code := index.get_code(text)) != UNSEEN:
            row_counts[categories[code]] += count
    return CategorySelection(
        dict(sorted(row_counts.items(), key=lambda item: -item[1])),
        tuple(sorted(text for text in variants if index.get_code(text) != UNSEEN)),
    )


def _find_variant_spellings(strings: Iterable[str]) -> set[str]:
    """Return the `strings` that differ from an earlier one only in case, width or spacing.

    Case is significant in codes, such as `mW` and `MW` or the genotypes `AaBb` and `AAbb`. So the
    strings must contain a word, and at most one may have an irregular case, as `McLean` has.
    """
    spellings_by_form = collections.defaultdict(list)
    for text in strings:
        spellings_by_form[normalize_text(text)].append(text)
    return {
        text
        for form, spellings in spellings_by_form.items()
        if len(spellings) > 1
        and _WORD_PATTERN.search(form)
        and sum(map(_has_irregular_case, spellings)) <= 1
        for text in spellings[1:]
    }


def _has_irregular_case(text: str) -> bool:
    return text not in (text.lower(), text.upper(), text.title(), text.capitalize())


def estimate_unseen_rows(row_counts: Mapping[str, int], n_non_missing: int, min_rows: int) -> int:
    """Estimate how many of `n_non_missing` new rows match none of the categories in `row_counts`.

    Left out of training, a row would match nothing if it is pooled, or if its category has exactly
    `min_rows` rows (Good, 1953).
    """
    n_pooled = n_non_missing - sum(row_counts.values())
    n_marginal = sum(count for count in row_counts.values() if count == min_rows)
    if min_rows == 1:
        return n_pooled + n_marginal if len(row_counts) > MAX_LOW_CARDINALITY else 0
    # A design with exactly `min_rows` rows per category is no evidence of further categories.
    return n_pooled + min(n_marginal, 2 * n_pooled)


def pool_rare_sentinels(
    schema: Schema, counts_by_column: Mapping[int, Mapping[str, int]], bin_edges: list[Array]
) -> Schema:
    """Return `schema` without its rare sentinel values, which then share one indicator value.

    `counts_by_column` has the row count of each unparsed string, by column index. The columns and
    `bin_edges` are modified in place.
    """
    derived_features = list(schema.derived_features)
    for index, column in enumerate(schema.columns):
        if not (column.format and column.format.sentinels):
            continue
        counts = counts_by_column.get(index, {})
        stored = tuple(
            text for text in column.format.sentinels if counts.get(text, 0) >= MIN_STORED_ROWS
        )
        column.format = column.format._replace(sentinels=stored)
        if feature := schema.sentinel_features.get(index):
            has_pool = len(counts) > len(stored) or not stored
            indicator = SentinelIndicator.from_column_index(index, has_pool)
            derived_features[feature - len(schema.columns)] = indicator
            bin_edges[feature] = np.arange(0.5, len(stored) + has_pool)
    # A row with a sentinel in a numeric metadata column is dropped, so no training row holds one.
    metadata_formats = {
        key: format_ if format_.kind == TEXT else format_._replace(sentinels=())
        for key, format_ in schema.metadata_formats.items()
    }
    return dataclasses.replace(
        schema, derived_features=tuple(derived_features), metadata_formats=metadata_formats
    )


def redact_warnings(
    messages: Sequence[str], schema: Schema, class_labels: Iterable[object]
) -> tuple[str, ...]:
    """Replace each quoted string in `messages` that the model does not store anyway."""
    if not messages:
        return ()
    stored = {*schema.table_column_names, *map(str, class_labels)}
    for column in schema.columns:
        stored.update(column.categories, column.format.sentinels if column.format else ())
    literals = set(map(repr, stored))
    return tuple(
        _STRING_LITERAL_PATTERN.sub(
            lambda match: match[0] if match[0] in literals else _REDACTED, message
        )
        for message in messages
    )
