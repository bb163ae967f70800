"""The entry point: run a command, and report each user error as one line and an exit code.

Typer and Rich are imported inside `main`, so that a Ctrl-C during their import is also caught.
"""

import gc
import os
import sys
import warnings
from typing import Any, NoReturn

from gbdt_fast.cli.exit_codes import ExitCode
from gbdt_fast.errors import DataWarning, InputError, MissingExtraError, merge_data_warnings

_GC_ALLOCATION_THRESHOLD = 200_000
"""Imports allocate many long-lived objects. At the default threshold, the garbage collector spends
tenths of a second traversing them."""


def main() -> NoReturn:
    """Configure the process, run the command in `sys.argv`, and exit."""
    # Spin-waiting between parallel regions takes cores from the CSV reader and other processes.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # No command uses BLAS, and its thread pool is slow to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    try:
        sys.exit(run_command(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED)
    finally:
        gc.freeze()  # Excludes those objects from the collection at interpreter shutdown.


def run_command(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    from gbdt_fast.cli.commands import app

    try:
        with warnings.catch_warnings(), merge_data_warnings():
            warnings.simplefilter("always", DataWarning)
            warnings.showwarning = _show_warning
            exit_code = app(arguments or ["--help"], prog_name="gbdt-fast", standalone_mode=False)
            return int(exit_code or ExitCode.SUCCESS)
    except (InputError, MissingExtraError) as error:
        return _report_error(str(error))
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Prevent a second error when Python flushes stdout.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.SUCCESS
    except OSError as error:
        return _report_error(
            f"{error.filename}: {error.strerror}" if error.filename else str(error)
        )
    except MemoryError as error:
        return _report_error(f"out of memory: {error}")
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export its usage error classes.
            raise
        return _report_error(_format_usage_error(error), ExitCode.USAGE_ERROR)


def _format_usage_error(error: Any) -> str:
    """Return Typer's message or, for another library's name for a flag, suggest the equivalent."""
    from gbdt_fast.cli.options import to_flag
    from gbdt_fast.settings import find_closest_setting

    is_unknown_option = hasattr(error, "possibilities")
    option = getattr(error, "option_name", "")
    if is_unknown_option and (name := find_closest_setting(option.lstrip("-").replace("-", "_"))):
        suggestion = to_flag(name)
        is_available = any(suggestion in parameter.opts for parameter in error.ctx.command.params)
        if is_available and suggestion != option:
            return f"unknown option {option}; did you mean {suggestion}?"
    return str(error.format_message())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    first_line, *other_lines = str(message).split("\n")
    _print_diagnostic("warning:", first_line)
    for line in other_lines:
        _print_diagnostic(" " * len("warning:"), line)


def _report_error(message: str, exit_code: ExitCode = ExitCode.FAILURE) -> ExitCode:
    _print_diagnostic("error:", message)
    return exit_code


def _print_diagnostic(label: str, message: str) -> None:
    from gbdt_fast.cli.options import replace_names_with_flags
    from gbdt_fast.formatting import escape_unprintable

    print(label, escape_unprintable(replace_names_with_flags(message)), file=sys.stderr)
