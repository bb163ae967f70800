"""The HTML report: reads the data once, computes each section and renders `template.html`."""

import html
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.boosting.data_splits import describe_temporal_caveat
from gbdt_fast.dataset.column import CATEGORY, DATE
from gbdt_fast.dataset.scan import DEFAULT_SAMPLE_SIZE, Chunk, sample_chunk_rows
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError, emit_data_warnings, require_extra
from gbdt_fast.explain.effects import compute_mean_absolute_shap
from gbdt_fast.explain.interactions import InteractionExplainer
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.formatting import format_count, format_value
from gbdt_fast.metadata_columns import MetadataUsage
from gbdt_fast.objectives.metrics import METRICS, ScoredRows
from gbdt_fast.prediction import Predictor
from gbdt_fast.report import charts, statistics, summary
from gbdt_fast.report.drift import Drift, DriftAccumulator
from gbdt_fast.report.leakage import find_suspected_leaks
from gbdt_fast.settings import RANKING

with require_extra("plots"):
    import jinja2

# The number of top-ranked columns or pairs in each section.
_MAX_IMPORTANCE_COLUMNS = 15
_MAX_DEPENDENCE_COLUMNS = 6
_MAX_SEGMENTED_COLUMNS = 4
_MAX_LEAKAGE_CANDIDATES = 3
_MAX_LISTED_PAIRS = 6
_MAX_CHARTED_PAIRS = 3

_MAX_CONFUSION_CLASSES = 30
_INTERACTION_SAMPLE_SIZE = 256
"""Interaction values and two-column grids cost much more per row than SHAP values."""

# Bounds on the sample that is held in memory, in rows and in rows times features.
_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_VALUES = 1 << 22

_TRAINING_DATA_CAVEAT = "These are the model's training rows, so the metrics are optimistic"


class Report:
    """The self-contained HTML page that `Model.report` returns.

    The page loads no external resources and runs no scripts. A notebook displays it in a sandboxed
    iframe, which isolates its styles.

    Attributes:
        html: The complete HTML document, as a string.
    """

    def __init__(self, page: str) -> None:
        self.html = page

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'

    def __repr__(self) -> str:
        return "<Report: display it in a notebook, or write its .html to a file>"


class _ReportData(NamedTuple):
    """The results of one pass over the data. The scored rows are None if it has no target."""

    n_rows: int
    sample: Chunk
    """The rows for segments and time periods. Unless the data is large, it is all the rows."""
    scored: ScoredRows | None
    scored_sample: ScoredRows | None
    drift: Drift | None


def render_report(
    model: Predictor,
    evaluated_model: Predictor,
    data: Any,
    data_description: str = "",
    row_indices: Array | None = None,
) -> Report:
    """Render the report for `model` on `data`, or on the sorted `row_indices` of it.

    `evaluated_model` makes the predictions, and has the options for reading `data`. It is `model`,
    or a counterpart that was trained without those rows. `data_description` follows the row count
    in the text, as in "300 rows of data.csv".
    """
    report_data = _read_data(evaluated_model, data, row_indices)
    shap_sample, shap_rows = sample_chunk_rows([report_data.sample])
    shap_values = TreeExplainer(evaluated_model).compute_shap_values(shap_sample)
    importances = compute_mean_absolute_shap(shap_values)
    ranked_columns = np.argsort(-importances, kind="stable")[: np.count_nonzero(importances)]
    plottable_columns = [
        index for index in ranked_columns.tolist() if _can_plot_column(model, shap_sample, index)
    ]
    dependence_charts = [
        chart
        for index in plottable_columns[:_MAX_DEPENDENCE_COLUMNS]
        for chart in charts.render_dependence_charts(evaluated_model, shap_sample, index)
    ]
    page = _load_template().render(
        model=summary.describe_model(model),
        settings=summary.get_non_default_settings(model),
        data_description=f"{format_count(report_data.n_rows, 'row')} {data_description}".strip(),
        evaluation=_build_evaluation(evaluated_model, report_data, plottable_columns, shap_rows),
        overview_charts=list(_render_overview_charts(evaluated_model, report_data)),
        drift=report_data.drift,
        importances=[
            (model.schema.names[index], float(importances[index]))
            for index in ranked_columns[:_MAX_IMPORTANCE_COLUMNS]
        ],
        dependence_charts=dependence_charts,
        interactions=_build_interactions(evaluated_model, shap_sample),
    )
    return Report(page)


