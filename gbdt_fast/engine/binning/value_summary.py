"""A mergeable summary of feature values, from which bin edges are computed.

It holds a sample of the rows, selected by a hash of the row index, and every distinct value of each
low-cardinality column. Neither depends on how the rows were divided into batches or partitions.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, ceil_div, compute_offsets
from gbdt_fast.engine.binning.bin_edges import find_edges
from gbdt_fast.engine.binning.feature_matrix import (
    ColumnViews,
    Matrix,
    get_shape,
    load_float,
    view_columns,
)
from gbdt_fast.engine.jit.compiler import entry_point, inline, task
from gbdt_fast.engine.jit.intrinsics import bitcast
from gbdt_fast.engine.jit.numerics import hash_uint32
from gbdt_fast.engine.parallel.scheduler import run_tasks

MAX_SAMPLE_ROWS = 1 << 17
"""Up to this row count the sample is every row. Beyond it, it has from half to this many rows."""

_MAX_DISTINCT_VALUES = 512
"""A column's distinct values are tracked only while there are at most this many."""
_HASH_TABLE_BITS = 10
"""Each column's hash table has twice `_MAX_DISTINCT_VALUES` slots."""
_COLUMNS_PER_TASK = 16
_BLOCK_ROWS = 512
_MIN_SORT_VALUES_PER_THREAD = 1 << 17
"""Sorting is parallel only if there are this many values for each of two threads."""


class BinningResult(NamedTuple):
    """The bin edges of each column, and related statistics."""

    edges: list[Array]
    is_splittable: Array
    """Whether each column has at least two nonempty bins, counting the missing bin."""
    missing_fractions: Array


class _SampleChunk(NamedTuple):
    row_indices: Array
    """The indices of the sampled rows in the full dataset."""
    values: Array
    """Shape (n_columns, len(row_indices))."""


class _DistinctValues(NamedTuple):
    hash_tables: Array
    """One open-addressing hash set per column, with NaN in the empty slots."""
    counts: Array
    """The size of each set. Above `_MAX_DISTINCT_VALUES`, that set is incomplete."""
    has_missing: Array


