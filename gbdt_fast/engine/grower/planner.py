"""The serial steps between phases: select splits, issue histogram requests and list the tasks."""

import math

from gbdt_fast.engine.arrays import Array, Record
from gbdt_fast.engine.grower import frontier
from gbdt_fast.engine.grower.phases import (
    BUILD_PHASE,
    IDLE_PHASE,
    MERGE_PHASE,
    PARTITION_PHASE,
    GrowerJob,
    get_node_feature,
    get_search_histograms,
    get_search_node_index,
)
from gbdt_fast.engine.grower.quantization import TOTAL_COUNT, TOTAL_GRADIENTS, TOTAL_HESSIANS
from gbdt_fast.engine.grower.sampling import select_node_features
from gbdt_fast.engine.grower.split_finding import compute_leaf_value_and_score, record_split
from gbdt_fast.engine.grower.state import NO_INDEX
from gbdt_fast.engine.jit.compiler import inline, task
from gbdt_fast.engine.jit.numerics import cast_to_int64

_MIN_UPDATES_PER_THREAD = 1 << 19
"""With fewer bin updates (rows times features) per extra thread, a node leaves threads idle."""

# The cost of starting, flushing and merging one more partial histogram, in bin updates.
_PARTIAL_FIXED_COST = 1 << 13
_PARTIAL_COST_PER_BIN = 8

_MIN_ROWS_FOR_SHARD_AFFINITY = 1 << 13
"""From this many rows per thread, it is faster for a thread to read only the shard it wrote."""
_ROWS_PER_COLUMN_TASK = 1 << 12
"""A pass over one column gets one more task for this many rows."""

_QUANTIZATION_NOISE_FACTOR = 5.0
"""A split must gain more than quantization error could. Stochastic rounding adds a variance of at
most 1/4 per row, so this factor corresponds to 4.5 standard deviations."""
_SCORE_RELATIVE_ERROR = 2e-13
"""Bounds the floating-point error of a score, whose low bits the threshold scan discards."""


@task
def plan_next_phase(job: GrowerJob, _task_index: int, worker: int) -> int:
    """Advance to the next phase that has tasks, and return their number.

    Returns 0 if the tree is complete, or if distributed growth must wait for histograms.
    """
    counters = job.state.counters[0]
    while True:
        if counters.phase in (IDLE_PHASE, MERGE_PHASE):
            if counters.phase == IDLE_PHASE:
                _request_root(job)
            else:
                _select_splits(job, worker)
                _advance_frontier(job)
            if counters.n_requests == 0:
                counters.phase = IDLE_PHASE
                return 0
            _select_allowed_features(job)
            if job.params.is_distributed:
                counters.phase = BUILD_PHASE  # The workers partition and build. Resume after that.
                return 0
        counters.phase = counters.phase % MERGE_PHASE + 1  # Partitioning follows idle and merge.
        n_tasks = _list_tasks(job)
        if n_tasks:
            return n_tasks


@inline
def _request_root(job: GrowerJob) -> None:
    """Start a new tree, and request the root's histograms if it can split."""
    sum_gradients, sum_hessians, count = 0, 0, 0
    for shard in range(job.shards.n_shards):
        totals = job.shard_totals[shard, 0]
        sum_gradients += totals[TOTAL_GRADIENTS]
        sum_hessians += totals[TOTAL_HESSIANS]
        count += totals[TOTAL_COUNT]
    frontier.initialize_root(job.state, (sum_gradients, sum_hessians, count), job.params)
    job.state.counters[0].n_requests = 0
    if job.state.nodes[0].can_split:
        _request_histograms(job, NO_INDEX, 0, NO_INDEX)


@inline
def _select_splits(job: GrowerJob, worker: int) -> None:
    """Select the best split of each node in the completed batch, and free the unneeded slots."""
    state = job.state
    for request_index in range(state.counters[0].n_requests):
        request = state.requests[request_index]
        for search_index in range(2 * request_index, 2 * request_index + 2):
            node_index = get_search_node_index(request, search_index)
            if node_index != NO_INDEX:
                if state.nodes[node_index].can_split:
                    _select_node_split(job, node_index, search_index, worker)
                if state.nodes[node_index].gain == 0:
                    frontier.release_histograms(state, state.nodes[node_index])
        # The node owns the first slot, unless that holds the fine bins of a single feature.
        n_owned_slots = int(request.fine_feature == NO_INDEX)
        for slot in state.partial_slots[request_index, n_owned_slots : request.n_partials]:
            frontier.free_slot(state, slot)
    if state.counters[0].n_nodes == 1 and state.requests[0].fine_feature == NO_INDEX:
        frontier.enqueue_leaf(state, 0)
    state.counters[0].n_requests = 0


