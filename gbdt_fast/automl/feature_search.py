"""The pipeline changes that AutoML tries: subset splits, a time trend and interaction features."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gbdt_fast.automl.effort_presets import EFFORT_PRESETS
from gbdt_fast.automl.trials import Holdouts, TrialConfig, TuningTrial, run_trials
from gbdt_fast.boosting.backend import Backend, PipelineChange
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.local_backend import LocalBackend
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.feature_engineering.interactions import InteractionFeature, InteractionGenerator
from gbdt_fast.feature_engineering.pipeline import FeaturePipeline
from gbdt_fast.feature_engineering.target_encoding import compute_target_gradients
from gbdt_fast.feature_engineering.trend import Trend, find_time_column, fit_trend
from gbdt_fast.io.column_names import resolve_column_names
from gbdt_fast.settings import REGRESSION

MIN_TREND_IMPROVEMENT = 0.03
"""The fraction of the loss that a trend must remove. On a random walk it often removes a little."""
MAX_INTERACTION_COLUMNS = 16
"""The number of top columns by gain that interaction features may use."""
INTERACTION_SAMPLE_ROWS = 8000
"""The maximum number of rows on which candidate interaction features are ranked."""
MIN_INTERACTION_ROWS = 100
"""A holdout with fewer training rows gets no interaction features."""
MAX_LOW_CARDINALITY_BINS = 6
"""A column needs more bins than this to be used in pairwise interaction features."""


def apply_pipeline_change(holdouts: Holdouts, change: PipelineChange) -> Holdouts:
    """Apply `change` to each holdout, which fits it on its own training rows."""
    task = holdouts[0].task
    if min(task.n_threads, len(holdouts)) == 1 or callable(task.settings.loss):
        return [holdout.with_pipeline_change(change) for holdout in holdouts]
    with ThreadPoolExecutor(task.n_threads) as pool:
        return list(pool.map(lambda holdout: holdout.with_pipeline_change(change), holdouts))


def replay_pipeline_changes(backend: Backend, holdout: Backend) -> Backend:
    """Apply to `backend` the pipeline changes of `holdout` that it does not have yet."""
    for change in holdout.pipeline_changes[len(backend.pipeline_changes) :]:
        backend = backend.with_pipeline_change(change)
    return backend


def has_pipeline_candidates(holdout: Backend) -> bool:
    """Return whether `select_pipeline` has an alternative to try."""
    return holdout.pipeline.has_subset_splits or _has_consistent_trend(holdout)


def select_pipeline(
    config: TrialConfig, trainer: Trainer, *, try_subset_splits: bool = True
) -> TuningTrial:
    """Try high-cardinality columns without and with subset splits, and then a time trend."""
    holdouts, hyperparameters = config
    configs = [config]
    if holdouts[0].pipeline.has_subset_splits:
        reduced_holdouts = apply_pipeline_change(
            holdouts, lambda backend: backend.pipeline.without_subset_splits()
        )
        configs = [TrialConfig(reduced_holdouts, hyperparameters)]
        if try_subset_splits:
            configs.append(config)
    trials = run_trials(configs, f"Trying {hyperparameters.max_leaves} leaves", trainer)
    best_trial = min(trials, key=lambda trial: trial.error)
    if _has_consistent_trend(holdouts[0]):
        return _try_trend(best_trial, trainer)
    return best_trial


def _try_trend(best_trial: TuningTrial, trainer: Trainer) -> TuningTrial:
    """Try boosting from a trend, with and without the time column as a feature."""
    configs = []
    for excludes_time_feature in (False, True):
        change = functools.partial(_add_trend, excludes_time_feature=excludes_time_feature)
        holdouts = apply_pipeline_change(best_trial.holdouts, change)
        configs.append(TrialConfig(holdouts, best_trial.hyperparameters))
    trend_trial = min(run_trials(configs, "Trying a trend", trainer), key=lambda trial: trial.error)
    best_loss = best_trial.error.loss
    if trend_trial.error.loss < best_loss - MIN_TREND_IMPROVEMENT * abs(best_loss):
        return trend_trial
    return best_trial


def _add_trend(backend: Backend, *, excludes_time_feature: bool) -> FeaturePipeline:
    trend = _fit_trend_if_applicable(backend)
    if trend is not None:
        trend = trend._replace(excludes_time_feature=excludes_time_feature)
    return backend.pipeline.with_trend(trend)


def _has_consistent_trend(backend: Backend) -> bool:
    trend = _fit_trend_if_applicable(backend)
    return trend is not None and bool(trend.is_consistent)


def _fit_trend_if_applicable(backend: Backend) -> Trend | None:
    task = backend.task
    if task.target.task != REGRESSION or task.settings.init_model:
        return None
    time_column = find_time_column(backend.dataset, _list_unconstrained_columns(backend))
    return None if time_column is None else fit_trend(backend.dataset, task, time_column)


def _list_unconstrained_columns(backend: Backend) -> list[int]:
    """Return the numeric columns whose raw values are kept and that have no monotone constraint."""
    schema = backend.dataset.schema
    constraints = backend.task.settings.monotone_constraints or {}
    constrained_names = resolve_column_names(
        [column for column, sign in constraints.items() if sign],
        schema.table_column_names,
        "monotone_constraints",
    )
    return [
        column
        for column in backend.dataset.raw_columns
        if schema.names[column] not in constrained_names
    ]


def compute_gain_fractions(run: BoostingRun) -> list[float]:
    """Return each column's fraction of the total split gain of `run`."""
    fit = run.build_result()
    dataset = fit.pipeline.training_dataset
    forest = fit.forest.remap_features(dataset.bin_mapper.features)
    gains = dataset.schema.compute_column_importance(forest, "gain")
    return list(gains / (gains.sum() or 1.0))


