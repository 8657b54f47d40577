"""Tensors as JSON arrays.

Parsing or printing JSON holds the interpreter's lock, so a thread would not help with a large tensor. Such a tensor is
converted in slices instead, between which the loop serves others.
"""

import asyncio
import json
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson

from nnservice.edges.transport.bodies import Body
from nnservice.edges.transport.status import TooLarge
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Bytes, ElementType, encode

SLICE = 64 << 10
"""Bytes of JSON that take a fraction of a millisecond."""

_MAX_HEAD = 16 << 20
_MAX_HEAD_VALUES = 200_000
_MAX_DEPTH = 64
_LONG_ARRAY = 4096
_DATA = re.compile(rb'"data"\s{0,32}:\s{0,32}\[')
_LENGTH = struct.Struct("<I")
_FLOATS = {ElementType.FLOAT16: "e", ElementType.FLOAT32: "f", ElementType.FLOAT64: "d", ElementType.BFLOAT16: "f"}
_INTEGERS = {
    ElementType[f"{sign}INT{bits}"]: code.upper() if sign else code
    for sign in ("", "U")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
_FORMATS: dict[ElementType, tuple[str, set[type]]] = (
    {element: (code, {int, float, bool}) for element, code in _FLOATS.items()}
    | {element: (code, {int, bool}) for element, code in _INTEGERS.items()}
    | {ElementType.BOOL: ("?", {bool, int}), ElementType.STRING: ("", {str})}
)
"""Each type's code for `struct`, and the JSON values that it takes."""
_PLAIN = {*_FLOATS, *_INTEGERS} - {ElementType.BFLOAT16}


def parse(text: Bytes) -> Any:
    try:
        try:
            return orjson.loads(text)  # type: ignore[arg-type]
        except orjson.JSONDecodeError:
            # Python's and Triton's clients write NaN and Infinity, and some editors a byte order mark.
            return json.loads(bytes(text))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the request is not valid JSON: {error}") from None


def pack(values: Any, element: ElementType) -> tuple[Bytes, int]:
    """The little-endian bytes of a flat or nested array, and how many values it has. Errors begin with a verb."""
    if type(values) is not list:
        raise InvalidArgument("has data that is not an array")
    code, allowed = _FORMATS[element]
    if element in _PLAIN:
        try:
            return struct.pack(f"<{len(values)}{code}", *values), len(values)
        except (struct.error, OverflowError):
            pass  # they are nested, or one is wrong
    if list in (kinds := set(map(type, values))):
        values = _flatten(values, [], _MAX_DEPTH)
        kinds = set(map(type, values))
    if not kinds <= allowed or (code == "?" and not set(values) <= {0, 1}):
        wrong = next(each for each in values if type(each) not in allowed or (code == "?" and each not in (0, 1)))
        shown = "an object" if type(wrong) is dict else json.dumps(wrong)[:40]
        raise InvalidArgument(f"holds {shown}, which is not a value of type {element}")
    if element is ElementType.STRING:
        return encode(np.array(values, object)), len(values)
    try:
        packed = struct.pack(f"<{len(values)}{code}", *values)
    except (struct.error, OverflowError):
        raise InvalidArgument(f"holds a number that is outside the range of {element}") from None
    if element is ElementType.BFLOAT16:
        return encode(np.frombuffer(packed, "<f4").astype(element.dtype)), len(values)
    return packed, len(values)


async def parse_head(text: memoryview) -> tuple[Any, dict[str, memoryview]]:
    """Parse a large document but for its long `data` arrays of numbers. Each becomes a key to its unparsed text.

    No tokenizer is needed. Within a string, quotes are escaped, so the pattern can match only at the end of a key.
    """
    kept, arrays = list[Bytes](), dict[str, memoryview]()
    start = at = removed = steps = 0
    while at < len(text):
        steps += 1
        if at - removed > _MAX_HEAD or steps > _MAX_HEAD_VALUES:
            raise _head_too_large()
        await asyncio.sleep(0)
        if not (match := _DATA.search(text, at, at + SLICE + 128)):
            at += SLICE
            continue
        first = match.end() - 1
        at = await _end_of_numbers(text, first)
        tail = max(first, at - _LONG_ARRAY)
        if at - first > _LONG_ARRAY and (bracket := bytes(text[tail:at]).rfind(b"]")) >= 0:
            key, end = f"\0{len(arrays)}", tail + bracket + 1
            kept += [text[start:first], orjson.dumps(key)]
            arrays[key], start, removed = text[first:end], end, removed + end - first
    if len(text) - removed > _MAX_HEAD:
        raise _head_too_large()
    head = b"".join([*kept, text[start:]])
    if await _count_values(head) > _MAX_HEAD_VALUES:
        raise _head_too_large()
    return parse(head), arrays


async def pack_text(
    text: memoryview, element: ElementType, count: int, allocate: Callable[[int], Body]
) -> tuple[Bytes, int]:
    """As `pack`, from an array's text. It is cut at commas, and each slice is given the brackets that it lacks."""
    capacity = min(count, len(text)) * element.dtype.itemsize
    body, depth, total, at = allocate(capacity), 0, 0, 0
    while at < len(text):
        piece = bytes(text[at : at + SLICE])
        if at + SLICE < len(text):
            piece = piece.rpartition(b",")[0]
        opened, depth = depth, depth + piece.count(b"[") - piece.count(b"]")
        at += len(piece) + 1
        if not piece or depth > _MAX_DEPTH or (depth > 0) != (at < len(text)):
            raise InvalidArgument("has data that is not a valid JSON array")
        try:
            values = parse(b"[" * opened + piece + b"]" * depth)
        except InvalidArgument:
            raise InvalidArgument(f"has data that is not valid JSON before its byte {at}") from None
        packed, added = pack(values, element)
        total += added
        if total <= count:
            body.append(packed)
        await asyncio.sleep(0)
    return body.view(), total


def unpack(data: Bytes, element: ElementType) -> bytes:
    """The values of a small tensor, with commas between them and no brackets."""
    if element is ElementType.STRING:
        return b"".join(_unpack_strings(memoryview(data)))
    array = np.frombuffer(data, element.dtype)
    if element is ElementType.BFLOAT16:
        array = array.astype(np.float32)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if ord("n") in text:  # null
        # JSON has no NaN or Infinity, but Triton writes them and its clients read them
        text = json.dumps(array.tolist(), separators=(",", ":")).encode()
    return text[1:-1]


def unpack_slices(data: Bytes, element: ElementType) -> Iterator[bytes]:
    """The pieces of what `unpack` would return."""
    view = memoryview(data)
    if element is ElementType.STRING:
        yield from _unpack_strings(view)
        return
    step = SLICE // 8 * element.dtype.itemsize
    for start in range(0, len(view), step):
        yield (b"," if start else b"") + unpack(view[start : start + step], element)


def _unpack_strings(view: memoryview) -> Iterator[bytes]:
    at = 0
    while at < len(view):
        first, strings = at, []
        try:
            while at < len(view) and at - first < SLICE // 4:
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(view, at)[0]
                strings.append(str(view[start:at], "utf-8"))
        except UnicodeDecodeError:
            raise InvalidArgument("an output holds bytes that are not UTF-8; ask for it with binary_data") from None
        yield (b"," if first else b"") + orjson.dumps(strings)[1:-1]


def _flatten(values: list[Any], flat: list[Any], depth: int) -> list[Any]:
    if not depth:
        raise InvalidArgument(f"has arrays that are nested more than {_MAX_DEPTH} deep")
    for each in values:
        if type(each) is not list:
            flat.append(each)
        elif list in map(type, each):
            _flatten(each, flat, depth - 1)
        else:
            flat += each
    return flat


async def _end_of_numbers(text: memoryview, at: int) -> int:
    """Where the next string or the end of an object is."""
    size = 256
    while piece := bytes(text[at : at + size]):
        if found := [place for place in map(piece.find, b'"}') if place >= 0]:
            return at + min(found)
        at, size = at + len(piece), min(size * 16, 16 * SLICE)
        await asyncio.sleep(0)
    return at


async def _count_values(head: bytes) -> int:
    """An upper bound, since it also counts the marks in strings."""
    count = 0
    for start in range(0, len(head), 4 * SLICE):
        count += sum(head.count(mark, start, start + 4 * SLICE) for mark in b",[{")
        await asyncio.sleep(0)
    return count


def _head_too_large() -> TooLarge:
    return TooLarge(
        f"beside its tensors' numbers, JSON may have {_MAX_HEAD} bytes and {_MAX_HEAD_VALUES} values; "
        "send large tensors of strings as binary data"
    )
