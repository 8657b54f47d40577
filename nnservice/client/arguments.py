"""From what a caller passes to `run` to a checked request, and from its result back to a dict. It does no I/O."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnservice.channel.layout import Arguments
from nnservice.channel.plans import PlanCache, RequestPlan
from nnservice.channel.staging import Staging
from nnservice.channel.wire import OMITTED, STAGED, Argument, Rounding
from nnservice.client.casting import as_array, cast, check_narrowing
from nnservice.client.connection import Connection
from nnservice.client.pools import BaseBuffer, Region
from nnservice.errors import InvalidArgument, NotFound, OutputInsufficientSize
from nnservice.memory.pool import Span, check_spans
from nnservice.model.signature import Signature, TensorSpec, index_of
from nnservice.numerics.elements import Array, ElementType, encode
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2

Place: TypeAlias = Region | BaseBuffer
Input: TypeAlias = ArrayLike | Place | None
Inputs: TypeAlias = Mapping[str, Input] | Sequence[Input] | Array
Outputs: TypeAlias = Mapping[str, Place | None] | Sequence[Place | None] | Sequence[str] | None
"""Where some outputs are to go, or else the names of the only ones that are wanted."""

_HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)


@dataclass(frozen=True)
class Conversion:
    """How the worker converts one input or output between float32 and float16 or bfloat16."""

    dtype: DTypeLike | None = None
    """The type on the caller's side. For an input it defaults to the array's own."""
    mode: str = "ieee"
    scale: float | None = None
    bias: float | None = None

    @property
    def rounding(self) -> Rounding | None:
        rounding = Rounding(self.mode, self.scale, self.bias)
        return None if rounding == Rounding() else rounding


Conversions: TypeAlias = Mapping[str, Conversion] | None
_AS_IT_IS = Conversion()


class Plan(RequestPlan):
    def __init__(
        self, staging: Staging, signature: Signature, inputs: Arguments, outputs: Arguments, returned: dict[str, int]
    ) -> None:
        super().__init__(staging, inputs, outputs, signature.output_sizes(inputs, outputs))
        self.returned = returned
        """The outputs that the caller gets: the position of each among the model's, by the name that it asked for."""
        self.strings = [
            index for index, each in enumerate(outputs) if each.type is ElementType.STRING and each.pool == STAGED
        ]
        self.message: service_pb2.ExecuteRequest | None = None
        """For gRPC: the request without its data."""


plans = PlanCache[Plan]()
"""The one cache of this process."""

os.register_at_fork(after_in_child=plans.reset)


class Request(NamedTuple):
    plan: Plan
    values: list[Any]
    """For each input: an array of its argument's type, the encoded bytes of strings, a Place, or None."""
    places: list[Place | None] | None
    """For each output, unless the caller placed none."""


class _AliasedOutputs(dict[str, Any]):
    """Its keys are the outputs' own names, but their other names find them too."""

    def __init__(self, outputs: dict[str, Any], aliases: dict[str, str]) -> None:
        super().__init__(outputs)
        self._aliases = aliases

    def __missing__(self, alias: str) -> Any:
        return self[self._aliases[alias]]


