"""Pickles and skops files that version 0.2.0 wrote still load."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import skops.io
from numpy.testing import assert_allclose

import gbdt_fast as gf

DIRECTORY = Path(__file__).parent / "models" / "pickled"
LOADERS = {
    "pickle": lambda path: pickle.loads(path.read_bytes()),
    "skops": lambda path: skops.io.load(path, trusted=gf.SKOPS_TYPES),
}


@pytest.mark.parametrize("extension", LOADERS)
def test_released_estimator_keeps_its_parameters_and_predictions(extension):
    expected = json.loads((DIRECTORY / "2-classifier.json").read_text())
    estimator = LOADERS[extension](DIRECTORY / f"2-classifier.{extension}")
    parameters = gf.GBDTClassifier(n_estimators=5, max_leaves=4, n_jobs=1).get_params()
    assert estimator.get_params() == parameters
    probabilities = estimator.predict_proba(np.array(expected["rows"]))
    assert_allclose(probabilities, expected["probabilities"], rtol=1e-12)
