"""Writing and reading the model file, which `docs/model-file.md` specifies.

Every release must read every earlier format version. The `*_codec` modules convert the components
of a model, and this module assembles them.
"""

import dataclasses
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.errors import InputError
from gbdt_fast.prediction import IntervalCalibration, PredictionOptions, Predictor
from gbdt_fast.serialization.archive import ArchiveReader, pack_archive
from gbdt_fast.serialization.forest_codec import decode_forest, encode_forest
from gbdt_fast.serialization.format_upgrade import upgrade_document
from gbdt_fast.serialization.integrity import check_integrity
from gbdt_fast.serialization.row_filter_codec import (
    decode_row_filters,
    encode_row_filter_arrays,
    encode_row_filters,
)
from gbdt_fast.serialization.schema_codec import (
    decode_schema,
    encode_derived_feature_arrays,
    encode_schema,
)
from gbdt_fast.serialization.task_codec import decode_task, encode_task
from gbdt_fast.serialization.training_summary_codec import (
    decode_training_summary,
    encode_training_summary,
)

FORMAT_NAME = "gbdt-fast"
FORMAT_VERSION = 3


def serialize_model(model: Predictor) -> bytes:
    """Return the bytes of the model file."""
    arrays = encode_forest(model.forest, "trees") | encode_derived_feature_arrays(model.schema)
    arrays |= encode_row_filter_arrays(model.training_summary.row_filters)
    if model.calibration:
        arrays |= _encode_calibration(model.calibration)
    return pack_archive(build_document(model, abbreviate_columns=True), arrays)


def build_document(model: Predictor, *, abbreviate_columns: bool) -> dict[str, Any]:
    """Return the JSON document: everything in the model except its arrays.

    With `abbreviate_columns`, a constant numeric column is stored as its name alone.
    """
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        **encode_schema(model.schema, abbreviate_columns=abbreviate_columns),
        **encode_task(model.task),
        "roles": dict(model.metadata_columns),
        "training": encode_training_summary(model.training_summary),
        "row_filters": encode_row_filters(model.training_summary.row_filters),
        "has_intervals": model.calibration is not None,
    }


def _encode_calibration(calibration: IntervalCalibration) -> dict[str, Array]:
    return encode_forest(calibration.scale_scorer.forest, "interval_trees") | {
        "intervals/ratios": calibration.normalized_residuals,
        "intervals/shares": calibration.cumulative_weights,
    }


def read_model(file: IO[bytes]) -> Predictor:
    """Read and validate a model file. Any malformed content raises `InputError`."""
    try:
        return _decode_model(ArchiveReader(file))
    except InputError:
        raise
    except Exception as error:  # Malformed input makes zipfile, json and NumPy raise many types.
        raise InputError(
            f"the model file is corrupt or truncated ({type(error).__name__}: {error})"
        ) from None


def _decode_model(archive: ArchiveReader) -> Predictor:
    document = archive.document
    _validate_format_version(document)
    upgrade_document(document)
    schema = decode_schema(archive)
    task = decode_task(document)
    calibration = None
    if document["has_intervals"]:
        calibration = _decode_calibration(archive, schema.n_features)
    return Predictor(
        schema=schema,
        task=task,
        scorer=Scorer(decode_forest(archive, "trees", task.loss.n_outputs, schema.n_features)),
        metadata_columns=_decode_metadata_columns(document["roles"]),
        training_summary=dataclasses.replace(
            decode_training_summary(document["training"]),
            row_filters=decode_row_filters(archive, len(schema.columns)),
        ),
        options=PredictionOptions.from_settings(task.settings),
        calibration=calibration,
    )


def _validate_format_version(document: Mapping[str, Any]) -> None:
    check_integrity(document["format"] == FORMAT_NAME, f"'format' is not {FORMAT_NAME!r}")
    version = document["version"]
    check_integrity(version >= 1, f"'version' must be at least 1; got {version}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the model file has format version {version}, but this release reads versions up to "
            f"{FORMAT_VERSION}; upgrade gbdt-fast"
        )


def _decode_calibration(archive: ArchiveReader, n_features: int) -> IntervalCalibration:
    residuals = archive.read_array("intervals/ratios", np.float64)
    cumulative_weights = archive.read_array("intervals/shares", np.float64, len(residuals))
    scale_forest = decode_forest(archive, "interval_trees", n_outputs=1, n_features=n_features)
    return IntervalCalibration(Scorer(scale_forest), residuals, cumulative_weights)


def _decode_metadata_columns(entry: Mapping[str, Any]) -> Mapping[str, list[str | None]]:
    for metadata_name, column_names in entry.items():
        check_integrity(
            column_names and all(isinstance(name, str | None) for name in column_names),
            f"entry {metadata_name!r} of 'roles' must be a non-empty list of strings or nulls",
        )
    return entry
