"""One gRPC call on an HTTP/2 stream, as `doc/PROTOCOL-HTTP2.md` of grpc/grpc describes it."""

import asyncio
import base64
import inspect
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any
from urllib.parse import quote

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from nnservice import errors
from nnservice.channel.wire import ERROR_KEY, pack_error
from nnservice.daemon.caller import Caller
from nnservice.edges.transport.bodies import ENCODINGS
from nnservice.edges.transport.connection import SMALL, Callback, Exchange, Headers, run_callback
from nnservice.edges.transport.framing import PREFIX, MessageReader, parse_timeout
from nnservice.edges.transport.http2 import Http2Connection, Opener
from nnservice.edges.transport.link import Bytes
from nnservice.edges.transport.metrics import MethodCounts
from nnservice.edges.transport.status import BrokenFraming, Unauthenticated, status_of

_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK = ((b"grpc-status", b"0"),)
_ACCEPTED = (b"grpc-accept-encoding", b",".join([b"identity", *ENCODINGS]))
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_MAX_UNREAD = 1 << 20
_READS_PER_TURN = 64
_pack_prefix, _unpack_prefix = PREFIX.pack, PREFIX.unpack_from


class Method:
    def __init__(self, descriptor: MethodDescriptor, serve: Callable[..., Any], counts: MethodCounts) -> None:
        self.serve, self.counts = serve, counts
        self.request_type = descriptor.input_type.name
        self.one_request = not descriptor.client_streaming
        self.in_task = inspect.iscoroutinefunction(serve)
        if not self.in_task and descriptor.client_streaming:
            raise TypeError(f"{descriptor.full_name} takes a stream, so its method must be `async def`")


def interpret(connection: Http2Connection, headers: dict[bytes, bytes]) -> Opener:
    """Everything that depends only on a call's headers. It raises if the call must be refused."""
    caller = connection.identify(headers)
    if (method := connection.front.methods.get(headers[b":path"])) is None:
        raise errors.Unsupported(f"there is no method {headers[b':path'].decode('latin-1')!r}")
    timeout = parse_timeout(headers[b"grpc-timeout"]) if b"grpc-timeout" in headers else None
    return lambda stream: Call(connection, stream, headers, caller, method, timeout)


def refuse(connection: Http2Connection, stream: int, error: errors.Error) -> None:
    connection.end(stream, [*_HEADERS, *_status(error, "")[1]], started=False, request_ended=False)


