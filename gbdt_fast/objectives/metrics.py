"""Evaluation metrics. Early stopping and `evaluate` compute them from raw scores with this code."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives import links, ranking, survival
from gbdt_fast.objectives.base import LOSS_METRIC, Loss
from gbdt_fast.objectives.losses import LOSSES
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.multi_output import MultiOutputLoss, find_observed_targets
from gbdt_fast.settings import CLASSIFICATION, RANKING, REGRESSION, SURVIVAL, Settings

type MetricFunction = Callable[[ScoredRows], float]

TABLE_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
"""The probability thresholds that `ScoredRows.compute_threshold_table` always includes."""

_DOMAIN_RESTRICTED_METRICS = ("mape", "rmsle")
"""Metrics that are NaN, and so not reported, if a target is 0 (MAPE) or negative (RMSLE)."""


class ScoredRows(NamedTuple):
    """The inputs of a metric: labeled rows and a model's raw scores for them."""

    loss: Loss
    settings: Settings
    metadata: Metadata
    raw_scores: Array
    """Shape (n_outputs, n_rows)."""
    n_threads: int
    threshold: float
    """The probability above which the positive class is predicted."""
    curve_cache: list[ClassificationCurve] | None = None
    """Set to an empty list by `compute_metrics`, so that its metrics sort the scores only once."""

    @property
    def predictions(self) -> Array:
        """Values or probabilities, of shape (n_rows, n_outputs), or (n_rows,) for one output."""
        predictions = self.loss.link.inverse(self.raw_scores.T)
        return predictions[:, 0] if len(self.raw_scores) == 1 else predictions

    def take(self, rows: Array) -> ScoredRows:
        """Select rows by index."""
        return self._replace(
            metadata=self.metadata.take(rows), raw_scores=self.raw_scores.take(rows, axis=1)
        )

    def compute_metric(self, metric: Any) -> float:
        """Compute a metric, given as a name or a function. Multi-output targets are averaged."""
        if isinstance(self.loss, MultiOutputLoss) and metric != LOSS_METRIC:
            values = [output.compute_metric(metric) for output in self.split_by_target().values()]
            if metric in _DOMAIN_RESTRICTED_METRICS:
                # Propagate NaN, because a mean over only some of the targets would mislead.
                return float(np.mean(values))
            return average_defined_values(values)
        if callable(metric):
            return self._call_custom_metric(metric, self.predictions)
        return float(METRICS[metric].compute(self))

    def compute_metrics(self) -> dict[str, float]:
        """Compute every applicable metric.

        A multi-output model has the mean under `name`, and each target's under `name (target)`.
        """
        with_cache = self._replace(curve_cache=[])
        names = [name for name in list_applicable_metrics(self.loss) if name != LOSS_METRIC]
        values = drop_undefined_metrics({name: with_cache.compute_metric(name) for name in names})
        for target_name, output in self.split_by_target().items():
            for name, value in output.compute_metrics().items():
                values[f"{name} ({target_name})"] = value
        return values

    def split_by_target(self) -> dict[str, ScoredRows]:
        """Return each target column's labeled rows by name, or {} for a single-output target."""
        loss = self.loss
        if not isinstance(loss, MultiOutputLoss):
            return {}
        return {
            loss.target_names[index]: self._replace(
                loss=loss.output_losses[index],
                metadata=output_metadata,
                raw_scores=self.raw_scores[index : index + 1, rows].copy(),
                curve_cache=None,
            )
            for index, rows, output_metadata in self.metadata.get_cached(find_observed_targets)
        }

    def is_greater_better(self, metric: Any) -> bool:
        """Return whether `metric` should be maximized.

        For a function, compare its value on near-perfect predictions and on a shuffle of them.
        """
        if not callable(metric):
            return METRICS[metric].greater_is_better
        if outputs := list(self.split_by_target().values()):
            return outputs[0].is_greater_better(metric)
        predictions, target = self.predictions, self.metadata.target
        if self.loss.link == links.SOFTMAX:
            target = np.eye(self.loss.n_outputs)[target.astype(np.int64)]
        elif predictions.ndim == 2:
            target = target[:, None]
        near_perfect = 0.001 * predictions + 0.999 * target
        # A constant would not do as the baseline, because a correlation with it is undefined.
        shuffled = np.random.default_rng(0).permutation(near_perfect)
        near_perfect_value = self._call_custom_metric(metric, near_perfect)
        return near_perfect_value > self._call_custom_metric(metric, shuffled)

    def _call_custom_metric(self, function: Callable[..., Any], predictions: Array) -> float:
        """Call `function` on copies, with `sample_weight` if it accepts that.

        A classification metric that rejects probabilities, as `accuracy_score` does, gets labels.
        """
        metadata = self.metadata
        keywords = {}
        if len(metadata.weight) and "sample_weight" in inspect.signature(function).parameters:
            keywords["sample_weight"] = metadata.weight.copy()
        try:
            return float(function(metadata.target.copy(), predictions.copy(), **keywords))
        except ValueError:
            if self.loss.task != CLASSIFICATION:
                raise
            is_binary = predictions.ndim == 1
            labels = predictions > self.threshold if is_binary else predictions.argmax(axis=1)
            return float(function(metadata.target.copy(), labels.astype(np.float64), **keywords))

    def compute_threshold_table(self) -> list[dict[str, float]]:
        """Return the flagged fraction, precision and recall at each probability threshold.

        The table is empty unless the task is binary classification.
        """
        if self.loss.task != CLASSIFICATION or self.loss.n_outputs > 1:
            return []
        metadata = self.metadata
        probabilities = self.predictions
        positive_fraction = metadata.compute_mean(metadata.target)
        table = []
        for threshold in sorted({*TABLE_THRESHOLDS, self.threshold}):
            is_flagged = probabilities > threshold
            flagged_fraction = metadata.compute_mean(is_flagged)
            true_positive_fraction = metadata.compute_mean(is_flagged * metadata.target)
            table.append(
                {
                    "threshold": threshold,
                    "flagged": flagged_fraction,
                    "precision": _divide_or_nan(true_positive_fraction, flagged_fraction),
                    "recall": _divide_or_nan(true_positive_fraction, positive_fraction),
                }
            )
        return table


