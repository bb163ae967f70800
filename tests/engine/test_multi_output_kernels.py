"""The multi-output kernels against NumPy, for shapes that span several chunks and blocks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from gbdt_fast.engine.grower.multi_output import (
    add_leaf_vectors,
    project_gradients,
    sum_gradients_by_leaf,
)
from gbdt_fast.engine.predictor.steps import select_leaf_dtype
from gbdt_fast.objectives.kernels import compute_softmax_gradients
from gbdt_fast.objectives.metadata import Metadata

N_THREADS = 3

pytestmark = pytest.mark.parametrize(
    ("n_outputs", "n_rows"), [(3, 1), (2, 8192), (7, 20_001), (100, 8200), (701, 3100)]
)


@pytest.mark.parametrize("n_leaves", [1, 64, 65, 300])
def test_leaf_sums_match_bincount_for_any_thread_count(n_outputs, n_rows, n_leaves, rng):
    leaf_indices = rng.integers(n_leaves, size=n_rows).astype(select_leaf_dtype(n_leaves))
    gradients, hessians = rng.normal(size=(2, n_outputs, n_rows))
    serial_sums = sum_gradients_by_leaf(leaf_indices, n_leaves, gradients, hessians, 1)
    parallel_sums = sum_gradients_by_leaf(leaf_indices, n_leaves, gradients, hessians, N_THREADS)
    expected = [
        [np.bincount(leaf_indices, output_values, n_leaves) for output_values in derivatives]
        for derivatives in (gradients, hessians)
    ]
    assert_array_equal(serial_sums, parallel_sums)
    assert_allclose(serial_sums, expected, atol=1e-9)


def test_add_leaf_vectors_updates_each_row_once(n_outputs, n_rows, rng):
    n_leaves = 9
    leaf_indices = rng.integers(n_leaves, size=n_rows).astype(select_leaf_dtype(n_leaves))
    leaf_values = rng.normal(size=(n_outputs, n_leaves))
    raw_scores = rng.normal(size=(n_outputs, n_rows))
    expected = raw_scores + leaf_values[:, leaf_indices]
    add_leaf_vectors(leaf_indices, leaf_values, raw_scores, N_THREADS)
    assert_array_equal(raw_scores, expected)


def test_project_gradients_matches_matrix_product(n_outputs, n_rows, rng):
    gradients, hessians = rng.random((2, n_outputs + 1, n_rows))
    direction = rng.normal(size=n_outputs)
    gradient_scales = 1 + rng.random(n_outputs)
    project_gradients(gradients, hessians, direction, gradient_scales, N_THREADS)
    assert_allclose(gradients[-1], direction / gradient_scales @ gradients[:-1], atol=1e-9)
    assert_allclose(hessians[-1], direction**2 @ hessians[:-1])


def test_softmax_gradients_match_scipy(n_outputs, n_rows, rng):
    target = rng.integers(n_outputs, size=n_rows).astype(float)
    raw_scores, gradients, hessians = rng.normal(size=(3, n_outputs, n_rows))
    compute_softmax_gradients(Metadata(n_rows, target), raw_scores, gradients, hessians, N_THREADS)
    expected = softmax(raw_scores, axis=0) - (np.arange(n_outputs)[:, None] == target)
    assert_allclose(gradients, expected, atol=1e-9)
