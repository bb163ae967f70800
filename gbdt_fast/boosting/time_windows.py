"""Test sets of a fixed length in time, for the `horizon` setting."""

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.setting_types import SECONDS_PER_UNIT


def get_times_and_length(metadata: Metadata, span: int | str) -> tuple[Array, int]:
    """Return the rows' times and `span` in one unit: seconds for a duration, and else ranks."""
    if isinstance(span, str):
        return metadata.auxiliary_columns["seconds"], int(span[:-1]) * SECONDS_PER_UNIT[span[-1]]
    return metadata.auxiliary_columns["time"], span


def assign_time_windows(metadata: Metadata, horizon: int | str, n_windows: int) -> Array:
    """Number the last `n_windows` windows of length `horizon` from 1, and all earlier rows 0."""
    times, length = get_times_and_length(metadata, horizon)
    windows = np.maximum(n_windows - (times.max() - times) // length, 0).astype(np.int64)
    n_filled = len(np.unique(windows))
    if n_filled <= n_windows:
        raise InputError(
            f"`horizon`={horizon!r} requires rows in each of the last {n_windows} windows of that "
            f"length and before them, but only {n_filled} of these {n_windows + 1} periods have any"
        )
    return windows
