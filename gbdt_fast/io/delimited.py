"""Stream CSV and other delimited text in blocks.

Polars splits regular blocks. It would merge rows at a misplaced quote and cannot skip titles or
repeated headers, so blocks that contain those go to the slower `Dialect` tokenizer.
"""

import collections
import dataclasses
import enum
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.io import totals
from gbdt_fast.io.cell_parsing import NUMBER, ColumnFormat, is_typed_string
from gbdt_fast.io.column_names import normalize_whitespace
from gbdt_fast.io.column_values import Batch
from gbdt_fast.io.csv_structure import count_nonblank_cells, detect_structure
from gbdt_fast.io.decoding import InputFile
from gbdt_fast.io.dialect import WHITESPACE_DELIMITER, Dialect, QuoteIssue
from gbdt_fast.io.polars_series import parse_with_polars
from gbdt_fast.io.source import ReadOptions, RequestedColumns, Source, TableHints
from gbdt_fast.io.string_batch import (
    FAST_PATH_SAMPLE_SIZE,
    NO_RAW_STRINGS,
    StringBatch,
    can_use_fast_format,
    infer_fast_format,
)

BLOCK_BYTES = 1 << 23
"""The minimum block size."""

BLOCK_BYTES_PER_COLUMN = 1 << 14
"""Wide files use larger blocks, up to 8 * `BLOCK_BYTES`, to amortize the per-column overhead."""

_MAX_CELL_BYTES = 1 << 23
"""A quote that stays open for longer than this is treated as unmatched."""

_MAX_SUMMED_COLUMNS = 32
"""Totals are tested in at most this many evenly spaced columns, which bounds the cost."""

_FOOTNOTE_PATTERN = re.compile(r"(?i)(\*+|(sources?|notes?|quelle|fuente):)\s*\S")

type _FastFormats = dict[int, ColumnFormat]
"""The formats of the columns that Polars parses as numbers while splitting, by column index."""


class _SkipReason(enum.Enum):
    """Why a row is not data. Each value is the noun phrase used in warnings."""

    EXTRA_HEADER = "extra header row"
    TOTALS = "totals row"
    REPEATED_HEADER = "repeated header"
    BLANK = "blank row"
    ANNOTATION = "title or footnote row"


@dataclasses.dataclass
class _IssueCounts:
    """The irregular rows found during one pass over a file."""

    skipped_rows: collections.Counter[_SkipReason] = dataclasses.field(
        default_factory=collections.Counter
    )
    quote_issues: collections.Counter[QuoteIssue] = dataclasses.field(
        default_factory=collections.Counter
    )


class _RowBatch(NamedTuple):
    frame: pl.DataFrame
    line_indices: Array
    """The zero-based line of the file on which each row starts."""
    is_last: bool


class _SplitBlock(NamedTuple):
    """The complete records at the start of a block."""

    frame: pl.DataFrame
    line_offsets: Array
    """Each row's first line within the block, followed by the number of lines consumed."""
    n_bytes: int
    """The number of bytes consumed."""


