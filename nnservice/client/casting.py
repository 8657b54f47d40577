"""Callers' values as arrays of the type that a model takes. Rounding is allowed; losing a value is not."""

import numpy as np
from numpy.typing import ArrayLike

from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Array, ElementType, native


def as_array(value: ArrayLike, where: str) -> Array:
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise InvalidArgument(f"{where} has masked elements; fill them first")
    try:
        array = np.asarray(value)
        # NumPy's own string types drop trailing NULs, and would turn a stray number into text.
        return np.asarray(value, object) if array.dtype.kind in "SU" else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"{where} is not an array: {error}") from None


def cast(value: ArrayLike, element: ElementType, where: str) -> Array:
    """The same array if it has that type already, in whatever order and strides."""
    array = as_array(value, where)
    if array.dtype == element.dtype:
        return array
    if array.dtype.kind == "O":  # numbers in a column of a mixed table
        array = as_array(array.tolist(), where)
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
        index = [int(each) for each in np.unravel_index(np.argmax(lost), array.shape)]
        raise InvalidArgument(f"{where} has {array[tuple(index)]} at {index}, which does not fit in {element}")
    return converted


def _contents(array: Array) -> str:
    return type(array.flat[0]).__name__ if array.dtype.kind == "O" and array.size else str(array.dtype)
