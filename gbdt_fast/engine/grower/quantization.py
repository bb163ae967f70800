"""Gradient quantization: convert one tree's gradients and hessians to fixed-point words.

The first pass over the rows measures their magnitudes, from which `choose_scale` selects the
quantization steps and the packed or wide format. The second pass rounds stochastically, writes the
words, and lists the sampled rows as the rows of the root.
"""

import math
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.grower.fixed_point import (
    MAX_PACKED_MAGNITUDE,
    MAX_PACKED_ROWS,
    MAX_TOTAL_MAGNITUDE,
    MAX_WIDE_HESSIAN,
    pack_word,
)
from gbdt_fast.engine.grower.partition import Shards, get_shard_index
from gbdt_fast.engine.grower.sampling import RowSampler, compute_sampling_weight
from gbdt_fast.engine.jit.compiler import entry_point, inline, inline_view, task
from gbdt_fast.engine.jit.intrinsics import bitcast
from gbdt_fast.engine.jit.numerics import EXPONENT_BIAS, MANTISSA_BITS, cast_to_int64, hash_uint32
from gbdt_fast.engine.parallel.scheduler import TaskLauncher
from gbdt_fast.errors import InputError

MIN_TYPICAL_STEPS = 4.0
"""The packed format is used if the typical gradient and hessian are at least this many steps."""

# Indices into `shard_totals[shard, 0]`, the result of `Quantizer.quantize_gradients`.
TOTAL_GRADIENTS = 0
TOTAL_HESSIANS = 1
TOTAL_COUNT = 2
TOTAL_SQUARED_GRADIENTS = 3

# Indices into `magnitude_stats[shard, channel]`, the result of `Quantizer.measure_gradients`.
_MAX_MAGNITUDE = 0  # Stored as the bits of a float64.
_SUM_EXPONENTS = 1
_NONZERO_COUNT = 2

_GRADIENT_CHANNEL = 0
_HESSIAN_CHANNEL = 1

_BLOCK_ROWS = 2048
_SQUARED_GRADIENT_BITS = 15
"""Only this many high bits of a gradient are squared, so that their sum cannot overflow."""
_ABSOLUTE_VALUE_MASK = (1 << 63) - 1
_MIN_MAGNITUDE = 1e-280
"""A smaller maximum is treated as 0, because its quantization step would underflow."""


class QuantizationScale(NamedTuple):
    """The value of one integer step, and the word format."""

    gradient_step: float
    hessian_step: float
    is_wide: bool
    square_shift: int = 0
    """The right shift that leaves `_SQUARED_GRADIENT_BITS` bits of a quantized gradient."""


class _QuantizationJob(NamedTuple):
    gradients: Array
    hessians: Array
    sampler: RowSampler
    quantized_words: Array
    shards: Shards
    shard_results: Array
    """int64 (n_shards, 2, 8): the magnitude statistics, then the totals of the second pass."""
    sampling_weights: Array
    """(n_threads, _BLOCK_ROWS): the weights of each worker's current block of rows."""


class Quantizer:
    """Writes the quantized words that histograms sum, and the root's rows in `shards`.

    Both passes return the same buffer, so each call overwrites the previous result.
    """

    def __init__(self, quantized_words: Array, shards: Shards, n_threads: int) -> None:
        self._quantized_words = quantized_words
        self._shards = shards
        self._launch_measurement = TaskLauncher(_measure_shard, n_threads)
        self._launch_quantization = TaskLauncher(_quantize_shard, n_threads)
        self._shard_results = np.zeros((shards.n_shards, 2, 8), np.int64)
        self._sampling_weights = np.ones((n_threads, _BLOCK_ROWS))

    def measure_gradients(self, gradients: Array, hessians: Array, sampler: RowSampler) -> Array:
        """Keep one tree's gradients, and return their magnitude statistics for `choose_scale`."""
        self._job = _QuantizationJob(
            gradients,
            hessians,
            sampler,
            self._quantized_words,
            self._shards,
            self._shard_results,
            self._sampling_weights,
        )
        self._launch_measurement(self._job, self._shards.n_shards)
        return self._shard_results

    def quantize_gradients(self, scale: QuantizationScale, seed: int) -> Array:
        """Quantize the measured gradients, and return each shard's totals (see `TOTAL_*`)."""
        self._launch_quantization((self._job, scale, seed), self._shards.n_shards)
        return self._shard_results


