"""Element types, and the one place where bytes become arrays and arrays become bytes."""

import enum
import functools
import importlib
import math
import mmap
import struct
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnservice.errors import InvalidArgument

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Bytes: TypeAlias = bytes | bytearray | memoryview | mmap.mmap
ByteOrder: TypeAlias = Literal["little", "big"]

_STRING_LENGTH = struct.Struct("<I")


class ElementType(enum.IntEnum):
    """Numbered as in ONNX, named as in NumPy and ml_dtypes. Types narrower than a byte take a byte an element."""

    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8_E4M3FN = 17
    FLOAT8_E4M3FNUZ = 18
    FLOAT8_E5M2 = 19
    FLOAT8_E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4_E2M1FN = 23
    FLOAT8_E8M0FNU = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6_E2M3FN = 27
    FLOAT6_E3M2FN = 28

    def __str__(self) -> str:
        return self.name.lower()

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """In this machine's byte order. Strings are object arrays."""
        if self is ElementType.STRING:
            return np.dtype(object)
        home = importlib.import_module("ml_dtypes") if self >= ElementType.BFLOAT16 else None
        dtype: np.dtype[Any] = np.dtype(getattr(home, str(self)) if home else str(self))
        return dtype

    @staticmethod
    def of(dtype: DTypeLike) -> "ElementType":
        return _element_of(np.dtype(dtype))

    def nbytes(self, shape: Sequence[int]) -> int:
        """The size of a tensor of any type but STRING, whose size depends on its values."""
        return math.prod(shape) * self.dtype.itemsize


@functools.lru_cache  # NumPy takes microseconds to name a type
def _element_of(dtype: np.dtype[Any]) -> ElementType:
    try:
        return ElementType.STRING if dtype.kind in "OSUT" else ElementType[dtype.name.upper()]
    except KeyError:
        raise InvalidArgument(f"{dtype} is not a tensor element type") from None


def view(data: Bytes, element: ElementType, shape: Sequence[int], offset: int = 0) -> Array:
    """The bytes as they lie, read in this machine's order. The array keeps a mapping alive."""
    return np.frombuffer(data, element.dtype, math.prod(shape), offset).reshape(shape)


def reorder(array: Array, order: ByteOrder) -> Array:
    """Convert between this machine's byte order and `order`, in either direction. Copies only if they differ."""
    return array if order == sys.byteorder or array.itemsize == 1 else array.byteswap()


def decode(data: Bytes, element: ElementType, shape: Sequence[int], order: ByteOrder = "little") -> Array:
    """The tensor that `data` holds, in this machine's byte order: a view of it where that is possible."""
    raw = memoryview(data)
    if element is ElementType.STRING:
        return _decode_strings(raw, shape)
    if raw.nbytes != element.nbytes(shape):
        raise InvalidArgument(f"has {raw.nbytes} bytes, but {element}{list(shape)} takes {element.nbytes(shape)}")
    return reorder(view(raw, element, shape), order)


def encode(array: Array, order: ByteOrder = "little") -> memoryview:
    """The row-major bytes of any array: a view of it where that is possible."""
    if ElementType.of(array.dtype) is ElementType.STRING:
        return memoryview(b"".join(map(_encode_string, array.flat)))
    return reorder(native(array).reshape(-1), order).view(np.uint8).data


def native(array: Array) -> Array:
    """The same values, row-major and in this machine's byte order."""
    return np.asarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def _encode_string(item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise InvalidArgument(f"holds a {type(item).__name__}, but a string tensor holds str or bytes")
    try:
        raw = item.encode(errors="surrogateescape") if isinstance(item, str) else item
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"holds a string that is not Unicode: {error.reason}") from None
    return _STRING_LENGTH.pack(len(raw)) + raw


def _decode_strings(raw: memoryview, shape: Sequence[int]) -> Array:
    """Bytes that are not UTF-8 become surrogate escapes, so that they survive a round trip."""
    count, items, at = math.prod(shape), list[str](), 0
    while len(items) < count and at + _STRING_LENGTH.size <= len(raw):
        start = at + _STRING_LENGTH.size
        at = start + _STRING_LENGTH.unpack_from(raw, at)[0]
        items.append(str(raw[start:at], "utf-8", "surrogateescape"))
    if len(items) != count or at != len(raw):
        raise InvalidArgument(f"has {len(raw)} bytes that are not {count} strings, each after its 4-byte length")
    return np.array(items, object).reshape(shape)
