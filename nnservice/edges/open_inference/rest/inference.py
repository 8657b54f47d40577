"""POST /v2/models/NAME/infer, with tensors in the JSON, after it as binary data, or in shared memory."""

import asyncio
from typing import Any

import orjson

from nnservice.daemon.request import Description, InferenceRequest, SequenceStep
from nnservice.daemon.service import InferenceService
from nnservice.edges.open_inference.description import describe
from nnservice.edges.open_inference.rest import messages, values
from nnservice.edges.open_inference.rest.messages import Head, Input, Template
from nnservice.edges.transport.request import JSON, HttpRequest
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Bytes

JSON_LENGTH = b"inference-header-content-length"

_BINARY = (b"content-type", b"application/octet-stream")
_MAX_TEXT_PER_BYTE = 16  # a float16 may be written with all the digits of a float64
_NO_ARRAYS: dict[int, Any] = {}


class RestRequest(InferenceRequest):
    _opening = b"{"
    parsed: Head

    def __init__(self, http: HttpRequest, path: dict[str, str], service: InferenceService) -> None:
        """`path` has the model's name and version."""
        self._http, self._path, self._service, self.caller = http, path, service, http.caller

    def start(self, text: Bytes, binary: Bytes) -> None:
        """`text` is the JSON, and `binary` what follows it."""
        if len(text) > values.SLICE:
            self._http.spawn(self._start_large(memoryview(text), binary))
            return
        text, arrays = bytes(text), _NO_ARRAYS
        # An escape, or the zeros of UTF-16, could spell either key.
        if text.find(b'"data"') >= 0 or text.find(b'"id"') >= 0 or ord("\\") in text or 0 in text:
            text, arrays = self._take_varying(values.parse(text))
        data = self._read(text, binary, arrays)
        for each in self.parsed.in_json:
            try:
                data[each.slot] = _counted(each, *values.pack(arrays[each.position], each.element))
            except InvalidArgument as error:
                raise InvalidArgument(f"input {each.name!r} {error}") from None
        self._submit(data)

    def describe(self) -> Description:
        description = describe(self.parsed.message, [len(raw) for raw in self.data])  # type: ignore[arg-type]
        return description._replace(model=self._path["name"], version=self._path["version"])

    def header(self, name: bytes) -> bytes | None:
        return self._http.headers.get(name)

    def fail(self, error: Exception) -> None:
        self._http.fail(error)

    def respond(self) -> None:
        template: Template = self.layout.response or self._make_template()
        if template.json_bytes > values.SLICE // 2 and not self._http.done:
            self._http.on_cancel = self.release
            self._http.spawn(self._respond_large(template))
            return
        text = self._opening
        if not self._http.done:
            for before, data, element in template.in_json:
                text += before + values.unpack(data, element)
        self._send(text + template.end, template)

    async def _start_large(self, text: memoryview, binary: Bytes) -> None:
        document, texts = await values.parse_head(text)
        head, arrays = self._take_varying(document)
        data = self._read(head, binary, arrays)
        for each in self.parsed.in_json:
            array = arrays[each.position]
            try:
                if type(array) is str and array in texts:
                    packed = await values.pack_text(texts.pop(array), each.element, each.values, self._http.allocate)
                else:
                    packed = values.pack(array, each.element)
                data[each.slot] = _counted(each, *packed)
            except InvalidArgument as error:
                raise InvalidArgument(f"input {each.name!r} {error}") from None
            await asyncio.sleep(0)
        self._submit(data)

    def _take_varying(self, document: Any) -> tuple[bytes, dict[int, Any]]:
        """The request's JSON without its id and values, which is the same from call to call; and the values."""
        if "id" in messages.as_object(document, "the request"):
            self.id = messages.member(document, "id", str, "the request", "")
            del document["id"]
        arrays, inputs = {}, document.get("inputs")
        for position, each in enumerate(inputs if type(inputs) is list else ()):
            if type(each) is dict and (array := each.pop("data", None)) is not None:
                arrays[position] = array
        try:
            if self.id:
                self._opening = b'{"id":%b,' % orjson.dumps(self.id)
            return orjson.dumps(document), arrays
        except orjson.JSONEncodeError as error:
            raise InvalidArgument(f"the request's JSON cannot be used: {error}") from None

    def _read(self, text: bytes, binary: Bytes, arrays: dict[int, Any]) -> list[Bytes]:
        """The bytes of each input outside shared memory, which are empty for those in the JSON."""
        plan = self._service.plans.get((self.caller, (self._http.target, text)))
        self.parsed = head = plan.parsed if plan else messages.read_head(text)
        if arrays.keys() != head.json_positions:
            name = head.message.inputs[min(arrays.keys() ^ head.json_positions)].name
            raise InvalidArgument(f"input {name!r} needs exactly one of 'data', binary data and shared memory")
        if head.binary_size != len(binary):
            raise InvalidArgument(
                f"the inputs' binary_data_size add up to {head.binary_size}, but {len(binary)} bytes follow the JSON"
            )
        return [binary] if len(head.parts) == 1 else [binary[part] for part in head.parts]

    def _submit(self, data: list[Bytes]) -> None:
        head = self.parsed.key
        if sequence := self.parsed.sequence:
            self.step_of = SequenceStep(self._path["name"], self._path["version"], *sequence)
        # The JSON gives every input's length, unless it holds strings.
        self.key = (self._http.target, head, *map(len, data)) if self.parsed.has_strings else (self._http.target, head)
        self.key_size, self.data = len(head) + len(self._http.target), data
        self._http.on_cancel = self.cancel
        self._service.infer(self)

    def _make_template(self) -> Template:
        served: Any = self.plan.target
        template = messages.write_response(served.name, served.version, self.outputs(), self.parsed)
        if not self.plan.classifies:
            self.layout.response = template
        return template

    async def _respond_large(self, template: Template) -> None:
        most = sum(len(before) for before, _, _ in template.in_json) + template.json_bytes * _MAX_TEXT_PER_BYTE
        try:
            text = self._http.allocate(len(self._opening) + most + len(template.end))
            text.append(self._opening)
            for before, data, element in template.in_json:
                text.append(before)
                for piece in values.unpack_slices(data, element):
                    text.append(piece)
                    await asyncio.sleep(0)
            text.append(template.end)
        except Exception as error:
            self._http.interrupt(error)  # whose on_cancel releases the outputs
        else:
            self._send(text.view(), template)

    def _send(self, text: Bytes, template: Template) -> None:
        if template.binary:
            headers = (_BINARY, (JSON_LENGTH, b"%d" % len(text)))
            self._http.respond(200, headers, [text, *template.binary], self.release)
        else:
            self._http.respond(200, JSON, [text], self.release)


def split_body(request: HttpRequest, length: bytes) -> tuple[Bytes, Bytes]:
    """The JSON, and the binary data after it."""
    body = request.body
    if not (length.isdigit() and len(length) < 20 and (end := int(length)) <= len(body)):
        raise InvalidArgument(
            f"Inference-Header-Content-Length must be a number no greater than the body's {len(body)}"
        )
    return body[:end], body[end:]


def _counted(tensor: Input, packed: Bytes, count: int) -> Bytes:
    if count != tensor.values:
        raise InvalidArgument(f"has {count} values, but its shape {tensor.shape} takes {tensor.values}")
    return packed