def add_interaction_features(holdouts: Holdouts, run: BoostingRun) -> Holdouts:
    """Return `holdouts` with interaction features of the top columns by gain in `run`.

    If no interaction feature is possible, the holdouts are returned unchanged.
    """
    holdout = holdouts[0]
    if not _allows_interaction_features(holdout):
        return holdouts
    gains = compute_gain_fractions(run)
    columns = [column for column in _list_unconstrained_columns(holdout) if gains[column]]
    if len(columns) < 2:
        return holdouts
    columns.sort(key=lambda column: -gains[column])
    hyperparameters = run.hyperparameters

    def add_selected_features(backend: Backend) -> FeaturePipeline:
        features = select_interaction_features(backend, columns, hyperparameters)
        return backend.pipeline.with_interactions(features)

    return apply_pipeline_change(holdouts, add_selected_features)


def add_untuned_interaction_features(backend: Backend, hyperparameters: Hyperparameters) -> Backend:
    """Return `backend` with interaction features for a single booster, if the user enabled them."""
    if not (backend.supports_tuning and _allows_interaction_features(backend)):
        return backend
    return add_interaction_features([backend], _train_screening_run(backend, hyperparameters))[0]


def _allows_interaction_features(backend: Backend) -> bool:
    settings = backend.task.settings
    return settings.allows_interaction_features and backend.n_rows >= MIN_INTERACTION_ROWS


def select_interaction_features(
    backend: Backend, columns: list[int], hyperparameters: Hyperparameters
) -> list[InteractionFeature]:
    """Generate candidates from `columns`, and keep those with the most gain in a short run."""
    task = backend.task.with_settings(n_jobs=1)
    preset = EFFORT_PRESETS[task.settings.effort]
    rows = np.arange(0, backend.n_rows, backend.n_rows // INTERACTION_SAMPLE_ROWS + 1)
    raw_columns = {
        column: backend.dataset.raw_columns[column][rows]
        for column in columns[:MAX_INTERACTION_COLUMNS]
    }
    sample = dataclasses.replace(
        backend.pipeline.training_dataset.take(rows), raw_columns=raw_columns
    )
    if not sample.metadata.row_weights.any():
        return []
    generator = InteractionGenerator(sample.schema.columns, raw_columns)
    gradients = compute_target_gradients(task, sample.metadata).gradients
    bin_mapper = sample.bin_mapper
    pair_features = bin_mapper.features[bin_mapper.n_bins > MAX_LOW_CARDINALITY_BINS]
    candidates = generator.generate_pairs(set(pair_features.tolist()), preset.n_pair_columns)
    candidates += generator.generate_projections(MAX_INTERACTION_COLUMNS, gradients)
    gains = _compute_candidate_gains(task, sample, candidates, hyperparameters)
    top_indices = np.argsort(-gains, kind="stable")[: preset.max_interaction_features]
    return [candidates[index] for index in top_indices if gains[index] > 0]


def _compute_candidate_gains(
    task: Task,
    sample: Dataset,
    candidates: list[InteractionFeature],
    hyperparameters: Hyperparameters,
) -> Array:
    """Train a small booster with all the candidates, and return each one's total split gain."""
    backend = LocalBackend(task, sample).with_pipeline_change(
        lambda backend: backend.pipeline.with_interactions(candidates)
    )
    splits = _train_screening_run(backend, hyperparameters).build_result().forest.split_nodes
    n_features = len(sample.bin_mapper.features)
    gains = np.bincount(splits["feature"], splits["gain"], n_features + len(candidates))
    return gains[n_features:]


def _train_screening_run(backend: Backend, hyperparameters: Hyperparameters) -> BoostingRun:
    """Train a small booster, whose split gains rank the features of `backend`."""
    hyperparameters = dataclasses.replace(
        hyperparameters,
        n_estimators=25,
        learning_rate=0.2,
        max_leaves=16,
        max_features=0.6,
        random_thresholds=False,
    ).with_shared_trees(not has_monotone_constraints(backend.task))
    run = BoostingRun(backend, hyperparameters, use_validation=False)
    Trainer().train("Selecting interaction features", [run])
    return run


def has_monotone_constraints(task: Task) -> bool:
    """Return whether any column is constrained, which rules out multi-output trees."""
    return any((task.settings.monotone_constraints or {}).values())
