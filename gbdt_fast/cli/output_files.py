"""Write output tables atomically, without overwriting an input or allowing CSV injection."""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl
from xopen import xopen

from gbdt_fast.cli.console import print_lines
from gbdt_fast.errors import InputError
from gbdt_fast.io.files import expand_paths
from gbdt_fast.serialization.atomic_write import replace_atomically

_FORMULA_PATTERN = r"^\s*[-=+@]|^[\t\r]"
"""Matches text that a spreadsheet may evaluate as a formula."""
_SIGNED_NUMBER_PATTERN = r"^\s*[-+]([0-9][0-9.,]*|[.,][0-9]+)([eE][-+]?[0-9]+)?%?\s*$"
_PARQUET_SUFFIXES = (".parquet", ".pq")


def validate_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Any]) -> None:
    """Raise if an output is an input, is repeated or is not writable. Call it before any work.

    `inputs` are paths or globs. None and "-" (a standard stream) are ignored in both arguments.
    """
    input_paths = expand_paths([pattern for pattern in inputs if pattern not in (None, "-")])
    output_paths = [path for path in outputs if path is not None and str(path) != "-"]
    for path in output_paths:
        if path.exists() and any(map(path.samefile, input_paths)):
            raise InputError(f"{path} is an input, so it cannot be the output")
        if [other.resolve() for other in output_paths].count(path.resolve()) > 1:
            raise InputError(f"{path} is the path of two outputs")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        if not path.exists() and not os.access(path.resolve().parent, os.W_OK):
            raise InputError(f"cannot write {path}: its directory is missing or read-only")


def find_unused_path(path: Path) -> Path:
    """Return the first of `path`, NAME-2, NAME-3 and so on that does not exist."""
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([path], numbered_paths)
    return next(candidate for candidate in candidates if not candidate.exists())


@contextlib.contextmanager
def stage_output_file(output_path: Path | None) -> Iterator[Path]:
    """Yield a temporary path that, on success, replaces `output_path` or is copied to stdout."""
    if output_path is not None and str(output_path) != "-":
        try:
            with replace_atomically(output_path) as temporary_path:
                yield temporary_path
        except pl.exceptions.PolarsError as error:
            raise InputError(f"cannot write {output_path}: {str(error).splitlines()[0]}") from None
        return
    if sys.stdout is None:
        raise InputError("standard output is closed; pass a file with --output")
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "output.csv")
        yield temporary_path
        _copy_to_stdout(temporary_path)


def write_frames(frames: Iterable[pl.DataFrame], path: Path, as_json: bool = False) -> None:
    """Write `frames` as one table. The suffixes of `path` select the format and the compression."""
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        _write_parquet(frames, path)
        return
    separator = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
    with xopen(path, "wb", threads=0) as file:
        for index, frame in enumerate(frames):
            if as_json:
                text = frame.write_ndjson()
            else:
                text = _prepare_for_csv(frame).write_csv(
                    separator=separator, include_header=index == 0
                )
            file.write(text.encode())


def _copy_to_stdout(path: Path) -> None:
    """Copy a file to standard output. On a terminal, escape its control characters."""
    with path.open("rb") as file:
        if sys.stdout.isatty():
            print_lines(*(line.decode().removesuffix("\n") for line in file))
        else:
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Spill each frame to a temporary file, and stream them into one file with a common schema."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        lazy_frames = []
        for index, frame in enumerate(frames):
            frame_path = Path(directory, str(index))
            frame.write_parquet(frame_path, compression="uncompressed")
            lazy_frames.append(pl.scan_parquet(frame_path, glob=False))
        pl.concat(lazy_frames, how="vertical_relaxed").sink_parquet(path)


def _prepare_for_csv(frame: pl.DataFrame) -> pl.DataFrame:
    """Format durations as ISO 8601, and escape formulas in the column names and string cells."""
    frame = frame.with_columns(pl.col(pl.Duration).dt.to_string("iso"))
    names = pl.DataFrame({"name": frame.columns}).select(_escape_formulas(pl.col("name")))["name"]
    columns = (
        _escape_formulas(pl.nth(index)) if dtype == pl.String else pl.nth(index)
        for index, dtype in enumerate(frame.dtypes)
    )
    return frame.select(column.alias(name) for column, name in zip(columns, names, strict=True))


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, except signed numbers."""
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_SIGNED_NUMBER_PATTERN)
    return pl.when(~is_formula).then(text).otherwise("'" + text)
