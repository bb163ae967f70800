"""Fit time by thread count, beside the peers: `python -m bench.thread_scaling [TABLE.parquet]`.

Each measurement runs in a new process that is restricted to that many cores, so every library
sizes its own thread pool as it would on a machine of that size.
"""

import argparse
import functools
import multiprocessing
import os
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import llvmlite.binding
import numpy as np
import pandas as pd

import gbdt_fast as gf
from bench import data
from bench.libraries import FIT_FUNCTIONS, OURS_EXACT, FittedModel, ModelSize, compute_test_loss

DEFAULT_SETTINGS = "gbdt-fast, default settings"
LIBRARIES = [*(name for name in FIT_FUNCTIONS if name != OURS_EXACT), DEFAULT_SETTINGS]
N_TRAINING_ROWS = 1_000_000
N_TEST_ROWS = 200_000
N_WARMUP_ROWS = 5000


def read_binary_table(path: Path, target: str) -> data.Table:
    """Sample a binary classification table, with dates and categories converted to numbers."""
    frame = pd.read_parquet(path).sample(frac=1, random_state=0)[: N_TRAINING_ROWS + N_TEST_ROWS]
    y = pd.factorize(frame.pop(target), sort=True)[0]
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = pd.factorize(frame[column], sort=True)[0]
    X = np.ascontiguousarray(frame, np.float32)
    n_rows = len(X) * N_TRAINING_ROWS // (N_TRAINING_ROWS + N_TEST_ROWS)
    return data.Table(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], n_classes=2)


def fit_default_settings(table: data.Table, _shape: ModelSize) -> FittedModel:
    model = gf.train(table.X, table.y)
    return FittedModel(model, model.predict_proba)


def time_fit(library: str, table: data.Table, n_repeats: int) -> tuple[float, float]:
    """Return the best fit time in seconds, and the held-out loss."""
    fit = FIT_FUNCTIONS.get(library, fit_default_settings)
    fit(table._replace(X=table.X[:N_WARMUP_ROWS], y=table.y[:N_WARMUP_ROWS]), ModelSize(rounds=1))
    models = []
    times = timeit.repeat(
        lambda: models.append(fit(table, ModelSize())), repeat=n_repeats, number=1
    )
    return min(times), compute_test_loss(table, models[0].predict(table.X_test))


def run_on_cores(function, cores: list[int]):
    """Call `function` in a new process, which inherits this CPU affinity before any import."""
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(function).result()
    finally:
        os.sched_setaffinity(0, original_cores)


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    powers_of_two = [1 << exponent for exponent in range(len(cores).bit_length())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", help="default: synthetic, 1M x 28")
    parser.add_argument("--target", help="the table's binary target column")
    parser.add_argument("--threads", type=int, nargs="+", default=powers_of_two)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    if max(arguments.threads) > len(cores):
        parser.error(f"--threads must be at most {len(cores)}, the number of available cores")
    if arguments.table:
        table = read_binary_table(arguments.table, arguments.target)
    else:
        table = data.make_dense_table(N_TRAINING_ROWS, 28)

    print(f"{table.X.shape} on {llvmlite.binding.get_host_cpu_name()}; seconds by thread count")
    print(f"{'':28}{''.join(f'{count:8}' for count in arguments.threads)}  held-out loss")
    for library in arguments.libraries:
        measure = functools.partial(time_fit, library, table, arguments.repeats)
        results = [run_on_cores(measure, cores[:count]) for count in arguments.threads]
        times = "".join(f"{seconds:8.2f}" for seconds, _ in results)
        print(f"{library:28}{times}  {results[-1][1]:.4f}", flush=True)


if __name__ == "__main__":
    main()
