"""Expand paths and globs, and open each file with the `Source` for its format."""

import dataclasses
import functools
import glob
import io
import os
import re
import sys
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from gbdt_fast.errors import InputError
from gbdt_fast.io.column_names import match_names
from gbdt_fast.io.column_values import Batch, count_batch_rows
from gbdt_fast.io.columnar import ColumnarSource
from gbdt_fast.io.decoding import InputFile
from gbdt_fast.io.delimited import DelimitedSource
from gbdt_fast.io.file_formats import FileFormat, detect_file_format
from gbdt_fast.io.in_memory import open_sparse_matrix
from gbdt_fast.io.polars_series import validate_not_forked
from gbdt_fast.io.source import MAX_COLUMNS, ReadOptions, RequestedColumns, Source, TableHints
from gbdt_fast.io.workbook import convert_sheet_to_csv

_STDIN_PATH = Path("-")
_HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclasses.dataclass(frozen=True)
class TableFile(os.PathLike[str]):
    """One file of a table. A Dask worker can open it without the others."""

    path: Path
    partition_names: Collection[str]
    """The keys of directories such as `region=north` whose value differs among the files."""

    def __fspath__(self) -> str:
        return str(self.path)


def expand_paths(patterns: Sequence[str | os.PathLike[str]]) -> list[TableFile]:
    """Expand paths, glob patterns and directories to a list of files."""
    if files := [pattern for pattern in patterns if isinstance(pattern, TableFile)]:
        return files
    paths: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        is_literal = pattern == str(_STDIN_PATH) or os.path.exists(pattern)
        matches = [pattern] if is_literal else glob.glob(pattern, recursive=True)
        if not matches:
            raise InputError(f"no such file: {pattern}")
        # A recursive glob can match both a directory and its files.
        unique_paths = {path for match in matches for path in _list_files(Path(match))}
        paths += sorted(unique_paths, key=_make_natural_sort_key)
    if len(paths) > 1:
        _validate_not_delta(paths)
    partitions = [set(_parse_hive_partitions(path).items()) for path in paths] or [set()]
    names = {name for name, _ in set.union(*partitions) - set.intersection(*partitions)}
    return [TableFile(path, names) for path in paths]


def _make_natural_sort_key(path: Path) -> list[str | int]:
    """Order `part.2` before `part.10`, as Dask does."""
    return [int(text) if text.isdecimal() else text for text in re.split(r"(\d+)", str(path))]


def _parse_hive_partitions(path: Path) -> dict[str, str | None]:
    """Return the column values that parent directories such as `region=north` encode."""
    directory = path.absolute().parent
    name, equals_sign, value = map(urllib.parse.unquote, directory.name.partition("="))
    if not (name and equals_sign):
        return {}
    return _parse_hive_partitions(directory) | {name: None if value == _HIVE_NULL_VALUE else value}


def _list_files(root: Path) -> list[Path]:
    """Return `root` if it is a file, or else the nonempty data files below it."""
    if not root.is_dir():
        return [root]
    paths = [
        path
        for path in root.rglob("*")
        if path.is_file()
        and path.stat().st_size
        and not any(map(_is_writer_metadata, path.relative_to(root).parts))
    ]
    formats = {detect_file_format(InputFile(path, None)) for path in paths}
    if formats not in ({FileFormat.PARQUET}, {FileFormat.FEATHER}, {FileFormat.JSON_LINES}):
        raise InputError(
            f"{root} is not a directory of Parquet files, Feather files or JSON Lines; pass file "
            "paths or a glob such as '*.csv'"
        )
    return paths


def _validate_not_delta(paths: list[Path]) -> None:
    """Raise `InputError` for a Delta table, whose directory keeps the files of deleted rows."""
    for directory in {parent for path in paths for parent in path.absolute().parents}:
        if os.path.isdir(directory / "_delta_log"):
            raise InputError(
                f"{directory} is a Delta table, whose files may hold deleted rows; pass "
                "`polars.read_delta(path)`, or export the table to Parquet"
            )


def _is_writer_metadata(name: str) -> bool:
    """Return whether a path component such as `_SUCCESS` is neither data nor a Hive partition."""
    return name.startswith(("_", ".")) and "=" not in name


