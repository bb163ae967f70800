"""`gbdt-fast evaluate`, `cv`, `report` and `drift`."""

from pathlib import Path
from typing import Any

import numpy as np

from gbdt_fast.boosting.data_splits import describe_temporal_caveat
from gbdt_fast.cli.console import print_json, print_lines, print_metrics, print_note, print_table
from gbdt_fast.cli.exit_codes import ExitCode
from gbdt_fast.cli.options import LibraryArguments
from gbdt_fast.cli.output_files import stage_output_file, validate_output_paths, write_frames
from gbdt_fast.cli.predict import build_frame, build_prediction_columns
from gbdt_fast.cli.train import create_progress_callbacks, read_training_data
from gbdt_fast.cross_validation import CrossValidation, cross_validate_dataset
from gbdt_fast.formatting import format_count
from gbdt_fast.metadata_columns import MetadataUsage
from gbdt_fast.model import load
from gbdt_fast.report.drift import DEFAULT_DRIFT_THRESHOLD
from gbdt_fast.serialization.atomic_write import write_bytes_atomically


def run_evaluate(
    options: dict[str, Any], model_path: Path, data_paths: list[str], as_json: bool
) -> None:
    """Print a model's metrics on `data_paths`. `options` are those of `Model.evaluate`."""
    predictor = load(model_path).predictor.with_options(options, MetadataUsage.EVALUATION)
    scored_rows = predictor.score_labeled_data(data_paths)
    n_rows = scored_rows.metadata.n_rows
    metrics = scored_rows.compute_metrics()
    threshold_table = scored_rows.compute_threshold_table()
    caveat = describe_temporal_caveat(predictor.schema, "time" in predictor.metadata_columns)
    if as_json:
        print_json(
            {
                "rows": n_rows,
                "data": data_paths,
                "metrics": metrics,
                "caveat": caveat,
                "thresholds": threshold_table,
            }
        )
        return
    title = f"Metrics on {format_count(n_rows, 'row')} of {', '.join(data_paths)}"
    is_weighted = len(np.unique(scored_rows.metadata.weight)) > 1
    print_metrics(f"{title}, weighted:" if is_weighted else f"{title}:", metrics, caveat)
    _print_threshold_table(threshold_table, predictor.target.positive_class)


def run_cross_validation(
    arguments: LibraryArguments,
    data_paths: list[str],
    folds: int | str,
    output_path: Path | None,
    as_json: bool,
    is_quiet: bool,
) -> None:
    """Cross-validate, and print the metrics. `folds` is a fold count or a column name."""
    validate_output_paths([output_path], [*data_paths, arguments.settings.get("init_model")])
    if isinstance(folds, str):
        metadata_columns = arguments.metadata_columns | {"folds": folds}
        arguments = arguments._replace(metadata_columns=metadata_columns)
    dataset, task = read_training_data(arguments, data_paths, as_json)
    with create_progress_callbacks(arguments, is_quiet) as callbacks:
        result = cross_validate_dataset(dataset, task, folds, callbacks)
    if output_path:
        columns = build_prediction_columns(task, result.predictions, result.probabilities)
        with stage_output_file(output_path) as path:
            write_frames([build_frame([("fold", result.folds), *columns])], path)
    if as_json:
        print_json(
            {
                "split": result.split,
                "caveat": result.caveat,
                "scores": result.scores,
                "fold_scores": result.fold_scores,
                "thresholds": result.thresholds,
            }
        )
    else:
        _print_cross_validation(result, task.target.positive_class)


def run_report(
    options: dict[str, Any], model_path: Path, data_paths: list[str], output_path: Path
) -> None:
    """Write the HTML report. `options` are those of `Model.report`."""
    from gbdt_fast.report.rendering import render_report

    validate_output_paths([output_path], [model_path, *data_paths])
    predictor = load(model_path).predictor
    evaluated_predictor = predictor.with_options(options, MetadataUsage.EVALUATION)
    data_description = "of " + ", ".join(Path(path).name for path in data_paths)
    report = render_report(predictor, evaluated_predictor, data_paths, data_description)
    write_bytes_atomically(output_path, report.html.encode())
    print_lines(f"Wrote {output_path}")


def run_drift(
    arguments: LibraryArguments,
    model_path: Path,
    data_paths: list[str],
    threshold: float | None,
    ignored_columns: list[str] | None,
    as_json: bool,
) -> ExitCode:
    """Print the drift of `data_paths` from a model's training data, and return the exit code."""
    if threshold is None:
        threshold = DEFAULT_DRIFT_THRESHOLD
    drift = load(model_path).drift(data_paths, threshold, ignored_columns, **arguments.settings)
    if as_json:
        print_json(drift.to_dict())
    else:
        print_lines(drift.verdict)
        print_table(drift.table())
    return ExitCode.DRIFT_DETECTED if drift.has_drifted else ExitCode.SUCCESS


def _print_cross_validation(result: CrossValidation, positive_class: Any) -> None:
    """Print the mean and the standard deviation of each metric over the folds."""
    print_lines(f"Metrics over {result.split}:")
    print_table(
        (name, mean, f"+-{np.std(result.fold_scores[name]):.2g}")
        for name, mean in result.scores.items()
    )
    if result.caveat:
        print_note(f"{result.caveat}.")
    _print_threshold_table(result.thresholds, positive_class)


def _print_threshold_table(threshold_table: list[dict[str, float]], positive_class: Any) -> None:
    if not threshold_table:
        return
    print_lines(f"Metrics by decision threshold on the probability of {positive_class!r}:")
    header = list(threshold_table[0])
    rows = ([round(value, 3) for value in row.values()] for row in threshold_table)
    print_table([header, *rows])
