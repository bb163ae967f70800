"""The learning task: a target, a loss and settings that have been validated together."""

import dataclasses
from typing import Any

import numpy as np

from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.memory_check import check_memory
from gbdt_fast.dataset.metadata_encoding import validate_rows
from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.target_inference import infer_target
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.errors import InputError
from gbdt_fast.io.column_values import to_canonical_string
from gbdt_fast.objectives import links
from gbdt_fast.objectives.base import Loss
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME
from gbdt_fast.objectives.losses import make_loss
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.metrics import ScoredRows, validate_metric
from gbdt_fast.objectives.multi_output import MultiOutputLoss
from gbdt_fast.settings import CLASSIFICATION, RANKING, REGRESSION, SURVIVAL, Settings

ZERO_WEIGHTS_MESSAGE = "`class_weight` gives every row a weight of zero"

_DEFAULT_LOSS_NAMES = {CLASSIFICATION: "log_loss", RANKING: "lambdarank", SURVIVAL: "cox"}


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A target with its loss and settings. It encodes targets, and decodes raw scores."""

    target: Target
    loss: Loss
    settings: Settings

    @classmethod
    def from_target(cls, target: Target, settings: Settings) -> Task:
        """Create the task for `target` with the loss `settings.loss`, which must be set."""
        loss = make_loss(settings, target.task, target.classes.shape[-1])
        if target.target_columns:
            if loss.n_outputs > 1 or loss.name == CUSTOM_LOSS_NAME:
                raise InputError(
                    "a multi-output target supports neither multiple values of `quantile` nor a "
                    "custom `loss`"
                )
            loss = MultiOutputLoss(loss, target.target_names)
        loss.scales = target.scales
        return cls(target, loss, settings)

    def with_settings(self, **changes: Any) -> Task:
        """Return a copy with other settings. The loss is reused, so it must not depend on them."""
        return Task(self.target, self.loss, dataclasses.replace(self.settings, **changes))

    def with_threshold(self, threshold: float) -> Task:
        """Return a copy that predicts the positive class above the probability `threshold`."""
        if self.target.classes.shape[-1] != 2:
            raise InputError("`threshold` needs a binary classification model, with two classes")
        target = dataclasses.replace(self.target, threshold=threshold)
        return Task(target, self.loss, self.settings)

    @property
    def n_threads(self) -> int:
        return resolve_thread_count(self.settings.n_jobs)

    @property
    def is_classification(self) -> bool:
        return self.target.task == CLASSIFICATION

    @property
    def has_multi_output_trees(self) -> bool:
        """Whether each round grows one tree for all outputs, instead of one tree per output."""
        return bool(self.settings.shared_trees) and self.loss.n_outputs > 1

    @property
    def metrics(self) -> list[Any]:
        """The metrics to record: those in the settings, or else the loss's default metric."""
        return self.settings.metrics or [self.loss.default_metric]

    @property
    def output_names(self) -> list[str]:
        """The name of each output: its class, its quantile or its target."""
        target = self.target
        if target.target_columns:
            return target.target_names
        if self.loss.n_outputs > 1:
            quantiles = self.settings.quantile
            labels = quantiles if isinstance(quantiles, list) else target.classes
            return list(map(to_canonical_string, labels))
        if target.positive_class is None:
            return [target.name or "target"]
        return [to_canonical_string(target.positive_class)]

    def encode_metadata(self, metadata: Metadata) -> Metadata:
        """Return `metadata` with its target encoded for the loss, and validate it for the task."""
        target = self.target.encode(metadata)
        is_invalid, reason = self.loss.find_invalid_targets(target)
        validate_rows(
            is_invalid,
            f"the {self.loss.name} loss cannot take the {self.target.display_name}, which is "
            f"{reason}",
            metadata.source_rows,
        )
        if self.target.task == RANKING and "query" not in metadata.auxiliary_columns:
            raise InputError(
                "ranking needs `query`: a column or an array with the query ID of each row"
            )
        if self.target.task == SURVIVAL and "event" not in metadata.auxiliary_columns:
            raise InputError(
                "survival needs `event`: a column or an array with 1 for an observed event and 0 "
                "for a right-censored row"
            )
        return dataclasses.replace(metadata, target=target)

    def encode_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with `encode_metadata` applied to its metadata."""
        return dataclasses.replace(dataset, metadata=self.encode_metadata(dataset.metadata))

    def with_class_weights(self, metadata: Metadata) -> Metadata:
        """Multiply the row weights of encoded `metadata` by the weights of their classes."""
        if len(self.target.class_weights) == 0:
            return metadata
        class_weights = self.target.class_weights[self.target.to_class_indices(metadata.target)]
        return dataclasses.replace(metadata, weight=class_weights * metadata.row_weights)

    def with_training_weights(self, metadata: Metadata) -> Metadata:
        """Apply the class weights, and normalize to a mean of 1 so that scale has no effect."""
        weight = self.with_class_weights(metadata).weight
        if len(weight) == 0 or weight.min() == weight.max() > 0:
            return dataclasses.replace(metadata, weight=np.empty(0))
        if not weight.any():
            raise InputError(ZERO_WEIGHTS_MESSAGE)
        weight = weight / weight.max()  # Keeps the sum in `mean` from overflowing.
        return dataclasses.replace(metadata, weight=weight / weight.mean())

    def create_metric_input(
        self, metadata: Metadata, raw_scores: Array, n_threads: int | None = None
    ) -> ScoredRows:
        """Pair encoded `metadata` with `raw_scores` of shape (outputs, rows), for the metrics."""
        return ScoredRows(
            self.loss,
            self.settings,
            metadata,
            raw_scores,
            n_threads or self.n_threads,
            self.target.threshold,
        )

    def to_predictions(self, raw_scores: Array) -> Array:
        """Convert `raw_scores` of shape (rows, outputs) to class labels or predicted values."""
        target = self.target
        if target.task != CLASSIFICATION:
            return squeeze_outputs(self.loss.link.inverse(raw_scores))
        if target.target_columns:
            positive_indices = [column.positive_index for column in target.target_columns]
            is_second_class = (raw_scores > target.raw_threshold) == positive_indices
            return np.where(is_second_class, target.classes[:, 1], target.classes[:, 0])
        if len(target.classes) != 2:
            return target.classes.take(raw_scores.argmax(axis=1))
        is_positive = raw_scores[:, 0] > target.raw_threshold
        return target.classes.take(is_positive if target.positive_index else ~is_positive)

    def to_probabilities(self, raw_scores: Array) -> Array:
        """Convert `raw_scores` of shape (rows, outputs) to probabilities.

        The result has a column for each class, or for each target's positive class if multi-output.
        """
        if self.target.task != CLASSIFICATION:
            raise InputError(
                f"a model for {self.target.task} has no probabilities; for class probabilities, "
                "train with `task` set to 'classification'"
            )
        if self.target.target_columns:
            return links.LOGIT.inverse(raw_scores)
        if len(self.target.classes) != 2:
            return links.SOFTMAX.inverse(raw_scores)
        return links.compute_binary_probabilities(raw_scores, self.target.positive_index)


def squeeze_outputs(values: Array) -> Array:
    """Remove the last axis of `values`, the outputs, if its length is 1."""
    return values[..., 0] if values.shape[-1] == 1 else values


def infer_task(dataset: Dataset, settings: Settings) -> Task:
    """Infer the target and the default loss for `dataset`, and validate `settings` against them.

    When training continues from `settings.init_model`, its target is reused.
    """
    if settings.init_model is None:
        target = infer_target(dataset.metadata, dataset.metadata_columns, settings, dataset.is_file)
    else:
        target = settings.init_model.target
        if settings.task not in (None, target.task):
            raise InputError(f"`init_model` is for {target.task}; got `task`={settings.task!r}")
        target = dataclasses.replace(target, threshold=settings.threshold or target.threshold)
    default_loss = _select_default_loss(target, dataset, settings)
    task = Task.from_target(target, settings.with_defaults({"loss": default_loss}))
    _validate_task(task, dataset)
    if settings.init_model is None and (target.target_columns or target.task == SURVIVAL):
        scales = task.loss.estimate_scales(task.encode_metadata(dataset.metadata))
        return Task.from_target(dataclasses.replace(target, scales=scales), task.settings)
    return task


def _select_default_loss(target: Target, dataset: Dataset, settings: Settings) -> str:
    if target.task != REGRESSION:
        return _DEFAULT_LOSS_NAMES[target.task]
    if settings.quantile is not None:
        return "quantile"
    return "poisson" if "exposure" in dataset.metadata_columns else "squared_error"


def validate_events(metadata: Metadata, row_qualifier: str = "") -> None:
    """Raise `InputError` if every row of `metadata` is right-censored.

    `row_qualifier` follows "every row" in the message, and must start with a space.
    """
    events = metadata.auxiliary_columns.get("event")
    if events is not None and not events.any():
        raise InputError(
            f"every row{row_qualifier} has `event`=0 (right-censored); survival training needs an "
            "uncensored row"
        )


def _validate_task(task: Task, dataset: Dataset) -> None:
    """Check that the settings, the loss and the metadata columns are compatible."""
    _validate_quantiles(task)
    _validate_exposure(task, dataset)
    _validate_monotone_constraints(task)
    if task.target.target_columns and task.settings.class_weight is not None:
        raise InputError("`class_weight` does not apply to a multi-output target")
    _validate_survival(task, dataset)
    if task.settings.intervals and (task.target.task != REGRESSION or task.loss.n_outputs > 1):
        raise InputError("`intervals` needs a regression with one output")
    _validate_time_span("gap", task.settings.gap, dataset)
    _validate_horizon(task.settings.horizon, dataset)
    check_memory(dataset.n_rows, len(dataset.bins.dense), task.loss.n_outputs)
    for metric in task.metrics:
        validate_metric(metric, task.loss)


def _validate_quantiles(task: Task) -> None:
    quantiles = task.settings.quantile
    if quantiles is None:
        return
    if task.loss.name != "quantile":
        raise InputError(f"`quantile` does not apply to the {task.loss.name} loss")
    if (np.diff(np.atleast_1d(quantiles)) <= 0).any():
        raise InputError(f"`quantile` must be in ascending order; got {quantiles}")


def _validate_exposure(task: Task, dataset: Dataset) -> None:
    if "exposure" not in dataset.metadata_columns or callable(task.settings.loss):
        return
    loss = task.loss
    if loss.link != links.LOG or loss.task == SURVIVAL:
        raise InputError(
            f"`exposure` needs a log link (poisson, gamma or tweedie), not {loss.name}"
        )


def _validate_monotone_constraints(task: Task) -> None:
    if not any((task.settings.monotone_constraints or {}).values()):
        return
    if task.loss.link == links.SOFTMAX:
        raise InputError(
            f"`monotone_constraints` need at most two classes; got {task.loss.n_outputs}"
        )
    if task.has_multi_output_trees:
        raise InputError("`monotone_constraints` need a tree for each output, not `shared_trees`")


def _validate_survival(task: Task, dataset: Dataset) -> None:
    if "event" not in dataset.metadata.auxiliary_columns:
        return
    loss = task.loss
    if loss.task != SURVIVAL or loss.name == CUSTOM_LOSS_NAME:
        raise InputError(f"`event` needs the loss cox or aft, not {loss.name}")
    validate_events(dataset.metadata)


def _validate_horizon(horizon: int | str | None, dataset: Dataset) -> None:
    if horizon is None:
        return
    if not int(str(horizon).rstrip("shdw")):
        raise InputError(f"`horizon` must be positive; got {horizon!r}")
    if {"groups", "query"} & set(dataset.metadata_columns):
        raise InputError("`horizon` splits by time alone, so it cannot keep `groups` or `query`")
    _validate_time_span("horizon", horizon, dataset)


def _validate_time_span(name: str, span: int | str | None, dataset: Dataset) -> None:
    if span and "time" not in dataset.metadata_columns:
        raise InputError(f"`{name}` needs `time`: the column that orders the rows")
    if isinstance(span, str) and "seconds" not in dataset.metadata.auxiliary_columns:
        raise InputError(
            f"`{name}` is a duration ({span!r}), but `time` has no dates; pass an integer "
            "number of time steps"
        )
