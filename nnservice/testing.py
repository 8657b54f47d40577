"""Assertions for tests of models."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnservice.numerics.compare import Comparison, Rule, Tolerance, compare, compare_named, is_float
from nnservice.numerics.elements import Array

__all__ = ["Comparison", "Tolerance", "assert_close", "compare"]


def assert_close(
    actual: Any,
    expected: Any,
    *,
    ulps: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    android: bool = False,
    relaxed: bool = False,
    equal_nan: bool = True,
) -> None:
    """Raise an AssertionError with a full report unless two arrays, or two mappings of arrays, match.

    The default is 4 ULPs for floats and equality for the rest; see `Tolerance`. `android` applies the rule of
    Android's NNAPI tests instead, and `relaxed` its looser form. Plain Python numbers take the type of `actual`.
    """
    __tracebackhide__ = True
    tolerance = Tolerance(ulps, atol, rtol, equal_nan)
    rule = Rule(tolerance, android, relaxed)
    if isinstance(actual, Mapping) != isinstance(expected, Mapping):
        raise AssertionError(f"got a {type(actual).__name__}, expected a {type(expected).__name__}")
    if not isinstance(actual, Mapping):
        actual, expected = {"": actual}, {"": expected}
    arrays = {name: np.asarray(value) for name, value in actual.items()}
    wanted = {name: _typed_like(value, arrays.get(name)) for name, value in expected.items()}
    results = compare_named(arrays, wanted, rule)
    if failures := [
        f"{name!r}: {result}" if name != "" else str(result) for name, result in results.items() if not result
    ]:
        raise AssertionError("\n".join(failures))


def _typed_like(value: Any, actual: Array | None) -> Array:
    array = np.asarray(value)
    if actual is None or hasattr(value, "dtype") or array.dtype.kind not in "biufc" or actual.dtype.kind in "OSUT":
        return array
    if array.dtype.kind == "c" and actual.dtype.kind != "c":
        return array
    with np.errstate(all="ignore"):
        typed = array.astype(actual.dtype)
    # Rounding 0.1 to float32 is what the caller means; cutting 1.5 to an integer is not.
    return typed if is_float(typed) or np.array_equal(typed, array) else array
