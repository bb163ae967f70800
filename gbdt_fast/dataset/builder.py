"""Build a `Dataset` in three passes: infer the column formats, profile the columns, bin the rows.

The results of the first two passes are mergeable, so all partitions of a distributed table get the
same schema and bin edges.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, MAX_LOW_CARDINALITY, Column, to_category_codes
from gbdt_fast.dataset.column_profiler import UNUSED_INDEX, ColumnProfiler, describe_unused_columns
from gbdt_fast.dataset.dataset import BinMapper, Dataset, create_bin_mapper
from gbdt_fast.dataset.derived_features import DatePart, SentinelIndicator
from gbdt_fast.dataset.leak_detection import LeakDetector
from gbdt_fast.dataset.memory_check import check_memory
from gbdt_fast.dataset.metadata_reader import make_format_key
from gbdt_fast.dataset.raw_column_selection import (
    downcast_if_lossless,
    resolve_constrained_columns,
    select_id_candidates,
    select_numeric_columns,
)
from gbdt_fast.dataset.row_filter import RowFilterBuilder
from gbdt_fast.dataset.scan import Chunk, TableScan
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.target_inference import implies_classification
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.bins import (
    EdgeTables,
    allocate_dense_bins,
    bin_matrix,
    fill_dense_bins,
)
from gbdt_fast.engine.binning.feature_matrix import (
    Matrix,
    get_dense_column,
    get_shape,
    is_sparse,
    to_array,
)
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.errors import InputError, WarningKind
from gbdt_fast.formatting import format_count
from gbdt_fast.io.cell_parsing import TEXT, ColumnFormat
from gbdt_fast.io.column_names import resolve_column_names
from gbdt_fast.io.source import ReadOptions
from gbdt_fast.io.table import ColumnSelection
from gbdt_fast.io.type_inference import TypeInferenceStats
from gbdt_fast.settings import Settings


class NoRowsError(InputError):
    """The data has no usable rows. Distributed training tolerates this in a single partition."""


def build_training_dataset(
    data: Any,
    metadata_columns: dict[str, Any],
    settings: Settings,
    keep_raw_columns: bool = False,
    template: Schema | None = None,
    required_raw_columns: Collection[int] = (),
) -> Dataset:
    """Learn a schema and bin edges from `data`, and bin its rows.

    With `keep_raw_columns`, also keep the unbinned columns from which AutoML learns features.
    A `template` is a schema without categories. It fixes the columns and their types.
    `required_raw_columns` has the indices of further numeric columns to keep unbinned.
    """
    builder = DatasetBuilder(data, metadata_columns, settings, template, is_template=True)
    profiler = builder.profile_columns(builder.collect_type_stats())
    schema, binning = profiler.build_schema(settings.max_bins)
    leak_detector = profiler.leak_detector
    del profiler  # Free its samples before the bins are allocated.
    bin_mapper = create_bin_mapper(schema, binning)
    scan = builder.scan
    numeric_columns = []
    id_candidates = []
    if keep_raw_columns and scan.source.sparse_matrix is None:
        n_rows = scan.metadata.n_rows
        time_columns = scan.metadata_reader.column_names.get("time", [])
        id_candidates = select_id_candidates(schema, bin_mapper, n_rows, settings, leak_detector)
        # Every future time is unseen, so an encoding of `time` values is of no use.
        id_candidates = [i for i in id_candidates if schema.names[i] not in time_columns]
        numeric_columns = select_numeric_columns(schema, n_rows, time_columns)
    numeric_columns += [
        index for index in required_raw_columns if not schema.columns[index].unused_reason
    ]
    filter_builder = RowFilterBuilder(schema, bin_mapper, scan.metadata.n_rows)
    dataset = builder.build_dataset(
        schema,
        bin_mapper,
        sorted({*numeric_columns, *id_candidates}),
        filter_builder=filter_builder,
    )
    dataset = dataclasses.replace(dataset, row_filters=filter_builder.build_filters())
    dataset = leak_detector.report.annotate_dataset(dataset)
    exclusions = WarningKind.EXCLUDED_COLUMNS.tag_messages(describe_unused_columns(schema))
    warnings = (*dataset.warnings, *exclusions)
    return dataclasses.replace(dataset, id_candidates=tuple(id_candidates), warnings=warnings)


def build_aligned_dataset(
    reference: Dataset, data: Any, metadata_columns: dict[str, Any], settings: Settings
) -> Dataset:
    """Bin `data`, such as a validation set, with the schema and bin edges of `reference`."""
    schema = reference.schema
    builder = DatasetBuilder(data, metadata_columns, settings, schema)
    return builder.build_dataset(schema, reference.bin_mapper, list(reference.raw_columns))


class DatasetBuilder:
    """Runs the passes over one table, with an existing `schema` or to learn a new one."""

    def __init__(
        self,
        data: Any,
        metadata_columns: dict[str, Any],
        settings: Settings,
        schema: Schema | None = None,
        *,
        is_template: bool = False,
    ) -> None:
        """Open `data`. With `is_template`, profiling learns the categories of `schema` in place."""
        self._template = schema if is_template else None
        self._settings = settings
        self._schema = schema
        self._n_threads = resolve_thread_count(settings.n_jobs)
        self.scan = TableScan(
            data,
            metadata_columns,
            ReadOptions.from_settings(settings),
            schema,
            on_unknown=settings.on_unknown,
            n_jobs=settings.n_jobs,
            event_value=settings.event_value,
            column_selection=ColumnSelection.from_settings(settings),
            may_be_regression=schema is None and not implies_classification(settings),
        )
        self._is_sparse = self.scan.source.sparse_matrix is not None
        self._has_metadata = False
        """Whether a complete pass has set `scan.metadata`."""

    def collect_type_stats(self) -> dict[str, TypeInferenceStats]:
        """First pass: collect the statistics from which the column formats are inferred."""
        return self.scan.table.collect_type_stats()

    def profile_columns(
        self, type_stats: Mapping[str, TypeInferenceStats], first_row: int = 0
    ) -> ColumnProfiler:
        """Second pass: profile this table's rows, with formats resolved from `type_stats`.

        For a partition, `type_stats` must cover the whole table. See `ColumnProfiler` for
        `first_row`.
        """
        self.scan.table.resolve_formats(type_stats)
        template = self._template
        names = template.table_column_names if template else self.scan.source.names
        settings = self._settings
        ordered_columns = resolve_constrained_columns(settings, names)
        required_columns = {
            *ordered_columns,
            *(template.names if template else ()),
            *filter(None, self.scan.metadata_reader.column_names.get("time", ())),
            *resolve_column_names(settings.features, names, "features"),
            *resolve_column_names(settings.numeric_features, names, "numeric_features"),
        }
        schema = self._schema or self._create_initial_schema(type_stats, required_columns)
        reader = self.scan.metadata_reader
        leak_detector = LeakDetector(
            schema, first_row, required_columns, reader.target_series_names
        )
        is_new_schema = self._schema is None or template is not None
        profiler = ColumnProfiler(
            schema,
            is_new_schema=is_new_schema,
            n_threads=self._n_threads,
            first_row=first_row,
            ordered_columns=ordered_columns,
            leak_detector=leak_detector,
            text_overrides=_resolve_text_overrides(settings, names),
        )
        for chunk in self.scan.iter_chunks(schema, "ignore"):
            if template:
                chunk = chunk._replace(batch=self.scan.rename_to_schema(chunk.batch))
            profiler.add_batch(chunk.features, chunk.batch, chunk.rows)
            if is_new_schema:
                leak_detector.add_chunk(chunk, reader.batch_values)
        if template:
            self.scan.validate_parsed_fractions(template)
        self._finish_metadata_pass()
        return profiler

    def build_dataset(
        self,
        schema: Schema,
        bin_mapper: BinMapper,
        raw_column_indices: Sequence[int] = (),
        replacement_columns: Mapping[int, Array] = {},
        filter_builder: RowFilterBuilder | None = None,
    ) -> Dataset:
        """Third pass: bin the rows.

        Args:
            schema: The complete schema.
            bin_mapper: The features to bin, and their edges.
            raw_column_indices: The numeric columns whose unbinned values are also kept.
            replacement_columns: Values, by feature index, to use instead of those that `schema`
                computes.
            filter_builder: If given, it receives every chunk.
        """
        if raw_column_indices:
            self._is_sparse = False  # The features that are learned from raw columns are dense.
        dataset = self._allocate_dataset(schema, bin_mapper)
        bins = dataset.bins
        edge_tables = EdgeTables(bin_mapper.edges)
        n_threads = self._n_threads
        init_model = self._settings.init_model
        raw_batches: dict[int, list[Array]] = {index: [] for index in raw_column_indices}
        tokenized_batches = []
        score_batches = []
        for chunk, rows in self._iter_chunk_ranges(schema, dataset.n_rows):
            matrix = chunk.features
            if filter_builder:
                filter_builder.add_chunk(chunk)
            if raw_column_indices and is_sparse(matrix):
                matrix = to_array(matrix)
            for index, batches in raw_batches.items():
                batches.append(downcast_if_lossless(get_dense_column(matrix, index)))
            tokenized_batches.append(chunk.tokenized_columns)
            if replacement_columns:
                matrix = _replace_features(matrix, replacement_columns, rows)
            if self._is_sparse:
                bins = bin_matrix(matrix, bin_mapper.features, edge_tables, n_threads)
            else:
                fill_dense_bins(
                    bins.dense, rows.start, matrix, bin_mapper.features, edge_tables, n_threads
                )
            for index, codes in dataset.category_codes.items():
                codes[rows] = to_category_codes(matrix[index])
            if init_model:
                score_batches.append(init_model.scorer.predict_raw(matrix, n_threads))
        if init_model:
            dataset = dataset.with_metadata(initial_scores=np.concatenate(score_batches).T)
        return dataclasses.replace(
            dataset,
            bins=bins,
            raw_columns={index: np.concatenate(batches) for index, batches in raw_batches.items()},
            tokenized_columns={
                index: TokenizedColumn.concatenate([batch[index] for batch in tokenized_batches])
                for index in schema.text_columns
            },
            warnings=tuple(self.scan.warnings),
        )

    def _iter_chunk_ranges(
        self, schema: Schema, expected_row_count: int
    ) -> Iterator[tuple[Chunk, slice]]:
        """Yield each chunk with its row range, and check the total against the previous pass."""
        on_unknown = self._settings.on_unknown if self._schema else "ignore"
        stop = 0
        for chunk in self.scan.iter_chunks(schema, on_unknown):
            start = stop
            stop += get_shape(chunk.features)[0]
            if stop > expected_row_count:  # A file that has grown must not overrun the bins.
                break
            yield chunk, slice(start, stop)
        if stop != expected_row_count:
            raise InputError(
                "the data changed while it was being read: it no longer has "
                f"{format_count(expected_row_count, 'row')}"
            )

    def _allocate_dataset(self, schema: Schema, bin_mapper: BinMapper) -> Dataset:
        """Return a dataset with its metadata, whose bins and category codes are uninitialized."""
        scan = self.scan
        if not self._has_metadata:
            scan.table.resolve_formats(self.collect_type_stats())
            for _ in scan.iter_batches():
                pass
            self._finish_metadata_pass()
        n_dense_rows = 0 if self._is_sparse else scan.metadata.n_rows
        check_memory(n_dense_rows, len(bin_mapper.features))
        return Dataset(
            schema=schema,
            bin_mapper=bin_mapper,
            bins=allocate_dense_bins(len(bin_mapper.features), n_dense_rows),
            category_codes={
                index: np.empty(n_dense_rows, np.min_scalar_type(-column.n_codes))
                for index, column in enumerate(schema.columns)
                if len(column.categories) > MAX_LOW_CARDINALITY and not column.is_ordered
            },
            metadata=scan.metadata,
            metadata_columns=scan.metadata_reader.column_names,
            is_file=scan.source.is_file,
            n_input_rows=scan.metadata_reader.n_input_rows,
            settings=self._settings,
        )

    def _finish_metadata_pass(self) -> None:
        """Record that `scan.metadata` is set, and raise `NoRowsError` if it has no rows."""
        self._has_metadata = True
        if self.scan.metadata.n_rows == 0:
            reasons = self.scan.metadata_reader.warnings
            raise NoRowsError(", ".join(["the data has no rows to use", *reasons]))

    def _create_initial_schema(
        self, type_stats: Mapping[str, TypeInferenceStats], required_columns: Collection[str]
    ) -> Schema:
        """Return a schema with what the column formats determine, to be completed by profiling."""
        source = self.scan.source
        table = self.scan.table
        columns = tuple(map(Column, self.scan.feature_requests))
        sentinel_indicators = []
        for index, column in enumerate(() if self._is_sparse else columns):
            if column_format := table.formats.get(column.name):
                _set_column_format(column, column_format)
                if _needs_sentinel_indicator(column, type_stats):
                    sentinel_indicators.append(SentinelIndicator.from_column_index(index))
            if column.name in source.index_names and column.name not in required_columns:
                column.unused_reason = UNUSED_INDEX
        return Schema(
            columns=columns,
            derived_features=(*DatePart.from_columns(columns), *sentinel_indicators),
            table_column_names=tuple(source.names),
            has_names=source.has_names,
            locale_defaults=table.locale_defaults,
            metadata_formats=self._collect_metadata_formats(type_stats),
        )

    def _collect_metadata_formats(
        self, type_stats: Mapping[str, TypeInferenceStats]
    ) -> dict[str, ColumnFormat]:
        """Return the inferred formats of the metadata columns that are not also features."""
        reader = self.scan.metadata_reader
        return {
            make_format_key(metadata_name, index): self.scan.table.formats[name]
            for metadata_name, names in reader.column_names.items()
            for index, name in enumerate(names)
            if name in type_stats
            and name in reader.non_feature_columns
            # In-memory labels are not parsed, so they have no format to apply to a file.
            and (self.scan.source.is_file or self.scan.table.formats[name].kind != TEXT)
        }


def _set_column_format(column: Column, column_format: ColumnFormat) -> None:
    if column_format.kind == TEXT:
        column.kind = CATEGORY
    else:
        column.kind = column_format.kind
        column.format = column_format


def _needs_sentinel_indicator(column: Column, type_stats: Mapping[str, TypeInferenceStats]) -> bool:
    """Return whether the sentinel values of `column` carry more information than missingness.

    A single sentinel in a column with no other missing values does not.
    """
    if not column.format or not column.format.sentinels:
        return False
    stats = type_stats[column.name]
    return len(column.format.sentinels) > 1 or stats.n_non_missing < stats.n_rows


def _resolve_text_overrides(settings: Settings, names: Sequence[str]) -> dict[str, bool]:
    """Return whether each column is free text, for the columns that `settings` decides.

    Setting `text_features` disables free-text detection for all other columns.
    """
    categorical = resolve_column_names(settings.categorical_features, names, "categorical_features")
    text = resolve_column_names(settings.text_features, names, "text_features")
    numeric = resolve_column_names(settings.numeric_features, names, "numeric_features")
    if conflicts := set(text) & set(numeric):
        raise InputError(
            f"column {min(conflicts)!r} is in both `text_features` and `numeric_features`"
        )
    non_text = categorical if settings.text_features is None else names
    return dict.fromkeys(non_text, False) | dict.fromkeys(text, True)


def _replace_features(
    matrix: Matrix, replacement_columns: Mapping[int, Array], rows: slice
) -> Matrix:
    """Return a copy of `matrix` with some features taken from `rows` of `replacement_columns`."""
    replacements = {feature: values[rows] for feature, values in replacement_columns.items()}
    if not is_sparse(matrix):
        return [replacements.get(feature, values) for feature, values in enumerate(matrix)]
    result = matrix.tolil()
    result[:, list(replacements)] = np.transpose(list(replacements.values()))
    return result.tocsr()
