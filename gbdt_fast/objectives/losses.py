"""The built-in losses, and the registry that maps the `loss` setting to them."""

import copy
from collections.abc import Callable

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives import kernels, line_search, pointwise, ranking, survival
from gbdt_fast.objectives.base import Loss
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME, CustomLoss
from gbdt_fast.objectives.line_search import LeafResiduals
from gbdt_fast.objectives.links import IDENTITY, LOG, LOGIT, SOFTMAX, SORTED
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.setting_types import make_choice_type
from gbdt_fast.settings import CLASSIFICATION, RANKING, REGRESSION, Settings

_MIN_TARGET_MEAN = 1e-12
"""Replaces a mean target of 0, so that the base score is finite under a log or logit link."""
_HUBER_SAMPLE_ROWS = 1 << 14
"""The approximate number of rows from which Huber's `delta` is estimated in each round."""
_POISSON_POWER = 1.0
_GAMMA_POWER = 2.0


class PointwiseLoss(Loss):
    """A loss that applies one formula per output to each row independently."""

    formulas: tuple[pointwise.Formula, ...]

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        for index, formula in enumerate(self.formulas):
            kernels.compute_pointwise_gradients(
                formula, metadata, raw_scores[index], gradients[index], hessians[index], n_threads
            )

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        row_losses = (
            kernels.compute_pointwise_losses(formula, metadata.target, output_scores, n_threads)
            for formula, output_scores in zip(self.formulas, raw_scores, strict=True)
        )
        return sum(map(metadata.compute_mean, row_losses)) / len(raw_scores)


class SquaredErrorLoss(PointwiseLoss):
    """Least-squares regression."""

    name = "squared_error"
    default_metric = "rmse"
    formulas = (pointwise.SquaredError(),)

    def compute_base_score(self, metadata: Metadata) -> Array:
        residuals = _subtract_offset(metadata)
        # Center on one of the values, so that the mean of a constant target is exact.
        return np.array([residuals[0] + metadata.compute_mean(residuals - residuals[0])])


class QuantileLoss(PointwiseLoss):
    """The pinball loss, with one output per quantile."""

    name = "quantile"
    default_metric = "pinball"
    has_hessian = False

    def __init__(self, quantiles: list[float]) -> None:
        self._quantiles = quantiles
        self.n_outputs = len(quantiles)
        self.link = SORTED if len(quantiles) > 1 else IDENTITY
        self.formulas = tuple(map(pointwise.Pinball, quantiles))

    def compute_base_score(self, metadata: Metadata) -> Array:
        residuals = _subtract_offset(metadata)
        return np.array(
            [
                _compute_quantile(residuals, metadata.weight, quantile)
                for quantile in self._quantiles
            ]
        )

    def compute_leaf_values(
        self, leaf_residuals: LeafResiduals, output_index: int, n_threads: int
    ) -> Array:
        quantile = self._quantiles[output_index]
        return line_search.compute_quantiles(leaf_residuals, quantile, n_threads)


class AbsoluteErrorLoss(QuantileLoss):
    """Median regression."""

    name = "absolute_error"
    default_metric = "mae"

    def __init__(self) -> None:
        super().__init__([0.5])


