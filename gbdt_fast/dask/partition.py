"""The worker side of one partition: its rows stay in place, and its methods return summaries."""

import dataclasses
from typing import NamedTuple

import numpy as np

from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.local_evaluator import LocalEvaluator
from gbdt_fast.boosting.local_state import LocalTrainingState
from gbdt_fast.dask.inputs import PartitionInput
from gbdt_fast.dataset.builder import DatasetBuilder, NoRowsError
from gbdt_fast.dataset.column_profiler import ColumnProfiler
from gbdt_fast.dataset.dataset import BinMapper, Dataset
from gbdt_fast.dataset.drift_profile import DriftHistogram, sample_profile_rows
from gbdt_fast.dataset.duplicates import DuplicateKey, RowSample, compute_group_positions
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.target import MAX_CLASSES
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array, create_rng, derive_seed
from gbdt_fast.engine.grower.histogram_requests import HistogramRequestBatch
from gbdt_fast.engine.grower.leaf_assignment import LeafSums
from gbdt_fast.engine.grower.quantization import QuantizationScale
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.io.column_values import ColumnValues, take_values, to_dictionary_array
from gbdt_fast.io.type_inference import TypeInferenceStats
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import NameOrFunction, Settings


class PartitionSummary(NamedTuple):
    """The result of profiling a partition."""

    n_rows: int
    warnings: list[str]
    distinct_targets: ColumnValues
    """In order of first occurrence, and at most one more than `MAX_CLASSES`."""
    target_weights: Array
    """The total weight of the rows with each of `distinct_targets`."""


class RowTotals(NamedTuple):
    """Sums over a partition's training rows, and the count of its validation rows."""

    n_rows: int
    weight: float
    weighted_target: float
    weighted_offset: float
    n_validation_rows: int


class WeightedMetrics(NamedTuple):
    """Metrics of one partition, and the total weight of the rows that each one averages."""

    values: list[float]
    weights: list[float]


class Partition:
    """Reads and bins one partition, and splits it into a training and a validation shard.

    Random draws depend on the partition's index, not on the worker that holds it.
    """

    def __init__(self, index: int, partition_input: PartitionInput, n_threads: int) -> None:
        self._index = index
        self._input = partition_input
        self._n_threads = n_threads
        self._builder: DatasetBuilder | None = None
        self._profiler: ColumnProfiler | None = None
        self.is_empty = False
        self.training_shard: TrainingShard | None = None
        self.validation_shard: ValidationShard | None = None

    def collect_type_stats(self, settings: Settings) -> dict[str, TypeInferenceStats] | None:
        """Store `settings`, and return a training partition's statistics for type inference."""
        self._settings = dataclasses.replace(settings, n_jobs=self._n_threads)
        if self._input.is_validation:
            return None
        schema = settings.init_model.schema if settings.init_model else None
        self._builder = self._create_builder(schema)
        return self._builder.collect_type_stats()

    def profile_columns(self, type_stats: dict[str, TypeInferenceStats]) -> PartitionSummary | None:
        """Profile a training partition, with the formats that the merged `type_stats` imply."""
        if self._builder is None:
            return None
        try:
            self._profiler = self._builder.profile_columns(type_stats, derive_seed(self._index))
        except NoRowsError:
            self.is_empty = True
            return None
        scan = self._builder.scan
        metadata = scan.metadata
        codes = to_dictionary_array(metadata.target).codes
        first_rows = np.sort(np.unique(codes, return_index=True)[1])[: MAX_CLASSES + 1]
        return PartitionSummary(
            n_rows=metadata.n_rows,
            warnings=scan.warnings,
            distinct_targets=take_values(metadata.target, first_rows),
            target_weights=np.bincount(codes, metadata.row_weights)[codes[first_rows]],
        )

    def pop_profiler(self) -> ColumnProfiler | None:
        """Return and release the profiler that `profile_columns` created, if any."""
        profiler, self._profiler = self._profiler, None
        return profiler

    def build_dataset(self, schema: Schema, bin_mapper: BinMapper) -> Dataset | None:
        """Bin the rows. A training partition returns its dataset with no rows, as a template."""
        try:
            builder = self._builder or self._create_builder(schema)
            self._builder = None
            dataset = builder.build_dataset(schema, bin_mapper)
        except NoRowsError:
            self.is_empty = True
            return None
        self._dataset = dataclasses.replace(dataset, category_codes={})
        if self._input.is_validation:
            return None
        return dataclasses.replace(self._dataset.take(np.arange(0)), settings=Settings())

    def encode_target(self, task: Task) -> RowTotals:
        """Store `task` and encode the target. All rows go to one shard."""
        self._task = task.with_settings(n_jobs=self._n_threads)
        self._dataset = self._task.encode_dataset(self._dataset)
        return self._split_rows(
            self._dataset, np.full(self._dataset.n_rows, self._input.is_validation)
        )

    def make_holdout(self, fraction: float, duplicate_keys: list[DuplicateKey]) -> RowTotals:
        """Move a random `fraction` of the rows to the validation shard.

        Rows that share one of `duplicate_keys` are on the same side in every partition.
        """
        seed = self._task.settings.random_state
        positions = create_rng(seed, f"partition {self._index}").random(self._dataset.n_rows)
        positions = compute_group_positions(duplicate_keys, self._dataset, positions, seed)
        return self._split_rows(self._dataset, positions < fraction)

    def merge_holdout(self, forest: Forest) -> RowTotals:
        """Move all rows to the training shard, with the raw scores of `forest` to start from."""
        dataset = self._dataset.with_initial_scores(forest)
        return self._split_rows(dataset, np.zeros(dataset.n_rows, bool))

    def compute_drift_histogram(self, forest: Forest, total_rows: int) -> DriftHistogram | None:
        """Return the histogram of a training partition's portion of the drift profile's sample."""
        if self._input.is_validation:
            return None
        sample = sample_profile_rows(self._dataset, total_rows)
        predictions = self._task.loss.link.inverse(sample.predict_raw_scores(forest).T)
        return DriftHistogram.from_sample(sample, forest, predictions)

    def _create_builder(self, schema: Schema | None) -> DatasetBuilder:
        return DatasetBuilder(
            self._input.data, self._input.metadata_arguments, self._settings, schema
        )

    def _split_rows(self, dataset: Dataset, is_validation: Array) -> RowTotals:
        """Replace both shards. A shard that would have no rows is None."""
        is_training = ~is_validation
        self.training_shard = None
        self.validation_shard = None
        if is_training.any():
            training_rows = _select_rows(dataset, is_training)
            self.training_shard = TrainingShard(self._index, self._task, training_rows)
        if is_validation.any():
            validation_rows = _select_rows(dataset, is_validation)
            self.validation_shard = ValidationShard(self._task, validation_rows)
        metadata = self._task.with_class_weights(dataset.metadata)
        weights = metadata.row_weights * is_training
        offset = metadata.offset
        return RowTotals(
            n_rows=int(is_training.sum()),
            weight=float(weights.sum()),
            weighted_target=float((weights * metadata.target).sum()),
            weighted_offset=0.0 if offset is None else float((weights * offset).sum()),
            n_validation_rows=int(is_validation.sum()),
        )


