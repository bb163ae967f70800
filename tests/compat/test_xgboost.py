"""The same scripts, run with XGBoost and with `gbdt_fast.compat.xgboost`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error

import gbdt_fast as gf
import gbdt_fast.compat.xgboost as ours
from tests.compat import tables
from tests.compat.tables import (
    FRAME,
    GROUP_SIZES,
    OFFSET,
    TARGETS,
    WEIGHT,
    X,
    assert_same_curves,
    compute_relative_difference,
    split_rows,
)

SMALL = {"max_depth": 3, "n_estimators": 4, "n_jobs": 1}
PENALTIES = {"reg_alpha": 8, "reg_lambda": 150, "min_child_weight": 90, "gamma": 12}


def run_with_both(script):
    """Return our result, and then XGBoost's."""
    return script(ours), script(xgboost)


@pytest.mark.parametrize(
    ("target", "params", "tolerance"),
    [
        ("positive", {"eval_metric": ["rmse", "mae", "mape", "rmsle", "mphe"]}, 1e-4),
        ("value", {"base_score": 3, "max_depth": 0, "gamma": 60}, 1e-4),
        ("value", {"grow_policy": "lossguide", "max_leaves": 5}, 1e-4),
        ("value", {"missing": 4.0}, 1e-4),
        ("value", {"monotone_constraints": "(0,0,-1)"}, 0.1),
        ("value", {"interaction_constraints": "[[0, 1]]"}, 1e-4),
        ("value", {"objective": "reg:pseudohubererror", "huber_slope": 2}, 0.05),
        ("positive", {"objective": "count:poisson", "max_delta_step": 0.9}, 1e-4),
        ("count", {"objective": "reg:tweedie", "tweedie_variance_power": 1.2}, 1e-4),
        ("positive", {"objective": "reg:gamma"}, 1e-4),
        ("fraction", {"objective": "reg:logistic"}, 1e-4),
        ("binary", {"eval_metric": ["auc", "aucpr", "error", "error@0.3", "logloss"]}, 1e-4),
        ("fraction", {"objective": "binary:logistic"}, 1e-4),
        ("binary", {"scale_pos_weight": 3}, 1e-4),
        ("classes", {"eval_metric": ["auc", "merror", "mlogloss"]}, 1e-4),
        ("classes", {"objective": "multi:softmax"}, 1e-4),
    ],
)
def test_objective_and_penalties_give_the_same_model(target, params, tolerance):
    y = TARGETS[target]

    def script(xgb):
        estimator_class = xgb.XGBClassifier if y.dtype.kind == "i" else xgb.XGBRegressor
        model = estimator_class(**SMALL | PENALTIES | params)
        weights = {"sample_weight": WEIGHT, "sample_weight_eval_set": [WEIGHT]}
        return model.fit(X, y, eval_set=[(X, y)], verbose=False, **weights)

    actual, expected = run_with_both(script)
    method = "predict_proba" if y.dtype.kind == "i" else "predict"
    predictions = getattr(actual, method)(X), getattr(expected, method)(X)
    assert compute_relative_difference(*predictions) < tolerance
    assert_same_curves(actual.evals_result(), expected.evals_result(), tolerance)
    if tolerance < 0.01:
        assert_allclose(actual.predict(X), expected.predict(X), atol=1e-4)
        assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=0.01)


@pytest.mark.parametrize(
    ("target", "params"),
    [
        ("value", {"objective": "reg:absoluteerror"}),
        ("value", {"objective": "reg:quantileerror", "quantile_alpha": 0.7}),
        ("count", {"objective": "count:poisson"}),
        ("binary", {"objective": "binary:logistic", "max_delta_step": 0.1}),
    ],
)
def test_objective_with_different_steps_reaches_a_similar_loss(target, params):
    training, validation = split_rows(X, TARGETS[target])

    def script(xgb):
        model = xgb.XGBRegressor(**SMALL | params | {"n_estimators": 30})
        model.fit(*training, eval_set=[validation], verbose=False)
        [(name, curve)] = model.evals_result()["validation_0"].items()
        return name, curve[-1]

    (name, loss), expected = run_with_both(script)
    assert name == expected[0]
    assert 0.88 < loss / expected[1] < 1.04


def test_early_stopping_keeps_all_rounds_and_predicts_with_the_best(tmp_path, capsys):
    training, validation = split_rows(X, TARGETS["value"])

    def script(xgb):
        stopper = xgb.callback.EarlyStopping(rounds=3, min_delta=0.01)
        model = xgb.XGBRegressor(
            n_estimators=50, max_depth=2, eval_metric=mean_absolute_error, callbacks=[stopper]
        )
        model.fit(*training, eval_set=[training, validation], verbose=5)
        model.save_model(tmp_path / "model.json")
        loaded = xgb.XGBRegressor()
        loaded.load_model(tmp_path / "model.json")
        booster = loaded.get_booster()
        return {
            "rounds": [loaded.best_iteration, booster.num_boosted_rounds()],
            "best score": model.best_score,
            "best": loaded.predict(X),
            "all": booster.predict(xgb.DMatrix(X)),
            "slice": model.predict(X, iteration_range=(2, 5)),
            "contributions": booster.predict(xgb.DMatrix(X), pred_contribs=True),
            "leaf counts": [len(set(column)) for column in model.apply(X).T],
            "logged lines": capsys.readouterr().out.count("validation_1-mean_absolute_error:"),
        }

    actual, expected = run_with_both(script)
    assert expected["rounds"][0] + 4 == expected["rounds"][1] < 50
    for name, values in expected.items():
        assert_allclose(actual[name], values, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("target", "objective"),
    [("binary", tables.compute_logistic_gradients), ("classes", tables.compute_softmax_gradients)],
)
def test_custom_objective_gives_the_same_probabilities(target, objective):
    training, validation = split_rows(X, TARGETS[target])

    def compute_gradients(label, raw_scores, sample_weight):
        return [(values.T * sample_weight).T for values in objective(label, raw_scores)]

    def script(xgb):
        model = xgb.XGBClassifier(**SMALL, objective=compute_gradients, gamma=15)
        weight = WEIGHT[tables.TRAINING]
        model.fit(*training, sample_weight=weight, eval_set=[validation], verbose=False)
        return model.predict_proba(training[0]), model.evals_result()

    (probabilities, history), expected = run_with_both(script)
    assert_allclose(probabilities, expected[0], atol=1e-5)
    assert_same_curves(history, expected[1], 0.01)


