"""Bin edges, and the mapping of values to bins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.dataset import memory_check
from gbdt_fast.engine.binning.bins import EdgeTables, bin_matrix
from gbdt_fast.engine.binning.value_summary import ValueSummary
from tests.tables import SINGLE_TREE_SETTINGS, get_model_bytes, make_regression_data


def compute_edges(X, max_bins=255, batch_boundaries=()):
    summary = ValueSummary(np.arange(X.shape[1]), 2)
    for batch in np.split(X, batch_boundaries):
        summary.add_batch(batch)
    return summary.compute_binning(max_bins).edges


@given(
    arrays(st.sampled_from([np.float32, np.float64]), st.tuples(st.integers(1, 400), st.just(2))),
    st.integers(2, 255),
)
def test_bins_match_searchsorted(X, max_bins):
    edges = compute_edges(X, max_bins)
    bins = bin_matrix(X, np.arange(2), EdgeTables(edges), 2).dense[:, : len(X)]
    for column, column_edges, actual_bins in zip(X.T.astype(np.float64), edges, bins, strict=True):
        n_distinct = len(np.unique(column[~np.isnan(column)]))
        assert (column_edges[1:] > column_edges[:-1]).all()
        assert len(set(actual_bins) - {0}) == min(n_distinct, max_bins)
        assert_array_equal(
            actual_bins, np.where(np.isnan(column), 0, 1 + column_edges.searchsorted(column))
        )


def test_bins_have_equal_counts_except_in_a_long_tail(rng):
    uniform, skewed = np.arange(51_000.0), rng.lognormal(size=51_000)
    edges = compute_edges(np.column_stack([uniform, skewed]))
    assert set(np.bincount(edges[0].searchsorted(uniform))) <= {199, 200, 201}
    bin_counts = np.bincount(edges[1].searchsorted(skewed))
    assert bin_counts.max() < 300
    assert bin_counts[-10:].sum() < 50


def test_edges_do_not_depend_on_batch_boundaries():
    X, _ = make_regression_data(300_000, 2)
    X[:, 1] = np.where(np.arange(len(X)) % 50_000 == 7, X[:, 1], 0)
    batched_edges = compute_edges(X, batch_boundaries=[10, 100_000, 140_000])
    for actual, expected in zip(batched_edges, compute_edges(X), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("rare_value", [1.0, np.nan])
def test_rare_value_gets_a_bin_despite_row_sampling(rare_value):
    x = np.zeros(1_000_000)
    x[5:30] = rare_value
    model = gf.train(x[:, None], 100.0 * (x != 0), loss="squared_error", **SINGLE_TREE_SETTINGS)
    assert_allclose(model.predict(x[4:6, None]), [0, 100], atol=1e-6)


def test_sample_covers_sorted_rows():
    x = np.repeat([1.0, 2.0], [400_000, 100_000])
    model = gf.train(x[:, None], x, loss="squared_error", **SINGLE_TREE_SETTINGS)
    assert_allclose(model.predict(x[[0, -1], None]), [1, 2])


def test_tail_gets_all_bins_that_a_heavy_value_leaves():
    edges = compute_edges(np.append(np.zeros(99_700), np.arange(1, 301))[:, None])[0]
    assert len(edges) == 254
    assert edges[0] == 0.5
    assert np.diff(edges).max() <= 2


def test_zero_weight_rows_do_not_affect_the_model(tmp_path, rng):
    X, y = make_regression_data(3000)
    weight = rng.uniform(1, 2, len(y)) * (rng.random(len(y)) > 0.1)
    X[weight == 0], y[weight == 0] = 1e30, np.nan
    has_weight = weight > 0
    settings = {"n_estimators": 5, "subsample": 0.7}
    model = gf.train(X, y, weight=weight, **settings)
    expected_model = gf.train(X[has_weight], y[has_weight], weight=weight[has_weight], **settings)
    assert get_model_bytes(model, tmp_path) == get_model_bytes(expected_model, tmp_path)


def test_steps_match_traversal_with_more_than_255_thresholds_per_feature():
    model = None
    for seed in range(5):
        model = gf.train(
            *make_regression_data(5000, 1, seed), n_estimators=10, max_leaves=100, init_model=model
        )
    assert len(np.unique(model.forest.thresholds)) > 2 * 255
    X, _ = make_regression_data(3000, 1, seed=9, missing=0.1)
    assert_array_equal(
        model.predictor.scorer.predict_by_steps(X, 2),
        model.predictor.scorer.predict_by_traversal(X),
    )


def test_exceeding_the_memory_limit_raises_with_an_estimate(monkeypatch):
    assert memory_check.get_memory_limit() > 1 << 27
    monkeypatch.setattr(memory_check, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory_check, "get_memory_limit", lambda: 40_000)
    with pytest.raises(gf.InputError, match="1,000 rows of 5 features needs about .* Dask"):
        gf.train(*make_regression_data(1000))
    assert gf.train(*make_regression_data(500), n_estimators=1).n_rounds == 1


@pytest.mark.parametrize("n_edges", [0, 1, 14, 15, 16, 253, 254])
@pytest.mark.parametrize("scale", [1e-50, 1e-40, 1.0, 1e38])
def test_float32_values_adjacent_to_float64_edges_get_exact_bins(n_edges, scale, rng):
    edges = np.sort(rng.normal(size=n_edges) * 3) * scale
    with np.errstate(all="ignore"):
        rounded_edges = np.append(edges, [0, np.inf, -np.inf, np.nan]).astype(np.float32)
        below = np.nextafter(rounded_edges, np.float32(-np.inf))
        above = np.nextafter(rounded_edges, np.float32(np.inf))
        x = np.concatenate([rounded_edges, below, above])
    actual_bins = bin_matrix(x[:, None], np.arange(1), EdgeTables([edges]), 1).dense[0, : len(x)]
    assert_array_equal(
        actual_bins, np.where(np.isnan(x), 0, 1 + edges.searchsorted(x.astype(float)))
    )
