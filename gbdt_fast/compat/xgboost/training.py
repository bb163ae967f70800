"""XGBoost's `train`."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.compat import models
from gbdt_fast.compat.data import EncodedRows
from gbdt_fast.compat.parameters import TrainingPlan, make_training_plan
from gbdt_fast.compat.session import Session, to_metric_rows
from gbdt_fast.compat.xgboost import objectives
from gbdt_fast.compat.xgboost.callback import (
    EarlyStopping,
    EvalsLog,
    EvaluationMonitor,
    TrainingCallback,
)
from gbdt_fast.compat.xgboost.core import Booster, DMatrix, to_offset
from gbdt_fast.compat.xgboost.parameters import (
    DEFAULTS,
    normalize_parameters,
    translate_tree_settings,
    warn_about_unknown_parameters,
)
from gbdt_fast.engine.arrays import Array
from gbdt_fast.setting_types import make_integer_type

type DMatrixFunction = Callable[[Array, DMatrix], Any]


class _Trainer:
    """The session that trains one `Booster`, and its evaluation and callbacks."""

    def __init__(
        self,
        booster: Booster,
        dtrain: DMatrix,
        evals: Sequence[tuple[DMatrix, str]],
        obj: DMatrixFunction | None,
        custom_metric: DMatrixFunction | None,
    ) -> None:
        self.history: EvalsLog = {}
        self._booster = booster
        self._dtrain = dtrain
        self._evals = evals
        self._obj = obj
        self._custom_metric = custom_metric
        encoder = booster.encoder
        rows = dtrain.encode(encoder)
        sets = [rows if matrix is dtrain else matrix.encode(encoder) for matrix, _ in evals]
        self._metric_rows = list(map(to_metric_rows, sets))
        self._session = Session(
            booster.params, self._translate, rows, sets, encoder.categorical_indices, booster.model
        )
        if any(other.offset is not None for other in (rows, *sets)):
            self._convert_base_margins()

    def _convert_base_margins(self) -> None:
        """Subtract the base score, which XGBoost uses only for rows without a `base_margin`."""
        session = self._session
        session.model = session.model or session.create_initial_model(
            self._translate(session.parameters)
        )
        base_score = models.get_base_score(session.model)

        def convert_rows(rows: EncodedRows) -> EncodedRows:
            if rows.offset is None:
                return rows
            return rows._replace(offset=to_offset(rows.offset, base_score))

        session.training_rows = convert_rows(session.training_rows)
        session.validation_sets = list(map(convert_rows, session.validation_sets))

    def _translate(self, given_parameters: Mapping[str, Any]) -> TrainingPlan:
        parameters = {**DEFAULTS, **given_parameters}
        rows = self._session.training_rows
        obj = self._obj

        def compute_gradients(_label: Array, raw_scores: Array) -> tuple[Array, Array]:
            assert obj
            gradients, hessians = obj(raw_scores, self._dtrain)
            return np.reshape(gradients, raw_scores.shape), np.reshape(hessians, raw_scores.shape)

        settings = translate_tree_settings(parameters, self._booster.encoder)
        custom_loss = compute_gradients if obj else None
        objective = objectives.translate_objective(parameters, rows, custom_loss)
        self._metrics = objectives.create_metrics(parameters) if self._evals else {}
        return make_training_plan(objective, settings, rows)

    def run(self, round_count: int, callbacks: Sequence[TrainingCallback]) -> Booster:
        """Train, and return the booster that the callbacks' `after_training` returns."""
        booster, history = self._booster, self.history
        epochs = iter(range(round_count))

        def start_round(epoch: int) -> bool:
            return any(callback.before_iteration(booster, epoch, history) for callback in callbacks)

        def finish_round(set_predictions: list[Array]) -> bool:
            epoch = next(epochs)
            self._record_metrics(set_predictions)
            if any(callback.after_iteration(booster, epoch, history) for callback in callbacks):
                return True
            return epoch + 1 < round_count and start_round(epoch + 1)

        for callback in callbacks:
            callback.before_training(booster)
        listener = finish_round if callbacks or self._evals else None
        booster.model = self._session.run(0 if start_round(0) else round_count, listener)
        for callback in callbacks:
            booster = callback.after_training(booster)
        return booster

    def _record_metrics(self, set_predictions: Sequence[Array]) -> None:
        objective_name = self._booster.params["objective"]
        for (matrix, set_name), rows, predictions in zip(
            self._evals, self._metric_rows, set_predictions, strict=True
        ):
            values = {name: compute(rows, predictions) for name, compute in self._metrics.items()}
            if self._custom_metric:
                if self._obj or objective_name == "binary:logitraw":
                    predictions = objectives.to_raw_scores(objective_name, predictions)
                elif objective_name == "multi:softmax":
                    predictions = predictions.argmax(axis=1)
                output = self._custom_metric(predictions, matrix)
                values |= dict(output if isinstance(output, list) else [output])
            for name, value in values.items():
                self.history.setdefault(set_name, {}).setdefault(name, []).append(float(value))


def train(
    params: Any,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    evals: Sequence[tuple[DMatrix, str]] | None = None,
    *,
    obj: DMatrixFunction | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: dict[str, Any] | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: Booster | str | os.PathLike[str] | None = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: DMatrixFunction | None = None,
) -> Booster:
    """Train a booster.

    Args:
        params: XGBoost's parameters, as a dict or a list of pairs.
        dtrain: The training rows.
        num_boost_round: The number of rounds to add.
        evals: Pairs of a validation set and its name.
        obj: A custom objective, `f(raw_scores, dtrain) -> (gradients, hessians)`.
        maximize: Whether greater is better, for `early_stopping_rounds`.
        early_stopping_rounds: Stop once the last metric on the last set has not improved for this
            many rounds. All rounds are kept.
        evals_result: A dict to fill with the learning curves, by set and by metric.
        verbose_eval: Print the metrics in every round, or in every round of this period.
        xgb_model: A booster, or a file from its `save_model`, to continue from.
        callbacks: Instances of `callback.TrainingCallback`.
        custom_metric: `f(predictions, matrix) -> (name, value)`. With `obj` it gets raw scores.

    Returns:
        The booster.

    Raises:
        InputError: If the data or a parameter is invalid or unsupported.
    """
    parameters = normalize_parameters(params)
    warn_about_unknown_parameters(parameters)
    if xgb_model is None:
        booster = Booster()
        booster.encoder = dtrain.create_encoder()
    elif isinstance(xgb_model, Booster):
        booster = copy.copy(xgb_model)
    else:
        booster = Booster(model_file=xgb_model)
    vars(booster).pop("best_iteration", None)
    booster.params = {"objective": DEFAULTS["objective"]} | booster.params | parameters
    all_callbacks = list(callbacks or ())
    if verbose_eval and evals:
        all_callbacks.append(EvaluationMonitor(period=int(verbose_eval)))
    if early_stopping_rounds:
        all_callbacks.append(EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
    trainer = _Trainer(booster, dtrain, list(evals or ()), obj, custom_metric)
    round_count = make_integer_type(0).validate("num_boost_round", num_boost_round)
    booster = trainer.run(round_count, all_callbacks)
    if evals_result is not None:
        evals_result.update(trainer.history)
    return booster
