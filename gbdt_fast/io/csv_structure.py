"""Detect a delimited file's dialect, header and first data row. An ambiguous row counts as data."""

import collections
import itertools
import re
import statistics
from typing import NamedTuple

from gbdt_fast.errors import InputError
from gbdt_fast.io.cell_parsing import is_missing_token, is_typed_string
from gbdt_fast.io.column_names import make_unique_names, normalize_text, normalize_whitespace
from gbdt_fast.io.decoding import InputFile
from gbdt_fast.io.dialect import WHITESPACE_DELIMITER, CsvRecord, Dialect
from gbdt_fast.io.source import ReadOptions, TableHints

type _Rows = list[list[str]]

_CANDIDATE_DELIMITERS = (",", "\t", ";", "|", " ", WHITESPACE_DELIMITER)

_NO_DELIMITER = "\x1f"
"""The ASCII unit separator, used as the delimiter of a single-column file."""

_HEAD_BYTES = 1 << 18
"""The size of the prefix from which the file's structure is detected."""

STRUCTURE_SAMPLE_ROWS = 200
"""Rows sampled to find the titles and the header rows."""

_DIALECT_SAMPLE_ROWS = 50
"""Rows sampled to score each candidate delimiter."""

_DIALECT_SAMPLE_COLUMNS = 20
"""Cells per row whose type is tested to score each candidate delimiter."""

_TYPE_SAMPLE_ROWS = 30
"""Cells sampled to decide whether a column holds numbers or dates."""

_MIN_REGULAR_ROW_FRACTION = 0.9
"""Spaces can be the delimiter only if this fraction of the rows have the same cell count."""

_SINGLE_COLUMN_FALLBACK_SCORE = 0.01
"""The score that selects a single column only if every real delimiter scores zero."""


class CsvStructure(NamedTuple):
    """How the table is laid out in a delimited file."""

    dialect: Dialect
    names: list[str]
    """Unique column names, generated if there is no header."""
    header: list[str] | None
    """The header's cells with normalized whitespace, or None."""
    n_title_lines: int
    n_lines_before_data: int
    n_extra_header_rows: int
    """The number of skipped rows of units, descriptions or group names."""
    column_samples: list[list[str]]
    """The first cells of each column."""


def detect_structure(file: InputFile, options: ReadOptions, hints: TableHints) -> CsvStructure:
    """Detect the structure from the start of `file`. Raise `InputError` if it has no cells."""
    head = next(file.iter_blocks(_HEAD_BYTES), b"").decode()
    known_names = set(map(normalize_text, hints.column_names))
    dialect = _detect_dialect(head, options.delimiter, known_names)
    records = _sample_records(dialect, head, STRUCTURE_SAMPLE_ROWS)
    if not records:
        raise InputError(f"{file.path} is empty")
    if dialect.delimiter == "\t" and not options.delimiter and _is_space_aligned(head):
        raise InputError(
            f"{file.path} has both tabs and runs of spaces between its values; set `delimiter` to "
            "a tab, or to a space after quoting the cells that contain spaces"
        )
    rows = [record.cells for record in records]
    start, has_header = _find_table_start(rows, known_names, hints, options.header)
    if has_header:
        return _build_structure_with_header(head, dialect, records[start:], known_names, hints)
    columns = _transpose_rows(rows[start:], max(map(len, rows[start:])))
    n_title_lines = records[start].line_index if start else 0
    return CsvStructure(
        dialect=_with_typed_column_mask(dialect, columns),
        names=make_unique_names([""] * len(columns)),
        header=None,
        n_title_lines=n_title_lines,
        n_lines_before_data=n_title_lines,
        n_extra_header_rows=0,
        column_samples=columns,
    )


def count_nonblank_cells(cells: list[str]) -> int:
    """Count the cells that contain more than whitespace."""
    return sum(map(bool, map(str.strip, cells)))


