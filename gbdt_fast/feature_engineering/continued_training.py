"""Build the dataset for continued training, which extends the schema of `init_model`."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from gbdt_fast.dataset.builder import DatasetBuilder
from gbdt_fast.dataset.dataset import BinMapper, Dataset, create_bin_mapper
from gbdt_fast.dataset.derived_features import DerivedFeature
from gbdt_fast.dataset.row_filter import SEEN_ROWS_KEY, RowFilterBuilder, find_seen_rows
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import Task
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import get_dense_column
from gbdt_fast.feature_engineering.category_statistic import TARGET_ENCODING
from gbdt_fast.feature_engineering.schema_extension import extend_init_model
from gbdt_fast.feature_engineering.target_encoding import (
    compute_target_gradients,
    fit_target_encoding,
    group_rows,
)
from gbdt_fast.feature_engineering.text import MAX_TEXT_SCORES, Corpus, TextScore
from gbdt_fast.settings import Settings

_MIN_REFIT_FRACTION = 0.4
"""A feature that is refitted on a smaller fraction of `init_model`'s row count is too noisy to
stand in for the stored one. The new trees then do not split on it."""


def build_continuation_dataset(
    data: Any, metadata_columns: dict[str, Any], settings: Settings
) -> Dataset:
    """Bin `data` with new bin edges, and take its initial scores from `settings.init_model`.

    The dataset's settings have the extended `init_model`, whose schema is the dataset's.
    """
    builder = DatasetBuilder(data, metadata_columns, settings, settings.init_model.schema)
    model = extend_init_model(builder, metadata_columns, settings)
    if model is not settings.init_model:
        settings = dataclasses.replace(settings, init_model=model)
        builder = DatasetBuilder(builder.scan.source, metadata_columns, settings, model.schema)
    profiler = builder.profile_columns(builder.collect_type_stats())
    schema, binning = profiler.build_schema(settings.max_bins)
    bin_mapper = create_bin_mapper(schema, binning)
    n_rows = builder.scan.metadata.n_rows
    filters = model.training_summary.row_filters
    is_seen = np.ones(n_rows, bool)  # Without filters, any row may have been seen.
    if filters is not None:
        is_seen = find_seen_rows(filters, builder.scan.iter_chunks(schema, "ignore"))
    task = Task.from_target(model.target, settings)
    replacements = _recompute_leaky_features(builder, schema, task, is_seen)
    if n_rows < _MIN_REFIT_FRACTION * model.training_summary.row_count:
        bin_mapper = _disable_splits(bin_mapper, replacements.keys())
        replacements = {}
    filter_builder = RowFilterBuilder(schema, bin_mapper, n_rows)
    dataset = builder.build_dataset(schema, bin_mapper, (), replacements, filter_builder)
    if filters is None:
        return dataset
    dataset = dataset.with_metadata(
        auxiliary_columns={**dataset.metadata.auxiliary_columns, SEEN_ROWS_KEY: is_seen}
    )
    return dataclasses.replace(dataset, row_filters=filter_builder.build_filters(filters, ~is_seen))


def _disable_splits(bin_mapper: BinMapper, features: Set[int]) -> BinMapper:
    edges = [
        feature_edges[:0] if feature in features else feature_edges
        for feature, feature_edges in zip(bin_mapper.features, bin_mapper.edges, strict=True)
    ]
    return BinMapper(bin_mapper.features, edges)


def is_target_dependent(feature: DerivedFeature) -> bool:
    """Return whether `feature` would leak the target if applied to the rows it was fitted on."""
    return feature.kind == TARGET_ENCODING or isinstance(feature, TextScore)


def _recompute_leaky_features(
    builder: DatasetBuilder, schema: Schema, task: Task, is_seen: Array
) -> dict[int, Array]:
    """Return out-of-fold values, by feature index, for the features that leak these rows' targets.

    A stored feature counts as leaky if it fits the targets better than an out-of-fold refit does.
    Only the rows in `is_seen` get new values.
    """
    features = {
        index: feature
        for index, feature in enumerate(schema.derived_features, len(schema.columns))
        if is_target_dependent(feature)
    }
    if not (features and is_seen.any()):
        return {}
    source_indices = {source for feature in features.values() for source in feature.sources}
    values, text_columns = _read_features(builder, schema, features.keys() | source_indices)
    target_gradients = compute_target_gradients(task, task.encode_metadata(builder.scan.metadata))
    corpora = {
        index: Corpus(index, text_column, target_gradients)
        for index, text_column in text_columns.items()
    }
    n_text_scores = min(len(target_gradients.gradients), MAX_TEXT_SCORES)
    replacements = {}
    for index, feature in features.items():
        output_index = feature.output_index
        if isinstance(feature, TextScore):
            refitted = corpora[feature.sources[0]].fit_text_score(output_index, n_text_scores)
        else:
            grouping = group_rows(schema, feature.sources, values)
            refitted = fit_target_encoding(output_index, grouping, target_gradients)
        stored_gain = target_gradients.compute_gain(output_index, values[index])
        if stored_gain > target_gradients.compute_gain(output_index, refitted.training_values):
            replacements[index] = np.where(is_seen, refitted.training_values, values[index])
    return replacements


def _read_features(
    builder: DatasetBuilder, schema: Schema, feature_indices: Set[int]
) -> tuple[Mapping[int, Array], Mapping[int, TokenizedColumn]]:
    """Read the values of the features at `feature_indices`, and the tokens of every text column."""
    value_chunks: dict[int, list[Array]] = {index: [] for index in feature_indices}
    text_chunks: dict[int, list[TokenizedColumn]] = {index: [] for index in schema.text_columns}
    for chunk in builder.scan.iter_chunks(schema, "ignore"):
        for index in value_chunks:
            value_chunks[index].append(get_dense_column(chunk.features, index))
        for index in text_chunks:
            text_chunks[index].append(chunk.tokenized_columns[index])
    return (
        {index: np.concatenate(chunks) for index, chunks in value_chunks.items()},
        {index: TokenizedColumn.concatenate(chunks) for index, chunks in text_chunks.items()},
    )
