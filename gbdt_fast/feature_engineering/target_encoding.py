"""Fit target encodings and count encodings for high-cardinality categorical columns.

A category's target encoding is a Newton step from the base score, shrunk toward 0, so one formula
covers every loss, weight and offset. To prevent target leakage, a training row is encoded from the
other folds or, if the data has a `time` column, from the earlier time periods.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.column import CATEGORY
from gbdt_fast.dataset.derived_features import DerivedFeature
from gbdt_fast.dataset.row_keys import KeyGroups
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.feature_engineering.category_statistic import (
    COUNT_ENCODING,
    TARGET_ENCODING,
    CategoryStatistic,
    compute_category_keys,
    compute_codes,
)
from gbdt_fast.objectives.metadata import Metadata

N_FOLDS = 5
MAX_PERIODS = 32
DECAY_FACTORS = (1.0, 0.9, 0.7, 0.4)
"""Candidates for the per-period decay of past rows' weights. The best at forecasting is used."""
MAX_ENCODED_OUTPUTS = 8
"""The maximum number of outputs that get a target encoding of one column or column pair."""
MIN_Z_SCORE = 2.5
"""An output gets a target encoding only if `GroupEffect.z_score` exceeds this."""

# Bounds on `GroupEffect.smoothing`, in rows of average hessian.
_MIN_SMOOTHING = 0.5
_MAX_SMOOTHING = 100.0


class TargetGradients(NamedTuple):
    """The loss derivatives at the base score, and the folds or periods for out-of-fold fitting."""

    gradients: Array
    """Shape (n_outputs, n_rows), scaled so that each output's mean absolute value is 1."""
    hessians: Array
    """Shaped and scaled like `gradients`."""
    mean_abs_gradients: Array
    """Each output's mean absolute gradient before scaling."""
    deduplication_weights: Array | None
    """The result of `compute_deduplication_weights`."""
    fold_ids: Array
    period_rows: list[Array]
    """The row indices of each time period, earliest first. Empty without a `time` column."""

    def compute_gain(
        self, output_index: int, values: Array, rows: Array | slice = slice(None)
    ) -> float:
        """Return twice the loss reduction of a nonnegative Newton step along a feature's `values`.

        `values` has one element for each of `rows`.
        """
        negative_slope = -(values * self.gradients[output_index, rows]).sum()
        curvature = (values**2 * self.hessians[output_index, rows]).sum()
        return float(max(negative_slope, 0) ** 2 / (curvature or 1))


class RowGrouping(NamedTuple):
    """Rows grouped by the category of one column, or by the category pair of two columns."""

    sources: tuple[int, ...]
    keys: Array
    """The value for `CategoryStatistic.keys`."""
    group_indices: Array
    """Each row's index in `CategoryStatistic.table`."""
    n_groups: int

    @classmethod
    def from_group_indices(cls, group_indices: Array) -> RowGrouping:
        """Group rows by nonnegative integers that are not tied to a source column."""
        return cls((), group_indices[:0], group_indices, group_indices.max() + 1)

    def sum_by_group(self, values: Array | None, rows: Array | slice = slice(None)) -> Array:
        """Sum `values[rows]` in each group, or count the `rows` if `values` is None."""
        weights = None if values is None else values[rows]
        return np.bincount(self.group_indices[rows], weights, self.n_groups)


class FittedFeature(NamedTuple):
    """A derived feature, and its leakage-free values for the training rows."""

    derived: DerivedFeature
    training_values: Array


class GroupEffect(NamedTuple):
    """How much the mean gradient differs between groups, beyond sampling noise."""

    excess_gain: float
    """The gain from a separate Newton step per group, minus the gain expected from noise."""
    z_score: float
    """`excess_gain` divided by its standard deviation if the groups have no effect."""
    smoothing: float
    """The hessian to add to each group, which shrinks its encoding toward 0."""


def compute_deduplication_weights(metadata: Metadata) -> Array | None:
    """Return 1 for each row's first occurrence and 0 for its copies, or None without duplicates."""
    return metadata.get_cached(_mark_first_occurrences)


def _mark_first_occurrences(metadata: Metadata) -> Array | None:
    copy_ids = metadata.auxiliary_columns.get("exact_duplicates")
    if copy_ids is None:
        return None
    first_rows = KeyGroups.from_hashes(copy_ids).first_rows
    return np.bincount(first_rows, minlength=len(copy_ids)).astype(float)


