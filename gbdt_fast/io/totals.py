"""Find a table's totals row by arithmetic, whatever its label and position.

Each `values` is a matrix of numeric columns, with NaN for the cells that are not numbers.
"""

import numpy as np
import polars as pl

from gbdt_fast.engine.arrays import Array
from gbdt_fast.io.cell_parsing import NUMBER, ColumnFormat
from gbdt_fast.io.column_values import DictionaryArray
from gbdt_fast.io.string_batch import StringBatch

_RELATIVE_TOLERANCE = 1e-3
"""Exported cells are rounded, so their sum can differ from the exported total."""

_SUBTOTAL_TOLERANCE = 1e-6
"""A subtotal is an error and has many possible positions, so it must match more closely."""

_MIN_TERMS = 10
"""A row is a total if its sums have this many terms, plus as many per number that is not a sum."""

_EDGE_ROWS = 32
"""The rows at each end of a block that `may_have_totals` samples."""

_MERGED_ROWS = 64
"""`merge_ordinary_rows` leaves about this many runs."""

_MAX_SEARCHED_COLUMNS = 6
"""`may_have_totals` also samples the largest cell of at most this many evenly spaced columns."""


def parse_numbers(frame: pl.DataFrame, prefers_decimal_comma: bool) -> Array:
    """Convert a frame to `values`. Each column has the decimal separator that parses most cells."""
    values = np.empty(frame.shape, order="F")
    for index, column in enumerate(frame):
        if column.dtype == pl.String:
            strings = DictionaryArray(column.fill_null("").to_list(), np.arange(frame.height))
            parsed = StringBatch(strings).parse_strings(ColumnFormat(NUMBER)).values
            candidates = parsed[::-1] if prefers_decimal_comma else parsed
            values[:, index] = candidates[np.isnan(candidates).sum(axis=1).argmin()]
        else:
            values[:, index] = column.to_numpy()
    values[np.isinf(values)] = np.nan
    return values


