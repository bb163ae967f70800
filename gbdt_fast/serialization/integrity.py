"""Integrity checks for the contents of model files, which are untrusted input."""

from collections.abc import Mapping
from typing import Any

from gbdt_fast.errors import InputError


def make_corruption_error(problem: str) -> InputError:
    """Return the error for a model file that violates its format."""
    return InputError(f"the model file is corrupt: {problem}")


def check_integrity(condition: Any, problem: str) -> None:
    """Raise an `InputError` that reports `problem` unless `condition` is true."""
    if not condition:
        raise make_corruption_error(problem)


def get_field[T](entry: Mapping[str, Any], key: str, expected_type: type[T]) -> T:
    """Return `entry[key]` of a JSON object, after checking its type."""
    value = entry[key]
    if not isinstance(value, expected_type):
        raise make_corruption_error(
            f"field {key!r} must have type {expected_type.__name__}; got {type(value).__name__}"
        )
    return value
