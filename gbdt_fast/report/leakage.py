"""Target leakage detection: finds columns that predict the target almost perfectly on their own."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gbdt_fast.boosting.local_backend import LocalBackend
from gbdt_fast.boosting.single_booster import fit_single_booster
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.dataset.builder import build_training_dataset
from gbdt_fast.dataset.column import CATEGORY
from gbdt_fast.dataset.task import infer_task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.prediction import Predictor
from gbdt_fast.report.statistics import get_default_loss_name
from gbdt_fast.settings import Settings

_MIN_LEAKAGE_SCORE = 0.98
"""A column is reported if its cross-validated AUC or R squared reaches this value."""
_MIN_ROWS = 50
"""With fewer rows, the cross-validated score is too noisy to report."""
_N_FOLDS = 3


class SuspectedLeak(NamedTuple):
    """A column, and the formatted score of a model that was trained on it alone."""

    column_name: str
    score_text: str


def find_suspected_leaks(
    model: Predictor, features: Array, target: Array, column_indices: list[int]
) -> Iterator[SuspectedLeak]:
    """Train a small model on each of `column_indices`, and yield those that score too well."""
    if len(target) < _MIN_ROWS or target.ndim > 1 or len(np.unique(target)) < 2:
        return
    if model.task.is_classification:
        metric, metric_label = "auc", "AUC"
    else:
        metric, metric_label = "r2", "R\N{SUPERSCRIPT TWO}"
    for index in column_indices:
        column = model.schema.columns[index]
        settings = Settings(
            loss=get_default_loss_name(model.target.task),
            categorical_features=[0] if column.kind == CATEGORY else None,
            n_estimators=20,
            learning_rate=0.5,
            min_samples_leaf=2,
        )
        score = _cross_validate(features[:, [index]], target, settings, metric)
        if score >= _MIN_LEAKAGE_SCORE:
            yield SuspectedLeak(column.name, f"{metric_label} {score:.3f}")


def _cross_validate(features: Array, target: Array, settings: Settings, metric: str) -> float:
    dataset = build_training_dataset(features, {"target": target}, settings)
    task = infer_task(dataset, settings)
    folds = LocalBackend(task, task.encode_dataset(dataset)).make_holdouts(1 / _N_FOLDS, _N_FOLDS)
    scores = [fit_single_booster(fold, Trainer()).validation["metrics"][metric] for fold in folds]
    return float(np.mean(scores))
