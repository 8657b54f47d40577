"""A client that writes HTTP/2 frames by hand, so that it can misbehave."""

import socket
import struct
from typing import NamedTuple

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM, END_HEADERS = 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def message(content, flag=0):
    return struct.pack(">BI", flag, len(content)) + content


def headers(stream, method, **extra):
    """Each field as an HPACK literal of under 127 bytes."""
    fields = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": f"/test.Echo/{method}"}
    fields |= {"content-type": "application/grpc"} | {name.replace("_", "-"): value for name, value in extra.items()}
    block = b"".join(b"\0%c%b%c%b" % (len(n), n.encode(), len(v), v.encode()) for n, v in fields.items())
    return frame(HEADERS, END_HEADERS, stream, block)


def data(stream, content, end=True):
    starts = range(0, len(content) or 1, 16_384)
    return b"".join(frame(DATA, end and at == starts[-1], stream, content[at : at + 16_384]) for at in starts)


def call(stream, method, content=b"", **extra):
    return headers(stream, method, **extra) + data(stream, message(content))


class Raw:
    def __init__(self, server, window=65_535):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")
        self.send(PREFACE + frame(SETTINGS, 0, 0, struct.pack(">HI", 4, window)))
        if window > 65_535:
            self.send(frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", window - 65_535)))
        self.wait_for(SETTINGS)
        self.send(frame(SETTINGS, 1, 0))

    def send(self, content):
        self.socket.sendall(content)

    def frames(self):
        """Until the server closes the connection."""
        try:
            while len(head := self._file.read(9)) == 9:
                yield Frame(*struct.unpack(">BBI", head[3:]), self._file.read(int.from_bytes(head[:3], "big")))
        except ConnectionResetError:
            return

    def wait_for(self, kind):
        return next(each for each in self.frames() if each.kind == kind)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()
