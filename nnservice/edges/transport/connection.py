"""What HTTP/1.1 and HTTP/2 connections share: batched writes, identified requests, and a regular check for stalls."""

import asyncio
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from time import monotonic
from typing import Any

from nnservice.daemon.caller import Caller
from nnservice.edges.transport.bodies import Bodies
from nnservice.edges.transport.guard import Guard
from nnservice.edges.transport.link import Bytes, Link, Peer
from nnservice.edges.transport.status import TooSlow
from nnservice.errors import Cancelled, MissedDeadline, NotFound, ResourceExhausted

log = logging.getLogger(__name__)

Headers = Sequence[tuple[bytes, bytes]]
Callback = Callable[[], None]

SMALL = 64 << 10
"""Requests and replies up to this size are simply copied."""
MAX_HEADERS = 64 << 10
CHECK_SECONDS = 10.0
"""A peer that makes no progress from one check to the next is refused."""
MIN_PROGRESS = 1024

_FREE_UNSENT = 1 << 20


class Front:
    """The state that all the connections of a listener share."""

    def __init__(self, guard: Guard | None, bodies: Bodies, max_streams: int, max_age: float) -> None:
        self.guard, self.bodies, self.max_streams, self.max_age = guard, bodies, max_streams, max_age
        self.loop = asyncio.get_running_loop()
        self.connections: set[Connection] = set()
        self.methods: dict[bytes, Any] = {}
        self.http_handler: Callable[[Any], None] = _no_http
        self.deadlines = Deadlines()
        self.tasks: set[asyncio.Task[None]] = set()
        self._unflushed: list[Connection] = []

    def flush_soon(self, connection: "Connection") -> None:
        """Before the loop next waits, so that all the replies of this turn leave in one write."""
        connection.flush_due = True
        if not self._unflushed:
            self.loop.call_soon(self.flush)
        self._unflushed.append(connection)

    def flush(self) -> None:
        connections, self._unflushed = self._unflushed, []
        for connection in connections:
            try:
                if connection.flush_due:
                    connection.flush()
            except Exception:
                log.exception("closing the connection from %s", connection.peer.address)
                connection.link.abort()


