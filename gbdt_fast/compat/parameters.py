"""Reading another library's parameters, and converting their units to those of our settings."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from gbdt_fast.compat.data import EncodedRows
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.setting_types import SettingType, make_integer_type
from gbdt_fast.settings import SETTING_SPECS

ANY_INTEGER = make_integer_type(-(1 << 63))
MAX_LEAVES = 1 << 16
"""The largest `max_leaves`, which stands for an unlimited number."""

_LINK_LOSSES = ("log_loss", "poisson", "gamma", "tweedie")
_MAX_LINK_STEP = 100.0
"""Replaces the tighter Newton step limits of `_LINK_LOSSES`. The other libraries have none."""

type GradientFunction = Callable[[Array, Array], tuple[Any, Any]]
"""A custom loss: `(label, raw_scores) -> (gradients, hessians)`."""


def resolve_aliases(parameters: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Rename `parameters` to their main names, and drop those that are None.

    `aliases` has the space-separated aliases of each main name. The main name takes precedence
    over its aliases, and an earlier alias over a later one.
    """
    resolved = {name: value for name, value in parameters.items() if value is not None}
    for main_name, alias_names in aliases.items():
        for alias in alias_names.split():
            if alias in resolved:
                resolved.setdefault(main_name, resolved.pop(alias))
    return resolved


def make_unsupported_error(name: str, value: Any, remedy: str = "") -> InputError:
    """Return the error for a parameter that would change the model in a way that we lack."""
    suffix = f"; {remedy}" if remedy else ""
    return InputError(f"`{name}`={value!r} is not supported by gbdt-fast{suffix}")


def validate_supported(parameters: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """Reject each parameter whose value is not among its `supported` values."""
    for name, values in supported.items():
        if name in parameters and not any(np.array_equal(parameters[name], v) for v in values):
            remedy = f"use {values[0]!r}" if values else "remove it"
            raise make_unsupported_error(name, parameters[name], remedy)


def warn_about_unknown(parameters: Collection[str], known_names: Collection[str]) -> None:
    """Warn about the names that the other library does not know either, and so ignores."""
    if unknown_names := sorted(set(parameters) - set(known_names)):
        warnings.warn(f"unknown parameters are ignored: {', '.join(unknown_names)}", stacklevel=3)


def read_number(parameters: Mapping[str, Any], name: str, value_type: SettingType) -> Any:
    """Return a validated numeric parameter. Both libraries also accept it as a string."""
    value = parameters[name]
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            raise InputError(f"`{name}` must be {value_type.description}; got {value!r}") from None
    return value_type.validate(name, value)


def read_settings(parameters: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Read the parameter that `names` gives for each setting. An error names the parameter."""
    return {
        setting: read_number(parameters, name, SETTING_SPECS[setting].value_type)
        for setting, name in names.items()
    }


def parse_list(value: Any) -> list[Any]:
    """Return a list parameter, which may be one number or a string such as "(1,0)" or "[0],[1]"."""
    if isinstance(value, str):
        items = json.loads("[" + value.replace("(", "").replace(")", "").rstrip(", ") + "]")
        is_double_bracketed = len(items) == 1 and items[0] and isinstance(items[0], list)
        return items[0] if is_double_bracketed and isinstance(items[0][0], list) else items
    return [value] if np.isscalar(value) else list(value)


def validate_class_labels(label: Array, class_count: int) -> None:
    """Raise `InputError` unless the distinct labels are exactly 0 to `class_count - 1`."""
    classes = np.unique(label)
    if not np.array_equal(classes, np.arange(class_count)):
        raise InputError(
            f"the training labels must be 0 to {class_count - 1}, and include each of those; "
            f"got {np.array2string(classes, threshold=20)}"
        )


def make_tweedie_settings(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the Tweedie loss, which is Poisson's at a power of 1."""
    if float(parameters["tweedie_variance_power"]) == 1:
        return {"task": "regression", "loss": "poisson"}
    settings = read_settings(parameters, {"tweedie_power": "tweedie_variance_power"})
    return {"task": "regression", "loss": "tweedie", **settings}


def compute_log_odds(rows: EncodedRows) -> Array:
    """Return the log-odds of the weighted mean label, as a base score."""
    mean = np.clip(np.average(rows.label, weights=rows.weight), 1e-15, 1 - 1e-15)
    return np.log([mean / (1 - mean)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """One of our losses, and how the other library's derivatives of it differ from ours."""

    settings: dict[str, Any]
    """`task`, `loss` and the loss's own settings."""
    gradient_scale: float = 1.0
    """The other library's gradient divided by ours. It is 1 if leaf values are Newton steps."""
    hessian_scale: float = 1.0
    positive_weight: float = 1.0
    """A factor on the training weights of the rows whose label is 1."""
    weight_scale: float = 1.0
    """A factor on the training weights of all rows."""
    applies_weights: bool = True
    """False for a user's function, which must apply the sample weights itself."""
    base_score: Array | None = None
    """The raw score that boosting starts from, or None for the one that minimizes the loss."""


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """The arguments of one call to `train`."""

    settings: dict[str, Any]
    weight: Array | None
    base_score: Array | None
    gain_scale: float
    """The other library's split gain divided by ours."""


def make_training_plan(
    objective: Objective, tree_settings: Mapping[str, Any], rows: EncodedRows
) -> TrainingPlan:
    """Convert `tree_settings` from the other library's units.

    Its sums of gradients and hessians are multiples of ours: it does not normalize the weights to
    a mean of 1, and does not reweight a uniform row sample. Dividing each penalty by the same
    factor gives the same splits and leaf values.
    """
    weight = rows.weight if objective.applies_weights else None
    if objective.positive_weight != 1:
        class_factors = np.where(rows.label == 1, objective.positive_weight, 1.0)
        weight = class_factors if weight is None else weight * class_factors
    settings = {**tree_settings, **objective.settings}
    row_scale = settings["subsample"] if settings["sampling"] == "uniform" else 1.0
    row_scale *= objective.weight_scale
    if weight is not None and (weight > 0).any():
        row_scale *= weight[weight > 0].mean()
    gradient_scale = objective.gradient_scale * row_scale
    hessian_scale = objective.hessian_scale * row_scale
    gain_scale = gradient_scale**2 / hessian_scale
    settings["l1_regularization"] /= gradient_scale
    settings["l2_regularization"] /= hessian_scale
    settings["min_child_weight"] /= hessian_scale
    settings["min_split_gain"] /= gain_scale
    settings["learning_rate"] /= objective.hessian_scale
    default_step = _MAX_LINK_STEP if settings["loss"] in _LINK_LOSSES else None
    settings["max_delta_step"] = (
        settings["max_delta_step"] * objective.hessian_scale or default_step
    )
    return TrainingPlan(settings, weight, objective.base_score, gain_scale)


def make_fraction(count: int, feature_count: int) -> float:
    """Return the fraction that samples `count` features, and at least one."""
    return max(1, count) / feature_count
