"""Find the feature columns that leak the target, by their values alone.

A copy of a metadata column is excluded. So is a counter, unless the target depends on it without
being sorted by it. Any other column that predicts the target almost perfectly is only reported,
because it may be legitimate.
"""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from gbdt_fast.dataset.column import NUMBER, UNUSED_METADATA_COPY, Column
from gbdt_fast.dataset.counters import (
    MIN_ROWS,
    CounterRelation,
    classify_counter,
    compute_standard_ranks,
    count_expected_changes,
)
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.row_sample import RowSample, RowSampler
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.errors import TaggedMessage, WarningKind
from gbdt_fast.formatting import format_list

UNUSED_ROW_NUMBER = "a row number"
"""A value of `Column.unused_reason`, as stored in model files."""

_MIN_COPY_NATS = 12.0
"""Equal columns are copies if a shuffled column would match with a lower log probability."""
_SCREENING_ROWS = 256
"""Every column is first tested on this many rows, and only a few then on the whole sample."""
_MIN_EXPECTED_CHANGES = 30
"""A target that varies less, as with a very rare class, is predicted perfectly by chance."""
_MAX_RANK_ERROR = 0.01
"""The unexplained fraction of the variance of the target's ranks that counts as almost perfect."""
_MAX_LABEL_ERROR = 0.04
"""The same for the error rate, relative to that of random guesses."""
_SCREENING_TOLERANCE = 8


@dataclasses.dataclass
class LeakReport:
    """The findings of a `LeakDetector`, other than the excluded columns."""

    copy_names: dict[tuple[str, int], str] = dataclasses.field(default_factory=dict)
    """The excluded column that equals a metadata column, keyed as `RowSample.metadata` is."""
    warnings: list[str] = dataclasses.field(default_factory=list)

    def add_warning(self, text: str, kind: WarningKind = WarningKind.LEAKAGE) -> None:
        """Append `text` to `warnings`."""
        self.warnings.append(TaggedMessage.from_text(text, kind))

    def annotate_dataset(self, dataset: Dataset) -> Dataset:
        """Add the warnings, and name each metadata array after the column that equals it."""
        metadata_columns = {
            argument: [
                name or self.copy_names.get((argument, index)) for index, name in enumerate(names)
            ]
            for argument, names in dataset.metadata_columns.items()
        }
        warnings = (*dataset.warnings, *self.warnings)
        return dataclasses.replace(dataset, metadata_columns=metadata_columns, warnings=warnings)


class LeakDetector(RowSampler):
    """Samples the rows of a table, and then tests its columns.

    Args:
        schema: The schema, whose columns need only their names and kinds.
        first_row: The number of the first row.
        required_columns: The columns that the user declared to be features. They are only compared
            with the target, and only if they have names.
        target_names: The names of the target series. Excluding such a column raises no warning.
    """

    def __init__(
        self,
        schema: Schema,
        first_row: int,
        required_columns: Collection[str],
        target_names: Collection[str | None],
    ) -> None:
        super().__init__(schema.columns, first_row)
        self._required_columns = required_columns
        self._target_names = target_names
        self.report = LeakReport()

    def exclude_leaks(self, schema: Schema) -> None:
        """Set `unused_reason` in the leaking columns of `schema`, and fill in `report`."""
        sample = self.build_sample()
        is_constant = _find_equal_values(sample.features, sample.features[:, :1]).all(axis=1)
        # The columns that remain to be tested, by their index in `sample.features`.
        columns = {
            position: column
            for position in np.flatnonzero(~is_constant).tolist()
            if not (column := schema.columns[sample.column_indices[position]]).unused_reason
        }
        # A model of a single column hides nothing, and would have no feature without it.
        is_testable = len(sample.row_numbers) >= MIN_ROWS and len(columns) > 1
        if is_testable:
            self._exclude_copies(sample, columns, schema.has_names)
        columns = {
            position: column
            for position, column in columns.items()
            if column.name not in self._required_columns
        }
        if 0 in columns and _is_unnamed_index(schema, columns[0], sample.features[0]):
            columns.pop(0).unused_reason = UNUSED_ROW_NUMBER
        if is_testable:
            sample = _drop_duplicate_rows(sample)
            self._exclude_counters(sample, columns)
            self._report_predictors(sample, columns)

    def _exclude_copies(
        self, sample: RowSample, columns: dict[int, Column], has_names: bool
    ) -> None:
        """Exclude the copies of metadata columns, and remove them from `columns`.

        A list of names in `features` easily includes the target by mistake. Indices into a matrix
        are taken as intended.
        """
        descriptions = []
        for key, values in sample.metadata.items():
            argument = key[0]
            for position in filter(columns.__contains__, _find_copies(sample.features, values)):
                column = columns[position]
                if column.name in self._required_columns and not (
                    argument == "target" and has_names
                ):
                    continue
                del columns[position]
                if argument == "time":  # A time column is a feature too.
                    continue
                column.unused_reason = UNUSED_METADATA_COPY
                self.report.copy_names.setdefault(key, column.name)
                if argument != "target" or column.name not in self._target_names:
                    descriptions.append(f"column {column.name!r} equals `{argument}`")
        if descriptions:
            self.report.add_warning(
                f"{', '.join(descriptions)}; such a column is not a feature. Pass its name instead "
                "of its values, or list it in `drop`, to silence this warning. Unless it equals "
                "the target, listing it in `features` keeps it",
                WarningKind.EXCLUDED_COLUMNS,
            )

    def _exclude_counters(self, sample: RowSample, columns: dict[int, Column]) -> None:
        """Exclude or report the counters, and remove them from `columns`."""
        head = sample.features[:, :_SCREENING_ROWS]
        dependent_names = []
        for position in np.flatnonzero(~(np.floor(head) < head).any(axis=1)).tolist():
            if position not in columns or columns[position].kind != NUMBER:
                continue
            relation = classify_counter(
                sample.features[position], sample.row_numbers, sample.targets, sample.features
            )
            if relation is CounterRelation.DEPENDENT:
                dependent_names.append(columns.pop(position).name)
            elif relation is not None:
                columns.pop(position).unused_reason = UNUSED_ROW_NUMBER
        if dependent_names:
            self.report.add_warning(
                "possible target leakage: the target depends on a counter that is kept as a "
                f"feature: {format_list(dependent_names)}; list it in `time` if it orders the rows "
                "in time, in `drop` if it is an ID, or in `features` to silence this warning"
            )

    def _report_predictors(self, sample: RowSample, columns: dict[int, Column]) -> None:
        positions = {
            position
            for target in sample.targets
            for position in _find_predictors(sample.features, np.array(list(columns), int), target)
        }
        if names := [columns[position].name for position in sorted(positions)]:
            subject = "column" if len(names) == 1 else "each of the columns"
            self.report.add_warning(
                f"possible target leakage: {subject} {format_list(names)} alone predicts the "
                "target almost perfectly; list it in `drop` if it is unknown at prediction time, "
                "or in `features` to silence this warning"
            )


