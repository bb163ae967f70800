"""Import of LightGBM and XGBoost models."""

import json
import re

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xgboost
from numpy.testing import assert_allclose

import gbdt_fast as gf
from tests.tables import make_regression_data

X, Y = make_regression_data(3000, missing=0.1)
X[::7, 1] = 0
X[:, 2] = np.floor(np.abs(X[:, 2]) * 150)
Y += np.nan_to_num(X[:, 2]) % 3
TARGETS = {
    "binary": Y > 1,
    "two_class": (Y > 1) * 1,
    "multiclass": np.digitize(Y, [0, 2]),
    "positive": np.exp(Y / 3),
    "real": Y,
}


def make_edge_case_rows(model, rng):
    """Return the training rows, and then rows of boundary, zero, missing and unseen values."""
    rows = np.tile(X, (2, 1))
    for feature in range(X.shape[1]):
        thresholds = model.forest.thresholds[model.forest.threshold_features == feature]
        thresholds = thresholds[np.abs(thresholds) < 1e30]
        edge_values = np.concatenate(
            [
                thresholds,
                np.nextafter(thresholds, np.inf),
                thresholds.astype(np.float32),
                [0, -1, -0.5, 1e-36, np.nan, 9999] * 9,
            ]
        )
        rows[len(X) :, feature] = rng.choice(edge_values, len(X))
    return rows


def compute_predictions(model, rows):
    if model.classes is None:
        return model.predict(rows)
    return model.predict_proba(rows)


def expand_binary_probabilities(predictions, model):
    """Convert a binary classifier's positive-class probabilities to one column per class."""
    is_one_column = model.classes is not None and predictions.ndim == 1
    return np.column_stack([1 - predictions, predictions]) if is_one_column else predictions


def save_to_path(booster, path):
    booster.save_model(path)
    return path


