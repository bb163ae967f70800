"""`exp`, `log`, ranking and hashing in branch-free arithmetic, so that calling loops vectorize."""

import math
from typing import Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.jit.compiler import inline
from gbdt_fast.engine.jit.intrinsics import bitcast, multiply_add

# The layout of a float64.
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023

# ln(2) as the sum of two floats, for accurate range reduction.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.4286068203094173e-06

_ROUNDING_OFFSET = 1.5 * 2.0**MANTISSA_BITS
"""Adding this to a small float leaves the nearest integer in the low bits of the mantissa."""
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))

# Taylor coefficients, highest degree first: of exp(x) in x, and of 2 * atanh(x) / x in x**2.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_COEFFICIENTS = tuple(2 / power for power in range(19, 0, -2))


@inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Evaluate by Horner's method. `coefficients` start with the highest degree."""
    result = coefficients[0]
    for index in range(1, len(coefficients)):
        result = multiply_add(result, x, coefficients[index])
    return result


@inline
def cast_to_int64(x: Any) -> int:
    """Truncate or widen `x` to int64. In a kernel, `int(x)` keeps the type of an integer `x`."""
    return int(np.int64(x))


@inline
def fill(array: Array, value: float) -> None:
    """Set every element to `value`, in a loop that LLVM turns into `memset` where possible."""
    for index in range(len(array)):
        array[index] = value


@inline
def clip(x: float, lower: float, upper: float) -> float:
    """Clamp `x` to `[lower, upper]`. NaN becomes `lower`."""
    x = x if x > lower else lower
    return x if x < upper else upper


@inline
def exp(x: float) -> float:
    """Compute e**x to about 1e-15, with `x` clamped to [-700, 700] so that the result is finite."""
    x = clip(x, -700.0, 700.0)
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDING_OFFSET)
    exponent = shifted - _ROUNDING_OFFSET
    remainder = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, x))
    scale_bits = (bitcast(shifted, np.int64) + EXPONENT_BIAS) << MANTISSA_BITS
    series = _evaluate_polynomial(_EXP_COEFFICIENTS, remainder)
    return float(series * bitcast(scale_bits, np.float64))


@inline
def log(x: float) -> float:
    """Compute the natural logarithm of a positive, normal float `x` to about 1e-15."""
    bits = bitcast(x, np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> MANTISSA_BITS
    mantissa = bitcast(bits - (exponent << MANTISSA_BITS), np.float64)  # From sqrt(1/2) to sqrt(2).
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(_ATANH_COEFFICIENTS, ratio * ratio)
    return float(np.int32(exponent) * math.log(2) + ratio * series)


@inline
def compute_rank(keys: Array, index: int) -> int:
    """Return the position of `keys[index]` in a stable ascending sort of `keys`.

    Counting has no branches to mispredict, so it outperforms sorting for up to thousands of keys.
    """
    key = keys[index]
    rank = 0
    for other in range(len(keys)):
        rank += (keys[other] < key) | ((keys[other] == key) & (other < index))
    return rank


@inline
def hash_uint32(seed: int, index: int) -> np.uint32:
    """Hash `seed` and `index` to 32 pseudorandom bits: the engine's only source of randomness."""
    x = np.uint32(np.uint32(index) * np.uint32(0x9E3779B1) + np.uint32(seed))
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    x = np.uint32((x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ (x >> np.uint32(16)))


@inline
def hash_to_uniform(seed: int, index: int) -> float:
    """Hash `seed` and `index` to a uniformly distributed float in [0, 1)."""
    return float(np.int32(hash_uint32(seed, index) >> np.uint32(1)) * 2.0**-31)
