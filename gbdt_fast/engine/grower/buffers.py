"""Allocation of the grower's working memory, which is reused from tree to tree."""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, allocate_aligned_zeros, round_up
from gbdt_fast.engine.binning.bins import BIN_LIMIT
from gbdt_fast.engine.binning.tiles import Tiles
from gbdt_fast.engine.grower.histograms import N_CHANNELS
from gbdt_fast.engine.grower.partition import Shards
from gbdt_fast.engine.grower.phases import TASK_DTYPE, WorkerScratch
from gbdt_fast.engine.grower.split_finding import CATEGORY_SCRATCH_SHAPE
from gbdt_fast.engine.grower.state import (
    COUNTERS_DTYPE,
    GROWER_NODE_DTYPE,
    REQUEST_DTYPE,
    FeatureConstraints,
    GrowerState,
    SplitCandidates,
)
from gbdt_fast.engine.predictor.forest import NODE_DTYPE

NODES_PER_LEAF = 4
"""A tree has two nodes per leaf, and as many again may be created speculatively and not used."""
MAX_POOL_BYTES = 1 << 30
"""The size limit of the histogram pool. Only the slots in use at once occupy physical memory."""

# The capacity of one batch of histogram requests.
_MAX_REQUESTS_PER_THREAD = 4
_MAX_DISTRIBUTED_REQUESTS = 32


class GrowerBuffers(NamedTuple):
    """The fields of a `GrowerJob` that are reused until the set of coarse features changes."""

    tiles: Tiles
    fine_tiles: Tiles
    state: GrowerState
    candidates: SplitCandidates
    scratch: WorkerScratch
    histogram_pool: Array
    tasks: Array


def allocate_buffers(
    tiles: Tiles,
    fine_tiles: Tiles,
    constraints: FeatureConstraints,
    shards: Shards,
    n_threads: int,
    is_distributed: bool,
) -> GrowerBuffers:
    """Allocate the buffers for trees with as many nodes as `shards` has row ranges for."""
    max_nodes = shards.row_ranges.shape[1]
    max_leaves = max_nodes // NODES_PER_LEAF
    max_requests = (
        _MAX_DISTRIBUTED_REQUESTS if is_distributed else _MAX_REQUESTS_PER_THREAD * n_threads
    )
    pool = _allocate_histogram_pool(tiles, max_leaves, max_requests, shards.n_shards)
    max_thresholds_per_split = fine_tiles.n_bins[constraints.is_categorical].max(initial=1)
    state = GrowerState(
        counters=np.zeros(1, COUNTERS_DTYPE),
        nodes=np.zeros(max_nodes, GROWER_NODE_DTYPE),
        goes_right=np.zeros((max_nodes, BIN_LIMIT), np.uint8),
        frontier=np.zeros(2 * max_leaves, np.int32),
        free_slots=np.zeros(len(pool), np.int32),
        requests=np.zeros(max_requests, REQUEST_DTYPE),
        partial_slots=np.zeros((max_requests, shards.n_shards), np.int32),
        tree_nodes=np.zeros(2 * max_leaves, NODE_DTYPE),
        bin_thresholds=np.zeros(max_thresholds_per_split * max_leaves, np.int32),
    )
    candidates_shape = (2 * max_requests, len(fine_tiles.n_bins))
    candidates = SplitCandidates(
        is_allowed=np.ones(candidates_shape, bool),
        scores=np.zeros(candidates_shape),
        encoded_thresholds=np.zeros(candidates_shape, np.int64),
    )
    scratch = WorkerScratch(
        accumulators=allocate_aligned_zeros((n_threads, tiles.n_accumulators), np.int64),
        categories=allocate_aligned_zeros((n_threads, *CATEGORY_SCRATCH_SHAPE), np.int64),
        column=np.empty((n_threads, tiles.row_starts.shape[1]), np.uint8),
    )
    return GrowerBuffers(
        tiles=tiles,
        fine_tiles=fine_tiles,
        state=state,
        candidates=candidates,
        scratch=scratch,
        histogram_pool=pool,
        tasks=np.zeros(max_requests * n_threads * tiles.n_tiles, TASK_DTYPE),
    )


def _allocate_histogram_pool(
    tiles: Tiles, max_leaves: int, max_requests: int, n_shards: int
) -> Array:
    """Allocate a slot for each leaf and each partial histogram, within `MAX_POOL_BYTES`."""
    # A channel spans an odd number of cache lines, so that channels use different cache sets.
    channel_size = round_up(max(int(tiles.histogram_offsets[-1]), BIN_LIMIT), 16) + 8
    slot_bytes = N_CHANNELS * channel_size * np.dtype(np.int64).itemsize
    min_slots = 2 * n_shards + 1
    max_useful_slots = max_leaves + (max_requests + 2) * n_shards
    n_slots = max(min_slots, min(max_useful_slots, MAX_POOL_BYTES // slot_bytes))
    return allocate_aligned_zeros((n_slots, N_CHANNELS, channel_size), np.int64)
