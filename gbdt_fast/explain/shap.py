"""Exact path-dependent TreeSHAP, in time linear in the number of nodes.

For one leaf, one row and one feature, let `z` (the zero fraction) be the fraction of the training
weight that follows the leaf's path at the feature's splits. Let `o` (the one fraction) be 1 if the
row follows the path at those splits, and otherwise 0. With `q(t) = z (1 - t) + o t`, the feature's
Shapley value is `value * integral over [0, 1] of (o - z) / q * product of all features' q`.

The integrand is a polynomial, so Gauss-Legendre quadrature with a few points is exact. The products
are propagated down the tree and the sums up it, as in Linear TreeSHAP (Yu et al., 2022).

The interaction value of two features is half the same integral, with `(o - z) / q` for both.

The features that are derived from the same one column, such as a category's encodings or a date's
parts, form one *player* of the Shapley game. Above, "feature" stands for a player.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.engine.arrays import (
    Array,
    Record,
    allocate_aligned_zeros,
    ceil_div,
    make_record_dtype,
)
from gbdt_fast.engine.binning.feature_matrix import map_row_blocks
from gbdt_fast.engine.jit.compiler import entry_point, inline, task
from gbdt_fast.engine.jit.intrinsics import multiply_add
from gbdt_fast.engine.parallel.scheduler import run_tasks
from gbdt_fast.engine.predictor.forest import ALL_OUTPUTS, Forest
from gbdt_fast.engine.predictor.traversal import goes_right
from gbdt_fast.prediction import Predictor

_MAX_BLOCK_ROWS = 128
"""A task traverses each tree once for a block of rows, so that the inner loops vectorize."""
_MAX_STACK_BYTES = 1 << 25
"""Bounds each worker's stack. Very deep trees get smaller blocks."""

_EDGE_DTYPE = make_record_dtype(
    parent=np.int32,
    depth=np.int32,
    previous_depth=np.int32,  # The depth of the nearest ancestor edge on the same feature, or 0.
    n_players=np.int32,  # The number of distinct players on the path from the root.
    zero_fraction=np.float64,  # The feature's z, including this edge.
    previous_zero_fraction=np.float64,  # The feature's z, excluding this edge.
)
"""The edge from a node's parent to the node. It has the same index as the node."""

ANCESTOR_DTYPE = make_record_dtype(edge=np.int64, slot=np.int64)
"""An edge's nearest ancestor edge on one other feature, and the result slot of the feature pair."""


class _ShapJob(NamedTuple):
    nodes: Array
    thresholds: Array
    tree_starts: Array
    tree_outputs: Array
    leaf_vectors: Array
    leaf_vector_indices: Array
    edges: Array
    n_points: Array
    """The number of quadrature points for each tree."""
    quadrature_rules: Array
    """(point count, point, 2): the abscissas and weights of each Gauss-Legendre rule."""
    columns: Array
    """(blocks, features, block rows): the feature values."""
    results: Array
    """(blocks, outputs, slots, block rows): a slot per feature, and then per feature pair."""
    stack: Array
    """(workers, depth, 2, points, block rows): the path products, and the subtree sums."""
    edge_contributions: Array
    """(workers, block rows): one edge's contribution per unit of a multi-output leaf's value."""
    one_fractions: Array
    """(workers, depth, block rows): `o` for the feature of the path's edge at each depth."""
    ancestors: Array
    ancestor_starts: Array
    """The offset of each edge's entries in `ancestors`. It is empty without interaction values."""
    point_contributions: Array
    """(workers, points, block rows): an edge's contribution to its feature at each point."""