class TrainingShard:
    """The training rows of a partition. The boosting methods require `start_booster` first."""

    def __init__(self, partition_index: int, task: Task, dataset: Dataset) -> None:
        self._partition_index = partition_index
        self._task = task
        self._dataset = dataset

    def sample_rows(self, stride: int) -> RowSample:
        """Sample one row in `stride`, in which the client looks for duplicates."""
        return RowSample.from_dataset(self._dataset, stride)

    def compute_gradient_sums(self, base_score: Array) -> Array:
        """Return `Loss.compute_gradient_sums` at a constant raw score."""
        metadata = self._task.with_class_weights(self._dataset.metadata)
        return self._task.loss.compute_gradient_sums(metadata, base_score)

    def start_booster(
        self,
        hyperparameters: Hyperparameters,
        base_score: Array,
        total_rows: int,
        mean_weight: float,
    ) -> None:
        """Create the training state. `total_rows` and `mean_weight` are over all partitions."""
        metadata = self._task.with_class_weights(self._dataset.metadata)
        metadata = dataclasses.replace(metadata, weight=metadata.weight / mean_weight)
        self._state = LocalTrainingState(
            self._task, hyperparameters, self._dataset, metadata, base_score, total_rows
        )

    def update_gradients(self) -> None:
        self._state.update_gradients()

    def measure_gradients(self, output: int, seed: int) -> Array:
        """Sample the rows of the next tree, and return the magnitudes of their gradients."""
        self._tree_seed = derive_seed(seed, self._partition_index)
        state = self._state
        return state.grower.measure_gradients(
            state.gradients[output], state.hessians[output], self._tree_seed
        )

    def quantize_gradients(self, scale: QuantizationScale) -> Array:
        """Quantize the sampled gradients, and return their integer totals."""
        totals = self._state.grower.quantize_gradients(scale, self._tree_seed)
        return totals.sum(axis=0, keepdims=True)

    def build_histograms(self, requests: HistogramRequestBatch | None) -> Array:
        return self._state.grower.build_histograms(requests)

    def sum_leaves(self, tree: Tree, output: int) -> LeafSums:
        return self._state.sum_leaves(tree, output)

    def add_to_raw_scores(self, leaf_values: Array, output: int) -> None:
        self._state.add_to_raw_scores(leaf_values, output)

    def compute_training_metric(self, metric: NameOrFunction) -> WeightedMetrics:
        value = self._state.compute_training_metric(metric)
        return WeightedMetrics([value], [_sum_weights(self._dataset.metadata)])


class ValidationShard:
    """The validation rows of a partition. `evaluate_round` requires `start_evaluation` first."""

    def __init__(self, task: Task, dataset: Dataset) -> None:
        self._task = task
        self._dataset = dataset

    def start_evaluation(self, base_score: Array) -> None:
        self._evaluator = LocalEvaluator(self._task, self._dataset, base_score)
        weights = [_sum_weights(self._dataset.metadata)] * len(self._task.metrics)
        self._metric_weights = [*weights, _sum_weights(self._evaluator.class_weighted_metadata)]

    def evaluate_round(self, trees: list[Tree]) -> WeightedMetrics:
        with np.errstate(invalid="ignore"):  # Every row may belong to a class of weight 0.
            return WeightedMetrics(self._evaluator.evaluate_round(trees), self._metric_weights)

    def evaluate_forest(self, forest: Forest, metric_names: list[str]) -> WeightedMetrics:
        metadata = self._dataset.metadata
        raw_scores = self._dataset.predict_raw_scores(forest)
        metric_input = self._task.create_metric_input(metadata, raw_scores)
        values = list(map(metric_input.compute_metric, metric_names))
        return WeightedMetrics(values, [_sum_weights(metadata)] * len(metric_names))


def _sum_weights(metadata: Metadata) -> float:
    return float(metadata.row_weights.sum())


def _select_rows(dataset: Dataset, is_selected: Array) -> Dataset:
    return dataset if is_selected.all() else dataset.take(np.flatnonzero(is_selected))
