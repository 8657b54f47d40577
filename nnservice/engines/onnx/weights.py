"""Parsing an ONNX file without copying its weights, which is most of the cost of loading a large one."""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_FIELDS = 100_000  # looked at in one message; protobuf's own parser is far quicker over the rest


class Span(NamedTuple):
    start: int
    end: int


def parse_sparing(content: memoryview, smallest: int) -> tuple[ModelProto, dict[int, Span]]:
    """The model, less each initialiser's `raw_data` that is over `smallest` bytes; and where those lie, by index."""
    proto, spared = ModelProto(), {}
    for graph in _merge_around(proto, ModelProto.GRAPH_FIELD_NUMBER, content, Span(0, len(content)), smallest):
        for body in _merge_around(proto.graph, GraphProto.INITIALIZER_FIELD_NUMBER, content, graph, smallest):
            tensor = proto.graph.initializer.add()
            for raw in _merge_around(tensor, TensorProto.RAW_DATA_FIELD_NUMBER, content, body, smallest):
                tensor.ClearField("raw_data")  # of several, the last counts
                spared[len(proto.graph.initializer) - 1] = raw
            if tensor.HasField("raw_data"):
                spared.pop(len(proto.graph.initializer) - 1, None)
    return proto, spared


def _merge_around(message: Message, number: int, content: memoryview, span: Span, smallest: int) -> Iterator[Span]:
    """Parse the span into the message in order, but hand over each large field of this number instead."""
    merged = position = span.start
    for _ in range(_MAX_FIELDS):
        if span.end - position <= smallest:
            break
        tag, body = _varint(content, position)
        if (kind := tag & 7) == _DELIMITED:
            length, body = _varint(content, body)
        elif kind == _VARINT:
            length = _varint(content, body)[1] - body
        elif kind in (_FIXED32, _FIXED64):
            length = 4 if kind == _FIXED32 else 8
        else:
            break
        if body + length > span.end:
            raise DecodeError("a field runs past the end of its message")
        if tag >> 3 == number and length > smallest:
            message.MergeFromString(content[merged:position])  # type: ignore[arg-type]
            yield Span(body, body + length)
            merged = body + length
        position = body + length
    message.MergeFromString(content[merged : span.end])  # type: ignore[arg-type]


def _varint(content: memoryview, position: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("a number is cut short")
