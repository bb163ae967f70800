"""`target_encoding=False` leaves a high-cardinality column only its subset splits."""

import numpy as np
import pytest

import gbdt_fast as gf


@pytest.mark.parametrize("target_encoding", [True, False])
def test_setting_decides_whether_encodings_are_derived(target_encoding):
    X = np.random.default_rng(0).integers(60, size=(2000, 1))
    y = X[:, 0] % 2
    model = gf.train(
        X, y, n_estimators=5, categorical_features=[0], target_encoding=target_encoding
    )
    assert bool(model.schema.derived_features) == target_encoding
    assert (model.predict(X) == y).all()
