"""From gRPC's name for a peer to the connection behind it.

The name is an address, and a NAT gives the same one to another host once the first has gone. gRPC says nothing of a
connection's start or end, but its sockets are this process's, and each has an inode of its own.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from urllib.parse import unquote

from nnservice.errors import Unavailable

UNNAMED = "unix:"
"""Every ordinary client of the unix socket."""

# gRPC pings only during calls, so the kernel has to notice a host that vanishes between them.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class Connection:
    """The one that `peer` has at this moment. While it is open, no other can have that name."""

    def __init__(self, peer: str) -> None:
        self._sockets: dict[int, int] = {}  # inodes by descriptor
        address = _address(peer)
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # most are not connected sockets
                if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                    self._adopt(fd, address)
        if not self._sockets:
            raise Unavailable("the driver's connection has closed")

    def is_open(self) -> bool:
        try:
            for fd, inode in self._sockets.items():
                if os.fstat(fd).st_ino != inode:
                    return False
                with _copy(fd) as copy:
                    copy.getpeername()  # fails after a reset, which frees the address before gRPC has noticed
        except OSError:
            return False
        return True

    def _adopt(self, fd: int, address: object) -> None:
        with _copy(fd) as copy:
            tcp = copy.family in (socket.AF_INET, socket.AF_INET6)
            if (_ip(*copy.getpeername()[:2]) if tcp else copy.getpeername()) != address:
                return
            self._sockets[fd] = os.fstat(copy.fileno()).st_ino
            if tcp:
                copy.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE.items():
                    copy.setsockopt(socket.IPPROTO_TCP, option, value)


@contextlib.contextmanager
def _copy(fd: int) -> Iterator[socket.socket]:
    """gRPC may close its descriptor at any time, and the number be given to another file."""
    own = os.dup(fd)
    try:
        copy = socket.socket(fileno=own)
    except OSError:
        os.close(own)
        raise
    with copy:
        yield copy


def _address(peer: str) -> object:
    """In the form that `getpeername` gives."""
    scheme, _, name = unquote(peer, errors="surrogateescape").partition(":")
    if scheme in ("ipv4", "ipv6"):
        host, _, port = name.rpartition(":")
        return _ip(host.strip("[]"), int(port))
    return b"\0" + os.fsencode(name) if scheme == "unix-abstract" else name


def _ip(host: str, port: int) -> tuple[object, int]:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port