class ValueSummary:
    """Summarizes the columns `column_indices` of dense batches, whose rows start at `first_row`."""

    def __init__(self, column_indices: Array, n_threads: int, first_row: int = 0) -> None:
        self._column_indices = column_indices
        self._n_threads = n_threads
        self._first_row = first_row
        self._n_rows = 0
        self._n_halvings = 0  # The sampling rate is 2 ** -n_halvings.
        self._chunks: list[_SampleChunk] = []
        self._distinct: _DistinctValues | None = None

    def add_batch(self, matrix: Matrix) -> None:
        """Add the rows that follow those added so far."""
        columns = view_columns(matrix, self._column_indices)
        row_indices = self._first_row + self._n_rows + np.arange(columns.n_rows)
        self._increase_row_count(columns.n_rows)
        self._sample_rows(columns, row_indices)

    def merge(self, other: ValueSummary) -> None:
        """Add the summary of a disjoint range of rows."""
        self._increase_row_count(other._n_rows)
        for chunk in other._chunks:
            self._sample_rows(_view_rows_as_columns(chunk.values), chunk.row_indices)
        if self._distinct is not None and other._distinct is not None:
            has_missing = self._distinct.has_missing | other._distinct.has_missing
            self._record_distinct_values(_view_rows_as_columns(other._distinct.hash_tables))
            self._distinct.has_missing[:] = has_missing  # An empty slot is not a missing value.
            is_incomplete = other._distinct.counts > _MAX_DISTINCT_VALUES
            self._distinct.counts[is_incomplete] = _MAX_DISTINCT_VALUES + 1

    def compute_binning(self, max_bins: int) -> BinningResult:
        """Find the edges of at most `max_bins` bins per column. This consumes the summary."""
        blocks = [chunk.values for chunk in self._chunks]
        self._chunks = []
        n_sampled_rows = sum(block.shape[1] for block in blocks)
        n_empty_slots: Array | int = 0
        has_missing = np.zeros(len(self._column_indices), bool)
        if self._distinct is not None:
            is_complete = self._distinct.counts[:, None] <= _MAX_DISTINCT_VALUES
            blocks.append(np.where(is_complete, self._distinct.hash_tables, np.nan))
            n_empty_slots = np.isnan(blocks[-1]).sum(axis=1)
            has_missing = self._distinct.has_missing

        values = _concatenate_and_sort(blocks, self._n_threads)
        n_columns, n_values = values.shape
        n_present = np.array([column.searchsorted(np.nan) for column in values])
        n_missing = n_values - n_present - n_empty_slots
        feature_starts = np.arange(n_columns + 1) * n_values
        n_implicit_zeros = np.zeros(n_columns, np.int64)
        edges = find_edges(
            values.ravel(), feature_starts, n_implicit_zeros, max_bins, self._n_threads
        )
        is_partly_missing = (n_present > 0) & (has_missing | (n_missing > 0))
        is_splittable = _find_splittable_columns(edges, is_partly_missing)
        return BinningResult(edges, is_splittable, n_missing / n_sampled_rows)

    def _increase_row_count(self, n_new_rows: int) -> None:
        """Count `n_new_rows`, and downsample if the sample would exceed `MAX_SAMPLE_ROWS`."""
        self._n_rows += n_new_rows
        n_halvings = ((self._n_rows - 1) // MAX_SAMPLE_ROWS).bit_length()
        if n_halvings > self._n_halvings:
            self._n_halvings = n_halvings
            old_chunks, self._chunks = self._chunks, []
            while old_chunks:  # Popping frees each chunk once it has been downsampled.
                row_indices, values = old_chunks.pop()
                self._sample_rows(_view_rows_as_columns(values), row_indices)

    def _sample_rows(self, columns: ColumnViews, row_indices: Array) -> None:
        if self._n_halvings:
            self._record_distinct_values(columns)
        positions = np.empty(len(row_indices), np.int64)
        positions = positions[: _select_sample_rows(row_indices, self._n_halvings, positions)]
        values = np.empty((len(self._column_indices), len(positions)))
        job = _GatherJob(columns, positions, values)
        run_tasks(_gather_block, job, ceil_div(len(positions), _BLOCK_ROWS), self._n_threads)
        self._chunks.append(_SampleChunk(row_indices[positions], values))

    def _record_distinct_values(self, columns: ColumnViews) -> None:
        """Track distinct values, which the sample can miss once it no longer holds every row."""
        n_columns = len(self._column_indices)
        if self._distinct is None:
            self._distinct = _DistinctValues(
                hash_tables=np.full((n_columns, 1 << _HASH_TABLE_BITS), np.nan),
                counts=np.zeros(n_columns, np.int64),
                has_missing=np.zeros(n_columns, bool),
            )
        n_tasks = max(ceil_div(n_columns, _COLUMNS_PER_TASK), min(n_columns, self._n_threads))
        job = columns, self._distinct, n_tasks
        run_tasks(_collect_distinct_values, job, n_tasks, self._n_threads)


def compute_sparse_binning(matrix: Matrix, max_bins: int, n_threads: int) -> BinningResult:
    """Find the bin edges of a sparse matrix from all its entries, without sampling."""
    csc_matrix = matrix.tocsc()
    n_rows, n_columns = get_shape(matrix)
    nonempty_columns = np.flatnonzero(np.diff(csc_matrix.indptr))
    n_entries = np.diff(csc_matrix.indptr)[nonempty_columns].astype(np.int64)

    # Store one zero explicitly in each column that has any. `find_edges` counts the others.
    has_zero = n_entries < n_rows
    zero_positions = csc_matrix.indptr[nonempty_columns[has_zero]]
    values = np.insert(csc_matrix.data, zero_positions, 0).astype(np.float64)
    n_implicit_zeros = np.maximum(n_rows - n_entries - 1, 0)
    feature_starts = compute_offsets(n_entries + has_zero)
    for start, stop in itertools.pairwise(feature_starts.tolist()):
        values[start:stop].sort()

    n_missing = np.diff(np.flatnonzero(np.isnan(values)).searchsorted(feature_starts))
    is_partly_missing = (n_missing > 0) & (n_missing < n_rows)
    edges = find_edges(values, feature_starts, n_implicit_zeros, max_bins, n_threads)

    result = BinningResult(
        [np.empty(0)] * n_columns, np.zeros(n_columns, bool), np.zeros(n_columns)
    )
    for column, column_edges in zip(nonempty_columns.tolist(), edges, strict=True):
        result.edges[column] = column_edges
    result.is_splittable[nonempty_columns] = _find_splittable_columns(edges, is_partly_missing)
    result.missing_fractions[nonempty_columns] = n_missing / n_rows
    return result


def _concatenate_and_sort(blocks: list[Array], n_threads: int) -> Array:
    """Concatenate 2-D `blocks` along axis 1 and sort along it. A single block is sorted in place.

    NumPy sorts faster than Numba and releases the GIL, so this uses Python threads.
    """
    shape = len(blocks[0]), sum(block.shape[1] for block in blocks)
    values = blocks[0] if len(blocks) == 1 else np.empty(shape)

    def sort_rows(rows: slice) -> None:
        if len(blocks) > 1:
            np.concatenate([block[rows] for block in blocks], axis=1, out=values[rows])
        values[rows].sort(axis=1)

    if min(n_threads, len(values), values.size // _MIN_SORT_VALUES_PER_THREAD) < 2:
        sort_rows(slice(None))
        return values
    with ThreadPoolExecutor(n_threads) as pool:
        list(pool.map(sort_rows, (slice(start, None, n_threads) for start in range(n_threads))))
    return values


def _view_rows_as_columns(values: Array) -> ColumnViews:
    return view_columns(values.T, np.arange(len(values)))


def _find_splittable_columns(edges: list[Array], is_partly_missing: Array) -> Array:
    return is_partly_missing | np.array([len(column_edges) > 0 for column_edges in edges], bool)


@entry_point
def _select_sample_rows(row_indices: Array, n_halvings: int, positions: Array) -> int:
    """Write the `positions` of the `row_indices` whose hash has `n_halvings` leading zero bits.

    Return their number.
    """
    n_selected = 0
    for position in range(len(row_indices)):
        positions[n_selected] = position
        n_selected += np.int64(hash_uint32(0, row_indices[position])) >> (32 - n_halvings) == 0
    return n_selected


class _GatherJob(NamedTuple):
    columns: ColumnViews
    rows: Array
    sample: Array
    """The output, of shape (n_columns, len(rows))."""


@task
def _gather_block(job: _GatherJob, block: int, _worker: int) -> None:
    columns = job.columns
    rows = job.rows[block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS]
    for column in range(len(job.sample)):
        address, stride = columns.addresses[column], columns.strides[column]
        out = job.sample[column, block * _BLOCK_ROWS :]
        item_size = columns.item_sizes[column]
        for index in range(len(rows)):
            out[index] = load_float(address + rows[index] * stride, item_size)


@task
def _collect_distinct_values(
    job: tuple[ColumnViews, _DistinctValues, int], task_index: int, _worker: int
) -> None:
    columns, distinct, n_tasks = job
    n_columns = len(distinct.counts)
    first_column = n_columns * task_index // n_tasks
    stop_column = n_columns * (task_index + 1) // n_tasks
    for start in range(0, columns.n_rows, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, columns.n_rows)
        for column in range(first_column, stop_column):
            if distinct.counts[column] <= _MAX_DISTINCT_VALUES:
                _insert_values(columns, column, start, stop, distinct)


@inline
def _insert_values(
    columns: ColumnViews, column: int, start: int, stop: int, distinct: _DistinctValues
) -> None:
    """Insert rows `start:stop` of `column` into its hash set, with linear probing."""
    address, stride = columns.addresses[column], columns.strides[column]
    table = distinct.hash_tables[column]
    item_size = columns.item_sizes[column]
    has_missing = False
    for row in range(start, stop):
        value = load_float(address + row * stride, item_size) + 0.0  # Turns -0.0 into 0.0.
        if np.isnan(value):
            has_missing = True
            continue
        bits = bitcast(value, np.uint64)
        slot = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        slot >>= np.uint64(64 - _HASH_TABLE_BITS)
        while table[slot] != value:
            if np.isnan(table[slot]):
                table[slot] = value
                distinct.counts[column] += 1
                if distinct.counts[column] > _MAX_DISTINCT_VALUES:
                    return
            else:
                slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    if has_missing:
        distinct.has_missing[column] = True
