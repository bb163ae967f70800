"""AutoML's hyperparameter search and ensemble, and the settings that the model records."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from gbdt_fast.automl import search
from gbdt_fast.automl import training as automl_training
from tests.tables import get_model_bytes, make_customers, make_regression_data

X, Y = make_regression_data(3000)
TEST_SET = make_regression_data(5000, seed=1)


@pytest.fixture(scope="module")
def model():
    return gf.train(X, Y)


def test_automl_outperforms_single_booster(model):
    single_booster = gf.train(X, Y, n_estimators=100)
    assert model.evaluate(*TEST_SET)["rmse"] < 0.97 * single_booster.evaluate(*TEST_SET)["rmse"]
    assert model.forest.get_tree_nodes(0)[0]["count"] == len(Y)


def test_recorded_settings_reproduce_the_model(model):
    for name in ("learning_rate", "max_leaves", "subsample"):
        assert model.settings[name] is not None
    assert_array_equal(gf.train(X, Y, **model.settings).predict(X), model.predict(X))


def test_recorded_settings_omit_values_that_members_do_not_share(model):
    assert model.settings["n_estimators"] == "auto"
    for name in ("random_thresholds", "early_stopping_rounds", "shared_trees"):
        assert model.settings[name] is None
    members = model.predictor.training_summary.ensemble
    assert {member["shared_trees"] for member in members} == {None}


def test_validation_split_names_the_holdouts_and_the_trials(model):
    assert model.validation["split"] == (
        "3 holdouts (random), scored by the tuning trials before the refit on all rows"
    )
    assert model.validation["rows"] == 3 * 600


def test_automl_is_deterministic_across_thread_counts(tmp_path):
    table = make_customers().drop("spend")
    models = [gf.train(table, "status", n_jobs=n_jobs) for n_jobs in (1, 2, 3)]
    assert len({get_model_bytes(model, tmp_path) for model in models}) == 1


def test_user_settings_are_not_tuned():
    settings = {
        "max_leaves": 5,
        "min_samples_leaf": 200,
        "learning_rate": 0.25,
        "subsample": 1.0,
        "random_thresholds": False,
    }
    model = gf.train(X, Y, **settings)
    assert settings.items() <= model.settings.items()
    assert model.forest.max_leaves == 5
    assert model.forest.nodes["count"].min() >= 200
    members = model.predictor.training_summary.ensemble
    assert not any(member["random_thresholds"] for member in members)


def test_ensemble_is_truncated_at_best_validation_round():
    model = gf.train(X, Y, valid=TEST_SET)
    history = model.history["valid_rmse"]
    assert model.n_rounds == np.argmin(history) + 1
    assert model.evaluate(*TEST_SET)["rmse"] == min(history)


def test_ensemble_error_decreases_with_round_count(model):
    errors = [
        model.evaluate(*TEST_SET, rounds=model.n_rounds * tenths // 10)["rmse"]
        for tenths in (0, 1, 5, 10)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < 1.25 * errors[3]


def test_probabilities_are_calibrated(rng):
    X, signal = make_regression_data(30_000)
    y = rng.logistic(size=len(signal)) < 2 * signal
    probabilities = gf.train(X[:10_000], y[:10_000]).predict_proba(X[10_000:])[:, 1]
    bins = np.digitize(probabilities, [0.2, 0.4, 0.6, 0.8])
    calibration_errors = np.bincount(bins, probabilities - y[10_000:]) / np.bincount(bins)
    assert np.abs(calibration_errors).max() < 0.03


def test_twenty_rows_are_enough_to_train():
    X = np.arange(20.0)[:, None]
    classifier = gf.train(X, X[:, 0] >= 10)
    assert classifier.predict(X[[0, 5, 15, 19]]).tolist() == [False, False, True, True]
    assert gf.train(X, X[:, 0]).evaluate(X, X[:, 0])["r2"] > 0.8


def test_random_target_is_not_overfitted(rng):
    model = gf.train(X, rng.normal(size=len(X)))
    assert model.predict(TEST_SET[0]).std() < 0.1


def test_interaction_of_high_cardinality_columns_is_learned(rng):
    shop, product = rng.integers(40, size=(2, 20_000))
    y = rng.normal(size=(40, 40))[shop, product] + rng.normal(0, 0.3, 20_000)
    table = {"shop": shop, "product": product, "y": y}
    result = gf.cross_validate(table, "y", folds=3, categorical_features=["shop", "product"])
    assert result.scores["r2"] > 0.8


def test_large_table_trains_one_booster_and_adds_rounds_on_all_rows(monkeypatch):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", 1000)
    model = gf.train(X, Y)
    best_round = np.argmin(model.history["valid_rmse"]) + 1
    root_counts = [
        model.forest.get_tree_nodes(index)[0]["count"] for index in (best_round - 1, best_round)
    ]
    assert root_counts == [2400, 3000]
    assert model.validation["split"] == "a holdout (random), scored before the refit on all rows"
    assert model.evaluate(*TEST_SET)["r2"] > 0.8
    assert_array_equal(gf.train(X, Y, **model.settings).predict(X), model.predict(X))


def test_twenty_classes_try_single_and_multi_output_trees(rng, monkeypatch):
    tried_values = set()
    run_trials = search.run_trials

    def record_and_run_trials(configs, *arguments):
        tried_values.update(config.hyperparameters.shared_trees for config in configs)
        return run_trials(configs, *arguments)

    monkeypatch.setattr(search, "run_trials", record_and_run_trials)
    y = np.arange(600) % 20
    gf.train(y[:, None] + rng.normal(size=(600, 2)), y, task="classification")
    assert tried_values == {True, False}


def test_many_classes_use_one_trial_and_one_booster():
    rng = np.random.default_rng(0)
    y = np.arange(1400) % 140
    X = rng.normal(size=(140, 8))[y] + rng.normal(0, 0.2, (1400, 8))
    stages = []
    callbacks = [lambda progress: stages.append(progress.stage)]
    model = gf.train(X[:840], y[:840], task="classification", callbacks=callbacks)
    assert list(dict.fromkeys(stages)) == ["Trying 10 leaves", "Training"]
    assert (model.predict(X[840:]) == y[840:]).mean() > 0.85


def test_invalid_effort_raises():
    with pytest.raises(gf.InputError, match="effort.*'low'"):
        gf.train(X, Y, effort="max")
    with pytest.raises(
        gf.InputError, match="`effort`='high' requires `n_estimators`='auto'; got 5"
    ):
        gf.train(X, Y, effort="high", n_estimators=5)
