"""LightGBM's Python interface: `import gbdt_fast.compat.lightgbm as lgb`.

Names, defaults and meanings are those of LightGBM 4.7, which need not be installed. A parameter
that would change the model in a way that gbdt-fast lacks raises `InputError`, also available as
`LightGBMError`. `docs/migrating.md` lists those parameters and the remaining differences.
"""

from gbdt_fast.compat.lightgbm.basic import Booster, Dataset
from gbdt_fast.compat.lightgbm.callback import (
    EarlyStopException,
    early_stopping,
    log_evaluation,
    record_evaluation,
    reset_parameter,
)
from gbdt_fast.compat.lightgbm.engine import CVBooster, cv, train
from gbdt_fast.compat.lightgbm.sklearn import LGBMClassifier, LGBMModel, LGBMRanker, LGBMRegressor
from gbdt_fast.errors import InputError as LightGBMError

__all__ = [
    "Booster",
    "CVBooster",
    "Dataset",
    "EarlyStopException",
    "LGBMClassifier",
    "LGBMModel",
    "LGBMRanker",
    "LGBMRegressor",
    "LightGBMError",
    "cv",
    "early_stopping",
    "log_evaluation",
    "record_evaluation",
    "reset_parameter",
    "train",
]
