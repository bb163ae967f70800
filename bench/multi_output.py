"""Many outputs and survival, beside the peers.

    python -m bench.multi_output speed [CASE ...]
    python -m bench.multi_output defaults DIRECTORY

`speed` times each library to the held-out loss of 100 rounds of LightGBM, or for Cox over 100
rounds. `defaults` compares default settings on the public tables in a directory.
"""

import sys
import time
import warnings
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy.special import log_softmax
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import gbdt_fast as gf
from bench.suite import read_frame, read_index
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.survival import compute_concordance

N_ROWS, N_TEST, MAX_ROUNDS = 200_000, 20_000, 1500
CASES = {"7 classes": (7, True), "100 classes": (100, True), "20 targets": (20, False)}


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def make_multi_output_table(n_outputs, is_classification):
    """Every output is its own mixture of twelve hidden functions of the 40 columns."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(N_ROWS + N_TEST, 40)).astype(np.float32)
    hidden = np.c_[np.sin(2 * X[:, :4]), X[:, 4:8] * X[:, 8:12], np.abs(X[:, 12:16]) - 0.8]
    means = hidden @ rng.normal(size=(12, n_outputs))
    if is_classification:
        return X, (means + rng.gumbel(size=means.shape)).argmax(axis=1)
    return X, means / 3 + rng.normal(0, 0.5, means.shape)


def compute_loss(y, raw):
    if y.ndim == 1:
        return -log_softmax(raw, axis=1)[np.arange(len(y)), y].mean()
    return np.sqrt(np.square(y - raw).mean())


def fit_lightgbm(X, y, X_test):
    settings = {"verbose": -1, "lambda_l2": 1}
    if y.ndim == 1:
        settings |= {"objective": "multiclass", "num_class": y.max() + 1}
    rows = lightgbm.Dataset(X, np.zeros(len(X)), params=settings).construct()
    models = [
        lightgbm.train(settings, rows.set_label(values.copy())) for values in np.atleast_2d(y.T)
    ]
    return lambda: np.column_stack([model.predict(X_test, raw_score=True) for model in models])


def fit_ours(X, y, rate, rounds):
    task = "classification" if y.ndim == 1 else "regression"
    model = gf.train(X, y, task=task, shared_trees=True, learning_rate=rate, n_estimators=rounds)
    return lambda X, rounds: model.predict_raw(X, rounds=rounds)


def fit_xgboost(X, y, rate, rounds):
    settings = {"multi_strategy": "multi_output_tree", "eta": rate, "max_depth": 6}
    settings |= {"objective": "multi:softprob", "num_class": y.max() + 1} if y.ndim == 1 else {}
    model = xgboost.train(settings, xgboost.QuantileDMatrix(X, y), rounds)
    return lambda X, rounds: model.inplace_predict(X, (0, rounds), "margin")


def fit_catboost(X, y, rate, rounds):
    loss = "MultiClass" if y.ndim == 1 else "MultiRMSE"
    settings = {"loss_function": loss, "learning_rate": rate, "iterations": rounds}
    model = catboost.CatBoost(settings | {"verbose": False, "allow_writing_files": False}).fit(X, y)
    return lambda X, rounds: model.predict(X, "RawFormulaVal", ntree_end=rounds)


def measure_time_to_loss(fit, X, y, target_loss, max_seconds):
    """Fit at the rate 0.3, twice as long each time, and scale the time to the rounds needed."""
    rounds = 12
    while True:
        predict, seconds = time_call(fit, X[:N_ROWS], y[:N_ROWS], 0.3, rounds)
        for n_rounds in np.unique(np.linspace(rounds / 2, rounds, 9).astype(int)).tolist():
            if (loss := compute_loss(y[N_ROWS:], predict(X[N_ROWS:], n_rounds))) <= target_loss:
                return f"{seconds * n_rounds / rounds:.2f} s, {n_rounds} rounds, loss {loss:.4f}"
        if seconds > max_seconds or rounds > MAX_ROUNDS:
            return f"over {seconds:.2f} s: loss {loss:.4f} after {rounds} rounds"
        rounds *= 2


def measure_cox_speed():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(1_100_000, 28)).astype(np.float32)
    event_time, censoring_time = rng.exponential(size=(2, len(X)))
    event_time /= np.exp(np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + X[:, 3] / 2)
    days, died, train, test = (
        np.minimum(event_time, censoring_time),
        event_time < censoring_time,
        slice(10**6),
        slice(10**6, None),
    )
    settings = {"objective": "survival:cox", "eta": 0.1, "max_depth": 0, "max_leaves": 31}
    labels = np.where(died, days, -days)[train]
    gf.train(X[:99], days[:99], event=died[:99], n_estimators=1)
    ours, seconds = time_call(gf.train, X[train], days[train], event=died[train], n_estimators=100)
    print(
        "Cox, gbdt-fast:", seconds, score_concordance(days[test], died[test], ours.predict(X[test]))
    )
    peer, seconds = time_call(
        lambda: xgboost.train(
            settings | {"grow_policy": "lossguide"}, xgboost.QuantileDMatrix(X[train], labels), 100
        )
    )
    print(
        "Cox, XGBoost:",
        seconds,
        score_concordance(days[test], died[test], peer.inplace_predict(X[test])),
    )


def measure_speed(names):
    for name in names or [*CASES, "Cox"]:
        if name == "Cox":
            measure_cox_speed()
            continue
        X, y = make_multi_output_table(*CASES[name])
        fit_ours(X[:9999], y[:9999], 0.1, 1)(X[:99], 1)
        scores, seconds = time_call(fit_lightgbm, X[:N_ROWS], y[:N_ROWS], X[N_ROWS:])
        target_loss = compute_loss(y[N_ROWS:], scores())
        print(f"{name}, LightGBM: {seconds:.2f} s, loss {target_loss:.4f}", flush=True)
        for fit in (fit_ours, fit_xgboost, fit_catboost):
            print(
                f"{name}, {fit.__name__}:",
                measure_time_to_loss(fit, X, y, target_loss, seconds / 4),
                flush=True,
            )


def score_concordance(days, died, risks):
    events = {"event": np.asarray(died, float)}
    return compute_concordance(
        Metadata(len(risks), np.asarray(days, float), auxiliary_columns=events), risks
    )


def evaluate_multi_output(entry, train, test):
    names, is_multilabel = entry["target"], entry["task"] == "multilabel"
    X, X_test, y = train.drop(columns=names), test.drop(columns=names), train[names]
    task = "classification" if is_multilabel else "regression"
    method = "predict_proba" if is_multilabel else "predict"
    per_target = [getattr(gf.train(X, y[name], task=task), method)(X_test) for name in names]
    settings = {"verbose": False, "allow_writing_files": False}
    peer = (
        catboost.CatBoostClassifier(loss_function="MultiLogloss", **settings)
        if is_multilabel
        else catboost.CatBoostRegressor(loss_function="MultiRMSE", **settings)
    )
    results = {
        "gbdt-fast": getattr(gf.train(X, y, task=task), method)(X_test),
        "a model for each": np.column_stack(
            [values[:, 1] if is_multilabel else values for values in per_target]
        ),
        "CatBoost": getattr(peer.fit(X, y), method)(X_test),
    }
    truth = test[names].to_numpy()
    return {
        library: log_loss(truth.ravel(), values.ravel())
        if is_multilabel
        else compute_loss(truth, values)
        for library, values in results.items()
    }


def evaluate_survival(entry, train, test):
    days, died = entry["target"], entry["event"]
    ours = gf.train(train, days, event=died).predict(test)
    fit_rows, validation_rows = train_test_split(
        train, test_size=0.2, random_state=0, stratify=train[died]
    )
    rows = [
        xgboost.DMatrix(
            part.drop(columns=[days, died]),
            np.where(part[died], 1, -1) * np.maximum(part[days], 0.5),
            enable_categorical=True,
        )
        for part in (fit_rows, validation_rows, test)
    ]
    settings = {"objective": "survival:cox", "eta": 0.05, "max_depth": 3}
    model = xgboost.train(
        settings, rows[0], 2000, evals=[(rows[1], "")], early_stopping_rounds=50, verbose_eval=False
    )
    peer = model.predict(rows[2], iteration_range=(0, model.best_iteration + 1))
    results = {"gbdt-fast": ours, "XGBoost": peer}
    return {
        library: score_concordance(test[days], test[died], values)
        for library, values in results.items()
    }


def compare_defaults(directory, n_seeds=3):
    evaluators = {
        "multilabel": evaluate_multi_output,
        "multitarget": evaluate_multi_output,
        "survival": evaluate_survival,
    }
    for name, entry in read_index(directory).items():
        if evaluate := evaluators.get(entry["task"]):
            table = read_frame(directory, entry)
            table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
            splits = (train_test_split(table, random_state=seed) for seed in range(n_seeds))
            results = pd.DataFrame([evaluate(entry, *split) for split in splits])
            print(name, results.mean().round(4).to_dict(), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure_speed(sys.argv[2:]) if sys.argv[1] == "speed" else compare_defaults(Path(sys.argv[2]))
