"""Refits the selected trials on all rows at a lower learning rate, and averages their trees."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from gbdt_fast.automl.effort_presets import EffortPreset
from gbdt_fast.automl.feature_search import replay_pipeline_changes
from gbdt_fast.automl.search import search_ensemble
from gbdt_fast.automl.trials import (
    NO_IMPROVEMENT_WARNING,
    REFIT_LENGTH_FACTOR,
    ROUND_LIMIT_WARNING,
    Holdouts,
    TrialConfig,
    TuningTrial,
    WeightedEnsemble,
    run_trials,
)
from gbdt_fast.boosting.backend import Backend, ScoredModel, TrainingState
from gbdt_fast.boosting.early_stopping import (
    TRAINING_SET_NAME,
    EarlyStoppingTracker,
    evaluate_secondary_sets,
)
from gbdt_fast.boosting.fit_result import FitResult, ValidationScores
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.boosting.training_plan import BoosterPlan, TrainingPlan
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.predictor.forest import concatenate_nodes
from gbdt_fast.feature_engineering.interactions import InteractionFeature
from gbdt_fast.settings import HIGH_EFFORT, LOW_EFFORT, RANKING, Settings
from gbdt_fast.training_summary import EnsembleMember

LEARNING_RATE_BOUNDS = (0.01, 0.2)
MIN_ROUND_BUDGET = 150
"""A member may use this many rounds, even if they exceed `EffortPreset.max_member_cost`."""
MAX_TRAINING_LOSS_RATIO = 1.1
"""A member trains beyond `n_estimators` while its training loss over its trial's exceeds this."""

_COST_PER_OUTPUT = 20
"""The per-row cost of updating one output's gradients and raw scores, in units of one feature."""


class _MemberRun(BoostingRun):
    """The refit of one trial. It trains up to twice as long while it underfits relative to it.

    A low learning rate can need a much larger cumulative learning rate than a high one to find an
    interaction without main effects.
    """

    def __init__(
        self, backend: Backend, hyperparameters: Hyperparameters, trial: TuningTrial, weight: float
    ) -> None:
        super().__init__(backend, hyperparameters, use_validation=False)
        self._trial_training_loss = trial.training_loss
        self.weight = weight

    def is_finished(self, state: TrainingState, /) -> bool:
        if not super().is_finished(state):
            return False
        return (
            not self._is_underfitting(state)
            or len(self.rounds) >= 2 * self.hyperparameters.n_estimators
        )

    def _is_underfitting(self, state: TrainingState) -> bool:
        # The ratio is meaningful only for a positive metric for which lower is better.
        if state.loss.task != RANKING and self._trial_training_loss > 0:
            training_loss = state.compute_training_metric(state.loss.default_metric)
            return training_loss > MAX_TRAINING_LOSS_RATIO * self._trial_training_loss
        return False

    @property
    def _uses_interactions(self) -> bool:
        features = self.backend.pipeline.training_dataset.schema.derived_features
        return any(isinstance(feature, InteractionFeature) for feature in features)

    def to_plan(self) -> BoosterPlan:
        """Return the plan that trains the same rounds again."""
        hyperparameters = dataclasses.replace(self.hyperparameters, n_estimators=len(self.rounds))
        return BoosterPlan(hyperparameters, self.weight, self._uses_interactions)

    def to_summary(self) -> EnsembleMember:
        """Return the record of this member that the model stores."""
        hyperparameters = self.hyperparameters
        return EnsembleMember(
            weight=self.weight,
            n_estimators=len(self.rounds),
            learning_rate=hyperparameters.learning_rate,
            max_leaves=hyperparameters.max_leaves,
            max_features=hyperparameters.max_features,
            shared_trees=hyperparameters.recorded_shared_trees,
            random_thresholds=hyperparameters.random_thresholds,
            random_state=hyperparameters.random_state,
            combinations=self._uses_interactions,
        )


