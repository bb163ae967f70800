"""An additive tree ensemble, stored in flat arrays.

Every split is a sorted list of thresholds on one feature, and a value goes right if it exceeds an
odd number of them. A numeric split has one threshold. A categorical split has a threshold wherever
membership changes between consecutive category codes. A split with no thresholds separates missing
from non-missing values.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from gbdt_fast.engine.arrays import Array, Record, compute_offsets, make_record_dtype
from gbdt_fast.engine.jit.compiler import entry_point

NODE_DTYPE = make_record_dtype(
    feature=np.int32,
    left=np.int32,
    first_threshold=np.int32,
    n_thresholds=np.int32,
    missing_right=np.bool_,
    value=np.float64,
    gain=np.float64,
    count=np.int64,
    weight=np.float64,
)
"""A tree node.

`left` is 0 in a leaf. Otherwise it is the left child's index relative to the root, and `left + 1`
is the right child. Children come after their parent. A split's thresholds are
`Forest.thresholds[first_threshold : first_threshold + n_thresholds]`. `count` and `weight` are the
number and total weight of the node's training rows.
"""

ALL_OUTPUTS = -1
"""The `Forest.tree_outputs` value of a multi-output tree."""


@dataclasses.dataclass(frozen=True, eq=False)
class Forest:
    """A base score per output, and trees that each add to one output or to all outputs.

    The constructor makes its arrays read-only.
    """

    base_score: Array
    nodes: Array
    thresholds: Array
    tree_starts: Array
    """The start of each tree in `nodes`, and then the node count."""
    tree_outputs: Array
    """The index of the output that each tree adds to, or `ALL_OUTPUTS`."""
    leaf_vectors: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    """One row of `n_outputs` values per leaf of a multi-output tree, in node order."""

    def __post_init__(self) -> None:
        leaf_vectors = self.leaf_vectors.reshape(-1, len(self.base_score))
        object.__setattr__(self, "leaf_vectors", leaf_vectors)  # The dataclass is frozen.
        for field in dataclasses.fields(self):
            getattr(self, field.name).flags.writeable = False

    @classmethod
    def from_trees(
        cls,
        base_score: Array,
        nodes: Sequence[Array],
        thresholds: Sequence[Array],
        tree_outputs: Sequence[int] | Array,
        leaf_vectors: Sequence[Array] = (),
    ) -> Self:
        """Concatenate trees, whose `first_threshold` indexes their own `thresholds`."""
        tree_sizes = [len(tree_nodes) for tree_nodes in nodes]
        threshold_starts = compute_offsets([len(values) for values in thresholds])
        all_nodes = concatenate_nodes(nodes)
        all_nodes["first_threshold"] += threshold_starts[:-1].repeat(tree_sizes)
        return cls(
            base_score=base_score,
            nodes=all_nodes,
            thresholds=np.concatenate([np.empty(0), *thresholds]),
            tree_starts=compute_offsets(tree_sizes),
            tree_outputs=np.array(tree_outputs, np.int64),
            leaf_vectors=np.concatenate([np.empty((0, len(base_score))), *leaf_vectors]),
        )

    @property
    def n_trees(self) -> int:
        return len(self.tree_outputs)

    @property
    def n_rounds(self) -> int:
        return int(self._cumulative_output_counts[-1]) // len(self.base_score)

    @property
    def _cumulative_output_counts(self) -> Array:
        """Element `i` is the number of values that the first `i` trees add to one row."""
        return compute_offsets(np.where(self.tree_outputs == ALL_OUTPUTS, len(self.base_score), 1))

    @property
    def is_vector_leaf(self) -> Array:
        """Whether each node is a leaf of a multi-output tree."""
        is_multi_output = (self.tree_outputs == ALL_OUTPUTS).repeat(np.diff(self.tree_starts))
        return is_multi_output & (self.nodes["left"] == 0)

    @functools.cached_property
    def leaf_vector_indices(self) -> Array:
        """Each node's row in `leaf_vectors`. It is valid only where `is_vector_leaf`."""
        return self.is_vector_leaf.cumsum() - 1

    @property
    def split_nodes(self) -> Array:
        """The nodes that are not leaves."""
        return self.nodes[self.nodes["left"] > 0]

    @property
    def max_leaves(self) -> int:
        """The leaf count of the largest tree."""
        return int(np.diff(self.tree_starts).max(initial=1) + 1) // 2

    @property
    def node_roots(self) -> Array:
        """For each node, the index of its tree's root."""
        return self.tree_starts[:-1].repeat(np.diff(self.tree_starts))

    @property
    def node_thresholds(self) -> Array:
        """The threshold of each node that has exactly one, and NaN for the other nodes."""
        first_thresholds = np.append(self.thresholds, np.nan)[self.nodes["first_threshold"]]
        return np.where(self.nodes["n_thresholds"] == 1, first_thresholds, np.nan)

    @property
    def threshold_features(self) -> Array:
        """The feature of each element of `thresholds`."""
        splits = self.split_nodes
        splits = splits[np.argsort(splits["first_threshold"], kind="stable")]
        return np.asarray(splits["feature"].repeat(splits["n_thresholds"]))

    def get_tree_nodes(self, index: int) -> Array:
        """Return the nodes of tree `index`."""
        return self.nodes[self.tree_starts[index] : self.tree_starts[index + 1]]

    def take_first_rounds(self, n_rounds: int) -> Self:
        """Return a forest with only the trees of the first `n_rounds` boosting rounds."""
        n_values = n_rounds * len(self.base_score)
        n_trees = min(int(self._cumulative_output_counts.searchsorted(n_values)), self.n_trees)
        nodes = self.nodes[: self.tree_starts[n_trees]]
        return dataclasses.replace(
            self,
            nodes=nodes,
            thresholds=self.thresholds[: nodes["n_thresholds"].sum()],
            tree_starts=self.tree_starts[: n_trees + 1],
            tree_outputs=self.tree_outputs[:n_trees],
            leaf_vectors=self.leaf_vectors[: self.is_vector_leaf[: len(nodes)].sum()],
        )

    def take_trees(self, tree_indices: Array) -> Self:
        """Return a forest of the trees `tree_indices`, with its thresholds in node order."""
        nodes = concatenate_nodes([self.get_tree_nodes(index) for index in tree_indices])
        threshold_starts = compute_offsets(nodes["n_thresholds"])
        source_thresholds = _expand_ranges(nodes["first_threshold"], threshold_starts)
        nodes["first_threshold"] = threshold_starts[:-1]
        tree_starts = compute_offsets(np.diff(self.tree_starts)[tree_indices])
        source_nodes = _expand_ranges(self.tree_starts[tree_indices], tree_starts)
        source_leaves = source_nodes[self.is_vector_leaf[source_nodes]]
        return type(self)(
            base_score=self.base_score,
            nodes=nodes,
            thresholds=self.thresholds[source_thresholds],
            tree_starts=tree_starts,
            tree_outputs=self.tree_outputs[tree_indices],
            leaf_vectors=self.leaf_vectors[self.leaf_vector_indices[source_leaves]],
        )

    def to_single_output_trees(self) -> Self:
        """Return an equivalent forest, with each multi-output tree split into one per output."""
        if not len(self.leaf_vectors):
            return self
        copy_starts = self._cumulative_output_counts
        source_trees = np.arange(self.n_trees).repeat(np.diff(copy_starts))
        tree_outputs = np.where(
            self.tree_outputs[source_trees] == ALL_OUTPUTS,
            np.arange(copy_starts[-1]) - copy_starts[source_trees],
            self.tree_outputs[source_trees],
        )
        # Copy the trees without their leaf vectors, and then give each leaf its one element.
        without_vectors = dataclasses.replace(
            self, tree_outputs=np.zeros_like(self.tree_outputs), leaf_vectors=np.empty(0)
        )
        forest = without_vectors.take_trees(source_trees)
        nodes = concatenate_nodes([forest.nodes])
        source_nodes = _expand_ranges(self.tree_starts[source_trees], forest.tree_starts)
        had_vector = self.is_vector_leaf[source_nodes]
        vector_indices = self.leaf_vector_indices[source_nodes[had_vector]]
        node_outputs = tree_outputs.repeat(np.diff(forest.tree_starts))
        nodes["value"][had_vector] = self.leaf_vectors[vector_indices, node_outputs[had_vector]]
        # A read-only array is a different Numba type, which would need another compilation.
        aggregate_leaf_statistics(nodes, forest.tree_starts.copy())
        return dataclasses.replace(forest, nodes=nodes, tree_outputs=tree_outputs)

    def remap_features(self, new_indices: Array) -> Self:
        """Return a forest that splits on feature `new_indices[f]` wherever this splits on `f`."""
        nodes = concatenate_nodes([self.nodes])
        is_split = nodes["left"] > 0
        nodes["feature"][is_split] = new_indices[nodes["feature"][is_split]]
        return dataclasses.replace(self, nodes=nodes)

    def __add__(self, other: Self) -> Self:
        """Return the forest whose raw scores are the sum of both forests' raw scores."""
        nodes = concatenate_nodes([self.nodes, other.nodes])
        nodes["first_threshold"][len(self.nodes) :] += len(self.thresholds)
        return type(self)(
            base_score=self.base_score + other.base_score,
            nodes=nodes,
            thresholds=np.append(self.thresholds, other.thresholds),
            tree_starts=np.append(self.tree_starts, other.tree_starts[1:] + len(self.nodes)),
            tree_outputs=np.append(self.tree_outputs, other.tree_outputs),
            leaf_vectors=np.append(self.leaf_vectors, other.leaf_vectors),
        )