class Deadlines:
    """One timer for all calls. Most end long before their deadline, so adding and removing one must be cheap."""

    def __init__(self) -> None:
        self.calls: dict[Exchange, float] = {}
        self._due = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def add(self, call: "Exchange", deadline: float) -> None:
        self.calls[call] = deadline
        if deadline < self._due:
            self._arm(deadline)

    def _arm(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        pause = 0.001 + len(self.calls) * 1e-6  # keeps the scans to a small share of the loop's time
        self._due, self._timer = due, asyncio.get_running_loop().call_later(due - monotonic() + pause, self._expire)

    def _expire(self) -> None:
        now, self._due = monotonic(), math.inf
        for call in [call for call, deadline in self.calls.items() if deadline <= now]:
            call.interrupt(MissedDeadline("the call's deadline has passed"))
        if self.calls:
            self._arm(min(self.calls.values()))


class Exchange:
    """One request and its reply: what a gRPC call and an HTTP request share."""

    connection: "Connection"
    caller: Caller
    headers: dict[bytes, bytes]
    started: float
    """When its headers were read, on time.monotonic()."""
    deadline: float | None = None
    """On time.monotonic()."""
    on_cancel: Callback | None = None
    """Called once, if the exchange ends before its handler has ended it."""
    done = False
    overdue = False
    """Whether the connection's last check found the request incomplete."""
    _task: asyncio.Task[None] | None = None

    @property
    def peer(self) -> Peer:
        return self.connection.peer

    def header(self, name: bytes) -> bytes | None:
        """`name` is in lower case."""
        return self.headers.get(name)

    def receive(self, data: bytes, end: bool) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def incomplete_bytes(self) -> int | None:
        """How much is held of a message whose rest the handler is waiting for, or None if there is no such message."""
        raise NotImplementedError

    def interrupt(self, error: BaseException) -> None:
        """End with this error, and tell the handler to stop."""
        if self.done:
            return
        on_cancel, task = self.on_cancel, self._task
        self.fail(error)
        if task:
            task.cancel()
        if on_cancel:
            run_callback(on_cancel)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in a task that is cancelled with this exchange. An exception that it raises fails the exchange."""
        front = self.connection.front
        self._task = task = front.loop.create_task(work)
        front.tasks.add(task)
        task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self.connection.front.tasks.discard(task)
        if task is self._task:
            self._task = None
        if task.cancelled():
            self.fail(Cancelled("the call was cancelled"))
        elif error := task.exception():
            self.fail(error)


class Outflow:
    """A large reply, which is handed to the socket in slices as the peer takes them."""

    def __init__(self, pieces: Sequence[Bytes], sent: Callback | None) -> None:
        self._pieces = deque(memoryview(piece).cast("B") for piece in pieces if memoryview(piece).nbytes)
        self._sent = sent
        self.left = sum(map(len, self._pieces))
        self.left_at_check = -1

    def take(self, size: int) -> Bytes:
        """The next bytes, which must be used or copied before `release`."""
        parts = []
        while self._pieces and size:
            piece = self._pieces.popleft()
            if len(piece) > size:
                self._pieces.appendleft(piece[size:])
                piece = piece[:size]
            parts.append(piece)
            size -= len(piece)
            self.left -= len(piece)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def release(self) -> None:
        self._pieces.clear()
        sent, self._sent = self._sent, None
        if sent:
            run_callback(sent)


class Connection:
    link: Link

    def __init__(self, front: Front, peer: Peer) -> None:
        self.front, self.peer = front, peer
        self.flush_due = False
        self.now = 0.0
        """When the bytes that are being handled were read."""
        self.body_bytes = 0
        """Bytes of incomplete messages received since the last check."""
        self.guard_version = -1
        self._caller: Caller | None = None
        """Of every request, unless each brings a token."""
        self._trusted = not (front.guard and front.guard.authenticates(peer))
        self._sent_at_check = -1
        self._checks = self._charged = 0
        self._check_timer = front.loop.call_later(CHECK_SECONDS, self._check)
        # gRPC's clients look a name up again only when they lose a connection. They should not all do so at once.
        age = front.max_age * random.uniform(0.9, 1.1)
        self._age_timer = front.loop.call_later(age, self.drain) if age else None
        front.connections.add(self)

    def identify(self, headers: dict[bytes, bytes]) -> Caller:
        """Raises Unauthenticated. Whoever calls it must call `refresh_credentials` once for each read."""
        if self._caller:
            return self._caller
        guard = self.front.guard
        caller = guard.identify(self.peer, headers.get(b"authorization", b"")) if guard else Caller()
        if not (guard and guard.needs_token(self.peer)):
            self._caller = caller
        self._trusted = True
        return caller

    def refresh_credentials(self) -> bool:
        """Whether the tokens or rights have changed since the last call."""
        guard = self.front.guard
        if not guard or not guard.tables or guard.refresh() == self.guard_version:
            return False
        self.guard_version, self._caller = guard.version, None
        return True

    def data_received(self, data: memoryview) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        self.flush_due = False

    def drain(self) -> None:
        """Take no more requests, and close when those in progress have been answered."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse what has stalled since the last check."""
        raise NotImplementedError

    def connection_lost(self) -> None:
        self.front.connections.discard(self)
        self.front.bodies.quota.give_back(self._charged)
        self._charged = 0
        self._check_timer.cancel()
        if self._age_timer:
            self._age_timer.cancel()

    def charge_unsent(self, queued: int) -> None:
        """Copies of replies that the peer is slow to take count as the daemon's memory."""
        due = queued + len(self.link.backlog) - _FREE_UNSENT
        if (due > 0 or self._charged) and not self.peer.closed:
            self.front.bodies.quota.give_back(self._charged)
            self._charged = 0
            try:
                if due > 0:
                    self.front.bodies.quota.take(due)
                    self._charged = due
            except ResourceExhausted:
                self.link.abort()

    def refuse_trickles(self, exchanges: Sequence[Exchange]) -> None:
        """Progress is counted over the connection, since a client may send its requests one after another.

        The more memory they hold, the faster the rest must come: 100 KB/s for each gigabyte.
        """
        waiting = {each: size for each in exchanges if not each.done and (size := each.incomplete_bytes()) is not None}
        stalled = self.body_bytes < MIN_PROGRESS + sum(waiting.values()) // 1000
        self.body_bytes = 0
        for exchange in waiting:
            if exchange.overdue and stalled:
                exchange.interrupt(TooSlow(f"the request has hardly advanced in {CHECK_SECONDS:g} seconds"))
            exchange.overdue = True

    def _check(self) -> None:
        self._check_timer = self.front.loop.call_later(CHECK_SECONDS, self._check)
        self._checks += 1
        link = self.link
        unread = link.backlog and self._sent_at_check >= 0 and link.bytes_sent - self._sent_at_check < MIN_PROGRESS
        self._sent_at_check = link.bytes_sent if link.backlog else -1
        if unread or (not self._trusted and self._checks > 2):
            link.abort()
        elif not self._trusted and self._checks > 1:  # strangers must not use up the descriptors
            self.drain()
        elif not link.closing:
            self.check()


def run_callback(callback: Callback) -> None:
    """A fault in one handler's callback must not disturb the other calls of its connection."""
    try:
        callback()
    except Exception:
        log.exception("a request's callback failed")


def _no_http(request: Exchange) -> None:
    raise NotFound("this listener serves only gRPC")
