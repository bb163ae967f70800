"""The same scripts, run with LightGBM and with `gbdt_fast.compat.lightgbm`."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from lightgbm.basic import _ConfigAliases
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import gbdt_fast as gf
import gbdt_fast.compat.lightgbm as ours
from gbdt_fast.compat.lightgbm import parameters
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

pytestmark = pytest.mark.filterwarnings("ignore:.*eval_set.*")

SMALL = {"num_leaves": 6, "n_estimators": 5, "learning_rate": 0.3, "n_jobs": 1, "verbose": -1}
SMALL["min_data"] = 0  # LightGBM only estimates row counts, from the hessians.
PENALTIES = {"reg_lambda": 150, "min_child_weight": 90}
STUMPS = {"num_leaves": 2}
"""Under a node where a feature has no positive gain, LightGBM skips it. Stumps avoid that."""


def run_with_both(script):
    """Return our result, and then LightGBM's."""
    return script(ours), script(lightgbm)


@pytest.mark.parametrize(
    ("target", "params", "tolerance"),
    [
        ("value", {"metric": "l1,mse,rmse,mape,r2"}, 1e-4),
        ("value", STUMPS | {"reg_alpha": 200, "min_split_gain": 300}, 1e-4),
        ("value", {"max_depth": 2, "min_data": 150, "boost_from_average": "false"}, 1e-4),
        ("value", {"monotone_constraints": "0,0,-1,0,0"}, 0.1),
        ("value", {"interaction_constraints": [[0, 1], [2, 3, 4]]}, 1e-4),
        ("value", {"objective": "huber", "alpha": 0.4}, 1e-4),
        ("value", {"objective": "fair", "fair_c": 2}, 1e-4),
        ("value", {"objective": "mae"}, 0.2),
        ("value", {"objective": "quantile", "alpha": 0.7}, 0.2),
        ("count", {"objective": "poisson"}, 1e-4),
        ("count", {"objective": "tweedie", "tweedie_variance_power": 1.2}, 1e-4),
        ("positive", {"objective": "gamma", "metric": ["gamma", "gamma_deviance"]}, 1e-4),
        ("fraction", {"objective": "xentropy"}, 1e-4),
        ("binary", {"objective": "binary", "metric": "auc,average_precision,binary_error"}, 1e-4),
        ("binary", STUMPS | {"objective": "binary", "scale_pos_weight": 3}, 1e-4),
        ("binary", STUMPS | {"objective": "binary", "is_unbalance": True}, 1e-4),
        ("majority", STUMPS | {"objective": "binary", "is_unbalance": True}, 1e-4),
        (
            "classes",
            STUMPS | {"objective": "softmax", "num_class": 4, "metric": "multi_error,softmax"},
            1e-4,
        ),
    ],
)
def test_objective_and_penalties_give_the_same_model(target, params, tolerance):
    def script(lgb):
        dataset = lgb.Dataset(X, TARGETS[target], weight=WEIGHT)
        history = {}
        callbacks = [lgb.record_evaluation(history)]
        all_params = SMALL | PENALTIES | params
        booster = lgb.train(all_params, dataset, valid_sets=[dataset], callbacks=callbacks)
        return booster.predict(X), booster.feature_importance("gain"), history

    (predictions, gains, history), expected = run_with_both(script)
    assert compute_relative_difference(predictions, expected[0]) < tolerance
    assert_allclose(gains.sum(), expected[1].sum(), rtol=max(tolerance, 0.01))
    assert_same_curves(history, expected[2], tolerance)


