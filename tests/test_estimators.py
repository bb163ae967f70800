"""The scikit-learn estimators."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

EXPECTED_FAILED_CHECKS = dict.fromkeys(
    (
        "check_sample_weight_equivalence_on_dense_data",
        "check_sample_weight_equivalence_on_sparse_data",
    ),
    "min_samples_leaf counts rows, not their weights",
)


@parametrize_with_checks(
    [
        gf.GBDTClassifier(),
        gf.GBDTRegressor(),
        gf.GBDTClassifier(n_estimators=30, min_samples_leaf=2),
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


def test_early_stopping_works_in_a_pipeline_and_grid_search():
    X, y = make_regression_data(1500)
    pipeline = make_pipeline(
        StandardScaler(),
        gf.GBDTRegressor(n_estimators=500, learning_rate=0.3, early_stopping_rounds=5),
    )
    search = GridSearchCV(pipeline, {"gbdtregressor__max_leaves": [2, 8]}, cv=3).fit(X, y)
    assert search.best_params_ == {"gbdtregressor__max_leaves": 8}
    assert search.best_estimator_[-1].model_.n_rounds < 500


def test_pickled_estimator_matches_train():
    X, y = (
        make_customers().drop("status", "spend").to_pandas(),
        make_customers()["status"].to_pandas(),
    )
    estimator = pickle.loads(
        pickle.dumps(gf.GBDTClassifier(n_estimators=9, drop=["age"]).fit(X, y))
    )
    assert_array_equal(
        estimator.predict_proba(X), gf.train(X, y, n_estimators=9, drop=["age"]).predict_proba(X)
    )
    assert estimator.feature_names_in_.tolist() == X.columns.tolist()
    assert estimator.feature_importances_.sum() == pytest.approx(1)
    assert estimator.feature_importances_[X.columns.get_loc("age")] == 0
    assert_array_equal(
        estimator.classes_[(estimator.decision_function(X) > 0) * 1], estimator.predict(X)
    )


def test_estimator_class_determines_the_task():
    X, y = make_regression_data(200)
    assert gf.GBDTRegressor(n_estimators=1).fit(X, y > 0).model_.task == "regression"
    assert gf.GBDTClassifier(n_estimators=1).fit(X, np.digitize(y, [0, 1])).classes_.tolist() == [
        0,
        1,
        2,
    ]
    with pytest.raises(gf.InputError, match="is for regression"):
        gf.GBDTClassifier(loss="poisson").fit(X, y > 0)


def test_metadata_routing_passes_exposure_to_score_and_predict(rng):
    X, signal = make_regression_data(1500)
    years = rng.uniform(0.1, 20, 1500)
    claims = rng.poisson(years * np.exp(signal / 2))
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(gf.GBDTRegressor(n_estimators=40), {"max_leaves": [2, 8]}, cv=2)
        search.fit(X, claims, exposure=years)
        pipeline = make_pipeline(StandardScaler(), search.best_estimator_)
        rates = pipeline.fit(X, claims, exposure=years).predict(X, exposure=1)
        assert_allclose(pipeline.predict(X, exposure=years), rates * years)
    assert search.best_params_ == {"max_leaves": 8}
    assert search.best_score_ > 0.5


def test_numpy_random_state_is_accepted_and_unsupported_parameters_raise():
    X, y = make_regression_data(300)
    settings = {"n_estimators": 3, "subsample": 0.5}
    predictions, same_seed_predictions, other_seed_predictions = (
        gf.GBDTRegressor(random_state=np.random.RandomState(seed), **settings).fit(X, y).predict(X)
        for seed in (0, 0, 1)
    )
    assert_array_equal(predictions, same_seed_predictions)
    assert (predictions != other_seed_predictions).any()
    with pytest.raises(gf.InputError, match="did you mean `valid`"):
        gf.GBDTRegressor().fit(X, y, eval_set=[(X, y)])
    with pytest.raises(gf.InputError, match=r"unknown setting `linear_tree`$"):
        gf.GBDTRegressor(linear_tree=True)


def test_multi_quantile_score_uses_the_quantile_closest_to_the_median():
    X, y = make_regression_data(500)
    model = gf.GBDTRegressor(quantile=[0.1, 0.6, 0.8, 0.9], n_estimators=20).fit(X, y)
    assert model.score(X, y) == r2_score(y, model.predict(X)[:, 1])


def test_multi_label_score_is_subset_accuracy(rng):
    X = rng.normal(size=(300, 3))
    labels = X + rng.normal(size=X.shape) > 0
    estimator = gf.GBDTClassifier(n_estimators=3).fit(X, labels)
    weights = rng.uniform(1, 2, len(X))
    expected = accuracy_score(labels, estimator.predict(X), sample_weight=weights)
    assert estimator.score(X, labels, weights) == pytest.approx(expected)
    assert get_tags(estimator).classifier_tags.multi_label


def test_loaded_model_works_with_inspection_and_calibration_tools(tmp_path):
    table = make_customers(500).to_pandas().drop(columns=["spend", "town"])
    gf.train(table, "status", n_estimators=20).save(tmp_path / "model.gbdt")
    model = gf.load(tmp_path / "model.gbdt")
    estimator, y = model.to_estimator(), table.pop("status")
    assert list(estimator.feature_names_in_) == list(table.columns)
    importances = permutation_importance(estimator, table, y, n_repeats=1, random_state=0)
    assert importances.importances_mean[table.columns.get_loc("bill")] > 0.02
    dependence = partial_dependence(estimator, table, ["bill"], grid_resolution=3)["average"][0]
    assert dependence[0] > dependence[-1]
    calibrated = CalibratedClassifierCV(FrozenEstimator(estimator)).fit(table, y)
    assert calibrated.score(table, y) > 0.8
    assert clone(estimator).fit(table, y).model_.n_rounds == 20


@pytest.mark.parametrize("name", ["GBDTClassifier", "GBDTRegressor", "GBDTRanker", "GBDTSurvival"])
def test_public_attributes_are_parameters_or_the_scikit_learn_interface(name):
    estimator = getattr(gf, name)()
    attributes = set(dir(estimator)) - set(estimator.get_params()) - set(dir(BaseEstimator))
    methods = ("_", "fit", "predict", "score", "decision_function", "set_")
    assert [a for a in attributes if not a.startswith(methods) and not a.endswith("_")] == []
