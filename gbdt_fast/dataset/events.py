"""Convert the `event` column of survival data to 1 (event observed) and 0 (right-censored)."""

import numpy as np

from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_list
from gbdt_fast.io.column_names import normalize_text
from gbdt_fast.io.column_values import (
    ColumnValues,
    to_canonical_string,
    to_dictionary_array,
)

_UNAMBIGUOUS_LABELS = (("1", "0"), ("yes", "no"), ("dead", "alive"))
"""Pairs of an event label and a censoring label. Other labels, such as 1 and 2, are used both
ways round, so they require `event_value`."""


def encode_events(values: ColumnValues, event_value: object) -> ColumnValues:
    """Return 1 for the rows that equal `event_value`, 0 for the others, and NaN if missing."""
    if event_value is None and isinstance(values, np.ndarray) and np.isin(values, (0, 1)).all():
        return values
    column = to_dictionary_array(values)
    is_used = np.bincount(column.codes + 1, minlength=len(column.dictionary) + 1)[1:] > 0
    labels = np.array([_normalize_label(value) for value in column.dictionary], object)
    used_labels = set(labels[is_used])
    if event_value is None:
        event_label = _infer_event_label(used_labels)
    else:
        event_label = _normalize_label(event_value)
        if event_label not in used_labels and len(used_labels) > 1:
            raise InputError(
                f"`event_value` is {event_value!r}, but `event` has only the values "
                f"{format_list(sorted(used_labels))}"
            )
    return np.append(labels == event_label, np.nan)[column.codes]


def _normalize_label(value: object) -> str:
    label = normalize_text(to_canonical_string(value))
    return {"true": "1", "false": "0"}.get(label, label)


def _infer_event_label(labels: set[str]) -> str:
    for event_label, censoring_label in _UNAMBIGUOUS_LABELS:
        if labels <= {event_label, censoring_label}:
            return event_label
    raise InputError(
        f"`event` must be 0 or 1, but has the values {format_list(sorted(labels))}; set "
        "`event_value` to the value that means that the event was observed"
    )
