"""The resolved hyperparameters of one booster."""

import dataclasses

from gbdt_fast.settings import SINGLE_BOOSTER_DEFAULTS, Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The values that a booster trains with. Each has the meaning of the setting of its name.

    Unlike in `Settings`, no value is left for the library to choose.
    """

    n_estimators: int
    learning_rate: float
    early_stopping_rounds: int | None
    """None disables early stopping."""
    max_leaves: int
    max_depth: int | None
    """None means unlimited depth."""
    min_samples_leaf: int
    l1_regularization: float
    l2_regularization: float
    min_split_gain: float
    subsample: float
    sampling: str
    max_features: float
    random_thresholds: bool
    shared_trees: bool
    is_shared_trees_explicit: bool
    """Whether the user or AutoML set `shared_trees`. If not, the model records it as None."""
    random_state: int

    @property
    def recorded_shared_trees(self) -> bool | None:
        """The value of `shared_trees` in `Model.settings` and in model files."""
        return self.shared_trees if self.is_shared_trees_explicit else None

    def has_multi_output_trees(self, n_outputs: int) -> bool:
        """Return whether each round grows one tree with a vector of values in each leaf."""
        return self.shared_trees and n_outputs > 1

    def with_shared_trees(self, shared_trees: bool) -> Hyperparameters:
        """Return a copy with `shared_trees` set explicitly."""
        return dataclasses.replace(self, shared_trees=shared_trees, is_shared_trees_explicit=True)

    def with_user_settings(self, settings: Settings) -> Hyperparameters:
        """Return a copy in which every value that the user set in `settings` takes precedence."""
        n_estimators = settings.n_estimators
        return Hyperparameters(
            n_estimators=self.n_estimators if n_estimators == "auto" else n_estimators,
            learning_rate=_coalesce(settings.learning_rate, self.learning_rate),
            early_stopping_rounds=settings.early_stopping_rounds or self.early_stopping_rounds,
            max_leaves=_coalesce(settings.max_leaves, self.max_leaves),
            max_depth=settings.max_depth,
            min_samples_leaf=_coalesce(settings.min_samples_leaf, self.min_samples_leaf),
            l1_regularization=settings.l1_regularization,
            l2_regularization=_coalesce(settings.l2_regularization, self.l2_regularization),
            min_split_gain=settings.min_split_gain,
            subsample=_coalesce(settings.subsample, self.subsample),
            sampling=settings.sampling,
            max_features=_coalesce(settings.max_features, self.max_features),
            random_thresholds=_coalesce(settings.random_thresholds, self.random_thresholds),
            shared_trees=_coalesce(settings.shared_trees, self.shared_trees),
            is_shared_trees_explicit=(
                self.is_shared_trees_explicit or settings.shared_trees is not None
            ),
            random_state=settings.random_state,
        )

    def to_settings(self, user_settings: Settings) -> Settings:
        """Return `user_settings` with the values that the library may choose filled in."""
        return dataclasses.replace(
            user_settings,
            n_estimators=self.n_estimators,
            learning_rate=self.learning_rate,
            early_stopping_rounds=self.early_stopping_rounds,
            max_leaves=self.max_leaves,
            min_samples_leaf=self.min_samples_leaf,
            l2_regularization=self.l2_regularization,
            subsample=self.subsample,
            max_features=self.max_features,
            random_thresholds=self.random_thresholds,
            shared_trees=self.recorded_shared_trees,
            random_state=self.random_state,
        )


def _coalesce[T](value: T | None, default: T) -> T:
    return default if value is None else value


DEFAULT_HYPERPARAMETERS = Hyperparameters(
    n_estimators=0,
    early_stopping_rounds=None,
    max_depth=Settings.max_depth,
    l1_regularization=Settings.l1_regularization,
    min_split_gain=Settings.min_split_gain,
    sampling=Settings.sampling,
    shared_trees=False,
    is_shared_trees_explicit=False,
    random_state=Settings.random_state,
    **SINGLE_BOOSTER_DEFAULTS,
)
"""The defaults of a single booster. The user or AutoML always supplies `n_estimators`."""
