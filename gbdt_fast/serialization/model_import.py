"""The entry point of model import: detects the source library and calls its importer."""

import copy
import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.links import LOGIT
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization import ubjson
from gbdt_fast.serialization.imported_model import make_unsupported_error
from gbdt_fast.serialization.lightgbm_import import import_lightgbm
from gbdt_fast.serialization.xgboost_import import import_xgboost
from gbdt_fast.setting_types import COLUMN_LIST, make_float_type
from gbdt_fast.settings import CLASSIFICATION

_MALFORMED_FILE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_FLOAT32_VALUE = make_float_type("within the float32 range", lambda value: abs(value) < 3e38)


def import_external_model(
    source: Any, missing: float | None, categorical_features: Any
) -> Predictor:
    """Convert a LightGBM or XGBoost model from a path, a booster or a fitted estimator."""
    if categorical_features is not None:
        categorical_features = COLUMN_LIST.validate("categorical_features", categorical_features)
    if not isinstance(source, str | os.PathLike):
        return _import_object(source, missing, categorical_features)
    try:
        return _import_bytes(Path(source).read_bytes(), missing, categorical_features)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except _MALFORMED_FILE_ERRORS as error:
        raise InputError(
            f"{source}: the model file is corrupt or truncated ({type(error).__name__}: {error})"
        ) from None


def _import_bytes(
    content: bytes, missing: Any, categorical_features: Any, is_estimator: bool | None = None
) -> Predictor:
    if missing != missing:  # NaN is always missing. `missing` may not be a number at this point.
        missing = None
    if content.startswith(b"tree"):
        if missing is not None:
            raise InputError(
                f"`missing` applies only to XGBoost models; got {missing!r} for a LightGBM model"
            )
        return import_lightgbm(content.decode(), categorical_features)
    document = _parse_xgboost_document(content)
    if categorical_features is not None:
        raise InputError(
            "`categorical_features` applies only to LightGBM models, but this is an XGBoost model"
        )
    if missing is not None:
        missing = _FLOAT32_VALUE.validate("missing", missing)
    return import_xgboost(document, missing, is_estimator)


def _parse_xgboost_document(content: bytes) -> Any:
    if content.startswith(b"{L"):
        return ubjson.read_value(io.BytesIO(content))
    if content.lstrip().startswith(b"{") and b'"learner"' in content:
        return json.loads(content)
    raise InputError(
        "this is not a file from LightGBM's or XGBoost's `save_model`; pickles and `dump_model` "
        "output cannot be imported"
    )


def _import_object(source: Any, missing: float | None, categorical_features: Any) -> Predictor:
    """Import a booster or an estimator. Only an estimator has class labels and `missing`."""
    is_estimator = hasattr(source, "__sklearn_is_fitted__")
    if is_estimator and not source.__sklearn_is_fitted__():
        raise InputError(f"this {type(source).__name__} is not fitted yet")
    booster = source.get_booster() if hasattr(source, "get_booster") else source
    booster = getattr(booster, "booster_", booster)
    if hasattr(booster, "model_to_string"):  # LightGBM
        content = booster.model_to_string().encode()
    elif hasattr(booster, "save_raw"):  # XGBoost
        content = bytes(booster.save_raw("json"))
        if missing is None:
            missing = getattr(source, "missing", None)
    else:
        raise InputError(
            f"cannot import an object of type {type(source).__name__}; pass a LightGBM or XGBoost "
            "booster or estimator, or the path of its model file"
        )
    model = _import_bytes(content, missing, categorical_features, is_estimator)
    classes = getattr(source, "classes_", None)
    return model if classes is None else _with_class_labels(model, classes)


def _with_class_labels(model: Predictor, classes: Array) -> Predictor:
    """Return a classifier with these labels, even if the objective is a logistic regression."""
    n_classes = 2 if model.task.loss.link == LOGIT else len(model.target.classes)
    if len(classes) < n_classes:  # The training rows lacked a class.
        if classes.tolist() != list(range(len(classes))):
            raise make_unsupported_error(
                f"{n_classes} classes but only the labels {classes.tolist()}; import its booster "
                "instead to get class indices"
            )
        classes = np.arange(n_classes).astype(classes.dtype)
    if len(classes) != n_classes:
        raise make_unsupported_error(
            "class labels and a custom objective; import its booster instead to get raw scores"
        )
    labels = np.array(classes, object if classes.dtype.kind in "US" else None)
    settings = copy.replace(model.settings, task=None)
    task = Task.from_target(Target(CLASSIFICATION, classes=labels), settings)
    return copy.replace(model, task=task)
