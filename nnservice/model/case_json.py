"""Graphs and tensors from the JSON of a case, with errors that say where it is wrong."""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from nnservice.errors import Error, InvalidModel
from nnservice.model.enums import Lifetime, Op, OpenEnum, OperandType
from nnservice.model.limits import MAX_RANK
from nnservice.model.subgraph import Operand, Operation, Subgraph
from nnservice.numerics import elements
from nnservice.numerics.elements import Array

_T = TypeVar("_T")
_E = TypeVar("_E", bound=OpenEnum)


def subgraphs(case: Mapping[str, Any]) -> tuple[Subgraph, ...]:
    return _each(case, "subgraphs", _subgraph)


def _subgraph(graph: Any) -> Subgraph:
    return Subgraph(
        _each(graph, "operands", _operand),
        _each(graph, "operations", _operation),
        _numbers(graph, "input_indexes", int),
        _numbers(graph, "output_indexes", int),
    )


def _operation(operation: Any) -> Operation:
    return Operation(
        _member(operation, "type", Op), _numbers(operation, "inputs", int), _numbers(operation, "outputs", int)
    )


def _operand(operand: Any) -> Operand:
    lifetime = _member(operand, "lifetime", Lifetime)
    # A case counts only the referenced subgraphs, and a model the main one too.
    subgraph = int.from_bytes(_data(operand)[:8], "little") + 1 if lifetime is Lifetime.SUBGRAPH else 0
    return Operand(
        _member(operand, "type", OperandType),
        _numbers(operand, "dims", int),
        lifetime,
        field(operand, "scale", float, 0.0),
        field(operand, "zero_point", int, 0),
        None if operand.get("channel_scales") is None else _numbers(operand, "channel_scales", float),
        field(operand, "channel_dim", int, 0),
        _data(operand) if lifetime.is_constant else None,
        subgraph=subgraph,
    )


def tensor(operands: list[Any], graph: Subgraph, index: int, is_input: bool) -> Array:
    """An input's or an expected output's values. No data at all is an omitted input, or a zero-sized output."""
    if not 0 <= index < len(operands):
        raise InvalidModel(f"lists operand {index} as an input or output, but has {len(operands)} operands")
    operand = graph.operands[index]
    with within(f"operands[{index}]"):
        data = _data(operands[index])
        if is_input and not data:
            return np.empty(0)
        if not operand.type.known:
            raise InvalidModel(f"has type {operand.type}, so its data cannot be read")
        if len(operand.dims) > MAX_RANK or not all(0 <= extent < 1 << 31 for extent in operand.dims):
            raise InvalidModel(f"needs at most {MAX_RANK} dims, each from 0 to 2^31 - 1")
        try:
            return elements.decode(data, operand.type.element, operand.dims)
        except ValueError:  # NumPy refuses huge extents even beside a 0
            raise InvalidModel(f"has dims {list(operand.dims)}, whose product overflows") from None


@contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise InvalidModel(f"{place}: {error}") from None


def field(parent: Any, key: str, kind: type[_T], default: _T | None = None) -> _T:
    if not isinstance(parent, Mapping):
        raise InvalidModel(f"is {_describe(parent)}, but must be an object")
    if (value := parent.get(key)) is not None:
        return _typed(value, key, kind)
    if default is None:
        raise InvalidModel(f"has no '{key}'")
    return default


def _typed(value: Any, key: str, kind: type[_T]) -> _T:
    if kind is float and type(value) is int and abs(value) < 1 << 64:
        value = float(value)
    if not isinstance(value, kind) or (kind is int and (isinstance(value, bool) or value.bit_length() > 64)):  # type: ignore[attr-defined]
        raise InvalidModel(f"'{key}' has {_describe(value)} where a value of type {kind.__name__} belongs")
    return value


def _each(parent: Any, key: str, read: Callable[[Any], _T]) -> tuple[_T, ...]:
    items, found = field(parent, key, list), []
    try:
        for item in items:
            found.append(read(item))
    except InvalidModel as error:
        raise InvalidModel(f"{key}[{len(found)}]: {error}") from None
    return tuple(found)


def _numbers(parent: Any, key: str, kind: type[_T]) -> tuple[_T, ...]:
    return tuple(_typed(item, key, kind) for item in field(parent, key, list))


def _member(parent: Mapping[str, Any], key: str, members: type[_E]) -> _E:
    """By name, or by number, which need not be one of the enumeration's."""
    if isinstance(parent, Mapping) and isinstance(parent.get(key), int):
        return members(field(parent, key, int))
    if (name := field(parent, key, str)) not in members.__members__:
        raise InvalidModel(f"'{key}' is {name[:100]!r}, which is not one of NNAPI's {members.__name__} names")
    return members[name]


def _data(operand: Any) -> bytes:
    try:
        return base64.b64decode(field(operand, "data", str), validate=True)
    except ValueError as error:
        raise InvalidModel(f"'data' is not base64: {error}") from None


def _describe(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:60]
