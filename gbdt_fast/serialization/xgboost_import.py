"""Import of the JSON or UBJSON document that XGBoost's `save_model` writes."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.schema import ABSENT_IS_MISSING, Schema
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import WarningKind, emit_data_warnings
from gbdt_fast.formatting import format_count, format_list
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization.imported_model import (
    OVERLAPPING_CATEGORY_SETS_MESSAGE,
    ImportedTree,
    LeafNode,
    SplitNode,
    SplitRule,
    build_model,
    build_schema,
    build_tree,
    make_unsupported_error,
)
from gbdt_fast.serialization.integrity import check_integrity
from gbdt_fast.settings import REGRESSION

type _JsonObject = Mapping[str, Any]

_LOSS_BY_OBJECTIVE = {
    "reg:squarederror": "squared_error",
    "reg:absoluteerror": "absolute_error",
    "reg:quantileerror": "quantile",
    "count:poisson": "poisson",
    "reg:gamma": "gamma",
    "reg:tweedie": "tweedie",
    "binary:logistic": "log_loss",
    "reg:logistic": "log_loss",
    "multi:softprob": "log_loss",
    "multi:softmax": "log_loss",
    "rank:ndcg": "lambdarank",
    "rank:pairwise": "lambdarank",
    "rank:map": "lambdarank",
    "reg:pseudohubererror": CUSTOM_LOSS_NAME,
    "reg:squaredlogerror": CUSTOM_LOSS_NAME,
    "binary:logitraw": CUSTOM_LOSS_NAME,
}
_FIRST_VERSION_WITH_CATEGORIES = [3, 1]
"""Earlier versions replace a frame's categories with their codes, and do not store them."""
_FIRST_VERSION_WITH_CLIPPED_MEAN = [3, 5]
"""From this version, the Poisson and Tweedie objectives clip `base_score` as logistic ones do."""
_BASE_SCORE_EPSILON = np.float32(1e-6)
_UNSIGNED_BITS_BY_CATEGORY_TYPE = {12: 16, 14: 32, 16: 64}
"""UBJSON has no unsigned type above 8 bits, so XGBoost stores these category types as signed."""


def import_xgboost(
    document: _JsonObject, missing: float | None = None, is_estimator: bool | None = None
) -> Predictor:
    """Convert a model. It treats the value `missing`, as well as NaN, as a missing value.

    `is_estimator` says whether the model is from XGBoost's scikit-learn API. If it is None, the
    document's attributes decide.
    """
    learner = document["learner"]
    _validate_learner(learner)
    booster = learner["gradient_booster"]
    model_parameters = learner["learner_model_param"]
    attributes = learner.get("attributes", {})
    tree_model = booster.get("gbtree", booster)["model"]  # A DART booster wraps a "gbtree".
    n_outputs = max(1, int(model_parameters["num_class"]))
    n_trees = _count_trees_in_use(tree_model, attributes, n_outputs, is_estimator)
    leaf_scales = booster.get("weight_drop") or tree_model.get("weight_drop") or [1.0] * n_trees
    trees = [
        _read_tree(tree, leaf_scale, missing)
        for tree, leaf_scale in zip(tree_model["trees"][:n_trees], leaf_scales, strict=False)
    ]
    check_integrity(
        n_outputs <= max(1, n_trees),
        f"num_class={n_outputs} is invalid for {format_count(n_trees, 'tree')}",
    )
    tree_outputs = tree_model["tree_info"]
    tree_order = _order_trees_by_round(tree_outputs, n_trees, n_outputs)
    schema = build_schema(
        int(model_parameters["num_feature"]),
        learner.get("feature_names", []),
        _read_categories(tree_model),
        {} if missing == 0 else ABSENT_IS_MISSING,
    )
    _warn_if_categories_are_not_stored(document, schema)
    return build_model(
        schema=schema,
        base_score=_read_base_score(document) + np.zeros(n_outputs),
        trees=[trees[index] for index in tree_order],
        tree_outputs=[tree_outputs[index] for index in tree_order],
        settings=_read_settings(learner["objective"], attributes),
    )


def _validate_learner(learner: _JsonObject) -> None:
    objective_name = learner["objective"]["name"]
    if objective_name not in _LOSS_BY_OBJECTIVE:
        raise make_unsupported_error(f"the objective {objective_name!r}")
    if learner["gradient_booster"]["name"] == "gblinear":
        raise make_unsupported_error("the linear booster 'gblinear'")
    if objective_name.startswith("multi:") and int(learner["learner_model_param"]["num_class"]) < 2:
        raise make_unsupported_error(f"the objective {objective_name!r} and `num_class`=1")
    if int(learner["learner_model_param"].get("num_target", 1)) > 1:
        raise make_unsupported_error("multiple targets or quantiles")


