"""The backend for rows that are in this process's memory."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gbdt_fast.boosting.backend import Backend, PipelineChange, ValidationSource
from gbdt_fast.boosting.continuation import make_new_row_holdouts
from gbdt_fast.boosting.data_splits import describe_split_strategy
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.local_evaluator import LocalEvaluator
from gbdt_fast.boosting.local_state import (
    LocalTrainingState,
    OutputParallelTrainingState,
    compute_metric_sample_stride,
)
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.drift_profile import DriftHistogram, sample_profile_rows
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.feature_engineering.pipeline import FeaturePipeline


class HoldoutParent(NamedTuple):
    """The dataset that a holdout was split from, and the indices of its training rows."""

    dataset: Dataset
    training_rows: Array


class LocalBackend(Backend):
    """Trains on in-memory datasets, whose targets must already be encoded."""

    supports_tuning = True
    supports_multi_output_trees = True
    supports_output_workers = True
    is_usable_after_interrupt = True

    def __init__(
        self,
        task: Task,
        dataset: Dataset,
        valid: Dataset | None = None,
        *,
        validation_source: ValidationSource | None = None,
        secondary_datasets: Mapping[str, Dataset] | None = None,
        parent: HoldoutParent | None = None,
        pipeline: FeaturePipeline | None = None,
    ) -> None:
        """Wrap the datasets. Without `pipeline`, one is fitted on `dataset` at first use."""
        self.task = task
        self.dataset = dataset
        self.metadata = dataset.metadata
        self.n_rows = dataset.n_rows
        self.n_validation_rows = 0 if valid is None else valid.n_rows
        self.validation_source = validation_source or ValidationSource()
        self._valid = valid
        self._secondary_datasets = secondary_datasets or {}
        self._parent = parent
        self._pipeline = pipeline

    @classmethod
    def from_validation_sets(
        cls, task: Task, dataset: Dataset, validation_sets: Mapping[str, Dataset]
    ) -> LocalBackend:
        """Create a backend that evaluates all the named sets, and stops early on the first."""
        (name, valid), *secondary_datasets = validation_sets.items()
        return cls(
            task,
            dataset,
            valid,
            validation_source=ValidationSource(set_name=name),
            secondary_datasets=dict(secondary_datasets),
        )

    @property
    def pipeline(self) -> FeaturePipeline:
        if self._pipeline is None:
            self._pipeline = FeaturePipeline(self.dataset, self.task)
        return self._pipeline

    @functools.cached_property
    def validation_dataset(self) -> Dataset:
        assert self._valid is not None
        dataset = self.pipeline.transform(self._valid)
        if not self.task.target.target_columns:
            return dataset
        # Ignore a target column that is missing in every training row: it cannot rank boosters.
        is_trained = ~np.isnan(self.metadata.target).all(axis=0)
        return dataset.with_metadata(target=np.where(is_trained, dataset.metadata.target, np.nan))

    @functools.cached_property
    def secondary_sets(self) -> dict[str, LocalBackend]:
        return {
            name: LocalBackend(self.task, self.dataset, valid, pipeline=self.pipeline)
            for name, valid in self._secondary_datasets.items()
        }

    def take_training_rows(self, rows: Array) -> LocalBackend:
        return LocalBackend(self.task, self.dataset.take(rows), self._valid)

    def with_pipeline_change(self, change: PipelineChange) -> LocalBackend:
        backend = LocalBackend(
            self.task,
            self.dataset,
            self._valid,
            validation_source=self.validation_source,
            secondary_datasets=self._secondary_datasets,
            parent=self._parent,
            pipeline=change(self),
        )
        backend.pipeline_changes = (*self.pipeline_changes, change)
        # The new pipeline may add initial scores, as a trend does.
        backend.metadata = backend.pipeline.training_dataset.metadata
        return backend

    def make_holdouts(self, fraction: float, max_count: int = 1) -> list[LocalBackend]:
        dataset = self.dataset
        strategy = describe_split_strategy(dataset.metadata, self.task)
        return [
            LocalBackend(
                self.task,
                dataset.take(split.train),
                dataset.take(split.test),
                validation_source=ValidationSource(
                    holdout_strategy=strategy, holdout_fraction=fraction
                ),
                parent=HoldoutParent(dataset, split.train),
            )
            for split in make_new_row_holdouts(dataset.metadata, self.task, fraction, max_count)
        ]

    def merge_holdout(self, forest: Forest) -> LocalBackend:
        assert self._parent is not None
        dataset = self.pipeline.transform(self._parent.dataset, self._parent.training_rows)
        return LocalBackend(self.task, dataset.with_initial_scores(forest))

    def compute_base_score(self) -> Array:
        return self.task.loss.compute_base_score(self.training_metadata)

    def create_training_state(
        self,
        task: Task,
        hyperparameters: Hyperparameters,
        base_score: Array,
        n_output_workers: int = 1,
    ) -> LocalTrainingState:
        dataset = self.pipeline.training_dataset
        metadata = self.training_metadata
        if n_output_workers > 1:
            return OutputParallelTrainingState(
                task, hyperparameters, dataset, metadata, base_score, n_output_workers
            )
        return LocalTrainingState(task, hyperparameters, dataset, metadata, base_score)

    def create_evaluator(self, task: Task, base_score: Array) -> LocalEvaluator:
        return LocalEvaluator(task, self.validation_dataset, base_score)

    def create_training_evaluator(self, task: Task, base_score: Array) -> LocalEvaluator:
        rows = np.arange(0, self.n_rows, compute_metric_sample_stride(self.n_rows, task))
        return LocalEvaluator(task, self.pipeline.training_dataset.take(rows), base_score)

    def compute_drift_histogram(self, pipeline: FeaturePipeline, forest: Forest) -> DriftHistogram:
        sample = sample_profile_rows(self.dataset, self.n_rows)
        raw_scores = pipeline.transform(sample).predict_raw_scores(forest)
        return DriftHistogram.from_sample(sample, forest, self.task.loss.link.inverse(raw_scores.T))

    def evaluate_forest(self, forest: Forest) -> dict[str, float]:
        dataset = self.validation_dataset
        raw_scores = dataset.predict_raw_scores(forest)
        return self.task.create_metric_input(dataset.metadata, raw_scores).compute_metrics()
