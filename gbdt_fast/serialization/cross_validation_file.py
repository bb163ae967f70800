"""The file of a cross-validation result: an archive that contains each fold's model file."""

import io
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization.archive import ArchiveReader, pack_archive
from gbdt_fast.serialization.model_file import read_model, serialize_model

_FORMAT = "gbdt-fast cross-validation"
_VERSION = 1


class CrossValidationContent(NamedTuple):
    """What the file stores."""

    summary: Mapping[str, Any]
    """The scores and descriptions, in JSON types."""
    folds: Array
    raw_scores: Array
    """The out-of-fold raw scores of the tested rows, of shape (n_tested_rows, n_outputs)."""
    predictors: Sequence[Predictor]


def serialize_cross_validation(content: CrossValidationContent) -> bytes:
    """Return the bytes of the file."""
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "n_models": len(content.predictors),
        "summary": content.summary,
    }
    arrays = {"folds": content.folds.astype(np.int64), "raw_scores": content.raw_scores}
    for index, predictor in enumerate(content.predictors):
        arrays[f"models/{index}.gbdt"] = np.frombuffer(serialize_model(predictor), np.uint8)
    return pack_archive(document, arrays)


def read_cross_validation(file: IO[bytes]) -> CrossValidationContent:
    """Read the file. Malformed content may raise any exception."""
    archive = ArchiveReader(file)
    document = archive.document
    if (document["format"], document["version"]) != (_FORMAT, _VERSION):
        raise InputError(
            f"expected the format {_FORMAT!r} version {_VERSION}; got {document['format']!r} "
            f"version {document['version']}"
        )
    predictors = [
        read_model(io.BytesIO(archive.read_array(f"models/{index}.gbdt", np.uint8).tobytes()))
        for index in range(document["n_models"])
    ]
    folds = archive.read_array("folds", np.int64)
    shape = np.count_nonzero(folds >= 0), predictors[0].task.loss.n_outputs
    raw_scores = archive.read_array("raw_scores", np.float64).reshape(shape)
    return CrossValidationContent(document["summary"], folds, raw_scores, predictors)
