"""Trees against closed-form results, the reference implementation, scikit-learn and LightGBM."""

import lightgbm
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import gbdt_fast as gf
from gbdt_fast.engine.grower import buffers
from tests import reference
from tests.tables import SINGLE_TREE_SETTINGS, make_regression_data

FOUR_ROWS = np.array([[1.0], [2.0], [3.0], [4.0]])
STUMP_SETTINGS = {
    "n_estimators": 1,
    "max_leaves": 2,
    "min_samples_leaf": 1,
    "l2_regularization": 0,
    "learning_rate": 0.5,
}

TRAINING_CASES = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        "loss": st.sampled_from(["squared", "logistic", "softmax"]),
        "n_rows": st.sampled_from([63, 64, 65, 127, 129, 255, 257, 513]),
        "n_columns": st.sampled_from([1, 2, 3, 4, 5, 8, 9]),
        "n_distinct": st.sampled_from([2, 7, 17]),
        "missing_fraction": st.sampled_from([0.0, 0.2]),
        "categorical_features": st.sampled_from([(), (0,)]),
        "tree_settings": st.fixed_dictionaries(
            {
                "max_leaves": st.integers(2, 9),
                "max_depth": st.sampled_from([None, 2, 3]),
                "min_samples_leaf": st.integers(3, 12),
                "min_child_weight": st.sampled_from([0.0, 2.5, 9.0]),
                "l1_regularization": st.sampled_from([0.0, 0.3]),
                "l2_regularization": st.sampled_from([0.1, 1.0, 5.0]),
                "min_split_gain": st.sampled_from([0.0, 0.5]),
            }
        ),
    }
)


def make_case_data(case):
    """Return the features, target and weights of one of `TRAINING_CASES`."""
    X, y = make_regression_data(
        case["n_rows"],
        case["n_columns"],
        case["seed"],
        case["n_distinct"],
        case["missing_fraction"],
    )
    X = X.round(3)  # Long category values would be pooled if they are rare.
    if case["loss"] != "squared":
        class_quantiles = [0.5] if case["loss"] == "logistic" else [0.3, 0.6]
        y = np.digitize(y, np.quantile(y, class_quantiles))
    # Distinct weights prevent exact ties between different splits.
    weight = np.random.default_rng(case["seed"]).uniform(0.5, 2, len(y))
    return X, y, weight


def train_with_exact_search(X, y, loss, weight, categorical_features, **params):
    """Train a model with the arguments that `reference.fit_predict_raw` takes."""
    return gf.train(
        X,
        y,
        loss="squared_error" if loss == "squared" else "log_loss",
        weight=weight,
        categorical_features=list(categorical_features),
        split_search="exact",
        **params,
    )


def assert_splits_near_optimal(model, X, y, loss, weight, params):
    """Assert that every split has at least 99.9% of the best possible gain for its rows."""
    weight = weight / weight.mean()
    forest = model.forest
    leaf_indices = model.predict_leaves(X)
    for tree_index in range(forest.n_trees):
        round_index, output = divmod(tree_index, len(forest.base_score))
        raw_scores = model.predict_raw(X, rounds=round_index).reshape(len(y), -1)
        all_gradients, all_hessians = reference.compute_gradients(loss, y, raw_scores)
        gradients = all_gradients[:, output] * weight
        hessians = all_hessians[:, output] * weight
        nodes = forest.get_tree_nodes(tree_index)
        row_masks = {}
        for index in reversed(range(len(nodes))):
            left = nodes[index]["left"]
            if left:
                rows = row_masks[left] | row_masks[left + 1]
                best_gain, _ = reference.find_best_split(
                    X[rows], gradients[rows], hessians[rows], params
                )
                actual_gain = reference.compute_split_gain(
                    gradients[rows], hessians[rows], row_masks[left][rows], params
                )
                assert actual_gain >= 0.999 * best_gain
            else:
                rows = leaf_indices[:, tree_index] == index
            assert nodes[index]["count"] == rows.sum()
            row_masks[index] = rows


def test_squared_error_stump_matches_closed_form():
    # The mean is 4, so the residuals are -3, -1, 1, 3. A threshold of 2.5 gives leaves of -2 and 2.
    model = gf.train(FOUR_ROWS, [1, 3, 5, 7], **STUMP_SETTINGS)
    assert_allclose(model.predict(FOUR_ROWS), [3, 3, 5, 5])
    root = model.trees_frame().row(0, named=True)
    assert root["threshold"] == 2.5
    assert root["gain"] == pytest.approx(4**2 / 2 + 4**2 / 2)


