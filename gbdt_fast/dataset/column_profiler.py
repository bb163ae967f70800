"""Learn the categories and bin edges of a schema's features, and detect unusable columns."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np

from gbdt_fast.dataset.categories import CategoryIndex, make_natural_sort_key
from gbdt_fast.dataset.category_counter import (
    CategoryCounter,
    is_free_text_candidate,
    select_label_counts,
)
from gbdt_fast.dataset.column import CATEGORY, NON_MISSING_CATEGORY, UNUSED_METADATA_COPY, Column
from gbdt_fast.dataset.leak_detection import UNUSED_ROW_NUMBER, LeakDetector
from gbdt_fast.dataset.rare_values import (
    MIN_STORED_ROWS,
    are_numeric_codes,
    estimate_unseen_rows,
    pool_rare_sentinels,
    select_categories,
)
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.tokenization import is_free_text, sample_distinct_strings
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import Matrix, get_shape, is_sparse
from gbdt_fast.engine.binning.value_summary import (
    BinningResult,
    ValueSummary,
    compute_sparse_binning,
)
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_list
from gbdt_fast.io.column_values import (
    Batch,
    take_values,
    to_canonical_string,
    to_dictionary_array,
)
from gbdt_fast.io.table import make_unparsed_key

MAX_CATEGORIES = 1 << 17
"""A column keeps at most this many categories, the most frequent. The rest count as unseen."""

# Values of `Column.unused_reason`, as stored in model files. `describe_unused_reason` gives the
# text to display.
UNUSED_CONSTANT = "constant"
UNUSED_EMPTY = "empty"
UNUSED_ID = "an id: nearly every row has a value of its own"
UNUSED_INDEX = "an index"

_UNUSED_REASON_DESCRIPTIONS = {
    UNUSED_CONSTANT: "constant",
    UNUSED_EMPTY: "empty",
    UNUSED_ID: "an identifier with nearly all values unique",
    UNUSED_ROW_NUMBER: "a row number",
    UNUSED_INDEX: "an index",
}

_MIN_ID_ROWS = 20
"""With fewer rows, unique values are too weak a sign of an identifier."""
_MIN_ID_DISTINCT_FRACTION = 0.99
"""A string column is an identifier if this fraction of its non-missing values are distinct."""


class _ColumnValueSummary(ValueSummary):
    """Gives a missing fraction of 0 only if no row is missing, which `on_unknown` relies on."""

    def compute_binning(self, max_bins: int) -> BinningResult:
        binning = super().compute_binning(max_bins)
        if self._distinct is None:  # The sample holds every row.
            return binning
        lower_bounds = self._distinct.has_missing / self._n_rows
        return binning._replace(missing_fractions=binning.missing_fractions.clip(lower_bounds))


class ColumnProfiler:
    """Accumulates the statistics from which a schema and its bin edges are learned.

    The profilers of a table's partitions can be merged in any order, with the same result as one
    profiler of the whole table.

    Args:
        schema: The schema by which the batches are encoded.
        is_new_schema: Whether the columns have only their names, kinds and formats so far.
            Otherwise the schema is left as it is, and only the bin edges are learned.
        n_threads: The number of threads to use.
        first_row: The number of the first row. Rows are sampled by a hash of their numbers.
        ordered_columns: The columns whose categories must be in order, for a monotone constraint.
        leak_detector: The detector to merge with the profiler. The caller adds the rows to it.
        text_overrides: Whether a column is free text, for the columns where it is not inferred.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        is_new_schema: bool,
        n_threads: int,
        first_row: int,
        ordered_columns: Collection[str],
        leak_detector: LeakDetector,
        text_overrides: Mapping[str, bool],
    ) -> None:
        self._schema = schema
        self._is_new_schema = is_new_schema
        self._n_threads = n_threads
        self._ordered_columns = ordered_columns
        self._text_overrides = text_overrides
        self._value_summary = _ColumnValueSummary(
            np.arange(schema.n_features), n_threads, first_row
        )
        self._sparse_matrix = None
        self._n_rows = 0
        self._category_counters: dict[int, CategoryCounter] = collections.defaultdict(
            CategoryCounter
        )
        self._sentinel_counters: dict[int, CategoryCounter] = collections.defaultdict(
            CategoryCounter
        )
        self.leak_detector = leak_detector

    def add_batch(self, features: Matrix, batch: Batch, rows: Array | slice) -> None:
        """Accumulate the encoded `features` of the selected `rows` of `batch`."""
        n_rows = get_shape(features)[0]
        self._n_rows += n_rows
        if is_sparse(features):
            self._sparse_matrix = features
            return
        if not n_rows:
            return
        self._value_summary.add_batch(features)
        if not self._is_new_schema:
            return
        for index, column in enumerate(self._schema.columns):
            if column.kind == CATEGORY and not column.unused_reason:
                values = to_dictionary_array(take_values(batch[column.name], rows))
                self._category_counters[index].add_batch(values)
            elif column.format and (unparsed := batch.get(make_unparsed_key(column.name))):
                self._sentinel_counters[index].add_batch(unparsed.take(rows))

    def merge(self, other: Self) -> None:
        """Add the statistics of another partition of the table."""
        if unshared_names := set(self._schema.names) ^ set(other._schema.names):
            raise InputError(f"only some of the partitions have the column {min(unshared_names)!r}")
        if self._schema.names != other._schema.names:
            raise InputError("the partitions do not all have their columns in the same order")
        self._value_summary.merge(other._value_summary)
        self._n_rows += other._n_rows
        self.leak_detector.merge(other.leak_detector)
        for index, counter in other._category_counters.items():
            self._category_counters[index].merge(counter)
        for index, counter in other._sentinel_counters.items():
            self._sentinel_counters[index].merge(counter)

    def build_schema(self, max_bins: int) -> tuple[Schema, BinningResult]:
        """Return the complete schema, and the bin edges of its non-categorical features."""
        if self._sparse_matrix is None:
            binning = self._value_summary.compute_binning(max_bins)
        else:
            binning = compute_sparse_binning(self._sparse_matrix, max_bins, self._n_threads)
        if not self._is_new_schema:
            return self._schema, binning
        # Modify the columns in place: nothing else refers to them yet, and copying a million
        # columns would take seconds.
        columns = self._schema.columns
        _update_numeric_columns(columns, binning)
        self.leak_detector.exclude_leaks(self._schema)
        for index, counter in self._category_counters.items():
            if not columns[index].unused_reason:
                self._update_string_column(columns[index], counter)
        sentinel_counts = {
            index: counter.count_categories() for index, counter in self._sentinel_counters.items()
        }
        # This returns a copy, without the properties that were cached from the incomplete columns.
        return pool_rare_sentinels(self._schema, sentinel_counts, binning.edges), binning

    def _update_string_column(self, column: Column, counter: CategoryCounter) -> None:
        """Classify `column` as unused, an identifier, free text or categorical, in place."""
        n_non_missing = counter.n_non_missing
        has_missing = n_non_missing < self._n_rows
        column.missing_fraction = 1 - n_non_missing / self._n_rows
        column.category_type = counter.category_type
        is_id = n_non_missing >= _MIN_ID_ROWS and counter.has_distinct_values(
            _MIN_ID_DISTINCT_FRACTION * n_non_missing
        )
        counts = collections.Counter[str]() if is_id else counter.count_categories()
        if not is_id and len(counts) + has_missing < 2:
            column.unused_reason = UNUSED_CONSTANT if counts else UNUSED_EMPTY
            return
        if self._is_text_column(column.name, counter, counts, is_id):
            column.is_text = True
            counts = select_label_counts(counts)
        self._set_categories(column, counter, counts)
        if column.categories:
            if len(column.categories) == 1 and not (
                has_missing or column.unseen_fraction or column.is_text
            ):
                column.unused_reason = UNUSED_CONSTANT  # All its spellings are one category.
        elif column.is_text or has_missing:
            column.is_id = True
            column.categories = (NON_MISSING_CATEGORY,)
        else:
            column.unused_reason = UNUSED_ID

    def _is_text_column(
        self, name: str, counter: CategoryCounter, counts: collections.Counter[str], is_id: bool
    ) -> bool:
        if name in self._ordered_columns:
            return False
        if name in self._text_overrides:
            return self._text_overrides[name]
        if is_id:
            return is_free_text(counter.sample_strings())
        if not is_free_text_candidate(counts):
            return False
        return is_free_text(sample_distinct_strings(counts))

    def _set_categories(
        self, column: Column, counter: CategoryCounter, counts: collections.Counter[str]
    ) -> None:
        """Set the categories of `column`: in rank order if it is ordered, else by frequency."""
        column.is_ordered = column.name in self._ordered_columns
        is_numeric = not counter.category_type and are_numeric_codes(counts)
        min_rows = 1 if is_numeric else MIN_STORED_ROWS
        max_categories = len(counts) if column.is_ordered else MAX_CATEGORIES
        row_counts, column.variant_spellings = select_categories(
            counts, max_categories, min_rows, merge_variants=not column.is_ordered
        )
        if not row_counts:
            return
        column.categories = tuple(row_counts)
        if column.is_ordered:
            column.categories = _order_categories(column.name, row_counts, counter, is_numeric)
        n_unseen = estimate_unseen_rows(row_counts, counter.n_non_missing, min_rows)
        column.unseen_fraction = n_unseen / self._n_rows


