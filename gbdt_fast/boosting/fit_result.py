"""The result of training, before it becomes a `Model`."""

import dataclasses
from typing import NamedTuple, Self

from gbdt_fast.boosting.backend import DEFAULT_VALIDATION_SET_NAME, Backend, ValidationSource
from gbdt_fast.boosting.training_plan import TrainingPlan
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.feature_engineering.pipeline import FeaturePipeline
from gbdt_fast.settings import Settings
from gbdt_fast.training_summary import EnsembleMember, ValidationResult


class ValidationScores(NamedTuple):
    """Metrics on validation rows, and the origin of those rows."""

    source: ValidationSource
    n_rows: int
    metrics: dict[str, float]
    metrics_by_set: dict[str, dict[str, float]] | None = None
    """The metrics of every set, if the user named the sets."""


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """A forest, the pipeline whose binned features it splits on, and its validation results."""

    pipeline: FeaturePipeline
    forest: Forest
    settings: Settings
    """The settings that the model records."""
    plan: TrainingPlan
    """How to train `pipeline` and `forest` again without a search."""
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    is_trial_history: bool = False
    """Whether `history` is that of a tuning trial rather than of `forest`."""
    validation_scores: ValidationScores | None = None
    ensemble: tuple[EnsembleMember, ...] = ()
    """The boosters that `forest` is a weighted average of."""
    warnings: tuple[str, ...] = ()

    @property
    def validation(self) -> ValidationResult:
        """`validation_scores` in the format of `Model.validation`."""
        scores = self.validation_scores
        if scores is None:
            return ValidationResult()
        result = ValidationResult(
            split=scores.source.describe(), rows=scores.n_rows, metrics=scores.metrics
        )
        if scores.metrics_by_set is not None:
            result["sets"] = scores.metrics_by_set
        return result

    def predict_raw_scores(self, dataset: Dataset) -> Array:
        """Return the raw scores of rows that were not trained on, of shape (n_outputs, n_rows)."""
        return self.pipeline.transform(dataset).predict_raw_scores(self.forest)

    def with_validation_scores(self, backend: Backend) -> Self:
        """Return a copy with the metrics on the validation rows of `backend`, if it has any."""
        if not backend.n_validation_rows:
            return self
        source = backend.validation_source
        metrics = backend.evaluate_forest(self.forest)
        metrics_by_set = None
        if source.set_name != DEFAULT_VALIDATION_SET_NAME or backend.secondary_sets:
            metrics_by_set = {source.set_name: metrics}
            for name, secondary_backend in backend.secondary_sets.items():
                metrics_by_set[name] = secondary_backend.evaluate_forest(self.forest)
        scores = ValidationScores(source, backend.n_validation_rows, metrics, metrics_by_set)
        return dataclasses.replace(self, validation_scores=scores)
