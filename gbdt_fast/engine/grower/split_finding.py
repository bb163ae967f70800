"""Split finding: scan one feature's histogram for its best threshold, and record the best split.

A leaf's *score* is twice the reduction in loss from its value: `G**2 / (H + l2)` if unconstrained,
where `G` is `sum_gradients` and `H` is `sum_hessians`. A split's score is the sum of its children's
scores, and its gain is that score minus the parent's.
"""

import math
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, Record
from gbdt_fast.engine.binning.bins import BIN_LIMIT, MISSING_BIN
from gbdt_fast.engine.binning.tiles import COARSE_BINS, get_first_fine_bin
from gbdt_fast.engine.grower.histograms import FeatureHistogram, Sums, read_bin
from gbdt_fast.engine.grower.state import SplitParameters
from gbdt_fast.engine.jit.compiler import inline, inline_view, kernel
from gbdt_fast.engine.jit.intrinsics import bitcast
from gbdt_fast.engine.jit.numerics import clip, compute_rank, fill, hash_to_uniform

CATEGORY_SMOOTHING_ROWS = 10.0
"""Categories are sorted as if each had this many more rows with the node's mean gradient."""
MAX_UNPENALIZED_CATEGORIES = 32
"""With more categories, a split's score is reduced by the gain that sorting finds in pure noise."""

# A worker's scratch for sorting categories. Rows 0 to 2 are the channels of the sorted histogram.
CATEGORY_SCRATCH_SHAPE = (6, BIN_LIMIT + 8)
_SORT_KEYS_ROW = 3
_CATEGORIES_ROW = 4
_SORTED_CATEGORIES_ROW = 5

_BIN_MASK = BIN_LIMIT - 1
_MISSING_RIGHT_FLAG = BIN_LIMIT
_SKIP_SAFETY_FACTOR = 1 - 1e-9
"""Keeps floating-point error from skipping a feature that ties with the best."""

type _ChildSums = tuple[float, float]
"""`(sum_gradients, sum_hessians)`."""


class NodeFeature(NamedTuple):
    """The inputs of the split search for one feature in one node."""

    feature_index: int
    histogram: FeatureHistogram
    implicit_sums: Sums
    """The sums of the rows without an entry in a sparse feature. They belong to `zero_bin`."""
    zero_bin: int
    is_categorical: bool
    monotone_constraint: int


@inline
def compute_leaf_value_and_score(
    sum_gradients: float,
    sum_hessians: float,
    lower_bound: float,
    upper_bound: float,
    params: SplitParameters,
) -> tuple[float, float]:
    """Return a leaf's optimal value under L1, L2, the step limit and the bounds, and its score."""
    numerator = abs(sum_gradients) - params.l1
    numerator = numerator if numerator > 0 else 0.0
    denominator = sum_hessians + params.l2
    min_denominator = numerator * params.inverse_max_step
    denominator = denominator if denominator > min_denominator else min_denominator
    newton_step = (-numerator if sum_gradients > 0 else numerator) / denominator
    value = clip(newton_step, lower_bound, upper_bound)
    score = -2 * (sum_gradients * value + params.l1 * abs(value)) - denominator * value * value
    return value, score


@inline
def can_skip_feature(
    feature: NodeFeature, best_score: float, node: Record, params: SplitParameters
) -> bool:
    """Return whether a feature cannot beat `best_score`, by tests much cheaper than a full scan.

    They rule out a sparse feature with too few entries, and a binary feature with a low score.
    """
    n_entries = node.count - feature.implicit_sums[2]
    if n_entries < params.min_samples_leaf:  # One child would consist of entries only.
        return True
    if feature.histogram.n_bins != 3 or _read_cumulative_sums(feature, MISSING_BIN)[2]:
        return False
    is_packed = feature.histogram.is_packed
    left, right, _ = _compute_child_sums(feature, 1, is_packed, (0, 0, 0), node, params)
    return _compute_unconstrained_score(left, right, params.l2) < best_score * _SKIP_SAFETY_FACTOR


