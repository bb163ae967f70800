"""Small versions of datasets on which the defaults have failed. The benchmarks have them all."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.automl import large_table, trials
from gbdt_fast.automl import training as automl_training
from gbdt_fast.dataset import memory_check
from gbdt_fast.dataset.task import infer_task
from gbdt_fast.feature_engineering import target_encoding
from tests.tables import make_regression_data


def to_categories(codes):
    return [f"category {code}" for code in codes]


def compute_test_and_validation_scores(
    table, n_training_rows, metric="rmse", transform=lambda rows: rows, **arguments
):
    """Train on the first rows after `transform`. Return the test score and the reported score."""
    table = pd.DataFrame(table)
    model = gf.train(transform(table[:n_training_rows]), "y", **arguments)
    test_score = model.evaluate(table[n_training_rows:], on_unknown="ignore")[metric]
    return test_score, model.validation["metrics"][metric]


def make_random_slopes_table(rng, n_rows, n_shops, main_effect=0.0):
    """Return a table in which each shop has its own slope in `x`."""
    shop = rng.integers(n_shops, size=n_rows)
    x = rng.uniform(-1.7, 1.7, n_rows)
    intercept, slope = rng.normal(size=(2, n_shops))[:, shop]
    y = main_effect * intercept + slope * x + rng.normal(0, 0.2, n_rows)
    return {"shop": to_categories(shop), "x": x, "y": y}


def make_noisy_binary_table(rng, n_rows, intercept=0.0):
    X, signal = make_regression_data(n_rows)
    table = pd.DataFrame(X).add_prefix("x")
    return table.assign(y=rng.logistic(size=n_rows) < signal + intercept)


@pytest.mark.parametrize("n_shops", [32, 33, 255, 256, 600])
def test_interaction_is_learned_at_any_cardinality(n_shops, rng):
    table = make_random_slopes_table(rng, 60 * n_shops + 3000, n_shops)
    test_rmse, _ = compute_test_and_validation_scores(table, 60 * n_shops)
    assert test_rmse < 0.27


@pytest.mark.parametrize("n_estimators", [30, "auto"])
def test_categories_that_determine_many_classes_are_learned(n_estimators, rng):
    product = rng.integers(120, size=2400)
    table = {"product": to_categories(product), "y": to_categories(product % 30)}
    assert gf.train(table, "y", n_estimators=n_estimators).evaluate(table)["accuracy"] > 0.99


@pytest.mark.parametrize("n_rows", [20_000, 20_001])
def test_accuracy_is_continuous_at_large_table_threshold(n_rows, rng, monkeypatch):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", 20_000)
    table = make_random_slopes_table(rng, 30_000, 100, main_effect=1.0)
    test_rmse, validation_rmse = compute_test_and_validation_scores(table, n_rows)
    assert test_rmse < 0.225
    assert validation_rmse == pytest.approx(test_rmse, rel=0.06)


@pytest.mark.parametrize("large_table_rows", [1000, 10_000])
def test_refit_includes_the_latest_rows(large_table_rows, rng, monkeypatch):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", large_table_rows)
    day = np.arange(5100) // 20
    table = {"day": day, "y": day / 10 + rng.normal(size=5100)}
    test_rmse, _ = compute_test_and_validation_scores(table, 5000, time="day")
    assert test_rmse < 1.3


@pytest.mark.parametrize(
    ("large_table_rows", "module", "limit_name", "limit"),
    [
        (1000, large_table, "MAX_CUMULATIVE_LEARNING_RATE", 1.0),
        (10_000, trials, "CUMULATIVE_LEARNING_RATE_BOUNDS", (1.0, 1.0)),
    ],
)
def test_reaching_round_limit_warns(large_table_rows, module, limit_name, limit, monkeypatch):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", large_table_rows)
    monkeypatch.setattr(module, limit_name, limit)
    with pytest.warns(gf.DataWarning, match="reached its round limit"):
        gf.train(*make_regression_data(3000))


def test_large_imbalanced_table_is_tuned_like_a_small_one(rng, monkeypatch):
    monkeypatch.setattr(automl_training, "LARGE_TABLE_ROWS", 20_000)
    table = make_noisy_binary_table(rng, 300_000, intercept=-7.5)
    test_auc, _ = compute_test_and_validation_scores(table, 50_000, "auc")
    assert test_auc > 0.75


def test_drifting_category_effects_are_tracked(rng):
    day = np.arange(11_000) // 100
    shop = rng.integers(60, size=11_000)
    random_walks = rng.normal(0, 0.15, (110, 60)).cumsum(axis=0)
    table = {
        "day": day,
        "shop": to_categories(shop),
        "y": random_walks[day, shop] + rng.normal(0, 0.5, 11_000),
    }
    test_rmse, _ = compute_test_and_validation_scores(table, 10_000, time="day")
    assert test_rmse < 0.75  # Each category's mean over all days gives 1.05.


def test_target_encoding_with_time_does_not_use_later_targets(rng):
    table = pd.DataFrame(make_random_slopes_table(rng, 6400, 100, main_effect=1.0))
    dataset = gf.prepare(table.assign(day=np.arange(6400)), "y", time="day")
    task = infer_task(dataset, dataset.settings)
    grouping = target_encoding.group_rows(dataset.schema, (0,), dataset.category_codes)
    original_gradients = target_encoding.compute_target_gradients(
        task, task.encode_metadata(dataset.metadata)
    )
    flipped_gradients = original_gradients._replace(
        gradients=original_gradients.gradients * np.repeat([1, -1], [6200, 200])
    )
    original = target_encoding.fit_target_encoding(0, grouping, original_gradients)
    flipped = target_encoding.fit_target_encoding(0, grouping, flipped_gradients)
    # The latest targets affect earlier rows only through the smoothing strength.
    assert np.corrcoef(original.training_values, flipped.training_values)[0, 1] > 0.99
    assert (original.training_values[:200] == 0).all()
    assert (original.derived.table != flipped.derived.table).any()


@pytest.mark.parametrize("settings", [{}, {"n_estimators": 300, "early_stopping_rounds": 10}])
def test_duplicate_rows_do_not_inflate_validation_score(settings, rng):
    table = make_noisy_binary_table(rng, 12_000)
    baseline_loss, _ = compute_test_and_validation_scores(table, 2000, "log_loss", **settings)
    test_loss, validation_loss = compute_test_and_validation_scores(
        table, 2000, "log_loss", lambda rows: pd.concat([rows, rows]), **settings
    )
    assert test_loss < 1.04 * baseline_loss
    assert validation_loss == pytest.approx(test_loss, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*order_id:gbdt_fast.DataWarning")
def test_duplicate_rows_with_distinct_ids_are_detected(rng):
    def duplicate_with_new_ids(rows):
        return pd.concat([rows] * 3).assign(order_id=rng.permutation(50_000)[:1500])

    table = make_noisy_binary_table(rng, 6000)
    table = table.assign(order_id=rng.integers(50_000, size=6000))
    test_loss, validation_loss = compute_test_and_validation_scores(
        table, 500, "log_loss", duplicate_with_new_ids
    )
    assert test_loss < 0.68
    assert validation_loss == pytest.approx(test_loss, abs=0.06)


def test_training_without_a_possible_holdout_warns():
    with pytest.warns(gf.DataWarning, match="no rows could be held out"):
        gf.train(*make_regression_data(100), time=np.zeros(100))


def test_duplicate_rows_share_a_fold_in_dense_and_sparse_input():
    X, y = make_regression_data(500)
    X = np.tile(np.maximum(X, -0.5) + 0.5, (3, 1))
    y = np.tile(y, 3)
    for data in (X, scipy.sparse.csr_array(X)):
        result = gf.cross_validate(data, y, n_estimators=1)
        assert "duplicates grouped" in result.split
        assert (np.ptp(result.folds.reshape(3, -1), axis=0) == 0).mean() > 0.98


@pytest.mark.filterwarnings("ignore:.*customer:gbdt_fast.DataWarning")
def test_id_column_does_not_leak_with_oversampled_class(rng):
    def oversample_positives(rows):
        return pd.concat([rows, *[rows[rows.y]] * 5])

    table = make_noisy_binary_table(rng, 13_000, intercept=-2.5)
    table = table.assign(customer=to_categories(range(13_000)))
    auc_without_ids, _ = compute_test_and_validation_scores(
        table, 3000, "auc", oversample_positives, drop=["customer"]
    )
    test_auc, validation_auc = compute_test_and_validation_scores(
        table, 3000, "auc", oversample_positives
    )
    assert test_auc == pytest.approx(auc_without_ids, abs=0.01)
    assert validation_auc == pytest.approx(test_auc, abs=0.05)


@pytest.mark.parametrize("to_category", ["t{}".format, int])
def test_unseen_category_differs_from_missing_in_high_cardinality_column(
    to_category, rng, tmp_path
):
    has_ticket = rng.random(6000) < 0.4
    tickets = [
        to_category(code) if is_present else None
        for code, is_present in zip(rng.integers(3000, size=6000), has_ticket, strict=True)
    ]
    table = pd.DataFrame({"ticket": pd.Series(tickets, dtype=object), "y": has_ticket})
    test_table = table[3000:]
    model = gf.train(table[:3000], "y", categorical_features=["ticket"])
    assert_array_equal(model.predict(test_table), test_table.y)
    assert model.predict({"ticket": to_category(77777)}).tolist() == [True]

    model.to_onnx(tmp_path / "model.onnx")
    if to_category is int:
        onnx_input = test_table.ticket.to_numpy(float, na_value=np.nan)
    else:
        onnx_input = test_table.ticket.fillna("").to_numpy()
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    assert_array_equal(session.run(["prediction"], {"ticket": onnx_input})[0], test_table.y)


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize("n_redundant_columns", [0, 6])
def test_rows_that_repeat_by_chance_are_not_duplicates(noise, n_redundant_columns, rng):
    key = rng.integers(125, size=4000)
    redundant_columns = rng.random((n_redundant_columns, 125))[:, key]
    X = np.column_stack([key // 25, key // 5 % 5, key % 5, *redundant_columns])
    model = gf.train(X, rng.normal(size=125)[key] + noise * rng.normal(size=4000))
    assert "duplicates" not in model.validation["split"]
    assert model.validation["metrics"]["rmse"] < noise + 0.1


def test_noise_free_lookup_table_has_no_duplicates(rng):
    X = rng.integers(35, size=(4000, 2))
    model = gf.train(X, rng.normal(size=(35, 35))[*X.T], n_estimators=5, early_stopping_rounds=5)
    assert "duplicates" not in model.validation["split"]


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_predictions_are_invariant_to_target_scale(loss, rng):
    X, signal = make_regression_data(2000)
    y = rng.poisson(np.exp(signal / 2)) * 1.0
    expected, rescaled = (
        gf.train(X, y * scale, loss=loss).predict(X) / scale for scale in (1, 1e-4)
    )
    assert_allclose(rescaled, expected, rtol=0.1)
    single_booster_predictions = gf.train(X, y * 1e-4, loss=loss, n_estimators=50).predict(X) / 1e-4
    assert np.corrcoef(single_booster_predictions, expected)[0, 1] > 0.9
    assert single_booster_predictions.std() > 0.6 * expected.std()


def test_output_count_beyond_memory_limit_raises(monkeypatch):
    monkeypatch.setattr(memory_check, "get_memory_limit", lambda: 1 << 30)
    with pytest.raises(gf.InputError, match=r"1,000 outputs needs about 2\.2 GiB"):
        gf.train(make_regression_data(100_000)[0], np.arange(100_000) % 1000, task="classification")


def test_constant_target_with_high_cardinality_column_survives_save_and_load(tmp_path):
    table = {"shop": to_categories(np.arange(4000) % 40), "y": np.full(4000, 7.0)}
    gf.train(table, "y").save(tmp_path / "model.gbdt")
    assert_array_equal(gf.load(tmp_path / "model.gbdt").predict(table), 7.0)
