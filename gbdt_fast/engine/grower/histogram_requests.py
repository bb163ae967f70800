"""The histogram exchange of distributed training.

The client runs the planner without rows, and pauses after each batch of requests. Every worker
partitions its rows and builds their histograms. The client stores the sum over all workers in its
histogram pool, and resumes at the merge phase.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, Record, compute_offsets
from gbdt_fast.engine.grower.fixed_point import MAX_PACKED_ROWS
from gbdt_fast.engine.grower.histograms import N_CHANNELS
from gbdt_fast.engine.grower.phases import BUILD_PHASE, PARTITION_PHASE, GrowerJob, execute_task
from gbdt_fast.engine.grower.state import GROWER_NODE_DTYPE, NO_INDEX, REQUEST_DTYPE
from gbdt_fast.engine.parallel.scheduler import run_tasks


class HistogramRequestBatch(NamedTuple):
    """Histogram requests, with the nodes that they refer to. Records are serialized as bytes."""

    requests: bytes
    node_indices: Array
    nodes: bytes
    goes_right: Array
    is_coarse: Array
    """Whether each feature's histograms use coarse bins."""


def get_pending_requests(job: GrowerJob) -> HistogramRequestBatch | None:
    """Return the requests that a paused tree is waiting for, or None if the tree is complete."""
    state = job.state
    requests = state.requests[: state.counters["n_requests"][0]]
    if len(requests) == 0:
        return None
    parents = requests["parent"]
    node_indices = np.append(requests["node"], parents[parents != NO_INDEX])
    return HistogramRequestBatch(
        requests=requests.tobytes(),
        node_indices=node_indices,
        nodes=state.nodes[node_indices].tobytes(),
        goes_right=state.goes_right[node_indices],
        is_coarse=job.tiles.n_bins < job.fine_tiles.n_bins,
    )


def build_histograms(job: GrowerJob, batch: HistogramRequestBatch, n_threads: int) -> Array:
    """On a worker, partition the local rows and build the requested histograms.

    Returns the used bins of every request's histograms, concatenated into one flat array.
    """
    state = job.state
    n_shards = job.shards.n_shards
    requests = np.frombuffer(batch.requests, REQUEST_DTYPE)
    state.requests[: len(requests)] = requests
    state.requests["n_partials"] = n_shards
    state.nodes[batch.node_indices] = np.frombuffer(batch.nodes, GROWER_NODE_DTYPE)
    state.goes_right[batch.node_indices] = batch.goes_right

    # A temporary pool has one slot for each request and shard.
    slot_shape = job.histogram_pool.shape[1:]
    pool = np.empty((len(requests), n_shards, *slot_shape), np.int64)
    state.partial_slots.ravel()[:] = np.arange(state.partial_slots.size)
    job = job._replace(histogram_pool=pool.reshape(-1, *slot_shape))

    n_tiles = np.where(requests["fine_feature"] == NO_INDEX, job.tiles.n_tiles, 1)
    _run_phase(job, PARTITION_PHASE, n_shards * (requests["parent"] != NO_INDEX), n_threads)
    _run_phase(job, BUILD_PHASE, n_shards * n_tiles, n_threads)
    histograms = [
        _get_used_bins(job, request, partials).sum(axis=0).ravel()
        for request, partials in zip(requests, pool, strict=True)
    ]
    return np.concatenate(histograms)


def store_histograms(job: GrowerJob, batch: HistogramRequestBatch, histograms: Array) -> None:
    """On the client, copy the sum of the workers' `build_histograms` results into the pool."""
    requests = np.frombuffer(batch.requests, REQUEST_DTYPE)
    offset = 0
    for request, slot in zip(requests, job.state.partial_slots[:, 0], strict=False):
        target = _get_used_bins(job, request, job.histogram_pool[slot])
        target[:] = histograms[offset : offset + target.size].reshape(target.shape)
        offset += target.size


def _get_used_bins(job: GrowerJob, request: Record, slots: Array) -> Array:
    """Return a view of the channels and bins that `request` fills in one or more slots."""
    is_packed = request["max_packed_entries"] > MAX_PACKED_ROWS
    n_channels = 1 if is_packed else N_CHANNELS
    feature = request["fine_feature"]
    if feature == NO_INDEX:
        n_bins = job.tiles.histogram_offsets[-1]
    else:
        n_bins = job.fine_tiles.n_bins[feature]
    return slots[..., :n_channels, :n_bins]


def _run_phase(job: GrowerJob, phase: int, n_subtasks: Array, n_threads: int) -> None:
    """Run one phase, in which request `r` is divided into `n_subtasks[r]` tasks."""
    tasks = job.tasks[: n_subtasks.sum()]
    first_task_indices = compute_offsets(n_subtasks)[:-1]
    tasks["request_index"] = np.arange(len(n_subtasks)).repeat(n_subtasks)
    tasks["subtask"] = np.arange(len(tasks)) - first_task_indices.repeat(n_subtasks)
    tasks["n_subtasks"] = n_subtasks.repeat(n_subtasks)
    job.state.counters["phase"] = phase
    run_tasks(execute_task, job, len(tasks), n_threads)
