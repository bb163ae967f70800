"""Small tables that many tests use."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import polars as pl

SINGLE_TREE_SETTINGS = {"n_estimators": 1, "learning_rate": 1.0, "l2_regularization": 0.0}
"""One tree, whose leaves are the means of their rows."""


def make_regression_data(n_rows, n_columns=5, seed=0, distinct=None, missing=0.0):
    """Return a matrix, and a noisy target with an interaction."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    if distinct:
        X = np.floor(rng.random(X.shape) * distinct) / distinct * 4 - 2
    y = np.sin(2 * X[:, 0]) + X[:, 1 % n_columns] * X[:, -1] + 0.3 * rng.normal(size=n_rows)
    X[rng.random(X.shape) < missing] = np.nan
    return X, y


def make_two_value_data(low, high, dtype=np.float64):
    """Return 50 rows of `low` with target 0, and 50 of `high` with target 1."""
    return np.array([low, high], dtype).repeat(50)[:, None], np.repeat([0.0, 1.0], 50)


def make_customers(n_rows=1500, seed=0):
    """Return a frame with a column of each kind, and the targets `spend` and `status`."""
    rng = np.random.default_rng(seed)
    plan, town = rng.integers(3, size=n_rows), rng.integers(60, size=n_rows)
    age, days = rng.integers(18, 80, n_rows), rng.integers(0, 700, n_rows)
    bill = rng.lognormal(7, 0.8, n_rows).round(2)
    is_member = rng.random(n_rows) < 0.4
    signal = (
        plan - 1 + np.sin(town) + (age - 50) / 30 + np.log(bill) - 7 + (days % 7 < 2) - is_member
    )
    return pl.DataFrame(
        {
            "plan": np.array(["Month-to-month", "One year", "Deux années"])[plan],
            "town": [f"town {number}" for number in town],
            "age": pl.Series(
                np.where(rng.random(n_rows) < 0.1, np.nan, age), nan_to_null=True
            ).cast(pl.Int64),
            "bill": bill,
            "joined": np.datetime64("2023-01-01") + days,
            "member": is_member,
            "spend": (signal + rng.normal(0, 0.3, n_rows)).round(3),
            "status": np.where(signal + rng.logistic(size=n_rows) / 2 > 1, "Churned", "Stayed"),
        }
    )


def get_model_bytes(model, directory):
    model.save(directory / "model.gbdt")
    return (directory / "model.gbdt").read_bytes()


def run_python(code, cwd=None, **environment):
    """Run code in a new process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(
        command,
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr
