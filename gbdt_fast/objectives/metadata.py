"""Per-row data other than the features: the target, weights, offsets, groups and times."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.engine.arrays import Array

_GROUPING_KEYS = ("groups", "query", "duplicates")
"""The keys of `Metadata.auxiliary_columns` that can supply `group_ids`, in order of precedence."""


class MultiOutputTarget(NamedTuple):
    """The columns of a multi-output target, before encoding."""

    columns: list[Any]
    names: list[str | None]
    """The name of each column, or None for an unnamed one."""

    def take(self, rows: Array) -> MultiOutputTarget:
        """Select rows by index."""
        return MultiOutputTarget([column.take(rows) for column in self.columns], self.names)


@dataclasses.dataclass(frozen=True, eq=False)
class Metadata:
    """The validated metadata columns of a set of rows."""

    n_rows: int
    target: Any = None
    """The input column, until `Task.encode_metadata` converts it to the floats that losses take.
    An encoded multi-output target has shape (n_rows, n_targets), with NaN for missing values."""
    weight: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    """Empty if every row has weight 1."""
    offset: Array | None = None
    """The offset plus `log(exposure)`."""
    auxiliary_columns: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """The remaining metadata columns by name. Key columns such as "groups" hold IDs numbered from
    0, and "time" holds ranks. "seconds" has the timestamps if the time column is a date.
    "duplicates", if present, has an ID that duplicates and near-duplicates share, and
    "exact_duplicates" one that they share if their targets, high-cardinality categories and texts
    are equal too."""
    initial_scores: Array | None = None
    """The raw scores that boosting continues from, of shape (n_outputs, n_rows)."""
    source_rows: Array | None = None
    """Each row's index in the input, or None if no row was dropped."""
    _cache: dict[Callable[..., Any], Any] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )
    """The results of `get_cached`. `init=False` gives a modified copy an empty cache."""

    def take(self, rows: Array) -> Self:
        """Select rows by index."""
        target = self.target
        if isinstance(target, np.ndarray):
            target = target[rows]
        elif target:
            target = target.take(rows)
        return type(self)(
            n_rows=len(rows),
            target=target,
            weight=self.weight[rows] if len(self.weight) else self.weight,
            offset=None if self.offset is None else self.offset[rows],
            auxiliary_columns={key: values[rows] for key, values in self.auxiliary_columns.items()},
            initial_scores=None if self.initial_scores is None else self.initial_scores[:, rows],
            source_rows=None if self.source_rows is None else self.source_rows[rows],
        )

    @property
    def row_weights(self) -> Array:
        """The weight of each row: `weight`, or ones if that is empty."""
        return self.weight if len(self.weight) else np.ones(self.n_rows)

    @property
    def group_ids(self) -> Array | None:
        """Each row's group ID, or None. A train/validation split must not divide a group."""
        columns = self.auxiliary_columns
        return next((columns[key] for key in _GROUPING_KEYS if key in columns), None)

    def get_cached[T](self, compute: Callable[[Metadata], T]) -> T:
        """Return `compute(self)`, memoized. The caller must not modify the result."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        return self._cache[compute]

    def compute_mean(self, values: Array) -> float:
        """Return the weighted mean of `values`, which has one element per row."""
        if len(self.weight):
            return float((values * self.weight).sum() / self.weight.sum())
        return float(values.sum() / len(values))

    def build_raw_scores(self, model_scores: Array) -> Array:
        """Return `model_scores + initial_scores + offset`, of shape (n_outputs, n_rows).

        `model_scores` has shape (n_outputs, n_rows) or (n_outputs, 1).
        """
        raw_scores = np.empty((len(model_scores), self.n_rows))
        raw_scores[:] = model_scores
        if self.initial_scores is not None:
            raw_scores += self.initial_scores
        if self.offset is not None:
            raw_scores += self.offset
        return raw_scores
