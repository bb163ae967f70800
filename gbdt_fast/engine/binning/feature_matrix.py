"""Zero-copy access to a matrix of features, in any memory layout and either float width."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.jit.compiler import inline
from gbdt_fast.engine.jit.intrinsics import load_scalar

type Matrix = Any
"""Float32 or float64 values: a 2-D array, a list of 1-D columns, or a SciPy CSR matrix."""

_MAX_BLOCK_VALUES = 1 << 20
"""Bounds the size of the copies that `map_row_blocks` makes."""


class ColumnViews(NamedTuple):
    """The memory location of each column of a dense `Matrix`, which must outlive this object."""

    addresses: Array
    strides: Array
    """The distance in bytes between consecutive rows of each column."""
    item_sizes: Array
    n_rows: int


def is_sparse(matrix: Any) -> bool:
    """Return whether `matrix` is a SciPy sparse matrix or array, without importing SciPy."""
    return type(matrix).__module__.startswith("scipy.sparse")


def get_shape(matrix: Matrix) -> tuple[int, int]:
    """Return `(n_rows, n_columns)`."""
    if isinstance(matrix, list):
        return len(matrix[0]), len(matrix)
    return matrix.shape


def take_rows(matrix: Matrix, rows: Array | slice) -> Matrix:
    """Select `rows`, and return them in the same container type as `matrix`."""
    return [column[rows] for column in matrix] if isinstance(matrix, list) else matrix[rows]


def get_dense_column(matrix: Matrix, index: int) -> Array:
    """Return column `index` as a 1-D array."""
    if is_sparse(matrix):
        return np.asarray(matrix[:, [index]].toarray()[:, 0], np.float64)
    return np.asarray(matrix[index] if isinstance(matrix, list) else matrix[:, index])


def to_array(matrix: Matrix) -> Array:
    """Copy `matrix` into a row-major float64 array. Use `map_row_blocks` for a large matrix."""
    if not isinstance(matrix, np.ndarray):
        matrix = np.array(matrix).T if isinstance(matrix, list) else matrix.toarray()
    return matrix.astype(np.float64, "C")


def map_row_blocks(function: Callable[[Array], Array], matrix: Matrix) -> Array:
    """Apply `function` to row-major float64 blocks of bounded size, and concatenate the results."""
    n_rows, n_columns = get_shape(matrix)
    block_size = max(_MAX_BLOCK_VALUES // n_columns, 1)
    starts = range(0, max(n_rows, 1), block_size)
    blocks = (take_rows(matrix, slice(start, start + block_size)) for start in starts)
    return np.concatenate([function(to_array(block)) for block in blocks])


def view_columns(matrix: Matrix, column_indices: Array) -> ColumnViews:
    """Locate the columns `column_indices` of a dense matrix, without copying them."""
    if isinstance(matrix, list):
        columns = [matrix[index] for index in column_indices]
        layouts = [(column.ctypes.data, column.strides[0], column.itemsize) for column in columns]
        addresses, strides, item_sizes = np.array(layouts, np.int64).reshape(-1, 3).T.copy()
        return ColumnViews(addresses, strides, item_sizes, len(matrix[-1]))
    return ColumnViews(
        matrix.ctypes.data + column_indices.astype(np.int64) * matrix.strides[1],
        np.full(len(column_indices), matrix.strides[0], np.int64),
        np.full(len(column_indices), matrix.itemsize, np.int64),
        len(matrix),
    )


@inline
def load_float(address: int, item_size: int) -> float:
    """Load the float32 (`item_size` 4) or float64 at `address`, as a float64."""
    return float(
        np.float64(load_scalar(address, np.float32))
        if item_size == 4
        else load_scalar(address, np.float64)
    )
