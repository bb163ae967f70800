"""Draw the speed-ups in a results file: `python -m bench.chart RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.libraries import OURS
from bench.test_shapes import CASES
from gbdt_fast.plots import BLUE, GRAY


def compute_speedup(results: list[dict], step: str, case: str) -> float:
    """Return the fastest peer's time over ours, or 0 if the case was not run."""
    names = (f"{step} {case}", f" rows, {case}")
    rows = [row for row in results if row["case"].startswith(step) and row["case"].endswith(names)]
    ours = [row["seconds"] for row in rows if row["library"] == OURS]
    peers = [row["seconds"] for row in rows if row["library"] != OURS and row["is_peer"]]
    return min(peers) / ours[0] if ours and peers else 0.0


def main(results_path: str, chart_path: str) -> None:
    results = json.loads(Path(results_path).read_text())
    cases = [case for case in CASES if compute_speedup(results, "Fit", case)]
    figure = Figure((9, 4), layout="constrained")
    for step, ax in zip(("Fit", "Predict"), figure.subplots(1, 2, sharey=True), strict=True):
        ratios = [compute_speedup(results, step, case) for case in cases]
        bars = ax.barh([case.removeprefix("huge ") for case in cases], ratios, color=BLUE)
        ax.bar_label(
            bars, [f"{ratio:.1f}x" if ratio else "not timed" for ratio in ratios], padding=3
        )
        ax.axvline(1, color=GRAY, linestyle=":")
        ax.set(
            title=step, xlabel="times the speed of the fastest peer", ylim=(len(cases) - 0.4, -0.6)
        )
        ax.margins(x=0.12)
        ax.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(chart_path, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
