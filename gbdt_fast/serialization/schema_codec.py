"""Conversion between a `Schema` and the `columns`, `derived` and `table` entries of a model file.

The keys are those of the released format, and do not follow the attribute names.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, DATE, NUMBER, Column
from gbdt_fast.dataset.column_profiler import UNUSED_CONSTANT
from gbdt_fast.dataset.derived_features import DatePart, DerivedFeature, SentinelIndicator
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.engine.arrays import Array
from gbdt_fast.feature_engineering.category_statistic import CategoryStatistic
from gbdt_fast.feature_engineering.interactions import InteractionFeature
from gbdt_fast.feature_engineering.text import TextLength, TextScore, WordCount
from gbdt_fast.io.cell_parsing import LOCALE_FORMATS, TEXT, ColumnFormat
from gbdt_fast.serialization.archive import ArchiveReader
from gbdt_fast.serialization.integrity import check_integrity, get_field, make_corruption_error

_DERIVED_FEATURE_CLASSES: tuple[type[DerivedFeature], ...] = (
    DatePart,
    SentinelIndicator,
    CategoryStatistic,
    InteractionFeature,
    TextLength,
    TextScore,
    WordCount,
)
"""Every subclass of `DerivedFeature` must be listed here, or its models cannot be loaded."""

_DERIVED_FEATURE_CLASS_BY_KIND = {
    kind: feature_class
    for feature_class in _DERIVED_FEATURE_CLASSES
    for kind in feature_class.LABELS
}
_COLUMN_KINDS = frozenset({NUMBER, DATE, CATEGORY})
_FORMAT_KINDS = frozenset({NUMBER, DATE, TEXT})
_CENTURY_START_LIMIT = 9900
"""An exclusive bound, so that a two-digit year expands to at most four digits."""


def encode_schema(schema: Schema, *, abbreviate_columns: bool) -> dict[str, Any]:
    """Return the schema's entries of the JSON document.

    With `abbreviate_columns`, a constant numeric column is stored as its name alone. Most of the
    million columns of a feature-hashed matrix are constant.
    """
    return {
        "columns": [
            column.name
            if abbreviate_columns and _can_abbreviate(column)
            else _encode_column(column)
            for column in schema.columns
        ],
        "derived": [
            {"kind": feature.kind, "sources": feature.sources, "output": feature.output_index}
            for feature in schema.derived_features
        ],
        "table": {
            "names": schema.table_column_names,
            "has_names": schema.has_names,
            "habits": dict(sorted(schema.locale_defaults.items())),
            "role_formats": {
                name: encode_column_format(column_format)
                for name, column_format in schema.metadata_formats.items()
            },
        },
    }


def encode_derived_feature_arrays(schema: Schema) -> dict[str, Array]:
    """Return the lookup tables of the derived features by member name, with delta-encoded keys."""
    arrays = {}
    for index, feature in enumerate(schema.derived_features):
        arrays[f"derived/{index}/table"] = feature.table
        arrays[f"derived/{index}/keys"] = np.diff(feature.keys, prepend=0)
    return arrays


def _can_abbreviate(column: Column) -> bool:
    return column.unused_reason == UNUSED_CONSTANT and column.kind == NUMBER and not column.format


def _encode_column(column: Column) -> dict[str, Any]:
    return {
        "name": column.name,
        "kind": column.kind,
        "levels": column.categories,
        "variants": column.variant_spellings,
        "is_ordered": column.is_ordered,
        "missing_share": column.missing_fraction,
        "unused": column.unused_reason,
        "is_id": column.is_id,
        "is_text": column.is_text,
        "unseen_share": column.unseen_fraction,
        "level_type": column.category_type,
        "format": encode_column_format(column.format) if column.format else None,
    }


def encode_column_format(column_format: ColumnFormat) -> dict[str, Any]:
    """Return the JSON object that records how a column's strings are parsed."""
    return {
        "kind": column_format.kind,
        "convention": column_format.locale_format,
        "unit": column_format.unit,
        "is_grouped": column_format.has_thousands_separator,
        "first_year": column_format.century_start,
        "has_magnitudes": column_format.has_magnitudes,
        "is_legacy": column_format.is_legacy,
        "marks": list(column_format.sentinels),
    }