def fit_ensemble(
    backend: Backend,
    holdouts: Holdouts,
    hyperparameters: Hyperparameters,
    preset: EffortPreset,
    trainer: Trainer,
) -> FitResult:
    """Select an ensemble of trials on `holdouts`, and refit its members on `backend`."""
    ensemble = search_ensemble(holdouts, hyperparameters, preset, trainer)
    warnings: tuple[str, ...] = ()
    if backend.task.settings.init_model and not ensemble.has_significant_improvement():
        ensemble = _create_empty_ensemble(holdouts, ensemble.top_trial.hyperparameters, trainer)
        warnings = (NO_IMPROVEMENT_WARNING,)
    elif all(trial.first_run.is_truncated for trial in ensemble.weights):
        warnings = (ROUND_LIMIT_WARNING,)
    trainer.set_checkpoint(ensemble.top_trial.first_run.build_result)
    members = _create_members(backend, ensemble, preset)
    trainer.train("Training", members)
    # The last member's pipeline includes the features of all the others.
    backend = members[-1].backend
    fit = dataclasses.replace(_average_members(backend, members), warnings=warnings)
    if backend.n_validation_rows:
        return fit.with_validation_scores(backend)
    source = holdouts[0].validation_source._replace(
        n_holdouts=len(holdouts), scored_model=ScoredModel.TUNING_TRIALS
    )
    n_holdout_rows = sum(holdout.n_validation_rows for holdout in holdouts)
    return dataclasses.replace(
        fit,
        history=ensemble.top_trial.trackers[0].history,
        is_trial_history=True,
        validation_scores=ValidationScores(source, n_holdout_rows, ensemble.compute_metrics()),
    )


def _create_empty_ensemble(
    holdouts: Holdouts, hyperparameters: Hyperparameters, trainer: Trainer
) -> WeightedEnsemble:
    """Return an ensemble of one trial with no rounds, whose scores are those of `init_model`."""
    config = TrialConfig(holdouts, dataclasses.replace(hyperparameters, n_estimators=0))
    (trial,) = run_trials([config], "Training", trainer)
    return WeightedEnsemble({trial: 1.0})


def _create_members(
    backend: Backend, ensemble: WeightedEnsemble, preset: EffortPreset
) -> list[_MemberRun]:
    """Return a run for each trial, ordered so that each pipeline extends the previous one."""
    trials = sorted(ensemble.weights, key=lambda trial: len(trial.holdouts[0].pipeline_changes))
    members = []
    for index, trial in enumerate(trials):
        if backend.n_validation_rows:  # The trial has already trained on all the training rows.
            backend = trial.holdouts[0]
        else:
            backend = replay_pipeline_changes(backend, trial.holdouts[0])
        learning_rate = _choose_learning_rate(trial, ensemble.weights, preset)
        cumulative_learning_rate = REFIT_LENGTH_FACTOR * trial.cumulative_learning_rate
        hyperparameters = dataclasses.replace(
            trial.hyperparameters,
            learning_rate=learning_rate,
            n_estimators=math.ceil(cumulative_learning_rate / learning_rate),
            early_stopping_rounds=None,
            random_state=trial.hyperparameters.random_state + index,
        )
        members.append(_MemberRun(backend, hyperparameters, trial, ensemble.weights[trial]))
    return members


def _choose_learning_rate(
    trial: TuningTrial, selected_trials: Collection[TuningTrial], preset: EffortPreset
) -> float:
    """Return the learning rate of the refit of `trial`. Homogeneous members get the same rate."""
    holdout = trial.holdouts[0]
    task = holdout.task
    if task.settings.learning_rate:
        return task.settings.learning_rate
    n_outputs = task.loss.n_outputs
    trees_per_round = 1 if trial.hyperparameters.shared_trees else n_outputs
    n_features = len(holdout.dataset.bin_mapper.features)
    cost_per_row = n_features * trees_per_round + _COST_PER_OUTPUT * n_outputs
    round_budget = max(preset.max_member_cost / (holdout.n_rows * cost_per_row), MIN_ROUND_BUDGET)
    reference_trials = selected_trials if _has_homogeneous_members(task) else [trial]
    cumulative_rates = [reference.cumulative_learning_rate for reference in reference_trials]
    preferred_rate = math.sqrt(np.median(cumulative_rates)) / preset.round_factor
    min_rate_within_budget = max(cumulative_rates) / round_budget
    learning_rate = REFIT_LENGTH_FACTOR * max(preferred_rate, min_rate_within_budget)
    # Round to two significant digits.
    return float(f"{np.clip(learning_rate, *LEARNING_RATE_BOUNDS):.2g}")