def _is_unnamed_index(schema: Schema, column: Column, values: Array) -> bool:
    """Return whether `column` is the index that pandas or R writes first in a CSV, without a name.

    The reader, or pandas, generates a name for an empty header cell.
    """
    first_name, *next_names = schema.table_column_names[:2]
    return (
        schema.has_names
        and column.kind == NUMBER
        and column.name == first_name
        and first_name in ("column_1", "Unnamed: 0")
        and next_names != ["column_2"]
        and bool((values == values.round()).all())
    )


def _find_copies(features: Array, values: Array) -> Iterator[int]:
    """Yield the indices of the `features` that equal `values`, unless chance can explain that."""
    head = slice(_SCREENING_ROWS)
    is_candidate = _find_equal_values(features[:, head], values[head]).all(axis=1)
    for position in np.flatnonzero(is_candidate).tolist():
        if _find_equal_values(features[position], values).all():
            counts = np.unique(values, return_counts=True)[1]
            if -(counts * np.log(counts / len(values))).sum() >= _MIN_COPY_NATS:
                yield position


def _find_equal_values(first: Array, second: Array) -> Array:
    """Compare elementwise. NaN equals NaN, and a value equals its float32 rounding."""
    with np.errstate(over="ignore", under="ignore"):
        is_rounded = (first.astype(np.float32) == second) | (first == second.astype(np.float32))
    return np.asarray((first == second) | is_rounded | (np.isnan(first) & np.isnan(second)))


def _drop_duplicate_rows(sample: RowSample) -> RowSample:
    """Keep one of each set of equal rows, because a duplicate predicts its original perfectly.

    The sample is unchanged unless two columns each identify most distinct rows. Otherwise rows may
    be equal by chance, and without them a column of repeated values would resemble a counter.
    """
    words = np.vstack([sample.features, *sample.targets]).view(np.uint64)
    multipliers = create_rng(0, "row hashes").integers(1 << 63, size=len(words), dtype=np.uint64)
    hashes = (multipliers | 1) @ (words ^ (words >> 32))
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
        return sample
    rows = np.sort(np.unique(hashes, return_index=True)[1])
    head = np.sort(sample.features[:, rows[:_SCREENING_ROWS]], axis=1)
    if ((head[:, 1:] > head[:, :-1]).mean(axis=1) > 0.5).sum() < 2 or len(rows) < MIN_ROWS:
        return sample
    return sample._replace(
        row_numbers=sample.row_numbers[rows],
        features=sample.features.take(rows, axis=1),
        metadata={key: values[rows] for key, values in sample.metadata.items()},
    )


def _find_predictors(features: Array, positions: Array, target: Array) -> Array:
    """Return those of `positions` whose feature alone predicts `target` almost perfectly."""
    rows = np.flatnonzero(~np.isnan(target))
    expected_changes = count_expected_changes(target[rows]) if len(rows) else 0
    if expected_changes < _MIN_EXPECTED_CHANGES:
        return positions[:0]
    # With imbalanced classes, screen on as many rows as have the variation of a balanced sample.
    head = rows[: int(_SCREENING_ROWS * len(rows) / expected_changes)]
    for subset, tolerance in ((head, _SCREENING_TOLERANCE), (rows, 1)):
        if len(positions):
            errors = _compute_neighbor_errors(features[np.ix_(positions, subset)], target[subset])
            positions = positions[errors <= tolerance]
    return positions


def _compute_neighbor_errors(features: Array, target: Array) -> Array:
    """Predict each target from the next row in each feature's order. An error of 1 is the limit."""
    ranks = compute_standard_ranks(target)
    steps = np.diff(ranks[np.argsort(features, axis=1, kind="stable")], axis=1)
    rank_errors = np.square(steps).mean(axis=1) / 2
    label_errors = (steps != 0).sum(axis=1) / (count_expected_changes(target) or 1)
    return np.asarray(np.minimum(rank_errors / _MAX_RANK_ERROR, label_errors / _MAX_LABEL_ERROR))