class Describer:
    """Checks requests for one model, and plans them in staging memory that only that model's worker sees."""

    def __init__(self, connection: Connection, signature: Signature) -> None:
        self._connection, self.signature, self.staging = connection, signature, Staging()
        self._names = [spec.name for spec in signature.inputs]
        self._aliases = {alias: spec.name for spec in signature.outputs for alias in spec.aliases}
        self._dtypes = [None if spec.type is ElementType.STRING else spec.type.dtype for spec in signature.inputs]

    def describe(self, inputs: Inputs, outputs: Outputs = None, convert: Conversions = None) -> Request:
        values, dtypes = self.in_order(inputs), self._dtypes
        conversions = self._conversions(convert) if convert else None
        parts: list[Hashable] = [self.staging]
        for index, value in enumerate(values):
            if type(value) is np.ndarray and value.dtype is dtypes[index] and not conversions:
                parts.append(value.shape)  # which is checked once, when its plan is made
            else:
                spec = self.signature.inputs[index]
                argument, values[index] = self._input(spec, value, (conversions or {}).get(spec.name, _AS_IT_IS))
                parts.append(argument)
        names, places, arguments = (), None, None
        if outputs is not None or conversions:
            names, places, arguments = self._outputs(outputs, conversions or {})
        if not self._connection.local and (places or Region in map(type, values)):  # otherwise the worker checks
            check_spans(
                [*_spans("input", self.signature.inputs, values), *_spans("output", self.signature.outputs, places)]
            )
        key = (*parts, names, arguments)
        plan = plans.get(key) or plans.add(key, self._plan(parts[1:], names, arguments))
        return Request(plan, values, places)

    def narrowed(self, plan: Plan, convert: Conversions) -> list[TensorSpec]:
        """The inputs that the worker converts to a 16-bit float without a Conversion, and that must not overflow."""
        asked = self._conversions(convert) if convert else {}
        pairs = zip(self.signature.inputs, plan.inputs, strict=True)
        return [spec for spec, each in pairs if spec.name not in asked and _narrows(spec, each.type)]

    def name_outputs(self, request: Request, result: pb.Result, staged: Sequence[Array | None]) -> dict[str, Any]:
        """A staged output as given, one in a region as a view of it, and one in a buffer as that buffer."""
        plan, _, places = request
        named: dict[str, Any] = {name: staged[index] for name, index in plan.returned.items()}
        if self._aliases:
            named = _AliasedOutputs(named, self._aliases)
        for name, place, output in zip(named, places, result.outputs, strict=True) if places else ():
            if isinstance(place, Region):
                named[name] = place.read(ElementType(output.type), output.shape, output.length)
            elif place:
                named[name] = place
        return named

    def check_sufficient(self, result: pb.Result) -> None:
        if result.HasField("error"):
            outputs = {spec.name: output for spec, output in zip(self.signature.outputs, result.outputs, strict=True)}
            shapes = {name: tuple(output.shape) for name, output in outputs.items()}
            short = [name for name, output in outputs.items() if output.insufficient]
            raise OutputInsufficientSize(result.error.message, shapes, short)

    def in_order(self, inputs: Inputs) -> list[Any]:
        if type(inputs) is dict and len(inputs) == len(self._names):
            try:
                return [inputs[name] for name in self._names]
            except KeyError:
                pass
        elif type(inputs) is list and len(inputs) == len(self._names):
            return inputs.copy()
        return _by_position(self.signature.inputs, [inputs] if isinstance(inputs, np.ndarray) else inputs, "input")

    def _plan(self, parts: Sequence[Any], names: Sequence[str], outputs: Arguments | None) -> Plan:
        specs = self.signature.outputs
        inputs = tuple(
            part if isinstance(part, Argument) else Argument(spec.type, part, spec.type.nbytes(part))
            for spec, part in zip(self.signature.inputs, parts, strict=True)
        )
        for spec, argument in zip(self.signature.inputs, inputs, strict=True):
            if argument.pool != OMITTED and not spec.admits(argument.shape):
                raise InvalidArgument(
                    f"input {spec.name!r} has shape {list(argument.shape)}, but the model takes {spec}"
                )
        returned = {name: index_of(specs, name, "output") for name in names}
        returned = returned or {spec.name: index for index, spec in enumerate(specs)}
        wanted = set(returned.values())
        outputs = tuple(
            argument if index in wanted else Argument(argument.type, pool=OMITTED)
            for index, argument in enumerate(outputs or [Argument(spec.type) for spec in specs])
        )
        return Plan(self.staging, self.signature, inputs, outputs, returned)

    def _conversions(self, convert: Mapping[str, Conversion]) -> dict[str, Conversion]:
        """By the tensors' own names, and not their aliases."""
        if not all(isinstance(conversion, Conversion) for conversion in convert.values()):
            raise InvalidArgument("`convert` maps names to Conversions, as in {'x': Conversion(mode='f32tof16')}")
        specs = (*self.signature.inputs, *self.signature.outputs)
        return {specs[index_of(specs, name, "tensor")].name: conversion for name, conversion in convert.items()}

    def _input(self, spec: TensorSpec, value: Input, conversion: Conversion) -> tuple[Argument, Any]:
        where = f"input {spec.name!r}"
        if value is None:
            if not spec.optional:
                raise InvalidArgument(f"{where} ({spec}) is missing")
            return Argument(spec.type, pool=OMITTED), None
        if isinstance(value, Place):
            shape = spec.fixed_shape if value.shape is None else value.shape
            if shape is None:
                raise InvalidArgument(f"{where} is {spec}, so it needs a region with a shape: use `pool.tensor`")
            argument = self._placed(spec, value, conversion)._replace(shape=shape)
            if conversion is _AS_IT_IS and isinstance(value, Region) and _narrows(spec, argument.type):
                check_narrowing(value.array, spec.type, where)
            return argument, value
        array = as_array(value, where)
        element = _wire_type(spec.type, array, conversion)
        array = cast(array, element, where)
        if conversion is _AS_IT_IS and _narrows(spec, element):
            check_narrowing(array, spec.type, where)
        try:
            data = encode(array) if element is ElementType.STRING else array
        except InvalidArgument as error:
            raise InvalidArgument(f"{where} {error}") from None
        return Argument(element, array.shape, data.nbytes, STAGED, 0, conversion.rounding), data

    def _outputs(self, outputs: Outputs, conversions: dict[str, Conversion]) -> tuple[Any, Any, Arguments | None]:
        """The names of those that are wanted if not all are, their places, and their arguments unless all are plain."""
        specs, names, places = self.signature.outputs, tuple[Any, ...](), None
        if isinstance(outputs, list | tuple) and {*map(type, outputs)} <= {str, np.str_}:
            names = tuple(outputs)
        elif outputs is not None:
            places = _by_position(specs, outputs, "output")
        if not places and not conversions:
            return names, None, None
        pairs = zip(specs, places or [None] * len(specs), strict=True)
        return names, places, tuple(self._output(spec, at, conversions.get(spec.name, _AS_IT_IS)) for spec, at in pairs)

    def _output(self, spec: TensorSpec, place: object, conversion: Conversion) -> Argument:
        if place is None:
            return Argument(_chosen_type(conversion) or spec.type, rounding=conversion.rounding)
        if not isinstance(place, Place):
            raise InvalidArgument(
                f"output {spec.name!r} needs a region of a pool or a buffer, not {type(place).__name__}"
            )
        return self._placed(spec, place, conversion)

    def _placed(self, spec: TensorSpec, place: Place, conversion: Conversion) -> Argument:
        owner = place.pool if isinstance(place, Region) else place
        if owner.connection is not self._connection:
            raise NotFound(f"{spec.name!r} lies in a pool or buffer of another client")
        owner.check()
        element = place.type or _chosen_type(conversion) or spec.type
        if isinstance(place, BaseBuffer):
            return Argument(element, pool=place.id, rounding=conversion.rounding)
        return Argument(element, (), place.length, owner.id or STAGED, place.offset, conversion.rounding)