@inline
def _select_node_split(job: GrowerJob, node_index: int, search_index: int, worker: int) -> None:
    """Select the feature with the highest score, and record its split in the node.

    If that feature was scanned on coarse bins, the node is marked `needs_fine_bins`. This function
    then runs a second time, on the fine bins of that feature only, and keeps the node's priority.
    """
    node = job.state.nodes[node_index]
    params = job.params
    scores = job.candidates.scores[search_index]
    if node.needs_fine_bins:
        tiles = job.fine_tiles
        best_feature = cast_to_int64(node.feature)
    else:
        tiles = job.tiles
        best_feature = _find_argmax(scores)
    _, parent_score = compute_leaf_value_and_score(
        node.sum_gradients, node.sum_hessians, node.lower_bound, node.upper_bound, params
    )
    noise_gain = _QUANTIZATION_NOISE_FACTOR * node.count / (node.sum_hessians + params.l2)
    noise_gain += _SCORE_RELATIVE_ERROR * abs(parent_score)
    gain = scores[best_feature] - parent_score
    is_coarse = tiles.n_bins[best_feature] < job.fine_tiles.n_bins[best_feature]
    # The gain on fine bins is at least that on coarse bins, so `min_split_gain` applies only then.
    min_gain = max(0.0 if is_coarse else params.min_split_gain, noise_gain)
    if not (scores[best_feature] > 0 and gain > min_gain):
        gain = 0.0
    if not node.needs_fine_bins:
        node.priority = gain
    node.feature = best_feature
    node.encoded_threshold = job.candidates.encoded_thresholds[search_index, best_feature]
    node.gain = gain
    node.needs_fine_bins = is_coarse and gain > 0
    if gain > 0 and not is_coarse:
        histograms = get_search_histograms(job, search_index)
        feature = get_node_feature(histograms, tiles, job.constraints, node, best_feature)
        goes_right = job.state.goes_right[node_index]
        scratch = job.scratch.categories[worker]
        record_split(feature, node.encoded_threshold, node, goes_right, scratch)


@inline
def _find_argmax(scores: Array) -> int:
    """Return the index of the first maximum."""
    best_index = 0
    for index in range(len(scores)):
        best_index = index if scores[index] > scores[best_index] else best_index
    return best_index


@inline
def _advance_frontier(job: GrowerJob) -> None:
    """Accept splits in order of gain until the best leaf needs histograms, and request those.

    If that leaf is too small to occupy all threads, the next best leaves are expanded speculatively
    in the same batch. For example, take the small leaves A, B and C, with gains of 9, 7 and 4:

    1. A has no children yet, so it is expanded, and B and C with it.
    2. In the next call A's split is accepted at once, and its children join the frontier.
    3. If they gain less than 7, B's split is accepted too, without waiting for another batch.
    """
    state = job.state
    counters = state.counters[0]
    frontier_index = counters.frontier_stop - 1
    while frontier_index >= counters.frontier_start:
        node_index = state.frontier[frontier_index]
        node = state.nodes[node_index]
        if counters.n_requests == 0:
            frontier.evict_histograms(state, 2 * job.shards.n_shards)
        elif not _can_speculate(job, frontier_index):
            return
        if counters.n_requests == 0 or _is_small_node(job, node):
            if node.needs_fine_bins:
                _request_histograms(job, NO_INDEX, node_index, NO_INDEX)
            elif node.gain > 0 and node.left_child == 0:
                _expand_node(job, node_index)
        if counters.n_requests == 0:  # The best leaf needs no more histograms.
            frontier.accept_best_split(state, job.fine_tiles.n_bins[node.feature], job.params)
            frontier_index = counters.frontier_stop
        frontier_index -= 1


@inline
def _can_speculate(job: GrowerJob, frontier_index: int) -> bool:
    """Return whether a leaf other than the best may be expanded in the current batch."""
    state = job.state
    counters = state.counters[0]
    n_remaining_splits = job.params.max_splits - counters.n_splits
    best_leaf = state.nodes[state.frontier[counters.frontier_stop - 1]]
    has_idle_threads = _is_small_node(job, best_leaf)
    is_likely_to_split = 2 * (counters.frontier_stop - frontier_index) <= n_remaining_splits
    has_capacity = (
        counters.n_requests + 2 <= len(state.requests)
        and counters.n_nodes + 2 * n_remaining_splits + 2 <= len(state.nodes)
        and counters.n_free_slots >= 2 * job.shards.n_shards
    )
    return bool(has_idle_threads and is_likely_to_split and has_capacity)


@inline
def _is_small_node(job: GrowerJob, node: Record) -> bool:
    """Return whether a node is too little work for a batch of its own. On a cluster, all are."""
    n_updates = node.count * len(job.constraints.is_categorical)
    min_updates = (_get_thread_count(job) - 1) * _MIN_UPDATES_PER_THREAD
    return bool(job.params.is_distributed or n_updates < min_updates)


@inline
def _get_thread_count(job: GrowerJob) -> int:
    return len(job.scratch.accumulators)


