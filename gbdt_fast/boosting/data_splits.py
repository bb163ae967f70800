"""Holdout and cross-validation splits that respect time, groups, classes and duplicate rows."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.boosting.time_windows import assign_time_windows, get_times_and_length
from gbdt_fast.dataset.column import DATE
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import Task, validate_events
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.objectives.metadata import Metadata

_DRIFT_PERIOD_COUNT = 6
"""The number of periods that a date column is divided into, to test the target for drift."""
_MIN_DRIFT_VARIANCE_FRACTION = 0.02
"""The fraction of the target's variance that the periods must explain, beyond chance."""


class Split(NamedTuple):
    """The indices of the training rows and of the test rows."""

    train: Array
    test: Array


def describe_split_strategy(metadata: Metadata, task: Task) -> str:
    """Describe, for display, how the test rows of a holdout are selected."""
    columns = metadata.auxiliary_columns
    group_noun = None
    if "groups" in columns:
        group_noun = "groups"
    elif "query" in columns:
        group_noun = "queries"
    if "time" in columns:
        selection = f"the {group_noun} that start latest" if group_noun else "latest in time"
        return selection + _describe_gap(task)
    if group_noun:
        return f"random, whole {group_noun}"
    return describe_random_split(
        is_stratified=_get_stratification_labels(metadata, task) is not None,
        has_duplicates="duplicates" in columns,
    )


def describe_random_split(*, is_stratified: bool, has_duplicates: bool) -> str:
    """Describe, for display, a split without groups or times."""
    phrases = ["random"]
    if is_stratified:
        phrases.append("stratified")
    if has_duplicates:
        phrases.append("duplicates grouped")
    return ", ".join(phrases)


def _describe_gap(task: Task) -> str:
    return f", after a gap of {task.settings.gap}" if task.settings.gap else ""


def describe_temporal_caveat(schema: Schema, has_time: bool) -> str:
    """Return the caveat for a score of data with dates but no `time`, or an empty string."""
    date_columns = [
        column.name for column in schema.columns if column.kind == DATE and not column.unused_reason
    ]
    if has_time or not date_columns:
        return ""
    return (
        f"{date_columns[0]!r} holds dates but `time` is not set, so this score does not measure "
        "the future"
    )


def has_temporal_target_drift(dataset: Dataset) -> bool:
    """Return whether the target's mean clearly differs between the periods of a date column."""
    target = dataset.metadata.target
    if not dataset.n_rows or target.ndim != 1:
        return False
    columns = dataset.schema.columns
    for index, feature in enumerate(dataset.bin_mapper.features):
        if feature < len(columns) and columns[feature].kind == DATE:
            bins = dataset.bins.dense[index, : dataset.n_rows].astype(np.int64)
            periods = bins * _DRIFT_PERIOD_COUNT // dataset.bin_mapper.n_bins[index]
            if _has_period_effect(target, periods):
                return True
    return False


def _has_period_effect(target: Array, periods: Array) -> bool:
    period_sums = np.bincount(periods, target - target.mean())
    explained_squares = (period_sums**2 / np.maximum(np.bincount(periods), 1)).sum()
    # By chance, each period adds about one variance to the explained sum of squares.
    min_variances = _MIN_DRIFT_VARIANCE_FRACTION * len(target) + 4 * _DRIFT_PERIOD_COUNT
    return bool(explained_squares > min_variances * target.var())


def compute_split_positions(metadata: Metadata, task: Task) -> Array:
    """Assign each row a position in [0, 1), such that any interval is a valid test set.

    The rows of one group, query, time or set of duplicates have the same position. With `time`,
    positions increase with time. Without groups or times they are stratified.
    """
    rng = create_rng(task.settings.random_state, "split")
    columns = metadata.auxiliary_columns
    if "duplicates" in columns:
        _, first_rows, group_indices = np.unique(
            columns["duplicates"], return_index=True, return_inverse=True
        )
        strata = _compute_strata(metadata, task)[first_rows]
        return _draw_stratified_positions(strata, rng)[group_indices]
    group_ids = metadata.group_ids
    times = columns.get("time")
    if times is not None:
        ranks = times if group_ids is None else _compute_group_start_times(group_ids, times)
    elif group_ids is not None:
        ranks = rng.permutation(group_ids.max() + 1)[group_ids]
    else:
        return _draw_stratified_positions(_compute_strata(metadata, task), rng)
    row_counts = np.bincount(ranks)
    return np.asarray(((row_counts.cumsum() - row_counts / 2) / metadata.n_rows)[ranks])


