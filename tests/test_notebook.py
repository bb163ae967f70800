"""Interactive use: progress, metrics, named validation sets, fold models, thresholds, time gaps."""

import datetime
import io
import sys

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from sklearn import metrics

import gbdt_fast as gf
from gbdt_fast import progress
from tests.tables import get_model_bytes, make_customers, make_regression_data

TABLE = make_customers().drop("spend", "joined")
X, Y = make_regression_data(900)


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


class FakeNotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream_name", "stream_type", "is_long", "verbose", "is_shown"),
    [
        ("stderr", FakeTerminal, True, None, True),
        ("stdout", FakeNotebookStream, True, None, True),
        ("stderr", FakeTerminal, False, None, False),
        ("stderr", io.StringIO, True, None, False),
        ("stderr", FakeTerminal, True, -1, False),
        ("stderr", io.StringIO, False, True, True),
    ],
)
def test_progress_is_shown_if_verbose_or_for_a_long_interactive_fit(
    stream_name, stream_type, is_long, verbose, is_shown, monkeypatch, tmp_path
):
    table = TABLE.rename({"age": "\x1b[2J"})
    expected_bytes = get_model_bytes(gf.train(table, "status", n_estimators=3), tmp_path)
    monkeypatch.setattr(sys, stream_name, stream := stream_type())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0 if is_long else np.inf)
    assert (
        get_model_bytes(gf.train(table, "status", n_estimators=3, verbose=verbose), tmp_path)
        == expected_bytes
    )
    text = stream.getvalue()
    assert (
        bool(text) == is_shown == ("category: 'plan', 'town'" in text) == ("round 1 of 3" in text)
    )
    assert "\x1b" not in text
    assert text.endswith(" \r") == (is_shown and stream_type is not io.StringIO)


@pytest.mark.parametrize("n_columns", [10, 40, 200])
@pytest.mark.parametrize(("encoding", "bar_character"), [("utf-8", "\u2501"), ("ascii", "-")])
def test_progress_bar_fits_the_terminal_width_and_encoding(
    n_columns, encoding, bar_character, monkeypatch
):
    monkeypatch.setenv("COLUMNS", str(n_columns))
    monkeypatch.setattr(FakeTerminal, "encoding", encoding)
    stream = FakeTerminal()
    progress.ProgressDisplay(stream)(gf.Progress("Training", 1, 2, {"[red]\x1b": 0.5}))
    line = stream.getvalue().strip("\r")
    assert 0 < len(line) < n_columns
    if n_columns >= 40:
        expected = f"Training [{bar_character * 8:16}] round 1 of 2  [red]\\x1b 0.5"
        assert line == expected[: n_columns - 1].rstrip()


@pytest.mark.parametrize("error", [BrokenPipeError(), ValueError("I/O operation on closed file")])
def test_training_completes_after_the_terminal_is_closed(error, monkeypatch):
    class ClosedTerminal(FakeTerminal):
        def write(self, _):
            raise error

    monkeypatch.setattr(sys, "stderr", ClosedTerminal())
    assert gf.train(X, Y, n_estimators=3, verbose=True).n_rounds == 3


@pytest.mark.parametrize("class_boundaries", [[0.5], [-0.5, 0.5]])
def test_classification_metrics_match_scikit_learn(class_boundaries, rng):
    y, weight = np.digitize(Y, class_boundaries), rng.uniform(0.1, 2, len(Y))
    model = gf.train(X, y, task="classification", n_estimators=5)
    actual, probabilities, labels = (
        model.evaluate(X, y, weight=weight),
        model.predict_proba(X),
        model.predict(X),
    )
    weight_arguments, average = (
        {"sample_weight": weight},
        "macro" if len(class_boundaries) > 1 else "binary",
    )
    squared_errors = np.square(probabilities - np.eye(len(class_boundaries) + 1)[y]).sum(axis=1) / (
        3 - len(class_boundaries)
    )
    assert actual["f1"] == pytest.approx(
        metrics.f1_score(y, labels, average=average, **weight_arguments)
    )
    assert actual["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(y, labels, **weight_arguments)
    )
    assert actual["brier"] == pytest.approx(np.average(squared_errors, weights=weight))
    assert actual["gini"] == pytest.approx(2 * actual["auc"] - 1)
    ks_statistics = [
        scipy.stats.ks_2samp(p[y == k], p[y != k], method="asymp")[0]
        for k, p in enumerate(probabilities.T)
    ]
    assert model.evaluate(X, y)["ks"] == pytest.approx(np.mean(ks_statistics))


