"""SHAP values and SHAP interaction values."""

import itertools
import math

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import xgboost
from numpy.testing import assert_allclose

import gbdt_fast as gf
from gbdt_fast.engine.predictor.forest import get_split_thresholds
from tests.tables import SINGLE_TREE_SETTINGS, make_customers, make_regression_data

TABLE = make_customers()


def compute_conditional_expectation(forest, nodes, node_index, row, coalition):
    """Follow `row` at splits on features in `coalition`, and average by weight at other splits."""
    node = nodes[node_index]
    if not node["left"]:
        return node["value"]
    children = [node["left"], node["left"] + 1]
    child_values = [
        compute_conditional_expectation(forest, nodes, child, row, coalition) for child in children
    ]
    if node["feature"] not in coalition:
        return np.average(child_values, weights=nodes["weight"][children])
    value = row[node["feature"]]
    if np.isnan(value):
        goes_right = node["missing_right"]
    else:
        goes_right = (value > get_split_thresholds(forest, node)).sum() % 2
    return child_values[int(goes_right)]


def compute_brute_force_shapley_values(forest, row):
    n_features = len(row)
    coalitions = [
        frozenset(features)
        for size in range(n_features + 1)
        for features in itertools.combinations(range(n_features), size)
    ]
    trees = [forest.get_tree_nodes(index) for index in range(forest.n_trees)]
    payoffs = {
        coalition: sum(
            compute_conditional_expectation(forest, nodes, 0, row, coalition) for nodes in trees
        )
        for coalition in coalitions
    }
    return [
        sum(
            (payoffs[coalition | {feature}] - payoffs[coalition])
            / (n_features * math.comb(n_features - 1, len(coalition)))
            for coalition in coalitions
            if feature not in coalition
        )
        for feature in range(n_features)
    ]


def test_shap_values_match_brute_force_shapley_values(rng):
    X, y = make_regression_data(800, 5, distinct=8, missing=0.1)
    model = gf.train(
        X,
        y,
        weight=rng.uniform(0.2, 3, 800),
        categorical_features=[0],
        n_estimators=3,
        max_leaves=40,
        min_samples_leaf=2,
    )
    category_index = model.schema.columns[0].category_index
    features = X.copy()
    features[:, 0] = [
        np.nan if np.isnan(value) else category_index.get_code(value) for value in X[:, 0]
    ]
    expected = [compute_brute_force_shapley_values(model.forest, row) for row in features[:12]]
    assert_allclose(model.shap_values(X[:12])[0], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("target", "settings", "output_shape"),
    [
        ("spend", {}, ()),
        ("status", {"n_estimators": "auto"}, ()),
        ("plan", {}, (3,)),
        ("spend", {"quantile": [0.1, 0.9]}, (2,)),
        (
            "bill",
            {
                "loss": "gamma",
                "exposure": np.linspace(1, 2, 1500),
                "weight": np.linspace(1, 9, 1500),
            },
            (),
        ),
    ],
)
def test_shap_values_sum_to_raw_score(target, settings, output_shape):
    model = gf.train(TABLE, target, **{"n_estimators": 10} | settings)
    options = {"exposure": settings.get("exposure")}
    shap_values, base_values = model.shap_values(TABLE, **options)
    assert shap_values.shape == (1500, 7, *output_shape)
    raw_scores = model.predict_raw(TABLE, **options)
    assert_allclose(shap_values.sum(axis=1) + base_values, raw_scores, atol=1e-9)


def test_two_column_feature_is_attributed_equally_to_both_columns(rng):
    shop, product = rng.integers(40, size=(2, 8000))
    table = {"shop": shop, "product": product, "y": rng.normal(size=(40, 40))[shop, product]}
    model = gf.train(
        table,
        "y",
        categorical_features=["shop", "product"],
        max_features=1.0,
        random_thresholds=False,
        max_leaves=2,
        min_split_gain=50,
    )
    split_features = model.forest.split_nodes["feature"]
    assert {model.schema.get_source_columns(feature) for feature in split_features} == {(0, 1)}
    shap_values, _ = model.shap_values(table)
    assert_allclose(shap_values[:, 0], shap_values[:, 1])
    assert model.importance() == {"shop": 0.5, "product": 0.5}


def test_shap_values_sum_to_prediction_for_very_deep_tree():
    X = scipy.sparse.eye_array(300, format="csr")
    model = gf.train(
        X, 1.05 ** np.arange(300), max_leaves=300, min_samples_leaf=1, **SINGLE_TREE_SETTINGS
    )
    depth = max(line.count("    ") for line in model.tree_rules().splitlines())
    assert depth > 50
    shap_values, base_values = model.shap_values(X)
    assert_allclose(shap_values.sum(axis=1) + base_values, model.predict(X), atol=1e-6)


def test_interaction_values_match_xgboost():
    X, y = make_regression_data(1000, 6, missing=0.1)
    booster = xgboost.train({"max_depth": 8}, xgboost.DMatrix(X, y), 5)
    expected = booster.predict(xgboost.DMatrix(X[:300]), pred_interactions=True)[:, :-1, :-1]
    model = gf.import_model(booster)
    assert_allclose(model.shap_interactions(X[:300]), expected, atol=1e-5)
    pair, strength = next(iter(model.strongest_pairs(X[:300]).items()))
    assert pair == ("x1", "x5")
    assert strength == pytest.approx(2 * abs(expected[:, 1, 5]).mean(), rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{"shared_trees": True}, {"n_estimators": 0}, {"max_leaves": 2}, {}], ids=str
)
def test_interaction_values_are_symmetric_and_sum_to_shap_values(settings):
    model = gf.train(TABLE, "plan", **{"n_estimators": 4} | settings)
    interactions = model.shap_interactions(TABLE[:200])
    assert_allclose(interactions, interactions.swapaxes(1, 2), atol=1e-14)
    assert_allclose(interactions.sum(axis=2), model.shap_values(TABLE[:200])[0], atol=1e-12)
    assert_allclose(model.shap_interactions(TABLE.row(0, named=True)), interactions[:1], atol=1e-14)


def test_two_column_target_encoding_counts_as_interaction(rng, tmp_path):
    codes = rng.integers(35, size=(4000, 2))
    table = pl.DataFrame(
        {"a": [f"a{code}" for code in codes[:, 0]], "b": [f"b{code}" for code in codes[:, 1]]}
    )
    y = rng.normal(size=(35, 35))[*codes.T] + rng.normal(0, 0.1, 4000)
    model = gf.train(table, y, learning_rate=0.3, max_leaves=4, random_thresholds=False)
    interactions = model.shap_interactions(table[:50])
    assert_allclose(interactions.sum(axis=2), model.shap_values(table[:50])[0], atol=1e-12)
    assert model.strongest_pairs(table)["a", "b"] > 0.2
    with pytest.raises(gf.InputError, match="statistics of 'a' and 'b'.*`combinations"):
        model.to_lightgbm(tmp_path / "model.txt")
