"""The `gbdt-fast` command."""

import contextlib
import csv
import errno
import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.cli.main import run_command
from gbdt_fast.cli.options import replace_names_with_flags, to_flag
from gbdt_fast.formatting import format_table
from gbdt_fast.io import delimited
from gbdt_fast.progress import ProgressDisplay
from gbdt_fast.settings import SETTING_SPECS
from tests.tables import make_customers, run_python

TABLE = make_customers().with_columns(id=pl.int_range(1500).cast(pl.String).str.zfill(6) + "-A")
TRAIN_COMMAND = (
    "train",
    "data.csv",
    "--target",
    "status",
    "--drop",
    "spend",
    "--n-estimators",
    "8",
)


@pytest.fixture(autouse=True)
def _write_training_csv(tmp_path):
    TABLE.write_csv(tmp_path / "data.csv")


def test_train_prints_inferred_columns_and_matches_the_python_api(run_cli):
    lines = [
        " ".join(line.split())
        for line in run_cli(*TRAIN_COMMAND, "--output", "m.gbdt").splitlines()
    ]
    assert {
        "Read 1,500 rows",
        "joined date",
        "plan category 3 categories",
        "spend dropped",
        "status target",
    } <= set(lines)
    assert any(line.startswith("id category unused: an id") for line in lines)
    assert any("the positive class is 'Stayed'" in line for line in lines)
    assert "Training: round 1 of 8" in run_cli.errors
    expected = gf.train(TABLE, "status", drop=["spend", "id"], n_estimators=8)
    assert_array_equal(gf.load("m.gbdt").predict_raw(TABLE), expected.predict_raw(TABLE))


def test_parameter_names_in_messages_are_replaced_with_flags():
    message = "set `max_leaves`, `intervals`=True or `combinations`=False, not `other`=False"
    assert (
        replace_names_with_flags(message)
        == "set --max-leaves, --intervals or --no-combinations, not `other`=False"
    )


def test_every_setting_has_a_flag(run_cli):
    help_tokens = run_cli("train", "--help").split()
    assert all(to_flag(name) in help_tokens for name in SETTING_SPECS)
    flags = (
        "--monotone-constraints age=1,bill=-1 --interaction-constraints age,bill "
        "--interaction-constraints plan"
    )
    flags += (
        " --class-weight Churned=2 --metric auc,log_loss --valid data.csv "
        "--no-random-thresholds --json"
    )
    settings = json.loads(run_cli(*TRAIN_COMMAND, *flags.split()))["settings"]
    assert settings["monotone_constraints"] == {"age": 1, "bill": -1}
    assert (settings["metric"], settings["class_weight"]) == (["auc", "log_loss"], {"Churned": 2})


def test_predict_preserves_row_order_across_chunks(run_cli, monkeypatch):
    run_cli(*TRAIN_COMMAND)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES_PER_COLUMN", 1)
    predict_command = ("predict", "model.gbdt", "data.csv", "--keep", "id,bill")
    model = gf.load("model.gbdt")
    output = pl.read_csv(io.StringIO(run_cli(*predict_command, "--raw", "--explain")))
    assert output.columns[:6] == [
        "id",
        "bill",
        "prediction",
        "probability_Churned",
        "probability_Stayed",
        "raw",
    ]
    assert output.select("id", "bill").equals(TABLE.select("id", "bill"))
    assert_array_equal(output["prediction"], model.predict(TABLE))
    assert_allclose(output.select("^shap_.*$").sum_horizontal(), output["raw"])
    for name, read_frame in (("out.parquet", pl.read_parquet), ("out.tsv.gz", gf.read_table)):
        run_cli(*predict_command, "--output", name)
        assert_array_equal(read_frame(name)["probability_Stayed"], model.predict_proba(TABLE)[:, 1])
    assert json.loads(run_cli(*predict_command, "--json").splitlines()[-1])["id"] == "001499-A"


def test_predict_keeps_a_row_of_missing_values_but_skips_blank_lines(run_cli, tmp_path):
    run_cli(
        "train", "data.csv", "--target", "spend", "--features", "age,bill", "--n-estimators", "3"
    )
    (tmp_path / "new.csv").write_text("age,bill\n30,900\n,\n\n40,1000\n")
    assert len(run_cli("predict", "model.gbdt", "new.csv").splitlines()) == 4


def test_quantiles_intervals_and_custom_loss(run_cli, tmp_path):
    train_command = (
        "train",
        "data.csv",
        "--target",
        "spend",
        "--n-estimators",
        "5",
        "--output",
        "m.gbdt",
    )
    run_cli(*train_command, "--quantile", "0.1,0.9")
    assert run_cli("predict", "m.gbdt", "data.csv").startswith("quantile_0.1,quantile_0.9\n")
    (tmp_path / "my_losses.py").write_text(
        "def squared(target, scores):\n    return scores - target, 1.0\n"
    )
    run_cli(*train_command, "--intervals", "--loss", "my_losses:squared")
    assert run_cli("predict", "m.gbdt", "data.csv", "--coverage", "0.8").startswith(
        "prediction,lower,upper\n"
    )


