"""Test loss of the default model, and of the model that the manual's Optuna example selects.

    python -m bench.tuning DIRECTORY [--tables ...] [--trials N] [--seeds N]

The search sees only the training rows. A quarter of each table is held out as the test rows.
"""

import argparse
import time
import warnings
from pathlib import Path

import optuna

import gbdt_fast as gf
from bench.suite import read_index, split_table

TABLES = ["amazon_access", "airfoil", "spambase", "wine_quality"]
SEARCH_SPACE = {
    "effort": [None, "high"],
    "max_features": [None, 0.15, 0.7],
    "min_samples_leaf": [None, 2, 30],
    "l2_regularization": [None, 3, 30],
    "subsample": [None, 0.9],
}
"""As in `docs/training.md`. None leaves the choice to AutoML."""


def tune_settings(dataset: gf.Dataset, metric: str, n_trials: int) -> dict:
    """Return the settings with the best cross-validated `metric`, starting from the default."""

    def compute_validation_loss(trial: optuna.Trial) -> float:
        settings = {
            name: trial.suggest_categorical(name, values) for name, values in SEARCH_SPACE.items()
        }
        return gf.cross_validate(dataset, folds=3, **settings).scores[metric]

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=0))
    study.enqueue_trial(dict.fromkeys(SEARCH_SPACE))
    study.enqueue_trial(dict.fromkeys(SEARCH_SPACE) | {"effort": "high"})
    study.optimize(compute_validation_loss, n_trials=n_trials)
    return study.best_params


def print_comparison(directory: Path, entry: dict, seed: int, n_trials: int) -> None:
    split = split_table(directory, entry, seed)
    is_regression = entry["task"] == "regression"
    metric = "rmse" if is_regression else "log_loss"
    dataset = gf.prepare(
        split.X_train,
        split.y_train,
        task="regression" if is_regression else "classification",
        categorical_features=entry["categorical"],
    )
    start_time = time.process_time()
    settings = tune_settings(dataset, metric, n_trials)
    seconds = time.process_time() - start_time
    changes = {name: value for name, value in settings.items() if value is not None}
    print(f"{entry['name']}, seed {seed}: {changes} after {seconds:.0f} CPU seconds")
    for label, arguments in (("default", {}), ("high", {"effort": "high"}), ("tuned", settings)):
        scores = gf.train(dataset, **arguments).evaluate(split.X_test, split.y_test)
        figures = [f"{name} {scores[name]:.5g}" for name in (metric, "auc") if name in scores]
        print(f"  {label:8}{', '.join(figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore", gf.DataWarning)
    index = read_index(arguments.directory)
    for name in arguments.tables:
        for seed in range(arguments.seeds):
            print_comparison(arguments.directory, index[name], seed, arguments.trials)


if __name__ == "__main__":
    main()
