"""Row-major binned features for histogram building, in tiles whose histograms fit in cache.

A *tile* is a range of consecutive features. Its rows are summed into a per-thread array of int64
*accumulators*, which is then flushed to the node's histogram.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import (
    Array,
    allocate_aligned_zeros,
    ceil_div,
    compute_offsets,
    round_up,
)
from gbdt_fast.engine.binning.bins import BIN_LIMIT, Bins
from gbdt_fast.engine.jit.compiler import by_reference, entry_point, inline, task
from gbdt_fast.engine.jit.intrinsics import flush_marginal_sums
from gbdt_fast.engine.jit.numerics import fill
from gbdt_fast.engine.parallel.scheduler import run_tasks

MAX_TILE_FEATURES = 32
"""A dense tile's row is then half a cache line, and its accumulators about fill an L1 cache."""
FEATURE_STRIDE = BIN_LIMIT + 8
"""Accumulators per byte of a dense row. The extra cache line spreads low bins over cache sets."""
ENTRY_GROUP_SIZE = 8
"""A sparse row's entries are padded to a multiple of this, to make their loop predictable."""
DENSE_ENTRY_COUNT = 1 << 40
"""The `Tiles.n_entries` of a dense feature: more than any row count."""
COARSE_BINS = 16
"""The bin count of a coarse feature, including the missing bin. Two such features fit in a byte."""

_MIN_TILE_FEATURES = 4
"""Dense tiles are not made narrower than this to provide one per thread."""
_MAX_FEATURE_PARALLEL_ROWS = 1 << 16
"""Up to this row count, each thread gets its own tiles even if fewer tiles would fit in cache."""
_PAIRING_ROW_THRESHOLD = 1 << 12
"""Above this row count, packing two features in a byte saves more than unpacking costs."""
_TRANSPOSE_BLOCK_ROWS = 1024

_MIN_ENTRIES_PER_TILE_ROW = 8
"""Every sparse tile visits every row, so each further tile needs this many entries per row."""
_SPARSE_TILE_ACCUMULATORS = 1 << 17
"""The target size of a sparse tile: about an L2 cache."""
_BIN_COST_IN_ENTRIES = 10
"""Per tree, scanning a histogram bin costs about as much as summing this many sparse entries."""

_NO_PARTNER = -1


@by_reference
class Tiles(NamedTuple):
    """The bins of every feature, by row: in `dense`, or `row_starts` and `entry_accumulators`."""

    n_tiles: int
    feature_starts: Array
    """The first feature of each tile, and then the feature count."""
    n_bins: Array
    histogram_offsets: Array
    """The start of each feature in a histogram, and then the histogram's size."""
    accumulator_offsets: Array
    """The start of each feature in its tile's accumulators."""
    n_accumulators: int
    """An upper bound on the accumulator count of any tile."""
    n_entries: Array
    """The number of rows with an entry for each feature, or `DENSE_ENTRY_COUNT`."""
    zero_bins: Array
    """Each feature's bin for the rows that have no entry."""
    dense: Array = np.empty((0, 0, 0), np.uint8)
    """uint8, shape (n_tiles, >= n_rows, bytes per row)."""
    byte_widths: Array = np.empty(0, np.int64)
    """The number of bytes per row that each dense tile uses."""
    byte_layout: Array = np.empty((0, 2), np.int64)
    """Shape (n_features, 2): each feature's byte index and partner. See `_assign_bytes`."""
    row_starts: Array = np.empty((0, 0), np.int64)
    """Shape (n_tiles, n_rows + 1): the start of each row in `entry_accumulators`."""
    entry_accumulators: Array = np.empty(0, np.uint32)
    """The index of the accumulator that each sparse entry adds to."""


def build_tiles(bins: Bins, n_bins: Array, is_coarse: Array, n_threads: int) -> Tiles:
    """Transpose `bins` into tiles, reducing the features in `is_coarse` to `COARSE_BINS` bins.

    `n_bins` is each feature's bin count in `bins`, including the missing bin.
    """
    remapping = _BinRemapping(_build_coarse_bin_table(), n_bins * is_coarse)
    build = _build_sparse_tiles if bins.is_sparse else _build_dense_tiles
    return build(bins, np.where(is_coarse, COARSE_BINS, n_bins), remapping, n_threads)


