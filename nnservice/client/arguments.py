"""From what a caller passes to `run` to a checked request, and from its result back to a dict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnservice.channel.old_layout import Arguments
from nnservice.channel.wire import OMITTED, STAGED, Argument, Rounding
from nnservice.client.casting import as_array, cast, check_narrowing
from nnservice.client.connection import Connection
from nnservice.client.pools import Buffer, Region
from nnservice.errors import InvalidArgument, NotFound, OutputInsufficientSize
from nnservice.memory.pool import Span, check_spans
from nnservice.model.signature import Signature, TensorSpec, index_of
from nnservice.numerics.elements import Array, ElementType, encode
from nnservice.v1 import execution_pb2 as pb

Place: TypeAlias = Region | Buffer
Input: TypeAlias = ArrayLike | Place | None
Inputs: TypeAlias = Mapping[str, Input] | Sequence[Input] | Array
Outputs: TypeAlias = Mapping[str, Place | None] | Sequence[Place | None] | None

_HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)
_MAX_KNOWN = 1024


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


class Request(NamedTuple):
    values: list[Any]
    """For each input: an array of its argument's type, the encoded bytes of strings, a Place, or None."""
    places: list[Place | None]
    inputs: Arguments
    outputs: Arguments


class Describer:
    def __init__(self, connection: Connection, signature: Signature) -> None:
        self._connection, self.signature = connection, signature
        self._input_names = [spec.name for spec in signature.inputs]
        self.output_names = [spec.name for spec in signature.outputs]
        self._nowhere: list[Place | None] = [None] * len(signature.outputs)
        self._staged_outputs = tuple(Argument(spec.type) for spec in signature.outputs)
        self._known: dict[tuple[object, ...], Arguments] = {}  # by the types and shapes of arrays that need no cast

    def describe(self, inputs: Inputs, outputs: Outputs = None, convert: Conversions = None) -> Request:
        values = self.in_order(inputs)
        key = tuple([type(value) is np.ndarray and (value.dtype, value.shape) for value in values])
        if outputs is None and convert is None and (known := self._known.get(key)):
            return Request(values, self._nowhere, known, self._staged_outputs)

        conversions = dict(convert or {})
        if not all(isinstance(conversion, Conversion) for conversion in conversions.values()):
            raise InvalidArgument("`convert` maps names to Conversions, as in {'x': Conversion(mode='f32tof16')}")
        for name in conversions.keys() - {*self._input_names}:
            index_of(self.signature.outputs, name, "output")
        described = [
            self._input(spec, value, conversions.get(spec.name, _AS_IT_IS))
            for spec, value in zip(self.signature.inputs, values, strict=True)
        ]
        arguments = tuple(argument for argument, _ in described)
        narrowed = any(
            spec.type in _HALVES and each.type is not spec.type
            for spec, each in zip(self.signature.inputs, arguments, strict=True)
        )
        if (
            not convert
            and not narrowed
            and all(key)
            and all(new is old for (_, new), old in zip(described, values, strict=True))
        ):
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[key] = arguments
        places = self._nowhere if outputs is None else _by_position(self.signature.outputs, outputs, "output")
        results = tuple(
            self._output(spec, place, conversions.get(spec.name, _AS_IT_IS))
            for spec, place in zip(self.signature.outputs, places, strict=True)
        )
        if not self._connection.local:  # otherwise the worker sees the pools, and checks
            check_spans([*_spans("input", self._input_names, values), *_spans("output", self.output_names, places)])
        return Request([value for _, value in described], places, arguments, results)

    def check_sufficient(self, result: pb.Result) -> None:
        if result.HasField("error"):
            outputs = dict(zip(self.output_names, result.outputs, strict=True))
            shapes = {name: tuple(output.shape) for name, output in outputs.items()}
            short = [name for name, output in outputs.items() if output.insufficient]
            raise OutputInsufficientSize(result.error.message, shapes, short)

    def name_outputs(self, request: Request, result: pb.Result, staged: Sequence[Array | None]) -> dict[str, Any]:
        """A staged output as given, one in a region as a view of it, and one in a buffer as that buffer."""
        if request.places is self._nowhere:
            return dict(zip(self.output_names, staged, strict=True))
        self.check_sufficient(result)
        named: dict[str, Any] = {}
        for name, place, output, array in zip(self.output_names, request.places, result.outputs, staged, strict=True):
            if isinstance(place, Region):
                named[name] = place.read(ElementType(output.type), output.shape, output.length)
            else:
                named[name] = place or array
        return named

    def in_order(self, inputs: Inputs) -> list[Any]:
        if type(inputs) is dict and len(inputs) == len(self._input_names):
            try:
                return [inputs[name] for name in self._input_names]
            except KeyError:
                pass
        return _by_position(self.signature.inputs, [inputs] if isinstance(inputs, np.ndarray) else inputs, "input")

    def _input(self, spec: TensorSpec, value: Input, conversion: Conversion) -> tuple[Argument, Any]:
        where = f"input {spec.name!r}"
        if value is None:
            if not spec.optional:
                raise InvalidArgument(f"{where} ({spec}) is missing")
            return Argument(spec.type, pool=OMITTED), None
        data: Any = value
        if isinstance(value, Place):
            argument = self._placed(spec, value, conversion)
            shape = spec.fixed_shape if value.shape is None else value.shape
            if shape is None:
                raise InvalidArgument(f"{where} is {spec}, so it needs a region with a shape: use `pool.tensor`")
        else:
            array = as_array(value, where)
            element = _wire_type(spec.type, array, conversion)
            array = cast(array, element, where)
            if conversion is _AS_IT_IS and spec.type in _HALVES and element is ElementType.FLOAT32:
                check_narrowing(array, spec.type, where)
            try:
                data = encode(array) if element is ElementType.STRING else array
            except InvalidArgument as error:
                raise InvalidArgument(f"{where} {error}") from None
            argument, shape = Argument(element, (), data.nbytes, STAGED, 0, conversion.rounding), array.shape
        if not spec.admits(shape):
            raise InvalidArgument(f"{where} has shape {list(shape)}, but the model takes {spec}")
        return argument._replace(shape=shape), data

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
        if owner._connection is not self._connection:
            raise NotFound(f"{spec.name!r} lies in a pool or buffer of another client")
        owner.check()
        element = place.type or _chosen_type(conversion) or spec.type
        if isinstance(place, Buffer):
            return Argument(element, pool=place.id, rounding=conversion.rounding)
        return Argument(element, (), place.length, owner.id or STAGED, place.offset, conversion.rounding)


