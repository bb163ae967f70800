"""Conversion between a `Task` and the `target` and `settings` entries of a model file.

The target's keys are those of the released format. Settings are stored under their public names.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from gbdt_fast.dataset.target import Target, combine_targets
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME
from gbdt_fast.serialization.integrity import check_integrity, get_field
from gbdt_fast.setting_types import OPEN_UNIT_INTERVAL
from gbdt_fast.settings import CLASSIFICATION, SETTING_SPECS, TASKS, Settings

_MAPPING_SETTINGS = ("class_weight", "monotone_constraints")
"""These dicts are stored as lists of pairs, because the keys of a JSON object must be strings."""

_CLASS_DTYPE_KINDS = "Obiuf"
"""The NumPy dtype kinds of class labels: object, boolean, signed, unsigned and floating point."""


def encode_task(task: Task) -> dict[str, Any]:
    """Return the task's entries of the JSON document."""
    return {"target": _encode_target(task.target), "settings": _encode_settings(task)}


def decode_task(document: Mapping[str, Any]) -> Task:
    """Read and validate the task."""
    target = _decode_target(document["target"])
    task = Task.from_target(target, _decode_settings(document["settings"]))
    check_integrity(
        task.loss.task == task.target.task,
        f"loss {task.loss.name!r} does not apply to task '{task.target.task}'",
    )
    return task


def _encode_target(target: Target) -> dict[str, Any]:
    return {
        "task": target.task,
        "name": target.name,
        "classes": target.classes.tolist(),
        "positive": target.positive_index,
        "threshold": target.threshold,
        "class_weights": target.class_weights.tolist(),
        "parts": list(map(_encode_target, target.target_columns)),
        "scales": target.scales.tolist(),
        "baseline": target.survival_baseline.tolist(),
        "class_type": target.classes.dtype.name,
    }


def _decode_target(entry: Mapping[str, Any]) -> Target:
    n_targets = len(entry["parts"]) or 1
    scales = np.array(entry["scales"], np.float64)
    check_integrity(
        scales.shape == (n_targets,) and (scales > 0).all(),
        "'target.scales' must have one positive value per target",
    )
    survival_baseline = np.array(entry["baseline"], np.float64)
    check_integrity(
        survival_baseline.shape[:-1] == (2,) and (np.diff(survival_baseline) >= 0).all(),
        "'target.baseline' must have two non-decreasing rows: times and cumulative hazards",
    )
    if entry["parts"]:
        return copy.replace(
            combine_targets(list(map(_decode_target, entry["parts"]))),
            scales=scales,
            threshold=OPEN_UNIT_INTERVAL.validate("threshold", entry["threshold"]),
        )
    target = Target(
        task=get_field(entry, "task", str),
        name=entry["name"],
        classes=_decode_classes(entry),
        positive_index=get_field(entry, "positive", int),
        threshold=get_field(entry, "threshold", float),
        class_weights=np.array(entry["class_weights"], np.float64),
        scales=scales,
        survival_baseline=survival_baseline,
    )
    _validate_single_target(target)
    return target


def _decode_classes(entry: Mapping[str, Any]) -> Array:
    dtype = np.dtype(entry["class_type"])
    check_integrity(dtype.kind in _CLASS_DTYPE_KINDS, f"unsupported 'target.class_type' {dtype}")
    return np.array(entry["classes"], dtype)


def _validate_single_target(target: Target) -> None:
    check_integrity(target.task in TASKS, f"unknown 'target.task' {target.task!r}")
    check_integrity(isinstance(target.name, str | None), "'target.name' must be a string or null")
    check_integrity(
        target.classes.ndim == 1 and (len(target.classes) > 0) == (target.task == CLASSIFICATION),
        "'target.classes' must be a flat list that is non-empty exactly for classification",
    )
    check_integrity(
        target.positive_index in (0, 1),
        f"'target.positive' must be 0 or 1; got {target.positive_index}",
    )
    check_integrity(
        0 < target.threshold < 1,
        f"'target.threshold' must be between 0 and 1; got {target.threshold}",
    )
    check_integrity(
        target.class_weights.shape in ((0,), target.classes.shape),
        "'target.class_weights' must be empty or have one value per class",
    )


def _encode_settings(task: Task) -> dict[str, Any]:
    """Omit callables, which cannot be stored, and `n_jobs`, which does not affect the model."""
    entry = {name: getattr(task.settings, name) for name in SETTING_SPECS if name != "n_jobs"}
    entry["loss"] = task.loss.name
    entry["metric"] = _drop_custom_metrics(entry["metric"])
    for name in _MAPPING_SETTINGS:
        if isinstance(entry[name], dict):
            entry[name] = list(entry[name].items())
    return {name: value for name, value in entry.items() if value is not None}


def _drop_custom_metrics(metric: Any) -> str | list[str] | None:
    match metric:
        case str():
            return metric
        case list():
            return [name for name in metric if isinstance(name, str)] or None
        case _:
            return None


def _decode_settings(entry: dict[str, Any]) -> Settings:
    arguments = entry | {"init_model": None}
    for name in _MAPPING_SETTINGS:
        if isinstance(entry.get(name), list):
            arguments[name] = dict(entry[name])
    if entry["loss"] != CUSTOM_LOSS_NAME:
        return Settings.from_arguments(arguments)
    # The placeholder name of a custom loss is not a valid argument, so it bypasses validation.
    settings = Settings.from_arguments(arguments | {"loss": None})
    return copy.replace(settings, loss=CUSTOM_LOSS_NAME)
