"""Export to LightGBM's text format, which many other tools also read.

The exported features are the model's input columns, with each category represented by a code:
its own value for small non-negative integers, and otherwise its index. A split on a feature derived
from a single categorical column becomes a split on a set of categories.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gbdt_fast.dataset.categories import parse_numeric_category
from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array, Record, ceil_div, compute_offsets
from gbdt_fast.engine.predictor.forest import NODE_DTYPE, Forest, get_split_thresholds, goes_left
from gbdt_fast.errors import InputError, WarningKind, emit_data_warnings
from gbdt_fast.feature_engineering.exportability import (
    validate_exportable_splits,
    validate_exportable_task,
)
from gbdt_fast.feature_engineering.feature_table import create_transformed_schema
from gbdt_fast.formatting import format_list
from gbdt_fast.io.column_names import make_unique_names
from gbdt_fast.objectives import links
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization.lightgbm_format import (
    BITSET_WORD_BITS,
    BITSET_WORD_DTYPE,
    CATEGORICAL_FLAG,
    DEFAULT_LEFT_FLAG,
    MISSING_TYPE_NAN,
    MISSING_TYPE_SHIFT,
    ZERO_THRESHOLD,
    make_default_feature_names,
)
from gbdt_fast.settings import LIGHTGBM_FORMAT

_OBJECTIVE_BY_LOSS = {
    "absolute_error": "regression_l1",
    "huber": "huber",
    "quantile": "quantile",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "lambdarank": "lambdarank",
}
_OBJECTIVE_BY_LINK = {links.IDENTITY: "regression", links.LOG: "poisson", links.LOGIT: "binary"}
"""For any other loss. An objective with the same link function gives the same predictions."""

_IDENTITY_CODE_LIMIT = 1 << 20
"""Integer categories below this are their own codes. Each split stores a bit for every code."""
_FLOAT32_ROUNDING_LIMIT = 2.0**-150
"""The magnitude below which float32 rounds to 0, and so where an XGBoost split at 0 is imported."""


def to_lightgbm(model: Predictor, is_transformed: bool = False) -> bytes:
    """Return the model in LightGBM's format. `docs/interchange.md` specifies its inputs."""
    validate_exportable_task(model.task, model.metadata_columns, LIGHTGBM_FORMAT)
    schema = create_transformed_schema(model.schema) if is_transformed else model.schema
    validate_exportable_splits(schema, model.forest, LIGHTGBM_FORMAT)
    validate_threshold_magnitudes(schema, model.forest.threshold_features, model.forest.thresholds)
    objective = _select_objective(model)
    forest = model.forest.to_single_output_trees()
    writer = _TreeWriter(schema, forest)
    tree_blocks = [
        f"Tree={tree_index}\n{_format_fields(fields)}\n\n"
        for tree_index, fields in enumerate(writer.iter_tree_fields())
    ]
    header = _build_header(schema, forest, objective, list(map(len, tree_blocks)))
    category_lists = [
        _list_categories_by_code(column)
        for column in schema.columns
        if column.kind == CATEGORY and not is_transformed
    ]
    emit_data_warnings(
        _describe_input_differences(schema, writer.columns_separating_unseen),
        WarningKind.CONVERSION,
    )
    return (
        f"tree\n{_format_fields(header)}\n{''.join(tree_blocks)}end of trees\n\n"
        f"parameters:\n{_format_parameters(model, objective)}\nend of parameters\n\n"
        f"pandas_categorical:{json.dumps(category_lists or None)}\n"
    ).encode()


def _select_objective(model: Predictor) -> str:
    loss = model.task.loss
    if loss.link == links.SOFTMAX:
        return "multiclass"
    if loss.link == links.LOGIT and not model.task.is_classification:
        return "cross_entropy"
    return _OBJECTIVE_BY_LOSS.get(loss.name) or _OBJECTIVE_BY_LINK[loss.link]


