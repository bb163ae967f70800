"""The backend for rows that are partitioned across a Dask cluster."""

import functools
from collections.abc import Sequence

import numpy as np

from gbdt_fast.boosting.backend import Backend, TrainingState, ValidationEvaluator, ValidationSource
from gbdt_fast.boosting.data_splits import describe_random_split
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.boosting.local_state import create_tree_grower
from gbdt_fast.dask.cluster import Cluster
from gbdt_fast.dask.partition import (
    Partition,
    RowTotals,
    TrainingShard,
    ValidationShard,
    WeightedMetrics,
)
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.drift_profile import DriftHistogram
from gbdt_fast.dataset.duplicates import DuplicateKey, find_duplicate_keys
from gbdt_fast.dataset.task import ZERO_WEIGHTS_MESSAGE, Task
from gbdt_fast.engine.arrays import Array, ceil_div
from gbdt_fast.engine.grower.leaf_assignment import LeafSums
from gbdt_fast.engine.grower.tree_grower import Tree, TreeGrower
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.errors import InputError
from gbdt_fast.feature_engineering.pipeline import FeaturePipeline
from gbdt_fast.objectives.base import Loss, refine_base_score
from gbdt_fast.objectives.links import SOFTMAX
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.metrics import (
    METRICS,
    drop_undefined_metrics,
    get_metric_name,
    list_applicable_metrics,
)
from gbdt_fast.settings import NameOrFunction

_DUPLICATE_SAMPLE_ROWS = 200_000
"""The approximate limit on the rows that the client samples to detect duplicates."""


class ClusterBackend(Backend):
    """Trains through remote calls. The partitions hold one split, so only the newest is valid."""

    def __init__(
        self,
        cluster: Cluster,
        task: Task,
        dataset: Dataset,
        metadata: Metadata,
        partition_totals: Sequence[RowTotals],
        validation_source: ValidationSource | None = None,
    ) -> None:
        """Wrap the partitions' current split, for which they returned `partition_totals`."""
        self._cluster = cluster
        self._totals = RowTotals(*map(sum, zip(*partition_totals, strict=True)))
        self.task = task
        self.dataset = dataset
        self.metadata = metadata
        self.n_rows = self._totals.n_rows
        self.n_validation_rows = self._totals.n_validation_rows
        self.validation_source = validation_source or ValidationSource()
        if not self._totals.weight:
            raise InputError(ZERO_WEIGHTS_MESSAGE)

    @functools.cached_property
    def pipeline(self) -> FeaturePipeline:
        return FeaturePipeline(self.dataset, self.task)

    def make_holdouts(self, fraction: float, max_count: int = 1) -> list[ClusterBackend]:
        keys = self._find_duplicate_keys()
        totals = self._cluster.partitions.gather_results(Partition.make_holdout, fraction, keys)
        strategy = describe_random_split(is_stratified=False, has_duplicates=bool(keys))
        source = ValidationSource(holdout_strategy=strategy)
        holdout = ClusterBackend(
            self._cluster, self.task, self.dataset, self.metadata, totals, source
        )
        return [holdout] if holdout.n_validation_rows else []

    def _find_duplicate_keys(self) -> list[DuplicateKey]:
        stride = ceil_div(self.n_rows, _DUPLICATE_SAMPLE_ROWS)
        samples = self._cluster.training_shards.gather_results(TrainingShard.sample_rows, stride)
        return find_duplicate_keys(samples, stride)

    def merge_holdout(self, forest: Forest) -> ClusterBackend:
        dataset = self.dataset.with_metadata(initial_scores=np.empty((len(forest.base_score), 0)))
        totals = self._cluster.partitions.gather_results(Partition.merge_holdout, forest)
        return ClusterBackend(self._cluster, self.task, dataset, self.metadata, totals)

    def compute_base_score(self) -> Array:
        loss = self.task.loss
        if callable(self.task.settings.loss):
            initial_guess = np.zeros(loss.n_outputs)
        elif loss.link == SOFTMAX:
            # The weighted distinct targets give the class frequencies without a round trip.
            summary = self.training_metadata
            weights = summary.row_weights * self.n_rows / summary.n_rows
            offset = self.dataset.metadata.offset
            return loss.compute_base_score(
                Metadata(summary.n_rows, summary.target, weights, offset)
            )
        else:
            totals = self._totals
            mean_target = Metadata(1, np.array([totals.weighted_target / totals.weight]))
            mean_offset = totals.weighted_offset / totals.weight
            initial_guess = loss.compute_base_score(mean_target) - mean_offset
        return refine_base_score(self._compute_gradient_sums, initial_guess)

    def _compute_gradient_sums(self, base_score: Array) -> Array:
        sums = self._cluster.training_shards.gather_results(
            TrainingShard.compute_gradient_sums, base_score
        )
        return np.sum(sums, axis=0)

    def create_training_state(
        self,
        task: Task,
        hyperparameters: Hyperparameters,
        base_score: Array,
        n_output_workers: int = 1,
    ) -> TrainingState:
        mean_weight = self._totals.weight / self.n_rows
        self._cluster.training_shards.enqueue_call(
            TrainingShard.start_booster, hyperparameters, base_score, self.n_rows, mean_weight
        )
        grower = create_tree_grower(
            self.dataset, task.with_settings(n_jobs=1), hyperparameters, self.n_rows
        )
        return _ClusterTrainingState(self._cluster, task.loss, grower)

    def create_evaluator(self, task: Task, base_score: Array) -> ValidationEvaluator:
        self._cluster.validation_shards.enqueue_call(ValidationShard.start_evaluation, base_score)
        return _ClusterEvaluator(self._cluster, [*task.metrics, task.loss.default_metric])

    def evaluate_forest(self, forest: Forest) -> dict[str, float]:
        names = [
            name for name in list_applicable_metrics(self.task.loss) if METRICS[name].mean_exponent
        ]
        results = self._cluster.validation_shards.gather_results(
            ValidationShard.evaluate_forest, forest, names
        )
        metrics = dict(zip(names, _combine_metrics(names, results), strict=True))
        metrics.pop("loss", None)
        return drop_undefined_metrics(metrics)

    def compute_drift_histogram(self, pipeline: FeaturePipeline, forest: Forest) -> DriftHistogram:
        histograms = self._cluster.partitions.gather_results(
            Partition.compute_drift_histogram, forest, self.dataset.n_input_rows
        )
        return DriftHistogram.merge(histograms)


