"""POST /v2/models/NAME/infer, with tensors in the JSON, after it as binary data, or in shared memory."""

import asyncio
import functools
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import orjson

from nnservice.edges.open_inference.protocol import pb
from nnservice.edges.open_inference.rest import messages, values
from nnservice.edges.open_inference.rest.messages import Formats, Input, Template
from nnservice.edges.transport.connection import Callback, Headers
from nnservice.edges.transport.request import JSON, HttpRequest
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Bytes

JSON_LENGTH = b"inference-header-content-length"

_BINARY = (b"content-type", b"application/octet-stream")
_VARYING = re.compile(rb'"id"|"data"|\\|\0')  # an escape, or UTF-16, could spell either key
_MAX_REMEMBERED = 4096
_MAX_TEXT_PER_BYTE = 16  # a float16 may be written with all the digits of a float64
_read_request = functools.lru_cache(1024)(messages.read_request)
_write_response = functools.lru_cache(1024)(messages.write_response)


class InferCall:
    """Stands for a gRPC call before the edge's ModelInfer."""

    deadline = None
    _formats: Formats

    def __init__(self, request: HttpRequest, model_infer: Callable[[Any, Any], None], model: str, version: str) -> None:
        self.caller, self.headers = request.caller, request.headers
        self._request, self._model_infer, self._model, self._version = request, model_infer, model, version
        self._id, self._opening = "", b"{"

    @property
    def on_cancel(self) -> Callback | None:
        return self._request.on_cancel

    @on_cancel.setter
    def on_cancel(self, callback: Callback | None) -> None:
        self._request.on_cancel = callback

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._request.spawn(work)

    def fail(self, error: BaseException) -> None:
        self._request.fail(error)

    def start(self, text: Bytes, binary: Bytes) -> None:
        """`text` is the JSON, and `binary` what follows it."""
        if len(text) > values.SLICE:
            self.spawn(self._start_large(memoryview(text), binary))
            return
        if _VARYING.search(text):
            outline, arrays = self._take_varying(values.parse(text))
        else:
            outline, arrays = bytes(text), {}
        head, inputs = self._read(outline)
        data = _binary_parts(inputs, binary, arrays)
        for index, each in enumerate(inputs):
            if each.binary_size is None:
                try:
                    data[index] = _counted(each, *values.pack(arrays[each.position], each.element))
                except InvalidArgument as error:
                    raise InvalidArgument(f"input {each.name!r} {error}") from None
        self._model_infer(self, (head, data))

    def finish(self, pieces: Sequence[Bytes], sent: Callback) -> None:
        """The pieces of a ModelInferResponse: its head, and then each output's field head and bytes."""
        request, head, outputs = self._request, bytes(pieces[0]), pieces[2::2]
        if request.done:
            sent()
            return
        try:
            write = _write_response if len(head) <= _MAX_REMEMBERED else messages.write_response
            template = write(head, tuple(map(len, outputs)), self._formats)
            parts, size = [self._opening], 0
            for position, element, before in template.textual:
                if (size := size + len(outputs[position])) > values.SLICE // 2:
                    request.on_cancel = sent
                    self.spawn(self._finish_large(template, outputs, sent))
                    return
                parts += (before, values.unpack(outputs[position], element))
        except InvalidArgument as error:
            sent()
            request.fail(error)
            return
        parts.append(template.end)
        self._respond(b"".join(parts), template, outputs, sent)

    async def _start_large(self, text: memoryview, binary: Bytes) -> None:
        document, texts = await values.parse_outline(text)
        outline, arrays = self._take_varying(document)
        head, inputs = self._read(outline)
        data = _binary_parts(inputs, binary, arrays)
        for index, each in enumerate(inputs):
            if each.binary_size is None:
                array, bodies = arrays[each.position], self._request.connection.front.bodies
                try:
                    if type(array) is str and array in texts:
                        packed = await values.pack_text(texts.pop(array), each.element, each.values, bodies)
                    else:
                        packed = values.pack(array, each.element)
                    data[index] = _counted(each, *packed)
                except InvalidArgument as error:
                    raise InvalidArgument(f"input {each.name!r} {error}") from None
                await asyncio.sleep(0)
        self._model_infer(self, (head, data))

    async def _finish_large(self, template: Template, outputs: Sequence[Bytes], sent: Callback) -> None:
        request, opening = self._request, self._opening
        most = sum(len(before) + _MAX_TEXT_PER_BYTE * len(outputs[at]) for at, _, before in template.textual)
        try:
            text = request.connection.front.bodies.allocate(len(opening) + most + len(template.end))
            text.append(opening)
            for position, element, before in template.textual:
                text.append(before)
                for piece in values.unpack_slices(outputs[position], element):
                    text.append(piece)
                    await asyncio.sleep(0)
            text.append(template.end)
        except Exception as error:
            request.interrupt(error)  # whose on_cancel is `sent`
        else:
            self._respond(text.view(), template, outputs, sent)

    def _respond(self, text: Bytes, template: Template, outputs: Sequence[Bytes], sent: Callback) -> None:
        headers: Headers = JSON
        pieces = [text]
        if template.binary:
            headers = (_BINARY, (JSON_LENGTH, b"%d" % len(text)))
            pieces += [outputs[position] for position in template.binary]
        self._request.respond(200, headers, pieces, sent)

    def _take_varying(self, document: Any) -> tuple[bytes, dict[int, Any]]:
        """The request's JSON without its id and values, which is the same from call to call; and the values."""
        if "id" in messages.as_object(document, "the request"):
            self._id = messages.member(document, "id", str, "the request", "")
            del document["id"]
        arrays, inputs = {}, document.get("inputs")
        for position, each in enumerate(inputs if type(inputs) is list else ()):
            if type(each) is dict and (array := each.pop("data", None)) is not None:
                arrays[position] = array
        try:
            if self._id:
                self._opening = b'{"id":%b,' % orjson.dumps(self._id)
            return orjson.dumps(document), arrays
        except orjson.JSONEncodeError as error:
            raise InvalidArgument(f"the request's JSON cannot be used: {error}") from None

    def _read(self, outline: bytes) -> tuple[bytes, list[Input]]:
        read = _read_request if len(outline) <= _MAX_REMEMBERED else messages.read_request
        head, inputs, self._formats = read(self._model, self._version, outline)
        if self._id:
            head += pb.ModelInferRequest(id=self._id).SerializeToString()
        return head, inputs


