"""The feature pipeline of one fit: a dataset's features, plus those fitted on its training rows.

A high-cardinality categorical column gets subset splits on its frequent categories, and target and
count encodings of all of them. A free-text column gets the features of `text.py`. AutoML may add a
trend or interaction features, or remove the subset splits.
"""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.dataset import BinMapper, Dataset
from gbdt_fast.dataset.derived_features import DerivedFeature
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.bins import MAX_EDGES, EdgeTables, bin_matrix, stack_features
from gbdt_fast.engine.binning.value_summary import ValueSummary
from gbdt_fast.feature_engineering.feature_specs import (
    FeatureSpec,
    PipelineSpec,
    fit_specified_features,
)
from gbdt_fast.feature_engineering.id_detection import find_id_columns
from gbdt_fast.feature_engineering.interactions import InteractionTransformer
from gbdt_fast.feature_engineering.target_encoding import (
    FittedFeature,
    compute_deduplication_weights,
    compute_target_gradients,
    fit_category_statistics,
    group_rows,
)
from gbdt_fast.feature_engineering.text import fit_text_features
from gbdt_fast.feature_engineering.trend import Trend, fit_trend
from gbdt_fast.settings import LIGHTGBM_FORMAT

MIN_FREQUENT_CATEGORY_ROWS = 10
"""A category with at least this many rows gets a separate bin, so that a split can isolate it."""
MAX_AUTOML_FREQUENT_CATEGORIES = 2000
"""The limit on separately binned categories per column under AutoML, which can detect that subset
splits do not help. With a fixed `n_estimators` the limit is `MAX_EDGES`."""
MAX_CATEGORY_PAIRS = 36
"""The maximum number of column pairs whose joint categories are target-encoded."""
MAX_CATEGORY_PAIR_ROWS = 1_500_000
"""Bounds `n_pairs * n_rows`, and so the time and memory that those encodings take."""

_MANTISSA_SCALE = 1 << 16
"""Interaction values are rounded to 16 significant bits before bin edges are computed from them."""


class _SubsetBinning(NamedTuple):
    """One binned copy of a high-cardinality column's category codes, for subset splits."""

    column_index: int
    edges: Array


