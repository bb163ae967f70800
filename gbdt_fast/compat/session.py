"""Calls `train` for another library's parameters, and reports each round to its callbacks."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gbdt_fast.boosting.trainer import Progress
from gbdt_fast.compat import models
from gbdt_fast.compat.data import EncodedRows
from gbdt_fast.compat.parameters import GradientFunction, TrainingPlan
from gbdt_fast.engine.arrays import Array
from gbdt_fast.model import Model
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.training import train

type RoundListener = Callable[[list[Array]], bool]
"""Receives each validation set's predictions after a round, and returns True to stop training."""


@dataclasses.dataclass
class Session:
    """The training of one model."""

    parameters: Mapping[str, Any]
    """The other library's parameters. A listener may change them between two rounds."""
    translate: Callable[[Mapping[str, Any]], TrainingPlan]
    training_rows: EncodedRows
    validation_sets: Sequence[EncodedRows]
    categorical_indices: Sequence[int]
    model: Model | None
    """The model to continue from. `run` replaces it with the result."""

    def run(self, round_count: int, listener: RoundListener | None) -> Model:
        """Add up to `round_count` rounds. A change of parameters starts another call to `train`."""
        stop_round = round_count + (self.model.n_rounds if self.model else 0)
        if self.categorical_indices and not (self.model and self.model.n_rounds):
            self.validation_sets = list(map(self._mask_unseen_categories, self.validation_sets))
        while True:
            relay = _RoundRelay(self, listener)
            self.model = self._add_rounds(self.translate(self.parameters), stop_round, relay)
            if relay.is_stopped or self.model.n_rounds >= stop_round or not relay.is_outdated:
                return models.with_unseen_as_missing(models.without_required_offset(self.model))

    def _mask_unseen_categories(self, rows: EncodedRows) -> EncodedRows:
        """Make the codes that no training row has missing, as they are for the returned model."""
        matrix = rows.matrix.copy()
        for index in self.categorical_indices:
            is_seen = np.isin(matrix[:, index], self.training_rows.matrix[:, index])
            matrix[~is_seen, index] = np.nan
        return rows._replace(matrix=matrix)

    def _add_rounds(self, plan: TrainingPlan, stop_round: int, relay: _RoundRelay) -> Model:
        init_model = self.model
        if init_model is None and plan.base_score is not None:
            init_model = self.create_initial_model(plan)
        first_round = init_model.n_rounds if init_model else 0
        arguments = plan.settings | self._get_metadata(self.training_rows)
        arguments |= {"init_model": init_model} if init_model else self._get_column_settings()
        if callable(loss := plan.settings["loss"]):
            arguments["loss"] = _restrict_to_training_rows(loss, self.training_rows, plan.weight)
        if relay.listener:
            arguments |= {"callbacks": [relay], "metric": relay.record}
        if relay.listener and self.validation_sets:
            arguments["valid"] = {
                f"set{index}": {"data": rows.matrix, **self._get_metadata(rows)}
                for index, rows in enumerate(self.validation_sets)
            }
        model = train(
            self.training_rows.matrix,
            weight=plan.weight,
            n_estimators=stop_round - first_round,
            on_unknown="ignore",
            verbose=False,
            **arguments,
        )
        return models.with_scaled_gains(model, first_round, plan.gain_scale)

    def create_initial_model(self, plan: TrainingPlan) -> Model:
        """Return a model without trees that predicts the plan's base score, ignoring offsets."""
        rows = self.training_rows
        arguments = plan.settings | self._get_column_settings()
        arguments |= {"weight": plan.weight, "query": rows.query}
        if callable(arguments["loss"]):  # The task's default loss has the same link function.
            del arguments["loss"]
        model = train(rows.matrix, rows.label, n_estimators=0, verbose=False, **arguments)
        return model if plan.base_score is None else models.with_base_score(model, plan.base_score)

    def _get_column_settings(self) -> dict[str, Any]:
        return {
            "features": list(range(self.training_rows.matrix.shape[1])),
            "categorical_features": list(self.categorical_indices) or None,
            "target_encoding": False,
        }

    def _get_metadata(self, rows: EncodedRows) -> dict[str, Any]:
        """Return the metadata arguments of a set. If one set has an offset, all need one."""
        metadata: dict[str, Any] = {"target": rows.label}
        if self.training_rows.query is not None:
            metadata["query"] = rows.query
        if any(other.offset is not None for other in (self.training_rows, *self.validation_sets)):
            metadata["offset"] = np.zeros(len(rows.label)) if rows.offset is None else rows.offset
        return metadata


