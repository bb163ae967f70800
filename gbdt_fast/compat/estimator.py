"""The scikit-learn base class of estimators that accept any keyword as a parameter."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from gbdt_fast.errors import InputError


class KeywordEstimator(BaseEstimator):
    """Stores the parameters in `_DEFAULTS`, and any other keyword arguments, as attributes."""

    _DEFAULTS: ClassVar[Mapping[str, Any]]
    _booster: Any

    def __init__(self, **params: Any) -> None:
        self._parameter_names: list[str] = []
        self.set_params(**{**self._DEFAULTS, **params})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return all parameters by name, including those of a subclass's constructor."""
        return super().get_params(deep) | {
            name: getattr(self, name) for name in self._parameter_names
        }

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name, and return the estimator."""
        self._parameter_names = list(dict.fromkeys([*self._parameter_names, *params]))
        for name, value in params.items():
            setattr(self, name, value)
        return self

    def _get_booster_params(self, *excluded_names: str) -> dict[str, Any]:
        """Return the parameters to train with. A random generator is replaced with a seed."""
        params = {
            name: getattr(self, name)
            for name in self._parameter_names
            if name not in excluded_names
        }
        if isinstance(generator := params["random_state"], np.random.Generator):
            params["random_state"] = int(generator.integers(1 << 31))
        elif isinstance(generator, np.random.RandomState):
            params["random_state"] = int(check_random_state(generator).randint((1 << 31) - 1))
        return params

    def _get_fitted_booster(self) -> Any:
        check_is_fitted(self)
        return self._booster

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_booster")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __repr__(self) -> str:
        arguments = (
            f"{name}={value!r}"
            for name, value in self.get_params(deep=False).items()
            if repr(value) != repr(self._DEFAULTS.get(name))
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


def get_set_argument(name: str, values: Any, index: int) -> Any:
    """Return one evaluation set's entry of the argument `name`: None, a list or a dict by index."""
    if values is None or isinstance(values, Mapping):
        return (values or {}).get(index)
    if index >= len(values):
        raise InputError(f"`{name}` needs an entry for each evaluation set; got {len(values)}")
    return values[index]