def _count_trees_in_use(
    tree_model: _JsonObject, attributes: _JsonObject, n_outputs: int, is_estimator: bool | None
) -> int:
    """An XGBoost estimator predicts up to `best_iteration`, and a `Booster` with every round."""
    if is_estimator is None:
        is_estimator = "scikit_learn" in attributes
    if not (is_estimator and "best_iteration" in attributes):
        return len(tree_model["trees"])
    n_rounds = int(attributes["best_iteration"]) + 1
    if "iteration_indptr" in tree_model:  # Present since XGBoost 2.0.
        return int(tree_model["iteration_indptr"][n_rounds])
    n_parallel_trees = int(tree_model["gbtree_model_param"].get("num_parallel_tree", 1))
    return n_rounds * n_outputs * n_parallel_trees


def _order_trees_by_round(tree_outputs: Sequence[int], n_trees: int, n_outputs: int) -> list[int]:
    """Return tree indices such that each round has one tree per output, as `Forest` requires.

    With `num_parallel_tree`, XGBoost stores consecutive trees for the same output.
    """
    round_counters = [itertools.count() for _ in range(n_outputs)]
    tree_rounds = [next(round_counters[output]) for output in tree_outputs]
    return sorted(range(n_trees), key=lambda index: tree_rounds[index])


def _warn_if_categories_are_not_stored(document: _JsonObject, schema: Schema) -> None:
    feature_types = document["learner"].get("feature_types", [])
    categorical_names = [
        name
        for name, feature_type in zip(schema.names, feature_types, strict=False)
        if feature_type == "c"
    ]
    if categorical_names and list(document["version"]) < _FIRST_VERSION_WITH_CATEGORIES:
        message = (
            f"this XGBoost model does not store the categories of {format_list(categorical_names)}"
            "; if they were pandas categoricals, pass their codes (`.cat.codes`), even if the "
            "categories are numbers"
        )
        emit_data_warnings([message], WarningKind.CONVERSION)


def _read_settings(objective: _JsonObject, attributes: _JsonObject) -> dict[str, Any]:
    settings: dict[str, Any] = {"loss": _LOSS_BY_OBJECTIVE[objective["name"]]}
    is_classifier = '"classifier"' in attributes.get("scikit_learn", "")
    match objective["name"]:
        case "reg:logistic" if not is_classifier:
            settings["task"] = REGRESSION
        case "reg:quantileerror":
            quantile_text = objective["quantile_loss_param"]["quantile_alpha"]
            settings["quantile"] = float(quantile_text.strip("[]()"))
        case "reg:tweedie":
            power = float(objective["tweedie_regression_param"]["tweedie_variance_power"])
            if power > 1:
                settings["tweedie_power"] = power
    return settings


def _read_base_score(document: _JsonObject) -> Array:
    """Return raw scores. XGBoost stores `base_score` after the inverse link, except for softmax."""
    learner = document["learner"]
    values = np.array(json.loads(learner["learner_model_param"]["base_score"]), np.float32).ravel()
    clips_mean = list(document["version"]) >= _FIRST_VERSION_WITH_CLIPPED_MEAN
    match learner["objective"]["name"]:
        case "binary:logistic" | "reg:logistic":
            # XGBoost computes the odds in float32, and the rounding is significant near 1.
            odds = 1 / values.clip(_BASE_SCORE_EPSILON, 1 - _BASE_SCORE_EPSILON) - 1
            return np.asarray(-np.log(odds, dtype=np.float64))
        case "count:poisson" | "reg:tweedie" if clips_mean:
            return np.asarray(np.log(values.clip(_BASE_SCORE_EPSILON), dtype=np.float64))
        case "count:poisson" | "reg:gamma" | "reg:tweedie":
            # A target of only zeros has a mean of 0, but a raw score must be finite.
            return np.asarray(np.log(values.clip(np.finfo(np.float32).tiny), dtype=np.float64))
        case _:
            return values.astype(np.float64)


def _read_categories(tree_model: _JsonObject) -> dict[int, list[Any]]:
    """Return the numeric or string categories that XGBoost 3.1 and newer store, by column index."""
    categories_by_column = {}
    for index, encoding in enumerate(tree_model.get("cats", {}).get("enc", [])):
        if encoding.get("offsets"):
            key = "utf8_bytes" if "utf8_bytes" in encoding else "values"  # Renamed in XGBoost 3.5.
            categories_by_column[index] = _decode_strings(encoding[key], encoding["offsets"])
        elif n_bits := _UNSIGNED_BITS_BY_CATEGORY_TYPE.get(encoding.get("type")):
            categories_by_column[index] = [value % (1 << n_bits) for value in encoding["values"]]
        elif encoding.get("values"):
            categories_by_column[index] = encoding["values"]
    return categories_by_column