def own_copies(given: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Inputs that later changes to the caller's arrays do not reach. `values` are what a request made of `given`."""
    return [
        np.array(original, object)
        if isinstance(value, memoryview)
        else value.copy()
        if isinstance(value, np.ndarray)
        else value
        for original, value in zip(given, values, strict=True)
    ]


def _by_position(specs: Sequence[TensorSpec], given: object, role: str) -> list[Any]:
    if isinstance(given, Mapping):
        values = [None] * len(specs)
        positions = {spec.name: index for index, spec in enumerate(specs)}
        for name, value in given.items():
            index = positions[name] if name in positions else index_of(specs, name, role)
            if values[index] is not None:
                raise InvalidArgument(f"{role} {specs[index].name!r} is given twice, under two of its names")
            values[index] = value
        return values
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        raise InvalidArgument(f"{role}s are a mapping by name or a sequence, not a {type(given).__name__}")
    if len(given) > len(specs):
        raise InvalidArgument(f"{len(given)} {role}s were given, but the model has {len(specs)}")
    return [*given, *[None] * (len(specs) - len(given))]


def _spans(role: str, specs: Sequence[TensorSpec], values: Sequence[object] | None) -> Iterator[Span]:
    for spec, value in zip(specs, values or (), strict=False):
        if isinstance(value, Region):
            yield Span(role, spec.name, value.pool.mapping, value.offset, value.length)


def _narrows(spec: TensorSpec, element: ElementType) -> bool:
    return element is ElementType.FLOAT32 and spec.type in _HALVES


def _chosen_type(conversion: Conversion) -> ElementType | None:
    return None if conversion.dtype is None else ElementType.of(conversion.dtype)


def _wire_type(operand: ElementType, array: Array, conversion: Conversion) -> ElementType:
    """Between float32 and a 16-bit float it is the worker that converts, in the mode asked for."""
    if chosen := _chosen_type(conversion):
        return chosen
    if operand is not ElementType.FLOAT32 and operand not in _HALVES:
        return operand
    given = ElementType.__members__.get(array.dtype.name.upper())
    if operand is ElementType.FLOAT32:
        return given if given is not None and given in _HALVES else operand
    return (
        ElementType.FLOAT32
        if given is ElementType.FLOAT32 or (given is not operand and conversion.rounding)
        else operand
    )
