"""The features that the trees split on, as the table that `Model.transform` returns."""

from typing import Any

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.binning.feature_matrix import Matrix, is_sparse, to_array
from gbdt_fast.io.column_names import make_unique_names


def list_feature_names(schema: Schema) -> list[str]:
    """Return a unique name for each column and each derived feature."""
    return make_unique_names(map(schema.get_feature_name, range(schema.n_features)))


def copy_features(chunk: Chunk) -> Matrix:
    """Return the features of `chunk` in a new float64 matrix, which is sparse if they are."""
    features = chunk.features
    return (features if is_sparse(features) else to_array(features)).astype(np.float64)


def build_feature_table(schema: Schema, features: Matrix) -> Any:
    """Convert dense results of `copy_features` to a Polars frame. Sparse ones stay as they are."""
    if is_sparse(features):
        return features
    import polars as pl

    # Only some input formats leave unused columns unread.
    features[:, [index for index, column in enumerate(schema.columns) if column.unused_reason]] = (
        np.nan
    )
    return pl.from_numpy(features, schema=list_feature_names(schema), orient="row")


def create_transformed_schema(schema: Schema) -> Schema:
    """Return a schema whose columns are the features of `schema`, with codes as categories."""
    code_counts = {
        index: column.n_codes
        for index, column in enumerate(schema.columns)
        if column.kind == CATEGORY
    }
    for source, feature in schema.sentinel_features.items():
        # There is also a code for a parsed cell, and one for the rare sentinel values.
        code_counts[feature] = len(schema.columns[source].parse_format.sentinels) + 2
    names = list_feature_names(schema)
    columns = tuple(
        Column(name, CATEGORY, tuple(map(str, range(code_counts[feature]))))
        if feature in code_counts
        else Column(name)
        for feature, name in enumerate(names)
    )
    return Schema(columns, table_column_names=tuple(names))
