"""The row indices of each node, and the kernel that partitions them between its children.

Chunks of rows are assigned to shards round-robin, so that sorted data is spread evenly. A node owns
one contiguous range of each shard's row indices. Each range is partitioned independently, so
threads share no memory.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, allocate_aligned_zeros, ceil_div
from gbdt_fast.engine.jit.compiler import by_reference, inline, kernel
from gbdt_fast.engine.jit.intrinsics import prefetch, shuffle_x8
from gbdt_fast.engine.parallel.scheduler import plan_row_chunks

PREFETCH_DISTANCE = 128
"""How many rows ahead the loops prefetch. Each shard's row indices have this much padding."""

_ROWS_PER_SHARD = 1 << 14
"""There is at most one shard for this many rows, to the nearest whole shard."""

# Lookup tables, indexed by an 8-bit mask of rows: the number of set bits, and the stable
# permutation that moves the rows with a set bit to the front, one byte per position.
_MASK_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_POPCOUNT = _MASK_BITS.sum(axis=1)
_COMPRESS_ORDER = np.argsort(-_MASK_BITS, kind="stable").astype(np.uint8).view(np.uint64).ravel()


@by_reference
class Shards(NamedTuple):
    """The row indices of every node, divided into shards."""

    n_shards: int
    chunk_size: int
    row_indices: Array
    """uint32 (n_shards, shard size), grouped by node and ascending within each node."""
    right_buffers: Array
    """uint32 (n_threads, shard size): temporary storage for the rows of a right child."""
    row_ranges: Array
    """(n_shards, n_nodes, 2): the start and stop of each node in `row_indices`."""


def allocate_shards(n_rows: int, max_nodes: int, n_threads: int) -> Shards:
    """Allocate at most one shard per thread. The quantizer fills in the root's rows."""
    chunk_size, n_chunks = plan_row_chunks(n_rows)
    n_shards = max(1, min(n_threads, n_chunks, round(n_rows / _ROWS_PER_SHARD)))
    shard_size = ceil_div(n_chunks, n_shards) * chunk_size
    return Shards(
        n_shards=n_shards,
        chunk_size=chunk_size,
        row_indices=allocate_aligned_zeros((n_shards, shard_size + PREFETCH_DISTANCE), np.uint32),
        right_buffers=allocate_aligned_zeros((n_threads, shard_size), np.uint32),
        row_ranges=np.zeros((n_shards, max_nodes, 2), np.int64),
    )


@inline
def get_shard_index(shards: Shards, row: int) -> int:
    """Return the index of the shard that holds `row`."""
    return row // shards.chunk_size % shards.n_shards


@kernel
def partition_rows(
    shards: Shards,
    shard: int,
    node_index: int,
    left_child: int,
    column: Array,
    goes_right: Array,
    should_prefetch: bool,
    worker: int,
) -> None:
    """Stably partition a node's rows in one shard, and set the row ranges of its two children.

    `column` has the split feature's bin for every row, and `goes_right` is 1 for the bins of the
    right child. Prefetching is only faster if `column` is not in the CPU cache.

    A branch per row would be mispredicted half of the time. Instead, each group of eight rows is
    written to both outputs, with the rows that belong there first. Each output then advances by the
    number of those rows, and the next group overwrites the rest (in parentheses):

        rows                 10  11  12  13  14  15  16  17
        goes right            0   1   0   0   1   1   0   0
        to the right buffer  11  14  15 (10  12  13  16  17)    advance by 3
        left, in place       10  12  13  16  17 (11  14  15)    advance by 5

    Finally the right buffer is copied back, after the left rows.
    """
    row_ranges = shards.row_ranges[shard]
    right_buffer = shards.right_buffers[worker]
    start, stop = row_ranges[node_index, 0], row_ranges[node_index, 1]
    rows = shards.row_indices[shard, start:stop]
    prefetch_rows = shards.row_indices[shard, start + PREFETCH_DISTANCE :]
    n_right = 0
    n_vectorized = len(rows) & ~7
    for index in range(0, n_vectorized, 8):
        if should_prefetch:
            for lane in range(8):
                prefetch(column, np.uint64(prefetch_rows[np.uint64(index + lane)]))
        right_mask = 0
        for lane in range(8):
            right_mask += goes_right[column[rows[np.uint64(index + lane)]]] << lane
        shuffle_x8(rows, index, _COMPRESS_ORDER[np.uint8(right_mask)], right_buffer, n_right)
        shuffle_x8(rows, index, _COMPRESS_ORDER[np.uint8(~right_mask)], rows, index - n_right)
        n_right += _POPCOUNT[np.uint8(right_mask)]
    for index in range(n_vectorized, len(rows)):
        row = rows[index]
        rows[index - n_right] = row
        right_buffer[n_right] = row
        n_right += goes_right[column[row]]
    n_left = len(rows) - n_right
    right_rows = rows[n_left:]
    for index in range(len(right_rows)):
        right_rows[index] = right_buffer[index]
    row_ranges[left_child, 0], row_ranges[left_child, 1] = start, start + n_left
    row_ranges[left_child + 1, 0], row_ranges[left_child + 1, 1] = start + n_left, stop
