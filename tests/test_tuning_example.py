"""The manual's tuning example, which is too slow to run at its documented size."""

import pytest

import gbdt_fast as gf
from gbdt_fast.cli.demo import customers
from tests.test_docs import ROOT, extract_code_blocks


@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
def test_tuning_example_starts_from_the_default_model():
    (code,) = extract_code_blocks(ROOT / "docs/training.md", "py")
    table = customers(60, seed=1).select("months", "support_calls", "churned")
    namespace = {"gf": gf, "table": table}
    exec(code.replace("n_trials=8", "n_trials=1"), namespace)
    default_loss = gf.cross_validate(table, "churned", folds=3).scores["log_loss"]
    assert namespace["study"].best_value == default_loss
    assert namespace["tuned"].trees_frame().equals(gf.train(table, "churned").trees_frame())
