"""Early stopping: the history of the validation metrics, and the best round so far."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gbdt_fast.boosting.backend import DEFAULT_VALIDATION_SET_NAME, ValidationEvaluator
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.metrics import METRICS, get_metric_name
from gbdt_fast.settings import NameOrFunction

TRAINING_SET_NAME = "train"
"""The prefix of the training rows' keys in the history."""

_MIN_RECENT_IMPROVEMENT = 0.01
"""The relative decrease over the last quarter of the rounds at which a loss is still improving."""
_NEGLIGIBLE_LOSS_FRACTION = 0.03
"""Below this fraction of the initial loss, further improvement is considered irrelevant."""
_LOSS_FLOOR_ROWS = 50
"""The tolerance is relative to at least the initial loss of this many validation rows.

On separable classes the loss decreases indefinitely, by less than a small validation set resolves.
"""


class ErrorKey(NamedTuple):
    """A sort key for models. Both values are signed so that lower is better."""

    metric: float
    loss: float


def format_history_key(set_name: str, metric: NameOrFunction) -> str:
    """Return a key of `Model.history`, such as "valid_rmse"."""
    return f"{set_name}_{get_metric_name(metric)}"


class EarlyStoppingTracker:
    """Records the results of `ValidationEvaluator.evaluate_round`, and tracks the best round."""

    def __init__(
        self,
        task: Task,
        evaluator: ValidationEvaluator,
        set_name: str = DEFAULT_VALIDATION_SET_NAME,
        tolerance: float = 0.0,
        n_validation_rows: int = 1,
    ) -> None:
        """Record the metrics of `evaluator` before the first round.

        `tolerance` is the relative decrease that counts as an improvement. It is ignored if the
        user chose the metric.
        """
        initial_values = evaluator.evaluate_round([])
        self._history_keys = [format_history_key(set_name, metric) for metric in task.metrics]
        self._is_custom_metric = callable(task.metrics[0])
        self._has_user_metric = bool(task.settings.metrics)
        self._metric_sign = -1 if evaluator.greater_is_better else 1
        self._loss_sign = -1 if METRICS[task.loss.default_metric].greater_is_better else 1
        self._initial_metric = (
            math.inf if math.isnan(initial_values[0]) else self._metric_sign * initial_values[0]
        )
        self._tolerance = 0.0 if self._has_user_metric else tolerance
        initial_error = self.compute_error(initial_values)
        self._best_error = initial_error
        self._last_improved_error = initial_error
        self._loss_floor = abs(initial_error.loss) * _LOSS_FLOOR_ROWS / n_validation_rows
        self.best_round = 0
        self.last_improved_round = 0
        """The latest round that improved on the previous such round by more than the tolerance."""
        self.errors = [initial_error]
        """The error before the first round, and after each round."""
        self.history: dict[str, list[float]] = {}

    @property
    def is_still_improving(self) -> bool:
        """Whether the last quarter of the rounds clearly reduced a loss that is not negligible."""
        earlier_loss = self.errors[len(self.errors) * 3 // 4].loss
        best_loss = self._best_error.loss
        return abs(best_loss) > _NEGLIGIBLE_LOSS_FRACTION * abs(
            self.errors[0].loss
        ) and earlier_loss - best_loss > _MIN_RECENT_IMPROVEMENT * abs(best_loss)

    def compute_error(self, metric_values: list[float]) -> ErrorKey:
        """Convert an evaluator's result into a sort key.

        The first metric takes precedence if the user chose it. The loss breaks ties, and decides
        while that metric is no better than the base score's, as with accuracy on a rare class.
        """
        loss = self._loss_sign * metric_values[-1]
        if not self._has_user_metric:
            return ErrorKey(loss, loss)
        metric = self._metric_sign * metric_values[0]
        # `min` keeps its first argument when `metric` is NaN.
        return ErrorKey(min(self._initial_metric, metric), loss)

    def record_round(
        self, metric_values: list[float], extra_entries: Mapping[str, float]
    ) -> dict[str, float]:
        """Record an evaluator's result and other sets' entries. Return the round's entries."""
        if math.isnan(metric_values[0]) and not self._is_custom_metric:
            raise InputError(
                f"{self._history_keys[0]} is undefined: the validation rows may have a single "
                "class or target value, or a target outside the metric's range"
            )
        entries = dict(zip(self._history_keys, metric_values, strict=False))
        entries.update(extra_entries)
        for key, value in entries.items():
            self.history.setdefault(key, []).append(value)
        self._record_error(self.compute_error(metric_values))
        return entries

    def _record_error(self, error: ErrorKey) -> None:
        round_number = len(self.errors)
        self.errors.append(error)
        if error < self._best_error:
            self.best_round = round_number
            self._best_error = error
        reference = self._last_improved_error
        margin = 0.0
        if self._tolerance:
            margin = self._tolerance * max(abs(reference.metric), self._loss_floor)
        if error < (reference.metric - margin, reference.loss):
            self.last_improved_round = round_number
            self._last_improved_error = error


def evaluate_secondary_sets(
    task: Task, evaluators: Mapping[str, ValidationEvaluator], trees: Sequence[Tree]
) -> dict[str, float]:
    """Add a round to sets that do not affect early stopping, and return their history entries."""
    return {
        format_history_key(set_name, metric): value
        for set_name, evaluator in evaluators.items()
        for metric, value in zip(task.metrics, evaluator.evaluate_round(trees), strict=False)
    }
