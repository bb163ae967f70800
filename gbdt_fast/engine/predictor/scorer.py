"""Compute a forest's raw scores on a feature matrix, by steps or by traversal."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.bins import MAX_EDGES, Bins, EdgeTables, bin_matrix
from gbdt_fast.engine.binning.feature_matrix import (
    Matrix,
    get_shape,
    is_sparse,
    map_row_blocks,
    take_rows,
    to_array,
)
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.engine.predictor.program import BLOCK_ROWS, ScoreUpdater, StepProgram, compile_forest
from gbdt_fast.engine.predictor.steps import MAX_LEAVES
from gbdt_fast.engine.predictor.traversal import (
    TraversalArrays,
    find_leaf_nodes,
    prepare_traversal,
    write_raw_scores,
)

_MAX_TRAVERSAL_ROWS = 24
"""Up to this many rows, traversal is faster than binning the rows and applying steps."""
_BATCH_BYTES = 1 << 23
"""The target size of one batch's bins."""
_MIN_BLOCKS_PER_THREAD = 4
"""A batch has at least this many tasks per thread, even if that exceeds `_BATCH_BYTES`."""


class _CompiledForest(NamedTuple):
    column_features: Array
    """The feature from which each column of bins is computed."""
    tables: EdgeTables
    program: StepProgram


class Scorer:
    """Evaluates one forest. Every method adds the same values in the same order."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self._max_leaves = forest.max_leaves
        self._n_outputs = len(forest.base_score)

    def predict_raw(self, matrix: Matrix, n_jobs: int | None) -> Array:
        """Return raw scores of shape (n_rows, n_outputs), by the faster applicable method."""
        n_rows = get_shape(matrix)[0]
        if n_rows <= _MAX_TRAVERSAL_ROWS:
            return self.predict_by_traversal(to_array(matrix))
        if self._max_leaves <= MAX_LEAVES:
            n_threads = resolve_thread_count(n_jobs) if n_rows > BLOCK_ROWS else 1
            return self.predict_by_steps(matrix, n_threads)
        return map_row_blocks(self.predict_by_traversal, matrix)

    def predict_by_traversal(self, rows: Array) -> Array:
        """Return the raw scores of row-major float64 `rows`, by traversing each tree."""
        raw_scores = np.empty((len(rows), self._n_outputs))
        write_raw_scores(*self._traversal_arrays, rows, raw_scores)
        return raw_scores

    def predict_by_steps(self, matrix: Matrix, n_threads: int) -> Array:
        """Return raw scores by binning batches of rows on the forest's thresholds."""
        column_features, tables, program = self._compiled_forest
        n_rows = get_shape(matrix)[0]
        raw_scores = self.forest.base_score[:, None].repeat(n_rows, axis=1)
        n_blocks = _BATCH_BYTES // (len(column_features) * BLOCK_ROWS + 1)
        batch_size = max(n_blocks, _MIN_BLOCKS_PER_THREAD * n_threads) * BLOCK_ROWS
        is_single_batch = is_sparse(matrix)
        for start in range(0, n_rows, n_rows if is_single_batch else batch_size):
            rows = slice(start, start + batch_size)
            batch = matrix if is_single_batch else take_rows(matrix, rows)
            bins = bin_matrix(batch, column_features, tables, n_threads)
            ScoreUpdater(bins, program.max_leaves, n_threads).add_trees(program, raw_scores, start)
        return raw_scores.T

    def predict_binned(
        self, bins: Bins, column_features: Array, edges: Sequence[Array], n_threads: int
    ) -> Array:
        """Return raw scores of shape (n_outputs, n_rows) for rows binned like the training rows.

        Column `c` of `bins` is feature `column_features[c]`, binned with `edges[c]`.
        """
        forest = self.forest
        feature_columns = np.zeros(column_features.max() + 1, np.int64)
        feature_columns[column_features] = np.arange(len(column_features))
        bin_thresholds = np.empty(len(forest.thresholds), np.int32)
        for feature, indices in self._group_thresholds_by_feature():
            feature_edges = edges[feature_columns[feature]]
            bin_thresholds[indices] = feature_edges.searchsorted(forest.thresholds[indices])
        program = compile_forest(forest, bin_thresholds, feature_columns)
        raw_scores = forest.base_score[:, None].repeat(bins.n_rows, axis=1)
        ScoreUpdater(bins, program.max_leaves, n_threads).add_trees(program, raw_scores)
        return raw_scores

    def predict_leaves(self, matrix: Matrix, n_threads: int) -> Array:
        """Return each row's leaf as a node index within each tree, with shape (n_rows, n_trees)."""
        return map_row_blocks(
            lambda rows: find_leaf_nodes(self._traversal_arrays, rows, n_threads), matrix
        )

    def _group_thresholds_by_feature(self) -> Iterator[tuple[int, Array]]:
        """Pair each feature that the forest splits on with its indices in `forest.thresholds`."""
        split_features = np.unique(self.forest.split_nodes["feature"])
        threshold_features = self.forest.threshold_features
        order = np.argsort(threshold_features, kind="stable")
        stops = np.searchsorted(threshold_features[order], split_features, side="right")
        return zip(split_features.tolist(), np.split(order, stops), strict=False)

    @functools.cached_property
    def _traversal_arrays(self) -> TraversalArrays:
        return prepare_traversal(self.forest)

    @functools.cached_property
    def _compiled_forest(self) -> _CompiledForest:
        """The forest as steps, on bins whose edges are its distinct thresholds."""
        forest = self.forest
        bin_thresholds = np.empty(len(forest.thresholds), np.int32)
        first_columns = np.zeros(forest.nodes["feature"].max(initial=0) + 1, np.int64)
        column_features: list[int] = []
        column_edges = []
        for feature, indices in self._group_thresholds_by_feature():
            edges, edge_indices = np.unique(forest.thresholds[indices], return_inverse=True)
            bin_thresholds[indices] = edge_indices
            first_columns[feature] = len(column_features)
            for start in range(0, max(1, len(edges)), MAX_EDGES):
                column_features.append(feature)
                column_edges.append(edges[start : start + MAX_EDGES])
        return _CompiledForest(
            column_features=np.array(column_features, np.int64),
            tables=EdgeTables(column_edges),
            program=compile_forest(forest, bin_thresholds, first_columns),
        )
