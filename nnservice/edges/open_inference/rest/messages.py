"""Between the JSON of requests and responses and the protobuf messages that they stand for."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from nnservice.edges.open_inference.protocol import element_of, pb
from nnservice.edges.open_inference.rest.values import parse
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import ElementType

T = TypeVar("T")

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}
_CHOICES = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}
_REGION = "shared_memory_region"
_MAX_TENSORS = 8192
_MAX_RANK = 64


class Input(NamedTuple):
    """One that is not in shared memory."""

    position: int
    name: str
    element: ElementType
    shape: list[int]
    values: int
    binary_size: int | None


class Formats(NamedTuple):
    """How the outputs are to be sent."""

    all_binary: bool
    binary: frozenset[str]
    textual: frozenset[str]
    shared: frozenset[str]


class Output(NamedTuple):
    """One that goes in the response as JSON."""

    position: int
    element: ElementType
    before: bytes
    """The response's text from the end of the last such output's values to the start of this one's."""


class Template(NamedTuple):
    """A response's JSON but for its id, its values and the opening brace."""

    textual: list[Output]
    end: bytes
    binary: list[int]
    """The positions of the outputs that follow the JSON."""


def read_request(model: str, version: str, outline: bytes) -> tuple[bytes, list[Input], Formats]:
    """From a request's JSON without its id and values: the serialised ModelInferRequest, and how tensors travel."""
    document = as_object(parse(outline), "the request")
    if document.get("inputs") is None:
        raise InvalidArgument("the request has no 'inputs'")
    given, wanted = (member(document, key, list, "the request", []) for key in ("inputs", "outputs"))
    if len(given) + len(wanted) > _MAX_TENSORS:
        raise InvalidArgument(f"the request names more than {_MAX_TENSORS} tensors")
    request, inputs = pb.ModelInferRequest(model_name=model, model_version=version), []
    all_binary = _move_parameters(document, request, "the request", "binary_data_output", bool)
    for position, each in enumerate(given):
        name = member(as_object(each, "an input"), "name", str, "an input")
        where = f"input {name!r}"
        shape = member(each, "shape", list, where)
        if len(shape) > _MAX_RANK or not all(type(extent) is int and 0 <= extent < 1 << 63 for extent in shape):
            raise InvalidArgument(f"{where} needs a 'shape' that is a short array of integers, none negative")
        tensor = request.inputs.add(name=name, datatype=member(each, "datatype", str, where), shape=shape)
        size = _move_parameters(each, tensor, where, "binary_data_size", int)
        if size is not None and (size < 0 or _REGION in tensor.parameters):
            raise InvalidArgument(f"{where} has a binary_data_size that is negative or beside shared memory")
        if _REGION not in tensor.parameters:
            inputs.append(Input(position, name, element_of(tensor), shape, math.prod(shape), size))
    names: dict[bool | str | None, set[str]] = {True: set(), False: set(), None: set(), _REGION: set()}
    for each in wanted:
        tensor = request.outputs.add(name=member(as_object(each, "an output"), "name", str, "an output"))
        binary = _move_parameters(each, tensor, f"output {tensor.name!r}", "binary_data", bool)
        names[_REGION if _REGION in tensor.parameters else binary].add(tensor.name)
    formats = Formats(bool(all_binary), frozenset(names[True]), frozenset(names[False]), frozenset(names[_REGION]))
    return request.SerializeToString(), inputs, formats


def write_response(head: bytes, sizes: tuple[int, ...], formats: Formats) -> Template:
    """`head` is a serialised ModelInferResponse without contents, and `sizes` begins with those of its outputs."""
    response, textual, binary = pb.ModelInferResponse.FromString(head), [], []
    document = {"model_name": response.model_name, "model_version": response.model_version}
    if response.parameters:
        document["parameters"] = _plain_parameters(response.parameters)
    text = orjson.dumps(document)[1:-1] + b',"outputs":['
    for position, tensor in enumerate(response.outputs):
        name, parameters = tensor.name, _plain_parameters(tensor.parameters)
        inline = name not in formats.shared
        in_binary = inline and (name in formats.binary or (formats.all_binary and name not in formats.textual))
        if in_binary:
            binary.append(position)
            parameters["binary_data_size"] = sizes[position]
        described = {"name": name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        text += b"," * bool(position) + orjson.dumps(
            described | {"parameters": parameters} if parameters else described
        )
        if inline and not in_binary:
            textual.append(Output(position, element_of(tensor), text[:-1] + b',"data":['))
            text = b"]}"
    return Template(textual, text + b"]}", binary)


def to_json(message: Message) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON has 64-bit integers as strings, which Triton's clients cannot read."""

    def convert(field: Any, value: Any) -> Any:
        if field.type == FieldDescriptor.TYPE_ENUM:
            return field.enum_type.values_by_number[value].name
        return to_json(value) if field.message_type else value

    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            values = field.message_type.fields_by_name["value"]  # type: ignore[union-attr]
            document[field.name] = {str(key): convert(values, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            document[field.name] = [convert(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = convert(field, value)
    return document


def as_object(value: Any, what: str) -> dict[str, Any]:
    if type(value) is not dict:
        raise InvalidArgument(f"{what} must be a JSON object")
    return value


def member(document: dict[str, Any], key: str, kind: type[T], where: str, default: T | None = None) -> T:
    """Null counts as absent, as some clients write it for every field that they do not set."""
    value = default if document.get(key) is None else document[key]
    if type(value) is not kind:
        raise InvalidArgument(f"{where} needs {key!r} to be {_KINDS[kind]}")
    return value


def set_parameters(parameters: dict[str, Any], message: Any, where: str) -> None:
    for key, value in parameters.items():
        if value is not None:
            choice = "uint64_param" if type(value) is int and value >= 1 << 63 else _CHOICES.get(type(value), "")
            try:
                setattr(message.parameters[key], choice, value)
            except (AttributeError, ValueError):
                raise InvalidArgument(f"{where} has a parameter {key!r} of a type that it cannot take") from None


def _move_parameters(document: dict[str, Any], message: Any, where: str, own: str, kind: type[T]) -> T | None:
    """Copy them to the message, but for the one that only HTTP has, whose value is returned."""
    parameters = member(document, "parameters", dict, where, {})
    value = None if parameters.get(own) is None else member(parameters, own, kind, where)
    set_parameters(parameters | {own: None}, message, where)
    return value


def _plain_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}
