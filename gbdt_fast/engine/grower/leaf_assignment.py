"""Passes over all training rows after a tree is grown: leaf indices, leaf sums and score updates.

Floats are summed per chunk of rows, and the chunks depend only on the number of rows, so the
results do not depend on the number of threads.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, allocate_aligned_zeros, compute_offsets
from gbdt_fast.engine.binning.bins import Bins
from gbdt_fast.engine.grower.leaf_accumulators import (
    SUMS_PER_LEAF,
    accumulate_row,
    allocate_accumulator_buffers,
    reduce_accumulators,
    reset_accumulators,
)
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.jit.compiler import task
from gbdt_fast.engine.parallel.scheduler import TaskLauncher, plan_row_chunks, run_tasks
from gbdt_fast.engine.predictor.steps import add_leaf_values, find_leaves, select_leaf_dtype

_BLOCK_ROWS = 8192

# The order of the four sums of a leaf.
_GRADIENT = 0
_HESSIAN = 1
_COUNT = 2
_WEIGHT = 3


class LeafSums(NamedTuple):
    """Unquantized sums over all the rows of each leaf, including those that were not sampled."""

    gradients: Array
    hessians: Array
    counts: Array
    weights: Array


class _AssignmentJob(NamedTuple):
    bins: Bins
    steps: Array
    gradients: Array
    hessians: Array
    weights: Array
    chunk_size: int
    leaf_indices: Array
    chunk_sums: Array
    """(n_chunks, n_leaves, 4)."""
    column_buffers: Array
    accumulator_buffers: Array


class _GroupingJob(NamedTuple):
    leaf_indices: Array
    chunk_size: int
    write_offsets: Array
    """(n_chunks, n_leaves): the output index of a chunk's next row in each leaf."""
    target: Array
    raw_scores: Array
    weights: Array
    grouped_residuals: Array
    grouped_weights: Array


class LeafAssigner:
    """Computes and keeps the leaf index of every training row in the most recent tree."""

    def __init__(self, bins: Bins, max_leaves: int, n_threads: int) -> None:
        self._bins = bins
        self._n_threads = n_threads
        self._chunk_size, self._n_chunks = plan_row_chunks(bins.n_rows)
        self._leaf_indices = allocate_aligned_zeros((bins.n_rows,), select_leaf_dtype(max_leaves))
        self._column_buffers = np.empty((n_threads, _BLOCK_ROWS), np.uint8)
        self._accumulator_buffers = allocate_accumulator_buffers(max_leaves, n_threads)
        self._launch_assignment = TaskLauncher(_assign_chunk, n_threads)

    @property
    def leaf_indices(self) -> Array:
        """The leaf index of each row, from the last call to `assign_rows`."""
        return self._leaf_indices

    def assign_rows(
        self, tree: Tree, gradients: Array, hessians: Array, weights: Array
    ) -> LeafSums:
        """Find every row's leaf, and return the sums per leaf. Empty `weights` means all ones."""
        self._chunk_sums = np.zeros((self._n_chunks, tree.n_leaves, SUMS_PER_LEAF))
        job = _AssignmentJob(
            self._bins,
            tree.steps,
            gradients,
            hessians,
            weights,
            self._chunk_size,
            self._leaf_indices,
            self._chunk_sums,
            self._column_buffers,
            self._accumulator_buffers,
        )
        self._launch_assignment(job, self._n_chunks)
        totals = np.add.reduce(self._chunk_sums).T.copy()
        sum_weights = totals[_WEIGHT if len(weights) else _COUNT]
        return LeafSums(totals[_GRADIENT], totals[_HESSIAN], totals[_COUNT], sum_weights)

    def add_to_raw_scores(self, leaf_values: Array, raw_scores: Array) -> None:
        """Add the value of each row's leaf to `raw_scores`, in place."""
        job = (raw_scores, self._leaf_indices, leaf_values, self._chunk_size)
        run_tasks(_add_chunk_leaf_values, job, self._n_chunks, self._n_threads)

    def group_residuals(
        self, target: Array, raw_scores: Array, weights: Array
    ) -> tuple[Array, Array, Array]:
        """Return the residuals and the weights ordered by leaf, and the offset of each leaf.

        This is a parallel counting sort, which reuses the row counts from `assign_rows`.
        """
        counts = self._chunk_sums[:, :, _COUNT].T.astype(np.int64)
        offsets = compute_offsets(counts.ravel())
        job = _GroupingJob(
            leaf_indices=self._leaf_indices,
            chunk_size=self._chunk_size,
            write_offsets=offsets[:-1].reshape(counts.shape).T.copy(),
            target=target,
            raw_scores=raw_scores,
            weights=weights,
            grouped_residuals=np.empty(len(target)),
            grouped_weights=np.empty(len(weights)),
        )
        run_tasks(_group_chunk_residuals, job, self._n_chunks, self._n_threads)
        return job.grouped_residuals, job.grouped_weights, offsets[:: self._n_chunks].copy()


@task
def _assign_chunk(job: _AssignmentJob, chunk: int, worker: int) -> None:
    sums = job.chunk_sums[chunk]
    stop = min((chunk + 1) * job.chunk_size, len(job.leaf_indices))
    accumulators = reset_accumulators(job.accumulator_buffers[worker], len(sums))
    for start in range(chunk * job.chunk_size, stop, _BLOCK_ROWS):
        leaf_indices = job.leaf_indices[start : min(start + _BLOCK_ROWS, stop)]
        find_leaves(job.bins, start, job.steps, leaf_indices, job.column_buffers[worker])
        gradients = job.gradients[start:]
        hessians = job.hessians[start:]
        weights = job.weights[start:]
        for row in range(np.uint64(len(leaf_indices))):
            weight = weights[row] if len(weights) else 0.0
            accumulate_row(
                accumulators, row, leaf_indices[row], (gradients[row], hessians[row], 1.0, weight)
            )
    reduce_accumulators(accumulators, sums)


@task
def _add_chunk_leaf_values(job: tuple[Array, Array, Array, int], chunk: int, _worker: int) -> None:
    raw_scores, leaf_indices, leaf_values, chunk_size = job
    start = chunk * chunk_size
    add_leaf_values(raw_scores[start : (chunk + 1) * chunk_size], leaf_indices[start:], leaf_values)


@task
def _group_chunk_residuals(job: _GroupingJob, chunk: int, _worker: int) -> None:
    leaf_indices = job.leaf_indices
    write_offsets = job.write_offsets[chunk]
    start = np.uint64(chunk * job.chunk_size)
    stop = np.uint64(min((chunk + 1) * job.chunk_size, len(leaf_indices)))
    for row in range(start, stop):
        index = np.uint64(write_offsets[leaf_indices[row]])
        write_offsets[leaf_indices[row]] += 1
        job.grouped_residuals[index] = job.target[row] - job.raw_scores[row]
        if len(job.weights):
            job.grouped_weights[index] = job.weights[row]