def test_evaluate_cv_and_inspect_report_results(run_cli):
    run_cli(*TRAIN_COMMAND)
    result = json.loads(run_cli("evaluate", "model.gbdt", "data.csv", "--json"))
    assert result["metrics"] == gf.load("model.gbdt").evaluate(TABLE)
    assert all(
        expected_text in run_cli("evaluate", "model.gbdt", "data.csv")
        for expected_text in ("precision", "does not measure the future")
    )
    assert "3 folds (forward in time)" in run_cli(
        "cv", *TRAIN_COMMAND[1:], "--folds", "3", "--time", "joined", "--output", "folds.csv"
    )
    assert pl.read_csv("folds.csv")["fold"].value_counts().height == 4
    assert (
        json.loads(run_cli("cv", *TRAIN_COMMAND[1:], "--folds", "plan", "--json"))["split"]
        == "3 folds (as given)"
    )
    assert "8 rounds" in run_cli("inspect", "model.gbdt")
    assert run_cli("inspect", "model.gbdt", "--tree", "0").startswith("if ")
    assert json.loads(run_cli("inspect", "data.csv", "--json"))["columns"][4]["kind"] == "date"


def test_imported_model_exports_to_json_and_onnx(run_cli, tmp_path):
    import lightgbm

    lightgbm.train(
        {"verbose": -1},
        lightgbm.Dataset(TABLE["age", "bill"].to_pandas(), TABLE["spend"].to_numpy()),
        3,
    ).save_model("lgb.txt")
    assert "3 rounds, 2 columns" in run_cli("import", "lgb.txt", "--output", "m.gbdt")
    run_cli("export", "m.gbdt", "--output", "m.json")
    run_cli("export", "m.gbdt", "--output", "m.onnx")
    assert len(json.loads((tmp_path / "m.json").read_text())["trees"]) == 3
    assert b"TreeEnsemble" in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(
    ("command_line", "exit_code", "expected_text"),
    [
        ("train data.csv --target staus", 1, "did you mean 'status'"),
        ("train data.csv", 1, "--target is required"),
        ("train nonexistent.csv --target y", 1, "no such file"),
        ("train . --target y", 1, "not a directory of Parquet files"),
        ("train data.csv --target id", 1, "too many for classification"),
        (
            "train data.csv --target status --max-leaves many",
            1,
            "--max-leaves must be an integer",
        ),
        ("train data.csv --target status --num-leaves 3", 2, "did you mean --max-leaves"),
        ("train data.csv --target status --weight plan", 1, "line 2"),
        ("train data.csv --target status --loss nonexistent:loss", 1, "cannot import"),
        ("train data.csv --target status --output ./data.csv", 1, "is an input"),
        ("train *.csv --target status --report data.csv", 1, "is an input"),
        ("train data.csv --target status --output no/m.gbdt", 1, "directory is missing"),
        ("predict data.csv data.csv", 1, "not a gbdt-fast model"),
        ("evaluate nonexistent.gbdt data.csv", 1, "nonexistent.gbdt"),
        ("predict", 2, "Missing argument"),
    ],
)
def test_user_error_prints_one_line_and_writes_no_file(
    run_cli, tmp_path, command_line, exit_code, expected_text
):
    error = run_cli(*command_line.split(), code=exit_code)
    assert error.startswith("error: ")
    assert expected_text in error
    assert error.count("\n") == 1
    assert os.listdir(tmp_path) == ["data.csv"]


def test_failed_prediction_and_default_model_path_do_not_overwrite_files(run_cli, tmp_path):
    run_cli(*TRAIN_COMMAND)
    assert "model-2.gbdt" in run_cli(*TRAIN_COMMAND)
    (tmp_path / "out.csv").write_text("previous content")
    TABLE.with_columns(plan=pl.lit("Weekly")).write_csv("new.csv")
    assert "Weekly" in run_cli(
        "predict", "model.gbdt", "new.csv", "-o", "out.csv", "--on-unknown", "error", code=1
    )
    assert (tmp_path / "out.csv").read_text() == "previous content"
    assert len(os.listdir(tmp_path)) == 5


