"""Export to an ONNX graph that maps the input columns to predictions and probabilities."""

import collections
from typing import Any

import numpy as np

from gbdt_fast.dataset.categories import parse_numeric_category
from gbdt_fast.dataset.column import CATEGORY, Column
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.target import Target
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import Forest, get_split_thresholds, goes_left
from gbdt_fast.feature_engineering.exportability import validate_exportable_splits
from gbdt_fast.objectives import links
from gbdt_fast.prediction import OFFSET_METADATA_NAMES, Predictor
from gbdt_fast.serialization.onnx_graph import DOUBLE, INT64, STRING, GraphBuilder, Tensor
from gbdt_fast.settings import ONNX_FORMAT

# Values of the `nodes_modes` attribute of ONNX's TreeEnsemble operator.
_BRANCH_LEQ = 0
_BRANCH_MEMBER = 6

_COLUMN_AXIS = [1]
_MISSING_CODE = -1


def to_onnx(model: Predictor) -> bytes:
    """Return the ONNX file. `docs/interchange.md` specifies its inputs and outputs."""
    validate_exportable_splits(model.schema, model.forest, ONNX_FORMAT)
    graph = GraphBuilder()
    features, matrix_indices = _add_feature_matrix(graph, model.schema)
    forest = model.forest.to_single_output_trees().remap_features(matrix_indices)
    raw_scores = _add_tree_ensemble(features, forest, int(matrix_indices.max()) + 1)
    raw_scores += _compute_constant_score(forest)
    raw_scores = _add_offsets(model, raw_scores)
    if model.task.is_classification:
        _add_classification_outputs(model.target, raw_scores)
    else:
        _add_regression_output(model, raw_scores)
    graph.add_output("raw", raw_scores, DOUBLE, len(forest.base_score))
    return graph.serialize()


def _add_feature_matrix(graph: GraphBuilder, schema: Schema) -> tuple[Tensor, Array]:
    """Declare the inputs. Return the matrix of used features, and each feature's index in it."""
    input_matrix = None
    if schema.is_numeric and not schema.has_names:
        input_matrix = graph.add_input("X", DOUBLE, len(schema.columns))
        if not schema.derived_features:
            return input_matrix, np.arange(len(schema.columns))
    inputs = _add_column_tensors(graph, schema, input_matrix)
    features = {
        index: _convert_codes_to_doubles(tensor) if schema.columns[index].categories else tensor
        for index, tensor in inputs.items()
    }
    for index, derived_feature in enumerate(schema.derived_features, len(schema.columns)):
        sources = derived_feature.sources
        if all(source in inputs for source in sources) and not derived_feature.USES_TOKENS:
            source_tensors = [inputs[source] for source in sources]
            features[index] = derived_feature.to_onnx(schema.get_columns(sources), source_tensors)
    matrix_indices = np.zeros(schema.n_features, np.int64)
    matrix_indices[list(features)] = np.arange(len(features))
    columns = [tensor.apply_operator("Unsqueeze", _COLUMN_AXIS) for tensor in features.values()]
    return graph.add_node("Concat", *columns, axis=1), matrix_indices


def _add_column_tensors(
    graph: GraphBuilder, schema: Schema, input_matrix: Tensor | None
) -> dict[int, Tensor]:
    """Return a 1-D tensor for each used column, by column index."""
    used_indices = [
        index for index, column in enumerate(schema.columns) if not column.unused_reason
    ]
    if not used_indices:
        used_indices = [0]  # The graph needs one input to determine the number of rows.
    if input_matrix is None:
        return {index: _add_column_input(graph, schema.columns[index]) for index in used_indices}
    return {index: input_matrix.apply_operator("Gather", index, axis=1) for index in used_indices}


def _add_column_input(graph: GraphBuilder, column: Column) -> Tensor:
    """Declare a column's input. Return doubles, or int64 codes for a categorical column."""
    if column.kind != CATEGORY or not column.categories:
        return graph.add_input(column.name, DOUBLE)
    code_by_category: dict[str, int] = {}
    if column.is_id:
        default_code = 0  # Every non-missing ID has the same code.
    else:
        spellings = (*column.categories, *column.variant_spellings)
        code_by_category = {text: column.get_code(text) for text in spellings}
        default_code = len(column.categories) if column.has_pooled_code else _MISSING_CODE
    key_attribute: dict[str, Any]
    if column.category_index.is_numeric:
        numeric_keys = [*map(parse_numeric_category, code_by_category), np.nan]
        key_attribute = {"keys_tensor": np.array(numeric_keys)}
        codes = [*code_by_category.values(), _MISSING_CODE]
        values = graph.add_input(column.name, DOUBLE)
    else:
        # The empty string is missing, unless an imported model has it as a category.
        code_by_category.setdefault("", _MISSING_CODE)
        key_attribute = {"keys_strings": list(code_by_category)}
        codes = list(code_by_category.values())
        values = graph.add_string_input(column.name)
    return values.apply_operator(
        "LabelEncoder",
        **key_attribute,
        values_tensor=np.array(codes),
        default_tensor=np.array([default_code]),
    )


