"""The records that the grower's kernels share: nodes, histogram requests and split parameters.

Sums, gains and leaf values are in quantized units (see `quantization`).
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, make_record_dtype
from gbdt_fast.engine.jit.compiler import by_reference

NO_INDEX = -1
"""The sentinel for an absent node, histogram slot or feature."""

GROWER_NODE_DTYPE = make_record_dtype(
    sum_gradients=np.int64,
    sum_hessians=np.int64,
    count=np.int64,
    lower_bound=np.float64,  # Bounds on the leaf value, from the ancestors' monotone splits.
    upper_bound=np.float64,
    seed=np.int64,  # Depends on the path from the root, not on the order of execution.
    max_packed_entries=np.int64,  # See `histograms.NodeHistograms`.
    depth=np.int32,
    parent=np.int32,
    left_child=np.int32,  # 0 until the children are created. The right child follows the left.
    tree_index=np.int32,  # The node's index in `GrowerState.tree_nodes`.
    slot=np.int32,  # The node's index in the histogram pool, or NO_INDEX.
    can_split=np.bool_,
    # The remaining fields describe the best split, and are valid if priority > 0.
    needs_fine_bins=np.bool_,  # Only the feature and a threshold on coarse bins are known so far.
    is_threshold_split=np.bool_,  # Non-missing values are compared with a threshold.
    feature=np.int32,
    encoded_threshold=np.int32,  # See `split_finding.find_best_threshold`.
    priority=np.float64,  # The gain by which the feature was selected. It orders the frontier.
    gain=np.float64,
    sum_gradients_left=np.int64,
    sum_hessians_left=np.int64,
    count_left=np.int64,
)

REQUEST_DTYPE = make_record_dtype(
    parent=np.int32,  # The node whose rows are partitioned first, or NO_INDEX.
    node=np.int32,  # The node whose histograms are built from its rows.
    sibling=np.int32,  # The node whose histograms are obtained by subtraction, or NO_INDEX.
    fine_feature=np.int32,  # The only feature to build, on fine bins, or NO_INDEX for all tiles.
    n_partials=np.int32,  # The number of partial histograms, each over a subset of the shards.
    max_packed_entries=np.int64,  # See `histograms.NodeHistograms`.
)
"""A histogram request."""

COUNTERS_DTYPE = make_record_dtype(
    phase=np.int64,
    n_nodes=np.int64,
    n_requests=np.int64,
    n_free_slots=np.int64,
    frontier_start=np.int64,
    frontier_stop=np.int64,
    n_splits=np.int64,
    n_thresholds=np.int64,
)
"""The mutable scalars of `GrowerState`."""


class SplitParameters(NamedTuple):
    """The constraints and regularization of one tree's splits, in quantized units."""

    max_splits: int
    max_depth: int
    min_samples_leaf: int
    min_sum_hessians: float
    n_sampled_features: int
    random_thresholds: bool
    is_distributed: bool
    """The rows are on cluster workers, so growth pauses for each batch of histograms."""
    seed: int
    l1: float
    l2: float
    inverse_max_step: float
    """The reciprocal of the maximum absolute Newton step, or 0 for no limit."""
    min_split_gain: float
    random_split_gain: float
    """The expected gain of one random split of the rows."""
    gain_scale: float
    """The factor that converts a gain from quantized units to the units of the loss."""


@by_reference
class FeatureConstraints(NamedTuple):
    """How each feature may be split."""

    is_categorical: Array
    monotone_constraints: Array
    """1 where predictions must not decrease with the feature, -1 for the opposite, otherwise 0."""
    interaction_groups: Array
    """bool (n_groups, n_features). If not empty, a path uses the features of one group only."""


@by_reference
class GrowerState(NamedTuple):
    """The mutable state of one growing tree."""

    counters: Array
    nodes: Array
    """Every node created so far, including speculative children whose split is not accepted."""
    goes_right: Array
    """uint8 (n_nodes, n_bins): 1 for the bins that a node's best split sends right."""
    frontier: Array
    """The indices of the accepted tree's splittable leaves, by ascending priority."""
    free_slots: Array
    """A stack of the unused slots of the histogram pool."""
    requests: Array
    partial_slots: Array
    """(n_requests, n_partials): the slot of each partial histogram. They merge into the first."""
    tree_nodes: Array
    """The accepted tree, in the predictor's `NODE_DTYPE`."""
    bin_thresholds: Array
    """The accepted tree's thresholds, as indices into their features' bin edges."""


@by_reference
class SplitCandidates(NamedTuple):
    """The best split of each feature in each requested node.

    Each array has the shape (2 * n_requests, n_features). Request `r` owns *search* `2 * r` for its
    `node`, and search `2 * r + 1` for its `sibling`.
    """

    is_allowed: Array
    """Whether interaction constraints and feature sampling allow the feature."""
    scores: Array
    encoded_thresholds: Array
