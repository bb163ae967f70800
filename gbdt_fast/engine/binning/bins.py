"""Column-major binned features, and the kernels that map values to bins.

Bin 0 holds missing values. Bin `1 + k` holds the values that exceed exactly `k` edges.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import (
    CACHE_LINE_BYTES,
    Array,
    allocate_aligned_zeros,
    ceil_div,
    compute_offsets,
    round_up,
)
from gbdt_fast.engine.binning.feature_matrix import (
    ColumnViews,
    Matrix,
    get_shape,
    is_sparse,
    view_columns,
)
from gbdt_fast.engine.jit.compiler import by_reference, entry_point, inline, inline_view, task
from gbdt_fast.engine.jit.intrinsics import (
    SEARCH_WIDTH,
    count_at_least,
    load_scalar,
    prefetch_address,
)
from gbdt_fast.engine.jit.numerics import fill
from gbdt_fast.engine.parallel.scheduler import run_tasks

MISSING_BIN = 0
BIN_LIMIT = 256
"""The maximum number of bins per feature, including the missing bin."""
MAX_EDGES = BIN_LIMIT - 2

_TABLE_SIZE = SEARCH_WIDTH + BIN_LIMIT

_BLOCK_VALUES = 1 << 15
"""A block of rows has about this many values, so it stays in cache while each column is read."""
_MIN_BLOCK_ROWS = 128
_MAX_PREFETCH_BLOCK_ROWS = 256
"""Blocks of up to this many rows are too short to trigger the hardware prefetcher."""
_PREFETCH_DISTANCE_COLUMNS = 32
_PREFETCH_ROW_STEP = 4


@by_reference
class Bins(NamedTuple):
    """The bins of every feature, by column: in `dense`, or if `is_sparse`, in CSC format."""

    n_rows: int
    is_sparse: bool
    dense: Array
    """uint8, shape (n_features, >= n_rows). Each feature is padded to a multiple of cache lines."""
    entry_starts: Array
    """The start of each feature in `entry_rows` and `entry_bins`, and then the entry count."""
    entry_rows: Array
    entry_bins: Array
    zero_bins: Array
    """Each feature's bin for the rows that have no entry."""


def allocate_dense_bins(n_features: int, n_rows: int) -> Bins:
    """Allocate dense bins, filled with `MISSING_BIN`."""
    # A stride of an odd number of cache lines keeps the columns out of each other's cache sets.
    stride = round_up(n_rows, 2 * CACHE_LINE_BYTES) + CACHE_LINE_BYTES
    no_bins = np.empty(0, np.uint8)
    return Bins(
        n_rows=n_rows,
        is_sparse=False,
        dense=allocate_aligned_zeros((n_features, stride), np.uint8),
        entry_starts=np.empty(0, np.int64),
        entry_rows=np.empty(0, np.uint32),
        entry_bins=no_bins,
        zero_bins=no_bins,
    )


class EdgeTables:
    """Each feature's bin edges, as a table for a two-level SIMD search.

    The second level has `BIN_LIMIT` slots: infinities as padding, the edges in descending order,
    and NaN. The first level, stored before it, has every 16th slot. A value's bin is `BIN_LIMIT`
    minus the number of slots that are at least that value, which for NaN wraps to `MISSING_BIN`.

    The tables are built on first use. A sparse matrix may have too many columns for a table each,
    so it is binned from `edges` and `edge_starts` with one reused table.
    """

    def __init__(self, edges: Sequence[Array]) -> None:
        self.edges = np.concatenate([[], *edges])
        self.edge_starts = compute_offsets(list(map(len, edges)))

    @functools.cached_property
    def float64(self) -> Array:
        """The tables for float64 columns, one row per feature."""
        tables = allocate_aligned_zeros((len(self.edge_starts) - 1, _TABLE_SIZE), np.float64)
        _write_search_tables(self.edges, self.edge_starts, tables)
        return tables

    @functools.cached_property
    def float32(self) -> Array:
        """The tables rounded down, so that a float32 compares with them as with the exact edges."""
        tables = allocate_aligned_zeros(self.float64.shape, np.float32)
        with np.errstate(over="ignore", under="ignore"):
            tables[:] = self.float64
            was_rounded_up = tables > self.float64
            return np.nextafter(tables, np.float32(-np.inf), out=tables, where=was_rounded_up)


