"""The Cox and accelerated failure time (AFT) losses, survival curves and concordance."""

import numpy as np
import polars as pl
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.objectives import survival
from gbdt_fast.objectives.metadata import Metadata


def make_patients(n_rows, seed=0):
    """Return a table of right-censored exponential durations, and each row's true hazard."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n_rows))
    hazards = np.exp(x + (z > 0) - 3)
    event_times = rng.exponential(1 / hazards)
    censoring_times = rng.exponential(25, n_rows)
    days = np.ceil(10 * np.minimum(event_times, censoring_times)) / 10
    table = pl.DataFrame({"x": x, "z": z, "days": days, "died": event_times < censoring_times})
    return table, hazards


def extract_metadata(patients):
    events = patients["died"].to_numpy().astype(float)
    return Metadata(len(patients), patients["days"].to_numpy(), auxiliary_columns={"event": events})


def make_metadata_with_ties(rng, n_rows=40):
    times = rng.integers(1, 12, n_rows).astype(float)
    events = (rng.random(n_rows) < 0.6).astype(float)
    weights = rng.uniform(0.5, 2, n_rows)
    return Metadata(n_rows, times, weights, auxiliary_columns={"event": events})


@pytest.mark.parametrize("loss", [survival.CoxLoss(), survival.AcceleratedFailureTimeLoss()])
def test_derivatives_match_finite_differences(loss, rng):
    metadata = make_metadata_with_ties(rng)
    raw_scores = rng.normal(size=(1, 40))
    gradients, hessians = np.empty((2, 1, 40))
    loss.compute_gradients(metadata, raw_scores, gradients, hessians, n_threads=2)
    for row, step in enumerate(np.eye(40) * 1e-4):
        above, center, below = (
            metadata.weight.sum() * loss.compute_mean_loss(metadata, raw_scores + sign * step, 1)
            for sign in (1, 0, -1)
        )
        assert gradients[0, row] == pytest.approx((above - below) / 2e-4, abs=1e-6)
        assert hessians[0, row] == pytest.approx((above - 2 * center + below) / 1e-8, abs=1e-4)


def test_cox_loss_matches_breslow_partial_likelihood(rng):
    metadata = make_metadata_with_ties(rng)
    raw_scores = rng.normal(size=40)
    event_weights = metadata.weight * metadata.auxiliary_columns["event"]
    is_at_risk = metadata.target >= metadata.target[:, None]

    def compute_reference_loss(scores):
        return event_weights @ (np.log(is_at_risk @ (metadata.weight * np.exp(scores))) - scores)

    expected = compute_reference_loss(raw_scores) - compute_reference_loss(np.zeros(40))
    mean_loss = survival.CoxLoss().compute_mean_loss(metadata, raw_scores[None], 1)
    assert mean_loss * metadata.weight.sum() == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_survival_curves_are_calibrated_with_heavily_tied_times(loss, rng):
    X = rng.normal(size=(4000, 1))
    months = rng.geometric(0.5, 4000)
    model = gf.train(X, months, event=1, loss=loss, n_estimators=5)
    mean_curve = model.predict_survival(X, [1, 2, 3]).mean(axis=0)
    assert_allclose(mean_curve, [0.5, 0.25, 0.125], atol=0.03)


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_continued_training_on_short_follow_up_preserves_survival_curves(loss):
    training_table, _ = make_patients(2000)
    new_table, _ = make_patients(1000, seed=1)
    initial_model = gf.train(training_table, "days", event="died", loss=loss, n_estimators=30)
    censored_at_day_3 = new_table.with_columns(
        pl.col("days").clip(0, 3), pl.col("died") & (pl.col("days") < 3)
    )
    continued_model = gf.train(censored_at_day_3, init_model=initial_model, n_estimators=3)
    expected, actual = (
        model.predict_survival(new_table, [3, 30]).mean(axis=0)
        for model in (initial_model, continued_model)
    )
    assert_allclose(actual, expected, atol=0.04)


def test_concordance_matches_brute_force_pair_count(rng):
    metadata = make_metadata_with_ties(rng, 200)
    risks = rng.integers(9, size=200).astype(float)
    times = metadata.target[:, None]
    is_event = metadata.auxiliary_columns["event"] == 1
    other_survives = (times < times.T) | ((times == times.T) & ~is_event)
    pair_weights = np.outer(metadata.weight * is_event, metadata.weight) * other_survives
    pair_scores = (risks[:, None] > risks) + (risks[:, None] == risks) / 2
    expected = (pair_weights * pair_scores).sum() / pair_weights.sum()
    assert survival.compute_concordance(metadata, risks) == pytest.approx(expected)


def test_cox_converges_to_maximum_likelihood_on_binary_feature():
    table = make_patients(500)[0].select("days", "died", z=pl.col("z") > 0)
    model = gf.train(table, "days", event="died", n_estimators=60, learning_rate=0.5)
    metadata = extract_metadata(table)
    z = table["z"].to_numpy()[None]
    expected_coefficient = scipy.optimize.minimize_scalar(
        lambda coefficient: survival.CoxLoss().compute_mean_loss(metadata, coefficient * z, 1)
    ).x
    false_score, true_score = model.predict_raw({"z": [False, True]})
    assert true_score - false_score == pytest.approx(expected_coefficient, abs=1e-4)


@pytest.fixture(scope="module", params=["cox", "aft"])
def automl_model(request, tmp_path_factory):
    """Return a model trained with the default settings, after saving and loading it."""
    path = tmp_path_factory.mktemp("survival") / "model.gbdt"
    gf.train(make_patients(4000)[0], "days", event="died", loss=request.param).save(path)
    return gf.load(path)


def test_automl_model_ranks_risks_and_is_calibrated(automl_model):
    table, hazards = make_patients(3000, seed=1)
    concordance = automl_model.evaluate(table)["concordance"]
    assert concordance > survival.compute_concordance(extract_metadata(table), hazards) - 0.01
    validation_concordance = automl_model.validation["metrics"]["concordance"]
    assert validation_concordance == pytest.approx(concordance, abs=0.025)
    times = [0, 3, 10, 30]
    curves = automl_model.predict_survival(table, times)
    assert np.abs(curves - np.exp(-np.outer(hazards, times))).mean() < 0.035
    assert (np.diff(curves) <= 0).all()
    assert_array_equal(automl_model.predict_survival(table.row(0, named=True), 10), curves[:1, 2:3])


def test_shap_values_sum_to_log_prediction(automl_model):
    table = make_patients(3000, seed=1)[0][:20]
    shap_values, base_value = automl_model.shap_values(table)
    assert_allclose(np.exp(shap_values.sum(axis=1) + base_value), automl_model.predict(table))


def test_onnx_export_matches_predict(automl_model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    table, _ = make_patients(3000, seed=1)
    automl_model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {name: table[name].to_numpy() for name in ("x", "z")}
    assert_allclose(session.run(["prediction"], inputs)[0], automl_model.predict(table))


def test_estimator_respects_monotone_constraint_and_predicts_curves():
    table, _ = make_patients(1500)
    X, days, died = table.select("x", "z"), table["days"], table["died"]
    estimator = gf.GBDTSurvival(n_estimators=30, monotone_constraints={"x": 1})
    estimator.fit(X, days, event=died)
    risks = estimator.predict({"x": np.linspace(-3, 3, 50), "z": np.zeros(50)})
    assert (np.diff(risks) >= 0).all()
    assert estimator.score(X, days, event=died) > 0.75
    assert estimator.predict_survival(X, [1, 2]).shape == (1500, 2)


def test_cross_validation_stratifies_by_event():
    table, _ = make_patients(1500)
    result = gf.cross_validate(table, "days", event="died", n_estimators=20)
    assert result.scores["concordance"] > 0.72
    assert np.ptp(np.bincount(result.folds, table["died"])) <= 1


def test_cli_predict_writes_survival_columns(run_cli):
    make_patients(500)[0].write_csv("p.csv")
    run_cli("train", "p.csv", "--target", "days", "--event", "died", "--n-estimators", 5, "-o", "m")
    lines = run_cli("predict", "m", "p.csv", "--times", "5,30").splitlines()
    assert lines[0] == "prediction,survival_5,survival_30"
    assert "concordance" in run_cli("evaluate", "m", "p.csv")


@pytest.mark.parametrize(
    ("days", "arguments", "pattern"),
    [
        ([1, -2, 3], {"event": [1, 0, 1]}, "negative in 1 row, first row 2"),
        ([1, 0, 3], {"event": [1, 0, 1], "loss": "aft"}, "not positive"),
        ([1, 2, 3], {"event": [1, 2, 1]}, "`event` must be 0 or 1, but has the values '1', '2'"),
        ([1, 2, 3], {"event": [0, 0, 0]}, "every row has `event`=0"),
        (np.array([1, 2, 3], "m8[D]"), {"event": 1}, "convert them to numbers in a unit"),
        ([1, 2, 3], {"loss": "cox"}, "survival needs `event`"),
        ([1, 2, 3], {"event": [1, 0, 1], "loss": "poisson"}, "`event` needs the loss cox or aft"),
    ],
)
def test_invalid_survival_input_raises_input_error(days, arguments, pattern):
    with pytest.raises(gf.InputError, match=pattern):
        gf.train(np.eye(3), days, **arguments)


def test_aft_is_calibrated_under_heavy_censoring(rng):
    X = rng.normal(size=(10_000, 1))
    hazards = np.exp(1.5 * X[:, 0]) * 0.005
    years = rng.exponential(1 / hazards)
    model = gf.train(X, np.minimum(years, 1), event=years < 1, loss="aft")
    risks = 1 - model.predict_survival(X, [0.999])[:, 0]
    is_high_risk = X[:, 0] > 1.5
    expected_risk = 1 - np.exp(-hazards[is_high_risk]).mean()
    assert risks[is_high_risk].mean() == pytest.approx(expected_risk, rel=0.25)
    assert risks[X[:, 0] < 0].mean() < 0.005


def test_fully_censored_validation_set_raises_input_error():
    table = make_patients(400)[0].with_columns(order=pl.int_range(400))
    table = table.with_columns(died=pl.col("died") & (pl.col("order") < 300))
    with pytest.raises(gf.InputError, match="in the validation data, every row has `event`=0"):
        gf.train(table[:300], "days", event="died", valid=table[300:], drop=["order"])
    with pytest.raises(gf.InputError, match="every row in the holdout of the latest"):
        gf.train(table, "days", event="died", time="order")
