"""Resolve and read the metadata columns: the target, weights, offsets, queries, groups and time.

A metadata argument, such as `weight=...`, refers to table columns or supplies the values itself.
`metadata_name` is the name of such an argument.
"""

import enum
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.events import encode_events
from gbdt_fast.dataset.metadata_encoding import (
    MetadataValues,
    build_metadata,
    compute_offset,
    validate_metadata_values,
    validate_rows,
)
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.io.cell_parsing import NUMBER, TEXT, ColumnFormat
from gbdt_fast.io.column_names import match_names, resolve_column_name, resolve_column_names
from gbdt_fast.io.column_values import (
    Batch,
    ColumnValues,
    DictionaryArray,
    concatenate_values,
    count_batch_rows,
    count_column_rows,
    get_utc_values,
    is_missing,
    take_values,
)
from gbdt_fast.io.in_memory import convert_column
from gbdt_fast.io.source import Source
from gbdt_fast.io.table import TypedTable, make_utc_key
from gbdt_fast.io.type_inference import (
    INFER_FEATURE_TYPE,
    INFER_IN_MEMORY_TARGET_TYPE,
    INFER_LABEL_TYPE,
    INFER_TARGET_TYPE,
)
from gbdt_fast.io.units import BOOLEAN_UNIT
from gbdt_fast.metadata_columns import METADATA_COLUMN_SPECS, MetadataType
from gbdt_fast.objectives.metadata import Metadata, MultiOutputTarget

type _ColumnInput = str | float | ColumnValues
"""The origin of one metadata column: a table column's name, a scalar for all rows, or an array."""


class _DropReason(enum.Enum):
    """Why a row is dropped. Each value completes the phrase "dropped 3 rows with"."""

    MISSING_TARGET = "a missing target"
    ZERO_WEIGHT = "a weight of zero"


def is_column_reference(metadata_name: str, argument: Any) -> bool:
    """Return whether `argument` is a column name or index, rather than the values themselves."""
    if not isinstance(argument, str | numbers.Integral):
        return False
    return not is_scalar_value(metadata_name, argument)


def is_scalar_value(metadata_name: str, argument: Any) -> bool:
    """Return whether `argument` is a number to broadcast to every row."""
    return (
        isinstance(argument, numbers.Real)
        and METADATA_COLUMN_SPECS[metadata_name].value_type == MetadataType.NUMERIC
    )


def list_referenced_columns(metadata_columns: Mapping[str, Any]) -> list[str]:
    """Return the column names that the arguments in `metadata_columns` refer to."""
    return [
        column
        for metadata_name, argument in metadata_columns.items()
        for column in _split_argument(metadata_name, argument)
        if isinstance(column, str)
    ]


def make_format_key(metadata_name: str, index: int) -> str:
    """Return the key in `Schema.metadata_formats` for column `index` of a metadata argument."""
    return f"{metadata_name} {index + 1}" if index else metadata_name


def _split_argument(
    metadata_name: str, argument: Any, table_names: Sequence[str] = ()
) -> list[Any]:
    """Split `argument` into one entry per column. Only the target and the time can have several."""
    if argument is None:
        return []
    match METADATA_COLUMN_SPECS[metadata_name].value_type:
        case MetadataType.LABEL:
            return _split_target_argument(argument, table_names)
        case MetadataType.TIME:
            return _split_time_argument(metadata_name, argument, table_names)
        case _:
            return [argument]


def _split_target_argument(argument: Any, table_names: Sequence[str]) -> list[Any]:
    """Split a multi-output target into its columns.

    A list of distinct strings is a list of column names, unless none of them is in `table_names`.
    It is then one column of class labels.
    """
    if type(argument).__name__ == "Index":  # A pandas Index, detected without importing pandas.
        argument = argument.tolist()
    if isinstance(argument, list | tuple) and argument:
        if np.ndim(argument[0]):
            argument = np.array(argument, object)
        elif all(isinstance(x, str) for x in argument) and len(set(argument)) == len(argument):
            is_name_list = not table_names or match_names(argument, table_names)
            return list(argument) if is_name_list else [argument]
    if len(getattr(argument, "shape", ())) != 2 or argument.shape[1] < 2:
        return [argument]
    if hasattr(argument, "columns"):
        return [argument[name] for name in getattr(argument, "column_names", argument.columns)]
    return list(np.asarray(argument.toarray() if hasattr(argument, "toarray") else argument).T)