def _read_data(model: Predictor, data: Any, row_indices: Array | None) -> _ReportData:
    """Score, sample and bin the rows for drift in a single pass."""
    scan = model.open_scan(
        data, MetadataUsage.PREDICTION, MetadataUsage.EVALUATION, needs_target=False
    )
    if scan.has_empty_targets():
        scan = model.open_scan(data, MetadataUsage.PREDICTION)
    drift_accumulator = None
    if model.training_summary.drift_profile and row_indices is None:
        drift_accumulator = DriftAccumulator(model)
    rows_within_budget = _MAX_SAMPLE_VALUES // model.schema.n_features
    sample_size = int(np.clip(rows_within_budget, DEFAULT_SAMPLE_SIZE, _MAX_SAMPLE_ROWS))

    def accumulate_drift(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            if drift_accumulator:
                drift_accumulator.add_chunk(chunk)
            yield chunk

    scored = scored_sample = None
    if "target" in scan.metadata_reader.column_names:
        scored, (sample, sampled_rows) = model.score_and_consume(
            lambda chunks: sample_chunk_rows(accumulate_drift(chunks), row_indices, sample_size),
            scan,
            row_indices,
        )
        if row_indices is not None:  # `scored` has only the selected rows.
            sampled_rows = row_indices.searchsorted(sampled_rows)
        scored_sample = scored.take(sampled_rows)
    else:
        sample, _ = sample_chunk_rows(accumulate_drift(scan), None, sample_size)
        emit_data_warnings(scan.warnings)
    if len(sample.features) == 0:
        raise InputError("`data` has no rows")
    return _ReportData(
        n_rows=(scored or scan).metadata.n_rows,
        sample=sample,
        scored=scored,
        scored_sample=scored_sample,
        drift=drift_accumulator.compute_drift(scan) if drift_accumulator else None,
    )


def _build_evaluation(
    model: Predictor, report_data: _ReportData, ranked_columns: list[int], leakage_rows: Array
) -> dict[str, Any] | None:
    """Return the template's values that require the target, or None if the data has no target.

    `leakage_rows` indexes the rows of the sample on which leakage is tested.
    """
    scored = report_data.scored
    scored_sample = report_data.scored_sample
    if scored is None or scored_sample is None:
        return None
    features = report_data.sample.features
    suspected_leaks = find_suspected_leaks(
        model,
        features[leakage_rows],
        scored_sample.metadata.target[leakage_rows],
        ranked_columns[:_MAX_LEAKAGE_CANDIDATES],
    )
    classes = model.target.classes
    confusion_matrix = []
    if classes.ndim == 1 and 2 <= len(classes) <= _MAX_CONFUSION_CLASSES:
        confusion_matrix = statistics.compute_confusion_matrix(model, scored).tolist()
    # Segments would split the queries of a ranking task.
    n_segmented_columns = 0 if model.target.task == RANKING else _MAX_SEGMENTED_COLUMNS
    return {
        "caveats": list(_describe_caveats(model, scored)),
        "suspected_leaks": list(suspected_leaks),
        "is_weighted": len(np.unique(scored.metadata.weight)) > 1,
        "metrics": {
            name: value for name, value in scored.compute_metrics().items() if name in METRICS
        },
        "metrics_by_target": {
            name: target_scored.compute_metrics()
            for name, target_scored in scored.split_by_target().items()
        },
        "baseline_metrics": statistics.compute_baseline_metrics(scored),
        "greater_is_better": {name: metric.greater_is_better for name, metric in METRICS.items()},
        "threshold_table": scored.compute_threshold_table(),
        "threshold": model.target.threshold,
        "confusion_matrix": confusion_matrix,
        "segment_metric": statistics.select_primary_metric(scored),
        "n_segmented_rows": scored_sample.metadata.n_rows,
        "segments_by_column": {
            model.schema.names[index]: statistics.evaluate_segments(
                model, scored_sample, features[:, index], index
            )
            for index in ranked_columns[:n_segmented_columns]
        },
    }


def _describe_caveats(model: Predictor, scored: ScoredRows) -> Iterator[str]:
    """Yield the reasons why the metrics may overstate the performance on new data."""
    if model.training_summary.target_checksum == zlib.crc32(scored.metadata.target.tobytes()):
        yield _TRAINING_DATA_CAVEAT
    if caveat := describe_temporal_caveat(model.schema, "time" in model.metadata_columns):
        yield caveat.replace("`", "")


def _build_interactions(model: Predictor, shap_sample: Chunk) -> dict[str, Any]:
    """Return the template's values for the strongest pairs of columns."""
    sample, _ = sample_chunk_rows([shap_sample], sample_size=_INTERACTION_SAMPLE_SIZE)
    strength_by_pair = InteractionExplainer(model).rank_column_pairs(sample, _MAX_LISTED_PAIRS)
    names = model.schema.names
    return {
        "strengths": [
            (f"{names[first]} with {names[second]}", strength)
            for (first, second), strength in strength_by_pair.items()
        ],
        "charts": [
            charts.render_interaction_chart(model, sample, pair)
            for pair in list(strength_by_pair)[:_MAX_CHARTED_PAIRS]
            if all(_can_plot_column(model, sample, index) for index in pair)
        ],
    }


def _render_overview_charts(model: Predictor, report_data: _ReportData) -> Iterator[charts.Chart]:
    """Yield the evaluation charts, or histograms if there is no target, and then time charts."""
    sample = report_data.sample
    if report_data.scored_sample is None:
        target = None
        weights = np.ones(len(sample.features))
    else:
        target = report_data.scored_sample.metadata.target
        weights = report_data.scored_sample.metadata.row_weights
    pairs = statistics.pair_predictions_with_targets(
        model, model.compute_raw_scores(sample), target
    )
    if report_data.scored is None:
        yield from map(charts.render_prediction_histogram, pairs)
    else:
        yield from charts.render_evaluation_charts(model, report_data.scored)
    time_index = _find_time_column(model, sample)
    if time_index is not None:
        column = model.schema.columns[time_index]
        for pair in pairs:
            yield charts.render_time_chart(column, sample.features[:, time_index], pair, weights)


def _find_time_column(model: Predictor, sample: Chunk) -> int | None:
    """Return the index of the first `time` column if it can be plotted, or else of a date."""
    columns = model.schema.columns
    time_name = model.metadata_columns.get("time", [None])[0]
    candidates = [
        index
        for index, column in enumerate(columns)
        if column.name == time_name and column.kind != CATEGORY
    ]
    candidates += [index for index, column in enumerate(columns) if column.kind == DATE]
    return next((index for index in candidates if _can_plot_column(model, sample, index)), None)


def _can_plot_column(model: Predictor, sample: Chunk, index: int) -> bool:
    column = model.schema.columns[index]
    if column.is_pure_text:
        return False
    return bool(column.categories or np.isfinite(sample.features[:, index]).any())


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_value"] = format_value
    return environment.get_template("template.html")