class FeaturePipeline:
    """Fits derived features on a training dataset, and adds them to that dataset or to others.

    The `with_` and `without_` methods return modified copies that share the fitted features.
    """

    def __init__(self, dataset: Dataset, task: Task, spec: PipelineSpec | None = None) -> None:
        """Select and fit features, or fit those of `spec` except its interaction features."""
        self._dataset = dataset
        self._task = task
        if spec is None:
            self._features = _fit_features(dataset, task)
        else:
            feature_specs = self._select_feature_specs(spec, is_interaction=False)
            self._features = fit_specified_features(feature_specs, dataset, task)
        self._feature_edges = _compute_bin_edges(self._training_values, task)
        is_automl = task.settings.n_estimators == "auto"
        max_categories = MAX_AUTOML_FREQUENT_CATEGORIES if is_automl else MAX_EDGES
        self._subset_binnings = [
            _SubsetBinning(index, edges)
            for index in dataset.category_codes
            for edges in _compute_subset_edges(dataset, index, max_categories)
        ]
        self.trend: Trend | None = None
        self._cached_training_dataset: Dataset | None = None
        if spec and not spec.has_subset_splits:
            self._remove_subset_splits()
        if spec and spec.trend_column is not None and spec.trend_column in dataset.raw_columns:
            trend = fit_trend(dataset, task, spec.trend_column)
            self.trend = trend and trend._replace(excludes_time_feature=spec.excludes_time_feature)

    def to_spec(self) -> PipelineSpec:
        """Return the choices from which the same pipeline can be fitted on other rows."""
        return PipelineSpec(
            features=tuple(FeatureSpec.from_feature(feature.derived) for feature in self._features),
            has_subset_splits=self.has_subset_splits,
            trend_column=int(self.trend.column) if self.trend else None,
            excludes_time_feature=bool(self.trend and self.trend.excludes_time_feature),
        )

    def _select_feature_specs(
        self, spec: PipelineSpec, *, is_interaction: bool
    ) -> list[FeatureSpec]:
        return [
            feature
            for feature in spec.features
            if feature.is_interaction == is_interaction and feature.has_sources(self._dataset)
        ]

    @property
    def training_dataset(self) -> Dataset:
        """The training rows, with out-of-fold values of the fitted features. Built on first use."""
        if self._cached_training_dataset is None:
            dataset = self.trend.clip_time_outliers(self._dataset) if self.trend else self._dataset
            self._cached_training_dataset = self._build_dataset(dataset, self._training_values)
        return self._cached_training_dataset

    @property
    def has_subset_splits(self) -> bool:
        """Whether a split can isolate a category. If not, it can still isolate missing values."""
        return any(len(binning.edges) for binning in self._subset_binnings)

    @property
    def _training_values(self) -> list[Array]:
        return [feature.training_values for feature in self._features]

    def without_subset_splits(self) -> Self:
        """Return a copy with only the encodings, which is better if categories do not interact."""
        pipeline = self._copy_without_cache()
        pipeline._remove_subset_splits()
        return pipeline

    def _remove_subset_splits(self) -> None:
        """Remove those of the encoded columns. Trees have no other access to any other column."""
        sources = {source for feature in self._features for source in feature.derived.sources}
        encoded_columns = [index for index in self._dataset.category_codes if index in sources]
        self._subset_binnings = [
            *(_SubsetBinning(index, np.empty(0)) for index in encoded_columns),
            *(binning for binning in self._subset_binnings if binning.column_index not in sources),
        ]

    def with_trend(self, trend: Trend | None) -> Self:
        """Return a copy in which `trend` supplies the initial scores for boosting."""
        pipeline = self._copy_without_cache()
        pipeline.trend = trend
        return pipeline

    def with_specified_interactions(self, spec: PipelineSpec) -> Self:
        """Return a copy with the interaction features of `spec` appended."""
        feature_specs = self._select_feature_specs(spec, is_interaction=True)
        return self.with_interactions([feature.to_feature() for feature in feature_specs])

    def with_interactions(self, interactions: Sequence[DerivedFeature]) -> Self:
        """Return a copy with `interactions` appended, so existing feature indices stay valid."""
        if not interactions:
            return self
        transformer = InteractionTransformer(interactions)
        values = transformer.transform(self._dataset.raw_columns, self._task.n_threads)
        # 0.3 - 0.1 and 0.2 differ in their last bits, and no bin edge should separate them.
        mantissas, exponents = np.frexp(values)
        rounded = np.ldexp(np.round(mantissas * _MANTISSA_SCALE) / _MANTISSA_SCALE, exponents)
        new_features = list(map(FittedFeature, interactions, values, strict=True))
        new_edges = _compute_bin_edges(list(rounded), self._task)
        pipeline = self._copy_without_cache()
        pipeline._features = self._features + new_features
        pipeline._feature_edges = self._feature_edges + new_edges
        return pipeline

    def _copy_without_cache(self) -> Self:
        pipeline = copy.copy(self)
        pipeline._cached_training_dataset = None
        return pipeline

    def transform(self, dataset: Dataset, training_rows: Array | None = None) -> Dataset:
        """Return `dataset` with the fitted features added.

        If `dataset` contains the training rows, `training_rows` has their indices in it. They get
        their out-of-fold values, which prevents target leakage.
        """
        source_values = {**dataset.category_codes, **dataset.raw_columns}
        feature_values = []
        for feature in self._features:
            values = dataset.schema.compute_derived_feature(
                feature.derived, source_values, dataset.tokenized_columns
            )
            if training_rows is not None:
                values = values.copy()
                values[training_rows] = feature.training_values
            feature_values.append(values)
        return self._build_dataset(dataset, feature_values)

    def _build_dataset(self, dataset: Dataset, feature_values: list[Array]) -> Dataset:
        """Add the trend and the new binned features to `dataset`, and drop its unbinned columns."""
        result = self.trend.add_initial_scores(dataset) if self.trend else dataset
        result = dataclasses.replace(
            result, category_codes={}, raw_columns={}, tokenized_columns={}, id_candidates=()
        )
        if not (feature_values or self._subset_binnings):
            return result
        derived_features = tuple(feature.derived for feature in self._features)
        schema = dataclasses.replace(
            dataset.schema, derived_features=dataset.schema.derived_features + derived_features
        )
        float_codes = {
            index: np.where(codes < 0, np.float32("nan"), codes)
            for index, codes in dataset.category_codes.items()
        }
        subset_columns = [binning.column_index for binning in self._subset_binnings]
        new_features = [*subset_columns, *range(dataset.schema.n_features, schema.n_features)]
        new_values = [float_codes[index] for index in subset_columns] + feature_values
        new_edges = [binning.edges for binning in self._subset_binnings] + self._feature_edges
        new_bins = bin_matrix(
            new_values, np.arange(len(new_values)), EdgeTables(new_edges), self._task.n_threads
        )
        bin_mapper = BinMapper(
            np.append(dataset.bin_mapper.features, new_features),
            dataset.bin_mapper.edges + new_edges,
        )
        bins = stack_features(dataset.bins, new_bins)
        return dataclasses.replace(result, schema=schema, bin_mapper=bin_mapper, bins=bins)