class _RoundRelay:
    """A metric and a callback for `train`, which together pass predictions to a listener.

    A metric function is not told which set it evaluates. So `record` stores the predictions and
    returns their index as the metric's value, which `Progress.metrics` lists under the set's name.
    """

    def __init__(self, session: Session, listener: RoundListener | None) -> None:
        self.listener = listener
        self.is_stopped = False
        self._session = session
        self._initial_parameters = dict(session.parameters)
        self._predictions: list[Array] = []

    @property
    def is_outdated(self) -> bool:
        """Whether the session's parameters have changed since this call to `train` began."""
        return self._session.parameters != self._initial_parameters

    @property
    def record(self) -> Callable[[Array, Array], float]:
        """The metric function. It refers to no rows, since the model's settings keep it."""
        stored_predictions = self._predictions

        def index(_target: Array, predictions: Array) -> float:
            stored_predictions.append(predictions)
            return len(stored_predictions) - 1

        return index

    def __call__(self, progress: Progress) -> bool:
        assert self.listener
        predictions = [
            self._predictions[int(progress.metrics[f"set{index}_index"])]
            for index in range(len(self._session.validation_sets))
        ]
        self._predictions.clear()
        self.is_stopped = self.listener(predictions)
        return self.is_stopped or self.is_outdated


def _restrict_to_training_rows(
    loss: GradientFunction, rows: EncodedRows, weight: Array | None
) -> GradientFunction:
    """Return a loss that is 0 on other rows, since a user's function may index by training row.

    `train` evaluates the loss on other rows only for reports, which `compat` does not use.
    """
    label = rows.label if weight is None else rows.label[weight > 0]

    def compute_gradients(target: Array, raw_scores: Array) -> tuple[Any, Any]:
        if np.array_equal(target, label):
            return loss(target, raw_scores)
        return np.zeros_like(raw_scores), 0.0

    return compute_gradients


def to_metric_rows(rows: EncodedRows) -> Metadata:
    """Return the labels, weights and queries of a set, as the metric functions take them."""
    return Metadata(
        n_rows=len(rows.label),
        target=np.array(rows.label),
        weight=np.empty(0) if rows.weight is None else np.array(rows.weight),
        auxiliary_columns={} if rows.query is None else {"query": rows.query},
    )


def run_in_lockstep(
    sessions: Sequence[Session], round_count: int, listener: Callable[[list[list[Array]]], bool]
) -> list[Model]:
    """Run the sessions one round at a time, and pass `listener` the predictions of all of them.

    Each session has a thread only so that it can pause between rounds. One runs at a time.
    """
    predictions: list[list[Array]] = [[] for _ in sessions]
    stop_requests: list[bool] = []
    barrier = threading.Barrier(len(sessions), lambda: stop_requests.append(listener(predictions)))
    execution_lock = threading.Lock()

    def run_session(index: int) -> Model:
        def wait_for_round(session_predictions: list[Array]) -> bool:
            predictions[index] = session_predictions
            execution_lock.release()
            try:
                barrier.wait()
            finally:
                execution_lock.acquire()
            return stop_requests[-1]

        with execution_lock:
            try:
                return sessions[index].run(round_count, wait_for_round)
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(len(sessions)) as pool:
        futures = [pool.submit(run_session, index) for index in range(len(sessions))]
        try:
            errors = [future.exception() for future in futures]
        finally:
            barrier.abort()  # After Ctrl-C, this ends the threads at their next round.
    for error in errors:
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [future.result() for future in futures]
