"""The hyperparameter search: tunes the pipeline and the tree size, and then tries the variants."""

import dataclasses
from collections.abc import Iterable, Sequence

from gbdt_fast.automl.effort_presets import BoosterVariant, EffortPreset
from gbdt_fast.automl.feature_search import (
    add_interaction_features,
    compute_gain_fractions,
    select_pipeline,
)
from gbdt_fast.automl.trials import (
    Holdouts,
    TrialConfig,
    TuningTrial,
    WeightedEnsemble,
    create_trial_config,
    run_trials,
    select_ensemble,
)
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.trainer import Trainer

MAX_LEAVES_GRID = (4, 10, 31, 90, 255)
INITIAL_MAX_LEAVES = 31
SMALL_DATASET_INITIAL_MAX_LEAVES = 10
SMALL_DATASET_ROWS = 3000
"""A dataset with fewer rows starts from `SMALL_DATASET_INITIAL_MAX_LEAVES`."""
SMALL_DATASET_ROWS_PER_OUTPUT = 20
"""With multi-output trees, this count per output replaces `SMALL_DATASET_ROWS`."""
MIN_CUMULATIVE_RATE_FOR_LARGER_TREES = 10.0
"""Larger trees are tried only if the baseline's cumulative learning rate exceeds this."""
MIN_ROWS_PER_LEAF = 33
"""A larger `max_leaves` is tried only if the dataset has this many rows for each leaf."""
MIN_VARIANT_LEAVES = 3
MAX_OUTPUTS_FOR_SINGLE_OUTPUT_VARIANTS = 32
"""With more outputs, the variants that grow one tree per output are skipped."""
DOMINANT_GAIN_FRACTION = 0.5
"""If one column has more of the gain, `max_features=1.0` is tried.

Splits whose feature sample lacks that column tend to fit noise.
"""


def search_ensemble(
    holdouts: Holdouts, hyperparameters: Hyperparameters, preset: EffortPreset, trainer: Trainer
) -> WeightedEnsemble:
    """Run the tuning trials, and return their best weighted average."""
    n_rows = holdouts[0].n_rows + holdouts[0].n_validation_rows
    task = holdouts[0].task
    baseline_variant, *variants = _select_variants(preset, task.loss.n_outputs)
    hyperparameters = dataclasses.replace(
        hyperparameters,
        max_leaves=_choose_initial_max_leaves(hyperparameters, n_rows, task.loss.n_outputs),
        random_thresholds=baseline_variant.random_thresholds,
    ).with_user_settings(task.settings)
    baseline_trial = select_pipeline(
        create_trial_config(holdouts, hyperparameters), trainer, try_subset_splits=bool(variants)
    )
    trainer.set_checkpoint(baseline_trial.first_run.build_result)
    if not variants:
        return WeightedEnsemble({baseline_trial: 1.0})
    if task.settings.max_leaves is None:
        baseline_trial = _tune_max_leaves(baseline_trial, n_rows, trainer)
    if task.settings.max_features is None:
        baseline_trial = _tune_max_features(baseline_trial, trainer)
    configs = _create_variant_configs(baseline_trial, variants)
    variant_trials = run_trials(configs, "Trying ensemble variants", trainer) if configs else []
    return select_ensemble([baseline_trial, *variant_trials], preset.n_selection_steps)


def _select_variants(preset: EffortPreset, n_outputs: int) -> Sequence[BoosterVariant]:
    if n_outputs == 1:
        return preset.single_output_variants
    variants = preset.multi_output_variants
    if n_outputs > preset.max_outputs_for_search:
        return variants[:1]
    if n_outputs > MAX_OUTPUTS_FOR_SINGLE_OUTPUT_VARIANTS:
        return [variant for variant in variants if not variant.force_single_output_trees]
    return variants