class DelimitedSource(Source):
    """A delimited text file."""

    is_file = True

    def __init__(self, file: InputFile, options: ReadOptions, hints: TableHints) -> None:
        structure = detect_structure(file, options, hints)
        self.names = structure.names
        self.has_names = structure.header is not None
        self.delimiter = structure.dialect.delimiter
        self._file = file
        self._hints = hints
        self._structure = structure
        typed_indices = np.flatnonzero(structure.dialect.typed_column_mask).tolist()
        self._summed_indices = typed_indices[:: -1 - len(typed_indices) // _MAX_SUMMED_COLUMNS]
        self._summary_lines: Array | None = None if typed_indices else np.empty(0)
        """The line indices of the totals and means, or None while those are unknown."""
        # If some column has no missing values, a row of empty cells is only a separator.
        is_narrow = len(self.names) <= max(1, hints.max_columns_for_empty_rows)
        self._keeps_empty_rows = is_narrow or all("" in cells for cells in structure.column_samples)

    def iter_batches(self, requested: RequestedColumns) -> Iterator[Batch]:
        fast_formats = self._select_fast_formats(requested)
        issues = _IssueCounts()
        issues.skipped_rows[_SkipReason.EXTRA_HEADER] = self._structure.n_extra_header_rows
        # The splitter removes the columns that fail to parse, so it gets a copy.
        batches = self._iter_data_rows(dict(fast_formats), issues)
        for columns in _prefetch_items(
            _extract_columns(batch.frame, fast_formats) for batch in batches
        ):
            yield {name: columns[self.column_indices[name]] for name in requested}
        self.warnings = self._build_warnings(issues)

    def describe_row_location(self, row: int) -> str:
        batches = self._iter_data_rows({}, _IssueCounts())
        line_indices = np.concatenate([batch.line_indices for batch in batches])
        return f"{self._file.path}, line {line_indices[row] + 1:,}"

    def _select_fast_formats(self, requested: RequestedColumns) -> _FastFormats:
        fast_formats = {}
        for name, column_format in requested.items():
            index = self.column_indices[name]
            sample = self._structure.column_samples[index][:FAST_PATH_SAMPLE_SIZE]
            format_ = infer_fast_format(sample)
            if format_ and format_.kind == NUMBER and can_use_fast_format(format_, column_format):
                fast_formats[index] = format_
        return fast_formats

    def _iter_data_rows(
        self, fast_formats: _FastFormats, issues: _IssueCounts
    ) -> Iterator[_RowBatch]:
        """Yield the rows, except for a row of totals and an adjacent row of means."""
        for index, batch in enumerate(self._split_blocks(fast_formats, issues)):
            if self._summary_lines is None and totals.may_have_totals(
                batch.frame[:, self._summed_indices],
                index == 0,
                batch.is_last,
                self.delimiter == ";",
            ):
                lines = self._find_summary_lines()
                # Every pass must skip the same rows, and the earlier batches have been yielded.
                self._summary_lines = lines[lines >= batch.line_indices[0]]
            if self._summary_lines is not None and len(self._summary_lines):
                is_data = ~np.isin(batch.line_indices, self._summary_lines)
                for row in np.flatnonzero(~is_data).tolist():
                    is_data[row] = self._hints.is_known_string(str(batch.frame[row, 0] or ""))
                issues.skipped_rows[_SkipReason.TOTALS] += len(is_data) - int(is_data.sum())
                batch = _RowBatch(
                    batch.frame.filter(is_data), batch.line_indices[is_data], batch.is_last
                )
            yield batch
        if self._summary_lines is None:
            self._summary_lines = np.empty(0)

    def _find_summary_lines(self) -> Array:
        """Sum the columns in a separate pass. Raise `InputError` if the table has subtotals."""
        formats = self._select_fast_formats({self.names[i]: None for i in self._summed_indices})
        blocks: list[tuple[Array, Array]] = []
        n_rows = 0
        for frame, lines, _ in self._split_blocks(formats, _IssueCounts()):
            values = totals.parse_numbers(frame[:, self._summed_indices], self.delimiter == ";")
            # Only the first block keeps every row, which bounds memory use.
            blocks.append(totals.merge_ordinary_rows(values, lines) if blocks else (values, lines))
            n_rows += frame.height
        values, line_indices = map(np.concatenate, zip(*blocks, strict=True))
        rows = totals.find_summary_rows(values, n_rows)
        subtotal_row = None if rows else totals.find_subtotal_row(values)
        if subtotal_row is not None:
            raise InputError(
                f"{self._file.path}, line {line_indices[subtotal_row] + 1:,} is the sum of only "
                "some other rows; remove the subtotals and other summary rows"
            )
        return np.asarray(line_indices[rows])

    def _split_blocks(
        self, fast_formats: _FastFormats, issues: _IssueCounts
    ) -> Iterator[_RowBatch]:
        """Yield at least one batch, carrying incomplete records over to the next block."""
        wide_block_bytes = min(BLOCK_BYTES_PER_COLUMN * len(self.names), 8 * BLOCK_BYTES)
        blocks = self._file.iter_blocks(max(BLOCK_BYTES, wide_block_bytes))
        first_line = n_lines_to_skip = self._structure.n_lines_before_data
        remainder = b""
        for block, next_block in itertools.pairwise(itertools.chain(blocks, [b""])):
            is_final = not next_block or len(remainder) > _MAX_CELL_BYTES
            if n_lines_to_skip:
                *skipped_lines, block = block.split(b"\n", n_lines_to_skip)
                n_lines_to_skip -= len(skipped_lines)
            block = remainder + block
            split = self._split_with_polars(block, fast_formats)
            if split is None or (is_final and split.n_bytes < len(block)):
                split = self._split_with_tokenizer(block, first_line, is_final, issues)
            yield _RowBatch(split.frame, first_line + split.line_offsets[:-1], not next_block)
            remainder = block[split.n_bytes :]
            first_line += int(split.line_offsets[-1])

    def _split_with_polars(self, block: bytes, fast_formats: _FastFormats) -> _SplitBlock | None:
        """Split a block's complete records, or return None if any of them is irregular."""
        dialect = self._structure.dialect
        if not block or len(dialect.delimiter.encode()) > 1:
            return None
        line_offsets = None
        n_bytes = len(block)
        if dialect.quote.encode() in block:
            boundaries = _find_record_boundaries(block, dialect, len(self.names))
            if boundaries is None:
                return None
            line_offsets, n_bytes = boundaries
        frame = self._read_frame(block[:n_bytes], fast_formats)
        if frame is None:
            return None
        if line_offsets is None:
            line_offsets = np.arange(frame.height + 1)
        if len(line_offsets) != frame.height + 1 or self._may_have_non_data_rows(frame):
            return None
        return _SplitBlock(frame, line_offsets, n_bytes)

    def _may_have_non_data_rows(self, frame: pl.DataFrame) -> bool:
        """Return whether any row is empty after its first cell, or resembles the header."""
        columns = frame.get_columns()
        if _has_first_cell_only_row(columns):
            return True
        header = self._structure.header
        # A block with a repeated header cannot have been parsed as numbers.
        if not (header and any(header)) or set(frame.dtypes) != {pl.String}:
            return False
        index = next(index for index, name in enumerate(header) if name)
        matches_first = columns[index].str.contains(header[index].split()[0], literal=True)
        last_name_prefix = header[-1].partition(" ")[0]
        matches_last = columns[-1].fill_null("").str.contains(last_name_prefix, literal=True)
        return (matches_first & matches_last).any()

    def _read_frame(self, block: bytes, fast_formats: _FastFormats) -> pl.DataFrame | None:
        """Split a block with Polars, or return None if Polars rejects it.

        If a column in `fast_formats` fails to parse, the block is read as strings instead, and that
        column is removed from `fast_formats`.
        """
        decimals = {format_.locale_format for format_ in fast_formats.values()}
        # Even with `decimal_comma`, Polars would parse the thousands separator in 1.234 as decimal.
        has_mixed_separators = "," in decimals and ("." in decimals or b"." in block)
        numeric_formats = {} if has_mixed_separators else dict(fast_formats)
        frame = self._try_read_csv(block, numeric_formats)
        if frame is not None or not numeric_formats:
            return frame
        frame = self._try_read_csv(block, {})
        if frame is None:
            return None
        for index, format_ in numeric_formats.items():
            strings = frame.to_series(index)
            if parse_with_polars(strings, format_).null_count() > strings.null_count():
                del fast_formats[index]
        return frame

    def _try_read_csv(self, block: bytes, numeric_formats: _FastFormats) -> pl.DataFrame | None:
        dialect = self._structure.dialect
        schema: dict[str, Any] = dict.fromkeys(map(str, range(len(self.names))), pl.String)
        for index, format_ in numeric_formats.items():
            schema[str(index)] = pl.Float64 if format_.locale_format else pl.Int64
        has_decimal_comma = any(
            format_.locale_format == "," for format_ in numeric_formats.values()
        )
        # A synthetic header fixes the column count, and disables Polars' compression detection.
        content = dialect.delimiter.join(schema).encode() + b"\n" + block
        try:
            return pl.read_csv(
                content,
                separator=dialect.delimiter,
                quote_char=dialect.quote,
                schema=schema,
                decimal_comma=has_decimal_comma,
            )
        except pl.exceptions.PolarsError:
            return None

    def _split_with_tokenizer(
        self, block: bytes, first_line: int, is_final: bool, issues: _IssueCounts
    ) -> _SplitBlock:
        """Split a block into string columns, skipping non-data rows and padding short rows."""
        width = len(self.names)
        text = block.decode()
        records = list(self._structure.dialect.iter_records(text, is_final))
        rows = []
        line_offsets = []
        for record, next_record in itertools.zip_longest(records, records[1:]):
            cells = record.cells
            if reason := self._find_skip_reason(cells, next_record.cells if next_record else []):
                issues.skipped_rows[reason] += 1
                continue
            if len(cells) != width:
                self._validate_row_width(cells, first_line + record.line_index)
            if record.quote_issue:
                issues.quote_issues[record.quote_issue] += 1
            rows.append(cells[:width] + [""] * (width - len(cells)))
            line_offsets.append(record.line_index)
        consumed = text[: records[-1].end_offset if records else 0]
        line_offsets.append(consumed.count("\n"))
        frame = pl.DataFrame(rows, dict.fromkeys(map(str, range(width)), pl.String), orient="row")
        return _SplitBlock(frame, np.array(line_offsets), len(consumed.encode()))

    def _validate_row_width(self, cells: list[str], line_index: int) -> None:
        width = len(self.names)
        if count_nonblank_cells(cells[width:]):
            hint = f"; check for an unquoted {self.delimiter!r}"
        elif self.delimiter == WHITESPACE_DELIMITER and len(cells) < width:
            hint = "; with whitespace delimiters, the missing cell cannot be identified"
        else:
            return
        raise InputError(
            f"{self._file.path}, line {line_index + 1:,}: {len(cells)} cells where the table has "
            f"{format_count(width, 'column')}{hint}"
        )

    def _find_skip_reason(self, cells: list[str], next_cells: list[str]) -> _SkipReason | None:
        """Return why a row should be skipped, or None if it is data."""
        if self._is_repeated_header(cells):
            return _SkipReason.REPEATED_HEADER
        if any(map(str.strip, cells[1:])):
            return None
        if cells and cells[0].strip():
            return _SkipReason.ANNOTATION if self._is_annotation(cells, next_cells) else None
        is_data = self._keeps_empty_rows and len(cells) >= len(self.names)
        return None if is_data else _SkipReason.BLANK

    def _is_annotation(self, cells: list[str], next_cells: list[str]) -> bool:
        """Return whether a row whose only nonblank cell is its first is a title or a footnote."""
        text = cells[0].strip()
        if len(self.names) == 1 or is_typed_string(text) or self._hints.is_known_string(text):
            return False
        is_first_column_typed = self._structure.dialect.typed_column_mask[0]
        if len(cells) == 1 and (len(self.names) > 2 or is_first_column_typed):
            return True
        # One word may be an identifier whose other cells are missing, but a phrase is not a number.
        if is_first_column_typed and " " in text:
            return True
        return bool(_FOOTNOTE_PATTERN.match(text)) or self._is_repeated_header(next_cells)

    def _is_repeated_header(self, cells: list[str]) -> bool:
        header = self._structure.header or []
        names_match = all(
            normalize_whitespace(cell.lstrip("\ufeff")) == name
            for cell, name in zip(cells, header, strict=False)
        )
        return names_match and count_nonblank_cells(cells) == count_nonblank_cells(header) > 0

    def _build_warnings(self, issues: _IssueCounts) -> list[str]:
        file_name = self._file.path.name
        messages = list(self._file.warnings)
        for issue, count in issues.quote_issues.items():
            messages.append(
                f"{file_name} has {format_count(count, issue.value)}; check its quoting"
            )
        skipped = [
            format_count(count, reason.value) for reason, count in (+issues.skipped_rows).items()
        ]
        if n_title_lines := self._structure.n_title_lines:
            skipped.insert(0, f"{format_count(n_title_lines, 'line')} above the table")
        if skipped:
            messages.append(f"{file_name}: skipped {', '.join(skipped)}")
        if not self.has_names:
            messages.append(
                f"{file_name} has no header; its columns are named column_1 to {self.names[-1]}"
            )
        return messages


def _extract_columns(frame: pl.DataFrame, fast_formats: _FastFormats) -> list[Any]:
    """Return a frame's columns, wrapping those that Polars parsed as numbers in `StringBatch`."""
    columns: list[Any] = frame.get_columns()
    for index, column in enumerate(columns):
        if column.dtype != pl.String:
            values = column.to_numpy().astype(np.float64, copy=False)
            columns[index] = StringBatch(NO_RAW_STRINGS, values, fast_formats[index])
    return columns


def _find_record_boundaries(block: bytes, dialect: Dialect, width: int) -> tuple[Array, int] | None:
    """Return the `line_offsets` and `n_bytes` of a block that contains quotes.

    Return None if a quote is not at the edge of a cell, if no record is complete, or if a line
    inside a quoted cell has `width` cells, as a row would.
    """
    characters = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(characters == ord(dialect.quote))
    line_feeds = np.flatnonzero(characters == ord("\n"))
    edge_bytes = f"{dialect.delimiter}{dialect.quote}\r\n".encode()
    is_edge = np.isin(np.arange(256), list(edge_bytes))
    # For a quote at offset 0, index -1 selects the block's final line feed, which is an edge.
    before_opening = characters[quotes[::2] - 1]
    after_closing = characters[quotes[1::2] + 1]
    if not (is_edge[before_opening].all() and is_edge[after_closing].all()):
        return None
    is_quoted = quotes.searchsorted(line_feeds) % 2 == 1
    if is_quoted.any():
        delimiters = np.flatnonzero(characters == ord(dialect.delimiter))
        line_widths = np.diff(delimiters.searchsorted(line_feeds)) + 1
        if is_quoted.all() or (line_widths[is_quoted[:-1]] == width).any():
            return None
    last_lines = np.flatnonzero(~is_quoted)
    return np.append(0, last_lines + 1), int(line_feeds[last_lines[-1]]) + 1


def _prefetch_items[T](iterator: Iterator[T]) -> Iterator[T]:
    """Compute the next item on a background thread while the caller processes the current one."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, iterator, None)
        while (current := future.result()) is not None:
            future = executor.submit(next, iterator, None)
            yield current


def _has_first_cell_only_row(columns: list[pl.Series]) -> bool:
    """Return whether some row of a multi-column table is empty after its first cell."""
    if len(columns) == 1:
        return False
    is_candidate = _compute_empty_mask(columns[-1])
    for column in columns[1:-1]:
        if not is_candidate.any():
            return False
        is_candidate &= _compute_empty_mask(column)
    return is_candidate.any()


def _compute_empty_mask(column: pl.Series) -> pl.Series:
    return (column == "").fill_null(True) if column.dtype == pl.String else column.is_null()
