"""Trains the features and boosters of a `TrainingPlan`, with no search or early stopping."""

from gbdt_fast.automl.ensemble import interleave_rounds
from gbdt_fast.automl.large_table import add_rounds_on_all_rows
from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.run import BoostingRun
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.boosting.training_plan import TrainingPlan
from gbdt_fast.errors import InputError
from gbdt_fast.feature_engineering.pipeline import FeaturePipeline
from gbdt_fast.formatting import format_count

NO_TREND_WARNING = "the model's trend is omitted, because `time` has too few distinct values"


def fit_plan(backend: Backend, plan: TrainingPlan, trainer: Trainer) -> FitResult:
    """Repeat `plan` on the rows of `backend`. On its original rows, the trees are the same."""
    if plan.holdout_fraction:
        backend = _make_holdout(backend, plan.holdout_fraction)
    base_backend = backend.with_pipeline_change(
        lambda rows: FeaturePipeline(rows.dataset, rows.task, plan.pipeline)
    )
    backend = base_backend.with_pipeline_change(
        lambda rows: rows.pipeline.with_specified_interactions(plan.pipeline)
    )
    runs = [
        BoostingRun(
            backend if booster.uses_interactions else base_backend,
            booster.hyperparameters,
            use_validation=False,
        )
        for booster in plan.boosters
    ]
    trainer.train("Training", runs)
    rounds = interleave_rounds(runs, [booster.weight for booster in plan.boosters])
    pipeline = backend.pipeline
    bin_mapper = pipeline.training_dataset.bin_mapper
    lacks_trend = plan.pipeline.trend_column is not None and pipeline.trend is None
    fit = FitResult(
        pipeline,
        bin_mapper.build_forest(runs[0].base_score, rounds[: plan.n_rounds]),
        backend.task.settings,
        plan,
        warnings=(NO_TREND_WARNING,) if lacks_trend else (),
    ).with_validation_scores(backend)
    if plan.final_booster:
        fit = add_rounds_on_all_rows(fit, backend, plan.final_booster, trainer)
    return fit


def _make_holdout(backend: Backend, fraction: float) -> Backend:
    holdouts = backend.make_holdouts(fraction)
    if not holdouts:
        raise InputError(
            f"the model was trained with a holdout, but the {format_count(backend.n_rows, 'row')} "
            "of `data` cannot be split; provide more rows, groups or distinct times"
        )
    return holdouts[0]
