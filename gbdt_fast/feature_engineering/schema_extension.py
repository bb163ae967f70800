"""Extend the schema of `init_model` with what new rows add: categories, and columns that vary.

The existing trees keep their answers, because they treat a new category as an unseen one.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from gbdt_fast.dataset.builder import DatasetBuilder
from gbdt_fast.dataset.categories import UNSEEN
from gbdt_fast.dataset.category_counter import CategoryCounter
from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.dataset.column_matching import match_columns
from gbdt_fast.dataset.column_profiler import MAX_CATEGORIES, UNUSED_CONSTANT, UNUSED_EMPTY
from gbdt_fast.dataset.derived_features import DerivedFeature
from gbdt_fast.dataset.rare_values import select_categories
from gbdt_fast.dataset.scan import TableScan
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import compute_offsets
from gbdt_fast.engine.predictor.forest import Forest, concatenate_nodes
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.feature_engineering.category_statistic import CategoryStatistic
from gbdt_fast.io.column_values import take_values, to_dictionary_array
from gbdt_fast.settings import Settings


def extend_init_model(
    builder: DatasetBuilder, metadata_columns: dict[str, Any], settings: Settings
) -> Any:
    """Return the predictor `settings.init_model`, extended for the rows of `builder`."""
    model = settings.init_model
    schema: Schema = model.schema
    scan = builder.scan
    names = match_columns(schema, scan.source, scan.metadata_reader.non_feature_columns)
    source_names = {index: name for index, name in enumerate(names) if name}
    scan.table.resolve_formats(builder.collect_type_stats())
    extended = _add_new_categories(schema, scan, source_names)
    revived, new_features = _profile_constant_columns(
        schema, scan, source_names, metadata_columns, settings
    )
    if not (extended or revived):
        return model
    replacements = extended | revived
    columns = tuple(replacements.get(index, column) for index, column in enumerate(schema.columns))
    derived_features = [
        _extend_statistic(feature, schema, columns)
        if isinstance(feature, CategoryStatistic) and extended.keys() & feature.sources
        else feature
        for feature in schema.derived_features
    ]

    def extend_scorer(scorer: Scorer) -> Scorer:
        forest = scorer.forest
        for index in extended:
            forest = _route_new_codes_as_unseen(forest, index, schema.columns[index])
        return Scorer(forest)

    calibration = model.calibration
    if calibration:
        calibration = calibration._replace(scale_scorer=extend_scorer(calibration.scale_scorer))
    new_schema = dataclasses.replace(
        schema, columns=columns, derived_features=(*derived_features, *new_features)
    )
    return dataclasses.replace(
        model, schema=new_schema, scorer=extend_scorer(model.scorer), calibration=calibration
    )


def _add_new_categories(
    schema: Schema, scan: TableScan, source_names: Mapping[int, str]
) -> dict[int, Column]:
    """Return, by index, the unordered columns that gain categories. Those are appended."""
    counters = {
        index: CategoryCounter()
        for index, column in enumerate(schema.columns)
        if column.categories
        and not (column.is_id or column.is_text or column.is_ordered or column.unused_reason)
    }
    if not counters or scan.source.sparse_matrix is not None:
        return {}
    for batch, rows in scan.iter_batches():
        for index, counter in counters.items():
            counter.add_batch(to_dictionary_array(take_values(batch[source_names[index]], rows)))
    extended = {}
    for index, counter in counters.items():
        column = schema.columns[index]
        unseen_counts = collections.Counter(
            {
                text: count
                for text, count in counter.count_categories().items()
                if column.get_code(text) == UNSEEN and not column.is_missing(text)
            }
        )
        max_count = max(MAX_CATEGORIES - len(column.categories), 0)
        categories, spellings = select_categories(unseen_counts, max_count)
        if categories:
            extended[index] = dataclasses.replace(
                column,
                categories=(*column.categories, *categories),
                variant_spellings=(*column.variant_spellings, *spellings),
            )
    return extended


def _profile_constant_columns(
    schema: Schema,
    scan: TableScan,
    source_names: Mapping[int, str],
    metadata_columns: dict[str, Any],
    settings: Settings,
) -> tuple[dict[int, Column], list[DerivedFeature]]:
    """Return the once constant or empty columns that now vary, and their new derived features."""
    indices = {
        name: index
        for index, name in source_names.items()
        if schema.columns[index].unused_reason in (UNUSED_CONSTANT, UNUSED_EMPTY)
        and name not in scan.metadata_reader.non_feature_columns
    }
    if not indices:
        return {}, []
    categorical_names: list[str | int] = [
        name for name, index in indices.items() if schema.columns[index].kind == CATEGORY
    ]
    settings = dataclasses.replace(
        settings,
        init_model=None,
        features=list(indices),
        drop=None,
        numeric_features=None,
        categorical_features=categorical_names,
        text_features=[],
        monotone_constraints=None,
    )
    builder = DatasetBuilder(scan.source, metadata_columns, settings)
    profile, _ = builder.profile_columns(builder.collect_type_stats()).build_schema(2)
    derived_sources = {source for feature in schema.derived_features for source in feature.sources}
    revived = {}
    for column in profile.columns:
        index = indices[column.name]
        old_column = schema.columns[index]
        is_compatible = index not in derived_sources or column.kind == old_column.kind
        if is_compatible and not column.unused_reason:
            revived[index] = dataclasses.replace(column, name=old_column.name)
    new_features = [
        dataclasses.replace(feature, sources=(index,))
        for feature in profile.derived_features
        if (index := indices[profile.names[feature.sources[0]]]) in revived
        and index not in derived_sources
    ]
    return revived, new_features


def _route_new_codes_as_unseen(forest: Forest, feature: int, old_column: Column) -> Forest:
    """Make each split on `feature` treat the codes beyond `old_column` as it did unseen values."""
    if old_column.has_pooled_code or not forest.n_trees:
        return forest  # No threshold exceeds the pooled code, so the new codes follow it.
    forest = forest.take_trees(np.arange(forest.n_trees))  # Puts the thresholds in node order.
    nodes = concatenate_nodes([forest.nodes])
    boundary = len(old_column.categories) - 0.5
    is_affected = (nodes["left"] > 0) & (nodes["feature"] == feature)
    owners = np.arange(len(nodes)).repeat(nodes["n_thresholds"])
    is_kept = ~is_affected[owners] | (forest.thresholds < boundary)
    counts = np.bincount(owners[is_kept], minlength=len(nodes))
    needs_boundary = is_affected & (counts % 2 != nodes["missing_right"])
    thresholds = np.insert(forest.thresholds[is_kept], counts.cumsum()[needs_boundary], boundary)
    nodes["n_thresholds"] = counts + needs_boundary
    nodes["first_threshold"] = compute_offsets(nodes["n_thresholds"])[:-1]
    return dataclasses.replace(forest, nodes=nodes, thresholds=thresholds)


def _extend_statistic(
    feature: CategoryStatistic, old_schema: Schema, columns: tuple[Column, ...]
) -> CategoryStatistic:
    """Return `feature` for the extended `columns`. A key is a code plus 1, and 0 is missing."""
    old_column, column = old_schema.columns[feature.sources[-1]], columns[feature.sources[-1]]
    if len(feature.sources) == 1:
        n_known = len(old_column.categories) + 1
        unseen_value = feature.table[n_known if old_column.has_pooled_code else 0]
        new_values = np.full(column.n_codes + 1 - n_known, unseen_value)
        return dataclasses.replace(feature, table=np.append(feature.table[:n_known], new_values))
    if column.kind != CATEGORY:
        return feature
    # The key of a pair depends on the code count of its second column.
    old_keys = np.divmod(feature.keys, old_column.n_codes + 1)
    first_keys, second_keys = (
        np.where(keys == old.n_codes, new.n_codes, keys) if old.has_pooled_code else keys
        for keys, old, new in zip(
            old_keys,
            old_schema.get_columns(feature.sources),
            [columns[source] for source in feature.sources],
            strict=True,
        )
    )
    return dataclasses.replace(feature, keys=first_keys * (column.n_codes + 1) + second_keys)
