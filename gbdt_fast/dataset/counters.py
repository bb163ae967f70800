"""Recognize a counter, such as a row number or a serial ID, and its relation to the target.

The inputs are random samples of the rows, so neither gaps nor the order of the rows matter.
"""

import enum
from collections.abc import Sequence

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.column_values import MAX_EXACT_INTEGER

MIN_ROWS = 20
"""With fewer rows, no pattern in a column is evidence of a leak."""

_MIN_PRESENT_FRACTION = 0.9
_MIN_EXPECTED_COLLISIONS = 9
"""Distinct values are evidence only if independent draws would have repeated this often."""
_MAX_EXCEPTION_FRACTION = 0.05
"""The tolerated fraction of repeated values, and of steps against a sort order."""
_MAX_SORTED_CHANGE_RATIO = 0.25
"""Sorted labels change between neighbors at most this often, relative to shuffled labels."""
_MAX_SMOOTH_SLOPE_CHANGE = 0.1
"""The median relative change between consecutive slopes of a smooth function. Sorted random values
have about 1."""
_MIN_Z_SCORE = 4.5
_MAX_INTERACTION_COLUMNS = 32
_COARSE_BIN_COUNT = 6
_ROWS_PER_FINE_BIN = 8


class CounterRelation(enum.Enum):
    """How the target depends on a counter."""

    SORTED = enum.auto()
    """The target is sorted by the counter, in the whole table or within blocks of it."""
    DEPENDENT = enum.auto()
    """The target has a trend, a cycle or an interaction in it, as with a day index."""
    INDEPENDENT = enum.auto()


def classify_counter(
    values: Array, row_numbers: Array, targets: Sequence[Array], features: Array
) -> CounterRelation | None:
    """Return the relation of `targets` to `values`, or None if `values` is not a counter.

    A counter holds integers that are too distinct for their density to be measurements. Integers
    with larger gaps count only if both the rows and the target are sorted by them.
    """
    rows = np.flatnonzero(np.abs(values) < MAX_EXACT_INTEGER)
    if len(rows) < max(MIN_ROWS, _MIN_PRESENT_FRACTION * len(values)):
        return None
    sorted_values = np.sort(values[rows])
    gaps = np.diff(sorted_values).astype(np.int64)
    if (gaps == 0).mean() > _MAX_EXCEPTION_FRACTION or (sorted_values % 1).any():
        return None
    rows = rows[np.argsort(values[rows])]
    is_dense = _is_distinct_beyond_chance(gaps)
    if not (is_dense or _is_monotonic(row_numbers[rows])):
        return None
    if any(_is_sorted_target(sorted_values, target[rows]) for target in targets):
        return CounterRelation.SORTED
    if not is_dense:
        return None
    other_columns = features[:_MAX_INTERACTION_COLUMNS].take(rows, axis=1)
    if any(_has_effect(target[rows], other_columns) for target in targets):
        return CounterRelation.DEPENDENT
    return CounterRelation.INDEPENDENT


def _is_distinct_beyond_chance(gaps: Array) -> bool:
    """Compare the zeros among the `gaps` of sorted integers with those of independent draws."""
    positive_gaps = gaps[gaps > 0]
    density = np.gcd.reduce(positive_gaps) / np.median(positive_gaps)
    expected_collisions = len(gaps) * density / 2
    n_collisions = len(gaps) - len(positive_gaps)
    return bool(
        expected_collisions >= _MIN_EXPECTED_COLLISIONS
        and n_collisions <= _MAX_EXCEPTION_FRACTION * expected_collisions
    )


def _is_monotonic(values: Array) -> bool:
    """Return whether nearly all steps have one direction, and too many for chance."""
    n_ascents, n_descents = (values[1:] > values[:-1]).sum(), (values[1:] < values[:-1]).sum()
    n_steps = n_ascents + n_descents
    return bool(
        n_steps >= MIN_ROWS - 1 and min(n_ascents, n_descents) <= _MAX_EXCEPTION_FRACTION * n_steps
    )


def _is_sorted_target(counter: Array, target: Array) -> bool:
    """Return whether `target`, in the order of `counter`, has long runs or is monotonic."""
    is_finite = np.isfinite(target)
    counter, target = counter[is_finite], target[is_finite]
    if len(target) < MIN_ROWS:
        return False
    n_changes = (target[1:] != target[:-1]).sum()
    if 0 < n_changes <= _MAX_SORTED_CHANGE_RATIO * count_expected_changes(target):
        return True
    if not _is_monotonic(target):
        return False
    with np.errstate(all="ignore"):
        slopes = np.diff(target) / np.maximum(np.diff(counter), 1)
        slope_change = np.median(np.abs(np.diff(slopes)))
        return not slope_change < _MAX_SMOOTH_SLOPE_CHANGE * np.median(np.abs(slopes))


def count_expected_changes(labels: Array) -> float:
    """Return the expected number of unequal neighbors among `labels` in a random order."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(len(labels) - np.square(counts).sum() / len(labels))


def compute_standard_ranks(values: Array) -> Array:
    """Return the mid-ranks of `values` with mean 0 and variance 1, or zeros for a constant."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[codes] - len(values) / 2
    return np.asarray(ranks / (ranks.std() or 1.0))


def _has_effect(target: Array, features: Array) -> bool:
    """Return whether the target, or its correlation with a feature, varies with the row index."""
    target_ranks = compute_standard_ranks(target)
    signals = [target_ranks, *(target_ranks * compute_standard_ranks(row) for row in features)]
    n_fine_bins = len(target) // _ROWS_PER_FINE_BIN
    return _compute_z_score(target_ranks, n_fine_bins) > _MIN_Z_SCORE or any(
        _compute_z_score(signal, _COARSE_BIN_COUNT) > _MIN_Z_SCORE for signal in signals
    )


def _compute_z_score(signal: Array, n_bins: int) -> float:
    """Test the means of `n_bins` consecutive ranges of `signal` for equality."""
    starts = np.arange(n_bins) * len(signal) // n_bins
    sums = np.add.reduceat(signal - signal.mean(), starts)
    chi_square = (sums**2 / np.diff(starts, append=len(signal))).sum() / (signal.var() or 1.0)
    # The Wilson-Hilferty approximation of the chi-square distribution.
    variance = 2 / (9 * (n_bins - 1))
    return float((np.cbrt(chi_square / (n_bins - 1)) - 1 + variance) / np.sqrt(variance))
