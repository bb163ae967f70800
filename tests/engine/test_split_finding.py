"""High-cardinality categorical splits, and the screened split search against the exact one."""

import enum

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.engine.binning.bins import allocate_dense_bins
from gbdt_fast.engine.grower import screening
from gbdt_fast.engine.grower.state import FeatureConstraints
from gbdt_fast.engine.grower.tree_grower import TreeGrower, TreeSettings
from tests.tables import SINGLE_TREE_SETTINGS, make_regression_data

N_ROWS = 20_000


def grow_split_nodes(binned_columns, y, **settings):
    """Grow one tree, with column 0 as a categorical feature, and return its internal nodes."""
    n_features = len(binned_columns)
    bins = allocate_dense_bins(n_features, len(y))
    bins.dense[:, : len(y)] = binned_columns
    constraints = FeatureConstraints(
        is_categorical=np.arange(n_features) == 0,
        monotone_constraints=np.zeros(n_features, np.int64),
        interaction_groups=np.zeros((0, n_features), bool),
    )
    n_bins = np.full(n_features, 256)
    grower = TreeGrower(bins, n_bins, constraints, TreeSettings(**settings), n_threads=2)
    nodes = grower.grow_tree(y.mean() - y, np.ones(len(y)), np.inf, seed=0).nodes
    return nodes[nodes["left"] > 0]


@pytest.mark.parametrize("n_categories", [33, 200, 255])
@pytest.mark.parametrize("subsample", [1.0, 0.4])
def test_uninformative_high_cardinality_feature_is_rarely_selected(rng, n_categories, subsample):
    columns = [rng.integers(1, size + 1, N_ROWS) for size in (n_categories, 255, 255, 255)]
    root_features = []
    for _ in range(20):
        y = rng.normal(size=N_ROWS)
        split_nodes = grow_split_nodes(columns, y, max_leaves=2, subsample=subsample)
        root_features.append(split_nodes["feature"][0])
    assert root_features.count(0) <= 1


@pytest.mark.parametrize(("n_categories", "penalty"), [(32, 0), (33, 32.5), (255, 194.3)])
@pytest.mark.parametrize("split_search", ["exact", "screened"])
def test_categorical_split_is_found_with_cardinality_penalty(
    rng, n_categories, penalty, split_search
):
    columns = [rng.integers(size + 1, size=N_ROWS) for size in (n_categories, 255)]
    y = (rng.random(256) < 0.5)[columns[0]].astype(float)
    (root,) = grow_split_nodes(
        columns, y, max_leaves=2, l2_regularization=0, split_search=split_search
    )
    assert root["feature"] == 0
    assert root["gain"] / y.var() == pytest.approx(N_ROWS - penalty, abs=3)


class Effect(enum.Enum):
    """Effects of one feature on the target that coarse bins could hide."""

    UPPER_TAIL = enum.auto()
    NARROW_INTERVAL = enum.auto()
    HIGH_FREQUENCY = enum.auto()
    MISSING_VALUES = enum.auto()
    RARE_CATEGORY = enum.auto()


EFFECT_FUNCTIONS = {
    Effect.UPPER_TAIL: lambda x: 10.0 * (x > 0.999),
    Effect.NARROW_INTERVAL: lambda x: 4.0 * (np.abs(x - 0.45) < 0.006),
    Effect.HIGH_FREQUENCY: lambda x: np.sign(np.sin(2 * np.pi * 25 * x)),
    Effect.MISSING_VALUES: lambda x: 3.0 * (x < 0.003),
    Effect.RARE_CATEGORY: lambda x: 3.0 * (np.abs(x - 0.45) < 0.0015),
}


def measure_recovered_fraction(effect, split_search, to_matrix=np.asarray):
    """Return the fraction of an effect in column 0 that a model recovers on holdout rows.

    Column 1 has a strong signal, and the other 200 columns are noise.
    """
    rng = np.random.default_rng(0)
    X = rng.random((2 * N_ROWS, 202), np.float32)
    true_effect = EFFECT_FUNCTIONS[effect](X[:, 0])
    main_signal = np.sin(6 * X[:, 1])
    y = true_effect + main_signal + rng.normal(size=len(X))
    match effect:
        case Effect.UPPER_TAIL:
            X[:, 0] = scipy.special.ndtri(X[:, 0])
        case Effect.MISSING_VALUES:
            X[:, 0] = np.where(true_effect, np.nan, rng.random(len(X)))
        case Effect.RARE_CATEGORY:
            X[:, 0] = np.where(true_effect, 13.5, rng.integers(30, size=len(X)))
    model = gf.train(
        to_matrix(X[:N_ROWS]),
        y[:N_ROWS],
        n_estimators=30,
        learning_rate=0.3,
        split_search=split_search,
        categorical_features=[0] if effect is Effect.RARE_CATEGORY else None,
    )
    predicted_effect = model.predict(X) - main_signal
    slope, _ = np.polyfit(true_effect[N_ROWS:], predicted_effect[N_ROWS:], 1)
    return slope


@pytest.mark.parametrize("effect", Effect)
def test_screened_search_recovers_effect_like_exact_search(effect):
    exact_fraction = measure_recovered_fraction(effect, "exact")
    screened_fraction = measure_recovered_fraction(effect, "screened")
    assert exact_fraction > 0.3
    assert screened_fraction > 0.95 * exact_fraction


def test_screening_check_recovers_high_frequency_effect_in_sparse_input(monkeypatch):
    effect = Effect.HIGH_FREQUENCY
    fraction_with_check = measure_recovered_fraction(effect, "screened", scipy.sparse.csr_array)
    monkeypatch.setattr(screening, "is_check_due", lambda _: False)
    assert measure_recovered_fraction(effect, "screened") < 0.5 * fraction_with_check


@pytest.mark.parametrize("to_matrix", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("true_threshold", [-2.9, -0.3, 0.01, 1.234])
def test_screened_search_refines_threshold_on_fine_bins(to_matrix, true_threshold):
    X, _ = make_regression_data(N_ROWS, 3, missing=0.1)
    y = (X[:, 1] > true_threshold).astype(float)
    params = {"loss": "squared_error", "max_leaves": 2, **SINGLE_TREE_SETTINGS}
    exact_model = gf.train(to_matrix(X), y, split_search="exact", **params)
    screened_model = gf.train(to_matrix(X), y, split_search="screened", **params)
    assert_array_equal(screened_model.predict(X), exact_model.predict(X))
    assert_allclose(screened_model.forest.thresholds, true_threshold, atol=0.05)


def test_screened_search_draws_random_thresholds_from_fine_bins():
    X, y = make_regression_data(N_ROWS, 2)
    model = gf.train(X, y, n_estimators=7, random_thresholds=True, split_search="screened")
    assert len(np.unique(model.forest.thresholds)) > 100


@pytest.mark.parametrize(("n_columns", "expected_search"), [(11, "exact"), (12, "screened")])
def test_default_split_search_depends_on_feature_count(n_columns, expected_search):
    X, y = make_regression_data(3000, n_columns)
    predictions = {
        search: gf.train(X, y, n_estimators=5, split_search=search).predict(X).tobytes()
        for search in (None, "exact", "screened")
    }
    assert predictions[None] == predictions[expected_search]
    assert predictions["exact"] != predictions["screened"]
