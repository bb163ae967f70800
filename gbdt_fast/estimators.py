"""scikit-learn estimators that wrap `train` and `Model`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from gbdt_fast.boosting.trainer import Callback
from gbdt_fast.dataset.index_alignment import validate_index_order
from gbdt_fast.dataset.metadata_reader import is_column_reference
from gbdt_fast.dataset.task import infer_task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.metadata_columns import MetadataUsage, get_metadata_names, unpack_survival_target
from gbdt_fast.model import Model
from gbdt_fast.objectives.metrics import compute_subset_accuracy
from gbdt_fast.settings import (
    CLASSIFICATION,
    RANKING,
    REGRESSION,
    SETTING_SPECS,
    SURVIVAL,
    Settings,
    validate_setting_names,
)
from gbdt_fast.training import resolve_dataset_and_settings, train_on_dataset


def _make_metadata_requests(*usages: MetadataUsage) -> dict[str, bool]:
    """Return metadata routing requests for the metadata columns that have one of `usages`.

    scikit-learn has its own parameters for the excluded ones: `y`, `sample_weight` and `cv`.
    """
    excluded_names = ("target", "weight", "folds")
    return {name: True for name in get_metadata_names(*usages) if name not in excluded_names}


_FIT_REQUESTS = _make_metadata_requests(*MetadataUsage)
_SCORE_REQUESTS = _make_metadata_requests(MetadataUsage.PREDICTION, MetadataUsage.EVALUATION)
_PREDICT_REQUESTS = _make_metadata_requests(MetadataUsage.PREDICTION)
_SCORE_METRICS = ("ndcg", "concordance", "accuracy", "r2")
"""`score` returns the first of these that `Model.evaluate` reports."""


_Parameters: Any = dataclasses.make_dataclass(
    "_Parameters",
    [(field.name, field.type, field.default) for field in dataclasses.fields(Settings)],
    kw_only=True,
    eq=False,
    repr=False,
)
"""The fields of `Settings` without its methods, which are internal."""


class _Estimator(_Parameters, BaseEstimator):
    """The base class of the estimators. Its parameters are the settings."""

    _task: ClassVar[str]
    model_: Model
    """The fitted `Model`, for explanations, saving and export."""
    _wrapped_model: Model

    __metadata_request__fit = _FIT_REQUESTS
    __metadata_request__score = _SCORE_REQUESTS
    __metadata_request__predict = _PREDICT_REQUESTS
    __metadata_request__predict_proba = _PREDICT_REQUESTS
    __metadata_request__decision_function = _PREDICT_REQUESTS

    # scikit-learn reads the parameter names from the wrapped signature.
    @functools.wraps(_Parameters.__init__)  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        validate_setting_names(settings)
        super().__init__(**settings)

    def set_params(self, **settings: Any) -> Self:
        """Set parameters. Their values are validated by `fit`.

        Args:
            **settings: New values, by setting name.

        Returns:
            This estimator.

        Raises:
            InputError: If a name is not a setting.
        """
        validate_setting_names(settings, self.get_params())
        return super().set_params(**settings)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        valid: Any = None,
        callbacks: Sequence[Callback] = (),
        **metadata_columns: Any,
    ) -> Self:
        """Train a model, and store it in `model_`.

        With scikit-learn's `enable_metadata_routing`, pipelines and hyperparameter searches pass
        the metadata columns on to `fit`, `predict` and `score`.

        Args:
            X: The training data, in any format that `train` accepts.
            y: The target: an array, or the name of a column of `X`.
            sample_weight: Sample weights: an array or a column name. A weight is not equivalent to
                repeating a row, because `min_samples_leaf` counts rows.
            valid: Validation data for early stopping, as in `train`.
            callbacks: Functions that receive a `Progress` after each round, and return True to
                stop training.
            **metadata_columns: `offset`, `exposure`, `event`, `query`, `groups` and `time`, each
                an array or a column name.

        Returns:
            This estimator.

        Raises:
            InputError: If the data or a setting is invalid, or conflicts with the estimator's task.
            ValueError: If a classifier receives a continuous target.
            TrainingInterrupted: On Ctrl-C. Its `model` has the completed rounds.
        """
        if y is None:  # scikit-learn's estimator checks match this message.
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        validate_index_order(X, {"target": y})
        is_column_vector = getattr(y, "shape", ())[1:] == (1,)
        if is_column_vector:
            y = column_or_1d(y)
        validate_setting_names(metadata_columns, _FIT_REQUESTS)
        arguments = self._validate_settings() | metadata_columns
        arguments |= {"target": y, "weight": sample_weight, "task": self._task}
        dataset, settings = resolve_dataset_and_settings(X, arguments)
        if self._task == CLASSIFICATION:
            _validate_discrete_labels(dataset.metadata.target)
        self.model_ = train_on_dataset(dataset, infer_task(dataset, settings), valid, callbacks)
        return self

    def predict(self, X: Any, **options: Any) -> Array:
        """Predict a class label, value or ranking score for each row, as `Model.predict` does.

        Args:
            X: The input rows, in any format that `Model` accepts.
            **options: The prediction options that `Model` lists.

        Returns:
            An array of shape (n_rows,), or (n_rows, n_outputs) for several targets or quantiles.

        Raises:
            InputError: If `X` does not match the model, or an option is invalid.
            NotFittedError: If `fit` has not been called.
        """
        return self._get_model_for_input(X).predict(X, **options)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **metadata_columns: Any) -> float:
        """Compute the default score of the estimator's task. Higher is better.

        Args:
            X: The input rows, in any format that `Model` accepts.
            y: The true target: an array, or the name of a column of `X`.
            sample_weight: Sample weights.
            **metadata_columns: `offset`, `exposure`, `event` and `query`, as in `Model.evaluate`.

        Returns:
            The accuracy of a classifier (for several labels, the fraction of rows whose labels are
                all correct), the R squared of a regressor, the NDCG of a ranker or the concordance
                index of a survival model. With several quantiles, the R squared of the one closest
                to the median.

        Raises:
            InputError: If a metadata column that `fit` received as an array is missing, or the
                data is invalid.
            NotFittedError: If `fit` has not been called.
        """
        model = self._get_model_for_input(X)
        validate_index_order(X, {"target": y, "weight": sample_weight})
        _validate_score_metadata(model, unpack_survival_target({"target": y, **metadata_columns}))
        is_multi_target = bool(model.predictor.target.target_columns)
        if is_multi_target and self._task == CLASSIFICATION:
            options = {"target": y, "weight": sample_weight, **metadata_columns}
            predictor = model.predictor.with_options(options, MetadataUsage.EVALUATION)
            return compute_subset_accuracy(predictor.score_labeled_data(X))
        if self._task in (RANKING, SURVIVAL) or is_column_reference("target", y) or is_multi_target:
            metrics = model.evaluate(X, y, weight=sample_weight, **metadata_columns)
            return next(metrics[name] for name in _SCORE_METRICS if name in metrics)
        metadata_columns.pop("query", None)
        predictions = self.predict(X, **metadata_columns)
        if predictions.ndim == 2:  # One column per quantile.
            distances_to_median = np.abs(np.subtract(model.settings["quantile"], 0.5))
            predictions = predictions[:, distances_to_median.argmin()]
        compute_score = accuracy_score if self._task == CLASSIFICATION else r2_score
        return float(compute_score(y, predictions, sample_weight=sample_weight))

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training data."""
        return len(self._input_column_names)

    @property
    def feature_names_in_(self) -> Array:
        """The column names of the training data. It is undefined if the data had no names."""
        if not self._fitted_model.schema.has_names:
            raise AttributeError("the estimator was fitted on data without column names")
        return np.array(self._input_column_names, object)

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the total split gain, of shape (`n_features_in_`,)."""
        gain_fractions = self._fitted_model.importance()
        return np.array([gain_fractions.get(name, 0.0) for name in self._input_column_names])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        tags.target_tags.multi_output = self._task in (REGRESSION, CLASSIFICATION)
        return tags

    @property
    def _fitted_model(self) -> Model:
        if not hasattr(self, "model_"):  # `check_is_fitted` is too slow for single-row prediction.
            check_is_fitted(self)
        return self.model_

    @property
    def _input_column_names(self) -> tuple[str, ...]:
        model = self._fitted_model
        # A model from `train` may have had its target in the table, unlike an estimator's `X`.
        is_wrapped = getattr(self, "_wrapped_model", None) is model
        return tuple(model.columns) if is_wrapped else model.schema.table_column_names

    def _validate_settings(self) -> dict[str, Any]:
        """Validate the parameters, and return those that differ from their defaults."""
        if self.task not in (None, self._task):
            raise InputError(
                f"{type(self).__name__} requires `task` to be {self._task!r}, not {self.task!r}"
            )
        parameters = {name: getattr(self, name) for name in SETTING_SPECS}
        return Settings.from_arguments(parameters).get_non_default_values()

    def _get_model_for_input(self, X: Any) -> Model:
        """Return the fitted model. Raise scikit-learn's message for an array of the wrong width."""
        model = self._fitted_model
        if (
            isinstance(X, np.ndarray)
            and X.ndim == 2
            and X.shape[1] not in (len(model.schema.columns), len(model.schema.table_column_names))
        ):
            raise InputError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return model


