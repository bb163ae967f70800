"""Tuning trials: boosters with a high learning rate that are scored on holdouts.

The length of a booster is measured by its cumulative learning rate, `n_rounds * learning_rate`,
which approximately transfers between learning rates.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.early_stopping import TRAINING_SET_NAME, ErrorKey, format_history_key
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.local_evaluator import LocalEvaluator
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.engine.arrays import Array
from gbdt_fast.objectives.metrics import average_defined_values, group_by_metric

TRIAL_LEARNING_RATE = 0.2
TREE_PER_OUTPUT_LEARNING_RATE = 0.35
"""The learning rate of a trial that grows several single-output trees in each round."""
CUMULATIVE_LEARNING_RATE_BOUNDS = (60.0, 300.0)
"""Bounds on a trial's limit of `n_estimators * learning_rate`, which grows with the row count."""
ROWS_PER_CUMULATIVE_LEARNING_RATE = 100
TRIAL_EARLY_STOPPING_ROUNDS = 12
EARLY_STOPPING_TOLERANCE = 2e-4
"""The relative decrease in the validation loss that counts as an improvement."""
MULTI_OUTPUT_ROUNDS_FACTOR = 2
"""Scales the early stopping rounds and the round limit of a trial with multi-output trees.

Such a tree improves only some of the outputs, so more rounds pass without an improvement.
"""
REFIT_LENGTH_FACTOR = 1.25
"""The refit's cumulative learning rate, relative to the best one on a holdout.

More rows and a lower learning rate both delay overfitting.
"""

ROUND_LIMIT_WARNING = (
    "training reached its round limit while the validation loss was still decreasing; pass the "
    "model as `init_model` to continue"
)
NO_IMPROVEMENT_WARNING = (
    "these rows show no significant improvement over `init_model`, so no rounds were added"
)

_REFERENCE_MAX_LEAVES = 31
"""Trials with fewer leaves get a higher round limit: their rounds cost less and achieve less."""
_SIGNIFICANCE_BATCH_COUNT = 16
_SIGNIFICANCE_STANDARD_ERRORS = 2.0

type Holdouts = Sequence[Backend]


class TrialConfig(NamedTuple):
    """The holdouts of a trial, whose pipelines define its features, and its hyperparameters."""

    holdouts: Holdouts
    hyperparameters: Hyperparameters


class TuningTrial:
    """One configuration, trained on each holdout and truncated at the best round on average.

    Each holdout's own best round is partly noise, and would bias its score optimistically.
    """

    def __init__(self, config: TrialConfig, runs: Sequence[BoostingRun]) -> None:
        self.holdouts = config.holdouts
        self.hyperparameters = config.hyperparameters
        self.first_run = runs[0]
        self.trackers = [run.tracker for run in runs if run.tracker]
        best_round = _find_best_mean_round([tracker.errors for tracker in self.trackers])
        self.cumulative_learning_rate = best_round * self.hyperparameters.learning_rate
        loss_key = format_history_key(TRAINING_SET_NAME, self.holdouts[0].task.loss.default_metric)
        training_losses = self.trackers[0].history.get(loss_key, [])[:best_round]
        self.training_loss = training_losses[-1] if training_losses else math.inf
        """The loss's default metric on the first holdout's training rows, at the best round."""
        self.evaluators: list[LocalEvaluator] = []
        """For each holdout, the raw scores of its validation rows at the best round."""
        for holdout, run in zip(self.holdouts, runs, strict=True):
            evaluator = LocalEvaluator(holdout.task, holdout.validation_dataset, run.base_score)
            evaluator.add_rounds(run.rounds[:best_round])
            self.evaluators.append(evaluator)
        self.error = WeightedEnsemble({self: 1.0}).compute_error()


def _find_best_mean_round(curves: Sequence[list[ErrorKey]]) -> int:
    """Return the round of the lowest mean error. Shorter curves repeat their last value."""
    max_length = max(map(len, curves))
    padded_curves = [curve + curve[-1:] * (max_length - len(curve)) for curve in curves]
    metrics, losses = np.mean(padded_curves, axis=0).T
    return int(np.lexsort((losses, metrics))[0])


def run_trials(configs: Sequence[TrialConfig], stage: str, trainer: Trainer) -> list[TuningTrial]:
    """Train each configuration on each of its holdouts."""
    runs_by_config = [
        [
            BoostingRun(
                holdout,
                config.hyperparameters,
                tolerance=EARLY_STOPPING_TOLERANCE,
                record_training_metrics=index == 0,
            )
            for index, holdout in enumerate(config.holdouts)
        ]
        for config in configs
    ]
    trainer.train(stage, [run for runs in runs_by_config for run in runs])
    return [TuningTrial(config, runs) for config, runs in zip(configs, runs_by_config, strict=True)]


def get_trial_learning_rate(hyperparameters: Hyperparameters, n_outputs: int) -> float:
    """Return the learning rate of a trial. The user's `learning_rate` applies only to the refit."""
    has_tree_per_output = n_outputs > 1 and not hyperparameters.shared_trees
    return TREE_PER_OUTPUT_LEARNING_RATE if has_tree_per_output else TRIAL_LEARNING_RATE