def test_prediction_options_match():
    def script(lgb):
        model = lgb.LGBMClassifier(**SMALL, reg_lambda=1, class_weight={"b": 2})
        model.fit(X, np.array(list("dcba"))[TARGETS["classes"]])
        contributions = model.predict(X, pred_contrib=True)
        leaves = model.predict(X, pred_leaf=True)
        return {
            "labels": model.predict(X) == "b",
            "probabilities": model.predict_proba(X, num_iteration=2),
            "raw scores": model.predict(X, raw_score=True, start_iteration=1, num_iteration=2),
            "contribution sums": contributions.reshape(len(X), 4, -1).sum(axis=2),
            "leaf sizes": [sorted(np.bincount(column)) for column in leaves.T],
            "importances": model.feature_importances_,
            "counts": [model.n_classes_, model.n_iter_, model.best_iteration_, model.n_features_],
        }

    actual, expected = run_with_both(script)
    for name, values in expected.items():
        assert_allclose(actual[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "options", [{}, {"first_metric_only": True}, {"min_delta": [0.01, 0.002, 0.0]}]
)
def test_early_stopping_and_custom_metrics_match(options):
    training, validation = split_rows(X, TARGETS["binary"])

    def compute_brier(label, probabilities, weight):
        return "brier", np.average((label - probabilities) ** 2, weights=weight), False

    def script(lgb):
        return lgb.LGBMClassifier(**SMALL | {"n_estimators": 60, "num_leaves": 3}).fit(
            *training,
            eval_set=[validation, training],
            eval_sample_weight=[WEIGHT[tables.VALIDATION], None],
            eval_metric=["auc", compute_brier],
            callbacks=[lgb.early_stopping(2, verbose=False, **options)],
        )

    actual, expected = run_with_both(script)
    assert 0 < actual.best_iteration_ == expected.best_iteration_ == actual.n_estimators_ < 58
    assert_same_curves(actual.evals_result_, expected.evals_result_, 1e-4)
    assert actual.best_score_["valid_0"] == pytest.approx(expected.best_score_["valid_0"])
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("target", "objective"),
    [("binary", tables.compute_logistic_gradients), ("classes", tables.compute_softmax_gradients)],
)
def test_custom_objective_predicts_the_same_raw_scores(target, objective):
    training, validation = split_rows(X, TARGETS[target])

    def script(lgb):
        model = lgb.LGBMClassifier(**SMALL, objective=objective, reg_lambda=1)
        model.fit(*training, sample_weight=WEIGHT[tables.TRAINING], eval_set=[validation])
        loaded = lgb.Booster(model_str=model.booster_.model_to_string())
        assert_allclose(loaded.predict(X), model.predict(X))
        return model.predict(training[0])

    assert_allclose(*run_with_both(script), atol=1e-5)


def test_init_score_continued_training_and_schedule_match(tmp_path):
    def script(lgb):
        dataset = lgb.Dataset(X, TARGETS["value"], init_score=OFFSET)
        schedule = lgb.reset_parameter(learning_rate=[0.5, 0.5, 0.2, 0.1, 0.1])
        lgb.train(SMALL, dataset, callbacks=[schedule]).save_model(tmp_path / "model.txt")
        dataset = lgb.Dataset(X, TARGETS["value"])
        booster = lgb.train(SMALL, dataset, init_model=tmp_path / "model.txt")
        assert booster.current_iteration() == 10
        return booster.predict(X)

    assert_allclose(*run_with_both(script), atol=1e-5)


@pytest.mark.parametrize("is_stratified", [False, True])
def test_cross_validation_matches(is_stratified):
    def script(lgb):
        result = lgb.cv(
            SMALL | {"objective": "binary", "n_estimators": 40, "num_leaves": 3, "reg_lambda": 1},
            lgb.Dataset(X, TARGETS["binary"]),
            nfold=3,
            stratified=is_stratified,
            seed=4,
            callbacks=[lgb.early_stopping(2, verbose=False, min_delta=0.01)],
            eval_train_metric=True,
            return_cvbooster=True,
        )
        return result.pop("cvbooster").predict(X), result

    (predictions, curves), expected = run_with_both(script)
    assert_same_curves({"": curves}, {"": expected[1]}, 1e-3)
    assert len(curves["valid binary_logloss-mean"]) < 38
    assert_allclose(predictions, expected[0], atol=1e-5)


def test_callback_error_ends_cross_validation():
    def raise_error(env):
        raise KeyError(env.iteration)

    with pytest.raises(KeyError, match="0"):
        ours.cv(SMALL, ours.Dataset(X, TARGETS["binary"]), nfold=3, callbacks=[raise_error])


def test_ranker_matches():
    def script(lgb):
        data = X.copy(), TARGETS["classes"]
        model = lgb.LGBMRanker(**SMALL)
        model.fit(X, data[1], group=GROUP_SIZES, eval_set=[data], eval_group=[GROUP_SIZES])
        return model.predict(X), model.evals_result_

    (scores, history), expected = run_with_both(script)
    assert compute_relative_difference(scores, expected[0]) < 0.2
    assert_same_curves(history, expected[1], 0.05)


