"""The interface of features that are computed from input columns, and two implementations."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from gbdt_fast.dataset.column import DATE, Column
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import Matrix

type BatchTransform = Callable[[Matrix | Mapping[int, Array], int], Array]
"""Maps the input columns and a thread count to an array of shape (features, rows)."""

_SECONDS_PER_DAY = 86_400.0
_SENTINEL_KIND = "mark"
"""The kind and the label of `SentinelIndicator`, as they appear in model files and outputs."""


@dataclasses.dataclass(frozen=True, eq=False)
class KnownIds:
    """The values that an integer ID column had in training."""

    sorted_ids: Array
    unseen_fraction: float
    """The expected fraction of new rows with another ID."""

    @functools.cached_property
    def id_set(self) -> frozenset[float]:
        """`sorted_ids` as a set, which is faster for a single row."""
        return frozenset(self.sorted_ids.tolist())

    def select_unseen(self, values: Array) -> Array:
        """Return the non-missing `values` that are not among `sorted_ids`."""
        if len(values) == 1 and values.item() in self.id_set:
            return values[:0]
        closest_ids = self.sorted_ids.take(self.sorted_ids.searchsorted(values), mode="clip")
        return np.asarray(values[(closest_ids != values) & (values == values)])


@dataclasses.dataclass(frozen=True, eq=False)
class DerivedFeature(abc.ABC):
    """A feature that is computed from the columns with the indices `sources`.

    Model files store exactly these fields. In the methods, `columns` and `values` hold the schema
    entries and the encoded values of the source columns, in the order of `sources`.
    """

    LABELS: ClassVar[dict[str, str]]
    """The display label of each `kind` that the class implements."""
    USES_TOKENS: ClassVar[bool] = False
    """Whether `values` holds each column's `TokenizedColumn` instead of its encoded values."""

    kind: str
    sources: tuple[int, ...]
    output_index: int = 0
    """The model output for which the feature was fitted."""
    keys: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    """Fitted integer parameters, such as the keys of a lookup table. Each kind defines them."""
    table: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.float32))
    """Fitted float parameters, such as the values of a lookup table. Each kind defines them."""

    @property
    def label(self) -> str:
        """The text that follows the source column names in the feature's name."""
        return self.LABELS[self.kind]

    @property
    def source_fractions(self) -> Array:
        """The fraction of the feature's gain and SHAP values that is attributed to each source."""
        return np.full(len(self.sources), 1 / len(self.sources))

    def list_known_ids(self) -> KnownIds | None:
        """Return the training values of the source, if the feature treats it as an integer ID."""
        return None

    @abc.abstractmethod
    def compute_values(self, columns: Sequence[Column], values: Sequence[Array]) -> Array:
        """Return the feature's value for each row."""

    @classmethod
    def create_batch_transform(
        cls,
        features: Sequence[DerivedFeature],  # noqa: ARG003
    ) -> BatchTransform | None:
        """Return a function that computes `features` in one pass, if this class has one."""
        return None

    @abc.abstractmethod
    def is_compatible(self, columns: Sequence[Column]) -> bool:
        """Return whether the fields are valid for `columns`. Loading a model file checks this."""

    @abc.abstractmethod
    def to_onnx(self, columns: Sequence[Column], values: Sequence[Any]) -> Any:
        """Add the feature to an ONNX graph. In `values`, a category is its code, or -1."""

    @abc.abstractmethod
    def describe_export_error(self, columns: Sequence[Column]) -> str:
        """Name the feature for an unsupported-export error, and say how to train without it."""


