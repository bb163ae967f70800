"""Exact SHAP interaction values (Lundberg et al., 2018), from the same traversal as SHAP values.

Only feature pairs that occur on a common path are accumulated, so the cost depends on the trees
and not on the square of the column count. An *entry* is an element of the (columns, columns)
interaction matrix, identified by its flat index.
"""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from gbdt_fast.dataset.memory_check import get_memory_limit
from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.engine.arrays import Array, compute_offsets, round_up
from gbdt_fast.engine.binning.feature_matrix import Matrix, get_shape, take_rows, to_array
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.errors import InputError
from gbdt_fast.explain.shap import ANCESTOR_DTYPE, TreeExplainer
from gbdt_fast.prediction import Predictor

_TARGET_BATCH_VALUES = 1 << 20
"""Rows are processed in batches of about this many values, to bound the intermediate arrays."""
_MIN_ROWS_PER_THREAD = 128
"""A batch has at least one full block of the SHAP kernel for each thread."""
_MAX_UNCHECKED_BYTES = 1 << 28
"""A result up to this size is allocated without querying the memory limit."""


class _AncestorPairs(NamedTuple):
    """Each edge in ascending order, paired with its nearest ancestor on each other feature."""

    edges: Array
    ancestors: Array
    features: Array
    """(2, pairs): the features of the edge and of the ancestor."""


class InteractionExplainer(TreeExplainer):
    """Computes the SHAP interaction values of one model."""

    def __init__(self, predictor: Predictor) -> None:
        single_output_forest = predictor.forest.to_single_output_trees()
        super().__init__(copy.replace(predictor, scorer=Scorer(single_output_forest)))
        n_features = len(self._used_features)
        pairs = _find_ancestor_pairs(self._forest, self._edges["parent"], self._players)
        pair_keys = pairs.features.min(axis=0) * n_features + pairs.features.max(axis=0)
        distinct_keys, pair_indices = np.unique(pair_keys, return_inverse=True)
        self._ancestors = np.empty(len(pairs.edges), ANCESTOR_DTYPE)
        self._ancestors["edge"] = pairs.ancestors
        self._ancestors["slot"] = n_features + pair_indices
        ancestor_counts = np.bincount(pairs.edges, minlength=len(self._edges))
        self._ancestor_starts = compute_offsets(ancestor_counts)
        self._n_slots = n_features + len(distinct_keys)
        first_features, second_features = np.divmod(distinct_keys, max(n_features, 1))
        self._entries, self._slot_to_entry = self._build_entry_map(first_features, second_features)

    def compute_interaction_values(self, chunk: Chunk) -> Array:
        """Return an array of shape (rows, columns, columns, outputs)."""
        n_rows = get_shape(chunk.features)[0]
        n_columns = len(self._schema.columns)
        n_outputs = len(self.expected_value)
        result_bytes = 8 * n_rows * n_columns**2 * n_outputs
        if result_bytes > _MAX_UNCHECKED_BYTES and result_bytes > get_memory_limit():
            raise InputError(
                f"SHAP interaction values for {n_rows:,} rows and {n_columns:,} columns need "
                f"{result_bytes / 2**30:,.1f} GiB, which exceeds the memory limit; pass fewer "
                "rows, or use `strongest_pairs`"
            )
        result = np.zeros((n_rows, n_columns**2, n_outputs))
        start = 0
        for batch in self._iter_entry_values(chunk.features):
            result[start : start + len(batch), self._entries] = batch
            start += len(batch)
        return result.reshape(n_rows, n_columns, n_columns, n_outputs)

    def rank_column_pairs(self, sample: Chunk, top: int) -> dict[tuple[int, int], float]:
        """Return the `top` pairs of column indices by mean absolute interaction value.

        A pair's value is the sum of its two symmetric entries.
        """
        batches = self._iter_entry_values(sample.features)
        totals = sum(np.abs(batch).sum(axis=(0, 2)) for batch in batches)
        first_columns, second_columns = np.divmod(self._entries, len(self._schema.columns))
        is_above_diagonal = first_columns < second_columns
        strengths = np.where(is_above_diagonal, 2 * totals / len(sample.features), 0.0)
        order = np.argsort(-strengths, kind="stable")[: min(top, np.count_nonzero(strengths))]
        return {
            (int(first_columns[index]), int(second_columns[index])): float(strengths[index])
            for index in order
        }

    def _iter_entry_values(self, matrix: Matrix) -> Iterator[Array]:
        """Yield batches of shape (rows, entries that can be nonzero, outputs)."""
        n_threads = self._options.n_threads
        n_outputs = len(self.expected_value)
        n_rows, n_features = get_shape(matrix)
        values_per_row = max(self._n_slots * n_outputs, n_features)
        batch_rows = round_up(
            _TARGET_BATCH_VALUES // values_per_row + 1, _MIN_ROWS_PER_THREAD * n_threads
        )
        for start in range(0, n_rows, batch_rows):
            rows = to_array(take_rows(matrix, slice(start, start + batch_rows)))
            # (slots, blocks, block rows, outputs)
            by_slot = self._compute_slot_values(rows, n_threads).transpose(2, 0, 3, 1)
            n_padded_rows = by_slot.shape[1] * by_slot.shape[2]
            by_slot = by_slot.reshape(self._n_slots, n_padded_rows * n_outputs)
            by_entry = self._slot_to_entry @ by_slot
            by_entry = by_entry.reshape(len(by_entry), n_padded_rows, n_outputs)
            yield by_entry.swapaxes(0, 1)[: len(rows)]

    def _build_entry_map(
        self, first_features: Array, second_features: Array
    ) -> tuple[Array, scipy.sparse.csr_array]:
        """Return the entries that can be nonzero, and the linear map from the slots to them.

        Each term of the (features, features) matrix is split among the pairs of source columns of
        its two features.
        """
        row_features, column_features, slots, signs = _list_feature_matrix_terms(
            len(self._used_features), first_features, second_features
        )
        # The source columns of all the features and their fractions, concatenated.
        source_counts = np.array(list(map(len, self._source_fractions)), np.int64)
        source_starts = compute_offsets(source_counts)
        flat_sources = [source for sources in self._source_fractions for source in sources]
        source_columns, source_fractions = np.reshape(flat_sources, (-1, 2)).T
        # Expand each term to the Cartesian product of its features' sources.
        product_sizes = source_counts[row_features] * source_counts[column_features]
        terms = np.arange(len(product_sizes)).repeat(product_sizes)
        product_indices = np.arange(len(terms)) - compute_offsets(product_sizes)[terms]
        row_offsets, column_offsets = np.divmod(
            product_indices, source_counts[column_features[terms]]
        )
        row_sources = source_starts[row_features[terms]] + row_offsets
        column_sources = source_starts[column_features[terms]] + column_offsets
        n_columns = len(self._schema.columns)
        flat_indices = source_columns[row_sources] * n_columns + source_columns[column_sources]
        entries, entry_indices = np.unique(flat_indices.astype(np.int64), return_inverse=True)
        weights = signs[terms] * source_fractions[row_sources] * source_fractions[column_sources]
        slot_to_entry = scipy.sparse.csr_array(
            (weights, (entry_indices, slots[terms])), (len(entries), self._n_slots)
        )
        return entries, slot_to_entry


