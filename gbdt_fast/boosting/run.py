"""One booster's training: the boosting loop with metric logging and early stopping."""

import copy
import dataclasses
from collections.abc import Iterator

import numpy as np

from gbdt_fast.boosting.backend import Backend, TrainingState
from gbdt_fast.boosting.booster import boost_rounds
from gbdt_fast.boosting.early_stopping import (
    TRAINING_SET_NAME,
    EarlyStoppingTracker,
    evaluate_secondary_sets,
    format_history_key,
)
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.training_plan import BoosterPlan, TrainingPlan
from gbdt_fast.boosting.tree_learners import create_tree_learner
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.settings import NameOrFunction

_MULTI_OUTPUT_COST_PER_OUTPUT = 2
"""The per-row cost of each output of a multi-output tree, in units of one feature."""


class BoostingRun:
    """Trains one booster. It stops early if it has validation rows and `early_stopping_rounds`."""

    def __init__(
        self,
        backend: Backend,
        hyperparameters: Hyperparameters,
        *,
        tolerance: float = 0.0,
        use_validation: bool = True,
        record_training_metrics: bool = True,
    ) -> None:
        """Prepare the run. No tree is grown until `iterate_rounds` is called.

        Args:
            backend: The rows to train on and to validate on.
            hyperparameters: The values to train with.
            tolerance: The relative decrease in the loss that resets the early stopping count.
            use_validation: Whether to evaluate the backend's validation rows, if it has any.
            record_training_metrics: Whether the history includes metrics of the training rows.
        """
        self.backend = backend
        self.hyperparameters = hyperparameters
        self._tolerance = tolerance
        self._record_training_metrics = record_training_metrics
        self._has_validation = use_validation and backend.n_validation_rows > 0
        self._early_stopping_rounds = (
            hyperparameters.early_stopping_rounds if self._has_validation else None
        )
        training_dataset = backend.pipeline.training_dataset
        n_outputs = backend.task.loss.n_outputs
        cost_per_row = len(training_dataset.bin_mapper.features)
        if hyperparameters.shared_trees:
            cost_per_row += _MULTI_OUTPUT_COST_PER_OUTPUT * n_outputs
        self.tree_cost = backend.n_rows * cost_per_row
        """The work to grow one tree, in rows times features."""
        self.trees_per_round = 1 if hyperparameters.shared_trees else n_outputs
        if training_dataset.metadata.initial_scores is None:
            self.base_score = backend.compute_base_score()
        else:
            self.base_score = np.zeros(n_outputs)
        self.rounds: list[list[Tree]] = []
        self.tracker: EarlyStoppingTracker | None = None
        """Set when training starts, if the run has validation rows."""

    @property
    def expected_rounds(self) -> int:
        """The round count at which the run ends, unless the validation metric improves again."""
        n_estimators = self.hyperparameters.n_estimators
        if not self._early_stopping_rounds:
            return n_estimators
        last_improved_round = self.tracker.last_improved_round if self.tracker else 0
        return min(n_estimators, last_improved_round + self._early_stopping_rounds)

    @property
    def is_truncated(self) -> bool:
        """Whether `n_estimators` ended the run while the validation loss was still improving."""
        if not (self.tracker and self._early_stopping_rounds and self.tracker.is_still_improving):
            return False
        stopping_round = self.tracker.last_improved_round + self._early_stopping_rounds
        return stopping_round > self.hyperparameters.n_estimators

    def is_finished(self, _state: TrainingState, /) -> bool:
        """Return whether the last round has been grown. Subclasses may inspect the state."""
        return len(self.rounds) >= self.expected_rounds

    def iterate_rounds(
        self, n_threads: int, *, require_metrics: bool, n_output_workers: int = 1
    ) -> Iterator[dict[str, float]]:
        """Train, and yield each round's metrics by history key.

        With `require_metrics`, the training metrics are computed even if no history records them.
        """
        backend = self.backend
        # A loss may hold state, such as Huber's delta, which concurrent runs must not share.
        task = copy.replace(backend.task, loss=copy.copy(backend.task.loss))
        task = task.with_settings(n_jobs=n_threads)
        state = backend.create_training_state(
            task, self.hyperparameters, self.base_score, n_output_workers
        )
        if self._has_validation:
            evaluator = backend.create_evaluator(task, self.base_score)
            self.tracker = EarlyStoppingTracker(
                task,
                evaluator,
                backend.validation_source.set_name,
                self._tolerance,
                backend.n_validation_rows,
            )
            secondary_evaluators = backend.create_secondary_evaluators(task, self.base_score)
        training_metrics = {}
        if require_metrics or (self._has_validation and self._record_training_metrics):
            training_metrics = _select_training_metrics(task)

        init_model = task.settings.init_model
        first_round = init_model.forest.n_rounds if init_model else 0
        learner = create_tree_learner(task, self.hyperparameters, first_round)
        booster = boost_rounds(state, learner, first_round)
        while not self.is_finished(state):
            trees = next(booster)
            self.rounds.append(trees)
            entries = {
                key: state.compute_training_metric(metric)
                for key, metric in training_metrics.items()
            }
            if self.tracker:
                if secondary_evaluators:
                    entries |= evaluate_secondary_sets(task, secondary_evaluators, trees)
                entries = self.tracker.record_round(evaluator.evaluate_round(trees), entries)
            yield entries

    def build_result(self) -> FitResult:
        """Return the completed rounds, up to the best one if early stopping ran to its end."""
        rounds = self.rounds
        if self.tracker and self._early_stopping_rounds and len(rounds) >= self.expected_rounds:
            rounds = rounds[: self.tracker.best_round]
        pipeline = self.backend.pipeline
        plan = TrainingPlan(
            pipeline.to_spec(),
            (BoosterPlan(dataclasses.replace(self.hyperparameters, n_estimators=len(rounds))),),
            len(rounds),
            self.backend.validation_source.holdout_fraction,
        )
        return FitResult(
            pipeline,
            pipeline.training_dataset.bin_mapper.build_forest(self.base_score, rounds),
            self.hyperparameters.to_settings(self.backend.task.settings),
            plan,
            self.tracker.history if self.tracker else {},
        )


def _select_training_metrics(task: Task) -> dict[str, NameOrFunction]:
    """Return the task's metrics and the loss's default metric, by history key."""
    metrics = task.metrics
    if task.loss.default_metric not in metrics:
        metrics = [*metrics, task.loss.default_metric]
    return {format_history_key(TRAINING_SET_NAME, metric): metric for metric in metrics}
