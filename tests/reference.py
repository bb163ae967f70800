"""A reference implementation of gradient boosting in float64 NumPy, without binning.

It tries a threshold between every two distinct values, so the engine must match it on data that has
at most 255 distinct values per column. It is slow.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

MAX_STEP_BY_LOSS = {"squared": np.inf, "logistic": 10.0, "softmax": 5.0}
CATEGORY_SMOOTHING_ROWS = 10


@dataclasses.dataclass
class Hyperparameters:
    learning_rate: float = 0.1
    max_leaves: int = 31
    max_depth: int | None = None
    min_samples_leaf: int = 20
    min_child_weight: float = 0.0
    l1_regularization: float = 0.0
    l2_regularization: float = 1.0
    min_split_gain: float = 0.0
    max_step: float = np.inf
    categorical_features: tuple = ()


class Leaf(NamedTuple):
    """A leaf and its best split. `goes_left` is a mask over `rows`, or None without a split."""

    rows: np.ndarray
    depth: int
    gain: float
    goes_left: np.ndarray | None


def compute_leaf_value(gradients, hessians, params):
    """Return the regularized Newton step, clipped to `max_step`."""
    sum_gradients = gradients.sum()
    shrunk = np.sign(sum_gradients) * max(abs(sum_gradients) - params.l1_regularization, 0)
    step = -shrunk / (hessians.sum() + params.l2_regularization)
    return np.clip(step, -params.max_step, params.max_step)


def compute_leaf_score(gradients, hessians, params):
    value = compute_leaf_value(gradients, hessians, params)
    return abs(value) * max(abs(gradients.sum()) - params.l1_regularization, 0)


def compute_split_gain(gradients, hessians, goes_left, params):
    left_score = compute_leaf_score(gradients[goes_left], hessians[goes_left], params)
    right_score = compute_leaf_score(gradients[~goes_left], hessians[~goes_left], params)
    return left_score + right_score - compute_leaf_score(gradients, hessians, params)


def generate_threshold_splits(column):
    """Yield the left child's row mask for each threshold and direction of missing values."""
    is_missing = np.isnan(column)
    for value in np.unique(column[~is_missing]):
        yield column <= value
        if is_missing.any():
            yield (column <= value) | is_missing


def generate_categorical_splits(column, gradients, hessians):
    """Yield the row mask of each prefix of the categories, sorted by smoothed mean gradient."""
    column = np.nan_to_num(column, nan=-np.inf)
    centered_gradients = gradients - hessians * gradients.sum() / hessians.sum()
    prior = CATEGORY_SMOOTHING_ROWS * hessians.mean()

    def compute_sort_key(category):
        rows = column == category
        return centered_gradients[rows].sum() / (hessians[rows].sum() + prior)

    categories = sorted(np.unique(column), key=compute_sort_key)
    for n_left in range(1, len(categories)):
        yield np.isin(column, categories[:n_left])


def find_best_split(X, gradients, hessians, params):
    """Return the highest gain and the left child's row mask, or `(-inf, None)` without a split."""
    candidates = itertools.chain.from_iterable(
        generate_categorical_splits(column, gradients, hessians)
        if feature in params.categorical_features
        else generate_threshold_splits(column)
        for feature, column in enumerate(X.T)
    )
    splits = (
        (compute_split_gain(gradients, hessians, goes_left, params), goes_left)
        for goes_left in candidates
        if min(goes_left.sum(), (~goes_left).sum()) >= params.min_samples_leaf
        and min(hessians[goes_left].sum(), hessians[~goes_left].sum()) >= params.min_child_weight
    )
    return max(splits, key=lambda split: split[0], default=(-np.inf, None))


def grow_tree(X, gradients, hessians, params):
    """Grow a tree leaf-wise, and return the row indices of each leaf."""

    def make_leaf(rows, depth):
        if depth == params.max_depth:
            return Leaf(rows, depth, -np.inf, None)
        gain, goes_left = find_best_split(X[rows], gradients[rows], hessians[rows], params)
        return Leaf(rows, depth, gain, goes_left)

    leaves = [make_leaf(np.arange(len(X)), 0)]
    while len(leaves) < params.max_leaves:
        best_index = max(range(len(leaves)), key=lambda index: leaves[index].gain)
        if leaves[best_index].gain <= max(params.min_split_gain, 1e-10):
            break
        parent = leaves.pop(best_index)
        leaves.append(make_leaf(parent.rows[parent.goes_left], parent.depth + 1))
        leaves.append(make_leaf(parent.rows[~parent.goes_left], parent.depth + 1))
    return [leaf.rows for leaf in leaves]


def compute_base_score(loss, y, weight):
    """Return the constant raw score of each output that minimizes the loss."""
    if loss == "softmax":
        return np.log(np.bincount(y, weight) / weight.sum())
    mean = np.average(y, weights=weight)
    return np.array([np.log(mean / (1 - mean)) if loss == "logistic" else mean])


def compute_gradients(loss, y, raw_scores):
    """Return unweighted gradients and hessians, shaped like `raw_scores`: (n_rows, n_outputs)."""
    if loss == "squared":
        return raw_scores - y[:, None], np.ones_like(raw_scores)
    if loss == "logistic":
        probabilities = 1 / (1 + np.exp(-raw_scores))
        return probabilities - y[:, None], probabilities * (1 - probabilities)
    n_classes = raw_scores.shape[1]
    probabilities = np.exp(raw_scores) / np.exp(raw_scores).sum(axis=1, keepdims=True)
    hessians = probabilities * (1 - probabilities) * n_classes / (n_classes - 1)
    return probabilities - np.eye(n_classes)[y], hessians


def fit_predict_raw(X, y, loss, n_estimators, weight=None, **settings):
    """Train on `X` and `y`, and return the raw scores of the training rows."""
    params = Hyperparameters(max_step=MAX_STEP_BY_LOSS[loss], **settings)
    weight = np.ones(len(y)) if weight is None else weight / weight.mean()
    raw_scores = np.tile(compute_base_score(loss, y, weight), (len(y), 1))
    for _ in range(n_estimators):
        all_gradients, all_hessians = compute_gradients(loss, y, raw_scores)
        for output in range(raw_scores.shape[1]):
            gradients = all_gradients[:, output] * weight
            hessians = all_hessians[:, output] * weight
            for rows in grow_tree(X, gradients, hessians, params):
                value = compute_leaf_value(gradients[rows], hessians[rows], params)
                raw_scores[rows, output] += params.learning_rate * value
    return raw_scores.squeeze()
