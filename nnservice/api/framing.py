"""Tensors in and out of protobuf's wire format without the two copies that a message would make of each."""

from nnservice.numerics.elements import Bytes

_BYTES = 2  # the wire type of anything that has a length
_WORTH_SPLITTING = 1 << 15
_MAX_FIELDS = 1024


def field_head(number: int, length: int) -> bytes:
    """What comes before a field of bytes, for field numbers below 16."""
    head = bytearray([number << 3 | _BYTES])
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def split(whole: Bytes, number: int) -> tuple[bytes, list[Bytes]]:
    """The rest of a message, and views of the first values of one field. The rest may hold more of them.

    A small message is left to protobuf, and so is all from the first thing that is not a plain, whole field.
    """
    if len(whole) <= _WORTH_SPLITTING:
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
