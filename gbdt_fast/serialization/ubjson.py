"""A parser for the subset of Universal Binary JSON (UBJSON) that XGBoost writes."""

from typing import IO, Any

import numpy as np

_DTYPE_BY_MARKER = {
    b"i": ">i1",
    b"U": ">u1",
    b"I": ">i2",
    b"l": ">i4",
    b"L": ">i8",
    b"d": ">f4",
    b"D": ">f8",
}
_CONSTANT_BY_MARKER = {b"Z": None, b"T": True, b"F": False}


def read_value(file: IO[bytes], marker: bytes | None = None) -> Any:
    """Read one value. Pass its type `marker` if that byte has already been consumed."""
    if marker is None:
        marker = file.read(1)
    if marker in _DTYPE_BY_MARKER:
        return _read_numbers(file, marker, 1)[0]
    match marker:
        case b"S":
            return _read_string(file)
        case b"{":
            return _read_object(file)
        case b"[":
            return _read_array(file)
        case _:
            return _CONSTANT_BY_MARKER[marker]


def _read_string(file: IO[bytes], length_marker: bytes | None = None) -> str:
    return file.read(read_value(file, length_marker)).decode()


def _read_object(file: IO[bytes]) -> dict[str, Any]:
    members = {}
    while (marker := file.read(1)) != b"}":
        key = _read_string(file, marker)
        members[key] = read_value(file)
    return members


def _read_array(file: IO[bytes]) -> list[Any]:
    marker = file.read(1)
    if marker == b"$":  # A typed array: the element marker, "#", and the count.
        element_marker = file.read(2)[:1]
        return _read_numbers(file, element_marker, read_value(file))
    if marker == b"#":  # A counted array has no closing bracket.
        return [read_value(file) for _ in range(read_value(file))]
    elements = []
    while marker != b"]":
        elements.append(read_value(file, marker))
        marker = file.read(1)
    return elements


def _read_numbers(file: IO[bytes], marker: bytes, count: int) -> list[Any]:
    dtype = np.dtype(_DTYPE_BY_MARKER[marker])
    return list(np.frombuffer(file.read(count * dtype.itemsize), dtype, count).tolist())