def _compute_group_start_times(group_ids: Array, times: Array) -> Array:
    """Return the earliest time of each row's group."""
    start_by_group = np.full(group_ids.max() + 1, times.max())
    np.minimum.at(start_by_group, group_ids, times)
    start_times = start_by_group[group_ids]
    if start_times.min() == start_times.max() < times.max():
        raise InputError(
            "every group starts at the same time, so no split can both keep groups whole and "
            "follow time order; omit `groups` or `time`"
        )
    return start_times


def _compute_strata(metadata: Metadata, task: Task) -> Array:
    """Return each row's class or event indicator if splits are stratified, and otherwise zeros."""
    labels = _get_stratification_labels(metadata, task)
    if labels is None or {"groups", "query", "time"} & set(metadata.auxiliary_columns):
        return np.zeros(metadata.n_rows, np.int16)
    return np.asarray(labels, np.int16)


def _has_class_target(task: Task) -> bool:
    """Return whether the target is a single column of classes."""
    return task.is_classification and not task.target.target_columns


def _get_stratification_labels(metadata: Metadata, task: Task) -> Array | None:
    return metadata.target if _has_class_target(task) else metadata.auxiliary_columns.get("event")


def _draw_stratified_positions(strata: Array, rng: np.random.Generator) -> Array:
    """Space the rows of each stratum evenly over [0, 1), in random order."""
    positions = np.empty(len(strata))
    shuffled_rows = rng.permutation(len(strata))
    sorted_rows = shuffled_rows[np.argsort(strata[shuffled_rows], kind="stable")]
    rows_by_stratum = [
        rows for rows in np.split(sorted_rows, np.bincount(strata).cumsum()) if len(rows)
    ]
    # Visit the strata in order of first occurrence, so that renaming classes keeps the split.
    for rows in sorted(rows_by_stratum, key=np.min):
        positions[rows] = (np.arange(len(rows)) + rng.random()) / len(rows)
    return positions


def make_holdout_splits(
    metadata: Metadata, task: Task, fraction: float, max_count: int = 1
) -> list[Split]:
    """Return up to `max_count` splits, with disjoint test sets of about `fraction` of the rows.

    With `time` there is at most one split, whose length is `horizon` if that is set. With too few
    rows there is none.
    """
    if task.settings.horizon:
        return [_apply_gap(_split_by_fold_count(metadata, task, 1)[0], metadata, task)]
    positions = compute_split_positions(metadata, task)
    strata = _compute_strata(metadata, task)
    has_time = "time" in metadata.auxiliary_columns
    is_eligible = ~_find_dominant_duplicates(metadata, fraction)
    splits = []
    for index in range(1 if has_time else max_count):
        start = min(1 - fraction * (index + 1), positions.max())
        stop = 1 - fraction * index
        is_test = (start <= positions) & (positions < stop) & is_eligible
        # A stratum that would have no training row is not held out.
        is_test &= np.bincount(strata[~is_test], minlength=strata.max() + 1)[strata] > 0
        if is_test.any():
            splits.append(Split(np.flatnonzero(~is_test), np.flatnonzero(is_test)))
    if splits and has_time and "event" in metadata.auxiliary_columns:
        validate_events(metadata.take(splits[0].test), " in the holdout of the latest times")
    return [_apply_gap(split, metadata, task) for split in splits]


def _find_dominant_duplicates(metadata: Metadata, fraction: float) -> Array:
    """Return a mask of the duplicates that alone would decide the score of a holdout.

    They outnumber all other duplicates, and half of a holdout of `fraction` of the rows.
    """
    group_ids = metadata.auxiliary_columns.get("duplicates")
    if group_ids is None:
        return np.zeros(metadata.n_rows, bool)
    sizes = np.bincount(group_ids)
    is_dominant = 2 * sizes > max(fraction * metadata.n_rows, int(sizes[sizes > 1].sum()), 2)
    return np.asarray(is_dominant[group_ids])