class _ClusterTrainingState(TrainingState):
    """Runs a grower without rows on the client, which requests its histograms from the workers."""

    def __init__(self, cluster: Cluster, loss: Loss, grower: TreeGrower) -> None:
        self._shards = cluster.training_shards
        self._grower = grower
        self.loss = loss
        self.monotone_constraints = grower.monotone_constraints

    def update_gradients(self) -> None:
        self._shards.enqueue_call(TrainingShard.update_gradients)

    def grow_tree(self, output: int, max_step: float, seed: int) -> Tree:
        magnitudes = self._shards.gather_results(TrainingShard.measure_gradients, output, seed)
        scale = self._grower.choose_scale(np.concatenate(magnitudes))
        totals = self._shards.sum_results(TrainingShard.quantize_gradients, scale)
        return self._grower.grow_from_histograms(
            lambda requests: self._shards.sum_results(TrainingShard.build_histograms, requests),
            scale,
            totals,
            max_step,
            seed,
            output,
        )

    def sum_leaves(self, tree: Tree, output: int) -> LeafSums:
        shard_sums = self._shards.gather_results(TrainingShard.sum_leaves, tree, output)
        return LeafSums(*np.sum(shard_sums, axis=0))

    def add_to_raw_scores(self, leaf_values: Array, output: int) -> None:
        self._shards.enqueue_call(TrainingShard.add_to_raw_scores, leaf_values, output)

    def compute_training_metric(self, metric: NameOrFunction) -> float:
        results = self._shards.gather_results(TrainingShard.compute_training_metric, metric)
        return _combine_metrics([get_metric_name(metric)], results)[0]


class _ClusterEvaluator(ValidationEvaluator):
    def __init__(self, cluster: Cluster, metric_names: list[str]) -> None:
        self._shards = cluster.validation_shards
        self._metric_names = metric_names
        self.greater_is_better = METRICS[metric_names[0]].greater_is_better

    def evaluate_round(self, trees: Sequence[Tree]) -> list[float]:
        results = self._shards.gather_results(ValidationShard.evaluate_round, list(trees))
        return _combine_metrics(self._metric_names, results)


def _combine_metrics(names: Sequence[str], results: Sequence[WeightedMetrics]) -> list[float]:
    """Combine the partitions' values of metrics that are weighted means, or roots of them."""
    values, weights = np.array(results).transpose(1, 0, 2)
    exponents = np.array([METRICS[name].mean_exponent for name in names], float)
    total_weights = weights.sum(axis=0)
    if not total_weights.all():
        raise InputError(ZERO_WEIGHTS_MESSAGE)
    weighted_sums = (np.where(weights > 0, values, 0) ** exponents * weights).sum(axis=0)
    return ((weighted_sums / total_weights) ** (1 / exponents)).tolist()
