"""Bookkeeping for leaf-wise growth: nodes, the queue of splittable leaves, and histogram slots.

Threads may compute the children of several leaves speculatively, but splits are accepted strictly
in order of gain, so the tree is identical to the one that serial growth produces.
"""

import numpy as np

from gbdt_fast.engine.arrays import Record
from gbdt_fast.engine.binning.bins import MISSING_BIN
from gbdt_fast.engine.grower.histograms import Sums, compute_max_packed_entries
from gbdt_fast.engine.grower.split_finding import compute_leaf_value_and_score
from gbdt_fast.engine.grower.state import NO_INDEX, GrowerState, SplitParameters
from gbdt_fast.engine.jit.compiler import inline, kernel
from gbdt_fast.engine.jit.numerics import hash_uint32


@kernel
def initialize_root(state: GrowerState, sums: Sums, params: SplitParameters) -> None:
    """Reset `state` to a tree with one leaf, and mark every histogram slot as free."""
    counters = state.counters[0]
    root = state.nodes[0]
    counters.n_nodes = 1
    counters.n_splits = 0
    counters.n_thresholds = 0
    counters.frontier_start = 0
    counters.frontier_stop = 0
    counters.n_free_slots = len(state.free_slots)
    for index in range(counters.n_free_slots):
        state.free_slots[index] = counters.n_free_slots - 1 - index
    _initialize_node(root, sums, 0, params)
    root.parent = NO_INDEX
    root.seed = params.seed
    root.tree_index = 0
    root.lower_bound = -np.inf
    root.upper_bound = np.inf
    _initialize_tree_leaf(state.tree_nodes[0])


@inline
def _initialize_node(node: Record, sums: Sums, depth: int, params: SplitParameters) -> None:
    node.sum_gradients, node.sum_hessians, node.count = sums
    node.depth = depth
    node.left_child = 0
    node.slot = NO_INDEX
    node.priority = 0.0
    node.gain = 0.0
    node.needs_fine_bins = False
    node.can_split = (
        depth < params.max_depth
        and node.count >= 2 * params.min_samples_leaf
        and node.sum_hessians >= 2 * params.min_sum_hessians
    )


@inline
def _initialize_tree_leaf(leaf: Record) -> None:
    leaf.feature = 0
    leaf.left = 0
    leaf.first_threshold = 0
    leaf.n_thresholds = 0
    leaf.missing_right = False
    leaf.gain = 0.0


@kernel
def create_children(
    state: GrowerState, node_index: int, monotone_constraint: int, params: SplitParameters
) -> None:
    """Create the two children of a node's best split.

    Under a monotone constraint, the midpoint of the children's values becomes the upper bound of
    one child and the lower bound of the other.
    """
    counters = state.counters[0]
    node = state.nodes[node_index]
    node.left_child = counters.n_nodes
    counters.n_nodes += 2
    left_sums = (node.sum_gradients_left, node.sum_hessians_left, node.count_left)
    right_sums = (
        node.sum_gradients - node.sum_gradients_left,
        node.sum_hessians - node.sum_hessians_left,
        node.count - node.count_left,
    )
    midpoint = 0.0
    for side in range(2):
        child = state.nodes[node.left_child + side]
        _initialize_node(child, right_sums if side else left_sums, node.depth + 1, params)
        child.can_split &= counters.n_splits + 1 < params.max_splits
        child.parent = node_index
        child.seed = hash_uint32(node.seed, side + 1)
        child.lower_bound = node.lower_bound
        child.upper_bound = node.upper_bound
        value, _ = compute_leaf_value_and_score(
            child.sum_gradients, child.sum_hessians, node.lower_bound, node.upper_bound, params
        )
        midpoint += value / 2
    if monotone_constraint != 0 and node.is_threshold_split:
        state.nodes[node.left_child + (monotone_constraint < 0)].upper_bound = midpoint
        state.nodes[node.left_child + (monotone_constraint > 0)].lower_bound = midpoint