def _update_numeric_columns(columns: Sequence[Column], binning: BinningResult) -> None:
    """Set the missing fractions of number and date columns, and flag the unsplittable ones."""
    # `binning` also covers the derived features, which follow the columns.
    for column, missing_fraction, is_splittable in zip(
        columns, binning.missing_fractions.tolist(), binning.is_splittable.tolist(), strict=False
    ):
        if column.kind != CATEGORY and not column.unused_reason:
            column.missing_fraction = missing_fraction
            if not is_splittable:
                column.unused_reason = UNUSED_EMPTY if missing_fraction == 1 else UNUSED_CONSTANT


def _order_categories(
    column_name: str, categories: Collection[str], counter: CategoryCounter, keep_unused: bool
) -> tuple[str, ...]:
    """Return `categories` in the order of the column's dtype, or else in numeric order."""
    if counter.declared_order is not None:
        declared = dict.fromkeys(map(to_canonical_string, counter.declared_order))
        return tuple(text for text in declared if keep_unused or text in categories)
    sorted_categories = sorted(categories, key=make_natural_sort_key)
    if not CategoryIndex(sorted_categories).is_numeric:
        raise InputError(
            f"`monotone_constraints`: the categories of {column_name!r} have no order; "
            "convert the column to an ordered categorical dtype"
        )
    return tuple(sorted_categories)


