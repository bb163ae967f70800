"""NumPy type aliases, and the allocation, seeding and rounding helpers that every layer uses."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

type Array = npt.NDArray[Any]
type Record = Any
"""One element of a structured array. Kernels access its fields as attributes."""

CACHE_LINE_BYTES = 64


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Allocate a zero-filled array whose first element is aligned to a cache line."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(n_bytes + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + n_bytes].view(dtype).reshape(shape)


def make_record_dtype(**fields: npt.DTypeLike) -> np.dtype[Any]:
    """Create a structured dtype with the field alignment of a C struct."""
    return np.dtype(list(fields.items()), align=True)


def compute_offsets(sizes: npt.ArrayLike) -> Array:
    """Return the start offset of each segment, then the total: `[2, 3]` gives `[0, 2, 5]`."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def create_rng(seed: int, purpose: str) -> np.random.Generator:
    """Create the random generator for one `purpose`, which is part of its seed.

    It is independent of `default_rng(seed)`, which the user may have used to generate the data.
    """
    return np.random.default_rng([seed, *purpose.encode()])


def derive_seed(*components: int) -> int:
    """Hash integers to a 31-bit seed for a kernel. Python's hash of integers is deterministic."""
    return hash(components) & 0x7FFFFFFF


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide two integers, rounding the quotient up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """Round `value` up to a multiple of `multiple`."""
    return ceil_div(value, multiple) * multiple
