"""The one comparator of tensors: by units in the last place (ULPs), by tolerances, or by Android's rule."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Array, ElementType, Shape, native

DEFAULT_ULPS = 4
_BLOCK = 1 << 18  # elements; bounds the temporaries
_BUCKET_ENDS = (0, 1, 2, 4, 16, 1 << 8, 1 << 16, 1 << 24, (1 << 64) - 1)
_NO_DISTANCE = "no distance"
_BUCKETS = ("0", "1", "2", "3-4", "5-16", "17-256", "257-2^16", "2^16-2^24", "over 2^24", _NO_DISTANCE)


@dataclass(frozen=True)
class Tolerance:
    """An element passes if it is within `ulps`, or if `|actual - expected| <= atol + rtol * |expected|`.

    With none of the three, floats of 16 bits or more get DEFAULT_ULPS and all else must be equal. The ULP of an
    integer is 1. An infinity matches only itself, and a NaN only a NaN.
    """

    ulps: int | None = None
    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = True
    finite: bool = False
    """An infinity or NaN fails even where it is expected."""

    def __post_init__(self) -> None:
        for name in ("ulps", "atol", "rtol"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise InvalidArgument(f"{name} is {value}, but must be a finite number, 0 or more")

    @classmethod
    def android(cls, element: ElementType, relaxed: bool = False, quantized_atol: int = 1) -> "Tolerance":
        """The rule of Android's NNAPI tests. `relaxed` holds float32 to float16's precision.

        `quantized_atol` is for 8-bit integers; Android allows its whole MobileNets 3.
        """
        if element is ElementType.FLOAT16 or (element is ElementType.FLOAT32 and relaxed):
            return cls(atol=5 * 2**-10, rtol=5 * 2**-10, finite=True)
        if element is ElementType.FLOAT32:
            return cls(atol=1e-5, rtol=5 * 2**-23, finite=True)
        if element in (ElementType.UINT8, ElementType.INT8):
            return cls(atol=quantized_atol)
        if element in (ElementType.UINT16, ElementType.INT16, ElementType.INT32):
            return cls(atol=1)
        if element is ElementType.BOOL:
            return cls()
        raise InvalidArgument(f"Android has no rule for {element}; give ulps, atol or rtol")

    @property
    def by_value(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def __str__(self) -> str:
        parts = [f"{self.ulps} ULPs"] if self.ulps else []
        parts += [f"atol {self.atol or 0:g} + rtol {self.rtol or 0:g}"] if self.by_value else []
        return " or ".join(parts) or "equality"


@dataclass(frozen=True)
class Worst:
    """The failing element that is furthest off. Values are text, since JSON has no NaN."""

    index: Shape
    actual: str
    expected: str
    actual_bits: str
    expected_bits: str
    distance: int | None
    """In ULPs. None for strings, and between a NaN or an infinity and anything else."""

    def __str__(self) -> str:
        got, want = (f" ({bits})" if bits else "" for bits in (self.actual_bits, self.expected_bits))
        apart = "" if self.distance is None else f", {self.distance:,} ULPs apart"
        return f"worst at {list(self.index)}: {self.actual}{got}, expected {self.expected}{want}{apart}"


@dataclass(frozen=True)
class Comparison:
    """True if the tensors match. `str` gives the report."""

    tolerance: Tolerance
    problem: str = ""
    """Why the elements were not compared: the shapes or types differ."""
    total: int = 0
    mismatches: int = 0
    max_error: float = 0.0
    """The largest absolute difference between finite elements."""
    worst: Worst | None = None
    histogram: dict[str, int] = field(default_factory=dict)
    looks_swapped: bool = False

    @property
    def ok(self) -> bool:
        return not self.problem and not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    @property
    def summary(self) -> str:
        """One line."""
        if self.ok:
            return f"all {self.total:,} elements match (by {self.tolerance}; largest difference {self.max_error:.3g})"
        swapped = "; the bytes look swapped: one side has the other byte order" if self.looks_swapped else ""
        counted = f"{self.mismatches:,} of {self.total:,} elements differ (by {self.tolerance})"
        return self.problem or f"{counted}; {self.worst}{swapped}"

    def __str__(self) -> str:
        if self.ok or self.problem:
            return self.summary
        rows = [f"  {bucket:>12}  {count:>12,}" for bucket, count in self.histogram.items()]
        return "\n".join([self.summary, f"  {'ULPs apart':>12}  {'elements':>12}", *rows])

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def compare(actual: Array, expected: Array, tolerance: Tolerance | None = None) -> Comparison:
    """Either array may have any layout or byte order. Their types may differ only if atol or rtol alone decide."""
    actual, expected, tolerance = native(actual), native(expected), tolerance or Tolerance()
    if problem := _incomparable(actual, expected, tolerance):
        return Comparison(tolerance, problem)
    if tolerance.ulps is None and not tolerance.by_value:
        tolerance = replace(tolerance, ulps=DEFAULT_ULPS if is_float(actual) and actual.itemsize > 1 else 0)
    actual, expected = _scalars(actual), _scalars(expected)
    flat_actual, flat_expected = actual.reshape(-1), expected.reshape(-1)
    counts = np.zeros(len(_BUCKETS), np.int64)
    mismatches, swapped, max_error = 0, 0, 0.0
    worst, worst_score = None, -1.0
    for start in range(0, actual.size, _BLOCK):
        got, want = flat_actual[start : start + _BLOCK], flat_expected[start : start + _BLOCK]
        found = _measure(got, want, tolerance)
        buckets = np.searchsorted(np.array(_BUCKET_ENDS, np.uint64), found.distance)
        counts += np.bincount(np.where(found.unrelated, len(_BUCKET_ENDS), buckets), minlength=len(_BUCKETS))
        max_error = max(max_error, float(found.error.max()))
        failed = np.flatnonzero(~found.passed)
        if not failed.size:
            continue
        mismatches += failed.size
        swapped += _count_swapped(got[failed], want[failed], tolerance)
        scores = np.where(found.unrelated, np.inf, found.excess if tolerance.by_value else found.distance)[failed]
        if scores.max() > worst_score:
            worst_score, at = scores.max(), failed[scores.argmax()]
            index = tuple(map(int, np.unravel_index(start + at, actual.shape)))
            distance = None if found.unrelated[at] else int(found.distance[at])
            pair = got[at : at + 1], want[at : at + 1]
            worst = Worst(index, _text(pair[0]), _text(pair[1]), _bits(pair[0]), _bits(pair[1]), distance)
    histogram = {bucket: int(count) for bucket, count in zip(_BUCKETS, counts, strict=True) if count}
    return Comparison(tolerance, "", actual.size, mismatches, max_error, worst, histogram, 2 * swapped > mismatches)


@dataclass(frozen=True)
class Rule:
    """What a user chose for tensors of any type: one tolerance, or Android's for each type."""

    tolerance: Tolerance = Tolerance()
    android: bool = False
    relaxed: bool = False

    def __post_init__(self) -> None:
        if (self.android or self.relaxed) and (self.tolerance.ulps is not None or self.tolerance.by_value):
            raise InvalidArgument("Android's rule sets its own tolerances; leave out ulps, atol and rtol")

    def of(self, expected: Array) -> Tolerance:
        if self.android or self.relaxed:
            return Tolerance.android(ElementType.of(expected.dtype), self.relaxed)
        return self.tolerance


