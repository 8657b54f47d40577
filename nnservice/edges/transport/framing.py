"""gRPC's length-prefixed messages, and its timeout header."""

import struct

from nnservice.edges.transport.bodies import MIN_MAPPED, Bodies, Body
from nnservice.edges.transport.connection import SMALL
from nnservice.edges.transport.link import Bytes
from nnservice.edges.transport.status import BrokenFraming

PREFIX = struct.Struct(">BI")
"""Whether the message is compressed, and its length."""

_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_FOREVER = 1e8


def parse_timeout(text: bytes) -> float | None:
    """In seconds. Some clients send the longest timeout that they can to mean none."""
    digits, unit = text[:-1], _UNITS.get(text[-1:])
    if not (unit and digits.isdigit() and len(digits) < 20):
        raise BrokenFraming(f"{text[:40]!r} is not a grpc-timeout")
    seconds = int(digits) * unit
    return seconds if seconds < _FOREVER else None


class MessageReader:
    """Cuts a stream's bytes into messages, as they are asked for. What it holds is charged to the quota."""

    def __init__(self, bodies: Bodies, user: str) -> None:
        self.compressed = False
        """Of the latest message."""
        self.unread = bytearray()
        self._bodies, self._user = bodies, user
        self._charged = 0
        self.body: Body | None = None
        """The large message that is arriving."""

    def held(self) -> int | None:
        """The bytes that have arrived and not been returned, or None if no message has begun."""
        return len(self.unread) + (self.body.size if self.body else 0) if self.unread or self.body else None

    def charge(self, size: int) -> None:
        """Until `close`."""
        self._bodies.quota.take(size, self._user)
        self._charged += size

    def keep(self, data: Bytes) -> None:
        self.charge(len(data))
        self.unread += data

    def next(self, data: bytes = b"") -> Bytes | None:
        """The next message, if what was kept and `data` complete one."""
        if not self.unread:
            message, used = self._parse(memoryview(data))
            if used < len(data):
                self.keep(memoryview(data)[used:])
            return message
        self.keep(data)
        with memoryview(self.unread) as view:
            message, used = self._parse(view)
        del self.unread[:used]
        self._bodies.quota.give_back(used, self._user)
        self._charged -= used
        return message

    def close(self) -> None:
        self._bodies.quota.give_back(self._charged, self._user)
        self.unread, self.body, self._charged = bytearray(), None, 0

    def _parse(self, data: memoryview) -> tuple[Bytes | None, int]:
        start = 0
        if self.body is None:
            if len(data) < PREFIX.size:
                return None, 0
            flag, length = PREFIX.unpack_from(data)
            if flag > 1:
                raise BrokenFraming(f"a message begins with the byte {flag}, but gRPC's begin with 0 or 1")
            self._bodies.check(length)
            self.compressed, start = bool(flag), PREFIX.size
            if length <= SMALL:
                end = start + length
                return (bytes(data[start:end]), end) if end <= len(data) else (None, 0)
            if len(data) < MIN_MAPPED:
                return None, 0
            self.body = self._bodies.allocate(length, self._user)
        end = min(len(data), start + self.body.missing)
        self.body.append(data[start:end])
        if self.body.missing:
            return None, end
        message, self.body = self.body.view(), None
        return message, end
