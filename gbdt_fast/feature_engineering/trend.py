"""A linear trend in time, which lets a model extrapolate. Trees alone forecast a constant.

The line is approximated by a step function and stored as ordinary trees, so prediction,
explanation and export need no special case for it.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.column import DATE
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import NODE_DTYPE, Forest, aggregate_leaf_statistics
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.feature_engineering.target_encoding import split_into_periods
from gbdt_fast.objectives.links import IDENTITY

# The step function has `N_TREES` complete trees per output. Half of its steps cover the training
# time span, and half cover an equal span after it. Beyond that it is constant.
N_TREES = 4
TREE_DEPTH = 8
_SPLITS_PER_TREE = (1 << TREE_DEPTH) - 1

_MAX_PERIODS = 16
"""The number of equal-sized periods that are compared when there is no yearly seasonality."""
_MIN_PERIOD_PAIRS = 3
_MIN_CONSISTENT_FRACTION = 0.75
"""The fraction of the pairwise slopes that must have the median's sign for `is_consistent`."""
_SECONDS_PER_YEAR = 365.2425 * 86_400
_SEASONS_PER_YEAR = 12
# A date column whose span is between these bounds is compared year over year, month by month.
_MIN_SEASONAL_YEARS = 1.3
_MAX_SEASONAL_YEARS = 50
_TAIL_QUANTILE = 0.02
_OUTLIER_MARGIN = 0.25
"""An outlier lies beyond a tail quantile by over this fraction of the interquantile range."""


