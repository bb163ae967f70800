"""XGBoost's scikit-learn estimators."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from sklearn.base import ClassifierMixin, RegressorMixin

from gbdt_fast.compat import models
from gbdt_fast.compat.estimator import KeywordEstimator, get_set_argument
from gbdt_fast.compat.xgboost.callback import EvalsLog
from gbdt_fast.compat.xgboost.core import Booster, DMatrix
from gbdt_fast.compat.xgboost.training import train
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError

_OPTIONAL_NAMES = """
    base_score booster callbacks colsample_bylevel colsample_bynode colsample_bytree device
    early_stopping_rounds eval_metric feature_types feature_weights gamma grow_policy
    importance_type interaction_constraints learning_rate max_bin max_cat_threshold
    max_cat_to_onehot max_delta_step max_depth max_leaves min_child_weight monotone_constraints
    multi_strategy n_estimators n_jobs num_parallel_tree random_state reg_alpha reg_lambda
    sampling_method scale_pos_weight subsample tree_method validate_parameters verbosity
""".split()  # noqa: SIM905
"""The constructor's parameters that default to None, which means the booster's default."""
_ESTIMATOR_ONLY_NAMES = (
    "callbacks",
    "early_stopping_rounds",
    "enable_categorical",
    "feature_types",
    "importance_type",
    "missing",
    "n_estimators",
)


class XGBModel(KeywordEstimator):
    """The base class of the estimators. It takes XGBoost's parameters as keyword arguments.

    `objective` may be a function `f(y, raw_scores[, sample_weight]) -> (gradients, hessians)`, and
    `eval_metric` a function `f(y, predictions[, sample_weight]) -> float`, which is minimized.
    """

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "objective": "reg:squarederror",
        "enable_categorical": True,
        "missing": math.nan,
        **dict.fromkeys(_OPTIONAL_NAMES),
    }

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        qid: Any = None,
        eval_set: Any = None,
        sample_weight_eval_set: Any = None,
        base_margin_eval_set: Any = None,
        eval_group: Any = None,
        eval_qid: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train the estimator.

        `X`, `y`, `sample_weight`, `base_margin`, `group` and `qid` are as in `DMatrix`.

        Args:
            eval_set: A list of `(X, y)` validation sets, named "validation_INDEX".
                `sample_weight_eval_set`, `base_margin_eval_set`, `eval_group` and `eval_qid` have
                an entry for each set.
            verbose: Print the metrics in every round, or in every round of this period.
            xgb_model: An estimator, a booster or a model file to continue from.
            feature_weights: Unsupported.

        Returns:
            The estimator.

        Raises:
            InputError: If the data or a parameter is invalid or unsupported.
        """
        rows = {"weight": sample_weight, "base_margin": base_margin, "group": group, "qid": qid}
        dtrain = self._create_matrix(X, y, **rows)
        evals = []
        for index, (set_X, set_y) in enumerate(eval_set or ()):
            matrix = self._create_matrix(
                set_X,
                set_y,
                weight=get_set_argument("sample_weight_eval_set", sample_weight_eval_set, index),
                base_margin=get_set_argument("base_margin_eval_set", base_margin_eval_set, index),
                group=get_set_argument("eval_group", eval_group, index),
                qid=get_set_argument("eval_qid", eval_qid, index),
            )
            evals.append((matrix, f"validation_{index}"))
        parameters = self.get_xgb_params() | self._get_task_parameters(dtrain.get_label())
        if feature_weights is not None:
            parameters["feature_weights"] = feature_weights
        metrics = parameters["eval_metric"]
        metrics = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        parameters["eval_metric"] = [name for name in metrics if isinstance(name, str)]
        self.evals_result_: EvalsLog = {}
        self._booster = train(
            parameters,
            dtrain,
            100 if self.n_estimators is None else self.n_estimators,
            evals,
            obj=_adapt_objective(self.objective) if callable(self.objective) else None,
            custom_metric=_adapt_metrics(list(filter(callable, metrics))),
            early_stopping_rounds=self.early_stopping_rounds,
            evals_result=self.evals_result_,
            verbose_eval=verbose,
            xgb_model=xgb_model.get_booster() if isinstance(xgb_model, XGBModel) else xgb_model,
            callbacks=self.callbacks,
        )
        return self

    def _get_task_parameters(self, _label: Array) -> dict[str, Any]:
        """Return the built-in `objective`, which also gives a custom one its link function."""
        is_builtin = isinstance(self.objective, str)
        return {"objective": self.objective if is_builtin else self._DEFAULTS["objective"]}

    def _create_matrix(self, X: Any, y: Any = None, **row_arguments: Any) -> DMatrix:
        return DMatrix(
            X,
            y,
            missing=self.missing,
            feature_types=self.feature_types,
            enable_categorical=self.enable_categorical,
            **row_arguments,
        )

    def _resolve_range(self, iteration_range: tuple[int, int] | None) -> tuple[int, int]:
        if iteration_range and iteration_range[1]:
            return iteration_range
        return 0, getattr(self.get_booster(), "best_iteration", -1) + 1

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Array:
        """Return the result of `Booster.predict`. The rounds end at the best one by default."""
        return self.get_booster().predict(
            self._create_matrix(X, base_margin=base_margin),
            output_margin=output_margin,
            validate_features=validate_features,
            iteration_range=self._resolve_range(iteration_range),
        )

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> Array:
        """Return the node index of each row's leaf in each tree."""
        rounds = self._resolve_range(iteration_range)
        matrix = self._create_matrix(X)
        return self.get_booster().predict(matrix, pred_leaf=True, iteration_range=rounds)

    def get_booster(self) -> Booster:
        """Return the trained booster."""
        return self._get_fitted_booster()

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters that `train` receives."""
        return self._get_booster_params(*_ESTIMATOR_ONLY_NAMES)

    def evals_result(self) -> EvalsLog:
        """Return the learning curves, by set and by metric."""
        return self.evals_result_

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Write the booster to a file for `load_model`. XGBoost cannot read it."""
        self.get_booster().save_model(fname)

    def load_model(self, fname: str | os.PathLike[str]) -> None:
        """Replace the booster with one that `save_model` wrote."""
        self._booster = Booster(model_file=fname)
        if objective := self._booster.params.get("objective"):
            self.set_params(objective=objective)

    @property
    def best_iteration(self) -> int:
        """The zero-based best round. It exists only after early stopping."""
        return self.get_booster().best_iteration

    @property
    def best_score(self) -> float:
        """The metric in the best round."""
        return self.get_booster().best_score

    @property
    def n_features_in_(self) -> int:
        """The number of features."""
        return self.get_booster().num_features()

    @property
    def feature_names_in_(self) -> Array:
        """The feature names. It exists only if the training data had names."""
        if (names := self.get_booster().feature_names) is None:
            raise AttributeError("`feature_names_in_` needs training data with column names")
        return np.array(names)

    @property
    def feature_importances_(self) -> Array:
        """Each feature's fraction of the `importance_type` scores, by default its mean gain."""
        booster = self.get_booster()
        score_by_name = booster.get_score(importance_type=self.importance_type or "gain")
        scores = np.array([score_by_name.get(name, 0.0) for name in booster.list_feature_names()])
        return scores / (scores.sum() or 1.0)


