"""Every library at like-for-like settings, from the raw table to a function that predicts."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

import gbdt_fast as gf
from bench.data import Table

OURS, OURS_EXACT = "gbdt-fast", "gbdt-fast, exact search"
N_THREADS = len(os.sched_getaffinity(0))


class ModelSize(NamedTuple):
    leaves: int = 31
    depth: int | None = None
    rounds: int = 100


class FittedModel(NamedTuple):
    model: Any
    predict: Callable[[Any], np.ndarray]


def make_our_settings(size: ModelSize = ModelSize(), **overrides) -> dict:  # noqa: B008
    common_settings = {
        "learning_rate": 0.1,
        "min_samples_leaf": 20,
        "l2_regularization": 1,
        "subsample": 1.0,
        "max_features": 1.0,
    }
    return (
        {
            "n_estimators": size.rounds,
            "max_leaves": size.leaves,
            "max_depth": size.depth,
            "n_jobs": N_THREADS,
        }
        | common_settings
        | overrides
    )


def make_lightgbm_settings(size: ModelSize = ModelSize(), **overrides) -> dict:  # noqa: B008
    common_settings = {
        "learning_rate": 0.1,
        "min_data_in_leaf": 20,
        "lambda_l2": 1,
        "max_bin": 255,
        "verbose": -1,
    }
    return (
        {"num_leaves": size.leaves, "max_depth": size.depth or -1, "num_threads": N_THREADS}
        | common_settings
        | overrides
    )


def make_xgboost_settings(n_classes: int, size: ModelSize = ModelSize()) -> dict:  # noqa: B008
    """XGBoost limits a leaf's hessian and not its rows, so that limit stays at its default."""
    objective = {0: "reg:squarederror", 2: "binary:logistic"}.get(n_classes, "multi:softprob")
    growth = (
        {"max_depth": size.depth}
        if size.depth
        else {"max_depth": 0, "max_leaves": size.leaves, "grow_policy": "lossguide"}
    )
    classes = {"num_class": n_classes} if n_classes > 2 else {}
    return (
        {"objective": objective, "eta": 0.1, "lambda": 1, "max_bin": 255, "nthread": N_THREADS}
        | growth
        | classes
    )


def fit_gbdt_fast(table: Table, size: ModelSize, **overrides) -> FittedModel:
    loss = "log_loss" if table.n_classes else "squared_error"
    model = gf.train(
        table.X, table.y, **make_our_settings(size, loss=loss, on_unknown="ignore") | overrides
    )
    return FittedModel(model, model.predict_proba if table.n_classes else model.predict)


def fit_lightgbm(table: Table, size: ModelSize, **overrides) -> FittedModel:
    import lightgbm as library

    objective = {0: "l2", 2: "binary"}.get(table.n_classes, "multiclass")
    classes = table.n_classes if table.n_classes > 2 else 1
    settings = make_lightgbm_settings(size, objective=objective, num_class=classes) | overrides
    model = library.train(settings, library.Dataset(table.X, table.y), size.rounds)
    return FittedModel(model, model.predict)


def fit_lightgbm_quantized(table: Table, size: ModelSize) -> FittedModel:
    return fit_lightgbm(table, size, use_quantized_grad=True)


def fit_xgboost(table: Table, size: ModelSize, **overrides) -> FittedModel:
    import xgboost as library

    data = library.QuantileDMatrix(table.X, table.y, max_bin=255, enable_categorical=True)
    model = library.train(
        make_xgboost_settings(table.n_classes, size) | overrides, data, size.rounds
    )
    return FittedModel(model, model.inplace_predict)


def fit_hessboost(table: Table, size: ModelSize, **overrides) -> FittedModel:
    import hessboost as library

    data = library.DMatrix(table.X, label=table.y)
    model = library.train(
        make_xgboost_settings(table.n_classes, size) | overrides, data, size.rounds
    )
    return FittedModel(model, model.predict)


def fit_scikit_learn(table: Table, size: ModelSize) -> FittedModel:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    estimator_class = (
        HistGradientBoostingClassifier if table.n_classes else HistGradientBoostingRegressor
    )
    model = estimator_class(
        max_iter=size.rounds,
        max_leaf_nodes=size.leaves,
        max_depth=size.depth,
        l2_regularization=1,
        early_stopping=False,
    )
    model.fit(table.X, table.y)
    return FittedModel(model, model.predict_proba if table.n_classes else model.predict)


def fit_catboost(table: Table, size: ModelSize, **overrides) -> FittedModel:
    """Use CatBoost's symmetric trees, which are its fastest, with the same number of leaves."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    categories = list(table.X.select_dtypes("category")) if hasattr(table.X, "columns") else None
    model = (CatBoostClassifier if table.n_classes else CatBoostRegressor)(
        iterations=size.rounds,
        depth=size.depth or size.leaves.bit_length(),
        learning_rate=0.1,
        l2_leaf_reg=1,
        bootstrap_type="No",
        leaf_estimation_iterations=1,
        border_count=254,
        cat_features=categories,
        thread_count=N_THREADS,
        verbose=False,
        allow_writing_files=False,
    )
    model.set_params(**overrides).fit(table.X, table.y)
    return FittedModel(model, model.predict_proba if table.n_classes else model.predict)


FIT_FUNCTIONS = {
    OURS: fit_gbdt_fast,
    OURS_EXACT: functools.partial(fit_gbdt_fast, split_search="exact"),
    "LightGBM": fit_lightgbm,
    "LightGBM quantized": fit_lightgbm_quantized,
    "XGBoost": fit_xgboost,
    "hessboost": fit_hessboost,
    "scikit-learn": fit_scikit_learn,
    "CatBoost": fit_catboost,
}


def compute_test_loss(table: Table, predictions: np.ndarray) -> float:
    """Return the log loss, or the RMSE of a regression."""
    if not table.n_classes:
        return root_mean_squared_error(table.y_test, predictions)
    probabilities = predictions.astype(np.float64)
    return log_loss(
        table.y_test,
        probabilities / probabilities.sum(axis=1, keepdims=True)
        if probabilities.ndim == 2
        else probabilities,
    )
