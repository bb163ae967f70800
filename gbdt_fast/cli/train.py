"""`gbdt-fast train`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gbdt_fast.boosting.data_splits import describe_split_strategy, make_holdout_splits
from gbdt_fast.boosting.trainer import Callback
from gbdt_fast.cli.console import print_json, print_lines
from gbdt_fast.cli.exit_codes import ExitCode
from gbdt_fast.cli.options import LibraryArguments
from gbdt_fast.cli.output_files import find_unused_path, validate_output_paths
from gbdt_fast.cli.summaries import print_column_summary, print_model_summary, print_task_summary
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.duplicates import with_duplicate_groups
from gbdt_fast.dataset.task import Task, infer_task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import (
    ClusterError,
    InputError,
    capture_data_warnings,
    emit_data_warnings,
    require_extra,
)
from gbdt_fast.formatting import format_count
from gbdt_fast.model import Model
from gbdt_fast.progress import ProgressDisplay
from gbdt_fast.report.summary import describe_columns, describe_model, describe_task
from gbdt_fast.serialization.atomic_write import write_bytes_atomically
from gbdt_fast.settings import SettingGroup, get_setting_names
from gbdt_fast.training import TrainingInterrupted, resolve_dataset_and_settings, train_on_dataset

_REPORT_HOLDOUT_FRACTION = 0.2
_SCHEDULER_TIMEOUT_SECONDS = 10


class TrainRequest(NamedTuple):
    """The parsed command line of `gbdt-fast train`."""

    arguments: LibraryArguments
    data_paths: list[str]
    validation_paths: list[str] | None
    report_path: Path | None
    scheduler_address: str | None
    as_json: bool
    is_quiet: bool


class _ReportEvaluation(NamedTuple):
    """A model, and rows that it was not trained on, for the metrics of `--report`."""

    model: Model
    data_paths: list[str]
    data_description: str
    row_indices: Array | None = None


def run_train(request: TrainRequest, output_path: Path | None) -> ExitCode:
    """Train and save a model, print its summary, and return the exit code."""
    output_path = output_path or find_unused_path(Path("model.gbdt"))
    start_time = time.perf_counter()
    input_paths = [
        *request.data_paths,
        *(request.validation_paths or []),
        request.arguments.settings.get("init_model"),
    ]
    validate_output_paths([output_path, request.report_path], input_paths)
    train_and_save = _train_on_cluster if request.scheduler_address else _train_locally
    try:
        model = train_and_save(request, output_path)
    except TrainingInterrupted as interruption:
        _save_partial_model(interruption.model, output_path, "Interrupted.")
        return ExitCode.INTERRUPTED
    except ClusterError as error:
        _save_partial_model(error.model, output_path, f"error: {error}")
        return ExitCode.FAILURE
    seconds = time.perf_counter() - start_time
    if request.as_json:
        print_json(describe_model(model.predictor) | {"output": output_path, "seconds": seconds})
    else:
        print_model_summary(model)
        report_suffix = f" and {request.report_path}" if request.report_path else ""
        print_lines(f"Saved {output_path}{report_suffix} after {seconds:.1f} s")
    return ExitCode.SUCCESS


def read_training_data(
    arguments: LibraryArguments, data_paths: list[str], as_json: bool
) -> tuple[Dataset, Task]:
    """Read the training data and, unless `as_json`, print the inferred task and column types."""
    with capture_data_warnings() as messages:
        dataset, settings = resolve_dataset_and_settings(data_paths, arguments.to_keywords())
    # The column summary prints `dataset.warnings`, so do not emit those twice.
    emit_data_warnings(text for text in messages if as_json or text not in dataset.warnings)
    task = infer_task(dataset, settings).with_settings(verbose=False)
    if not as_json:
        print_lines(f"Read {format_count(dataset.n_rows, 'row')}")
        print_task_summary(describe_task(task.target, task.loss.name, dataset.metadata_columns))
        columns = describe_columns(dataset.schema, dataset.metadata_columns)
        print_column_summary(columns, dataset.warnings)
    return dataset, task


@contextlib.contextmanager
def create_progress_callbacks(
    arguments: LibraryArguments, is_quiet: bool
) -> Iterator[list[Callback]]:
    """Yield callbacks that show progress on standard error, even if it is not a terminal."""
    if is_quiet or arguments.settings.get("verbose") is False:
        yield []
        return
    with contextlib.closing(ProgressDisplay(sys.stderr)) as display:
        yield [display]


def _save_partial_model(model: Model | None, output_path: Path, reason: str) -> None:
    """Save the completed rounds of an aborted run under a new name, and print `reason`."""
    if model is None:
        print(reason, file=sys.stderr)
        return
    path = find_unused_path(output_path.with_stem(f"{output_path.stem}.interrupted"))
    try:
        model.save(path)  # Save first, because printing fails if the terminal has been closed.
    finally:
        print(reason, file=sys.stderr)
    print(
        f"Saved {format_count(model.n_rounds, 'round')} to {path}; "
        "pass it as --init-model to resume training",
        file=sys.stderr,
    )


def _train_locally(request: TrainRequest, output_path: Path) -> Model:
    if request.report_path:
        # Import before training, so that a missing extra fails early.
        from gbdt_fast.report.rendering import render_report
    dataset, task = read_training_data(request.arguments, request.data_paths, request.as_json)
    with create_progress_callbacks(request.arguments, request.is_quiet) as callbacks:
        model = train_on_dataset(dataset, task, request.validation_paths, callbacks)
    model.save(output_path)
    if request.report_path:
        evaluation = _prepare_report_evaluation(model, dataset, task, request)
        parsing_options = {
            name: getattr(task.settings, name) for name in get_setting_names(SettingGroup.PARSING)
        }
        report = render_report(
            model.predictor,
            evaluation.model.predictor.with_options(parsing_options | {"on_unknown": "ignore"}),
            evaluation.data_paths,
            evaluation.data_description,
            evaluation.row_indices,
        )
        write_bytes_atomically(request.report_path, report.html.encode())
    return model


def _prepare_report_evaluation(
    model: Model, dataset: Dataset, task: Task, request: TrainRequest
) -> _ReportEvaluation:
    """Pair `model` with the validation set or, without one, train a second model with a holdout."""
    if request.validation_paths:
        description = "of the validation data, which was also used for any early stopping"
        return _ReportEvaluation(model, request.validation_paths, description)
    metadata = with_duplicate_groups(task.encode_dataset(dataset)).metadata
    task = task.with_settings(intervals=False)
    reseeded_task = task.with_settings(random_state=task.settings.random_state + 1)
    splits = make_holdout_splits(metadata, reseeded_task, _REPORT_HOLDOUT_FRACTION)
    if not splits:
        raise InputError(
            "the model is saved, but there are too few rows for the holdout of --report"
        )
    train_rows, test_rows = splits[0]
    description = (
        f"held out ({describe_split_strategy(metadata, task)}) from a second model, which was "
        f"trained with the same settings on the other {format_count(len(train_rows), 'row')}"
    )
    with capture_data_warnings():
        holdout_model = train_on_dataset(dataset.take(train_rows), task)
    return _ReportEvaluation(holdout_model, request.data_paths, description, test_rows)


def _train_on_cluster(request: TrainRequest, output_path: Path) -> Model:
    if request.report_path:
        raise InputError(
            "--report is not supported with --scheduler; run `gbdt-fast report` afterwards"
        )
    with require_extra("dask"):
        import distributed

        from gbdt_fast.dask import train
    with (
        distributed.Client(request.scheduler_address, timeout=_SCHEDULER_TIMEOUT_SECONDS) as client,
        create_progress_callbacks(request.arguments, request.is_quiet) as callbacks,
    ):
        model = train(
            request.data_paths,
            client=client,
            valid=request.validation_paths,
            callbacks=callbacks,
            **request.arguments.to_keywords(verbose=False),
        )
    model.save(output_path)
    if not request.as_json:
        description = describe_model(model.predictor)
        print_lines(f"Read {format_count(description['rows'], 'row')}")
        print_task_summary(description)
        print_column_summary(description["columns"], ())
    return model
