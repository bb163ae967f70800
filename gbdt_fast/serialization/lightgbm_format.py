"""Constants of LightGBM's text format that both the importer and the exporter use."""

import numpy as np

ZERO_THRESHOLD = float(np.float32(1e-35))
"""LightGBM treats a feature value of at most this magnitude as 0."""

# A split's `decision_type` has two flag bits, followed by a two-bit missing-value type.
CATEGORICAL_FLAG = 1
DEFAULT_LEFT_FLAG = 2
MISSING_TYPE_SHIFT = 2
MISSING_TYPE_MASK = 3
MISSING_TYPE_ZERO = 1
MISSING_TYPE_NAN = 2

BITSET_WORD_DTYPE = "<u4"
"""A category set is a bitset of these words, in `cat_threshold`."""
BITSET_WORD_BITS = 32


def make_default_feature_names(n_features: int) -> list[str]:
    """Return the names that LightGBM gives to the features of an unnamed matrix."""
    return [f"Column_{index}" for index in range(n_features)]
