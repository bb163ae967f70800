"""Post-processing of a grown tree: node statistics, and monotone constraints on leaf values."""

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.grower.leaf_assignment import LeafSums
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.jit.compiler import entry_point
from gbdt_fast.engine.jit.numerics import clip
from gbdt_fast.engine.predictor.forest import aggregate_leaf_statistics


def set_node_values(tree: Tree, leaf_values: Array, sums: LeafSums) -> Tree:
    """Set each node's `value`, `count` and `weight` in place. Return `tree` with `leaf_values`."""
    _set_leaf_statistics(tree.nodes, tree.node_to_leaf, leaf_values, sums)
    aggregate_leaf_statistics(tree.nodes, np.array([0, len(tree.nodes)]))
    return tree._replace(values=leaf_values)


@entry_point
def _set_leaf_statistics(
    nodes: Array, node_to_leaf: Array, leaf_values: Array, sums: LeafSums
) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        leaf = node_to_leaf[index]
        node.value = leaf_values[leaf]
        node.count = sums.counts[leaf]
        node.weight = sums.weights[leaf]


def enforce_monotone_constraints(
    tree: Tree, leaf_values: Array, sums: LeafSums, monotone_constraints: Array
) -> Array:
    """Return `leaf_values` clipped so that the tree satisfies `monotone_constraints`.

    The splits respected the constraints during growth. The final leaf values, however, are computed
    from all rows or as quantiles, and may violate them. So the bounds are derived again from those
    values. This overwrites the statistics in `tree.nodes`.
    """
    set_node_values(tree, leaf_values, sums._replace(weights=sums.hessians))
    clipped_values = leaf_values.copy()
    bounds = np.empty((len(tree.nodes), 2))
    _clip_leaf_values(tree.nodes, tree.node_to_leaf, monotone_constraints, bounds, clipped_values)
    return clipped_values


@entry_point
def _clip_leaf_values(
    nodes: Array,
    node_to_leaf: Array,
    monotone_constraints: Array,
    bounds: Array,
    leaf_values: Array,
) -> None:
    """Propagate `(lower, upper)` bounds from the root, and clip each leaf value to its bounds."""
    bounds[0, 0], bounds[0, 1] = -np.inf, np.inf
    for index in range(len(nodes)):
        node = nodes[index]
        lower, upper = bounds[index, 0], bounds[index, 1]
        if node.left == 0:
            leaf_values[node_to_leaf[index]] = clip(node.value, lower, upper)
            continue
        for child in range(node.left, node.left + 2):
            bounds[child, 0], bounds[child, 1] = lower, upper
        constraint = monotone_constraints[node.feature] if node.n_thresholds == 1 else 0
        if constraint != 0:
            low_child = node.left + (constraint < 0)
            high_child = node.left + (constraint > 0)
            low_value = clip(nodes[low_child].value, lower, upper)
            high_value = clip(nodes[high_child].value, lower, upper)
            boundary = (low_value + high_value) / 2
            if low_value > high_value:  # The constraint is violated: use the parent's value.
                boundary = clip(node.value, lower, upper)
            bounds[low_child, 1] = boundary
            bounds[high_child, 0] = boundary
