"""Translates monotone and interaction constraints from input columns to the grower's features."""

import itertools

import numpy as np

from gbdt_fast.dataset.dataset import BinMapper
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array, compute_offsets
from gbdt_fast.engine.grower.state import FeatureConstraints
from gbdt_fast.errors import InputError
from gbdt_fast.feature_engineering.exportability import describe_unsupported_feature
from gbdt_fast.io.column_names import resolve_column_names
from gbdt_fast.settings import Settings


def build_feature_constraints(
    schema: Schema, bin_mapper: BinMapper, settings: Settings
) -> FeatureConstraints:
    """Apply each column's constraints to its own feature and to the features derived from it."""
    features = bin_mapper.features
    is_input_column = features < len(schema.columns)
    sources_by_feature = list(map(schema.get_source_columns, features))
    sources = np.fromiter(itertools.chain.from_iterable(sources_by_feature), np.int64)
    source_offsets = compute_offsets(list(map(len, sources_by_feature)))[:-1]
    first_sources = sources[source_offsets]

    is_unordered = np.array(
        [bool(column.categories) and not column.is_ordered for column in schema.columns]
    )
    is_sentinel = np.isin(features, list(schema.sentinel_features.values()))
    is_categorical = is_sentinel | (is_input_column & is_unordered[first_sources])

    column_signs = _resolve_monotone_constraints(
        schema, settings.monotone_constraints or {}, is_unordered
    )
    # A feature derived from a monotone column, such as a date's month, would break monotonicity.
    has_monotone_source = np.logical_or.reduceat(column_signs[sources] != 0, source_offsets)
    is_excluded = ~is_input_column & has_monotone_source
    if export_format := settings.export_format:
        is_excluded |= [
            bool(describe_unsupported_feature(schema, feature, export_format))
            for feature in features
        ]

    column_groups = _resolve_interaction_groups(schema, settings.interaction_constraints or [])
    feature_groups = np.logical_and.reduceat(column_groups[:, sources], source_offsets, axis=1)
    if settings.interaction_constraints or is_excluded.any():
        feature_groups = feature_groups & ~is_excluded
    else:
        feature_groups = feature_groups[:0]

    return FeatureConstraints(
        is_categorical=is_categorical & (bin_mapper.n_bins > 2),
        monotone_constraints=column_signs[first_sources] * is_input_column,
        interaction_groups=np.ascontiguousarray(feature_groups),
    )


def _resolve_monotone_constraints(
    schema: Schema, constraints: dict[str | int, int], is_unordered: Array
) -> Array:
    """Return 1, -1 or 0 for each column."""
    signs = np.zeros(len(schema.columns), np.int64)
    for column, sign in constraints.items():
        signs[_resolve_column_indices(schema, [column], "monotone_constraints")] = sign
    invalid_columns = np.flatnonzero(is_unordered & (signs != 0))
    if len(invalid_columns):
        name = schema.names[invalid_columns[0]]
        raise InputError(f"`monotone_constraints`: the categories of {name!r} have no order")
    return signs


def _resolve_interaction_groups(schema: Schema, groups: list[list[str | int]]) -> Array:
    """Return a mask of shape (n_groups + 1, n_columns). The last group has the other columns."""
    is_member = np.zeros((len(groups) + 1, len(schema.columns)), bool)
    for index, group in enumerate(groups):
        is_member[index, _resolve_column_indices(schema, group, "interaction_constraints")] = True
    is_member[-1] = ~is_member.any(axis=0)
    return is_member


def _resolve_column_indices(
    schema: Schema, columns: list[str | int], setting_name: str
) -> list[int]:
    names = resolve_column_names(columns, schema.table_column_names, setting_name)
    for name in names:
        if name not in schema.names:
            raise InputError(f"`{setting_name}`: the column {name!r} is not a feature")
    return [schema.names.index(name) for name in names]
