"""Tables with few distinct values, on which all three libraries have the same bins."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

ROW_COUNT = 1200
_rng = np.random.default_rng(0)
X = _rng.integers(1, 9, (ROW_COUNT, 5)).astype(float)
X[_rng.random(ROW_COUNT) < 0.1, 3] = np.nan
SIGNAL = np.sin(X[:, 0]) + 0.05 * X[:, 1] * (X[:, 2] - 4) + np.isnan(X[:, 3])
_noisy_signal = SIGNAL + _rng.normal(0, 0.5, ROW_COUNT)
WEIGHT = _rng.uniform(1, 9, ROW_COUNT)
OFFSET = _rng.normal(0, 0.3, ROW_COUNT)
TARGETS = {
    "value": _noisy_signal,
    "positive": np.exp(_noisy_signal / 2),
    "count": _rng.poisson(np.exp(1.5 * SIGNAL - 1)).astype(float),
    "fraction": 1 / (1 + np.exp(-_noisy_signal)),
    "binary": (_noisy_signal > 1).astype(int),
    "majority": (_noisy_signal > -0.5).astype(int),
    "classes": np.digitize(_noisy_signal, [-0.5, 0.5, 1]),
}
GROUP_SIZES = [20] * (ROW_COUNT // 20)
TRAINING = slice(0, 800)
VALIDATION = slice(800, None)

FRAME = pd.DataFrame(X, columns=["a", "b", "c c", "d", "e"])
FRAME["a"] = pd.Categorical(np.array(list("-hgfedcba"))[X[:, 0].astype(int)])
FRAME["b"] = pd.Categorical(X[:, 1].astype(int) * 10, ordered=True)


def split_rows(data, y):
    """Return the training and the validation rows, each as `(data, y)`."""
    return (data[TRAINING], y[TRAINING]), (data[VALIDATION], y[VALIDATION])


def assert_same_curves(actual, expected, rtol):
    assert {name: list(curves) for name, curves in actual.items()} == {
        name: list(curves) for name, curves in expected.items()
    }
    for set_name, curves in expected.items():
        for name, curve in curves.items():
            assert_allclose(actual[set_name][name], curve, rtol=rtol, err_msg=name)


def compute_relative_difference(actual, expected):
    """Return the root mean squared difference, in standard deviations of `expected`."""
    assert np.shape(actual) == np.shape(expected)
    return np.sqrt(np.mean(np.square(actual - expected))) / np.std(expected, axis=0).mean()


def compute_logistic_gradients(label, raw_scores):
    probabilities = 1 / (1 + np.exp(-raw_scores))
    return probabilities - label, probabilities * (1 - probabilities)


def compute_softmax_gradients(label, raw_scores):
    probabilities = np.exp(raw_scores) / np.exp(raw_scores).sum(axis=1, keepdims=True)
    return probabilities - np.eye(4)[label.astype(int)], probabilities * (1 - probabilities)
