"""The outcome of every choice in a fit, from which `Model.refit` trains without a search."""

import dataclasses
from typing import NamedTuple

from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.feature_engineering.feature_specs import PipelineSpec


class BoosterPlan(NamedTuple):
    """One booster. `hyperparameters.n_estimators` is the exact number of its rounds."""

    hyperparameters: Hyperparameters
    weight: float = 1.0
    uses_interactions: bool = True
    """Whether the booster sees the pipeline's interaction features, if there are any."""


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """The features, the boosters and the rows that they train on."""

    pipeline: PipelineSpec
    boosters: tuple[BoosterPlan, ...]
    n_rounds: int
    """The number of the boosters' interleaved rounds that the model keeps."""
    holdout_fraction: float | None = None
    """The fraction of the rows that `pipeline` and `boosters` exclude, if any."""
    final_booster: Hyperparameters | None = None
    """The rounds that are then added on all rows, including the holdout."""
    calibration_plan: TrainingPlan | None = None
    """With `intervals`, the plan that was chosen without the calibration rows."""