def test_log_loss_stump_matches_closed_form():
    # p = 1/4, so g is 1/4 for the negatives and -3/4 for the positive, and h is 3/16 for all.
    # The leaves are -(3/4) / (9/16) = -4/3 and (3/4) / (3/16) = 4.
    model = gf.train(FOUR_ROWS, [0, 0, 0, 1], **STUMP_SETTINGS)
    assert_allclose(model.predict_raw(FOUR_ROWS), np.log(1 / 3) + np.array([-2 / 3] * 3 + [2]))


@pytest.mark.usefixtures("wide_quantization")
@settings(max_examples=60)
@given(TRAINING_CASES)
def test_wide_quantization_matches_reference(case):
    X, y, weight = make_case_data(case)
    params = case["tree_settings"] | {
        "n_estimators": 3,
        "learning_rate": 0.3,
        "categorical_features": case["categorical_features"],
    }
    expected = reference.fit_predict_raw(X, y, case["loss"], weight=weight, **params)
    model = train_with_exact_search(X, y, case["loss"], weight, **params)
    assert_allclose(model.predict_raw(X), expected, atol=1e-9)


@pytest.mark.usefixtures("wide_quantization")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("n_rows", "n_columns"),
    [
        (2047, 3),
        (2049, 31),
        (1000, 33),
        (600, 65),
        (4096, 2),
        (8191, 2),
        (8192, 4),
        (8193, 3),
        (32769, 2),
        (66000, 5),
        (131073, 2),
    ],
)
def test_shapes_at_block_and_tile_boundaries_match_reference(n_rows, n_columns, is_sparse):
    X, y = make_regression_data(n_rows, n_columns, distinct=4, missing=0.05)
    params = {"n_estimators": 2, "max_leaves": 6}
    data = scipy.sparse.csr_array(X) if is_sparse else X
    expected = reference.fit_predict_raw(X, y, "squared", **params)
    assert_allclose(gf.train(data, y, n_jobs=3, **params).predict(data), expected, atol=1e-9)


@settings(max_examples=40)
@given(TRAINING_CASES)
def test_packed_quantization_gives_near_optimal_splits(case):
    X, y, weight = make_case_data(case)
    loss = case["loss"]
    params = case["tree_settings"] | {"categorical_features": case["categorical_features"]}
    model = train_with_exact_search(X, y, loss, weight, n_estimators=4, learning_rate=0.5, **params)
    reference_params = reference.Hyperparameters(
        max_step=reference.MAX_STEP_BY_LOSS[loss], **params
    )
    assert_splits_near_optimal(model, X, y, loss, weight, reference_params)


@pytest.mark.parametrize("n_rows", [8191, 8192, 70_000])
@pytest.mark.parametrize("to_matrix", [np.asarray, scipy.sparse.csr_array])
def test_packed_accumulators_do_not_overflow(n_rows, to_matrix):
    # Few bins and gradients of equal magnitude fill every bit field at the maximum rate.
    X, y = make_regression_data(n_rows, 3, distinct=3)
    y = (y > 0).astype(int)
    model = gf.train(to_matrix(X), y, n_estimators=3, max_leaves=8)
    reference_params = reference.Hyperparameters(max_step=10)
    assert_splits_near_optimal(model, X, y, "logistic", np.ones(n_rows), reference_params)


@pytest.mark.usefixtures("wide_quantization")
@pytest.mark.parametrize("is_binary", [False, True])
def test_raw_scores_match_scikit_learn_and_lightgbm(is_binary):
    X, y = make_regression_data(3000, 4, distinct=12, missing=0.1)
    y = (y > 0).astype(int) if is_binary else y
    raw_scores = gf.train(X, y, n_estimators=10, max_leaves=12).predict_raw(X)

    estimator_class = HistGradientBoostingClassifier if is_binary else HistGradientBoostingRegressor
    estimator = estimator_class(max_iter=10, max_leaf_nodes=12, l2_regularization=1.0).fit(X, y)
    sklearn_scores = estimator.decision_function(X) if is_binary else estimator.predict(X)
    assert_allclose(raw_scores, sklearn_scores, atol=1e-6)

    lightgbm_params = {
        "objective": "binary" if is_binary else "l2",
        "num_leaves": 12,
        "lambda_l2": 1,
        "verbose": -1,
    }
    lightgbm_model = lightgbm.train(lightgbm_params, lightgbm.Dataset(X, y), 10)
    assert_allclose(raw_scores, lightgbm_model.predict(X, raw_score=True), atol=1e-6)


