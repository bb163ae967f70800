"""Detect and report unseen categories, unseen IDs and unexpected missing values in new data.

With `on_unknown="error"`, a cell that training never had is rejected whatever the other rows are.
A warning instead needs more such cells than training predicts.
"""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import Matrix, get_dense_column
from gbdt_fast.errors import InputError, WarningKind, emit_data_warnings
from gbdt_fast.formatting import find_closest_match, format_count
from gbdt_fast.io.column_values import to_canonical_string

_EMPTY_COLUMN_SIGNIFICANCE = 1e-6
"""An all-missing column is reported only if its probability under the training missing rate is
below this. A service sees many small batches, and should reject none of them by chance."""
_UNSEEN_RATE_SIGNIFICANCE = 0.01
"""Unseen values raise a warning if their count is this improbable at twice the expected rate."""
_MAX_TRACKED_CATEGORIES = 2000
"""Bounds the unseen categories counted per column, and the known ones searched for a suggestion."""
_MAX_DISPLAYED_CHARACTERS = 60


class SchemaViolationCollector:
    """Collects violations batch by batch, so that they are reported once for the whole input."""

    def __init__(self, schema: Schema, on_unknown: str) -> None:
        self._schema = schema
        self._on_unknown = on_unknown
        self._n_rows = 0
        self._unseen_counts: dict[int, collections.Counter[str]] = {}
        self._missing_counts: dict[int, int] = {}
        """The NaN count of each column that `_record_missing_values` tracks."""
        self._unseen_nan_counts: dict[int, int] = {}
        """The number of cells that are encoded as NaN because they are unseen, not missing."""

    def record_unseen(self, index: int, value: Any, n_rows: int) -> None:
        """Record that `n_rows` rows of column `index` hold the unseen category `value`."""
        column = self._schema.columns[index]
        if column.is_missing(value):
            return
        if math.isnan(column.get_unseen_code(value)):
            self._unseen_nan_counts[index] = self._unseen_nan_counts.get(index, 0) + n_rows
        if not column.is_text:  # Unseen values are expected in text columns.
            self._add_unseen_rows(index, value, n_rows)

    def count_unseen_rows(self, index: int) -> int:
        """Return the number of rows with an unseen category or ID in column `index`."""
        return self._unseen_counts[index].total() if index in self._unseen_counts else 0

    def record_batch(self, columns: Sequence[Array] | Array) -> None:
        """Record the missing values and unseen IDs among a batch's encoded `columns`."""
        if not len(columns[0]):
            return
        self._record_missing_values(columns)
        self._n_rows += len(columns[0])
        for index in self._schema.known_ids:
            self._record_unseen_ids(index, columns[index])

    def record_sparse_batch(self, matrix: Matrix) -> None:
        """Do what `record_batch` does, for a CSR matrix."""
        self._n_rows += matrix.shape[0]
        if self._on_unknown != "ignore":
            indices, counts = np.unique(matrix.indices[np.isnan(matrix.data)], return_counts=True)
            for index, count in zip(indices.tolist(), counts, strict=True):
                self._missing_counts[index] = self._missing_counts.get(index, 0) + int(count)
        for index in self._schema.known_ids:
            self._record_unseen_ids(index, get_dense_column(matrix, index))

    def report_violations(self, parser_warnings: Sequence[str] = ()) -> None:
        """Report the violations and `parser_warnings`: as warnings, as an error, or not at all."""
        if self._on_unknown == "ignore":
            return
        if not (self._unseen_counts or self._missing_counts or parser_warnings):
            return
        is_strict = self._on_unknown == "error"
        messages = WarningKind.CELL_PARSING.tag_messages(parser_warnings)
        messages += WarningKind.UNSEEN_CATEGORIES.tag_messages(
            self._describe_unseen_values(index)
            for index in self._unseen_counts
            if is_strict or not self._is_unseen_rate_expected(index)
        )
        messages += WarningKind.MISSING_VALUES.tag_messages(
            self._describe_missing_values(index)
            for index in self._missing_counts
            if self._has_unexpected_missing_values(index)
        )
        if messages and is_strict:
            raise InputError("; ".join(messages))
        emit_data_warnings(messages)

    def _add_unseen_rows(self, index: int, value: Any, n_rows: int) -> None:
        counts = self._unseen_counts.setdefault(index, collections.Counter())
        # Beyond the limit, add to the first category so that the total stays exact.
        is_tracked = len(counts) < _MAX_TRACKED_CATEGORIES
        counts[to_canonical_string(value) if is_tracked else next(iter(counts))] += n_rows

    def _record_unseen_ids(self, index: int, values: Array) -> None:
        unseen_ids = self._schema.known_ids[index].select_unseen(values)
        if len(unseen_ids):  # One ID is enough as the message's example.
            self._add_unseen_rows(index, unseen_ids[0], len(unseen_ids))

    def _record_missing_values(self, columns: Sequence[Array] | Array) -> None:
        """Count NaN in every column for an error, and otherwise only in those that may be empty."""
        indices: Sequence[int]
        if self._on_unknown == "error":
            if isinstance(columns, np.ndarray):
                indices = np.flatnonzero(np.isnan(columns).any(axis=1)).tolist()
            else:
                indices = range(len(columns))
        elif self._n_rows:
            indices = [i for i, count in self._missing_counts.items() if count == self._n_rows]
        else:
            first_row = (
                columns[:, 0]
                if isinstance(columns, np.ndarray)
                else [column[0] for column in columns]
            )
            indices = np.flatnonzero(np.isnan(first_row)).tolist()
        for index in indices:
            if count := int(np.count_nonzero(np.isnan(columns[index]))):
                self._missing_counts[index] = self._missing_counts.get(index, 0) + count

    def _is_unseen_rate_expected(self, index: int) -> bool:
        """Test the unseen count against twice training's estimate, by a Poisson Chernoff bound."""
        fraction = (
            self._schema.known_ids.get(index) or self._schema.columns[index]
        ).unseen_fraction
        mean = 2 * fraction * self._n_rows
        count = self.count_unseen_rows(index)
        if count <= mean or not mean:
            return count <= mean
        log_probability = count - mean + count * math.log(mean / count)
        return log_probability > math.log(_UNSEEN_RATE_SIGNIFICANCE)

    def _count_missing_rows(self, index: int) -> int:
        return self._missing_counts[index] - self._unseen_nan_counts.get(index, 0)

    def _has_unexpected_missing_values(self, index: int) -> bool:
        """Return whether the missing values of column `index` are improbable given training."""
        column = self._schema.columns[index]
        n_missing = self._count_missing_rows(index)
        if not n_missing or column.unused_reason or not self._schema.has_training_statistics:
            return False
        if self._on_unknown == "error" and not column.missing_fraction:
            return True
        if n_missing < max(2, self._n_rows):  # One missing cell is not an empty column.
            return False
        # Multiplying by the column count is a Bonferroni correction.
        probability = column.missing_fraction**self._n_rows * len(self._schema.columns)
        return probability < _EMPTY_COLUMN_SIGNIFICANCE

    def _describe_missing_values(self, index: int) -> str:
        column = self._schema.columns[index]
        n_missing = self._count_missing_rows(index)
        quantifier = "all " if 1 < n_missing == self._n_rows else ""
        return (
            f"column {column.name!r} is missing in {quantifier}{format_count(n_missing, 'row')} "
            f"({n_missing / self._n_rows:.0%}), compared with {column.missing_fraction:.0%} in "
            "training"
        )

    def _describe_unseen_values(self, index: int) -> str:
        column = self._schema.columns[index]
        counts = self._unseen_counts[index]
        example = counts.most_common(1)[0][0]
        subject = "categories rare or unseen" if column.unseen_fraction else "categories unseen"
        treatment = "rare categories" if column.has_pooled_code else "missing"
        if index in self._schema.known_ids:
            subject, treatment = "IDs unseen", "rare categories"
        return (
            f"column {column.name!r} has {subject} in training in "
            f"{format_count(counts.total(), 'row')} ({counts.total() / self._n_rows:.1%}), such as "
            f"{example[:_MAX_DISPLAYED_CHARACTERS]!r}{_format_hint(example, column.categories)}; "
            f"they are treated as {treatment}"
        )


def _format_hint(text: str, categories: Sequence[str]) -> str:
    """Name the category that `text` may misspell. One with other digits is a different code."""
    digits = re.findall(r"\d", text)
    candidates = [
        category
        for category in categories[:_MAX_TRACKED_CATEGORIES]
        if re.findall(r"\d", category) == digits
    ]
    closest = find_closest_match(text, candidates)
    return f" (the closest known category is {closest!r})" if closest is not None else ""