def describe_columns_as_tiles(n_bins: Array) -> Tiles:
    """Describe each column of a `Bins` as a one-feature tile, with a histogram offset of 0."""
    n_features = len(n_bins)
    zeros = np.zeros(n_features + 1, np.int64)
    return Tiles(
        n_tiles=n_features,
        feature_starts=np.arange(n_features + 1),
        n_bins=n_bins,
        histogram_offsets=zeros,
        accumulator_offsets=zeros,
        n_accumulators=FEATURE_STRIDE,
        n_entries=np.full(n_features, DENSE_ENTRY_COUNT),
        zero_bins=zeros,
    )


@inline
def get_first_fine_bin(coarse_bin: int, n_bins: int) -> int:
    """Return the first of a feature's `n_bins` fine bins that maps to `coarse_bin` (at least 1).

    The lowest and highest non-missing bins each have a coarse bin of their own. Between them the
    boundaries follow the smoothstep 3t^2 - 2t^3, so that coarse bins are narrow in the tails.
    """
    n_steps = COARSE_BINS - 3
    step = min(max(coarse_bin - 2, 0), n_steps)
    return coarse_bin + (n_bins - COARSE_BINS) * step**2 * (3 * n_steps - 2 * step) // n_steps**3


class _BinRemapping(NamedTuple):
    """Bin `b` of feature `f` in `Bins` becomes `table[table_rows[f], b]` in the tiles."""

    table: Array
    table_rows: Array


@functools.cache
def _build_coarse_bin_table() -> Array:
    """Return the table of coarse bins, indexed by `[n_bins, fine_bin]`. Row 0 is the identity."""
    table = np.tile(np.arange(BIN_LIMIT, dtype=np.uint8), (BIN_LIMIT + 1, 1))
    _write_coarse_bins(table)
    return table


@entry_point
def _write_coarse_bins(table: Array) -> None:
    for n_bins in range(COARSE_BINS, len(table)):
        for coarse_bin in range(1, COARSE_BINS):
            fill(table[n_bins, get_first_fine_bin(coarse_bin, n_bins) :], coarse_bin)


def _build_dense_tiles(
    bins: Bins, n_bins: Array, remapping: _BinRemapping, n_threads: int
) -> Tiles:
    n_features = len(n_bins)
    n_tiles = _choose_dense_tile_count(bins.n_rows, n_features, n_threads)
    feature_starts = np.arange(n_tiles + 1) * n_features // n_tiles
    allow_pairs = bins.n_rows > _PAIRING_ROW_THRESHOLD
    byte_layout = np.full((n_features, 2), _NO_PARTNER)
    accumulator_offsets = np.empty(n_features, np.int64)
    byte_widths = []
    for start, stop in itertools.pairwise(feature_starts):
        n_bytes = _assign_bytes(n_bins, range(start, stop), byte_layout, allow_pairs)
        byte_widths.append(n_bytes)
        accumulator_offsets[start:stop] = _assign_accumulators(
            n_bins[start:stop], byte_layout[start:stop, 0], n_bytes
        )
    # A power of two, so that no row straddles two cache lines.
    row_bytes = 1 << (max(byte_widths) - 1).bit_length()
    tiles = describe_columns_as_tiles(n_bins)._replace(
        n_tiles=n_tiles,
        feature_starts=feature_starts,
        histogram_offsets=compute_offsets(n_bins),
        accumulator_offsets=accumulator_offsets,
        n_accumulators=round_up(int(accumulator_offsets.max()) + FEATURE_STRIDE, 8),
        dense=allocate_aligned_zeros((n_tiles, round_up(bins.n_rows, 64), row_bytes), np.uint8),
        byte_widths=np.array(byte_widths),
        byte_layout=byte_layout,
    )
    n_blocks = ceil_div(bins.n_rows, _TRANSPOSE_BLOCK_ROWS)
    run_tasks(_transpose_block, (bins, remapping, tiles), n_blocks, n_threads)
    return tiles


