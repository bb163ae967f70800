"""The screened split search: which features use coarse bins, and the check that revises that.

A screened feature's histograms use `COARSE_BINS` bins. Its fine-bin histogram is built only for a
node that selects it. Coarse bins can hide an effect in a thin tail or a narrow interval, or a
high-frequency one. So before the first tree, and at doubling intervals afterwards, the *screening
check* builds fine-bin histograms over all rows. A feature with a high gain at a threshold inside a
coarse bin uses fine bins from then on.
"""

import math

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.bins import BIN_LIMIT, Bins
from gbdt_fast.engine.binning.tiles import COARSE_BINS, get_first_fine_bin
from gbdt_fast.engine.grower.fixed_point import MAX_PACKED_ROWS, get_bit_layout, unpack_word
from gbdt_fast.engine.grower.quantization import TOTAL_COUNT, TOTAL_GRADIENTS, TOTAL_HESSIANS
from gbdt_fast.engine.grower.state import FeatureConstraints, SplitParameters
from gbdt_fast.engine.jit.compiler import entry_point, inline, task
from gbdt_fast.engine.jit.numerics import fill
from gbdt_fast.engine.parallel.scheduler import run_tasks

_MIN_SCREENED_FEATURES = 12
"""With fewer eligible features, the extra fine-bin histogram costs more than coarse bins save."""
_MIN_SCREENED_FEATURES_DISTRIBUTED = 64
"""On a cluster, that histogram also costs one more network round trip per split."""
_FIRST_CHECK_INTERVAL = 8
"""The number of trees between the first two checks. It must be a power of two."""
_SIGNIFICANCE_MARGIN = 4.0
"""How far a hidden gain must exceed the expected maximum under noise, in random split gains."""
_MIN_RELATIVE_GAIN = 0.5
"""The fraction of the coarse-bin gain, and of the median split gain, that it must also exceed."""


def select_coarse_features(
    n_bins: Array, constraints: FeatureConstraints, split_search: str | None, is_distributed: bool
) -> Array:
    """Return a mask of the features to screen. It never depends on the hardware."""
    is_eligible = (n_bins > COARSE_BINS) & ~constraints.is_categorical
    if split_search:
        return is_eligible & (split_search == "screened")
    min_features = _MIN_SCREENED_FEATURES_DISTRIBUTED if is_distributed else _MIN_SCREENED_FEATURES
    return is_eligible & (is_eligible.sum() >= min_features)


def is_check_due(n_trees: int) -> bool:
    """Return whether the screening check runs after `n_trees` trees: 0, 8, 24, 56, 120, ..."""
    return (n_trees + _FIRST_CHECK_INTERVAL).bit_count() == 1


def build_fine_histograms(
    bins: Bins, is_coarse: Array, quantized_words: Array, n_threads: int
) -> Array:
    """Sum the gradients and hessians of all rows by fine bin, for each coarse feature.

    The result has the shape (n_coarse_features, 2, BIN_LIMIT), and is not cumulative.
    """
    features = np.flatnonzero(is_coarse)
    histograms = np.zeros((len(features), 2, BIN_LIMIT), np.int64)
    accumulator_buffers = np.empty((n_threads, BIN_LIMIT), np.int64)
    job = (bins, features, quantized_words, histograms, accumulator_buffers)
    run_tasks(_build_fine_histogram, job, len(features), n_threads)
    return histograms


@task
def _build_fine_histogram(
    job: tuple[Bins, Array, Array, Array, Array], task_index: int, worker: int
) -> None:
    bins, features, quantized_words, histograms, accumulator_buffers = job
    feature = features[task_index]
    accumulators = accumulator_buffers[worker]
    if bins.is_sparse:
        entry_start, entry_stop = bins.entry_starts[feature], bins.entry_starts[feature + 1]
        column = bins.entry_bins[entry_start:entry_stop]
        rows = bins.entry_rows[entry_start:entry_stop]
    else:
        column = bins.dense[feature, : bins.n_rows]
        rows = bins.entry_rows  # Unused, but Numba needs a value of the same type.
    for word_index in range(len(quantized_words)):
        words = quantized_words[word_index]
        layout = get_bit_layout(word_index, len(quantized_words))
        for start in range(0, len(column), MAX_PACKED_ROWS):
            fill(accumulators, 0)
            stop = min(start + MAX_PACKED_ROWS, len(column))
            for index in range(np.uint64(start), np.uint64(stop)):
                accumulators[column[index]] += words[rows[index] if bins.is_sparse else index]
            for bin_index in range(BIN_LIMIT):
                sum_gradients, sum_hessians, _ = unpack_word(accumulators[bin_index], layout)
                histograms[task_index, 0, bin_index] += sum_gradients
                histograms[task_index, 1, bin_index] += sum_hessians


