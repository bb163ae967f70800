"""XGBoost's objectives and metrics."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.special

from gbdt_fast.compat import metrics
from gbdt_fast.compat.data import EncodedRows
from gbdt_fast.compat.metrics import MetricFunction, make_mean_metric
from gbdt_fast.compat.parameters import (
    GradientFunction,
    Objective,
    make_tweedie_settings,
    make_unsupported_error,
    read_number,
    read_settings,
    validate_class_labels,
)
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.ranking import MAX_QUERY_ROWS
from gbdt_fast.setting_types import POSITIVE_FLOAT, make_integer_type

_LOGIT_OBJECTIVES = ("binary:logistic", "binary:logitraw", "reg:logistic")
_LOG_OBJECTIVES = ("count:poisson", "reg:gamma", "reg:tweedie")
_SOFTMAX_OBJECTIVES = ("multi:softprob", "multi:softmax")
_CLASS_WEIGHTED_OBJECTIVES = (*_LOGIT_OBJECTIVES, "reg:squarederror", "reg:gamma")
"""The objectives in which `scale_pos_weight` applies, to the rows whose label is 1."""

_DEFAULT_METRICS = {
    "reg:squarederror": "rmse",
    "reg:logistic": "rmse",
    "reg:absoluteerror": "mae",
    "reg:quantileerror": "quantile",
    "reg:pseudohubererror": "mphe",
    "reg:gamma": "gamma-deviance",
    "reg:tweedie": "tweedie-nloglik@{tweedie_variance_power:g}",
    "count:poisson": "poisson-nloglik",
    "binary:logistic": "logloss",
    "binary:logitraw": "logloss",
    "multi:softprob": "mlogloss",
    "multi:softmax": "mlogloss",
    "rank:ndcg": "ndcg@{lambdarank_num_pair_per_sample}",
}
"""The default metric of each supported objective."""


def to_raw_scores(objective_name: str, predictions: Any) -> Array:
    """Apply the objective's link function. Softmax scores are exact up to a constant per row."""
    if objective_name in _LOGIT_OBJECTIVES:
        return scipy.special.logit(np.clip(predictions, 1e-16, 1 - 1e-16))
    if objective_name in (*_LOG_OBJECTIVES, *_SOFTMAX_OBJECTIVES):
        return np.log(np.maximum(predictions, np.finfo(float).tiny))
    return np.array(predictions, np.float64)


def translate_objective(
    parameters: Mapping[str, Any], rows: EncodedRows, custom_loss: GradientFunction | None
) -> Objective:
    """Return the objective of `parameters`, with the base score that XGBoost starts from."""
    name = parameters["objective"]
    objective = _translate_builtin(parameters, rows)
    if name in _CLASS_WEIGHTED_OBJECTIVES and not custom_loss:
        positive_weight = read_number(parameters, "scale_pos_weight", POSITIVE_FLOAT)
        objective = copy.replace(objective, positive_weight=positive_weight)
        if positive_weight != 1 and name in _LOGIT_OBJECTIVES:
            weight = np.where(rows.label == 1, positive_weight, 1.0)
            weight *= 1.0 if rows.weight is None else rows.weight
            newton_step = 4 * (np.average(rows.label, weights=weight, keepdims=True) - 0.5)
            objective = copy.replace(objective, base_score=newton_step)
    base_score = parameters.get("base_score", 0.5 if custom_loss else None)
    if custom_loss:
        task = objective.settings["task"]
        if task == "regression" and name in (*_LOG_OBJECTIVES, *_LOGIT_OBJECTIVES):
            raise make_unsupported_error(
                "objective", name, "a custom objective cannot use its link"
            )
        objective = Objective(settings={"task": task, "loss": custom_loss}, applies_weights=False)
    if base_score is None:
        return objective
    is_raw = name in (*_SOFTMAX_OBJECTIVES, "binary:logitraw")
    raw_score = np.asarray(base_score, float) if is_raw else to_raw_scores(name, float(base_score))
    return copy.replace(objective, base_score=np.atleast_1d(raw_score))


def _translate_builtin(parameters: Mapping[str, Any], rows: EncodedRows) -> Objective:
    def make_regression(loss: Any, **fields: Any) -> Objective:
        return Objective(settings={"task": "regression", "loss": loss}, **fields)

    classification = {"task": "classification", "loss": "log_loss"}
    match parameters["objective"]:
        case "reg:squarederror":
            return make_regression("squared_error")
        case "reg:absoluteerror":
            return make_regression("absolute_error", gradient_scale=2.0)
        case "reg:quantileerror":
            return Objective(settings={"task": "regression", **_read_quantile(parameters)})
        case "reg:pseudohubererror":
            return make_regression(_make_pseudo_huber_loss(parameters))
        case "reg:logistic":
            return make_regression("log_loss")
        case "reg:gamma":
            return make_regression("gamma")
        case "reg:tweedie":
            return Objective(settings=make_tweedie_settings(parameters))
        case "count:poisson":
            hessian_offset = float(parameters.get("max_delta_step", 0.7))
            return make_regression("poisson", hessian_scale=math.exp(hessian_offset))
        case "binary:logistic" | "binary:logitraw":
            if np.array_equal(np.unique(rows.label), [0, 1]):
                return Objective(settings=classification)
            return make_regression("log_loss")  # The labels may be any probabilities.
        case "multi:softprob" | "multi:softmax":
            class_count = read_number(parameters, "num_class", make_integer_type(3))
            validate_class_labels(rows.label, class_count)
            # Its hessian is 2 p (1 - p), and ours has the factor K / (K - 1) in place of 2.
            return Objective(settings=classification, hessian_scale=2 - 2 / class_count)
        case "rank:ndcg":
            if rows.query is None:
                raise InputError("the objective 'rank:ndcg' needs `group` or `qid`")
            level = read_number(parameters, "lambdarank_num_pair_per_sample", make_integer_type(30))
            settings = {"task": "ranking", "loss": "lambdarank", "ndcg_at": level}
            return Objective(settings=settings, hessian_scale=2.0)
    remedy = f"choose from {', '.join(_DEFAULT_METRICS)}"
    raise make_unsupported_error("objective", parameters["objective"], remedy)