@inline
def _expand_node(job: GrowerJob, node_index: int) -> None:
    """Create a node's children, and request the histograms that they need."""
    nodes = job.state.nodes
    node = nodes[node_index]
    monotone_constraint = job.constraints.monotone_constraints[node.feature]
    frontier.create_children(job.state, node_index, monotone_constraint, job.params)
    smaller_child = node.left_child + (2 * node.count_left > node.count)
    larger_child = 2 * node.left_child + 1 - smaller_child
    if not nodes[larger_child].can_split:
        frontier.release_histograms(job.state, node)
    elif node.slot != NO_INDEX:
        _request_histograms(job, node_index, smaller_child, larger_child)
    else:  # The parent's histograms were evicted, so subtraction is not possible.
        _request_histograms(job, node_index, larger_child, NO_INDEX)
        if nodes[smaller_child].can_split:
            _request_histograms(job, NO_INDEX, smaller_child, NO_INDEX)


@inline
def _request_histograms(
    job: GrowerJob, parent_index: int, node_index: int, sibling_index: int
) -> None:
    node = job.state.nodes[node_index]
    if node.needs_fine_bins:
        n_partials = _count_column_tasks(job, node.count)
    else:
        n_partials = _count_partials(job, node.count)
    is_wide = len(job.quantized_words) > 1
    frontier.add_request(job.state, parent_index, node_index, sibling_index, n_partials, is_wide)


@inline
def _count_column_tasks(job: GrowerJob, n_rows: int) -> int:
    """Return the number of tasks that share a pass over `n_rows` rows of one column."""
    return int(min(job.shards.n_shards, n_rows // _ROWS_PER_COLUMN_TASK + 1))


@inline
def _count_partials(job: GrowerJob, n_rows: int) -> int:
    """Return the number of tasks that share the `n_rows` rows of each tile.

    With few tiles, rows are divided until the number of tasks is a multiple of the number of
    threads, provided that each partial histogram has enough rows to amortize its cost.
    """
    n_tiles = job.tiles.n_tiles
    n_threads = _get_thread_count(job)
    n_balanced = 1 if n_tiles >= 2 * n_threads else n_threads // math.gcd(n_threads, n_tiles)
    if n_tiles <= 2 * n_threads and n_rows >= n_threads * _MIN_ROWS_FOR_SHARD_AFFINITY:
        n_balanced = n_threads
    n_tile_features = job.tiles.feature_starts[1]
    n_tile_bins = job.tiles.histogram_offsets[n_tile_features]
    partial_cost = _PARTIAL_FIXED_COST + _PARTIAL_COST_PER_BIN * n_tile_bins
    n_amortized = n_rows * n_tile_features // partial_cost
    return int(max(1, min(n_balanced, n_amortized, job.shards.n_shards)))


@inline
def _select_allowed_features(job: GrowerJob) -> None:
    """Apply interaction constraints and feature sampling to each node of the new batch."""
    state = job.state
    groups = job.constraints.interaction_groups
    n_sampled = job.params.n_sampled_features
    if len(groups) or n_sampled < len(job.constraints.is_categorical):
        for search_index in range(2 * state.counters[0].n_requests):
            node_index = get_search_node_index(state.requests[search_index // 2], search_index)
            if node_index != NO_INDEX and state.nodes[node_index].can_split:
                is_allowed = job.candidates.is_allowed[search_index]
                select_node_features(state.nodes, node_index, groups, n_sampled, is_allowed)


@inline
def _list_tasks(job: GrowerJob) -> int:
    """Write the current phase's tasks to `job.tasks`, and return their number.

    The scheduler assigns tasks to threads round-robin. Requests whose tasks divide evenly among the
    threads come first, so that each thread gets the shards and tiles that are in its cache.
    """
    n_tasks = 0
    n_threads = _get_thread_count(job)
    for is_uneven in range(2):
        for request_index in range(job.state.counters[0].n_requests):
            n_subtasks = _count_subtasks(job, job.state.requests[request_index])
            if (n_subtasks % n_threads > 0) == is_uneven:
                for subtask in range(n_subtasks):
                    new_task = job.tasks[n_tasks]
                    new_task.request_index = request_index
                    new_task.subtask = subtask
                    new_task.n_subtasks = n_subtasks
                    n_tasks += 1
    return n_tasks


@inline
def _count_subtasks(job: GrowerJob, request: Record) -> int:
    """Return the number of tasks that `request` has in the current phase."""
    phase = job.state.counters[0].phase
    is_single_feature = request.fine_feature != NO_INDEX
    if phase == PARTITION_PHASE and request.parent != NO_INDEX:
        return _count_column_tasks(job, job.state.nodes[request.parent].count)
    if phase == BUILD_PHASE:
        return int(request.n_partials * (1 if is_single_feature else job.tiles.n_tiles))
    if phase == MERGE_PHASE and (request.n_partials > 1 or job.params.is_distributed):
        return 1 if is_single_feature else _get_thread_count(job)
    return 0
