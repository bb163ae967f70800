"""Validation in continued training: only rows that `init_model` was not trained on are tested."""

import dataclasses

import numpy as np

from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.data_splits import Split, make_holdout_splits
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.row_filter import SEEN_ROWS_KEY
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.metadata import Metadata

UNKNOWN_ROWS_WARNING = (
    "the validation score is optimistic if `init_model` was trained on these rows, which cannot be "
    "determined for this model or on a cluster; pass new rows as `valid`"
)
NO_NEW_ROWS_WARNING = (
    "`init_model` was trained on nearly all these rows, so no validation score is reported; pass "
    "new rows as `valid`"
)

_MIN_NEW_ROWS = 20
_MIN_RECALIBRATION_ROWS = 300
"""With fewer new rows, the interval calibration of `init_model` is more reliable than a new one."""
_MIN_HOLDOUTS_IN_NEW_ROWS = 3
"""A holdout grows to make up for the seen rows, but at most to this part of the new rows."""


def has_too_few_new_rows(metadata: Metadata) -> bool:
    """Return whether `init_model` was trained on so many of the rows that none can be tested."""
    is_seen = metadata.auxiliary_columns.get(SEEN_ROWS_KEY)
    if is_seen is None or not is_seen.any():
        return False
    return len(_find_new_rows(metadata)) < _MIN_NEW_ROWS


def qualify_holdout_score(fit: FitResult, backend: Backend) -> FitResult:
    """Remove a holdout score that `init_model` leaks into, and warn if that is unknown."""
    if (
        not (backend.task.settings.init_model and fit.validation_scores)
        or backend.n_validation_rows
    ):
        return fit
    if SEEN_ROWS_KEY not in backend.dataset.metadata.auxiliary_columns:
        return dataclasses.replace(fit, warnings=(*fit.warnings, UNKNOWN_ROWS_WARNING))
    if not has_too_few_new_rows(backend.dataset.metadata):
        return fit
    warnings = (*fit.warnings, NO_NEW_ROWS_WARNING)
    return dataclasses.replace(fit, validation_scores=None, history={}, warnings=warnings)


def keeps_calibration(dataset: Dataset, task: Task) -> bool:
    """Return whether the intervals of `init_model` are kept, instead of calibrating new ones."""
    init_model = task.settings.init_model
    if not (task.settings.intervals and init_model and init_model.calibration):
        return False
    if SEEN_ROWS_KEY not in dataset.metadata.auxiliary_columns:
        return True
    return len(_find_new_rows(dataset.metadata)) < _MIN_RECALIBRATION_ROWS


def make_new_row_holdouts(
    metadata: Metadata, task: Task, fraction: float, max_count: int = 1
) -> list[Split]:
    """Return the splits of `make_holdout_splits`, with only new rows in the test sets.

    Without enough new rows, any row may be held out. That understates the gain from new rounds, so
    it can still decide when to stop, but its score must not be reported.
    """
    is_seen = metadata.auxiliary_columns.get(SEEN_ROWS_KEY)
    if is_seen is None or not is_seen.any() or has_too_few_new_rows(metadata):
        return make_holdout_splits(metadata, task, fraction, max_count)
    new_rows = _find_new_rows(metadata)
    max_fraction = max(fraction, 1 / max(max_count, _MIN_HOLDOUTS_IN_NEW_ROWS))
    fraction = min(fraction * metadata.n_rows / len(new_rows), max_fraction)
    return [
        _add_seen_rows(Split(new_rows[split.train], new_rows[split.test]), metadata)
        for split in make_holdout_splits(metadata.take(new_rows), task, fraction, max_count)
        if len(split.train)
    ]


def restrict_folds_to_new_rows(splits: list[Split], metadata: Metadata) -> list[Split]:
    """Remove from the test sets the rows that `init_model` was trained on."""
    if SEEN_ROWS_KEY not in metadata.auxiliary_columns:
        return splits
    new_rows = _find_new_rows(metadata)
    splits = [Split(split.train, np.intersect1d(split.test, new_rows)) for split in splits]
    if not all(len(split.test) for split in splits):
        raise InputError(
            "`init_model` was trained on every test row of a fold, so it cannot be cross-validated "
            "on these rows; pass new rows"
        )
    return splits


def _find_new_rows(metadata: Metadata) -> Array:
    """Return the indices of the unseen rows, except those in groups of mostly seen rows."""
    is_seen = metadata.auxiliary_columns[SEEN_ROWS_KEY]
    if (group_ids := metadata.group_ids) is not None:
        is_seen_group = 2 * np.bincount(group_ids, is_seen) > np.bincount(group_ids)
        is_seen = is_seen | is_seen_group[group_ids]
    return np.flatnonzero(~is_seen)


def _add_seen_rows(split: Split, metadata: Metadata) -> Split:
    """Also train on the other rows, unless they share a test group or are later than the split."""
    is_train = np.ones(metadata.n_rows, bool)
    is_train[split.test] = False
    if (group_ids := metadata.group_ids) is not None:
        is_train &= ~np.isin(group_ids, group_ids[split.test])
    if (times := metadata.auxiliary_columns.get("time")) is not None:
        is_train &= times <= times[split.train].max()
    return Split(np.flatnonzero(is_train), split.test)
