"""Large tensors in and out of protobuf's wire format, without the two copies that a message would make of each."""

from collections.abc import Sequence
from typing import Any

from nnservice.errors import ResourceExhausted
from nnservice.numerics.elements import Bytes

WORTH_SPLITTING = 1 << 15
"""A smaller message is best left to protobuf."""

_BYTES = 2  # the wire type of anything that has a length
_MAX_FIELDS = 1024
_MAX_TENSORS = 16384  # far more than fit in a request to a worker


def check_count(*tensors: Sequence[Any]) -> None:
    """Call it before a loop over a large message's tensors. Each can be two bytes, and millions would stall others."""
    if (count := sum(map(len, tensors))) > _MAX_TENSORS:
        raise ResourceExhausted(f"{count} arguments do not fit in one request")


def field_head(number: int, length: int) -> bytes:
    """What comes before a field of bytes, for field numbers below 16."""
    head = bytearray([number << 3 | _BYTES])
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def as_field(number: int, pieces: Sequence[Bytes]) -> list[Bytes]:
    """The pieces of a message, as those of a field that holds it."""
    return [field_head(number, sum(map(len, pieces))), *pieces]


def split(whole: Bytes, number: int, smallest: int = WORTH_SPLITTING) -> tuple[bytes, list[Bytes]]:
    """The rest of a message, and views of the first values of one field. The rest may hold more of them.

    A small message is left to protobuf, and so is all from the first thing that is not a plain, whole field.
    """
    if len(whole) <= smallest:
        return bytes(whole), []
    message = memoryview(whole)
    kept, data, at = list[Bytes](), list[Bytes](), 0
    for _ in range(_MAX_FIELDS):
        head = message[at : at + 6]
        last = next((index for index in range(1, len(head)) if head[index] < 128), 0)
        if not last or head[0] & 0x87 != _BYTES:
            break
        start = at + last + 1
        end = start + sum((byte & 127) << 7 * place for place, byte in enumerate(head[1 : last + 1]))
        if end > len(message):
            break
        if head[0] >> 3 == number:
            data.append(message[start:end])
        else:
            kept.append(message[at:end])
        at = end
    return b"".join([*kept, message[at:]]), data


def take_tensors(kind: Any, whole: Bytes, field: str) -> tuple[Any, list[Bytes]]:
    """Parse a message whose repeated `field` holds tensors, and move each tensor's `data` out of it."""
    if len(whole) <= WORTH_SPLITTING:
        message, views = kind.FromString(whole), {}
    else:
        described = kind.DESCRIPTOR.fields_by_name[field]
        data_field = described.message_type.fields_by_name["data"]
        rest, parts = split(whole, described.number)
        message, views = kind(), dict[int, Bytes]()
        for index, part in enumerate(parts):
            fields, values = split(part, data_field.number)
            # An empty `data` stands in for the one taken out, so that another field of its oneof overrides it.
            tensor = getattr(message, field).add()
            tensor.MergeFromString((field_head(data_field.number, 0) if values else b"") + fields)
            if values and (not data_field.has_presence or tensor.HasField("data")):
                views[index] = values[-1]
        message.MergeFromString(rest)
        check_count(getattr(message, field))
    data: list[Bytes] = []
    for index, tensor in enumerate(getattr(message, field)):
        if own := tensor.data:
            tensor.data = b""
        data.append(own or views.get(index, b""))
    return message, data
