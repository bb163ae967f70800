"""LightGBM's objectives and metrics."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.compat import metrics
from gbdt_fast.compat.data import EncodedRows
from gbdt_fast.compat.metrics import MetricFunction, make_mean_metric
from gbdt_fast.compat.parameters import (
    GradientFunction,
    Objective,
    compute_log_odds,
    make_tweedie_settings,
    make_unsupported_error,
    parse_list,
    read_number,
    read_settings,
    validate_class_labels,
)
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.setting_types import POSITIVE_FLOAT, make_integer_type

CUSTOM_OBJECTIVE = "custom"

_SHARED_ALIASES = {
    "l1": "regression_l1 mean_absolute_error mae",
    "l2": "regression regression_l2 mean_squared_error mse",
    "rmse": "l2_root root_mean_squared_error",
    "mape": "mean_absolute_percentage_error",
    "binary_logloss": "binary",
    "multi_logloss": "multiclass softmax",
    "cross_entropy": "xentropy",
    "ndcg": "lambdarank",
    CUSTOM_OBJECTIVE: "none null na",
}
"""The aliases of each metric. The name of an objective is an alias of its default metric."""
_MAIN_NAMES = {alias: name for name, names in _SHARED_ALIASES.items() for alias in names.split()}


def get_main_name(name: Any) -> str:
    """Return the main name of a metric, or that of the default metric of an objective."""
    if callable(name):
        return CUSTOM_OBJECTIVE
    return _MAIN_NAMES.get(name.strip().lower(), name.strip().lower())


def translate_objective(
    parameters: Mapping[str, Any], rows: EncodedRows, custom_loss: GradientFunction | None
) -> Objective:
    """Return the objective of `parameters`, with the base score that LightGBM starts from."""
    class_count = read_number(parameters, "num_class", make_integer_type(1))
    if class_count > 1 or get_main_name(parameters["objective"]) == "multi_logloss":
        objective = _translate_multiclass(parameters, rows, class_count)
    elif custom_loss:
        objective = Objective(settings={"task": "regression"})
    else:
        objective = _translate_single_output(parameters, rows)
    if custom_loss:
        settings = objective.settings | {"loss": custom_loss}
        objective = copy.replace(objective, settings=settings, applies_weights=False)
    if custom_loss or rows.offset is not None or not parameters["boost_from_average"]:
        return copy.replace(objective, base_score=np.zeros(class_count))
    return objective


def _translate_multiclass(
    parameters: Mapping[str, Any], rows: EncodedRows, class_count: int
) -> Objective:
    name = parameters["objective"]
    if get_main_name(name) not in ("multi_logloss", CUSTOM_OBJECTIVE):
        raise make_unsupported_error("objective", name, f"`num_class`={class_count} needs softmax")
    if class_count < 3:
        raise make_unsupported_error("num_class", class_count, "for two classes use 'binary'")
    validate_class_labels(rows.label, class_count)
    return Objective(settings={"task": "classification", "loss": "log_loss"})


def _translate_single_output(parameters: Mapping[str, Any], rows: EncodedRows) -> Objective:
    def make_regression(loss: Any, **fields: Any) -> Objective:
        return Objective(settings={"task": "regression", "loss": loss}, **fields)

    match get_main_name(parameters["objective"]):
        case "l2" | "rmse":
            return make_regression("squared_error")
        case "l1":
            return make_regression("absolute_error", gradient_scale=2.0)
        case "quantile":
            settings = read_settings(parameters, {"quantile": "alpha"})
            return Objective(settings={"task": "regression", "loss": "quantile", **settings})
        case "huber" | "fair" as name:
            mean = np.average(rows.label, weights=rows.weight, keepdims=True)
            return make_regression(_make_robust_loss(name, parameters), base_score=mean)
        case "poisson":
            hessian_offset = read_number(parameters, "poisson_max_delta_step", POSITIVE_FLOAT)
            return make_regression("poisson", hessian_scale=math.exp(hessian_offset))
        case "gamma":
            return make_regression("gamma")
        case "tweedie":
            return Objective(settings=make_tweedie_settings(parameters))
        case "cross_entropy":
            return make_regression("log_loss")
        case "binary_logloss":
            return _translate_binary(parameters, rows)
        case "ndcg":
            level = read_number(parameters, "lambdarank_truncation_level", make_integer_type(30))
            if rows.query is None:
                raise InputError("the objective 'lambdarank' needs `group`, the query sizes")
            return Objective(settings={"task": "ranking", "loss": "lambdarank", "ndcg_at": level})
    raise make_unsupported_error("objective", parameters["objective"])


def _make_robust_loss(name: str, parameters: Mapping[str, Any]) -> GradientFunction:
    """Return the Huber or the Fair loss. Their scale is fixed, unlike that of our Huber loss."""
    scale = read_number(parameters, "alpha" if name == "huber" else "fair_c", POSITIVE_FLOAT)

    def compute_gradients(label: Array, raw_scores: Array) -> tuple[Any, Any]:
        errors = raw_scores - label
        if name == "huber":
            return errors.clip(-scale, scale), 1.0
        damping = scale / (np.abs(errors) + scale)
        return errors * damping, damping**2

    return compute_gradients


def _translate_binary(parameters: Mapping[str, Any], rows: EncodedRows) -> Objective:
    """Class weights change the gradients, but not the base score."""
    validate_class_labels(rows.label, 2)
    positive_weight = read_number(parameters, "scale_pos_weight", POSITIVE_FLOAT)
    weight_scale = 1.0
    if parameters["is_unbalance"]:
        if positive_weight != 1:
            raise InputError("`is_unbalance` and `scale_pos_weight` cannot both be set")
        positive_weight = (rows.label == 0).sum() / (rows.label == 1).sum()
        weight_scale = max(1.0, 1 / positive_weight)  # The larger class has a weight of 1.
    return Objective(
        settings={"task": "classification", "loss": "log_loss"},
        positive_weight=positive_weight,
        weight_scale=weight_scale,
        base_score=None if positive_weight == 1 else compute_log_odds(rows),
    )


class Metric(NamedTuple):
    """A built-in metric, under the name that LightGBM reports."""

    name: str
    compute: MetricFunction
    maximize: bool = False


def list_metric_names(value: Any) -> list[str]:
    """Return the names in a `metric` parameter: a list, or a comma-separated string."""
    return [name for name in (value.split(",") if isinstance(value, str) else value) if name]


def create_metrics(parameters: Mapping[str, Any]) -> list[Metric]:
    """Return the metrics that `parameters` name, or else the objective's default metric."""
    names = list_metric_names(parameters.get("metric", ())) or [parameters["objective"]]
    result = []
    for name in dict.fromkeys(map(get_main_name, names)):
        if name == "ndcg":
            result += [
                Metric(f"ndcg@{cutoff}", metrics.make_ndcg_metric(cutoff), True)
                for cutoff in sorted(parse_list(parameters["eval_at"]))
            ]
        elif name in _MAXIMIZED_METRICS:
            result.append(Metric(name, _MAXIMIZED_METRICS[name], True))
        elif name != CUSTOM_OBJECTIVE:
            result.append(Metric(name, _create_loss_metric(name, parameters)))
    return result


