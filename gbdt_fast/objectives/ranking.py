"""LambdaRank gradients (Burges, 2010) and the NDCG metric."""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, ceil_div, compute_offsets
from gbdt_fast.engine.jit.compiler import inline, task
from gbdt_fast.engine.jit.numerics import compute_rank, exp, log
from gbdt_fast.engine.parallel.scheduler import TaskFunction, run_tasks
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.metadata import Metadata

MAX_QUERY_ROWS = 10_000
"""Bounds the cost of one query, whose rows are ranked in quadratic time."""
MAX_RELEVANCE = 30
"""The largest relevance label. A row's gain is `2 ** relevance - 1`."""
MIN_TRUNCATION_LEVEL = 30
"""A pair contributes gradients if one of its rows ranks in the top `max(ndcg_at, this)`."""

_QUERIES_PER_TASK = 16
_SCORE_DISTANCE_EPSILON = 0.01
"""Added to the score difference that divides a pair's weight, so that ties stay finite."""
_DISCOUNTS = 1 / np.log2(np.arange(MAX_QUERY_ROWS) + 2.0)

# Indices of the buffers in a worker's scratch array. Each has one element per row of a query.
_SORT_KEYS = 0
_SCORES = 1
_GAINS = 2
_EXP_SCORES = 3
_PAIR_LAMBDAS = 4
_PAIR_HESSIANS = 5
_GRADIENTS = 6
_HESSIANS = 7
_ROW_INDICES = 8
_N_BUFFERS = 9
_BUFFER_PADDING = 16


class _RankingJob(NamedTuple):
    """The arguments of both ranking tasks, which share a type so that they can share helpers."""

    target: Array
    weight: Array
    query_rows: Array
    query_offsets: Array
    raw_scores: Array
    discounts: Array
    truncation_level: int
    out_values: Array
    """Receives the gradient of each row, or the NDCG of each query."""
    out_weights: Array
    """Receives the hessian of each row, or the weight of each query."""
    scratch: Array
    """Shape (n_threads, _N_BUFFERS, buffer_length)."""


def _group_rows_by_query(metadata: Metadata) -> tuple[Array, Array]:
    """Return the row indices sorted by query, and the offset of each query among them."""
    query_ids = metadata.auxiliary_columns["query"]
    row_counts = np.bincount(query_ids)
    return np.argsort(query_ids, kind="stable"), compute_offsets(row_counts[row_counts > 0])


def compute_lambda_gradients(
    metadata: Metadata,
    raw_scores: Array,
    gradients: Array,
    hessians: Array,
    ndcg_at: int,
    n_threads: int,
) -> None:
    """Write the gradients and hessians, weighting each pair by the NDCG change of swapping it."""
    truncation_level = max(ndcg_at, MIN_TRUNCATION_LEVEL)
    outputs = (gradients, hessians)
    _run_query_tasks(
        _compute_query_gradients, metadata, raw_scores, truncation_level, outputs, n_threads
    )


def compute_mean_ndcg(metadata: Metadata, raw_scores: Array, ndcg_at: int, n_threads: int) -> float:
    """Return the weighted mean over the queries of the NDCG at rank `ndcg_at`.

    Rows with tied scores share the mean of their discounts. A query with no relevant row scores 1.
    """
    _, query_offsets = metadata.get_cached(_group_rows_by_query)
    ndcgs, query_weights = np.empty((2, len(query_offsets) - 1))
    outputs = (ndcgs, query_weights)
    _run_query_tasks(_compute_query_ndcgs, metadata, raw_scores, ndcg_at, outputs, n_threads)
    return float((ndcgs * query_weights).sum() / query_weights.sum())


def _run_query_tasks(
    task_function: TaskFunction,
    metadata: Metadata,
    raw_scores: Array,
    truncation_level: int,
    outputs: tuple[Array, Array],
    n_threads: int,
) -> None:
    query_rows, query_offsets = metadata.get_cached(_group_rows_by_query)
    max_row_count = np.diff(query_offsets).max()
    if max_row_count > MAX_QUERY_ROWS:
        raise InputError(
            f"the largest group in `query` has {max_row_count:,} rows; "
            f"the limit is {MAX_QUERY_ROWS:,}"
        )
    job = _RankingJob(
        target=metadata.target,
        weight=metadata.weight,
        query_rows=query_rows,
        query_offsets=query_offsets,
        raw_scores=raw_scores,
        discounts=_DISCOUNTS,
        truncation_level=truncation_level,
        out_values=outputs[0],
        out_weights=outputs[1],
        scratch=np.empty((n_threads, _N_BUFFERS, max_row_count + _BUFFER_PADDING)),
    )
    n_queries = len(query_offsets) - 1
    run_tasks(task_function, job, ceil_div(n_queries, _QUERIES_PER_TASK), n_threads)


@inline
def _get_query_range(job: _RankingJob, task_index: int) -> tuple[int, int]:
    start = task_index * _QUERIES_PER_TASK
    return start, min(start + _QUERIES_PER_TASK, len(job.query_offsets) - 1)


@inline
def _compute_gain(relevance: float) -> float:
    return exp(relevance * np.log(2.0)) - 1