def _fit_features(dataset: Dataset, task: Task) -> list[FittedFeature]:
    """Fit the category statistics, and then the text features."""
    if task.settings.init_model:  # Continued training keeps the schema of `init_model`.
        return []
    settings = task.settings
    encodes_ids = settings.learns_features and settings.export_format != LIGHTGBM_FORMAT
    candidate_indices = dataset.id_candidates if encodes_ids else ()
    id_candidates = {index: dataset.raw_columns[index] for index in candidate_indices}
    if not (dataset.category_codes or id_candidates or dataset.tokenized_columns):
        return []
    schema = dataset.schema
    target_gradients = compute_target_gradients(task, dataset.metadata)
    cardinalities = {
        index: len(schema.columns[index].categories) for index in dataset.category_codes
    }
    cardinalities |= find_id_columns(id_candidates, target_gradients)
    source_tuples: list[tuple[int, ...]] = [(index,) for index in cardinalities]
    if settings.allows_interaction_features:
        source_tuples += _select_column_pairs(cardinalities, dataset.n_rows)
    source_values = {**dataset.category_codes, **id_candidates}
    features = []
    for sources in source_tuples if task.settings.target_encoding else ():
        grouping = group_rows(schema, sources, source_values)
        features += fit_category_statistics(grouping, target_gradients)
    if settings.export_format is None:  # No export format has a tokenizer.
        for index, text_column in dataset.tokenized_columns.items():
            features += fit_text_features(index, text_column, target_gradients)
    return features


def _select_column_pairs(cardinalities: Mapping[int, int], n_rows: int) -> list[tuple[int, int]]:
    """Return the column pairs to encode jointly, starting with the lowest cardinalities."""
    column_indices = sorted(cardinalities, key=cardinalities.__getitem__)
    max_pairs = min(MAX_CATEGORY_PAIRS, MAX_CATEGORY_PAIR_ROWS // n_rows)
    return list(itertools.islice(itertools.combinations(column_indices, 2), max_pairs))


def _compute_subset_edges(dataset: Dataset, column_index: int, max_categories: int) -> list[Array]:
    """Return bin edges on both sides of each frequent category's code.

    One binned feature has at most `MAX_EDGES` edges, so more are split into overlapping arrays.
    """
    n_codes = dataset.schema.columns[column_index].n_codes
    keys = dataset.category_codes[column_index].astype(np.int64) + 1  # Missing values get key 0.
    weights = compute_deduplication_weights(dataset.metadata)
    row_counts = np.bincount(keys, weights, n_codes + 1)[1:]
    codes = np.argsort(-row_counts, kind="stable")[:max_categories]
    codes = codes[row_counts[codes] >= MIN_FREQUENT_CATEGORY_ROWS]
    edges = np.union1d(codes[codes > 0] - 0.5, codes[codes < n_codes - 1] + 0.5)
    starts = range(0, max(1, len(edges) - 1), MAX_EDGES - 1)
    return [edges[start : start + MAX_EDGES] for start in starts]


def _compute_bin_edges(feature_values: list[Array], task: Task) -> list[Array]:
    if not feature_values:
        return []
    summary = ValueSummary(np.arange(len(feature_values)), task.n_threads)
    summary.add_batch(feature_values)
    return summary.compute_binning(task.settings.max_bins).edges
