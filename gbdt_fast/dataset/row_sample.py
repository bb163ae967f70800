"""A mergeable random sample of a table's feature and metadata columns, for leak detection."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.engine.binning.feature_matrix import get_shape, is_sparse
from gbdt_fast.io.column_values import (
    ColumnValues,
    DictionaryArray,
    take_values,
    to_canonical_string,
    to_floats,
)

_MAX_ROWS = 1 << 14
_MIN_ROWS = 1 << 8
_MAX_CELLS = 1 << 20
"""A wide table gets a smaller sample, down to `_MIN_ROWS` rows."""
_MAX_SPARSE_COLUMNS = 256
"""Of a sparse matrix, only this many columns are sampled: those with the most entries."""


class RowSample(NamedTuple):
    """Rows in random order. All values are float64, and a string is represented by a hash."""

    row_numbers: Array
    """Consecutive rows of a partition have consecutive numbers."""
    column_indices: Array
    """The schema index of each sampled column."""
    features: Array
    """Shape (len(column_indices), n_rows)."""
    metadata: dict[tuple[str, int], Array]
    """The metadata columns, by argument name and index within that argument."""

    @property
    def targets(self) -> list[Array]:
        """The target columns."""
        return [values for (name, _), values in self.metadata.items() if name == "target"]


class RowSampler:
    """Keeps the rows with the lowest random keys, without drawing a key for every row."""

    def __init__(self, columns: Sequence[Column], first_row: int) -> None:
        self._columns = columns
        self._next_row = first_row
        self._n_rows = 0
        self._rng = create_rng(first_row, "leak detection")
        self._column_indices = np.arange(len(columns))
        self._metadata_keys: list[tuple[str, int]] = []
        self._blocks: list[Array] = []
        """Empty at first, and then one array whose rows are the keys, the row numbers, the metadata
        columns and the features."""

    def add_chunk(self, chunk: Chunk, metadata: Mapping[str, Sequence[ColumnValues]]) -> None:
        """Sample the next `chunk`. `metadata` has the values of all rows of its batch."""
        n_rows = get_shape(chunk.features)[0]
        if not n_rows:
            return
        if is_sparse(chunk.features):
            self._column_indices = _select_densest_columns(chunk.features)
        self._n_rows += n_rows
        rate = self._sampling_rate
        rows = np.sort(self._rng.choice(n_rows, self._rng.binomial(n_rows, rate), replace=False))
        batch_rows = rows if isinstance(chunk.rows, slice) else chunk.rows[rows]
        metadata_values = {
            (name, index): _to_comparable_floats(take_values(values, batch_rows))
            for name, columns in metadata.items()
            for index, values in enumerate(columns)
        }
        self._metadata_keys = list(metadata_values)
        keys = rate * self._rng.random(len(rows))
        features = self._take_features(chunk, rows, batch_rows)
        self._add_blocks(
            [np.array([keys, self._next_row + rows, *metadata_values.values(), *features])]
        )
        self._next_row += n_rows

    def merge(self, other: Self) -> None:
        """Add the sample of another partition."""
        if other._blocks:  # With an existing schema, no rows are sampled.
            self._n_rows += other._n_rows
            self._add_blocks(other._blocks)

    def build_sample(self) -> RowSample:
        """Return the sampled rows, ordered by key. At least one row must have been added."""
        (table,) = self._blocks
        table = table.take(np.argsort(table[0]), axis=1)
        metadata = dict(zip(self._metadata_keys, table[2:], strict=False))
        return RowSample(table[1], self._column_indices, table[2 + len(metadata) :], metadata)

    @property
    def _sampling_rate(self) -> float:
        size = min(max(_MAX_CELLS // len(self._column_indices), _MIN_ROWS), _MAX_ROWS)
        return min(1.0, size / self._n_rows)

    def _add_blocks(self, blocks: list[Array]) -> None:
        blocks = [*self._blocks, *blocks]
        table = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)
        is_kept = table[0] < self._sampling_rate
        self._blocks = [table if is_kept.all() else table.compress(is_kept, axis=1)]

    def _take_features(self, chunk: Chunk, rows: Array, batch_rows: Array) -> list[Array]:
        if is_sparse(chunk.features):
            return list(chunk.features[rows][:, self._column_indices].toarray().T)
        return [
            # The categories are not known yet, so the encoded values are all missing.
            _to_comparable_floats(take_values(chunk.batch[column.name], batch_rows))
            if column.kind == CATEGORY and not column.unused_reason
            else values[rows]
            for column, values in zip(self._columns, chunk.features, strict=False)
        ]


def _select_densest_columns(matrix: Any) -> Array:
    stride = matrix.shape[0] // _MAX_ROWS + 1
    entry_counts = np.bincount(matrix[::stride].indices, minlength=matrix.shape[1])
    return np.sort(np.argsort(-entry_counts, kind="stable")[:_MAX_SPARSE_COLUMNS])


def _to_comparable_floats(values: ColumnValues) -> Array:
    """Convert a column so that equal values are equal floats, whatever their dtype or batch."""
    if not isinstance(values, DictionaryArray):
        return to_floats(values)
    codes, code_indices = np.unique(values.codes, return_inverse=True)
    floats = [
        np.nan if code < 0 else _to_comparable_float(values.dictionary[code])
        for code in codes.tolist()
    ]
    return np.array(floats)[code_indices]


def _to_comparable_float(value: Any) -> float:
    if isinstance(value, bool | np.bool_):
        return float(value)
    text = to_canonical_string(value)
    if text.isascii() and len(text) <= 20 and text.removeprefix("-").replace(".", "", 1).isdigit():
        return float(text)
    return zlib.crc32(text.encode(errors="replace")) + 0.5