def compute_target_gradients(task: Task, metadata: Metadata) -> TargetGradients:
    """Compute the derivatives at the base score, and assign the rows to folds and time periods."""
    weighted_metadata = task.with_training_weights(metadata)
    base_score = task.loss.compute_base_score(weighted_metadata)
    gradients, hessians = task.loss.compute_gradients_at_constant(
        weighted_metadata, base_score, task.n_threads
    )
    deduplication_weights = compute_deduplication_weights(metadata)
    if deduplication_weights is not None:
        gradients = gradients * deduplication_weights
        hessians = hessians * deduplication_weights

    # Center the gradients, so that a category is compared with the other rows of its time period,
    # and with the rows that remain after deduplication.
    times = metadata.auxiliary_columns.get("time")
    period_rows = [] if times is None else split_into_periods(times)
    for rows in period_rows:
        _center_gradients(gradients, hessians, rows)
    if not period_rows and deduplication_weights is not None:
        _center_gradients(gradients, hessians, np.arange(metadata.n_rows))

    mean_abs_gradients = np.abs(gradients).mean(axis=1)
    for derivatives in (*gradients, *hessians):
        derivatives /= np.abs(derivatives).mean() or 1.0
    fold_ids = _assign_folds(metadata, task.settings.random_state)
    return TargetGradients(
        gradients, hessians, mean_abs_gradients, deduplication_weights, fold_ids, period_rows
    )


def _center_gradients(gradients: Array, hessians: Array, rows: Array) -> None:
    """Subtract a multiple of the hessians in place, so that the gradients of `rows` sum to 0."""
    sum_gradients = gradients[:, rows].sum(axis=1, keepdims=True)
    sum_hessians = hessians[:, rows].sum(axis=1, keepdims=True)
    gradients[:, rows] -= hessians[:, rows] * sum_gradients / (sum_hessians + 1e-100)


def _assign_folds(metadata: Metadata, random_state: int) -> Array:
    """Return a random fold ID for each row. Rows with the same group ID get the same fold."""
    group_ids = np.arange(metadata.n_rows) if metadata.group_ids is None else metadata.group_ids
    rng = create_rng(random_state, "folds")
    return rng.integers(N_FOLDS, size=group_ids.max() + 1)[group_ids]


