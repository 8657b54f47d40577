"""Callers' values as arrays of the type that a model takes. Rounding is allowed; losing a value is not."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Array, ElementType, native

_EXACT_LIMIT = 2.0**53
_OVERFLOWS_AT = {ElementType.FLOAT16: 65520.0, ElementType.BFLOAT16: (2 - 2.0**-8) * 2.0**127}


def as_array(value: ArrayLike, where: str) -> Array:
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise InvalidArgument(f"{where} has masked elements; fill them first")
    try:
        array = np.asarray(value)
        # NumPy's own string types drop trailing NULs, and would turn a stray number into text. And it makes floats
        # of a list that mixes them with integers, or signed with unsigned ones, which rounds the large integers.
        rounded = array.dtype == np.float64 and not hasattr(value, "dtype") and (abs(array) >= _EXACT_LIMIT).any()
        return np.asarray(value, object) if rounded or array.dtype.kind in "SU" else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"{where} is not an array: {error}") from None


def cast(value: ArrayLike, element: ElementType, where: str) -> Array:
    """The same array if it has that type already, in whatever order and strides."""
    array = as_array(value, where)
    if array.dtype == element.dtype:
        return array
    if array.dtype.kind == "O":  # numbers in a column of a mixed table, or too large for one NumPy type
        array = as_array(array.tolist(), where)
        if (
            array.dtype.kind == "O"
            and element is not ElementType.STRING
            and all(isinstance(x, Real) for x in array.flat)
        ):
            return _cast_each(array, element, where)
    textual = array.dtype.kind in "OSUT"
    if element is ElementType.STRING and (textual or not array.size):
        return array
    numeric = array.dtype.kind in "biufc" or array.dtype.name.upper() in ElementType.__members__
    if not numeric or element is ElementType.STRING or (array.dtype.kind == "c" and element.dtype.kind != "c"):
        raise InvalidArgument(f"{where} holds {_contents(array)}, but the model takes {element}")
    array = native(array)
    with np.errstate(all="ignore"):
        converted = array.astype(element.dtype)
        if "float" in str(element) or "complex" in str(element):
            finite = np.isfinite(converted)
            lost = None if finite.all() else np.isfinite(array) & ~finite
        else:
            lost = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if lost is not None and lost.any():
        raise _misfit(array, int(np.argmax(lost)), element, where)
    return converted


def check_narrowing(array: Array, element: ElementType, where: str) -> None:
    """Refuse float32 values that would overflow when the worker converts them to a 16-bit float."""
    limit = _OVERFLOWS_AT[element]
    if array.size and not -limit < array.min() <= array.max() < limit:
        cast(array, element, where)  # lets infinities and NaNs through


def _cast_each(array: Array, element: ElementType, where: str) -> Array:
    """Python's numbers, one at a time, so that no integer passes through a float."""
    converted = np.empty(array.shape, element.dtype)
    for position, number in enumerate(array.flat):
        try:
            single = np.asarray(number)
            if single.dtype.kind == "O":  # beyond 64 bits
                single = np.asarray(float(number)) if element.dtype.kind not in "iu" else np.asarray(np.nan)
            converted.flat[position] = cast(single, element, where)
        except (InvalidArgument, OverflowError):
            raise _misfit(array, position, element, where) from None
    return converted


def _misfit(array: Array, position: int, element: ElementType, where: str) -> InvalidArgument:
    index = [int(each) for each in np.unravel_index(position, array.shape)]
    return InvalidArgument(f"{where} has {array.flat[position]} at {index}, which does not fit in {element}")


def _contents(array: Array) -> str:
    return type(array.flat[0]).__name__ if array.dtype.kind == "O" and array.size else str(array.dtype)