def decode_schema(archive: ArchiveReader) -> Schema:
    """Read and validate the schema."""
    document = archive.document
    table = document["table"]
    columns = tuple(map(_decode_column, document["columns"]))
    table_column_names = tuple(get_field(table, "names", list))
    locale_defaults = get_field(table, "habits", dict)
    check_integrity(
        all(isinstance(value, str) for value in (*table_column_names, *locale_defaults.values())),
        "a value in 'table.names' or 'table.habits' is not a string",
    )
    _validate_columns(columns, table_column_names)
    return Schema(
        columns=columns,
        derived_features=tuple(
            _decode_derived_feature(archive, index, columns)
            for index in range(len(document["derived"]))
        ),
        table_column_names=table_column_names,
        has_names=get_field(table, "has_names", bool),
        locale_defaults=locale_defaults,
        metadata_formats={
            name: _decode_column_format(entry, _FORMAT_KINDS)
            for name, entry in get_field(table, "role_formats", dict).items()
        },
    )


def _validate_columns(columns: Sequence[Column], table_column_names: Sequence[str]) -> None:
    check_integrity(columns, "'columns' is empty")
    check_integrity(
        all(
            isinstance(text, str)
            for column in columns
            for text in (*column.categories, *column.variant_spellings)
        ),
        "a category is not a string",
    )
    names = {column.name for column in columns}
    check_integrity(len(names) == len(columns), "'columns' has duplicate names")
    check_integrity(names <= set(table_column_names), "a column is absent from 'table.names'")
    unknown_kinds = {column.kind for column in columns} - _COLUMN_KINDS
    check_integrity(not unknown_kinds, f"unknown column kinds {sorted(unknown_kinds)}")


def _decode_column(entry: str | Mapping[str, Any]) -> Column:
    if isinstance(entry, str):
        return Column(entry, unused_reason=UNUSED_CONSTANT)
    kind = get_field(entry, "kind", str)
    column_format = None
    if entry["format"] is not None:
        column_format = _decode_column_format(entry["format"], _FORMAT_KINDS & {kind})
    return Column(
        name=get_field(entry, "name", str),
        kind=kind,
        categories=tuple(get_field(entry, "levels", list)),
        variant_spellings=tuple(get_field(entry, "variants", list)),
        is_ordered=get_field(entry, "is_ordered", bool),
        missing_fraction=get_field(entry, "missing_share", float),
        unused_reason=get_field(entry, "unused", str),
        is_id=get_field(entry, "is_id", bool),
        is_text=get_field(entry, "is_text", bool),
        unseen_fraction=get_field(entry, "unseen_share", float),
        category_type=get_field(entry, "level_type", str),
        format=column_format,
    )


def _decode_column_format(entry: Mapping[str, Any], allowed_kinds: Collection[str]) -> ColumnFormat:
    kind = get_field(entry, "kind", str)
    if kind not in allowed_kinds:
        raise make_corruption_error(f"format kind {kind!r} does not apply to its column")
    locale_format = get_field(entry, "convention", str)
    if locale_format and locale_format not in LOCALE_FORMATS.get(kind, ()):
        raise make_corruption_error(f"unknown 'convention' {locale_format!r} for kind {kind!r}")
    century_start = get_field(entry, "first_year", int)
    if not 0 < century_start < _CENTURY_START_LIMIT:
        raise make_corruption_error(f"'first_year' is out of range: {century_start}")
    sentinels = tuple(get_field(entry, "marks", list))
    check_integrity(
        all(isinstance(sentinel, str) for sentinel in sentinels),
        "a sentinel value in 'marks' is not a string",
    )
    return ColumnFormat(
        kind=kind,
        locale_format=locale_format,
        unit=get_field(entry, "unit", str),
        has_thousands_separator=get_field(entry, "is_grouped", bool),
        century_start=century_start,
        has_magnitudes=get_field(entry, "has_magnitudes", bool),
        is_legacy=get_field(entry, "is_legacy", bool),
        sentinels=sentinels,
    )


def _decode_derived_feature(
    archive: ArchiveReader, index: int, columns: Sequence[Column]
) -> DerivedFeature:
    entry = archive.document["derived"][index]
    kind = get_field(entry, "kind", str)
    feature = _DERIVED_FEATURE_CLASS_BY_KIND[kind](
        kind=kind,
        sources=tuple(get_field(entry, "sources", list)),
        output_index=get_field(entry, "output", int),
        keys=archive.read_array(f"derived/{index}/keys", np.int64).cumsum(),
        table=archive.read_array(f"derived/{index}/table", np.float32),
    )
    check_integrity(
        all(source >= 0 for source in feature.sources)
        and feature.is_compatible([columns[source] for source in feature.sources]),
        f"derived feature {index} of kind {kind!r} is incompatible with its source columns",
    )
    return feature
