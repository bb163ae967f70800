"""The report's charts, as inline SVG. Their text stays text, which the browser renders."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.dataset.column import Column
from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import require_extra
from gbdt_fast.explain.effects import (
    Dependence,
    compute_partial_dependence,
    decode_feature_values,
    find_date_part_features,
)
from gbdt_fast.objectives.metrics import (
    ClassificationCurve,
    ScoredRows,
    compute_classification_curve,
)
from gbdt_fast.prediction import Predictor
from gbdt_fast.report.plotting import (
    BLUE,
    GRAY,
    ORANGE,
    configure_x_ticks,
    draw_learning_curve,
    draw_partial_dependence,
    format_label,
)
from gbdt_fast.report.statistics import (
    MAX_CHARTED_TARGETS,
    GroupMeans,
    PredictedVsActual,
    compute_decile_means,
    compute_period_means,
)
from gbdt_fast.settings import CLASSIFICATION, REGRESSION

with require_extra("plots"):
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type _DrawFunction = Callable[[Axes], object]

_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gbdt-fast",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
}
_MAX_PLOTTED_POINTS = 600
"""Bounds the points of an ROC curve or a scatter plot, and so the size of the page."""
_DEPENDENCE_GRID_POINTS = 15
_PAIR_GRID_POINTS = 10
_MIN_DATE_PART_EFFECT = 0.15
"""A date part gets a chart if its effect spans this fraction of the date's common y range."""
_TICKS_BY_DATE_PART = {
    "weekday": (range(7), ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
    "month": (range(1, 13), list("JFMAMJJASOND")),
}


class Chart(NamedTuple):
    """A rendered chart. The template reads these attributes."""

    title: str
    caption: str
    svg: str


def _render_chart(title: str, caption: str, draw: _DrawFunction) -> Chart:
    buffer = io.StringIO()
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # The browser's fonts render the text, so a glyph that Matplotlib's font lacks is harmless.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((4.4, 3.0), layout="constrained")
        draw(figure.subplots())
        empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=empty_metadata)
    svg_element = re.sub(r"^.*?(?=<svg)", "", buffer.getvalue(), count=1, flags=re.DOTALL)
    return Chart(title, caption, svg_element)


def render_evaluation_charts(model: Predictor, scored: ScoredRows) -> Iterator[Chart]:
    """Yield the learning curve, if there is a history, and the evaluation charts of the task."""
    if model.training_summary.history:
        yield _render_learning_curve(model)
    scored_by_target = scored.split_by_target() or {"": scored}
    for target_name, target_scored in list(scored_by_target.items())[:MAX_CHARTED_TARGETS]:
        title_suffix = f": {target_name}" if target_name else ""
        if model.target.task == CLASSIFICATION:
            yield from _render_classification_charts(target_scored, title_suffix)
        elif model.target.task == REGRESSION:
            yield from _render_regression_charts(target_scored, title_suffix)


def _render_learning_curve(model: Predictor) -> Chart:
    summary = model.training_summary
    if summary.is_trial_history:
        caption = (
            "From a tuning trial on holdout rows. The final model has more rounds and a lower "
            "learning rate."
        )
    else:
        caption = f"Measured during training, on {summary.validation.get('split', 'holdout rows')}."
    return _render_chart("Learning curve", caption, partial(draw_learning_curve, model))


def _render_classification_charts(scored: ScoredRows, title_suffix: str) -> Iterator[Chart]:
    metadata = scored.metadata
    weights = metadata.row_weights
    probabilities = scored.predictions.reshape(metadata.n_rows, -1)
    n_outputs = probabilities.shape[1]
    is_binary = n_outputs == 1
    is_in_class = metadata.target[:, None] == ([1] if is_binary else np.arange(n_outputs))
    curves = [
        compute_classification_curve(is_in_class[:, output], weights, probabilities[:, output])
        for output in range(n_outputs)
    ]
    # A curve is undefined unless it has both positive and negative rows.
    curves = [curve for curve in curves if curve.true_positives[-1] and curve.false_positives[-1]]
    one_vs_rest_note = "" if is_binary else " One line per class, one-vs-rest."
    yield _render_chart(
        f"ROC curve{title_suffix}",
        f"Closer to the top left is better.{one_vs_rest_note}",
        partial(_draw_roc_curves, curves),
    )
    top_classes = np.arange(metadata.n_rows), probabilities.argmax(axis=1)
    means = compute_decile_means(probabilities[top_classes], is_in_class[top_classes], weights)
    top_class_note = "" if is_binary else " For each row's most probable class."
    yield _render_chart(
        f"Calibration{title_suffix}",
        f"Calibrated probabilities lie on the diagonal.{top_class_note}",
        partial(_draw_calibration_curve, means),
    )
    yield _render_chart(
        f"Lift{title_suffix}",
        f"Positive rate of the highest-scoring rows, relative to all rows.{one_vs_rest_note}",
        partial(_draw_lift_curves, curves),
    )