def test_mape_and_rmsle_are_reported_only_where_defined():
    model = gf.train(X, y := np.exp(Y), loss="gamma", n_estimators=5)
    actual, predicted = model.evaluate(X, y), model.predict(X)
    assert actual["mape"] == pytest.approx(metrics.mean_absolute_percentage_error(y, predicted))
    assert actual["rmsle"] == pytest.approx(metrics.root_mean_squared_log_error(y, predicted))
    reported = gf.train(X, Y, n_estimators=1).evaluate(X, Y.round(1))
    assert list(reported) == ["rmse", "mae", "r2", "wape", "gini"]
    with pytest.raises(gf.InputError, match="valid_rmsle is undefined.*range"):
        gf.train(X, Y, metric="rmsle", valid=(X, Y), n_estimators=1)


@pytest.mark.parametrize(
    "settings",
    [{"n_estimators": 50, "early_stopping_rounds": 3}, {"learning_rate": 0.3, "max_leaves": 4}],
)
def test_history_records_training_rows_and_named_validation_sets(settings):
    rows_by_set = {"train": slice(500), "recent": slice(500, 700), "older": slice(700, None)}
    training_set, *validation_sets = ((X[rows], Y[rows]) for rows in rows_by_set.values())
    model = gf.train(
        *training_set,
        valid={"recent": validation_sets[0], "older": validation_sets[1]},
        metric="mae",
        **settings,
    )
    single_set_model = gf.train(*training_set, valid=validation_sets[0], metric="mae", **settings)
    assert np.array_equal(model.predict(X), single_set_model.predict(X))
    for name, rows in rows_by_set.items():
        score = model.evaluate(X[rows], Y[rows])["mae"]
        assert model.history[f"{name}_mae"][model.n_rounds - 1] == pytest.approx(score)
    assert model.validation["sets"]["older"]["mae"] == pytest.approx(score)


@pytest.mark.parametrize(
    ("valid", "expected_message"),
    [
        ({"train": (X, Y)}, "cannot be named 'train'"),
        ([(X, Y), (X, Y)], "name several sets"),
        ({"a": (X, Y), "b": (X[:, :2], Y)}, "validation data 'b'"),
    ],
)
def test_invalid_validation_sets_raise_input_error(valid, expected_message):
    with pytest.raises(gf.InputError, match=expected_message):
        gf.train(X, Y, valid=valid, n_estimators=1)


def test_cross_validation_predicts_out_of_fold_and_averages_fold_models():
    result = gf.cross_validate(TABLE, "status", folds=3, n_estimators=9, positive_class="Churned")
    fold_probabilities = [model.predict_proba(TABLE) for model in result.models]
    assert_allclose(
        np.array(fold_probabilities)[result.folds, np.arange(len(TABLE))], result.probabilities
    )
    assert_allclose(result.predict_proba(TABLE), mean := np.mean(fold_probabilities, axis=0))
    assert np.array_equal(result.predict(TABLE, threshold=0.2) == "Churned", mean[:, 0] > 0.2)
    regression_result = gf.cross_validate(X, Y, folds=2, n_estimators=3)
    assert_allclose(
        regression_result.predict(X),
        sum(model.predict(X) for model in regression_result.models) / 2,
    )


def test_prediction_threshold_matches_training_threshold():
    default_model, high_threshold_model = (
        gf.train(TABLE, "status", n_estimators=9, threshold=threshold) for threshold in (None, 0.8)
    )
    assert np.array_equal(
        default_model.predict(TABLE, threshold=0.8), high_threshold_model.predict(TABLE)
    )
    assert (
        default_model.evaluate(TABLE, threshold=0.8)
        == high_threshold_model.evaluate(TABLE)
        != default_model.evaluate(TABLE)
    )
    with pytest.raises(gf.InputError, match="two classes"):
        gf.train(X, Y, n_estimators=1).predict(X, threshold=0.8)


@pytest.mark.parametrize("gap", [5, "10d", datetime.timedelta(days=10)])
def test_gap_separates_training_rows_from_test_rows(gap):
    days = np.datetime64("2024-01-01") + np.arange(900) // 3 * 2  # Three rows every other day.
    result = gf.cross_validate(X, Y, time=days, gap=gap, folds=2, n_estimators=1)
    assert [model.predictor.training_summary.row_count for model in result.models] == [
        300 - 15,
        600 - 15,
    ]
    model = gf.train(X, Y, time=days, gap=gap, n_estimators=1, early_stopping_rounds=1)
    assert model.forest.nodes["count"][0] == 810 - 15
    assert "gap" in model.validation["split"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"gap": 1}, "needs `time`"),
        ({"gap": "1d", "time": np.arange(900)}, "has no dates"),
        ({"gap": 900, "time": np.arange(900)}, "leaves no earlier rows"),
        ({"gap": 1, "time": np.arange(900), "folds": np.arange(900) % 2}, "used as given"),
    ],
)
def test_infeasible_gap_raises_input_error(arguments, expected_message):
    with pytest.raises(gf.InputError, match=expected_message):
        gf.cross_validate(X, Y, n_estimators=1, **arguments)