class HuberLoss(PointwiseLoss):
    """The Huber loss with an adaptive `delta`.

    In each round `delta` is set to the `delta_quantile` quantile of the absolute residuals, so
    the setting does not depend on the unit of the target.
    """

    name = "huber"
    default_metric = "mae"
    has_hessian = False
    formulas: tuple[pointwise.Huber]

    def __init__(self, delta_quantile: float) -> None:
        self._delta_quantile = delta_quantile
        self.formulas = (pointwise.Huber(1.0),)

    def compute_base_score(self, metadata: Metadata) -> Array:
        median = AbsoluteErrorLoss().compute_base_score(metadata)
        residuals = _subtract_offset(metadata) - median
        self._update_delta(metadata, metadata.target - residuals)
        root = LeafResiduals.from_single_leaf(residuals, metadata.weight)
        return np.asarray(median + self.compute_leaf_values(root, output_index=0, n_threads=1))

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        self._update_delta(metadata, raw_scores[0])
        super().compute_gradients(metadata, raw_scores, gradients, hessians, n_threads)

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        # Evaluation must not change the `delta` that training uses.
        loss = copy.copy(self)
        loss._update_delta(metadata, raw_scores[0])
        return PointwiseLoss.compute_mean_loss(loss, metadata, raw_scores, n_threads)

    def compute_leaf_values(
        self, leaf_residuals: LeafResiduals, output_index: int, n_threads: int
    ) -> Array:
        delta = self.formulas[output_index].delta
        return line_search.compute_huber_locations(leaf_residuals, delta, n_threads)

    def _update_delta(self, metadata: Metadata, raw_scores: Array) -> None:
        odd_stride = (len(raw_scores) // _HUBER_SAMPLE_ROWS) | 1
        rows = slice(None, None, odd_stride)
        absolute_residuals = np.abs(metadata.target[rows] - raw_scores[rows])
        delta = _compute_quantile(absolute_residuals, metadata.weight[rows], self._delta_quantile)
        if delta == 0:  # Every gradient would be clipped to 0.
            delta = metadata.compute_mean(np.abs(metadata.target - raw_scores)) or 1.0
        self.formulas = (pointwise.Huber(delta),)


class DevianceLoss(PointwiseLoss):
    """Poisson (`power` 1), gamma (`power` 2) or Tweedie (in between) deviance, with a log link."""

    default_metric = "deviance"
    link = LOG

    def __init__(self, power: float) -> None:
        self._power = power
        if power == _POISSON_POWER:
            self.name = "poisson"
            self.formulas = (pointwise.Poisson(),)
        elif power == _GAMMA_POWER:
            self.name = "gamma"
            self.formulas = (pointwise.Gamma(),)
        else:
            self.name = "tweedie"
            self.formulas = (pointwise.Tweedie(power),)

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        if self._power == _GAMMA_POWER:
            return target <= 0, "not positive"
        return target < 0, "negative"

    def compute_hessian_scale(self, metadata: Metadata) -> float:
        """Return `m ** (2 - power)`, where `m` is the mean of the positive targets."""
        if not metadata.row_weights.any():
            return 1.0
        positive_fraction = metadata.compute_mean(metadata.target > 0)
        if not positive_fraction:
            return 1.0
        return (metadata.compute_mean(metadata.target) / positive_fraction) ** (2 - self._power)

    def compute_base_score(self, metadata: Metadata) -> Array:
        exposure = np.exp(np.zeros(metadata.n_rows) if metadata.offset is None else metadata.offset)
        exposure_weights = exposure ** (1 - self._power)
        mean_target = metadata.compute_mean(metadata.target * exposure_weights)
        rate = mean_target / metadata.compute_mean(exposure * exposure_weights)
        return np.log([rate or _MIN_TARGET_MEAN])


class BinaryLogLoss(PointwiseLoss):
    """The log loss for two classes. The raw score is the log-odds of the positive class."""

    name = "log_loss"
    default_metric = "log_loss"
    task = CLASSIFICATION
    link = LOGIT
    formulas = (pointwise.Logistic(),)

    def compute_base_score(self, metadata: Metadata) -> Array:
        mean_target = metadata.compute_mean(metadata.target)
        probability = np.clip(mean_target, _MIN_TARGET_MEAN, 1 - _MIN_TARGET_MEAN)
        log_odds = np.log([probability / (1 - probability)])
        if metadata.offset is None:
            return log_odds
        initial_score = log_odds - metadata.compute_mean(metadata.offset)
        return self._optimize_base_score(metadata, initial_score)


class FractionalLogLoss(BinaryLogLoss):
    """The log loss for a regression target between 0 and 1, such as a proportion."""

    task = REGRESSION

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        return (target < 0) | (target > 1), "outside 0 to 1"


class MulticlassLogLoss(Loss):
    """The softmax cross-entropy, with one output per class."""

    name = "log_loss"
    default_metric = "log_loss"
    task = CLASSIFICATION
    link = SOFTMAX

    def __init__(self, n_classes: int) -> None:
        self.n_outputs = n_classes

    def compute_base_score(self, metadata: Metadata) -> Array:
        if metadata.offset is not None:
            raise InputError(
                "`offset` has no effect on multiclass classification; "
                f"the target has {self.n_outputs} classes"
            )
        weights = metadata.weight if len(metadata.weight) else None
        class_totals = np.bincount(metadata.target.astype(np.int64), weights, self.n_outputs)
        # A class that is absent from these rows, as it can be from a fold, counts as half a row.
        smoothed_totals = np.where(class_totals > 0, class_totals, 0.5)
        return np.asarray(np.log(smoothed_totals / class_totals.sum()))

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        kernels.compute_softmax_gradients(metadata, raw_scores, gradients, hessians, n_threads)

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        row_losses = kernels.compute_softmax_losses(metadata.target, raw_scores, n_threads)
        return metadata.compute_mean(row_losses)


class LambdaRankLoss(Loss):
    """LambdaRank. The reported loss is 1 minus the mean NDCG at rank `ndcg_at`."""

    name = "lambdarank"
    default_metric = "ndcg"
    task = RANKING

    def __init__(self, ndcg_at: int) -> None:
        self._ndcg_at = ndcg_at

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        is_invalid = (target < 0) | (target > ranking.MAX_RELEVANCE)
        return is_invalid, f"outside 0 to {ranking.MAX_RELEVANCE}"

    def compute_base_score(self, metadata: Metadata) -> Array:
        return np.zeros(1)

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        ranking.compute_lambda_gradients(
            metadata, raw_scores[0], gradients[0], hessians[0], self._ndcg_at, n_threads
        )

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        return 1 - ranking.compute_mean_ndcg(metadata, raw_scores[0], self._ndcg_at, n_threads)


def _make_log_loss(n_classes: int) -> Loss:
    if n_classes > 2:
        return MulticlassLogLoss(n_classes)
    return BinaryLogLoss() if n_classes else FractionalLogLoss()


LOSSES: dict[str, Callable[[Settings, int], Loss]] = {
    "squared_error": lambda *_: SquaredErrorLoss(),
    "absolute_error": lambda *_: AbsoluteErrorLoss(),
    "huber": lambda settings, _: HuberLoss(settings.huber_quantile),
    "quantile": lambda settings, _: QuantileLoss(np.atleast_1d(settings.quantile or 0.5).tolist()),
    "poisson": lambda *_: DevianceLoss(_POISSON_POWER),
    "gamma": lambda *_: DevianceLoss(_GAMMA_POWER),
    "tweedie": lambda settings, _: DevianceLoss(settings.tweedie_power),
    "log_loss": lambda _, n_classes: _make_log_loss(n_classes),
    "lambdarank": lambda settings, _: LambdaRankLoss(settings.ndcg_at),
    "cox": lambda *_: survival.CoxLoss(),
    "aft": lambda *_: survival.AcceleratedFailureTimeLoss(),
}
"""A factory `(settings, n_classes)` per loss name. `n_classes` is 0 outside classification."""


def make_builtin_loss(settings: Settings, n_classes: int = 0) -> Loss | None:
    """Create the loss that `settings.loss` names, or return None if it is unset or custom."""
    if not isinstance(settings.loss, str) or settings.loss == CUSTOM_LOSS_NAME:
        return None
    name = make_choice_type(*LOSSES).validate("loss", settings.loss)
    return LOSSES[name](settings, n_classes)


def make_loss(settings: Settings, task: str, n_classes: int) -> Loss:
    """Create the built-in or custom loss that `settings.loss` specifies."""
    function = settings.loss if callable(settings.loss) else None
    return make_builtin_loss(settings, n_classes) or CustomLoss(function, task, n_classes)


def _subtract_offset(metadata: Metadata) -> Array:
    return metadata.target if metadata.offset is None else metadata.target - metadata.offset


def _compute_quantile(values: Array, weights: Array, quantile: float) -> float:
    root = LeafResiduals.from_single_leaf(values, weights)
    return float(line_search.compute_quantiles(root, quantile, n_threads=1)[0])
