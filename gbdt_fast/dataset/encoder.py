"""Convert typed batches, or a few records, to the feature matrix that a schema defines."""

import datetime
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.categories import UNSEEN
from gbdt_fast.dataset.column import CATEGORY, DATE, NUMBER, Column
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.schema_violations import SchemaViolationCollector
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import Matrix
from gbdt_fast.errors import InputError
from gbdt_fast.io.cell_parsing import parse_cell
from gbdt_fast.io.column_values import (
    Batch,
    DictionaryArray,
    convert_objects,
    count_batch_rows,
    is_blank,
    is_large_integer,
    take_values,
    to_dictionary_array,
    to_floats,
    to_naive_time,
)
from gbdt_fast.io.source import Source
from gbdt_fast.io.table import make_unparsed_key

_ABSENT = object()
"""Stands for a key that a record lacks, as opposed to a value of None."""


class Encoder:
    """Converts the batches of one pass over `source` to features, and collects schema violations.

    `source_names` has the name in `source` of each schema column, as `match_columns` returns it.
    """

    def __init__(
        self,
        schema: Schema,
        source: Source,
        source_names: Sequence[str | None],
        n_threads: int,
        on_unknown: str,
    ) -> None:
        self._schema = schema
        self._source_names = source_names
        self._n_threads = n_threads
        self.violations = SchemaViolationCollector(schema, on_unknown)
        self._sparse_matrix = None
        if source.sparse_matrix is not None:
            self._sparse_matrix = _select_sparse_columns(schema, source, source_names)

    def encode(
        self, batch: Batch, rows: Array | slice
    ) -> tuple[Matrix, dict[int, TokenizedColumn]]:
        """Return the features of `rows` of `batch`, and the tokens of their free-text columns.

        `rows` is an array of row indices, or `slice(None)` for all rows.
        """
        schema = self._schema
        if self._sparse_matrix is not None:
            matrix = self._sparse_matrix if isinstance(rows, slice) else self._sparse_matrix[rows]
            self.violations.record_sparse_batch(matrix)
            return schema.append_derived_features(matrix), {}
        n_rows = count_batch_rows(batch) if isinstance(rows, slice) else len(rows)
        encoded_columns = [np.broadcast_to(np.nan, n_rows)] * len(self._source_names)
        tokenized_columns: dict[int, TokenizedColumn] = {}
        for index, (name, column) in enumerate(
            zip(self._source_names, schema.columns, strict=True)
        ):
            if name is None or column.unused_reason:
                continue
            if column.kind != CATEGORY:
                encoded_columns[index] = to_floats(batch[name][rows])
            elif column.categories:
                values = to_dictionary_array(take_values(batch[name], rows))
                encoded_columns[index] = self._encode_categories(index, values)
                if column.is_text:
                    tokenized_columns[index] = TokenizedColumn.from_strings(values)
        self.violations.record_batch(encoded_columns)
        features = schema.append_derived_features(
            encoded_columns, tokenized_columns, self._n_threads
        )
        self._fill_sentinel_indicators(features, batch, rows)
        return features, tokenized_columns

    def _encode_categories(self, index: int, values: DictionaryArray) -> Array:
        """Return the float32 category codes of column `index`, with NaN for missing values."""
        column = self._schema.columns[index]
        get_code: Callable[[Any], float] = column.get_code
        if values.verbatim and column.category_index.has_verbatim_categories:
            values = values.verbatim
            get_code = functools.partial(_get_code_or_nan, column)
        code_table = np.fromiter(map(get_code, values.dictionary), np.float32)
        if (is_unseen := code_table == UNSEEN).any():
            counts = values.count_values()
            for entry in np.flatnonzero(is_unseen & (counts > 0)):
                value = values.dictionary[entry]
                self.violations.record_unseen(index, value, int(counts[entry]))
                code_table[entry] = column.get_unseen_code(value)
        return values.decode(code_table, np.float32("nan"))

    def _fill_sentinel_indicators(
        self, features: Matrix, batch: Batch, rows: Array | slice
    ) -> None:
        """Set each `SentinelIndicator` in `features` from the unparsed cells of `batch`."""
        for index, feature in self._schema.sentinel_features.items():
            if unparsed := batch.get(make_unparsed_key(self._source_names[index] or "")):
                column = self._schema.columns[index]
                sentinels = column.parse_format.sentinels
                unseen_code = self._schema.get_sentinel_indicator(index).get_unseen_code(column)
                code_table = [
                    sentinels.index(text) + 1 if text in sentinels else unseen_code
                    for text in unparsed.dictionary
                ]
                features[feature] = unparsed.decode(code_table, 0.0)[rows]


