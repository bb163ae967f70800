"""Fit a given list of derived features on new rows, without selecting among candidates."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.column import CATEGORY
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.derived_features import DerivedFeature
from gbdt_fast.dataset.task import Task
from gbdt_fast.feature_engineering.category_statistic import (
    COUNT_ENCODING,
    TARGET_ENCODING,
    CategoryStatistic,
)
from gbdt_fast.feature_engineering.interactions import InteractionFeature
from gbdt_fast.feature_engineering.target_encoding import (
    FittedFeature,
    compute_target_gradients,
    fit_count_encoding,
    fit_target_encoding,
    group_rows,
)
from gbdt_fast.feature_engineering.text import (
    MAX_TEXT_SCORES,
    TEXT_SCORE,
    Corpus,
    TextLength,
    TextScore,
    WordCount,
)

FEATURE_CLASS_BY_KIND: dict[str, type[DerivedFeature]] = {
    kind: feature_class
    for feature_class in (CategoryStatistic, InteractionFeature, TextLength, TextScore, WordCount)
    for kind in feature_class.LABELS
}
"""The classes of the features that a `FeaturePipeline` adds."""
FITTED_KINDS = frozenset({TARGET_ENCODING, COUNT_ENCODING, TEXT_SCORE})
"""The kinds whose `keys` and `table` are statistics of the rows. Others define the feature."""


class FeatureSpec(NamedTuple):
    """The fields of a `DerivedFeature`, with empty `keys` and `table` for `FITTED_KINDS`."""

    kind: str
    sources: tuple[int, ...]
    output_index: int
    keys: tuple[int, ...] = ()
    table: tuple[float, ...] = ()

    @classmethod
    def from_feature(cls, feature: DerivedFeature) -> Self:
        spec = cls(feature.kind, tuple(map(int, feature.sources)), int(feature.output_index))
        if feature.kind in FITTED_KINDS:
            return spec
        return spec._replace(keys=tuple(feature.keys.tolist()), table=tuple(feature.table.tolist()))

    @property
    def is_interaction(self) -> bool:
        return self.kind in InteractionFeature.LABELS

    def to_feature(self) -> DerivedFeature:
        """Return the feature. It is complete unless `kind` is in `FITTED_KINDS`."""
        keys, table = np.array(self.keys, np.int64), np.array(self.table, np.float32)
        feature_class = FEATURE_CLASS_BY_KIND[self.kind]
        return feature_class(self.kind, self.sources, self.output_index, keys, table)

    def has_sources(self, dataset: Dataset) -> bool:
        """Return whether `dataset` has the unbinned values of the source columns.

        It lacks those of a column that is constant, or that has too few categories to be encoded.
        """
        if FEATURE_CLASS_BY_KIND[self.kind].USES_TOKENS:
            return dataset.tokenized_columns.keys() >= set(self.sources)
        return all(
            source in (dataset.category_codes if column.kind == CATEGORY else dataset.raw_columns)
            for source, column in zip(
                self.sources, dataset.schema.get_columns(self.sources), strict=True
            )
        )


class PipelineSpec(NamedTuple):
    """The choices that define a `FeaturePipeline`, apart from its training rows."""

    features: tuple[FeatureSpec, ...]
    has_subset_splits: bool
    trend_column: int | None
    excludes_time_feature: bool


def fit_specified_features(
    specs: Sequence[FeatureSpec], dataset: Dataset, task: Task
) -> list[FittedFeature]:
    """Fit category statistics and text features. `dataset` must have the sources of `specs`."""
    if not specs:
        return []
    target_gradients = compute_target_gradients(task, dataset.metadata)
    source_values = {**dataset.category_codes, **dataset.raw_columns}
    n_text_scores = min(len(target_gradients.gradients), MAX_TEXT_SCORES)
    # The features of the same sources are adjacent, so one cache entry suffices.
    get_grouping = functools.lru_cache(1)(
        lambda sources: group_rows(dataset.schema, sources, source_values)
    )
    get_corpus = functools.lru_cache(1)(
        lambda index: Corpus(index, dataset.tokenized_columns[index], target_gradients)
    )

    def fit_feature(spec: FeatureSpec) -> FittedFeature:
        if spec.kind == TARGET_ENCODING:
            grouping = get_grouping(spec.sources)
            return fit_target_encoding(spec.output_index, grouping, target_gradients)
        if spec.kind == COUNT_ENCODING:
            return fit_count_encoding(get_grouping(spec.sources), target_gradients)
        if spec.kind == TEXT_SCORE:
            return get_corpus(spec.sources[0]).fit_text_score(spec.output_index, n_text_scores)
        feature = spec.to_feature()
        values = dataset.schema.compute_derived_feature(feature, {}, dataset.tokenized_columns)
        return FittedFeature(feature, values)

    return list(map(fit_feature, specs))
