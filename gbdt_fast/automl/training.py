"""The entry point of AutoML. `docs/defaults.md` gives the rationale.

Tuning trials on holdouts (`trials.py`) select the features (`feature_search.py`) and the
hyperparameters (`search.py`). The selected boosters are refit on all rows and averaged
(`ensemble.py`). A large dataset gets one booster instead (`large_table.py`). `effort_presets.py`
has the search spaces and the budgets.
"""

import dataclasses
import math

import numpy as np

from gbdt_fast.automl.effort_presets import EFFORT_PRESETS, EffortPreset
from gbdt_fast.automl.ensemble import fit_ensemble
from gbdt_fast.automl.feature_search import has_monotone_constraints
from gbdt_fast.automl.large_table import fit_untuned_booster
from gbdt_fast.automl.trials import Holdouts
from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from gbdt_fast.boosting.trainer import Trainer
from gbdt_fast.objectives.links import SOFTMAX

LARGE_TABLE_ROWS = 300_000
"""Above this effective row count, hyperparameters are not tuned."""
TRAINING_ROWS_PER_MINORITY_ROW = 50
"""The effective row count for training is at most this many rows per minority-class row."""
VALIDATION_ROWS_PER_MINORITY_ROW = 5
"""The same limit, for the effective row count that determines the number of holdouts."""
HOLDOUT_FRACTION = 0.2
MAX_HOLDOUT_ROWS = 50_000
"""The limit on a holdout's effective row count."""
MAX_TRIAL_ROWS = 2_000_000
"""The limit on the row count times the number of holdouts, which bounds a trial's cost."""
BASE_L2_REGULARIZATION = 0.3
MAX_MULTI_OUTPUT_L2_REGULARIZATION = 10.0
"""A multi-output leaf carries little information about most targets, so it is shrunk more."""
LARGE_TABLE_EARLY_STOPPING_ROUNDS = 15


def fit_automl_model(backend: Backend, trainer: Trainer) -> FitResult:
    """Train with the settings that the user set, and choose the others from the data."""
    settings = backend.task.settings
    preset = EFFORT_PRESETS[settings.effort]
    effective_row_count = _count_effective_rows(backend, TRAINING_ROWS_PER_MINORITY_ROW)
    holdout_fraction = settings.validation_fraction or min(
        HOLDOUT_FRACTION, MAX_HOLDOUT_ROWS / effective_row_count
    )
    defaults = _compute_data_dependent_defaults(backend)
    if backend.supports_tuning and effective_row_count <= LARGE_TABLE_ROWS:
        holdouts = _make_tuning_holdouts(backend, holdout_fraction, preset)
        if holdouts:
            defaults = _prefer_multi_output_trees(defaults, backend)
            hyperparameters = defaults.with_user_settings(settings)
            return fit_ensemble(backend, holdouts, hyperparameters, preset, trainer)
    defaults = dataclasses.replace(
        defaults,
        max_leaves=min(255, effective_row_count // 2000 + 15),
        learning_rate=preset.large_table_learning_rate,
        early_stopping_rounds=LARGE_TABLE_EARLY_STOPPING_ROUNDS,
        random_thresholds=False,
    )
    # No trial can check whether multi-output trees suit the data, so they need many outputs.
    if backend.task.loss.n_outputs > preset.max_outputs_for_single_output_trees:
        defaults = _prefer_multi_output_trees(defaults, backend)
    hyperparameters = defaults.with_user_settings(settings)
    return fit_untuned_booster(backend, holdout_fraction, hyperparameters, trainer)


def _make_tuning_holdouts(backend: Backend, fraction: float, preset: EffortPreset) -> Holdouts:
    """Use the user's validation rows, or make enough holdouts for a stable validation loss."""
    if backend.n_validation_rows:
        return [backend]
    effective_row_count = _count_effective_rows(backend, VALIDATION_ROWS_PER_MINORITY_ROW)
    effective_sample_size = effective_row_count * backend.task.loss.n_outputs**0.5
    target_count = round(preset.target_holdout_rows / (fraction * effective_sample_size))
    max_count = min(int(1 / max(fraction, HOLDOUT_FRACTION)), MAX_TRIAL_ROWS // backend.n_rows)
    return backend.make_holdouts(fraction, max(1, min(target_count, max_count)))


def _count_effective_rows(backend: Backend, rows_per_minority_row: int) -> int:
    """Return the row count, capped for imbalanced classes, where most rows add no information."""
    if not backend.task.is_classification or backend.task.target.target_columns:
        return backend.n_rows
    metadata = backend.metadata
    class_weights = np.bincount(metadata.target.astype(np.int64), metadata.row_weights)
    minority_fraction = 1 - class_weights.max() / class_weights.sum()
    return math.ceil(backend.n_rows * min(1.0, rows_per_minority_row * minority_fraction or 1.0))


def _compute_data_dependent_defaults(backend: Backend) -> Hyperparameters:
    """Set the hyperparameters that follow from the dataset's shape and the target's units."""
    n_rows = backend.n_rows
    return dataclasses.replace(
        DEFAULT_HYPERPARAMETERS,
        l2_regularization=_choose_l2_regularization(backend),
        max_features=0.4,
        min_samples_leaf=20 if n_rows > LARGE_TABLE_ROWS else min(5, n_rows // 20 + 1),
        subsample=_choose_subsample(n_rows, backend.task.loss.n_outputs),
    )


def _choose_l2_regularization(backend: Backend) -> float:
    loss = backend.task.loss
    if loss.link == SOFTMAX:  # The hessian is divided among the classes.
        penalty = BASE_L2_REGULARIZATION / loss.n_outputs
    elif loss.n_outputs == 1:
        penalty = BASE_L2_REGULARIZATION
    else:
        penalty = min(
            MAX_MULTI_OUTPUT_L2_REGULARIZATION, BASE_L2_REGULARIZATION + backend.n_rows / 100
        )
    return penalty * loss.compute_hessian_scale(backend.training_metadata)


def _choose_subsample(n_rows: int, n_outputs: int) -> float:
    if n_rows < 200:
        return 1.0
    large_row_count = LARGE_TABLE_ROWS if n_outputs == 1 else 50_000 / n_outputs
    return 0.6 if n_rows < large_row_count else 0.35


def _prefer_multi_output_trees(defaults: Hyperparameters, backend: Backend) -> Hyperparameters:
    """Enable `shared_trees` if the task and the backend allow multi-output trees."""
    is_possible = (
        backend.task.loss.n_outputs > 1
        and backend.supports_multi_output_trees
        and not has_monotone_constraints(backend.task)
    )
    return defaults.with_shared_trees(True) if is_possible else defaults