def _apply_gap(split: Split, metadata: Metadata, task: Task) -> Split:
    """Keep only the training rows that precede the first test row by more than `gap`."""
    gap = task.settings.gap
    if not gap or len(split.train) == 0:
        return split
    times, gap_length = get_times_and_length(metadata, gap)
    train_rows = split.train[times[split.train] < float(times[split.test].min()) - gap_length]
    if len(train_rows) == 0:
        raise InputError(f"`gap`={gap!r} leaves no earlier rows to train on in at least one split")
    return Split(train_rows, split.test)


def make_fold_splits(metadata: Metadata, task: Task, folds: Any) -> tuple[list[Split], str]:
    """Return the cross-validation splits, and their description for display.

    A `folds` metadata column takes precedence. Otherwise `folds` is a count or a scikit-learn
    splitter.
    """
    columns = metadata.auxiliary_columns
    for name, span in (("gap", task.settings.gap), ("horizon", task.settings.horizon)):
        if span and ("folds" in columns or hasattr(folds, "split")):
            raise InputError(
                f"`{name}` requires an integer `folds`; a fold column or splitter is used as given"
            )
    if "folds" in columns:
        splits = _split_by_fold_index(columns["folds"], is_forward=False)
        strategy = "as given"
    elif isinstance(folds, numbers.Integral):
        splits = _split_by_fold_count(metadata, task, int(folds))
        strategy = _describe_fold_strategy(metadata, task)
    else:
        splits = _split_with_splitter(metadata, task, folds)
        strategy = type(folds).__name__
    if not splits or not all(len(split.train) and len(split.test) for split in splits):
        raise InputError(
            f"cannot split {format_count(metadata.n_rows, 'row')} into `folds`: there are too few "
            "rows, groups or distinct times"
        )
    splits = [_apply_gap(split, metadata, task) for split in splits]
    return splits, f"{format_count(len(splits), 'fold')} ({strategy})"


def _describe_fold_strategy(metadata: Metadata, task: Task) -> str:
    if "time" in metadata.auxiliary_columns and metadata.group_ids is None:
        return "forward in time" + _describe_gap(task)
    return describe_split_strategy(metadata, task)


def _split_by_fold_count(metadata: Metadata, task: Task, n_folds: int) -> list[Split]:
    """Make `n_folds` splits. With `time`, one extra block of the earliest rows is never tested."""
    is_forward = "time" in metadata.auxiliary_columns
    min_folds = 1 if is_forward else 2
    if n_folds < min_folds:
        raise InputError(f"`folds` must be at least {min_folds}; got {n_folds}")
    if horizon := task.settings.horizon:
        windows = assign_time_windows(metadata, horizon, n_folds)
        return _split_by_fold_index(windows, is_forward=True)
    n_blocks = n_folds + 1 if is_forward else n_folds
    fold_indices = (compute_split_positions(metadata, task) * n_blocks).astype(np.int64)
    return _split_by_fold_index(fold_indices, is_forward=is_forward)


def _split_with_splitter(metadata: Metadata, task: Task, splitter: Any) -> list[Split]:
    """Call a scikit-learn splitter on the usable rows, sorted by `time` if it is set."""
    if not hasattr(splitter, "split"):
        raise InputError(f"`folds` must be a count, a column or a splitter; got {splitter!r}")
    n_rows = metadata.n_rows
    columns = metadata.auxiliary_columns
    order = np.argsort(columns["time"], kind="stable") if "time" in columns else np.arange(n_rows)
    labels = metadata.target
    if _has_class_target(task):
        labels = task.target.to_class_indices(labels)
    groups = columns.get("groups", columns.get("query"))
    sorted_groups = None if groups is None else groups[order]
    index_pairs = list(splitter.split(np.empty((n_rows, 0)), labels[order], sorted_groups))
    if any(np.max(rows, initial=0) >= n_rows for pair in index_pairs for rows in pair):
        raise InputError(
            f"the splitter in `folds` returned indices beyond the {n_rows:,} usable rows; if it "
            "counts skipped rows, pass `folds` as an array"
        )
    return [Split(np.sort(order[train]), np.sort(order[test])) for train, test in index_pairs]


def _split_by_fold_index(fold_indices: Array, *, is_forward: bool) -> list[Split]:
    """Test each fold once. With `is_forward`, train on earlier folds only, and skip the first."""
    folds = np.unique(fold_indices)
    if is_forward:
        return [
            Split(np.flatnonzero(fold_indices < fold), np.flatnonzero(fold_indices == fold))
            for fold in folds[1:]
        ]
    return [
        Split(np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in folds
    ]
