"""Bloom filters of a model's training rows, by which continued training recognizes those rows.

A filter has no false negatives, and its false positives are a random subset of the new rows, so the
rows that it rejects make an unbiased holdout. It hashes numbers, category codes and the lengths of
texts. It never hashes a string or the target, which could then be confirmed by guessing.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.dataset import BinMapper
from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import get_shape, is_sparse
from gbdt_fast.training_summary import RowFilter

SEEN_ROWS_KEY = "seen"
"""The key in `Metadata.auxiliary_columns` of the mask of the rows that `init_model` was trained on.
It is absent if that is unknown."""

_MAX_HASHED_CELLS = 1 << 20
_COLUMN_COUNT_BOUNDS = (3, 32)
"""Within these bounds, a table gets as many hashed columns as `_MAX_HASHED_CELLS` allows."""
_BITS_PER_INDEX = 8
"""The minimum number of bits per row and hash function, for a fill of at most 12%."""
_MAX_BITS = 1 << 22
_MAX_HASH_FUNCTIONS = 4
_MIN_DISTINCT_FRACTION = 0.6
"""With fewer distinct rows, new rows would often match by chance, unless columns are continuous."""
_MIN_CONTINUOUS_CARDINALITY = 200
_TEXT_LENGTH_COUNT = 100
"""The assumed number of distinct lengths in a text column."""
_MIN_Z_SCORE = 4.0
_BLOCK_ROWS = 1 << 14
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _HashedColumns(NamedTuple):
    indices: Sequence[int]
    category_counts: Sequence[int]


class RowFilterBuilder:
    """Hashes the columns with the most distinct values, chunk by chunk.

    Args:
        schema: The schema of the chunks.
        bin_mapper: Its bin counts stand for the cardinalities of the numeric columns.
        n_rows: The number of rows in all chunks.
    """

    def __init__(self, schema: Schema, bin_mapper: BinMapper, n_rows: int) -> None:
        bin_counts = dict(
            zip(bin_mapper.features.tolist(), bin_mapper.n_bins.tolist(), strict=True)
        )
        cardinalities = {
            index: _TEXT_LENGTH_COUNT
            if column.is_text
            else len(column.categories) or bin_counts.get(index, 0)
            for index, column in enumerate(schema.columns)
            if not column.unused_reason
        }
        n_columns = int(np.clip(_MAX_HASHED_CELLS // n_rows, *_COLUMN_COUNT_BOUNDS))
        indices = sorted(cardinalities, key=cardinalities.__getitem__, reverse=True)[:n_columns]
        self._columns = _HashedColumns(
            tuple(indices), tuple(len(schema.columns[index].categories) for index in indices)
        )
        self._is_continuous = (
            sum(cardinalities[index] >= _MIN_CONTINUOUS_CARDINALITY for index in indices) > 1
        )
        self._has_text = bool(schema.text_columns)
        self._hashes: list[Array] = []

    def add_chunk(self, chunk: Chunk) -> None:
        """Hash the rows of `chunk`."""
        self._hashes.append(_hash_rows(chunk, self._columns))

    def build_filters(
        self, previous: tuple[RowFilter, ...] = (), rows: Array | slice = slice(None)
    ) -> tuple[RowFilter, ...] | None:
        """Return `previous` and a filter of `rows`, unless their values cannot identify them.

        Rows of a few discrete values recur in new data, so they need no filter. For rows that
        differ only in their text, the result is None: they are unknown.

        Each further filter has more hash functions, so that the false positives stay bounded.
        """
        hashes = np.concatenate(self._hashes)[rows]
        if not len(hashes):
            return previous
        max_hash_count = max(1, _MAX_BITS // (_BITS_PER_INDEX * len(hashes)))
        hash_count = min(len(previous) + 1, _MAX_HASH_FUNCTIONS, max_hash_count)
        n_indices = hash_count * len(hashes)
        is_set = np.zeros(min(1 << (_BITS_PER_INDEX * n_indices - 1).bit_length(), _MAX_BITS), bool)
        for indices in _iter_bit_indices(hashes, hash_count, len(is_set)):
            is_set[indices] = True
        min_fill = -math.expm1(-_MIN_DISTINCT_FRACTION * n_indices / len(is_set))
        if np.count_nonzero(is_set) < min_fill * len(is_set) and not self._is_continuous:
            return None if self._has_text else previous
        return (*previous, RowFilter(*self._columns, hash_count, np.packbits(is_set).tobytes()))


def find_seen_rows(filters: Sequence[RowFilter], chunks: Iterable[Chunk]) -> Array:
    """Return a mask of the rows in `filters`. It is all false if false positives explain it."""
    bit_arrays = [
        np.unpackbits(np.frombuffer(entry.bits, np.uint8)).view(bool) for entry in filters
    ]
    masks = []
    for chunk in chunks:
        mask = np.zeros(get_shape(chunk.features)[0], bool)
        for entry, is_set in zip(filters, bit_arrays, strict=True):
            hashes = _hash_rows(chunk, _HashedColumns(entry.columns, entry.category_counts))
            bit_indices = _iter_bit_indices(hashes, entry.hash_count, len(is_set))
            mask |= np.all([is_set[indices] for indices in bit_indices], axis=0)
        masks.append(mask)
    is_seen = np.concatenate(masks)
    rejection_rate = math.prod(
        1 - is_set.mean() ** entry.hash_count
        for entry, is_set in zip(filters, bit_arrays, strict=True)
    )
    expected_count = len(is_seen) * (1 - rejection_rate)
    margin = _MIN_Z_SCORE * math.sqrt(expected_count * rejection_rate)
    return np.asarray(is_seen & (is_seen.sum() > expected_count + margin))


def _hash_rows(chunk: Chunk, columns: _HashedColumns) -> Array:
    """Hash the float32 values of each row, so that neither dtype nor container matters."""
    features = chunk.features
    if is_sparse(features):
        arrays = list(features[:, list(columns.indices)].astype(np.float32).toarray().T)
    else:
        arrays = [features[index] for index in columns.indices]
    # Missing values map to the limit. So do the codes of categories that were added later.
    limits = [count or np.inf for count in columns.category_counts]
    for position, index in enumerate(columns.indices):
        if index in chunk.tokenized_columns:
            arrays[position], limits[position] = chunk.tokenized_columns[index].lengths, np.inf
    hashes = np.zeros(get_shape(features)[0], np.uint64)
    with np.errstate(over="ignore", under="ignore"):
        for start in range(0, len(hashes), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = hashes[rows]
            for values, limit in zip(arrays, limits, strict=True):
                # Adding zero converts -0.0 to 0.0.
                block += (np.fmin(values[rows].astype(np.float32), limit) + 0).view(np.uint32)
                block *= _MULTIPLIER
            block ^= block >> 32
    return hashes


def _iter_bit_indices(hashes: Array, hash_count: int, n_bits: int) -> Iterator[Array]:
    """Yield each row's bit index under each hash function. `n_bits` is a power of two."""
    for _ in range(hash_count):
        hashes = hashes * _MULTIPLIER
        yield (hashes >> (65 - n_bits.bit_length())).view(np.int64)
