"""Monotone and interaction constraints."""

import numpy as np
import pandas as pd
import pytest

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

LOSSES = (
    "squared_error",
    "absolute_error",
    "huber",
    "poisson",
    "gamma",
    "tweedie",
    "log_loss",
    "lambdarank",
)


def convert_to_target(signal, loss):
    """Map `signal` monotonically into the range that `loss` accepts."""
    if loss == "log_loss":
        return signal > 0
    if loss == "lambdarank":
        return (signal > 0) + 1.0 * (signal > 3)
    return signal + 30


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "settings",
    [
        *({"loss": loss} for loss in LOSSES),
        {"quantile": [0.1, 0.9]},
        {"subsample": 0.3, "l1_regularization": 1.0, "min_samples_leaf": 2},
        {"n_estimators": "auto"},
    ],
    ids=str,
)
def test_monotone_constraint_holds_for_every_row_and_threshold(settings, sign, rng):
    x = rng.uniform(0, 10, 2000)
    category = rng.choice(list("abcd"), 2000)
    z = rng.normal(size=2000)
    signal = sign * x * np.sin(x) + 2 * (category == "b") * z + rng.normal(size=2000)
    table = pd.DataFrame(
        {"category": category, "x": np.where(rng.random(2000) < 0.3, np.nan, x), "z": z}
    )
    loss = settings.get("loss")
    model = gf.train(
        table,
        convert_to_target(signal, loss),
        query=np.arange(2000) // 20 if loss == "lambdarank" else None,
        monotone_constraints={"x": sign},
        **{"n_estimators": 25} | settings,
    )
    forest = model.forest
    grid = np.append(np.unique(forest.thresholds[forest.threshold_features == 1]), np.inf)
    rows = table.iloc[np.arange(60).repeat(len(grid))].assign(x=np.tile(grid, 60))
    increments = np.diff(model.predict_raw(rows).reshape(60, len(grid), -1), axis=1) * sign
    assert increments.min() >= 0
    assert increments.max() > 0


def test_monotone_constraint_applies_to_derived_date_features():
    table = make_customers().drop("status")
    model = gf.train(table, "spend", monotone_constraints={"joined": 1}, n_estimators=40)
    days = np.datetime64("2023-01-01") + np.arange(700)
    rows = table.head(1).to_pandas().iloc[np.zeros(700, int)].assign(joined=days, age=30)
    assert np.diff(model.predict(rows)).min() >= 0


def test_monotone_constraint_requires_ordered_categories(rng):
    grades = ["low", "middle", "high", "top"]
    codes = rng.integers(4, size=1000)
    table = pd.DataFrame({"grade": pd.Categorical.from_codes(codes, grades, ordered=True)})
    y = np.array([0, 2, 1, 3])[codes] + rng.normal(0, 0.1, 1000)
    model = gf.train(table, y, monotone_constraints={"grade": 1}, n_estimators=80)
    predictions = model.predict([{"grade": grade} for grade in grades])
    assert np.diff(predictions).min() >= 0
    assert predictions == pytest.approx([0, 1.5, 1.5, 3], abs=0.15)
    with pytest.raises(gf.InputError, match="have no order"):
        gf.train(table.astype(str), y, monotone_constraints={"grade": 1})


def iterate_path_columns(model):
    """Yield, for every node, the set of columns that the path from the root splits on."""
    for tree_index in range(model.forest.n_trees):
        columns_by_node = {0: frozenset()}
        for index, node in enumerate(model.forest.get_tree_nodes(tree_index)):
            if left_child := node["left"]:
                sources = model.schema.get_source_columns(node["feature"])
                columns = columns_by_node[index] | {model.columns[source] for source in sources}
                columns_by_node[left_child] = columns_by_node[left_child + 1] = columns
        yield from columns_by_node.values()


@pytest.mark.parametrize("n_estimators", [20, "auto"])
def test_each_path_uses_one_interaction_group(n_estimators):
    groups = [["plan", "joined"], ["plan", "town"]]
    table = make_customers().drop("status")
    model = gf.train(table, "spend", interaction_constraints=groups, n_estimators=n_estimators)
    paths = set(iterate_path_columns(model))
    allowed_groups = [*map(set, groups), {"age", "bill", "member"}]
    assert all(any(path <= group for group in allowed_groups) for path in paths)
    assert all(group in paths for group in allowed_groups)


def test_invalid_constraints_raise():
    X, y = make_regression_data(200)
    with pytest.raises(gf.InputError, match="at most two classes; got 3"):
        gf.train(X, np.digitize(y, [0, 1]), loss="log_loss", monotone_constraints={0: 1})
    with pytest.raises(gf.InputError, match="did you mean 'bill'"):
        gf.train(make_customers(), "spend", monotone_constraints={"bil": 1})
    with pytest.raises(gf.InputError, match="'age' is not a feature"):
        gf.train(make_customers(), "spend", drop=["age"], interaction_constraints=[["age"]])