def test_categorical_frames_and_model_files_are_interchangeable(tmp_path):
    reordered = FRAME.assign(a=FRAME["a"].cat.set_categories(list("zbdfhaceg")))
    reordered.loc[0, "a"] = "z"
    predictions = []
    for trainer, reader in [(ours, lightgbm), (lightgbm, ours), (ours, ours)]:
        model = trainer.LGBMRegressor(**SMALL).fit(FRAME, TARGETS["value"])
        model.booster_.save_model(tmp_path / "model.txt")
        booster = reader.Booster(model_file=tmp_path / "model.txt")
        assert booster.feature_name() == model.feature_name_ == ["a", "b", "c_c", "d", "e"]
        assert_allclose(booster.predict(reordered), model.predict(reordered))
        assert_allclose(model.predict(reordered)[1:], model.predict(FRAME)[1:])
        resaved = reader.Booster(model_str=booster.model_to_string())
        assert_allclose(resaved.predict(reordered), model.predict(reordered))
        predictions.append(model.predict(FRAME))
    assert compute_relative_difference(*predictions[:2]) < 0.3


def test_loaded_categorical_model_continues_like_the_original():
    def train(init_model=None):
        dataset = ours.Dataset(FRAME, TARGETS["value"])
        return ours.train(SMALL, dataset, init_model=init_model)

    booster = train()
    expected = train(booster).predict(FRAME)
    continued = train(ours.Booster(model_str=booster.model_to_string()))
    assert_allclose(ours.Booster(model_str=continued.model_to_string()).predict(FRAME), expected)


def test_unseen_category_is_missing_in_validation_prediction_and_file():
    rng = np.random.default_rng(0)
    codes = np.concatenate([rng.integers(40, size=1000), np.arange(40, 140), [np.nan] * 100])
    y = np.where(codes >= 40, 5, np.nan_to_num(codes % 2, nan=-5))
    new_rows = np.array([[np.nan], [140], [900]])
    model = ours.LGBMRegressor(**SMALL).fit(
        codes[:, None], y, eval_set=[(new_rows, [0, 0, 0])], categorical_feature=[0]
    )
    predictions = model.predict(new_rows)
    assert predictions[0] == predictions[1] == predictions[2] < -3
    assert model.best_score_["valid_0"]["l2"] == pytest.approx(predictions[0] ** 2)
    exported = lightgbm.Booster(model_str=model.booster_.model_to_string())
    assert_allclose(exported.predict(new_rows), predictions)


def test_containers_give_the_same_model():
    def fit_predict(data, **arguments):
        return ours.LGBMRegressor(**SMALL).fit(data, TARGETS["value"], **arguments).predict(data)

    expected = fit_predict(X)
    for data in (X.tolist(), pl.DataFrame(X), pd.DataFrame(X), scipy.sparse.csc_matrix(X)):
        assert_allclose(fit_predict(data), expected)
    strings = pl.DataFrame(X).with_columns(pl.nth(0).cast(pl.String).cast(pl.Categorical))
    assert_allclose(fit_predict(strings), fit_predict(X, categorical_feature=[0]))


def test_no_feature_is_learned_or_dropped():
    rng = np.random.default_rng(0)
    y = np.arange(2000) // 1000
    frame = pd.DataFrame(
        {"id": np.arange(2000), "shop": pd.Categorical(rng.integers(60, size=2000))}
    )
    frame["copy_of_target"] = y
    for name in ("id", "copy_of_target"):
        model = ours.LGBMClassifier(**SMALL).fit(frame[[name, "shop"]], y)
        assert model.score(frame[[name, "shop"]], y) > 0.99
    assert not model.booster_.model.schema.columns[0].unused_reason
    y = frame["shop"].cat.codes % 2
    model = ours.LGBMClassifier(**SMALL).fit(frame, y)
    assert model.score(frame, y) == 1
    assert not model.booster_.model.schema.derived_features