def _split_time_argument(
    metadata_name: str, argument: Any, table_names: Sequence[str]
) -> list[Any]:
    """Split a list of column names or of arrays. Any other `argument` is a single column."""
    if not isinstance(argument, list | tuple) or not argument:
        return [argument]
    if not isinstance(argument[0], str):
        return list(argument) if np.ndim(argument[0]) else [argument]
    if table_names and isinstance(argument, list) and len(argument) == 1:
        # A single string may be a comma-separated list of names, as from the command line.
        return resolve_column_names(argument, table_names, metadata_name)
    return list(argument)


class MetadataReader:
    """Collects the metadata columns of `source` batch by batch, and decides which rows to drop."""

    def __init__(
        self, source: Source, metadata_columns: Mapping[str, Any], data: Any, event_value: object
    ) -> None:
        self._event_value = event_value
        self._source = source
        self._inputs: dict[str, list[_ColumnInput]] = {
            metadata_name: [
                self._resolve_input(metadata_name, column)
                for column in _split_argument(metadata_name, argument, source.names)
            ]
            for metadata_name, argument in metadata_columns.items()
            if argument is not None
        }
        targets = _split_argument("target", metadata_columns.get("target"), source.names)
        self.target_series_names = list(map(_get_series_name, targets))
        """The names of the targets that were passed as the columns of a dataframe."""
        self._is_boolean_target = [_has_boolean_dtype(target, data) for target in targets]
        self._batches: list[MetadataValues] = []
        self.n_input_rows = 0
        """The number of rows in the latest pass, including dropped rows."""
        self.warnings: list[str] = []

    def _resolve_input(self, metadata_name: str, argument: Any) -> _ColumnInput:
        if is_column_reference(metadata_name, argument):
            return resolve_column_name(argument, self._source.names, metadata_name)
        if is_scalar_value(metadata_name, argument):
            return float(argument)
        return get_utc_values(convert_column(metadata_name, argument))

    @property
    def column_names(self) -> dict[str, list[str | None]]:
        """The column names of each metadata argument, with None for an array or a scalar."""
        return {
            metadata_name: [column if isinstance(column, str) else None for column in inputs]
            for metadata_name, inputs in self._inputs.items()
        }

    @property
    def non_feature_columns(self) -> list[str]:
        """The table columns that are metadata only. Time columns can also be features."""
        return [
            name
            for metadata_name, names in self.column_names.items()
            if METADATA_COLUMN_SPECS[metadata_name].value_type != MetadataType.TIME
            for name in names
            if name
        ]

    def build_type_requests(
        self, training_formats: Mapping[str, ColumnFormat], may_be_regression: bool
    ) -> dict[str, ColumnFormat | str]:
        """Return each metadata column's format in `training_formats`, or else a type to infer."""
        if self._source.is_file:
            target_request = INFER_TARGET_TYPE if may_be_regression else INFER_LABEL_TYPE
        else:
            target_request = INFER_IN_MEMORY_TARGET_TYPE if may_be_regression else TEXT
        default_requests = {
            MetadataType.LABEL: target_request,
            MetadataType.NUMERIC: NUMBER,
            MetadataType.KEY: TEXT,
            MetadataType.TIME: INFER_FEATURE_TYPE,
        }
        return {
            name: training_formats.get(
                make_format_key(metadata_name, index),
                INFER_LABEL_TYPE
                if metadata_name == "event"
                else default_requests[METADATA_COLUMN_SPECS[metadata_name].value_type],
            )
            for metadata_name, names in self.column_names.items()
            for index, name in enumerate(names)
            if name
        }

    def read_batches(self, table: TypedTable) -> Iterator[tuple[Batch, Array | slice]]:
        """Collect the metadata of `table`, and yield each batch with its rows that are kept."""
        self._batches = []
        self.n_input_rows = 0
        self.warnings = []
        sparse_matrix = self._source.sparse_matrix
        for batch in table:
            n_rows = count_batch_rows(batch) if sparse_matrix is None else sparse_matrix.shape[0]
            row_range = slice(self.n_input_rows, self.n_input_rows + n_rows)
            self.n_input_rows += n_rows
            if any(length < row_range.stop for _, length in self._iter_array_lengths()):
                continue  # Keep counting rows, for the error from `_validate_array_lengths`.
            values = {
                metadata_name: [_slice_input(column, batch, row_range) for column in inputs]
                for metadata_name, inputs in self._inputs.items()
            }
            self._batches.append(values)
            kept_rows = _find_kept_rows(self._find_dropped_rows(values, table))
            yield batch, slice(None) if kept_rows is None else kept_rows
        self._validate_array_lengths()

    @property
    def batch_values(self) -> MetadataValues:
        """The metadata of all rows of the latest batch, not yet validated."""
        return self._batches[-1]

    def compute_batch_offset(self, rows: Array | slice) -> Array | None:
        """Return the offset of `rows` of the latest batch. `finish_pass` validates it later."""
        with np.errstate(all="ignore"):
            offset = compute_offset(self.batch_values)
        return None if offset is None else offset[rows]

    def finish_pass(self, table: TypedTable) -> Metadata:
        """Validate and return the metadata that `read_batches` collected from `table`."""
        self._validate_parsed_cells(table)
        values = self._concatenate_batches()
        dropped_rows = self._find_dropped_rows(values, table)
        kept_rows = _find_kept_rows(dropped_rows)
        if kept_rows is not None:
            self._record_drop_warnings(dropped_rows)
            values = {
                metadata_name: [take_values(column, kept_rows) for column in columns]
                for metadata_name, columns in values.items()
            }
        if "event" in values:
            values["event"] = [encode_events(values["event"][0], self._event_value)]
        self._validate_values(values, kept_rows)
        if values.get("target"):
            values["target"] = [self._assemble_target(values["target"], table)]
        n_rows = self.n_input_rows if kept_rows is None else len(kept_rows)
        return build_metadata(n_rows, values, kept_rows)

    def _concatenate_batches(self) -> MetadataValues:
        """Concatenate the collected batches, and release them."""
        values: MetadataValues = {
            metadata_name: [
                concatenate_values([batch[metadata_name][index] for batch in self._batches])
                for index in range(len(inputs))
            ]
            for metadata_name, inputs in self._inputs.items()
        }
        self._batches = []
        return values

    def _validate_parsed_cells(self, table: TypedTable) -> None:
        """Raise an error for unparsed cells. In a target column, only warn."""
        for metadata_name, names in self.column_names.items():
            is_label = METADATA_COLUMN_SPECS[metadata_name].value_type == MetadataType.LABEL
            for name in names:
                if name not in table.parsers:
                    continue
                unparsed = table.parsers[name].summarize_unparsed_cells()
                if not unparsed:
                    continue
                location = self._source.describe_row_location(unparsed.first_row)
                message = f"column {name!r} {unparsed.message} ({location})"
                if not is_label:
                    hint = "; it must be 0 or 1" if metadata_name == "event" else ""
                    raise InputError(message + hint)
                self.warnings.append(f"{message}; they are treated as missing")

    def _validate_values(self, values: MetadataValues, source_rows: Array | None) -> None:
        """Check every column. Only a multi-output target may have missing values."""
        for metadata_name, names in self.column_names.items():
            columns = values[metadata_name]
            for column, name in zip(columns, names, strict=True):
                display_name = f"{metadata_name} {name!r}" if name else metadata_name
                if metadata_name != "target" or len(columns) == 1:
                    message = f"{display_name} is missing (NaN)"
                    validate_rows(is_missing(column), message, source_rows)
                validate_metadata_values(metadata_name, display_name, column, source_rows)

    def _assemble_target(self, columns: list[Any], table: TypedTable) -> Any:
        """Return the only target column, or a `MultiOutputTarget` of all `columns`."""
        column_names = self.column_names["target"]
        columns = [
            _restore_booleans(column, table.formats.get(name or ""), is_boolean)
            for column, name, is_boolean in zip(
                columns, column_names, self._is_boolean_target, strict=True
            )
        ]
        if len(columns) == 1:
            return columns[0]
        names = [
            column_name or series_name
            for column_name, series_name in zip(column_names, self.target_series_names, strict=True)
        ]
        return MultiOutputTarget(columns, names)

    def _iter_array_lengths(self) -> Iterator[tuple[str, int]]:
        """Yield the metadata name and the length of each column that was passed as an array."""
        for metadata_name, inputs in self._inputs.items():
            for column in inputs:
                if not isinstance(column, str | float):
                    yield metadata_name, count_column_rows(column)

    def _validate_array_lengths(self) -> None:
        for metadata_name, length in self._iter_array_lengths():
            if length == self.n_input_rows:
                continue
            message = (
                f"{metadata_name} has {format_count(length, 'value')}, but the data has "
                f"{format_count(self.n_input_rows, 'row')}"
            )
            if metadata_name == "target" and length < len(self._source.names):
                message += "; for a multi-output target, pass a list of distinct column names"
            raise InputError(message)

    def _find_dropped_rows(
        self, values: MetadataValues, table: TypedTable
    ) -> dict[_DropReason, Array]:
        """Return a mask of the rows to drop, for each reason that applies to this input.

        A row without any target is dropped if the target is multi-output, a column of a file, or a
        column of strings that are parsed. Otherwise a missing target is an error.
        """
        masks = {}
        target_names = self.column_names.get("target", [None])
        name = target_names[0]
        is_parsed = name in table.parsers and table.formats[name].kind != TEXT
        if len(target_names) > 1 or (self._source.is_file and name) or is_parsed:
            missing_masks = list(map(is_missing, values["target"]))
            masks[_DropReason.MISSING_TARGET] = np.all(missing_masks, axis=0)
        if "weight" in values and isinstance(values["weight"][0], np.ndarray):
            masks[_DropReason.ZERO_WEIGHT] = values["weight"][0] == 0
        return masks

    def _record_drop_warnings(self, dropped_rows: Mapping[_DropReason, Array]) -> None:
        for reason, mask in dropped_rows.items():
            # Zero weights in in-memory data are taken as deliberate, unless all weights are zero.
            is_deliberate = (
                reason is _DropReason.ZERO_WEIGHT and not self._source.is_file and not mask.all()
            )
            if mask.any() and not is_deliberate:
                count = format_count(int(mask.sum()), "row")
                self.warnings.append(f"dropped {count} with {reason.value}")


