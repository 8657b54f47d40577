"""One plain HTTP request, whichever version of the protocol carries it."""

from collections.abc import Sequence
from time import monotonic

import orjson

from nnservice import errors
from nnservice.channel.wire import pack_error
from nnservice.daemon.caller import Caller, Rights
from nnservice.edges.transport.bodies import ENCODINGS, MIN_MAPPED, Body
from nnservice.edges.transport.connection import Callback, Connection, Exchange, Headers, run_callback
from nnservice.edges.transport.http2 import Http2Connection
from nnservice.edges.transport.link import Bytes
from nnservice.edges.transport.metrics import MethodCounts
from nnservice.edges.transport.status import status_of

JSON = ((b"content-type", b"application/json"),)
NOBODY = Caller("", Rights.RUN)
"""The caller of a request that is being refused. It never reaches a handler."""


def admit(connection: Connection, headers: dict[bytes, bytes]) -> Caller:
    """Decide from its headers whether a request's body is worth reading."""
    if connection.front.guard and b"origin" in headers:  # or any web page could drive a daemon on loopback
        raise errors.PermissionDenied("requests from web pages, which carry an Origin header, are refused")
    caller = connection.identify(headers)
    if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity" and encoding not in ENCODINGS:
        raise errors.InvalidArgument(f"the Content-Encoding {encoding.decode('latin-1')!r} is neither gzip nor deflate")
    connection.front.bodies.check(declared_length(headers) or 0)
    return caller


def error_reply(error: BaseException, counts: MethodCounts | None = None) -> tuple[int, Headers, bytes]:
    code, status = status_of(error, counts.name if counts else "an HTTP request")
    if counts:
        counts.failures[code] += 1
    headers = [*JSON, (b"www-authenticate", b"Bearer")] if status == 401 else JSON
    return status, headers, orjson.dumps({"error": pack_error(error).message})


def declared_length(headers: dict[bytes, bytes]) -> int | None:
    """The parsers have checked that it is a number of at most 64 bits."""
    digits = headers.get(b"content-length", b"").lstrip(b"0")
    return int(digits) if digits else None


class HttpRequest(Exchange):
    """The handler is called with it once the whole body has arrived, and ends it now or later."""

    body: Bytes = b""
    counts: MethodCounts | None = None
    """The handler sets this to have the request counted."""
    request_ended = False
    _start = b""
    """Of a body that is arriving, until it is large enough for `parts`."""
    parts: Body | None = None

    def __init__(
        self, connection: Connection, method: bytes, target: bytes, headers: dict[bytes, bytes], caller: Caller
    ) -> None:
        self.connection, self.headers, self.caller, self.started = connection, headers, caller, connection.now
        self.method = method
        self.target = target
        """The path and query, still percent-encoded."""
        self.done = False
        self.on_cancel = None

    def respond(self, status: int, headers: Headers, pieces: Sequence[Bytes], sent: Callback | None = None) -> None:
        """Content-Length is added. The pieces are flat bytes, and stay valid until the one call of `sent`."""
        if self.done:
            if sent:
                run_callback(sent)
            return
        self.done, self.on_cancel, self.parts, self.body = True, None, None, b""
        if self._start:
            self._take_start()
        if self.counts:
            self.counts.succeeded(monotonic() - self.started)
        self._send(status, headers, pieces, sent)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            status, headers, body = error_reply(error, self.counts)
            self.counts = None
            self.respond(status, headers, [body])

    def receive(self, data: Bytes, end: bool) -> None:
        try:
            if not end or self._start or self.parts:
                self._append(data)
                if not end:
                    return
                data, self.parts = self.parts.view() if self.parts else self._take_start(), None
            self.body, self.request_ended = data, True
            if b"content-encoding" in self.headers and self.body:
                self.spawn(self._serve_inflated())
            else:
                self.connection.front.http_handler(self)
        except Exception as error:
            self.fail(error)

    def allocate(self, capacity: int) -> Body:
        """Memory that is charged to this request's user as it is filled."""
        return self.connection.front.bodies.allocate(capacity, self.caller.user)

    def incomplete_bytes(self) -> int | None:
        return None if self.request_ended else self.parts.size if self.parts else len(self._start)

    def _append(self, data: Bytes) -> None:
        bodies = self.connection.front.bodies
        self.connection.body_bytes += len(data)
        if self.parts is None:
            if len(self._start) + len(data) < MIN_MAPPED:
                bodies.quota.take(len(data), self.caller.user)
                self._start += data
                return
            self.parts = self.allocate(declared_length(self.headers) or bodies.limit)
            self.parts.append(self._take_start())
        if len(data) > self.parts.missing:
            bodies.check(self.parts.size + len(data))
        self.parts.append(data)

    def _take_start(self) -> bytes:
        start, self._start = self._start, b""
        self.connection.front.bodies.quota.give_back(len(start), self.caller.user)
        return start

    async def _serve_inflated(self) -> None:
        front = self.connection.front
        if (encoding := self.headers[b"content-encoding"].lower()) in ENCODINGS:
            self.body = await front.bodies.inflate(self.body, encoding, self.caller.user)
        front.http_handler(self)

    def _send(self, status: int, headers: Headers, pieces: Sequence[Bytes], sent: Callback | None) -> None:
        raise NotImplementedError


class Http2Request(HttpRequest):
    connection: Http2Connection

    def __init__(self, connection: Http2Connection, stream: int, headers: dict[bytes, bytes], caller: Caller) -> None:
        super().__init__(connection, headers[b":method"], headers.get(b":path", b""), headers, caller)
        self._stream = stream
        connection.streams[stream] = self

    def _send(self, status: int, headers: Headers, pieces: Sequence[Bytes], sent: Callback | None) -> None:
        connection, size = self.connection, sum(map(len, pieces))
        connection.send_headers(
            self._stream, [(b":status", b"%d" % status), *headers, (b"content-length", b"%d" % size)]
        )
        connection.send_body(self._stream, () if self.method == b"HEAD" else pieces, sent)
        connection.end(self._stream, None, started=True, request_ended=self.request_ended)
