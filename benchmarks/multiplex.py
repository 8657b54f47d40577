"""gRPC load in which each caller has a message of its own. h2load sends only one, and gRPC's clients cost too much."""

import select
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_HEAD = struct.Struct(">IBI")  # a frame's length and type, its flags and its stream
_FIRST_INDEXED = 62


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class _Connection:
    """It keeps no count of the server's window, so the messages in flight must stay well under 64 KB."""

    def __init__(self, peer: socket.socket, path: str, messages: Sequence[bytes], least_reply: int) -> None:
        self.peer, self._least_reply, self._unread, self._stream = peer, least_reply, b"", -1
        self.calls: dict[int, list] = {}
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        # The first request puts its headers in the server's HPACK table, and later ones name them by index.
        self._headers = b"".join(
            b"\x40%c%b%c%b" % (len(name), name.encode(), len(value), value.encode()) for name, value in fields.items()
        )
        self._indexed = bytes(0x80 | _FIRST_INDEXED + age for age in reversed(range(len(fields))))
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opening = _frame(_SETTINGS, 0, 0, b"") + _frame(_WINDOW, 0, 0, struct.pack(">I", 2**31 - 2**17))
        calls = [self._call(struct.pack(">BI", 0, len(message)) + message) for message in messages]
        peer.sendall(b"".join([b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", opening, *calls]))

    def read(self, go_on: bool) -> int:
        """How many calls ended. With `go_on`, each is made again."""
        if not (received := self.peer.recv(1 << 18)):
            raise RuntimeError("the server closed the connection")
        data, at, ended, out = self._unread + received, 0, 0, []
        while at + _HEAD.size <= len(data):
            word, flags, stream = _HEAD.unpack_from(data, at)
            kind, end = word & 255, at + _HEAD.size + (word >> 8)
            if end > len(data):
                break
            if kind == _DATA:
                self.calls[stream][1] += word >> 8
            elif kind == _HEADERS and flags & _END_STREAM:
                body, replied = self.calls.pop(stream)
                if replied < self._least_reply:
                    raise RuntimeError("a call failed")
                ended += 1
                if go_on:
                    out.append(self._call(body))
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                out.append(_frame(kind, _ACK, 0, data[at + _HEAD.size : end] * (kind == _PING)))
            elif kind == _GO_AWAY or (kind == _RESET and stream in self.calls):
                raise RuntimeError("the server refused a call")
            at = end
        self._unread = data[at:]
        if out:
            self.peer.sendall(b"".join(out))
        return ended

    def _call(self, body: bytes) -> bytes:
        self._stream += 2
        self.calls[self._stream], headers, self._headers = [body, 0], self._headers, self._indexed
        return _frame(_HEADERS, _END_HEADERS, self._stream, headers) + _frame(_DATA, _END_STREAM, self._stream, body)


def rate(port: int, path: str, messages: Sequence[bytes], least_reply: int, seconds: float) -> float:
    """Calls a second on loopback, by up to four connections. Each message is sent again when it has been answered."""
    with ExitStack() as stack:
        count, connections, began = min(4, len(messages)), {}, time.perf_counter()
        for index in range(count):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connections[peer] = _Connection(peer, path, messages[index::count], least_reply)
        calls = 0
        while busy := [peer for peer, connection in connections.items() if connection.calls]:
            if not (ready := select.select(busy, [], [], 30)[0]):
                raise RuntimeError("the server stopped answering")
            go_on = time.perf_counter() < began + seconds
            calls += sum(connections[peer].read(go_on) for peer in ready)
        return calls / (time.perf_counter() - began)
