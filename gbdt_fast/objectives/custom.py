"""A custom loss, given by the user as a Python function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.base import LOSS_METRIC, Loss
from gbdt_fast.objectives.links import LOGIT, SOFTMAX
from gbdt_fast.objectives.metadata import Metadata

CUSTOM_LOSS_NAME = "custom"

_N_QUADRATURE_NODES = 4


class CustomLoss(Loss):
    """Wraps `function(target, raw_scores) -> (gradients, hessians)` and applies the row weights.

    `function` is None in a model loaded from a file, which can predict but not compute gradients.
    """

    name = CUSTOM_LOSS_NAME
    default_metric = LOSS_METRIC

    def __init__(self, function: Callable[..., Any] | None, task: str, n_classes: int) -> None:
        self.function = function
        self.task = task
        if n_classes > 2:
            self.link = SOFTMAX
            self.n_outputs = n_classes
        elif n_classes > 0:
            self.link = LOGIT
        self._reference_score: Array | None = None
        """The first base score computed. `compute_mean_loss` is relative to the loss there."""

    def compute_base_score(self, metadata: Metadata) -> Array:
        base_score = self._optimize_base_score(metadata, np.zeros(self.n_outputs))
        if self._reference_score is None:
            self._reference_score = base_score
        return base_score

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        if self.function is None:
            raise InputError(
                "the model was trained with a custom loss, which model files do not store; "
                "pass the function as `loss`"
            )
        row_scores = raw_scores[0] if self.n_outputs == 1 else raw_scores.T
        row_gradients, row_hessians = self.function(metadata.target.copy(), row_scores.copy())
        _validate_derivatives(row_gradients, row_hessians, row_scores.shape)
        weight = metadata.weight if len(metadata.weight) else 1.0
        np.multiply(np.transpose(row_gradients), weight, out=gradients)
        np.multiply(np.transpose(row_hessians), weight, out=hessians)

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        """Return the mean loss at `raw_scores` minus the mean loss at the reference score.

        The function returns only derivatives, so the difference is the integral of the gradient
        along the line between the two, computed by Gauss-Legendre quadrature.
        """
        if self._reference_score is None:
            origin = np.zeros((self.n_outputs, 1))
        else:
            origin = self._reference_score[:, None]
        displacement = raw_scores - origin
        gradients, hessians = np.empty((2, *raw_scores.shape))
        nodes, node_weights = np.polynomial.legendre.leggauss(_N_QUADRATURE_NODES)
        integral = 0.0
        for node, node_weight in zip(nodes, node_weights, strict=True):
            node_scores = origin + displacement * (node + 1) / 2
            self.compute_gradients(metadata, node_scores, gradients, hessians, n_threads)
            integral += node_weight / 2 * (gradients * displacement).sum()
        return float(integral / metadata.row_weights.sum())


def _validate_derivatives(gradients: Any, hessians: Any, expected_shape: tuple[int, ...]) -> None:
    """Check the return values of a custom loss. `hessians` may also be a scalar."""
    if np.shape(gradients) != expected_shape or np.shape(hessians) not in ((), expected_shape):
        raise InputError(
            f"the `loss` function must return gradients and hessians of shape {expected_shape}; "
            f"got {np.shape(gradients)} and {np.shape(hessians)}"
        )
    if np.min(hessians) < 0:
        raise InputError(
            f"the `loss` function returned a negative hessian ({np.min(hessians):g}); "
            "return a positive upper bound on the second derivative instead"
        )
