"""Conversion between `RowFilter`s and the `row_filters` entry and arrays of a model file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.serialization.archive import ArchiveReader
from gbdt_fast.serialization.integrity import check_integrity, get_field
from gbdt_fast.training_summary import RowFilter

_HASH_COUNT_LIMIT = 32


def encode_row_filters(filters: Sequence[RowFilter] | None) -> list[dict[str, Any]] | None:
    """Return the `row_filters` entry."""
    if filters is None:
        return None
    return [
        {
            "columns": entry.columns,
            "category_counts": entry.category_counts,
            "hash_count": entry.hash_count,
        }
        for entry in filters
    ]


def encode_row_filter_arrays(filters: Sequence[RowFilter] | None) -> dict[str, Array]:
    """Return the bits of each filter, by array name."""
    return {
        f"row_filters/{index}": np.frombuffer(entry.bits, np.uint8)
        for index, entry in enumerate(filters or ())
    }


def decode_row_filters(archive: ArchiveReader, n_columns: int) -> tuple[RowFilter, ...] | None:
    """Read and validate the filters of a model with `n_columns` columns. Format 2 has none."""
    entries = archive.document.get("row_filters")
    if entries is None:
        return None
    filters = []
    for index, entry in enumerate(entries):
        columns = tuple(get_field(entry, "columns", list))
        category_counts = tuple(get_field(entry, "category_counts", list))
        hash_count = get_field(entry, "hash_count", int)
        bits = archive.read_array(f"row_filters/{index}", np.uint8).tobytes()
        check_integrity(
            len(columns) == len(category_counts)
            and all(type(value) is int and value >= 0 for value in columns + category_counts)
            and max(columns, default=0) < n_columns
            and 0 < hash_count <= _HASH_COUNT_LIMIT
            and len(bits).bit_count() == 1,
            f"entry {index} of 'row_filters' is invalid",
        )
        filters.append(RowFilter(columns, category_counts, hash_count, bits))
    return tuple(filters)