def _convert_codes_to_doubles(codes: Tensor) -> Tensor:
    """Cast category codes to doubles, with NaN for a missing value."""
    is_missing = codes.apply_operator("Less", 0)
    return codes.graph.add_node("Where", is_missing, np.nan, codes.cast_to_double())


def _add_tree_ensemble(features: Tensor, forest: Forest, n_features: int) -> Tensor:
    """Add the trees, and return their summed leaf values, of shape (rows, outputs).

    ONNX has no split with multiple thresholds. Such a split becomes a set-membership test on an
    extra column, which holds the index of the interval that contains the feature's value.
    """
    nodes = forest.nodes
    is_split = nodes["left"] > 0
    is_membership_split = nodes["n_thresholds"] > 1
    edges_by_feature = _collect_interval_edges(forest, nodes[is_membership_split])
    interval_columns = [
        _add_interval_index(features, feature, edges) for feature, edges in edges_by_feature.items()
    ]
    features = features.apply_operator("Concat", *interval_columns, axis=1)
    interval_column_by_feature = {
        feature: index for index, feature in enumerate(edges_by_feature, n_features)
    }
    feature_ids = nodes["feature"].astype(np.int64)
    membership_values: list[float] = []
    for node_index in np.flatnonzero(is_membership_split):
        node = nodes[node_index]
        upper_bounds = np.append(edges_by_feature[node["feature"]], np.inf)
        is_left = goes_left(get_split_thresholds(forest, node), upper_bounds)
        membership_values += [*np.flatnonzero(is_left), np.nan]  # NaN terminates each set.
        feature_ids[node_index] = interval_column_by_feature[node["feature"]]
    modes = np.where(is_membership_split, _BRANCH_MEMBER, _BRANCH_LEQ)
    thresholds = np.where(nodes["n_thresholds"] == 1, forest.node_thresholds, np.inf)
    missing_goes_left = (~nodes["missing_right"]).astype(int)
    # The last entry of each list belongs to the placeholder tree of `_encode_tree_structure`.
    attributes = _encode_tree_structure(forest) | {
        "nodes_featureids": [*feature_ids[is_split].tolist(), 0],
        "nodes_modes": np.append(modes[is_split], _BRANCH_LEQ).astype(np.uint8),
        "nodes_splits": np.append(thresholds[is_split], 0),
        "nodes_missing_value_tracks_true": [*missing_goes_left[is_split].tolist(), 0],
    }
    if membership_values:
        attributes["membership_values"] = np.array(membership_values)
    return features.apply_operator("TreeEnsemble", **attributes)


def _collect_interval_edges(forest: Forest, splits: Array) -> dict[int, Array]:
    """Return the sorted distinct thresholds of `splits`, by feature."""
    thresholds_by_feature: dict[int, set[float]] = collections.defaultdict(set)
    for split in splits:
        thresholds = get_split_thresholds(forest, split).tolist()
        thresholds_by_feature[int(split["feature"])].update(thresholds)
    return {feature: np.array(sorted(edges)) for feature, edges in thresholds_by_feature.items()}


def _add_interval_index(features: Tensor, feature: int, edges: Array) -> Tensor:
    """Return a column with the number of `edges` that each value exceeds. NaN stays NaN."""
    column = features.apply_operator("Gather", [feature], axis=1)
    exceeds_edge = column.apply_operator("Greater", edges).cast_to_double()
    interval_index = exceeds_edge.apply_operator("ReduceSum", _COLUMN_AXIS)
    return features.graph.add_node("Where", column.apply_operator("IsNaN"), column, interval_index)


def _encode_tree_structure(forest: Forest) -> dict[str, Any]:
    """Return TreeEnsemble's attributes for roots, children and leaves.

    ONNX indexes splits and leaves separately. It requires at least one tree, so a placeholder tree
    with one split and two zero leaves is appended.
    """
    nodes = forest.nodes
    tree_sizes = np.diff(forest.tree_starts)
    is_split = nodes["left"] > 0
    is_leaf = ~is_split
    onnx_indices = np.where(is_split, is_split.cumsum(), is_leaf.cumsum()) - 1
    n_splits = int(is_split.sum())
    n_leaves = int(is_leaf.sum())
    roots = forest.tree_starts[:-1][tree_sizes > 1]
    left_children = (forest.node_roots + nodes["left"])[is_split]
    right_children = left_children + 1
    return {
        "n_targets": len(forest.base_score),
        "tree_roots": [*onnx_indices[roots].tolist(), n_splits],
        "leaf_targetids": [*forest.tree_outputs.repeat(tree_sizes)[is_leaf].tolist(), 0, 0],
        "leaf_weights": np.append(nodes["value"][is_leaf], [0.0, 0.0]),
        "nodes_truenodeids": [*onnx_indices[left_children].tolist(), n_leaves],
        "nodes_trueleafs": [*is_leaf[left_children].astype(int).tolist(), 1],
        "nodes_falsenodeids": [*onnx_indices[right_children].tolist(), n_leaves + 1],
        "nodes_falseleafs": [*is_leaf[right_children].astype(int).tolist(), 1],
    }


