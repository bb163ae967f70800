"""Parallel kernels that compute the gradients, hessians or loss of every row.

In all of them, an empty `weights` array means that every row has weight 1.
"""

from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Array, ceil_div, round_up
from gbdt_fast.engine.jit.compiler import inline, task
from gbdt_fast.engine.jit.numerics import exp, log
from gbdt_fast.engine.parallel.scheduler import plan_row_chunks, run_tasks
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.pointwise import Formula, evaluate_formula

_LOSS_BLOCK_ROWS = 1 << 13
_MAX_SOFTMAX_BLOCK_ROWS = 1 << 10
_SOFTMAX_BLOCK_SCORES = 1 << 15
"""The target for `block_rows * n_classes`, so that a block's raw scores stay in the CPU cache."""


def compute_pointwise_gradients(
    formula: Formula,
    metadata: Metadata,
    raw_scores: Array,
    gradients: Array,
    hessians: Array,
    n_threads: int,
) -> None:
    """Write the weighted gradients and hessians of one output. Arrays have shape (n_rows,)."""
    chunk_rows, n_chunks = plan_row_chunks(len(raw_scores))
    job = (formula, metadata.target, metadata.weight, raw_scores, gradients, hessians, chunk_rows)
    run_tasks(_compute_gradient_chunk, job, n_chunks, n_threads)


@task
def _compute_gradient_chunk(job: Any, chunk: int, _worker: int) -> None:
    formula, targets, weights, raw_scores, gradients, hessians, chunk_rows = job
    start = chunk * chunk_rows
    targets = targets[start : start + chunk_rows]
    weights, raw_scores = weights[start:], raw_scores[start:]
    gradients, hessians = gradients[start:], hessians[start:]
    for row in range(len(targets)):
        _, gradient, hessian = evaluate_formula(formula, targets[row], raw_scores[row])
        weight = weights[row] if len(weights) else 1.0
        gradients[row], hessians[row] = gradient * weight, hessian * weight


def compute_pointwise_losses(
    formula: Formula, target: Array, raw_scores: Array, n_threads: int
) -> Array:
    """Return the unweighted loss of each row for one output."""
    losses = np.empty(len(target))
    n_blocks = ceil_div(len(target), _LOSS_BLOCK_ROWS)
    run_tasks(_compute_loss_block, (formula, target, raw_scores, losses), n_blocks, n_threads)
    return losses


@task
def _compute_loss_block(job: Any, block: int, _worker: int) -> None:
    formula, targets, raw_scores, losses = job
    start = block * _LOSS_BLOCK_ROWS
    targets = targets[start : start + _LOSS_BLOCK_ROWS]
    raw_scores, losses = raw_scores[start:], losses[start:]
    for row in range(len(targets)):
        losses[row] = evaluate_formula(formula, targets[row], raw_scores[row])[0]


def _compute_softmax_block_rows(n_classes: int) -> int:
    return min(_MAX_SOFTMAX_BLOCK_ROWS, round_up(_SOFTMAX_BLOCK_SCORES // n_classes + 1, 64))


def compute_softmax_gradients(
    metadata: Metadata, raw_scores: Array, gradients: Array, hessians: Array, n_threads: int
) -> None:
    """Write the weighted derivatives of the multiclass log loss. Arrays are (n_classes, n_rows)."""
    n_classes, n_rows = raw_scores.shape
    chunk_rows, n_chunks = plan_row_chunks(n_rows, n_classes)
    scratch = np.empty((n_threads, 2, _compute_softmax_block_rows(n_classes)))
    arrays = (metadata.target, metadata.weight, raw_scores, gradients, hessians, scratch)
    run_tasks(_compute_softmax_gradient_chunk, (arrays, chunk_rows), n_chunks, n_threads)


@task
def _compute_softmax_gradient_chunk(job: Any, chunk: int, worker: int) -> None:
    arrays, chunk_rows = job
    targets, scratch = arrays[0], arrays[-1]
    stop = min((chunk + 1) * chunk_rows, len(targets))
    block_rows = scratch.shape[2]
    for start in range(chunk * chunk_rows, stop, block_rows):
        _compute_softmax_gradient_block(arrays, start, min(start + block_rows, stop), worker)


@inline
def _compute_softmax_gradient_block(arrays: Any, start: int, stop: int, worker: int) -> None:
    targets, weights, raw_scores, gradients, hessians, scratch = arrays
    targets, weights = targets[start:stop], weights[start:]
    max_scores, exp_sums = scratch[worker, 0, : len(targets)], scratch[worker, 1]
    # `gradients` holds the exponentials until the loop below overwrites them.
    _exponentiate_scores(raw_scores, start, max_scores, exp_sums, gradients, start)
    # All classes are updated at once, so each Newton step is scaled by (K - 1) / K
    # (Friedman, 2001).
    damping = len(raw_scores) / (len(raw_scores) - 1)
    for class_index in range(len(raw_scores)):
        class_gradients = gradients[class_index, start:]
        class_hessians = hessians[class_index, start:]
        for row in range(len(targets)):
            probability = class_gradients[row] / exp_sums[row]
            weight = weights[row] if len(weights) else 1.0
            class_gradients[row] = (probability - (targets[row] == class_index)) * weight
            class_hessians[row] = damping * probability * (1 - probability) * weight


def compute_softmax_losses(target: Array, raw_scores: Array, n_threads: int) -> Array:
    """Return the unweighted multiclass log loss of each row."""
    n_classes = len(raw_scores)
    block_rows = _compute_softmax_block_rows(n_classes)
    losses = np.empty(len(target))
    scratch = np.empty((n_threads, n_classes + 1, block_rows))
    job = (target, raw_scores, losses, scratch)
    run_tasks(_compute_softmax_loss_block, job, ceil_div(len(target), block_rows), n_threads)
    return losses


@task
def _compute_softmax_loss_block(job: Any, block: int, worker: int) -> None:
    targets, raw_scores, losses, scratch = job
    start = block * scratch.shape[2]
    losses = losses[start : start + scratch.shape[2]]
    exp_sums = scratch[worker, len(raw_scores)]
    # loss = max_score + log(exp_sum) - raw_score[target], accumulated in `losses`.
    _exponentiate_scores(raw_scores, start, losses, exp_sums, scratch[worker], 0)
    for row in range(len(losses)):
        losses[row] += log(exp_sums[row])
    for row in range(len(losses)):
        losses[row] -= raw_scores[int(targets[start + row]), start + row]


@inline
def _exponentiate_scores(
    raw_scores: Array, start: int, max_scores: Array, exp_sums: Array, out: Array, out_start: int
) -> None:
    """Write `exp(raw_score - max_score)` into `out` for `len(max_scores)` rows from `start`.

    Each row's maximum over the classes goes into `max_scores`, and its sum into `exp_sums`.
    """
    for row in range(len(max_scores)):
        max_scores[row], exp_sums[row] = -np.inf, 0.0
    for class_index in range(len(raw_scores)):
        scores = raw_scores[class_index, start:]
        for row in range(len(max_scores)):
            max_scores[row] = scores[row] if scores[row] > max_scores[row] else max_scores[row]
    for class_index in range(len(raw_scores)):
        scores, exponentials = raw_scores[class_index, start:], out[class_index, out_start:]
        for row in range(len(max_scores)):
            exponential = exp(scores[row] - max_scores[row])
            exponentials[row] = exponential
            exp_sums[row] += exponential
