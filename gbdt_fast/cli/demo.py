"""`gbdt-fast demo`: an end-to-end run on a synthetic CSV file, with metrics and timings."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from gbdt_fast.cli.console import print_lines, print_table
from gbdt_fast.cli.options import LibraryArguments
from gbdt_fast.cli.summaries import print_model_summary
from gbdt_fast.cli.train import create_progress_callbacks, read_training_data
from gbdt_fast.model import load
from gbdt_fast.training import train, train_on_dataset

_TARGET_COLUMN = "churned"
_LOG_ODDS_BY_PLAN = {"basic": 0.5, "family": -0.3, "premium": -0.6, "student": 0.2}
_N_TOWNS = 400
_N_SIGNALS = 8
_N_WARMUP_ROWS = 3000
"""A first fit on this many rows keeps kernel compilation out of the training time."""


def run_demo(n_rows: int) -> None:
    """Train on `n_rows` synthetic rows, and print test metrics and the duration of each step."""
    seconds_by_step: dict[str, float] = {}

    @contextlib.contextmanager
    def time_step(step: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        seconds_by_step[step] = time.perf_counter() - start_time

    n_test_rows = n_rows // 5
    arguments = LibraryArguments({"target": _TARGET_COLUMN}, {})
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, "customers.csv")
        test_path = Path(directory, "test.csv")
        model_path = Path(directory, "churn.gbdt")
        with time_step("write the synthetic files"):
            customers(n_rows, seed=1).write_csv(train_path, float_precision=3)
            customers(n_test_rows, seed=2).write_csv(test_path, float_precision=3)
        print_lines(
            f"Wrote {n_rows:,} synthetic customers to a temporary file of "
            f"{train_path.stat().st_size / 1e6:,.0f} MB"
        )
        with time_step("load or compile the kernels"):
            warmup_table = customers(_N_WARMUP_ROWS, seed=3)
            train(warmup_table, _TARGET_COLUMN).evaluate(warmup_table)
        with time_step("read and bin"):
            dataset, task = read_training_data(arguments, [str(train_path)], as_json=False)
        with (
            time_step("train with default settings"),
            create_progress_callbacks(arguments, is_quiet=False) as callbacks,
        ):
            model = train_on_dataset(dataset, task, None, callbacks)
        print_model_summary(model)
        with time_step("save and load"):
            model.save(model_path)
            model = load(model_path)
        with time_step("read and evaluate the test set"):
            metrics = model.evaluate(test_path, on_unknown="ignore")
        baseline_metrics = model.evaluate(test_path, rounds=0, on_unknown="ignore")
    print_lines(f"Metrics on {n_test_rows:,} test rows:")
    metric_rows = ((name, value, baseline_metrics[name]) for name, value in metrics.items())
    print_table([("", "model", "constant baseline"), *metric_rows])
    print_lines("Time per step:")
    print_table((step, f"{seconds:6.2f} s") for step, seconds in seconds_by_step.items())


def customers(n_rows: int, seed: int) -> pl.DataFrame:
    """Generate a synthetic customer churn dataset.

    Args:
        n_rows: The number of rows.
        seed: The random seed. All seeds sample from the same distribution.

    Returns:
        A Polars frame whose binary target, `churned`, depends on numeric and categorical features,
            missing values and feature interactions.
    """
    rng = np.random.default_rng(seed)
    town_effects = np.random.default_rng(0).normal(0, 0.4, _N_TOWNS)
    plan = rng.integers(len(_LOG_ODDS_BY_PLAN), size=n_rows)
    town = rng.integers(_N_TOWNS, size=n_rows)
    months = rng.integers(1, 97, n_rows)
    calls = rng.poisson(1.2, n_rows)
    bill = rng.lognormal(3.6, 0.4, n_rows)
    usage = rng.gamma(2.0, 6.0, n_rows)
    rating = np.where(rng.random(n_rows) < 0.3, np.nan, rng.integers(1, 6, n_rows))
    signals = rng.standard_normal((_N_SIGNALS, n_rows))
    plan_effects = np.array(list(_LOG_ODDS_BY_PLAN.values()))
    log_odds = plan_effects[plan] + town_effects[town] + 2 * np.exp(-months / 12) - 2
    log_odds += (
        0.5 * calls * (bill > 40)
        - 0.7 * np.log(usage / bill * 4)
        - 0.4 * np.nan_to_num(rating - 3, nan=-0.5)
    )
    log_odds += np.sin(2 * signals[0]) + 0.7 * signals[1] * signals[2]
    has_churned = rng.logistic(size=n_rows) < log_odds
    return pl.DataFrame(
        {
            "plan": pl.Series(list(_LOG_ODDS_BY_PLAN)).gather(plan),
            "town": pl.Series([f"town {index}" for index in range(_N_TOWNS)]).gather(town),
            "months": months,
            "monthly_bill": bill,
            "usage_gb": usage,
            "support_calls": calls,
            "rating": pl.Series(rating, nan_to_null=True),
            **{f"signal_{index + 1}": signal for index, signal in enumerate(signals)},
            _TARGET_COLUMN: pl.Series(["no", "yes"]).gather(has_churned.astype(np.int8)),
        }
    )
