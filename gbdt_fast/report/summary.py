"""Summaries of a table and a model, for the command line, the report and notebooks.

The keys of the returned dicts are those of the command line's `--json` output.
"""

import html
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from gbdt_fast.dataset.column import Column
from gbdt_fast.dataset.column_profiler import describe_unused_reason
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.target import Target
from gbdt_fast.explain.effects import compute_feature_importance
from gbdt_fast.formatting import format_count
from gbdt_fast.prediction import Predictor
from gbdt_fast.settings import SETTING_SPECS, SettingGroup, get_setting_names

type _MetadataColumns = Mapping[str, list[str | None]]

_MIN_DISPLAYED_FRACTION = 0.001
_MAX_NOTEBOOK_COLUMNS = 5


def describe_task(target: Target, loss: str, metadata_columns: _MetadataColumns) -> dict[str, Any]:
    """Describe the target, the loss and the metadata columns."""
    return {
        "task": target.task,
        "target": target.target_names or target.name,
        "loss": loss,
        "classes": [] if target.target_columns else target.classes.tolist(),
        "positive_class": target.positive_class,
        "roles": dict(metadata_columns),
    }


def describe_columns(schema: Schema, metadata_columns: _MetadataColumns) -> list[dict[str, Any]]:
    """Describe every column of the training table in order, including those that are not inputs."""
    column_by_name = {column.name: column for column in schema.columns}
    metadata_name_by_column = {
        column_name: metadata_name
        for metadata_name, column_names in metadata_columns.items()
        for column_name in column_names
    }
    descriptions = []
    for name in schema.table_column_names:
        metadata_name = metadata_name_by_column.get(name)
        if name in column_by_name:
            descriptions.append(_describe_input_column(column_by_name[name], metadata_name))
        else:
            kind = metadata_name or "dropped"
            descriptions.append({"name": name, "kind": kind, "unused": "", "remark": ""})
    return descriptions


def _describe_input_column(column: Column, metadata_name: str | None) -> dict[str, Any]:
    n_categories = 0 if column.is_pure_text else len(column.categories)
    if column.unused_reason:
        remarks = [f"unused: {describe_unused_reason(column.unused_reason)}"]
    else:
        remarks = list(_format_column_statistics(n_categories, column.missing_fraction))
    if metadata_name:
        remarks.append(f"also the {metadata_name} column")
    return {
        "name": column.name,
        "kind": column.display_kind,
        "levels": n_categories,
        "missing_share": column.missing_fraction,
        "unused": column.unused_reason,
        "remark": ", ".join(remarks),
    }


def _format_column_statistics(n_categories: int, missing_fraction: float) -> Iterator[str]:
    if n_categories:
        yield "1 category" if n_categories == 1 else f"{n_categories:,} categories"
    if missing_fraction >= _MIN_DISPLAYED_FRACTION:
        yield f"{missing_fraction:.1%} missing"
    elif missing_fraction:
        yield f"under {_MIN_DISPLAYED_FRACTION:.1%} missing"


def get_non_default_settings(model: Predictor) -> dict[str, Any]:
    """Return the loss, and the settings that affect the trees and differ from their defaults."""
    names = get_setting_names(
        SettingGroup.BOOSTING, SettingGroup.TREES, SettingGroup.TASK, SettingGroup.VALIDATION
    )
    values = model.settings.get_non_default_values() | {"loss": model.task.loss.name}
    return {name: values[name] for name in names if values.get(name) is not None}


def describe_model(model: Predictor) -> dict[str, Any]:
    """Describe a model's task, size, columns, settings, validation and feature importance."""
    return describe_task(model.target, model.task.loss.name, model.metadata_columns) | {
        "rows": model.training_summary.row_count,
        "rounds": model.forest.n_rounds,
        "trees": model.forest.n_trees,
        "columns": describe_columns(model.schema, model.metadata_columns),
        "notes": list(model.training_summary.warnings),
        "settings": {name: getattr(model.settings, name) for name in SETTING_SPECS},
        "validation": model.training_summary.validation,
        "importance": compute_feature_importance(model),
    }


def render_notebook_summary(model: Predictor) -> str:
    """Return a small HTML table that summarizes the model."""
    validation = model.training_summary.validation
    task_text = f"{model.target.task} ({model.task.loss.name})"
    if model.target.name:
        task_text += f" of {model.target.name}"
    rounds_text = format_count(model.forest.n_rounds, "round")
    metrics = validation.get("metrics", {}).items()
    top_columns = itertools.islice(compute_feature_importance(model).items(), _MAX_NOTEBOOK_COLUMNS)
    value_by_heading = {
        "Task": task_text,
        "Positive class": model.target.positive_class,
        "Size": f"{rounds_text}, {format_count(len(model.schema.columns), 'column')}",
        f"Metrics on {validation.get('split')}": ", ".join(
            f"{name} {value:.4g}" for name, value in metrics
        ),
        "Caveat": validation.get("caveat"),
        "Feature importance (gain)": ", ".join(
            f"{name} {fraction:.0%}" for name, fraction in top_columns
        ),
    }
    table_rows = "".join(
        f"<tr><th>{html.escape(heading)}</th><td>{html.escape(str(value))}</td></tr>"
        for heading, value in value_by_heading.items()
        if value not in (None, "")
    )
    # The class keeps MathJax from parsing a `$` in a column name.
    return f"<table class='tex2jax_ignore'><caption>gbdt-fast model</caption>{table_rows}</table>"
