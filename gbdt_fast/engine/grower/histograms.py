"""Histogram construction, merging and subtraction.

Histograms are *cumulative*: bin `b` of a feature holds the sums over bins 0 to `b`. Those are the
sums of the left child for the bin threshold `b`. Subtraction preserves the property, so only the
smaller child needs a prefix sum. For example, in the count channel:

    smaller child, per bin        1   0   2   1
    smaller child, cumulative     1   1   3   4
    parent, cumulative            3   5   9  12
    larger child, by subtraction  2   4   6   8

A histogram has three int64 channels (gradient, hessian, count), or is *packed*: one word per bin,
in the first channel only. It is packed if the node has so few rows, or the feature so few entries,
that the word cannot overflow. A sparse feature's histogram omits the rows that have no entry.
"""

from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import CACHE_LINE_BYTES, Array
from gbdt_fast.engine.binning.tiles import (
    DENSE_ENTRY_COUNT,
    ENTRY_GROUP_SIZE,
    FEATURE_STRIDE,
    MAX_TILE_FEATURES,
    Tiles,
    unpack_feature_pair,
)
from gbdt_fast.engine.grower.fixed_point import (
    MAX_PACKED_ROWS,
    PACKED_LAYOUT,
    BitLayout,
    get_bit_layout,
    unpack_word,
)
from gbdt_fast.engine.grower.partition import PREFETCH_DISTANCE, Shards
from gbdt_fast.engine.jit.compiler import inline, inline_view, kernel
from gbdt_fast.engine.jit.intrinsics import prefetch, prefix_sum_int64x8
from gbdt_fast.engine.jit.numerics import fill

N_CHANNELS = 3
"""Channels 0, 1 and 2 hold the sums of gradients, the sums of hessians and the row counts."""

_HALF_FULL_BIT = (MAX_PACKED_ROWS + 1) // 2
"""The highest bit of a word's count field, which is set from half of its capacity."""
_UNROLL_FACTOR = 4

type Sums = tuple[int, int, int]
"""`(sum_gradients, sum_hessians, count)`, in quantized units."""


class NodeHistograms(NamedTuple):
    """The histograms of all features in one node: a slot of the pool, and its storage format."""

    channels: Array
    max_packed_entries: int
    """A feature's histogram is packed if it has at most this many entries in the whole dataset."""


class FeatureHistogram(NamedTuple):
    """The histogram of one feature: `channels[:, offset : offset + n_bins]`."""

    channels: Array
    offset: int
    n_bins: int
    is_packed: bool


class HistogramTask(NamedTuple):
    """The rows and features that one task sums: one tile, over a node's rows in some shards."""

    node_index: int
    tile: int
    shard_start: int
    shard_stop: int
    column: Array
    """The fine bin of every row if the tile is a single column, and otherwise empty."""


@inline
def compute_max_packed_entries(n_rows: int, is_wide: bool) -> int:
    """Return `NodeHistograms.max_packed_entries` for a node with `n_rows` rows."""
    if is_wide:
        return -1
    return MAX_PACKED_ROWS if n_rows > MAX_PACKED_ROWS else DENSE_ENTRY_COUNT


@inline_view
def get_feature_histogram(
    histograms: NodeHistograms, tiles: Tiles, feature: int
) -> FeatureHistogram:
    """Return a view of one feature's histogram."""
    index = np.uint64(feature)
    is_packed = tiles.n_entries[index] <= histograms.max_packed_entries
    return FeatureHistogram(
        histograms.channels, tiles.histogram_offsets[index], tiles.n_bins[index], is_packed
    )


@kernel
def build_tile_histograms(
    tiles: Tiles,
    shards: Shards,
    task: HistogramTask,
    quantized_words: Array,
    accumulators: Array,
    out: NodeHistograms,
) -> None:
    """Build the cumulative histograms of one tile's features in `out`.

    `quantized_words` has the shape (1, n_rows) if packed, and (2, n_rows) if wide. `accumulators`
    must be zero on entry, and is zero again on return.

    An accumulator overflows after 8,191 rows. So rows are added in blocks of 4,095, and after each
    block a feature is flushed to `out` if any of its accumulators counts 4,096 rows or more. The
    others count at most 4,095, and reach at most 8,190 by the next check.
    """
    tile = task.tile
    feature_start = tiles.feature_starts[tile]
    feature_stop = tiles.feature_starts[tile + 1]
    all_packed = True
    for feature in range(feature_start, feature_stop):
        histogram = get_feature_histogram(out, tiles, feature)
        all_packed &= histogram.is_packed
        for channel in range(0 if histogram.is_packed else N_CHANNELS):
            fill(out.channels[channel, histogram.offset : histogram.offset + histogram.n_bins], 0)
    block_size = 1 << 62 if all_packed else _HALF_FULL_BIT - 1
    for word_index in range(len(quantized_words)):
        layout = get_bit_layout(word_index, len(quantized_words))
        for shard in range(task.shard_start, task.shard_stop):
            range_start, range_stop = shards.row_ranges[shard, task.node_index]
            for block_start in range(range_start, range_stop, block_size):
                rows = shards.row_indices[shard, block_start:]
                n_rows = min(block_size, range_stop - block_start)
                words = quantized_words[word_index]
                if len(task.column):
                    _accumulate_column(task.column, rows, n_rows, words, accumulators)
                elif len(tiles.dense):
                    width = tiles.byte_widths[tile]
                    _accumulate_dense(tiles.dense[tile], width, rows, n_rows, words, accumulators)
                else:
                    row_starts = tiles.row_starts[tile]
                    entries = tiles.entry_accumulators
                    _accumulate_sparse(row_starts, entries, rows, n_rows, words, accumulators)
                if layout.count_mask and not all_packed:  # A wide gradient word cannot overflow.
                    _flush_accumulators(tiles, tile, accumulators, layout, False, out)
        _flush_accumulators(tiles, tile, accumulators, layout, True, out)
    for feature in range(feature_start, feature_start if all_packed else feature_stop):
        _make_cumulative(get_feature_histogram(out, tiles, feature))