@kernel
def accept_best_split(state: GrowerState, n_bins: int, params: SplitParameters) -> None:
    """Pop the frontier's best leaf and add its split to the tree. Its children must exist.

    The tree stores a threshold wherever `goes_right` changes between two value bins. For example,
    `goes_right[1:] = [0, 0, 1, 1, 0]` gives the bin thresholds `[1, 3]`.
    """
    counters = state.counters[0]
    counters.frontier_stop -= 1
    node_index = state.frontier[counters.frontier_stop]
    node = state.nodes[node_index]
    goes_right = state.goes_right[node_index]
    if node.gain == 0:  # The feature had a valid split on coarse bins, but has none on fine bins.
        return
    split = state.tree_nodes[node.tree_index]
    split.feature = node.feature
    split.gain = node.gain * params.gain_scale
    split.left = 2 * counters.n_splits + 1
    split.missing_right = goes_right[MISSING_BIN]
    split.first_threshold = counters.n_thresholds
    for edge_index in range(n_bins - 2):
        if goes_right[edge_index + 1] != goes_right[edge_index + 2]:
            state.bin_thresholds[counters.n_thresholds] = edge_index
            counters.n_thresholds += 1
    split.n_thresholds = counters.n_thresholds - split.first_threshold
    counters.n_splits += 1
    for side in range(2):
        state.nodes[node.left_child + side].tree_index = split.left + side
        _initialize_tree_leaf(state.tree_nodes[split.left + side])
        enqueue_leaf(state, node.left_child + side)
    _drop_unreachable_leaves(state, params)


@inline
def _drop_unreachable_leaves(state: GrowerState, params: SplitParameters) -> None:
    """Trim the frontier to the number of remaining splits, since worse leaves can never split."""
    counters = state.counters[0]
    while counters.frontier_stop - counters.frontier_start > params.max_splits - counters.n_splits:
        leaf = state.nodes[state.frontier[counters.frontier_start]]
        counters.frontier_start += 1
        release_histograms(state, leaf)
        if leaf.left_child:
            for child_index in range(leaf.left_child, leaf.left_child + 2):
                release_histograms(state, state.nodes[child_index])


@inline
def enqueue_leaf(state: GrowerState, node_index: int) -> None:
    """Insert a leaf into the frontier if it has a split. On a tie, the older leaf splits first."""
    counters = state.counters[0]
    frontier = state.frontier
    nodes = state.nodes
    priority = nodes[node_index].priority
    if priority > 0:
        index = counters.frontier_stop
        counters.frontier_stop += 1
        while index > counters.frontier_start and nodes[frontier[index - 1]].priority >= priority:
            frontier[index] = frontier[index - 1]
            index -= 1
        frontier[index] = node_index


@kernel
def add_request(
    state: GrowerState,
    parent_index: int,
    node_index: int,
    sibling_index: int,
    n_partials: int,
    is_wide: bool,
) -> None:
    """Append a histogram request for a node, and reserve a slot for each partial histogram.

    If the node `needs_fine_bins`, the request covers its selected feature only. A sibling takes
    over the parent's slot, so that histogram subtraction works in place.
    """
    counters = state.counters[0]
    node = state.nodes[node_index]
    request = state.requests[counters.n_requests]
    slots = state.partial_slots[counters.n_requests]
    counters.n_requests += 1
    request.parent = parent_index
    request.node = node_index
    request.sibling = sibling_index
    request.n_partials = n_partials
    for partial_index in range(n_partials):
        counters.n_free_slots -= 1
        slots[partial_index] = state.free_slots[counters.n_free_slots]
    request.fine_feature = node.feature if node.needs_fine_bins else NO_INDEX
    request.max_packed_entries = compute_max_packed_entries(node.count, is_wide)
    if not node.needs_fine_bins:
        node.slot = slots[0]
        node.max_packed_entries = request.max_packed_entries
    if sibling_index != NO_INDEX:
        sibling = state.nodes[sibling_index]
        parent = state.nodes[parent_index]
        sibling.slot = parent.slot
        sibling.max_packed_entries = parent.max_packed_entries
        parent.slot = NO_INDEX


@inline
def free_slot(state: GrowerState, slot: int) -> None:
    """Push a slot onto the free stack, so that it is reused while it is still in the CPU cache."""
    counters = state.counters[0]
    state.free_slots[counters.n_free_slots] = slot
    counters.n_free_slots += 1


@inline
def release_histograms(state: GrowerState, node: Record) -> None:
    """Free a node's histogram slot, if it has one."""
    if node.slot != NO_INDEX:
        free_slot(state, node.slot)
        node.slot = NO_INDEX


@inline
def evict_histograms(state: GrowerState, min_free_slots: int) -> None:
    """Release the histograms of the lowest-priority nodes until `min_free_slots` are free.

    If an evicted node splits later, both children's histograms are built from their rows.
    """
    counters = state.counters[0]
    nodes = state.nodes
    while counters.n_free_slots < min_free_slots:
        worst_index = NO_INDEX
        for index in range(counters.n_nodes):
            if nodes[index].slot != NO_INDEX and (
                worst_index == NO_INDEX or nodes[index].priority < nodes[worst_index].priority
            ):
                worst_index = index
        release_histograms(state, nodes[worst_index])
