"""The steps from a binned dataset to a `Predictor`, which every entry point shares."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbdt_fast.automl.feature_search import add_untuned_interaction_features
from gbdt_fast.automl.planned_training import fit_plan
from gbdt_fast.automl.training import fit_automl_model
from gbdt_fast.boosting import conformal, continuation
from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.data_splits import describe_temporal_caveat
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.single_booster import fit_single_booster
from gbdt_fast.boosting.trainer import Callback, StoppedByCallback, Trainer
from gbdt_fast.boosting.training_plan import TrainingPlan
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.drift_profile import build_drift_profile
from gbdt_fast.dataset.duplicates import with_duplicate_groups
from gbdt_fast.dataset.rare_values import redact_warnings
from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.feature_engineering.category_pooling import pool_duplicated_categories
from gbdt_fast.objectives.survival import SurvivalLoss
from gbdt_fast.prediction import IntervalCalibration, PredictionOptions, Predictor
from gbdt_fast.serialization.training_plan_codec import HYPERPARAMETER_NAMES, encode_training_plan
from gbdt_fast.settings import Settings
from gbdt_fast.training_summary import TrainingSummary


def encode_training_dataset(dataset: Dataset, task: Task, *, has_valid: bool) -> Dataset:
    """Encode the target, and group the duplicate rows if they could leak."""
    dataset = task.encode_dataset(dataset)
    if _can_duplicates_leak(dataset, task.settings, has_valid=has_valid):
        return pool_duplicated_categories(with_duplicate_groups(dataset))
    return dataset


def _can_duplicates_leak(dataset: Dataset, settings: Settings, *, has_valid: bool) -> bool:
    """Return whether training splits the rows, pools categories or encodes the target."""
    if settings.intervals or dataset.category_codes or dataset.tokenized_columns:
        return True
    if any(column.has_pooled_code for column in dataset.schema.columns):
        return True
    uses_validation = settings.n_estimators == "auto" or bool(settings.early_stopping_rounds)
    return uses_validation and (bool(dataset.id_candidates) or not has_valid)


def fit_and_calibrate(
    backend: Backend,
    trainer: Trainer,
    callbacks: Sequence[Callback],
    plan: TrainingPlan | None = None,
) -> tuple[FitResult, IntervalCalibration | None]:
    """Fit the final model and, with `intervals`, calibrate its prediction intervals."""
    dataset = backend.dataset
    task = backend.task
    if continuation.keeps_calibration(dataset, task):
        return fit_backend(backend, trainer, plan), task.settings.init_model.calibration
    # Split first, so that a dataset that is too small fails before any training.
    split = conformal.make_calibration_split(dataset, task) if task.settings.intervals else None
    fit = fit_backend(backend, trainer, plan)
    trainer.set_checkpoint(lambda: fit)
    if split is None:
        return fit, None
    calibration_fit = fit_backend(
        backend.take_training_rows(split.train),
        Trainer(callbacks),
        plan and (plan.calibration_plan or plan),
    )
    calibration = conformal.calibrate_intervals(fit, calibration_fit, dataset, task, split)
    warnings = (*fit.warnings, *conformal.list_coverage_warnings(dataset, task, split))
    plan = dataclasses.replace(fit.plan, calibration_plan=calibration_fit.plan)
    return dataclasses.replace(fit, plan=plan, warnings=warnings), calibration


def fit_backend(backend: Backend, trainer: Trainer, plan: TrainingPlan | None = None) -> FitResult:
    """Run `plan`, AutoML or a single booster, until it finishes or a callback stops it."""
    try:
        if plan:
            return fit_plan(backend, plan, trainer)
        if backend.task.settings.n_estimators == "auto":
            return fit_automl_model(backend, trainer)
        return fit_single_booster(backend, trainer, add_untuned_interaction_features)
    except StoppedByCallback:
        assert trainer.build_partial_result is not None
        return trainer.build_partial_result()


def build_predictor(
    fit: FitResult,
    backend: Backend,
    calibration: IntervalCalibration | None = None,
    *,
    include_drift_profile: bool = True,
) -> Predictor:
    """Convert `fit` into the state of a `Model`, which holds no reference to the training rows."""
    new_forest = _build_schema_forest(fit)
    init_model = fit.settings.init_model
    target = _fit_survival_baseline(fit, backend.task, new_forest)
    settings = dataclasses.replace(fit.settings, init_model=None, verbose=None)
    return Predictor(
        fit.pipeline.training_dataset.schema,
        Task.from_target(target, settings),
        Scorer(init_model.forest + new_forest if init_model else new_forest),
        backend.dataset.metadata_columns,
        _build_training_summary(fit, backend, include_drift_profile),
        PredictionOptions.from_settings(settings),
        calibration,
    )


def _build_schema_forest(fit: FitResult) -> Forest:
    """Return the trend's trees and the boosted trees, with the schema's feature indices."""
    forest = fit.forest.remap_features(fit.pipeline.training_dataset.bin_mapper.features)
    if trend := fit.pipeline.trend:
        return trend.forest.remap_features(np.array([trend.column])) + forest
    return forest


def _fit_survival_baseline(fit: FitResult, task: Task, new_forest: Forest) -> Target:
    """Return the task's target, with the baseline hazard of `fit` for a survival loss."""
    loss = task.loss
    is_continued = fit.settings.init_model is not None
    if not isinstance(loss, SurvivalLoss) or (is_continued and not new_forest.n_trees):
        return task.target
    dataset = fit.pipeline.training_dataset
    raw_scores = dataset.predict_raw_scores(fit.forest)[0]
    if is_continued:
        baseline = loss.recalibrate_baseline_hazard(
            task.target.survival_baseline, dataset.metadata, raw_scores
        )
    else:
        baseline = loss.estimate_baseline_hazard(dataset.metadata, raw_scores)
    return dataclasses.replace(task.target, survival_baseline=baseline)


def _build_training_summary(
    fit: FitResult, backend: Backend, include_drift_profile: bool
) -> TrainingSummary:
    dataset = backend.dataset
    validation = fit.validation
    caveat = describe_temporal_caveat(dataset.schema, "time" in dataset.metadata_columns)
    if validation and caveat:
        validation["caveat"] = caveat
    drift_profile = None
    if include_drift_profile:
        histogram = backend.compute_drift_histogram(fit.pipeline, fit.forest)
        drift_profile = build_drift_profile(dataset, histogram)
    warnings = (*dataset.warnings, *fit.warnings)
    return TrainingSummary(
        row_count=backend.n_rows,
        row_filters=dataset.row_filters,
        target_checksum=zlib.crc32(dataset.metadata.target.tobytes()),
        warnings=redact_warnings(warnings, dataset.schema, backend.task.target.classes.flat),
        history=fit.history,
        is_trial_history=fit.is_trial_history,
        validation=validation,
        ensemble=fit.ensemble,
        drift_profile=drift_profile,
        refit_record=_build_refit_record(fit, backend),
    )


def _build_refit_record(fit: FitResult, backend: Backend) -> dict[str, Any]:
    """Return the JSON object that `refitting.py` reads."""
    settings = backend.task.settings
    if settings.init_model:
        return {"unsupported_reason": "it continues the trees of an `init_model`"}
    if not backend.supports_tuning:
        return {"unsupported_reason": "it was trained on a cluster"}
    return {
        "plan": encode_training_plan(fit.plan),
        "user_settings": {
            name: getattr(settings, name)
            for name in HYPERPARAMETER_NAMES
            if getattr(settings, name) != getattr(fit.settings, name)
        },
        "had_valid": backend.n_validation_rows > 0,
    }