def describe_unused_reason(unused_reason: str) -> str:
    """Return the text to display for a value of `Column.unused_reason`."""
    return _UNUSED_REASON_DESCRIPTIONS.get(unused_reason, unused_reason)


def describe_unused_columns(schema: Schema) -> list[str]:
    """Return warnings about the columns that are unused, or used only as missingness indicators."""
    warnings = []
    constant_names = []
    for column in schema.columns:
        if column.unused_reason in (UNUSED_ROW_NUMBER, UNUSED_INDEX):
            warnings.append(
                f"column {column.name!r} is excluded as "
                f"{describe_unused_reason(column.unused_reason)}; list it in `features` or `time` "
                "to keep it, or in `drop` to silence this warning"
            )
        elif column.unused_reason == UNUSED_ID or (column.is_id and not column.is_text):
            treatment = "used only as a missing-value indicator" if column.is_id else "excluded"
            warnings.append(
                f"column {column.name!r} is {treatment}, because nearly all its values are "
                f"unique or in fewer than {MIN_STORED_ROWS} rows; list it in `numeric_features` to "
                "parse it as numbers, in `text_features` to use it as free text, or in `drop` to "
                "silence this warning"
            )
        elif column.unused_reason not in ("", UNUSED_METADATA_COPY) and schema.has_names:
            constant_names.append(column.name)
    if constant_names:
        warnings.append(
            "constant or empty columns are excluded (list them in `drop` to silence this "
            f"warning): {format_list(constant_names)}"
        )
    return warnings