def _render_regression_charts(scored: ScoredRows, title_suffix: str) -> Iterator[Chart]:
    target = scored.metadata.target
    weights = scored.metadata.row_weights
    all_outputs = scored.predictions.reshape(scored.metadata.n_rows, -1)
    predictions = all_outputs[:, all_outputs.shape[1] // 2]  # The middle of multiple quantiles.
    yield _render_chart(
        f"Residuals{title_suffix}",
        "Actual minus predicted, for a sample of the rows.",
        partial(_draw_residuals, predictions, target),
    )
    yield _render_chart(
        f"Actual vs. predicted{title_suffix}",
        "Means by decile of the prediction.",
        partial(_draw_decile_means, compute_decile_means(predictions, target, weights)),
    )
    if target.min() >= 0 and target.any():  # A ratio of means is meaningless with mixed signs.
        yield _render_chart(
            f"Lift{title_suffix}",
            "Mean target of the rows with the highest predictions, relative to all rows.",
            partial(
                _draw_lift_curves, [compute_classification_curve(target, weights, predictions)]
            ),
        )


def render_prediction_histogram(values: PredictedVsActual) -> Chart:
    """Render the distribution of the predictions."""

    def draw(ax: Axes) -> None:
        lower, upper = np.quantile(values.predicted, [0.001, 0.999])
        margin = 1e-6 * abs(upper)
        if not margin and lower == upper:
            margin = 0.5  # A histogram needs a range of nonzero width.
        ax.hist(values.predicted, 30, range=(lower - margin, upper + margin), color=BLUE)
        ax.set(xlabel=format_label(values.label), ylabel="sampled rows")

    return _render_chart("Prediction distribution", "", draw)


def render_time_chart(
    column: Column, times: Array, values: PredictedVsActual, weights: Array
) -> Chart:
    """Render the mean prediction by period, and the mean target if it is known."""
    mean_times, means = compute_period_means(times, values, weights)
    x_values = decode_feature_values(column, mean_times)
    has_target = not np.isnan(means.actual).all()

    def draw(ax: Axes) -> None:
        if has_target:
            ax.plot(x_values, means.actual, marker=".", color=BLUE, label="actual")
        ax.plot(x_values, means.predicted, marker=".", color=ORANGE, label="predicted")
        ax.set(xlabel=format_label(column.name), ylabel=format_label(values.label, 30))
        configure_x_ticks(x_values, ax)
        ax.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)

    title = "Actual vs. predicted over time" if has_target else "Predictions over time"
    return _render_chart(title, "Means by period.", draw)


def render_dependence_charts(model: Predictor, sample: Chunk, column_index: int) -> Iterator[Chart]:
    """Yield a column's partial dependence. A date has charts for its trend and for its parts."""
    name = model.schema.names[column_index]
    dependence = compute_partial_dependence(model, sample, [column_index], _DEPENDENCE_GRID_POINTS)
    if date_part_features := find_date_part_features(model.schema, column_index):
        yield from _render_date_charts(model, sample, name, dependence, date_part_features)
    else:
        yield _render_chart(name, "", partial(draw_partial_dependence, model, dependence))


