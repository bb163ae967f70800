"""The schema entry of one input column."""

import dataclasses
from typing import Any

import numpy as np

from gbdt_fast.dataset.categories import CategoryIndex
from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.cell_parsing import TEXT, ColumnFormat, is_missing_token
from gbdt_fast.io.column_values import to_canonical_string

# Values of `Column.kind`, as stored in model files.
NUMBER = "number"
DATE = "date"
CATEGORY = "category"

MAX_LOW_CARDINALITY = 32
"""The most categories that a column can have and still be binned with the dataset. Above this,
each fit bins the column separately, together with its target and count encodings."""

UNUSED_METADATA_COPY = "a copy of the target or of another metadata column"
"""A value of `Column.unused_reason`, as stored in model files."""

NON_MISSING_CATEGORY = "filled"
"""The only category of a column with `is_id`, as stored in model files."""

POOLED_LABEL = "(rare or unseen)"
"""The text to display for the values that a model does not store."""


@dataclasses.dataclass(eq=False, slots=True)
class Column:
    """The type, categories and training statistics of an input column.

    Schema inference sets the fields in place. Once the column is part of a `Dataset`, it must not
    be modified.
    """

    name: str
    kind: str = NUMBER
    categories: tuple[str, ...] = ()
    variant_spellings: tuple[str, ...] = ()
    """Other frequent spellings of `categories`, for the exports that match strings exactly."""
    is_ordered: bool = False
    """Whether `categories` are in the order that a monotone constraint refers to."""
    missing_fraction: float = 0.0
    unused_reason: str = ""
    """Why the model ignores the column, or "" if it is used. Prediction input may omit an unused
    column. The values are the `UNUSED_*` constants of `column_profiler`."""
    is_id: bool = False
    """Whether all values map to one category, so that the feature only indicates missingness."""
    is_text: bool = False
    """Whether the column holds free text. Its categories are then the recurring strings. If it has
    none, `is_id` is also set."""
    unseen_fraction: float = 0.0
    """The expected fraction of new rows that match no category, because their value was rare or
    absent in training. See `has_pooled_code`."""
    category_type: str = ""
    """Set if the input had a non-numeric categorical dtype: "text" for plain strings, or "other"
    for strings with surrounding whitespace and for other objects."""
    format: ColumnFormat | None = None
    """The format of numbers or dates that were parsed from strings, or None for typed input."""
    _category_index: CategoryIndex | None = dataclasses.field(default=None, init=False, repr=False)

    @property
    def parse_format(self) -> ColumnFormat:
        """The format with which to parse the column's strings."""
        return self.format or ColumnFormat(TEXT if self.kind == CATEGORY else self.kind)

    @property
    def is_pure_text(self) -> bool:
        """Whether the column is free text with no recurring categories."""
        return self.is_text and self.is_id

    @property
    def display_kind(self) -> str:
        """The column type that is shown to users: `kind`, or "text" for free text."""
        return "text" if self.is_text else self.kind

    @property
    def has_pooled_code(self) -> bool:
        """Whether rare and unseen values get the code `len(categories)`, instead of being missing.

        An ordered column has no such code, because those values have no common rank.
        """
        return self.unseen_fraction > 0 and not self.is_ordered

    @property
    def n_codes(self) -> int:
        """The number of category codes, including the pooled code, if any."""
        return len(self.categories) + self.has_pooled_code

    @property
    def code_labels(self) -> tuple[str, ...]:
        """The text to display for each category code."""
        return (*self.categories, POOLED_LABEL) if self.has_pooled_code else self.categories

    @property
    def category_index(self) -> CategoryIndex:
        """The lookup table for `categories`, built on first use."""
        if self._category_index is None:
            self._category_index = CategoryIndex(self.categories)
        return self._category_index

    def is_missing(self, value: Any) -> bool:
        """Return whether `value` is a token such as "NA" in a column of numeric categories."""
        return self.category_index.is_numeric and is_missing_token(to_canonical_string(value))

    def get_unseen_code(self, value: Any) -> float:
        """Return the feature value for a `value` that matches no category."""
        if self.has_pooled_code and not self.is_missing(value):
            return len(self.categories)
        return np.nan

    def get_code(self, value: Any) -> int:
        """Return the code of a non-missing `value`, or `UNSEEN`."""
        return 0 if self.is_id else self.category_index.get_code(value)


def to_category_codes(values: Array) -> Array:
    """Convert the float values of a categorical feature to int32 codes, with -1 for missing."""
    return np.asarray(np.fmax(values, -1).astype(np.int32))