class XGBRegressor(RegressorMixin, XGBModel):
    """A regressor. Its default objective is "reg:squarederror"."""


class XGBRanker(XGBModel):
    """A LambdaRank model. `fit` requires `group` or `qid`."""

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {**XGBModel._DEFAULTS, "objective": "rank:ndcg"}


class XGBClassifier(ClassifierMixin, XGBModel):
    """A classifier for the labels 0, 1 and so on. It uses softmax for more than two classes."""

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {**XGBModel._DEFAULTS, "objective": "binary:logistic"}

    def _get_task_parameters(self, label: Array) -> dict[str, Any]:
        parameters = super()._get_task_parameters(label)
        if (class_count := len(np.unique(label))) <= 2:
            return parameters
        is_softmax = parameters["objective"] == "multi:softmax"
        objective = "multi:softmax" if is_softmax else "multi:softprob"
        return {"objective": objective, "num_class": class_count}

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return max(2, len(models.get_base_score(models.require_model(self.get_booster().model))))

    @property
    def classes_(self) -> Array:
        """The class labels, which are 0 to `n_classes_ - 1`."""
        return np.arange(self.n_classes_)

    def predict(self, X: Any, *, output_margin: bool = False, **options: Any) -> Array:
        """Return class labels, or raw scores. `options` are those of `XGBModel.predict`."""
        if output_margin:
            return super().predict(X, output_margin=True, **options)
        return self.predict_proba(X, **options).argmax(axis=1)

    def predict_proba(self, X: Any, **options: Any) -> Array:
        """Return a probability per class. `options` are those of `XGBModel.predict`."""
        if self.n_classes_ > 2:
            return scipy.special.softmax(super().predict(X, output_margin=True, **options), axis=1)
        probabilities = super().predict(X, **options)
        return np.column_stack([1 - probabilities, probabilities])


def _call_with_labels(function: Callable[..., Any], predictions: Array, matrix: DMatrix) -> Any:
    weight = matrix.get_weight()
    keywords = {"sample_weight": weight} if len(weight) else {}
    return function(matrix.get_label(), predictions, **keywords)


def _adapt_objective(function: Callable[..., Any]) -> Callable[[Array, DMatrix], Any]:
    accepts_weight = "sample_weight" in inspect.signature(function).parameters

    def compute_gradients(raw_scores: Array, matrix: DMatrix) -> Any:
        if len(matrix.get_weight()) and not accepts_weight:
            raise InputError("with sample weights, a custom `objective` must take `sample_weight`")
        return _call_with_labels(function, raw_scores, matrix)

    return compute_gradients


def _adapt_metrics(functions: list[Callable[..., Any]]) -> Callable[[Array, DMatrix], Any] | None:
    def compute_metrics(predictions: Array, matrix: DMatrix) -> list[tuple[str, float]]:
        return [
            (function.__name__, _call_with_labels(function, predictions, matrix))
            for function in functions
        ]

    return compute_metrics if functions else None
