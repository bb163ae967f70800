"""Detect integer columns that are IDs, such as a store number, rather than quantities.

The mean target is a smooth function of a quantity, so a few bins of it explain nearly all the
variation between its values. Adjacent values of an ID differ as much as any two values do.
"""

from collections.abc import Mapping

import numpy as np

from gbdt_fast.dataset.column_profiler import MAX_CATEGORIES
from gbdt_fast.dataset.raw_column_selection import MIN_ID_CARDINALITY
from gbdt_fast.engine.arrays import Array
from gbdt_fast.feature_engineering.target_encoding import (
    RowGrouping,
    TargetGradients,
    estimate_group_effect,
)

MAX_SMOOTHING_BINS = 16
"""The maximum number of bins that model the smooth part of a column's effect."""
MIN_ROWS_PER_VALUE = 2.5
"""A column with fewer sampled rows per distinct value is not tested."""
MIN_Z_SCORE = 4.0
"""The z-score that the differences between values within the bins must exceed."""
MIN_WITHIN_BIN_FRACTIONS = (0.5,) * 3 + (0.85,) * 29
"""The fraction of the variation between values that must remain within the bins, for the outputs
in descending order of mean absolute gradient. Later outputs need more, because a rare class often
occupies a narrow interval of a quantity, which also causes variation within a bin."""

_MAX_SAMPLE_ROWS = 1 << 18
_MIN_VALUES_PER_BIN = 3


def find_id_columns(
    candidates: Mapping[int, Array], target_gradients: TargetGradients
) -> dict[int, int]:
    """Return the cardinality, by column index, of each candidate column that behaves as an ID."""
    odd_stride = (len(target_gradients.fold_ids) // _MAX_SAMPLE_ROWS + 1) | 1
    rows = slice(None, None, odd_stride)
    cardinalities = {}
    for index, values in candidates.items():
        distinct_values, value_indices, row_counts = np.unique(
            values[rows], return_inverse=True, return_counts=True
        )
        non_missing_values = distinct_values[~np.isnan(distinct_values)]
        cardinality = len(non_missing_values)
        max_cardinality = min(MAX_CATEGORIES, len(value_indices) / MIN_ROWS_PER_VALUE)
        if not MIN_ID_CARDINALITY <= cardinality <= max_cardinality:
            continue
        if (non_missing_values != non_missing_values.round()).any():
            continue
        value_bins = _assign_equal_frequency_bins(row_counts, cardinality)
        by_value = RowGrouping.from_group_indices(value_indices)
        by_bin = RowGrouping.from_group_indices(value_bins[value_indices])
        if _has_within_bin_effect(by_value, by_bin, target_gradients, rows):
            cardinalities[index] = cardinality
    return cardinalities


def _assign_equal_frequency_bins(row_counts: Array, cardinality: int) -> Array:
    """Return the bin of each sorted distinct value, given the number of rows that have it.

    A very frequent value gets a separate bin. So does NaN, which follows the `cardinality` others.
    """
    n_bins = min(MAX_SMOOTHING_BINS, cardinality // _MIN_VALUES_PER_BIN)
    middle_ranks = row_counts.cumsum() - row_counts // 2 - 1
    value_bins = middle_ranks * n_bins // row_counts.sum()
    value_bins[cardinality:] = n_bins
    return value_bins


def _has_within_bin_effect(
    by_value: RowGrouping, by_bin: RowGrouping, target_gradients: TargetGradients, rows: slice
) -> bool:
    """Return whether, for any output, the values still differ once the bin means are removed."""
    output_indices = np.argsort(-target_gradients.mean_abs_gradients, kind="stable")
    for output_index, min_fraction in zip(output_indices, MIN_WITHIN_BIN_FRACTIONS, strict=False):
        gradients = target_gradients.gradients[output_index, rows]
        hessians = target_gradients.hessians[output_index, rows]
        bin_means = by_bin.sum_by_group(gradients) / (by_bin.sum_by_group(hessians) + 1e-100)
        residual_gradients = gradients - hessians * bin_means[by_bin.group_indices]
        within_bin_effect = estimate_group_effect(by_value, residual_gradients, hessians)
        if within_bin_effect.z_score > MIN_Z_SCORE:
            total_effect = estimate_group_effect(by_value, gradients, hessians)
            if within_bin_effect.excess_gain > min_fraction * total_effect.excess_gain:
                return True
    return False