def _by_position(specs: Sequence[TensorSpec], given: object, role: str) -> list[Any]:
    if isinstance(given, Mapping):
        values = [None] * len(specs)
        positions = {spec.name: index for index, spec in enumerate(specs)}
        for name, value in given.items():
            values[positions[name] if name in positions else index_of(specs, name, role)] = value
        return values
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        raise InvalidArgument(f"{role}s are a mapping by name or a sequence, not a {type(given).__name__}")
    if len(given) > len(specs):
        raise InvalidArgument(f"{len(given)} {role}s were given, but the model has {len(specs)}")
    return [*given, *[None] * (len(specs) - len(given))]


def _spans(role: str, names: Sequence[str], values: Sequence[object]) -> Iterator[Span]:
    for name, value in zip(names, values, strict=True):
        if isinstance(value, Region):
            yield Span(role, name, value.pool.mapping, value.offset, value.length)


def _chosen_type(conversion: Conversion) -> ElementType | None:
    return None if conversion.dtype is None else ElementType.of(conversion.dtype)


def _wire_type(operand: ElementType, array: Array, conversion: Conversion) -> ElementType:
    """Between float32 and a 16-bit float it is the worker that converts, in the mode asked for."""
    if chosen := _chosen_type(conversion):
        return chosen
    given = ElementType.__members__.get(array.dtype.name.upper())
    if operand is ElementType.FLOAT32 and given is not None and given in _HALVES:
        return given
    if operand in _HALVES and (given is ElementType.FLOAT32 or (given is not operand and conversion.rounding)):
        return ElementType.FLOAT32
    return operand