def _build_structure_with_header(
    head: str, dialect: Dialect, records: list[CsvRecord], known_names: set[str], hints: TableHints
) -> CsvStructure:
    """Describe a table whose first header row is `records[0]`."""
    first, *body = (record.cells for record in records)
    # In unquoted comma-separated text, an extra cell is more likely a decimal comma.
    can_have_row_names = dialect.delimiter != "," or '"' in head[: records[0].end_offset]
    headers = [["", *first] if can_have_row_names and _has_row_names(first, body) else first]
    width = len(headers[0])
    while len(body) > 2 and _is_extra_header(body[0][:width], body[2:], hints):
        headers.append([*body.pop(0), *[""] * width][:width])
    headers = [list(map(normalize_whitespace, cells)) for cells in headers]
    header = max(headers, key=lambda cells: _score_names(cells, known_names))
    names = (next(filter(None, cells), "") for cells in zip(header, *headers, strict=True))
    columns = _transpose_rows(body, width)
    return CsvStructure(
        dialect=_with_typed_column_mask(dialect, columns),
        names=make_unique_names(names),
        header=header,
        n_title_lines=records[0].line_index,
        n_lines_before_data=head.count("\n", 0, records[len(headers) - 1].end_offset),
        n_extra_header_rows=len(headers) - 1,
        column_samples=columns,
    )


def _score_names(cells: list[str], known_names: set[str]) -> tuple[int, int]:
    """Rank a header row as the column names. Group names and units repeat or leave blanks."""
    names = [name for name, _ in itertools.groupby(cells) if name]
    return len(known_names.intersection(map(normalize_text, names))), len(names)


def _sample_records(dialect: Dialect, head: str, max_records: int) -> list[CsvRecord]:
    """Return the first records that are not blank."""
    records = (record for record in dialect.iter_records(head) if any(map(str.strip, record.cells)))
    return list(itertools.islice(records, max_records))


def _with_typed_column_mask(dialect: Dialect, columns: list[list[str]]) -> Dialect:
    return dialect._replace(typed_column_mask=tuple(map(_is_typed_column, columns)))


def _detect_dialect(head: str, explicit_delimiter: str | None, known_names: set[str]) -> Dialect:
    if explicit_delimiter == " ":
        delimiters = [" ", WHITESPACE_DELIMITER]
    elif explicit_delimiter:
        delimiters = [explicit_delimiter]
    else:
        delimiters = [delimiter for delimiter in _CANDIDATE_DELIMITERS if delimiter[0] in head]
        delimiters.append(_NO_DELIMITER)
    dialects = (Dialect(delimiter, _detect_quote(head, delimiter[0])) for delimiter in delimiters)
    return max(dialects, key=lambda dialect: _score_dialect(dialect, head, known_names))


def _is_space_aligned(head: str) -> bool:
    """Return whether the first line has a run of spaces, and most have one after a number."""
    lines = head.split("\n", _DIALECT_SAMPLE_ROWS)[:-1]
    n_aligned = sum(bool(re.search(r"\d {2,}\S", line)) for line in lines)
    return bool(re.search(r"\S {2,}\S", lines[0])) and 2 * n_aligned > len(lines)


def _detect_quote(head: str, delimiter: str) -> str:
    """Return `'` if no cell opens with `"` and each that opens with `'` closes with it, or `"`."""
    if "'" not in head:
        return '"'
    separator = re.escape(delimiter)
    pattern = rf"(?:^|{separator}) *(?:(')(?:[^'\n]|'')*' *(?={separator}|\r*$)|(['\"]))"
    matches = re.findall(pattern, head, re.MULTILINE)
    return "'" if matches and all(closed_quote for closed_quote, _ in matches) else '"'


