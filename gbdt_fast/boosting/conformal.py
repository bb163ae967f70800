"""Conformal prediction intervals that are wider where the noise is larger (Lei et al., 2018).

A scale model, which is a second forest, predicts the magnitude of the residual. A calibration
model is trained like the final model, but without the calibration rows. Its residuals on those
rows are divided by the predicted scale, and the quantiles of these ratios define the intervals.
The final model is trained on every row.
"""

import dataclasses

import numpy as np

from gbdt_fast.boosting.continuation import has_too_few_new_rows, make_new_row_holdouts
from gbdt_fast.boosting.data_splits import Split, compute_split_positions
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.hyperparameters import DEFAULT_HYPERPARAMETERS
from gbdt_fast.boosting.local_backend import LocalBackend
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.prediction import IntervalCalibration, compute_scale_offset
from gbdt_fast.settings import REGRESSION, Settings

CALIBRATION_FRACTION = 0.2
TEMPORAL_CALIBRATION_FRACTION = 1 / 3
"""The fraction with `time`. It is larger because errors grow with the forecast horizon."""
MAX_CALIBRATION_ROWS = 20_000

_AUXILIARY_MAX_ROUNDS = 400
_AUXILIARY_EARLY_STOPPING_ROUNDS = 10
_MIN_RELATIVE_RESIDUAL = 0.01
"""The floor on an absolute residual, relative to the mean. The gamma loss needs targets above 0."""


def make_calibration_split(dataset: Dataset, task: Task) -> Split:
    """Split the rows into the calibration model's training rows and the calibration rows."""
    if "time" in dataset.metadata_columns:
        fraction = TEMPORAL_CALIBRATION_FRACTION
    else:
        fraction = min(CALIBRATION_FRACTION, MAX_CALIBRATION_ROWS / dataset.n_rows)
    splits = make_new_row_holdouts(dataset.metadata, task, fraction)
    if not splits or len(splits[0].train) < 2:
        raise InputError(
            f"`intervals` requires a calibration holdout, but {format_count(dataset.n_rows, 'row')}"
            " cannot be split; provide more rows, groups or distinct times"
        )
    return splits[0]


def list_coverage_warnings(dataset: Dataset, task: Task, split: Split) -> list[str]:
    """Return a warning for each condition under which the intervals may be too narrow."""
    warnings = []
    if task.settings.init_model and (
        dataset.row_filters is None or has_too_few_new_rows(dataset.metadata)
    ):
        warnings.append("intervals are too narrow if `init_model` was trained on these rows")
    if "time" in dataset.metadata_columns:
        warnings.append(
            "intervals are calibrated for a forecast horizon equal to the time span of the latest "
            f"{format_count(len(split.test), 'row')}, and may be too narrow beyond it"
        )
    return warnings


def calibrate_intervals(
    final_fit: FitResult, calibration_fit: FitResult, dataset: Dataset, task: Task, split: Split
) -> IntervalCalibration:
    """Fit the scale model on `split.train`, and the residual quantiles on `split.test`."""
    stride = len(split.test) // (MAX_CALIBRATION_ROWS + 1) + 1
    calibration_rows = split.test[::stride]
    calibration_dataset = dataset.take(calibration_rows)
    raw_scores = calibration_fit.predict_raw_scores(calibration_dataset)
    residuals = _compute_residuals(calibration_dataset, raw_scores, task)

    features = _transform_training_rows(final_fit, dataset)
    scale_forest = _fit_scale_model(features.take(split.train), task)
    scale_dataset = _with_scale_target(features.take(calibration_rows), residuals, task)
    normalized_residuals = residuals / np.exp(scale_dataset.predict_raw_scores(scale_forest)[0])
    weights = calibration_dataset.metadata.row_weights
    if "time" in dataset.metadata_columns:
        # Symmetrize: future drift need not have the sign of the drift in the calibration rows.
        normalized_residuals = np.append(normalized_residuals, -normalized_residuals)
        weights = np.append(weights, weights)
    order = np.argsort(normalized_residuals, kind="stable")
    cumulative_weights = weights[order].cumsum() / (weights.sum() + weights.mean())
    scale_scorer = Scorer(scale_forest.remap_features(features.bin_mapper.features))
    return IntervalCalibration(scale_scorer, normalized_residuals[order], cumulative_weights)


def _transform_training_rows(fit: FitResult, dataset: Dataset) -> Dataset:
    """Return `dataset` in the features of `fit`.

    If `fit` was trained on all of these rows, its training dataset is returned, because those
    target encodings exclude each row's own target.
    """
    training_dataset = fit.pipeline.training_dataset
    if training_dataset.n_rows == dataset.n_rows:
        return training_dataset
    return fit.pipeline.transform(dataset)


def _fit_scale_model(dataset: Dataset, task: Task) -> Forest:
    """Fit a forest that predicts the log of the absolute residual.

    In-sample residuals are too small, so they are computed by two-fold cross-fitting.
    """
    first_half, second_half = _split_in_halves(dataset, task)
    magnitudes = np.empty(dataset.n_rows)
    for train_rows, test_rows in ((first_half, second_half), (second_half, first_half)):
        test_dataset = dataset.take(test_rows)
        forest = _fit_auxiliary_forest(
            task.with_settings(metric=None), dataset.take(train_rows), test_dataset
        )
        raw_scores = test_dataset.predict_raw_scores(forest)
        magnitudes[test_rows] = np.abs(_compute_residuals(test_dataset, raw_scores, task))
    min_magnitude = _MIN_RELATIVE_RESIDUAL * magnitudes.mean() or 1e-100
    scale_dataset = _with_scale_target(dataset, np.maximum(magnitudes, min_magnitude), task)
    scale_settings = Settings(
        loss="gamma", max_leaves=8, min_samples_leaf=50, n_jobs=task.n_threads
    )
    return _fit_auxiliary_forest(
        Task.from_target(Target(REGRESSION), scale_settings),
        scale_dataset.take(first_half),
        scale_dataset.take(second_half),
    )


def _split_in_halves(dataset: Dataset, task: Task) -> tuple[Array, Array]:
    """Return the sorted row indices of two halves, split as for a holdout but ignoring `time`."""
    columns = dict(dataset.metadata.auxiliary_columns)
    columns.pop("time", None)
    metadata = dataclasses.replace(dataset.metadata, auxiliary_columns=columns)
    order = np.argsort(compute_split_positions(metadata, task), kind="stable")
    first_half, second_half = np.array_split(order, 2)
    return np.sort(first_half), np.sort(second_half)


def _with_scale_target(dataset: Dataset, target: Array, task: Task) -> Dataset:
    offset = compute_scale_offset(dataset.metadata.offset, task.loss.link)
    return dataset.with_metadata(target=target, offset=offset, initial_scores=None)


def _fit_auxiliary_forest(task: Task, dataset: Dataset, valid: Dataset) -> Forest:
    """Train a single booster with early stopping on `valid`."""
    task = task.with_settings(
        n_estimators=_AUXILIARY_MAX_ROUNDS, early_stopping_rounds=_AUXILIARY_EARLY_STOPPING_ROUNDS
    )
    hyperparameters = DEFAULT_HYPERPARAMETERS.with_user_settings(task.settings)
    run = BoostingRun(LocalBackend(task, dataset, valid), hyperparameters)
    Trainer().train("Fitting intervals", [run])
    return run.build_result().forest


def _compute_residuals(dataset: Dataset, raw_scores: Array, task: Task) -> Array:
    return np.asarray(dataset.metadata.target - task.to_predictions(raw_scores.T))
