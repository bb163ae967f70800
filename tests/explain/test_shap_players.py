"""A column is one player of the Shapley game, with and without a background dataset."""

import itertools
import math

import numpy as np
import pytest
import shap
from numpy.testing import assert_allclose

import gbdt_fast as gf
from gbdt_fast.engine.binning.feature_matrix import to_array
from tests.explain.test_shap import compute_conditional_expectation
from tests.tables import make_customers, make_regression_data

TABLE = make_customers(900).select("town", "joined", "bill", "spend", "plan")
COLUMNS = ["town", "joined", "bill"]


def compute_shapley_values(compute_payoff, n_players):
    payoffs = {
        frozenset(players): compute_payoff(players)
        for size in range(n_players + 1)
        for players in itertools.combinations(range(n_players), size)
    }
    return [
        sum(
            (payoffs[coalition | {player}] - payoff)
            / (n_players * math.comb(n_players - 1, len(coalition)))
            for coalition, payoff in payoffs.items()
            if player not in coalition
        )
        for player in range(n_players)
    ]


def test_features_derived_from_one_column_are_one_player():
    model = gf.train(TABLE, "spend", features=COLUMNS, n_estimators=4, min_samples_leaf=5)
    forest, schema = model.forest, model.schema
    used_features = set(forest.split_nodes["feature"].tolist())
    assert len(used_features) > len(COLUMNS)
    features = model.predictor.map_chunks(lambda chunk: to_array(chunk.features), TABLE[:4])
    shap_values = model.shap_values(TABLE[:4])[0]
    for row, row_values in zip(features, shap_values, strict=True):

        def compute_payoff(columns, row=row):
            coalition = {f for f in used_features if schema.get_source_columns(f)[0] in columns}
            trees = map(forest.get_tree_nodes, range(forest.n_trees))
            return sum(compute_conditional_expectation(forest, t, 0, row, coalition) for t in trees)

        assert_allclose(row_values, compute_shapley_values(compute_payoff, 3), atol=1e-12)
    assert_allclose(model.shap_interactions(TABLE[:4]).sum(axis=2), shap_values, atol=1e-12)


@pytest.mark.parametrize(
    ("target", "settings"), [("spend", {}), ("plan", {}), ("plan", {"shared_trees": True})]
)
def test_background_values_match_brute_force_on_input_columns(target, settings):
    model = gf.train(TABLE, target, features=COLUMNS, n_estimators=5, **settings)
    background, row = TABLE[100:130], TABLE[7]

    def compute_payoff(columns):
        mixed = background.with_columns(
            row[COLUMNS[column]].gather([0] * len(background)) for column in columns
        )
        return model.predict_raw(mixed, on_unknown="ignore").mean(axis=0)

    values, base = model.shap_values(row, background=background)
    assert_allclose(values[0], compute_shapley_values(compute_payoff, 3), atol=1e-12)
    assert_allclose(base[0], compute_payoff(()), atol=1e-12)


def test_background_values_match_the_shap_package(tmp_path):
    import lightgbm

    X, y = make_regression_data(600, 6, missing=0.05)
    model = gf.train(X, y, n_estimators=20)
    model.to_lightgbm(tmp_path / "model.txt")
    booster = lightgbm.Booster(model_file=tmp_path / "model.txt")
    explainer = shap.TreeExplainer(booster, X[:40], feature_perturbation="interventional")
    explanation = model.explain(X[50:90], background=X[:40])
    assert_allclose(explanation.values, explainer.shap_values(X[50:90]), atol=1e-6)
    assert_allclose(explanation.base_values, explainer.expected_value, atol=1e-6)


def test_reasons_use_the_background_and_offsets_stay_in_the_base():
    X, y = make_regression_data(300)
    model = gf.train(X, y, offset=np.ones(300), n_estimators=5)
    options = {"background": X[:20], "offset": np.arange(5.0)}
    values, base = model.shap_values(X[:5], **options)
    assert_allclose(values.sum(axis=1) + base, model.predict_raw(X[:5], offset=np.arange(5.0)))
    reasons = model.reasons(X[:5], top=1, **options)
    assert_allclose(reasons["reason_1_shap"].abs(), np.abs(values).max(axis=1))


@pytest.mark.parametrize("background", [np.empty((0, 5)), np.zeros((3, 2))])
def test_invalid_background_is_named_in_the_error(background):
    X, y = make_regression_data(100)
    with pytest.raises(gf.InputError, match="in `background`"):
        gf.train(X, y, n_estimators=1).shap_values(X, background=background)
