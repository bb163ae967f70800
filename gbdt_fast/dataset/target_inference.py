"""Infer the task and the classes from the training target and the settings."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.dataset.categories import UNSEEN
from gbdt_fast.dataset.target import (
    DEFAULT_THRESHOLD,
    MAX_CLASSES,
    Target,
    combine_targets,
    format_target_name,
    take_target_rows,
)
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError, WarningKind, emit_data_warnings
from gbdt_fast.io.cell_parsing import TEXT
from gbdt_fast.io.column_names import normalize_text
from gbdt_fast.io.column_values import (
    MAX_EXACT_INTEGER,
    ColumnValues,
    DictionaryArray,
    is_missing,
    to_canonical_string,
    to_dictionary_array,
)
from gbdt_fast.io.string_batch import StringBatch
from gbdt_fast.io.type_inference import INFER_IN_MEMORY_TARGET_TYPE, TypeInferenceStats
from gbdt_fast.objectives.losses import make_builtin_loss
from gbdt_fast.objectives.metadata import Metadata, MultiOutputTarget
from gbdt_fast.settings import CLASSIFICATION, RANKING, REGRESSION, SURVIVAL, Settings

_MAX_TYPICAL_CLASSES = 20
"""Up to this many distinct numbers may be class labels, whatever their values."""
_MAX_PLAUSIBLE_CLASSES = 100
"""Up to this many consecutive integers may be class labels. A target with more classes must
average at least two rows per class."""
_MIN_ROWS_PER_INTEGER_LABEL = 3
"""Integers that recur less often than this, on average, do not look like class labels."""


def infer_target(
    metadata: Metadata, metadata_columns: Mapping[str, Any], settings: Settings, is_file: bool
) -> Target:
    """Infer the task of `metadata.target`, and for classification its classes.

    If `is_file`, the target was parsed as floats, so integral labels are converted to integers.
    """
    if isinstance(metadata.target, MultiOutputTarget):
        return _infer_multi_output_target(metadata, metadata_columns, settings, is_file)
    name = metadata_columns["target"][0]
    task = _infer_task_from_arguments(metadata.target, metadata_columns, settings)
    task = task or _infer_task_from_values(format_target_name(name), metadata.target, settings)
    if task == CLASSIFICATION:
        return _infer_classification_target(name, metadata, settings, is_file)
    if setting_name := _find_classification_setting(settings):
        raise InputError(f"`{setting_name}` is for classification, but the task is {task}")
    return Target(task, name)


def implies_classification(settings: Settings) -> bool:
    """Return whether `settings` call for class labels, before the target has been read."""
    return _infer_task_from_arguments(np.empty(0), {}, settings) == CLASSIFICATION


def _find_classification_setting(settings: Settings) -> str | None:
    """Return the name of the first setting that is set and applies only to classification."""
    values = {
        "class_weight": settings.class_weight,
        "positive_class": settings.positive_class,
        "threshold": settings.threshold,
    }
    return next((name for name, value in values.items() if value is not None), None)


def _infer_task_from_arguments(
    values: ColumnValues, metadata_columns: Mapping[str, Any], settings: Settings
) -> str | None:
    """Return the task that the settings and the metadata columns imply, if any."""
    if settings.task:
        has_classes = settings.task != REGRESSION
    else:
        has_classes = not _is_probability_target(values, settings)
    if loss := make_builtin_loss(settings, 2 if has_classes else 0):
        if settings.task not in (None, loss.task):
            raise InputError(f"the loss {loss.name!r} is for {loss.task}, not {settings.task}")
        return loss.task
    if settings.task:
        return settings.task
    if "query" in metadata_columns:
        return RANKING
    if "event" in metadata_columns:
        return SURVIVAL
    if _find_classification_setting(settings):
        return CLASSIFICATION
    if "exposure" in metadata_columns or settings.quantile is not None or settings.intervals:
        return REGRESSION
    return None


def _is_probability_target(values: ColumnValues, settings: Settings) -> bool:
    """Return whether log loss is set and `values` are probabilities rather than class labels.

    They are if there are more than two distinct values, not all integers, and they either lie in
    [0, 1] or are too many to be labels.
    """
    if settings.loss != "log_loss":
        return False
    if isinstance(values, DictionaryArray) or values.dtype.kind != "f":
        return False
    distinct = np.unique(values)
    if len(distinct) <= 2 or not (distinct % 1).any():
        return False
    return len(distinct) > _MAX_TYPICAL_CLASSES or 0 <= distinct[0] <= distinct[-1] <= 1


def _infer_task_from_values(display_name: str, values: ColumnValues, settings: Settings) -> str:
    """Choose classification for strings, booleans and two distinct numbers, else regression."""
    if isinstance(values, DictionaryArray):
        return _infer_task_from_strings(display_name, values)
    if values.dtype.kind == "b":
        return CLASSIFICATION
    # Testing a prefix first avoids sorting a large continuous target.
    if callable(settings.loss) or len(np.unique(values[:1000])) > _MAX_PLAUSIBLE_CLASSES:
        return REGRESSION
    distinct = np.unique(values)
    if len(distinct) > 2 and _can_be_integer_labels(distinct, len(values)):
        emit_data_warnings(
            [
                f"the {display_name} has only {len(distinct)} distinct integer values, and the "
                "task defaults to regression; set `task` to 'classification' if they are class "
                "labels, or to 'regression' to silence this warning"
            ],
            WarningKind.TARGET,
        )
    return CLASSIFICATION if len(distinct) == 2 else REGRESSION


def _infer_task_from_strings(display_name: str, values: DictionaryArray) -> str:
    """Choose regression if `values`, such as "$1.50", would be a numeric feature."""
    stats = TypeInferenceStats(INFER_IN_MEMORY_TARGET_TYPE)
    stats.add_batch(values if values.has_categorical_dtype else StringBatch(values))
    if stats.select_format()[0].kind != TEXT:
        return REGRESSION
    if cause := stats.describe_mostly_numeric_text():
        message = f"the {display_name} {cause}; set `task` to silence this warning"
        emit_data_warnings([message], WarningKind.TARGET)
    return CLASSIFICATION


def _can_be_integer_labels(distinct: Array, n_rows: int) -> bool:
    """Return whether `distinct` are a few recurring integers, or consecutive ones from 0 or 1."""
    if distinct.dtype.kind not in "fiu" or (distinct % 1).any():
        return False
    if n_rows < _MIN_ROWS_PER_INTEGER_LABEL * len(distinct):
        return False
    is_consecutive = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    return len(distinct) <= (_MAX_PLAUSIBLE_CLASSES if is_consecutive else _MAX_TYPICAL_CLASSES)


def _infer_classification_target(
    name: str | None, metadata: Metadata, settings: Settings, is_file: bool
) -> Target:
    classes = _find_classes(format_target_name(name), metadata.target, is_file)
    target = Target(CLASSIFICATION, name, classes)
    class_indices = target.compute_class_indices(metadata)
    class_totals = np.bincount(class_indices, metadata.row_weights, len(classes))
    _warn_about_similar_classes(target)
    if len(classes) > 2 and (settings.positive_class is not None or settings.threshold is not None):
        raise InputError(
            f"`positive_class` and `threshold` need two classes, but there are {len(classes)}"
        )
    target = _apply_binary_settings(target, settings)
    class_weights = _compute_class_weights(target, class_totals, settings.class_weight)
    return dataclasses.replace(target, class_weights=class_weights)


def _apply_binary_settings(target: Target, settings: Settings) -> Target:
    """Return `target` with the `positive_class` and the `threshold` of `settings`."""
    positive_index = 1
    if settings.positive_class is not None:
        positive_index = target.resolve_class(settings.positive_class, "positive_class")
    threshold = settings.threshold or DEFAULT_THRESHOLD
    return dataclasses.replace(target, positive_index=positive_index, threshold=threshold)


def _find_classes(display_name: str, values: ColumnValues, is_file: bool) -> Array:
    """Return the sorted distinct labels in `values`, in their original type."""
    encoded = to_dictionary_array(values)
    is_present = np.bincount(encoded.codes, minlength=len(encoded.dictionary)) > 0
    n_classes = int(is_present.sum())
    n_rows = len(encoded.codes)
    if n_classes > MAX_CLASSES or (n_classes > _MAX_PLAUSIBLE_CLASSES and 2 * n_classes > n_rows):
        raise InputError(
            f"the {display_name} has {n_classes:,} distinct values in {n_rows:,} rows, too many "
            f"for classification (the limit is {MAX_CLASSES:,} classes, with two rows each); "
            "check whether it is an identifier, or a numeric column that contains text"
        )
    labels = list(itertools.compress(encoded.dictionary, is_present))
    if not all(isinstance(label, int | float) for label in labels):
        return _sort_string_labels(labels)
    classes = np.array(sorted(labels))
    is_parsed_integers = (
        is_file
        and classes.dtype.kind == "f"
        and (classes % 1 == 0).all()
        and abs(classes).max() <= MAX_EXACT_INTEGER
    )
    if is_parsed_integers:
        return classes.astype(np.int64)
    return classes if isinstance(values, DictionaryArray) else classes.astype(values.dtype)


def _sort_string_labels(labels: Sequence[Any]) -> Array:
    """Sort `labels` as strings. Whitespace is kept, unless two labels differ only in whitespace."""
    label_by_canonical: dict[str, str] = {}
    for label in labels:
        canonical = to_canonical_string(label)
        is_verbatim = isinstance(label, str) and canonical not in label_by_canonical
        label_by_canonical[canonical] = label if is_verbatim else canonical
    return np.array(sorted(label_by_canonical.values()), object)


def _warn_about_similar_classes(target: Target) -> None:
    """Warn once about labels that differ only in case, Unicode form or a final period.

    They are not merged, because labels such as "Aa" and "AA" can be different classes.
    """
    groups = collections.defaultdict(list)
    for label in map(to_canonical_string, target.classes):
        groups[normalize_text(label).removesuffix(".")].append(label)
    similar = next((labels for labels in groups.values() if len(labels) > 1), None)
    if similar:
        emit_data_warnings(
            [
                f"the {target.display_name} has both {similar[0]!r} and {similar[1]!r}, which are "
                "treated as different classes; if they are the same class, use one label for both"
            ],
            WarningKind.TARGET,
        )


def _compute_class_weights(target: Target, class_totals: Array, class_weight: Any) -> Array:
    """Resolve the `class_weight` setting, given the total row weight of each class."""
    if class_weight is None:
        return np.empty(0)
    if class_weight == "balanced":
        return np.asarray(class_totals.mean() / class_totals)
    # As in scikit-learn, an unknown label is an error only if some class has no weight.
    class_index = target.build_class_index()
    indices = {label: class_index.get_code(label) for label in class_weight}
    has_all_classes = len(set(indices.values()) - {UNSEEN}) == len(class_totals)
    weights = np.ones(len(class_totals))
    for label, weight in class_weight.items():
        if indices[label] != UNSEEN or not has_all_classes:
            weights[target.resolve_class(label, "class_weight")] = weight
    return weights


class _TargetColumn(NamedTuple):
    """One column of a multi-output target."""

    name: str | None
    display_name: str
    non_missing: Metadata
    """The rows in which this target is not missing."""


def _infer_multi_output_target(
    metadata: Metadata, metadata_columns: Mapping[str, Any], settings: Settings, is_file: bool
) -> Target:
    """Infer a target whose columns are either all binary or all regression targets."""
    columns = _split_target_columns(metadata)
    class_pairs = _find_class_pairs(columns, metadata.n_rows, is_file)
    implied_tasks = {
        _infer_task_from_arguments(column.non_missing.target, metadata_columns, settings)
        for column in columns
    }
    task = REGRESSION if REGRESSION in implied_tasks else implied_tasks.pop()
    task = task or (CLASSIFICATION if all(map(len, class_pairs)) else REGRESSION)
    if task == REGRESSION:
        regression_settings = dataclasses.replace(settings, task=REGRESSION)
        targets = [
            infer_target(
                column.non_missing, {"target": [column.name]}, regression_settings, is_file
            )
            for column in columns
        ]
    elif task == CLASSIFICATION:
        targets = [
            _create_binary_target(column, classes, settings)
            for column, classes in zip(columns, class_pairs, strict=True)
        ]
    else:
        raise InputError(f"{task} takes one target, not {len(columns)}")
    return combine_targets(targets)


def _split_target_columns(metadata: Metadata) -> list[_TargetColumn]:
    """Split the multi-output `metadata.target`. Each column must have a non-missing value."""
    target = metadata.target
    columns = []
    for index, (values, name) in enumerate(zip(target.columns, target.names, strict=True)):
        display_name = format_target_name(name) if name else f"target {index}"
        rows = np.flatnonzero(~is_missing(values))
        if not len(rows):
            raise InputError(f"the {display_name} is missing in every row")
        columns.append(_TargetColumn(name, display_name, take_target_rows(values, metadata, rows)))
    return columns


def _create_binary_target(column: _TargetColumn, classes: Array, settings: Settings) -> Target:
    if not len(classes):
        raise InputError(
            "each target of a multi-output classification must have two classes, but the "
            f"{column.display_name} does not"
        )
    return _apply_binary_settings(Target(CLASSIFICATION, column.name, classes), settings)


def _find_class_pairs(columns: Sequence[_TargetColumn], n_rows: int, is_file: bool) -> list[Array]:
    """Return the two classes of each of `columns`, or an empty array if it is not binary.

    A column with a single label, such as "no", takes its classes from a column that has that label.
    """
    class_pairs = [_find_binary_classes(column.non_missing.target, is_file) for column in columns]
    for index, column in enumerate(columns):
        values = column.non_missing.target
        labels = {to_canonical_string(value) for value in _sample_distinct_values(values)}
        if len(labels) != 1:
            continue
        supersets = (pair for pair in class_pairs if labels < set(map(to_canonical_string, pair)))
        class_pairs[index] = next(supersets, class_pairs[index])
        if column.non_missing.n_rows < n_rows:
            _validate_single_label(column, labels.pop(), class_pairs[index])
    return class_pairs


def _validate_single_label(column: _TargetColumn, label: str, classes: Array) -> None:
    """Reject a column with only a positive `label` and missing values, which probably mean "no"."""
    if len(classes):
        is_positive_label = label != to_canonical_string(classes[0])
    else:
        is_positive_label = isinstance(column.non_missing.target, DictionaryArray)
    if is_positive_label:
        raise InputError(
            f"the {column.display_name} has only {label!r} and missing values, which are treated "
            "as unknown; if they mean the negative class, fill them with its label"
        )


def _find_binary_classes(values: ColumnValues, is_file: bool) -> Array:
    """Return the two classes of `values`, or an empty array if it is not binary.

    A column of zeros and ones is binary even if one of the two is absent.
    """
    if (
        not isinstance(values, DictionaryArray)
        and values.dtype.kind in "biuf"
        and np.isin(values, (0, 1)).all()
    ):
        return np.array([0, 1], np.int64 if is_file and values.dtype.kind == "f" else values.dtype)
    if len(_sample_distinct_values(values)) != 2:
        return np.empty(0)
    return _find_classes(format_target_name(None), values, is_file)


def _sample_distinct_values(values: ColumnValues) -> list[Any]:
    """Return all distinct `values` if there are one or two, and otherwise at least three."""
    if isinstance(values, DictionaryArray):
        return list(itertools.compress(values.dictionary, values.count_values()))
    distinct = np.unique(values[:100])
    if len(distinct) <= 2:
        distinct = np.unique(values)
    return distinct[:3].tolist()
