"""Built-in and custom losses: derivatives, base scores, leaf values and target validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn import metrics

import gbdt_fast as gf
from gbdt_fast.objectives import losses
from gbdt_fast.objectives.metadata import Metadata
from tests.tables import SINGLE_TREE_SETTINGS, make_regression_data

N_ROWS = 40


def make_fixed_delta_huber_loss():
    """Return a Huber loss whose `delta` does not adapt, so that finite differences apply."""
    loss = losses.HuberLoss(0.7)
    loss._update_delta = lambda *_: None
    return loss


LOSS_CASES = {
    "squared": (losses.SquaredErrorLoss(), lambda rng: rng.normal(size=N_ROWS)),
    "quantiles": (losses.QuantileLoss([0.2, 0.9]), lambda rng: rng.normal(size=N_ROWS)),
    "absolute": (losses.AbsoluteErrorLoss(), lambda rng: rng.normal(size=N_ROWS)),
    "huber": (make_fixed_delta_huber_loss(), lambda rng: rng.normal(size=N_ROWS)),
    "poisson": (losses.DevianceLoss(1.0), lambda rng: rng.poisson(1, N_ROWS)),
    "tweedie": (losses.DevianceLoss(1.3), lambda rng: rng.poisson(1, N_ROWS) * 1.7),
    "gamma": (losses.DevianceLoss(2.0), lambda rng: rng.gamma(2, size=N_ROWS)),
    "binary": (losses.BinaryLogLoss(), lambda rng: rng.integers(2, size=N_ROWS)),
    "multiclass": (losses.MulticlassLogLoss(3), lambda rng: rng.integers(3, size=N_ROWS)),
}
"""Each loss, with a function that samples valid targets for it."""


def compute_derivatives(loss, metadata, raw_scores):
    gradients, hessians = np.empty((2, *raw_scores.shape))
    loss.compute_gradients(metadata, raw_scores, gradients, hessians, n_threads=2)
    return gradients, hessians


@pytest.mark.parametrize("name", LOSS_CASES)
def test_derivatives_match_finite_differences(name, rng):
    loss, sample_target = LOSS_CASES[name]
    target = sample_target(rng).astype(float)
    metadata = Metadata(N_ROWS, target, rng.uniform(0.5, 2, N_ROWS))
    raw_scores = rng.normal(size=(loss.n_outputs, N_ROWS))
    gradients, hessians = compute_derivatives(loss, metadata, raw_scores)
    # The mean loss also averages over the quantiles.
    total_weight = metadata.weight.sum() * (2 if name == "quantiles" else 1)
    for index in np.ndindex(raw_scores.shape):
        step = np.zeros_like(raw_scores)
        step[index] = 1e-4
        above, center, below = (
            total_weight * loss.compute_mean_loss(metadata, raw_scores + sign * step, 1)
            for sign in (1, 0, -1)
        )
        assert gradients[index] == pytest.approx((above - below) / 2e-4, abs=1e-6)
        if loss.has_hessian:
            damping = 3 / 2 if name == "multiclass" else 1
            expected_hessian = damping * (above - 2 * center + below) / 1e-8
            assert hessians[index] == pytest.approx(expected_hessian, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in LOSS_CASES if name != "multiclass"])
@pytest.mark.parametrize("has_offset", [False, True])
def test_base_score_minimizes_loss(name, has_offset, rng):
    loss, sample_target = LOSS_CASES[name]
    target = sample_target(rng).astype(float)
    weight = rng.uniform(0.5, 2, N_ROWS)
    offset = rng.normal(size=N_ROWS) if has_offset else None
    metadata = Metadata(N_ROWS, target, weight, offset)
    raw_scores = metadata.build_raw_scores(loss.compute_base_score(metadata)[:, None])
    min_loss = loss.compute_mean_loss(metadata, raw_scores, 1)
    for step in (-1e-4, 1e-4):
        assert min_loss < loss.compute_mean_loss(metadata, raw_scores + step, 1)


def test_lambdarank_derivatives_match_weighted_pairwise_loss(rng):
    relevance = rng.integers(4, size=12).astype(float)
    raw_scores = rng.normal(size=12)
    metadata = Metadata(12, relevance, auxiliary_columns={"query": np.zeros(12, int)})
    gradients, hessians = compute_derivatives(losses.LambdaRankLoss(10), metadata, raw_scores[None])
    gains = 2**relevance - 1
    discounts = 1 / np.log2(2 + (-raw_scores).argsort().argsort())
    ideal_dcg = np.sort(gains)[::-1] @ (1 / np.log2(2 + np.arange(12)))
    delta_dcg = np.maximum(gains[:, None] - gains, 0) * np.abs(discounts[:, None] - discounts)
    score_differences = raw_scores[:, None] - raw_scores
    pair_weights = delta_dcg / ideal_dcg / (0.01 + np.abs(score_differences))
    sum_lambdas = 2 * (pair_weights / (1 + np.exp(score_differences))).sum()

    def compute_loss(scores):
        pair_losses = pair_weights * np.logaddexp(0, scores - scores[:, None])
        return pair_losses.sum() * np.log2(1 + sum_lambdas) / sum_lambdas

    for row, step in enumerate(np.eye(12) * 1e-4):
        above, center, below = (compute_loss(raw_scores + sign * step) for sign in (1, 0, -1))
        assert gradients[0, row] == pytest.approx((above - below) / 2e-4, abs=1e-6)
        assert hessians[0, row] == pytest.approx((above - 2 * center + below) / 1e-8, abs=1e-5)


def minimize_huber_loss(target, weight, delta):
    def compute_loss(location):
        errors = np.abs(target - location)
        return weight @ np.where(errors < delta, errors**2 / 2, delta * (errors - delta / 2))

    return minimize_scalar(compute_loss).x


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "settings", [{"loss": "absolute_error"}, {"quantile": 0.85}, {"loss": "huber"}]
)
def test_line_search_leaf_values_minimize_loss(settings, is_weighted, rng):
    X, y = make_regression_data(3000)
    y = np.exp(y / 2)
    weight = rng.uniform(0.1, 3, len(y)) if is_weighted else np.ones(len(y))
    model = gf.train(X, y, weight=weight, max_leaves=6, **SINGLE_TREE_SETTINGS, **settings)
    absolute_residuals = np.abs(y - model.forest.base_score)
    delta = np.quantile(absolute_residuals, 0.9, weights=weight, method="inverted_cdf")
    leaves, predictions = model.predict_leaves(X)[:, 0], model.predict(X)
    for leaf in set(leaves):
        rows = leaves == leaf
        if model.loss == "huber":
            expected = minimize_huber_loss(y[rows], weight[rows], delta)
        else:
            quantile = settings.get("quantile", 0.5)
            expected = np.quantile(y[rows], quantile, weights=weight[rows], method="inverted_cdf")
        assert_allclose(predictions[rows], expected, rtol=1e-6)


@pytest.mark.parametrize("n_estimators", [80, "auto"])
def test_quantiles_do_not_cross_and_have_nominal_coverage(n_estimators, rng):
    X = rng.random((24_000, 3))
    y = np.exp(X[:, 0] + (0.2 + X[:, 1]) * rng.normal(size=len(X)))
    weight = rng.uniform(0.2, 3, len(X))
    model = gf.train(
        X[:16_000],
        y[:16_000],
        weight=weight[:16_000],
        quantile=[0.05, 0.5, 0.95],
        n_estimators=n_estimators,
        max_leaves=8,
    )
    predictions = model.predict(X[16_000:])
    assert predictions.shape == (8000, 3)
    assert (np.diff(model.predict(rng.normal(size=(5000, 3)))) >= 0).all()
    coverage = np.average(y[16_000:, None] <= predictions, axis=0, weights=weight[16_000:])
    assert_allclose(coverage, [0.05, 0.5, 0.95], atol=0.02)


def test_prediction_is_proportional_to_exposure(rng):
    x = rng.random(20_000)
    years = rng.uniform(0.1, 2, 20_000)
    table = {"x": x, "years": years, "claims": rng.poisson(years * np.exp(x))}
    settings = {"n_estimators": 50, "max_leaves": 4}
    model = gf.train(table, "claims", exposure="years", **settings)
    assert (model.loss, model.columns) == ("poisson", ["x"])
    assert_allclose(model.predict(table, exposure=2 * years), 2 * model.predict(table))
    assert_allclose(model.predict({"x": 0.5, "years": 3}), 3 * np.exp(0.5), rtol=0.05)
    X, offset = x[:, None], np.log(years)
    offset_model = gf.train(X, table["claims"], offset=offset, loss="poisson", **settings)
    assert_allclose(offset_model.predict(X, offset=offset), model.predict(table))
    for trained_model, data in ((model, {"x": 0.5}), (offset_model, X)):
        with pytest.raises(gf.InputError, match="trained with an"):
            trained_model.predict(data)


@pytest.mark.parametrize(
    ("loss", "invalid_value", "description"),
    [
        ("poisson", -1, "negative"),
        ("tweedie", -1, "negative"),
        ("gamma", 0, "not positive"),
        ("lambdarank", 31, "outside"),
    ],
)
def test_target_outside_loss_domain_raises_input_error(loss, invalid_value, description):
    table = {"x": np.arange(5.0), "cost": [1, 2, 3, invalid_value, 4]}
    pattern = f"{loss} loss cannot take the target 'cost', which is {description}.* first row 4"
    with pytest.raises(gf.InputError, match=pattern):
        gf.train(table, "cost", loss=loss)


def compute_squared_error_derivatives(target, raw_scores):
    return raw_scores - target, np.ones_like(raw_scores)


def compute_log_loss_derivatives(target, raw_scores):
    probabilities = 1 / (1 + np.exp(-raw_scores))
    return probabilities - target, probabilities * (1 - probabilities)


def test_custom_loss_matches_builtin_loss(tmp_path, rng):
    X, y = make_regression_data(2000)
    arguments = {
        "n_estimators": 300,
        "early_stopping_rounds": 5,
        "weight": rng.uniform(1, 2, len(y)),
    }
    custom = gf.train(X, y + 50, loss=compute_squared_error_derivatives, **arguments)
    builtin = gf.train(X, y + 50, **arguments)
    assert custom.n_rounds == builtin.n_rounds < 300
    custom.save(tmp_path / "custom.gbdt")
    assert_allclose(gf.load(tmp_path / "custom.gbdt").predict(X), builtin.predict(X), atol=1e-6)
    custom_classifier, builtin_classifier = (
        gf.GBDTClassifier(loss=loss, n_estimators=5).fit(X, y > 1)
        for loss in (compute_log_loss_derivatives, None)
    )
    assert_allclose(
        custom_classifier.predict_proba(X), builtin_classifier.predict_proba(X), atol=1e-6
    )


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda target, raw_scores: (raw_scores[:-1], 1.0), "shape"),
        (lambda target, raw_scores: (raw_scores - target, -1.0), "negative"),
        (lambda target, raw_scores: (raw_scores * np.nan, 1.0), "finite"),
    ],
)
def test_invalid_custom_derivatives_raise_input_error(function, pattern):
    with pytest.raises(gf.InputError, match=pattern):
        gf.train(*make_regression_data(100), loss=function, n_estimators=2)


def test_ranker_trains_on_noncontiguous_queries(rng):
    X, y = make_regression_data(6000)
    query = rng.integers(300, size=len(y))
    relevance = np.digitize(y, [-0.5, 0.5, 1.5])
    is_train, is_test = query < 240, query >= 240
    ranker = gf.GBDTRanker().fit(X[is_train], relevance[is_train], query=query[is_train])
    scores = ranker.predict(X)
    query_masks = [query == query_id for query_id in range(240, 300)]
    expected_ndcg = np.mean(
        [
            metrics.ndcg_score([2.0 ** relevance[rows] - 1], [scores[rows]], k=10)
            for rows in query_masks
        ]
    )
    ndcg = ranker.score(X[is_test], relevance[is_test], query=query[is_test])
    assert ndcg == pytest.approx(expected_ndcg)
    assert expected_ndcg > 0.93
    assert "whole queries" in ranker.model_.validation["split"]
    with pytest.raises(gf.InputError, match="needs `query`"):
        gf.GBDTRanker().fit(X, relevance)
