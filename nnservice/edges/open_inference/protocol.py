"""The protocol's messages, datatypes and parameters."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import numpy as np

from nnservice.daemon.plan import LARGEST_COPY
from nnservice.errors import InvalidArgument, Unsupported
from nnservice.numerics.elements import Bytes, ElementType, encode
from nnservice.v1.foreign import open_inference

pb = open_inference
T = TypeVar("T", bool, int, str)

# Each type's name, and the field of InferTensorContents that holds it.
_DATATYPES = {
    ElementType.BOOL: ("BOOL", "bool_contents"),
    ElementType.UINT8: ("UINT8", "uint_contents"),
    ElementType.UINT16: ("UINT16", "uint_contents"),
    ElementType.UINT32: ("UINT32", "uint_contents"),
    ElementType.UINT64: ("UINT64", "uint64_contents"),
    ElementType.INT8: ("INT8", "int_contents"),
    ElementType.INT16: ("INT16", "int_contents"),
    ElementType.INT32: ("INT32", "int_contents"),
    ElementType.INT64: ("INT64", "int64_contents"),
    ElementType.FLOAT16: ("FP16", ""),
    ElementType.BFLOAT16: ("BF16", ""),
    ElementType.FLOAT32: ("FP32", "fp32_contents"),
    ElementType.FLOAT64: ("FP64", "fp64_contents"),
    ElementType.STRING: ("BYTES", "bytes_contents"),
}
_ELEMENTS = {name: element for element, (name, _) in _DATATYPES.items()}
_KINDS = {bool: "a bool", int: "an integer", str: "a string"}
_VALUES_PER_TURN = 1 << 15


def datatype(name: str, element: ElementType) -> str:
    if element not in _DATATYPES:
        raise Unsupported(f"{name!r} is {element}, and the Open Inference Protocol has no such datatype")
    return _DATATYPES[element][0]


def element_of(tensor: Any) -> ElementType:
    if tensor.datatype not in _ELEMENTS:
        raise InvalidArgument(
            f"input {tensor.name!r} has datatype {tensor.datatype!r}; there are {', '.join(_ELEMENTS)}"
        )
    return _ELEMENTS[tensor.datatype]


class LargeContents:
    """Numbers that came as typed `contents`, converted a piece at a time so that other calls go on meanwhile."""

    def __init__(self, where: str, element: ElementType, values: Any) -> None:
        self._where, self._element, self._values = where, element, values

    def __len__(self) -> int:
        return self._element.nbytes([len(self._values)])

    async def __aiter__(self) -> AsyncIterator[Bytes]:
        for at in range(0, len(self._values), _VALUES_PER_TURN):
            yield _encoded(self._where, self._element, self._values[at : at + _VALUES_PER_TURN])
            await asyncio.sleep(0)


def raw_contents(tensor: Any) -> Bytes | LargeContents:
    """The bytes of an input that came as typed `contents`."""
    where, element = f"input {tensor.name!r}", element_of(tensor)
    right = _DATATYPES[element][1]
    for field, _ in tensor.contents.ListFields():
        if field.name != right:
            raise InvalidArgument(
                f"{where} has {field.name}, but {tensor.datatype} goes in {right or 'raw_input_contents'}"
            )
    values = getattr(tensor.contents, right) if right else []
    if element is ElementType.STRING:
        return encode(np.array(values[:], object))
    large = LargeContents(where, element, values)
    return large if len(large) > LARGEST_COPY else _encoded(where, element, values[:])


def _encoded(where: str, element: ElementType, values: list[Any]) -> Bytes:
    datatype, field = _DATATYPES[element]
    if field in ("int_contents", "uint_contents"):
        wide = np.array(values, np.int64)
        if (wrong := wide[wide.astype(element.dtype) != wide]).size:
            raise InvalidArgument(f"{where} holds {wrong[0]}, which is outside {datatype}")
        return encode(wide.astype(element.dtype))
    return encode(np.array(values, element.dtype))


def parameter(message: Any, key: str, default: T, where: str) -> T:
    """One of a message's `parameters`, which must have the type of the default."""
    if key not in message.parameters:
        return default
    choice = message.parameters[key].WhichOneof("parameter_choice")
    value: T = choice and getattr(message.parameters[key], choice)
    if type(value) is not type(default):
        raise InvalidArgument(f"{where} has {key} = {value!r}, but it must be {_KINDS[type(default)]}")
    if isinstance(value, int) and value < 0:
        raise InvalidArgument(f"{where} has {key} = {value}, but it cannot be negative")
    return value