def _render_date_charts(
    model: Predictor,
    sample: Chunk,
    column_name: str,
    trend: Dependence,
    date_part_features: dict[str, int],
) -> Iterator[Chart]:
    """Yield the trend and each date part with a substantial effect, on a common y range."""
    used_features = set(model.forest.split_nodes["feature"].tolist())
    date_parts = {
        kind: compute_partial_dependence(model, sample, [feature], _DEPENDENCE_GRID_POINTS)
        for kind, feature in date_part_features.items()
        if feature in used_features
    }
    dependences = [trend, *date_parts.values()]
    y_min = np.min([dependence.predictions.min() for dependence in dependences])
    y_max = np.max([dependence.predictions.max() for dependence in dependences])
    y_range = y_max - y_min

    def draw(dependence: Dependence, kind: str | None, ax: Axes) -> None:
        draw_partial_dependence(model, dependence, ax)
        if y_range > 0:
            ax.set_ylim(y_min - y_range / 20, y_max + y_range / 20)
        if kind in _TICKS_BY_DATE_PART:
            ax.set_xticks(*_TICKS_BY_DATE_PART[kind])

    yield _render_chart(f"{column_name}: trend", "", partial(draw, trend, None))
    for kind, dependence in date_parts.items():
        if np.ptp(dependence.predictions, axis=0).max() >= _MIN_DATE_PART_EFFECT * y_range:
            yield _render_chart(f"{column_name}: {kind}", "", partial(draw, dependence, kind))


def render_interaction_chart(model: Predictor, sample: Chunk, pair: tuple[int, int]) -> Chart:
    """Render the joint partial dependence on a pair of column indices."""
    x_name, y_name = (model.schema.names[index] for index in pair)
    dependence = compute_partial_dependence(model, sample, pair, _PAIR_GRID_POINTS)

    def draw(ax: Axes) -> None:
        draw_partial_dependence(model, dependence, ax)
        ax.set(xlabel=format_label(x_name), ylabel=format_label(y_name, 30))

    return _render_chart(f"{x_name} with {y_name}", "", draw)


def _draw_roc_curves(curves: list[ClassificationCurve], ax: Axes) -> None:
    ax.plot([0, 1], [0, 1], ":", color=GRAY)
    for curve in curves:
        positions = np.linspace(0, len(curve.thresholds) - 1, _MAX_PLOTTED_POINTS)
        indices = np.unique(positions.astype(np.int64))
        ax.plot(
            _normalize_cumulative(curve.false_positives[indices]),
            _normalize_cumulative(curve.true_positives[indices]),
            color=BLUE,
            alpha=1 if len(curves) == 1 else 0.5,
        )
    ax.set(xlabel="false positive rate", ylabel="true positive rate")


def _draw_lift_curves(curves: list[ClassificationCurve], ax: Axes) -> None:
    top_fractions = np.linspace(0.02, 1, 50)
    ax.axhline(1, linestyle=":", color=GRAY)
    for curve in curves:
        row_fractions = _normalize_cumulative(curve.true_positives + curve.false_positives)
        recalls = _normalize_cumulative(curve.true_positives)
        lifts = np.interp(top_fractions, row_fractions, recalls) / top_fractions
        ax.plot(100 * top_fractions, lifts, color=BLUE, alpha=1 if len(curves) == 1 else 0.5)
    ax.set(xlabel="top % of the rows", ylabel="lift")


def _normalize_cumulative(cumulative_sums: Array) -> Array:
    """Scale cumulative sums to end at 1, and prepend 0."""
    return np.append(0, cumulative_sums / cumulative_sums[-1])


def _draw_calibration_curve(means: GroupMeans, ax: Axes) -> None:
    limits = [np.min(means), np.max(means)]
    ax.plot(limits, limits, ":", color=GRAY)
    ax.plot(means.predicted, means.actual, "o-", color=BLUE, markersize=4)
    ax.set(xlabel="predicted probability, by decile", ylabel="observed rate")


def _draw_residuals(predictions: Array, target: Array, ax: Axes) -> None:
    step = len(target) // _MAX_PLOTTED_POINTS + 1
    residuals = target - predictions
    ax.axhline(0, color=GRAY, linewidth=0.8)
    ax.plot(predictions[::step], residuals[::step], ".", color=BLUE, alpha=0.45, markersize=4)
    ax.locator_params(axis="x", nbins=5)
    ax.set(xlabel="prediction", ylabel="residual")


def _draw_decile_means(means: GroupMeans, ax: Axes) -> None:
    deciles = np.arange(len(means.actual)) + 1
    ax.bar(deciles, means.actual, color=BLUE, alpha=0.75, label="actual")
    ax.plot(deciles, means.predicted, "o-", color=ORANGE, markersize=4, label="predicted")
    ax.set(xlabel="decile", xticks=deciles)
    ax.legend(frameon=False)