class Trend(NamedTuple):
    """A fitted linear trend."""

    column: int
    """The index of the time column."""
    forest: Forest
    """The step function. It splits on feature 0, which stands for `column`."""
    is_consistent: bool
    """Whether most pairs of periods agree on the sign of the slope, for at least one output."""
    max_time: float
    """The latest training time that is not an outlier."""
    excludes_time_feature: bool = False
    """If True, boosted trees cannot split on `column` and mistake past seasons for level shifts."""

    def clip_time_outliers(self, dataset: Dataset) -> Dataset:
        """Clip the training times to `max_time`.

        Otherwise trees would fit the large residual of a mistyped date and apply it to forecasts.
        """
        times = np.minimum(dataset.raw_columns[self.column], np.float64(self.max_time))
        return dataclasses.replace(dataset, raw_columns={**dataset.raw_columns, self.column: times})

    def add_initial_scores(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the trend's raw scores as its `initial_scores`."""
        raw_scores = Scorer(self.forest).predict_raw([dataset.raw_columns[self.column]], 1)
        dataset = dataset.with_metadata(initial_scores=raw_scores.T)
        return dataset.without_feature(self.column) if self.excludes_time_feature else dataset


def find_time_column(dataset: Dataset, column_indices: Sequence[int]) -> int | None:
    """Return the element of `column_indices` that holds the metadata column `time`, or None.

    If `time` names columns, this is the first of them. If it is an array, this is the first column
    that orders the rows in the same way, including ties.
    """
    if "time" not in dataset.metadata_columns:
        return None
    if name := dataset.metadata_columns["time"][0]:
        names = dataset.schema.names
        return next((index for index in column_indices if names[index] == name), None)
    time_ranks = dataset.metadata.auxiliary_columns["time"]
    order = np.argsort(time_ranks)
    sorted_ranks = time_ranks[order]
    is_time_increase = sorted_ranks[1:] > sorted_ranks[:-1]
    for index in column_indices:
        values = dataset.raw_columns[index][order]
        is_sorted = (values[1:] >= values[:-1]).all()
        if is_sorted and ((values[1:] > values[:-1]) == is_time_increase).all():
            return index
    return None


def fit_trend(dataset: Dataset, task: Task, column_index: int) -> Trend | None:
    """Fit a line to the base scores of the time periods with the Theil-Sen estimator.

    Returns None if the time span is 0 or not finite, or if too few periods can be compared.
    """
    times = _clip_outliers(dataset.raw_columns[column_index])
    metadata = task.with_training_weights(dataset.metadata)
    time_span = np.ptp(times)
    if not 0 < time_span < np.inf:
        return None
    elapsed_times = times - times.min()
    is_date = dataset.schema.columns[column_index].kind == DATE
    period_rows, seasons = _split_into_seasonal_periods(elapsed_times, is_date)
    earlier, later = np.nonzero(np.triu(seasons == seasons[:, None], 1))
    if len(earlier) < _MIN_PERIOD_PAIRS:
        return None

    period_times = np.array([elapsed_times[rows].mean() for rows in period_rows])[:, None]
    period_scores = np.array(
        [copy.copy(task.loss).compute_base_score(metadata.take(rows)) for rows in period_rows]
    )
    score_changes = period_scores[later] - period_scores[earlier]
    pair_slopes = score_changes / (period_times[later] - period_times[earlier])
    slopes = np.median(pair_slopes, axis=0)
    intercepts = np.median(period_scores - slopes * period_times, axis=0)
    consistent_fractions = (pair_slopes * np.sign(slopes) > 0).mean(axis=0)
    is_consistent = bool((consistent_fractions >= _MIN_CONSISTENT_FRACTION).any())

    step_times = np.linspace(0, 2 * time_span, N_TREES * _SPLITS_PER_TREE + 1)
    step_values = intercepts + slopes * step_times[:, None]
    if task.loss.link == IDENTITY and metadata.offset is None and np.nanmin(metadata.target) >= 0:
        step_values = np.maximum(step_values, 0)  # Do not extrapolate a nonnegative target below 0.
    thresholds = times.min() + (step_times[1:] + step_times[:-1]) / 2
    hessian_scale = task.loss.compute_hessian_scale(metadata)
    forest = _build_step_forest(thresholds, step_values, times, metadata.row_weights, hessian_scale)
    return Trend(column_index, forest, is_consistent, times.max())


def _clip_outliers(times: Array) -> Array:
    """Clip `times` to the range of its values that are not outliers, as float64."""
    low, high = np.quantile(times, [_TAIL_QUANTILE, 1 - _TAIL_QUANTILE], method="nearest").tolist()
    margin = _OUTLIER_MARGIN * (high - low)
    inliers = times[(low - margin <= times) & (times <= high + margin)]
    return np.asarray(times.clip(inliers.min(initial=low), inliers.max(initial=high)), np.float64)


def _split_into_seasonal_periods(elapsed_times: Array, is_date: bool) -> tuple[list[Array], Array]:
    """Return each period's row indices and season. Slopes compare periods of the same season."""
    n_years = elapsed_times.max() / _SECONDS_PER_YEAR
    if not (is_date and _MIN_SEASONAL_YEARS < n_years < _MAX_SEASONAL_YEARS):
        period_rows = split_into_periods(elapsed_times, _MAX_PERIODS)
        return period_rows, np.zeros(len(period_rows))
    period_ids = (elapsed_times * _SEASONS_PER_YEAR // _SECONDS_PER_YEAR).astype(np.int64)
    order = np.argsort(period_ids, kind="stable")
    distinct_ids, starts = np.unique(period_ids[order], return_index=True)
    return np.split(order, starts[1:]), distinct_ids % _SEASONS_PER_YEAR


def _build_step_forest(
    thresholds: Array, step_values: Array, times: Array, weights: Array, hessian_scale: float
) -> Forest:
    """Return trees that sum to a step function. Each covers one interval of one output.

    `step_values` has shape (len(thresholds) + 1, n_outputs). The training `times`, `weights` and
    `hessian_scale` determine the counts, weights and gains of the nodes.
    """
    # `heap_order[node]` is the sorted position of a node's threshold in a complete binary tree.
    strides = [1 << (TREE_DEPTH - depth) for depth in range(TREE_DEPTH)]
    heap_order = np.concatenate(
        [np.arange(stride // 2 - 1, _SPLITS_PER_TREE, stride) for stride in strides]
    )
    trees, tree_thresholds = [], []
    for start in range(0, len(thresholds), _SPLITS_PER_TREE):
        sorted_thresholds = thresholds[start : start + _SPLITS_PER_TREE]
        node_thresholds = sorted_thresholds[heap_order]
        # A missing time follows the path of the latest training row.
        is_missing_right = node_thresholds < times.max()
        row_leaves = sorted_thresholds.searchsorted(times)
        for values in step_values[start : start + _SPLITS_PER_TREE + 1].T:
            leaf_values = values - values[0]
            trees.append(
                _build_complete_tree(
                    leaf_values, is_missing_right, row_leaves, weights, hessian_scale
                )
            )
            tree_thresholds.append(node_thresholds)
    tree_outputs = np.tile(np.arange(step_values.shape[1]), N_TREES)
    return Forest.from_trees(step_values[0].copy(), trees, tree_thresholds, tree_outputs)


def _build_complete_tree(
    leaf_values: Array,
    is_missing_right: Array,
    row_leaves: Array,
    weights: Array,
    hessian_scale: float,
) -> Array:
    """Return the nodes of a complete tree in heap order, where node `i` uses threshold `i`."""
    nodes = np.zeros(2 * _SPLITS_PER_TREE + 1, NODE_DTYPE)
    splits, leaves = nodes[:_SPLITS_PER_TREE], nodes[_SPLITS_PER_TREE:]
    splits["first_threshold"] = np.arange(_SPLITS_PER_TREE)
    splits["n_thresholds"] = 1
    splits["left"] = 2 * np.arange(_SPLITS_PER_TREE) + 1
    splits["missing_right"] = is_missing_right
    leaves["value"] = leaf_values
    leaves["count"] = np.bincount(row_leaves, minlength=len(leaves))
    leaves["weight"] = np.bincount(row_leaves, weights, len(leaves))
    aggregate_leaf_statistics(nodes, np.array([0, len(nodes)]))
    left, right = nodes[1::2], nodes[2::2]
    effective_weights = left["weight"] * right["weight"] / (splits["weight"] + 1e-300)
    splits["gain"] = hessian_scale * effective_weights * (right["value"] - left["value"]) ** 2
    return nodes