def _has_homogeneous_members(task: Task) -> bool:
    """Return whether the preset's variants differ only in `random_thresholds` and features."""
    effort = task.settings.effort
    return effort == LOW_EFFORT or (task.loss.n_outputs == 1 and effort != HIGH_EFFORT)


def _average_members(backend: Backend, members: Sequence[_MemberRun]) -> FitResult:
    """Join the members' weighted trees. With validation rows, keep the best prefix."""
    rounds = interleave_rounds(members, [member.weight for member in members])
    base_score = members[0].base_score
    history = {}
    if backend.n_validation_rows:
        tracker = _evaluate_rounds(backend, base_score, rounds)
        rounds = rounds[: tracker.best_round]
        history = tracker.history
    booster_plans = tuple(member.to_plan() for member in members)
    return FitResult(
        backend.pipeline,
        backend.pipeline.training_dataset.bin_mapper.build_forest(base_score, rounds),
        _build_recorded_settings(backend.task, members[0].hyperparameters),
        TrainingPlan(backend.pipeline.to_spec(), booster_plans, len(rounds)),
        history,
        ensemble=tuple(member.to_summary() for member in members),
    )


def interleave_rounds(members: Sequence[BoostingRun], weights: Sequence[float]) -> list[list[Tree]]:
    """Order all rounds by relative position, so that any prefix averages the members' prefixes."""
    positioned_rounds = [
        ((index + 0.5) / len(member.rounds), [_scale_tree(tree, weight) for tree in trees])
        for member, weight in zip(members, weights, strict=True)
        for index, trees in enumerate(member.rounds)
    ]
    positioned_rounds.sort(key=lambda entry: entry[0])
    return [trees for _, trees in positioned_rounds]


def _scale_tree(tree: Tree, weight: float) -> Tree:
    nodes = concatenate_nodes([tree.nodes])  # A copy.
    nodes["value"] *= weight
    return tree._replace(nodes=nodes, values=tree.values * weight)


def _evaluate_rounds(
    backend: Backend, base_score: Array, rounds: Sequence[Sequence[Tree]]
) -> EarlyStoppingTracker:
    """Record the metrics of the training rows and of every validation set after each round."""
    task = backend.task
    evaluator = backend.create_evaluator(task, base_score)
    tracker = EarlyStoppingTracker(task, evaluator, backend.validation_source.set_name)
    secondary_evaluators = {
        TRAINING_SET_NAME: backend.create_training_evaluator(task, base_score),
        **backend.create_secondary_evaluators(task, base_score),
    }
    for trees in rounds:
        metric_values = evaluator.evaluate_round(trees)
        entries = evaluate_secondary_sets(task, secondary_evaluators, trees)
        tracker.record_round(metric_values, entries)
    return tracker


def _build_recorded_settings(task: Task, hyperparameters: Hyperparameters) -> Settings:
    """Return the user's settings, with the tuned values if all the members share them."""
    if not _has_homogeneous_members(task):
        return task.settings
    return dataclasses.replace(
        task.settings,
        learning_rate=hyperparameters.learning_rate,
        max_leaves=hyperparameters.max_leaves,
        min_samples_leaf=hyperparameters.min_samples_leaf,
        l2_regularization=hyperparameters.l2_regularization,
        subsample=hyperparameters.subsample,
        max_features=hyperparameters.max_features,
        shared_trees=hyperparameters.recorded_shared_trees,
    )
