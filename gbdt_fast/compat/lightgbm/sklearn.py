"""LightGBM's scikit-learn estimators."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from gbdt_fast.compat.estimator import KeywordEstimator, get_set_argument
from gbdt_fast.compat.lightgbm.basic import Booster, Dataset
from gbdt_fast.compat.lightgbm.callback import Callback, record_evaluation
from gbdt_fast.compat.lightgbm.engine import train
from gbdt_fast.compat.lightgbm.objectives import list_metric_names
from gbdt_fast.compat.lightgbm.parameters import normalize_parameters
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.errors import InputError


class LGBMModel(KeywordEstimator):
    """The base class of the estimators. It takes LightGBM's parameters as keyword arguments.

    `objective` may be a function `f(y, raw_scores[, weight[, group]]) -> (gradients, hessians)`.
    """

    _DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "boosting_type": "gbdt",
        "class_weight": None,
        "colsample_bytree": 1.0,
        "importance_type": "split",
        "learning_rate": 0.1,
        "max_depth": -1,
        "min_child_samples": 20,
        "min_child_weight": 1e-3,
        "min_split_gain": 0.0,
        "n_estimators": 100,
        "n_jobs": None,
        "num_leaves": 31,
        "objective": None,
        "random_state": None,
        "reg_alpha": 0.0,
        "reg_lambda": 0.0,
        "subsample": 1.0,
        "subsample_for_bin": 200_000,
        "subsample_freq": 0,
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        init_score: Any = None,
        *,
        group: Any = None,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
        eval_class_weight: Any = None,
        eval_init_score: Any = None,
        eval_group: Any = None,
        eval_metric: Any = None,
        eval_at: Sequence[int] | None = None,
        feature_name: Sequence[str] | str = "auto",
        categorical_feature: Sequence[str | int] | str = "auto",
        callbacks: Sequence[Callback] | None = None,
        init_model: Any = None,
        eval_X: Any = None,
        eval_y: Any = None,
    ) -> Self:
        """Train the estimator.

        `X`, `y`, `sample_weight`, `init_score`, `group`, `feature_name` and `categorical_feature`
        are as in `Dataset`. `callbacks` and `init_model` are as in `train`.

        Args:
            eval_set: A list of `(X, y)` validation sets. `eval_X` and `eval_y` may replace it, each
                with one value or a tuple. `eval_names`, `eval_sample_weight`, `eval_class_weight`,
                `eval_init_score` and `eval_group` have an entry for each set.
            eval_metric: Metrics to report before the default one: names, or functions
                `f(y, predictions[, weight[, group]]) -> (name, value, maximize)`.
            eval_at: The NDCG cutoffs.

        Returns:
            The estimator.

        Raises:
            InputError: If the data or a parameter is invalid or unsupported.
        """
        self._fit_labels(y)
        weight = _apply_class_weight(sample_weight, self.class_weight, y)
        label = self._encode_labels(y)
        columns = feature_name, categorical_feature
        train_set = Dataset(X, label, None, weight, group, init_score, *columns)
        valid_sets = []
        for index, (set_X, set_y) in enumerate(_list_sets(eval_set, eval_X, eval_y)):
            if set_X is X and set_y is y:
                valid_sets.append(train_set)
                continue
            set_weight = _apply_class_weight(
                get_set_argument("eval_sample_weight", eval_sample_weight, index),
                get_set_argument("eval_class_weight", eval_class_weight, index),
                set_y,
            )
            set_group = get_set_argument("eval_group", eval_group, index)
            set_offset = get_set_argument("eval_init_score", eval_init_score, index)
            set_label = self._encode_labels(set_y)
            valid_sets.append(Dataset(set_X, set_label, None, set_weight, set_group, set_offset))
        metrics = eval_metric if isinstance(eval_metric, list | tuple) else [eval_metric]
        history: dict[str, dict[str, list[float]]] = {}
        self._booster = train(
            self._build_parameters([name for name in metrics if isinstance(name, str)], eval_at),
            train_set,
            self.n_estimators,
            valid_sets,
            eval_names,
            [_DatasetAdapter(function) for function in metrics if callable(function)],
            init_model.booster_ if isinstance(init_model, LGBMModel) else init_model,
            callbacks=[*(callbacks or ()), *[record_evaluation(history)] * bool(valid_sets)],
        )
        self.evals_result_ = history
        return self

    def _fit_labels(self, y: Any) -> None:
        """Learn the classes, if this is a classifier."""

    def _encode_labels(self, y: Any) -> Any:
        return y

    def _get_task_parameters(self) -> dict[str, Any]:
        """Return the default `objective`, its default `metric`, and any `num_class`."""
        return {"objective": "regression", "metric": "l2"}

    def _rename_metric(self, name: str) -> str:
        return name

    def _build_parameters(
        self, metric_names: list[str], eval_at: Sequence[int] | None
    ) -> dict[str, Any]:
        given = self._get_booster_params("class_weight", "importance_type", "n_estimators")
        # Only a changed parameter of the constructor competes with its aliases in `**kwargs`.
        changed = {
            name: value
            for name, value in given.items()
            if name not in self._DEFAULTS or value != self._DEFAULTS[name]
        }
        parameters = normalize_parameters({"eval_at": eval_at}, changed)
        task_parameters = self._get_task_parameters()
        self.objective_ = parameters.setdefault("objective", task_parameters["objective"])
        default_metric = self.objective_
        if callable(self.objective_):
            parameters["objective"] = _DatasetAdapter(self.objective_)
            default_metric = task_parameters["metric"]
        names = list_metric_names(parameters.get("metric", default_metric))
        extra_names = [name for name in map(self._rename_metric, metric_names) if name not in names]
        if parameters.get("num_threads", 0) < 0:
            parameters["num_threads"] = resolve_thread_count(parameters["num_threads"])
        if "num_class" in task_parameters:
            parameters["num_class"] = task_parameters["num_class"]
        return parameters | {"metric": extra_names + names}

    def predict(
        self,
        X: Any,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Array:
        """Return the result of `Booster.predict` for the same arguments."""
        return self.booster_.predict(
            X,
            start_iteration,
            num_iteration,
            raw_score,
            pred_leaf,
            pred_contrib,
            validate_features=validate_features,
            **kwargs,
        )

    @property
    def booster_(self) -> Booster:
        """The trained booster."""
        return self._get_fitted_booster()

    @property
    def best_iteration_(self) -> int:
        """The round count that early stopping chose, or 0 without early stopping."""
        return self.booster_.best_iteration

    @property
    def best_score_(self) -> dict[str, dict[str, float]]:
        """The metrics of the best round, by set and by name."""
        return self.booster_.best_score

    @property
    def n_estimators_(self) -> int:
        """The number of rounds in the model."""
        return self.booster_.current_iteration()

    n_iter_ = n_estimators_

    @property
    def n_features_in_(self) -> int:
        """The number of features."""
        return self.booster_.num_feature()

    n_features_ = n_features_in_

    @property
    def feature_importances_(self) -> Array:
        """Each feature's number of splits or total gain, according to `importance_type`."""
        return self.booster_.feature_importance(self.importance_type)

    @property
    def feature_name_(self) -> list[str]:
        """The feature names."""
        return self.booster_.feature_name()

    @property
    def feature_names_in_(self) -> Array:
        """The feature names as an array. It exists only if the training data had names."""
        if self.booster_.encoder.names is None:
            raise AttributeError("`feature_names_in_` needs training data with column names")
        return np.array(self.feature_name_)


