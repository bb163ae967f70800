"""Property-based test of the invariants that hold for any settings, shape and input format."""

import pickle

import numpy as np
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from tests.tables import make_regression_data

HYPERPARAMETERS = st.fixed_dictionaries(
    {
        "loss": st.sampled_from(
            ["squared_error", "huber", "quantile", "poisson", "gamma", "tweedie", "log_loss"]
        )
    },
    optional={
        "max_leaves": st.sampled_from([2, 7, 256, 257, 1500]),
        "max_depth": st.integers(1, 11),
        "min_samples_leaf": st.sampled_from([1, 3]),
        "l1_regularization": st.just(0.5),
        "l2_regularization": st.just(0.0),
        "subsample": st.sampled_from([0.05, 0.7]),
        "sampling": st.just("uniform"),
        "max_features": st.sampled_from([0.01, 0.6]),
        "random_thresholds": st.just(True),
        "split_search": st.sampled_from(["screened", "exact"]),
        "min_split_gain": st.just(0.5),
        "max_bins": st.sampled_from([2, 15, 16, 17, 64]),
        "monotone_constraints": st.just({-1: 1}),
        "interaction_constraints": st.just([[0]]),
    },
)


@settings(max_examples=120)
@given(
    params=HYPERPARAMETERS,
    n_rows=st.sampled_from([1, 2, 25, 1023, 1025, 2048, 2049, 8191, 8193, 25_000, 66_000]),
    n_columns=st.sampled_from([2, 3, 8, 31, 33]),
    n_distinct=st.sampled_from([None, 3, 14, 30, 60]),
    input_format=st.sampled_from(["dense", "sparse", "categorical"]),
)
def test_raw_scores_agree_across_threads_pickling_and_shap(
    params, n_rows, n_columns, n_distinct, input_format
):
    X, y = make_regression_data(n_rows, n_columns, distinct=n_distinct, missing=0.1)
    X[np.abs(X) < 0.7] = 0
    if input_format == "categorical":  # Long category values would be pooled if they are rare.
        X[:, 0] = X[:, 0].round(3)
    y = y > 0 if params["loss"] == "log_loss" else np.exp(y / 4)
    data = scipy.sparse.csr_array(X) if input_format == "sparse" else X
    params = params | {
        "n_estimators": 2,
        "on_unknown": "ignore",
        "categorical_features": [0] if input_format == "categorical" else None,
    }
    model = gf.train(data, y, n_jobs=3, **params)
    raw_scores = model.predict_raw(data)
    assert np.isfinite(raw_scores).all()
    assert_array_equal(gf.train(data, y, n_jobs=1, **params).predict_raw(X), raw_scores)

    first_rows = slice(20)
    unpickled_model = pickle.loads(pickle.dumps(model))
    assert_array_equal(unpickled_model.predict_raw(X[first_rows]), raw_scores[first_rows])
    shap_values, base_value = model.shap_values(X[first_rows])
    assert_allclose(shap_values.sum(axis=1) + base_value, raw_scores[first_rows], atol=1e-9)

    # Training uses out-of-fold target encodings, so with those a row may reach a different leaf.
    if not model.schema.derived_features:
        nodes = model.forest.get_tree_nodes(1)
        leaf_counts = np.bincount(model.predict_leaves(data)[:, 1], minlength=len(nodes))
        assert_array_equal(leaf_counts, nodes["count"] * (nodes["left"] == 0))
        assert nodes["count"].min() >= min(n_rows, model.settings["min_samples_leaf"])
