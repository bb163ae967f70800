"""The training state of rows that are in this process's memory."""

import copy
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gbdt_fast.boosting.backend import TrainingState
from gbdt_fast.boosting.constraints import build_feature_constraints
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.grower import multi_output
from gbdt_fast.engine.grower.leaf_assignment import LeafAssigner, LeafSums
from gbdt_fast.engine.grower.tree_grower import Tree, TreeGrower, TreeSettings
from gbdt_fast.objectives.line_search import LeafResiduals
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import RANKING, NameOrFunction

_METRIC_SAMPLE_SCORES = 1 << 14
"""The approximate number of raw scores from which each round's training metric is computed."""
_MIN_METRIC_SAMPLE_ROWS = 200
_NEGLIGIBLE_GAIN_NATS = 1e-3
"""The error in a split's log-likelihood gain that gradient quantization may introduce."""


def create_tree_grower(
    dataset: Dataset, task: Task, hyperparameters: Hyperparameters, total_rows: int | None = None
) -> TreeGrower:
    """Create the grower for `dataset`, which on a cluster holds only some of `total_rows`."""
    settings = task.settings
    constraints = build_feature_constraints(dataset.schema, dataset.bin_mapper, settings)
    is_gain_in_nats = (
        task.is_classification
        and not hyperparameters.has_multi_output_trees(task.loss.n_outputs)
        and not callable(settings.loss)
    )
    allows_gain_error = is_gain_in_nats and settings.split_search != "exact"
    tree_settings = TreeSettings(
        max_leaves=hyperparameters.max_leaves,
        max_depth=hyperparameters.max_depth,
        min_samples_leaf=hyperparameters.min_samples_leaf,
        min_child_weight=settings.min_child_weight,
        l1_regularization=hyperparameters.l1_regularization,
        l2_regularization=hyperparameters.l2_regularization,
        min_split_gain=hyperparameters.min_split_gain,
        subsample=hyperparameters.subsample,
        sampling=hyperparameters.sampling,
        max_features=hyperparameters.max_features,
        max_features_per_tree=settings.max_features_per_tree,
        random_thresholds=hyperparameters.random_thresholds,
        split_search=settings.split_search,
        negligible_gain=_NEGLIGIBLE_GAIN_NATS if allows_gain_error else 0.0,
        has_missing_targets=bool(
            task.target.target_columns and np.isnan(dataset.metadata.target).any()
        ),
    )
    n_bins = dataset.bin_mapper.n_bins
    return TreeGrower(dataset.bins, n_bins, constraints, tree_settings, task.n_threads, total_rows)


