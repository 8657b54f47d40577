"""Fixed-point arithmetic that rounds exactly as Android's quantised LSTMs do, on int64 arrays of raw values.

Their 16-bit cell state must be right to one unit, which is finer than the error of the approximations that define it.
Qn is a signed format with n integer bits; the product of a Qm and a Qn is a Q(m+n).
"""

import functools
import math

import numpy as np

from nnservice.numerics.elements import Array

ONE = 32767  # the nearest that a 16-bit Q0 comes


def saturate(x: Array, bits: int = 16) -> Array:
    bounded: Array = np.minimum(np.maximum(x, -(1 << bits - 1)), (1 << bits - 1) - 1)
    return bounded


def multiply(a: Array, b: Array | int, bits: int = 16) -> Array:
    """The high half of the doubled product. Halves round up."""
    product: Array = np.minimum(np.right_shift(a * b + (1 << bits - 2), bits - 1), (1 << bits - 1) - 1)
    return product


def divide(x: Array, exponent: Array | int) -> Array:
    """By a power of two. Halves round away from zero."""
    quotient: Array = np.sign(x) * (np.abs(x) + (1 << exponent >> 1) >> exponent)
    return quotient


def rescale(x: Array, factor: float) -> Array:
    """Multiply 32-bit integers by a positive real, taken as a 31-bit fraction and a power of two."""
    fraction, exponent = math.frexp(factor)
    raw = math.floor(fraction * (1 << 31) + 0.5)
    if raw == 1 << 31:
        raw, exponent = raw >> 1, exponent + 1
    shifted = saturate(x, 32) if exponent <= 0 else saturate(saturate(x, 32) << min(exponent, 31), 32)
    return divide(multiply(shifted, raw, 32), min(max(-exponent, 0), 40))


def inverse_sqrt(x: Array) -> tuple[Array, Array]:
    """For 32-bit integers, a 32-bit Q0 and the right shift after it that together make 1 / sqrt(x); 1 for x < 2."""
    # Scale by a power of four into [2^27, 2^29), where five Newton steps from 1 converge.
    pairs = (29 - np.frexp(np.maximum(x, 2))[1].astype(np.int64)) >> 1
    scaled = np.maximum(x, 2) << 2 * np.maximum(pairs, 0) >> 2 * np.maximum(-pairs, 0)
    half = divide(scaled >> 1, 1)
    root = np.full_like(half, 1 << 28)
    for _ in range(5):
        cube = saturate(multiply(multiply(root, root, 32), root, 32) << 6, 32)
        root = saturate(multiply(root, 3 << 27, 32) - multiply(half, cube, 32) << 3, 32)
    root, shift = multiply(root, round(math.sqrt(0.5) * 2**31), 32), 11 - pairs
    return np.where(x > 1, root << np.maximum(-shift, 0), (1 << 31) - 1), np.where(x > 1, np.maximum(shift, 0), 0)


def logistic(x: Array) -> Array:
    """From Q3 to Q0."""
    return _logistic_table().take(x + 32768).astype(np.int64)


def tanh(x: Array, integer_bits: int = 3) -> Array:
    """From Q0 to Q6, to Q0."""
    return _tanh_table(integer_bits).take(x + 32768).astype(np.int64)


@functools.cache
def _logistic_table() -> Array:
    x = np.arange(-32768, 32768, dtype=np.int64)
    upper = saturate(_two_over_one_plus(_exp(-np.abs(x), 3)) << 1)
    return np.select([x > 0, x < 0], [upper, ONE - upper], 1 << 14).astype(np.int16)


@functools.cache
def _tanh_table(integer_bits: int) -> Array:
    x = np.arange(-32768, 32768, dtype=np.int64)
    # tanh(x) = 2 / (1 + exp(-2x)) - 1, and reading x with one more integer bit doubles it.
    size = saturate(_two_over_one_plus(_exp(-np.abs(x), integer_bits + 1)) - (1 << 13) << 2)
    table: Array = (np.sign(x) * size).astype(np.int16)
    return table


def _constant(value: float, integer_bits: int = 0) -> int:
    return round(value * (1 << 15 - integer_bits))


def _exp(x: Array, integer_bits: int) -> Array:
    """Of values up to 0, as Q0: a Taylor series about -1/8, times a constant for each whole quarter's bit."""
    fraction_bits = 15 - integer_bits
    quarter = 1 << fraction_bits - 2
    near = (x & quarter - 1) - quarter
    t = (near << integer_bits) + _constant(1 / 8)
    square = multiply(t, t)
    higher = multiply(divide(multiply(square, square), 2) + multiply(square, t), _constant(1 / 3))
    centre = _constant(math.exp(-1 / 8))
    result = saturate(centre + multiply(t + divide(higher + square, 1), centre))
    for power in range(-2, min(integer_bits, 5)):
        factor = _constant(math.exp(-(2.0**power)))
        result = np.where(near - x >> fraction_bits + power & 1, multiply(result, factor), result)
    return np.select([x == 0, x < -32 << fraction_bits], [ONE, 0], result)


def _two_over_one_plus(x: Array) -> Array:
    """From Q0 to Q2, by three Newton steps."""
    half = x + ONE + 1 >> 1
    result = _constant(48 / 17, 2) + multiply(half, _constant(-32 / 17, 2))
    for _ in range(3):
        result = result + saturate(multiply(result, (1 << 13) - multiply(half, result)) << 2)
    return result
