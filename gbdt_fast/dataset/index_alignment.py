"""Reject pandas objects that would be paired by position although their indexes disagree."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from gbdt_fast.errors import InputError


def validate_index_order(data: Any, metadata_columns: Mapping[str, Any]) -> None:
    """Raise `InputError` if two pandas inputs hold the same index labels in different orders.

    Indexes with different labels, as after `reset_index` on a subset, say nothing about the order.
    """
    if "pandas" not in sys.modules:
        return
    distinct_indexes: list[tuple[str, Any]] = []
    for name, argument in {"data": data, **metadata_columns}.items():
        for description, index in _iter_indexes(f"`{name}`", argument):
            if any(index.equals(other) for _, other in distinct_indexes):
                continue
            for other_description, other in distinct_indexes:
                if _has_same_labels(index, other):
                    raise InputError(
                        f"the indexes of {other_description} and {description} hold the same "
                        "labels in different orders, but rows are paired by position; align them "
                        "with `.loc`, or call `.to_numpy()` on one if the positions are right"
                    )
            distinct_indexes.append((description, index))


def _iter_indexes(description: str, argument: Any) -> Iterator[tuple[str, Any]]:
    """Yield the index of a pandas object, or of each series in a dict or a list of columns."""
    pandas = sys.modules["pandas"]
    if isinstance(argument, pandas.DataFrame | pandas.Series):
        yield description, argument.index
    elif isinstance(argument, Mapping):
        for key, column in argument.items():
            if isinstance(column, pandas.Series):
                yield f"{description}[{key!r}]", column.index
    elif isinstance(argument, list | tuple) and argument and isinstance(argument[0], pandas.Series):
        yield from _iter_indexes(description, dict(enumerate(argument)))


def _has_same_labels(first: Any, second: Any) -> bool:
    """Return whether two indexes hold each label equally often. Labels need not be sortable."""
    if len(first) != len(second) or first.nlevels != second.nlevels:
        return False
    codes, _ = first.append(second).factorize(use_na_sentinel=False)
    first_codes, second_codes = codes[: len(first)].copy(), codes[len(first) :].copy()
    if (first_codes == second_codes).all():  # The indexes differ only in dtype.
        return False
    first_codes.sort()
    second_codes.sort()
    return bool((first_codes == second_codes).all())