def compare_named(actual: Mapping[str, Array], expected: Mapping[str, Array], rule: Rule) -> dict[str, Comparison]:
    """One result for each name on either side."""
    results = {}
    for name in {**expected, **actual}:
        if name in actual and name in expected:
            results[name] = compare(actual[name], expected[name], rule.of(expected[name]))
        else:
            results[name] = Comparison(rule.tolerance, "is missing" if name in expected else "is not expected")
    return results


def _incomparable(actual: Array, expected: Array, tolerance: Tolerance) -> str:
    got, want = ElementType.of(actual.dtype), ElementType.of(expected.dtype)
    if actual.shape != expected.shape:
        return f"the shape is {list(actual.shape)}, expected {list(expected.shape)}"
    if got is want:
        return ""
    if ElementType.STRING in (got, want) or (actual.dtype.kind == "c") != (expected.dtype.kind == "c"):
        return f"the type is {got}, expected {want}"
    if tolerance.ulps is not None or tolerance.finite or not tolerance.by_value:
        return f"the type is {got}, expected {want}; only atol and rtol compare different types"
    return ""


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def _scalars(array: Array) -> Array:
    """Complex numbers gain a last axis of their two parts, booleans become 0 and 1, and strings become bytes."""
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    if array.dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0).view(np.uint8)
    if ElementType.of(array.dtype) is ElementType.STRING:
        items = [item.encode(errors="surrogateescape") if isinstance(item, str) else item for item in array.flat]
        return np.array(items, object).reshape(array.shape)
    return array if is_float(array) or array.dtype.kind in "iu" else array.astype(np.int8)


