"""Link functions, whose inverses map raw scores of shape (n_rows, n_outputs) to predictions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.jit.compiler import entry_point
from gbdt_fast.engine.jit.numerics import exp

_MAX_EXPONENT = 700.0
"""Raw scores are clipped to this before `exp`, which overflows float64 above 709.78."""


class Link(NamedTuple):
    """A link function, with the bounds that it puts on leaf values and on predictions."""

    name: str
    inverse: Callable[[Array], Array]
    """Maps raw scores to means, quantiles or probabilities of the same shape."""
    max_step: float = np.inf
    """The bound on a leaf's Newton step. Infinite where raw scores are in the target's unit."""
    prediction_bounds: tuple[float, float] = (-np.inf, np.inf)
    """The closed interval that contains every prediction."""


def compute_binary_probabilities(log_odds: Array, positive_index: int) -> Array:
    """Return probabilities of shape (n_rows, 2), with the positive class at `positive_index`."""
    probabilities = np.empty((len(log_odds), 2))
    _write_probabilities(log_odds.ravel(), 2.0 * positive_index - 1, probabilities)
    return probabilities


@entry_point
def _write_probabilities(log_odds: Array, sign: float, probabilities: Array) -> None:
    for row in range(len(log_odds)):
        odds = exp(sign * log_odds[row])
        probabilities[row, 0], probabilities[row, 1] = 1 / (1 + odds), odds / (1 + odds)


def _sort_outputs(raw_scores: Array) -> Array:
    return np.sort(raw_scores, axis=1)


def _apply_exp(raw_scores: Array) -> Array:
    return np.exp(np.minimum(raw_scores, _MAX_EXPONENT))


def _apply_sigmoid(raw_scores: Array) -> Array:
    return compute_binary_probabilities(raw_scores.ravel(), 1)[:, 1].reshape(raw_scores.shape)


def _apply_softmax(raw_scores: Array) -> Array:
    exponentials = np.exp(raw_scores - raw_scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


IDENTITY = Link("identity", np.asarray)
SORTED = Link("identity", _sort_outputs)
"""Sorts each row's outputs, which prevents quantile crossing in multi-quantile regression."""
LOG = Link("log", _apply_exp, max_step=5.0, prediction_bounds=(0.0, np.inf))
LOGIT = Link("logit", _apply_sigmoid, max_step=10.0, prediction_bounds=(0.0, 1.0))
SOFTMAX = Link("softmax", _apply_softmax, max_step=5.0, prediction_bounds=(0.0, 1.0))
