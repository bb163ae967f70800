"""Exact interventional SHAP values against a background dataset (Lundberg et al., 2020).

For one row and one background row, a coalition of columns takes its values from the row, and the
other columns take theirs from the background row. The traversal branches only at splits where the
two rows disagree. A leaf that needs `a` columns from the row and `b` from the background row adds
`value * B(a, b + 1)` to each of the former, and subtracts `value * B(b, a + 1)` from each of the
latter, where B is the beta function. The result is the mean over the background rows.
"""

import copy
import math
from typing import Any, NamedTuple, override

import numpy as np

from gbdt_fast.engine.arrays import Array, ceil_div
from gbdt_fast.engine.jit.compiler import inline, task
from gbdt_fast.engine.parallel.scheduler import run_tasks
from gbdt_fast.engine.predictor.forest import ALL_OUTPUTS
from gbdt_fast.engine.predictor.traversal import goes_right
from gbdt_fast.errors import InputError
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.prediction import Predictor

_BLOCK_ROWS = 16

# Which row supplies a player's value on the current path.
_UNASSIGNED = 0
_FROM_ROW = 1
_FROM_BACKGROUND = 2


class _InterventionalJob(NamedTuple):
    nodes: Array
    thresholds: Array
    tree_starts: Array
    tree_outputs: Array
    leaf_vectors: Array
    leaf_vector_indices: Array
    players: Array
    shapley_weights: Array
    """(a, b): `B(a, b + 1)` divided by the number of background rows."""
    rows: Array
    background: Array
    results: Array
    """(rows, outputs, features)."""
    origins: Array
    """(workers, features): the origin of each player's value."""
    branches: Array
    """(workers, depth, 2): each assigned player, and the child that the background row takes."""


class InterventionalExplainer(TreeExplainer):
    """Computes SHAP values whose `expected_value` is the mean raw score of `background`."""

    def __init__(self, predictor: Predictor, background: Any) -> None:
        super().__init__(predictor)
        # An offset that was passed as an array belongs to the explained rows.
        options = copy.replace(predictor.options, metadata_columns={})
        reader = copy.replace(predictor, options=options)
        try:
            features = reader.sample_rows(background, needs_offset=False).features
        except InputError as error:
            raise InputError(f"in `background`, {error}") from None
        self._background = np.ascontiguousarray(features[:, self._used_features], np.float64)
        max_players = int(self._edges["n_players"].max(initial=0))
        self._shapley_weights = _tabulate_beta_function(max_players) / len(features)
        raw_scores = predictor.scorer.predict_raw(features, self._options.n_threads)
        self.expected_value = raw_scores.mean(axis=0)

    @override
    def _compute_slot_values(self, rows: Array, n_threads: int) -> Array:
        forest = self._forest
        n_features = len(self._used_features)
        job = _InterventionalJob(
            nodes=forest.nodes,
            thresholds=forest.thresholds,
            tree_starts=forest.tree_starts,
            tree_outputs=forest.tree_outputs,
            leaf_vectors=forest.leaf_vectors,
            leaf_vector_indices=self._leaf_vector_indices,
            players=self._players,
            shapley_weights=self._shapley_weights,
            rows=np.ascontiguousarray(rows[:, self._used_features], np.float64),
            background=self._background,
            results=np.zeros((len(rows), len(self.expected_value), n_features)),
            # The padding keeps the workers' buffers on different cache lines.
            origins=np.zeros((n_threads, n_features + 8), np.int64),
            branches=np.zeros((n_threads, len(self._shapley_weights) + 4, 2), np.int64),
        )
        run_tasks(_explain_rows, job, ceil_div(len(rows), _BLOCK_ROWS), n_threads)
        return job.results.transpose(1, 2, 0)[None]


def _tabulate_beta_function(max_players: int) -> Array:
    """Return `B(a, b + 1)` at `[a, b]`, with zeros for `a = 0`."""
    table = np.zeros((max_players + 1, max_players + 1))
    for a in range(1, max_players + 1):
        table[a] = [1 / (a * math.comb(a + b, a)) for b in range(max_players + 1)]
    return table


@task
def _explain_rows(job: _InterventionalJob, block: int, worker: int) -> None:
    for tree in range(len(job.tree_outputs)):
        for row in range(block * _BLOCK_ROWS, min((block + 1) * _BLOCK_ROWS, len(job.rows))):
            for background_row in range(len(job.background)):
                _explain_pair(job, tree, row, background_row, worker)


@inline
def _explain_pair(
    job: _InterventionalJob, tree: int, row: int, background_row: int, worker: int
) -> None:
    """Visit, depth first, every leaf that some mix of the two rows' columns reaches."""
    nodes = job.nodes[job.tree_starts[tree] :]
    values, background_values = job.rows[row], job.background[background_row]
    origins, branches = job.origins[worker], job.branches[worker]
    index = n_assigned = n_from_row = 0
    while True:
        while nodes[index].left > 0:
            node = nodes[index]
            player = job.players[node.feature]
            row_side = goes_right(node, job.thresholds, values[node.feature])
            background_side = goes_right(node, job.thresholds, background_values[node.feature])
            if row_side != background_side and origins[player] == _UNASSIGNED:
                origins[player] = _FROM_ROW
                branches[n_assigned, 0] = player
                branches[n_assigned, 1] = node.left + background_side
                n_assigned += 1
                n_from_row += 1
            index = node.left + (row_side if origins[player] == _FROM_ROW else background_side)
        _accumulate_leaf(job, tree, index, row, n_assigned, n_from_row, worker)
        while n_assigned and origins[branches[n_assigned - 1, 0]] == _FROM_BACKGROUND:
            n_assigned -= 1
            origins[branches[n_assigned, 0]] = _UNASSIGNED
        if not n_assigned:
            return
        origins[branches[n_assigned - 1, 0]] = _FROM_BACKGROUND
        n_from_row -= 1
        index = branches[n_assigned - 1, 1]


@inline
def _accumulate_leaf(
    job: _InterventionalJob,
    tree: int,
    leaf: int,
    row: int,
    n_assigned: int,
    n_from_row: int,
    worker: int,
) -> None:
    node_index = job.tree_starts[tree] + leaf
    row_weight = job.shapley_weights[n_from_row, n_assigned - n_from_row]
    background_weight = -job.shapley_weights[n_assigned - n_from_row, n_from_row]
    for depth in range(n_assigned):
        player = job.branches[worker, depth, 0]
        weight = row_weight if job.origins[worker, player] == _FROM_ROW else background_weight
        if job.tree_outputs[tree] != ALL_OUTPUTS:
            job.results[row, job.tree_outputs[tree], player] += weight * job.nodes[node_index].value
            continue
        leaf_vector = job.leaf_vectors[job.leaf_vector_indices[node_index]]
        for output in range(len(leaf_vector)):
            job.results[row, output, player] += weight * leaf_vector[output]