class Call(Exchange):
    """Pieces of replies are bytes or flat views of bytes. Values of `-bin` trailers are given raw."""

    connection: Http2Connection
    _trailers: list[tuple[bytes, bytes]] | None = None
    _reader: MessageReader | None = None
    _message: Bytes | None = None
    _waiter: asyncio.Future[None] | None = None
    _replying = _paused = False
    _reads = 0

    def __init__(
        self,
        connection: Http2Connection,
        stream: int,
        headers: dict[bytes, bytes],
        caller: Caller,
        method: Method,
        timeout: float | None,
    ) -> None:
        self.connection, self.headers, self.caller, self.started = connection, headers, caller, connection.now
        self._stream, self._method = stream, method
        self.done = self._request_ended = False
        self.on_cancel = self.deadline = None
        connection.streams[stream] = self
        if timeout is not None:
            self.deadline = self.started + timeout
            connection.front.deadlines.add(self, self.deadline)
        if method.in_task:
            self._guard_version = connection.guard_version
            self.spawn(self._run())

    @property
    def trailers(self) -> list[tuple[bytes, bytes]]:
        """Sent with the status."""
        if self._trailers is None:
            self._trailers = []
        return self._trailers

    @trailers.setter
    def trailers(self, trailers: Headers) -> None:
        self._trailers = list(trailers)

    def finish(self, pieces: Sequence[Bytes], sent: Callback | None = None) -> None:
        """Send one message and end with OK. `sent` is called exactly once, when the pieces are no longer needed."""
        plain = self._request_ended and not (self.done or self._replying or self._trailers)
        if plain and sum(map(len, pieces)) <= SMALL:
            message = b"".join(pieces)
            self._close()
            self._method.counts.succeeded(monotonic() - self.started)
            self.connection.reply(self._stream, _HEADERS, _pack_prefix(0, len(message)) + message, _OK)
            if sent:
                sent()
        else:
            self.send(pieces, sent)
            self.end()

    def send(self, pieces: Sequence[Bytes], sent: Callback | None = None) -> None:
        """Queue one message of a stream of replies. `sent` is called as by `finish`, and late if the client is slow."""
        size = sum(memoryview(piece).nbytes for piece in pieces)
        if size >= 1 << 32:
            self.interrupt(errors.ResourceExhausted(f"a reply of {size} bytes is more than gRPC can carry"))
        if self.done:
            if sent:
                run_callback(sent)
            return
        self.send_headers()
        self.connection.send_body(self._stream, [_pack_prefix(0, size), *pieces], sent)

    def send_headers(self, metadata: Headers = ()) -> None:
        """Begin the reply now. The first message does so by itself."""
        if not (self._replying or self.done):
            self._replying = True
            self.connection.send_headers(self._stream, [*_HEADERS, *_encoded(metadata)])

    async def write(self, pieces: Sequence[Bytes]) -> None:
        """Send one message, waiting for flow control. The pieces are free when it returns or raises."""
        copied = asyncio.Event()
        self.send(pieces, copied.set)
        try:
            await copied.wait()
        finally:
            if not copied.is_set():
                self.connection.abandon_reply(self._stream)

    def end(self) -> None:
        """End with OK, after the messages that are queued."""
        if not self.done:
            self._method.counts.succeeded(monotonic() - self.started)
            self._end(_OK)

    def fail(self, error: BaseException) -> None:
        if self.done:
            return
        if isinstance(error, DecodeError):
            error = errors.InvalidArgument(f"the request is not a valid {self._method.request_type}")
        code, status = _status(error, self._method.counts.name)
        self._method.counts.failures[code] += 1
        self._end(status)

    def interrupt(self, error: BaseException) -> None:
        super().interrupt(error)
        self.connection.abandon_reply(self._stream)

    async def read(self) -> Bytes | None:
        """The next request, or None after the last."""
        self._reads += 1
        if not self._reads % _READS_PER_TURN:  # a window full of tiny messages must not hold the loop
            await asyncio.sleep(0)
        reader = self._open_reader()
        if self._message is None:
            self._message = reader.next()
        while self._message is None and not self._request_ended:
            self._pause(False)
            self._waiter = self.connection.front.loop.create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
            self._open_reader()
        message, self._message = self._message, None
        if message is None:
            self._check_end(reader, self._reads == 1)
            return None
        self._check_caller()
        return await self._inflate(message) if reader.compressed else message

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Bytes:
        if (message := await self.read()) is None:
            raise StopAsyncIteration
        return message

    def receive(self, data: bytes, end: bool) -> None:
        method, self._request_ended = self._method, end
        try:
            reader = self._reader
            if reader is None:
                if end and not method.in_task and len(data) >= 5 and _unpack_prefix(data) == (0, len(data) - 5):
                    method.serve(self, data[5:])
                    return
                reader = self._open_reader()
            self.connection.body_bytes += len(data)
            if (body := reader.body) and len(data) < body.missing and not (end or reader.unread):
                body.append(data)
            elif method.in_task:
                self._receive_for_task(reader, data)
            else:
                self._receive_only_message(reader, data)
        except Exception as error:
            self.interrupt(error)

    def incomplete_bytes(self) -> int | None:
        if self._request_ended or (self._method.in_task and not self._waiter):
            return None
        held = self._reader.held() if self._reader else None
        return (held or 0) + len(self._message or b"") if self._method.one_request else held

    def _receive_for_task(self, reader: MessageReader, data: bytes) -> None:
        if self._waiter and not self._waiter.done():
            self._message = reader.next(data)
            if self._message is not None or self._request_ended:
                self.overdue = False
                self._waiter.set_result(None)
        else:
            reader.keep(data)
            self._pause(self._paused or len(reader.unread) > _MAX_UNREAD)

    def _receive_only_message(self, reader: MessageReader, data: bytes) -> None:
        if self._message is None:
            self._message, data = reader.next(data), b""
            if self._message is not None and not self._request_ended and len(self._message) <= SMALL:
                reader.charge(len(self._message))
        if self._message is not None and (data or reader.unread):
            raise errors.InvalidArgument("the call has more than one request")
        if self._request_ended:
            message, self._message = self._message, None
            self._check_end(reader, message is None)
            assert message is not None
            if reader.compressed:
                self.spawn(self._serve_inflated(message))
            else:
                self._method.serve(self, message)

    async def _serve_inflated(self, message: Bytes) -> None:
        self._method.serve(self, await self._inflate(message))

    async def _inflate(self, message: Bytes) -> Bytes:
        encoding = self.headers.get(b"grpc-encoding", b"identity")
        if encoding == b"identity":
            raise BrokenFraming("a message is marked as compressed, but the call names no grpc-encoding")
        if encoding not in ENCODINGS:
            self.trailers.append(_ACCEPTED)
            raise errors.Unsupported(f"{encoding.decode('latin-1')!r} is not an encoding that this daemon reads")
        return await self.connection.front.bodies.inflate(message, encoding, self.caller.user)

    async def _run(self) -> None:
        reply = await self._method.serve(self)
        if reply is None:
            self.end()
        else:
            self.finish([reply if isinstance(reply, bytes) else reply.SerializeToString()])

    def _open_reader(self) -> MessageReader:
        if self.done:
            raise errors.Cancelled("the call has ended")
        if self._reader is None:
            self._reader = MessageReader(self.connection.front.bodies, self.caller.user)
        return self._reader

    def _check_end(self, reader: MessageReader, no_message: bool) -> None:
        if reader.held() is not None:
            raise BrokenFraming("the call ended in the middle of a message")
        if no_message and self._method.one_request:
            raise errors.InvalidArgument("the call has no request")

    def _check_caller(self) -> None:
        """A stream can last for days, and must not outlive its token. A client with a newer one opens another."""
        if self._guard_version != self.connection.guard_version:
            try:
                if self.connection.identify(self.headers) != self.caller:
                    raise errors.Unavailable("the rights with which this stream was opened have changed")
            except Unauthenticated:
                raise errors.Unavailable("the token that opened this stream has been withdrawn") from None
            self._guard_version = self.connection.guard_version

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self.connection.pause_stream(self._stream, paused)

    def _end(self, status: Headers) -> None:
        self._close()
        headers = [*(() if self._replying else _HEADERS), *status, *_encoded(self._trailers or ())]
        self.connection.end(self._stream, headers, started=self._replying, request_ended=self._request_ended)

    def _close(self) -> None:
        self.done, self.on_cancel = True, None
        if self.deadline is not None:
            self.connection.front.deadlines.calls.pop(self, None)
        if self._reader:
            self._reader.close()
            self._message = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _status(error: BaseException, method: str) -> tuple[Any, Headers]:
    code, packed = status_of(error, method)[0], pack_error(error)
    text = quote(packed.message.strip(), _UNESCAPED).encode()
    details = _encoded([(ERROR_KEY.encode(), packed.SerializeToString())])
    return code, [(b"grpc-status", b"%d" % code), (b"grpc-message", text), *details]


def _encoded(metadata: Headers) -> Headers:
    return [
        (name, base64.b64encode(value).rstrip(b"=") if name.endswith(b"-bin") else value) for name, value in metadata
    ]
