"""Count the values of a string column, and tell categories from free text and identifiers."""

import collections
import itertools
import pickle
from collections.abc import Iterator
from numbers import Number
from typing import Any, Self

import numpy as np

from gbdt_fast.dataset.column import MAX_LOW_CARDINALITY
from gbdt_fast.dataset.rare_values import MIN_STORED_ROWS
from gbdt_fast.dataset.tokenization import sample_distinct_strings
from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.column_values import DictionaryArray, to_canonical_string

# A value of a free-text column is stored as a category only if it is frequent and short.
_MAX_LABEL_WORDS = 6
_MAX_LABEL_BYTES = 60

_RARE_CATEGORY_ROWS = 10
"""A category with fewer rows than this is rare."""
_MIN_RARE_ROW_FRACTION = 0.05
"""A column of labels is also tokenized if at least this fraction of its rows have a rare category.
Frequent categories can be learned without tokens."""


class CategoryCounter:
    """Mergeable value counts of one string column.

    Each batch's dictionary is kept pickled, because the values of an identifier column never need
    to be counted by string.
    """

    def __init__(self) -> None:
        self._batches: list[tuple[bytes, Array]] = []
        """The pickled dictionary of each batch, and the row count of each of its entries."""
        self.declared_order: list[Any] | None = None
        """The categories of an ordered categorical dtype, if the column has one."""
        self.category_type = ""
        """See `Column.category_type`."""

    @property
    def n_non_missing(self) -> int:
        return sum(int(counts.sum()) for _, counts in self._batches)

    def add_batch(self, values: DictionaryArray) -> None:
        """Count the values of one batch."""
        counts = values.count_values().astype(np.min_scalar_type(len(values.codes)))
        dictionary = values.dictionary
        self._batches.append((pickle.dumps(dictionary), counts))
        if values.is_ordered:
            self.declared_order = dictionary
        if values.has_categorical_dtype and not all(isinstance(x, Number) for x in dictionary):
            is_canonical = all(value == to_canonical_string(value) for value in dictionary)
            self.category_type = "text" if is_canonical else "other"

    def merge(self, other: Self) -> None:
        """Add the counts of another partition of the column."""
        self._batches = self._batches + other._batches
        self.declared_order = self.declared_order or other.declared_order
        self.category_type = self.category_type or other.category_type

    def count_categories(self) -> collections.Counter[str]:
        """Return the row count of each canonical string."""
        totals: collections.Counter[str] = collections.Counter()
        for dictionary, counts in self._iter_batches():
            for value, count in zip(dictionary, counts.tolist(), strict=True):
                if count:
                    totals[to_canonical_string(value)] += count
        return totals

    def sample_strings(self) -> list[str]:
        """Return a sample of the distinct strings that does not depend on the batch boundaries."""
        samples = (
            sample_distinct_strings(itertools.compress(dictionary, counts))
            for dictionary, counts in self._iter_batches()
        )
        return sample_distinct_strings(itertools.chain.from_iterable(samples))

    def has_distinct_values(self, min_count: float) -> bool:
        """Return whether there are at least `min_count` distinct values, compared by hash."""
        if sum(np.count_nonzero(counts) for _, counts in self._batches) < min_count:
            return False
        hashes = [
            np.fromiter(map(hash, pickle.loads(pickled)), np.int64)[counts > 0]
            for pickled, counts in self._batches
        ]
        n_distinct = np.count_nonzero(np.diff(np.sort(np.concatenate(hashes)))) + 1
        return bool(n_distinct >= min_count)

    def _iter_batches(self) -> Iterator[tuple[list[Any], Array]]:
        for pickled, counts in self._batches:
            yield pickle.loads(pickled), counts


def select_label_counts(counts: collections.Counter[str]) -> collections.Counter[str]:
    """Return the counts of the short, frequent strings, or none unless they cover most rows."""
    label_counts = collections.Counter(
        {text: n for text, n in counts.items() if n >= MIN_STORED_ROWS and _is_short(text)}
    )
    return label_counts if 2 * label_counts.total() > counts.total() else collections.Counter()


def is_free_text_candidate(counts: collections.Counter[str]) -> bool:
    """Return False if the value `counts` already show that a column is an ordinary categorical.

    That is the case if it has few categories or few rare ones, unless its values are mostly long
    strings.
    """
    if len(counts) <= MAX_LOW_CARDINALITY:
        n_long_singletons = sum(n == 1 and not _is_short(text) for text, n in counts.items())
        return 2 * n_long_singletons > counts.total()
    if not select_label_counts(counts):
        return True
    n_rare_rows = sum(count for count in counts.values() if count < _RARE_CATEGORY_ROWS)
    return n_rare_rows >= _MIN_RARE_ROW_FRACTION * counts.total()


def _is_short(text: str) -> bool:
    return (
        len(text.split()) <= _MAX_LABEL_WORDS
        and len(text.encode(errors="replace")) <= _MAX_LABEL_BYTES
    )
