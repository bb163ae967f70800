"""The definition of a model's target: its task, its classes, and how its values are encoded."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.categories import UNSEEN, CategoryIndex
from gbdt_fast.dataset.metadata_encoding import validate_rows
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count, format_list, format_suggestion
from gbdt_fast.io.column_values import (
    ColumnValues,
    DictionaryArray,
    is_missing,
    to_canonical_string,
    to_dictionary_array,
    to_floats,
)
from gbdt_fast.io.table import parse_numeric_column
from gbdt_fast.objectives.metadata import Metadata, MultiOutputTarget
from gbdt_fast.objectives.metrics import compute_log_odds
from gbdt_fast.settings import CLASSIFICATION, SURVIVAL

MAX_CLASSES = 1000
DEFAULT_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """What a model predicts: a quantity, a relevance, a survival time, a class, or several."""

    task: str
    name: str | None = None
    classes: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    """The sorted class labels, or shape (targets, 2) for a multi-output classification. It is empty
    for other tasks."""
    positive_index: int = 1
    """In binary classification, the index of the class whose log-odds are the raw score."""
    threshold: float = DEFAULT_THRESHOLD
    """The probability above which the positive class is predicted."""
    class_weights: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    """The weight of each class, or empty if `class_weight` is not set."""
    target_columns: tuple[Target, ...] = ()
    """The individual targets of a multi-output model, or empty for a single target."""
    scales: Array = dataclasses.field(default_factory=lambda: np.ones(1))
    """See `Loss.estimate_scales`."""
    survival_baseline: Array = dataclasses.field(default_factory=lambda: np.empty((2, 0)))
    """See `SurvivalLoss.estimate_baseline_hazard`."""

    @property
    def target_names(self) -> list[str]:
        """The name of each of `target_columns`, or its index if it has no name."""
        return [target.name or str(index) for index, target in enumerate(self.target_columns)]

    @property
    def display_name(self) -> str:
        """The name of the target in messages."""
        return format_target_name(self.name)

    @property
    def positive_class(self) -> Any:
        """The label of the positive class in binary classification, and otherwise None."""
        return self.classes.tolist()[self.positive_index] if self.classes.shape == (2,) else None

    @property
    def raw_threshold(self) -> float:
        """`threshold` as log-odds."""
        return compute_log_odds(self.threshold)

    def encode(self, metadata: Metadata) -> Array:
        """Convert `metadata.target` to the float64 values that the losses take.

        A binary target becomes 1 for the positive class and 0 otherwise, and a multiclass target
        becomes class indices. A multi-output target has shape (rows, targets), with NaN for missing
        values.
        """
        columns = self._align_columns(metadata.target)
        n_targets = len(self.target_columns) or 1
        if len(columns) != n_targets:
            raise InputError(
                f"the model has {format_count(n_targets, 'target')}, not {len(columns)}"
            )
        if self.target_columns:
            return self._encode_multi_output(columns, metadata)
        if self.task != CLASSIFICATION:
            return self._encode_numbers(metadata.target, metadata.source_rows)
        indices = self.compute_class_indices(metadata)
        return np.array(
            indices == self.positive_index if len(self.classes) <= 2 else indices, float
        )

    def to_class_indices(self, encoded: Array) -> Array:
        """Convert the result of `encode` to indices into `classes`."""
        codes = encoded.astype(np.int64)
        return 1 - codes if len(self.classes) == 2 and not self.positive_index else codes

    def compute_class_indices(self, metadata: Metadata) -> Array:
        """Return the index in `classes` of each label in `metadata.target`, which must be known."""
        labels = to_dictionary_array(metadata.target)
        indices = labels.decode(self.build_class_index().build_code_table(labels), UNSEEN)
        is_unseen = indices == UNSEEN
        if is_unseen.any():
            label = labels.dictionary[labels.codes[is_unseen.argmax()]]
            message = f"{self.display_name} has a class unseen in training, {label!r},"
            validate_rows(is_unseen, message, metadata.source_rows)
        return indices

    def build_class_index(self) -> CategoryIndex:
        """Return a lookup table from labels to indices into `classes`."""
        return CategoryIndex([to_canonical_string(label) for label in self.classes])

    def resolve_class(self, label: Any, setting_name: str) -> int:
        """Return the index of the class `label`, which was given in the setting `setting_name`."""
        index = self.build_class_index().get_code(label)
        if index == UNSEEN:
            names = [to_canonical_string(known_label) for known_label in self.classes]
            hint = format_suggestion(str(label), names) or f"; the classes are {format_list(names)}"
            raise InputError(
                f"`{setting_name}`: the {self.display_name} has no class {label!r}{hint}"
            )
        return index

    def _align_columns(self, values: Any) -> list[ColumnValues]:
        """Return the columns of `values`: by name if they have the model's, else as given."""
        if not isinstance(values, MultiOutputTarget):
            return [values]
        expected = [target.name for target in self.target_columns]
        if (
            all(expected)
            and set(expected) == set(values.names)
            and len(expected) == len(values.names)
        ):
            return [values.columns[values.names.index(name)] for name in expected]
        for index, name in enumerate(values.names):
            if name and name in expected and expected.index(name) != index:
                raise InputError(
                    f"the model's targets are {format_list(expected)}, "
                    f"not {format_list(values.names)}"
                )
        return values.columns

    def _encode_multi_output(self, columns: Sequence[ColumnValues], metadata: Metadata) -> Array:
        encoded = np.full((metadata.n_rows, len(columns)), np.nan)
        for index, (target, column) in enumerate(zip(self.target_columns, columns, strict=True)):
            rows = np.flatnonzero(~is_missing(column))
            encoded[rows, index] = target.encode(take_target_rows(column, metadata, rows))
        return encoded

    def _encode_numbers(self, values: ColumnValues, source_rows: Array | None) -> Array:
        name = self.display_name
        if isinstance(values, DictionaryArray):
            values = parse_numeric_column(name, values, source_rows)
        elif self.task == SURVIVAL and values.dtype.kind == "m":
            raise InputError(
                f"the {name} holds time spans (timedelta); convert them to numbers in a unit such "
                "as days"
            )
        if values.dtype.kind == "M":
            raise InputError(f"the {name} holds dates; convert them to numbers")
        validate_rows(~np.isfinite(values), f"{name} is not a finite number", source_rows)
        return np.array(to_floats(values), np.float64)


def format_target_name(name: str | None) -> str:
    """Return how messages refer to the target column `name`."""
    return f"target {name!r}" if name else "target"


def combine_targets(targets: Sequence[Target]) -> Target:
    """Combine single-output `targets` of the same task into one multi-output target."""
    first = targets[0]
    dtypes = {target.classes.dtype for target in targets}
    dtype = dtypes.pop() if len(dtypes) == 1 else object
    stacked_classes = np.array([target.classes for target in targets], dtype)
    classes = stacked_classes if first.task == CLASSIFICATION else first.classes
    return Target(
        first.task, None, classes, threshold=first.threshold, target_columns=tuple(targets)
    )


def take_target_rows(column: ColumnValues, metadata: Metadata, rows: Array) -> Metadata:
    """Return single-output metadata for `rows` of `column`, one of the targets in `metadata`."""
    source_rows = rows if metadata.source_rows is None else metadata.source_rows[rows]
    return Metadata(len(rows), column.take(rows), source_rows=source_rows)