class Metric(NamedTuple):
    """A built-in metric."""

    compute: MetricFunction
    tasks: tuple[str, ...]
    """Empty for a metric that applies only as the `default_metric` of a loss."""
    greater_is_better: bool
    mean_exponent: int | None
    """`value ** mean_exponent` is a mean over the rows, so it can be combined across partitions.
    None if the metric needs all the rows at once."""


METRICS: dict[str, Metric] = {}
"""The built-in metrics by name, in the order in which they are reported."""


def list_applicable_metrics(loss: Loss) -> list[str]:
    """List the names of the metrics that apply to `loss`, starting with its default metric."""
    if isinstance(loss, MultiOutputLoss):
        return list_applicable_metrics(loss.output_losses[0])
    if loss.task == REGRESSION and loss.n_outputs > 1:  # Multi-quantile: no point prediction.
        return [loss.default_metric]
    task_metrics = (name for name, metric in METRICS.items() if loss.task in metric.tasks)
    return list(dict.fromkeys([loss.default_metric, *task_metrics]))


def drop_undefined_metrics(values: dict[str, float]) -> dict[str, float]:
    """Drop the metrics that are NaN because the target is outside their domain."""
    return {
        name: value
        for name, value in values.items()
        if name not in _DOMAIN_RESTRICTED_METRICS or not math.isnan(value)
    }


def get_metric_name(metric: Any) -> str:
    """Return the name of a built-in or custom metric, as used in the keys of `history`."""
    if callable(metric):
        return str(getattr(metric, "__name__", type(metric).__name__))
    return str(metric)


def validate_metric(metric: Any, loss: Loss) -> None:
    """Raise `InputError` unless `metric` is a function or a metric that applies to `loss`."""
    if callable(metric):
        return
    names = list_applicable_metrics(loss)
    if metric not in (LOSS_METRIC, *names):
        raise InputError(
            f"`metric` {metric!r} does not apply to this {loss.task} model with the {loss.name} "
            f"loss; choose from {', '.join(names)}"
        )


