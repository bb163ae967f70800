"""Validation of setting names and values."""

import numpy as np
import pytest

import gbdt_fast as gf
from tests.tables import make_regression_data

X, Y = make_regression_data(100)


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("num_leaves", "max_leaves"),
        ("eta", "learning_rate"),
        ("reg_lambda", "l2_regularization"),
        ("max_leafs", "max_leaves"),
        ("sample_weight", "weight"),
    ],
)
def test_unknown_setting_suggests_the_equivalent_name(name, suggestion):
    for entry_point in (
        lambda **settings: gf.train(X, Y, **settings),
        gf.GBDTRegressor,
        gf.GBDTRegressor().set_params,
    ):
        with pytest.raises(gf.InputError, match=f"did you mean `{suggestion}`"):
            entry_point(**{name: 1})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", 0),
        ("learning_rate", np.nan),
        ("max_leaves", 1),
        ("max_leaves", 3.5),
        ("max_depth", -1),
        ("n_estimators", "many"),
        ("n_estimators", True),
        ("subsample", 1.5),
        ("max_bins", 256),
        ("loss", "mse"),
        ("metric", []),
        ("quantile", [0.9, 0.1]),
        ("n_jobs", 0),
        ("monotone_constraints", {0: 2}),
        ("class_weight", "auto"),
        ("encoding", "klingon"),
        ("intervals", "yes"),
    ],
)
def test_invalid_value_error_names_the_setting(name, value):
    with pytest.raises(gf.InputError, match=f"`{name}` must be"):
        gf.train(X, Y, **{name: value})


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"metric": "auc"}, "does not apply"),
        ({"loss": "huber", "quantile": 0.3}, "does not apply"),
        ({"loss": "huber", "threshold": 0.3}, "is for classification"),
        ({"loss": "huber", "exposure": np.ones(100)}, "needs a log link"),
        ({"quantile": [0.1, 0.9], "intervals": True}, "one output"),
    ],
)
def test_conflicting_settings_raise_input_error(settings, expected_message):
    with pytest.raises(gf.InputError, match=expected_message):
        gf.train(X, Y, **settings)


def test_numpy_scalars_and_arrays_are_accepted():
    model = gf.train(
        X, Y, n_estimators=np.int64(2), learning_rate=np.float32(0.5), drop=np.array([1])
    )
    assert (model.n_rounds, model.settings["learning_rate"], model.settings["drop"]) == (
        2,
        0.5,
        [1],
    )
