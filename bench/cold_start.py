"""Time whole processes in a fresh environment: `python -m bench.cold_start [--wheel FILE]`.

One new environment gets the wheel, LightGBM and pandas, as pip leaves them. The runs are
interleaved, each with an empty compile cache, and the median is reported. LightGBM imports
scikit-learn and pandas where they are installed, so it is also timed with those hidden.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llvmlite.binding
import numpy as np
import polars as pl

from bench import data
from bench.libraries import N_THREADS, OURS
from bench.test_processes import LIGHTGBM_SCRIPT, TIMED_FIT_SCRIPT
from gbdt_fast.engine.jit.cpu_targets import PORTABLE_TARGETS

ROOT = Path(__file__).parents[1]
PEER, PEER_WITHOUT_EXTRAS = "LightGBM", "LightGBM, without scikit-learn or pandas"

HIDE_OPTIONAL_IMPORTS = "import sys; sys.modules.update(sklearn=None, pandas=None)\n"
LOAD_ROWS = "import numpy; X, y = numpy.load('X.npy'), numpy.load('y.npy')\n"
OUR_FIT = LOAD_ROWS + "import gbdt_fast; gbdt_fast.train(X, y).predict_proba(X)"
PEER_FIT = LOAD_ROWS + (
    "import lightgbm\n"
    "lightgbm.train({'objective': 'binary', 'verbose': -1}, lightgbm.Dataset(X, y)).predict(X)"
)
OUR_ROW = LOAD_ROWS + "import gbdt_fast; gbdt_fast.load('model.gbdt').predict_proba(X[:1])"
PEER_ROW = LOAD_ROWS + "import lightgbm; lightgbm.Booster(model_file='model.txt').predict(X[:1])"


class Environment:
    """A new virtual environment, in a directory that is also where its commands run."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.python = directory, directory / "venv/bin/python"
        self.run(sys.executable, "-m", "venv", "venv")

    def run(self, *command, **settings) -> str:
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "NUMBA_", "OMP_"))
        }
        variables["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=self.directory)
        process = subprocess.run(
            command, cwd=self.directory, env=variables | settings, capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(process.stderr)
        self.has_compiled = "is compiling" in process.stderr
        return process.stdout

    def run_pip(self, *arguments, **settings) -> None:
        self.run(self.python, "-m", "pip", *arguments, **settings)

    def time_command(self, *command) -> float:
        """Time a process that must compile nothing."""
        started = time.perf_counter()
        self.run(*command)
        assert not self.has_compiled, command
        return time.perf_counter() - started

    def make_timed_script(self, code: str, *arguments):
        return lambda: self.time_command(self.python, "-c", code, *arguments)


def compare_times(title: str, repeats: int, timed_functions: dict) -> None:
    """Interleave functions that return seconds, and print each median relative to the first."""
    rounds = [[function() for function in timed_functions.values()] for _ in range(repeats)]
    times = list(zip(*rounds, strict=True))
    print(f"\n{title}")
    for name, samples in zip(timed_functions, times, strict=True):
        median = statistics.median(samples)
        ratio = median / statistics.median(times[0])
        print(
            f"  {name:44}{median:8.3f} s {ratio:6.2f}x   ({min(samples):.3f} to {max(samples):.3f})"
        )


def write_tables(directory: Path) -> None:
    table = data.make_dense_table(1_000_000, 28)
    np.save(directory / "X.npy", table.X[:2000])
    np.save(directory / "y.npy", table.y[:2000])
    pl.DataFrame(table.X).with_columns(y=table.y.astype("i1")).write_csv(directory / "million.csv")
    shutil.copytree(ROOT / "bench", directory / "bench")
    os.sync()


def time_wheel(environment: Environment, repeats: int) -> None:
    def make_comparison(our_code, peer_code):
        scripts = {
            OURS: our_code,
            PEER: peer_code,
            PEER_WITHOUT_EXTRAS: HIDE_OPTIONAL_IMPORTS + peer_code,
        }
        return {name: environment.make_timed_script(code) for name, code in scripts.items()}

    compare_times(
        "Import, default fit and predict, 2,000 x 28",
        3 * repeats,
        make_comparison(OUR_FIT, PEER_FIT),
    )
    train = [
        "train",
        "million.csv",
        "--target",
        "y",
        "--n-estimators",
        "100",
        "--output",
        "model.gbdt",
    ]
    timed_functions = {
        OURS: lambda: environment.time_command(environment.python.with_name("gbdt-fast"), *train),
        "pandas + LightGBM": environment.make_timed_script(
            LIGHTGBM_SCRIPT, "million.csv", "model.txt"
        ),
    }
    compare_times("1M x 28 CSV to a saved model, like-for-like", repeats, timed_functions)
    compare_times(
        "Load that model and score one row", 3 * repeats, make_comparison(OUR_ROW, PEER_ROW)
    )


def time_kernels(environment: Environment, repeats: int) -> None:
    def make_timed_fit(**settings):
        return lambda: float(
            environment.run(environment.python, "-c", TIMED_FIT_SCRIPT, "31", **settings)
        )

    host_cache = {"NUMBA_CACHE_DIR": str(environment.directory / "warm")}
    environment.run(environment.python, "-m", "gbdt_fast", "warmup", **host_cache)
    baseline_target = PORTABLE_TARGETS[-1]
    timed_functions = {
        "for the exact processor": make_timed_fit(**host_cache),
        "portable, as the wheel chooses": make_timed_fit(),
        f"portable, {baseline_target.name}": make_timed_fit(NUMBA_CPU_NAME=baseline_target.name),
    }
    compare_times("Fit 1M x 28 with each kind of kernel", repeats, timed_functions)


def time_source(environment: Environment, repeats: int) -> None:
    def install_and_fit(source):
        environment.run_pip("uninstall", "--yes", "gbdt-fast")
        started = time.perf_counter()
        environment.run_pip(
            "install", "--no-deps", "--no-build-isolation", "--no-cache-dir", source
        )
        environment.run(environment.python, "-c", OUR_FIT)
        return time.perf_counter() - started

    title = "Install from source and first default fit, dependencies present"
    compare_times(title, repeats, {OURS: lambda: install_and_fit(ROOT)})


def main() -> None:
    benchmarks = {"wheel": time_wheel, "kernels": time_kernels, "source": time_source}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="a precompiled wheel; by default one is built")
    parser.add_argument(
        "--repeats", type=int, default=3, help="short cases get three times as many"
    )
    parser.add_argument("--only", choices=benchmarks)
    options = parser.parse_args()
    print(f"{N_THREADS} threads of {llvmlite.binding.get_host_cpu_name()}")
    with tempfile.TemporaryDirectory() as temp_directory:
        environment = Environment(Path(temp_directory))
        environment.run_pip("install", ROOT, "lightgbm", "pandas", "hatchling")
        if options.wheel is None and options.only != "source":
            environment.run_pip(
                "wheel", "--no-deps", "--no-build-isolation", ROOT, HATCH_BUILD_HOOKS_ENABLE="1"
            )
            (options.wheel,) = environment.directory.glob("*.whl")
        if options.wheel:
            environment.run_pip(
                "install", "--no-deps", "--force-reinstall", options.wheel.resolve()
            )
        write_tables(environment.directory)
        for name, benchmark in benchmarks.items():
            if options.only in (None, name):
                benchmark(environment, options.repeats)


if __name__ == "__main__":
    main()
