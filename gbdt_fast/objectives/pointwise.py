"""Loss formulas for one row: the loss, and its derivatives with respect to the raw score."""

from typing import Any, NamedTuple, Protocol

from numba.extending import overload

from gbdt_fast.engine.jit.numerics import clip, exp, log

type LossTerms = tuple[float, float, float]
"""(loss, gradient, hessian)"""

_LOG_EPSILON = 1e-300
"""Added to a target so that its logarithm is finite when the target is 0."""


class Formula(Protocol):
    """A NamedTuple of a loss's parameters. Numba compiles `evaluate` on first use."""

    def evaluate(self, target: float, raw_score: float) -> LossTerms: ...


class SquaredError(NamedTuple):
    """Half the squared error."""

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        error = raw_score - target
        return error * error / 2, error, 1.0


class Logistic(NamedTuple):
    """The binary log loss, for a target between 0 and 1."""

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        # Use the odds of the less likely class, so that neither tail loses precision.
        odds = exp(-abs(raw_score))
        tail_probability = odds / (1 + odds)
        gradient = (1 - target) - tail_probability if raw_score > 0 else tail_probability - target
        loss = log(1 + odds) + (raw_score if raw_score > 0 else 0.0) - target * raw_score
        return loss, gradient, tail_probability * (1 - tail_probability)


class Pinball(NamedTuple):
    """The quantile loss.

    Its true hessian is 0. Returning 1 instead fits the trees to the gradient by least squares.
    """

    quantile: float

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        if raw_score > target:
            gradient = 1 - self.quantile
        elif raw_score < target:
            gradient = -self.quantile
        else:
            gradient = 0.0
        return gradient * (raw_score - target), gradient, 1.0


class Huber(NamedTuple):
    """The Huber loss. Like `Pinball`, it returns a hessian of 1."""

    delta: float

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        gradient = clip(raw_score - target, -self.delta, self.delta)
        return gradient * (raw_score - target - gradient / 2), gradient, 1.0


class Poisson(NamedTuple):
    """Half the Poisson deviance, with a log link."""

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        mean = exp(raw_score)
        return target * (log(target + _LOG_EPSILON) - raw_score - 1) + mean, mean - target, mean


class Gamma(NamedTuple):
    """Half the gamma deviance, with a log link."""

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        ratio = target * exp(-raw_score)
        return ratio - 1 - log(target) + raw_score, 1 - ratio, ratio


class Tweedie(NamedTuple):
    """Half the Tweedie deviance, with a log link, for `1 < power < 2`."""

    power: float

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        one_minus_power, two_minus_power = 1 - self.power, 2 - self.power
        target_term = target * exp(one_minus_power * raw_score)
        mean_term = exp(two_minus_power * raw_score)
        saturated_term = (
            exp(two_minus_power * log(target + _LOG_EPSILON)) / (one_minus_power * two_minus_power)
            if target > 0
            else 0.0
        )
        loss = saturated_term - target_term / one_minus_power + mean_term / two_minus_power
        hessian = two_minus_power * mean_term - one_minus_power * target_term
        return loss, mean_term - target_term, hessian


class LogLogistic(NamedTuple):
    """The log-logistic negative log-likelihood. A right-censored duration is passed negated."""

    scale: float

    def evaluate(self, target: float, raw_score: float) -> LossTerms:
        residual = (log(abs(target)) - raw_score) / self.scale
        odds = exp(-abs(residual))
        event = 1.0 if target > 0 else 0.0
        tail_probability = odds / (1 + odds)
        loss = (1 + event) * (log(1 + odds) + max(residual, 0.0)) - event * residual
        cdf = 1 - tail_probability if residual > 0 else tail_probability
        gradient = (event - (1 + event) * cdf) / self.scale
        hessian = (1 + event) * tail_probability * (1 - tail_probability) / self.scale**2
        return loss, gradient, hessian


def evaluate_formula(formula: Formula, target: float, raw_score: float) -> LossTerms:
    """Call `formula.evaluate`. Unlike the method, this function can be called from a kernel."""
    return formula.evaluate(target, raw_score)


@overload(evaluate_formula, strict=False, jit_options={"forceinline": True, "error_model": "numpy"})
def _select_formula_implementation(formula: Any, _target: Any, _raw_score: Any) -> Any:
    return formula.instance_class.evaluate