def average_defined_values(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, as the AUC of a single-class fold is."""
    defined_values = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined_values)) if defined_values else math.nan


def group_by_metric(fold_metrics: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """Convert one mapping of metrics per fold to one list of values per metric.

    A fold that lacks a metric contributes NaN. A domain-restricted metric that any fold lacks is
    dropped instead.
    """
    dropped_names = {
        name
        for name in _DOMAIN_RESTRICTED_METRICS
        if not all(name in fold for fold in fold_metrics)
    }
    names = dict.fromkeys(name for fold in fold_metrics for name in fold)
    return {
        name: [fold.get(name, math.nan) for fold in fold_metrics]
        for name in names
        if name not in dropped_names
    }


def compute_subset_accuracy(scored_rows: ScoredRows) -> float:
    """Return the weighted fraction of multi-label rows whose known labels are all predicted."""
    target = scored_rows.metadata.target
    is_positive = scored_rows.predictions > scored_rows.threshold
    is_correct = (is_positive == target) | np.isnan(target)
    return scored_rows.metadata.compute_mean(is_correct.all(axis=1))


def compute_log_odds(probability: float) -> float:
    """Return the raw score that the logit link maps to `probability`."""
    return math.log(probability / (1 - probability))


def _register_metric(
    name: str,
    *tasks: str,
    greater_is_better: bool = False,
    mean_exponent: int | None = None,
) -> Callable[[MetricFunction], MetricFunction]:
    """Return a decorator that adds a function to `METRICS` under `name`."""

    def register_function(compute: MetricFunction) -> MetricFunction:
        METRICS[name] = Metric(compute, tasks, greater_is_better, mean_exponent)
        return compute

    return register_function


@_register_metric(LOSS_METRIC, mean_exponent=1)
def _compute_loss(scored_rows: ScoredRows) -> float:
    return scored_rows.loss.compute_mean_loss(
        scored_rows.metadata, scored_rows.raw_scores, scored_rows.n_threads
    )


@_register_metric("deviance", mean_exponent=1)
def _compute_deviance(scored_rows: ScoredRows) -> float:
    return 2 * _compute_loss(scored_rows)


@_register_metric("pinball", mean_exponent=1)
def _compute_pinball(scored_rows: ScoredRows) -> float:
    return _compute_loss(scored_rows._replace(raw_scores=np.sort(scored_rows.raw_scores, axis=0)))


@_register_metric("rmse", REGRESSION, mean_exponent=2)
def _compute_rmse(scored_rows: ScoredRows) -> float:
    metadata = scored_rows.metadata
    return math.sqrt(metadata.compute_mean(np.square(metadata.target - scored_rows.predictions)))


@_register_metric("mae", REGRESSION, mean_exponent=1)
def _compute_mae(scored_rows: ScoredRows) -> float:
    return scored_rows.metadata.compute_mean(
        np.abs(scored_rows.metadata.target - scored_rows.predictions)
    )


@_register_metric("r2", REGRESSION, greater_is_better=True)
def _compute_r2(scored_rows: ScoredRows) -> float:
    metadata = scored_rows.metadata
    target_mean = metadata.compute_mean(metadata.target)
    target_variance = metadata.compute_mean(np.square(metadata.target - target_mean))
    return 1 - _divide_or_nan(_compute_rmse(scored_rows) ** 2, target_variance)


@_register_metric("mape", REGRESSION, mean_exponent=1)
def _compute_mape(scored_rows: ScoredRows) -> float:
    target = scored_rows.metadata.target
    if not target.all():
        return math.nan
    with np.errstate(over="ignore"):
        return scored_rows.metadata.compute_mean(abs(scored_rows.predictions / target - 1))


@_register_metric("wape", REGRESSION)
def _compute_wape(scored_rows: ScoredRows) -> float:
    metadata = scored_rows.metadata
    return _divide_or_nan(_compute_mae(scored_rows), metadata.compute_mean(abs(metadata.target)))


@_register_metric("rmsle", REGRESSION, mean_exponent=2)
def _compute_rmsle(scored_rows: ScoredRows) -> float:
    target = scored_rows.metadata.target
    if target.min() < 0:
        return math.nan
    errors = np.log1p(np.maximum(scored_rows.predictions, 0)) - np.log1p(target)
    return math.sqrt(scored_rows.metadata.compute_mean(np.square(errors)))


@_register_metric("log_loss", CLASSIFICATION, mean_exponent=1)
def _compute_log_loss(scored_rows: ScoredRows) -> float:
    log_loss = LOSSES["log_loss"](scored_rows.settings, len(scored_rows.raw_scores))
    return _compute_loss(scored_rows._replace(loss=log_loss))


@_register_metric("auc", CLASSIFICATION, greater_is_better=True)
def _compute_auc(scored_rows: ScoredRows) -> float:
    def compute_roc_area(curve: ClassificationCurve) -> float:
        _, true_positives, false_positives = curve
        area = np.trapezoid(np.append(0, true_positives), np.append(0, false_positives))
        return _divide_or_nan(area, true_positives[-1] * false_positives[-1])

    return _average_over_classes(compute_roc_area, scored_rows)


@_register_metric("average_precision", CLASSIFICATION, greater_is_better=True)
def _compute_average_precision(scored_rows: ScoredRows) -> float:
    def compute_average_precision(curve: ClassificationCurve) -> float:
        _, true_positives, false_positives = curve
        precision = true_positives / np.maximum(true_positives + false_positives, 1e-300)
        area = (np.diff(true_positives, prepend=0) * precision).sum()
        return _divide_or_nan(area, true_positives[-1])

    return _average_over_classes(compute_average_precision, scored_rows)


@_register_metric("accuracy", CLASSIFICATION, greater_is_better=True, mean_exponent=1)
def _compute_accuracy(scored_rows: ScoredRows) -> float:
    return scored_rows.metadata.compute_mean(
        _predict_classes(scored_rows) == scored_rows.metadata.target
    )


@_register_metric("balanced_accuracy", CLASSIFICATION, greater_is_better=True)
def _compute_balanced_accuracy(scored_rows: ScoredRows) -> float:
    correct, actual, _ = _compute_class_totals(scored_rows)
    recalls = correct[actual > 0] / actual[actual > 0]
    return _divide_or_nan(recalls.sum(), np.count_nonzero(actual))


@_register_metric("f1", CLASSIFICATION, greater_is_better=True)
def _compute_f1(scored_rows: ScoredRows) -> float:
    """Return the F1 score of the positive class, or the macro average for multiclass targets."""
    class_totals = _compute_class_totals(scored_rows)
    is_binary = len(scored_rows.raw_scores) == 1
    correct, actual, predicted = class_totals[:, 1:] if is_binary else class_totals
    denominators = actual + predicted
    f1_scores = 2 * correct[denominators > 0] / denominators[denominators > 0]
    return _divide_or_nan(f1_scores.sum(), np.count_nonzero(denominators))


@_register_metric("brier", CLASSIFICATION, mean_exponent=1)
def _compute_brier(scored_rows: ScoredRows) -> float:
    probabilities, target = scored_rows.predictions, scored_rows.metadata.target
    if probabilities.ndim == 1:
        return scored_rows.metadata.compute_mean(np.square(probabilities - target))
    errors = probabilities  # Subtract the one-hot targets in place.
    errors[np.arange(len(target)), target.astype(np.int64)] -= 1
    return scored_rows.metadata.compute_mean(np.einsum("ij,ij->i", errors, errors))


@_register_metric("gini", CLASSIFICATION, REGRESSION, greater_is_better=True)
def _compute_gini(scored_rows: ScoredRows) -> float:
    """Return the normalized Gini index: 1 for a perfect ranking, and about 0 for a random one.

    Under a log link, rows are ranked by their rate per unit of exposure, which is `exp(offset)`.
    """
    if scored_rows.loss.task == CLASSIFICATION:
        return 2 * _compute_auc(scored_rows) - 1
    metadata = scored_rows.metadata
    scores = scored_rows.raw_scores[0]
    exposures = np.ones(metadata.n_rows)
    if metadata.offset is not None and scored_rows.loss.link == links.LOG:
        # Rounding keeps equal rates tied, despite the error from adding and removing the offset.
        scores = np.round(scores - metadata.offset, 12)
        exposures = np.exp(metadata.offset)
    rates = metadata.target / exposures
    weights = metadata.row_weights * exposures
    return _divide_or_nan(
        _compute_lorenz_area(scores, rates, weights), _compute_lorenz_area(rates, rates, weights)
    )


def _compute_lorenz_area(scores: Array, rates: Array, weights: Array) -> float:
    """Return the area between the diagonal and the Lorenz curve by `scores`, up to a factor."""
    tie_groups = np.unique(scores, return_inverse=True)[1]
    group_weights = np.bincount(tie_groups, weights)
    centered_ranks = group_weights.cumsum() - (group_weights + group_weights.sum()) / 2
    return float((centered_ranks * np.bincount(tie_groups, weights * (rates - rates[0]))).sum())


@_register_metric("ks", CLASSIFICATION, greater_is_better=True)
def _compute_kolmogorov_smirnov(scored_rows: ScoredRows) -> float:
    def compute_max_distance(curve: ClassificationCurve) -> float:
        _, true_positives, false_positives = curve
        positive_weight, negative_weight = true_positives[-1], false_positives[-1]
        distances = np.abs(true_positives * negative_weight - false_positives * positive_weight)
        return _divide_or_nan(distances.max(), positive_weight * negative_weight)

    return _average_over_classes(compute_max_distance, scored_rows)


@_register_metric("ndcg", RANKING, greater_is_better=True)
def _compute_ndcg(scored_rows: ScoredRows) -> float:
    return ranking.compute_mean_ndcg(
        scored_rows.metadata,
        scored_rows.raw_scores[0],
        scored_rows.settings.ndcg_at,
        scored_rows.n_threads,
    )


@_register_metric("concordance", SURVIVAL, greater_is_better=True)
def _compute_concordance(scored_rows: ScoredRows) -> float:
    assert isinstance(scored_rows.loss, survival.SurvivalLoss)
    raw_scores = scored_rows.raw_scores[0]
    risks = raw_scores if scored_rows.loss.is_proportional_hazards else -raw_scores
    return survival.compute_concordance(scored_rows.metadata, risks)


class ClassificationCurve(NamedTuple):
    """Weighted counts at each threshold, from which ROC and precision-recall curves follow."""

    thresholds: Array
    """The distinct scores, in descending order."""
    true_positives: Array
    """The weight of the positive rows whose score is at or above each threshold."""
    false_positives: Array
    """The weight of the negative rows whose score is at or above each threshold."""


def compute_classification_curve(
    is_positive: Array, weight: Array, scores: Array
) -> ClassificationCurve:
    """Count the true and false positives at each distinct score. An empty `weight` means ones."""
    order = np.argsort(-scores)
    sorted_scores = scores[order]
    sorted_weights = weight[order] if len(weight) else np.ones(len(scores))
    positive_weights = sorted_weights * is_positive[order]
    last_tie_indices = np.append(np.flatnonzero(np.diff(sorted_scores)), len(scores) - 1)
    return ClassificationCurve(
        thresholds=sorted_scores[last_tie_indices],
        true_positives=positive_weights.cumsum()[last_tie_indices],
        false_positives=(sorted_weights - positive_weights).cumsum()[last_tie_indices],
    )


def _average_over_classes(
    compute_statistic: Callable[[ClassificationCurve], float], scored_rows: ScoredRows
) -> float:
    """Return a statistic of the binary curve, or its macro average over the one-vs-rest curves."""
    curves = scored_rows.curve_cache
    if curves is None:
        curves = _compute_class_curves(scored_rows)
    elif not curves:
        curves.extend(_compute_class_curves(scored_rows))
    return float(np.mean([compute_statistic(curve) for curve in curves]))


def _compute_class_curves(scored_rows: ScoredRows) -> list[ClassificationCurve]:
    """Return the binary curve, or a one-vs-rest curve for each class that occurs in the target."""
    target, weight = scored_rows.metadata.target, scored_rows.metadata.weight
    if len(scored_rows.raw_scores) == 1:
        return [compute_classification_curve(target, weight, scored_rows.raw_scores[0])]
    probabilities = scored_rows.predictions
    return [
        compute_classification_curve(target == class_index, weight, probabilities[:, class_index])
        for class_index in np.unique(target).astype(np.int64)
    ]


def _predict_classes(scored_rows: ScoredRows) -> Array:
    raw_scores = scored_rows.raw_scores
    if len(raw_scores) > 1:
        return raw_scores.argmax(axis=0)
    return raw_scores[0] > compute_log_odds(scored_rows.threshold)


def _compute_class_totals(scored_rows: ScoredRows) -> Array:
    """Return the weight of each class's correct, actual and predicted rows: (3, n_classes)."""
    actual = scored_rows.metadata.target.astype(np.int64)
    predicted = _predict_classes(scored_rows)
    weights = scored_rows.metadata.row_weights
    n_classes = max(2, len(scored_rows.raw_scores))
    return np.array(
        [
            np.bincount(actual, weights * (actual == predicted), n_classes),
            np.bincount(actual, weights, n_classes),
            np.bincount(predicted, weights, n_classes),
        ]
    )


def _divide_or_nan(numerator: Any, denominator: Any) -> float:
    return float(numerator / denominator) if denominator else math.nan
