"""The interface between a loss function and the boosting loop."""

import abc
import functools
from collections.abc import Callable

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.objectives.line_search import LeafResiduals
from gbdt_fast.objectives.links import IDENTITY
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import REGRESSION

LOSS_METRIC = "loss"
"""The name of the metric that reports the mean training loss itself."""

_MAX_NEWTON_ITERATIONS = 30
_GRADIENT_TOLERANCE = 1e-9
"""A base score has converged when `|sum(gradients)| <= tolerance * sum(|gradients|)`."""


class Loss(abc.ABC):
    """A loss function. Raw scores, gradients and hessians have shape (n_outputs, n_rows)."""

    name: str
    default_metric: str
    """The name of the metric that tracks this loss most closely."""
    task = REGRESSION
    link = IDENTITY
    n_outputs = 1
    has_hessian = True
    """If False, leaf values come from `compute_leaf_values` instead of a Newton step."""
    scales = np.ones(1)
    """The result of `estimate_scales` on the training rows."""

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        """Return a mask of the rows outside the loss's domain, and a phrase such as "negative"."""
        return np.zeros(len(target), bool), ""

    def estimate_scales(self, metadata: Metadata) -> Array:
        """Estimate the loss's scale parameter for each output. The model file stores them."""
        return self.scales

    def get_output_metadata(self, metadata: Metadata, output_index: int) -> Metadata:
        """Return the targets and weights that one output is fitted to."""
        return metadata

    def compute_hessian_scale(self, metadata: Metadata) -> float:
        """Return the factor by which the unit of the target scales the hessians."""
        return 1.0

    @abc.abstractmethod
    def compute_base_score(self, metadata: Metadata) -> Array:
        """Return, per output, the constant that minimizes the loss when added to the offset."""

    @abc.abstractmethod
    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        """Write the weighted derivatives at `raw_scores` into `gradients` and `hessians`."""

    @abc.abstractmethod
    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        """Return the weighted mean of the loss over the rows."""

    def compute_leaf_values(
        self, leaf_residuals: LeafResiduals, output_index: int, n_threads: int
    ) -> Array:
        """Return the value that minimizes the loss in each leaf. Required unless `has_hessian`."""
        raise NotImplementedError

    def compute_gradients_at_constant(
        self, metadata: Metadata, base_score: Array, n_threads: int
    ) -> tuple[Array, Array]:
        """Return the gradients and hessians when each raw score is `base_score` plus the offset."""
        raw_scores, gradients, hessians = np.empty((3, len(base_score), metadata.n_rows))
        raw_scores[:] = base_score[:, None] + (0.0 if metadata.offset is None else metadata.offset)
        self.compute_gradients(metadata, raw_scores, gradients, hessians, n_threads)
        return gradients, hessians

    def compute_gradient_sums(self, metadata: Metadata, base_score: Array) -> Array:
        """Sum the gradients, absolute gradients and hessians at `base_score`: (3, n_outputs)."""
        with np.errstate(all="ignore"):
            gradients, hessians = self.compute_gradients_at_constant(metadata, base_score, 1)
            return np.array([terms.sum(axis=1) for terms in (gradients, abs(gradients), hessians)])

    def _optimize_base_score(self, metadata: Metadata, initial_score: Array) -> Array:
        """Find the base score numerically, for a loss that has no closed form for it."""
        compute_sums = functools.partial(self.compute_gradient_sums, metadata)
        return refine_base_score(compute_sums, initial_score)


def refine_base_score(compute_gradient_sums: Callable[[Array], Array], base_score: Array) -> Array:
    """Improve `base_score` by Newton's method, halving any step that does not reduce the gradient.

    `compute_gradient_sums` maps a base score to the sums of `Loss.compute_gradient_sums`.
    """
    min_gradient_norm = np.inf
    step = np.zeros(len(base_score))
    for _ in range(_MAX_NEWTON_ITERATIONS):
        sum_gradients, sum_abs_gradients, sum_hessians = compute_gradient_sums(base_score + step)
        gradient_norm = np.abs(sum_gradients).sum()
        if not gradient_norm < min_gradient_norm:  # Also true for NaN.
            step = step / 2
            continue
        base_score = base_score + step
        min_gradient_norm = gradient_norm
        has_converged = gradient_norm <= _GRADIENT_TOLERANCE * sum_abs_gradients.sum()
        if has_converged or not (sum_hessians > 0).all():
            break
        step = -sum_gradients / sum_hessians
    return base_score
