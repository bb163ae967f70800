"""What each export format can represent. Training with `export_format` and export both use it."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from gbdt_fast.dataset.column import CATEGORY
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.errors import InputError
from gbdt_fast.feature_engineering.text import describe_text_export_error
from gbdt_fast.objectives.links import SOFTMAX
from gbdt_fast.settings import LIGHTGBM_FORMAT, ONNX_FORMAT

_FORMAT_NAMES = {LIGHTGBM_FORMAT: "LightGBM's format", ONNX_FORMAT: "ONNX"}
_MAX_LISTED_PROBLEMS = 5


def describe_unsupported_feature(schema: Schema, feature: int, export_format: str) -> str | None:
    """Name `feature` and a workaround, if `export_format` cannot represent a split on it."""
    sources = schema.get_columns(schema.get_source_columns(feature))
    derived_index = feature - len(schema.columns)
    derived = schema.derived_features[derived_index] if derived_index >= 0 else None
    if export_format == ONNX_FORMAT:
        return derived.describe_export_error(sources) if derived and derived.USES_TOKENS else None
    if sources[0].is_text:
        return describe_text_export_error(sources[0])
    if sources[0].is_id:
        return (
            f"the missing-value indicator of the ID column {sources[0].name!r}: list it in `drop`"
        )
    if derived and [column.kind for column in sources] != [CATEGORY]:
        return derived.describe_export_error(sources)
    return None


def validate_exportable_task(
    task: Task, metadata_names: Collection[str], export_format: str
) -> None:
    """Raise `InputError` if `export_format` can represent no model of `task`."""
    if export_format != LIGHTGBM_FORMAT:
        return
    problems = []
    if task.loss.n_outputs > 1 and task.loss.link != SOFTMAX:
        problems.append(
            f"multiple quantiles or targets, and the model has {task.loss.n_outputs}: train a "
            "separate model for each"
        )
    if "exposure" in metadata_names:
        problems.append("an `exposure`: train on the rate, with the exposure as `weight`")
    if "offset" in metadata_names:
        problems.append("an `offset`: train without it")
    if problems:
        raise InputError(_format_problems(problems, export_format))


def describe_unsupported_splits(schema: Schema, forest: Forest, export_format: str) -> str | None:
    """Return a message if `export_format` cannot represent all the splits of `forest`."""
    problems = list(_iterate_split_problems(schema, forest, export_format))
    return _format_problems(problems, export_format) if problems else None


def _iterate_split_problems(schema: Schema, forest: Forest, export_format: str) -> Iterator[str]:
    splits = forest.split_nodes
    multi_threshold_features = set(splits["feature"][splits["n_thresholds"] > 1].tolist())
    for feature in np.unique(splits["feature"]).tolist():
        column = schema.columns[schema.get_source_columns(feature)[0]]
        has_intervals = feature in multi_threshold_features and column.kind != CATEGORY
        if problem := describe_unsupported_feature(schema, feature, export_format):
            yield problem
        elif has_intervals and export_format == LIGHTGBM_FORMAT:
            yield (
                f"an imported split on multiple intervals of {column.name!r}: use the original "
                "model file"
            )


def validate_exportable_splits(schema: Schema, forest: Forest, export_format: str) -> None:
    """Raise `InputError` if `export_format` cannot represent all the splits of `forest`."""
    if message := describe_unsupported_splits(schema, forest, export_format):
        remedy = f"train with `export_format`={export_format!r}"
        if export_format == LIGHTGBM_FORMAT:
            remedy += ", or call `Model.to_lightgbm` with `transformed`=True"
        raise InputError(f"{message}. To avoid this error, {remedy}")


def list_exclusion_warnings(schema: Schema, export_format: str) -> list[str]:
    """Return a warning if `export_format` excludes information in the columns of `schema`."""
    problems = [
        problem
        for feature in range(schema.n_features)
        if not schema.columns[schema.get_source_columns(feature)[0]].unused_reason
        and (problem := describe_unsupported_feature(schema, feature, export_format))
    ]
    problems += [describe_text_export_error(schema.columns[index]) for index in schema.text_columns]
    if not problems:
        return []
    message = _format_problems(problems, export_format)
    return [f"`export_format` excludes features from training, because {message}"]


def _format_problems(problems: Iterable[str], export_format: str) -> str:
    listed_problems = list(dict.fromkeys(problems))[:_MAX_LISTED_PROBLEMS]
    return f"{_FORMAT_NAMES[export_format]} cannot represent " + "; nor ".join(listed_problems)
