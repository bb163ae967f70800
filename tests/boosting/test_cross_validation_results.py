"""Learning curves, pruning, repeated and explicit folds, `horizon`, and saving a result."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, RepeatedKFold

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

X, Y = make_regression_data(300)
DAYS = np.datetime64("2024-01-01") + np.arange(300) // 3


@pytest.mark.parametrize(
    ("target", "metric"), [(Y, "rmse"), (np.digitize(Y, [-1, 1]).astype(str), "log_loss")]
)
def test_history_is_the_mean_test_score_by_round(target, metric):
    result = gf.cross_validate(X, target, folds=3, n_estimators=4)
    assert list(result.history) == [f"valid_{metric}", f"train_{metric}"]
    for n_rounds, value in enumerate(result.history[f"valid_{metric}"], 1):
        scores = [
            model.evaluate(X[result.folds == fold], target[result.folds == fold], rounds=n_rounds)
            for fold, model in enumerate(result.models)
        ]
        assert value == pytest.approx(np.mean([score[metric] for score in scores]))


def test_history_of_folds_with_different_lengths_ends_at_the_score():
    result = gf.cross_validate(X, Y, folds=2, offset=Y / 2, effort="low")
    assert result.history["valid_rmse"][-1] == pytest.approx(result.scores["rmse"])


def test_callback_prunes_the_remaining_folds():
    reports = []

    def prune(progress):
        reports.append(progress)
        return progress.round == 2

    result = gf.cross_validate(X, Y, n_estimators=3, fold_callbacks=[prune])
    assert len(result.models) == 2
    assert reports[-1].metrics == {"valid_rmse": pytest.approx(result.scores["rmse"])}
    assert np.isnan(result.predictions).sum() == 180


def test_repeated_folds_average_their_probabilities():
    splitter = RepeatedKFold(n_splits=2, n_repeats=3, random_state=0)
    result = gf.cross_validate(X, Y > 0, folds=splitter, n_estimators=3)
    expected = np.zeros((300, 2))
    for model, (_, test) in zip(result.models, splitter.split(X), strict=True):
        expected[test] += model.predict_proba(X[test]) / 3
    assert_allclose(result.probabilities, expected)


@pytest.mark.parametrize("container", [list, iter])
def test_index_pairs_refer_to_input_rows(container):
    weight = np.arange(300) % 7 > 0
    pairs = container(KFold(3).split(X))
    result = gf.cross_validate(X, Y, weight=1.0 * weight, folds=pairs, n_estimators=2)
    assert_array_equal(result.folds, np.where(weight, np.arange(300) // 100, -1))


@pytest.mark.parametrize("pair", [([0, 1], [1, 2]), ([0], [300]), ([0], [])])
def test_invalid_index_pairs_raise_input_error(pair):
    with pytest.raises(gf.InputError, match=r"`folds`\[0\]"):
        gf.cross_validate(X, Y, folds=[pair], n_estimators=1)


@pytest.mark.parametrize("horizon", ["1w", 7])
def test_horizon_sets_the_length_of_folds_and_holdouts(horizon):
    arguments = {"time": DAYS, "horizon": horizon, "n_estimators": 2}
    result = gf.cross_validate(X, Y, folds=2, **arguments)
    assert_array_equal(result.folds, np.repeat([-1, 0, 1], [258, 21, 21]))
    assert gf.train(X, Y, early_stopping_rounds=1, **arguments).validation["rows"] == 21


@pytest.mark.parametrize(
    "arguments",
    [
        {"horizon": 5},
        {"horizon": 0, "time": DAYS},
        {"horizon": "30d", "time": DAYS},
        {"horizon": "1d", "time": np.arange(300)},
        {"horizon": 5, "time": DAYS, "folds": KFold(2)},
    ],
)
def test_invalid_horizon_raises_input_error(arguments):
    with pytest.raises(gf.InputError, match="`horizon`"):
        gf.cross_validate(X, Y, n_estimators=1, **arguments)


@pytest.mark.parametrize("target", ["status", "spend"])
def test_saved_result_equals_the_original(target, tmp_path):
    table = make_customers(300)
    result = gf.cross_validate(table, target, time="joined", folds=2, n_estimators=3)
    pickled = pickle.dumps(result)
    assert b"Dataset" not in pickled
    result.save(tmp_path / "result.cv")
    for loaded in (gf.CrossValidation.load(tmp_path / "result.cv"), pickle.loads(pickled)):
        for name in ("scores", "split", "thresholds", "history", "folds", "predictions"):
            np.testing.assert_equal(getattr(loaded, name), getattr(result, name))
        options = {"on_unknown": "ignore"}
        assert_array_equal(loaded.predict(table, **options), result.predict(table, **options))
    result.models[0].save(tmp_path / "model.gbdt")
    with pytest.raises(gf.InputError, match="not a valid cross-validation file"):
        gf.CrossValidation.load(tmp_path / "model.gbdt")