@inline
def _sort_query(job: _RankingJob, rows: Array, scratch: Array) -> float:
    """Write a query's row indices, scores and gains by descending score. Return its ideal DCG."""
    keys = scratch[_SORT_KEYS, : len(rows)]
    for index in range(len(rows)):
        keys[index] = -job.raw_scores[rows[index]]
    for index in range(len(rows)):
        rank = compute_rank(keys, index)
        scratch[_ROW_INDICES, rank], scratch[_SCORES, rank] = rows[index], -keys[index]
        scratch[_GAINS, rank] = job.target[rows[index]]
    gains = scratch[_GAINS, : len(rows)]
    for index in range(len(rows)):
        gains[index] = _compute_gain(gains[index])
    ideal_dcg = 0.0
    for index in range(len(rows)):
        if gains[index] > 0:
            rank = len(rows) - 1 - compute_rank(gains, index)
            ideal_dcg += gains[index] * job.discounts[rank] if rank < job.truncation_level else 0.0
    return ideal_dcg


@task
def _compute_query_gradients(job: _RankingJob, task_index: int, worker: int) -> None:
    scratch = job.scratch[worker]
    for query in range(*_get_query_range(job, task_index)):
        rows = job.query_rows[job.query_offsets[query] : job.query_offsets[query + 1]]
        ideal_dcg = _sort_query(job, rows, scratch)
        for rank in range(len(rows)):
            relative_score = scratch[_SCORES, rank] - scratch[_SCORES, 0]
            scratch[_EXP_SCORES, rank] = exp(max(relative_score, -300.0))
            scratch[_GRADIENTS, rank], scratch[_HESSIANS, rank] = 0.0, 0.0
        sum_lambdas = 0.0
        for rank in range(min(len(rows), job.truncation_level) if ideal_dcg > 0 else 0):
            row_lambdas = _accumulate_pair_gradients(scratch, job.discounts, rank, len(rows))
            sum_lambdas += 2 * row_lambdas / ideal_dcg
        # Normalize the lambdas to a total of log2(1 + sum_lambdas), so that no query dominates.
        normalizer = (
            log(1 + sum_lambdas) / np.log(2.0) / (sum_lambdas * ideal_dcg)
            if sum_lambdas > 0
            else 0.0
        )
        for rank in range(len(rows)):
            row = int(scratch[_ROW_INDICES, rank])
            factor = normalizer * (job.weight[row] if len(job.weight) else 1.0)
            job.out_values[row] = scratch[_GRADIENTS, rank] * factor
            job.out_weights[row] = scratch[_HESSIANS, rank] * factor


@inline
def _accumulate_pair_gradients(scratch: Array, discounts: Array, rank: int, n_rows: int) -> float:
    """Add the pairwise logistic derivatives of the row at `rank` against each lower-ranked row.

    Returns the sum of the absolute lambdas of those pairs.
    """
    score = scratch[_SCORES, rank]
    gain = scratch[_GAINS, rank]
    exp_score = scratch[_EXP_SCORES, rank]
    discount = discounts[rank]
    other_scores = scratch[_SCORES, rank + 1 : n_rows]
    other_gains = scratch[_GAINS, rank + 1 :]
    other_exp_scores = scratch[_EXP_SCORES, rank + 1 :]
    other_discounts = discounts[rank + 1 :]
    pair_lambdas, pair_hessians = scratch[_PAIR_LAMBDAS], scratch[_PAIR_HESSIANS]
    has_distinct_scores = scratch[_SCORES, 0] > scratch[_SCORES, n_rows - 1]
    epsilon = _SCORE_DISTANCE_EPSILON if has_distinct_scores else 1.0
    for other in range(len(other_scores)):
        # Dividing by the score distance down-weights pairs that are already well separated.
        delta_dcg = (
            (gain - other_gains[other])
            * (discount - other_discounts[other])
            / (epsilon + score - other_scores[other])
        )
        swap_probability = other_exp_scores[other] / (exp_score + other_exp_scores[other])
        error_probability = swap_probability if delta_dcg > 0 else 1 - swap_probability
        pair_lambdas[other] = delta_dcg * error_probability
        pair_hessians[other] = abs(delta_dcg) * swap_probability * (1 - swap_probability)
    gradients, hessians = scratch[_GRADIENTS, rank + 1 :], scratch[_HESSIANS, rank + 1 :]
    sum_lambdas, sum_hessians, sum_abs_lambdas = 0.0, 0.0, 0.0
    for other in range(len(other_scores)):
        gradients[other] += pair_lambdas[other]
        hessians[other] += pair_hessians[other]
        sum_lambdas += pair_lambdas[other]
        sum_hessians += pair_hessians[other]
        sum_abs_lambdas += abs(pair_lambdas[other])
    scratch[_GRADIENTS, rank] -= sum_lambdas
    scratch[_HESSIANS, rank] += sum_hessians
    return sum_abs_lambdas


@task
def _compute_query_ndcgs(job: _RankingJob, task_index: int, worker: int) -> None:
    scratch = job.scratch[worker]
    for query in range(*_get_query_range(job, task_index)):
        rows = job.query_rows[job.query_offsets[query] : job.query_offsets[query + 1]]
        ideal_dcg = _sort_query(job, rows, scratch)
        dcg = 0.0
        start = 0
        while start < min(len(rows), job.truncation_level):
            # The ranks `start:stop` have tied scores.
            stop = start
            sum_gains, sum_discounts = 0.0, 0.0
            while stop < len(rows) and (
                stop == start or scratch[_SCORES, stop] == scratch[_SCORES, start]
            ):
                sum_gains += scratch[_GAINS, stop]
                sum_discounts += job.discounts[stop] if stop < job.truncation_level else 0.0
                stop += 1
            dcg += sum_gains * sum_discounts / (stop - start)
            start = stop
        sum_weights = 0.0
        for row in rows:
            sum_weights += job.weight[row] if len(job.weight) else 1.0
        job.out_values[query] = dcg / ideal_dcg if ideal_dcg > 0 else 1.0
        job.out_weights[query] = sum_weights / len(rows)
