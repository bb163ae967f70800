"""Import of the text format that LightGBM's `save_model` writes."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.schema import FLOAT32_ARRAYS, NAMES_WITH_UNDERSCORES, Schema
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.io.column_names import resolve_column_names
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
from gbdt_fast.serialization.lightgbm_format import (
    BITSET_WORD_DTYPE,
    CATEGORICAL_FLAG,
    DEFAULT_LEFT_FLAG,
    MISSING_TYPE_MASK,
    MISSING_TYPE_NAN,
    MISSING_TYPE_SHIFT,
    MISSING_TYPE_ZERO,
    ZERO_THRESHOLD,
    make_default_feature_names,
)
from gbdt_fast.settings import REGRESSION

_LOSS_BY_OBJECTIVE = {
    "regression": "squared_error",
    "regression_l1": "absolute_error",
    "huber": "huber",
    "quantile": "quantile",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "binary": "log_loss",
    "cross_entropy": "log_loss",
    "multiclass": "log_loss",
    "lambdarank": "lambdarank",
    "rank_xendcg": "lambdarank",
    "fair": CUSTOM_LOSS_NAME,
    "mape": CUSTOM_LOSS_NAME,
    "custom": CUSTOM_LOSS_NAME,
}


def import_lightgbm(text: str, categorical_features: list[Any] | None = None) -> Predictor:
    """Convert a model. `categorical_features` names the columns that were pandas categoricals."""
    body, end_marker, footer = text.replace("\r\n", "\n").partition("\nend of trees")
    check_integrity(end_marker, "it is truncated before the line 'end of trees'")
    header, *tree_blocks = map(_parse_fields, body.split("\nTree="))
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", footer, re.MULTILINE))
    objective, *objective_options = header.get("objective", "custom").split()
    if objective not in _LOSS_BY_OBJECTIVE or "sqrt" in objective_options:
        raise make_unsupported_error(f"the objective {header['objective']!r}")
    n_trees = len(tree_blocks)
    n_outputs = int(header["num_tree_per_iteration"])
    check_integrity(
        0 < n_outputs <= max(1, n_trees),
        f"num_tree_per_iteration={n_outputs} is invalid for {format_count(n_trees, 'tree')}",
    )
    leaf_scale = float(dict(option.split(":") for option in objective_options).get("sigmoid", 1))
    if "average_output" in header:  # A random forest averages its rounds.
        leaf_scale /= n_trees / n_outputs
    return build_model(
        schema=_read_schema(header, parameters, footer, categorical_features),
        base_score=np.zeros(n_outputs),
        trees=[_TreeReader(block, leaf_scale).read_tree() for block in tree_blocks],
        tree_outputs=[tree_index % n_outputs for tree_index in range(n_trees)],
        settings=_read_settings(objective, parameters),
    )


def _parse_fields(block: str) -> dict[str, str]:
    """Parse lines of the form `name=value`."""
    lines = (line.partition("=") for line in block.split("\n"))
    return {name: value for name, _, value in lines}


def _read_settings(objective: str, parameters: Mapping[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {"loss": _LOSS_BY_OBJECTIVE[objective]}
    match objective:
        case "cross_entropy":
            settings["task"] = REGRESSION
        case "quantile":
            settings["quantile"] = float(parameters.get("alpha", 0.9))
        case "tweedie":
            power = float(parameters.get("tweedie_variance_power", 1.5))
            if power > 1:
                settings["tweedie_power"] = power
    return settings


def _read_schema(
    header: Mapping[str, str],
    parameters: Mapping[str, str],
    footer: str,
    categorical_features: list[Any] | None,
) -> Schema:
    names = header["feature_names"].split(" ")
    feature_infos = header["feature_infos"].split(" ")
    # The file lists the categories of each pandas categorical, but not the column that it is for.
    stored_line = re.search(r"^pandas_categorical:(.*)$", footer, re.MULTILINE)
    category_lists = (json.loads(stored_line[1]) if stored_line else None) or []
    if categorical_features is None:
        categories = _infer_categorical_columns(category_lists, feature_infos, parameters)
    else:
        categories = _assign_categorical_columns(category_lists, names, categorical_features)
    has_names = names != make_default_feature_names(len(names))
    conventions = NAMES_WITH_UNDERSCORES | FLOAT32_ARRAYS
    return build_schema(len(names), names if has_names else [], categories, conventions)


def _assign_categorical_columns(
    category_lists: Sequence[list[Any]], feature_names: list[str], categorical_features: list[Any]
) -> dict[int, list[Any]]:
    """Map the columns in `categorical_features`, in feature order, to the category lists."""
    references = [
        reference.replace(" ", "_") if isinstance(reference, str) else reference
        for reference in categorical_features
    ]
    resolved_names = resolve_column_names(references, feature_names, "categorical_features")
    indices = sorted(map(feature_names.index, resolved_names))
    if len(indices) != len(category_lists):
        raise InputError(
            f"the model stores categories for {format_count(len(category_lists), 'column')}, but "
            f"`categorical_features` names {len(indices)}"
        )
    return dict(zip(indices, category_lists, strict=True))


def _infer_categorical_columns(
    category_lists: Sequence[list[Any]], feature_infos: Sequence[str], parameters: Mapping[str, str]
) -> dict[int, list[Any]]:
    """Map the model's categorical features to the category lists, unless that is ambiguous."""
    indices = set(map(int, re.findall(r"\d+", parameters.get("categorical_feature", ""))))
    indices |= {index for index, info in enumerate(feature_infos) if _is_categorical_info(info)}
    categories_by_column = dict(zip(sorted(indices), category_lists, strict=False))
    is_unambiguous = len(category_lists) == len(indices) and all(
        _can_assign_categories(categories, feature_infos[index], feature_infos)
        for index, categories in categories_by_column.items()
    )
    if category_lists and not is_unambiguous:
        raise make_unsupported_error(
            "ordered pandas categoricals, or both pandas categoricals and integer categorical "
            "features, unless `categorical_features` names the columns that were pandas "
            "categoricals: the file does not record which category list belongs to which column"
        )
    return categories_by_column