def split_body(request: HttpRequest) -> tuple[Bytes, Bytes]:
    """The JSON, and the binary data after it."""
    body, length = request.body, request.headers.get(JSON_LENGTH)
    if length is None:
        return body, b""
    if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
        raise InvalidArgument(
            f"Inference-Header-Content-Length must be a number from 0 to the body's {len(body)} bytes"
        )
    return body[: int(length)], body[int(length) :]


def _binary_parts(inputs: list[Input], binary: Bytes, arrays: dict[int, Any]) -> list[Bytes]:
    """A part for each input, which is empty if its values are in the JSON."""
    parts, at, in_json = list[Bytes](), 0, 0
    for each in inputs:
        if (each.binary_size is None) != (each.position in arrays):
            raise InvalidArgument(f"input {each.name!r} needs exactly one of 'data', binary data and shared memory")
        in_json += each.binary_size is None
        parts.append(binary[at : (at := at + (each.binary_size or 0))])
    if in_json != len(arrays):
        raise InvalidArgument("an input has 'data' beside shared memory")
    if at != len(binary):
        raise InvalidArgument(f"the inputs' binary_data_size add up to {at}, but {len(binary)} bytes follow the JSON")
    return parts


def _counted(tensor: Input, packed: Bytes, count: int) -> Bytes:
    if count != tensor.values:
        raise InvalidArgument(f"has {count} values, but its shape {tensor.shape} takes {tensor.values}")
    return packed
