"""Print the summaries of tasks, columns and models that several commands share."""

from collections.abc import Mapping, Sequence
from typing import Any

from gbdt_fast.cli.console import print_lines, print_metrics, print_note, print_table
from gbdt_fast.formatting import format_count, format_list, format_value
from gbdt_fast.model import Model
from gbdt_fast.report.summary import get_non_default_settings

_MAX_COLUMNS_FOR_FULL_LIST = 60
"""With more columns, the numeric ones that are in use are counted instead of listed."""
_MAX_LISTED_COLUMNS = 240


def print_task_summary(description: Mapping[str, Any]) -> None:
    """Print the result of `describe_task`."""
    target = f" of {description['target']!r}" if description["target"] else ""
    print_lines(f"Task: {description['task']}{target}, loss {description['loss']}")
    classes = description["classes"]
    if not classes:
        return
    class_count = f"{len(classes)} classes" if len(classes) > 1 else "Only one class"
    line = f"{class_count}: {format_list(classes)}"
    if len(classes) == 2:
        line += f"; the positive class is {description['positive_class']!r}"
    print_lines(line)


def print_column_summary(
    columns: Sequence[Mapping[str, Any]], data_warnings: Sequence[str], abbreviate: bool = True
) -> None:
    """Print the result of `describe_columns`, and then `data_warnings` as notes."""
    listed_columns = columns
    omission_suffix = " numeric columns"
    if abbreviate and len(columns) > _MAX_COLUMNS_FOR_FULL_LIST:
        listed_columns = [
            column for column in columns if column["kind"] != "number" or column["unused"]
        ]
        if len(listed_columns) > _MAX_LISTED_COLUMNS:
            listed_columns = listed_columns[:_MAX_LISTED_COLUMNS]
            omission_suffix = "; --json lists all columns"
    print_lines("Columns:")
    print_table((column["name"], column["kind"], column["remark"]) for column in listed_columns)
    if n_omitted := len(columns) - len(listed_columns):
        print_lines(f"  and {n_omitted:,} more{omission_suffix}")
    for message in data_warnings:
        print_note(message)


def print_model_summary(model: Model) -> None:
    """Print a model's round count, non-default settings and validation metrics."""
    settings = ", ".join(
        f"{name}={format_value(value)}"
        for name, value in get_non_default_settings(model.predictor).items()
    )
    print_lines(f"{format_count(model.n_rounds, 'round')}: {settings}")
    if validation := model.validation:
        title = f"Metrics on {format_count(validation['rows'], 'row')} of {validation['split']}:"
        print_metrics(title, validation["metrics"], validation.get("caveat", ""))
