"""Parses the `valid` argument of `train`, and reads its sets with the training schema."""

from collections.abc import Mapping
from typing import Any

from gbdt_fast.boosting.backend import DEFAULT_VALIDATION_SET_NAME, describe_validation_set
from gbdt_fast.boosting.early_stopping import TRAINING_SET_NAME
from gbdt_fast.dataset.builder import build_aligned_dataset
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task, validate_events
from gbdt_fast.errors import InputError, emit_data_warnings
from gbdt_fast.metadata_columns import (
    MetadataUsage,
    get_metadata_names,
    to_metadata_argument,
    unpack_survival_target,
)

type MetadataColumnNames = Mapping[str, list[str | None]]
"""The input columns of each metadata argument in training. None stands for an array."""


def read_validation_sets(valid: Any, training_dataset: Dataset, task: Task) -> dict[str, Dataset]:
    """Return each set in `valid` by name, binned and encoded like `training_dataset`."""
    if not has_named_sets(valid, training_dataset.metadata_columns):
        valid = {DEFAULT_VALIDATION_SET_NAME: valid}
    return {
        name: _read_validation_set(name, validation_set, training_dataset, task)
        for name, validation_set in valid.items()
    }


def has_named_sets(valid: Any, training_columns: MetadataColumnNames) -> bool:
    """Distinguish a dict of validation sets from one set given as a dict.

    One set may be a dict of metadata arguments, a dict of columns, or a single record.
    """
    if not (isinstance(valid, Mapping) and valid):
        return False
    if {"data", *training_columns["target"]} & set(valid):
        return False
    return not any(getattr(value, "ndim", 2) == 1 for value in valid.values())


def parse_validation_set(
    valid: Any, training_columns: MetadataColumnNames
) -> tuple[Any, dict[str, Any]]:
    """Return one set's data and metadata arguments, which default to the training columns."""
    arguments = dict(unpack_survival_target(_to_keyword_arguments(valid)))
    data = arguments.pop("data")
    allowed_names = get_metadata_names(MetadataUsage.PREDICTION, MetadataUsage.EVALUATION)
    for name in arguments:
        if name not in allowed_names:
            raise InputError(
                f"`valid` accepts the keys data, {', '.join(allowed_names)}; got {name!r}"
            )
    defaults = {
        name: to_metadata_argument(name, columns)
        for name, columns in training_columns.items()
        if name in allowed_names
    }
    metadata_arguments = defaults | arguments
    for name, value in metadata_arguments.items():
        if value is None and name != "weight":
            raise InputError(
                f"`valid` requires its own {name}: pass valid={{'data': ..., {name!r}: ...}}"
            )
    return data, metadata_arguments


def _to_keyword_arguments(valid: Any) -> dict[str, Any]:
    """Convert any form of one validation set into a dict with the key "data"."""
    if isinstance(valid, list) and valid and isinstance(valid[0], tuple):
        if len(valid) > 1:
            raise InputError(
                f"got a list of {len(valid)} sets; name several sets in `valid` with a dict, as in "
                "{'recent': (X, y), 'older': (X2, y2)}; early stopping uses the first"
            )
        valid = valid[0]
    if isinstance(valid, tuple):
        return dict(zip(("data", "target", "weight"), valid, strict=False))
    if isinstance(valid, Mapping) and "data" in valid:
        return dict(valid)
    return {"data": valid}


def _read_validation_set(name: str, valid: Any, training_dataset: Dataset, task: Task) -> Dataset:
    if name == TRAINING_SET_NAME or not isinstance(name, str):
        raise InputError(
            f"a set in `valid` cannot be named {name!r}: names must be strings, and "
            f"{TRAINING_SET_NAME!r} is reserved for the training rows"
        )
    data, metadata_arguments = parse_validation_set(valid, training_dataset.metadata_columns)
    context = f"in {describe_validation_set(name)}"
    try:
        dataset = build_aligned_dataset(training_dataset, data, metadata_arguments, task.settings)
        dataset = task.encode_dataset(dataset)
        validate_events(dataset.metadata)
    except InputError as error:
        raise InputError(f"{context}, {error}") from None
    emit_data_warnings(dataset.warnings, prefix=f"{context}: ")
    return dataset
