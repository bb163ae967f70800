"""The metadata columns, declared once for `train`, `Model`, the estimators and the command line.

A metadata column holds a per-row value that is not a feature, such as the target or a sample
weight. It is passed as a column name or an array, and reaches losses and data splits in `Metadata`.
"""

import enum
from collections.abc import Container, Mapping
from typing import Any, NamedTuple


class MetadataType(enum.StrEnum):
    """The type of the values in a metadata column."""

    LABEL = "labels"
    NUMERIC = "numbers"
    """A scalar is broadcast to every row."""
    KEY = "keys"
    """Values are only compared for equality."""
    TIME = "times"


class MetadataUsage(enum.Enum):
    """The operation that needs a metadata column. Evaluation also needs those of prediction."""

    PREDICTION = enum.auto()
    EVALUATION = enum.auto()
    SPLITTING = enum.auto()


class MetadataColumnSpec(NamedTuple):
    """The value type, usage and help text of one metadata column."""

    value_type: MetadataType
    usage: MetadataUsage
    help: str = ""
    """If it is empty, no command-line flag is generated."""


METADATA_COLUMN_SPECS = {
    "target": MetadataColumnSpec(
        MetadataType.LABEL,
        MetadataUsage.EVALUATION,
        "The target (label) column. Repeat it for multi-output regression or multi-label "
        "classification.",
    ),
    "weight": MetadataColumnSpec(
        MetadataType.NUMERIC, MetadataUsage.EVALUATION, "The column of sample weights."
    ),
    "offset": MetadataColumnSpec(
        MetadataType.NUMERIC,
        MetadataUsage.PREDICTION,
        "A column that is added to the raw score (init score, base margin).",
    ),
    "exposure": MetadataColumnSpec(
        MetadataType.NUMERIC,
        MetadataUsage.PREDICTION,
        "The exposure column of a rate model. Its log is the offset, and the default loss "
        "becomes poisson.",
    ),
    "event": MetadataColumnSpec(
        MetadataType.NUMERIC,
        MetadataUsage.EVALUATION,
        "The event indicator for survival analysis: 1 if the event was observed, 0 if the "
        "duration is right-censored.",
    ),
    "query": MetadataColumnSpec(
        MetadataType.KEY,
        MetadataUsage.EVALUATION,
        "The query ID column for learning to rank. Rows are ranked within each query.",
    ),
    "groups": MetadataColumnSpec(
        MetadataType.KEY,
        MetadataUsage.SPLITTING,
        "The group ID column. Holdouts and folds keep each group on one side, to prevent leakage.",
    ),
    "time": MetadataColumnSpec(
        MetadataType.TIME,
        MetadataUsage.SPLITTING,
        "The columns that order the rows in time. Holdouts and folds become time series splits.",
    ),
    "folds": MetadataColumnSpec(MetadataType.KEY, MetadataUsage.SPLITTING),
}

MISSING_TARGET_MESSAGE = "`target` is required: a column name, or an array with one value per row"


def get_metadata_names(*usages: MetadataUsage) -> tuple[str, ...]:
    """Return the names of the metadata columns that have one of `usages`."""
    return tuple(name for name, spec in METADATA_COLUMN_SPECS.items() if spec.usage in usages)


def to_metadata_argument(metadata_name: str, column_names: list[str | None]) -> Any:
    """Return the value of the argument `metadata_name` that selects `column_names`.

    Return None if a name is None, which stands for values that were passed as an array.
    """
    if not all(column_names):
        return None
    is_time = METADATA_COLUMN_SPECS[metadata_name].value_type == MetadataType.TIME
    return column_names if is_time or len(column_names) > 1 else column_names[0]


def unpack_survival_target(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Split a structured target of a boolean and a duration, as scikit-survival uses, in two."""
    target: Any = arguments.get("target")
    field_names: Any = getattr(getattr(target, "dtype", None), "names", None) or ()
    if len(field_names) != 2 or target.dtype[0].kind != "b" or arguments.get("event") is not None:
        return arguments
    return {**arguments, "event": target[field_names[0]], "target": target[field_names[1]]}


def split_metadata_arguments(
    arguments: Mapping[str, Any], metadata_names: Container[str] = METADATA_COLUMN_SPECS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `arguments` into those in `metadata_names`, without None values, and all the others."""
    arguments = unpack_survival_target(arguments)
    metadata_arguments = {
        name: value
        for name, value in arguments.items()
        if name in metadata_names and value is not None
    }
    other_arguments = {
        name: value for name, value in arguments.items() if name not in metadata_names
    }
    return metadata_arguments, other_arguments