@entry_point
def _write_search_tables(edges: Array, edge_starts: Array, tables: Array) -> None:
    for feature in range(len(tables)):
        _write_search_table(edges[edge_starts[feature] : edge_starts[feature + 1]], tables[feature])


@inline
def _write_search_table(edges: Array, table: Array) -> None:
    fill(table, np.inf)
    table[-1] = np.nan
    for index in range(len(edges)):
        table[-2 - index] = edges[index]
    for index in range(SEARCH_WIDTH):
        table[index] = table[(index + 2) * SEARCH_WIDTH - 1]


def bin_matrix(matrix: Matrix, column_indices: Array, tables: EdgeTables, n_threads: int) -> Bins:
    """Bin column `column_indices[f]` of `matrix` with feature `f` of `tables`, for each `f`."""
    if is_sparse(matrix):
        return _bin_sparse_matrix(matrix, column_indices, tables)
    bins = allocate_dense_bins(len(column_indices), get_shape(matrix)[0])
    fill_dense_bins(bins.dense, 0, matrix, column_indices, tables, n_threads)
    return bins


def fill_dense_bins(
    dense: Array,
    first_row: int,
    matrix: Matrix,
    column_indices: Array,
    tables: EdgeTables,
    n_threads: int,
) -> None:
    """Bin a dense `matrix` as `bin_matrix` does, into `dense[:, first_row:]`."""
    columns = view_columns(matrix, column_indices)
    block_size = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // max(1, len(column_indices)))
    block_size = round_up(block_size, CACHE_LINE_BYTES)
    job = _BinningJob(columns, tables.float32, tables.float64, dense, first_row, block_size)
    run_tasks(_bin_block, job, ceil_div(columns.n_rows, block_size), n_threads)


def take_binned_rows(bins: Bins, rows: Array, n_threads: int = 1) -> Bins:
    """Copy the bins of `rows`, which must be indices in ascending order."""
    if not bins.is_sparse:
        subset = allocate_dense_bins(len(bins.dense), len(rows))
        job = bins.dense, rows.astype(np.uint32), subset.dense
        run_tasks(_gather_column, job, len(bins.dense), n_threads)
        return subset
    new_row_indices = np.full(bins.n_rows, -1)
    new_row_indices[rows] = np.arange(len(rows))
    new_entry_rows = new_row_indices[bins.entry_rows]
    kept_entries = np.flatnonzero(new_entry_rows >= 0)
    return bins._replace(
        n_rows=len(rows),
        entry_starts=np.searchsorted(kept_entries, bins.entry_starts),
        entry_rows=new_entry_rows[kept_entries].astype(np.uint32),
        entry_bins=bins.entry_bins[kept_entries],
    )


@task
def _gather_column(job: tuple[Array, Array, Array], feature: int, _worker: int) -> None:
    source, rows, target = job[0][feature], job[1], job[2][feature]
    for index in range(len(rows)):
        target[index] = source[rows[index]]


def stack_features(first: Bins, second: Bins) -> Bins:
    """Concatenate the features of two dense `Bins` that have the same rows."""
    stacked = allocate_dense_bins(len(first.dense) + len(second.dense), first.n_rows)
    np.concatenate([first.dense, second.dense], out=stacked.dense)
    return stacked


@inline_view
def get_column_slice(bins: Bins, feature: int, start: int, stop: int, scratch: Array) -> Array:
    """Return the bins of `feature` in rows `start:stop`. Sparse bins are expanded in `scratch`."""
    if bins.is_sparse:
        _densify_column(bins, feature, start, scratch[: stop - start])
    return scratch[: stop - start] if bins.is_sparse else bins.dense[feature, start:stop]