def choose_scale(magnitude_stats: Array, n_rows: int, tolerance: float = 0.0) -> QuantizationScale:
    """Choose the quantization steps and the word format from the statistics of all shards.

    The packed format is used if it meets `MIN_TYPICAL_STEPS`, or if the variance of its rounding
    errors, summed over `n_rows` rows, is below `tolerance`.
    """
    gradient_step, hessian_step, is_wide, n_steps = _compute_steps(
        magnitude_stats, n_rows, MIN_TYPICAL_STEPS, tolerance
    )
    if not math.isfinite(gradient_step + hessian_step):
        raise InputError("the gradients or hessians are no longer finite; lower `learning_rate`")
    square_shift = max(0, n_steps.bit_length() - _SQUARED_GRADIENT_BITS)
    return QuantizationScale(gradient_step, hessian_step, is_wide, square_shift)


def estimate_random_split_gain(scale: QuantizationScale, shard_totals: Array) -> float:
    """Return the expected gain of a random split, `sum(g**2) / sum(h)`, in quantized units."""
    sum_hessians = sum(shard_totals[:, 0, TOTAL_HESSIANS].tolist())
    sum_squares = sum(shard_totals[:, 0, TOTAL_SQUARED_GRADIENTS].tolist())
    return sum_squares * 4.0**scale.square_shift / max(sum_hessians, 1)


@inline_view
def _load_block(job: _QuantizationJob, start: int, weights: Array) -> tuple[Array, Array]:
    """Return a block's gradients and hessians, and write its sampling weights to `weights`."""
    gradients = job.gradients[start : start + _BLOCK_ROWS]
    hessians = job.hessians[start : start + _BLOCK_ROWS]
    for row in range(len(gradients) if job.sampler.can_drop_rows else 0):
        weights[row] = compute_sampling_weight(
            job.sampler, start + row, gradients[row], hessians[row]
        )
    return gradients, hessians


@task
def _measure_shard(job: _QuantizationJob, shard: int, worker: int) -> None:
    """Compute the magnitude statistics of one shard's gradients and hessians."""
    weights = job.sampling_weights[worker]
    stats = job.shard_results[shard]
    stats[:] = 0
    for start in range(0, len(job.gradients), _BLOCK_ROWS):
        if get_shard_index(job.shards, start) == shard:
            gradients, hessians = _load_block(job, start, weights)
            _update_magnitude_stats(gradients, weights, stats[_GRADIENT_CHANNEL])
            _update_magnitude_stats(hessians, weights, stats[_HESSIAN_CHANNEL])


@inline
def _update_magnitude_stats(values: Array, weights: Array, stats: Array) -> None:
    """Add a block to `stats`. Non-negative floats have the same order as their bits."""
    max_bits = stats[_MAX_MAGNITUDE]
    sum_exponents = 0
    n_nonzero = 0
    for row in range(len(values)):
        bits = bitcast(values[row] * weights[row], np.int64) & _ABSOLUTE_VALUE_MASK
        max_bits = max(max_bits, bits)
        sum_exponents += bits >> MANTISSA_BITS
        n_nonzero += bits != 0
    stats[_MAX_MAGNITUDE] = max_bits
    stats[_SUM_EXPONENTS] += sum_exponents
    stats[_NONZERO_COUNT] += n_nonzero