def _has_boolean_dtype(target: Any, data: Any) -> bool:
    """Return whether `target`, a series or the name of a column of `data`, is typed as boolean."""
    is_eager_frame = hasattr(data, "shape") and hasattr(data, "columns")
    if (
        isinstance(target, str)
        and is_eager_frame
        and target in getattr(data, "column_names", data.columns)
    ):
        target = data[target]
    return "bool" in str(getattr(target, "dtype", getattr(target, "type", ""))).lower()


def _get_series_name(values: Any) -> str | None:
    name = getattr(values, "name", None)
    return name if isinstance(name, str) else None


def _slice_input(column: _ColumnInput, batch: Batch, row_range: slice) -> ColumnValues:
    """Return the values of `column` for `batch`, which spans `row_range` of the table."""
    if isinstance(column, float):
        return np.full(row_range.stop - row_range.start, column)
    if isinstance(column, str):
        utc_key = make_utc_key(column)
        return batch[utc_key if utc_key in batch else column]
    return take_values(column, row_range)


def _find_kept_rows(dropped_rows: Mapping[_DropReason, Array]) -> Array | None:
    """Return the indices of the rows that no mask drops, or None if all rows are kept."""
    if not dropped_rows:
        return None
    is_dropped = np.logical_or.reduce(list(dropped_rows.values()))
    return np.flatnonzero(~is_dropped) if is_dropped.any() else None


def _restore_booleans(target: Any, column_format: ColumnFormat | None, is_boolean: bool) -> Any:
    """Convert a `target` of parsed or nullable booleans from floats back to booleans."""
    is_parsed = column_format is not None and column_format.unit == BOOLEAN_UNIT
    is_nullable = is_boolean and isinstance(target, np.ndarray) and target.dtype.kind == "f"
    if not (is_parsed or is_nullable):
        return target
    if not np.isin(target[target == target], (0, 1)).all():
        return target
    codes = np.nan_to_num(target, nan=-1).astype(np.int8)
    return codes > 0 if (codes >= 0).all() else DictionaryArray([False, True], codes)