def _read_quantile(parameters: Mapping[str, Any]) -> dict[str, Any]:
    quantiles = np.ravel(parameters.get("quantile_alpha", ())).tolist()
    if len(quantiles) != 1:
        raise make_unsupported_error("quantile_alpha", quantiles, "pass exactly one quantile")
    settings = read_settings({"quantile_alpha": quantiles[0]}, {"quantile": "quantile_alpha"})
    return {"loss": "quantile", **settings}


def _make_pseudo_huber_loss(parameters: Mapping[str, Any]) -> GradientFunction:
    slope = read_number(parameters, "huber_slope", POSITIVE_FLOAT)

    def compute_gradients(label: Array, raw_scores: Array) -> tuple[Array, Array]:
        errors = raw_scores - label
        damping = 1 / np.hypot(1, errors / slope)
        return errors * damping, damping**3

    return compute_gradients


def create_metrics(parameters: Mapping[str, Any]) -> dict[str, MetricFunction]:
    """Return the metrics that `parameters` name, or else the objective's default, by name."""
    names = parameters.get("eval_metric", [])
    names = [names] if isinstance(names, str) else list(names)
    if not (names or parameters["disable_default_eval_metric"]):
        names = [_DEFAULT_METRICS[parameters["objective"]].format(**parameters)]
    return {name: _create_metric(name, parameters) for name in names}


def _create_metric(name: str, parameters: Mapping[str, Any]) -> MetricFunction:
    match name.split("@"):
        case ["error", threshold]:
            return make_mean_metric(metrics.compute_binary_errors, float(threshold))
        case ["tweedie-nloglik", power]:
            return make_mean_metric(metrics.compute_tweedie_losses, float(power))
        case ["ndcg", cutoff] if cutoff.isdigit() and parameters["objective"] == "rank:ndcg":
            return metrics.make_ndcg_metric(int(cutoff))
        case ["ndcg"] if parameters["objective"] == "rank:ndcg":
            return metrics.make_ndcg_metric(MAX_QUERY_ROWS)
        case ["quantile"]:
            quantile = _read_quantile(parameters)["quantile"]
            return make_mean_metric(metrics.compute_pinball_losses, quantile)
        case ["mphe"]:
            return make_mean_metric(_compute_pseudo_huber_losses, float(parameters["huber_slope"]))
        case [plain_name] if plain_name in _METRICS and parameters["objective"] != "rank:ndcg":
            return _METRICS[plain_name]
    raise make_unsupported_error("eval_metric", name, "pass a custom evaluation function")


def _compute_pseudo_huber_losses(label: Array, prediction: Array, slope: float) -> Array:
    return slope**2 * (np.hypot(1, (label - prediction) / slope) - 1)


def _compute_poisson_losses(label: Array, prediction: Array) -> Array:
    return metrics.compute_poisson_losses(label, prediction) + scipy.special.gammaln(label + 1)


def _compute_rmsle(rows: Metadata, predictions: Array) -> float:
    errors = np.log1p(predictions) - np.log1p(rows.target)
    return math.sqrt(rows.compute_mean(np.square(errors)))


_METRICS: dict[str, MetricFunction] = {
    "rmse": metrics.compute_rmse,
    "rmsle": _compute_rmsle,
    "mae": make_mean_metric(metrics.compute_absolute_errors),
    "mape": make_mean_metric(lambda label, prediction: np.abs(1 - prediction / label)),
    "logloss": make_mean_metric(metrics.compute_binary_log_losses),
    "error": make_mean_metric(metrics.compute_binary_errors),
    "mlogloss": make_mean_metric(metrics.compute_multiclass_log_losses),
    "merror": make_mean_metric(metrics.compute_multiclass_errors),
    "auc": metrics.compute_auc,
    "aucpr": metrics.compute_interpolated_pr_area,
    "poisson-nloglik": make_mean_metric(_compute_poisson_losses),
    "gamma-nloglik": make_mean_metric(metrics.compute_gamma_losses),
    "gamma-deviance": make_mean_metric(metrics.compute_gamma_deviances),
}