class _Measures(NamedTuple):
    passed: Array
    distance: Array  # in ULPs, as uint64
    unrelated: Array  # where no distance is defined
    error: Array  # 0 where either side is not finite
    excess: Array  # the error, less what atol and rtol allow


def _measure(actual: Array, expected: Array, tolerance: Tolerance) -> _Measures:
    if actual.dtype == object:
        same, zeros = actual == expected, np.zeros(actual.size, np.uint64)
        return _Measures(same, zeros, ~same, zeros, zeros)
    with np.errstate(all="ignore"):
        got, want = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(got) & np.isfinite(want)
        distance = np.where(finite, _distance(*_in_one_type(actual, expected)), np.uint64(0))
        # A double cannot tell large 64-bit integers apart, but their distance can.
        integers = not is_float(actual) and not is_float(expected)
        error = distance.astype(np.float64) if integers else np.where(finite, np.abs(got - want), 0)
        excess = error - ((tolerance.atol or 0) + (tolerance.rtol or 0) * np.where(finite, np.abs(want), 0))
    close = excess <= 0
    if tolerance.ulps:
        close |= distance <= np.uint64(min(tolerance.ulps, _BUCKET_ENDS[-1]))
    alike = (got == want) | (np.isnan(got) & np.isnan(want) & tolerance.equal_nan)
    unrelated = ~finite & ~(alike & (not tolerance.finite))
    return _Measures(close & ~unrelated, distance, unrelated, np.minimum(error, np.finfo(np.float64).max), excess)


def _in_one_type(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Distances between different types are counted in the coarser of the floats."""
    floats = [array.dtype for array in (actual, expected) if is_float(array)]
    if actual.dtype == expected.dtype or not floats:
        return actual, expected
    dtype = min(floats, key=lambda dtype: dtype.itemsize)
    return actual.astype(np.float64).astype(dtype), expected.astype(np.float64).astype(dtype)


def _distance(actual: Array, expected: Array) -> Array:
    first, second = _rank(actual), _rank(expected)
    # The difference can exceed the signed range; unsigned arithmetic wraps round to the right answer.
    difference = first.astype(np.uint64) - second.astype(np.uint64)
    distance: Array = np.where(first >= second, difference, -difference)
    return distance


def _rank(array: Array) -> Array:
    """Each value's place among the values of its type. Both zeros are at 0, so distances across zero are right."""
    if not is_float(array):
        return array
    magnitude = np.abs(array).view(f"u{array.itemsize}").astype(np.int64)
    return np.where(array.astype(np.float64) < 0, -magnitude, magnitude)


def _count_swapped(actual: Array, expected: Array, tolerance: Tolerance) -> int:
    if actual.dtype != expected.dtype or actual.dtype == object or actual.itemsize == 1:
        return 0
    # Without atol: many a number turns tiny when swapped, and would pass for an expected zero.
    strict = Tolerance(ulps=DEFAULT_ULPS if is_float(actual) else 0, rtol=min(tolerance.rtol or 0, 0.01), finite=True)
    either = _measure(actual.byteswap(), expected, strict).passed | _measure(actual, expected.byteswap(), strict).passed
    return int(either.sum())


def _text(element: Array) -> str:
    item = element[0]
    return repr(item.decode(errors="surrogateescape")[:200]) if isinstance(item, bytes) else str(item)


def _bits(element: Array) -> str:
    size = element.itemsize
    return "" if element.dtype == object else f"0x{int(element.view(f'u{size}')[0]):0{2 * size}x}"
