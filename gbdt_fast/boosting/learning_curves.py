"""Metrics by round, replayed from a finished forest."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from gbdt_fast.boosting.early_stopping import format_history_key
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.predictor.forest import Forest

type History = dict[str, list[float]]


def compute_learning_curves(task: Task, forest: Forest, datasets: Mapping[str, Dataset]) -> History:
    """Return the task's metrics after each round, on each of the named, transformed `datasets`."""
    history: History = {}
    rounds = [
        copy.replace(forest.take_trees(trees), base_score=np.zeros_like(forest.base_score))
        for trees in _list_trees_by_round(forest)
    ]
    for name, dataset in datasets.items():
        raw_scores = dataset.metadata.build_raw_scores(forest.base_score[:, None])
        without_offsets = dataset.with_metadata(offset=None, initial_scores=None)
        for round_forest in rounds:
            raw_scores = raw_scores + without_offsets.predict_raw_scores(round_forest)
            scored_rows = task.create_metric_input(dataset.metadata, raw_scores)
            for metric in task.metrics:
                key = format_history_key(name, metric)
                history.setdefault(key, []).append(scored_rows.compute_metric(metric))
    return history


def _list_trees_by_round(forest: Forest) -> list[np.ndarray]:
    # A round starts with the tree of output 0, or is one multi-output tree.
    starts = np.flatnonzero(forest.tree_outputs <= 0)
    return np.split(np.arange(forest.n_trees), starts)[1:]


def average_histories(histories: Sequence[History]) -> History:
    """Average by round. A shorter history continues at its last value, and NaN is skipped."""
    result = {}
    for key in dict.fromkeys(key for history in histories for key in history):
        curves = [history[key] for history in histories if key in history]
        n_rounds = max(map(len, curves))
        padded = [np.pad(curve, (0, n_rounds - len(curve)), mode="edge") for curve in curves]
        result[key] = np.ma.masked_invalid(padded).mean(axis=0).filled(np.nan).tolist()
    return result
