"""Building blocks of the LightGBM and XGBoost importers: split rules, trees, schema and model."""

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.dataset.schema import NO_TRAINING_STATISTICS, Schema
from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import NODE_DTYPE, Forest
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.errors import InputError
from gbdt_fast.io.column_names import make_positional_names, make_unique_names
from gbdt_fast.io.column_values import to_canonical_string
from gbdt_fast.io.source import MAX_COLUMNS
from gbdt_fast.prediction import PredictionOptions, Predictor
from gbdt_fast.serialization.forest_codec import build_validated_forest
from gbdt_fast.serialization.integrity import check_integrity
from gbdt_fast.settings import CLASSIFICATION, RANKING, REGRESSION, Settings
from gbdt_fast.training_summary import TrainingSummary

OVERLAPPING_CATEGORY_SETS_MESSAGE = "multiple splits reference the same category set"
"""Neither library writes such a file. Copying the set per split could exhaust the memory."""


class SplitRule(NamedTuple):
    """A value goes right if it exceeds an odd number of `thresholds`, or left if `is_inverted`."""

    thresholds: list[float]
    is_inverted: bool = False

    @classmethod
    def from_predicate(
        cls, goes_right: Callable[[float], bool], breakpoints: Iterable[float]
    ) -> Self:
        """Convert a predicate whose result can change only just above one of `breakpoints`."""
        candidates = sorted(set(breakpoints))
        sides = [goes_right(value) for value in (*candidates, math.inf)]
        thresholds = [
            candidate
            for index, candidate in enumerate(candidates)
            if sides[index] != sides[index + 1]
        ]
        return cls(thresholds, is_inverted=sides[0])

    @classmethod
    def from_category_codes(
        cls,
        codes: Collection[int],
        compute_threshold_below: Callable[[int], float],
        *,
        members_go_right: bool,
    ) -> Self:
        """Convert a membership test on a set of category codes.

        `compute_threshold_below(code)` returns the largest value that the source library maps to
        a smaller code.
        """
        boundaries = set(codes) ^ {code + 1 for code in codes}
        thresholds = [compute_threshold_below(code) for code in sorted(boundaries)]
        return cls(thresholds, is_inverted=not members_go_right)

    def goes_right(self, value: float) -> bool:
        """Return whether a non-missing value goes to the right child."""
        return bisect.bisect_left(self.thresholds, value) % 2 != self.is_inverted


class SplitNode(NamedTuple):
    """An internal node. `children` holds the source library's left and right node indices."""

    feature: int
    rule: SplitRule
    missing_goes_right: bool
    gain: float
    children: tuple[int, int]


class LeafNode(NamedTuple):
    """A leaf, with the count and the total weight of its training rows."""

    value: float
    n_rows: int
    weight: float


class ImportedTree(NamedTuple):
    """One tree in the layout of `Forest`. Its threshold offsets start at 0."""

    nodes: Array
    thresholds: Array


def make_unsupported_error(description: str) -> InputError:
    """Return the error for a valid model that gbdt-fast cannot represent."""
    return InputError(f"cannot import a model with {description}")


def build_tree(
    read_node: Callable[[int], SplitNode | LeafNode], root_index: int, n_nodes: int
) -> ImportedTree:
    """Lay out a tree breadth first. `read_node` takes the source library's node indices."""
    queue = [root_index]
    records = []
    thresholds: list[float] = []
    for source_index in queue:
        check_integrity(len(queue) <= n_nodes, "a tree has a cycle")
        node = read_node(source_index)
        # Each record has the fields of `NODE_DTYPE`: the split, and then the statistics.
        if isinstance(node, LeafNode):
            split_fields = (0, 0, len(thresholds), 0, False)
            records.append((*split_fields, node.value, 0.0, node.n_rows, node.weight))
            continue
        # `Forest` has no inverted splits, so swap the children and the side of missing values.
        rule = node.rule
        missing_goes_right = node.missing_goes_right != rule.is_inverted
        split_fields = (
            node.feature,
            len(queue),
            len(thresholds),
            len(rule.thresholds),
            missing_goes_right,
        )
        records.append((*split_fields, 0.0, node.gain, 0, 0.0))
        queue += reversed(node.children) if rule.is_inverted else node.children
        thresholds += rule.thresholds
    return ImportedTree(np.array(records, NODE_DTYPE), np.array(thresholds, np.float64))


