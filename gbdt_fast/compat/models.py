"""Operations on a trained `Model` in the terms of LightGBM and XGBoost.

This is the only module of `compat` that reads or replaces a model's trees.
"""

import copy
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import Forest, concatenate_nodes
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.errors import InputError
from gbdt_fast.model import Model

_latest_slices: weakref.WeakKeyDictionary[Model, tuple[tuple[int, int], Model]] = (
    weakref.WeakKeyDictionary()
)
"""Each model's latest result of `take_rounds`, since every prediction may request the same one."""


def require_model(model: Model | None) -> Model:
    """Return `model`, which is None while a booster is training."""
    if model is None:
        raise InputError("the booster has no trees until training returns or a model is loaded")
    return model


def _with_forest(model: Model, forest: Forest) -> Model:
    return Model(copy.replace(model.predictor, scorer=Scorer(forest)))


def get_base_score(model: Model) -> Array:
    """Return the raw score of each output before the first tree."""
    return model.forest.base_score


def with_base_score(model: Model, base_score: Array | float) -> Model:
    """Return a copy whose trees add to `base_score`."""
    base_scores = np.full(len(get_base_score(model)), base_score, np.float64)
    return _with_forest(model, copy.replace(model.forest, base_score=base_scores))


def with_scaled_gains(model: Model, first_round: int, gain_scale: float) -> Model:
    """Return a copy with the split gains multiplied by `gain_scale`, from `first_round` on."""
    if gain_scale == 1:
        return model
    forest = model.forest
    nodes = concatenate_nodes([forest.nodes])
    nodes["gain"][forest.tree_starts[first_round * len(forest.base_score)] :] *= gain_scale
    return _with_forest(model, copy.replace(forest, nodes=nodes))


def without_required_offset(model: Model) -> Model:
    """Return a copy that predicts and exports without the offset that it was trained with."""
    columns = {
        name: value for name, value in model.predictor.metadata_columns.items() if name != "offset"
    }
    return Model(copy.replace(model.predictor, metadata_columns=columns))


def with_unseen_as_missing(model: Model) -> Model:
    """Return a copy that reads an unseen category as missing, and not as one more rare category."""
    schema = model.schema
    if not any(column.unseen_fraction for column in schema.columns):
        return model
    columns = tuple(copy.replace(column, unseen_fraction=0.0) for column in schema.columns)
    return Model(copy.replace(model.predictor, schema=copy.replace(schema, columns=columns)))


def take_rounds(model: Model, start: int, stop: int) -> Model:
    """Return the base score and the rounds from `start` up to `stop`."""
    stop = min(stop, model.n_rounds)
    if start == 0 and stop == model.n_rounds:
        return model
    rounds, sliced_model = _latest_slices.get(model, (None, model))
    if rounds == (start, stop):
        return sliced_model
    forest = model.forest.take_first_rounds(stop if start < stop else 0)
    if 0 < start < stop:
        forest = forest.take_trees(np.arange(start * len(forest.base_score), forest.n_trees))
    sliced_model = _with_forest(model, forest)
    _latest_slices[model] = (start, stop), sliced_model
    return sliced_model


def predict_values(model: Model, matrix: Any, **options: Any) -> Array:
    """Return predicted values, the probability of class 1, or those of three or more classes."""
    if model.task != "classification":
        return model.predict(matrix, **options)
    probabilities = model.predict_proba(matrix, **options)
    return probabilities[:, 1].copy() if probabilities.shape[1] == 2 else probabilities


def compute_contributions(model: Model, matrix: Any, **options: Any) -> Array:
    """Return SHAP values of shape (n_rows, n_outputs, n_features + 1), with the base last."""
    values, base = model.shap_values(matrix, **options)
    contributions = np.concatenate([values, np.expand_dims(base, 1)], axis=1)
    return np.atleast_3d(contributions).transpose(0, 2, 1)


def to_leaf_ranks(model: Model, node_indices: Array) -> Array:
    """Convert the result of `predict_leaves` to indices among each tree's leaves."""
    is_leaf = model.forest.nodes["left"] == 0
    preceding_leaf_counts = is_leaf.cumsum() - is_leaf
    roots = model.forest.tree_starts[:-1]
    return preceding_leaf_counts[roots + node_indices] - preceding_leaf_counts[roots]


def sum_splits_by_feature(model: Model) -> tuple[Array, Array]:
    """Return the number of splits on each feature, and their total gain."""
    splits = model.forest.split_nodes
    feature_count = len(model.columns)
    return (
        np.bincount(splits["feature"], minlength=feature_count),
        np.bincount(splits["feature"], splits["gain"], feature_count),
    )


def write_to_bytes(write: Callable[[Path], None]) -> bytes:
    """Return the content of the file that `write`, such as `Model.save`, creates."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        write(path)
        return path.read_bytes()


def read_from_bytes(read: Callable[[Path], Model], content: bytes) -> Model:
    """Return the result of `read`, such as `load`, for a file with this `content`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        path.write_bytes(content)
        try:
            return read(path)
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{path}: ")) from None
