"""The coarse histograms of the training data that a model stores for drift detection.

They are computed from the bins of a row sample. The profile holds a few counts for each column,
and no training rows or values other than bin edges.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, MAX_LOW_CARDINALITY, Column
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.engine.binning.bins import BIN_LIMIT, Bins
from gbdt_fast.engine.predictor.forest import Forest

_SAMPLE_SIZE = 4096
"""The number of training rows that the profile is computed from."""
_N_QUANTILE_BINS = 10
"""The number of equal-frequency bins that a numeric column is reduced to."""
_MAX_PROFILED_COLUMNS = 2000
"""In a wider table, only the columns with the most splits are profiled."""
_MIN_CATEGORY_ROWS = 10
"""In a high-cardinality column, a category needs this many sampled rows for a separate bin."""
_OUTLIER_MARGIN = 2
"""The distance from the training range to the outlier edges, as a multiple of that range."""
_TEXT_LENGTH_EDGES = np.unique(np.floor(1.06 ** np.arange(200)))
"""The bin edges for free text, which is profiled by its length in characters."""


class DriftHistogram(NamedTuple):
    """Bin counts and prediction moments of some rows. Those of several partitions can be merged."""

    edges_by_column: dict[int, Array]
    """The bin edges of each profiled column, by column index."""
    counts: Array
    """Shape (columns, bins), in the order of `edges_by_column`. Bin 0 holds missing values."""
    moments: Array
    """Shape (3, outputs): the row count, and the mean and variance of the predictions."""

    @classmethod
    def from_sample(cls, sample: Dataset, forest: Forest, predictions: Array) -> Self:
        """Count the rows of `sample`, for which `forest` gives `predictions` (rows, outputs)."""
        features, edges = sample.bin_mapper
        text_lengths = {
            index: tokenized.lengths
            for index, tokenized in sample.tokenized_columns.items()
            if sample.schema.columns[index].is_pure_text
        }
        binned = _select_binned_features(sample, forest, {*sample.category_codes, *text_lengths})
        edges_by_column = {int(features[index]): edges[index] for index in binned}
        counts = [count_rows_per_bin(sample.bins, binned)]
        for index, codes in sample.category_codes.items():
            edges_by_column[index] = np.arange(0.5, MAX_LOW_CARDINALITY)
            bins = np.minimum(codes, MAX_LOW_CARDINALITY).astype(np.int64) + 1
            counts.append(np.bincount(bins, minlength=BIN_LIMIT)[None])
        for index, lengths in text_lengths.items():
            edges_by_column[index] = _TEXT_LENGTH_EDGES
            bins = np.where(np.isnan(lengths), 0, _TEXT_LENGTH_EDGES.searchsorted(lengths) + 1)
            counts.append(np.bincount(bins, minlength=BIN_LIMIT)[None])
        return cls(edges_by_column, np.concatenate(counts), compute_moments(predictions))

    @classmethod
    def merge(cls, histograms: Sequence[Self]) -> Self:
        """Combine the `histograms` of disjoint sets of rows."""
        all_moments = np.array([histogram.moments for histogram in histograms])
        row_counts, means, variances = all_moments.transpose(1, 0, 2)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.average(means, axis=0, weights=row_counts)
            variance = np.average(variances + (means - mean) ** 2, axis=0, weights=row_counts)
        counts = np.sum([histogram.counts for histogram in histograms], axis=0)
        moments = np.array([row_counts.sum(axis=0), mean, variance])
        return cls(histograms[0].edges_by_column, counts, moments)


def _select_binned_features(sample: Dataset, forest: Forest, excluded_columns: set[int]) -> Array:
    """Return the indices into `sample.bin_mapper` of the input columns to profile by their bins."""
    features = sample.bin_mapper.features
    columns = sample.schema.columns
    indices = np.flatnonzero(features < len(columns))
    if len(indices) > _MAX_PROFILED_COLUMNS:
        split_counts = np.bincount(forest.split_nodes["feature"], minlength=len(features))[indices]
        ranking = np.argsort(-split_counts, kind="stable")
        indices = np.sort(indices[ranking[:_MAX_PROFILED_COLUMNS]])
    unused = {feature for feature in features[indices].tolist() if columns[feature].unused_reason}
    return indices[~np.isin(features[indices], list(excluded_columns | unused))]


def compute_moments(predictions: Array) -> Array:
    """Return `DriftHistogram.moments` for `predictions` of shape (rows, outputs)."""
    by_output = np.ascontiguousarray(predictions.T)
    with np.errstate(over="ignore", invalid="ignore"):
        mean, variance = by_output.mean(axis=1), by_output.var(axis=1)
    return np.array([np.full(len(mean), len(predictions)), mean, variance])


def count_rows_per_bin(bins: Bins, feature_indices: Array) -> Array:
    """Return the row counts, shape (features, `BIN_LIMIT`), of some features of `bins`."""
    counts = np.zeros((len(feature_indices), BIN_LIMIT), np.int64)
    for feature_counts, index in zip(counts, feature_indices.tolist(), strict=True):
        if bins.is_sparse:
            entries = bins.entry_bins[bins.entry_starts[index] : bins.entry_starts[index + 1]]
            feature_counts[bins.zero_bins[index]] = bins.n_rows - len(entries)
        else:
            entries = bins.dense[index, : bins.n_rows]
        feature_counts += np.bincount(entries, minlength=BIN_LIMIT)
    return counts


def sample_profile_rows(dataset: Dataset, total_rows: int) -> Dataset:
    """Sample `dataset` in proportion to its fraction of the `total_rows` in all partitions.

    The sample has no offsets, because the data that is compared with it may have none.
    """
    sample_size = math.ceil(_SAMPLE_SIZE * dataset.n_rows / total_rows)
    if sample_size < dataset.n_rows:
        rng = create_rng(0, "profile")
        rows = rng.choice(dataset.n_rows, sample_size, replace=False, shuffle=False)
        dataset = dataset.take(np.sort(rows))
    # The sample is too small to repay the cost of waking threads.
    serial_settings = dataclasses.replace(dataset.settings, n_jobs=1)
    return dataclasses.replace(dataset.with_metadata(offset=None), settings=serial_settings)


def build_drift_profile(dataset: Dataset, histogram: DriftHistogram) -> dict[str, Any]:
    """Return the drift profile in the format that `docs/model-file.md` specifies."""
    columns = dataset.schema.columns
    column_profiles = {
        columns[index].name: _coarsen_histogram(columns[index], edges, counts)
        for (index, edges), counts in zip(
            histogram.edges_by_column.items(), histogram.counts, strict=True
        )
    }
    row_counts, means, variances = np.nan_to_num(histogram.moments).tolist()
    return {
        "rows": int(row_counts[0]),
        "means": means,
        "variances": variances,
        "columns": column_profiles,
    }


def _coarsen_histogram(column: Column, edges: Array, counts: Array) -> dict[str, Any]:
    """Merge adjacent bins. The first of the resulting counts is that of missing values."""
    cumulative_counts = counts[: len(edges) + 2].cumsum().tolist()
    fine_edges = edges.tolist()
    if column.is_pure_text:
        column = Column(column.name)  # Text lengths are profiled as a numeric column.
    edge_indices = [
        index
        for index in _select_edge_indices(column, cumulative_counts)
        if math.isfinite(fine_edges[index])
    ]
    coarse_edges = [fine_edges[index] for index in edge_indices]
    boundaries = [
        0,
        cumulative_counts[0],
        *(cumulative_counts[index + 1] for index in edge_indices),
        cumulative_counts[-1],
    ]
    coarse_counts = [stop - start for start, stop in itertools.pairwise(boundaries)]
    if column.kind != CATEGORY and (outlier_edges := _compute_outlier_edges(fine_edges)):
        coarse_edges = [outlier_edges[0], *coarse_edges, outlier_edges[1]]
        coarse_counts = [coarse_counts[0], 0, *coarse_counts[1:], 0]
    return {"edges": coarse_edges, "counts": coarse_counts}


def _select_edge_indices(column: Column, cumulative_counts: list[int]) -> Iterable[int]:
    """Return the indices of the edges to keep. Edge `k` is the upper bound of bin `k + 1`."""
    all_edges = range(len(cumulative_counts) - 2)
    if column.kind != CATEGORY:
        return all_edges if len(all_edges) <= 1 else _select_quantile_edges(cumulative_counts)
    if len(column.categories) <= MAX_LOW_CARDINALITY:
        return all_edges
    if column.is_ordered:
        return _select_quantile_edges(cumulative_counts)
    # Categories are sorted by descending frequency. Rare ones are pooled, because their counts are
    # biased upward: a category is known only if it occurred in training.
    return itertools.takewhile(
        lambda index: cumulative_counts[index + 1] - cumulative_counts[index] >= _MIN_CATEGORY_ROWS,
        all_edges[:MAX_LOW_CARDINALITY],
    )


def _select_quantile_edges(cumulative_counts: list[int]) -> list[int]:
    """Return the indices of the edges that best give `_N_QUANTILE_BINS` bins of equal frequency."""
    n_missing = cumulative_counts[0]
    n_non_missing = cumulative_counts[-1] - n_missing
    indices = set()
    for quantile in range(1, _N_QUANTILE_BINS):
        rank = n_missing + n_non_missing * quantile / _N_QUANTILE_BINS
        index = bisect.bisect_left(cumulative_counts, rank, lo=1) - 1
        indices.add(index)
        bin_size = cumulative_counts[index + 1] - cumulative_counts[index]
        if bin_size * _N_QUANTILE_BINS >= n_non_missing:
            # A bin that fills a quantile by itself, such as the zeros of a count, keeps both edges.
            indices.add(index - 1)
    bin_sizes = np.diff(cumulative_counts)
    if 2 * bin_sizes.max() > n_non_missing:
        # If one bin has most rows, the others may hold all the signal, so add their quartiles.
        minority_counts = np.where(bin_sizes == bin_sizes.max(), 0, bin_sizes).cumsum()
        quartile_ranks = minority_counts[-1] * np.arange(1, 4) / 4
        indices.update(minority_counts.searchsorted(quartile_ranks).tolist())
    return sorted(index for index in indices if 0 <= index < len(cumulative_counts) - 2)


def _compute_outlier_edges(edges: list[float]) -> tuple[float, float] | None:
    """Return two edges far outside the training range, which reveal a change of units."""
    if len(edges) < 2:  # A single edge gives no range, except for that of a 0/1 column.
        return (-0.5, 1.5) if edges == [0.5] else None
    first, last = edges[0], edges[-1]
    margin = _OUTLIER_MARGIN * (last - first)
    low, high = first - margin, last + margin
    return (low, high) if -math.inf < low < first and last < high < math.inf else None