@pytest.mark.parametrize("split_search", ["exact", "screened"])
def test_histogram_eviction_does_not_change_predictions(monkeypatch, split_search):
    X, y = make_regression_data(40_000)
    params = {"n_estimators": 2, "max_leaves": 200, "split_search": split_search}
    expected = gf.train(X, y, **params).predict(X)
    monkeypatch.setattr(buffers, "MAX_POOL_BYTES", 1)
    assert_array_equal(gf.train(X, y, **params).predict(X), expected)


@pytest.mark.parametrize("limits", [{"max_leaves": 900}, {"max_leaves": 1024, "max_depth": 10}])
def test_linked_steps_match_tree_traversal(limits):
    X, y = make_regression_data(9001)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    model = gf.train(X, y, n_estimators=5, min_samples_leaf=1, **limits)
    assert model.forest.max_leaves > 256
    scorer = model.predictor.scorer
    assert_array_equal(scorer.predict_by_steps(X, 2), scorer.predict_by_traversal(X))


def test_tree_with_5000_leaves_predicts_leaf_means():
    X, y = make_regression_data(20_000)
    model = gf.train(X, y, max_leaves=5000, min_samples_leaf=1, **SINGLE_TREE_SETTINGS)
    _, leaf_indices = np.unique(model.predict_leaves(X)[:, 0], return_inverse=True)
    assert leaf_indices.max() + 1 == 5000
    leaf_means = np.bincount(leaf_indices, y) / np.bincount(leaf_indices)
    assert_allclose(model.predict(X), leaf_means[leaf_indices], atol=1e-9)


@pytest.mark.parametrize("sampling", ["gradient", "uniform"])
def test_row_sampling_preserves_accuracy_and_counts_all_rows(sampling):
    X, y = make_regression_data(20_000)
    holdout = make_regression_data(5000, seed=1)
    full_model = gf.train(X, y, n_estimators=60, subsample=1.0, sampling=sampling)
    sampled_model = gf.train(X, y, n_estimators=60, subsample=0.3, sampling=sampling)
    full_rmse = full_model.evaluate(*holdout)["rmse"]
    sampled_rmse = sampled_model.evaluate(*holdout)["rmse"]
    assert sampled_rmse != full_rmse
    assert sampled_rmse < 1.05 * full_rmse
    assert sampled_model.forest.get_tree_nodes(5)[0]["count"] == len(y)


def test_feature_sampling_varies_root_feature_with_seed():
    X, y = make_regression_data(2000)
    root_features = set()
    for seed in range(20):
        model = gf.train(X, y, n_estimators=1, max_features=0.2, random_state=seed)
        root_features.add(model.forest.get_tree_nodes(0)[0]["feature"])
    assert len(root_features) >= 4


@pytest.mark.usefixtures("wide_quantization")
def test_wide_quantization_is_invariant_to_row_order(rng):
    X, y = make_regression_data(3000)
    permutation = rng.permutation(len(y))
    original_model = gf.train(X, y, n_estimators=5)
    permuted_model = gf.train(X[permutation], y[permutation], n_estimators=5)
    assert_allclose(original_model.predict(X), permuted_model.predict(X), atol=1e-9)


@pytest.mark.parametrize("sign", [1, -1])
def test_split_gain_respects_max_step(sign):
    """Isolating the four positives would gain 2,000 without the step limit, but 40 with it."""
    x = np.repeat([0.0, 1.0, 2.0], [4, 996, 9000])
    y = np.isin(np.arange(len(x)), [*range(18), 5000, 5001])
    model = gf.train(sign * x[:, None], y, **STUMP_SETTINGS)
    assert model.forest.thresholds.tolist() == [sign * 1.5]
    assert model.forest.nodes["gain"][0] == pytest.approx(16**2 / 1.996 + 16**2 / 17.964, rel=0.01)
