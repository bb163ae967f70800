"""The derived feature that looks up a target encoding or a count encoding."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, NUMBER, Column, to_category_codes
from gbdt_fast.dataset.derived_features import DerivedFeature, KnownIds
from gbdt_fast.engine.arrays import Array

# The values of `CategoryStatistic.kind`, which model files store.
TARGET_ENCODING = "mean"
COUNT_ENCODING = "count"

_ID_LIMIT = 2.0**53
"""The exclusive bound on the magnitude of a numeric ID. Float64 skips integers above it."""
_INVALID_ID_CODE = -(2.0**40)
"""The code of a value in an ID column that is not an integer within `_ID_LIMIT`."""
_ID_KEY_STRIDE = (1 << 26) + 15
"""The multiplier of the first code in a pair's key. Prime, so that larger IDs seldom collide."""


class CategoryStatistic(DerivedFeature):
    """A lookup table over the categories of one column, or the category pairs of two columns.

    A source is a categorical column or a numeric ID column. For a single categorical column,
    `keys` is empty and the result of `compute_category_keys` indexes `table` directly. Otherwise
    `keys` has the sorted keys seen in training, and `table` has an entry for each of them and a
    final entry for unseen keys. `target_encoding.py` fits the table.
    """

    LABELS: ClassVar = {TARGET_ENCODING: "target mean", COUNT_ENCODING: "level count"}

    def compute_values(self, columns: Sequence[Column], values: Sequence[Array]) -> Array:
        codes = list(map(compute_codes, columns, values, strict=True))
        row_keys = compute_category_keys(columns, codes)
        if not len(self.keys):
            return np.asarray(self.table[row_keys])
        indices = self.keys.searchsorted(row_keys)
        is_seen = self.keys.take(indices, mode="clip") == row_keys
        return np.asarray(self.table[np.where(is_seen, indices, len(self.keys))])

    def list_known_ids(self) -> KnownIds | None:
        if self.kind != COUNT_ENCODING or len(self.sources) > 1 or not len(self.keys):
            return None
        row_counts = self.table[:-1]
        # Good-Turing estimate: unseen IDs are as frequent as those of one training row were.
        unseen_fraction = np.count_nonzero(row_counts <= 1) / max(float(row_counts.sum()), 1)
        return KnownIds(self.keys - 1.0, float(unseen_fraction))

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        kinds = [column.kind for column in columns]
        if kinds == [CATEGORY]:
            return len(self.table) > columns[0].n_codes and not len(self.keys)
        has_valid_sources = len(kinds) in (1, 2) and set(kinds) <= {CATEGORY, NUMBER}
        has_valid_table = len(self.keys) > 0 and len(self.table) == len(self.keys) + 1
        return has_valid_sources and has_valid_table

    def to_onnx(self, columns: Sequence[Column], values: Sequence[Any]) -> Any:
        codes = [
            tensor if column.kind == CATEGORY else _build_onnx_id_codes(tensor)
            for column, tensor in zip(columns, values, strict=True)
        ]
        indices = compute_category_keys(columns, codes)
        if len(self.keys):
            table_indices = np.arange(len(self.keys) + 1)
            indices = indices.apply_operator(
                "LabelEncoder",
                keys_tensor=self.keys,
                values_tensor=table_indices[:-1],
                default_tensor=table_indices[-1:],
            )
        return indices.graph.add_node("Gather", self.table.astype(np.float64), indices)

    def describe_export_error(self, columns: Sequence[Column]) -> str:
        names = " and ".join(repr(column.name) for column in columns)
        if len(columns) == 2:
            return f"the category statistics of {names}: train with `combinations`=False"
        return f"the category statistics of the ID column {names}: add it to `categorical_features`"


def compute_codes(column: Column, values: Array) -> Array:
    """Return the int64 category codes or IDs of a column, with -1 for missing values."""
    if column.kind == CATEGORY:
        return to_category_codes(values).astype(np.int64)
    fallback_codes = np.where(np.isnan(values), -1, _INVALID_ID_CODE)
    is_valid_id = (values == np.floor(values)) & (np.abs(values) < _ID_LIMIT)
    return np.where(is_valid_id, values, fallback_codes).astype(np.int64)


def _build_onnx_id_codes(values: Any) -> Any:
    """Add the ONNX nodes that do what `compute_codes` does for a numeric ID column."""
    graph = values.graph
    fallback_codes = graph.add_node("Where", values.apply_operator("IsNaN"), -1.0, _INVALID_ID_CODE)
    is_in_range = values.apply_operator("Abs").apply_operator("Less", _ID_LIMIT)
    is_integer = values.apply_operator("Equal", values.apply_operator("Floor"))
    is_valid_id = is_integer.apply_operator("And", is_in_range)
    return graph.add_node("Where", is_valid_id, values, fallback_codes).cast_to_int64()


def compute_category_keys(columns: Sequence[Column], codes: Sequence[Any]) -> Any:
    """Combine the codes of one or two columns, as arrays or ONNX tensors, into a key per row."""
    if len(codes) == 1:
        return codes[0] + 1
    stride = columns[1].n_codes + 1 if columns[1].kind == CATEGORY else _ID_KEY_STRIDE
    return (codes[0] + 1) * stride + codes[1] + 1
