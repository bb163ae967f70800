"""What a model records about its training."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict


class ValidationResult(TypedDict, total=False):
    """The value of `Model.validation`. It is empty if training had no validation rows.

    Attributes:
        split: A description of the validation rows, for display only.
        rows: The number of validation rows.
        metrics: The validation metrics, by name.
        sets: The metrics of each named validation set, if `valid` was a dict of sets.
        caveat: If present, a reason why the metrics may be optimistic.
    """

    split: str
    rows: int
    metrics: dict[str, float]
    sets: dict[str, dict[str, float]]
    caveat: str


class EnsembleMember(TypedDict):
    """The weight and the tuned settings of one booster in an ensemble."""

    weight: float
    n_estimators: int
    learning_rate: float
    max_leaves: int
    max_features: float
    shared_trees: bool | None
    random_thresholds: bool
    random_state: int
    combinations: bool


class RowFilter(NamedTuple):
    """A Bloom filter of training rows, as `dataset/row_filter.py` builds and queries it."""

    columns: Sequence[int]
    """The indices of the hashed columns."""
    category_counts: Sequence[int]
    """The number of categories that each of `columns` had."""
    hash_count: int
    bits: bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    """Statistics of a training run. An imported model has the defaults."""

    row_count: int = 0
    target_checksum: int | None = None
    """The CRC-32 of the encoded target, by which the report detects the training rows."""
    row_filters: tuple[RowFilter, ...] | None = None
    """Filters of all the rows that the model was trained on, or None if those are unknown."""
    warnings: tuple[str, ...] = ()
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    is_trial_history: bool = False
    """Whether `history` is that of a tuning trial rather than of the model's own trees."""
    validation: ValidationResult = dataclasses.field(default_factory=ValidationResult)
    ensemble: tuple[EnsembleMember, ...] = ()
    drift_profile: dict[str, Any] | None = None
    refit_record: dict[str, Any] | None = None
    """The training plan as JSON, or why there is none. `Model.refit` validates it."""