@inline
def _densify_column(bins: Bins, feature: int, first_row: int, out: Array) -> None:
    fill(out, bins.zero_bins[feature])
    entry, entry_stop = bins.entry_starts[feature], bins.entry_starts[feature + 1]
    upper = entry_stop
    while entry < upper:  # Binary search for the first entry at or after `first_row`.
        middle = (entry + upper) >> 1
        if bins.entry_rows[middle] < first_row:
            entry = middle + 1
        else:
            upper = middle
    while entry < entry_stop and bins.entry_rows[entry] < first_row + len(out):
        out[bins.entry_rows[entry] - first_row] = bins.entry_bins[entry]
        entry += 1


class _BinningJob(NamedTuple):
    columns: ColumnViews
    float32_tables: Array
    float64_tables: Array
    dense: Array
    first_row: int
    block_size: int


@inline
def _find_bin(table: Array, value: float, has_few_edges: bool) -> np.uint8:
    """Search a table of `EdgeTables`. With `has_few_edges`, its last 16 slots hold every edge."""
    width = np.uint64(SEARCH_WIDTH)
    if has_few_edges:
        return np.uint8(-count_at_least(table, BIN_LIMIT, value) % width)
    n_skipped = count_at_least(table, 0, value) * width
    return np.uint8(-(n_skipped + count_at_least(table, width + n_skipped, value)))


@task
def _bin_block(job: _BinningJob, block: int, _worker: int) -> None:
    columns = job.columns
    start = block * job.block_size
    stop = min(start + job.block_size, columns.n_rows)
    for feature, stride in enumerate(columns.strides):
        prefetch_feature = feature + _PREFETCH_DISTANCE_COLUMNS
        if job.block_size <= _MAX_PREFETCH_BLOCK_ROWS and prefetch_feature < len(columns.strides):
            _prefetch_column(columns, prefetch_feature, start, stop)
        address = columns.addresses[feature] + start * stride
        out = job.dense[feature, job.first_row + start : job.first_row + stop]
        if columns.item_sizes[feature] == 4:
            _bin_column(job.float32_tables[feature], address, stride, out)
        else:
            _bin_column(job.float64_tables[feature], address, stride, out)


@inline
def _prefetch_column(columns: ColumnViews, feature: int, start: int, stop: int) -> None:
    """Prefetch every fourth row. Others share a cache line with these or an adjacent column's."""
    address, stride = columns.addresses[feature], columns.strides[feature]
    for row in range(start + feature % _PREFETCH_ROW_STEP, stop, _PREFETCH_ROW_STEP):
        prefetch_address(address + row * stride)


@inline
def _bin_column(table: Array, address: int, stride: int, out: Array) -> None:
    has_few_edges = table[BIN_LIMIT] == np.inf
    for row in range(len(out)):
        value = load_scalar(address + row * stride, table.dtype.type)
        out[row] = _find_bin(table, value, has_few_edges)


def _bin_sparse_matrix(matrix: Matrix, column_indices: Array, tables: EdgeTables) -> Bins:
    csc_matrix = matrix.tocsc()[:, column_indices]
    bins = Bins(
        n_rows=matrix.shape[0],
        is_sparse=True,
        dense=np.empty((0, 0), np.uint8),
        entry_starts=csc_matrix.indptr.astype(np.int64),
        entry_rows=csc_matrix.indices.astype(np.uint32),
        entry_bins=np.empty(csc_matrix.nnz, np.uint8),
        zero_bins=np.empty(len(column_indices), np.uint8),
    )
    values = csc_matrix.data.astype(np.float64)
    _bin_sparse_entries(values, tables.edges, tables.edge_starts, np.empty(_TABLE_SIZE), bins)
    return bins


@entry_point
def _bin_sparse_entries(
    values: Array, edges: Array, edge_starts: Array, table: Array, bins: Bins
) -> None:
    """Fill `bins.entry_bins` and `bins.zero_bins`. `table` is a buffer for one search table."""
    for feature in range(len(bins.zero_bins)):
        _write_search_table(edges[edge_starts[feature] : edge_starts[feature + 1]], table)
        bins.zero_bins[feature] = _find_bin(table, 0.0, False)
        for entry in range(bins.entry_starts[feature], bins.entry_starts[feature + 1]):
            bins.entry_bins[entry] = _find_bin(table, values[entry], False)