class LGBMRegressor(RegressorMixin, LGBMModel):
    """A regressor. Its default objective is "regression", the squared error."""


class LGBMRanker(LGBMModel):
    """A LambdaRank model. `fit` requires `group`."""

    def _get_task_parameters(self) -> dict[str, Any]:
        return {"objective": "lambdarank", "metric": "ndcg"}


class LGBMClassifier(ClassifierMixin, LGBMModel):
    """A classifier. Its default objective is "binary" or "multiclass"."""

    def _fit_labels(self, y: Any) -> None:
        check_classification_targets(y)
        self._label_encoder = LabelEncoder().fit(y)
        self.classes_ = self._label_encoder.classes_
        self.n_classes_ = len(self.classes_)

    def _encode_labels(self, y: Any) -> Any:
        return self._label_encoder.transform(y)

    def _get_task_parameters(self) -> dict[str, Any]:
        if self.n_classes_ > 2:
            class_count = self.n_classes_
            return {"objective": "multiclass", "metric": "multi_logloss", "num_class": class_count}
        return {"objective": "binary", "metric": "binary_logloss"}

    def _rename_metric(self, name: str) -> str:
        """Return the log loss or the error rate that suits the number of classes."""
        kind = name.removeprefix("binary_").removeprefix("multi_")
        prefix = "multi" if self.n_classes_ > 2 else "binary"
        return f"{prefix}_{kind}" if kind in ("logloss", "error") else name

    def predict(self, X: Any, *args: Any, **kwargs: Any) -> Array:
        """Return class labels, or else the raw scores, leaves or SHAP values that are requested."""
        result = self.predict_proba(X, *args, **kwargs)
        if not self._returns_probabilities(X, *args, **kwargs):
            return result
        return self.classes_[result.argmax(axis=1)]

    def predict_proba(self, X: Any, *args: Any, **kwargs: Any) -> Array:
        """Return a probability per class. With a custom objective, return the raw scores."""
        result = super().predict(X, *args, **kwargs)
        if result.ndim == 1 and self._returns_probabilities(X, *args, **kwargs):
            return np.column_stack([1 - result, result])
        return result

    def decision_function(self, X: Any, **kwargs: Any) -> Array:
        """Return the raw scores."""
        return super().predict(X, raw_score=True, **kwargs)

    def _returns_probabilities(self, *args: Any, **kwargs: Any) -> bool:
        arguments = _PREDICT_SIGNATURE.bind(self, *args, **kwargs).arguments
        requests_other_output = any(map(arguments.get, ("raw_score", "pred_leaf", "pred_contrib")))
        return not (requests_other_output or self.booster_.predicts_raw_scores)


_PREDICT_SIGNATURE = inspect.signature(LGBMModel.predict)


class _DatasetAdapter:
    """Calls `function(y, predictions[, weight[, group]])` for `(predictions, dataset)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._argument_count = len(inspect.signature(function).parameters)

    def __call__(self, predictions: Array, dataset: Dataset) -> Any:
        arguments = dataset.get_label(), predictions, dataset.get_weight(), dataset.get_group()
        return self._function(*arguments[: self._argument_count])


def _apply_class_weight(sample_weight: Any, class_weight: Any, y: Any) -> Any:
    if class_weight is None:
        return sample_weight
    weight = compute_sample_weight(class_weight, y)
    return weight if sample_weight is None else weight * np.asarray(sample_weight)


def _list_sets(eval_set: Any, eval_X: Any, eval_y: Any) -> list[tuple[Any, Any]]:
    if eval_X is None and eval_y is None:
        return [eval_set] if isinstance(eval_set, tuple) else list(eval_set or ())
    if eval_set is not None or eval_X is None or eval_y is None:
        raise InputError("pass either `eval_set`, or both `eval_X` and `eval_y`")
    if isinstance(eval_X, tuple):
        return list(zip(eval_X, eval_y, strict=True))
    return [(eval_X, eval_y)]