def build_schema(
    n_columns: int,
    names: Sequence[str],
    categories_by_column: Mapping[int, Sequence[Any]],
    locale_defaults: Mapping[str, str],
) -> Schema:
    """Build a schema whose columns are numeric, except for those in `categories_by_column`."""
    check_integrity(
        0 < n_columns <= MAX_COLUMNS,
        f"the feature count must be between 1 and {MAX_COLUMNS:,}; got {n_columns:,}",
    )
    check_integrity(
        len(names) in (0, n_columns),
        f"it has {len(names):,} feature names for {n_columns:,} features",
    )
    column_names = make_unique_names(names) or make_positional_names(n_columns)
    columns = tuple(
        _build_categorical_column(name, categories_by_column[index])
        if index in categories_by_column
        else Column(name)
        for index, name in enumerate(column_names)
    )
    return Schema(
        columns,
        table_column_names=tuple(column_names),
        has_names=bool(names),
        locale_defaults={**locale_defaults, **NO_TRAINING_STATISTICS},
    )


def _build_categorical_column(name: str, source_categories: Sequence[Any]) -> Column:
    """Store canonical strings, or the verbatim ones if two have the same canonical form."""
    categories = tuple(map(to_canonical_string, source_categories))
    if len(set(categories)) < len(categories):
        categories = tuple(map(str, source_categories))
    if len(set(categories)) < len(categories):
        raise make_unsupported_error(
            f"categories in column {name!r} that differ only in type, such as 1 and '1'"
        )
    category_type = ""
    if any(isinstance(value, str) for value in source_categories):
        category_type = "text" if categories == tuple(source_categories) else "other"
    return Column(name, CATEGORY, categories, category_type=category_type)


def build_model(
    schema: Schema,
    base_score: Array,
    trees: Sequence[ImportedTree],
    tree_outputs: Sequence[int],
    settings: Mapping[str, Any],
) -> Predictor:
    """Validate the trees and build a model. A classifier gets the labels 0, 1, 2 and so on."""
    check_integrity(min(tree_outputs, default=0) >= 0, "an output index is negative")
    unvalidated = Forest.from_trees(
        base_score,
        [tree.nodes for tree in trees],
        [tree.thresholds for tree in trees],
        tree_outputs,
    )
    forest = build_validated_forest(
        base_score=base_score,
        nodes=unvalidated.nodes.copy(),
        thresholds=unvalidated.thresholds,
        tree_starts=unvalidated.tree_starts.copy(),
        tree_outputs=unvalidated.tree_outputs,
        n_features=len(schema.columns),
    )
    n_outputs = len(base_score)
    if n_outputs > 1 and settings["loss"] != "log_loss":
        raise make_unsupported_error("multiple targets or quantiles")
    if n_outputs == 2:
        forest = _convert_softmax_to_log_odds(forest)
    return Predictor(
        schema=schema,
        task=Task.from_target(
            _infer_target(settings, n_outputs), Settings.from_arguments(settings)
        ),
        scorer=Scorer(forest),
        metadata_columns={},
        training_summary=TrainingSummary(),
        options=PredictionOptions(),
    )


def _infer_target(settings: Mapping[str, Any], n_outputs: int) -> Target:
    if settings["loss"] == "log_loss" and settings.get("task") != REGRESSION:
        return Target(CLASSIFICATION, classes=np.arange(max(2, n_outputs)))
    return Target(RANKING if settings["loss"] == "lambdarank" else REGRESSION)


def _convert_softmax_to_log_odds(forest: Forest) -> Forest:
    """Replace two softmax outputs with their difference, which is the log-odds of class 1."""
    nodes = forest.nodes.copy()
    tree_signs = 2 * forest.tree_outputs - 1
    nodes["value"] *= tree_signs.repeat(np.diff(forest.tree_starts))
    return Forest(
        np.diff(forest.base_score),
        nodes,
        forest.thresholds,
        forest.tree_starts,
        np.zeros_like(forest.tree_outputs),
    )
