"""Labeled rows, and the conversion of their features to a numeric matrix.

Both libraries take columns by position and categories as integer codes. Passing `train` such a
matrix, without names, also leaves it no column to parse, exclude or derive features from.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
import scipy.sparse

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError


class EncodedRows(NamedTuple):
    """A training or validation set, in the form that `train` receives."""

    matrix: Any
    label: Array
    weight: Array | None = None
    query: Array | None = None
    offset: Array | None = None


def to_row_values(name: str, values: Any, row_count: int) -> Array | None:
    """Convert the argument `name` to one float per row. None stays None."""
    if values is None:
        return None
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be numeric: {error}") from None
    if array.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"`{name}` must have one value for each of the {row_count:,} rows; "
            f"got shape {array.shape}"
        )
    return array.ravel()


def to_query_ids(group_sizes: Any, row_count: int) -> Array | None:
    """Convert the sizes of consecutive queries to one ID per row. None stays None."""
    if group_sizes is None:
        return None
    sizes = np.asarray(group_sizes, np.int64).ravel()
    if sizes.sum() != row_count or (sizes < 0).any():
        raise InputError(
            f"`group` must have query sizes that sum to the {row_count:,} rows; "
            f"got a sum of {sizes.sum():,}"
        )
    return np.arange(len(sizes)).repeat(sizes)


def to_table(data: Any) -> Any:
    """Return `data` as a pandas or Polars frame, a CSR matrix or a 2-D array."""
    if scipy.sparse.issparse(data):
        return data.tocsr()
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if hasattr(data, "columns"):
        return data if hasattr(data, "iloc") else pl.DataFrame(data)
    array = np.asarray(data)
    if array.ndim != 2:
        raise InputError(
            "the data must be a data frame, a sparse matrix or a 2-D array; "
            f"got {type(data).__name__} of shape {array.shape}"
        )
    return array


def take_rows(table: Any, row_indices: Array) -> Any:
    """Select rows of the result of `to_table` by index."""
    return getattr(table, "iloc", table)[row_indices]


def get_column_names(table: Any) -> list[str] | None:
    """Return the column names of a data frame, or None for a matrix."""
    return list(map(str, table.columns)) if hasattr(table, "columns") else None


class CategoricalColumn(NamedTuple):
    """A data frame column with a categorical dtype."""

    categories: list[Any]
    codes: Array
    """Indices into `categories`, and -1 for a missing value."""
    is_ordered: bool


def read_categorical_columns(table: Any) -> dict[int, CategoricalColumn]:
    """Return the columns of `table` that have a categorical dtype, by index."""
    columns = {}
    for index, dtype in enumerate(getattr(table, "dtypes", ())):
        if isinstance(dtype, pl.Categorical | pl.Enum):
            strings = table.to_series(index).cast(pl.String)
            enum = dtype if isinstance(dtype, pl.Enum) else pl.Enum(_list_distinct(strings))
            codes = strings.cast(enum).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
            columns[index] = CategoricalColumn(enum.categories.to_list(), codes, False)
        elif getattr(dtype, "name", None) == "category":
            codes = table.iloc[:, index].array.codes
            columns[index] = CategoricalColumn(dtype.categories.tolist(), codes, dtype.ordered)
    return columns


def _list_distinct(strings: pl.Series) -> list[str]:
    return sorted(strings.drop_nulls().unique())


@dataclasses.dataclass(frozen=True)
class FeatureEncoder:
    """Converts tables to matrices, with the category codes of the training data."""

    feature_count: int
    names: list[str] | None
    category_lists: list[list[Any]]
    """The categories of each column that had a categorical dtype, in column order."""
    categorical_indices: list[int]
    """The features whose splits are sets of codes, and not thresholds."""

    @classmethod
    def from_table(cls, table: Any, names: Sequence[str] | None, indices: Sequence[int]) -> Self:
        """Create the encoder of a training table. `names` replaces its column names."""
        feature_count = table.shape[1]
        if names is not None and len(names) != feature_count:
            raise InputError(f"got {len(names)} feature names for {feature_count} features")
        if any(not 0 <= index < feature_count for index in indices):
            raise InputError(
                f"categorical feature indices must be from 0 to {feature_count - 1}; got {indices}"
            )
        return cls(
            feature_count,
            get_column_names(table) if names is None else list(names),
            [column.categories for column in read_categorical_columns(table).values()],
            sorted(set(indices)),
        )

    def encode(self, data: Any, missing: float = math.nan) -> Any:
        """Return `data` as a matrix in which `missing` and invalid category codes are NaN."""
        table = to_table(data)
        if table.shape[1] != self.feature_count:
            raise InputError(
                f"the data has {table.shape[1]} features, but the training data had "
                f"{self.feature_count}"
            )
        matrix: Any = self._convert_frame(table) if hasattr(table, "columns") else table
        if scipy.sparse.issparse(matrix):
            if math.isnan(missing) and not self.categorical_indices:
                return matrix
            matrix = matrix.toarray()
        if not math.isnan(missing):
            matrix = np.where(matrix == missing, np.nan, matrix)
        if matrix.dtype.kind != "f" or (self.categorical_indices and matrix is table):
            matrix = _copy_as_floats(matrix)
        for index in self.categorical_indices:
            codes = np.trunc(matrix[:, index]) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
            matrix[:, index] = np.where(codes >= 0, codes, np.nan)
        return matrix

    def validate_names(self, names: list[str] | None) -> None:
        """Raise `InputError` if the training data had other column names. None means unnamed."""
        if names is None or self.names is None:
            return
        if [name.replace(" ", "_") for name in names] != [
            name.replace(" ", "_") for name in self.names
        ]:
            raise InputError(f"feature_names mismatch: expected {self.names}; got {names}")

    def _convert_frame(self, frame: Any) -> Array:
        categorical_columns = read_categorical_columns(frame)
        if len(categorical_columns) != len(self.category_lists):
            raise InputError(
                f"the data has {len(categorical_columns)} columns with a categorical dtype, but "
                f"the training data had {len(self.category_lists)}"
            )
        is_float32 = all(str(dtype).lower() == "float32" for dtype in frame.dtypes)
        matrix = np.empty(frame.shape, np.float32 if is_float32 else np.float64, order="F")
        category_lists = iter(self.category_lists)
        columns = frame.items() if hasattr(frame, "iloc") else frame.to_dict().items()
        for index, (name, series) in enumerate(columns):
            if column := categorical_columns.get(index):
                code_by_category = {value: code for code, value in enumerate(next(category_lists))}
                codes = [code_by_category.get(value, np.nan) for value in column.categories]
                matrix[:, index] = np.array([*codes, np.nan])[column.codes]
            else:
                matrix[:, index] = _convert_numeric_column(name, series)
        return matrix


def _convert_numeric_column(name: Any, series: Any) -> Array:
    dtype = series.dtype
    if isinstance(series, pl.Series):
        if dtype.is_numeric() or dtype == pl.Boolean:
            return series.cast(pl.Float64).to_numpy()
    elif dtype.kind in "biuf":
        return series.to_numpy(np.float64, na_value=np.nan)
    raise InputError(
        f"column {name!r} has the dtype {dtype}; convert it to a numeric, boolean or categorical "
        "dtype, or use `gbdt_fast.train`, which reads strings and dates"
    )


def _copy_as_floats(matrix: Array) -> Array:
    try:
        return matrix.astype(np.float32 if matrix.dtype == np.float32 else np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the data must be numeric: {error}") from None
