"""Run the same estimator calls with LightGBM or XGBoost and with `gbdt_fast.compat`.

    python -m bench.compat DIRECTORY [--cases 30] [--max-rows N] [--threads N]

Each case draws a table, and parameters from the ranges that tuning scripts commonly search. Half
of the cases stop early on a validation set. DIRECTORY is as `bench.suite` describes.
"""

import argparse
import time
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import gbdt_fast.compat.lightgbm
import gbdt_fast.compat.xgboost
from bench import suite

MODULES = {
    "lightgbm": (gbdt_fast.compat.lightgbm, lightgbm),
    "xgboost": (gbdt_fast.compat.xgboost, xgboost),
}
EARLY_STOPPING_ROUNDS = 20
MIN_CLASS_ROWS = 5


def draw_parameters(library: str, rng: np.random.Generator) -> dict:
    def draw(*values):
        return values[rng.integers(len(values))]

    parameters = {
        "n_estimators": draw(100, 200, 300),
        "learning_rate": draw(0.03, 0.05, 0.1, 0.2),
        "subsample": draw(0.6, 0.8, 0.9, 1.0),
        "colsample_bytree": draw(0.5, 0.7, 0.9, 1.0),
        "reg_alpha": draw(0, 0, 0.1, 1),
        "reg_lambda": draw(0, 0.1, 1, 5),
        "random_state": int(rng.integers(1000)),
    }
    if library == "lightgbm":
        return parameters | {
            "num_leaves": draw(15, 31, 63, 127),
            "max_depth": draw(-1, -1, 6, 10),
            "min_child_samples": draw(5, 20, 50, 100),
            "min_split_gain": draw(0, 0, 0.01, 0.1),
            "subsample_freq": draw(0, 1, 1, 5),
            "verbose": -1,
        }
    return parameters | {
        "max_depth": draw(3, 4, 6, 8),
        "min_child_weight": draw(1, 1, 3, 10),
        "gamma": draw(0, 0, 0.1, 1),
    }


def load_split(directory: Path, entry: dict, seed: int, max_rows: int | None) -> suite.Split:
    """Return a split whose non-numeric columns have one categorical dtype on both sides."""
    split = suite.split_table(directory, entry, seed)
    dtypes = {
        name: pd.CategoricalDtype(sorted(pd.concat([column, split.X_test[name]]).dropna().unique()))
        for name, column in split.X_train.items()
        if not pd.api.types.is_numeric_dtype(column)
    }
    names = [f"x{index}" for index in range(split.X_train.shape[1])]
    X_train, X_test = (X.astype(dtypes).set_axis(names, axis=1) for X in split[:2])
    split = suite.Split(X_train[:max_rows], X_test, split.y_train[:max_rows], split.y_test)
    return split if entry["task"] == "regression" else drop_rare_classes(split)


def drop_rare_classes(split: suite.Split) -> suite.Split:
    """Keep the classes that a stratified validation split can divide, and renumber them."""
    counts = split.y_train.value_counts().sort_index()
    classes = counts.index[counts >= MIN_CLASS_ROWS]
    y_train, y_test = (classes.get_indexer(y) for y in split[2:])
    return suite.Split(
        split.X_train[y_train >= 0],
        split.X_test[y_test >= 0],
        y_train[y_train >= 0],
        y_test[y_test >= 0],
    )


def measure_case(module, parameters: dict, split: suite.Split, is_regression, stops_early):
    """Return the test loss, and the seconds that fitting took."""
    is_lightgbm = hasattr(module, "LGBMModel")
    class_name = ("LGBM" if is_lightgbm else "XGB") + (
        "Regressor" if is_regression else "Classifier"
    )
    model = getattr(module, class_name)(**parameters)
    X, y = split.X_train, split.y_train
    arguments = {} if is_lightgbm else {"verbose": False}
    if stops_early:
        strata = None if is_regression else y
        X, X_valid, y, y_valid = train_test_split(
            X, y, test_size=0.15, random_state=0, stratify=strata
        )
        arguments["eval_set"] = [(X_valid, y_valid)]
        if is_lightgbm:
            arguments["callbacks"] = [module.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)]
        else:
            model.set_params(early_stopping_rounds=EARLY_STOPPING_ROUNDS)
    start = time.perf_counter()
    model.fit(X, y, **arguments)
    seconds = time.perf_counter() - start
    if is_regression:
        return root_mean_squared_error(split.y_test, model.predict(split.X_test)), seconds
    probabilities = model.predict_proba(split.X_test)
    return log_loss(split.y_test, probabilities, labels=model.classes_), seconds


def run_library(library: str, options: argparse.Namespace) -> None:
    entries = [
        entry
        for name, entry in suite.read_index(options.directory).items()
        if entry["task"] != "ranking" and (not options.tables or name in options.tables)
    ]
    rng = np.random.default_rng(0)
    table_order = rng.permutation(len(entries))
    ratios = []
    for case in range(options.cases):
        entry = entries[table_order[case % len(entries)]]
        parameters = draw_parameters(library, rng) | {"n_jobs": options.threads}
        split = load_split(options.directory, entry, case, options.max_rows)
        arguments = split, entry["task"] == "regression", bool(rng.integers(2))
        for module in MODULES[library]:  # Load the kernels and start the threads.
            measure_case(module, parameters | {"n_estimators": 1}, *arguments)
        (loss, seconds), (peer_loss, peer_seconds) = (
            measure_case(module, parameters, *arguments) for module in MODULES[library]
        )
        ratios.append((loss / peer_loss, peer_seconds / seconds))
        print(
            f"{library:9}{entry['name']:20} loss {loss:11.5g} ratio {ratios[-1][0]:.3f} "
            f"{seconds:6.2f} s, speed-up {ratios[-1][1]:.2f}",
            flush=True,
        )
    loss_ratios, speedups = np.transpose(ratios)
    print(
        f"{library}: mean loss ratio {loss_ratios.mean():.4f} "
        f"(median {np.median(loss_ratios):.4f}), speed-up {np.exp(np.log(speedups).mean()):.2f}x "
        "(geometric mean)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cases", type=int, default=30, help="parameter sets per library")
    parser.add_argument("--libraries", nargs="+", choices=list(MODULES), default=list(MODULES))
    parser.add_argument("--tables", nargs="+", help="by default all")
    parser.add_argument("--max-rows", type=int, help="a limit on the training rows")
    parser.add_argument("--threads", type=int, default=-1)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*eval_set.*")
    for library in options.libraries:
        run_library(library, options)


if __name__ == "__main__":
    main()
