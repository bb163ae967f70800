"""The exit codes that `docs/command-line.md` lists."""

import enum


class ExitCode(enum.IntEnum):
    """The exit status of a command."""

    SUCCESS = 0
    FAILURE = 1
    """Invalid data, an invalid setting, a file error or a lost Dask worker."""
    USAGE_ERROR = 2
    DRIFT_DETECTED = 3
    INTERRUPTED = 130
    """The shell convention for SIGINT: 128 plus the signal number."""
