"""An HTTP/2 connection: streams, flow control, keepalive and graceful shutdown. Only this module knows ngh2."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import ngh2
from ngh2 import DataReceived, NGH2Error, RequestReceived, StreamClosed

from nnservice.edges.transport.connection import (
    MAX_HEADERS,
    MIN_PROGRESS,
    SMALL,
    Callback,
    Connection,
    Exchange,
    Front,
    Headers,
    Outflow,
    run_callback,
)
from nnservice.edges.transport.link import LARGE_READ, SLICE, SMALL_READ, Bytes, Link
from nnservice.errors import Cancelled

Opener = Callable[[int], object]
"""Given a new stream, adds its exchange to the connection's `streams`, or refuses it."""

_CONFIG = ngh2.Configuration(
    max_inbound_header_list_size=MAX_HEADERS,
    stream_reset_rate_limit=(5_000, 1_000),  # honest clients reset every call whose deadline passes
)
_STREAM_WINDOW = 4 << 20
_CONNECTION_WINDOW = 1 << 30
_FRAME_SIZE = 64 << 10  # ngh2 copies a frame twice more if it spans two reads
_MAX_OPENERS = 8
_SLICES_PER_TURN = 4
_PING_AFTER, _PONG_WITHIN = 3, 2  # in checks
_GOAWAY_PING = b"draining"
_GOAWAY_SECONDS = 2.0


class _Sender:
    """What a stream has still to send, when that is too much to copy into ngh2's queue."""

    def __init__(self) -> None:
        self.outflows = deque[Outflow]()
        self.end: Callback | None = None


