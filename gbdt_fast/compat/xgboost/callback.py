"""XGBoost's callback protocol and its standard callbacks."""

from collections.abc import Callable, Sequence

from gbdt_fast.compat import models
from gbdt_fast.compat.xgboost.core import Booster
from gbdt_fast.errors import InputError

type EvalsLog = dict[str, dict[str, list[float]]]
"""The learning curves so far, by set and by metric."""

_MAXIMIZED_PREFIXES = ("auc", "pre", "map", "ndcg")


class TrainingCallback:
    """The base class of callbacks. `model` has no new trees until `after_training`."""

    def before_training(self, model: Booster) -> Booster:
        """Return the booster to train."""
        return model

    def after_training(self, model: Booster) -> Booster:
        """Return the booster that `train` returns."""
        return model

    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to stop training before the zero-based round `epoch`."""
        return False

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to stop training after the zero-based round `epoch`."""
        return False


class EarlyStopping(TrainingCallback):
    """Stops once one metric stops improving, and sets `best_iteration` and `best_score`.

    Args:
        rounds: The number of rounds without an improvement.
        metric_name: The metric. By default the last.
        data_name: The validation set. By default the last.
        maximize: Whether greater is better. By default it is inferred from the metric's name.
        save_best: Discard the rounds after the best one.
        min_delta: The change that an improvement must exceed.
    """

    def __init__(
        self,
        *,
        rounds: int,
        metric_name: str | None = None,
        data_name: str | None = None,
        maximize: bool | None = None,
        save_best: bool = False,
        min_delta: float = 0.0,
    ) -> None:
        self.rounds = rounds
        self.metric_name = metric_name
        self.data_name = data_name
        self.maximize = maximize
        self.save_best = save_best
        self.min_delta = min_delta

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        curves = evals_log.get(self.data_name or next(reversed(evals_log), ""), {})
        name = self.metric_name or next(reversed(curves), "")
        if name not in curves:
            raise InputError(
                f"early stopping needs a validation set and a metric; got `data_name`="
                f"{self.data_name!r}, `metric_name`={self.metric_name!r} and the sets "
                f"{list(evals_log)}"
            )
        maximize = self.maximize
        if maximize is None:
            maximize = name != "mape" and name.startswith(_MAXIMIZED_PREFIXES)
        score = curves[name][-1]
        iteration = model.num_boosted_rounds() + epoch
        if epoch == 0 or (score - model.best_score) * (1 if maximize else -1) > self.min_delta:
            model.best_iteration, model.best_score = iteration, score
        return iteration - model.best_iteration >= self.rounds

    def after_training(self, model: Booster) -> Booster:
        if self.save_best and model.model:
            model.model = models.take_rounds(model.model, 0, model.best_iteration + 1)
        return model


class EvaluationMonitor(TrainingCallback):
    """Prints the metrics of every `period`-th round, and of the last."""

    def __init__(self, *, period: int = 1) -> None:
        self.period = period
        self._pending_line = ""

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        fields = [
            f"{set_name}-{name}:{curve[-1]:.5f}"
            for set_name, curves in evals_log.items()
            for name, curve in curves.items()
        ]
        self._pending_line = "\t".join([f"[{epoch}]", *fields]) if fields else ""
        if epoch % self.period == 0:
            self.after_training(model)
        return False

    def after_training(self, model: Booster) -> Booster:
        if self._pending_line:
            print(self._pending_line)
        self._pending_line = ""
        return model


class LearningRateScheduler(TrainingCallback):
    """After each round, sets the learning rate from a list, or a function, of that round."""

    def __init__(self, learning_rates: Sequence[float] | Callable[[int], float]) -> None:
        self.learning_rates = learning_rates

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        rates = self.learning_rates
        model.set_param("learning_rate", rates(epoch) if callable(rates) else rates[epoch])
        return False
