"""`GrowerJob`, and the parallel task that runs the three phases of a batch of histogram requests.

1. Partition: divide each parent's rows between its children.
2. Build: sum the requested node's rows into partial histograms.
3. Merge: add the partial histograms, subtract to obtain the sibling's, and scan both for splits.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, Record, make_record_dtype
from gbdt_fast.engine.binning.bins import Bins, get_column_slice
from gbdt_fast.engine.binning.tiles import Tiles
from gbdt_fast.engine.grower.histograms import (
    HistogramTask,
    NodeHistograms,
    add_histograms,
    build_tile_histograms,
    get_feature_histogram,
    read_bin,
)
from gbdt_fast.engine.grower.partition import Shards, partition_rows
from gbdt_fast.engine.grower.split_finding import NodeFeature, can_skip_feature, find_best_threshold
from gbdt_fast.engine.grower.state import (
    NO_INDEX,
    FeatureConstraints,
    GrowerState,
    SplitCandidates,
    SplitParameters,
)
from gbdt_fast.engine.jit.compiler import by_reference, inline, inline_view, task
from gbdt_fast.engine.jit.numerics import cast_to_int64, fill

IDLE_PHASE = 0
PARTITION_PHASE = 1
BUILD_PHASE = 2
MERGE_PHASE = 3

_MAX_CACHED_COLUMN_ROWS = 1 << 18
"""A longer column is assumed not to be in the CPU cache, so partitioning prefetches it."""

TASK_DTYPE = make_record_dtype(request_index=np.int32, subtask=np.int32, n_subtasks=np.int32)
"""One of the `n_subtasks` equal tasks into which a request is divided in the current phase."""


@by_reference
class WorkerScratch(NamedTuple):
    """Scratch buffers, indexed by worker along the first axis."""

    accumulators: Array
    """For building one tile's histograms."""
    categories: Array
    """For sorting the categories of one feature."""
    column: Array
    """For expanding one sparse column."""


@by_reference
class GrowerJob(NamedTuple):
    """The inputs, state and buffers of the kernels that grow one tree."""

    bins: Bins
    tiles: Tiles
    fine_tiles: Tiles
    """One tile per feature, on fine bins, for refining the thresholds found on coarse bins."""
    constraints: FeatureConstraints
    shards: Shards
    state: GrowerState
    candidates: SplitCandidates
    scratch: WorkerScratch
    histogram_pool: Array
    """int64 (n_slots, n_channels, total number of bins)."""
    tasks: Array
    quantized_words: Array
    """int64 (1, n_rows) if packed, or (2, n_rows) if wide."""
    shard_totals: Array
    """The result of `Quantizer.quantize_gradients`."""
    params: SplitParameters


@task
def execute_task(job: GrowerJob, task_index: int, worker: int) -> None:
    """Execute one task of the current phase."""
    request_index = job.tasks[task_index].request_index
    subtask = job.tasks[task_index].subtask
    n_subtasks = job.tasks[task_index].n_subtasks
    request = job.state.requests[request_index]
    phase = job.state.counters[0].phase
    n_shards = job.shards.n_shards
    n_features = len(job.constraints.is_categorical)
    if phase == PARTITION_PHASE:
        shard_start = n_shards * subtask // n_subtasks
        shard_stop = n_shards * (subtask + 1) // n_subtasks
        _partition_shards(job, request.parent, shard_start, shard_stop, worker)
        return
    has_all_features = request.fine_feature == NO_INDEX
    tiles = job.tiles if has_all_features else job.fine_tiles
    tile = (
        subtask // request.n_partials if has_all_features else cast_to_int64(request.fine_feature)
    )
    if phase == BUILD_PHASE:
        _build_partial(job, tiles, request_index, tile, subtask % request.n_partials, worker)
        if request.n_partials > 1 or job.params.is_distributed:
            return
        # This task summed all of the node's rows, so it scans the tile while it is in the cache.
    if phase == BUILD_PHASE or not has_all_features:
        feature_start = tiles.feature_starts[tile]
        feature_stop = tiles.feature_starts[tile + 1]
    else:
        feature_start = n_features * subtask // n_subtasks
        feature_stop = n_features * (subtask + 1) // n_subtasks
    scratch = job.scratch.categories[worker]
    _merge_and_scan(job, tiles, request_index, feature_start, feature_stop, scratch)


@inline
def _partition_shards(
    job: GrowerJob, parent_index: int, shard_start: int, shard_stop: int, worker: int
) -> None:
    """Apply a node's best split to its rows in a range of shards."""
    parent = job.state.nodes[parent_index]
    goes_right = job.state.goes_right[parent_index]
    feature = parent.feature
    column = get_column_slice(job.bins, feature, 0, job.bins.n_rows, job.scratch.column[worker])
    # A coarse feature's column is cached, because its fine-bin histogram has just been built.
    is_coarse = job.tiles.n_bins[feature] < job.fine_tiles.n_bins[feature]
    should_prefetch = len(column) > _MAX_CACHED_COLUMN_ROWS and not is_coarse
    for shard in range(shard_start, shard_stop):
        partition_rows(
            job.shards,
            shard,
            parent_index,
            parent.left_child,
            column,
            goes_right,
            should_prefetch,
            worker,
        )


