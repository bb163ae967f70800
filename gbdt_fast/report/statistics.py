"""The statistics that the report's tables and charts display."""

from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.engine.arrays import Array
from gbdt_fast.explain.effects import format_feature_values
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME
from gbdt_fast.objectives.links import SOFTMAX
from gbdt_fast.objectives.losses import LOSSES
from gbdt_fast.objectives.metrics import ScoredRows, list_applicable_metrics
from gbdt_fast.prediction import Predictor
from gbdt_fast.settings import CLASSIFICATION, REGRESSION

MAX_CHARTED_TARGETS = 3
"""For a multi-output model, only this many of the first targets get charts."""

_N_DECILES = 10
_N_QUANTILE_SEGMENTS = 5
_MAX_CATEGORY_SEGMENTS = 7
_MAX_PERIODS = 36


class GroupMeans(NamedTuple):
    """The weighted mean prediction and mean target of each group of rows."""

    predicted: Array
    actual: Array


class PredictedVsActual(NamedTuple):
    """A prediction and an actual value for each row. `actual` is NaN where it is unknown."""

    label: str
    predicted: Array
    actual: Array


class Segment(NamedTuple):
    """The evaluation of the rows in one category or value range of a column."""

    name: str
    n_rows: int
    means: list[float]
    """The mean actual and predicted values, or empty if the task has no such single pair."""
    metric_value: float


def compute_baseline_metrics(scored: ScoredRows) -> dict[str, float]:
    """Evaluate the constant prediction that is optimal for these rows: the strongest constant."""
    loss = scored.loss
    if loss.name == CUSTOM_LOSS_NAME:
        # A saved model does not have its custom loss function, so use the task's default loss.
        loss = LOSSES[get_default_loss_name(loss.task)](scored.settings, loss.n_outputs)
    base_score = loss.compute_base_score(scored.metadata)
    raw_scores = scored.metadata.build_raw_scores(base_score[:, None])
    return scored._replace(raw_scores=raw_scores).compute_metrics()


def get_default_loss_name(task: str) -> str:
    """Return log loss for classification, and squared error for every other task."""
    return "log_loss" if task == CLASSIFICATION else "squared_error"


def select_primary_metric(scored: ScoredRows) -> str:
    """Return the loss's named metric, or the task's first standard metric if it has none."""
    return next((name for name in list_applicable_metrics(scored.loss) if name != "loss"), "loss")


def compute_decile_means(predicted: Array, actual: Array, weights: Array) -> GroupMeans:
    """Group rows by decile of `predicted`, in ascending order. Empty groups are omitted."""
    edges = np.quantile(predicted, np.arange(1, _N_DECILES) / _N_DECILES)
    deciles = edges.searchsorted(predicted)
    total_weights = np.bincount(deciles, weights)
    has_weight = total_weights > 0

    def compute_means(values: Array) -> Array:
        return np.bincount(deciles, weights * values)[has_weight] / total_weights[has_weight]

    return GroupMeans(compute_means(predicted), compute_means(actual))


def compute_period_means(
    times: Array, values: PredictedVsActual, weights: Array
) -> tuple[Array, GroupMeans]:
    """Group rows into periods of equal length. Return each period's mean time and mean values."""
    has_time = np.isfinite(times)
    period_ends = np.unique(times[has_time])
    if len(period_ends) > _MAX_PERIODS:
        period_ends = np.linspace(period_ends[0], period_ends[-1], _MAX_PERIODS + 1)[1:]
    _, periods = np.unique(period_ends.searchsorted(times[has_time]), return_inverse=True)

    def compute_means(row_values: Array) -> Array:
        row_weights = (weights * ~np.isnan(row_values))[has_time]
        totals = np.bincount(periods, row_weights * np.nan_to_num(row_values[has_time]))
        with np.errstate(invalid="ignore"):
            return totals / np.bincount(periods, row_weights)

    means = GroupMeans(compute_means(values.predicted), compute_means(values.actual))
    return compute_means(times), means


