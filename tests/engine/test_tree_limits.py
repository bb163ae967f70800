"""`min_child_weight`, `max_delta_step` and `max_features_per_tree`."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from tests.tables import make_regression_data


def get_features_by_tree(model):
    splits = model.trees_frame().drop_nulls("feature")
    return [set(tree["feature"]) for tree in splits.partition_by("tree")]


@pytest.mark.parametrize("split_search", ["exact", "screened"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_min_child_weight_counts_rows_under_squared_error(split_search, is_sparse):
    X, y = make_regression_data(900, 4, missing=0.1)
    X[np.abs(X) < 0.5] = 0
    data = scipy.sparse.csr_array(X) if is_sparse else X
    settings = {"n_estimators": 3, "split_search": split_search}
    model = gf.train(data, y, min_samples_leaf=1, min_child_weight=37, **settings)
    expected = gf.train(data, y, min_samples_leaf=37, **settings)
    assert_array_equal(model.predict(X), expected.predict(X))


def test_min_child_weight_above_the_total_gives_no_split():
    X, y = make_regression_data(200, 3)
    assert not get_features_by_tree(gf.train(X, y, n_estimators=2, min_child_weight=1e300))


@pytest.mark.parametrize("max_delta_step", [0.25, 30.0])
@pytest.mark.parametrize("shared_trees", [False, True])
def test_max_delta_step_replaces_the_limit_of_the_loss(max_delta_step, shared_trees):
    y = np.append(np.arange(990) % 2, [2] * 10)  # The rare class has a Newton step above 60.
    X = (y == 2)[:, None]
    model = gf.train(
        X,
        y,
        task="classification",
        n_estimators=1,
        learning_rate=1,
        min_samples_leaf=1,
        l2_regularization=0,
        max_delta_step=max_delta_step,
        shared_trees=shared_trees,
    )
    steps = model.predict_raw(X) - model.predict_raw(X, rounds=0)
    assert np.abs(steps).max() == pytest.approx(max_delta_step)


@pytest.mark.parametrize(("fraction", "expected_count"), [(1e-9, 1), (0.3, 3), (0.55, 6)])
def test_each_tree_has_its_own_feature_sample(fraction, expected_count):
    X = np.random.default_rng(0).normal(size=(1000, 10))
    model = gf.train(X, X.sum(axis=1), n_estimators=8, max_features_per_tree=fraction)
    features_by_tree = get_features_by_tree(model)
    assert {len(features) for features in features_by_tree} == {expected_count}
    assert len(set.union(*features_by_tree)) > expected_count


def test_feature_sample_combines_with_constraints_and_split_sampling():
    X = np.random.default_rng(0).normal(size=(1000, 8))
    model = gf.train(
        X,
        X.sum(axis=1),
        n_estimators=8,
        max_features=0.5,
        max_features_per_tree=0.5,
        interaction_constraints=[[0, 1, 2, 3]],
    )
    features_by_tree = get_features_by_tree(model)
    assert len(features_by_tree) == 8
    first_group = {"x0", "x1", "x2", "x3"}
    for features in features_by_tree:
        assert features <= first_group or features.isdisjoint(first_group)
    assert min(map(len, features_by_tree)) < 3
