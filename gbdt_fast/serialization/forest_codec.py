"""Conversion between a `Forest` and the arrays of a model file.

Kernels do no bounds checking, so decoding validates every index.
"""

import copy

import numpy as np

from gbdt_fast.engine.arrays import Array, compute_offsets
from gbdt_fast.engine.predictor.forest import (
    ALL_OUTPUTS,
    NODE_DTYPE,
    Forest,
    aggregate_leaf_statistics,
)
from gbdt_fast.serialization.archive import ArchiveReader
from gbdt_fast.serialization.integrity import check_integrity


def encode_forest(forest: Forest, directory: str) -> dict[str, Array]:
    """Return the arrays that store `forest` under `directory` of the archive, by member name."""
    forest = forest.take_trees(np.arange(forest.n_trees))  # Puts the thresholds in node order.
    nodes = forest.nodes
    is_split = nodes["left"] > 0
    is_leaf = ~is_split
    arrays = {
        "base": forest.base_score,
        "sizes": np.diff(forest.tree_starts),
        "outputs": forest.tree_outputs,
        "left": nodes["left"],
        "cuts": forest.thresholds,
        "feature": nodes["feature"][is_split].astype(np.int32),
        "n_cuts": nodes["n_thresholds"][is_split].astype(np.int32),
        "missing_right": nodes["missing_right"][is_split].astype(np.uint8),
        "gain": nodes["gain"][is_split].astype(np.float64),
        "value": nodes["value"][is_leaf],
        "count": nodes["count"][is_leaf],
        "weight": nodes["weight"][is_leaf],
    }
    if len(forest.leaf_vectors):
        arrays["vectors"] = forest.leaf_vectors
    return {f"{directory}/{key}": array for key, array in arrays.items()}


def decode_forest(
    archive: ArchiveReader, directory: str, n_outputs: int, n_features: int
) -> Forest:
    """Read and validate the forest that is stored under `directory` of the archive."""
    left_children = archive.read_array(f"{directory}/left", np.int32)
    tree_sizes = archive.read_array(f"{directory}/sizes", np.int64)
    n_nodes = len(left_children)
    check_integrity(
        ((tree_sizes > 0) & (tree_sizes <= n_nodes)).all() and tree_sizes.sum() == n_nodes,
        f"the tree sizes must be positive and sum to the node count, {n_nodes}",
    )
    nodes = _decode_nodes(archive, directory, left_children)
    n_thresholds = int(nodes["n_thresholds"].sum(dtype=np.int64))
    forest = build_validated_forest(
        base_score=archive.read_array(f"{directory}/base", np.float64, n_outputs),
        nodes=nodes,
        thresholds=archive.read_array(f"{directory}/cuts", np.float64, n_thresholds),
        tree_starts=compute_offsets(tree_sizes),
        tree_outputs=archive.read_array(f"{directory}/outputs", np.int64, len(tree_sizes)),
        n_features=n_features,
    )
    if ALL_OUTPUTS not in forest.tree_outputs:
        return forest
    n_leaf_values = forest.is_vector_leaf.sum() * n_outputs
    leaf_vectors = archive.read_array(f"{directory}/vectors", np.float64, n_leaf_values)
    check_integrity(np.isfinite(leaf_vectors).all(), "a multi-output leaf value is not finite")
    return copy.replace(forest, leaf_vectors=leaf_vectors)


def _decode_nodes(archive: ArchiveReader, directory: str, left_children: Array) -> Array:
    is_split = left_children != 0
    is_leaf = ~is_split
    n_splits = int(is_split.sum())
    n_leaves = len(left_children) - n_splits
    # Check every length before allocating the node array, which is much larger than its input.
    split_fields = {
        "feature": archive.read_array(f"{directory}/feature", np.int32, n_splits),
        "n_thresholds": archive.read_array(f"{directory}/n_cuts", np.int32, n_splits),
        "missing_right": archive.read_array(f"{directory}/missing_right", np.uint8, n_splits),
        "gain": archive.read_array(f"{directory}/gain", np.float64, n_splits),
    }
    leaf_fields = {
        "value": archive.read_array(f"{directory}/value", np.float64, n_leaves),
        "count": archive.read_array(f"{directory}/count", np.int64, n_leaves),
        "weight": archive.read_array(f"{directory}/weight", np.float64, n_leaves),
    }
    nodes = np.zeros(len(left_children), NODE_DTYPE)
    nodes["left"] = left_children
    for field, values in split_fields.items():
        nodes[field][is_split] = values
    for field, values in leaf_fields.items():
        nodes[field][is_leaf] = values
    check_integrity(
        (nodes["n_thresholds"] >= 0).all(), "a split has a negative number of thresholds"
    )
    nodes["first_threshold"] = compute_offsets(nodes["n_thresholds"])[:-1]
    return nodes


def build_validated_forest(
    *,
    base_score: Array,
    nodes: Array,
    thresholds: Array,
    tree_starts: Array,
    tree_outputs: Array,
    n_features: int,
) -> Forest:
    """Build a forest from untrusted arrays. `thresholds` must be in node order.

    The value, count and weight of each split node in `nodes` are recomputed in place.
    """
    _validate_tree_structure(nodes, tree_starts)
    check_integrity(
        ((nodes["feature"] >= 0) & (nodes["feature"] < n_features)).all(),
        f"a feature index is out of range for n_features={n_features}",
    )
    _validate_tree_outputs(tree_outputs, len(base_score))
    _validate_thresholds(nodes, thresholds)
    check_integrity(
        all(np.isfinite(values).all() for values in (base_score, nodes["value"], nodes["weight"])),
        "a base score, leaf value or leaf weight is not finite",
    )
    check_integrity((nodes["weight"] >= 0).all(), "a leaf weight is negative")
    aggregate_leaf_statistics(nodes, tree_starts)
    return Forest(base_score, nodes, thresholds, tree_starts, tree_outputs)


def _validate_tree_structure(nodes: Array, tree_starts: Array) -> None:
    tree_sizes = np.diff(tree_starts)
    is_split = nodes["left"] != 0
    left_children = tree_starts[:-1].repeat(tree_sizes)[is_split] + nodes["left"][is_split]
    right_children = left_children + 1
    tree_stops = tree_starts[1:].repeat(tree_sizes)[is_split]
    check_integrity(
        ((left_children > np.flatnonzero(is_split)) & (right_children < tree_stops)).all(),
        "a child index is out of range, or does not follow its parent's index",
    )
    reference_counts = np.bincount(
        np.concatenate([tree_starts[:-1], left_children, right_children]), minlength=len(nodes)
    )
    check_integrity((reference_counts == 1).all(), "a node does not have exactly one parent")


def _validate_tree_outputs(tree_outputs: Array, n_outputs: int) -> None:
    check_integrity(
        ((tree_outputs >= ALL_OUTPUTS) & (tree_outputs < n_outputs)).all(),
        f"an output index is out of range for n_outputs={n_outputs}",
    )
    check_integrity(
        (tree_outputs >= 0).sum() % n_outputs == 0,
        f"the number of single-output trees is not a multiple of n_outputs={n_outputs}",
    )


def _validate_thresholds(nodes: Array, thresholds: Array) -> None:
    node_indices = np.arange(len(nodes)).repeat(nodes["n_thresholds"])
    starts_new_split = np.diff(node_indices) > 0
    is_increasing = thresholds[1:] > thresholds[:-1]
    check_integrity(
        not np.isnan(thresholds).any() and (is_increasing | starts_new_split).all(),
        "a split's thresholds contain NaN or are not strictly increasing",
    )