def pair_predictions_with_targets(
    model: Predictor, raw_scores: Array, target: Array | None
) -> list[PredictedVsActual]:
    """Convert raw scores of shape (rows, outputs) to pairs whose means should be equal.

    A multi-output model gives a pair for each of its first targets, and any other model one pair.
    """
    task = model.task
    predicted = task.loss.link.inverse(raw_scores)
    unknown = np.full(predicted.shape, np.nan)
    if task.loss.link == SOFTMAX:
        is_correct = unknown[:, 0]
        if target is not None:
            is_correct = (predicted.argmax(axis=1) == target).astype(np.float64)
        return [PredictedVsActual("top-class probability", predicted.max(axis=1), is_correct)]
    if target is None or task.target.task not in (CLASSIFICATION, REGRESSION):
        target = unknown
    actual = np.broadcast_to(target.reshape(len(target), -1), predicted.shape)
    if task.target.target_columns:
        names = task.output_names[:MAX_CHARTED_TARGETS]
        return list(map(PredictedVsActual, names, predicted.T, actual.T, strict=False))
    if task.target.task == CLASSIFICATION:
        label = f"rate of {task.output_names[0]}"
    elif task.target.task == REGRESSION and task.target.name:
        label = task.target.name
    else:
        label = "prediction"
    middle_output = predicted.shape[1] // 2  # The middle quantile, if there are multiple.
    return [PredictedVsActual(label, predicted[:, middle_output], actual[:, middle_output])]


def evaluate_segments(
    model: Predictor, scored: ScoredRows, values: Array, column_index: int
) -> list[Segment]:
    """Evaluate the rows in each frequent category of a column, or each quintile of its `values`."""
    segment_indices, names = _assign_segments(model.schema.columns[column_index], values)
    metric = select_primary_metric(scored)
    segments = []
    for segment_index in np.unique(segment_indices):
        rows = np.flatnonzero(segment_indices == segment_index)
        subset = scored.take(rows)
        pairs = pair_predictions_with_targets(model, subset.raw_scores.T, subset.metadata.target)
        means = []
        if len(pairs) == 1 and not np.isnan(pairs[0].actual).any():
            means = [
                subset.metadata.compute_mean(pairs[0].actual),
                subset.metadata.compute_mean(pairs[0].predicted),
            ]
        name = names[int(segment_index)]
        segments.append(Segment(name, len(rows), means, subset.compute_metric(metric)))
    return segments


def _assign_segments(column: Column, values: Array) -> tuple[Array, list[str]]:
    """Return each row's segment index, and the segment names. Missing values are the last one."""
    is_present = ~np.isnan(values)
    if column.kind == CATEGORY:
        names = [*column.categories[:_MAX_CATEGORY_SEGMENTS], "other categories"]
        segment_indices = np.minimum(np.nan_to_num(values), len(names) - 1)
    else:
        upper_bounds = np.empty(0)
        if is_present.any():
            quantiles = np.linspace(0, 1, _N_QUANTILE_SEGMENTS + 1)[1:]
            upper_bounds = np.unique(np.quantile(values[is_present], quantiles, method="lower"))
        segment_indices = upper_bounds.searchsorted(values)
        names = [
            _format_value_range(column, values[segment_indices == index])
            for index in range(len(upper_bounds))
        ]
    return np.where(is_present, segment_indices, len(names)), [*names, "missing"]


def _format_value_range(column: Column, values: Array) -> str:
    minimum, maximum = format_feature_values(column, np.array([values.min(), values.max()]))
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def compute_confusion_matrix(model: Predictor, scored: ScoredRows) -> Array:
    """Return row counts of shape (actual class, predicted class), in the order of `classes`."""
    classes = model.target.classes
    n_classes = len(classes)
    actual = model.target.to_class_indices(scored.metadata.target)
    predicted = classes.searchsorted(model.task.to_predictions(scored.raw_scores.T))
    counts = np.bincount(actual * n_classes + predicted, minlength=n_classes * n_classes)
    return counts.reshape(n_classes, n_classes)
