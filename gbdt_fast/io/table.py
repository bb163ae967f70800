"""Open any input and iterate over it as batches of typed columns."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.io.batch_cache import BatchCache
from gbdt_fast.io.cell_parsing import (
    DATE,
    NUMBER,
    TEXT,
    ColumnFormat,
    get_unit_factor,
)
from gbdt_fast.io.column_names import resolve_column_names
from gbdt_fast.io.column_parser import ColumnParser, describe_ambiguity
from gbdt_fast.io.column_values import (
    Batch,
    DictionaryArray,
    ZonedTimes,
    count_batch_rows,
    get_utc_values,
    infer_native_dtype,
    starts_with_large_integer,
    to_canonical_string,
    to_dictionary_array,
)
from gbdt_fast.io.in_memory import MemorySource, open_in_memory
from gbdt_fast.io.source import MAX_COLUMNS, ReadOptions, RequestedColumns, Source, TableHints
from gbdt_fast.io.string_batch import StringBatch, may_hold_compact_dates
from gbdt_fast.io.type_inference import (
    INFER_FEATURE_TYPE,
    FormatSelection,
    TypeInferenceStats,
    select_formats,
    update_locale_formats,
)
from gbdt_fast.io.units import HOURS_MINUTES_UNIT
from gbdt_fast.settings import ColumnKey, Settings

SEMICOLON_LOCALE = {"delimiter": ";"}
"""The `locale_defaults` entry for a semicolon-delimited training file.

Such files usually have decimal commas.
"""


def open_source(data: Any, options: ReadOptions, hints: TableHints = TableHints()) -> Source:  # noqa: B008
    """Open one or more paths, or an in-memory table."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        from gbdt_fast.io import files  # Deferred, because it imports Polars.

        source = files.open_files(files.expand_paths(paths), options, hints)
    else:
        source = open_in_memory(data)
    if len(source.names) > MAX_COLUMNS + 2:  # LibSVM files add `label` and `qid`.
        raise InputError(
            f"the table has {len(source.names):,} columns; the limit is {MAX_COLUMNS:,}"
        )
    return source


class ColumnSelection(NamedTuple):
    """The settings that select feature columns and override their inferred types."""

    features: Sequence[ColumnKey] | None = None
    drop: Sequence[ColumnKey] | None = None
    numeric_features: Sequence[ColumnKey] | None = None
    categorical_features: Sequence[ColumnKey] | None = None
    text_features: Sequence[ColumnKey] | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> ColumnSelection:
        """Extract the column selection from `settings`."""
        return cls(
            settings.features,
            settings.drop,
            settings.numeric_features,
            settings.categorical_features,
            settings.text_features,
        )


def build_type_requests(names: Sequence[str], selection: ColumnSelection) -> dict[str, str]:
    """Map each selected column to its forced kind, or else to `INFER_FEATURE_TYPE`."""
    requests = dict.fromkeys(names, INFER_FEATURE_TYPE)
    for setting, columns, kind in (
        ("numeric_features", selection.numeric_features, NUMBER),
        ("categorical_features", selection.categorical_features, TEXT),
        ("text_features", selection.text_features, TEXT),
    ):
        requests |= dict.fromkeys(resolve_column_names(columns, names, setting), kind)
    if selected := set(resolve_column_names(selection.features, names, "features")):
        requests = {name: kind for name, kind in requests.items() if name in selected}
    for name in resolve_column_names(selection.drop, names, "drop"):
        requests.pop(name, None)
    return requests


def parse_numeric_column(name: str, column: DictionaryArray, source_rows: Array | None) -> Array:
    """Parse a string column as numbers. Raise `InputError` if any cell fails to parse.

    If rows were dropped, `source_rows` maps the remaining ones to their indices in the input.
    """
    table = TypedTable(MemorySource([name], True, lambda *_: column), {name: NUMBER}, ReadOptions())
    numbers = next(iter(table))[name]
    if first_rows := table.parsers[name].first_unparsed_rows:
        text = min(first_rows, key=first_rows.__getitem__)
        row = first_rows[text] if source_rows is None else source_rows[first_rows[text]]
        raise InputError(
            f"the {name} must be numbers for this task, but row {row + 1:,} has {text!r}"
        )
    return np.asarray(numbers)


def make_passthrough_key(name: str) -> str:
    """Return the batch key of a column's original, unparsed values."""
    return "\0" + name


def make_unparsed_key(name: str) -> str:
    """Return the batch key of a column's cells that failed to parse. It is absent if none did."""
    return "\1" + name


def make_utc_key(name: str) -> str:
    """Return the batch key of a zoned column's times in UTC. The column itself has local times."""
    return "\2" + name


