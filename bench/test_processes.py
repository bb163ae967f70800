"""Whole processes: from a CSV file to a model, start-up, and other environments."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import lightgbm
import polars as pl
import pytest

import gbdt_fast as gf
from bench import data
from bench.libraries import (
    OURS,
    ModelSize,
    compute_test_loss,
    fit_gbdt_fast,
    make_lightgbm_settings,
)

COMMAND = Path(sys.executable).with_name("gbdt-fast")
LIGHTGBM_SCRIPT = f"""
import sys, lightgbm, pandas
X = pandas.read_csv(sys.argv[1])
y = X.pop("y")
settings = {make_lightgbm_settings(objective="binary")}
lightgbm.train(settings, lightgbm.Dataset(X, y), 100).save_model(sys.argv[2])
"""
TIMED_FIT_SCRIPT = """
import sys, time
from bench import data, libraries
table = data.make_dense_table(1_000_000, 28)
size = libraries.ModelSize(int(sys.argv[1]))
seconds = []
for _ in range(3):
    started = time.perf_counter()
    libraries.fit_gbdt_fast(table, size)
    seconds.append(time.perf_counter() - started)
print(min(seconds))
"""
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt"}


@pytest.fixture(scope="module")
def csv_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("csv")

    def write(millions, **options):
        path = directory / f"{millions}-{len(options)}.csv"
        if not path.exists():
            table = data.make_dense_table(millions * 1_000_000, 28)
            pl.DataFrame(table.X).with_columns(y=table.y.astype("i1")).write_csv(path, **options)
            os.sync()  # So that writing it out does not overlap a timing.
        return path

    yield write
    for path in directory.iterdir():
        path.unlink()


@pytest.mark.parametrize("reader", ["polars.read_csv", OURS, "European style"])
def test_file_to_bins(timer, csv_file, reader):
    path = (
        csv_file(1, separator=";", decimal_comma=True)
        if reader == "European style"
        else csv_file(1)
    )
    read = (
        (lambda: pl.read_csv(path))
        if reader == "polars.read_csv"
        else (lambda: gf.prepare(path, "y"))
    )
    timer.time_function("1M x 28 CSV to bins", reader, read, is_peer=reader == "polars.read_csv")


@pytest.mark.parametrize(
    ("millions", "library"),
    [(1, OURS), (1, "pandas + LightGBM"), pytest.param(10, OURS, id="huge")],
)
def test_file_to_model(timer, csv_file, tmp_path, millions, library):
    path = csv_file(millions)
    model_path = tmp_path / "model"
    table = data.make_dense_table(millions * 1_000_000, 28)
    ours = (
        COMMAND,
        "train",
        path,
        "--target",
        "y",
        "--n-estimators",
        "100",
        "--output",
        model_path,
    )
    command = ours if library == OURS else (sys.executable, "-c", LIGHTGBM_SCRIPT, path, model_path)
    result = timer.time_process(
        f"{millions}M x 28 CSV to saved model, whole process", library, *command
    )
    predict = (
        gf.load(model_path).predict_proba
        if library == OURS
        else lightgbm.Booster(model_file=model_path).predict
    )
    result.loss = compute_test_loss(table, predict(table.X_test))


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    table, path = (
        data.make_dense_table(100_000, 28),
        tmp_path_factory.mktemp("model") / "model.gbdt",
    )
    fit_gbdt_fast(table._replace(X=pl.DataFrame(table.X)), ModelSize()).model.save(path)
    return path


@pytest.mark.parametrize("millions", [1, pytest.param(10, id="huge")])
def test_file_to_scores(timer, csv_file, saved_model, tmp_path, millions):
    command = (
        COMMAND,
        "predict",
        saved_model,
        csv_file(millions),
        "--output",
        tmp_path / "scores.csv",
    )
    timer.time_process(f"{millions}M x 28 CSV to scores, whole process", OURS, *command)


@pytest.mark.parametrize(
    "work",
    [
        "--help",
        "a first prediction from Python",
        "a first prediction from the command",
        "a first default training, compiling",
    ],
)
def test_start_up(timer, saved_model, tmp_path, work):
    table, path = data.make_dense_table(1000, 28), tmp_path / "small.csv"
    pl.DataFrame(table.X).with_columns(y=table.y).write_csv(path)
    code = "import sys, numpy, gbdt_fast; gbdt_fast.load(sys.argv[1]).predict(numpy.zeros((1, 28)))"
    cold_start_command = (
        f"NUMBA_CACHE_DIR=$(mktemp -d -p {tmp_path}) exec {COMMAND} train {path} "
        f"--target y --output {tmp_path}/m"
    )
    command = {
        "--help": (COMMAND, "--help"),
        "a first prediction from Python": (sys.executable, "-c", code, saved_model),
        "a first prediction from the command": (COMMAND, "predict", saved_model, path),
    }.get(work, ("sh", "-c", cold_start_command))
    timer.time_process(f"Start-up: {work}", OURS, *command)


@pytest.mark.parametrize("setting", [OURS, "workqueue layer", "AVX2 only", "beside a busy process"])
@pytest.mark.parametrize("leaves", [31, 255])
def test_environments(timer, leaves, setting):
    environment = {
        "workqueue layer": {"NUMBA_THREADING_LAYER": "workqueue"},
        "AVX2 only": AVX2,
    }.get(setting, {})
    command_line = [sys.executable, "-c", TIMED_FIT_SCRIPT, str(leaves)]
    with contextlib.ExitStack() as stack:
        if setting == "beside a busy process":
            stack.callback(
                stack.enter_context(
                    subprocess.Popen([sys.executable, "-c", "while True: pass"])
                ).kill
            )
        seconds = float(
            subprocess.run(
                command_line, env=os.environ | environment, check=True, capture_output=True
            ).stdout
        )
    timer.record_time(f"Fit 1M x 28, {leaves} leaves, by environment", setting, seconds)
