"""An HTTP/1.1 connection. httptools parses; requests are answered in the order in which they came."""

import functools
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus
from time import monotonic
from typing import NamedTuple

import httptools

from nnservice import errors
from nnservice.daemon.caller import Caller
from nnservice.edges.transport.connection import (
    MAX_HEADERS,
    SMALL,
    Callback,
    Connection,
    Front,
    Headers,
    Outflow,
    run_callback,
)
from nnservice.edges.transport.link import LARGE_READ, SLICE, SMALL_READ, Bytes, Link
from nnservice.edges.transport.request import NOBODY, HttpRequest, admit, declared_length
from nnservice.edges.transport.status import TooLarge

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_STATUS_LINES[499] = b"HTTP/1.1 499 Client Closed Request\r\n"
_MAX_PIPELINED = 16
_MAX_KNOWN_HEAD, _MAX_KNOWN_HEADS = 2048, 16
_SLICES_PER_TURN = 4


class Http1Request(HttpRequest):
    connection: "Http1Connection"
    keep_alive = False
    reply: bytes | Outflow | None = None

    def _send(self, status: int, headers: Headers, pieces: Sequence[Bytes], sent: Callback | None) -> None:
        connection, size = self.connection, sum(map(len, pieces))
        if not self.request_ended or (connection.draining and self is connection.requests[-1]):
            self.keep_alive = False
        head = _head(status, tuple(headers), size, self.keep_alive)
        pieces = [head] if self.method == b"HEAD" else [head, *pieces]
        if size > SMALL and not connection.link.closing:
            self.reply = Outflow(pieces, sent)
        else:
            self.reply = b"".join(pieces)
            if sent:
                run_callback(sent)
        if not connection.flush_due:
            connection.front.flush_soon(connection)


class _KnownHead(NamedTuple):
    """What the parser made of a request's head."""

    method: bytes
    target: bytes
    headers: dict[bytes, bytes]
    caller: Caller
    length: int