def validate_threshold_magnitudes(schema: Schema, features: Array, thresholds: Array) -> None:
    """Reject a column with a threshold among the values that LightGBM reads as 0.

    A threshold at 0 itself is exempt, because it separates values of any scale by their sign.
    `features` has the feature index of each of `thresholds`.
    """
    is_near_zero = (thresholds >= -ZERO_THRESHOLD) & (thresholds < ZERO_THRESHOLD)
    is_zero = (thresholds == 0) | np.isclose(np.abs(thresholds), _FLOAT32_ROUNDING_LIMIT, atol=0)
    features = np.unique(features[is_near_zero & ~is_zero])
    if names := [schema.names[feature] for feature in features[features < len(schema.columns)]]:
        raise InputError(
            f"LightGBM's format cannot represent the splits of {format_list(names)} at magnitudes "
            "below 1e-35, which it reads as 0: rescale the column, or take its logarithm"
        )


def _describe_input_differences(
    schema: Schema, columns_separating_unseen: Collection[str]
) -> Iterator[str]:
    """Yield a warning for each way in which LightGBM needs its input prepared differently."""
    if names := [column.name for column in schema.columns if column.category_type == "other"]:
        yield (
            f"the LightGBM file stores the categories of {format_list(names)} as stripped strings, "
            "and LightGBM reads any other value as missing; convert the input with "
            "`.astype(str).str.strip()` and pass it as a categorical"
        )
    if names := [column.name for column in schema.columns if column.variant_spellings]:
        yield (
            f"training merged spellings of {format_list(names)} that differ in case or spacing, "
            "but LightGBM matches exactly; use the spellings in the file's `pandas_categorical`"
        )
    if names := [column.name for column in schema.columns if _has_recoded_numbers(column)]:
        yield (
            f"the numeric categories of {format_list(names)} cannot be LightGBM's codes, which are "
            f"integers from 0 to {_IDENTITY_CODE_LIMIT - 1:,}; pass them as pandas categoricals, "
            "or pass each one's index in the file's `pandas_categorical`"
        )
    if names := sorted(columns_separating_unseen):
        yield (
            "LightGBM reads an unseen category as missing, but this model distinguishes the two in "
            f"{format_list(names)}; for identical predictions, encode an unseen category as the "
            "last category's code plus 1"
        )


def _build_header(
    schema: Schema, forest: Forest, objective: str, tree_block_sizes: list[int]
) -> dict[str, Any]:
    n_outputs = len(forest.base_score)
    objective_options = {"binary": " sigmoid:1", "multiclass": f" num_class:{n_outputs}"}
    return {
        "version": "v4",
        "num_class": n_outputs,
        "num_tree_per_iteration": n_outputs,
        "label_index": 0,
        "max_feature_idx": len(schema.columns) - 1,
        "objective": objective + objective_options.get(objective, ""),
        "feature_names": _sanitize_feature_names(schema),
        "feature_infos": _format_feature_infos(schema, forest),
        "tree_sizes": tree_block_sizes,
    }


def _format_parameters(model: Predictor, objective: str) -> str:
    parameters: dict[str, Any] = {"objective": objective, "num_class": len(model.forest.base_score)}
    if objective == "quantile":
        parameters["alpha"] = np.ravel(model.settings.quantile or 0.5)[0]
    if objective == "tweedie":
        parameters["tweedie_variance_power"] = model.settings.tweedie_power
    return "".join(f"[{name}: {value}]\n" for name, value in parameters.items())