@inline
def _compute_child_sums(
    feature: NodeFeature,
    bin_threshold: int,
    is_packed: bool,
    moved_sums: Sums,
    node: Record,
    params: SplitParameters,
) -> tuple[_ChildSums, _ChildSums, bool]:
    """Return the sums of the left and right child, and whether both meet `min_samples_leaf`.

    Bins up to and including `bin_threshold` go left, except that `moved_sums` go right.
    """
    stored = feature.histogram
    histogram = FeatureHistogram(stored.channels, stored.offset, stored.n_bins, is_packed)
    sum_gradients, sum_hessians, count_left = read_bin(histogram, bin_threshold)
    implicit = feature.implicit_sums
    has_zero_bin = bin_threshold >= feature.zero_bin
    # Converting through int32 lets the loop vectorize without AVX-512.
    gradients_left = float(np.int32(sum_gradients) if is_packed else sum_gradients)
    hessians_left = float(np.int32(sum_hessians) if is_packed else sum_hessians)
    # Negating after the conversion keeps LLVM from merging both conversions into one in the loop.
    gradients_left += float(implicit[0] - moved_sums[0]) if has_zero_bin else -float(moved_sums[0])
    hessians_left += float(implicit[1] - moved_sums[1]) if has_zero_bin else -float(moved_sums[1])
    count_left += implicit[2] - moved_sums[2] if has_zero_bin else -moved_sums[2]
    min_count = params.min_samples_leaf
    is_valid = (count_left >= min_count) & (count_left <= node.count - min_count)
    right = node.sum_gradients - gradients_left, node.sum_hessians - hessians_left
    return (gradients_left, hessians_left), right, is_valid


@inline
def _compute_unconstrained_score(left: _ChildSums, right: _ChildSums, l2: float) -> float:
    """Return the sum of both children's `G**2 / (H + l2)`, with one slow division, not two."""
    left_denominator = left[1] + l2
    right_denominator = right[1] + l2
    numerator = left[0] * left[0] * right_denominator + right[0] * right[0] * left_denominator
    return numerator / (left_denominator * right_denominator)


@inline
def find_best_threshold(
    feature: NodeFeature, node: Record, params: SplitParameters, scratch: Array
) -> tuple[float, int]:
    """Return a feature's best split score, which is at most 0 without a valid split, and threshold.

    The threshold is encoded for `record_split`: the last bin that goes left, plus
    `_MISSING_RIGHT_FLAG` if missing values go right. For a categorical feature, it is an index into
    the sorted categories.
    """
    missing_sums = _read_cumulative_sums(feature, MISSING_BIN)
    has_missing = missing_sums[2] > 0
    penalty = 0.0
    if feature.is_categorical:  # Missing values are then one more category.
        feature = _make_sorted_feature(feature, node, scratch)
        n_categories = feature.histogram.n_bins - has_missing
        penalty = _compute_sorting_penalty(n_categories) * params.random_split_gain
    start, stop = 0, feature.histogram.n_bins
    if params.random_thresholds:
        start = _draw_random_threshold(feature, node, params.min_samples_leaf)
        stop = start + 1
    best_score = 0.0
    encoded_threshold = 0
    for missing_right in range(1 + (has_missing and not feature.is_categorical)):
        moved_sums = missing_sums if missing_right else (0, 0, 0)
        bin_range = (start, stop)
        if params.min_sum_hessians > 0:
            bin_range = _narrow_bin_range(feature, bin_range, moved_sums[1], node, params)
            if bin_range[0] >= bin_range[1]:
                continue
        if feature.histogram.is_packed:  # A constant flag makes LLVM emit one loop per format.
            score, threshold = _scan_bins(feature, bin_range, True, moved_sums, node, params)
        else:
            score, threshold = _scan_bins(feature, bin_range, False, moved_sums, node, params)
        if score > best_score:
            best_score = score
            encoded_threshold = threshold + missing_right * _MISSING_RIGHT_FLAG
    return best_score - penalty, encoded_threshold