def _is_categorical_info(feature_info: str) -> bool:
    """An entry of `feature_infos` is `[min:max]`, `none`, or category codes joined by colons."""
    return feature_info[0] not in "[n"


def _can_assign_categories(
    categories: list[Any], feature_info: str, feature_infos: Sequence[str]
) -> bool:
    """Return whether `categories` fit this feature's codes rather than an ordered categorical.

    LightGBM stores an ordered categorical as a numeric feature with the range of its codes. If both
    fit, string categories are accepted, because a wrong assignment would be reported at prediction.
    """
    codes = set()
    if _is_categorical_info(feature_info):
        codes = set(map(int, feature_info.split(":"))) - {-1}
    if max(codes, default=-1) >= len(categories):
        return False
    if f"[0:{len(categories) - 1}]" not in feature_infos:
        return True
    is_identity = categories == list(range(len(categories)))
    has_only_strings = all(isinstance(category, str) for category in categories)
    return len(codes) in (0, len(categories)) and (is_identity or has_only_strings)


class _TreeReader:
    """Converts one `Tree=` block. LightGBM indexes split `i` as `i`, and leaf `i` as `~i`."""

    def __init__(self, block: Mapping[str, str], leaf_scale: float) -> None:
        if block.get("is_linear", "0") != "0":
            raise make_unsupported_error("linear trees")
        self._fields = {name: text.split() for name, text in block.items()}
        self._leaf_scale = leaf_scale
        self._n_unread_words = len(self._fields.get("cat_threshold", ()))

    def read_tree(self) -> ImportedTree:
        n_leaves = len(self._fields["leaf_value"])
        root_index = 0 if n_leaves > 1 else ~0
        return build_tree(self._read_node, root_index, 2 * n_leaves - 1)

    def _read_node(self, index: int) -> SplitNode | LeafNode:
        fields = self._fields
        if index < 0:
            n_rows = int((fields.get("leaf_count") or ["0"])[~index])
            value = float(fields["leaf_value"][~index]) * self._leaf_scale
            return LeafNode(value, n_rows, weight=n_rows)
        decision_type = int(fields["decision_type"][index])
        threshold = float(fields["threshold"][index])
        if decision_type & CATEGORICAL_FLAG:
            rule = self._read_category_rule(int(threshold))
            missing_goes_right = True
        else:
            rule, missing_goes_right = _convert_numeric_split(threshold, decision_type)
        return SplitNode(
            int(fields["split_feature"][index]),
            rule,
            missing_goes_right,
            float(fields["split_gain"][index]),
            (int(fields["left_child"][index]), int(fields["right_child"][index])),
        )

    def _read_category_rule(self, set_index: int) -> SplitRule:
        start, stop = map(int, self._fields["cat_boundaries"][set_index : set_index + 2])
        words = np.array(self._fields["cat_threshold"][start:stop], BITSET_WORD_DTYPE)
        self._n_unread_words -= len(words)
        check_integrity(self._n_unread_words >= 0, OVERLAPPING_CATEGORY_SETS_MESSAGE)
        codes = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()
        return SplitRule.from_category_codes(
            codes, _compute_threshold_below_code, members_go_right=False
        )


def _compute_threshold_below_code(code: int) -> float:
    """LightGBM truncates a feature value toward 0 to get its category code."""
    return math.nextafter(code, 0) if code else -1.0


def _convert_numeric_split(threshold: float, decision_type: int) -> tuple[SplitRule, bool]:
    """Return the rule for non-missing values, and whether missing values go right."""
    missing_type = (decision_type >> MISSING_TYPE_SHIFT) & MISSING_TYPE_MASK
    default_goes_right = not decision_type & DEFAULT_LEFT_FLAG
    zero_goes_right = default_goes_right if missing_type == MISSING_TYPE_ZERO else threshold < 0
    rule = SplitRule.from_predicate(
        lambda value: zero_goes_right if abs(value) <= ZERO_THRESHOLD else value > threshold,
        (threshold, math.nextafter(-ZERO_THRESHOLD, -1), ZERO_THRESHOLD),
    )
    # With any other missing-value type, LightGBM reads NaN as 0.
    return rule, default_goes_right if missing_type == MISSING_TYPE_NAN else zero_goes_right