def split_into_periods(times: Array, max_periods: int = MAX_PERIODS) -> list[Array]:
    """Return the row indices of consecutive periods of about equal size. Ties stay together."""
    order = np.argsort(times, kind="stable")
    sorted_times = times[order]
    start_times = sorted_times[np.arange(max_periods) * len(times) // max_periods]
    return np.split(order, np.unique(sorted_times.searchsorted(start_times))[1:])


def group_rows(
    schema: Schema, sources: tuple[int, ...], values: Mapping[int, Array]
) -> RowGrouping:
    """Group rows by the categories of the columns `sources`. `values` is keyed by column index."""
    columns = schema.get_columns(sources)
    codes = [
        compute_codes(column, values[source])
        for column, source in zip(columns, sources, strict=True)
    ]
    row_keys = compute_category_keys(columns, codes)
    if [column.kind for column in columns] == [CATEGORY]:
        return RowGrouping(sources, np.empty(0, np.int64), row_keys, columns[0].n_codes + 1)
    keys, group_indices = np.unique(row_keys, return_inverse=True)
    return RowGrouping(sources, keys, group_indices, len(keys) + 1)


def fit_category_statistics(
    grouping: RowGrouping, target_gradients: TargetGradients
) -> list[FittedFeature]:
    """Fit a target encoding for each output with a significant group effect, and a count encoding.

    A column pair with no significant effect gets no features.
    """
    derivatives = zip(target_gradients.gradients, target_gradients.hessians, strict=True)
    z_scores = np.array(
        [
            estimate_group_effect(grouping, gradients, hessians).z_score
            for gradients, hessians in derivatives
        ]
    )
    top_outputs = np.argsort(-z_scores, kind="stable")[:MAX_ENCODED_OUTPUTS]
    output_indices = sorted(top_outputs[z_scores[top_outputs] > MIN_Z_SCORE].tolist())
    if not output_indices and len(grouping.sources) > 1:
        return []
    features = [fit_target_encoding(index, grouping, target_gradients) for index in output_indices]
    return [*features, fit_count_encoding(grouping, target_gradients)]


def fit_target_encoding(
    output_index: int, grouping: RowGrouping, target_gradients: TargetGradients
) -> FittedFeature:
    """Fit one output's lookup table for new rows, and encode the training rows without leakage."""
    residuals = -target_gradients.gradients[output_index]
    hessians = target_gradients.hessians[output_index]
    smoothing = estimate_group_effect(grouping, residuals, hessians).smoothing
    if period_rows := target_gradients.period_rows:
        candidates = (
            _encode_from_past(grouping, period_rows, residuals, hessians, smoothing, decay)
            for decay in DECAY_FACTORS
        )
        encoding = max(
            candidates, key=lambda candidate: candidate.compute_gain(residuals, hessians)
        )
    else:
        fold_ids = target_gradients.fold_ids
        encoding = _encode_out_of_fold(grouping, fold_ids, residuals, hessians, smoothing)
    return _create_fitted_feature(TARGET_ENCODING, output_index, grouping, encoding)


class _Encoding(NamedTuple):
    """A lookup table for new rows, and the value of each training row."""

    table: Array
    training_values: Array

    def compute_gain(self, residuals: Array, hessians: Array) -> float:
        """Return twice the loss reduction from adding `training_values` to the raw scores."""
        values = self.training_values
        return float((values * (2 * residuals - values * hessians)).sum())


def _encode_out_of_fold(
    grouping: RowGrouping, fold_ids: Array, residuals: Array, hessians: Array, smoothing: float
) -> _Encoding:
    """Encode each row from the rows of the other folds."""
    by_fold_and_group = grouping._replace(
        group_indices=fold_ids * grouping.n_groups + grouping.group_indices,
        n_groups=N_FOLDS * grouping.n_groups,
    )
    fold_residuals = by_fold_and_group.sum_by_group(residuals).reshape(N_FOLDS, -1)
    fold_hessians = by_fold_and_group.sum_by_group(hessians).reshape(N_FOLDS, -1)
    sum_residuals, sum_hessians = fold_residuals.sum(axis=0), fold_hessians.sum(axis=0)
    fold_tables = (sum_residuals - fold_residuals) / (sum_hessians - fold_hessians + smoothing)
    return _Encoding(
        table=sum_residuals / (sum_hessians + smoothing),
        training_values=fold_tables.astype(np.float32).ravel()[by_fold_and_group.group_indices],
    )


def _encode_from_past(
    grouping: RowGrouping,
    period_rows: list[Array],
    residuals: Array,
    hessians: Array,
    smoothing: float,
    decay: float,
) -> _Encoding:
    """Encode each row from the earlier periods, whose sums are multiplied by `decay` per period."""
    sum_residuals, sum_hessians = np.zeros(grouping.n_groups), np.zeros(grouping.n_groups)
    values = np.empty(len(residuals))
    for rows in period_rows:
        groups = grouping.group_indices[rows]
        values[rows] = sum_residuals[groups] / (sum_hessians[groups] + smoothing)
        sum_residuals = decay * sum_residuals + grouping.sum_by_group(residuals, rows)
        sum_hessians = decay * sum_hessians + grouping.sum_by_group(hessians, rows)
    return _Encoding(sum_residuals / (sum_hessians + smoothing), values)


def fit_count_encoding(grouping: RowGrouping, target_gradients: TargetGradients) -> FittedFeature:
    """Count each group's deduplicated rows, with a minimum of 1.

    With a `time` column, a training row instead gets its group's frequency in the earlier periods,
    multiplied by the total row count.
    """
    table = np.maximum(grouping.sum_by_group(target_gradients.deduplication_weights), 1)
    values = table[grouping.group_indices].astype(np.float32)
    past_counts = np.zeros(grouping.n_groups)
    for rows in target_gradients.period_rows:
        counts = past_counts[grouping.group_indices[rows]]
        values[rows] = np.maximum(counts * len(values) / (past_counts.sum() or 1), 1)
        past_counts += grouping.sum_by_group(None, rows)
    return _create_fitted_feature(COUNT_ENCODING, 0, grouping, _Encoding(table, values))


def _create_fitted_feature(
    kind: str, output_index: int, grouping: RowGrouping, encoding: _Encoding
) -> FittedFeature:
    table = encoding.table.astype(np.float32)
    statistic = CategoryStatistic(kind, grouping.sources, output_index, grouping.keys, table)
    return FittedFeature(statistic, encoding.training_values.astype(np.float32, copy=False))


def estimate_group_effect(grouping: RowGrouping, gradients: Array, hessians: Array) -> GroupEffect:
    """Estimate how much the groups differ in one output, by the method of moments.

    The expected product of the gradients of two different rows in one group is the between-group
    variance, which is 0 if the groups have no effect. The optimal smoothing is the noise variance
    divided by the between-group variance.
    """
    squares = gradients * gradients
    sum_hessians = grouping.sum_by_group(hessians) + 1e-100
    sum_squares = grouping.sum_by_group(squares)
    pair_products = grouping.sum_by_group(gradients) ** 2 - sum_squares
    excess_gain = (pair_products / sum_hessians).sum()
    squared_pair_products = np.maximum(sum_squares**2 - grouping.sum_by_group(squares * squares), 0)
    null_std = np.sqrt(2 * (squared_pair_products / sum_hessians**2).sum())
    if excess_gain <= 0 or null_std == 0:
        return GroupEffect(0.0, 0.0, _MAX_SMOOTHING)
    pair_weight = (sum_hessians - grouping.sum_by_group(hessians * hessians) / sum_hessians).sum()
    total_variance = squares.sum() / sum_hessians.sum()
    smoothing = total_variance * pair_weight / excess_gain - 1
    return GroupEffect(
        excess_gain=excess_gain,
        z_score=excess_gain / null_std,
        smoothing=float(np.clip(smoothing, _MIN_SMOOTHING, _MAX_SMOOTHING)),
    )
