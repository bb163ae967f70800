"""Cross-validation: the folds, the scores and the out-of-fold predictions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import KFold, TimeSeriesSplit

import gbdt_fast as gf
from tests.tables import make_regression_data

X, Y = make_regression_data(3000)


def test_fold_predictions_match_training_on_the_other_folds():
    X, y = make_regression_data(900, distinct=20)
    result = gf.cross_validate(X, y, folds=KFold(3), n_estimators=10)
    array_result = gf.cross_validate(X, y, folds=np.arange(900) // 300, n_estimators=10)
    model = gf.train(X[300:], y[300:], n_estimators=10)
    assert_array_equal(result.predictions[:300], model.predict(X[:300]))
    assert_array_equal(result.predictions, array_result.predictions)
    assert result.fold_scores["rmse"][0] == pytest.approx(model.evaluate(X[:300], y[:300])["rmse"])
    assert result.scores["rmse"] == pytest.approx(np.mean(result.fold_scores["rmse"]))


def test_target_encoding_does_not_leak_between_folds(rng):
    codes = rng.integers(300, size=3000)
    y = np.sin(codes) + rng.normal(size=3000)
    folds = np.arange(3000) % 3
    table = {"shop": [f"s{code}" for code in codes]}
    original, flipped = (
        gf.cross_validate(table, target, folds=folds, n_estimators=10).predictions
        for target in (y, np.where(folds == 0, -y, y))
    )
    assert_array_equal(original[folds == 0], flipped[folds == 0])
    assert np.corrcoef(original, np.sin(codes))[0, 1] > 0.7


def test_folds_are_stratified_and_skip_zero_weight_rows():
    y = np.where(Y > 2, "rare", "common")
    weight = (np.arange(3000) != 5) * 1.0
    result = gf.cross_validate(X, y, weight=weight, n_estimators=3)
    assert np.ptp(np.bincount(result.folds[y == "rare"] + 1)[1:]) <= 1
    assert (result.folds[5], result.predictions[5]) == (-1, None)
    is_positive = result.probabilities[:, 1] > 0.1
    assert result.thresholds[1]["precision"] == pytest.approx((y[is_positive] == "rare").mean())


def test_folds_keep_groups_together():
    folds = gf.cross_validate(X, Y, groups=np.arange(3000) // 50, n_estimators=1).folds
    assert (np.ptp(folds.reshape(-1, 50), axis=1) == 0).all()


def test_folds_follow_time_order():
    day = np.arange(3000) // 50
    result = gf.cross_validate(X, Y, time=day, n_estimators=1)
    assert_array_equal(result.folds, day // 10 - 1)
    assert "forward in time" in result.split


def test_fold_array_keeps_its_numbering():
    folds = np.tile([2, 0, 1], 1000)
    assert_array_equal(gf.cross_validate(X, Y, folds=folds, n_estimators=1).folds, folds)


def test_splitter_receives_rows_sorted_by_time():
    day = np.arange(3000)[::-1]
    result = gf.cross_validate(X, Y, folds=TimeSeriesSplit(2), time=day, n_estimators=1)
    assert_array_equal(result.folds, day // 1000 - 1)


def test_groups_with_identical_start_times_raise():
    day = np.arange(3000)[::-1]
    with pytest.raises(gf.InputError, match="every group starts at the same time"):
        gf.train(X, Y, time=day // 3, groups=np.tile([2, 0, 1], 1000))


def test_mean_score_ignores_folds_with_undefined_metric():
    result = gf.cross_validate(X, np.sort(Y)[-3] <= Y, n_estimators=1)
    assert np.isnan(result.fold_scores["auc"]).sum() == 2
    assert result.scores["auc"] == pytest.approx(np.nanmean(result.fold_scores["auc"]))
