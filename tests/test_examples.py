"""The scripts in examples/ run, and their models are useful."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
CHECKS = {
    "credit_scoring": lambda names: names["model"].evaluate(names["applications"])["gini"] > 0.45,
    "panel_forecasting": lambda names: names["model"].evaluate(names["future"])["wape"] < 0.12,
    "insurance_pricing": lambda names: names["frequency"].evaluate(names["test"])["gini"] > 0.1,
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example_runs(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
    if check := CHECKS.get(path.stem):
        assert check(names)
