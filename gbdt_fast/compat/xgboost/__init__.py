"""XGBoost's Python interface: `import gbdt_fast.compat.xgboost as xgb`.

Names, defaults and meanings are those of XGBoost 3.4, which need not be installed. A parameter
that would change the model in a way that gbdt-fast lacks raises `InputError`. `docs/migrating.md`
lists those parameters and the remaining differences.
"""

from gbdt_fast.compat.xgboost import callback
from gbdt_fast.compat.xgboost.core import Booster, DMatrix
from gbdt_fast.compat.xgboost.sklearn import XGBClassifier, XGBModel, XGBRanker, XGBRegressor
from gbdt_fast.compat.xgboost.training import train

__all__ = [
    "Booster",
    "DMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRanker",
    "XGBRegressor",
    "callback",
    "train",
]
