"""Pool the categories that are frequent only because their rows are duplicated.

Schema inference pools the strings of fewer than `MIN_STORED_ROWS` rows. If one class was
oversampled, its IDs reach that count and those of the other classes do not, so the pooled code
would leak the target.
"""

import dataclasses
import itertools

import numpy as np

from gbdt_fast.dataset.column import MAX_LOW_CARDINALITY, NON_MISSING_CATEGORY, Column
from gbdt_fast.dataset.dataset import BinMapper, Dataset
from gbdt_fast.dataset.rare_values import MIN_STORED_ROWS
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.bins import allocate_dense_bins
from gbdt_fast.feature_engineering.target_encoding import compute_deduplication_weights


def pool_duplicated_categories(dataset: Dataset) -> Dataset:
    """Pool by deduplicated row counts, in each column of `dataset` that has pooled rows."""
    columns = list(dataset.schema.columns)
    indices = [
        index
        for index, column in enumerate(columns)
        if column.has_pooled_code and not column.unused_reason
    ]
    if not indices or dataset.settings.init_model:  # Continued training keeps its schema.
        return dataset
    weights = compute_deduplication_weights(dataset.metadata)
    if weights is None:
        return dataset
    for index in indices:
        codes = _get_codes(dataset, index)
        counts = np.bincount(codes + 1, weights, columns[index].n_codes + 1)[1:]
        is_stored = counts[:-1] >= MIN_STORED_ROWS
        if is_stored.all() or not counts[-1]:
            continue
        pooled_code = np.count_nonzero(is_stored)
        # The last entries are for the previous pooled code, and for the missing code -1.
        code_table = np.append(
            np.where(is_stored, is_stored.cumsum() - 1, pooled_code), [pooled_code, -1]
        )
        codes = code_table[codes]
        pooled_fraction = float(np.mean(codes == pooled_code))
        columns[index] = _keep_categories(columns[index], is_stored, pooled_fraction)
        dataset = _replace_codes(dataset, index, columns[index], codes)
        if any(index in row_filter.columns for row_filter in dataset.row_filters or ()):
            dataset = dataclasses.replace(dataset, row_filters=None)  # They hash the old codes.
    schema = dataclasses.replace(dataset.schema, columns=tuple(columns))
    return dataclasses.replace(dataset, schema=schema)


def _get_codes(dataset: Dataset, index: int) -> Array:
    """Return the int64 codes of the unordered column `index`, with -1 for missing values."""
    if index in dataset.category_codes:
        return dataset.category_codes[index].astype(np.int64)
    bin_index = dataset.bin_mapper.features.tolist().index(index)
    return np.asarray(dataset.bins.dense[bin_index, : dataset.n_rows].astype(np.int64) - 1)


def _keep_categories(column: Column, is_stored: Array, pooled_fraction: float) -> Column:
    """Return a copy of `column` with the categories in the mask `is_stored`."""
    if not is_stored.any():
        return dataclasses.replace(
            column,
            categories=(NON_MISSING_CATEGORY,),
            variant_spellings=(),
            is_id=True,
            unseen_fraction=0.0,
        )
    return dataclasses.replace(
        column,
        categories=tuple(itertools.compress(column.categories, is_stored)),
        variant_spellings=tuple(
            text for text in column.variant_spellings if is_stored[column.get_code(text)]
        ),
        unseen_fraction=max(column.unseen_fraction, pooled_fraction),
    )


def _replace_codes(dataset: Dataset, index: int, column: Column, codes: Array) -> Dataset:
    """Store the `codes` of column `index`: as bins if `column` has few categories."""
    category_codes = dict(dataset.category_codes)
    if len(column.categories) > MAX_LOW_CARDINALITY:
        category_codes[index] = codes.astype(category_codes[index].dtype)
        return dataclasses.replace(dataset, category_codes=category_codes)
    category_codes.pop(index, None)
    features, edges = dataset.bin_mapper
    edges_by_feature = dict(zip(features.tolist(), edges, strict=True))
    edges_by_feature[index] = np.arange(0.5, column.n_codes - 1)
    bins = allocate_dense_bins(len(edges_by_feature), dataset.n_rows)
    bins.dense[: len(features)] = dataset.bins.dense
    bins.dense[list(edges_by_feature).index(index), : dataset.n_rows] = codes + 1
    bin_mapper = BinMapper(np.array(list(edges_by_feature)), list(edges_by_feature.values()))
    return dataclasses.replace(
        dataset, bins=bins, bin_mapper=bin_mapper, category_codes=category_codes
    )