class _SourceBatch(NamedTuple):
    raw: Batch
    """The columns as the source yielded them."""
    prepared: Batch
    """The requested columns, with strings that may need parsing wrapped in `StringBatch`."""
    first_row: int


class TypedTable:
    """A re-iterable view of some columns of a `Source`, as batches of typed values.

    `columns` maps each name to its `ColumnFormat`, or to a type request: an `INFER_*` constant or
    a kind. `locale_defaults` are the locale formats of the training table.
    Batches also hold the original values of `passthrough_columns`.
    """

    def __init__(
        self,
        source: Source,
        columns: Mapping[str, ColumnFormat | str],
        options: ReadOptions,
        locale_defaults: Mapping[str, str] = {},
        passthrough_columns: Sequence[str] = (),
    ) -> None:
        self.source = source
        self.locale_defaults = dict(locale_defaults)
        self.formats: dict[str, ColumnFormat] = {}
        """Each column's format. Inference omits numeric arrays, which need no parsing."""
        self.parsers: dict[str, ColumnParser] = {}
        """The parsers of the latest pass."""
        self._type_requests: dict[str, str] = {}
        for name, format_or_request in columns.items():
            if isinstance(format_or_request, ColumnFormat):
                self.formats[name] = format_or_request
            elif format_or_request == TEXT:
                self.formats[name] = ColumnFormat(TEXT)
            else:
                self._type_requests[name] = format_or_request
        self._type_warnings: dict[str, str] = {}
        self._passthrough_columns = passthrough_columns
        locale_options = {NUMBER: options.decimal, DATE: options.date_order}
        self._explicit_locales = {kind: value for kind, value in locale_options.items() if value}
        self._provisional_formats: dict[str, set[ColumnFormat]] = collections.defaultdict(set)
        self._cache: BatchCache | None = None
        self._is_cache_enabled = False
        self._has_final_formats = not self._type_requests
        self._pending_locale_columns = {
            name for name, format_ in self.formats.items() if self._is_locale_pending(format_)
        }

    def __iter__(self) -> Iterator[Batch]:
        if not self._has_final_formats:
            self.resolve_formats(self.collect_type_stats())
        if self._cache is not None and self._cache.is_complete:
            yield from self._cache
        else:
            self.parsers = {}
            cache = BatchCache(self.source.is_file) if self._is_cache_enabled else None
            for batch in self._read_batches(self._build_requested_columns()):
                parsed = self._parse_batch(batch, self.formats)
                if cache is not None:
                    cache.add_batch(parsed)
                yield parsed
            self._cache = cache
        for parser in self.parsers.values():
            parser.validate_locale()

    def collect_type_stats(self) -> dict[str, TypeInferenceStats]:
        """Run the type inference pass.

        Each batch is also parsed with the provisional formats and cached, which saves a second
        parse if the final formats are equivalent.
        """
        type_stats: dict[str, TypeInferenceStats] = {}
        self._cache = BatchCache(self.source.is_file)
        self._is_cache_enabled = True
        plain_format = ColumnFormat(NUMBER)
        for batch in self._read_batches(self._build_requested_columns()):
            for name, request in self._type_requests.items():
                cells = batch.prepared[name]
                is_plain = _is_array_of_kind(cells, "fiu") and not starts_with_large_integer(cells)
                if not is_plain or name in type_stats:
                    type_stats.setdefault(name, TypeInferenceStats(request)).add_batch(cells)
            provisional = self._select_formats(type_stats).formats
            for name in self._type_requests:
                format_ = provisional.get(name, plain_format)
                self._provisional_formats[name].add(format_)
                if format_.kind == TEXT and isinstance(batch.raw[name], StringBatch):
                    # The source parsed this column as numbers and discarded its strings.
                    self._cache.is_complete = False
            self._cache.add_batch(self._parse_batch(batch, self.formats | provisional))
        return type_stats

    def resolve_formats(self, type_stats: Mapping[str, TypeInferenceStats]) -> None:
        """Set the final formats. `type_stats` may cover a larger table that contains this one."""
        selection = self._select_formats(type_stats)
        self._validate_unambiguous(selection)
        self.locale_defaults = selection.locale_defaults
        if self.source.delimiter == ";":
            self.locale_defaults |= SEMICOLON_LOCALE
        self.formats |= selection.formats
        self._has_final_formats = True
        for name, final in selection.formats.items():
            is_category = final.kind == TEXT and type_stats[name].type_request == INFER_FEATURE_TYPE
            if is_category and (cause := type_stats[name].describe_mostly_numeric_text()):
                hint = "list it in `numeric_features` or `categorical_features`"
                self._type_warnings[name] = f"{cause}; {hint}"
            if not all(
                type_stats[name].is_equivalent_format(provisional, final)
                for provisional in self._provisional_formats[name]
            ):
                self._cache = None
            elif name in self.parsers:
                self.parsers[name].format = final

    def collect_warnings(
        self, names: Iterable[str], ignore_sentinels: bool = False, include_unparsed: bool = True
    ) -> list[str]:
        """Describe the unparsed and uncertain cells of the columns `names` in the latest pass."""
        warnings = []
        for name in names:
            messages = []
            if name in self._type_warnings:
                messages = [self._type_warnings[name]]
            elif name in self.parsers:
                messages = self.parsers[name].collect_warnings(ignore_sentinels, include_unparsed)
            warnings += [f"column {name!r} {message}" for message in messages]
        return warnings

    def _select_formats(self, type_stats: Mapping[str, TypeInferenceStats]) -> FormatSelection:
        return select_formats(
            type_stats, self._explicit_locales, self.locale_defaults, self.source.delimiter == ";"
        )

    def _is_locale_pending(self, format_: ColumnFormat) -> bool:
        """Return whether this table's cells may still determine a trained column's locale."""
        if format_.kind == TEXT or format_.kind in self._explicit_locales:
            return False
        if format_.kind == DATE and not format_.locale_format:
            return True
        # A change to or from semicolon delimiters suggests that the file has another locale.
        delimiter = self.source.delimiter
        had_semicolons = SEMICOLON_LOCALE.items() <= self.locale_defaults.items()
        return delimiter is not None and (delimiter == ";") != had_semicolons

    def _build_requested_columns(self) -> RequestedColumns:
        """Return what is known of each column's format, so that a source can use the fast path."""
        decimal = self._explicit_locales.get(NUMBER)
        requested: dict[str, ColumnFormat | None] = dict.fromkeys(
            self._type_requests, ColumnFormat(NUMBER, decimal) if decimal else None
        )
        for name, format_ in self.formats.items():
            is_pending = name in self._pending_locale_columns
            locale_format = "" if is_pending else self._get_locale_format(format_)
            requested[name] = ColumnFormat(format_.kind, locale_format)
        return requested

    def _get_locale_format(self, format_: ColumnFormat) -> str:
        """Return the user's locale format, or else the column's, or else the table's default."""
        kind = format_.kind
        return (
            self._explicit_locales.get(kind)
            or format_.locale_format
            or self.locale_defaults.get(kind, "." if kind == NUMBER else "")
        )

    def _read_batches(self, requested: RequestedColumns) -> Iterator[_SourceBatch]:
        columns = {**requested, **dict.fromkeys(self._passthrough_columns, ColumnFormat(TEXT))}
        first_row = 0
        # Rows can be counted only if at least one column is read.
        for raw in self.source.iter_batches(columns or dict.fromkeys(self.source.names[:1])):
            prepared = {
                name: self._prepare_column(name, raw[name], format_)
                for name, format_ in requested.items()
            }
            yield _SourceBatch(raw, prepared, first_row)
            first_row += count_batch_rows(raw)

    def _prepare_column(self, name: str, cells: Any, format_: ColumnFormat | None) -> Any:
        """Wrap the cells that may need parsing in a `StringBatch`: strings, and yyyymmdd dates."""
        prepared = self._wrap_strings(name, cells, format_)
        numbers = prepared
        if isinstance(prepared, StringBatch) and prepared.fast_format.kind == NUMBER:
            numbers = prepared.fast_values
        if not (_is_array_of_kind(numbers, "fiu") and self._may_hold_dates(name, numbers)):
            return prepared
        if isinstance(cells, np.ndarray | StringBatch):
            return StringBatch(to_dictionary_array(numbers))
        return self._wrap_strings(name, cells, ColumnFormat(DATE))

    def _may_hold_dates(self, name: str, numbers: Array) -> bool:
        if name in self.formats:
            return self.formats[name].kind == DATE
        # A matrix without names stays numeric, so that its model can be exported.
        is_table = self.source.has_names or self.source.is_file
        is_feature = self._type_requests[name] == INFER_FEATURE_TYPE
        return is_table and is_feature and may_hold_compact_dates(numbers)

    def _wrap_strings(self, name: str, cells: Any, format_: ColumnFormat | None) -> Any:
        if isinstance(cells, np.ndarray | StringBatch) or (format_ and format_.kind == TEXT):
            return cells
        if isinstance(cells, DictionaryArray):
            if cells.has_categorical_dtype and self._type_requests.get(name, NUMBER) != NUMBER:
                return cells
            return StringBatch(cells)
        from gbdt_fast.io.polars_series import to_string_batch  # The source has imported Polars.

        return to_string_batch(cells, format_)

    def _parse_batch(self, batch: _SourceBatch, formats: Mapping[str, ColumnFormat]) -> Batch:
        parsed = dict(batch.raw)
        for name in self._passthrough_columns:
            parsed[make_passthrough_key(name)] = get_utc_values(batch.raw[name])
        for name, format_ in formats.items():
            cells = batch.prepared[name]
            if format_.kind == TEXT:
                categories = _encode_strings(get_utc_values(batch.raw[name]), cells)
                parsed[name] = _mask_sentinels(categories, format_.sentinels)
            elif format_.kind == DATE or not _is_array_of_kind(cells, "fiubm"):
                values, unparsed = self._parse_column(name, cells, format_, batch.first_row)
                if isinstance(values, ZonedTimes):
                    parsed[make_utc_key(name)] = values.utc
                    values = values.utc if format_.is_legacy else np.asarray(values)
                parsed[name] = values
                if unparsed is not None:
                    parsed[make_unparsed_key(name)] = unparsed
            elif cells.dtype.kind == "m" and get_unit_factor(format_, HOURS_MINUTES_UNIT) < 1:
                parsed[name] = cells / np.timedelta64(1, "D")  # The column's unit is days.
        return parsed

    def _parse_column(
        self, name: str, cells: Any, format_: ColumnFormat, first_row: int
    ) -> tuple[Array, DictionaryArray | None]:
        if (
            name in self._pending_locale_columns
            and isinstance(cells, StringBatch)
            and cells.is_locale_dependent(format_)
        ):
            self._resolve_pending_locales(name)
        if name not in self.parsers:
            self.parsers[name] = ColumnParser(name, format_.kind in self._explicit_locales)
        format_ = self.formats.get(name, format_)
        format_ = format_._replace(locale_format=self._get_locale_format(format_))
        return self.parsers[name].parse_batch(cells, format_, first_row)

    def _resolve_pending_locales(self, required_column: str) -> None:
        """Scan the source until the pending columns' cells determine their locales, or it ends."""
        formats = {name: self.formats[name] for name in sorted(self._pending_locale_columns)}
        type_stats = {name: TypeInferenceStats(format_.kind) for name, format_ in formats.items()}
        requested = {name: ColumnFormat(format_.kind) for name, format_ in formats.items()}
        for batch in self._read_batches(requested):
            for name, stats in type_stats.items():
                stats.add_batch(batch.prepared[name])
            selection, is_conclusive = update_locale_formats(
                formats, type_stats, self._get_locale_format
            )
            if is_conclusive and required_column in selection.formats:
                break
        self._validate_unambiguous(selection)
        self.formats |= selection.formats
        self._pending_locale_columns -= {required_column, *selection.formats}

    def _validate_unambiguous(self, selection: FormatSelection) -> None:
        """Raise `InputError` for the first column whose locale format is undetermined."""
        if not selection.ambiguous_cells:
            return
        name, text = next(iter(selection.ambiguous_cells.items()))
        row = self._find_first_row(name, text)
        location = "" if row is None else f" ({self.source.describe_row_location(row)})"
        explanation = describe_ambiguity(selection.formats[name].kind)
        raise InputError(f"column {name!r} is ambiguous: {text!r}{location} {explanation}")

    def _find_first_row(self, name: str, text: str) -> int | None:
        """Return the first row that holds `text`, or None if only another partition does."""
        # Requesting dates disables the numeric fast path, which would discard the strings.
        for batch in self._read_batches({name: ColumnFormat(DATE)}):
            cells = batch.prepared[name]
            if isinstance(cells, StringBatch) and text in cells.strings:
                return batch.first_row + cells.find_first_row(text)
        return None


def _is_array_of_kind(cells: Any, dtype_kinds: str) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind in dtype_kinds


def _mask_sentinels(cells: Any, sentinels: Sequence[str]) -> Any:
    """Replace the categories in `sentinels` with missing values."""
    if not (sentinels and isinstance(cells, DictionaryArray)):
        return cells
    dictionary = [
        None if to_canonical_string(value) in sentinels else value for value in cells.dictionary
    ]
    return infer_native_dtype(cells._replace(dictionary=dictionary))


def _encode_strings(raw: Any, prepared: Any) -> Any:
    """Return a string column as a `DictionaryArray`, and an array unchanged."""
    if isinstance(prepared, StringBatch) and (prepared.fast_values is None or prepared is raw):
        return prepared.raw_strings
    if isinstance(raw, np.ndarray | DictionaryArray):
        return raw
    from gbdt_fast.io.polars_series import encode_string_series  # The source has imported Polars.

    return encode_string_series(raw)