@pytest.mark.parametrize(
    ("target_name", "parameters"),
    [
        ("real", {"max_bin": 2000, "num_leaves": 300, "min_data_in_leaf": 2}),
        ("real", {"zero_as_missing": True}),
        ("real", {"use_missing": False}),
        ("real", {"boosting": "dart"}),
        ("real", {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1}),
        ("real", {"min_gain_to_split": 1e9}),
        *(("real", {"objective": name}) for name in ("l1", "huber", "fair", "quantile")),
        *(("positive", {"objective": name}) for name in ("poisson", "gamma", "tweedie", "mape")),
        ("binary", {"objective": "binary", "sigmoid": 0.7}),
        ("binary", {"objective": "cross_entropy"}),
        ("two_class", {"objective": "multiclass", "num_class": 2}),
        ("multiclass", {"objective": "multiclass", "num_class": 3}),
        ("multiclass", {"objective": "lambdarank"}),
    ],
    ids=str,
)
def test_lightgbm_predictions_and_shap_values_match(target_name, parameters, tmp_path, rng):
    data = lightgbm.Dataset(X, TARGETS[target_name], group=[30] * 100, categorical_feature=[2])
    booster = lightgbm.train(
        {"verbose": -1, "min_data_per_group": 5, "cat_smooth": 1} | parameters, data, 8
    )
    gf.import_model(save_to_path(booster, tmp_path / "model.txt")).save(tmp_path / "model.gbdt")
    model = gf.load(tmp_path / "model.gbdt")
    rows = make_edge_case_rows(model, rng)
    assert_allclose(
        compute_predictions(model, rows),
        expand_binary_probabilities(booster.predict(rows), model),
        atol=1e-9,
    )
    assert_allclose(
        compute_predictions(model, rows[-9:]),
        expand_binary_probabilities(booster.predict(rows[-9:]), model),
        atol=1e-9,
    )
    if target_name != "two_class" and not {"sigmoid", "bagging_freq"} & set(parameters):
        shap_values, base_values = model.shap_values(X[:200])
        # LightGBM's layout is, for each output, the features and then the base value.
        contributions = np.concatenate([shap_values, base_values[:, None]], axis=1)
        contributions = contributions.reshape(200, 6, -1).transpose(0, 2, 1).reshape(200, -1)
        assert_allclose(contributions, booster.predict(X[:200], pred_contrib=True), atol=1e-9)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize(
    ("target_name", "parameters"),
    [
        ("real", {"max_bin": 2000, "max_depth": 11}),
        ("real", {"tree_method": "exact", "gamma": 3}),
        ("real", {"booster": "dart", "rate_drop": 0.5}),
        ("real", {"objective": "reg:quantileerror", "quantile_alpha": 0.8}),
        *(("real", {"objective": name}) for name in ("reg:absoluteerror", "reg:pseudohubererror")),
        *(
            ("positive", {"objective": name})
            for name in ("count:poisson", "reg:gamma", "reg:tweedie")
        ),
        *(
            ("binary", {"objective": name})
            for name in ("binary:logistic", "binary:logitraw", "rank:ndcg")
        ),
        ("two_class", {"objective": "multi:softprob", "num_class": 2}),
        (
            "multiclass",
            {
                "objective": "multi:softprob",
                "num_class": 3,
                "num_parallel_tree": 2,
                "subsample": 0.7,
            },
        ),
    ],
    ids=str,
)
def test_xgboost_predictions_match(target_name, parameters, suffix, tmp_path, rng):
    matrix_options = {
        "feature_types": list("qqqqq" if "gamma" in parameters else "qqcqq"),
        "enable_categorical": True,
    }
    booster = xgboost.train(
        parameters, xgboost.DMatrix(X, TARGETS[target_name], group=[30] * 100, **matrix_options), 6
    )
    model = gf.import_model(save_to_path(booster, tmp_path / f"model.{suffix}"))
    rows = make_edge_case_rows(model, rng)
    assert_allclose(
        compute_predictions(model, rows),
        expand_binary_probabilities(
            booster.predict(xgboost.DMatrix(rows, **matrix_options)), model
        ),
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("estimator", "file_name"),
    [
        (lightgbm.LGBMRegressor(verbose=-1), "model.txt"),
        (xgboost.XGBRegressor(enable_categorical=True), "model.ubj"),
    ],
)
def test_column_names_and_categories_are_imported(estimator, file_name, tmp_path, rng):
    table = pd.DataFrame(
        {
            "unit price": X[:, 0],
            "town": rng.choice(list("badcfe"), 3000),
            "floor": rng.choice([30, 10, 20], 3000),
        }
    )
    categorical_table = table.astype({"town": "category", "floor": "category"})
    estimator.fit(categorical_table, Y + (table.town == "c") + (table.floor == 20))
    model = gf.import_model(
        save_to_path(getattr(estimator, "booster_", estimator), tmp_path / file_name)
    )
    assert_allclose(
        model.predict(table[table.columns[::-1]]), estimator.predict(categorical_table), atol=1e-5
    )


def test_xgboost_estimator_is_truncated_at_best_iteration(tmp_path):
    estimator = xgboost.XGBRegressor(early_stopping_rounds=5, learning_rate=0.9)
    estimator.fit(X[:500], Y[:500], eval_set=[(X[500:], Y[500:])], verbose=False)
    model = gf.import_model(save_to_path(estimator, tmp_path / "model.json"))
    assert_allclose(model.predict(X), estimator.predict(X), atol=1e-5)
    with pytest.raises(gf.InputError, match="absent entries"):
        model.predict(scipy.sparse.csr_array(X))


def test_imported_model_supports_continued_training(tmp_path):
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, Y), 5)
    model = gf.import_model(save_to_path(booster, tmp_path / "model.txt"))
    continued_model = gf.train(X, Y, init_model=model, n_estimators=20)
    assert continued_model.evaluate(X, Y)["rmse"] < 0.8 * model.evaluate(X, Y)["rmse"]