@inline
def _narrow_bin_range(
    feature: NodeFeature,
    bin_range: tuple[int, int],
    moved_hessians: int,
    node: Record,
    params: SplitParameters,
) -> tuple[int, int]:
    """Return the thresholds in `bin_range` that leave `min_sum_hessians` in each child.

    Cumulative hessians never decrease, so those thresholds are contiguous. Finding both ends by
    binary search keeps the test out of the loop in `_scan_bins`.
    """
    min_hessians = math.ceil(params.min_sum_hessians)
    start = _search_hessians(feature, bin_range, moved_hessians + min_hessians)
    max_hessians = moved_hessians + node.sum_hessians - min_hessians
    return start, _search_hessians(feature, (start, bin_range[1]), max_hessians + 1)


@inline
def _search_hessians(feature: NodeFeature, bin_range: tuple[int, int], min_hessians: int) -> int:
    """Return the first bin whose cumulative hessians reach `min_hessians`, or the range's end."""
    start, stop = bin_range
    while start < stop:
        middle = (start + stop) >> 1
        is_reached = _read_cumulative_sums(feature, middle)[1] >= min_hessians
        stop = middle if is_reached else stop
        start = start if is_reached else middle + 1
    return start


@inline
def _compute_sorting_penalty(n_categories: int) -> float:
    """Bound the gain from sorting categories of pure noise, in units of `random_split_gain`.

    Splitting normal values at their median explains 2 / pi of their variance. The second term is
    about two standard deviations.
    """
    if n_categories > MAX_UNPENALIZED_CATEGORIES:
        return 2 / math.pi * n_categories + 2 * math.sqrt(n_categories)
    return 0.0


@inline
def _read_cumulative_sums(feature: NodeFeature, bin_index: int) -> Sums:
    """Return the sums over bins 0 to `bin_index`, including a sparse feature's implicit zeros."""
    sum_gradients, sum_hessians, count = read_bin(feature.histogram, bin_index)
    implicit = feature.implicit_sums
    has_zero_bin = bin_index >= feature.zero_bin
    return (
        sum_gradients + implicit[0] * has_zero_bin,
        sum_hessians + implicit[1] * has_zero_bin,
        count + implicit[2] * has_zero_bin,
    )


@inline
def _scan_bins(
    feature: NodeFeature,
    bin_range: tuple[int, int],
    is_packed: bool,
    moved_sums: Sums,
    node: Record,
    params: SplitParameters,
) -> tuple[float, int]:
    """Return the best score over the bin thresholds in `bin_range`, and that threshold.

    The loop has no branches, so it vectorizes. Positive floats have the same order as their bits.
    So the low byte of each score is replaced with `255 - threshold`, and one integer maximum finds
    both the best score and, among ties, the lowest threshold:

        threshold  score  tagged score
            3       2.0   0x40000000000000FC
            4       3.0   0x40080000000000FB    the maximum
            5       3.0   0x40080000000000FA

    Without bounds, L1 or a monotone constraint, the first scan uses the cheaper unconstrained
    score. The step limit can only lower scores, so the best threshold stands if both children are
    within that limit. Otherwise the scan is repeated with the full formula.
    """
    start, stop = bin_range
    lower, upper = node.lower_bound, node.upper_bound
    is_unconstrained = (
        (feature.monotone_constraint == 0)
        & (lower == -np.inf)
        & (upper == np.inf)
        & (params.l1 == 0)
    )
    while True:
        best_tagged_score = 0
        for threshold in range(start, stop):
            left, right, is_valid = _compute_child_sums(
                feature, threshold, is_packed, moved_sums, node, params
            )
            if is_unconstrained:
                score = _compute_unconstrained_score(left, right, params.l2)
            else:
                left_value, left_score = compute_leaf_value_and_score(
                    left[0], left[1], lower, upper, params
                )
                right_value, right_score = compute_leaf_value_and_score(
                    right[0], right[1], lower, upper, params
                )
                score = left_score + right_score
                is_valid &= (right_value - left_value) * feature.monotone_constraint >= 0
            tagged_score = (bitcast(score, np.int64) & ~_BIN_MASK) | (_BIN_MASK - threshold)
            best_tagged_score = max(best_tagged_score, tagged_score if is_valid else 0)
        best_threshold = _BIN_MASK - (best_tagged_score & _BIN_MASK) if best_tagged_score else start
        left, right, _ = _compute_child_sums(
            feature, best_threshold, is_packed, moved_sums, node, params
        )
        if not (is_unconstrained and best_tagged_score) or (
            _is_within_step_limit(left, params) and _is_within_step_limit(right, params)
        ):
            return bitcast(best_tagged_score & ~_BIN_MASK, np.float64), best_threshold
        is_unconstrained = False


