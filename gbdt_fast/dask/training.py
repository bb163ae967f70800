"""The entry point of distributed training."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import distributed
import numpy as np

from gbdt_fast.boosting.trainer import Callback
from gbdt_fast.boosting.validation_sets import has_named_sets, parse_validation_set
from gbdt_fast.dask.backend import ClusterBackend
from gbdt_fast.dask.cluster import Cluster
from gbdt_fast.dask.inputs import create_partition_inputs
from gbdt_fast.dask.partition import Partition, PartitionSummary
from gbdt_fast.dask.worker import WorkerActor, merge_profilers
from gbdt_fast.dataset.column_profiler import describe_unused_columns
from gbdt_fast.dataset.dataset import MAX_BINNED_CATEGORIES, Dataset, create_bin_mapper
from gbdt_fast.dataset.metadata_reader import is_column_reference
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import infer_task
from gbdt_fast.errors import InputError, WarningKind, emit_data_warnings, merge_data_warnings
from gbdt_fast.feature_engineering.continued_training import is_target_dependent
from gbdt_fast.io.column_values import concatenate_values
from gbdt_fast.io.type_inference import merge_type_stats
from gbdt_fast.metadata_columns import MetadataUsage, get_metadata_names
from gbdt_fast.model import Model
from gbdt_fast.objectives.losses import make_builtin_loss
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.metrics import METRICS, get_metric_name
from gbdt_fast.settings import RANKING, Settings
from gbdt_fast.training import resolve_arguments, train_on_backend


@merge_data_warnings()
def train(
    data: Any,
    target: Any = None,
    *,
    client: Any = None,
    valid: Any = None,
    callbacks: Sequence[Callback] = (),
    **metadata_and_settings: Any,
) -> Model:
    """Train a model on a Dask cluster.

    The rows stay on their workers, apart from a sample for the bin edges. The client chooses the
    splits from the workers' histograms. The same partitions give the same model on any number of
    workers. Training waits up to five minutes for a first worker.

    It supports the squared error, log loss, Poisson, gamma and Tweedie losses and custom losses;
    weights, offsets, sampling, constraints, `valid` and `init_model`; and the metrics `log_loss`,
    `accuracy`, `brier`, `rmse`, `mae`, `mape`, `rmsle`, `deviance` and `loss`.

    Unlike in `gbdt_fast.train`, categorical columns get subset splits but no target encoding, text
    and ID columns are not detected, and `n_estimators="auto"` trains one booster without tuning.

    Args:
        data: A Dask DataFrame or array, or paths or a glob pattern of files that every worker can
            read. Each file is one partition.
        target: A column name, or a Dask collection with the same partitions as `data`. A
            collection is joined to a DataFrame by its index.
        client: A `distributed.Client`. By default, the current default client.
        valid: One validation set, in a form that `gbdt_fast.train` accepts, made of Dask
            collections or files.
        callbacks: Functions that receive a `Progress` on the client after each round. If one
            returns True, training stops.
        **metadata_and_settings: The metadata columns `weight`, `offset` and `exposure`, in the same
            forms as `target`; and the settings of `gbdt_fast.train`.

    Returns:
        An ordinary `Model`, which does not depend on the cluster.

    Raises:
        InputError: The data or a setting is invalid, no worker starts in time, or an option is not
            supported on a cluster: absolute error, Huber, quantile, ranking and survival losses;
            multiple targets; `shared_trees`, `groups`, `time`, `intervals` and `text_features`;
            named sets in `valid`; other metrics; columns with more than 255 categories; and an
            `init_model` with target encodings or text scores.
        ClusterError: A worker was lost. Its `model` has the completed rounds, or is None if
            boosting had not started. Pass that as `init_model` to continue.
        TrainingInterrupted: Ctrl-C interrupted boosting. Its `model` has the completed rounds.

    Warns:
        DataWarning: As for `gbdt_fast.train`.
    """
    metadata_arguments, settings = resolve_arguments({"target": target, **metadata_and_settings})
    if unsupported := next(_find_unsupported_options(metadata_arguments, settings), None):
        raise InputError(f"{unsupported} is not supported on a cluster")
    inputs = create_partition_inputs(data, metadata_arguments)
    if valid is not None:
        inputs += _create_validation_inputs(valid, metadata_arguments)
    with contextlib.closing(Cluster(client or distributed.default_client(), inputs)) as cluster:
        dataset, target_summary = _bin_partitions(cluster, settings)
        task = infer_task(dataclasses.replace(dataset, metadata=target_summary), settings)
        totals = cluster.partitions.gather_results(Partition.encode_target, task)
        backend = ClusterBackend(
            cluster,
            task,
            dataset.with_metadata(target=np.empty(0)),
            task.encode_metadata(target_summary),
            totals,
        )
        return train_on_backend(backend, callbacks)


def _find_unsupported_options(
    metadata_arguments: dict[str, Any], settings: Settings
) -> Iterator[str]:
    """Describe each option that cannot be computed from per-partition sums."""
    for name in ("query", "event", *get_metadata_names(MetadataUsage.SPLITTING)):
        if name in metadata_arguments:
            yield f"`{name}`"
    if _has_multiple_columns(metadata_arguments["target"]):
        yield "a list of targets"
    yield from _find_unsupported_settings(settings)
    if settings.init_model and any(
        map(is_target_dependent, settings.init_model.schema.derived_features)
    ):
        yield "an `init_model` with target encodings or text scores"


def _find_unsupported_settings(settings: Settings) -> Iterator[str]:
    if settings.quantile:
        yield "`quantile`"
    # The intervals of `init_model` are kept as they are.
    if settings.intervals and not (settings.init_model and settings.init_model.calibration):
        yield "`intervals`"
    if settings.shared_trees:
        yield "`shared_trees`"
    if settings.text_features:
        yield "`text_features`"
    loss = make_builtin_loss(settings)
    if loss and (loss.task == RANKING or not loss.has_hessian):
        yield f"the loss {settings.loss!r}"
    for metric in settings.metrics:
        if callable(metric) or (metric in METRICS and not METRICS[metric].mean_exponent):
            yield f"the metric {get_metric_name(metric)!r}"


def _has_multiple_columns(target: Any) -> bool:
    return isinstance(target, list | tuple) or getattr(target, "shape", ())[1:] > (1,)


def _create_validation_inputs(valid: Any, training_arguments: dict[str, Any]) -> list[Any]:
    training_columns = {
        name: [value if is_column_reference(name, value) else None]
        for name, value in training_arguments.items()
    }
    if has_named_sets(valid, training_columns):
        raise InputError("named sets in `valid` are not supported on a cluster")
    data, metadata_arguments = parse_validation_set(valid, training_columns)
    return create_partition_inputs(data, metadata_arguments, is_validation=True)


def _bin_partitions(cluster: Cluster, settings: Settings) -> tuple[Dataset, Metadata]:
    """Infer the schema and bin every partition.

    Return a dataset with the schema but no rows, and the weighted distinct targets.
    """
    settings = settings.with_defaults({"text_features": []})
    partitions = cluster.partitions
    type_stats = merge_type_stats(partitions.gather_results(Partition.collect_type_stats, settings))
    summaries = partitions.gather_results(Partition.profile_columns, type_stats)
    profiler = merge_profilers(cluster.call_workers(WorkerActor.pop_merged_profiler))
    if profiler is None:
        raise InputError("the data has no usable rows")
    schema, binning = profiler.build_schema(settings.max_bins)
    _validate_category_counts(schema)
    bin_mapper = create_bin_mapper(schema, binning, MAX_BINNED_CATEGORIES)
    template = partitions.gather_results(Partition.build_dataset, schema, bin_mapper)[0]
    warnings = [warning for summary in summaries for warning in summary.warnings]
    leak_report = profiler.leak_detector.report
    template = leak_report.annotate_dataset(template)
    warnings += leak_report.warnings
    if not settings.init_model:
        warnings += WarningKind.EXCLUDED_COLUMNS.tag_messages(describe_unused_columns(schema))
    emit_data_warnings(warnings)
    n_input_rows = sum(summary.n_rows for summary in summaries)
    dataset = dataclasses.replace(template, warnings=tuple(warnings), n_input_rows=n_input_rows)
    return dataset, _merge_distinct_targets(summaries)


def _validate_category_counts(schema: Schema) -> None:
    for column in schema.columns:
        if column.n_codes > MAX_BINNED_CATEGORIES and not column.is_ordered:
            raise InputError(
                f"column {column.name!r} has {column.n_codes:,} categories; more than "
                f"{MAX_BINNED_CATEGORIES} are not supported on a cluster"
            )


def _merge_distinct_targets(summaries: Sequence[PartitionSummary]) -> Metadata:
    # Each target is listed twice, because classes of one row each would be mistaken for IDs.
    targets = concatenate_values([summary.distinct_targets for summary in summaries] * 2)
    weights = np.concatenate([summary.target_weights for summary in summaries] * 2)
    return Metadata(len(weights), targets, weights)
