"""One accepted socket on the event loop, with or without TLS.

asyncio's transports do not take vsock sockets, and read for as long as data keeps coming. A link reads once in each
turn of the loop, so that one large request cannot delay the other connections.
"""

import asyncio
import contextlib
import logging
import mmap
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any, Literal, Protocol

log = logging.getLogger(__name__)

Bytes = bytes | bytearray | memoryview | mmap.mmap
Kind = Literal["unix", "tcp", "vsock"]

SMALL_READ = 32 << 10  # at most a few hundred small requests
LARGE_READ = 512 << 10
SLICE = 256 << 10
"""How much of a large reply is written at a time."""

_MAX_BACKLOG = 1 << 20  # with more than this unsent, the peer's requests are no longer read
_LINGER = 2.0
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}
_SCRATCH = memoryview(bytearray(LARGE_READ))


class Peer:
    """The other end of one connection. A later connection from the same address is another peer."""

    def __init__(self, connection: socket.socket, address: Any) -> None:
        self.kind: Kind
        self.closed = False
        self.uid: int | None = None
        self.certificate: dict[str, Any] | None = None
        self._callbacks: list[Callable[[], None]] = []
        if connection.family == socket.AF_UNIX:
            pid, self.uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            self.kind, self.address = "unix", f"pid {pid}"
        else:
            self.kind = "vsock" if connection.family == socket.AF_VSOCK else "tcp"
            self.address = f"[{address[0]}]:{address[1]}" if len(address) > 2 else f"{address[0]}:{address[1]}"

    def on_close(self, callback: Callable[[], None]) -> None:
        """Call back once, when the connection has closed and its calls have been cancelled."""
        if self.closed:
            asyncio.get_running_loop().call_soon(callback)
        else:
            self._callbacks.append(callback)

    def close(self) -> None:
        self.closed = True
        while self._callbacks:
            asyncio.get_running_loop().call_soon(self._callbacks.pop(0))


class Receiver(Protocol):
    def data_received(self, data: memoryview) -> None:
        """The view is valid only during this call."""

    def flush(self) -> None:
        """Called when the link's backlog has been sent."""

    def connection_lost(self) -> None: ...


class Link:
    _in_clear = True

    def __init__(self, connection: socket.socket, peer: Peer, receiver: Receiver) -> None:
        self.peer, self.receiver = peer, receiver
        self.read_size = SMALL_READ
        self.destination: memoryview | None = None
        """If set, the next read may go straight to here."""
        self.backlog = bytearray()
        """What the kernel has not taken yet. Writers of large replies wait until it is empty."""
        self.bytes_sent = 0
        self.closing = False
        self._socket, self._fd = connection, connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._reading = self._paused = False
        connection.setblocking(False)
        if peer.kind == "tcp":
            # HTTP/2 pings only during calls, so the kernel has to notice a host that vanishes between them.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (_KEEPALIVE | {socket.TCP_NODELAY: 1}).items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._update_reading()

    def write(self, data: Bytes) -> None:
        """What cannot be sent now is copied."""
        if self.closing:
            return
        if not self.backlog:
            sent = self._send(data)
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            self._loop.add_writer(self._fd, self._writable)
        self.backlog += data
        self._update_reading()

    def pause_reading(self, paused: bool) -> None:
        self._paused = paused
        self._update_reading()

    def close(self) -> None:
        """Send the backlog, and discard input for a while: closing with input unread would reset the connection, and
        the peer could lose our last reply.
        """
        if not self.closing:
            self.closing = True
            self.pause_reading(False)
            if not self.backlog:
                self._shut_down()

    def abort(self) -> None:
        if self.peer.closed:
            return
        self.closing = True
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self._socket.close()
        self.backlog, self.destination = bytearray(), None
        self.peer.close()
        self.receiver.connection_lost()
        del self.receiver  # which refers back to us, and should free its buffers now

    def _received(self, data: memoryview) -> None:
        self.receiver.data_received(data)

    def _readable(self) -> None:
        buffer = self.destination if self.destination and self._in_clear else _SCRATCH
        try:
            count = self._socket.recv_into(buffer, min(self.read_size, len(buffer)))
        except BlockingIOError:
            return
        except OSError:
            count = 0
        try:
            if not count:
                self.abort()
            elif not self.closing:
                self._received(buffer[:count])
        except Exception:
            log.exception("closing the connection from %s", self.peer.address)
            self.abort()

    def _writable(self) -> None:
        del self.backlog[: self._send(self.backlog)]
        self._update_reading()
        if not self.backlog:
            self._loop.remove_writer(self._fd)
            if self.closing:
                self._shut_down()
            else:
                self.receiver.flush()

    def _send(self, data: Bytes) -> int:
        try:
            sent = self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            self.closing = True
            self._loop.call_soon(self.abort)  # not now: the writer does not expect its calls to be cancelled
            return len(data)
        self.bytes_sent += sent
        return sent

    def _shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._loop.call_later(_LINGER, self.abort)

    def _update_reading(self) -> None:
        wanted = not self._paused and len(self.backlog) <= _MAX_BACKLOG
        if wanted != self._reading and not self.peer.closed:
            self._reading = wanted
            if wanted:
                self._loop.add_reader(self._fd, self._readable)
            else:
                self._loop.remove_reader(self._fd)


class TlsLink(Link):
    _in_clear = False
    _plain = memoryview(bytearray(LARGE_READ + (32 << 10)))  # a read may complete a record that an earlier one began

    def __init__(self, connection: socket.socket, peer: Peer, receiver: Receiver, context: ssl.SSLContext) -> None:
        super().__init__(connection, peer, receiver)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._established = False

    def write(self, data: Bytes) -> None:
        if not self.closing:
            self._tls.write(data)
            super().write(self._outgoing.read())

    def close(self) -> None:
        if not self.closing:
            with contextlib.suppress(ssl.SSLError):  # it would wait for the peer's close_notify
                self._tls.unwrap()
            super().write(self._outgoing.read())
        super().close()

    def _received(self, data: memoryview) -> None:
        self._incoming.write(data)
        size, ended = 0, False
        try:
            if not self._established:
                self._tls.do_handshake()
                self._established, self.peer.certificate = True, self._tls.getpeercert()
            while self._incoming.pending and not ended:
                count: int = self._tls.read(0, self._plain[size:])  # type: ignore[assignment]
                size, ended = size + count, not count
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            log.debug("TLS with %s failed: %s", self.peer.address, error.reason)
            ended = True
        if self._outgoing.pending:  # the handshake, or an alert that tells the peer what was wrong
            super().write(self._outgoing.read())
        if ended:
            self.close()
        elif size:
            self.receiver.data_received(self._plain[:size])
