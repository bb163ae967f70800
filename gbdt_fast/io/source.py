"""The interface that every input format implements, and the options for opening one."""

import abc
import functools
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gbdt_fast.io.cell_parsing import ColumnFormat
from gbdt_fast.io.column_values import Batch
from gbdt_fast.settings import Settings

MAX_COLUMNS = 1 << 24
"""The maximum number of feature columns in a table."""

type RequestedColumns = Mapping[str, ColumnFormat | None]
"""The columns to read, each with its format if that is known."""


class ReadOptions(NamedTuple):
    """The user's file-parsing settings. None means automatic detection."""

    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | int | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> ReadOptions:
        """Extract the read options from `settings`."""
        return cls(
            settings.delimiter,
            settings.encoding,
            settings.header,
            settings.decimal,
            settings.date_order,
            settings.sheet,
        )


class TableHints(NamedTuple):
    """Prior knowledge of a table, used to distinguish data rows from headers and footnotes."""

    column_names: Collection[str] = ()
    known_strings: Sequence[Container[str]] = ()
    """The categories and sentinels that each column had in training."""
    n_columns: int = 0
    """The model's number of input columns, or 0 if there is no model yet."""
    max_columns_for_empty_rows: int = 0
    """In a table with at most this many columns, a row of empty cells is a data row."""

    def is_known_string(self, cell: str) -> bool:
        """Return whether any column held `cell` in training."""
        return any(cell.strip() in strings for strings in self.known_strings)


class Source(abc.ABC):
    """A table of named columns whose strings have not been parsed yet."""

    names: list[str]
    has_names: bool = True
    """False if `names` were generated from column indices."""
    index_names: Collection[str] = ()
    """The columns in which pandas stored its index."""
    is_file: bool = False
    delimiter: str | None = None
    sparse_matrix: Any = None
    """For sparse input, a CSR matrix of the leading columns. Batches hold only the others."""
    warnings: Sequence[str] = ()
    """What the last complete pass skipped or guessed."""

    @functools.cached_property
    def column_indices(self) -> dict[str, int]:
        """The index of each column, by name."""
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @abc.abstractmethod
    def iter_batches(self, requested: RequestedColumns) -> Iterator[Batch]:
        """Yield the requested columns in one or more batches.

        A string column is a `DictionaryArray`, a `StringBatch` or a Polars series.
        """

    def describe_row_location(self, row: int) -> str:
        """Describe the location of the zero-based `row`, for an error message."""
        return f"row {row + 1:,}"