def find_features_needing_fine_bins(
    histograms: Array,
    n_bins: Array,
    shard_totals: Array,
    previous_tree_nodes: Array,
    params: SplitParameters,
) -> Array:
    """Return a mask of the features in `histograms` with a useful threshold inside a coarse bin.

    The gain of that threshold must be statistically significant. It must also be large relative to
    both the feature's best gain on coarse bins and the median split gain of the previous tree.
    """
    totals = shard_totals[:, 0].sum(axis=0).tolist()
    sum_gradients = totals[TOTAL_GRADIENTS]
    sum_hessians = totals[TOTAL_HESSIANS]
    prior = params.l2 + params.min_samples_leaf * sum_hessians / max(totals[TOTAL_COUNT], 1)
    gains = np.empty((2, len(histograms)))
    _compute_best_gains(histograms, n_bins, sum_gradients, sum_hessians, prior, gains)
    hidden_gains, coarse_gains = gains

    # On pure noise, the best of n thresholds gains about 2 log(n) times as much as a random one.
    noise_gain = (2 * math.log(n_bins.sum()) + _SIGNIFICANCE_MARGIN) * params.random_split_gain
    is_split = previous_tree_nodes["left"] > 0
    previous_gains = previous_tree_nodes["gain"][is_split] / params.gain_scale
    median_gain = np.median(previous_gains) if len(previous_gains) else 0.0
    min_relevant_gains = _MIN_RELATIVE_GAIN * np.maximum(coarse_gains, median_gain)
    return (hidden_gains > noise_gain) & (hidden_gains > min_relevant_gains)


@entry_point
def _compute_best_gains(
    histograms: Array,
    n_bins: Array,
    sum_gradients: int,
    sum_hessians: int,
    prior: float,
    out: Array,
) -> None:
    """Write each feature's best gain inside a coarse bin to `out[0]`, and between two to `out[1]`.

    All sums are `(sum_gradients, sum_hessians)` pairs.
    """
    for index in range(len(histograms)):
        gradients, hessians = histograms[index, 0], histograms[index, 1]
        hidden_gain, coarse_gain = 0.0, 0.0
        lower_sums = (gradients[0], hessians[0])
        for coarse_bin in range(1, COARSE_BINS):
            start = get_first_fine_bin(coarse_bin, n_bins[index])
            stop = get_first_fine_bin(coarse_bin + 1, n_bins[index])
            bin_sums, left_sums = (0, 0), (0, 0)
            for fine_bin in range(start, stop):
                bin_sums = (bin_sums[0] + gradients[fine_bin], bin_sums[1] + hessians[fine_bin])
            for fine_bin in range(start, stop - 1):
                left_sums = (left_sums[0] + gradients[fine_bin], left_sums[1] + hessians[fine_bin])
                hidden_gain = max(hidden_gain, _compute_gain(left_sums, bin_sums, prior))
            gain = _compute_gain(lower_sums, (sum_gradients, sum_hessians), prior)
            coarse_gain = max(coarse_gain, gain)
            lower_sums = (lower_sums[0] + bin_sums[0], lower_sums[1] + bin_sums[1])
        out[0, index] = hidden_gain
        out[1, index] = coarse_gain


@inline
def _compute_gain(left: tuple[int, int], parent: tuple[int, int], prior: float) -> float:
    """Return the gain of splitting `left` from `parent`, with `prior` added to each hessian sum."""
    excess = left[0] - float(parent[0]) * left[1] / max(parent[1], 1)
    return excess * excess * (1 / (left[1] + prior) + 1 / (parent[1] - left[1] + prior))
