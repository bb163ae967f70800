import os

os.environ.setdefault("NUMBA_NUM_THREADS", "3")  # More than the machine may have, on purpose.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gbdt_fast.cli.main import run_command
from gbdt_fast.engine.grower import quantization

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Many tests fit a noise-free function of one column, which this warning correctly reports.
    config.addinivalue_line(
        "filterwarnings", "ignore:possible target leakage:gbdt_fast.DataWarning"
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def wide_quantization(monkeypatch):
    """Use the wide quantization format for every tree."""
    monkeypatch.setattr(quantization, "MIN_TYPICAL_STEPS", np.inf)


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Run a command line in a temporary directory. Return its output, or its error on failure."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capfd.readouterr()
        status = run_command([str(argument) for argument in arguments])
        out, run.errors = capfd.readouterr()
        assert status == code, run.errors
        return run.errors if code else out

    return run