def test_sampling_parameters_have_their_meanings():
    def predict(**params):
        return ours.LGBMRegressor(**SMALL | params).fit(X, TARGETS["value"]).predict(X)

    assert_array_equal(predict(subsample=0.5), predict())
    assert not np.allclose(predict(subsample=0.5, subsample_freq=1), predict())
    assert not np.allclose(*(predict(colsample_bytree=0.4, random_state=seed) for seed in (1, 2)))

    def count_leaves(lgb):
        params = {"bagging_fraction": 0.3, "bagging_freq": 1, "min_child_weight": 40}
        model = lgb.LGBMRegressor(**SMALL | params | {"num_leaves": 99}).fit(X, TARGETS["value"])
        return model.feature_importances_.sum()

    actual, expected = run_with_both(count_leaves)
    assert actual == pytest.approx(expected, rel=0.2)


def test_aliases_and_defaults_are_those_of_lightgbm():
    aliases = _ConfigAliases._get_all_param_aliases()
    for name, alias_names in parameters._ALIASES.items():
        assert {name, *alias_names.split()} == set(aliases[name])
    for name in parameters.DEFAULTS.keys() - parameters._ALIASES.keys():
        assert aliases[name] == [name]
    assert ours.LGBMRegressor().get_params() == lightgbm.LGBMRegressor().get_params()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"boosting_type": "dart"}, "`boosting`='dart' is not supported"),
        ({"data_sample_strategy": "goss"}, "`data_sample_strategy`"),
        ({"linear_trees": "true"}, "`linear_tree`"),
        ({"objective": "mape"}, "`objective`='mape'"),
        ({"cat_smooth": 1}, "`cat_smooth`"),
        ({"max_bin": 512}, "`max_bin`"),
        ({"num_leaves": 1}, "`num_leaves`"),
        ({"interaction_constraints": "[1,2]"}, r"add \[0, 3, 4\]"),
        ({"objective": "binary"}, "labels must be 0 to 1"),
    ],
)
def test_unsupported_parameter_is_rejected_by_name(params, message):
    with pytest.raises(gf.InputError, match=message):
        ours.LGBMRegressor(**params).fit(FRAME, TARGETS["value"])


def test_parameters_without_effect_are_accepted_and_unknown_ones_warn():
    params = {"device": "gpu", "force_col_wise": True, "drop_rate": 0.3, "cat_smooth": 1}
    with pytest.warns(UserWarning, match="ignored: num_laeves$"):
        ours.train(params | {"num_laeves": 3}, ours.Dataset(X, TARGETS["value"]), 1)


def test_estimator_works_with_scikit_learn_and_pickle():
    estimator = ours.LGBMClassifier(**SMALL)
    assert clone(estimator).get_params() == estimator.get_params()
    search = GridSearchCV(estimator, {"min_data": [5, 500]}, cv=2, scoring="roc_auc")
    model = search.fit(FRAME, TARGETS["binary"]).best_estimator_
    assert model.min_data == 5
    model.fit(FRAME, TARGETS["binary"], eval_set=[(FRAME[:99], TARGETS["binary"][:99])])
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(FRAME), model.predict(FRAME))


def test_log_lines_match(capsys):
    def script(lgb):
        dataset = lgb.Dataset(X, TARGETS["value"])
        lgb.train(SMALL, dataset, valid_sets=dataset, callbacks=[lgb.log_evaluation(2)])
        return capsys.readouterr().out

    actual, expected = run_with_both(script)
    assert actual == expected != ""


def test_dataset_ignores_training_parameters():
    def train(**dataset_parameters):
        dataset = ours.Dataset(X, X[:, 0] + X[:, 1], params=dataset_parameters)
        return ours.train({"num_leaves": 4}, dataset, 2).predict(X)

    assert_array_equal(train(learning_rate=0.9, lambda_l2=100), train())
    assert (train(max_bin=3) != train()).any()


def test_training_set_inherits_categorical_features_from_its_reference():
    codes = np.arange(400.0)[:, None] % 8
    target = codes[:, 0] % 2
    dataset = ours.Dataset(codes, target, ours.Dataset(codes, target, categorical_feature=[0]))
    booster = ours.train({"num_leaves": 2, "learning_rate": 1}, dataset, 1)
    assert_allclose(booster.predict(codes), target, atol=1e-6)