class _TreeWriter:
    """Converts single-output trees to the fields of LightGBM's `Tree=` blocks."""

    def __init__(self, schema: Schema, forest: Forest) -> None:
        self._schema = schema
        self._forest = forest
        self._column_by_feature = np.array(
            [schema.get_source_columns(feature)[0] for feature in range(schema.n_features)]
        )
        self._is_categorical = np.array([column.kind == CATEGORY for column in schema.columns])
        # A split without thresholds separates only missing values, and uses the last entry.
        self._thresholds = np.append(forest.thresholds, np.inf)
        self._category_values_cache: dict[int, Array] = {}
        self.columns_separating_unseen: set[str] = set()
        """The columns with a split that separates unseen categories from missing values."""

    def iter_tree_fields(self) -> Iterator[dict[str, Any]]:
        """Yield one tree per output per round. The first round includes the base score."""
        forest = self._forest
        trees_by_output = [
            np.flatnonzero(forest.tree_outputs == output)
            for output in range(len(forest.base_score))
        ]
        for round_index in range(max(1, *map(len, trees_by_output))):
            for tree_indices, base_score in zip(trees_by_output, forest.base_score, strict=True):
                if round_index < len(tree_indices):
                    nodes = forest.get_tree_nodes(tree_indices[round_index])
                else:
                    nodes = np.zeros(1, NODE_DTYPE)
                yield self._convert_tree(nodes, base_score if round_index == 0 else 0.0)

    def _convert_tree(self, nodes: Array, base_score: float) -> dict[str, Any]:
        is_split = nodes["left"] > 0
        splits = nodes[is_split]
        leaves = nodes[~is_split]
        # LightGBM indexes splits as 0, 1, 2, ... and leaves as -1, -2, -3, ...
        lightgbm_indices = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
        columns = self._column_by_feature[splits["feature"]]
        threshold_indices = np.where(splits["n_thresholds"] > 0, splits["first_threshold"], -1)
        thresholds = self._thresholds[threshold_indices].tolist()
        flags = np.where(splits["missing_right"], 0, DEFAULT_LEFT_FLAG)
        is_swapped = np.zeros(len(splits), np.int64)
        bitsets: list[Array] = []
        for index in np.flatnonzero(self._is_categorical[columns]):
            thresholds[index] = len(bitsets)
            flags[index] = CATEGORICAL_FLAG
            is_swapped[index], bitset = self._convert_categorical_split(splits[index])
            bitsets.append(bitset)
        fields = {
            "num_leaves": len(leaves),
            "num_cat": len(bitsets),
            "split_feature": columns,
            "split_gain": splits["gain"].clip(0, np.finfo(np.float32).max).astype(np.float32),
            "threshold": thresholds,
            "decision_type": flags | (MISSING_TYPE_NAN << MISSING_TYPE_SHIFT),
            "left_child": lightgbm_indices[splits["left"] + is_swapped],
            "right_child": lightgbm_indices[splits["left"] + 1 - is_swapped],
            "leaf_value": leaves["value"] + base_score,
            "leaf_weight": leaves["weight"],
            "leaf_count": leaves["count"],
            "internal_value": splits["value"] + base_score,
            "internal_weight": splits["weight"],
            "internal_count": splits["count"],
        }
        if bitsets:
            fields["cat_boundaries"] = compute_offsets([len(bitset) for bitset in bitsets])
            fields["cat_threshold"] = np.concatenate(bitsets)
        return fields | {"is_linear": 0, "shrinkage": 1}

    def _convert_categorical_split(self, split: Record) -> tuple[bool, Array]:
        """Return whether the children are swapped, and the bitset of the categories that go left.

        LightGBM always sends a missing category right, so the children are swapped if this split
        sends it left.
        """
        feature = int(split["feature"])
        values = self._get_category_values(feature)
        is_left = goes_left(get_split_thresholds(self._forest, split), values)
        is_left[np.isnan(values)] = not split["missing_right"]
        missing_goes_left = bool(is_left[0])
        is_member = is_left[1:] != missing_goes_left
        column = self._schema.columns[self._column_by_feature[feature]]
        if column.has_pooled_code and is_member[-1]:  # The last code is for unseen categories.
            self.columns_separating_unseen.add(column.name)
        return missing_goes_left, _pack_bitset(is_member)

    def _get_category_values(self, feature: int) -> Array:
        """Return the feature's value for a missing category, and then for each exported code."""
        if feature not in self._category_values_cache:
            schema = self._schema
            column_index = self._column_by_feature[feature]
            values = np.append(np.nan, _build_model_code_table(schema.columns[column_index]))
            if feature != column_index:
                derived_feature = schema.derived_features[feature - len(schema.columns)]
                values = schema.compute_derived_feature(derived_feature, {column_index: values})
            self._category_values_cache[feature] = values
        return self._category_values_cache[feature]