class Http1Connection(Connection):
    def __init__(self, front: Front, link: Link) -> None:
        super().__init__(front, link.peer)
        self.link = link
        self.requests = deque[Http1Request]()
        """Those whose replies have not been sent."""
        self.draining = False
        self._parser = httptools.HttpRequestParser(self)
        self._receiving: Http1Request | None = None
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._last_part = b""
        self._unparsed = 0
        """Bytes read since the parser last gave us a whole head or some body."""
        self._head_overdue = self._ignoring = self._paused = self._in_large_body = False
        self._between_requests = True
        self._known_heads: dict[bytes, _KnownHead] = {}

    def data_received(self, data: memoryview) -> None:
        if self._ignoring:
            self.link.destination = None
            return
        self.now = monotonic()
        if self.refresh_credentials():
            self._known_heads.clear()
        head = b""
        if self._between_requests and len(data) <= SMALL_READ:
            whole = data.tobytes()
            head = whole[: (end := whole.find(b"\r\n\r\n", 0, _MAX_KNOWN_HEAD) + 4)]
            if (known := self._known_heads.get(head)) and end + known.length == len(whole) and not self.requests:
                request = Http1Request(self, *known[:4])
                request.keep_alive = True
                self.requests.append(request)
                request.receive(whole[end:], True)
                return
        earlier = len(self.requests)
        self._parse(self._take_large_body(data) if self._in_large_body else data)
        if head and len(self.requests) == earlier + 1:
            self._remember(head, self.requests[-1], len(data))
        self._prepare_next_read(len(data))

    def on_message_begin(self) -> None:
        self._between_requests = False

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._receiving is None:  # trailers are ignored
            self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        if self._ignoring or self._receiving:
            return
        target, headers, self._target, self._headers = self._target, self._headers, b"", {}
        self._unparsed, self._head_overdue = 0, False
        request = self._receiving = Http1Request(self, self._parser.get_method(), target, headers, NOBODY)
        request.keep_alive = self._parser.should_keep_alive()
        self.requests.append(request)
        try:
            request.caller = admit(self, headers)
        except errors.Error as error:
            self._refuse(error)
            return
        if b"expect" in headers and len(self.requests) == 1:
            self.link.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._unparsed = 0
        if (request := self._receiving) is None or request.done:
            return
        if self._last_part:
            request.receive(self._last_part, False)
        self._last_part = b"" if request.done else part

    def on_message_complete(self) -> None:
        if (request := self._receiving) is None or self._parser.should_upgrade():
            return
        part, self._last_part, self._receiving, self._between_requests = self._last_part, b"", None, True
        self._ignoring = self._ignoring or request.done or not request.keep_alive
        if not request.done:
            request.receive(part, True)

    def flush(self) -> None:
        requests, link, slices = self.requests, self.link, _SLICES_PER_TURN
        self.flush_due = True
        while requests and (reply := requests[0].reply) is not None and not link.closing:
            if isinstance(reply, bytes):
                link.write(reply)
            else:
                while reply.left and slices and not link.backlog:
                    link.write(reply.take(SLICE))
                    slices -= 1
                if reply.left:
                    break
                reply.release()
            if not requests.popleft().keep_alive or (self.draining and not requests):
                link.close()
        self.flush_due = False
        if not slices and not link.backlog:
            self.front.flush_soon(self)
        if self._paused and len(requests) <= _MAX_PIPELINED:
            self._paused = False
            link.pause_reading(False)
        if link.backlog or self._charged:
            self.charge_unsent(0)

    def drain(self) -> None:
        """A request may be on its way, so an idle connection gets a moment in which to be told with a reply."""
        self.draining = True
        self.front.loop.call_later(1.0, lambda: None if self.requests else self.link.close())

    def check(self) -> None:
        if self._receiving and not self._paused:
            self.refuse_trickles([self._receiving])
        elif self._unparsed and self._head_overdue and not self._paused:
            self.link.abort()
        self._head_overdue = bool(self._unparsed and not self._receiving and (self._target or self._headers))

    def connection_lost(self) -> None:
        super().connection_lost()
        self._ignoring, self._receiving, self._last_part = True, None, b""
        for request in list(self.requests):
            request.interrupt(errors.Cancelled("the client closed its connection"))
            if isinstance(request.reply, Outflow):
                request.reply.release()
        self.requests.clear()

    def _remember(self, head: bytes, request: Http1Request, size: int) -> None:
        """Clients repeat the same head. When it comes again, with its body in the same read, it needs no parsing."""
        length = declared_length(request.headers) or 0
        plain = request.keep_alive and request.headers.keys().isdisjoint((b"transfer-encoding", b"upgrade", b"expect"))
        if (
            plain
            and self._between_requests
            and not self._ignoring
            and head.endswith(b"\r\n\r\n")
            and len(head) + length == size
        ):
            if len(self._known_heads) >= _MAX_KNOWN_HEADS:
                self._known_heads.clear()
            self._known_heads[head] = _KnownHead(
                request.method, request.target, request.headers, request.caller, length
            )

    def _prepare_next_read(self, size: int) -> None:
        request, link = self._receiving, self.link
        if request and self._last_part:
            self.on_body(b"")  # so that it is charged to the quota while we wait for the rest
        link.read_size, link.destination = LARGE_READ if request and size >= SMALL_READ else SMALL_READ, None
        if request and request.parts and b"content-length" in request.headers:
            # The parser would copy the rest twice. We count it ourselves, and a new parser takes the next request.
            if not self._in_large_body:
                self._in_large_body, self._parser = True, httptools.HttpRequestParser(self)
            link.read_size, link.destination = LARGE_READ, request.parts.room()
        if len(self.requests) > _MAX_PIPELINED:
            self._paused = True
            link.pause_reading(True)

    def _take_large_body(self, data: memoryview) -> memoryview:
        """Returns what follows the body."""
        request = self._receiving
        assert request
        if not request.parts:  # it has been refused, and the connection closes after the reply
            return data[:0]
        missing = request.parts.missing
        if len(data) >= missing:
            self._in_large_body, self._receiving, self._between_requests = False, None, True
            self._ignoring = not request.keep_alive
        request.receive(data[:missing], len(data) >= missing)
        return data[missing:]

    def _parse(self, data: memoryview) -> None:
        self._unparsed += len(data)
        try:
            self._feed(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError as error:
            self._refuse(errors.InvalidArgument(f"the request is not valid HTTP/1.1: {error}"))
        if self._unparsed > MAX_HEADERS + (LARGE_READ if self._receiving else 0):
            self._refuse(TooLarge(f"the request's headers are longer than {MAX_HEADERS} bytes"))

    def _feed(self, data: memoryview) -> None:
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            if (request := self._receiving) is None:
                return
            # We decline the upgrade (`curl --http2` and Java ask for h2c), but the parser has skipped the body.
            # A new parser is given a head that says only how the body is framed.
            framing = [name for name in (b"content-length", b"transfer-encoding") if name in request.headers]
            lines = b"".join(b"%b: %b\r\n" % (name, request.headers[name]) for name in framing)
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n" % lines)
            self._target = b""

    def _refuse(self, error: errors.Error) -> None:
        """Answer the request that is arriving, and read no more: where the next one begins is unknown."""
        if self._ignoring:
            return
        if self._receiving is None:
            self._receiving = Http1Request(self, b"", b"", {}, NOBODY)
            self.requests.append(self._receiving)
        self._receiving.fail(error)
        self._ignoring, self._receiving = True, None


@functools.lru_cache(256)
def _head(status: int, headers: Headers, size: int, keep_alive: bool) -> bytes:
    lines = [*headers, (b"content-length", b"%d" % size), (b"connection", b"keep-alive" if keep_alive else b"close")]
    return _STATUS_LINES[status] + b"".join(b"%b: %b\r\n" % line for line in lines) + b"\r\n"