@inline
def _build_partial(
    job: GrowerJob, tiles: Tiles, request_index: int, tile: int, partial_index: int, worker: int
) -> None:
    """Build one tile of one of a request's partial histograms."""
    request = job.state.requests[request_index]
    n_shards = job.shards.n_shards
    column = job.scratch.column[worker, :0]
    if request.fine_feature != NO_INDEX:
        column = get_column_slice(job.bins, tile, 0, job.bins.n_rows, job.scratch.column[worker])
    shard_start = n_shards * partial_index // request.n_partials
    shard_stop = n_shards * (partial_index + 1) // request.n_partials
    slot = job.state.partial_slots[request_index, partial_index]
    out = NodeHistograms(job.histogram_pool[slot], request.max_packed_entries)
    histogram_task = HistogramTask(
        cast_to_int64(request.node), tile, shard_start, shard_stop, column
    )
    accumulators = job.scratch.accumulators[worker]
    build_tile_histograms(tiles, job.shards, histogram_task, job.quantized_words, accumulators, out)


@inline
def _merge_and_scan(
    job: GrowerJob,
    tiles: Tiles,
    request_index: int,
    feature_start: int,
    feature_stop: int,
    scratch: Array,
) -> None:
    """Run the merge phase of one request for a range of features."""
    request = job.state.requests[request_index]
    histograms = get_search_histograms(job, 2 * request_index)
    for slot in job.state.partial_slots[request_index, 1 : request.n_partials]:
        partial = NodeHistograms(job.histogram_pool[slot], histograms.max_packed_entries)
        add_histograms(histograms, partial, tiles, feature_start, feature_stop, 1)
    if request.sibling != NO_INDEX:
        # Histogram subtraction: the sibling's slot still holds the parent's histograms.
        sibling_histograms = get_search_histograms(job, 2 * request_index + 1)
        add_histograms(sibling_histograms, histograms, tiles, feature_start, feature_stop, -1)
    for search_index in range(2 * request_index, 2 * request_index + 2):
        node_index = get_search_node_index(request, search_index)
        if node_index != NO_INDEX and job.state.nodes[node_index].can_split:
            node = job.state.nodes[node_index]
            _scan_features(job, tiles, search_index, node, feature_start, feature_stop, scratch)


@inline
def _scan_features(
    job: GrowerJob,
    tiles: Tiles,
    search_index: int,
    node: Record,
    feature_start: int,
    feature_stop: int,
    scratch: Array,
) -> None:
    """Store the best split of each feature in `job.candidates`. A skipped feature scores 0."""
    histograms = get_search_histograms(job, search_index)
    candidates = job.candidates
    is_allowed = candidates.is_allowed[search_index, feature_start:feature_stop]
    scores = candidates.scores[search_index, feature_start:feature_stop]
    fill(scores, 0.0)
    best_score = 0.0
    for index in range(len(scores)):
        if is_allowed[index]:
            feature_index = feature_start + index
            feature = get_node_feature(histograms, tiles, job.constraints, node, feature_index)
            if not can_skip_feature(feature, best_score, node, job.params):
                score, encoded_threshold = find_best_threshold(feature, node, job.params, scratch)
                scores[index] = score
                candidates.encoded_thresholds[search_index, feature_index] = encoded_threshold
                best_score = max(best_score, scores[index])


@inline
def get_search_node_index(request: Record, search_index: int) -> int:
    """Return the node of one of a request's two searches (see `SplitCandidates`), or NO_INDEX."""
    return int(request.sibling if search_index % 2 else request.node)


@inline_view
def get_search_histograms(job: GrowerJob, search_index: int) -> NodeHistograms:
    """Return the histograms that a search scans."""
    request = job.state.requests[search_index // 2]
    slot = job.state.partial_slots[search_index // 2, 0]
    max_packed_entries = request.max_packed_entries
    if search_index % 2:
        sibling = job.state.nodes[request.sibling]
        slot = sibling.slot
        max_packed_entries = sibling.max_packed_entries
    return NodeHistograms(job.histogram_pool[slot], max_packed_entries)


@inline_view
def get_node_feature(
    histograms: NodeHistograms,
    tiles: Tiles,
    constraints: FeatureConstraints,
    node: Record,
    feature_index: int,
) -> NodeFeature:
    """Collect the inputs of the split search for one feature in one node."""
    histogram = get_feature_histogram(histograms, tiles, feature_index)
    index = np.uint64(feature_index)
    sum_gradients, sum_hessians, count = read_bin(histogram, histogram.n_bins - 1)
    implicit_sums = (
        node.sum_gradients - sum_gradients,
        node.sum_hessians - sum_hessians,
        node.count - count,
    )
    return NodeFeature(
        feature_index,
        histogram,
        implicit_sums,
        tiles.zero_bins[index],
        constraints.is_categorical[index],
        constraints.monotone_constraints[index],
    )
