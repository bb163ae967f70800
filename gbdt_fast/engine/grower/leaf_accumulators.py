"""Interleaved accumulators that sum four floats per row by leaf.

Consecutive rows often share a leaf, and each addition would then wait for the previous store. So
each leaf has four replicas of its accumulator, and row `i` adds to replica `i % 4`.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, allocate_aligned_zeros
from gbdt_fast.engine.jit.compiler import inline, inline_view
from gbdt_fast.engine.jit.intrinsics import add_float64x4
from gbdt_fast.engine.jit.numerics import fill

SUMS_PER_LEAF = 4
"""The width of one vector addition."""

_N_REPLICAS = 4
_MAX_INTERLEAVED_LEAVES = 64
"""With more leaves, consecutive rows seldom share one, and replicas would fill the CPU cache."""


class LeafAccumulators(NamedTuple):
    """One worker's accumulators, a flattened array of shape (n_replicas, n_leaves, 4)."""

    sums: Array
    replica_stride: np.uint64
    """The offset from one replica to the next, or 0 if there is only one."""


def allocate_accumulator_buffers(max_leaves: int, n_threads: int) -> Array:
    """Allocate one buffer per worker for `reset_accumulators`."""
    size = SUMS_PER_LEAF * max(max_leaves, _N_REPLICAS * _MAX_INTERLEAVED_LEAVES)
    return allocate_aligned_zeros((n_threads, size), float)


@inline_view
def reset_accumulators(buffer: Array, n_leaves: int) -> LeafAccumulators:
    """Return zeroed accumulators for `n_leaves` leaves in one worker's buffer."""
    n_replicas = _N_REPLICAS if n_leaves <= _MAX_INTERLEAVED_LEAVES else 1
    sums = buffer[: SUMS_PER_LEAF * n_replicas * n_leaves]
    fill(sums, 0.0)
    return LeafAccumulators(sums, np.uint64(SUMS_PER_LEAF * n_leaves * (n_replicas > 1)))


@inline
def accumulate_row(
    accumulators: LeafAccumulators, row: int, leaf: int, terms: tuple[float, float, float, float]
) -> None:
    """Add a row's four terms to one replica of its leaf's accumulator."""
    replica = np.uint64(row) % np.uint64(_N_REPLICAS)
    offset = replica * accumulators.replica_stride + np.uint64(SUMS_PER_LEAF) * leaf
    add_float64x4(accumulators.sums, offset, terms)


@inline
def reduce_accumulators(accumulators: LeafAccumulators, totals: Array) -> None:
    """Add every replica to `totals`, which has the shape (n_leaves, 4)."""
    for replica_offset in range(0, len(accumulators.sums), totals.size):
        for leaf in range(len(totals)):
            sums = accumulators.sums[replica_offset + SUMS_PER_LEAF * leaf :]
            add_float64x4(totals, SUMS_PER_LEAF * leaf, (sums[0], sums[1], sums[2], sums[3]))
