"""Gradient-boosted decision trees in Python and Numba.

Public names are imported lazily, so that the command starts quickly and predicting on an array
imports neither Polars nor scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gbdt_fast.errors import DataWarning, InputError, WarningKind

if TYPE_CHECKING:
    from gbdt_fast.boosting.trainer import Progress
    from gbdt_fast.cross_validation import CrossValidation, cross_validate
    from gbdt_fast.dataset.dataset import Dataset
    from gbdt_fast.estimators import GBDTClassifier, GBDTRanker, GBDTRegressor, GBDTSurvival
    from gbdt_fast.io.frames import read_table
    from gbdt_fast.model import SKOPS_TYPES, Model, import_model, load
    from gbdt_fast.training import TrainingInterrupted, prepare, train

__version__ = "0.3.0"

__all__ = [
    "SKOPS_TYPES",
    "CrossValidation",
    "DataWarning",
    "Dataset",
    "GBDTClassifier",
    "GBDTRanker",
    "GBDTRegressor",
    "GBDTSurvival",
    "InputError",
    "Model",
    "Progress",
    "TrainingInterrupted",
    "WarningKind",
    "cross_validate",
    "import_model",
    "load",
    "prepare",
    "read_table",
    "train",
]

_MODULE_BY_NAME = {
    "SKOPS_TYPES": "model",
    "CrossValidation": "cross_validation",
    "Dataset": "dataset.dataset",
    "GBDTClassifier": "estimators",
    "GBDTRanker": "estimators",
    "GBDTRegressor": "estimators",
    "GBDTSurvival": "estimators",
    "Model": "model",
    "Progress": "boosting.trainer",
    "TrainingInterrupted": "training",
    "cross_validate": "cross_validation",
    "import_model": "model",
    "load": "model",
    "prepare": "training",
    "read_table": "io.frames",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