def try_encode_records(
    schema: Schema, records: Sequence[Mapping[Any, Any]], on_unknown: str
) -> Matrix | None:
    """Encode a few dicts without building a table. Return None if any value needs a `TableScan`."""
    violations = SchemaViolationCollector(schema, on_unknown)
    rows = []
    for record in records:
        row = []
        for index, column in enumerate(schema.columns):
            if column.unused_reason:
                row.append(math.nan)
                continue
            value = _try_encode_value(column, record.get(column.name, _ABSENT))
            if value is None:
                return None
            if value == UNSEEN and column.kind == CATEGORY:
                violations.record_unseen(index, record[column.name], 1)
                value = column.get_unseen_code(record[column.name])
            row.append(value)
        rows.append(row)
    matrix = np.array(rows, np.float64)
    violations.record_batch(matrix.T)
    violations.report_violations()
    tokenized_columns = {
        index: TokenizedColumn.from_strings(
            to_dictionary_array(convert_objects(name, (record[name] for record in records)))
        )
        for index, name in schema.text_columns.items()
    }
    return schema.append_derived_features(matrix, tokenized_columns)


def _get_code_or_nan(column: Column, value: Any) -> float:
    """Return the category code, or NaN for a blank that is not a category of an imported model."""
    if not is_blank(value):
        return column.get_code(value)
    code = column.get_code(value) if isinstance(value, str) else UNSEEN
    return math.nan if code == UNSEEN else code


def _try_encode_value(column: Column, value: Any) -> float | None:
    """Return the feature value of one cell, or None if only a `TableScan` can convert it."""
    if value is None:
        return math.nan
    if column.kind == CATEGORY and isinstance(value, str | int | float):
        return _get_code_or_nan(column, value)
    if isinstance(value, str):
        # If the two locale formats disagree, the table parser must resolve the ambiguity.
        parsed, alternate = parse_cell(value, column.parse_format)
        return parsed if parsed == alternate else None
    if column.kind == NUMBER and isinstance(value, float | np.floating):
        return float(value)
    if column.kind == NUMBER and isinstance(value, int | np.integer):
        is_exact = not isinstance(value, np.timedelta64) and not is_large_integer(value)
        return float(value) if is_exact else None
    # pandas' NaT is a `datetime.date` that is unequal to itself.
    if column.kind == DATE and isinstance(value, datetime.date) and value == value:
        time = to_naive_time(value, column.parse_format.is_legacy)
        return float(to_floats(np.array([time], "datetime64[us]"))[0])
    return None


def _select_sparse_columns(
    schema: Schema, source: Source, source_names: Sequence[str | None]
) -> Matrix:
    """Return the sparse matrix of `source` in schema order, with zeros for absent columns."""
    if not schema.is_numeric:
        raise InputError("the model has category or date columns, which sparse data cannot hold")
    if schema.treats_absent_as_missing:
        raise InputError(
            "XGBoost reads the absent entries of sparse data as missing, not as "
            "0; pass dense data with NaN"
        )
    matrix = source.sparse_matrix
    n_rows, n_columns = matrix.shape
    if source_names == source.names[:n_columns]:
        return matrix
    # Absent columns get the index `n_columns`, which is an extra, empty column of `padded`.
    indices = [source.column_indices.get(name or "", n_columns) for name in source_names]
    padded = type(matrix)((matrix.data, matrix.indices, matrix.indptr), (n_rows, n_columns + 1))
    return padded[:, np.minimum(indices, n_columns)]