def test_formulas_markup_and_control_sequences_are_escaped(run_cli):
    cells = ["=cmd()", "+1+1", "@sum", "-2+3", "-5.5", "[red]"] * 20
    pl.DataFrame(
        {"=name": cells, "[bold]\x1b[2J": np.arange(120) // 2, "y": ["-a", "\x1b[31mb"] * 60}
    ).write_csv("special.csv")
    output = run_cli("train", "special.csv", "--target", "y", "--n-estimators", "2")
    assert "[bold]\\x1b[2J" in output
    assert "\x1b" not in output
    rows = list(
        csv.reader(
            io.StringIO(run_cli("predict", "model.gbdt", "special.csv", "--keep", "=name", "--raw"))
        )
    )
    assert [row[0] for row in rows[:7]] == [
        "'=name",
        "'=cmd()",
        "'+1+1",
        "'@sum",
        "'-2+3",
        "-5.5",
        "[red]",
    ]
    assert rows[1][1] == "'-a"
    assert min(float(row[-1]) for row in rows[1:]) < 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_sigint_saves_completed_rounds_to_a_separate_file(tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "gbdt_fast",
        *TRAIN_COMMAND[:-1],
        "10000000",
        "--learning-rate",
        "1e-6",
        "--output",
        "m.gbdt",
    ]
    with subprocess.Popen(
        arguments,
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(text for text in process.stderr if text.startswith("Training"))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert gf.load(tmp_path / "m.interrupted.gbdt").n_rounds >= 1
    assert not (tmp_path / "m.gbdt").exists()


def test_interrupted_model_is_saved_after_the_terminal_is_closed(tmp_path, monkeypatch):
    class ClosedTerminal(io.StringIO):
        def write(self, _):
            raise OSError(errno.EIO, "Input/output error")

    def interrupt_training(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ProgressDisplay, "__call__", interrupt_training)
    monkeypatch.setattr(sys, "stderr", ClosedTerminal())
    with contextlib.suppress(OSError):
        run_command(list(TRAIN_COMMAND))
    assert gf.load("model.interrupted.gbdt").n_rounds == 1


def test_tables_align_wide_characters_and_keep_long_names_whole():
    rows = [("\u540d\u524d", 1200, "[bold]"), ("x" * 61, 0.5, "y" * 200)]
    assert format_table(rows) == [
        "  \u540d\u524d" + " " * 57 + "  1,200  [bold]",
        "  " + "x" * 61 + "  0.5    " + "y" * 200,
    ]


def test_demo_model_beats_the_constant_baseline(run_cli):
    output = run_cli("demo", "--rows", "5000")
    model_loss, baseline_loss = next(
        line.split()[1:] for line in reversed(output.splitlines()) if "log_loss" in line
    )
    assert float(model_loss) < 0.9 * float(baseline_loss)
    assert "read and bin" in output


def test_help_and_array_prediction_avoid_heavy_imports(tmp_path):
    gf.train(np.arange(99.0)[:, None], np.arange(99), n_estimators=1).save(tmp_path / "m.gbdt")
    code = """
        import sys
        from gbdt_fast.cli.main import run_command
        run_command(["--help"])
        assert "numpy" not in sys.modules
        import gbdt_fast as gf, numpy as np
        gf.load("m.gbdt").predict(np.zeros((100, 1)))
        print({"polars", "sklearn", "pandas"} & set(sys.modules))
    """
    assert "set()" in run_python(code, tmp_path)


def test_data_is_read_from_standard_input(run_cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TABLE.write_csv().encode())))
    run_cli("train", "-", *TRAIN_COMMAND[2:], "--output", "m.gbdt")
    assert run_cli("predict", "m.gbdt", "-") == run_cli("predict", "m.gbdt", "data.csv")


def test_terminal_output_is_escaped_and_write_errors_print_one_line(run_cli, monkeypatch):
    run_cli(*TRAIN_COMMAND, "--output", "m.gbdt")
    TABLE[:1].with_columns(id=pl.lit("\x1b[2J")).write_csv("new.csv")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\\x1b[2J," in run_cli("predict", "m.gbdt", "new.csv", "--keep", "id")

    def raise_compute_error(*_, **__):
        raise pl.exceptions.ComputeError("no space left\nand more")

    monkeypatch.setattr(pl.LazyFrame, "sink_parquet", raise_compute_error)
    error = run_cli("predict", "m.gbdt", "new.csv", "--output", "out.parquet", code=1)
    assert error == "error: cannot write out.parquet: no space left\n"
    monkeypatch.setattr("sys.stdout", None)
    assert "standard output is closed" in run_cli("predict", "m.gbdt", "new.csv", code=1)


def test_keyboard_interrupt_during_import_exits_without_traceback():
    code = """
        import sys
        class InterruptingFinder:
            def find_spec(self, name, *_):
                if name == "typer":
                    raise KeyboardInterrupt
        sys.meta_path.insert(0, InterruptingFinder())
        from gbdt_fast.cli.main import main
        try:
            main()
        except SystemExit as system_exit:
            print(system_exit.code)
    """
    assert run_python(code) == "130\n"
