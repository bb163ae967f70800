"""The input columns of a model, and the features that are derived from them.

Feature `i` is column `i` itself: a number, a category code, or a date in seconds since the epoch.
Derived features follow the columns, so without them a numeric array is already a feature matrix.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.column import NUMBER, Column
from gbdt_fast.dataset.derived_features import (
    BatchTransform,
    DerivedFeature,
    KnownIds,
    SentinelIndicator,
)
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import Matrix, is_sparse
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.io.cell_parsing import ColumnFormat

NAMES_WITH_UNDERSCORES = {"names": "underscores"}
"""The `Schema.locale_defaults` entry for LightGBM, which stores the column name "a b" as "a_b"."""
ABSENT_IS_MISSING = {"absent": "missing"}
"""The `Schema.locale_defaults` entry for XGBoost, where absent sparse entries are missing."""
FLOAT32_ARRAYS = {"arrays": "float32"}
"""The `Schema.locale_defaults` entry for LightGBM, which casts a non-float array to float32."""
NO_TRAINING_STATISTICS = {"statistics": "none"}
"""The `Schema.locale_defaults` entry of every imported model: `missing_fraction` is unknown."""

_MAX_CONCATENATED_ROWS = 32
"""Up to this many rows, the features are returned as one array instead of a list of columns."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """The definition of how a table is parsed, matched and converted to a feature matrix."""

    columns: tuple[Column, ...]
    derived_features: tuple[DerivedFeature, ...] = ()
    table_column_names: tuple[str, ...] = ()
    """All columns of the training table, including metadata and dropped columns. They are needed
    for input that can only be matched by position."""
    has_names: bool = True
    """False if the column names were generated from positions."""
    locale_defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The decimal separator and date order of the training table. For an imported model, the input
    conventions of its library."""
    metadata_formats: Mapping[str, ColumnFormat] = dataclasses.field(default_factory=dict)
    """The format of each metadata column that was parsed from strings, by `make_format_key`."""

    @property
    def n_features(self) -> int:
        """The number of columns and derived features."""
        return len(self.columns) + len(self.derived_features)

    @functools.cached_property
    def names(self) -> list[str]:
        """The names of `columns`."""
        return [column.name for column in self.columns]

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether a numeric matrix can hold all the input that the features need."""
        return not self.sentinel_features and all(
            column.kind == NUMBER or column.unused_reason for column in self.columns
        )

    @functools.cached_property
    def known_strings(self) -> list[Container[str]]:
        """The categories or the sentinel values of each column that has any."""
        categories = [column.category_index for column in self.columns if column.categories]
        sentinels = [column.format.sentinels for column in self.columns if column.format]
        return [*categories, *sentinels]

    @functools.cached_property
    def sentinel_features(self) -> dict[int, int]:
        """The feature index of each `SentinelIndicator`, by the index of its source column."""
        return {
            derived.sources[0]: feature
            for feature, derived in enumerate(self.derived_features, len(self.columns))
            if isinstance(derived, SentinelIndicator)
        }

    @functools.cached_property
    def known_ids(self) -> dict[int, KnownIds]:
        """The training values of each integer ID column, by column index."""
        return {
            derived.sources[0]: ids
            for derived in self.derived_features
            if (ids := derived.list_known_ids())
        }

    @functools.cached_property
    def text_columns(self) -> dict[int, str]:
        """The names of the free-text columns, by column index."""
        return {index: column.name for index, column in enumerate(self.columns) if column.is_text}

    @functools.cached_property
    def treats_absent_as_missing(self) -> bool:
        """Whether sparse input must be rejected, because its absent entries would be read as 0."""
        return ABSENT_IS_MISSING.items() <= self.locale_defaults.items()

    @functools.cached_property
    def has_underscored_names(self) -> bool:
        """Whether spaces in the original column names were replaced by underscores."""
        return NAMES_WITH_UNDERSCORES.items() <= self.locale_defaults.items()

    def get_sentinel_indicator(self, index: int) -> SentinelIndicator:
        """Return the indicator of column `index`, which must be a key of `sentinel_features`."""
        indicator = self.derived_features[self.sentinel_features[index] - len(self.columns)]
        assert isinstance(indicator, SentinelIndicator)
        return indicator

    @functools.cached_property
    def has_training_statistics(self) -> bool:
        """Whether each column's `missing_fraction` was measured on the training rows."""
        return not NO_TRAINING_STATISTICS.items() <= self.locale_defaults.items()

    def cast_input_array(self, data: Any) -> Any:
        """Round an integer array or nested list to float32, if the source library does that."""
        if not (FLOAT32_ARRAYS.items() <= self.locale_defaults.items() and self.is_numeric):
            return data
        if isinstance(data, np.ndarray | list):
            with contextlib.suppress(ValueError):  # The table reader reports ragged rows.
                if (array := np.asanyarray(data)).dtype.kind in "iu":
                    return array.astype(np.float32)
        return data

    def get_source_columns(self, feature: int) -> tuple[int, ...]:
        """Return the indices of the columns that `feature` is computed from."""
        if feature < len(self.columns):
            return (feature,)
        return self.derived_features[feature - len(self.columns)].sources

    def get_source_fractions(self, feature: int) -> list[tuple[int, float]]:
        """Return each source column of `feature`, with its fraction of the feature's importance."""
        if feature < len(self.columns):
            return [(feature, 1.0)]
        derived = self.derived_features[feature - len(self.columns)]
        return list(zip(derived.sources, derived.source_fractions.tolist(), strict=True))

    def get_feature_name(self, feature: int) -> str:
        """Return the display name of `feature`, such as "price" or "joined (month)"."""
        name = " & ".join(self.columns[source].name for source in self.get_source_columns(feature))
        if feature < len(self.columns):
            return name
        return f"{name} ({self.derived_features[feature - len(self.columns)].label})"

    def compute_column_importance(self, forest: Forest, kind: str) -> Array:
        """Return each column's total gain if `kind` is "gain", and otherwise its split count."""
        splits = forest.split_nodes
        weights = splits["gain"] if kind == "gain" else None
        feature_importance = np.bincount(splits["feature"], weights)
        column_importance = np.zeros(len(self.columns))
        for feature in np.flatnonzero(feature_importance).tolist():
            for source, fraction in self.get_source_fractions(feature):
                column_importance[source] += fraction * feature_importance[feature]
        return column_importance

    def get_columns(self, indices: Sequence[int]) -> list[Column]:
        """Return the columns at `indices`."""
        return [self.columns[index] for index in indices]

    def compute_derived_feature(
        self,
        derived: DerivedFeature,
        column_values: Sequence[Array] | Mapping[int, Array] | Array,
        tokenized_columns: Mapping[int, TokenizedColumn] = {},
    ) -> Array:
        """Compute `derived` from `column_values` or `tokenized_columns`, both indexed by column."""
        inputs: Any = tokenized_columns if derived.USES_TOKENS else column_values
        source_values = [inputs[source] for source in derived.sources]
        return derived.compute_values(self.get_columns(derived.sources), source_values)

    def append_derived_features(
        self,
        matrix: Matrix,
        tokenized_columns: Mapping[int, TokenizedColumn] = {},
        n_threads: int = 1,
    ) -> Matrix:
        """Return all features, given a `matrix` of the encoded columns, which is not modified."""
        if not self.derived_features:
            return matrix
        if is_sparse(matrix):
            return self._append_derived_to_sparse(matrix)
        columns = matrix if isinstance(matrix, list) else matrix.T
        derived = self._compute_all_derived(matrix, columns, tokenized_columns, n_threads)
        if isinstance(matrix, list) or len(matrix) > _MAX_CONCATENATED_ROWS:
            return [*columns, *derived]
        return np.concatenate([columns, derived]).T

    def _compute_all_derived(
        self,
        matrix: Any,
        column_values: Any,
        tokenized_columns: Mapping[int, TokenizedColumn],
        n_threads: int,
    ) -> Sequence[Array] | Array:
        """Compute the derived features. `column_values` is `matrix`, indexable by column."""
        n_unbatched, transform = self._batch_transform
        batched: Any = transform(matrix, n_threads) if transform else []
        unbatched = [
            self.compute_derived_feature(derived, column_values, tokenized_columns)
            for derived in self.derived_features[:n_unbatched]
        ]
        return [*unbatched, *batched] if unbatched else batched

    @functools.cached_property
    def _batch_transform(self) -> tuple[int, BatchTransform | None]:
        """The start index of the trailing derived features of one class, and their transform."""
        last_class = type(self.derived_features[-1])
        trailing = list(
            itertools.takewhile(
                lambda derived: type(derived) is last_class, reversed(self.derived_features)
            )
        )
        transform = last_class.create_batch_transform(trailing[::-1])
        return len(self.derived_features) - (len(trailing) if transform else 0), transform

    def _append_derived_to_sparse(self, matrix: Matrix) -> Matrix:
        import scipy.sparse

        sources = sorted({index for derived in self.derived_features for index in derived.sources})
        columns = dict(zip(sources, matrix[:, sources].toarray().T.astype(np.float64), strict=True))
        derived_values = np.transpose(self._compute_all_derived(columns, columns, {}, 1))
        return scipy.sparse.hstack([matrix, scipy.sparse.csr_array(derived_values)], "csr")
