"""Read any supported input as chunks of encoded features, together with the rows' metadata."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.dataset.column_matching import match_columns
from gbdt_fast.dataset.encoder import Encoder, try_encode_records
from gbdt_fast.dataset.index_alignment import validate_index_order
from gbdt_fast.dataset.metadata_reader import MetadataReader, list_referenced_columns
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.schema_violations import SchemaViolationCollector
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array, create_rng
from gbdt_fast.engine.binning.feature_matrix import (
    Matrix,
    get_dense_column,
    get_shape,
    is_sparse,
    take_rows,
    to_array,
)
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.errors import InputError, WarningKind
from gbdt_fast.io.cell_parsing import TEXT, ColumnFormat
from gbdt_fast.io.column_names import match_names, resolve_column_names
from gbdt_fast.io.column_values import Batch, ColumnValues, DictionaryArray, is_missing, take_values
from gbdt_fast.io.in_memory import to_canonical_csr, try_convert_to_records
from gbdt_fast.io.source import MAX_COLUMNS, ReadOptions, Source, TableHints
from gbdt_fast.io.table import (
    ColumnSelection,
    TypedTable,
    build_type_requests,
    make_unparsed_key,
    open_source,
)
from gbdt_fast.objectives.metadata import Metadata

DEFAULT_SAMPLE_SIZE = 2000

# A feature column is rejected as the wrong column if its unparsed cells reach both this count and
# this fraction of its non-missing cells.
_UNPARSED_ERROR_COUNT = 20
_UNPARSED_ERROR_FRACTION = 0.5
_EXEMPT_MISSING_FRACTION = 0.25
"""A column with at least this missing fraction in training is never rejected for unparsed cells."""

_MAX_DIRECT_DERIVED_VALUES = 1 << 25
"""Bounds rows times derived features in `try_encode_directly`. More are computed in batches."""
_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


class Chunk(NamedTuple):
    """The encoded rows of one batch."""

    features: Matrix
    offset: Array | None
    batch: Batch
    """The typed columns from which `features` were encoded."""
    rows: Array | slice = slice(None)
    """The rows of `batch` that were encoded, as opposed to dropped."""
    tokenized_columns: Mapping[int, TokenizedColumn] = {}


def try_encode_directly(
    schema: Schema, data: Any, on_unknown: str, n_jobs: int | None
) -> Matrix | None:
    """Encode a float array, a sparse matrix or a few records without the cost of a `TableScan`.

    Returns None if `data` needs a scan.
    """
    if type(data) is not np.ndarray:
        if is_sparse(data):
            return _try_encode_sparse(schema, data, on_unknown)
        records = try_convert_to_records(data)
        return None if records is None else try_encode_records(schema, records, on_unknown)
    if (
        data.ndim != 2
        or data.shape[1] != len(schema.columns)
        or data.dtype not in _FLOAT_DTYPES
        or not schema.is_numeric
        or len(data) * len(schema.derived_features) > _MAX_DIRECT_DERIVED_VALUES
    ):
        return None
    if (
        len(data) > 1
        or on_unknown == "error"
        or (schema.known_ids and _has_unseen_id(schema, data))
    ):
        violations = SchemaViolationCollector(schema, on_unknown)
        violations.record_batch(data.T)
        violations.report_violations()
    if not schema.derived_features:
        return data
    return schema.append_derived_features(data, {}, resolve_thread_count(n_jobs))


def _has_unseen_id(schema: Schema, data: Array) -> bool:
    """Return whether `data`, of at most one row, has an ID that is unseen or missing."""
    return len(data) == 1 and any(
        data.item(index) not in ids.id_set for index, ids in schema.known_ids.items()
    )


def _try_encode_sparse(schema: Schema, matrix: Any, on_unknown: str) -> Matrix | None:
    if (
        matrix.shape[1:] != (len(schema.columns),)
        or not schema.is_numeric
        or schema.treats_absent_as_missing
    ):
        return None
    matrix = to_canonical_csr(matrix)
    if matrix.shape[0] > 1 or on_unknown == "error" or schema.known_ids:
        violations = SchemaViolationCollector(schema, on_unknown)
        violations.record_sparse_batch(matrix)
        violations.report_violations()
    return schema.append_derived_features(matrix)


def sample_chunk_rows(
    chunks: Iterable[Chunk],
    eligible_rows: Array | None = None,
    sample_size: int = DEFAULT_SAMPLE_SIZE,
) -> tuple[Chunk, Array]:
    """Draw a reservoir sample: the `sample_size` rows that get the lowest random keys.

    If `eligible_rows` is given, only rows with those indices are drawn. Returns the sample as one
    dense chunk, and the indices of its rows.
    """
    rng = create_rng(0, "sample")
    start = 0
    # Empty at first, and then one array with the columns: key, row index, offset, features.
    reservoir: list[Array] = []
    for chunk in chunks:
        row_indices = start + np.arange(get_shape(chunk.features)[0])
        start += len(row_indices)
        if eligible_rows is None:
            rows = np.arange(len(row_indices))
        else:
            rows = np.flatnonzero(np.isin(row_indices, eligible_rows))
        keys = rng.random(len(rows))
        selected = _find_lowest_keys(keys, sample_size)
        keys, rows = keys[selected], rows[selected]
        offsets = np.zeros(len(rows)) if chunk.offset is None else chunk.offset[rows]
        features = to_array(take_rows(chunk.features, rows))
        new_rows = np.column_stack([keys, row_indices[rows], offsets, features])
        candidates = np.concatenate([*reservoir, new_rows])
        reservoir = [candidates[_find_lowest_keys(candidates[:, 0], sample_size)]]
    sample = reservoir[0]
    return Chunk(sample[:, 3:], sample[:, 2], {}), sample[:, 1].astype(np.int64)


def _find_lowest_keys(keys: Array, count: int) -> Array:
    """Return the ascending indices of the `count` lowest `keys`."""
    if count >= len(keys):
        return np.arange(len(keys))
    return np.sort(np.argpartition(keys, count)[:count])


class TableScan:
    """An opened table that can be iterated repeatedly as encoded chunks.

    Args:
        data: Any supported input, or the `source` of another scan.
        metadata_columns: The metadata arguments. The columns that they name must exist.
        options: How to parse `data`.
        schema: The schema to match the columns to, or None if one is to be learned for the columns
            in `feature_requests`.
        default_metadata_columns: Further metadata arguments, used only if their columns exist.
        passthrough_columns: The columns that each batch also holds unparsed.
        on_unknown: How iteration reports schema violations: "ignore", "warn" or "error".
        n_jobs: The `n_jobs` setting.
        column_selection: The feature columns and their types, if `schema` is None.
        may_be_regression: Whether a target column is typed as a feature is, rather than as labels.
        event_value: The `event_value` setting.
    """

    metadata: Metadata
    """The metadata of the rows. It is set at the end of each complete pass."""
    violations: SchemaViolationCollector
    """The schema violations in the latest pass."""
    feature_requests: Mapping[str, ColumnFormat | str]
    """The format, or the type to infer, of each input column that is used as a feature."""

    def __init__(
        self,
        data: Any,
        metadata_columns: Mapping[str, Any],
        options: ReadOptions,
        schema: Schema | None = None,
        default_metadata_columns: Mapping[str, Any] = {},
        passthrough_columns: Sequence[str] = (),
        *,
        on_unknown: str,
        n_jobs: int | None,
        column_selection: ColumnSelection | None = None,
        may_be_regression: bool = False,
        event_value: object = None,
    ) -> None:
        self._schema = schema
        self._on_unknown = on_unknown
        self._n_threads = resolve_thread_count(n_jobs)
        validate_index_order(data, metadata_columns)
        if schema:
            data = schema.cast_input_array(data)
        hints = _build_table_hints(schema, metadata_columns)
        source = data if isinstance(data, Source) else open_source(data, options, hints)
        self.source = source
        if schema and default_metadata_columns:
            defaults = _match_default_metadata(default_metadata_columns, schema, source)
            metadata_columns = {**defaults, **metadata_columns}
        self.metadata_reader = MetadataReader(source, metadata_columns, data, event_value)
        self.passthrough_columns = resolve_column_names(passthrough_columns, source.names, "keep")
        self._source_names: Sequence[str | None]
        """The name in `source` of each schema column."""
        if schema is None:
            self.feature_requests = self._select_features(column_selection or ColumnSelection())
            self._source_names = list(self.feature_requests)
        else:
            non_feature_columns = self.metadata_reader.non_feature_columns
            self._source_names = match_columns(schema, source, non_feature_columns)
            self.feature_requests = self._collect_feature_formats(schema)
        # The features of sparse input are in `source.sparse_matrix`, not in the batches.
        self._batch_features = self.feature_requests if source.sparse_matrix is None else {}
        metadata_formats = schema.metadata_formats if schema else {}
        metadata_requests = self.metadata_reader.build_type_requests(
            metadata_formats, may_be_regression
        )
        self.table = TypedTable(
            source,
            {**metadata_requests, **self._batch_features},
            options,
            schema.locale_defaults if schema else {},
            self.passthrough_columns,
        )

    @property
    def warnings(self) -> list[str]:
        """The warnings of the latest pass about skipped rows, dropped rows and guessed formats.

        With a schema, the warnings about feature columns are reported by `iter_chunks` instead.
        """
        metadata_warnings = self.table.collect_warnings(
            self.metadata_reader.non_feature_columns, include_unparsed=False
        )
        feature_warnings = [] if self._schema else self.table.collect_warnings(self._batch_features)
        return [
            *WarningKind.FILE_STRUCTURE.tag_messages(self.source.warnings),
            *WarningKind.METADATA.tag_messages(self.metadata_reader.warnings + metadata_warnings),
            *WarningKind.CELL_PARSING.tag_messages(feature_warnings),
        ]

    def has_empty_targets(self) -> bool:
        """Return whether the target columns exist but are all missing, as in a file to score."""
        names = [name for name in self.metadata_reader.column_names.get("target", []) if name]
        return bool(names) and all(
            is_missing(batch[name]).all() for batch in self.table for name in names
        )

    def iter_batches(self) -> Iterator[tuple[Batch, Array | slice]]:
        """Yield each typed batch with its rows that are kept, and finally set `metadata`."""
        yield from self.metadata_reader.read_batches(self.table)
        self.metadata = self.metadata_reader.finish_pass(self.table)

    def __iter__(self) -> Iterator[Chunk]:
        assert self._schema is not None
        return self.iter_chunks(self._schema, self._on_unknown)

    def iter_chunks(self, schema: Schema, on_unknown: str) -> Iterator[Chunk]:
        """Yield each batch encoded by `schema`, and finally report violations by `on_unknown`."""
        encoder = Encoder(schema, self.source, self._source_names, self._n_threads, on_unknown)
        self.violations = encoder.violations
        for batch, rows in self.iter_batches():
            features, tokenized_columns = encoder.encode(batch, rows)
            offset = self.metadata_reader.compute_batch_offset(rows)
            yield Chunk(features, offset, batch, rows, tokenized_columns)
        if on_unknown != "ignore":
            self.validate_parsed_fractions(schema)
            warnings = self.table.collect_warnings(self._batch_features, ignore_sentinels=True)
            encoder.violations.report_violations(warnings)

    def rename_to_schema(self, batch: Batch) -> Batch:
        """Return `batch` with each feature column also under its name in the schema."""
        assert self._schema is not None
        names = zip(self._schema.names, self._source_names, strict=True)
        return {**batch, **{name: batch[key] for name, key in names if key and key in batch}}

    def get_raw_column(
        self, chunk: Chunk, index: int
    ) -> tuple[ColumnValues, DictionaryArray | None]:
        """Return schema column `index` of `chunk` before encoding, and any unparsed cells."""
        name = self._source_names[index] or ""
        if name not in self._batch_features:
            return get_dense_column(chunk.features, index), None
        unparsed = chunk.batch.get(make_unparsed_key(name))
        return take_values(chunk.batch[name], chunk.rows), unparsed and unparsed.take(chunk.rows)

    def validate_parsed_fractions(self, schema: Schema) -> None:
        """Reject a feature column that is mostly unparsable, although training had its values."""
        for name, parser in self.table.parsers.items():
            if name not in self._batch_features:
                continue
            unparsed = parser.summarize_unparsed_cells(ignore_sentinels=True)
            if not unparsed:
                continue
            limit = max(_UNPARSED_ERROR_COUNT, _UNPARSED_ERROR_FRACTION * parser.n_non_missing)
            if unparsed.n_cells < limit:
                continue
            column = schema.columns[self._source_names.index(name)]
            if column.missing_fraction < _EXEMPT_MISSING_FRACTION:
                location = self.source.describe_row_location(unparsed.first_row)
                raise InputError(f"column {name!r} {unparsed.message} ({location})")

    def _collect_feature_formats(self, schema: Schema) -> dict[str, ColumnFormat]:
        """Return the format of each used column by its input name. Sparse input needs none."""
        if self.source.sparse_matrix is not None:
            return {}
        return {
            name: column.parse_format
            for name, column in zip(self._source_names, schema.columns, strict=True)
            if name and not column.unused_reason
        }

    def _select_features(self, selection: ColumnSelection) -> dict[str, str]:
        """Return the columns from which to learn a schema, with the type to read each as."""
        names = self.source.names
        sparse_matrix = self.source.sparse_matrix
        requests = build_type_requests(names, selection)
        non_matrix_columns = [] if sparse_matrix is None else names[sparse_matrix.shape[1] :]
        for name in (*self.metadata_reader.non_feature_columns, *non_matrix_columns):
            requests.pop(name, None)
        if not requests:
            raise InputError(
                "the data has no feature columns: every column is the target, another metadata "
                "column, or excluded by `features` or `drop`"
            )
        if sparse_matrix is not None and TEXT in requests.values():
            raise InputError("sparse data cannot hold `categorical_features` or `text_features`")
        return requests


def _match_default_metadata(
    defaults: Mapping[str, Any], schema: Schema, source: Source
) -> dict[str, Any]:
    """Return the metadata arguments in `defaults` whose columns `source` has, under its names."""
    # A generated positional name denotes the same column only in a table of the same width.
    if not source.has_names and len(source.names) != len(schema.table_column_names):
        return {}
    matches = match_names(schema.table_column_names, source.names)
    arguments: dict[str, Any] = {}
    for metadata_name, argument in defaults.items():
        if isinstance(argument, str):
            if argument in matches:
                arguments[metadata_name] = matches[argument]
        elif all(name in matches for name in argument):
            arguments[metadata_name] = [matches[name] for name in argument]
    return arguments


def _build_table_hints(schema: Schema | None, metadata_columns: Mapping[str, Any]) -> TableHints:
    """Return what is known about the table, from which a file's header and rows are detected.

    If the table has no ID or target column beside the features, a row of empty cells may be data.
    """
    names = list_referenced_columns(metadata_columns)
    if schema is None:
        has_only_array_metadata = bool(metadata_columns) and not names
        max_columns = MAX_COLUMNS if has_only_array_metadata else 0
        return TableHints(names, max_columns_for_empty_rows=max_columns)
    has_target_column = isinstance(metadata_columns.get("target"), str)
    return TableHints(
        column_names=[*names, *schema.names] if schema.has_names else names,
        known_strings=schema.known_strings,
        n_columns=len(schema.columns),
        max_columns_for_empty_rows=0 if has_target_column else len(schema.columns),
    )
