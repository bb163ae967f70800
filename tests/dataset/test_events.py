"""The `event` column of survival data, in the forms that users have."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from tests.tables import make_regression_data

X, Y = make_regression_data(200, 2)
DAYS = np.exp(Y)
IS_EVENT = np.random.default_rng(0).random(200) < 0.7


def predict_with_binary_events():
    return gf.train(X, DAYS, event=IS_EVENT, n_estimators=3).predict(X)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("labels", "event_value"),
    [
        (("yes", "No"), None),
        (("Dead", "Alive"), None),
        ((True, False), None),
        ((2, 1), 2),
        ((1, 2), "1"),
        (("décédé", "vivant"), "décédé"),
    ],
)
def test_event_labels_give_the_model_of_binary_events(labels, event_value, as_file, tmp_path):
    events = np.where(IS_EVENT, *labels)
    data = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "days": DAYS, "status": events})
    if as_file:
        data.write_csv(tmp_path / "data.csv")
        data = tmp_path / "data.csv"
    model = gf.train(data, "days", event="status", event_value=event_value, n_estimators=3)
    assert_array_equal(model.predict(data), predict_with_binary_events())
    model.save(tmp_path / "model.gbdt")
    assert gf.load(tmp_path / "model.gbdt").evaluate(data)["concordance"] > 0.7


@pytest.mark.parametrize(("labels", "event_value"), [((2, 1), None), (("a", "b"), "c")])
def test_ambiguous_event_labels_raise_input_error(labels, event_value):
    with pytest.raises(gf.InputError, match="`event_value`"):
        gf.train(X, DAYS, event=np.where(IS_EVENT, *labels), event_value=event_value)


def test_structured_target_holds_the_event_and_the_duration():
    y = np.rec.fromarrays([IS_EVENT, DAYS], names=["status", "days"])
    estimator = gf.GBDTSurvival(n_estimators=3).fit(X, y, valid=(X, y))
    assert_array_equal(estimator.predict(X), predict_with_binary_events())
    assert estimator.score(X, y) == estimator.score(X, DAYS, event=IS_EVENT)


@pytest.mark.parametrize("effort", ["low", "medium"])
def test_three_events_give_a_concordance_or_a_warning(effort, rng, recwarn):
    features, days = rng.normal(size=(3000, 2)), rng.exponential(size=3000)
    model = gf.train(features, days, event=np.arange(3000) < 3, effort=effort)
    has_warning = any("too few events" in str(warning.message) for warning in recwarn)
    assert has_warning == np.isnan(model.validation["metrics"]["concordance"])


def test_nullable_boolean_label_is_predicted_as_a_boolean():
    labels = pd.DataFrame({"a": Y > 0, "b": X[:, 0] > 0}, dtype="boolean")
    labels.iloc[0, 0] = pd.NA
    table = labels.assign(u=X[:, 0], v=X[:, 1])
    for data, target in ((X, labels), (table, ["a", "b"]), (pl.from_pandas(table), ["a", "b"])):
        predictions = gf.train(data, target, n_estimators=2).predict(data)
        assert {type(label) for label in predictions.ravel().tolist()} == {bool}
