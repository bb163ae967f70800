"""Matplotlib drawing functions that both the report and `gbdt_fast.plots` use."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from gbdt_fast.boosting.backend import DEFAULT_VALIDATION_SET_NAME
from gbdt_fast.boosting.early_stopping import TRAINING_SET_NAME
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.explain.effects import Dependence
from gbdt_fast.formatting import format_value
from gbdt_fast.prediction import Predictor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE = "#2166ac"
ORANGE = "#d6604d"
GRAY = "#8a929b"

_MAX_LABEL_LENGTH = 40
_MAX_LEGEND_ENTRIES = 10
_MAX_NUMERIC_TICKS = 6
_N_HEATMAP_COLORS = 16
_LEGEND_LABEL_BY_SET_NAME = {
    TRAINING_SET_NAME: "training",
    DEFAULT_VALIDATION_SET_NAME: "validation",
}


def draw_learning_curve(model: Predictor, ax: Axes) -> Axes:
    """Draw the first logged metric by round, for the training set and each validation set."""
    summary = model.training_summary
    if not summary.history:
        raise InputError(
            "the model has no training history; train it with `valid` or `early_stopping_rounds`"
        )
    validation_sets = list(summary.validation.get("sets", [DEFAULT_VALIDATION_SET_NAME]))
    # The keys of `history` are "{set}_{metric}", and the first is for the first validation set.
    metric = next(iter(summary.history)).removeprefix(f"{validation_sets[0]}_")
    colors = itertools.chain([GRAY, BLUE], itertools.cycle([ORANGE, "C2", "C4", "C9"]))
    for set_name, color in zip([TRAINING_SET_NAME, *validation_sets], colors, strict=False):
        if values := summary.history.get(f"{set_name}_{metric}"):
            label = _LEGEND_LABEL_BY_SET_NAME.get(set_name, format_label(set_name))
            ax.plot(np.arange(len(values)) + 1, values, label=label, color=color)
    ax.set(
        xlabel="round of a tuning trial" if summary.is_trial_history else "round",
        ylabel=format_label(metric),
    )
    ax.legend(frameon=False)
    return ax


def draw_partial_dependence(model: Predictor, dependence: Dependence, ax: Axes) -> Axes:
    """Draw a line for a numeric or date column, dots for categories, or a two-column heatmap."""
    values, predictions = dependence
    label = "mean probability" if model.task.is_classification else "mean prediction"
    if isinstance(values, tuple):
        return _draw_heatmap(model, dependence, label, ax)
    color = BLUE if predictions.ndim == 1 else None
    if values.dtype == object:
        ax.plot(predictions, range(len(values)), "o", markersize=5, color=color)
        ax.set_yticks(range(len(values)), [format_label(category, 22) for category in values])
        ax.set(xlabel=label, ylim=(len(values) - 0.5, -0.5))
    else:
        ax.plot(values, predictions, marker=".", color=color)
        ax.set_ylabel(label)
        configure_x_ticks(values, ax)
    if predictions.ndim == 2 and predictions.shape[1] <= _MAX_LEGEND_ENTRIES:
        ax.legend(
            ax.get_lines(),
            [format_label(name, 18) for name in model.task.output_names],
            frameon=False,
            fontsize="small",
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
    return ax


def _draw_heatmap(model: Predictor, dependence: Dependence, label: str, ax: Axes) -> Axes:
    """Draw a two-column dependence. Of multiple outputs, draw the one with the largest variance."""
    import matplotlib

    (x_values, y_values), predictions = dependence
    if predictions.ndim == 3:
        output = int(predictions.var(axis=(0, 1)).argmax())
        predictions = predictions[..., output]
        label = f"{label}: {format_label(model.task.output_names[output], 14)}"
    colormap = matplotlib.colormaps["Blues"].resampled(_N_HEATMAP_COLORS)
    mesh = ax.pcolormesh(predictions.T, cmap=colormap)
    ax.figure.colorbar(mesh, label=label).solids.set_rasterized(False)  # type: ignore[union-attr]
    ax.xaxis.set_ticks(*_select_heatmap_ticks(x_values))
    ax.yaxis.set_ticks(*_select_heatmap_ticks(y_values))
    has_long_x_labels = x_values.dtype.kind in "OM"  # Categories or dates.
    ax.tick_params("x", rotation=90 if has_long_x_labels else 0)
    ax.grid(False)
    return ax


def _select_heatmap_ticks(values: Array) -> tuple[Array, list[str]]:
    """Return the positions and labels of every category, or of a few numbers or dates."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[D]")
    step = 1 if values.dtype == object else len(values) // _MAX_NUMERIC_TICKS + 1
    indices = np.arange(0, len(values), step)
    labels = [format_label(format_value(value, 3), 14) for value in values[indices].tolist()]
    return indices + 0.5, labels


def configure_x_ticks(values: Array, ax: Axes) -> None:
    """Limit the number and length of the x-axis tick labels, so that they do not overlap."""
    from matplotlib import dates

    if values.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        ax.locator_params(axis="x", nbins=_MAX_NUMERIC_TICKS)


def format_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Truncate a label, and escape `$` so that Matplotlib does not parse it as mathtext."""
    if len(text) > max_length:
        text = text[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"
    return text.replace("$", r"\$")