@inline
def _is_within_step_limit(child: _ChildSums, params: SplitParameters) -> bool:
    return abs(child[0]) * params.inverse_max_step <= child[1] + params.l2


@inline
def _draw_random_threshold(feature: NodeFeature, node: Record, min_samples_leaf: int) -> int:
    """Draw uniformly from the bin thresholds that leave `min_samples_leaf` rows in each child."""
    start, stop = 0, feature.histogram.n_bins
    hash_index = feature.feature_index
    if node.needs_fine_bins:  # Draw again, within the two coarse bins around the coarse threshold.
        coarse_threshold = node.encoded_threshold & _BIN_MASK
        hash_index = ~hash_index
        n_bins = feature.histogram.n_bins
        start = get_first_fine_bin(coarse_threshold, n_bins) if coarse_threshold else 0
        stop = get_first_fine_bin(min(coarse_threshold + 2, COARSE_BINS), n_bins)
    n_left_too_small, n_right_large_enough = 0, 0
    for threshold in range(start, stop):
        count_left = _read_cumulative_sums(feature, threshold)[2]
        n_left_too_small += count_left < min_samples_leaf
        n_right_large_enough += count_left <= node.count - min_samples_leaf
    n_valid = max(0, n_right_large_enough - n_left_too_small)
    offset = int(hash_to_uniform(~node.seed, hash_index) * n_valid)
    return min(start + n_left_too_small + offset, stop - 1)


@inline_view
def _make_sorted_feature(feature: NodeFeature, node: Record, scratch: Array) -> NodeFeature:
    """Return a categorical feature whose bins are its sorted categories, stored in `scratch`."""
    histogram = FeatureHistogram(scratch, 0, _sort_categories(feature, node, scratch), False)
    return NodeFeature(
        feature.feature_index, histogram, (0, 0, 0), 0, True, feature.monotone_constraint
    )


@kernel
def _sort_categories(feature: NodeFeature, node: Record, scratch: Array) -> int:
    """Sort the non-empty categories by smoothed mean gradient, and return their number.

    The best partition into two sets is then a threshold in that order (Fisher, 1958). `scratch`
    receives the order, and the cumulative histogram in that order.
    """
    mean_gradient = node.sum_gradients / max(node.sum_hessians, 1)
    prior = CATEGORY_SMOOTHING_ROWS * max(node.sum_hessians, 1) / node.count
    sort_keys = scratch[_SORT_KEYS_ROW].view(np.float64)
    categories = scratch[_CATEGORIES_ROW]
    sorted_categories = scratch[_SORTED_CATEGORIES_ROW]
    n_categories = 0
    for category in range(feature.histogram.n_bins):
        gradient, hessian, count = _read_category_sums(feature, category)
        sort_keys[n_categories] = (gradient - mean_gradient * hessian) / (hessian + prior)
        categories[n_categories] = category
        n_categories += count > 0
    for index in range(n_categories):
        sorted_categories[compute_rank(sort_keys[:n_categories], index)] = categories[index]
    totals = (0, 0, 0)
    for rank in range(n_categories):
        gradient, hessian, count = _read_category_sums(feature, sorted_categories[rank])
        totals = totals[0] + gradient, totals[1] + hessian, totals[2] + count
        scratch[0, rank], scratch[1, rank], scratch[2, rank] = totals
    return n_categories