def _list_feature_matrix_terms(
    n_features: int, first: Array, second: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the row, column, slot and sign of each term of the (features, features) matrix.

    A feature's SHAP value is on the diagonal. The interaction of the features `first[i]` and
    `second[i]` is added on both sides of the diagonal, and subtracted from both diagonal elements.
    """
    features = np.arange(n_features)
    n_pairs = len(first)
    pair_slots = n_features + np.arange(n_pairs)
    return (
        np.concatenate([features, first, second, first, second]),
        np.concatenate([features, second, first, first, second]),
        np.concatenate([features, np.tile(pair_slots, 4)]),
        np.repeat([1.0, -1.0], [n_features + 2 * n_pairs, 2 * n_pairs]),
    )


def _find_ancestor_pairs(forest: Forest, tree_parents: Array, players: Array) -> _AncestorPairs:
    """Pair each edge with its nearest ancestor edge on every other player of its path.

    An edge has the index of the node that it leads to. `tree_parents` is relative to each root.
    """
    roots = forest.node_roots
    parents = roots + tree_parents
    is_edge = roots != np.arange(len(roots))
    edge_features = np.zeros(len(roots), np.int64)
    edge_features[is_edge] = players[forest.nodes["feature"][parents[is_edge]]]
    pairs_by_distance = [np.empty((2, 0), np.int64)]
    edges = ancestors = np.flatnonzero(is_edge)
    while len(edges):
        has_ancestor = is_edge[parents[ancestors]]
        edges = edges[has_ancestor]
        ancestors = parents[ancestors[has_ancestor]]
        has_other_feature = edge_features[edges] != edge_features[ancestors]
        pairs_by_distance.append(np.array([edges, ancestors])[:, has_other_feature])
    pairs = np.concatenate(pairs_by_distance, axis=1)
    # The pairs are ordered by distance, so the first one for each edge and feature is the nearest.
    keys = pairs[0] * len(players) + edge_features[pairs[1]]
    nearest_pairs = pairs[:, np.unique(keys, return_index=True)[1]]
    return _AncestorPairs(nearest_pairs[0], nearest_pairs[1], edge_features[nearest_pairs])
