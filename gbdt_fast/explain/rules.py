"""Human-readable forms of the trees: nested if/else rules, and a frame with one row per node."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gbdt_fast.dataset.column import DATE, POOLED_LABEL
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array, Record
from gbdt_fast.engine.predictor.forest import ALL_OUTPUTS, Forest, get_split_thresholds, goes_left
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count, format_list

if TYPE_CHECKING:
    import polars as pl

_MAX_DISPLAYED_OUTPUTS = 10
_INDENT = "    "


def format_split_condition(schema: Schema, forest: Forest, node: Record) -> str:
    """Return the condition under which a row goes to the left child of a split."""
    feature = node["feature"]
    name = schema.get_feature_name(feature)
    thresholds = get_split_thresholds(forest, node)
    if len(thresholds) == 0:
        condition = f"{name} is present"
    elif categories := _get_feature_categories(schema, feature):
        left_codes = np.flatnonzero(goes_left(thresholds, np.arange(len(categories)))).tolist()
        condition = f"{name} in {{{format_list([categories[code] for code in left_codes])}}}"
    else:
        is_date = feature < len(schema.columns) and schema.columns[feature].kind == DATE
        condition = _format_intervals(name, thresholds, is_date)
    return condition if node["missing_right"] else f"{condition} or missing"


def _get_feature_categories(schema: Schema, feature: int) -> Sequence[str]:
    """Return the string for each code of a feature, or nothing if the feature is numeric."""
    if feature in schema.sentinel_features.values():
        index = schema.get_source_columns(feature)[0]
        pooled_labels = [POOLED_LABEL] * len(schema.get_sentinel_indicator(index).keys)
        return ("", *schema.columns[index].parse_format.sentinels, *pooled_labels)
    return schema.columns[feature].code_labels if feature < len(schema.columns) else ()


def _format_intervals(name: str, thresholds: Array, is_date: bool) -> str:
    """Format the intervals that go left: up to the first threshold, and then every other one."""
    bounds = [
        str(np.datetime64(int(threshold), "s")) if is_date else f"{threshold:.10g}"
        for threshold in thresholds
    ]
    bounds.append("inf")
    later_intervals = [
        f"{lower} < {name} <= {upper}"
        for lower, upper in zip(bounds[1::2], bounds[2::2], strict=False)
    ]
    return " or ".join([f"{name} <= {bounds[0]}", *later_intervals])


def get_tree_nodes(forest: Forest, tree_index: int) -> Record:
    """Return the nodes of one tree, after validating a user-supplied index."""
    if not 0 <= tree_index < forest.n_trees:
        raise InputError(
            f"tree index {tree_index} is out of range: the model has "
            f"{format_count(forest.n_trees, 'tree')}, indexed from 0"
        )
    return forest.get_tree_nodes(tree_index)


def format_node_value(forest: Forest, tree_index: int, node_index: int, digits: int) -> str:
    """Format a node's value, or the first values of a multi-output leaf."""
    forest_index = forest.tree_starts[tree_index] + node_index
    if forest.tree_outputs[tree_index] != ALL_OUTPUTS:
        return _format_signed(forest.nodes["value"][forest_index], digits)
    if forest.nodes["left"][forest_index]:
        return "multi-output"  # The split nodes of a multi-output tree store no values.
    values = forest.leaf_vectors[forest.leaf_vector_indices[forest_index]]
    text = " ".join(_format_signed(value, digits) for value in values[:_MAX_DISPLAYED_OUTPUTS])
    return f"{text} ..." if len(values) > _MAX_DISPLAYED_OUTPUTS else text


def _format_signed(value: float, digits: int) -> str:
    return f"{value + 0.0:+.{digits}g}"  # Adding 0.0 turns -0.0 into 0.0.


def format_tree_rules(schema: Schema, forest: Forest, tree_index: int) -> str:
    """Format a tree as nested `if` and `else` blocks."""
    nodes = get_tree_nodes(forest, tree_index)
    lines = []
    # Pairs of depth and node index, with None for an `else` line. A tree can be deeper than
    # Python's recursion limit.
    stack: list[tuple[int, int | None]] = [(0, 0)]
    while stack:
        depth, node_index = stack.pop()
        if node_index is None:
            text = "else:"
        elif left_child := nodes[node_index]["left"]:
            text = f"if {format_split_condition(schema, forest, nodes[node_index])}:"
            stack += [(depth + 1, left_child + 1), (depth, None), (depth + 1, left_child)]
        else:
            value = format_node_value(forest, tree_index, node_index, digits=6)
            text = f"{value}  ({format_count(int(nodes[node_index]['count']), 'row')})"
        lines.append(_INDENT * depth + text)
    return "\n".join(lines)


def build_trees_frame(schema: Schema, forest: Forest) -> pl.DataFrame:
    """Return a frame with one row per node. The split columns are null for a leaf."""
    import polars as pl

    from gbdt_fast.io.polars_series import validate_not_forked

    validate_not_forked()
    nodes = forest.nodes
    tree_sizes = np.diff(forest.tree_starts)
    feature_names = [schema.get_feature_name(feature) for feature in range(schema.n_features)]
    conditions = [
        format_split_condition(schema, forest, node) if node["left"] else None for node in nodes
    ]
    split_columns = {
        "feature": pl.Series(feature_names).gather(nodes["feature"].copy()),
        "goes_left_if": pl.Series(conditions, dtype=pl.String),
        "threshold": pl.Series(forest.node_thresholds, nan_to_null=True),
        "left": pl.Series(nodes["left"].copy()),
        "right": pl.Series(nodes["left"] + 1),
        "gain": pl.Series(nodes["gain"].copy()),
    }
    frame = pl.DataFrame(
        {
            "tree": np.arange(forest.n_trees).repeat(tree_sizes),
            "output": forest.tree_outputs.repeat(tree_sizes),
            "node": np.arange(len(nodes)) - forest.node_roots,
            **split_columns,
            "value": nodes["value"].copy(),
            "count": nodes["count"].copy(),
            "weight": nodes["weight"].copy(),
        }
    )
    if len(forest.leaf_vectors):  # A multi-output tree has `values`, and no `output` or `value`.
        has_no_vector = pl.Series(~forest.is_vector_leaf)
        vector_indices = pl.Series(forest.leaf_vector_indices).set(has_no_vector, None)
        frame = frame.with_columns(
            pl.when(pl.col("output") != ALL_OUTPUTS).then(pl.col("output", "value")),
            values=pl.Series(forest.leaf_vectors).gather(vector_indices),
        )
    return frame.with_columns(pl.when(pl.col("left") > 0).then(pl.col(list(split_columns))))
