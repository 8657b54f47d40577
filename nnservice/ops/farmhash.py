"""FarmHash's Fingerprint64, which defines LSH_PROJECTION, for many keys of one length at once.

A library would cost a Python call for each key. Arithmetic is on uint64 arrays, which wrap as the hash needs.
"""

import numpy as np

from nnservice.numerics.elements import Array, reorder

_K0, _K1, _K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))


def fingerprint64(keys: Array) -> Array:
    """One hash for each row of a uint8 matrix, whose rows have at least 4 bytes."""
    count, length = keys.shape
    if length > 64:
        return _long(keys)
    mul = np.full(count, 2 * length, np.uint64) + _K2
    if length < 8:
        return _pair((_word(keys, 0, 4) << np.uint64(3)) + np.uint64(length), _word(keys, length - 4, 4), mul)
    first, last = _word(keys, 0), _word(keys, length - 8)
    if length <= 16:
        first = first + _K2
        return _pair(_rotate(last, 37) * mul + first, (_rotate(first, 25) + last) * mul, mul)
    a, b = first * (_K1 if length <= 32 else _K2), _word(keys, 8)
    y, z = _fold(a, b, last * mul, _word(keys, length - 16) * _K2, _K2, mul)
    if length <= 32:
        return z
    g, h = (y + _word(keys, length - 32)) * mul, (z + _word(keys, length - 24)) * mul
    return _fold(_word(keys, 16) * mul, _word(keys, 24), g, h, a, mul)[1]


def _long(keys: Array) -> Array:
    """Blocks of 64 bytes stir 7 words of state. The last block overlaps the one before."""
    count, length = keys.shape
    seed, zero = np.full(count, 81, np.uint64), np.zeros(count, np.uint64)
    x, y = seed * _K2 + _word(keys, 0), seed * _K1 + np.uint64(113)
    z = _shift_mix(y * _K2 + np.uint64(113)) * _K2
    v, w = (zero, zero), (zero, zero)
    mul, nine = zero + _K1, np.uint64(1)
    for start in range(0, length, 64):
        if start + 64 >= length:
            mul, nine = _K1 + ((z & np.uint64(255)) << np.uint64(1)), np.uint64(9)
            w = w[0] + np.uint64((length - 1) % 64), w[1]
            v = v[0] + w[0], v[1]
            w = w[0] + v[0], w[1]
        block = reorder(np.ascontiguousarray(keys[:, min(start, length - 64) :][:, :64]).view(np.uint64), "little").T
        x = _rotate(x + y + v[0] + block[1], 37) * mul ^ w[1] * nine
        y = _rotate(y + v[1] + block[6], 42) * mul + v[0] * nine + block[5]
        z = _rotate(z + w[0], 33) * mul
        v, w = _weak(block[:4], v[1] * mul, x + w[0]), _weak(block[4:], z + w[1], y + block[2])
        x, z = z, x
    return _pair(_pair(v[0], w[0], mul) + _shift_mix(y) * _K0 + z, _pair(v[1], w[1], mul) + x, mul)


def _word(keys: Array, at: int, size: int = 8) -> Array:
    raw = np.ascontiguousarray(keys[:, at : at + size]).view(f"u{size}")
    return reorder(raw, "little")[:, 0].astype(np.uint64)


def _rotate(x: Array, by: int) -> Array:
    rotated: Array = x >> np.uint64(by) | x << np.uint64(64 - by)
    return rotated


def _shift_mix(x: Array) -> Array:
    mixed: Array = x ^ x >> np.uint64(47)
    return mixed


def _pair(u: Array, v: Array, mul: Array) -> Array:
    mixed: Array = _shift_mix((v ^ _shift_mix((u ^ v) * mul)) * mul) * mul
    return mixed


def _fold(a: Array, b: Array, c: Array, d: Array, salt: Array | np.uint64, mul: Array) -> tuple[Array, Array]:
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    return y, _pair(y, a + _rotate(b + salt, 18) + c, mul)


def _weak(words: Array, a: Array, b: Array) -> tuple[Array, Array]:
    a = a + words[0]
    total = a + words[1] + words[2]
    return total + words[3], _rotate(b + a + words[3], 21) + _rotate(total, 44) + a
