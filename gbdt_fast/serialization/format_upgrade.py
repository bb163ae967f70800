"""Upgrades of the JSON document of a model file from earlier format versions."""

from typing import Any

from gbdt_fast.dataset.column import DATE, NUMBER
from gbdt_fast.dataset.schema import NO_TRAINING_STATISTICS
from gbdt_fast.io.cell_parsing import ColumnFormat
from gbdt_fast.io.table import SEMICOLON_LOCALE
from gbdt_fast.io.units import HOURS_MINUTES_UNIT
from gbdt_fast.serialization.schema_codec import encode_column_format


def upgrade_document(document: dict[str, Any]) -> None:
    """Convert a document of any released version to the current version, in place."""
    for upgrade in (_upgrade_from_version_1, _upgrade_from_version_2)[document["version"] - 1 :]:
        upgrade(document)


def _upgrade_from_version_2(document: dict[str, Any]) -> None:
    """Add the fields of version 3 to a version 2 document, in place."""
    # Version 2 recorded this flag only in the description of the split.
    split_description = document["training"]["validation"].get("split", "")
    document["training"]["is_trial_history"] = "pilots" in split_description
    for column in document["columns"]:
        if isinstance(column, dict):
            column["variants"] = []
    formats = [column["format"] for column in document["columns"] if not isinstance(column, str)]
    for column_format in filter(None, [*formats, *document["table"]["role_formats"].values()]):
        column_format |= {"has_magnitudes": False, "is_legacy": True}
    if not document["training"]["rows"]:  # An imported model.
        document["table"]["habits"] |= NO_TRAINING_STATISTICS


def _upgrade_from_version_1(document: dict[str, Any]) -> None:
    """Add the fields of version 2 to a version 1 document, in place.

    Version 1 stored locale formats per table rather than per column, and accepted a time of day
    (hours and minutes) in any numeric column.
    """
    locale_defaults = document["table"]["habits"]
    decimal_separator = locale_defaults.get(NUMBER, "")
    number_format = ColumnFormat(
        NUMBER, decimal_separator, HOURS_MINUTES_UNIT, has_thousands_separator=True
    )
    date_format = ColumnFormat(DATE, locale_defaults.get(DATE, ""))
    format_by_kind = {
        NUMBER: encode_column_format(number_format),
        DATE: encode_column_format(date_format),
    }
    for column in document["columns"]:
        column |= {
            "is_id": False,
            "is_text": False,
            "unseen_share": 0.0,
            "level_type": "",
            "format": format_by_kind.get(column["kind"]),
        }
    if decimal_separator == ",":
        locale_defaults |= SEMICOLON_LOCALE
    document["table"]["role_formats"] = {}
    document["target"] |= {"parts": [], "scales": [1.0], "baseline": [[], []]}
