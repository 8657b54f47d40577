"""Between the JSON of requests and responses and the protobuf messages that they stand for."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from nnservice.daemon.declared import Output
from nnservice.edges.open_inference.description import REGION, take_sequence
from nnservice.edges.open_inference.protocol import datatype, element_of, pb
from nnservice.edges.open_inference.rest.values import parse
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Bytes, ElementType

T = TypeVar("T")

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}
_CHOICES = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_MAX_TENSORS = 8192
_MAX_RANK = 64


class Input(NamedTuple):
    """One whose values are in the JSON."""

    position: int
    """Among all the inputs."""
    slot: int
    """Among those that are not in shared memory."""
    name: str
    element: ElementType
    shape: list[int]
    values: int


class Head:
    """What a request's JSON says besides its id and its values."""

    def __init__(self) -> None:
        self.message = pb.ModelInferRequest()
        self.in_json: list[Input] = []
        self.json_positions: set[int] = set()
        self.parts: list[slice] = []
        """Where in the binary data each input lies that is not in shared memory."""
        self.binary_size = 0
        self.has_strings = False
        self.binary_outputs: dict[str, bool | None] = {}
        self.binary_by_default = False
        self.sequence: tuple[int | str, bool, bool] | None = None
        self.key = b""
        """Equal for requests that differ only in their sequence."""


class Template:
    """A response but for its opening brace, its id and its values."""

    def __init__(self) -> None:
        self.in_json: list[tuple[bytes, Bytes, ElementType]] = []
        """The text that comes before each such output's values, and the output."""
        self.json_bytes = 0
        self.end = b""
        self.binary: list[Bytes] = []


def read_head(text: bytes) -> Head:
    document, head = as_object(parse(text), "the request"), Head()
    given, wanted = (
        member(document, "inputs", list, "the request"),
        member(document, "outputs", list, "the request", []),
    )
    if len(given) + len(wanted) > _MAX_TENSORS:
        raise InvalidArgument(f"the request names more than {_MAX_TENSORS} tensors")
    request = head.message
    head.binary_by_default = bool(_move_parameters(document, request, "the request", "binary_data_output", bool))
    for position, each in enumerate(given):
        _read_input(as_object(each, "an input"), position, head)
    for each in wanted:
        tensor = request.outputs.add(name=member(as_object(each, "an output"), "name", str, "an output"))
        binary = _move_parameters(each, tensor, f"output {tensor.name!r}", "binary_data", bool)
        head.binary_outputs[tensor.name] = binary
    head.has_strings = any(each.element is ElementType.STRING for each in head.in_json)
    head.sequence, head.key = take_sequence(request), text
    if head.sequence:
        details = (head.binary_by_default, head.binary_outputs, head.parts)
        head.key = request.SerializeToString() + repr(details).encode()
    return head


def write_response(model: str, version: int, outputs: Sequence[Output], head: Head) -> Template:
    template = Template()
    text = orjson.dumps({"model_name": model, "model_version": str(version)})[1:-1] + b',"outputs":['
    for position, (name, element, shape, data) in enumerate(outputs):
        text += b"," * bool(position)
        text += orjson.dumps({"name": name, "datatype": datatype(name, element), "shape": list(shape)})[:-1]
        binary = head.binary_outputs.get(name)
        if data is None:
            text += b"}"
        elif head.binary_by_default if binary is None else binary:
            text += b',"parameters":{"binary_data_size":%d}}' % len(data)
            template.binary.append(data)
        else:
            template.in_json.append((text + b',"data":[', data, element))
            template.json_bytes += len(data)
            text = b"]}"
    template.end = text + b"]}"
    return template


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
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise InvalidArgument(f"{where} has a {key!r} that is not Unicode")
    return value


def set_parameters(parameters: dict[str, Any], message: Any, where: str) -> None:
    for key, value in parameters.items():
        if value is not None:
            choice = "uint64_param" if type(value) is int and value >= 1 << 63 else _CHOICES.get(type(value), "")
            try:
                setattr(message.parameters[key], choice, value)
            except (AttributeError, ValueError):
                raise InvalidArgument(f"{where} has a parameter {key!r} of a type that it cannot take") from None


def _read_input(given: dict[str, Any], position: int, head: Head) -> None:
    name = member(given, "name", str, "an input")
    where = f"input {name!r}"
    shape = member(given, "shape", list, where)
    if len(shape) > _MAX_RANK or not all(type(extent) is int and 0 <= extent < 1 << 63 for extent in shape):
        raise InvalidArgument(f"{where} needs a 'shape' that is a short array of integers, none negative")
    tensor = head.message.inputs.add(name=name, datatype=member(given, "datatype", str, where), shape=shape)
    size = _move_parameters(given, tensor, where, "binary_data_size", int)
    if size is not None and (size < 0 or REGION in tensor.parameters):
        raise InvalidArgument(f"{where} has a binary_data_size that is negative or beside shared memory")
    if REGION in tensor.parameters:
        return
    if size is None:
        head.in_json.append(Input(position, len(head.parts), name, element_of(tensor), shape, math.prod(shape)))
        head.json_positions.add(position)
    head.parts.append(slice(head.binary_size, head.binary_size + (size or 0)))
    head.binary_size += size or 0


def _move_parameters(document: dict[str, Any], message: Any, where: str, own: str, kind: type[T]) -> T | None:
    """Copy them to the message, but for the one that only HTTP has, whose value is returned."""
    parameters = member(document, "parameters", dict, where, {})
    value = None if parameters.get(own) is None else member(parameters, own, kind, where)
    set_parameters(parameters | {own: None}, message, where)
    return value