def _choose_initial_max_leaves(
    hyperparameters: Hyperparameters, n_rows: int, n_outputs: int
) -> int:
    if hyperparameters.shared_trees:
        is_small = n_rows < SMALL_DATASET_ROWS_PER_OUTPUT * n_outputs
    else:
        is_small = n_rows < SMALL_DATASET_ROWS
    return SMALL_DATASET_INITIAL_MAX_LEAVES if is_small else INITIAL_MAX_LEAVES


def _tune_max_leaves(trial: TuningTrial, n_rows: int, trainer: Trainer) -> TuningTrial:
    """Step up `MAX_LEAVES_GRID` while the error decreases, or else step down."""
    initial_leaves = trial.hyperparameters.max_leaves
    if trial.cumulative_learning_rate > MIN_CUMULATIVE_RATE_FOR_LARGER_TREES:
        max_leaves = n_rows / MIN_ROWS_PER_LEAF
        larger_sizes = [size for size in MAX_LEAVES_GRID if initial_leaves < size <= max_leaves]
        best_trial = _try_leaf_counts(trial, larger_sizes, trainer)
        if best_trial is not trial:
            return best_trial
    smaller_sizes = [size for size in reversed(MAX_LEAVES_GRID) if size < initial_leaves]
    return _try_leaf_counts(trial, smaller_sizes, trainer)


def _try_leaf_counts(
    best_trial: TuningTrial, leaf_counts: Iterable[int], trainer: Trainer
) -> TuningTrial:
    """Try each value of `max_leaves` in order, until one does not lower the error."""
    for max_leaves in leaf_counts:
        hyperparameters = dataclasses.replace(best_trial.hyperparameters, max_leaves=max_leaves)
        config = create_trial_config(best_trial.holdouts, hyperparameters)
        (trial,) = run_trials([config], f"Trying {max_leaves} leaves", trainer)
        if trial.error >= best_trial.error:
            break
        best_trial = trial
    return best_trial


def _tune_max_features(best_trial: TuningTrial, trainer: Trainer) -> TuningTrial:
    """Try disabling feature sampling, if one column dominates the gain."""
    if max(compute_gain_fractions(best_trial.first_run)) > DOMINANT_GAIN_FRACTION:
        hyperparameters = dataclasses.replace(best_trial.hyperparameters, max_features=1.0)
        config = create_trial_config(best_trial.holdouts, hyperparameters)
        (trial,) = run_trials([config], "Trying all features per split", trainer)
        return best_trial if trial.error >= best_trial.error else trial
    return best_trial


def _create_variant_configs(
    baseline_trial: TuningTrial, variants: Sequence[BoosterVariant]
) -> list[TrialConfig]:
    """Return a configuration per variant, except those that the user's settings make redundant."""
    interaction_holdouts = add_interaction_features(
        baseline_trial.holdouts, baseline_trial.first_run
    )
    configs = [TrialConfig(baseline_trial.holdouts, baseline_trial.hyperparameters)]
    for variant in variants:
        holdouts = interaction_holdouts if variant.use_interactions else baseline_trial.holdouts
        hyperparameters = _apply_variant(baseline_trial.hyperparameters, variant)
        hyperparameters = hyperparameters.with_user_settings(holdouts[0].task.settings)
        config = create_trial_config(holdouts, hyperparameters)
        if config not in configs:
            configs.append(config)
    return configs[1:]


def _apply_variant(baseline: Hyperparameters, variant: BoosterVariant) -> Hyperparameters:
    max_leaves = round(baseline.max_leaves * variant.max_leaves_factor)
    hyperparameters = dataclasses.replace(
        baseline,
        max_leaves=min(max(MIN_VARIANT_LEAVES, max_leaves), MAX_LEAVES_GRID[-1]),
        random_thresholds=variant.random_thresholds,
        min_samples_leaf=variant.min_samples_leaf or baseline.min_samples_leaf,
        max_features=variant.max_features or baseline.max_features,
    )
    if variant.force_single_output_trees:
        return hyperparameters.with_shared_trees(False)
    return hyperparameters