class Http2Connection(Connection):
    def __init__(
        self,
        front: Front,
        link: Link,
        interpret: Callable[["Http2Connection", dict[bytes, bytes]], tuple[Opener, bool]],
    ) -> None:
        super().__init__(front, link.peer)
        self.link, self._interpret = link, interpret
        self.streams: dict[int, Exchange] = {}
        """Until they close, which may be well after their handlers have ended them."""
        self._openers: dict[Headers, Opener] = {}
        self._senders: dict[int, _Sender] = {}
        self._unwanted: set[int] = set()
        self._silent_checks = 0
        self._blocked: set[int] = set()
        """The streams that had no window for their replies at the last check."""
        self._granted = Counter[int]()
        """The window that they, and the connection as stream 0, have been given since."""
        self._draining = self._said_goodbye = False
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIG)
        self._h2.initiate_connection(
            {
                ngh2.Setting.MAX_CONCURRENT_STREAMS: front.max_streams,
                ngh2.Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                ngh2.Setting.MAX_FRAME_SIZE: _FRAME_SIZE,
                ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADERS,
            }
        )
        self._h2.set_local_window_size(_CONNECTION_WINDOW)

    def data_received(self, data: memoryview) -> None:
        try:
            self._h2.receive_data(data)
        except (NGH2Error, ValueError):
            self.link.abort()
            return
        self.now, self._silent_checks, self.flush_due = monotonic(), 0, True
        if self.refresh_credentials():
            self._openers.clear()
        events = self._h2.events()
        # Many small frames are far more work than a few large ones.
        self.link.read_size = LARGE_READ if len(data) > len(events) * 4096 else SMALL_READ
        self._handle(events)
        self.flush()

    def reply(self, stream: int, headers: Headers, body: bytes, trailers: Headers) -> None:
        """Answer a stream whose request has ended with one small body: the commonest case, in one step."""
        h2 = self._h2
        try:
            h2.send_response(stream, headers)
            h2.send_data(stream, body)
            h2.send_trailers(stream, trailers)
        except NGH2Error:
            return  # the peer has reset the stream, or the connection is closing
        if not self.flush_due:
            self.front.flush_soon(self)

    def send_headers(self, stream: int, headers: Headers) -> None:
        self._queue(self._h2.send_response, stream, headers)

    def send_body(self, stream: int, pieces: Sequence[Bytes], sent: Callback | None) -> None:
        """`sent` is called when the pieces have been copied, which waits while the peer is not reading."""
        waiting = stream in self._senders or self.link.backlog
        if waiting or sum(map(len, pieces)) + self._h2.queued_body_size(stream) > SMALL:
            self._senders.setdefault(stream, _Sender()).outflows.append(Outflow(pieces, sent))
            self._wake()
            return
        self._queue(self._h2.send_data, stream, b"".join(pieces))
        if sent:
            run_callback(sent)

    def end(self, stream: int, headers: Headers | None, *, started: bool, request_ended: bool) -> None:
        """End with these trailers if the reply has `started`, or else with a reply that has only these headers."""

        def end_now() -> None:
            if not started:
                self._queue(self._h2.send_response, stream, headers, end_stream=True)
            elif headers:
                self._queue(self._h2.send_trailers, stream, headers)
            else:
                self._queue(self._h2.end_stream, stream)
            if not request_ended:
                self._unwanted.add(stream)

        if sender := self._senders.get(stream):
            sender.end = end_now
        else:
            end_now()

    def abandon_reply(self, stream: int) -> None:
        """Reset the stream if it is in the middle of a large reply, which no status can follow."""
        if stream in self._senders:
            self._reset(stream)

    def pause_stream(self, stream: int, paused: bool) -> None:
        """A paused stream gets no more window, so at most _STREAM_WINDOW more bytes arrive."""
        self._queue(self._h2.set_local_window_size, 0 if paused else _STREAM_WINDOW, stream_id=stream)

    def flush(self) -> None:
        if self.link.closing:
            return
        self.flush_due = True
        self._write()
        more = bool(self._senders) and self._send_slices()
        if self._unwanted:
            self._stop_unwanted()
        self.flush_due = False
        if events := self._h2.events():
            self._handle(events)
        if more:
            self._wake()
        self.charge_unsent(self._h2.queued_body_size())

    def drain(self) -> None:
        """The first GOAWAY only warns. The second follows a round trip later, so no request in flight is lost."""
        if not self._draining:
            self._draining = True
            self._queue(self._h2.send_shutdown_notice)
            self.flush()  # or the ping would overtake it
            self._queue(self._h2.ping, _GOAWAY_PING)
            self.front.loop.call_later(_GOAWAY_SECONDS, self._say_goodbye)

    def check(self) -> None:
        self.refuse_trickles(list(self.streams.values()))
        blocked = {stream for stream in self.streams if self._window(stream) <= 0 and self._has_output(stream)}
        for stream in blocked & self._blocked:
            if self._granted[stream if self._h2.remote_window_size > 0 else 0] < MIN_PROGRESS:
                self._reset(stream)
        self._blocked, self._granted = blocked, Counter()
        self._silent_checks = self._silent_checks + 1 if self.streams else 0
        if self._silent_checks > _PING_AFTER + _PONG_WITHIN:
            self.link.abort()
        elif self._silent_checks == _PING_AFTER + 1:  # a host that vanishes must not keep its lease
            self._queue(self._h2.ping)

    def connection_lost(self) -> None:
        super().connection_lost()
        self._openers.clear()
        for stream in list(self.streams):
            self._forget(stream)
        self.streams.clear()

    def _handle(self, events: list[Any]) -> None:
        streams = self.streams
        for event in events:
            kind = type(event)
            if kind is StreamClosed:
                if (exchange := streams.get(event.stream_id)) and (not exchange.done or self._senders):
                    self._forget(event.stream_id)
                streams.pop(event.stream_id, None)
            elif kind is DataReceived:
                if (exchange := streams.get(event.stream_id)) and not exchange.done:
                    exchange.receive(event.data, event.end_stream)
            elif kind is RequestReceived:
                opener = self._openers.get(event.headers) or self._new_opener(event.headers)
                opener(event.stream_id)
                if event.end_stream and (exchange := streams.get(event.stream_id)) and not exchange.done:
                    exchange.receive(b"", True)
            elif kind is ngh2.TrailersReceived:
                if (exchange := streams.get(event.stream_id)) and not exchange.done:
                    exchange.receive(b"", True)
            elif kind is ngh2.WindowUpdated:
                if self._blocked and (not event.stream_id or event.stream_id in self._blocked):
                    self._granted[event.stream_id] += event.increment
            elif kind is ngh2.PingAcknowledged:
                if self._draining and event.opaque_data == _GOAWAY_PING:
                    self._say_goodbye()
            elif kind is ngh2.ConnectionClosed:
                self.link.write(self._h2.data_to_send())
                self.link.close()

    def _new_opener(self, headers: Headers) -> Opener:
        """Clients repeat the same headers, so their method and caller are looked up once."""
        if len(self._openers) >= _MAX_OPENERS:
            self._openers.clear()
        opener, reusable = self._interpret(self, dict(headers))
        if reusable:
            self._openers[headers] = opener
        return opener

    def _has_output(self, stream: int) -> bool:
        return stream in self._senders or self._h2.queued_body_size(stream) > 0

    def _reset(self, stream: int) -> None:
        self._queue(self._h2.reset_stream, stream)
        self._forget(stream)

    def _forget(self, stream: int) -> None:
        sender = self._senders.pop(stream, None)
        if exchange := self.streams.get(stream):
            exchange.interrupt(Cancelled("the client cancelled the call, or its connection closed"))
        for outflow in sender.outflows if sender else ():
            outflow.release()

    def _send_slices(self) -> bool:
        """Streams take turns. Returns whether more could be sent at once."""
        budget = _SLICES_PER_TURN * SLICE
        for stream in list(self._senders):
            while (sender := self._senders.get(stream)) and (window := self._window(stream)) > 0:
                if self.link.backlog or self.link.closing:
                    return False
                if budget <= 0:
                    return True
                self._senders[stream] = self._senders.pop(stream)  # to the back of the line
                outflow = sender.outflows[0]
                data = bytes(outflow.take(min(window, SLICE)))
                budget -= len(data) + 4096
                self._queue(self._h2.send_data, stream, data)
                if not outflow.left:
                    sender.outflows.popleft()
                    if not sender.outflows:
                        del self._senders[stream]
                        if sender.end:
                            sender.end()
                    outflow.release()
                self._write()
        return any(self._window(stream) > 0 for stream in self._senders) and not self.link.backlog

    def _window(self, stream: int) -> int:
        try:
            return min(self._h2.stream_remote_window_size(stream), self._h2.remote_window_size)
        except NGH2Error:
            return 0

    def _stop_unwanted(self) -> None:
        """Ask for no more of the requests that have been answered. A reset queued earlier would discard the answer."""
        for stream in [stream for stream in self._unwanted if not self._h2.queued_body_size(stream)]:
            self._unwanted.remove(stream)
            with contextlib.suppress(NGH2Error):
                self._h2.stream_local_window_size(stream)  # raises if the stream has closed meanwhile
                self._h2.reset_stream(stream, ngh2.ErrorCode.NO_ERROR)
        self._write()

    def _say_goodbye(self) -> None:
        if not self._said_goodbye:
            self._said_goodbye = True
            self._queue(self._h2.send_goaway)

    def _write(self) -> None:
        if data := self._h2.data_to_send():
            self.link.write(data)

    def _queue(self, operation: Callable[..., None], *arguments: Any, **options: Any) -> None:
        try:
            operation(*arguments, **options)
        except NGH2Error:
            return  # the peer has reset the stream, or the connection is closing
        self._wake()

    def _wake(self) -> None:
        if not self.flush_due:
            self.front.flush_soon(self)
