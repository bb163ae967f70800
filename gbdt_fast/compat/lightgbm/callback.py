"""LightGBM's callback protocol and its standard callbacks.

A callback takes a `CallbackEnv` after each round, or before it if its `before_iteration` attribute
is true. Callbacks run in the order of their `order` attributes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gbdt_fast.errors import InputError


class EvalResult(NamedTuple):
    """One metric on one set. In `cv` it is the mean over the folds, with a standard deviation."""

    dataset_name: str
    metric_name: str
    metric_value: float
    maximize: bool
    metric_std_dev: float | None = None


@dataclasses.dataclass
class CallbackEnv:
    """The argument of a callback. `model` cannot predict until training returns."""

    model: Any
    params: dict[str, Any]
    iteration: int
    begin_iteration: int
    end_iteration: int
    evaluation_result_list: list[EvalResult] | None


class EarlyStopException(Exception):  # noqa: N818
    """Raised by a callback to end training, with the zero-based best round and its results."""

    def __init__(self, best_iteration: int, best_score: list[EvalResult]) -> None:
        super().__init__(best_iteration, best_score)
        self.best_iteration = best_iteration
        self.best_score = best_score


def _format_results(iteration: int, results: Sequence[EvalResult], show_stdv: bool = True) -> str:
    fields = [f"[{iteration + 1}]"]
    for set_name, metric_name, value, _, deviation in results:
        suffix = f" + {deviation:g}" if show_stdv and deviation is not None else ""
        fields.append(f"{set_name}'s {metric_name}: {value:g}{suffix}")
    return "\t".join(fields)


@dataclasses.dataclass(eq=False)
class _LogEvaluation:
    period: int
    show_stdv: bool
    order: ClassVar[int] = 10

    def __call__(self, env: CallbackEnv) -> None:
        if self.period > 0 and env.evaluation_result_list and not (env.iteration + 1) % self.period:
            print(_format_results(env.iteration, env.evaluation_result_list, self.show_stdv))


@dataclasses.dataclass(eq=False)
class _RecordEvaluation:
    history: dict[str, dict[str, list[float]]]
    order: float = 20

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            self.history.clear()
        for set_name, name, value, _, deviation in env.evaluation_result_list or ():
            curves = self.history.setdefault(set_name, {})
            if deviation is None:
                curves.setdefault(name, []).append(value)
            else:
                curves.setdefault(f"{name}-mean", []).append(value)
                curves.setdefault(f"{name}-stdv", []).append(deviation)


@dataclasses.dataclass(eq=False)
class _ResetParameter:
    schedules: dict[str, Any]
    order: ClassVar[int] = 10
    before_iteration: ClassVar[bool] = True

    def __call__(self, env: CallbackEnv) -> None:
        round_index = env.iteration - env.begin_iteration
        round_count = env.end_iteration - env.begin_iteration
        for name, schedule in self.schedules.items():
            if not callable(schedule) and len(schedule) != round_count:
                raise InputError(
                    f"`{name}` needs a value for each of the {round_count} rounds; "
                    f"got {len(schedule)}"
                )
            value = schedule(round_index) if callable(schedule) else schedule[round_index]
            env.model.reset_parameter({name: value})


class _Round(NamedTuple):
    iteration: int
    results: list[EvalResult]


@dataclasses.dataclass(eq=False)
class _EarlyStopping:
    stopping_rounds: int
    first_metric_only: bool
    verbose: bool
    min_delta: float | list[float]
    order: ClassVar[int] = 30

    def __call__(self, env: CallbackEnv) -> None:
        results = env.evaluation_result_list
        if self.stopping_rounds <= 0:
            return
        if not results:
            raise InputError("early stopping needs a validation set and a metric")
        current_round = _Round(env.iteration, results)
        if env.iteration == env.begin_iteration:
            self._best_rounds = [current_round] * len(results)
            self._deltas = self._list_deltas(results)
        for index, result in enumerate(results):
            change = result.metric_value - self._best_rounds[index].results[index].metric_value
            if (change if result.maximize else -change) > self._deltas[index]:
                self._best_rounds[index] = current_round
            is_ignored = result.dataset_name == env.model.training_set_name or (
                self.first_metric_only and result.metric_name != results[0].metric_name
            )
            if not is_ignored:
                self._stop_if_due(env, self._best_rounds[index])

    def _list_deltas(self, results: Sequence[EvalResult]) -> list[float]:
        """Return the minimum improvement of each result."""
        names = list(dict.fromkeys(result.metric_name for result in results))
        deltas = np.ravel(self.min_delta or 0.0)
        if len(deltas) not in (1, len(names)) or (deltas < 0).any():
            raise InputError(
                "`min_delta` must be a number of at least 0, or one for each of the "
                f"{len(names)} metrics; got {self.min_delta}"
            )
        return [deltas[names.index(result.metric_name) % len(deltas)] for result in results]

    def _stop_if_due(self, env: CallbackEnv, best_round: _Round) -> None:
        has_stalled = env.iteration - best_round.iteration >= self.stopping_rounds
        if has_stalled or env.iteration + 1 == env.end_iteration:
            if self.verbose:
                print(f"Stopped after {env.iteration + 1} rounds. The best round is:")
                print(_format_results(*best_round))
            raise EarlyStopException(*best_round)


type Callback = Callable[[CallbackEnv], Any]


def early_stopping(
    stopping_rounds: int,
    first_metric_only: bool = False,
    verbose: bool = True,
    min_delta: float | list[float] = 0.0,
) -> Callback:
    """Create a callback that stops once any metric on any validation set stops improving.

    Args:
        stopping_rounds: The number of rounds without an improvement. 0 or less disables it.
        first_metric_only: Ignore all metrics but the first. The training set is always ignored.
        verbose: Print the best round.
        min_delta: The change that an improvement must exceed, for all metrics or for each.

    Returns:
        The callback, which sets the booster's `best_iteration` and `best_score`.
    """
    return _EarlyStopping(stopping_rounds, first_metric_only, verbose, min_delta)


def log_evaluation(period: int = 1, show_stdv: bool = True) -> Callback:
    """Create a callback that prints the metrics every `period` rounds."""
    return _LogEvaluation(period, show_stdv)


def record_evaluation(eval_result: dict[str, Any]) -> Callback:
    """Create a callback that fills `eval_result` with the learning curves, by set and metric."""
    return _RecordEvaluation(eval_result)


def reset_parameter(**kwargs: Sequence[Any] | Callable[[int], Any]) -> Callback:
    """Create a callback that sets each parameter from a list, or a function, of the round index."""
    return _ResetParameter(kwargs)
