"""Exact leaf values for the quantile and Huber losses, whose hessians give no Newton step."""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.jit.compiler import inline, task
from gbdt_fast.engine.jit.numerics import clip, hash_uint32
from gbdt_fast.engine.parallel.scheduler import run_tasks

_MAX_HUBER_ITERATIONS = 200


class LeafResiduals(NamedTuple):
    """Residuals and weights grouped by leaf. The line search overwrites both arrays."""

    residuals: Array
    weights: Array
    """Empty if every row has weight 1."""
    offsets: Array
    """Leaf `i` has the rows `offsets[i]:offsets[i + 1]`."""

    @classmethod
    def from_single_leaf(cls, residuals: Array, weights: Array) -> LeafResiduals:
        """Copy all the rows into one leaf."""
        return cls(residuals.copy(), weights.copy(), np.array([0, len(residuals)]))


def compute_quantiles(leaves: LeafResiduals, quantile: float, n_threads: int) -> Array:
    """Return each leaf's smallest residual whose cumulative weight fraction reaches `quantile`."""
    leaf_values = np.zeros(len(leaves.offsets) - 1)
    run_tasks(_select_quantile, (leaves, quantile, leaf_values), len(leaf_values), n_threads)
    return leaf_values


def compute_huber_locations(leaves: LeafResiduals, delta: float, n_threads: int) -> Array:
    """Return the value that minimizes the Huber loss of each leaf's residuals."""
    leaf_values = np.zeros(len(leaves.offsets) - 1)
    run_tasks(_solve_huber_location, (leaves, delta, leaf_values), len(leaf_values), n_threads)
    return leaf_values


@task
def _select_quantile(job: tuple[LeafResiduals, float, Array], leaf: int, _worker: int) -> None:
    """Run a branchless weighted quickselect: sum the weight below a pivot, then keep one side."""
    leaves, quantile, leaf_values = job
    start = leaves.offsets[leaf]
    n_rows = leaves.offsets[leaf + 1] - start
    values = leaves.residuals[start : start + n_rows]
    weights = leaves.weights[start : start + n_rows]
    target_weight = quantile * _sum_weights_below(values, weights, np.inf)[1]
    while n_rows > 0:
        # The pivot is the median of two pseudorandom elements and the middle element.
        first = values[hash_uint32(n_rows, 1) % n_rows]
        second = values[hash_uint32(n_rows, 2) % n_rows]
        middle = values[n_rows // 2]
        pivot = leaf_values[leaf] = clip(middle, min(first, second), max(first, second))
        weight_below, weight_at_or_below = _sum_weights_below(values[:n_rows], weights, pivot)
        if weight_below < target_weight <= weight_at_or_below:
            return
        side = -1.0 if target_weight <= weight_below else 1.0
        target_weight -= weight_at_or_below if side > 0 else 0.0
        n_kept = np.uint64(0)
        for row in range(n_rows):
            value = values[row]
            values[n_kept] = value
            if len(weights):
                weights[n_kept] = weights[row]
            n_kept += np.uint64(side * value > side * pivot)
        n_rows = np.int64(n_kept)


@inline
def _sum_weights_below(values: Array, weights: Array, pivot: float) -> tuple[float, float]:
    """Return the total weight of the values `< pivot`, and of the values `<= pivot`."""
    if len(weights) == 0:
        n_below, n_at_or_below = 0, 0
        for row in range(len(values)):
            n_below += values[row] < pivot
            n_at_or_below += values[row] <= pivot
        return float(n_below), float(n_at_or_below)
    weight_below, weight_at_or_below = 0.0, 0.0
    for row in range(len(values)):
        weight_below += weights[row] * (values[row] < pivot)
        weight_at_or_below += weights[row] * (values[row] <= pivot)
    return weight_below, weight_at_or_below


@task
def _solve_huber_location(job: tuple[LeafResiduals, float, Array], leaf: int, _worker: int) -> None:
    """Find the root of the sum of clipped residuals by Newton's method with bracketing."""
    leaves, delta, leaf_values = job
    start, stop = leaves.offsets[leaf], leaves.offsets[leaf + 1]
    values, weights = leaves.residuals[start:stop], leaves.weights[start:stop]
    location = 0.0
    low, high = -np.inf, np.inf
    expansion_step = delta
    for _ in range(_MAX_HUBER_ITERATIONS):
        negative_gradient, hessian = 0.0, 0.0
        for row in range(len(values)):
            residual = values[row] - location
            weight = weights[row] if len(weights) else 1.0
            negative_gradient += weight * clip(residual, -delta, delta)
            hessian += weight * (abs(residual) <= delta)
        if abs(negative_gradient) <= 1e-7 * delta * hessian or high - low <= 1e-9 * delta:
            break
        low, high = (location, high) if negative_gradient > 0 else (low, location)
        location += negative_gradient / hessian
        if not low < location < high:
            # The Newton step left the bracket: expand an unbounded bracket, or bisect a finite one.
            expansion_step *= 4
            location = low + expansion_step if negative_gradient > 0 else high - expansion_step
            if high - low < np.inf:
                location = low / 2 + high / 2
    leaf_values[leaf] = location
