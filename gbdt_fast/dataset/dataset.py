"""The binned training data, and the mapping from features to bins."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, MAX_LOW_CARDINALITY
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array, compute_offsets
from gbdt_fast.engine.binning.bins import MAX_EDGES, Bins, take_binned_rows
from gbdt_fast.engine.binning.value_summary import BinningResult
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.engine.predictor.forest import ALL_OUTPUTS, Forest
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import Settings
from gbdt_fast.training_summary import RowFilter

MAX_BINNED_CATEGORIES = MAX_EDGES + 1
"""The most categories that can each have a bin. This is the limit on a column's cardinality where
target encoding is not available."""

_MAX_SERIAL_TAKE_ROWS = 1 << 16
"""`Dataset.take` copies up to this many rows on one thread."""


class BinMapper(NamedTuple):
    """The schema features that are binned, and their bin edges. A feature may be binned twice."""

    features: Array
    """The schema feature index of each binned feature."""
    edges: list[Array]
    """The ascending bin edges of each binned feature."""

    @property
    def n_bins(self) -> Array:
        """The number of bins of each binned feature, including the bin for missing values."""
        return np.array([len(edges) + 2 for edges in self.edges])

    def build_forest(self, base_score: Array, rounds: Sequence[Sequence[Tree]]) -> Forest:
        """Combine the trees of `rounds` into a forest, converting bin thresholds to real values.

        The forest's feature indices are still indices into `features`.
        """
        trees = [tree for round_trees in rounds for tree in round_trees]
        tree_outputs = [
            output if tree.values.ndim == 1 else ALL_OUTPUTS
            for round_trees in rounds
            for output, tree in enumerate(round_trees)
        ]
        leaf_vectors = [
            tree.values.T[tree.node_to_leaf[tree.nodes["left"] == 0]]
            for tree in trees
            if tree.values.ndim == 2
        ]
        nodes = [tree.nodes for tree in trees]
        bin_thresholds = [tree.bin_thresholds for tree in trees]
        forest = Forest.from_trees(base_score, nodes, bin_thresholds, tree_outputs, leaf_vectors)
        edge_offsets = compute_offsets(self.n_bins - 2)
        edge_indices = edge_offsets[forest.threshold_features] + forest.thresholds.astype(np.int64)
        return dataclasses.replace(forest, thresholds=np.concatenate(self.edges)[edge_indices])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A table that has been read and binned, to be reused for several training runs.

    Create one with `prepare`, not with the constructor, and pass it as `data` to `train` or
    `cross_validate`. It holds the inferred schema, the binned features, the target and the other
    metadata columns, so those calls do not read or bin the table again. Training does not modify
    it.

    The settings passed to `prepare` are the defaults of later calls, which can override all of them
    except `init_model` and the column and parsing settings. Those, and metadata columns such as
    `target` and `weight`, must be passed to `prepare`.

    Attributes:
        n_rows: The number of rows. It excludes rows that were dropped because their weight is zero
            or their target is missing.
        warnings: The message of each `DataWarning` from reading the table, such as for excluded
            columns and dropped rows.

    The other attributes and the methods are internal, and may change in any release.

    Example:
        ```python
        import gbdt_fast as gf

        dataset = gf.prepare("customers.csv", "spend")
        models = [gf.train(dataset, n_estimators=200, max_leaves=n) for n in (15, 63)]
        ```
    """

    schema: Schema
    bin_mapper: BinMapper
    bins: Bins
    category_codes: Mapping[int, Array]
    """The codes of the unordered columns with more than `MAX_LOW_CARDINALITY` categories, by column
    index."""
    metadata: Metadata
    metadata_columns: Mapping[str, list[str | None]]
    """The column names that each metadata argument refers to, with None for an array."""
    is_file: bool
    n_input_rows: int
    """The number of rows in the input, including dropped rows."""
    settings: Settings
    warnings: tuple[str, ...] = ()
    tokenized_columns: Mapping[int, TokenizedColumn] = dataclasses.field(default_factory=dict)
    """The tokens of the free-text columns, by column index."""
    raw_columns: Mapping[int, Array] = dataclasses.field(default_factory=dict)
    """The unbinned values of the columns chosen in `raw_column_selection`, by column index."""
    row_filters: tuple[RowFilter, ...] | None = None
    """The value for `TrainingSummary.row_filters`."""
    id_candidates: tuple[int, ...] = ()
    """The indices of the integer columns that may be identifiers rather than quantities."""

    @property
    def n_rows(self) -> int:
        """The number of rows, excluding dropped rows."""
        return self.metadata.n_rows

    def take(self, rows: Array) -> Self:
        """Return the subset with the indices `rows`, which must be in ascending order."""
        is_parallel = len(rows) > _MAX_SERIAL_TAKE_ROWS
        n_threads = resolve_thread_count(self.settings.n_jobs) if is_parallel else 1
        return dataclasses.replace(
            self,
            bins=take_binned_rows(self.bins, rows, n_threads),
            category_codes={index: codes[rows] for index, codes in self.category_codes.items()},
            raw_columns={index: values[rows] for index, values in self.raw_columns.items()},
            tokenized_columns={
                index: tokenized.take(rows) for index, tokenized in self.tokenized_columns.items()
            },
            metadata=self.metadata.take(rows),
        )

    def with_metadata(self, **changes: Any) -> Self:
        """Return a copy in which the `Metadata` fields named in `changes` are replaced."""
        return dataclasses.replace(self, metadata=dataclasses.replace(self.metadata, **changes))

    def without_feature(self, feature: int) -> Self:
        """Return a copy in which the dense `feature` has one bin, so that no tree splits on it."""
        features, edges = self.bin_mapper
        bins = take_binned_rows(self.bins, np.arange(self.n_rows))
        bins.dense[features == feature] = 1
        edges = [
            feature_edges[:0] if index == feature else feature_edges
            for index, feature_edges in zip(features, edges, strict=True)
        ]
        return dataclasses.replace(self, bins=bins, bin_mapper=BinMapper(features, edges))

    def predict_raw_scores(self, forest: Forest) -> Array:
        """Return raw scores, shape (outputs, rows), for a forest from `BinMapper.build_forest`."""
        edges = self.bin_mapper.edges
        n_threads = resolve_thread_count(self.settings.n_jobs)
        scores = Scorer(forest).predict_binned(self.bins, np.arange(len(edges)), edges, n_threads)
        return self.metadata.build_raw_scores(scores)

    def with_initial_scores(self, forest: Forest) -> Self:
        """Return a copy on which boosting continues from the raw scores of `forest`."""
        return self.with_metadata(offset=None, initial_scores=self.predict_raw_scores(forest))

    def __repr__(self) -> str:
        return f"<Dataset of {self.n_rows:,} rows and {len(self.schema.columns):,} columns>"


def create_bin_mapper(
    schema: Schema, binning: BinningResult, max_categories: int = MAX_LOW_CARDINALITY
) -> BinMapper:
    """Select the features that trees can split on directly, with their bin edges.

    This omits unused columns, constant features, and unordered categorical columns with more than
    `max_categories` categories.
    """
    edges: dict[int, Array] = {}
    for feature in range(schema.n_features):
        column = schema.columns[schema.get_source_columns(feature)[0]]
        if column.unused_reason:
            continue
        if feature >= len(schema.columns) or column.kind != CATEGORY:
            if binning.is_splittable[feature]:
                edges[feature] = binning.edges[feature]
        elif column.is_ordered or len(column.categories) <= max_categories:
            categories_per_bin = (column.n_codes - 1) // MAX_BINNED_CATEGORIES + 1
            edges[feature] = np.arange(0.5, column.n_codes - 1, categories_per_bin)
    if not edges:
        # The grower requires at least one feature, even one that it cannot split on.
        edges[0] = np.empty(0)
    return BinMapper(np.array(list(edges), np.int64), list(edges.values()))
