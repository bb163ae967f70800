"""`Model.refit`: trains a model's features and boosters on new rows, with no search."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gbdt_fast.boosting.local_backend import LocalBackend
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.boosting.training_plan import TrainingPlan
from gbdt_fast.dataset.builder import build_training_dataset
from gbdt_fast.dataset.column import CATEGORY
from gbdt_fast.dataset.column_profiler import describe_unused_columns
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.task import Task, infer_task
from gbdt_fast.errors import InputError, WarningKind, emit_data_warnings, flush_data_warnings
from gbdt_fast.feature_engineering.feature_specs import FEATURE_CLASS_BY_KIND
from gbdt_fast.fitting import build_predictor, encode_training_dataset, fit_and_calibrate
from gbdt_fast.formatting import format_list
from gbdt_fast.io.column_values import to_canonical_string
from gbdt_fast.metadata_columns import split_metadata_arguments, to_metadata_argument
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME
from gbdt_fast.prediction import Predictor
from gbdt_fast.progress import attach_progress_display
from gbdt_fast.serialization.integrity import get_field, make_corruption_error
from gbdt_fast.serialization.training_plan_codec import decode_training_plan
from gbdt_fast.settings import (
    SettingGroup,
    Settings,
    get_setting_names,
    validate_setting_names,
)

_OVERRIDABLE_SETTINGS = (
    *get_setting_names(SettingGroup.PARSING),
    "on_unknown",
    "n_jobs",
    "verbose",
)


def refit_predictor(model: Predictor, data: Any, arguments: Mapping[str, Any]) -> Predictor:
    """Train the plan of `model` on `data`. `arguments` has metadata columns and settings."""
    plan, user_settings, had_valid = _read_refit_record(model)
    if isinstance(data, Dataset):
        raise InputError("`data` of `refit` must be a table or a file, not the result of `prepare`")
    metadata_arguments, setting_arguments = split_metadata_arguments(arguments)
    recorded_settings = _resolve_settings(model, setting_arguments)
    settings = dataclasses.replace(recorded_settings, **user_settings)
    dataset = _read_dataset(
        model.schema, plan, data, _resolve_metadata(model, metadata_arguments), settings
    )
    task = _infer_same_task(model.target, dataset, settings)
    backend = LocalBackend(task, encode_training_dataset(dataset, task, has_valid=had_valid))
    flush_data_warnings()
    with attach_progress_display(backend.dataset, task, ()) as callbacks:
        fit, calibration = fit_and_calibrate(backend, Trainer(callbacks), callbacks, plan)
    emit_data_warnings(fit.warnings, WarningKind.TRAINING)
    summary = model.training_summary
    fit = dataclasses.replace(fit, settings=recorded_settings, ensemble=summary.ensemble)
    refitted = build_predictor(fit, backend, calibration)
    new_summary = dataclasses.replace(refitted.training_summary, refit_record=summary.refit_record)
    return dataclasses.replace(refitted, training_summary=new_summary)


def _read_refit_record(model: Predictor) -> tuple[TrainingPlan, dict[str, Any], bool]:
    """Return the plan, the settings that training resolved, and whether it had `valid`."""
    record = model.training_summary.refit_record
    if record is None or "plan" not in record:
        if record:
            cause = record.get("unsupported_reason")
        elif model.training_summary.row_count:
            cause = "it was saved by a release before 0.3.0, which did not record its training plan"
        else:
            cause = "it was imported from another library"
        raise InputError(f"`refit` does not apply to this model, because {cause}; use `train`")
    try:
        settings = Settings.from_arguments(record["user_settings"])
        return (
            decode_training_plan(record["plan"], model),
            {name: getattr(settings, name) for name in record["user_settings"]},
            get_field(record, "had_valid", bool),
        )
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise make_corruption_error(f"'training.refit' is malformed ({error!r})") from None


def _resolve_settings(model: Predictor, arguments: Mapping[str, Any]) -> Settings:
    """Return the model's settings with `arguments`, which must not affect the trees."""
    has_custom_loss = model.task.loss.name == CUSTOM_LOSS_NAME
    allowed_names = [*_OVERRIDABLE_SETTINGS, *(["loss"] if has_custom_loss else [])]
    validate_setting_names(arguments, allowed_names)
    overrides = Settings.from_arguments(arguments)
    settings = dataclasses.replace(
        model.settings, **{name: getattr(overrides, name) for name in arguments}
    )
    if has_custom_loss and not callable(settings.loss):
        raise InputError(
            "the model was trained with a custom loss, which a model file does not store; pass "
            "the function as `loss`"
        )
    return settings


def _resolve_metadata(model: Predictor, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the same metadata arguments as in training. They default to the same column names."""
    defaults = {
        name: to_metadata_argument(name, column_names)
        for name, column_names in model.metadata_columns.items()
        if name != "folds"
    }
    if new_names := arguments.keys() - defaults.keys():
        raise InputError(f"`{min(new_names)}` does not apply: the model was trained without it")
    resolved = defaults | dict(arguments)
    for name, value in resolved.items():
        if value is None:
            raise InputError(f"`{name}` is required: the model was trained with an array for it")
    return resolved


def _read_dataset(
    schema: Schema,
    plan: TrainingPlan,
    data: Any,
    metadata_arguments: dict[str, Any],
    settings: Settings,
) -> Dataset:
    """Read `data` with the column types of `schema`, and learn new categories and bin edges."""
    dataset = build_training_dataset(
        data,
        metadata_arguments,
        dataclasses.replace(settings, text_features=list(schema.text_columns.values())),
        keep_raw_columns=settings.learns_features,
        template=_create_schema_template(schema),
        required_raw_columns=_list_source_columns(plan, schema),
    )
    known_warnings = describe_unused_columns(schema)
    emit_data_warnings(warning for warning in dataset.warnings if warning not in known_warnings)
    return dataset


def _create_schema_template(schema: Schema) -> Schema:
    """Return a copy of `schema` without its categories and without the pipeline's features."""
    columns = tuple(
        dataclasses.replace(column, categories=(), is_id=False, is_text=False, unseen_fraction=0.0)
        for column in schema.columns
    )
    features = tuple(
        feature for feature in schema.derived_features if feature.kind not in FEATURE_CLASS_BY_KIND
    )
    return dataclasses.replace(schema, columns=columns, derived_features=features)


def _list_source_columns(plan: TrainingPlan, schema: Schema) -> list[int]:
    """Return the indices of the numeric columns from which `plan` derives features."""
    sources = [source for feature in plan.pipeline.features for source in feature.sources]
    if plan.pipeline.trend_column is not None:
        sources.append(plan.pipeline.trend_column)
    if plan.calibration_plan:
        sources += _list_source_columns(plan.calibration_plan, schema)
    return [source for source in sources if schema.columns[source].kind != CATEGORY]


def _infer_same_task(expected: Target, dataset: Dataset, settings: Settings) -> Task:
    """Infer the class weights and the target scales anew. The outputs must stay the same."""
    task = infer_task(dataset, dataclasses.replace(settings, task=expected.task))
    n_targets, n_expected = len(task.target.scales), len(expected.scales)
    if n_targets != n_expected:
        raise InputError(
            f"`target` must have {n_expected} columns, as in training; got {n_targets}"
        )
    classes, expected_classes = (
        list(map(to_canonical_string, target.classes.ravel())) for target in (task.target, expected)
    )
    if classes != expected_classes:
        raise InputError(
            f"`target` must have the model's classes, {format_list(expected_classes)}; got "
            f"{format_list(classes)}. Use `train` for other classes"
        )
    return task.with_settings(task=settings.task)