class TreeExplainer:
    """Computes the SHAP values of one model.

    `expected_value` is the weighted mean raw score of the training rows, for each output.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._options = predictor.options
        self._schema = predictor.schema
        # The kernel sees only the features that have a split, indexed consecutively.
        self._used_features = np.unique(predictor.forest.split_nodes["feature"])
        self._source_fractions = list(map(self._schema.get_source_fractions, self._used_features))
        compact_indices = np.zeros(self._schema.n_features, np.int64)
        compact_indices[self._used_features] = np.arange(len(self._used_features))
        forest = predictor.forest.remap_features(compact_indices)
        self._forest = forest
        self._leaf_vector_indices = forest.leaf_vector_indices
        self._players = _assign_players(self._source_fractions)
        self._edges = np.zeros(len(forest.nodes), _EDGE_DTYPE)
        _initialize_edges(forest.nodes, forest.tree_starts, self._players, self._edges)
        # A path with d features gives a polynomial of degree d - 1, which needs ceil(d / 2) points.
        max_path_players = np.maximum.reduceat(self._edges["n_players"], forest.tree_starts[:-1])
        self._n_points = (max_path_players.astype(np.int64) + 1) // 2
        self._quadrature_rules = _build_quadrature_rules(self._n_points)
        self._ancestors = np.empty(0, ANCESTOR_DTYPE)
        self._ancestor_starts = np.empty(0, np.int64)
        self._n_slots = len(self._used_features)
        self.expected_value = _compute_expected_value(forest)

    def compute_shap_values(self, chunk: Chunk) -> Array:
        """Return an array of shape (rows, columns + 1, outputs).

        The last column is the base value: `expected_value` plus the row's offset.
        """
        n_threads = self._options.n_threads
        shap_values = map_row_blocks(
            lambda rows: self._compute_column_values(rows, n_threads), chunk.features
        )
        offset = np.zeros(len(shap_values)) if chunk.offset is None else chunk.offset
        return np.concatenate([shap_values, self.expected_value + offset[:, None, None]], axis=1)

    def _compute_column_values(self, rows: Array, n_threads: int) -> Array:
        """Return (rows, columns, outputs), with each feature's value split among its sources."""
        by_feature = self._compute_slot_values(rows, n_threads)
        n_blocks, n_outputs, _, block_rows = by_feature.shape
        n_columns = len(self._schema.columns)
        by_column = np.zeros((n_blocks, n_outputs, n_columns, block_rows))
        for feature, source_fractions in enumerate(self._source_fractions):
            for column, fraction in source_fractions:
                by_column[:, :, column] += by_feature[:, :, feature] * fraction
        return by_column.transpose(0, 3, 2, 1).reshape(-1, n_columns, n_outputs)[: len(rows)]

    def _compute_slot_values(self, rows: Array, n_threads: int) -> Array:
        """Run the kernel, and return (blocks, outputs, slots, block rows) with padded rows."""
        forest = self._forest
        n_outputs = len(self.expected_value)
        n_features = len(self._used_features)
        stack_depth = self._edges["depth"].max(initial=0) + 1
        max_points = self._quadrature_rules.shape[1]
        stack_bytes_per_row = 16 * stack_depth * max_points  # Two float64 per depth and point.
        max_block_rows = min(_MAX_BLOCK_ROWS, _MAX_STACK_BYTES // stack_bytes_per_row)
        block_rows = int(max(1, min(len(rows), max_block_rows)))
        n_blocks = ceil_div(len(rows), block_rows)
        padded_rows = np.zeros((n_blocks * block_rows, n_features))
        padded_rows[: len(rows)] = rows[:, self._used_features]

        def allocate(*shape: int) -> Array:
            return allocate_aligned_zeros((*shape, block_rows), np.float64)

        job = _ShapJob(
            nodes=forest.nodes,
            thresholds=forest.thresholds,
            tree_starts=forest.tree_starts,
            tree_outputs=forest.tree_outputs,
            leaf_vectors=forest.leaf_vectors,
            leaf_vector_indices=self._leaf_vector_indices,
            edges=self._edges,
            n_points=self._n_points,
            quadrature_rules=self._quadrature_rules,
            columns=padded_rows.reshape(n_blocks, block_rows, n_features).transpose(0, 2, 1).copy(),
            results=allocate(n_blocks, n_outputs, self._n_slots),
            stack=allocate(n_threads, stack_depth, 2, max_points),
            edge_contributions=allocate(n_threads),
            one_fractions=allocate(n_threads, stack_depth),
            ancestors=self._ancestors,
            ancestor_starts=self._ancestor_starts,
            point_contributions=allocate(n_threads, max_points),
        )
        run_tasks(_explain_block, job, n_blocks, n_threads)
        return job.results


def _assign_players(source_fractions: list[list[tuple[int, float]]]) -> Array:
    """Return each feature's player: the index of the first feature with the same sources."""
    first_features: dict[tuple[tuple[int, float], ...], int] = {}
    players = [
        first_features.setdefault(tuple(sources), feature)
        for feature, sources in enumerate(source_fractions)
    ]
    return np.array(players, np.int64)


def _compute_expected_value(forest: Forest) -> Array:
    """Return each output's weighted mean raw score over the training rows."""
    nodes = forest.nodes
    is_single_output = forest.tree_outputs != ALL_OUTPUTS
    root_means = nodes["value"][forest.tree_starts[:-1][is_single_output]]
    single_output_total = np.bincount(
        forest.tree_outputs[is_single_output], root_means, len(forest.base_score)
    )
    is_vector_leaf = forest.is_vector_leaf
    root_weights = nodes["weight"][forest.node_roots[is_vector_leaf]]
    leaf_fractions = nodes["weight"][is_vector_leaf] / root_weights
    multi_output_total = (leaf_fractions[:, None] * forest.leaf_vectors).sum(axis=0)
    return np.asarray(forest.base_score + single_output_total + multi_output_total)


def _build_quadrature_rules(point_counts: Array) -> Array:
    """Return the Gauss-Legendre rules on [0, 1] for `point_counts`, indexed by point count."""
    max_points = point_counts.max(initial=1)
    rules = np.zeros((max_points + 1, max_points, 2))
    for n_points in np.unique(point_counts[point_counts > 0]):
        abscissas, weights = np.polynomial.legendre.leggauss(int(n_points))
        rules[n_points, :n_points] = np.column_stack([(abscissas + 1) / 2, weights / 2])
    return rules


@entry_point
def _initialize_edges(
    all_nodes: Array, tree_starts: Array, players: Array, all_edges: Array
) -> None:
    for tree in range(len(tree_starts) - 1):
        nodes = all_nodes[tree_starts[tree] : tree_starts[tree + 1]]
        edges = all_edges[tree_starts[tree] :]
        edges[0].zero_fraction = 1.0
        for index in range(len(nodes)):
            node = nodes[index]
            # Find the nearest edge on the path that tests this node's player, or 0 for none.
            previous = index
            while (
                node.left > 0
                and previous > 0
                and players[nodes[edges[previous].parent].feature] != players[node.feature]
            ):
                previous = edges[previous].parent
            for child in range(node.left, node.left + 2 if node.left > 0 else 0):
                edge = edges[child]
                edge.parent = index
                edge.depth = edges[index].depth + 1
                edge.previous_depth = edges[previous].depth
                edge.previous_zero_fraction = edges[previous].zero_fraction
                edge.n_players = edges[index].n_players + (previous == 0)
                edge.zero_fraction = edge.previous_zero_fraction * (
                    nodes[child].weight / node.weight if node.weight > 0 else 0.5
                )


@task
def _explain_block(job: _ShapJob, block: int, worker: int) -> None:
    """Traverse every tree depth first, and accumulate the values of one block of rows."""
    stack = job.stack[worker]
    one_fractions = job.one_fractions[worker]
    columns = job.columns[block]
    stack[0, 0][:] = 1.0
    one_fractions[0][:] = 1.0
    for tree in range(len(job.tree_outputs)):
        nodes = job.nodes[job.tree_starts[tree] :]
        edges = job.edges[job.tree_starts[tree] :]
        rule = job.quadrature_rules[job.n_points[tree], : job.n_points[tree]]
        results = job.results[block, max(job.tree_outputs[tree], 0)]
        index = nodes[0].left
        is_descending = True
        while index > 0:
            node = nodes[index]
            edge = edges[index]
            split = nodes[edge.parent]
            if is_descending:
                is_right = index != split.left
                column = columns[split.feature]
                _update_one_fractions(split, job.thresholds, is_right, column, edge, one_fractions)
                leaf_value = node.value if node.left == 0 else 0.0
                _descend_edge(edge, rule, leaf_value, one_fractions, stack)
            if is_descending and node.left > 0:
                index = node.left
                continue
            if len(job.ancestor_starts):
                _accumulate_interactions(job, job.tree_starts[tree] + index, rule, worker, results)
            if job.tree_outputs[tree] != ALL_OUTPUTS:
                sums = stack[edge.depth, 1]
                parent_sums = stack[edge.depth - 1, 1]
                _ascend_edge(edge, rule, one_fractions, sums, parent_sums, results[split.feature])
            elif node.left == 0:
                _accumulate_multi_output_leaf(job, tree, index, block, worker)
            is_descending = index == split.left
            index = index + 1 if is_descending else edge.parent


@inline
def _accumulate_multi_output_leaf(
    job: _ShapJob, tree: int, leaf: int, block: int, worker: int
) -> None:
    """Compute each path edge's contribution once, and scale it by each output's leaf value."""
    root = job.tree_starts[tree]
    stack = job.stack[worker]
    contributions = job.edge_contributions[worker]
    rule = job.quadrature_rules[job.n_points[tree], : job.n_points[tree]]
    edge = job.edges[root + leaf]
    leaf_vector = job.leaf_vectors[job.leaf_vector_indices[root + leaf]]
    products = stack[edge.depth, 0]
    while edge.depth > 0:
        contributions[:] = 0.0
        # The root's sums are never read, so they serve as scratch space for `all_parent_sums`.
        _ascend_edge(edge, rule, job.one_fractions[worker], products, stack[0, 1], contributions)
        for output in range(len(leaf_vector)):
            results = job.results[block, output, job.nodes[root + edge.parent].feature]
            for row in range(len(contributions)):
                results[row] = multiply_add(contributions[row], leaf_vector[output], results[row])
        edge = job.edges[root + edge.parent]


@inline
def _update_one_fractions(
    split: Record,
    thresholds: Array,
    is_right: bool,
    column: Array,
    edge: Record,
    one_fractions: Array,
) -> None:
    """Set `o` to 1 for the rows that follow `edge` and all its ancestors on the same feature."""
    previous = one_fractions[edge.previous_depth]
    current = one_fractions[edge.depth]
    if split.n_thresholds == 1:  # The common case has a branch-free loop.
        threshold = thresholds[split.first_threshold]
        missing_right = split.missing_right
        for row in range(len(column)):
            row_goes_right = (column[row] > threshold) | (np.isnan(column[row]) & missing_right)
            current[row] = previous[row] * (row_goes_right == is_right)
    else:
        for row in range(len(column)):
            current[row] = previous[row] * (goes_right(split, thresholds, column[row]) == is_right)


@inline
def _descend_edge(
    edge: Record, rule: Array, leaf_value: float, one_fractions: Array, stack: Array
) -> None:
    """Replace the feature's factor `q` in the path products, and initialize the subtree sums.

    The ratio of the new `q` to the old has three cases: the row left the path earlier, leaves it
    here, or stays on it. It is computed without branches, as a linear function of both `o` values.
    """
    previous = one_fractions[edge.previous_depth]
    current = one_fractions[edge.depth]
    off_path_ratio = (
        edge.zero_fraction / edge.previous_zero_fraction if edge.previous_zero_fraction > 0 else 0.0
    )
    for point in range(len(rule)):
        t = rule[point, 0]
        inverse_q = 1 / (edge.previous_zero_fraction * (1 - t) + t)
        previous_slope = edge.zero_fraction * (1 - t) * inverse_q - off_path_ratio
        current_slope = t * inverse_q
        parent_products = stack[edge.depth - 1, 0, point]
        products = stack[edge.depth, 0, point]
        sums = stack[edge.depth, 1, point]
        for row in range(len(current)):
            product = parent_products[row] * multiply_add(
                current[row],
                current_slope,
                multiply_add(previous[row], previous_slope, off_path_ratio),
            )
            products[row] = product
            sums[row] = product * leaf_value


@inline
def _ascend_edge(
    edge: Record,
    rule: Array,
    one_fractions: Array,
    all_sums: Array,
    all_parent_sums: Array,
    results: Array,
) -> None:
    """Add this edge's change in `(o - z) / q` to `results`, and its sums to the parent's."""
    previous = one_fractions[edge.previous_depth]
    current = one_fractions[edge.depth]
    for point in range(len(rule)):
        t, weight = rule[point, 0], rule[point, 1]
        previous_slope = -weight * _compute_slope(edge.previous_zero_fraction, t)
        current_slope = weight * _compute_slope(edge.zero_fraction, t)
        sums = all_sums[point]
        parent_sums = all_parent_sums[point]
        for row in range(len(current)):
            total = sums[row]
            change = multiply_add(current[row], current_slope, previous[row] * previous_slope)
            results[row] = multiply_add(total, change, results[row])
            parent_sums[row] += total


@inline
def _compute_slope(zero_fraction: float, t: float) -> float:
    """Return the increase of `(o - z) / q` from `o = 0`, where it is -1 / (1 - t), to `o = 1`."""
    return 1 / ((zero_fraction * (1 - t) + t) * (1 - t))


@inline
def _accumulate_interactions(
    job: _ShapJob, edge_index: int, rule: Array, worker: int, results: Array
) -> None:
    """Add this edge's contribution, times each ancestor's `(o - z) / q`, to their pair's slot."""
    edge = job.edges[edge_index]
    one_fractions = job.one_fractions[worker]
    all_contributions = job.point_contributions[worker]
    previous = one_fractions[edge.previous_depth]
    current = one_fractions[edge.depth]
    for point in range(len(rule)):
        t, weight = rule[point, 0], rule[point, 1] / 2
        previous_slope = -weight * _compute_slope(edge.previous_zero_fraction, t)
        current_slope = weight * _compute_slope(edge.zero_fraction, t)
        sums = job.stack[worker, edge.depth, 1, point]
        contributions = all_contributions[point]
        for row in range(len(current)):
            contributions[row] = sums[row] * multiply_add(
                current[row], current_slope, previous[row] * previous_slope
            )
    start, stop = job.ancestor_starts[edge_index], job.ancestor_starts[edge_index + 1]
    for ancestor in job.ancestors[start:stop]:
        ancestor_edge = job.edges[ancestor.edge]
        pair_results = results[ancestor.slot]
        ancestor_one_fractions = one_fractions[ancestor_edge.depth]
        for point in range(len(rule)):
            t = rule[point, 0]
            contributions = all_contributions[point]
            slope = _compute_slope(ancestor_edge.zero_fraction, t)
            intercept = -1 / (1 - t)
            for row in range(len(pair_results)):
                factor = multiply_add(ancestor_one_fractions[row], slope, intercept)
                pair_results[row] = multiply_add(contributions[row], factor, pair_results[row])
