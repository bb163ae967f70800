"""Training with an integer `n_estimators`: one booster, with early stopping only on request."""

import dataclasses
from collections.abc import Callable

from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count

DEFAULT_VALIDATION_FRACTION = 0.1


def fit_single_booster(
    backend: Backend,
    trainer: Trainer,
    add_features: Callable[[Backend, Hyperparameters], Backend] | None = None,
) -> FitResult:
    """Train one booster, holding out rows if early stopping has no validation set.

    `add_features` extends the pipeline after any holdout is made, so it sees no held-out row.
    """
    settings = backend.task.settings
    # Under a log link, the default L2 would dominate the hessians of a target in small units.
    hessian_scale = min(1.0, backend.task.loss.compute_hessian_scale(backend.training_metadata))
    hyperparameters = dataclasses.replace(
        DEFAULT_HYPERPARAMETERS,
        l2_regularization=DEFAULT_HYPERPARAMETERS.l2_regularization * hessian_scale,
    ).with_user_settings(settings)
    if hyperparameters.early_stopping_rounds and not backend.n_validation_rows:
        holdouts = backend.make_holdouts(
            settings.validation_fraction or DEFAULT_VALIDATION_FRACTION
        )
        if not holdouts:
            raise InputError(
                "`early_stopping_rounds` requires a holdout, but "
                f"{format_count(backend.n_rows, 'row')} cannot be split; provide more rows, "
                "groups or distinct times, or pass `valid`"
            )
        backend = holdouts[0]
    if add_features:
        backend = add_features(backend, hyperparameters)
    run = BoostingRun(backend, hyperparameters)
    trainer.train("Training", [run])
    return run.build_result().with_validation_scores(backend)
