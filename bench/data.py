"""Synthetic tables. Each has a fifth as many test rows as training rows, from 20,000 to 200,000."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

N_TERMS = 30


class Table(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    n_classes: int
    """0 for a regression."""


def compute_signal(X: np.ndarray, seed: int = 0) -> np.ndarray:
    """Sum smooth, stepped and interacting terms of falling size, and scale to unit variance."""
    rng, total = np.random.default_rng([seed, 1]), np.zeros(len(X), np.float32)
    for term in range(N_TERMS):
        first, second = (X[:, index] for index in rng.integers(X.shape[1], size=2))
        shapes = (
            lambda a, b: np.cos(1.5 * a + 1),
            lambda a, b: np.tanh(a) * np.tanh(b) * 2,
            lambda a, b: np.where(a > b, 0.8, -0.8),
            lambda a, b: np.minimum(np.abs(a), 2) * np.sign(b - 0.3),
        )
        total += rng.choice([-1, 1]) / np.sqrt(2 + term) * shapes[term % 4](first, second)
    return (total - total.mean()) / total.std()


def _split_table(X, y, n_rows, n_classes) -> Table:
    return Table(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], n_classes)


def _count_total_rows(n_rows: int) -> int:
    return n_rows + max(20_000, min(200_000, n_rows // 5))


@functools.lru_cache(maxsize=1)
def make_dense_table(n_rows: int, n_columns: int, n_classes: int = 2) -> Table:
    """Continuous float32 columns, a third of them skewed."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((_count_total_rows(n_rows), n_columns), np.float32)
    if n_classes == 2:
        y = (rng.logistic(size=len(X)) < 2 * compute_signal(X)).astype(np.float32)
    elif n_classes:
        y = np.argmax(
            [1.5 * compute_signal(X, seed) + rng.gumbel(size=len(X)) for seed in range(n_classes)],
            axis=0,
        )
    else:
        y = compute_signal(X) + rng.normal(0, 0.5, len(X))
    X[:, ::3] = np.exp(0.7 * X[:, ::3])
    return _split_table(X, y, n_rows, n_classes)


def make_low_cardinality_table(n_rows: int, n_columns: int) -> Table:
    """Integer columns of 2 to 40 values, a tenth of them missing, and a numeric target."""
    rng, sizes = np.random.default_rng(0), np.geomspace(2, 40, n_columns).round().astype(int)
    X = rng.integers(sizes, size=(_count_total_rows(n_rows), n_columns)).astype(np.float32)
    y = compute_signal((X - X.mean(axis=0)) / X.std(axis=0)) + rng.normal(0, 0.5, len(X))
    X[rng.random(X.shape, np.float32) < 0.1] = np.nan
    return _split_table(X, y, n_rows, 0)


def make_sparse_table(
    n_rows: int, n_columns: int, entries_per_row: int, is_binary: bool = False
) -> Table:
    """Like words in documents: some columns are common, and most are rare."""
    rng, total = np.random.default_rng(0), _count_total_rows(n_rows)
    columns = (n_columns * rng.random(total * entries_per_row) ** 2).astype(np.int32)
    entries = rng.exponential(size=len(columns)).astype(np.float32)
    X = scipy.sparse.csr_matrix(
        (entries, columns, np.arange(total + 1) * entries_per_row), (total, n_columns)
    )
    X.sum_duplicates()
    X = X.sign() if is_binary else X
    score = X.sqrt() @ (rng.normal(size=n_columns) / (1 + np.arange(n_columns) / 50))
    y = rng.logistic(size=total) < 2 * (score - score.mean()) / score.std()
    return _split_table(X, y.astype(np.float32), n_rows, 2)