def _compute_constant_score(forest: Forest) -> Array:
    """Return the base score plus the single-leaf trees, which ONNX cannot represent."""
    is_single_leaf = np.diff(forest.tree_starts) == 1
    leaf_values = forest.nodes["value"][forest.tree_starts[:-1][is_single_leaf]]
    totals = np.bincount(forest.tree_outputs[is_single_leaf], leaf_values, len(forest.base_score))
    return np.asarray(forest.base_score + totals)


def _add_offsets(model: Predictor, raw_scores: Tensor) -> Tensor:
    """Declare the offset and exposure inputs that training had, and add them to `raw_scores`."""
    for name in OFFSET_METADATA_NAMES:
        if name in model.metadata_columns:
            input_name = model.metadata_columns[name][0] or name
            values = raw_scores.graph.add_input(input_name, DOUBLE)
            values = values.apply_operator("Unsqueeze", _COLUMN_AXIS)
            raw_scores += values.apply_operator("Log") if name == "exposure" else values
    return raw_scores


def _add_regression_output(model: Predictor, raw_scores: Tensor) -> None:
    graph = raw_scores.graph
    n_outputs = len(model.forest.base_score)
    match model.task.loss.link:
        case links.LOG:
            predictions = raw_scores.apply_operator("Exp")
        case links.LOGIT:
            predictions = _apply_sigmoid(raw_scores)
        case links.SORTED:
            predictions = raw_scores.apply_operator("TopK", [n_outputs], largest=0)
        case _:
            predictions = raw_scores
    if n_outputs == 1:
        graph.add_output("prediction", predictions.apply_operator("Squeeze", _COLUMN_AXIS), DOUBLE)
    else:
        graph.add_output("prediction", predictions, DOUBLE, n_outputs)


def _apply_sigmoid(raw_scores: Tensor) -> Tensor:
    return ((raw_scores * -1.0).apply_operator("Exp") + 1.0).apply_operator("Reciprocal")


def _add_classification_outputs(target: Target, raw_scores: Tensor) -> None:
    if target.target_columns:
        _add_multilabel_outputs(target, raw_scores)
        return
    if len(target.classes) == 2:
        log_odds = raw_scores.apply_operator("Squeeze", _COLUMN_AXIS)
        label_indices = log_odds.apply_operator("Greater", target.raw_threshold).cast_to_int64()
        labels = _order_negative_first(target.classes, target.positive_index)
        # The softmax of the log-odds and 0 gives the probabilities of both classes.
        logits = raw_scores * np.eye(2)[target.positive_index]
    else:
        label_indices = raw_scores.apply_operator("ArgMax", axis=1, keepdims=0)
        labels = target.classes
        logits = raw_scores
    _add_label_output(labels, label_indices)
    probabilities = logits.apply_operator("Softmax", axis=1)
    raw_scores.graph.add_output("probabilities", probabilities, DOUBLE, len(target.classes))


def _add_multilabel_outputs(target: Target, raw_scores: Tensor) -> None:
    n_targets = len(target.target_columns)
    is_positive = raw_scores.apply_operator("Greater", target.raw_threshold).cast_to_int64()
    # `labels` has the negative and then the positive label of each target.
    label_indices = is_positive + 2 * np.arange(n_targets)
    label_pairs = [
        _order_negative_first(classes, target_column.positive_index)
        for classes, target_column in zip(target.classes, target.target_columns, strict=True)
    ]
    labels = np.array(label_pairs).ravel()
    if labels.dtype == object:
        labels = labels.astype(str).astype(object)
    _add_label_output(labels, label_indices, n_targets)
    raw_scores.graph.add_output("probabilities", _apply_sigmoid(raw_scores), DOUBLE, n_targets)


def _order_negative_first(classes: Array, positive_index: int) -> Array:
    return classes if positive_index == 1 else classes[::-1]


def _add_label_output(labels: Array, label_indices: Tensor, *row_shape: int) -> None:
    match labels.dtype.kind:
        case "O":
            element_type = STRING
        case "f":
            element_type = DOUBLE
            labels = labels.astype(np.float64)
        case _:
            element_type = INT64
            labels = labels.astype(np.int64)
    graph = label_indices.graph
    predictions = graph.add_node("Gather", labels, label_indices)
    graph.add_output("prediction", predictions, element_type, *row_shape)
