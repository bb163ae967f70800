"""Validate the values of metadata columns, and convert them to the arrays in `Metadata`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.categories import make_natural_sort_key
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.io.column_values import (
    ColumnValues,
    DictionaryArray,
    to_canonical_string,
    to_dictionary_array,
    to_floats,
)
from gbdt_fast.metadata_columns import METADATA_COLUMN_SPECS, MetadataType
from gbdt_fast.objectives.metadata import Metadata

type MetadataValues = dict[str, list[Any]]
"""The values of each metadata argument, with a list entry for each of its columns."""

_NON_AUXILIARY_NAMES = ("target", "weight", "offset", "exposure")
"""The metadata arguments that have dedicated fields in `Metadata`."""


def validate_rows(is_invalid: Array, message: str, source_rows: Array | None = None) -> None:
    """Raise `InputError` if any of `is_invalid` is true.

    The error is `message`, followed by the number of invalid rows and the location of the first.
    If rows were dropped, `source_rows` maps the remaining ones to their indices in the input.
    """
    if not is_invalid.any():
        return
    first_invalid = is_invalid.argmax()
    index = int(first_invalid if source_rows is None else source_rows[first_invalid])
    count = format_count(int(is_invalid.sum()), "row")
    raise InputError(f"{message} in {count}, first row {index + 1} (index {index})")


def validate_metadata_values(
    metadata_name: str, display_name: str, values: ColumnValues, source_rows: Array | None
) -> None:
    """Check the type and the range of the `values` of one column of `metadata_name`."""
    if isinstance(values, DictionaryArray):
        _validate_strings_allowed(metadata_name, display_name, values)
        return
    if values.dtype.kind == "f":
        validate_rows(np.isinf(values), f"{display_name} is infinite (inf)", source_rows)
    match metadata_name:
        case "weight":
            validate_rows(values < 0, f"{display_name} is negative", source_rows)
        case "exposure":
            validate_rows(to_floats(values) <= 0, f"{display_name} is not positive", source_rows)


def _validate_strings_allowed(
    metadata_name: str, display_name: str, values: DictionaryArray
) -> None:
    value_type = METADATA_COLUMN_SPECS[metadata_name].value_type
    if value_type == MetadataType.NUMERIC:
        expected = "numbers"
    elif value_type == MetadataType.TIME and not values.is_ordered:
        expected = "numbers or dates"
    else:
        return
    raise InputError(
        f"{display_name} must be {expected}, but has the text {values.dictionary[0]!r}"
    )


def build_metadata(n_rows: int, values: MetadataValues, source_rows: Array | None) -> Metadata:
    """Convert validated `values` to `Metadata`. The target is left as it was read."""
    weight = _get_float_column(values, "weight")
    auxiliary_columns = {
        metadata_name: _encode_auxiliary_column(metadata_name, columns)
        for metadata_name, columns in values.items()
        if metadata_name not in _NON_AUXILIARY_NAMES
    }
    first_time_column = values.get("time", [None])[0]
    if isinstance(first_time_column, np.ndarray) and first_time_column.dtype.kind in "Mm":
        auxiliary_columns["seconds"] = to_floats(first_time_column)
    return Metadata(
        n_rows=n_rows,
        target=values.get("target", [None])[0],
        weight=np.empty(0) if weight is None else weight,
        offset=compute_offset(values),
        auxiliary_columns=auxiliary_columns,
        source_rows=source_rows,
    )


def compute_offset(values: MetadataValues) -> Array | None:
    """Return `offset + log(exposure)`, or None if `values` has neither."""
    offset = _get_float_column(values, "offset")
    exposure = _get_float_column(values, "exposure")
    if exposure is None:
        return offset
    return np.log(exposure) + (0.0 if offset is None else offset)


def _get_float_column(values: Mapping[str, Sequence[Any]], metadata_name: str) -> Array | None:
    column = values.get(metadata_name, [None])[0]
    return to_floats(column).astype(np.float64) if isinstance(column, np.ndarray) else None


def _encode_auxiliary_column(metadata_name: str, columns: Sequence[Any]) -> Array:
    """Encode numbers as float64, keys as integer codes, and times as dense ranks."""
    match METADATA_COLUMN_SPECS[metadata_name].value_type:
        case MetadataType.NUMERIC:
            return to_floats(columns[0]).astype(np.float64)
        case MetadataType.KEY if metadata_name == "folds":
            return _encode_in_sorted_order(columns[0])
        case MetadataType.KEY:
            return _encode_in_appearance_order(columns[0])
        case _:
            return _rank_lexicographically(columns)


def _rank_lexicographically(columns: Sequence[ColumnValues]) -> Array:
    """Rank the rows by the first of `columns`, then by the second, and so on. Ties share a rank."""
    ranks = to_dictionary_array(columns[0]).codes.astype(np.int64)
    for column in columns[1:]:
        minor_ranks = to_dictionary_array(column).codes.astype(np.int64)
        ranks = to_dictionary_array(ranks * (minor_ranks.max(initial=0) + 1) + minor_ranks).codes
    return ranks


def _encode_in_sorted_order(column: ColumnValues) -> Array:
    """Number the distinct values of `column` in natural sort order."""
    encoded = to_dictionary_array(column)
    keys = [make_natural_sort_key(to_canonical_string(value)) for value in encoded.dictionary]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[encoded.codes]


def _encode_in_appearance_order(column: ColumnValues) -> Array:
    """Number the distinct values of `column` by first row, which does not depend on their dtype."""
    _, first_rows, codes = np.unique(
        to_dictionary_array(column).codes, return_index=True, return_inverse=True
    )
    return np.asarray(first_rows.argsort().argsort()[codes])