def _validate_discrete_labels(labels: Any) -> None:
    """Raise scikit-learn's error for a continuous classification target."""
    if getattr(labels, "dtype", np.dtype(int)).kind == "f":
        # Repeating the labels avoids scikit-learn's warning that most of them are unique.
        check_classification_targets(np.unique(labels).repeat(2))


def _validate_score_metadata(model: Model, metadata_columns: Mapping[str, Any]) -> None:
    """Raise if `score` lacks a metadata column that `fit` received as an array."""
    for name, column_names in model.predictor.metadata_columns.items():
        if name in _SCORE_REQUESTS and not all(column_names) and name not in metadata_columns:
            raise InputError(
                f"`score` requires `{name}`; to pass it through a search or cross-validation, call "
                "sklearn.set_config(enable_metadata_routing=True)"
            )


class GBDTClassifier(ClassifierMixin, _Estimator):
    """A scikit-learn estimator for binary, multiclass and multi-label classification.

    Args:
        **settings: Any of the settings of `train`, such as `n_estimators` and `learning_rate`.

    Raises:
        InputError: If a name is not a setting. Values are validated by `fit`.
    """

    _task = CLASSIFICATION
    score = _Estimator.score  # Takes precedence over the mixin's `score`.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> Array:
        """The class labels. For multi-label classification, the target indices."""
        target = self._fitted_model.predictor.target
        return np.arange(len(target.target_columns)) if target.target_columns else target.classes

    def predict_proba(self, X: Any, **options: Any) -> Array:
        """Predict class probabilities.

        Args:
            X: The input rows, in any format that `Model` accepts.
            **options: The prediction options that `Model` lists.

        Returns:
            An array of shape (n_rows, n_classes) in the order of `classes_`, or of shape
                (n_rows, n_targets) for multi-label classification.

        Raises:
            InputError: If `X` does not match the model, or an option is invalid.
            NotFittedError: If `fit` has not been called.
        """
        return self._get_model_for_input(X).predict_proba(X, **options)

    def decision_function(self, X: Any, **options: Any) -> Array:
        """Predict raw scores.

        Args:
            X: The input rows, in any format that `Model` accepts.
            **options: The prediction options that `Model` lists.

        Returns:
            For binary classification, the log-odds of `classes_[1]`, of shape (n_rows,), regardless
                of `positive_class`. Otherwise an array of shape (n_rows, n_outputs).

        Raises:
            InputError: If `X` does not match the model, or an option is invalid.
            NotFittedError: If `fit` has not been called.
        """
        raw_scores = self._get_model_for_input(X).predict_raw(X, **options)
        return raw_scores if self.model_.predictor.target.positive_index else -raw_scores


