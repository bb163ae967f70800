"""`gbdt-fast predict`: read the input and write the predictions one chunk at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from gbdt_fast.cli.output_files import stage_output_file, validate_output_paths, write_frames
from gbdt_fast.dataset.scan import Chunk, TableScan
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError, emit_data_warnings
from gbdt_fast.explain.reasons import build_reasons_frame
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.io.column_names import make_unique_names
from gbdt_fast.io.column_values import to_canonical_string
from gbdt_fast.io.polars_series import to_polars_series
from gbdt_fast.io.table import make_passthrough_key
from gbdt_fast.metadata_columns import MetadataUsage
from gbdt_fast.model import load
from gbdt_fast.prediction import Predictor

type NamedColumn = tuple[str, Any]


class ExtraColumns(NamedTuple):
    """The columns to write in addition to the predictions."""

    passthrough_columns: list[str]
    has_raw_scores: bool
    has_shap_values: bool
    has_leaf_indices: bool
    interval_coverage: float | None
    survival_times: list[float]
    n_reasons: int | None


def run_predict(
    options: Mapping[str, Any],
    model_path: Path,
    data_paths: list[str],
    output_path: Path | None,
    extra_columns: ExtraColumns,
    as_json: bool,
) -> None:
    """Write predictions for `data_paths`. `options` are the prediction options of `Model`."""
    validate_output_paths([output_path], [model_path, *data_paths])
    if extra_columns.survival_times and options["rounds"] is not None:
        raise InputError(
            "--times cannot be combined with --rounds: the baseline hazard was estimated with "
            "all rounds"
        )
    predictor = load(model_path).predictor.with_options(options)
    scan = predictor.open_scan(
        data_paths, MetadataUsage.PREDICTION, passthrough_columns=extra_columns.passthrough_columns
    )
    extra_columns = extra_columns._replace(passthrough_columns=scan.passthrough_columns)
    needs_explainer = extra_columns.has_shap_values or extra_columns.n_reasons
    explainer = TreeExplainer(predictor) if needs_explainer else None
    with stage_output_file(output_path) as path:
        frames = (
            build_frame(list(_generate_columns(predictor, explainer, scan, chunk, extra_columns)))
            for chunk in scan
        )
        write_frames(frames, path, as_json)
        emit_data_warnings(scan.warnings)


def build_frame(columns: Sequence[NamedColumn]) -> pl.DataFrame:
    """Build a frame from (name, values) pairs. Duplicate names are made unique."""
    names = make_unique_names(name for name, _ in columns)
    return pl.DataFrame(
        [to_polars_series(name, values) for name, (_, values) in zip(names, columns, strict=True)]
    )


def build_prediction_columns(
    task: Task, predictions: Array, probabilities: Array | None
) -> list[NamedColumn]:
    """Return the output columns for the predictions and, if there are any, the probabilities."""
    if task.target.target_columns:
        columns = _split_by_output("prediction", task.output_names, predictions)
        if probabilities is not None:
            columns += _split_by_output("probability", task.output_names, probabilities)
        return columns
    if predictions.ndim == 2:
        return _split_by_output("quantile", task.output_names, predictions)
    columns = [("prediction", predictions)]
    if probabilities is not None:
        columns += _name_columns(
            "probability", map(to_canonical_string, task.target.classes), probabilities
        )
    return columns


def _generate_columns(
    predictor: Predictor,
    explainer: TreeExplainer | None,
    scan: TableScan,
    chunk: Chunk,
    extra_columns: ExtraColumns,
) -> Iterator[NamedColumn]:
    """Yield all the output columns of one chunk, in order."""
    task = predictor.task
    for name in extra_columns.passthrough_columns:
        yield name, chunk.batch[make_passthrough_key(name)]
    raw_scores = predictor.compute_raw_scores(chunk)
    probabilities = task.to_probabilities(raw_scores) if task.is_classification else None
    yield from build_prediction_columns(task, task.to_predictions(raw_scores), probabilities)
    if extra_columns.interval_coverage is not None:
        intervals = predictor.make_interval_function(extra_columns.interval_coverage)(chunk)
        yield from zip(("lower", "upper"), intervals.T, strict=True)
    if times := extra_columns.survival_times:
        curves = predictor.make_survival_function(times)(chunk)
        yield from _name_columns("survival", map(to_canonical_string, times), curves)
    if extra_columns.has_raw_scores:
        yield from _split_by_output("raw", task.output_names, raw_scores)
    if explainer:
        yield from _generate_explanation_columns(predictor, explainer, scan, chunk, extra_columns)
    if extra_columns.has_leaf_indices:
        leaf_indices = predictor.compute_leaf_indices(chunk)
        yield from _name_columns("leaf", range(leaf_indices.shape[1]), leaf_indices)


def _generate_explanation_columns(
    predictor: Predictor,
    explainer: TreeExplainer,
    scan: TableScan,
    chunk: Chunk,
    extra_columns: ExtraColumns,
) -> Iterator[NamedColumn]:
    """Yield the reason codes and the SHAP values of one chunk."""
    shap_values = explainer.compute_shap_values(chunk)
    if extra_columns.n_reasons:
        reasons = build_reasons_frame(predictor, scan, chunk, shap_values, extra_columns.n_reasons)
        yield from reasons.to_dict().items()
    if extra_columns.has_shap_values:
        output_names = predictor.task.output_names
        for index, name in enumerate([*predictor.schema.names, "base"]):
            yield from _split_by_output(f"shap_{name}", output_names, shap_values[:, index])


def _split_by_output(prefix: str, output_names: Sequence[str], values: Array) -> list[NamedColumn]:
    """Return one column per model output. A single output is named `prefix`, without a suffix."""
    if values.shape[1] == 1:
        return [(prefix, values[:, 0])]
    return _name_columns(prefix, output_names, values)


def _name_columns(prefix: str, suffixes: Iterable[object], values: Array) -> list[NamedColumn]:
    """Name each column of the 2-D array `values` as PREFIX_SUFFIX."""
    return [
        (f"{prefix}_{suffix}", column) for suffix, column in zip(suffixes, values.T, strict=True)
    ]
