"""Display training progress in a terminal, a notebook or a log."""

import collections
import contextlib
import math
import multiprocessing
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from gbdt_fast.boosting.trainer import Callback, Progress
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task
from gbdt_fast.formatting import (
    escape_unprintable,
    format_count,
    format_list,
    format_value,
    render_plain_lines,
)

DISPLAY_DELAY_SECONDS = 2.0
"""With `verbose=None`, a fit that finishes within this time prints nothing."""

_REDRAW_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 2.0
_BAR_WIDTH = 16
_MAX_LISTED_COLUMNS = 6


class ProgressDisplay:
    """A callback that draws a progress bar on an interactive stream, and otherwise logs lines.

    Output starts after `delay` seconds, with the lines that `get_header_lines` returns. Rich
    renders the bar, and a carriage return redraws it. Rich's live display is not used: it needs
    ipywidgets in a notebook, and it replaces `sys.stderr` to keep warnings off the bar.
    """

    def __init__(
        self, stream: TextIO, delay: float = 0.0, get_header_lines: Callable[[], list[str]] = list
    ) -> None:
        self._stream = stream
        self._get_header_lines = get_header_lines
        self._is_interactive = _is_interactive(stream)
        self._is_header_written = False
        self._next_update_time = time.monotonic() + delay
        self._stage_start_time = -math.inf
        self._line_width = 0

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.round == 1:
            self._stage_start_time = now
        if now < self._next_update_time:
            return
        if not self._is_header_written:
            self._is_header_written = True
            self._write_lines(self._get_header_lines())
        status = _format_status(progress, now - self._stage_start_time)
        if self._is_interactive:
            self._next_update_time = now + _REDRAW_INTERVAL_SECONDS
            self._overwrite_line(self._render_bar(progress, status))
        else:
            self._next_update_time = now + _LOG_INTERVAL_SECONDS
            self._write_lines([f"{progress.stage}: {status}"])

    def close(self) -> None:
        """Erase the progress bar."""
        if self._line_width:
            self._overwrite_line("")

    def _render_bar(self, progress: Progress, status: str) -> str:
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        # Only the status column shrinks to fit the terminal.
        grid = Table.grid(Column(no_wrap=True), Column(width=_BAR_WIDTH), Column())
        grid.add_row(
            Text(escape_unprintable(f"{progress.stage} ["), overflow="crop"),
            ProgressBar(total=progress.n_rounds, completed=progress.round),
            Text(escape_unprintable(f"] {status}"), no_wrap=True, overflow="crop"),
        )
        # A carriage return cannot redraw a line that the terminal has wrapped.
        max_width = None if _is_notebook(self._stream) else shutil.get_terminal_size().columns - 1
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        return "".join(render_plain_lines(grid, max_width, encoding))

    def _overwrite_line(self, line: str) -> None:
        """Replace the current line, and return to column 0 so that a warning starts there."""
        from rich.cells import cell_len

        previous_width = self._line_width
        self._line_width = cell_len(line)
        padding = " " * (previous_width - self._line_width)
        self._write(f"\r{line}{padding}\r")

    def _write_lines(self, lines: Sequence[str]) -> None:
        self._write("".join(escape_unprintable(line) + "\n" for line in lines))

    def _write(self, text: str) -> None:
        # A disconnected terminal (OSError) or a closed stream (ValueError) must not abort training.
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


@contextlib.contextmanager
def attach_progress_display(
    dataset: Dataset, task: Task, callbacks: Sequence[Callback]
) -> Iterator[Sequence[Callback]]:
    """Yield `callbacks`, plus a `ProgressDisplay` if `verbose` or an interactive stream asks."""
    verbose = task.settings.verbose
    # Notebooks highlight standard error in red.
    stream = sys.stdout if _is_notebook(sys.stdout) else sys.stderr
    if stream is None or not _is_display_enabled(verbose, stream):
        yield callbacks
        return
    delay = 0.0 if verbose else DISPLAY_DELAY_SECONDS
    display = ProgressDisplay(stream, delay, lambda: _summarize_dataset(dataset, task))
    with contextlib.closing(display):
        yield [*callbacks, display]


def _is_display_enabled(verbose: bool | None, stream: TextIO) -> bool:
    if verbose is not None:
        return verbose
    # The workers of a parallel hyperparameter search would all draw on the same line.
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_main_process = multiprocessing.parent_process() is None
    return is_main_thread and is_main_process and _is_interactive(stream)


def _is_notebook(stream: TextIO) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def _is_interactive(stream: TextIO) -> bool:
    # The stream may be closed, or may implement only `write`.
    with contextlib.suppress(AttributeError, ValueError):
        return _is_notebook(stream) or stream.isatty()
    return False


def _format_status(progress: Progress, elapsed_seconds: float) -> str:
    """Format the round, the first metric and the time left, given the time since round 1 ended."""
    metric, value = next(iter(progress.metrics.items()))
    status = f"round {progress.round:,} of {progress.n_rounds:,}  {metric} {format_value(value)}"
    if progress.round > 1:
        seconds_per_round = elapsed_seconds / (progress.round - 1)
        status += f"  about {seconds_per_round * (progress.n_rounds - progress.round):.0f} s left"
    return status


def _summarize_dataset(dataset: Dataset, task: Task) -> list[str]:
    """Return lines with the inferred task and the column names by inferred type."""
    target = task.target
    row_count = format_count(dataset.n_rows or dataset.n_input_rows, "row")
    title = (
        f"{target.task.capitalize()} ({task.loss.name}) of the {target.display_name} on {row_count}"
    )
    if target.positive_class is not None:
        title += f"; the positive class is {target.positive_class!r}"
    names_by_kind = collections.defaultdict(list)
    for column in dataset.schema.columns:
        names_by_kind["unused" if column.unused_reason else column.display_kind].append(column.name)
    column_lines = (
        f"  {kind}: {format_list(names, _MAX_LISTED_COLUMNS)}"
        for kind, names in names_by_kind.items()
    )
    return [title, *column_lines]
