"""AutoML without a hyperparameter search: one booster, stopped early and refit on all rows.

It is used for large datasets, on a cluster, and when no rows can be held out.
"""

import dataclasses
import math

from gbdt_fast.automl.feature_search import (
    has_pipeline_candidates,
    replay_pipeline_changes,
    select_pipeline,
)
from gbdt_fast.automl.trials import (
    EARLY_STOPPING_TOLERANCE,
    NO_IMPROVEMENT_WARNING,
    REFIT_LENGTH_FACTOR,
    ROUND_LIMIT_WARNING,
    TrialConfig,
    get_trial_learning_rate,
)
from gbdt_fast.boosting.backend import Backend, ScoredModel
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer

MAX_CUMULATIVE_LEARNING_RATE = 300.0
"""The limit on `n_estimators * learning_rate` with early stopping."""
UNVALIDATED_CUMULATIVE_LEARNING_RATE = 6.0
"""The value of `n_estimators * learning_rate` when no rows can be held out."""
PIPELINE_TRIAL_ROUNDS = 40
"""The rounds of a pipeline trial: enough to show whether categorical subset splits help."""
EXTRA_ROUNDS_FRACTION = 0.1
"""The rounds that are added on all rows, as a fraction of those kept by early stopping."""

NO_HOLDOUT_WARNING = (
    "no rows could be held out, as with a single group or time, so the number of rounds was not "
    "validated"
)
_MIN_ROWS_FOR_WARNING = 20
"""With fewer rows, the lack of a holdout is expected and raises no warning."""


def fit_untuned_booster(
    backend: Backend, holdout_fraction: float, hyperparameters: Hyperparameters, trainer: Trainer
) -> FitResult:
    """Train one booster. It stops early on the validation rows, or else on a holdout."""
    if backend.n_validation_rows:
        backend = _select_pipeline_if_supported(backend, hyperparameters, trainer)
        return _fit_with_early_stopping(backend, hyperparameters, trainer)
    holdouts = backend.make_holdouts(holdout_fraction)
    if not holdouts:
        return _fit_without_validation(backend, hyperparameters, trainer)
    holdout = _select_pipeline_if_supported(holdouts[0], hyperparameters, trainer)
    fit = _fit_with_early_stopping(holdout, hyperparameters, trainer)
    trainer.set_checkpoint(lambda: fit)
    return _refit_on_all_rows(fit, backend, holdout, hyperparameters, trainer)


def _select_pipeline_if_supported(
    backend: Backend, hyperparameters: Hyperparameters, trainer: Trainer
) -> Backend:
    """Return `backend` with the best pipeline in short trials, if there is a choice."""
    if not (backend.supports_tuning and has_pipeline_candidates(backend)):
        return backend
    trial_hyperparameters = dataclasses.replace(
        hyperparameters,
        n_estimators=PIPELINE_TRIAL_ROUNDS,
        learning_rate=get_trial_learning_rate(hyperparameters, backend.task.loss.n_outputs),
    )
    return select_pipeline(TrialConfig([backend], trial_hyperparameters), trainer).holdouts[0]


def _fit_with_early_stopping(
    backend: Backend, hyperparameters: Hyperparameters, trainer: Trainer
) -> FitResult:
    run = _create_run(backend, hyperparameters, MAX_CUMULATIVE_LEARNING_RATE)
    trainer.train("Training", [run])
    warnings = (ROUND_LIMIT_WARNING,) if run.is_truncated else ()
    return _build_automl_result(run, warnings).with_validation_scores(backend)


def _fit_without_validation(
    backend: Backend, hyperparameters: Hyperparameters, trainer: Trainer
) -> FitResult:
    """Train a fixed number of rounds, or none if they would be added to `init_model`."""
    warnings: tuple[str, ...]
    if backend.task.settings.init_model:
        cumulative_learning_rate = 0.0
        warnings = (NO_IMPROVEMENT_WARNING,)
    else:
        cumulative_learning_rate = UNVALIDATED_CUMULATIVE_LEARNING_RATE
        warnings = (NO_HOLDOUT_WARNING,) if backend.n_rows >= _MIN_ROWS_FOR_WARNING else ()
    run = _create_run(backend, hyperparameters, cumulative_learning_rate)
    trainer.train("Training", [run])
    return _build_automl_result(run, warnings)


def _refit_on_all_rows(
    fit: FitResult,
    backend: Backend,
    holdout: Backend,
    hyperparameters: Hyperparameters,
    trainer: Trainer,
) -> FitResult:
    """Train on the held-out rows too: from scratch with `time`, and otherwise by adding rounds."""
    cumulative_learning_rate = fit.forest.n_rounds * hyperparameters.learning_rate
    if "time" in backend.dataset.metadata_columns:
        # The held-out rows are the most relevant to a forecast, so every round must see them.
        backend = replay_pipeline_changes(backend, holdout)
        run = _create_run(backend, hyperparameters, REFIT_LENGTH_FACTOR * cumulative_learning_rate)
        trainer.train("Training on all rows", [run])
        refit = run.build_result()
        return dataclasses.replace(
            _mark_scored_before_refit(fit),
            pipeline=refit.pipeline,
            forest=refit.forest,
            plan=refit.plan,
        )
    # The extra rounds use half the learning rate.
    hyperparameters = _with_cumulative_learning_rate(
        dataclasses.replace(hyperparameters, learning_rate=hyperparameters.learning_rate / 2),
        EXTRA_ROUNDS_FRACTION * cumulative_learning_rate / 2,
    )
    return add_rounds_on_all_rows(fit, holdout, hyperparameters, trainer)


def add_rounds_on_all_rows(
    fit: FitResult, holdout: Backend, hyperparameters: Hyperparameters, trainer: Trainer
) -> FitResult:
    """Continue boosting `fit` on the training rows and the validation rows of `holdout`."""
    run = BoostingRun(holdout.merge_holdout(fit.forest), hyperparameters)
    trainer.train("Adding rounds on all rows", [run])
    return dataclasses.replace(
        _mark_scored_before_refit(fit),
        forest=fit.forest + run.build_result().forest,
        plan=dataclasses.replace(fit.plan, final_booster=hyperparameters),
    )


def _mark_scored_before_refit(fit: FitResult) -> FitResult:
    assert fit.validation_scores is not None
    source = fit.validation_scores.source._replace(scored_model=ScoredModel.BEFORE_REFIT)
    return dataclasses.replace(fit, validation_scores=fit.validation_scores._replace(source=source))


def _with_cumulative_learning_rate(
    hyperparameters: Hyperparameters, cumulative_learning_rate: float
) -> Hyperparameters:
    n_estimators = math.ceil(round(cumulative_learning_rate / hyperparameters.learning_rate, 6))
    return dataclasses.replace(hyperparameters, n_estimators=n_estimators)


def _create_run(
    backend: Backend, hyperparameters: Hyperparameters, cumulative_learning_rate: float
) -> BoostingRun:
    hyperparameters = _with_cumulative_learning_rate(hyperparameters, cumulative_learning_rate)
    return BoostingRun(backend, hyperparameters, tolerance=EARLY_STOPPING_TOLERANCE)


def _build_automl_result(run: BoostingRun, warnings: tuple[str, ...]) -> FitResult:
    """Return the run's result, with settings that reproduce it when passed to `train`."""
    fit = run.build_result()
    settings = dataclasses.replace(fit.settings, n_estimators="auto")
    return dataclasses.replace(fit, settings=settings, warnings=warnings)
