"""Export of a model as a single JSON document, which `docs/interchange.md` specifies."""

import json
from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Record
from gbdt_fast.engine.predictor.forest import Forest, get_split_thresholds
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization.model_file import build_document

_MAX_FLOAT = np.finfo(np.float64).max
"""JSON has no infinity, so gains and thresholds are clipped to this magnitude."""


def to_json(model: Predictor) -> bytes:
    """Return the document as strict JSON, in which an undefined (NaN) metric is null."""
    non_strict_json = json.dumps(build_document(model, abbreviate_columns=False))
    document = json.loads(non_strict_json, parse_constant=lambda _: None)
    for entry, feature in zip(document["derived"], model.schema.derived_features, strict=True):
        entry |= {"keys": feature.keys.tolist(), "table": feature.table.tolist()}
    document |= {"link": model.task.loss.link.name, **_encode_forest(model.forest)}
    if calibration := model.calibration:
        document["intervals"] = {
            "ratios": calibration.normalized_residuals.tolist(),
            "shares": calibration.cumulative_weights.tolist(),
            **_encode_forest(calibration.scale_scorer.forest),
        }
    return json.dumps(document).encode()


def _encode_forest(forest: Forest) -> dict[str, Any]:
    forest = forest.to_single_output_trees()
    trees = [
        {
            "output": output,
            "nodes": [_encode_node(forest, node) for node in forest.get_tree_nodes(tree_index)],
        }
        for tree_index, output in enumerate(forest.tree_outputs.tolist())
    ]
    return {"base": forest.base_score.tolist(), "trees": trees}


def _encode_node(forest: Forest, node: Record) -> dict[str, Any]:
    entry = {
        "value": node["value"].item(),
        "count": node["count"].item(),
        "weight": node["weight"].item(),
    }
    if node["left"]:
        entry |= {
            "feature": node["feature"].item(),
            "left": node["left"].item(),
            "missing_right": node["missing_right"].item(),
            "gain": min(float(node["gain"]), _MAX_FLOAT),
            "cuts": get_split_thresholds(forest, node).clip(-_MAX_FLOAT, _MAX_FLOAT).tolist(),
        }
    return entry
