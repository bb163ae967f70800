"""Row passes for multi-output trees: gradient projection, leaf sums and raw score updates.

Per-row arrays have the shape (n_outputs, n_rows). Every pass uses the same chunks of rows as the
gradient computation. Dividing a pass by output instead would move the arrays between the cores'
caches in every round.
"""

import numpy as np

from gbdt_fast.engine.arrays import Array, ceil_div
from gbdt_fast.engine.grower.leaf_accumulators import (
    SUMS_PER_LEAF,
    accumulate_row,
    allocate_accumulator_buffers,
    reduce_accumulators,
    reset_accumulators,
)
from gbdt_fast.engine.jit.compiler import task
from gbdt_fast.engine.parallel.scheduler import plan_row_chunks, run_tasks
from gbdt_fast.engine.predictor.steps import add_leaf_values

_BLOCK_ROWS = 1024
_MIN_CHUNK_ROWS_PER_LEAF = 8
"""Chunks are merged up to this size, so that their sums take much less memory than their rows."""


def project_gradients(
    gradients: Array, hessians: Array, direction: Array, gradient_scales: Array, n_threads: int
) -> None:
    """Write the derivatives along `direction`, a vector over the outputs, to the arrays' last row.

    `gradients` and `hessians` have the shape (n_outputs + 1, n_rows). The result is:

        gradients[-1] = (direction / gradient_scales) @ gradients[:-1]
        hessians[-1] = direction**2 @ hessians[:-1]
    """
    chunk_size, n_chunks = plan_row_chunks(gradients.shape[1], len(direction))
    job = (gradients, hessians, direction, gradient_scales, chunk_size)
    run_tasks(_project_chunk, job, n_chunks, n_threads)


@task
def _project_chunk(job: tuple[Array, Array, Array, Array, int], chunk: int, _worker: int) -> None:
    gradients, hessians, direction, gradient_scales, chunk_size = job
    stop = min((chunk + 1) * chunk_size, gradients.shape[1])
    n_outputs = len(direction)
    for start in range(chunk * chunk_size, stop, _BLOCK_ROWS):
        projected_gradients = gradients[n_outputs, start : min(start + _BLOCK_ROWS, stop)]
        projected_hessians = hessians[n_outputs, start:]
        for row in range(len(projected_gradients)):
            projected_gradients[row] = 0.0
            projected_hessians[row] = 0.0
        for output, weight in enumerate(direction):
            output_gradients = gradients[output, start:]
            output_hessians = hessians[output, start:]
            scaled_weight = weight / gradient_scales[output]
            for row in range(len(projected_gradients)):
                projected_gradients[row] += scaled_weight * output_gradients[row]
                projected_hessians[row] += weight * weight * output_hessians[row]


def sum_gradients_by_leaf(
    leaf_indices: Array, n_leaves: int, gradients: Array, hessians: Array, n_threads: int
) -> tuple[Array, Array]:
    """Return the sums of gradients and of hessians, each of shape (n_outputs, n_leaves)."""
    n_outputs = len(gradients)
    chunk_size, _ = plan_row_chunks(len(leaf_indices), n_outputs)
    chunk_size *= ceil_div(_MIN_CHUNK_ROWS_PER_LEAF * n_leaves, chunk_size)
    n_chunks = ceil_div(len(leaf_indices), chunk_size)
    chunk_sums = np.zeros((n_chunks, ceil_div(n_outputs, 2), n_leaves, SUMS_PER_LEAF))
    buffers = allocate_accumulator_buffers(n_leaves, n_threads)
    job = (leaf_indices, gradients, hessians, chunk_size, chunk_sums, buffers)
    run_tasks(_sum_chunk_by_leaf, job, n_chunks, n_threads)
    # The axes are (pair of outputs, leaf, output within the pair, gradient or hessian).
    pair_sums = np.add.reduce(chunk_sums).reshape(-1, n_leaves, 2, 2)
    totals = pair_sums.transpose(3, 0, 2, 1).reshape(2, -1, n_leaves)
    return totals[0, :n_outputs], totals[1, :n_outputs]


@task
def _sum_chunk_by_leaf(
    job: tuple[Array, Array, Array, int, Array, Array], chunk: int, worker: int
) -> None:
    """Sum the outputs in pairs, whose two gradients and two hessians fill one vector addition."""
    all_leaf_indices, gradients, hessians, chunk_size, chunk_sums, buffers = job
    start = chunk * chunk_size
    leaf_indices = all_leaf_indices[start : start + chunk_size]
    for pair in range(chunk_sums.shape[1]):
        first_output = 2 * pair
        second_output = min(2 * pair + 1, len(gradients) - 1)
        gradients_0 = gradients[first_output, start:]
        hessians_0 = hessians[first_output, start:]
        gradients_1 = gradients[second_output, start:]
        hessians_1 = hessians[second_output, start:]
        accumulators = reset_accumulators(buffers[worker], chunk_sums.shape[2])
        for row in range(np.uint64(len(leaf_indices))):
            leaf = leaf_indices[row]
            terms = (gradients_0[row], hessians_0[row], gradients_1[row], hessians_1[row])
            accumulate_row(accumulators, row, leaf, terms)
        reduce_accumulators(accumulators, chunk_sums[chunk, pair])


def add_leaf_vectors(
    leaf_indices: Array, leaf_values: Array, raw_scores: Array, n_threads: int
) -> None:
    """Add `leaf_values[:, leaf_indices]` to `raw_scores`, in place."""
    chunk_size, n_chunks = plan_row_chunks(len(leaf_indices), len(raw_scores))
    job = (leaf_indices, leaf_values, raw_scores, chunk_size)
    run_tasks(_add_chunk_leaf_vectors, job, n_chunks, n_threads)


@task
def _add_chunk_leaf_vectors(job: tuple[Array, Array, Array, int], chunk: int, _worker: int) -> None:
    leaf_indices, leaf_values, raw_scores, chunk_size = job
    start = chunk * chunk_size
    for output in range(len(raw_scores)):
        chunk_scores = raw_scores[output, start : start + chunk_size]
        add_leaf_values(chunk_scores, leaf_indices[start:], leaf_values[output])
