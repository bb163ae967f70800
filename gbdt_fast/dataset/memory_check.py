"""Check that training fits in memory before the bins are allocated."""

from pathlib import Path

from gbdt_fast.errors import InputError

_BYTES_PER_CELL = 2  # The uint8 bins are stored in both column-major and row-major order.
_BYTES_PER_ROW = 16
_BYTES_PER_OUTPUT = 24  # Each row has a score, a gradient and a hessian for each output.
_MAX_UNCHECKED_BYTES = 1 << 28
"""An estimate up to this size is assumed to fit, without querying the memory limit."""
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def check_memory(n_rows: int, n_features: int, n_outputs: int = 1) -> None:
    """Raise `InputError` if training on dense bins of this shape would exceed the memory limit."""
    row_bytes = _BYTES_PER_CELL * n_features + _BYTES_PER_ROW + _BYTES_PER_OUTPUT * n_outputs
    required_bytes = n_rows * row_bytes
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    limit_bytes = get_memory_limit()
    if required_bytes > limit_bytes:
        outputs = f" and {n_outputs:,} outputs" if n_outputs > 1 else ""
        raise InputError(
            f"training on {n_rows:,} rows of {n_features:,} features{outputs} needs about "
            f"{required_bytes / 2**30:.1f} GiB, but the memory limit is "
            f"{limit_bytes / 2**30:.1f} GiB; use fewer rows or `features`, or a Dask cluster"
        )


def get_memory_limit() -> int:
    """Return the least of physical memory, the cgroup limit and `RLIMIT_AS`, in bytes."""
    import psutil

    limits = [psutil.virtual_memory().total]
    cgroup_limit = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else ""
    if cgroup_limit.isdigit():
        limits.append(int(cgroup_limit))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))