class GBDTRegressor(RegressorMixin, _Estimator):
    """A scikit-learn estimator for regression, including quantile and multi-output regression.

    Args:
        **settings: Any of the settings of `train`, such as `n_estimators` and `learning_rate`.

    Raises:
        InputError: If a name is not a setting. Values are validated by `fit`.
    """

    _task = REGRESSION
    score = _Estimator.score  # Takes precedence over the mixin's `score`.

    def predict_interval(self, X: Any, coverage: float = 0.9, **options: Any) -> Array:
        """Predict conformal prediction intervals, for an estimator with `intervals=True`.

        Args:
            X: The input rows, in any format that `Model` accepts.
            coverage: The expected fraction of new rows whose target is inside the interval.
            **options: The prediction options that `Model` lists.

        Returns:
            The lower and upper bounds, of shape (n_rows, 2).

        Raises:
            InputError: If the estimator was fitted without `intervals=True` or has too few
                calibration rows for `coverage`, or `X` or an option is invalid.
            NotFittedError: If `fit` has not been called.
        """
        return self._get_model_for_input(X).predict_interval(X, coverage, **options)


class GBDTRanker(_Estimator):
    """A scikit-learn estimator for learning to rank with LambdaRank.

    `y` is the relevance of each row, and `fit` requires `query`, the query ID of each row.

    Args:
        **settings: Any of the settings of `train`, such as `n_estimators` and `learning_rate`.

    Raises:
        InputError: If a name is not a setting. Values are validated by `fit`.
    """

    _task = RANKING


class GBDTSurvival(_Estimator):
    """A scikit-learn estimator for survival analysis, with a Cox or accelerated failure time loss.

    `y` is the duration, and `fit` requires `event`: 1 if the event was observed, and 0 if the
    duration is right-censored.

    Args:
        **settings: Any of the settings of `train`, such as `n_estimators` and `learning_rate`.

    Raises:
        InputError: If a name is not a setting. Values are validated by `fit`.
    """

    _task = SURVIVAL

    def predict_survival(self, X: Any, times: Any, **options: Any) -> Array:
        """Predict survival curves: the probability that no event occurs up to each time.

        Args:
            X: The input rows, in any format that `Model` accepts.
            times: A non-negative time or a list of them, in the unit of the training durations.
            **options: The prediction options that `Model` lists, except `rounds`.

        Returns:
            Survival probabilities of shape (n_rows, n_times).

        Raises:
            InputError: If `X` does not match the model, or `times` or an option is invalid.
            NotFittedError: If `fit` has not been called.
        """
        return self._get_model_for_input(X).predict_survival(X, times, **options)


def wrap_model(model: Model) -> _Estimator:
    """Return a fitted estimator of the class for the task of `model`."""
    estimator_classes = (GBDTClassifier, GBDTRegressor, GBDTRanker, GBDTSurvival)
    estimator_class = next(cls for cls in estimator_classes if cls._task == model.task)
    estimator = estimator_class(**model.settings)
    estimator.model_ = estimator._wrapped_model = model
    return estimator
