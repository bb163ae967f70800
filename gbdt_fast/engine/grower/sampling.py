"""Row and feature sampling per tree, and feature sampling and interaction constraints per node.

Gradient-based sampling keeps a row with probability `min(1, magnitude / threshold)`, and weights it
by the inverse of that probability, which keeps sums unbiased. This is minimal variance sampling
(Ibragimov and Gusev, 2019).
"""

import math
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.engine.grower.state import NO_INDEX, FeatureConstraints
from gbdt_fast.engine.jit.compiler import entry_point, inline, kernel
from gbdt_fast.engine.jit.numerics import hash_to_uniform

# The threshold is estimated from about `_ESTIMATION_ROWS` evenly spaced rows. A small dataset uses
# a stride of up to `_SMALL_DATASET_STRIDE`, while that leaves about `_MIN_ESTIMATION_ROWS`.
_ESTIMATION_ROWS = 1024
_MIN_ESTIMATION_ROWS = 200
_SMALL_DATASET_STRIDE = 5
_THRESHOLD_ITERATIONS = 5

_RELATIVE_HESSIAN_WEIGHT = 0.5
"""The mean hessian term of a row's magnitude, relative to the mean absolute gradient."""


class RowSampler(NamedTuple):
    """The parameters of one tree's row sample.

    A row is kept with the probability
    `min(1, hypot(gradient_factor * gradient, hessian_factor * hessian, uniform_probability))`.
    """

    seed: int
    can_drop_rows: bool
    gradient_factor: float
    hessian_factor: float
    uniform_probability: float


_KEEP_ALL_ROWS = RowSampler(0, False, 0.0, 0.0, 1.0)


def make_row_sampler(
    gradients: Array,
    hessians: Array,
    fraction: float,
    is_gradient_based: bool,
    seed: int,
    has_missing_targets: bool,
) -> RowSampler:
    """Create a sampler that keeps about `fraction` of the rows, and none with a missing target."""
    if fraction >= 1:
        return _KEEP_ALL_ROWS._replace(can_drop_rows=has_missing_targets)
    if is_gradient_based:
        hessian_weight, threshold = _estimate_threshold(gradients, hessians, fraction)
        if threshold > 0:
            return RowSampler(seed, True, 1 / threshold, hessian_weight / threshold, 0.0)
    return RowSampler(seed, True, 0.0, 0.0, fraction)


@inline
def compute_sampling_weight(
    sampler: RowSampler, row: int, gradient: float, hessian: float
) -> float:
    """Return the inverse of a row's sampling probability, or 0 if the row is not sampled."""
    gradient_term = gradient * sampler.gradient_factor
    hessian_term = hessian * sampler.hessian_factor
    probability = math.sqrt(
        gradient_term * gradient_term
        + hessian_term * hessian_term
        + sampler.uniform_probability * sampler.uniform_probability
    )
    probability = probability if probability < 1 else 1.0
    has_weight = (gradient != 0) | (hessian != 0)
    is_sampled = (hash_to_uniform(sampler.seed, row) < probability) & has_weight
    return 1 / probability if is_sampled else 0.0


@entry_point
def _estimate_threshold(gradients: Array, hessians: Array, fraction: float) -> tuple[float, float]:
    """Return the hessian's weight in a row's magnitude, and the threshold that keeps `fraction`.

    The threshold is found by fixed-point iteration. It is 0 if every magnitude is 0.
    """
    n_rows = len(gradients)
    stride = max(
        n_rows // _ESTIMATION_ROWS, min(n_rows // _MIN_ESTIMATION_ROWS, _SMALL_DATASET_STRIDE)
    )
    rows = range(0, n_rows, stride | 1)
    sum_abs_gradients, sum_hessians = 0.0, 0.0
    for row in rows:
        sum_abs_gradients += abs(gradients[row])
        sum_hessians += hessians[row]
    hessian_weight = (
        _RELATIVE_HESSIAN_WEIGHT * sum_abs_gradients / sum_hessians if sum_hessians > 0 else 0.0
    )
    threshold = math.inf
    for _ in range(_THRESHOLD_ITERATIONS):
        count_above = 0
        sum_below = 0.0
        for row in rows:
            magnitude = math.sqrt(gradients[row] ** 2 + (hessian_weight * hessians[row]) ** 2)
            count_above += magnitude >= threshold
            sum_below += magnitude if magnitude < threshold else 0.0
        if sum_below > 0:
            threshold = sum_below / max(fraction * len(rows) - count_above, 1.0)
    return hessian_weight, threshold if threshold < math.inf else 0.0


def count_sampled_features(fraction: float, n_features: int) -> int:
    """Return `fraction` of `n_features`, rounded up unless the excess is floating-point error."""
    return math.ceil(round(fraction * n_features, 6))


def sample_tree_features(
    constraints: FeatureConstraints, fraction: float, seed: int
) -> FeatureConstraints:
    """Return `constraints` with the interaction groups limited to one tree's feature sample."""
    if fraction >= 1:
        return constraints
    groups = constraints.interaction_groups
    if not len(groups):
        groups = np.ones((1, len(constraints.is_categorical)), bool)
    features = create_rng(seed, "tree features").permutation(np.flatnonzero(groups.any(axis=0)))
    groups = groups.copy()
    groups[:, features[max(1, count_sampled_features(fraction, len(features))) :]] = False
    return constraints._replace(interaction_groups=groups)


@kernel
def select_node_features(
    nodes: Array, node_index: int, interaction_groups: Array, n_sampled: int, is_allowed: Array
) -> None:
    """Set `is_allowed` for one node: apply the interaction constraints, then sample features."""
    for feature in range(len(is_allowed)):
        is_allowed[feature] = len(interaction_groups) == 0
    for group in range(len(interaction_groups)):
        if _is_path_in_group(nodes, node_index, interaction_groups[group]):
            for feature in range(len(is_allowed)):
                is_allowed[feature] |= interaction_groups[group, feature]
    if n_sampled < len(is_allowed):
        _sample_features(is_allowed, n_sampled / len(is_allowed), nodes[node_index].seed)


@inline
def _is_path_in_group(nodes: Array, node_index: int, is_in_group: Array) -> bool:
    """Return whether every ancestor of a node splits on a feature of one interaction group."""
    ancestor = nodes[node_index].parent
    while ancestor != NO_INDEX and is_in_group[nodes[ancestor].feature]:
        ancestor = nodes[ancestor].parent
    return bool(ancestor == NO_INDEX)


@inline
def _sample_features(is_allowed: Array, fraction: float, seed: int) -> None:
    """Keep exactly `fraction` of the allowed features, and at least one, by selection sampling."""
    n_remaining = 0
    for feature in range(len(is_allowed)):
        n_remaining += is_allowed[feature]
    n_to_select = max(1, int(fraction * n_remaining + 0.5))
    for feature in range(len(is_allowed)):
        # Hash indices 1 and 2 of a node's seed are used for the seeds of its children.
        random_value = hash_to_uniform(seed, feature + 3)
        is_selected = is_allowed[feature] & (random_value * n_remaining < n_to_select)
        n_remaining -= is_allowed[feature]
        n_to_select -= is_selected
        is_allowed[feature] = is_selected