def _choose_dense_tile_count(n_rows: int, n_features: int, n_threads: int) -> int:
    """Prefer a multiple of `n_threads`, unless many rows and few features favor row parallelism."""
    min_tiles = ceil_div(n_features, MAX_TILE_FEATURES)
    if n_rows > _MAX_FEATURE_PARALLEL_ROWS and min_tiles < n_threads:
        return min_tiles
    return max(min_tiles, min(round_up(min_tiles, n_threads), n_features // _MIN_TILE_FEATURES))


def _assign_bytes(n_bins: Array, features: range, byte_layout: Array, allow_pairs: bool) -> int:
    """Fill `byte_layout` for the `features` of one tile, and return the tile's bytes per row.

    Two features whose bin counts multiply to at most 256 can share a byte, and therefore one
    addition per row. The first contributes `bin * n_bins[partner]` to the byte, and its partner
    just `bin`. Only the first records a partner; all other features keep `_NO_PARTNER`.
    """
    unassigned = sorted(features, key=n_bins.__getitem__)
    n_bytes = 0
    while unassigned:
        largest = unassigned.pop()
        byte_layout[largest, 0] = n_bytes
        if allow_pairs and unassigned and n_bins[largest] * n_bins[unassigned[0]] <= BIN_LIMIT:
            byte_layout[unassigned.pop(0)] = n_bytes, largest
        n_bytes += 1
    return n_bytes


def _assign_accumulators(n_bins: Array, byte_indices: Array, n_bytes: int) -> Array:
    """Return the accumulator offset of each feature of one tile.

    An unpaired feature uses its byte's accumulators. Paired features get separate ones after those
    of all the bytes, which `unpack_feature_pair` fills.
    """
    is_paired = np.bincount(byte_indices)[byte_indices] > 1
    paired_offsets = n_bytes * FEATURE_STRIDE + compute_offsets(n_bins * is_paired)[:-1]
    return np.where(is_paired, paired_offsets, byte_indices * FEATURE_STRIDE)


@task
def _transpose_block(job: tuple[Bins, _BinRemapping, Tiles], block: int, _worker: int) -> None:
    bins, remapping, tiles = job
    start = block * _TRANSPOSE_BLOCK_ROWS
    stop = min((block + 1) * _TRANSPOSE_BLOCK_ROWS, bins.n_rows)
    for tile in range(len(tiles.dense)):
        out = tiles.dense[tile, start:stop]
        for feature in range(tiles.feature_starts[tile], tiles.feature_starts[tile + 1]):
            byte_index = np.uint64(tiles.byte_layout[feature, 0])
            partner = tiles.byte_layout[feature, 1]
            multiplier = 1 if partner < 0 else tiles.n_bins[partner]
            column = bins.dense[feature, start:stop]
            bin_map = remapping.table[remapping.table_rows[feature]]
            for row in range(len(column)):
                out[row, byte_index] += bin_map[column[row]] * multiplier


@inline
def unpack_feature_pair(tiles: Tiles, feature: int, accumulators: Array) -> None:
    """If `feature` has a partner, move their byte's joint histogram into their two marginals."""
    partner = tiles.byte_layout[feature, 1]
    if partner >= 0:
        joint_sums = accumulators[tiles.byte_layout[feature, 0] * FEATURE_STRIDE :]
        feature_sums = accumulators[tiles.accumulator_offsets[feature] :]
        partner_sums = accumulators[tiles.accumulator_offsets[partner] :]
        n_partner_bins = tiles.n_bins[partner]
        if n_partner_bins == COARSE_BINS:
            flush_marginal_sums(joint_sums, feature_sums, partner_sums)
            return
        for bin_index in range(tiles.n_bins[feature]):
            joint_row = joint_sums[bin_index * n_partner_bins : (bin_index + 1) * n_partner_bins]
            row_sum = 0
            for partner_bin in range(n_partner_bins):
                value = joint_row[partner_bin]
                joint_row[partner_bin] = 0
                partner_sums[partner_bin] += value
                row_sum += value
            feature_sums[bin_index] += row_sum


def _build_sparse_tiles(
    bins: Bins, n_bins: Array, remapping: _BinRemapping, n_threads: int
) -> Tiles:
    histogram_offsets = compute_offsets(n_bins)
    feature_starts = _partition_sparse_features(bins, histogram_offsets, n_threads)
    tile_offsets = histogram_offsets[feature_starts]
    n_bin_accumulators = round_up(max(int(np.diff(tile_offsets).max()), BIN_LIMIT), 8)

    rows_by_tile = np.split(bins.entry_rows, bins.entry_starts[feature_starts[1:-1]])
    row_lengths = [np.bincount(rows, minlength=bins.n_rows + 1) for rows in rows_by_tile]
    padded_lengths = np.add(row_lengths, ENTRY_GROUP_SIZE - 1) & -ENTRY_GROUP_SIZE
    row_stops = np.cumsum(padded_lengths).reshape(len(rows_by_tile), -1)
    del padded_lengths  # It is as large as `row_starts`, which is allocated next.
    # Padding entries add to extra accumulators that are never read.
    n_accumulators = n_bin_accumulators + ENTRY_GROUP_SIZE
    padding = np.arange(n_bin_accumulators, n_accumulators, dtype=np.uint32)

    tiles = Tiles(
        n_tiles=len(rows_by_tile),
        feature_starts=feature_starts,
        n_bins=n_bins,
        histogram_offsets=histogram_offsets,
        accumulator_offsets=(
            histogram_offsets[:-1] - tile_offsets[:-1].repeat(np.diff(feature_starts))
        ),
        n_accumulators=n_accumulators,
        n_entries=np.diff(bins.entry_starts),
        zero_bins=remapping.table[remapping.table_rows, bins.zero_bins].astype(np.int64),
        row_starts=np.append(0, row_stops)[:-1].reshape(row_stops.shape),
        entry_accumulators=np.tile(padding, row_stops[-1, -1] // ENTRY_GROUP_SIZE),
    )
    _transpose_entries(bins, remapping, tiles, row_stops)
    return tiles


def _partition_sparse_features(bins: Bins, histogram_offsets: Array, n_threads: int) -> Array:
    """Return the `feature_starts` of tiles of equal cost: few, since each visits every row."""
    max_extra_tiles = len(bins.entry_bins) // (bins.n_rows * _MIN_ENTRIES_PER_TILE_ROW)
    n_tiles = 1 + min(max_extra_tiles, histogram_offsets[-1] // _SPARSE_TILE_ACCUMULATORS)
    if n_tiles > 1 or bins.n_rows <= _MAX_FEATURE_PARALLEL_ROWS:
        n_tiles = round_up(n_tiles, n_threads)
    cumulative_costs = bins.entry_starts + _BIN_COST_IN_ENTRIES * histogram_offsets
    cost_boundaries = np.arange(n_tiles + 1) * cumulative_costs[-1] // n_tiles
    return np.unique(cumulative_costs.searchsorted(cost_boundaries))


@entry_point
def _transpose_entries(
    bins: Bins, remapping: _BinRemapping, tiles: Tiles, row_stops: Array
) -> None:
    """Fill each row of `tiles.entry_accumulators` backward, decrementing `row_stops`."""
    for tile in range(tiles.n_tiles):
        for feature in range(tiles.feature_starts[tile], tiles.feature_starts[tile + 1]):
            offset = tiles.accumulator_offsets[feature]
            bin_map = remapping.table[remapping.table_rows[feature]]
            for entry in range(bins.entry_starts[feature], bins.entry_starts[feature + 1]):
                row = bins.entry_rows[entry]
                row_stops[tile, row] -= 1
                accumulator = offset + bin_map[bins.entry_bins[entry]]
                tiles.entry_accumulators[row_stops[tile, row]] = accumulator
