"""Select the numeric columns whose unbinned values a dataset keeps, for AutoML's feature search."""

from collections.abc import Sequence

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, DATE, NUMBER
from gbdt_fast.dataset.counters import compute_standard_ranks
from gbdt_fast.dataset.dataset import BinMapper
from gbdt_fast.dataset.row_sample import RowSampler
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.column_names import resolve_column_names
from gbdt_fast.io.column_values import MAX_EXACT_INTEGER
from gbdt_fast.settings import Settings

MIN_ID_CARDINALITY = 20
"""The minimum number of distinct values of an integer identifier column."""

# A table with more rows, or more numeric cells, gets no interaction features.
_MAX_INTERACTION_ROWS = 400_000
_MAX_INTERACTION_CELLS = 1 << 25

_MAX_ID_CANDIDATE_CELLS = 1 << 23
"""Bounds the memory of the identifier candidates: rows times columns."""
_MIN_ID_CANDIDATE_LIMIT = 4
"""This many candidates are allowed even if they exceed `_MAX_ID_CANDIDATE_CELLS`."""


def select_numeric_columns(
    schema: Schema, n_rows: int, time_columns: Sequence[str | None]
) -> list[int]:
    """Return the indices of the number and date columns to keep.

    These are all such columns if the table is small enough for interaction features, and otherwise
    only `time_columns`. A None there stands for an array, which may equal any date column.
    """
    columns = schema.columns
    indices = [
        index
        for index, column in enumerate(columns)
        if column.kind != CATEGORY and not column.unused_reason
    ]
    if n_rows <= _MAX_INTERACTION_ROWS and n_rows * len(indices) <= _MAX_INTERACTION_CELLS:
        return indices
    has_time_array = None in time_columns
    return [
        index
        for index in indices
        if columns[index].name in time_columns or (has_time_array and columns[index].kind == DATE)
    ]


def select_id_candidates(
    schema: Schema, bin_mapper: BinMapper, n_rows: int, settings: Settings, sampler: RowSampler
) -> list[int]:
    """Return the indices of the integer columns that may be identifiers.

    Columns in `numeric_features` or with a monotone constraint are known to be quantities. If there
    are too many candidates, those that behave most like one in the sample take priority.
    """
    names = schema.table_column_names
    quantity_names = resolve_constrained_columns(settings, names)
    quantity_names += resolve_column_names(settings.numeric_features, names, "numeric_features")
    candidates = [
        index
        for index, edges in zip(bin_mapper.features.tolist(), bin_mapper.edges, strict=True)
        if index < len(schema.columns)
        and schema.columns[index].kind == NUMBER
        and schema.names[index] not in quantity_names
        and _has_integer_id_edges(edges)
    ]
    max_count = max(_MAX_ID_CANDIDATE_CELLS // n_rows, _MIN_ID_CANDIDATE_LIMIT)
    if len(candidates) > max_count:
        sample = sampler.build_sample()
        for target in map(compute_standard_ranks, sample.targets[:1]):
            candidates.sort(key=lambda index: -_compute_roughness(sample.features[index], target))
    return sorted(candidates[:max_count])


def _compute_roughness(values: Array, target: Array) -> float:
    """Return a z-score for the target varying more between adjacent values than within one."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    n_steps, n_repeats = len(counts) - 1, len(values) - len(counts)
    if not (n_steps and n_repeats):
        return 0.0
    means = np.bincount(codes, target) / counts
    within_variance = np.square(target - means[codes]).sum() / n_repeats
    step_variance = np.mean(np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1]))
    return float((step_variance - within_variance) / np.sqrt(3 / n_steps + 2 / n_repeats))


def _has_integer_id_edges(edges: Array) -> bool:
    """Return whether `edges` are midpoints between at least `MIN_ID_CARDINALITY` exact integers."""
    return bool(
        len(edges) >= MIN_ID_CARDINALITY - 1
        and np.abs(edges).max() < MAX_EXACT_INTEGER
        and not (edges % 0.5).any()
    )


def resolve_constrained_columns(settings: Settings, names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that have a nonzero monotone constraint."""
    keys = [key for key, sign in (settings.monotone_constraints or {}).items() if sign]
    return resolve_column_names(keys, names, "monotone_constraints")


def downcast_if_lossless(values: Array) -> Array:
    """Return `values` as float32 if that preserves every value, and otherwise unchanged."""
    with np.errstate(over="ignore", under="ignore"):
        downcast = values.astype(np.float32)
    return downcast if np.array_equal(downcast, values, equal_nan=True) else values