def test_base_margin_continued_training_and_schedule_match():
    y = TARGETS["binary"]

    def script(xgb):
        schedule = xgb.callback.LearningRateScheduler([0.5, 0.5, 0.1, 0.1])
        model = xgb.XGBClassifier(**SMALL, callbacks=[schedule])
        model.fit(X, y, base_margin=OFFSET, eval_set=[(X.copy(), y)], verbose=False)
        continued = xgb.XGBClassifier(**SMALL).fit(X, y, xgb_model=model.get_booster())
        return [
            model.predict(X, output_margin=True, base_margin=OFFSET),
            model.predict(X, output_margin=True),
            continued.predict(X, output_margin=True),
            model.evals_result()["validation_0"]["logloss"],
        ]

    for actual, expected in zip(*run_with_both(script), strict=True):
        assert_allclose(actual, expected, atol=1e-4)


def test_ranker_matches():
    qid = np.arange(len(GROUP_SIZES)).repeat(GROUP_SIZES)

    def script(xgb):
        data = X, TARGETS["classes"]
        model = xgb.XGBRanker(**SMALL)
        return model.fit(*data, qid=qid, eval_set=[data], eval_qid=[qid], verbose=False)

    actual, expected = run_with_both(script)
    assert compute_relative_difference(actual.predict(X), expected.predict(X)) < 0.2
    assert_same_curves(actual.evals_result(), expected.evals_result(), 0.02)


def test_categorical_frames_are_matched_by_value_and_name(tmp_path):
    actual, expected = run_with_both(
        lambda xgb: xgb.XGBClassifier(**SMALL).fit(FRAME, TARGETS["binary"])
    )
    probabilities = actual.predict_proba(FRAME)
    assert compute_relative_difference(probabilities, expected.predict_proba(FRAME)) < 0.2
    assert_array_equal(actual.feature_names_in_, expected.feature_names_in_)
    actual.save_model(tmp_path / "model.json")
    loaded = clone(actual)
    loaded.load_model(tmp_path / "model.json")
    reordered = FRAME.assign(a=FRAME["a"].cat.reorder_categories(list("bdfhaceg")))
    for model in (loaded, pickle.loads(pickle.dumps(actual))):
        assert_array_equal(model.predict_proba(reordered), probabilities)
    with pytest.raises(ValueError, match="feature_names mismatch"):
        actual.predict(FRAME[FRAME.columns[::-1]])
    expected.save_model(tmp_path / "model.json")
    with pytest.raises(gf.InputError, match="import_model"):
        loaded.load_model(tmp_path / "model.json")


@pytest.mark.parametrize("name", ["XGBRegressor", "XGBClassifier", "XGBRanker"])
def test_constructor_defaults_match(name):
    actual, expected = run_with_both(lambda xgb: getattr(xgb, name)().get_params())
    assert repr(sorted(actual.items())) == repr(sorted(expected.items()))


@pytest.mark.parametrize(
    "params",
    [
        {"booster": "dart"},
        {"colsample_bylevel": 0.5},
        {"max_leaves": 9},
        {"tree_method": "exact"},
        {"objective": "survival:cox"},
        {"feature_weights": np.ones(5)},
        {"subsample": 0},
    ],
    ids=lambda params: next(iter(params)),
)
def test_unsupported_parameter_is_rejected_by_name(params):
    with pytest.raises(gf.InputError, match=f"`{next(iter(params))}`"):
        ours.XGBRegressor(**params).fit(X, TARGETS["value"])


def test_modules_train_without_either_library():
    script = """
import sys
sys.modules["lightgbm"] = sys.modules["xgboost"] = None
import gbdt_fast.compat.lightgbm as lgb, gbdt_fast.compat.xgboost as xgb
for model in lgb.LGBMClassifier(min_child_samples=1), xgb.XGBClassifier(min_child_weight=0):
    assert model.set_params(n_estimators=2).fit([[0], [1]], [0, 1]).score([[0], [1]], [0, 1]) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_loading_restores_the_objective(tmp_path):
    counts = np.arange(len(X)) % 3
    ours.XGBRegressor(objective="count:poisson", n_estimators=2).fit(X, counts).save_model(
        tmp_path / "model.json"
    )
    estimator = ours.XGBRegressor(n_estimators=2)
    estimator.load_model(tmp_path / "model.json")
    estimator.fit(X, counts, xgb_model=estimator.get_booster())
    assert estimator.get_booster().num_boosted_rounds() == 4