@kernel
def _accumulate_dense(
    bins: Array, width: int, rows: Array, n_rows: int, words: Array, accumulators: Array
) -> None:
    """Add the word of each of `rows[:n_rows]` to one accumulator per byte of its tile row.

    This is the hottest loop of training. Without prefetching and unrolling, it is:

        for row in rows[:n_rows]:
            for byte in range(width):
                accumulators[byte * FEATURE_STRIDE + bins[row, byte]] += words[row]

    A byte holds one feature or a bundle of two. The inner loops have constant bounds so that LLVM
    unrolls them: with `width = 10`, two groups add bytes 0 to 7, and the remainder loop 9 and 8.
    """
    row_bytes = np.uint64(bins.shape[1])
    stride = np.uint64(FEATURE_STRIDE)
    for row in rows[: min(n_rows, PREFETCH_DISTANCE)]:
        prefetch(bins, row * row_bytes)
        prefetch(words, np.uint64(row))
    for index in range(n_rows):
        prefetch_row = np.uint64(rows[index + PREFETCH_DISTANCE])
        prefetch(bins, prefetch_row * row_bytes)
        prefetch(words, prefetch_row)
        row_bins = bins[rows[index]]
        word = words[rows[index]]
        for group in range(MAX_TILE_FEATURES // _UNROLL_FACTOR):
            if (group + 1) * _UNROLL_FACTOR > width:
                break
            for byte in range(group * _UNROLL_FACTOR, (group + 1) * _UNROLL_FACTOR):
                accumulators[np.uint64(byte) * stride + row_bins[np.uint64(byte)]] += word
        for remainder_index in range(_UNROLL_FACTOR - 1):
            if remainder_index < width % _UNROLL_FACTOR:
                byte = width - 1 - remainder_index
                accumulators[np.uint64(byte) * stride + row_bins[np.uint64(byte)]] += word


@kernel
def _accumulate_column(
    column: Array, rows: Array, n_rows: int, words: Array, accumulators: Array
) -> None:
    """Add the word of each of `rows[:n_rows]` to the accumulator of its bin in `column`."""
    for index in range(n_rows):
        prefetch_row = np.uint64(rows[index + PREFETCH_DISTANCE])
        prefetch(column, prefetch_row)
        prefetch(words, prefetch_row)
        accumulators[column[rows[index]]] += words[rows[index]]


@kernel
def _accumulate_sparse(
    row_starts: Array, entries: Array, rows: Array, n_rows: int, words: Array, accumulators: Array
) -> None:
    """Add the word of each of `rows[:n_rows]` to the accumulators that its CSR entries index.

    Prefetching has two stages: a row's offset, and at half the distance its first entries.
    """
    for index in range(n_rows):
        prefetch_row = rows[index + PREFETCH_DISTANCE]
        prefetch_entry = row_starts[rows[index + PREFETCH_DISTANCE // 2]]
        prefetch(row_starts, np.uint64(prefetch_row))
        prefetch(words, np.uint64(prefetch_row))
        for cache_line in range(3):
            prefetch(entries, prefetch_entry + cache_line * CACHE_LINE_BYTES // entries.itemsize)
        row = rows[index]
        word = words[row]
        start = np.uint64(row_starts[row])
        stop = np.uint64(row_starts[row + 1])
        while start != stop:
            for entry in range(ENTRY_GROUP_SIZE):
                accumulators[entries[start + np.uint64(entry)]] += word
            start += np.uint64(ENTRY_GROUP_SIZE)


@kernel
def _flush_accumulators(
    tiles: Tiles,
    tile: int,
    accumulators: Array,
    layout: BitLayout,
    is_final: bool,
    out: NodeHistograms,
) -> None:
    """Move a tile's accumulated words into `out`, and zero them.

    Bundled features are separated first. Unless `is_final`, only the features with a half-full
    accumulator are moved. A packed histogram is made cumulative in the same pass.
    """
    feature_start = tiles.feature_starts[tile]
    feature_stop = tiles.feature_starts[tile + 1]
    for feature in range(feature_start, feature_stop if len(tiles.dense) else feature_start):
        unpack_feature_pair(tiles, feature, accumulators)
    for feature in range(feature_start, feature_stop):
        histogram = get_feature_histogram(out, tiles, feature)
        offset = tiles.accumulator_offsets[feature]
        source = accumulators[offset : offset + histogram.n_bins]
        if is_final and histogram.is_packed:
            target = histogram.channels[0, histogram.offset :]
            total = 0
            for bin_index in range(0, len(source) - 7, 8):
                total = prefix_sum_int64x8(source, bin_index, target, total)
            for bin_index in range(len(source) & ~7, len(source)):
                total += source[bin_index]
                target[bin_index] = total
            fill(source, 0)
        elif is_final or (
            tiles.n_entries[feature] > MAX_PACKED_ROWS
            and _reduce_bitwise_or(source) & _HALF_FULL_BIT
        ):
            _unpack_and_add(histogram, source, layout, 1)
            fill(source, 0)


@inline
def _reduce_bitwise_or(words: Array) -> int:
    bits = 0
    for index in range(len(words)):
        bits |= words[index]
    return bits


@inline
def _make_cumulative(histogram: FeatureHistogram) -> None:
    """Replace each channel with its prefix sums. A packed histogram is cumulative already."""
    gradients = histogram.channels[0, histogram.offset :]
    hessians = histogram.channels[1, histogram.offset :]
    counts = histogram.channels[2, histogram.offset :]
    sum_gradients, sum_hessians, count = 0, 0, 0
    for bin_index in range(0 if histogram.is_packed else histogram.n_bins):
        sum_gradients += gradients[bin_index]
        sum_hessians += hessians[bin_index]
        count += counts[bin_index]
        gradients[bin_index] = sum_gradients
        hessians[bin_index] = sum_hessians
        counts[bin_index] = count


@inline
def _unpack_and_add(
    histogram: FeatureHistogram, words: Array, layout: BitLayout, sign: int
) -> None:
    """Add (`sign` 1) or subtract (-1) one word per bin to a three-channel histogram."""
    gradients = histogram.channels[0, histogram.offset :]
    hessians = histogram.channels[1, histogram.offset :]
    counts = histogram.channels[2, histogram.offset :]
    for bin_index in range(histogram.n_bins):
        gradient, hessian, count = unpack_word(words[bin_index], layout)
        gradients[bin_index] += gradient if sign > 0 else -gradient
        hessians[bin_index] += hessian if sign > 0 else -hessian
        counts[bin_index] += count if sign > 0 else -count


@inline
def add_histograms(
    target: NodeHistograms,
    source: NodeHistograms,
    tiles: Tiles,
    feature_start: int,
    feature_stop: int,
    sign: int,
) -> None:
    """Add `source` to `target` (`sign` 1) or subtract it (-1), for a range of features.

    A packed target requires a packed source. Consecutive features with the same storage format are
    processed in one loop.
    """
    feature = feature_start
    while feature < feature_stop:
        first_target = get_feature_histogram(target, tiles, feature)
        first_source = get_feature_histogram(source, tiles, feature)
        n_bins = first_target.n_bins
        feature += 1
        while (
            feature < feature_stop
            and (tiles.n_entries[feature] <= target.max_packed_entries) == first_target.is_packed
            and (tiles.n_entries[feature] <= source.max_packed_entries) == first_source.is_packed
        ):
            n_bins += tiles.n_bins[feature]
            feature += 1
        target_bins = FeatureHistogram(
            first_target.channels, first_target.offset, n_bins, first_target.is_packed
        )
        _add_bins(target_bins, first_source, sign)


@inline
def _add_bins(target: FeatureHistogram, source: FeatureHistogram, sign: int) -> None:
    """Add or subtract `target.n_bins` consecutive bins, which may span several features."""
    if source.is_packed and not target.is_packed:
        _unpack_and_add(target, source.channels[0, source.offset :], PACKED_LAYOUT, sign)
        return
    for channel in range(1 if target.is_packed else N_CHANNELS):
        target_sums = target.channels[channel, target.offset :]
        source_sums = source.channels[channel, source.offset :]
        for index in range(target.n_bins):
            target_sums[index] += source_sums[index] if sign > 0 else -source_sums[index]


@inline
def read_bin(histogram: FeatureHistogram, bin_index: int) -> Sums:
    """Return the cumulative sums that are stored at `bin_index`."""
    channels = histogram.channels
    index = np.uint64(histogram.offset + bin_index)
    if histogram.is_packed:
        return unpack_word(channels[0, index], PACKED_LAYOUT)
    return channels[0, index], channels[1, index], channels[2, index]