def _decode_strings(byte_values: Sequence[int], offsets: list[int]) -> list[str]:
    """Split concatenated UTF-8 strings at `offsets`. `byte_values` may be signed or unsigned."""
    buffer = bytes(value & 0xFF for value in byte_values)
    check_integrity(offsets == sorted(offsets), "the category offsets are not sorted")
    encoded_strings = [buffer[start:stop] for start, stop in itertools.pairwise(offsets)]
    strings = [encoded.decode(errors="replace") for encoded in encoded_strings]
    is_valid_utf8 = [string.encode() for string in strings] == encoded_strings
    if offsets[-1] != len(buffer) or not is_valid_utf8:
        raise make_unsupported_error("non-ASCII categories that XGBoost truncated")
    return strings


def _read_tree(tree: _JsonObject, leaf_scale: float, missing: float | None) -> ImportedTree:
    if int(tree["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise make_unsupported_error("vector leaves (multi-output trees)")
    # `split_conditions` holds the threshold of a split node, and the value of a leaf.
    split_conditions = np.array(tree["split_conditions"], np.float32)
    thresholds = _convert_thresholds(split_conditions).tolist()
    leaf_values = split_conditions.tolist()
    codes_by_node = _read_category_sets(tree)

    def read_node(index: int) -> SplitNode | LeafNode:
        children = tree["left_children"][index], tree["right_children"][index]
        if children[0] < 0:
            return LeafNode(leaf_values[index] * leaf_scale, 0, tree["sum_hessian"][index])
        if index in codes_by_node:
            rule = SplitRule.from_category_codes(
                codes_by_node[index], _compute_threshold_below_code, members_go_right=True
            )
        else:
            rule = SplitRule([thresholds[index]])
        missing_goes_right = not tree["default_left"][index]
        if missing is not None:
            rule = _add_missing_sentinel(rule, missing, missing_goes_right)
        feature = tree["split_indices"][index]
        return SplitNode(feature, rule, missing_goes_right, tree["loss_changes"][index], children)

    return build_tree(read_node, 0, len(leaf_values))


def _read_category_sets(tree: _JsonObject) -> dict[int, list[int]]:
    """Return the category codes that go right, by node index."""
    node_indices = tree.get("categories_nodes", [])
    starts = tree.get("categories_segments", [])
    sizes = tree.get("categories_sizes", [])
    check_integrity(
        sum(map(abs, sizes)) <= len(tree.get("categories", [])), OVERLAPPING_CATEGORY_SETS_MESSAGE
    )
    return {
        node_index: tree["categories"][start : start + size]
        for node_index, start, size in zip(node_indices, starts, sizes, strict=True)
    }


def _add_missing_sentinel(rule: SplitRule, missing: float, missing_goes_right: bool) -> SplitRule:
    """Route every value that rounds to the same float32 as `missing` like a missing value."""
    lower, upper = _compute_rounding_interval(missing)
    return SplitRule.from_predicate(
        lambda value: missing_goes_right if lower < value <= upper else rule.goes_right(value),
        [*rule.thresholds, lower, upper],
    )


@functools.lru_cache(maxsize=1)
def _compute_rounding_interval(value: float) -> list[float]:
    """Return the float64 interval (lower, upper] that rounds to `float32(value)`."""
    rounded = np.float32(value)
    successor = np.nextafter(rounded, np.float32("inf"))
    return _convert_thresholds(np.array([rounded, successor])).tolist()


@functools.lru_cache(maxsize=1 << 16)
def _compute_threshold_below_code(code: int) -> float:
    return float(_convert_thresholds(np.array([code], np.float32))[0])


def _convert_thresholds(float32_thresholds: Array) -> Array:
    """For each threshold, return the largest float64 that rounds to a smaller float32.

    XGBoost's test `float32(value) < threshold` is then equivalent to `value <= result`.
    """
    with np.errstate(all="ignore"):
        predecessors = np.nextafter(float32_thresholds, np.float32(-np.inf))
        midpoints = (predecessors.astype(np.float64) + float32_thresholds) / 2
        rounds_down = midpoints.astype(np.float32) < float32_thresholds
        return np.where(rounds_down, midpoints, np.nextafter(midpoints, -np.inf))
