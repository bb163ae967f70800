"""Find bin edges from sorted feature values, by weighted quantiles.

Each distinct value has a *mass*: mainly its row count, plus a term for the width of the interval
around it, so that a long tail is not merged into one bin. Bins get equal masses, and a *heavy*
value, whose mass exceeds that of a bin, gets a bin of its own.
"""

import itertools
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, compute_offsets
from gbdt_fast.engine.jit.compiler import inline, kernel, task
from gbdt_fast.engine.jit.numerics import clip
from gbdt_fast.engine.parallel.scheduler import run_tasks

_WIDTH_MASS_RATIO = 0.4
"""The total mass assigned by interval width, as a fraction of that assigned by row count."""
_MASS_PER_ROW = 64
"""Masses are integers, so that rescaling a feature cannot move an edge through rounding."""
_ROUNDING_OFFSET = 0.4321
"""Not 0.5, at which evenly spaced values would tie and floating-point error would decide."""
_FLOAT64_MAX = float(np.finfo(np.float64).max)


class _EdgeJob(NamedTuple):
    values: Array
    feature_starts: Array
    n_implicit_zeros: Array
    max_bins: int
    mass_buffers: Array
    """Shape (n_threads, maximum number of values per feature)."""
    n_edges: Array


def find_edges(
    values: Array, feature_starts: Array, n_implicit_zeros: Array, max_bins: int, n_threads: int
) -> list[Array]:
    """Return the bin edges of each feature. `values` is overwritten.

    Feature `f` has the values `values[feature_starts[f] : feature_starts[f + 1]]`, sorted with NaN
    last. If they include a zero, its count is increased by `n_implicit_zeros[f]`, the number of
    further zeros that a sparse matrix does not store.
    """
    n_features = len(n_implicit_zeros)
    mass_buffers = np.empty((n_threads, np.diff(feature_starts).max(initial=0)), np.int64)
    n_edges = np.zeros(n_features, np.int64)
    job = _EdgeJob(values, feature_starts, n_implicit_zeros, max_bins, mass_buffers, n_edges)
    run_tasks(_find_feature_edges, job, n_features, n_threads)
    edge_starts = compute_offsets(n_edges)
    shifts = (feature_starts - edge_starts)[:-1].repeat(n_edges)
    edges = values[shifts + np.arange(edge_starts[-1])]
    return [edges[start:stop] for start, stop in itertools.pairwise(edge_starts.tolist())]


@task
def _find_feature_edges(job: _EdgeJob, feature: int, worker: int) -> None:
    values = job.values[job.feature_starts[feature] : job.feature_starts[feature + 1]]
    n_distinct = _count_distinct(values, job.n_implicit_zeros[feature], job.mass_buffers[worker])
    masses = job.mass_buffers[worker, :n_distinct]
    _convert_counts_to_masses(values[:n_distinct], masses)
    job.n_edges[feature] = _write_edges(values, masses, job.max_bins)


@kernel
def _count_distinct(values: Array, n_implicit_zeros: int, counts: Array) -> int:
    """Move the distinct values to the front, write their `counts`, and return their number."""
    n_distinct = 0
    for value in values:
        if np.isnan(value):
            break
        if n_distinct == 0 or value != values[n_distinct - 1]:
            values[n_distinct] = value
            counts[n_distinct] = n_implicit_zeros if value == 0 else 0
            n_distinct += 1
        counts[n_distinct - 1] += 1
    return n_distinct


@kernel
def _convert_counts_to_masses(values: Array, masses: Array) -> None:
    """Scale the row counts in `masses`, and add each interval's mass to the values at its ends."""
    total_row_mass = 0
    for index in range(len(masses)):
        masses[index] *= _MASS_PER_ROW
        total_row_mass += masses[index]
    if len(values) > 3:
        first_finite = int(values[0] == -np.inf)
        last_finite = len(values) - 1 - int(values[-1] == np.inf)
        half_range = values[last_finite] / 2 - values[first_finite] / 2  # Halved against overflow.
        for index in range(first_finite, last_finite if half_range > 0 else first_finite):
            fraction = (values[index + 1] / 2 - values[index] / 2) / half_range
            half_mass = int(_WIDTH_MASS_RATIO * total_row_mass * fraction / 2 + _ROUNDING_OFFSET)
            masses[index] += half_mass
            masses[index + 1] += half_mass


@kernel
def _write_edges(values: Array, masses: Array, max_bins: int) -> int:
    """Overwrite the start of `values` with the edges, and return their number.

    A bin ends at a heavy value, when it has its fraction of the remaining mass, before a heavy
    value, or when each remaining value can have its own bin. An edge only overwrites a value that
    has already been read.
    """
    heavy_threshold, light_mass, n_light_bins = _find_heavy_threshold(masses, max_bins)
    n_edges, bin_mass = 0, 0
    for index in range(len(masses) - 1):
        is_heavy = masses[index] > heavy_threshold
        bin_mass += 0 if is_heavy else masses[index]
        n_remaining_bins = max_bins - n_edges
        if n_remaining_bins > 1 and (
            is_heavy
            or bin_mass * n_light_bins >= light_mass
            or (masses[index + 1] > heavy_threshold and n_light_bins > 1)
            or len(masses) - index <= n_remaining_bins
        ):
            values[n_edges] = _compute_midpoint(values[index], values[index + 1])
            n_edges += 1
            n_light_bins -= 1 if bin_mass else 0
            light_mass -= bin_mass
            bin_mass = 0
    return n_edges


@inline
def _find_heavy_threshold(masses: Array, max_bins: int) -> tuple[float, int, int]:
    """Return the mass above which a value is heavy, and the other values' mass and bin count."""
    heavy_threshold = np.inf
    previous_n_light_bins = -1
    while True:
        light_mass, n_light_bins = 0, max_bins
        for index in range(len(masses)):
            light_mass += masses[index] if masses[index] <= heavy_threshold else 0
            n_light_bins -= masses[index] > heavy_threshold
        if n_light_bins == previous_n_light_bins:
            return heavy_threshold, light_mass, n_light_bins
        heavy_threshold = light_mass / max(1, n_light_bins)
        previous_n_light_bins = n_light_bins


@inline
def _compute_midpoint(lower: float, upper: float) -> float:
    """Return an edge with `lower <= edge < upper`, even for infinities and adjacent floats."""
    finite_lower = clip(lower, -_FLOAT64_MAX, _FLOAT64_MAX)
    finite_upper = clip(upper, -_FLOAT64_MAX, _FLOAT64_MAX)
    midpoint = finite_lower / 2 + finite_upper / 2
    return midpoint if lower <= midpoint < upper else lower