def _score_dialect(dialect: Dialect, head: str, known_names: set[str]) -> float:
    """Score a dialect by its uniform row widths, parseable cells and plausible header."""
    rows = [record.cells for record in _sample_records(dialect, head, _DIALECT_SAMPLE_ROWS)]
    rows = [row for row in rows if not _is_comment(row)] or [[""]]
    body = rows[1:] or rows
    width, n_regular_rows = _find_modal_width(body)
    cells = [cell for row in body for cell in row[:_DIALECT_SAMPLE_COLUMNS]]
    # A header may be one cell short, if the rows start with row names.
    min_header_width = width - 1 if width > 2 else width
    header = next(row for row in rows if len(row) >= min_header_width)

    has_known_name = not known_names.isdisjoint(map(normalize_text, header))
    has_text_header = not any(map(_has_only_values, header[:_DIALECT_SAMPLE_COLUMNS]))
    typed_fraction = sum(map(is_typed_string, cells)) / len(cells)
    regular_fraction = sum(len(row) == width for row in rows) / len(rows)
    header_score = 2 if has_known_name else int(has_text_header)
    score = regular_fraction + typed_fraction + header_score

    if dialect.delimiter == _NO_DELIMITER:
        has_single_name = has_text_header and "," not in header[0] and len(rows) > 1
        is_single_column = has_known_name or (has_single_name and _are_all_values(cells))
        return score if is_single_column else _SINGLE_COLUMN_FALLBACK_SCORE
    if dialect.delimiter[0] == " ":  # Most text contains spaces, so they need stronger evidence.
        is_regular = n_regular_rows >= _MIN_REGULAR_ROW_FRACTION * len(body) and header is rows[0]
        has_evidence = typed_fraction > 0 or has_known_name
        return score if width > 1 and is_regular and has_evidence else 0.0
    return score if width > 1 or len(header) > 1 else 0.0


def _find_modal_width(rows: _Rows) -> tuple[int, int]:
    """Return the most common cell count, preferring the larger, and how many rows have it."""
    row_counts = collections.Counter(map(len, rows))
    width = max(row_counts, key=lambda width: (row_counts[width], width))
    return width, row_counts[width]


def _has_only_values(cell: str) -> bool:
    """Return whether a cell is a number or a date, or several of them between spaces."""
    return is_typed_string(cell) or all(map(is_typed_string, cell.split() or [""]))


def _are_all_values(cells: list[str]) -> bool:
    return all(is_typed_string(cell) or is_missing_token(cell) for cell in cells)


