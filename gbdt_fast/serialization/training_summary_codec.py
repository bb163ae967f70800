"""Conversion between a `TrainingSummary` and the `training` entry of a model file."""

from collections.abc import Mapping
from typing import Any

from gbdt_fast.serialization.integrity import get_field
from gbdt_fast.training_summary import TrainingSummary


def encode_training_summary(summary: TrainingSummary) -> dict[str, Any]:
    """Return the `training` entry. Fields whose value is None are omitted."""
    entry = {
        "rows": summary.row_count,
        "checksum": summary.target_checksum,
        "notes": summary.warnings,
        "history": summary.history,
        "is_trial_history": summary.is_trial_history,
        "validation": summary.validation,
        "blend": summary.ensemble,
        "profile": summary.drift_profile,
        "refit": summary.refit_record,
    }
    return {key: value for key, value in entry.items() if value is not None}


def decode_training_summary(entry: Mapping[str, Any]) -> TrainingSummary:
    """Read the `training` entry. The drift profile is validated later, when it is used."""
    validation: Any = get_field(entry, "validation", dict)
    return TrainingSummary(
        row_count=get_field(entry, "rows", int),
        target_checksum=entry.get("checksum"),
        warnings=tuple(get_field(entry, "notes", list)),
        history=get_field(entry, "history", dict),
        is_trial_history=get_field(entry, "is_trial_history", bool),
        validation=validation,
        ensemble=tuple(get_field(entry, "blend", list)),
        drift_profile=entry.get("profile"),
        refit_record=get_field(entry, "refit", dict) if "refit" in entry else None,
    )
