"""Matplotlib plots of a model.

Each function accepts optional axes, and returns the axes that it drew on. Importing this module
requires the `plots` extra: `pip install 'gbdt-fast[plots]'`.
"""

from typing import Any

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.errors import InputError, require_extra
from gbdt_fast.explain import effects, rules
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.formatting import format_count, format_value
from gbdt_fast.io.column_values import is_blank
from gbdt_fast.model import Model
from gbdt_fast.report.plotting import (
    BLUE,
    GRAY,
    ORANGE,
    draw_learning_curve,
    draw_partial_dependence,
    format_label,
)

with require_extra("plots"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes

_AXIS_LABEL_BY_IMPORTANCE_KIND = {
    "gain": "fraction of total gain",
    "splits": "number of splits",
    "shap": "mean |SHAP value|",
}


def learning_curve(model: Model, ax: Axes | None = None) -> Axes:
    """Plot the first metric in `model.history` by round, for training and each validation set.

    If the hyperparameters were tuned automatically, the curve is that of a tuning trial.

    Args:
        model: A model that was trained with validation rows.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes with the plot.

    Raises:
        InputError: If `model.history` is empty.
    """
    return draw_learning_curve(model.predictor, _get_or_create_axes(ax))


def importance(
    model: Model, kind: str = "gain", data: Any = None, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Plot the feature importance of the most important columns as horizontal bars.

    Args:
        model: A trained model.
        kind: `"gain"` for the fraction of the total split gain, `"splits"` for the number of
            splits, or `"shap"` for the mean absolute SHAP value.
        data: The rows for `kind="shap"`, in any form that `Model.predict` accepts. At most 2,000
            rows are sampled.
        top: The maximum number of columns to plot.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes with the plot.

    Raises:
        InputError: If `kind` is unknown, or if it is `"shap"` and `data` is None or does not match
            the model's columns.
    """
    importance_by_name = dict(list(model.importance(kind, data).items())[:top])
    ax = _get_or_create_axes(ax)
    _draw_bars(ax, list(importance_by_name), list(importance_by_name.values()), BLUE)
    ax.set_xlabel(_AXIS_LABEL_BY_IMPORTANCE_KIND[kind])
    return ax


def shap_summary(
    model: Model, data: Any, output: int = 0, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Plot the distribution of each column's SHAP values, with one point per row.

    A point's color is the rank of the row's value in that column, from blue (low) to red (high).
    Categories and missing values are gray.

    Args:
        model: A trained model.
        data: The rows, in any form that `Model.predict` accepts. At most 2,000 rows are sampled.
        output: The index of the class, target or quantile, for a model with multiple outputs.
        top: The maximum number of columns to plot, in order of mean absolute SHAP value.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes with the plot.

    Raises:
        InputError: If `data` does not match the model's columns.
        IndexError: If `output` is out of range.
    """
    sample = model.predictor.sample_rows(data, needs_offset=False)
    ax = _get_or_create_axes(ax)
    shap_values = TreeExplainer(model.predictor).compute_shap_values(sample)[:, :-1, output]
    top_columns = np.argsort(-np.abs(shap_values).mean(axis=0))[:top]
    rng = create_rng(0, "jitter")
    colormap = pyplot.get_cmap("coolwarm").with_extremes(bad=GRAY)
    for y_position, index in enumerate(top_columns):
        ranks = _compute_relative_ranks(model.schema.columns[index], sample.features[:, index])
        jitter = rng.normal(0, 0.1, len(ranks))
        ax.scatter(shap_values[:, index], y_position + jitter, s=6, c=colormap(ranks), linewidths=0)
    ax.axvline(0, color=GRAY, linewidth=0.8)
    labels = [format_label(model.columns[index]) for index in top_columns]
    ax.set_yticks(range(len(labels)), labels)
    ax.set(xlabel="SHAP value", ylim=(len(labels) - 0.4, -0.6))
    return ax


def explanation(
    model: Model, row: Any, output: int = 0, top: int = 12, ax: Axes | None = None
) -> Axes:
    """Plot the SHAP values of one row: each column's contribution to its raw score.

    Args:
        model: A trained model.
        row: A dict from column name to value, or a table with one row.
        output: The index of the class, target or quantile, for a model with multiple outputs.
        top: The maximum number of columns with their own bar, in order of absolute SHAP value.
            The remaining columns are summed in one more bar.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes with the plot.

    Raises:
        InputError: If `row` is not exactly one row, or does not match the model's columns.
        IndexError: If `output` is out of range.
    """
    sample = model.predictor.sample_rows(row)
    if len(sample.features) != 1:
        raise InputError("`row` must be exactly one row: pass a dict, or a table with one row")
    explainer = TreeExplainer(model.predictor)
    *shap_values, base_value = explainer.compute_shap_values(sample)[0, :, output]
    order = np.argsort(-np.abs(shap_values))
    labels = [
        _format_column_value(model.schema.columns[index], sample.features[:, index])
        for index in order[:top]
    ]
    bar_values = [shap_values[index] for index in order[:top]]
    if len(order) > top:
        labels.append(format_count(len(order) - top, "other column"))
        bar_values.append(sum(shap_values) - sum(bar_values))
    ax = _get_or_create_axes(ax)
    _draw_bars(ax, labels, bar_values, [ORANGE if value > 0 else BLUE for value in bar_values])
    raw_score = base_value + sum(shap_values)
    ax.set_xlabel(f"SHAP value (base value {base_value:.4g}, raw score {raw_score:.4g})")
    return ax


def partial_dependence(
    model: Model, data: Any, column: Any, ax: Axes | None = None, cycle: str | None = None
) -> Axes:
    """Plot the partial dependence of the prediction on one column, or on two as a heatmap.

    A heatmap of a model with multiple outputs shows the output that varies most.

    Args:
        model: A trained model.
        data: The rows to average over, in any form that `Model.predict` accepts. At most 2,000
            rows are sampled.
        column: The name or index of a column, or a list or tuple of two.
        ax: The axes to draw on. By default, a new figure is created.
        cycle: For a date column, `"month"`, `"day"`, `"weekday"` or `"hour"` varies that part of
            the date instead of its trend. With two columns, it applies to the first.

    Returns:
        The axes with the plot.

    Raises:
        InputError: If a column is unknown, is free text or has no values, if `column` is not one
            column or two different ones, or if the model has no feature for `cycle`.
    """
    dependence = model.partial_dependence(data, column, cycle=cycle)
    ax = draw_partial_dependence(model.predictor, dependence, _get_or_create_axes(ax))
    features = effects.resolve_dependence_features(model.schema, column, cycle)
    names = [format_label(model.schema.get_feature_name(feature)) for feature in features]
    if len(names) == 1:
        ax.set_title(names[0])
    else:
        ax.set(xlabel=names[0], ylabel=names[1])
    return ax


def tree(model: Model, index: int = 0, max_depth: int = 3, ax: Axes | None = None) -> Axes:
    """Plot the top levels of one tree, with the root on the left.

    Rows that meet a split's condition follow its upper branch.

    Args:
        model: A trained model.
        index: The zero-based index of the tree.
        max_depth: The number of levels of splits to plot. A deeper subtree is drawn as one node
            whose label ends in `...`.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The axes with the plot.

    Raises:
        InputError: If `index` is out of range.
    """
    nodes = rules.get_tree_nodes(model.forest, index)
    ax = _get_or_create_axes(ax)
    n_terminal_nodes = 0

    def draw_subtree(node_index: int, depth: int) -> float:
        """Draw a node and its descendants, and return the node's y coordinate."""
        nonlocal n_terminal_nodes
        node = nodes[node_index]
        if node["left"] and depth < max_depth:
            left_y = draw_subtree(node["left"], depth + 1)
            right_y = draw_subtree(node["left"] + 1, depth + 1)
            y = (left_y + right_y) / 2
            text = format_label(rules.format_split_condition(model.schema, model.forest, node))
            connector_x = [depth + 1, depth, depth, depth + 1]
            ax.plot(connector_x, [left_y, left_y, right_y, right_y], color=GRAY, zorder=0)
        else:
            n_terminal_nodes += 1
            y = n_terminal_nodes
            value = format_label(rules.format_node_value(model.forest, index, node_index, digits=3))
            text = f"{value}, {format_count(int(node['count']), 'row')}"
            if node["left"]:
                text += " ..."
        box_style = {"boxstyle": "round", "fc": "white", "ec": BLUE}
        ax.text(depth, y, text, ha="center", va="center", fontsize=7, bbox=box_style)
        return y

    draw_subtree(0, 0)
    ax.set(xlim=(-0.7, max_depth + 0.5), ylim=(n_terminal_nodes + 0.5, 0.5))
    ax.set_axis_off()
    return ax


def _compute_relative_ranks(column: Column, values: Array) -> Array:
    """Return each value's rank, scaled to [0, 1). Categories and missing values get NaN."""
    if column.kind == CATEGORY:
        return np.full(len(values), np.nan)
    is_missing = np.isnan(values)
    ranks = np.sort(values).searchsorted(values) / max(1, (~is_missing).sum())
    return np.where(is_missing, np.nan, ranks)


def _format_column_value(column: Column, encoded_values: Array) -> str:
    """Return `name = value` for a one-row array. Non-missing free text gets only the name."""
    value = effects.decode_feature_values(column, encoded_values)[0]
    if column.is_pure_text and value:
        return column.name
    return f"{column.name} = {'missing' if is_blank(value) else format_value(value, 6)}"


def _get_or_create_axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _draw_bars(ax: Axes, labels: list[str], values: list[float], color: str | list[str]) -> None:
    """Draw horizontal bars, with the first one at the top."""
    ax.barh(range(len(values)), values, color=color, tick_label=list(map(format_label, labels)))
    ax.set_ylim(len(values) - 0.4, -0.6)
