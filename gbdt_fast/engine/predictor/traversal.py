"""Evaluate trees row by row from the root, for a few rows or for very large trees."""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, Record, ceil_div, make_record_dtype
from gbdt_fast.engine.jit.compiler import entry_point, inline, task
from gbdt_fast.engine.jit.numerics import cast_to_int64
from gbdt_fast.engine.parallel.scheduler import run_tasks
from gbdt_fast.engine.predictor.forest import ALL_OUTPUTS, Forest, concatenate_nodes

_BLOCK_ROWS = 256
_TREE_GROUP_SIZE = 4
"""The number of trees that `_traverse_tree_group` interleaves."""

_COMPACT_NODE_DTYPE = make_record_dtype(threshold=np.float64, feature=np.uint32, left=np.uint32)
"""The fields of a node that the fast path reads. `left` indexes the whole forest's nodes.

A leaf is its own left child and has an infinite `threshold`. A split that does not have exactly one
threshold has NaN, which selects the general path.
"""


class TraversalArrays(NamedTuple):
    """The arrays of a `Forest`, with a compact copy of each node."""

    compact_nodes: Array
    nodes: Array
    """In a leaf of a multi-output tree, `first_threshold` is its row in `leaf_vectors`."""
    thresholds: Array
    roots: Array
    tree_outputs: Array
    base_score: Array
    leaf_vectors: Array


def prepare_traversal(forest: Forest) -> TraversalArrays:
    """Build the arrays that the traversal kernels read."""
    nodes = forest.nodes
    is_leaf = nodes["left"] == 0
    compact_nodes = np.empty(len(nodes), _COMPACT_NODE_DTYPE)
    compact_nodes["feature"] = nodes["feature"]
    compact_nodes["threshold"] = np.where(is_leaf, np.inf, forest.node_thresholds)
    left_children = forest.node_roots + nodes["left"]
    compact_nodes["left"] = np.where(is_leaf, np.arange(len(nodes)), left_children)
    if len(forest.leaf_vectors):
        nodes = concatenate_nodes([nodes])
        nodes["first_threshold"][forest.is_vector_leaf] = np.arange(len(forest.leaf_vectors))
        nodes.flags.writeable = False  # The same Numba type as `forest.nodes`.
    return TraversalArrays(
        compact_nodes=compact_nodes,
        nodes=nodes,
        thresholds=forest.thresholds,
        roots=forest.tree_starts[:-1],
        tree_outputs=forest.tree_outputs,
        base_score=forest.base_score,
        leaf_vectors=forest.leaf_vectors,
    )


@inline
def goes_right(node: Record, thresholds: Array, value: float) -> bool:
    """Return whether the split `node` sends `value` right, given the forest's `thresholds`."""
    if np.isnan(value):
        return bool(node.missing_right)
    if node.n_thresholds == 1:
        return bool(value > thresholds[np.uint32(node.first_threshold)])
    n_exceeded = 0
    for threshold in thresholds[node.first_threshold : node.first_threshold + node.n_thresholds]:
        n_exceeded += value > threshold
    return n_exceeded % 2 == 1


@inline
def _select_child(arrays: TraversalArrays, row: Array, node_index: np.uint64) -> np.uint64:
    """Return the index of the child that `row` goes to, or `node_index` if that is a leaf."""
    compact_node = arrays.compact_nodes[node_index]
    value = row[compact_node.feature]
    if np.isnan(value) | np.isnan(compact_node.threshold):
        node = arrays.nodes[node_index]
        is_right = node.left > 0 and goes_right(node, arrays.thresholds, value)
        return np.uint64(compact_node.left + is_right)
    return np.uint64(compact_node.left + (value > compact_node.threshold))


@inline
def _traverse_tree_group(
    arrays: TraversalArrays, row: Array, first_tree: int
) -> tuple[np.uint64, ...]:
    """Return the leaf nodes of `row` in four trees, repeating the forest's last tree if necessary.

    The traversals are independent, so interleaving them hides the latency of each comparison.
    """
    roots = arrays.roots[first_tree:]
    last = len(arrays.roots) - first_tree - 1
    node_0, node_1 = np.uint64(roots[0]), np.uint64(roots[min(1, last)])
    node_2, node_3 = np.uint64(roots[min(2, last)]), np.uint64(roots[min(3, last)])
    while True:
        previous_sum = node_0 + node_1 + node_2 + node_3
        node_0, node_1 = _select_child(arrays, row, node_0), _select_child(arrays, row, node_1)
        node_2, node_3 = _select_child(arrays, row, node_2), _select_child(arrays, row, node_3)
        # Children come after their parent, so an unchanged sum means that all four are leaves.
        if node_0 + node_1 + node_2 + node_3 == previous_sum:
            return node_0, node_1, node_2, node_3


@entry_point
def write_raw_scores(
    compact_nodes: Array,
    nodes: Array,
    thresholds: Array,
    roots: Array,
    tree_outputs: Array,
    base_score: Array,
    leaf_vectors: Array,
    rows: Array,
    raw_scores: Array,
) -> None:
    """Fill `raw_scores`, of shape (n_rows, n_outputs), given the fields of a `TraversalArrays`."""
    arrays = TraversalArrays(
        compact_nodes, nodes, thresholds, roots, tree_outputs, base_score, leaf_vectors
    )
    for row in range(len(rows)):
        for output in range(len(base_score)):
            raw_scores[row, output] = base_score[output]
    for first_tree in range(0, len(roots), _TREE_GROUP_SIZE):
        for row in range(len(rows)):
            leaves = _traverse_tree_group(arrays, rows[row], first_tree)
            for index in range(min(_TREE_GROUP_SIZE, len(roots) - first_tree)):
                leaf = nodes[leaves[index]]
                if tree_outputs[first_tree + index] != ALL_OUTPUTS:
                    raw_scores[row, tree_outputs[first_tree + index]] += leaf.value
                    continue
                for output in range(len(base_score)):
                    raw_scores[row, output] += leaf_vectors[leaf.first_threshold, output]


def find_leaf_nodes(arrays: TraversalArrays, rows: Array, n_threads: int) -> Array:
    """Return each row's leaf as a node index within each tree, with shape (n_rows, n_trees)."""
    leaves = np.empty((len(rows), len(arrays.roots)), np.int32)
    run_tasks(_traverse_block, (arrays, rows, leaves), ceil_div(len(rows), _BLOCK_ROWS), n_threads)
    return leaves


@task
def _traverse_block(job: tuple[TraversalArrays, Array, Array], block: int, _worker: int) -> None:
    arrays, rows, out = job
    for first_tree in range(0, len(arrays.roots), _TREE_GROUP_SIZE):
        for row in range(block * _BLOCK_ROWS, min((block + 1) * _BLOCK_ROWS, len(rows))):
            leaves = _traverse_tree_group(arrays, rows[row], first_tree)
            for index in range(min(_TREE_GROUP_SIZE, len(arrays.roots) - first_tree)):
                tree = first_tree + index
                out[row, tree] = cast_to_int64(leaves[index]) - arrays.roots[tree]
