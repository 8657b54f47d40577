"""FP32 to FP16 and back, as IEEE 754 has it and as Intel's nn-hal computes it.

Every mode is one rounding step, the `cast` that `nnservice.fp16` hands in, with bits adjusted before or after it.
Kernels take flat, contiguous arrays in this machine's byte order; `_apply` brings any other array into that form.
"""

import math
import numbers
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Array

Cast: TypeAlias = Callable[[Array, Array], None]
"""Fills its second array from its first, rounding to nearest and ties to even. A NaN may become any NaN."""
Kernel: TypeAlias = Callable[[Cast, Array, Array], None]

_SIGN, _EXPONENT, _FRACTION, _QUIET = 0x8000, 0x7C00, 0x03FF, 0x0200
_SMALLEST_NORMAL, _LARGEST = np.uint16(0x0400), np.uint16(0x7BFF)
_EXTRA_BITS = 13  # FP32 has this many more fraction bits
_WIDE_EXPONENT = 0x7F800000
_FLUSHED_BELOW = np.uint32(0x37FFF000).view(np.float32)  # f32tof16 gives zero below this, and a normal number from it
_FEW = 64  # picking one element out costs about as much as passing over this many
_BLOCK = 1 << 20  # elements; bounds the temporaries. Smaller blocks lose more to calls than they gain from the cache