def _pack_bitset(is_member: Array) -> Array:
    """Pack a boolean mask into the fewest words that hold its last set bit."""
    n_bits = int(np.flatnonzero(is_member).max(initial=0)) + 1
    words = np.zeros(ceil_div(n_bits, BITSET_WORD_BITS), BITSET_WORD_DTYPE)
    packed_bytes = np.packbits(is_member, bitorder="little")[: words.nbytes]
    words.view(np.uint8)[: len(packed_bytes)] = packed_bytes
    return words


def _format_fields(fields: Mapping[str, Any]) -> str:
    return "".join(f"{name}={_format_field_value(value)}\n" for name, value in fields.items())


def _format_field_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _sanitize_feature_names(schema: Schema) -> list[str]:
    """LightGBM separates feature names by spaces, and writes them to JSON without escaping."""
    if not schema.has_names:
        return make_default_feature_names(len(schema.columns))
    return make_unique_names(
        re.sub(r'[\s\x00-\x1f",:=\[\]{}\\]', "_", name) for name in schema.names
    )


def _format_feature_infos(schema: Schema, forest: Forest) -> list[str]:
    """Return the codes of each categorical column, and the threshold range of each other one."""
    minima, maxima = np.full((2, schema.n_features), np.nan)
    np.fmin.at(minima, forest.threshold_features, np.nan_to_num(forest.thresholds))
    np.fmax.at(maxima, forest.threshold_features, np.nan_to_num(forest.thresholds))
    ranges = zip(np.nan_to_num(minima).tolist(), np.nan_to_num(maxima).tolist(), strict=True)
    return [
        ":".join(map(str, [-1, *sorted(_list_exported_codes(column))]))
        if column.kind == CATEGORY
        else f"[{minimum}:{maximum}]"
        for column, (minimum, maximum) in zip(schema.columns, ranges, strict=False)
    ]


def _has_numeric_categories(column: Column) -> bool:
    """Return whether the training input held the categories as numbers or booleans."""
    return bool(column.categories) and not column.category_type and column.category_index.is_numeric


def _find_identity_codes(column: Column) -> list[int] | None:
    """Return the categories as integers, if all of them are valid as LightGBM's codes."""
    if not _has_numeric_categories(column):
        return None
    numbers = list(map(parse_numeric_category, column.categories))
    if all(number.is_integer() and 0 <= number < _IDENTITY_CODE_LIMIT for number in numbers):
        return list(map(int, numbers))
    return None


def _has_recoded_numbers(column: Column) -> bool:
    """Return whether LightGBM would misread the column's numbers as the codes of other ones."""
    return _has_numeric_categories(column) and not _find_identity_codes(column)


def _list_exported_codes(column: Column) -> list[int]:
    """Return the code in the LightGBM file of each of `column.categories`."""
    return _find_identity_codes(column) or list(range(len(column.categories)))


def _build_model_code_table(column: Column) -> Array:
    """Return the model's code for each exported code. The last entry is for unseen categories."""
    codes = _list_exported_codes(column)
    unseen_code = len(codes) if column.n_codes > len(codes) else np.nan
    table = np.full(max(codes, default=-1) + 2, unseen_code, np.float64)
    table[codes] = np.arange(len(codes))
    return table


def _list_categories_by_code(column: Column) -> list[Any]:
    """Return the column's `pandas_categorical` entry: strings, booleans or numbers."""
    if not _has_numeric_categories(column):
        return list(column.categories)
    if {category.lower() for category in column.categories} <= {"true", "false"}:
        return [False, True][: max(_list_exported_codes(column)) + 1]
    if codes := _find_identity_codes(column):
        return list(range(max(codes) + 1))
    numbers = map(parse_numeric_category, column.categories)
    return [int(number) if number.is_integer() else number for number in numbers]