@pytest.mark.parametrize(
    "estimator",
    [
        lightgbm.LGBMClassifier(verbose=-1, n_estimators=5),
        lightgbm.LGBMClassifier(verbose=-1, n_estimators=5, objective="cross_entropy"),
        xgboost.XGBClassifier(n_estimators=5, missing=0),
    ],
)
def test_classifier_object_keeps_class_labels(estimator):
    is_xgboost = isinstance(estimator, xgboost.XGBModel)
    estimator.fit(X, TARGETS["two_class"] if is_xgboost else np.where(Y > 1, "yes", "no"))
    model = gf.import_model(estimator)
    assert model.predict(X).tolist() == estimator.predict(X).tolist()
    assert_allclose(model.predict_proba(X), estimator.predict_proba(X), atol=1e-5)


def test_booster_objects_with_fractional_targets_match(tmp_path):
    fractions = 1 / (1 + np.exp(-Y))
    booster = lightgbm.train(
        {"verbose": -1, "objective": "xentropy"}, lightgbm.Dataset(X, fractions), 5
    )
    assert_allclose(gf.import_model(booster).predict(X), booster.predict(X), atol=1e-9)
    booster = xgboost.train({"objective": "reg:logistic"}, xgboost.DMatrix(X, fractions), 5)
    gf.import_model(booster).save(tmp_path / "model.gbdt")
    assert_allclose(
        gf.load(tmp_path / "model.gbdt").predict(X), booster.inplace_predict(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [(xgboost.XGBRegressor(), "not fitted"), (X, "cannot import an object of type ndarray")],
)
def test_unfitted_estimator_or_other_object_is_rejected(source, message):
    with pytest.raises(gf.InputError, match=message):
        gf.import_model(source)


def test_xgboost_missing_sentinel_is_imported(run_cli, tmp_path):
    rows = np.nan_to_num(X, nan=-999)
    estimator = xgboost.XGBRegressor(n_estimators=8, missing=-999).fit(rows, Y)
    run_cli(
        "import",
        save_to_path(estimator, tmp_path / "model.json"),
        "--missing=-999",
        "-o",
        "model.gbdt",
    )
    for model in (gf.import_model(estimator), gf.load("model.gbdt")):
        for data in (rows, X, rows - 1e-6):
            assert_allclose(model.predict(data), estimator.predict(data), atol=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [
        lightgbm.LGBMRegressor(verbose=-1, n_estimators=9),
        xgboost.XGBRegressor(enable_categorical=True, n_estimators=9),
    ],
)
def test_empty_string_category_differs_from_missing(estimator, rng):
    codes = rng.integers(4, size=900)
    table = pd.DataFrame({"town": np.array(["", "a", "b", None])[codes], "x": X[:900, 0]})
    categorical_table = table.astype({"town": "category"})
    model = gf.import_model(estimator.fit(categorical_table, codes**2))
    for data in (categorical_table, table, pl.from_pandas(table), table[:9]):
        assert_allclose(
            model.predict(data), estimator.predict(categorical_table)[: len(data)], atol=1e-5
        )


@pytest.mark.parametrize(
    ("sizes", "n_stores"), [(list("SML"), 5), ([2, 1, 0], 3), (list("SML"), 2)]
)
def test_ambiguous_lightgbm_categories_require_categorical_features(sizes, n_stores, rng):
    size = pd.Categorical(rng.choice(sizes, 900), sizes, ordered=True)
    table = pd.DataFrame({"size": size, "store": rng.integers(n_stores, size=900)})
    estimator = lightgbm.LGBMRegressor(verbose=-1, n_estimators=9)
    estimator.fit(table, size.codes + table.store % 2, categorical_feature=["store"])
    with pytest.raises(gf.InputError, match="unless `categorical_features` names"):
        gf.import_model(estimator)
    model = gf.import_model(estimator, categorical_features=["size"])
    assert_allclose(model.predict(table), estimator.predict(table), atol=1e-9)


def test_untruncated_non_ascii_categories_are_imported():
    y = TARGETS["multiclass"]
    towns = np.array(["café", "東京", "x"])[y]
    estimator = xgboost.XGBRegressor(enable_categorical=True, n_estimators=3)
    table = pl.DataFrame({"town": pl.Series(towns, dtype=pl.Enum(["café", "東京", "x"]))})
    model = gf.import_model(estimator.fit(table, y))
    assert_allclose(model.predict(table), estimator.predict(table), atol=1e-5)


def test_files_from_older_xgboost_versions_are_imported(tmp_path):
    estimator = xgboost.XGBClassifier(early_stopping_rounds=3, learning_rate=0.9)
    estimator.fit(
        X[:500], TARGETS["multiclass"][:500], eval_set=[(X, TARGETS["multiclass"])], verbose=False
    )
    path = save_to_path(estimator, tmp_path / "model.json")
    document = json.loads(path.read_text())
    del document["learner"]["gradient_booster"]["model"]["iteration_indptr"]
    path.write_text(json.dumps(document | {"version": [1, 7, 6]}))
    assert_allclose(gf.import_model(path).predict_proba(X), estimator.predict_proba(X), atol=1e-5)
    document["learner"]["feature_types"] = list("qqcqq")
    path.write_text(json.dumps(document | {"version": [3, 0, 0]}))
    with pytest.warns(gf.DataWarning, match="categories of 'x2'.*pass their codes"):
        gf.import_model(path)


def test_splits_that_reference_same_category_set_are_rejected(tmp_path):
    data = lightgbm.Dataset(X[:, 2:3], Y, categorical_feature=[0])
    text = lightgbm.train({"verbose": -1, "min_data_per_group": 5}, data, 1).model_to_string()
    thresholds = re.search(r"\nthreshold=(.*)", text)[1]
    (tmp_path / "model.txt").write_text(text.replace(f"={thresholds}\n", f"={'0 ' * 99}\n", 1))
    with pytest.raises(gf.InputError, match="same category set"):
        gf.import_model(tmp_path / "model.txt")


@pytest.mark.parametrize(
    ("library", "parameters", "message"),
    [
        (lightgbm, {"linear_tree": True}, "linear trees"),
        (lightgbm, {"reg_sqrt": True}, "sqrt"),
        (lightgbm, {"objective": "multiclassova", "num_class": 3}, "multiclassova"),
        (xgboost, {"booster": "gblinear"}, "linear booster"),
        (xgboost, {"objective": "survival:cox"}, "survival:cox"),
        (
            xgboost,
            {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]},
            "multiple targets or quantiles",
        ),
    ],
)
def test_unsupported_model_type_is_named_in_error(library, parameters, message, tmp_path):
    data = (lightgbm.Dataset if library is lightgbm else xgboost.DMatrix)(X, TARGETS["multiclass"])
    booster = library.train(parameters | {"verbosity": 0}, data, 1)
    with pytest.raises(gf.InputError, match=f"cannot import.*{message}"):
        gf.import_model(save_to_path(booster, tmp_path / "model.json"))


def test_corrupt_file_raises_input_error(tmp_path):
    text = lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, Y), 2).model_to_string()
    ubjson_content = bytes(xgboost.train({}, xgboost.DMatrix(X, Y), 2).save_raw())
    with_cycle = text.replace("left_child=", "left_child=0 ")
    with_invalid_feature = text.replace("split_feature=", "split_feature=99 ")
    for content in (
        text[:900].encode(),
        with_cycle.encode(),
        with_invalid_feature.encode(),
        ubjson_content[:-300],
        b"\x80\x04pickle",
    ):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(gf.InputError, match=r"corrupt|pickles"):
            gf.import_model(tmp_path / "model")