class _Scratch(threading.local):
    """Each thread's temporaries. Fresh ones of this size can cost more in page faults than the whole conversion."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}

    def __call__(self, use: str, dtype: type[np.generic], size: int) -> Array:
        if use not in self._arrays or self._arrays[use].size < size:
            self._arrays[use] = np.empty(size, dtype)
        return self._arrays[use][:size]


_scratch = _Scratch()


def _has_nan(x: Array) -> bool:
    return math.isnan(np.maximum.reduce(x, initial=0))


def _narrow_specials(x: Array, half: Array, where: Array, quirks: bool = False) -> None:
    """Write the results of some infinities and NaNs in `x`, whatever the cast made of them."""
    at = np.flatnonzero(where)
    special = x[at]
    bits, nan = special.view(np.uint32), np.isnan(special)
    payload = bits >> _EXTRA_BITS & _FRACTION
    if quirks:
        result = _SIGN | _EXPONENT | payload | nan * _QUIET
    else:  # a NaN whose payload is all cut off must not become an infinity
        result = bits >> 16 & _SIGN | _EXPONENT | np.maximum(payload, nan)
    half.view(np.uint16)[at] = result


def _narrow_ieee(cast: Cast, x: Array, half: Array) -> None:
    cast(x, half)
    if _has_nan(x):
        _narrow_specials(x, half, np.isnan(x))


def _nudge(x: Array) -> Array:
    """Make ties round away from zero: the last bit lifts them above the midpoint, and nothing else across one.

    It also turns infinities into NaNs, so one search finds both.
    """
    nudged: Array = np.bitwise_or(x.view(np.uint32), 1, out=_scratch("nudged", np.uint32, x.size)).view(np.float32)
    return nudged


def _float2half(cast: Cast, x: Array, half: Array) -> None:
    nudged = _nudge(x)
    cast(nudged, half)
    if _has_nan(nudged):
        _narrow_specials(x, half, np.isnan(nudged))


def _f32tof16(cast: Cast, x: Array, half: Array) -> None:
    nudged, bits = _nudge(x), half.view(np.uint16)
    cast(nudged, half)
    magnitude = np.bitwise_and(bits, _SIGN - 1, out=_scratch("masked", np.uint16, x.size))
    if magnitude.max() <= _LARGEST:  # then only subnormals need correcting, and most arrays have few
        magnitude -= 1  # zero, which is right already, wraps around
        subnormal = magnitude < _FRACTION
        if np.count_nonzero(subnormal) < x.size // _FEW:
            at = np.flatnonzero(subnormal)
            some = half[at]
            _make_normal(x[at], nudged[at], some)
            half[at] = some
            return
    _make_normal(x, nudged, half)


def _make_normal(x: Array, nudged: Array, half: Array) -> None:
    """Flush, raise or saturate whatever the cast of `nudged` left outside the normal range."""
    bits = half.view(np.uint16)
    magnitude = np.bitwise_and(bits, _SIGN - 1, out=_scratch("masked", np.uint16, x.size))
    magnitude.clip(_SMALLEST_NORMAL, _LARGEST, out=magnitude)
    magnitude *= np.abs(nudged, out=nudged) >= _FLUSHED_BELOW
    bits &= _SIGN
    bits |= magnitude
    if _has_nan(nudged):
        _narrow_specials(x, half, np.isnan(nudged), quirks=True)


def _widen_ieee(cast: Cast, half: Array, x: Array, set_in_nans: int = 0) -> None:
    cast(half, x)
    if _has_nan(x):
        at = np.flatnonzero(np.isnan(x))
        bits = half.view(np.uint16)[at].astype(np.uint32) | set_in_nans
        x.view(np.uint32)[at] = (bits & _SIGN) << 16 | _WIDE_EXPONENT | (bits & _FRACTION) << _EXTRA_BITS


def _f16tof32(cast: Cast, half: Array, x: Array) -> None:
    bits = half.view(np.uint16)
    kept = np.bitwise_and(bits, _EXPONENT, out=_scratch("masked", np.uint16, x.size))
    kept.clip(np.uint16(0), np.uint16(_FRACTION), out=kept)  # the fraction's mask, or 0 for a subnormal
    kept |= _SIGN | _EXPONENT
    kept &= bits
    _widen_ieee(cast, kept.view(np.float16), x, _QUIET)


def _scaled_f32tof16(scale: np.float32, bias: np.float32) -> Kernel:
    def kernel(cast: Cast, x: Array, half: Array) -> None:
        scaled = np.multiply(x, scale, out=_scratch("scaled", np.float32, x.size))
        scaled += bias
        _f32tof16(cast, scaled, half)

    return kernel


def _scaled_f16tof32(scale: np.float32, bias: np.float32) -> Kernel:
    def kernel(cast: Cast, half: Array, x: Array) -> None:
        _f16tof32(cast, half, x)
        x *= scale
        x += bias

    return kernel


class _Mode(NamedTuple):
    plain: Kernel
    scaled: Callable[[np.float32, np.float32], Kernel] | None = None


NARROWING = {
    "ieee": _Mode(_narrow_ieee),
    "float2half": _Mode(_float2half),
    "f32tof16": _Mode(_f32tof16, _scaled_f32tof16),
}
WIDENING = {"ieee": _Mode(_widen_ieee), "f16tof32": _Mode(_f16tof32, _scaled_f16tof32)}


def choose_kernel(modes: Mapping[str, _Mode], mode: str, scale: float | None, bias: float | None) -> Kernel:
    if not isinstance(mode, str) or mode not in modes:
        direction = "float32 to float16" if modes is NARROWING else "float16 to float32"
        raise InvalidArgument(f"{mode!r} is not a mode from {direction}; those are {', '.join(modes)}")
    if scale is None and bias is None:
        return modes[mode].plain
    scaled = modes[mode].scaled
    if scaled is None:
        raise InvalidArgument(f"mode {mode!r} takes no scale or bias; f32tof16 and f16tof32 do")
    return scaled(_factor("scale", scale, 1.0), _factor("bias", bias, 0.0))


def _factor(name: str, value: float | None, default: float) -> np.float32:
    if value is not None and not isinstance(value, numbers.Real):
        raise InvalidArgument(f"{name} is a {type(value).__name__}, but must be one number")
    with np.errstate(over="ignore"):
        return np.float32(default if value is None else value)


def narrow(cast: Cast, x: ArrayLike, mode: str, out: Array | None, scale: float | None, bias: float | None) -> Array:
    kernel = choose_kernel(NARROWING, mode, scale, bias)
    source = _as_array(x)
    if not np.can_cast(source.dtype, np.float64, "same_kind"):
        raise InvalidArgument(f"cannot narrow {source.dtype}: it must be real numbers")
    result = _checked_out(out, source, (np.float16, np.uint16))
    with np.errstate(all="ignore"):
        if source.dtype.type is np.float32:
            _apply(kernel, cast, source, _as_halves(result))
        elif mode == "ieee":  # going through float32 would round twice
            _as_halves(result)[...] = source.astype(np.float16)
        else:  # nn-hal's functions take a C float
            _apply(kernel, cast, source.astype(np.float32), _as_halves(result))
    return result


def widen(cast: Cast, half: ArrayLike, mode: str, out: Array | None, scale: float | None, bias: float | None) -> Array:
    kernel = choose_kernel(WIDENING, mode, scale, bias)
    source = _as_array(half)
    if source.dtype.type not in (np.float16, np.uint16, np.int16):
        raise InvalidArgument(f"cannot widen {source.dtype}: it must be float16, or bit patterns as uint16")
    result = _checked_out(out, source, (np.float32,))
    with np.errstate(all="ignore"):
        _apply(kernel, cast, _as_halves(source), result)
    return result


def _as_array(value: ArrayLike) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InvalidArgument(f"is not an array: {error}") from None


def _as_halves(array: Array) -> Array:
    return array.view(np.dtype(np.float16).newbyteorder(array.dtype.byteorder))


def _checked_out(out: Array | None, source: Array, types: tuple[type[np.generic], ...]) -> Array:
    if out is None:
        return np.empty(source.shape, types[0])
    if not isinstance(out, np.ndarray):
        raise InvalidArgument(f"out is a {type(out).__name__}, but must be a NumPy array")
    if out.dtype.type not in types or out.shape != source.shape:
        wanted = f"{types[0].__name__}{list(source.shape)}"
        raise InvalidArgument(f"out is {out.dtype.name}{list(out.shape)}, but must be {wanted}")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only")
    return out


def _is_plain(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _apply(kernel: Kernel, cast: Cast, source: Array, target: Array) -> None:
    if not _is_plain(source) or np.may_share_memory(source, target):
        source = np.array(source, source.dtype.newbyteorder("="), order="C")
    result = np.asarray(target) if _is_plain(target) else np.empty(target.shape, target.dtype.newbyteorder("="))
    flat_source, flat_result = source.reshape(-1), result.reshape(-1)
    for start in range(0, source.size, _BLOCK):
        kernel(cast, flat_source[start : start + _BLOCK], flat_result[start : start + _BLOCK])
    if not _is_plain(target):
        target[...] = result