def open_files(table_files: list[TableFile], options: ReadOptions, hints: TableHints) -> Source:
    """Open one or more files as a single table."""
    files = [_create_input_file(file.path, options.encoding) for file in table_files]
    formats = list(map(detect_file_format, files))
    if formats[0] is FileFormat.LIBSVM:
        return _read_libsvm(files)
    validate_not_forked()
    names = {*table_files[0].partition_names, *hints.column_names}
    for file in files:
        partitions = _parse_hive_partitions(file.path)
        file.partitions = {name: value for name, value in partitions.items() if name in names}
    if set(formats) == {FileFormat.JSON_LINES}:  # Writers omit null keys, so parts may lack some.
        return ColumnarSource(files, FileFormat.JSON_LINES)
    sources = [
        _open_file(*arguments, options, hints) for arguments in zip(files, formats, strict=True)
    ]
    return sources[0] if len(sources) == 1 else _ConcatenatedSource(files, sources)


def _create_input_file(path: Path, encoding: str | None) -> InputFile:
    """Wrap `path`. Standard input and pipes can be read only once, so they are held in memory."""
    if path == _STDIN_PATH:
        return InputFile(Path("standard input"), encoding, _read_stream(sys.stdin))
    return InputFile(path, encoding, None if path.is_file() else path.read_bytes())


@functools.lru_cache(1)
def _read_stream(stream: Any) -> bytes:
    return stream.buffer.read() if stream else b""


def _open_file(
    file: InputFile, file_format: FileFormat, options: ReadOptions, hints: TableHints
) -> Source:
    match file_format:
        case FileFormat.DELIMITED:
            return DelimitedSource(file, options, hints)
        case FileFormat.PARQUET | FileFormat.FEATHER | FileFormat.JSON_LINES:
            return ColumnarSource([file], file_format)
        case FileFormat.WORKBOOK:
            options = options._replace(delimiter=",")
            return DelimitedSource(convert_sheet_to_csv(file, options, hints), options, hints)
        case _:
            raise InputError(
                f"{file.path} is {file_format.value}, which is not supported; "
                "convert it to CSV or Parquet"
            )


def _read_libsvm(files: list[InputFile]) -> Source:
    """Read feature index `k` as the column `xk`, followed by `label` and, if present, `qid`."""
    from sklearn.datasets import load_svmlight_file

    path = files[0].path
    content = io.BytesIO(b"\n".join(file.read_bytes() for file in files))
    try:
        matrix, labels, query_ids = load_svmlight_file(content, zero_based=True, query_id=True)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} is not valid LibSVM: {error}") from None
    if matrix.shape[1] > MAX_COLUMNS:
        raise InputError(f"{path} has {matrix.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")
    dense_columns = {"label": labels}
    if len(query_ids):
        dense_columns["qid"] = query_ids
    source = open_sparse_matrix(matrix, dense_columns)
    source.is_file = True
    return source


class _ConcatenatedSource(Source):
    """The rows of several files that have the same columns, in any column order."""

    is_file = True

    def __init__(self, files: list[InputFile], sources: Sequence[Source]) -> None:
        first = sources[0]
        self.names = first.names
        self.has_names = first.has_names
        self.index_names = first.index_names
        has_semicolons = any(source.delimiter == ";" for source in sources)
        self.delimiter = ";" if has_semicolons else first.delimiter
        self._sources = sources
        self._name_maps = [match_names(self.names, source.names) for source in sources]
        """For each source, its own name for each of `names`."""
        for file, source, name_map in zip(files, sources, self._name_maps, strict=True):
            if unmatched := {*self.names, *source.names} - {*name_map, *name_map.values()}:
                raise InputError(
                    f"only one of {files[0].path} and {file.path} has the column {min(unmatched)!r}"
                )

    def iter_batches(self, requested: RequestedColumns) -> Iterator[Batch]:
        for source, name_map in zip(self._sources, self._name_maps, strict=True):
            renamed = {name_map[name]: format_ for name, format_ in requested.items()}
            for batch in source.iter_batches(renamed):
                yield {name: batch[name_map[name]] for name in requested}
        messages = (message for source in self._sources for message in source.warnings)
        self.warnings = list(dict.fromkeys(messages))

    def describe_row_location(self, row: int) -> str:
        for source in self._sources:
            batches = source.iter_batches(dict.fromkeys(source.names[:1]))
            n_rows = sum(map(count_batch_rows, batches))
            if row < n_rows:
                break
            row -= n_rows
        return source.describe_row_location(row)