def _create_loss_metric(name: str, parameters: Mapping[str, Any]) -> MetricFunction:
    alpha = float(parameters["alpha"])
    functions = {
        "l1": make_mean_metric(metrics.compute_absolute_errors),
        "l2": make_mean_metric(metrics.compute_squared_errors),
        "rmse": metrics.compute_rmse,
        "quantile": make_mean_metric(metrics.compute_pinball_losses, alpha),
        "huber": make_mean_metric(_compute_huber_losses, alpha),
        "fair": make_mean_metric(_compute_fair_losses, float(parameters["fair_c"])),
        "mape": make_mean_metric(_compute_relative_errors),
        "poisson": make_mean_metric(metrics.compute_poisson_losses),
        "gamma": make_mean_metric(metrics.compute_gamma_losses),
        "gamma_deviance": _compute_total_gamma_deviance,
        "tweedie": make_mean_metric(
            metrics.compute_tweedie_losses, float(parameters["tweedie_variance_power"])
        ),
        "binary_logloss": make_mean_metric(metrics.compute_binary_log_losses),
        "cross_entropy": make_mean_metric(metrics.compute_binary_log_losses),
        "binary_error": make_mean_metric(metrics.compute_binary_errors),
        "multi_logloss": make_mean_metric(metrics.compute_multiclass_log_losses),
        "multi_error": make_mean_metric(metrics.compute_multiclass_errors),
    }
    if name not in functions:
        raise make_unsupported_error("metric", name, "pass a custom evaluation function")
    return functions[name]


def _compute_huber_losses(label: Array, prediction: Array, delta: float) -> Array:
    errors = np.abs(label - prediction)
    clipped_errors = np.minimum(errors, delta)
    return clipped_errors * (errors - clipped_errors / 2)


def _compute_fair_losses(label: Array, prediction: Array, scale: float) -> Array:
    scaled_errors = np.abs(label - prediction) / scale
    return scale**2 * (scaled_errors - np.log1p(scaled_errors))


def _compute_relative_errors(label: Array, prediction: Array) -> Array:
    return np.abs(label - prediction) / np.maximum(1, np.abs(label))


def _compute_total_gamma_deviance(rows: Metadata, predictions: Array) -> float:
    """LightGBM reports this metric as a sum over the rows, not as a mean."""
    return float(rows.row_weights @ metrics.compute_gamma_deviances(rows.target, predictions))


def _compute_r2(rows: Metadata, predictions: Array) -> float:
    variance = rows.compute_mean(np.square(rows.target - rows.compute_mean(rows.target)))
    return 1 - metrics.compute_rmse(rows, predictions) ** 2 / (variance or math.nan)


_MAXIMIZED_METRICS: dict[str, MetricFunction] = {
    "auc": metrics.compute_auc,
    "average_precision": metrics.compute_average_precision,
    "r2": _compute_r2,
}