def compute_metric_sample_stride(n_rows: int, task: Task) -> int:
    """Return the stride of a row sample that is small enough to evaluate in every round.

    Ranking metrics need complete queries, so they use every row.
    """
    if task.loss.task == RANKING:
        return 1
    sample_size = max(_METRIC_SAMPLE_SCORES // max(4, task.loss.n_outputs), _MIN_METRIC_SAMPLE_ROWS)
    return n_rows // sample_size | 1


class LocalTrainingState(TrainingState):
    """Owns one booster's per-row arrays. `training_metadata` has the weights to train with."""

    def __init__(
        self,
        task: Task,
        hyperparameters: Hyperparameters,
        dataset: Dataset,
        training_metadata: Metadata,
        base_score: Array,
        total_rows: int | None = None,
    ) -> None:
        self.grower = create_tree_grower(dataset, task, hyperparameters, total_rows)
        self.loss = task.loss
        self.monotone_constraints = self.grower.monotone_constraints
        self._task = task
        self._n_threads = task.n_threads
        self._training_metadata = training_metadata
        self._evaluation_metadata = dataset.metadata
        self._raw_scores = training_metadata.build_raw_scores(base_score[:, None])
        n_outputs, n_rows = self._raw_scores.shape
        # Multi-output trees are grown on one extra array row, which holds the projection.
        n_projections = 1 if hyperparameters.has_multi_output_trees(n_outputs) else 0
        self.gradients, self.hessians = np.empty((2, n_outputs + n_projections, n_rows))
        self._output_gradients = self.gradients[:n_outputs]
        self._output_hessians = self.hessians[:n_outputs]
        self._leaf_assigner = LeafAssigner(dataset.bins, self.grower.max_leaves, self._n_threads)

    def update_gradients(self) -> None:
        self.loss.compute_gradients(
            self._training_metadata,
            self._raw_scores,
            self._output_gradients,
            self._output_hessians,
            self._n_threads,
        )

    def grow_tree(self, output: int, max_step: float, seed: int) -> Tree:
        tree = self.grower.grow_tree(
            self.gradients[output], self.hessians[output], max_step, seed, output
        )
        if output < len(self._task.target.target_columns):
            # Normalize the gains, so that feature importance does not depend on a target's units.
            tree.nodes["gain"] /= self.gradient_scales[output] ** 2
        return tree

    def sum_leaves(self, tree: Tree, output: int) -> LeafSums:
        return self._leaf_assigner.assign_rows(
            tree, self.gradients[output], self.hessians[output], self._training_metadata.weight
        )

    def search_leaf_values(self, output: int) -> Array:
        metadata = self.loss.get_output_metadata(self._training_metadata, output)
        residuals = self._leaf_assigner.group_residuals(
            metadata.target, self._raw_scores[output], metadata.weight
        )
        return self.loss.compute_leaf_values(LeafResiduals(*residuals), output, self._n_threads)

    def add_to_raw_scores(self, leaf_values: Array, output: int) -> None:
        self._leaf_assigner.add_to_raw_scores(leaf_values, self._raw_scores[output])

    @functools.cached_property
    def gradient_scales(self) -> Array:
        squared_sums = np.array([np.square(row).sum() for row in self._output_gradients])
        return np.sqrt((squared_sums + 1e-300) / (self._output_hessians.sum(axis=1) + 1e-300))

    def grow_projected_tree(self, direction: Array, seed: int) -> Tree:
        multi_output.project_gradients(
            self.gradients, self.hessians, direction, self.gradient_scales, self._n_threads
        )
        return self.grow_tree(self.loss.n_outputs, np.inf, seed)

    def sum_leaves_by_output(self, tree: Tree) -> LeafSums:
        projected_sums = self.sum_leaves(tree, self.loss.n_outputs)
        gradients, hessians = multi_output.sum_gradients_by_leaf(
            self._leaf_assigner.leaf_indices,
            tree.n_leaves,
            self._output_gradients,
            self._output_hessians,
            self._n_threads,
        )
        return LeafSums(gradients, hessians, projected_sums.counts, projected_sums.weights)

    def add_vectors_to_raw_scores(self, leaf_values: Array) -> None:
        multi_output.add_leaf_vectors(
            self._leaf_assigner.leaf_indices, leaf_values, self._raw_scores, self._n_threads
        )

    def compute_training_metric(self, metric: NameOrFunction) -> float:
        rows, metadata = self._metric_sample
        raw_scores = self._raw_scores[:, rows].copy()
        return self._task.create_metric_input(metadata, raw_scores).compute_metric(metric)

    @functools.cached_property
    def _metric_sample(self) -> tuple[slice, Metadata]:
        n_rows = self._evaluation_metadata.n_rows
        stride = compute_metric_sample_stride(n_rows, self._task)
        metadata = self._evaluation_metadata.take(np.arange(0, n_rows, stride))
        return slice(None, None, stride), metadata


class OutputParallelTrainingState(LocalTrainingState):
    """Grows the trees of different outputs concurrently, where one tree parallelizes poorly.

    Each worker is a shallow copy that shares the per-row arrays, and has its own grower.
    """

    def __init__(
        self,
        task: Task,
        hyperparameters: Hyperparameters,
        dataset: Dataset,
        training_metadata: Metadata,
        base_score: Array,
        n_workers: int,
    ) -> None:
        super().__init__(task, hyperparameters, dataset, training_metadata, base_score)
        self._workers = [copy.copy(self) for _ in range(n_workers - 1)]
        for worker in self._workers:
            worker.grower = create_tree_grower(dataset, task, hyperparameters)
            worker._leaf_assigner = LeafAssigner(
                dataset.bins, self.grower.max_leaves, self._n_threads
            )
        self._pool = ThreadPoolExecutor(n_workers - 1)

    def map_outputs(self, fit_tree: Callable[[TrainingState, int], Tree]) -> list[Tree]:
        # Each output's screening check depends on that of the previous output.
        if self.grower.is_screening_check_due:
            return super().map_outputs(fit_tree)
        output_queue = iter(range(self.loss.n_outputs))

        def fit_queued_outputs(worker: LocalTrainingState) -> dict[int, Tree]:
            worker.grower.copy_screening_state(self.grower)
            return {output: fit_tree(worker, output) for output in output_queue}

        worker_results = self._pool.map(fit_queued_outputs, self._workers)
        trees = fit_queued_outputs(self)
        for worker_trees in worker_results:
            trees |= worker_trees
        return [trees[output] for output in range(len(trees))]