def _expand_ranges(source_starts: Array, offsets: Array) -> Array:
    """Concatenate index ranges that start at `source_starts` and have lengths `diff(offsets)`."""
    return (source_starts - offsets[:-1]).repeat(np.diff(offsets)) + np.arange(offsets[-1])


def get_split_thresholds(forest: Forest, node: Record) -> Array:
    """Return the thresholds of the split `node`."""
    return forest.thresholds[
        node["first_threshold"] : node["first_threshold"] + node["n_thresholds"]
    ]


def goes_left(thresholds: Array, values: Array) -> Array:
    """Return whether a split with `thresholds` sends each of the non-missing `values` left."""
    return np.asarray(thresholds.searchsorted(values) % 2 == 0)


@entry_point
def aggregate_leaf_statistics(nodes: Array, tree_starts: Array) -> None:
    """Set each split's `count` and `weight` to its leaves' sums, and `value` to their mean.

    The mean is weighted by `weight`.
    """
    for tree in range(len(tree_starts) - 1):
        root = tree_starts[tree]
        for index in range(tree_starts[tree + 1] - 1, root - 1, -1):
            node = nodes[index]
            if node.left > 0:
                left, right = nodes[root + node.left], nodes[root + node.left + 1]
                node.count = left.count + right.count
                node.weight = left.weight + right.weight
                right_fraction = right.weight / node.weight if node.weight > 0 else 0.5
                node.value = left.value + right_fraction * (right.value - left.value)


def concatenate_nodes(node_arrays: Sequence[Array]) -> Array:
    """Copy `node_arrays` into one writable array, as bytes: many times faster than by field."""
    buffer = bytearray().join(nodes.view(np.uint8).data for nodes in node_arrays)
    return np.frombuffer(buffer, NODE_DTYPE)