def create_trial_config(holdouts: Holdouts, hyperparameters: Hyperparameters) -> TrialConfig:
    """Set the learning rate, the round limit and the early stopping rounds of a trial."""
    task = holdouts[0].task
    learning_rate = get_trial_learning_rate(hyperparameters, task.loss.n_outputs)
    stopping_rounds = TRIAL_EARLY_STOPPING_ROUNDS
    if hyperparameters.shared_trees:
        stopping_rounds *= MULTI_OUTPUT_ROUNDS_FACTOR
    max_cumulative_rate = np.clip(
        holdouts[0].n_rows / ROWS_PER_CUMULATIVE_LEARNING_RATE, *CUMULATIVE_LEARNING_RATE_BOUNDS
    )
    max_cumulative_rate = max_cumulative_rate * stopping_rounds / TRIAL_EARLY_STOPPING_ROUNDS
    max_cumulative_rate *= max(1.0, math.sqrt(_REFERENCE_MAX_LEAVES / hyperparameters.max_leaves))
    hyperparameters = dataclasses.replace(
        hyperparameters,
        learning_rate=learning_rate,
        n_estimators=math.ceil(max_cumulative_rate / learning_rate),
        early_stopping_rounds=task.settings.early_stopping_rounds or stopping_rounds,
    )
    return TrialConfig(holdouts, hyperparameters)


class WeightedEnsemble(NamedTuple):
    """A weighted average of the raw scores of trials that have the same holdout rows."""

    weights: dict[TuningTrial, float]

    @property
    def top_trial(self) -> TuningTrial:
        """The trial with the largest weight."""
        return max(self.weights, key=self.weights.__getitem__)

    def iterate_raw_scores(self) -> Iterator[Array]:
        """Yield the raw scores of each holdout's validation rows."""
        for index in range(len(self.top_trial.holdouts)):
            first_term, *other_terms = (
                weight * trial.evaluators[index].raw_scores
                for trial, weight in self.weights.items()
            )
            yield sum(other_terms, first_term)

    def compute_error(self) -> ErrorKey:
        """Return the mean error over the holdouts."""
        trial = self.top_trial
        errors = [
            tracker.compute_error(evaluator.evaluate_raw_scores(raw_scores))
            for tracker, evaluator, raw_scores in zip(
                trial.trackers, trial.evaluators, self.iterate_raw_scores(), strict=True
            )
        ]
        return ErrorKey(
            metric=sum(error.metric for error in errors) / len(errors),
            loss=sum(error.loss for error in errors) / len(errors),
        )

    def compute_metrics(self) -> dict[str, float]:
        """Return each metric's mean over the holdouts."""
        holdout_metrics = [
            holdout.task.create_metric_input(
                holdout.validation_dataset.metadata, raw_scores
            ).compute_metrics()
            for holdout, raw_scores in self._iterate_scored_holdouts()
        ]
        return {
            name: average_defined_values(values)
            for name, values in group_by_metric(holdout_metrics).items()
        }

    def has_significant_improvement(self) -> bool:
        """Return whether the loss is significantly lower than that of the initial scores.

        The standard error is estimated from batches of the validation rows.
        """
        improvements = [
            improvement
            for holdout, raw_scores in self._iterate_scored_holdouts()
            for improvement in _compute_batch_improvements(holdout, raw_scores)
        ]
        if len(improvements) < _SIGNIFICANCE_BATCH_COUNT:
            return False
        standard_error = np.std(improvements) / math.sqrt(len(improvements))
        return bool(np.mean(improvements) > _SIGNIFICANCE_STANDARD_ERRORS * standard_error)

    def _iterate_scored_holdouts(self) -> Iterator[tuple[Backend, Array]]:
        return zip(self.top_trial.holdouts, self.iterate_raw_scores(), strict=True)


def _compute_batch_improvements(holdout: Backend, raw_scores: Array) -> Iterator[float]:
    """Yield the decrease in the loss for each batch of validation rows. Groups stay whole."""
    loss = holdout.task.loss
    metadata = holdout.task.with_class_weights(holdout.validation_dataset.metadata)
    initial_scores = metadata.build_raw_scores(np.zeros((len(raw_scores), 1)))
    group_ids = np.arange(metadata.n_rows) if metadata.group_ids is None else metadata.group_ids
    batch_indices = np.unique(group_ids, return_inverse=True)[1] % _SIGNIFICANCE_BATCH_COUNT
    for batch_index in range(batch_indices.max() + 1):
        rows = np.flatnonzero(batch_indices == batch_index)
        batch = metadata.take(rows)
        if batch.row_weights.any():
            initial_loss = loss.compute_mean_loss(batch, initial_scores[:, rows].copy(), 1)
            yield initial_loss - loss.compute_mean_loss(batch, raw_scores[:, rows].copy(), 1)


def select_ensemble(trials: Sequence[TuningTrial], n_steps: int) -> WeightedEnsemble:
    """Run greedy ensemble selection with replacement (Caruana et al., 2004).

    Each of `n_steps` steps adds the trial that gives the average the lowest error.
    """
    selected: list[TuningTrial] = []

    def build_extended_ensemble(candidate: TuningTrial) -> WeightedEnsemble:
        counts = Counter([*selected, candidate])
        return WeightedEnsemble(
            {trial: counts[trial] / counts.total() for trial in trials if trial in counts}
        )

    if len(trials) > 1:
        for _ in range(n_steps - 1):
            selected.append(
                min(trials, key=lambda trial: build_extended_ensemble(trial).compute_error())
            )
    return min(map(build_extended_ensemble, trials), key=WeightedEnsemble.compute_error)