def _find_table_start(
    rows: _Rows, known_names: set[str], hints: TableHints, explicit_header: bool | None
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    table = [row for row in rows if not _is_comment(row)] or rows
    median_nonblank = statistics.median_high(map(count_nonblank_cells, table))
    width = statistics.median_high(map(len, table))
    titles = list(
        itertools.takewhile(lambda row: _is_title(row, median_nonblank, known_names), rows[:-1])
    )
    start = len(titles)
    if explicit_header:
        return start, True
    if explicit_header is None:
        if _is_header(rows[start], rows[start + 1 :], known_names, hints):
            return start, True
        if titles and _is_comment(titles[-1]) and len(titles[-1]) == width > 1:
            return start - 1, True  # `numpy.savetxt` writes its header as a comment.
    # Without a header, a full-width row is data, however many of its cells are empty.
    for index, row in enumerate(titles):
        if len(row) >= width and not _is_comment(row):
            return index, False
    return start, False


def _is_comment(cells: list[str]) -> bool:
    return cells[0] == "#" or cells[0].startswith(("# ", "##"))


def _is_title(cells: list[str], median_nonblank: int, known_names: set[str]) -> bool:
    """Return whether a row is a comment, or a short row of neither column names nor values."""
    nonblank = [normalize_text(cell) for cell in cells if cell.strip()]
    n_nonblank = len(nonblank)
    has_known_names = n_nonblank > 1 and not known_names.isdisjoint(nonblank)
    if _is_comment(cells):
        return not (has_known_names and n_nonblank >= median_nonblank)
    if has_known_names:
        return False
    if cells[0].startswith("#") and n_nonblank != median_nonblank:
        return True
    is_short = n_nonblank < median_nonblank and n_nonblank <= max(1, median_nonblank / 2)
    return is_short and not (n_nonblank > 1 and is_typed_string(nonblank[0]))


def _is_header(cells: list[str], body: _Rows, known_names: set[str], hints: TableHints) -> bool:
    """Return whether the first row is a header: unlike both `body` and the training data."""
    names = set(map(normalize_text, cells))
    has_known_text_name = not all(map(is_typed_string, names & known_names))
    if has_known_text_name or (known_names and known_names <= names):
        return True
    if not body:
        return not any(is_typed_string(cell) or hints.is_known_string(cell) for cell in cells)
    if not hints.n_columns and cells == list(map(str, range(len(cells)))):
        return True  # These are pandas' default column names.
    return _is_unlike_body(cells, body, hints)


def _is_unlike_body(cells: list[str], body: _Rows, hints: TableHints) -> bool:
    """Compare each cell of the first row with the column below it."""
    first_column = 1 if _has_row_names(cells, body) else 0
    columns = _transpose_rows([row[first_column:] for row in body if row != cells], len(cells))
    is_repeated = []  # One flag per non-missing cell.
    fits_typed_column = []  # One flag per such cell above numbers or dates.
    fits_categorical_column = []  # One flag per such cell above a low-cardinality column.
    for cell, column in zip(map(str.strip, cells), columns, strict=True):
        if is_missing_token(cell):
            continue
        is_repeated.append(column.count(cell) > 1 or hints.is_known_string(cell))
        if _is_typed_column(column):
            fits_typed_column.append(is_typed_string(cell) or is_repeated[-1])
        if _is_low_cardinality(column):
            fits_categorical_column.append(cell in column)
    if not fits_typed_column:
        return bool(is_repeated) and not any(is_repeated)
    if hints.n_columns:  # The model's column names are absent, so require a majority of misfits.
        return 2 * sum(fits_typed_column) < len(fits_typed_column)
    if not all(fits_typed_column):
        return True
    # Even if the other names are years, a categorical column's name is not one of its categories.
    return bool(fits_categorical_column) and not any(fits_categorical_column)


def _has_row_names(header: list[str], body: _Rows) -> bool:
    """Detect R's `write.table` output, whose rows start with a unique name that has no header."""
    is_wider = all(len(row) == len(header) + 1 for row in body) and any(row[-1] for row in body)
    return is_wider and len(header) > 1 and len({row[0] for row in body}) == len(body)


def _is_extra_header(cells: list[str], body: _Rows, hints: TableHints) -> bool:
    """Return whether a row has no data values, and has labels where `body` allows none."""
    if any(map(is_typed_string, cells)):
        return False
    columns = _transpose_rows(body, max(len(cells), len(body[0])))
    is_misfit = []  # One flag per label: whether it is above numbers, dates or a few categories.
    for cell, column in zip(map(str.strip, cells), columns, strict=False):
        if is_missing_token(cell):
            continue
        if cell in column or hints.is_known_string(cell):
            return False
        is_misfit.append(_is_typed_column(column) or _is_low_cardinality(column))
    n_typed_columns = sum(map(_is_typed_column, columns))
    if sum(is_misfit) == 1:  # One label may be a rare category, or a sentinel beside an identifier.
        return all(is_misfit) and len(columns) > 1 and n_typed_columns > 0
    n_typed_misfits = sum(
        _is_typed_column(column) and not is_missing_token(cell.strip())
        for cell, column in zip(cells, columns, strict=False)
    )
    return any(is_misfit) and (all(is_misfit) or 2 * n_typed_misfits > max(2, n_typed_columns))


def _transpose_rows(rows: _Rows, width: int) -> list[list[str]]:
    """Return the first `width` columns with stripped cells. Short rows are not padded."""
    return [[row[index].strip() for row in rows if index < len(row)] for index in range(width)]


def _is_typed_column(column: list[str]) -> bool:
    """Return whether most sampled non-missing cells are numbers or dates."""
    cells = [cell for cell in column[:_TYPE_SAMPLE_ROWS] if not is_missing_token(cell)]
    return 2 * sum(map(is_typed_string, cells)) > len(cells)


def _is_low_cardinality(column: list[str]) -> bool:
    """Return whether the column has at least ten cells per distinct value."""
    return 0 < 10 * len(set(column)) <= len(column)
