"""Incremental evaluation of rows that are in this process's memory."""

from collections.abc import Sequence

from gbdt_fast.boosting.backend import ValidationEvaluator
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.predictor.program import ScoreUpdater, StepProgram
from gbdt_fast.engine.predictor.steps import select_leaf_dtype


class LocalEvaluator(ValidationEvaluator):
    """Keeps the raw scores of `dataset`, of shape (n_outputs, n_rows), as rounds are added."""

    def __init__(self, task: Task, dataset: Dataset, base_score: Array) -> None:
        self._task = task
        self._bins = dataset.bins
        self._n_threads = task.n_threads
        self.raw_scores = dataset.metadata.build_raw_scores(base_score[:, None])
        self._metric_input = task.create_metric_input(dataset.metadata, self.raw_scores)
        self._updater_by_leaf_dtype: dict[type, ScoreUpdater] = {}
        self.class_weighted_metadata = task.with_class_weights(dataset.metadata)
        self.greater_is_better = self._metric_input.is_greater_better(task.metrics[0])

    def add_rounds(self, rounds: Sequence[Sequence[Tree]]) -> None:
        """Add the trees of `rounds` to the raw scores."""
        compiled_trees = [
            (tree.steps, tree.values, output)
            for trees in rounds
            for output, tree in enumerate(trees)
        ]
        if not compiled_trees:
            return
        program = StepProgram.from_trees(*zip(*compiled_trees, strict=True))
        leaf_dtype = select_leaf_dtype(program.max_leaves)
        if leaf_dtype not in self._updater_by_leaf_dtype:
            self._updater_by_leaf_dtype[leaf_dtype] = ScoreUpdater(
                self._bins, program.max_leaves, self._n_threads
            )
        self._updater_by_leaf_dtype[leaf_dtype].add_trees(program, self.raw_scores)

    def evaluate_round(self, trees: Sequence[Tree]) -> list[float]:
        self.add_rounds([trees])
        return self.evaluate_raw_scores(self.raw_scores)

    def evaluate_raw_scores(self, raw_scores: Array) -> list[float]:
        """Return the metrics that `evaluate_round` does, for any raw scores of the same rows."""
        metric_input = self._metric_input
        if raw_scores is not self.raw_scores:
            metric_input = metric_input._replace(raw_scores=raw_scores)
        metrics = self._task.metrics
        values = list(map(metric_input.compute_metric, metrics))
        loss_metric = self._task.loss.default_metric
        if loss_metric in metrics and self.class_weighted_metadata is metric_input.metadata:
            return [*values, values[metrics.index(loss_metric)]]
        weighted_input = metric_input._replace(metadata=self.class_weighted_metadata)
        return [*values, weighted_input.compute_metric(loss_metric)]
