"""Evaluation metrics on predictions, for the names that LightGBM and XGBoost give them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from gbdt_fast.engine.arrays import Array
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.metrics import compute_classification_curve
from gbdt_fast.objectives.ranking import compute_mean_ndcg

type MetricFunction = Callable[[Metadata, Array], float]
"""Takes a set's labels, weights and queries, and its predicted values or probabilities."""

_MIN_PREDICTION = 1e-15
"""Keeps the logarithm of a probability or of a mean finite."""


def make_mean_metric(compute_losses: Callable[..., Array], *arguments: Any) -> MetricFunction:
    """Return the weighted mean over the rows of `compute_losses(label, prediction, *arguments)`."""
    return lambda rows, predictions: rows.compute_mean(
        compute_losses(rows.target, predictions, *arguments)
    )


def compute_rmse(rows: Metadata, predictions: Array) -> float:
    """Return the root mean squared error."""
    return float(np.sqrt(rows.compute_mean(compute_squared_errors(rows.target, predictions))))


def compute_squared_errors(label: Array, prediction: Array) -> Array:
    return np.square(label - prediction)


def compute_absolute_errors(label: Array, prediction: Array) -> Array:
    return np.abs(label - prediction)


def compute_pinball_losses(label: Array, prediction: Array, quantile: float) -> Array:
    return (label - prediction) * (quantile - (label < prediction))


def compute_poisson_losses(label: Array, prediction: Array) -> Array:
    """Return the negative log-likelihoods, without the term that depends only on the label."""
    return prediction - label * _compute_log(prediction)


def compute_gamma_losses(label: Array, prediction: Array) -> Array:
    return label / prediction + _compute_log(prediction)


def compute_gamma_deviances(label: Array, prediction: Array) -> Array:
    return 2 * (label / prediction - _compute_log(label / prediction) - 1)


def compute_tweedie_losses(label: Array, prediction: Array, power: float) -> Array:
    mean_term = prediction ** (2 - power) / (2 - power)
    return mean_term - label * prediction ** (1 - power) / (1 - power)


def compute_binary_log_losses(label: Array, probability: Array) -> Array:
    return -label * _compute_log(probability) - (1 - label) * _compute_log(1 - probability)


def compute_binary_errors(label: Array, probability: Array, threshold: float = 0.5) -> Array:
    return (probability > threshold) != (label > 0)


def compute_multiclass_log_losses(label: Array, probabilities: Array) -> Array:
    return -_compute_log(probabilities[np.arange(len(label)), label.astype(np.int64)])


def compute_multiclass_errors(label: Array, probabilities: Array) -> Array:
    return probabilities.argmax(axis=1) != label


def _compute_log(values: Array) -> Array:
    return np.log(np.maximum(values, _MIN_PREDICTION))


def _compute_curve(rows: Metadata, predictions: Array) -> tuple[Array, Array]:
    """Return the weights of the true and of the false positives at each threshold, from 0."""
    curve = compute_classification_curve(rows.target > 0, rows.weight, predictions)
    return np.append(0, curve.true_positives), np.append(0, curve.false_positives)


def compute_auc(rows: Metadata, predictions: Array) -> float:
    """Return the ROC area. Several classes are each compared with the rest, by prevalence."""
    if predictions.ndim == 2:
        class_rows = [
            Metadata(rows.n_rows, rows.target == index, rows.weight)
            for index in range(predictions.shape[1])
        ]
        return sum(
            binary_rows.compute_mean(binary_rows.target) * compute_auc(binary_rows, probabilities)
            for binary_rows, probabilities in zip(class_rows, predictions.T, strict=True)
        )
    true_positives, false_positives = _compute_curve(rows, predictions)
    max_area = true_positives[-1] * false_positives[-1]
    return float(np.trapezoid(true_positives, false_positives) / max_area) if max_area else 1.0


def compute_average_precision(rows: Metadata, predictions: Array) -> float:
    """Return the area under the precision-recall curve as a step function."""
    true_positives, false_positives = _compute_curve(rows, predictions)
    precisions = true_positives[1:] / np.maximum(true_positives + false_positives, 1e-300)[1:]
    return float(np.diff(true_positives) @ precisions / (true_positives[-1] or 1.0))


def compute_interpolated_pr_area(rows: Metadata, predictions: Array) -> float:
    """Return the precision-recall area, with both counts linear between thresholds.

    On a segment, the flagged weight is `slope * true_positives + intercept`. So the precision has
    a closed-form integral (Davis and Goadrich, 2006).
    """
    true_positives, false_positives = _compute_curve(rows, predictions)
    flagged = true_positives + false_positives
    segments = np.flatnonzero(np.diff(true_positives))
    widths = np.diff(true_positives)[segments]
    slopes = np.diff(flagged)[segments] / widths
    intercepts = flagged[segments] - slopes * true_positives[segments]
    log_terms = scipy.special.xlogy(intercepts, flagged[segments + 1])
    log_terms -= scipy.special.xlogy(intercepts, flagged[segments])
    return float(((widths - log_terms / slopes) / slopes).sum() / (true_positives[-1] or 1.0))


def make_ndcg_metric(cutoff: int) -> MetricFunction:
    """Return the mean NDCG over the queries, at rank `cutoff`."""
    return lambda rows, predictions: compute_mean_ndcg(rows, predictions.copy(), cutoff, 1)