@inline
def _read_category_sums(feature: NodeFeature, category: int) -> Sums:
    """Return the sums of a single bin, as the difference of two cumulative sums."""
    current = _read_cumulative_sums(feature, category)
    previous = _read_cumulative_sums(feature, category - 1) if category else (0, 0, 0)
    return current[0] - previous[0], current[1] - previous[1], current[2] - previous[2]


@kernel
def record_split(
    feature: NodeFeature, encoded_threshold: int, node: Record, goes_right: Array, scratch: Array
) -> None:
    """Store the left child's sums in `node`, and the direction of every bin in `goes_right`.

    Categories without rows in the node go the same way as missing values. If the node has no
    missing values, they go to the larger child. The lowest value bin always goes left, as the tree
    format requires, so the children are swapped if necessary.
    """
    node.sum_gradients_left, node.sum_hessians_left, node.count_left = 0, 0, 0
    if feature.is_categorical:
        _record_categorical_split(feature, encoded_threshold, node, goes_right, scratch)
    else:
        _record_numeric_split(feature, encoded_threshold, node, goes_right)
    node.is_threshold_split = (
        not feature.is_categorical and goes_right[1] != goes_right[feature.histogram.n_bins - 1]
    )
    if goes_right[1]:
        for bin_index in range(feature.histogram.n_bins):
            goes_right[bin_index] ^= 1
        node.sum_gradients_left = node.sum_gradients - node.sum_gradients_left
        node.sum_hessians_left = node.sum_hessians - node.sum_hessians_left
        node.count_left = node.count - node.count_left


@inline
def _record_numeric_split(
    feature: NodeFeature, encoded_threshold: int, node: Record, goes_right: Array
) -> None:
    threshold = encoded_threshold & _BIN_MASK
    missing_right = encoded_threshold >= _MISSING_RIGHT_FLAG
    _add_to_left_sums(node, feature, threshold, 1)
    n_missing = _read_cumulative_sums(feature, MISSING_BIN)[2]
    count_at_threshold = node.count_left
    if missing_right:
        _add_to_left_sums(node, feature, MISSING_BIN, -1)
    # The first two cases separate missing from non-missing values.
    if count_at_threshold == n_missing:
        threshold = MISSING_BIN
    elif count_at_threshold == node.count:
        threshold = feature.histogram.n_bins - 1
    else:  # Center the threshold in the run of empty bins that follows it.
        last_empty_bin = threshold
        while _read_cumulative_sums(feature, last_empty_bin + 1)[2] == count_at_threshold:
            last_empty_bin += 1
        threshold = (threshold + last_empty_bin) // 2
    fill(goes_right[: threshold + 1], 0)
    fill(goes_right[threshold + 1 :], 1)
    goes_right[MISSING_BIN] = missing_right if n_missing else 2 * node.count_left < node.count


@inline
def _record_categorical_split(
    feature: NodeFeature, last_left_rank: int, node: Record, goes_right: Array, scratch: Array
) -> None:
    sorted_feature = _make_sorted_feature(feature, node, scratch)
    sorted_categories = scratch[_SORTED_CATEGORIES_ROW, : sorted_feature.histogram.n_bins]
    _add_to_left_sums(node, sorted_feature, last_left_rank, 1)
    unseen_right = 2 * node.count_left < node.count
    for rank in range(len(sorted_categories)):
        if sorted_categories[rank] == MISSING_BIN:
            unseen_right = rank > last_left_rank
    fill(goes_right, unseen_right)
    for rank in range(len(sorted_categories)):
        goes_right[sorted_categories[rank]] = rank > last_left_rank


@inline
def _add_to_left_sums(node: Record, feature: NodeFeature, bin_index: int, sign: int) -> None:
    """Add (`sign` 1) or subtract (-1) the cumulative sums at `bin_index`."""
    sum_gradients, sum_hessians, count = _read_cumulative_sums(feature, bin_index)
    node.sum_gradients_left += sign * sum_gradients
    node.sum_hessians_left += sign * sum_hessians
    node.count_left += sign * count
