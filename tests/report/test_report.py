"""The HTML report, and the notebook summary."""

import html.parser

import numpy as np
import polars as pl
import pytest

import gbdt_fast as gf
from tests.report.tables import MARKUP_NAME, MARKUP_TABLE
from tests.tables import make_customers


class ParsedPage(html.parser.HTMLParser):
    """The tags, external links and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.external_links = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.external_links += [
            value
            for name, value in attrs
            if name.endswith(("href", "src")) and not value.startswith("#")
        ]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("target", "dropped_column", "task_sections"),
    [
        (
            "status",
            "spend",
            ["ROC curve", "Calibration", "Lift", "recall by threshold", "Confusion matrix"],
        ),
        ("plan", "status", ["ROC curve", "Confusion matrix"]),
        ("spend", "status", ["Residuals", "Means by decile of the prediction"]),
    ],
)
def test_report_is_complete_self_contained_and_escaped(
    run_cli, tmp_path, target, dropped_column, task_sections
):
    MARKUP_TABLE.write_csv("data.csv")
    flags = ["--n-estimators", "30", "--early-stopping-rounds", "9", "--report", "report.html"]
    run_cli("train", "data.csv", "--target", target, "--drop", dropped_column, *flags)
    page = ParsedPage(tmp_path / "report.html")
    for expected_text in (
        *task_sections,
        "Learning curve",
        "constant baseline",
        "Performance by segment",
        "Feature interactions",
        "Actual vs. predicted over time",
        "300 rows held out",
        "does not measure the future",
        MARKUP_NAME,
    ):
        assert expected_text in page.text
    assert "almost perfectly" not in page.text
    assert not page.external_links
    assert not {"script", "img"} & page.tags


def test_report_without_target_shows_drift_and_omits_metrics(tmp_path):
    model = gf.train(MARKUP_TABLE, "spend", drop=["status"], n_estimators=30)
    rows = MARKUP_TABLE.drop("spend").with_columns(pl.col(MARKUP_NAME) * 100)
    report = model.report(rows, tmp_path / "report.html")
    page = ParsedPage(tmp_path / "report.html")
    for expected_text in (
        "not evaluated",
        f"threshold 0.25: {MARKUP_NAME!r}",
        "joined: trend",
        "joined: weekday",
    ):
        assert expected_text in page.text
    assert "constant baseline" not in page.text
    assert not {"script", "img"} & page.tags
    iframe_source = report._repr_html_().split('srcdoc="')[1].split('"')[0]
    assert html.unescape(iframe_source) == report.html


def test_report_treats_empty_target_column_as_no_target():
    table = make_customers(300).drop("spend").to_pandas()
    model = gf.train(table, "status", n_estimators=3)
    assert "Model performance" in model.report(table).html
    assert "Model performance" not in model.report(table.assign(status=None)).html


def test_multi_output_report_shows_each_target():
    table = make_customers(300).select("plan", "age", "bill", "spend")
    page = gf.train(table, ["bill", "spend"], n_estimators=3).report(table).html
    assert "averaged over the targets" in page
    for target in ("bill", "spend"):
        assert f"<tr><th>{target}</th><td>" in page
        assert f"Residuals: {target}" in page


def test_report_warns_of_target_leakage(run_cli, tmp_path):
    leaking_column = (pl.col("status") == "Churned") * pl.col("spend")
    MARKUP_TABLE.with_columns(refund=leaking_column).write_csv("data.csv")
    run_cli("train", "data.csv", "--target", "status", "--n-estimators", "5")
    run_cli("report", "model.gbdt", "data.csv", "--output", "report.html")
    page = ParsedPage(tmp_path / "report.html")
    assert "refund alone predicts the target almost perfectly" in page.text


def test_notebook_summary_escapes_column_names():
    model = gf.train({"<script>": np.arange(99), "y": np.arange(99)}, "y", n_estimators=1)
    summary = model._repr_html_()
    assert "&lt;script&gt; 100%" in summary
    assert "<script>" not in summary
