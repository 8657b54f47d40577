"""Declaring a C function, once, for the header, the library's C source and the checks of its arguments.

    @export("Model_setOperandValue(Model* model, int32_t index, const void* buffer[length], size_t length)")

Names lack their prefix `ANeuralNetworks`, and the function's docstring becomes its comment in the header.

    Model* model           The function gets the object, so a method gets it as `self`.
    Model** model          Last. The function returns the new object, and does not get this parameter.
    T* name                It gets cffi's pointer, which is not NULL.
    T* name[count]         The same, but NULL is allowed where the parameter `count` is 0.
    T*? name               NULL is allowed; for an object it arrives as None.

A function reports failure by raising, and its C caller gets the error's result code.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import cffi

from nnservice.errors import InvalidArgument

PREFIX = "ANeuralNetworks"
OBJECTS = ("Model", "Compilation", "Execution", "Burst", "Event", "Memory", "MemoryDesc", "Device")
_PREFIXED = re.compile(rf"\b({'|'.join(OBJECTS)}|OperandType|OperationType|SymmPerChannelQuantParams)\b")

F = TypeVar("F", bound=Callable[..., Any])
Pointer: TypeAlias = Any

ffi = cffi.FFI()


class Parameter(NamedTuple):
    type: str
    name: str
    nullable: bool
    length: str | None

    @property
    def object_class(self) -> str | None:
        """The class of the object that it points to, through any number of pointers."""
        return next((word for word in re.findall(r"\w+", self.type) if word in OBJECTS), None)

    @property
    def c_type(self) -> str:
        return _PREFIXED.sub(rf"{PREFIX}\1", self.type)

    @property
    def python_type(self) -> str:
        """The type in which it crosses from C to Python, where an object's pointer is a number."""
        return "uintptr_t" + "*" * (self.type.count("*") - 1) if self.object_class else self.c_type


class Export(NamedTuple):
    name: str
    returns: str
    """`int` is a result code."""
    parameters: list[Parameter]
    function: Callable[..., Any]


EXPORTS: list[Export] = []


def export(prototype: str, returns: str = "int") -> Callable[[F], F]:
    name, _, listed = prototype.removesuffix(")").partition("(")
    parameters = [
        Parameter(kind.strip(), word, bool(mark), length or None)
        for kind, mark, word, length in re.findall(r"([^,?]+)(\??) (\w+)(?:\[(\w+)\])?(?:,|$)", listed)
    ]

    def register(function: F) -> F:
        EXPORTS.append(Export(PREFIX + name, returns, parameters, function))
        return function

    return register


def export_free(name: str) -> Callable[[F], F]:
    """Declare the function that frees an object of this class. The method is not called for NULL."""
    return export(f"{name}_free({name}*? {name[0].lower()}{name[1:]})", returns="void")


def items(pointer: Pointer, count: int) -> tuple[Any, ...]:
    """The elements of a C array."""
    require_sized(pointer, count)
    return tuple(ffi.unpack(pointer, count)) if count else ()


def bytes_at(pointer: Pointer, length: int) -> memoryview | None:
    """A view of the caller's memory, or None for NULL."""
    require_sized(pointer, length)
    return memoryview(ffi.buffer(pointer, length)) if length else None


def require_sized(pointer: Pointer, count: int) -> None:
    if bool(pointer) != bool(count):
        raise InvalidArgument(f"an array of length {count} must {'not ' * bool(count)}be NULL")


def require_index(index: int, count: int, what: str) -> None:
    if not 0 <= index < count:
        raise InvalidArgument(f"there is no {what} {index}: the count of {what}s is {count}")