@np.errstate(all="ignore")
def may_have_totals(
    frame: pl.DataFrame, is_first: bool, is_last: bool, prefers_decimal_comma: bool
) -> bool:
    """Test a sample of a block's rows, so that most files need no pass to sum their columns."""
    if frame.height <= 2 * _EDGE_ROWS:
        return frame.height > 0
    columns = frame.get_columns()[:: 1 + frame.width // _MAX_SEARCHED_COLUMNS]
    sizes = (column.str.len_bytes() if column.dtype == pl.String else column for column in columns)
    edge_rows = np.arange(-_EDGE_ROWS, _EDGE_ROWS) % frame.height
    rows = [*np.sort(edge_rows).tolist(), *(size.arg_max() or 0 for size in sizes)]
    values = parse_numbers(frame[rows], prefers_decimal_comma)
    end = len(edge_rows)
    magnitudes = np.nan_to_num(np.abs(values))
    inner = magnitudes[2 : end - 2]
    ratios = magnitudes * np.count_nonzero(inner, axis=0) / inner.sum(axis=0)
    # A sum of signed values, or a subtotal, is smaller than a sum of as many rows as the block's.
    is_outlier = 2 * (ratios > 5).sum(axis=1) > np.isfinite(values).sum(axis=1)
    return bool(
        (ratios > frame.height / 4).any()
        or (is_first and is_outlier[0])
        or (is_last and is_outlier[end - 2 : end].any())
        or find_subtotal_row(values[:end]) is not None
    )


def merge_ordinary_rows(values: Array, line_indices: Array) -> tuple[Array, Array]:
    """Shrink a block by summing runs of the rows that are neither at an end nor the largest."""
    n_rows = len(values)
    if n_rows <= _MERGED_ROWS:
        return values, line_indices
    numbers = np.nan_to_num(values)
    kept_rows = np.add.outer([0, *np.abs(numbers).argmax(axis=0)], range(-2, 3)).ravel() % n_rows
    starts = np.union1d(kept_rows, np.arange(0, n_rows, n_rows // _MERGED_ROWS))
    has_numbers = np.logical_or.reduceat(values == values, starts)
    return np.where(has_numbers, np.add.reduceat(numbers, starts), np.nan), line_indices[starts]


@np.errstate(all="ignore")
def find_summary_rows(values: Array, n_rows: int) -> list[int]:
    """Return the rows that equal the sum of the others, and an adjacent row of means.

    `n_rows` is the row count before `merge_ordinary_rows`.
    """
    numbers = np.nan_to_num(values)
    for total in np.unique(np.abs(numbers).argmax(axis=0)):
        means = values[total] / n_rows
        excess = numbers.sum(axis=0) - 2 * values[total]
        rows = np.flatnonzero((numbers == numbers[total]).all(axis=1)).tolist()
        for row in {total - 1, total + 1} - {-1, len(values)}:
            is_mean = np.isclose(values[row], means, 0.25) & np.isclose(values[row], excess, 0.01)
            if 2 * is_mean.sum() >= np.isfinite(values[row]).sum() > 0:
                rows.append(row)
        terms = np.delete(numbers, rows, axis=0)
        summary = terms.sum(axis=0), np.abs(terms).max(axis=0, initial=0), (terms != 0).sum(axis=0)
        if _is_total(values[total], *summary, _RELATIVE_TOLERANCE, len(values) - 1 in rows):
            return rows
    return []


@np.errstate(all="ignore")
def find_subtotal_row(values: Array) -> int | None:
    """Return a row that shows that there are subtotals: the first, the last, or their total."""
    # Small groups are weak evidence, but subtotals double the sum beside a grand total.
    is_grand_total = np.isclose(3 * values, np.nansum(values, axis=0), _SUBTOTAL_TOLERANCE, atol=0)
    is_grand_total &= (is_grand_total.sum(axis=0) == 1) & (
        np.abs(values) == np.fmax.reduce(np.abs(values))
    )
    is_grand_total &= np.count_nonzero(np.nan_to_num(values), axis=0) > _MIN_TERMS
    if (rows := np.flatnonzero(2 * is_grand_total.sum(axis=1) > max(2, values.shape[1]))).size:
        return int(rows[0])
    for rows in (np.arange(len(values)), np.arange(len(values))[::-1]):
        numbers = np.nan_to_num(values[rows])
        running = numbers.cumsum(0), np.maximum.accumulate(abs(numbers)), (numbers != 0).cumsum(0)
        sums, maxima, counts = (array[:-1] for array in running)
        is_total = _is_total(values[rows[1:]], sums, maxima, counts, _SUBTOTAL_TOLERANCE)
        if is_total.any():
            return int(rows[1 + is_total.argmax()])
    return None


def _is_total(
    rows: Array, sums: Array, maxima: Array, counts: Array, tolerance: float, is_last: bool = False
) -> Array:
    """Return whether each row matches `sums` too well for a coincidence.

    `maxima` are the largest magnitudes of the summed terms, and `counts` count the nonzero terms.
    One small integer sum is evidence only in the last row, because counts often match by chance.
    """
    is_sum = np.abs(rows - sums) <= tolerance * np.abs(sums)
    # A number within the range of a signed column can equal the column's sum by chance.
    n_terms = (counts * (is_sum & (np.abs(rows) > 2 * maxima))).sum(axis=-1)
    is_small_integer = (rows == np.round(rows)) & (np.abs(rows) < 1 / _RELATIVE_TOLERANCE)
    is_conclusive = is_last | (is_sum.sum(axis=-1) > 1) | (is_sum & ~is_small_integer).any(axis=-1)
    return is_conclusive & np.asarray(
        n_terms >= _MIN_TERMS * (1 + (np.isfinite(rows) & ~is_sum).sum(axis=-1))
    )