@entry_point
def _compute_steps(
    magnitude_stats: Array, n_rows: int, min_typical_steps: float, tolerance: float
) -> tuple[float, float, bool, int]:
    """Return the gradient step, the hessian step, `is_wide`, and the largest gradient in steps."""
    max_gradient, typical_gradient = _reduce_magnitude_stats(magnitude_stats, _GRADIENT_CHANNEL)
    max_hessian, typical_hessian = _reduce_magnitude_stats(magnitude_stats, _HESSIAN_CHANNEL)
    rows_per_accumulator = min(n_rows, MAX_PACKED_ROWS)
    # Rounding up adds at most one step. An integer `n_steps` keeps a constant hessian exact.
    n_steps = MAX_PACKED_MAGNITUDE // rows_per_accumulator - 1
    typical_fraction = min(typical_gradient / max_gradient, typical_hessian / max_hessian)
    max_step = max(max_gradient, max_hessian) / n_steps
    rounding_variance = n_rows * max_step * max_step / 4
    if typical_fraction * n_steps >= min_typical_steps or rounding_variance < tolerance:
        return max_gradient / n_steps, max_hessian / n_steps, False, n_steps
    n_steps = MAX_TOTAL_MAGNITUDE // n_rows
    n_hessian_steps = min(n_steps, MAX_WIDE_HESSIAN // rows_per_accumulator)
    return max_gradient / n_steps, max_hessian / n_hessian_steps, True, n_steps


@inline
def _reduce_magnitude_stats(magnitude_stats: Array, channel: int) -> tuple[float, float]:
    """Return the maximum and the typical magnitude over all shards.

    The typical magnitude is the geometric mean of the nonzero values, from their mean exponent.
    """
    max_bits, sum_exponents, n_nonzero = 0, 0, 0
    for shard in range(len(magnitude_stats)):
        max_bits = max(max_bits, magnitude_stats[shard, channel, _MAX_MAGNITUDE])
        sum_exponents += magnitude_stats[shard, channel, _SUM_EXPONENTS]
        n_nonzero += magnitude_stats[shard, channel, _NONZERO_COUNT]
    max_magnitude = bitcast(max_bits, np.float64)
    if max_magnitude < _MIN_MAGNITUDE:
        return 1.0, 1.0
    return max_magnitude, 2.0 ** (sum_exponents / n_nonzero - EXPONENT_BIAS + 0.5)


@task
def _quantize_shard(
    arguments: tuple[_QuantizationJob, QuantizationScale, int], shard: int, worker: int
) -> None:
    """Quantize one shard's rows, and make the sampled ones the root's row range."""
    job, scale, seed = arguments
    weights = job.sampling_weights[worker]
    totals = job.shard_results[shard, 0]
    rows = job.shards.row_indices[shard]
    totals[:] = 0
    for start in range(0, len(job.gradients), _BLOCK_ROWS):
        if get_shard_index(job.shards, start) == shard:
            gradients, hessians = _load_block(job, start, weights)
            block = (gradients, hessians, weights, start)
            if scale.is_wide:  # The loop only vectorizes if `is_wide` is a compile-time constant.
                _quantize_block(block, scale, True, seed, job.quantized_words, totals)
            else:
                _quantize_block(block, scale, False, seed, job.quantized_words, totals)
            totals[TOTAL_COUNT] += _list_sampled_rows(
                weights[: len(gradients)], job.sampler, start, rows[totals[TOTAL_COUNT] :]
            )
    job.shards.row_ranges[shard, 0, 1] = totals[TOTAL_COUNT]


@inline
def _quantize_block(
    block: tuple[Array, Array, Array, int],
    scale: QuantizationScale,
    is_wide: bool,
    seed: int,
    quantized_words: Array,
    totals: Array,
) -> None:
    """Write the words of one block of rows, and add them to `totals`.

    Rounding is stochastic, so that errors cancel in sums. With a step of 0.5, a gradient of 1.15 is
    2.3 steps. Adding a dither from (0, 1) and flooring gives 3 with probability 0.3, otherwise 2.
    """
    gradients, hessians, weights, start = block
    gradient_factor = 1 / scale.gradient_step
    hessian_factor = 1 / scale.hessian_step
    first_words = quantized_words[0, start:]
    second_words = quantized_words[1, start:]
    sum_gradients, sum_hessians, sum_squares = 0, 0, 0
    for row in range(len(gradients)):
        random_bits = hash_uint32(seed, start + row)
        gradient = gradients[row] * weights[row] * gradient_factor + _make_dither(random_bits)
        hessian_bits = random_bits >> np.uint32(16)
        hessian = hessians[row] * weights[row] * hessian_factor + _make_dither(hessian_bits)
        if is_wide:
            quantized_gradient = cast_to_int64(np.floor(gradient))
            quantized_hessian = cast_to_int64(hessian)
            first_words[row] = quantized_gradient
            second_words[row] = pack_word(0, quantized_hessian, 1)
        else:  # Converting through int32 lets the loop vectorize without AVX-512.
            quantized_gradient = cast_to_int64(np.int32(np.floor(gradient)))
            quantized_hessian = cast_to_int64(np.int32(hessian))
            first_words[row] = pack_word(quantized_gradient, quantized_hessian, 1)
        sum_gradients += quantized_gradient
        sum_hessians += quantized_hessian
        high_bits = cast_to_int64(np.int32(quantized_gradient >> scale.square_shift))
        sum_squares += high_bits * high_bits
    totals[TOTAL_GRADIENTS] += sum_gradients
    totals[TOTAL_HESSIANS] += sum_hessians
    totals[TOTAL_SQUARED_GRADIENTS] += sum_squares


@inline
def _make_dither(random_bits: np.uint32) -> float:
    """Convert the low 16 of `random_bits` to a float in the open interval (0, 1)."""
    return float((np.int32(random_bits & np.uint32(0xFFFF)) + 0.5) * 2.0**-16)


@inline
def _list_sampled_rows(weights: Array, sampler: RowSampler, start: int, out: Array) -> int:
    """Write the indices of a block's sampled rows to `out`, and return their number."""
    if not sampler.can_drop_rows:
        for row in range(len(weights)):
            out[row] = start + row
        return len(weights)
    n_sampled = np.uint64(0)
    for row in range(len(weights)):
        out[n_sampled] = start + row
        n_sampled += np.uint64(weights[row] > 0)
    return cast_to_int64(n_sampled)
