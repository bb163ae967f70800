"""Held-out loss and fit time at default settings, beside the peers, on the same splits.

    python -m bench.accuracy DIRECTORY [--libraries ...] [--tables ...] [--results FILE]

Each library gets the task and the categorical columns, and nothing else.
"""

import argparse
import functools
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from bench.suite import Split, read_index, split_table

REFERENCE = "catboost"
WARM_UP_ROWS, SMALL_ROWS = 3000, 10_000


def make_gbdt_fast(is_regression: bool, categories: list[str], effort="medium"):
    import gbdt_fast as gf

    estimator_class = gf.GBDTRegressor if is_regression else gf.GBDTClassifier
    return estimator_class(categorical_features=categories, effort=effort)


def make_catboost(is_regression: bool, categories: list[str]):
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator_class = CatBoostRegressor if is_regression else CatBoostClassifier
    return estimator_class(cat_features=categories, verbose=False, allow_writing_files=False)


def make_chimeraboost(is_regression: bool, categories: list[str]):
    from chimeraboost import ChimeraBoostClassifier, ChimeraBoostRegressor

    estimator_class = ChimeraBoostRegressor if is_regression else ChimeraBoostClassifier
    return estimator_class(cat_features=categories or None, random_state=0)


def make_lightgbm(is_regression: bool, _categories: list[str]):
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMRegressor if is_regression else LGBMClassifier)(verbose=-1)


def make_lightgbm_tuned(is_regression: bool, _categories: list[str]):
    from bench.tuned_lightgbm import TunedLightGBM

    return TunedLightGBM(is_regression)


def make_xgboost(is_regression: bool, _categories: list[str]):
    from xgboost import XGBClassifier, XGBRegressor

    return (XGBRegressor if is_regression else XGBClassifier)(enable_categorical=True)


LIBRARIES = {
    "gbdt_fast": make_gbdt_fast,
    "catboost": make_catboost,
    "chimeraboost": make_chimeraboost,
    "lightgbm": make_lightgbm,
    "lightgbm_tuned": make_lightgbm_tuned,
    "xgboost": make_xgboost,
    "gbdt_fast_low": functools.partial(make_gbdt_fast, effort="low"),
    "gbdt_fast_high": functools.partial(make_gbdt_fast, effort="high"),
}


def convert_categories(library: str, split: Split, categories: list[str]) -> Split:
    """Give category columns the type that a peer requires. This is not timed."""
    if library.startswith("gbdt_fast"):
        return split
    train, test = split.X_train.copy(), split.X_test.copy()
    for name in categories:
        if library.startswith(("lightgbm", "xgboost")):
            values = pd.Index(train[name].dropna().unique())
            for frame in train, test:
                frame[name] = pd.Categorical.from_codes(values.get_indexer(frame[name]), values)
        else:
            for frame in train, test:
                frame[name] = frame[name].astype(object).fillna("").map(str).astype(object)
    return split._replace(X_train=train, X_test=test)


def measure_fit(library: str, entry: dict, split: Split, warm_up: bool) -> dict:
    is_regression = entry["task"] == "regression"
    categories = [*split.X_train.select_dtypes(exclude="number"), *entry.get("categorical", [])]
    X_train, X_test, y_train, y_test = convert_categories(library, split, categories)
    if warm_up and library.startswith(("gbdt_fast", "chimeraboost")):  # They compile on first use.
        rows = slice(WARM_UP_ROWS)
        LIBRARIES[library](is_regression, categories).fit(X_train[rows], y_train[rows])
    model = LIBRARIES[library](is_regression, categories)
    start = time.perf_counter()
    model.fit(X_train, y_train)
    seconds = time.perf_counter() - start
    if is_regression:
        return {"loss": root_mean_squared_error(y_test, model.predict(X_test)), "seconds": seconds}
    return {"loss": log_loss(y_test, model.predict_proba(X_test)), "seconds": seconds}


def format_summary(results: list[dict]) -> str:
    """Tabulate each table's mean loss over the seeds, relative to the reference if that was run."""
    means = pd.DataFrame(results).groupby(["table", "library"])[["loss", "seconds"]].mean()
    losses = means["loss"].unstack()
    seconds = means["seconds"].unstack()
    small = sorted({result["table"] for result in results if result["rows"] < SMALL_ROWS})
    ratios = losses.div(losses.get(REFERENCE, 1), axis=0)
    totals = {
        "geometric mean": np.exp(np.log(ratios).mean()),
        "median": ratios.median(),
        "worst": ratios.max(),
        "total seconds": seconds.sum(),
        "on small tables": seconds.loc[small].sum(),
    }
    return pd.concat([ratios, pd.DataFrame(totals).T]).round(3).to_string()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="keeps the figures of libraries not run now")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    has_previous = options.results and options.results.exists()
    previous_results = json.loads(options.results.read_text()) if has_previous else []
    results = [result for result in previous_results if result["library"] not in options.libraries]
    for name, entry in read_index(options.directory).items():
        if entry["task"] == "ranking" or name not in (options.tables or [name]):
            continue
        for seed in range(options.seeds):
            split = split_table(options.directory, entry, seed)
            for library in options.libraries:
                measurements = measure_fit(library, entry, split, warm_up=seed == 0)
                case = {"table": name, "rows": entry["rows"], "library": library, "seed": seed}
                results.append(case | measurements)
        print(name, "done", flush=True)
        if options.results:
            options.results.write_text(json.dumps(results))
    print(format_summary(results))


if __name__ == "__main__":
    main()