class DatePart(DerivedFeature):
    """The month or day (from 1), the weekday (Monday is 0) or the fractional hour of a date."""

    LABELS: ClassVar = {part: part for part in ("month", "day", "weekday", "hour")}

    @classmethod
    def from_columns(cls, columns: Sequence[Column]) -> tuple[Self, ...]:
        """Return a feature for each part of each date column among `columns`."""
        date_indices = [index for index, column in enumerate(columns) if column.kind == DATE]
        return tuple(cls(kind, (index,)) for index in date_indices for kind in cls.LABELS)

    def compute_values(self, columns: Sequence[Column], values: Sequence[Array]) -> Array:
        seconds = values[0]
        days = np.floor(seconds / _SECONDS_PER_DAY)
        if self.kind == "hour":
            return np.asarray((seconds - days * _SECONDS_PER_DAY) / 3600)
        dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
        if self.kind == "weekday":
            result = (dates.astype(np.int64) + 3) % 7  # 1970-01-01 was a Thursday.
        elif self.kind == "month":
            result = dates.astype("datetime64[M]").astype(np.int64) % 12 + 1
        else:
            result = (dates - dates.astype("datetime64[M]")).astype(np.int64) + 1
        return np.where(np.isnan(seconds), np.nan, result).astype(np.float32)

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        return [column.kind for column in columns] == [DATE]

    def to_onnx(self, columns: Sequence[Column], values: Sequence[Any]) -> Any:
        seconds = values[0]
        if self.kind == "hour":
            return seconds % _SECONDS_PER_DAY / 3600.0
        if self.kind == "weekday":
            return (seconds // _SECONDS_PER_DAY + 3.0) % 7.0
        # Count from 1 March of a year divisible by 400, so that a leap day is the last of its year.
        day = (seconds // _SECONDS_PER_DAY + 719_468.0) % 146_097.0
        year = (day - day // 1460.0 + day // 36_524.0 - day // 146_096.0) // 365.0
        day -= year * 365.0 + year // 4.0 - year // 100.0
        month = (day * 5.0 + 2.0) // 153.0
        if self.kind == "month":
            return (month + 2.0) % 12.0 + 1.0
        return day - (month * 153.0 + 2.0) // 5.0 + 1.0

    def describe_export_error(self, columns: Sequence[Column]) -> str:
        return (
            f"the date parts of {columns[0].name!r}: convert the column to numbers, or list it in "
            "`drop`"
        )


class SentinelIndicator(DerivedFeature):
    """The 1-based index of a cell's value among its column's sentinels, or 0 for any other cell.

    A sentinel is a string such as "<0.5" in a number or date column. It is encoded as NaN, so
    `compute_values` returns zeros, which `Encoder` overwrites in a batch that has sentinels.
    If training had rare sentinels, `keys` is `[1]`, and any unparsed cell that is not stored gets
    the index after the last.
    """

    LABELS: ClassVar = {_SENTINEL_KIND: _SENTINEL_KIND}

    @classmethod
    def from_column_index(cls, index: int, has_pooled_code: bool = False) -> Self:
        """Return the indicator for the column with `index`."""
        return cls(_SENTINEL_KIND, (index,), keys=np.ones(int(has_pooled_code), np.int64))

    def get_unseen_code(self, column: Column) -> int:
        """Return the value for an unparsed cell that is not among the sentinels of `column`."""
        return len(column.parse_format.sentinels) + 1 if len(self.keys) else 0

    def compute_values(self, columns: Sequence[Column], values: Sequence[Array]) -> Array:
        return np.zeros(len(values[0]), np.float32)

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        return len(columns) == 1 and bool(columns[0].parse_format.sentinels or len(self.keys))

    def to_onnx(self, columns: Sequence[Column], values: Sequence[Any]) -> Any:
        keys = ["", *columns[0].parse_format.sentinels]
        strings = values[0].graph.add_string_input(f"{columns[0].name} ({self.label})")
        return strings.apply_operator(
            "LabelEncoder",
            keys_strings=keys,
            values_tensor=np.arange(len(keys), dtype=np.float64),
            default_tensor=np.array([self.get_unseen_code(columns[0])], np.float64),
        )

    def describe_export_error(self, columns: Sequence[Column]) -> str:
        return (
            f"the sentinel values of {columns[0].name!r}: replace them with missing values, or "
            "list the column in `categorical_features`"
        )
