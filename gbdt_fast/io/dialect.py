"""A lenient CSV tokenizer that splits text into records and cells.

Each cell is parsed by the first rule that matches: quoted with doubled quotes, quoted with
backslash-escaped quotes, or unquoted. An unmatched quote is therefore literal text, and does not
merge rows.
"""

import enum
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gbdt_fast.io.cell_parsing import is_missing_token, is_typed_string

WHITESPACE_DELIMITER = "  "
"""Stands for any run of whitespace, as in column-aligned text."""


class QuoteIssue(enum.Enum):
    """Suspicious quoting in a record. Each value is the noun phrase used in warnings."""

    UNMATCHED_QUOTE = "unmatched quote"
    ROW_LIKE_CELL = "row-like multiline quoted cell"


class CsvRecord(NamedTuple):
    """One row of delimited text, which may span several lines."""

    cells: list[str]
    line_index: int
    """The zero-based index of its first line."""
    end_offset: int
    """The character offset after its final line feed."""
    quote_issue: QuoteIssue | None = None


class Dialect(NamedTuple):
    """The delimiter and quote character of a file."""

    delimiter: str
    quote: str = '"'
    typed_column_mask: Sequence[bool] = ()
    """Which columns hold numbers or dates. It distinguishes rows from lines of a multiline cell."""

    def iter_records(self, text: str, is_final: bool = True) -> Iterator[CsvRecord]:
        """Tokenize `text`, which must end with a line feed.

        Unless `is_final`, stop before a record whose quoted cell may continue beyond `text`.
        """
        start = 0
        line_index = 0
        while start < len(text):
            line_end = text.index("\n", start) + 1
            line = text[start:line_end]
            if self.quote not in line:
                record = CsvRecord(self._split_line(line), line_index, line_end)
            else:
                record, has_open_quote = self._parse_quoted(text, start, len(text), line_index)
                if has_open_quote and not is_final:
                    return
                if record.end_offset > line_end:
                    record = self._check_multiline_record(record, text, start, line_end)
            yield record
            line_index += text.count("\n", start, record.end_offset)
            start = record.end_offset

    def _split_line(self, line: str) -> list[str]:
        if self.delimiter == WHITESPACE_DELIMITER:
            return line.split()
        return line.rstrip("\r\n").split(self.delimiter)

    def _parse_quoted(
        self, text: str, offset: int, limit: int, line_index: int
    ) -> tuple[CsvRecord, bool]:
        """Return the record at `offset`, and whether one of its quotes is still open at `limit`."""
        quote = self.quote
        cell_pattern, open_quote_pattern = _compile_patterns(self.delimiter, quote)
        cells = []
        issue = None
        has_open_quote = False
        line_ending = None
        while not line_ending:
            match = cell_pattern.match(text, offset, limit)
            assert match is not None
            doubled, escaped, unquoted, line_ending = match.groups()
            if doubled is not None:
                cells.append(doubled.replace(2 * quote, quote))
            elif escaped is not None:
                cells.append(re.sub(rf"\\([\\{quote}])", r"\1", escaped))
            else:
                cells.append(unquoted.rstrip("\r"))
            if doubled is None and match[0].lstrip().startswith(quote):
                has_open_quote = has_open_quote or bool(
                    open_quote_pattern.match(text, offset, limit)
                )
                if unquoted and unquoted.count(quote) % 2:
                    issue = QuoteIssue.UNMATCHED_QUOTE
            offset = match.end()
        return CsvRecord(cells, line_index, offset, issue), has_open_quote

    def _check_multiline_record(
        self, record: CsvRecord, text: str, start: int, first_line_end: int
    ) -> CsvRecord:
        """Flag a record whose lines resemble rows, or with enough evidence keep only its first."""
        lines = text[start : record.end_offset - 1].split("\n")
        if not self._are_lines_row_like(lines):
            return record
        if len(self.typed_column_mask) > 1 and (any(self.typed_column_mask) or len(lines) > 2):
            first_line, _ = self._parse_quoted(text, start, first_line_end, record.line_index)
            return first_line
        return record._replace(quote_issue=QuoteIssue.ROW_LIKE_CELL)

    def _are_lines_row_like(self, lines: list[str]) -> bool:
        """Return whether most lines have a row's cell count, with values in the typed columns."""
        mask = self.typed_column_mask
        rows = [cells for cells in map(self._split_line, lines) if len(cells) == len(mask)]
        cells = [cell.strip(self.quote) for row in rows for cell in itertools.compress(row, mask)]
        n_values = sum(is_typed_string(cell) or is_missing_token(cell) for cell in cells)
        return 2 * len(rows) > len(lines) and (2 * n_values > len(cells) or not cells)


@functools.cache
def _compile_patterns(delimiter: str, quote: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns of a cell with its terminator, and of a quote that is never closed."""
    is_aligned = delimiter == WHITESPACE_DELIMITER
    separators = r" \t" if is_aligned else re.escape(delimiter)
    padding = "" if delimiter == " " else "[ ]*"
    indent = padding if is_aligned else ""
    terminator = rf"(?:({padding}\r*\n)|{padding}[{separators}])"
    doubled = rf"{padding}{quote}((?:[^{quote}]++|{quote}{quote})*+)"
    escaped = rf"{padding}{quote}((?:[^{quote}\\\n]++|\\.)*+)"
    unquoted = rf"{indent}([^{separators}\n]*+)"
    cell = rf"{doubled}{quote}|{escaped}{quote}|{unquoted}"
    return re.compile(rf"(?:{cell}){terminator}"), re.compile(rf"{doubled}\Z")
