"""Opening the addresses that were asked for, and refusing those that are taken or unsafe."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from nnservice.errors import InvalidArgument, Unavailable

_MAX_PATH = 107
_BACKLOG = 1024


@contextlib.contextmanager
def _owner_and_group_only() -> Iterator[None]:
    """A socket takes its mode from the umask as it is bound; a later chmod would leave a gap."""
    before = os.umask(0o117)
    try:
        yield
    finally:
        os.umask(before)


def _clear_stale_socket(path: Path) -> None:
    if len(os.fsencode(path)) > _MAX_PATH:
        raise InvalidArgument(f"{str(path)!r} is longer than the {_MAX_PATH} bytes that a socket's path may have")
    with _explained(path), contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise InvalidArgument(f"{str(path)!r} exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) not in (errno.ECONNREFUSED, errno.ENOENT):
                raise Unavailable(f"another process is listening on {str(path)!r}")
        path.unlink()


@contextlib.contextmanager
def unix_listener(path: Path, kind: socket.SocketKind = socket.SOCK_STREAM) -> Iterator[socket.socket]:
    """Only our user and the socket's group may connect. The file is removed at the end of the block."""
    _clear_stale_socket(path)
    with socket.socket(socket.AF_UNIX, kind) as listener:
        with _explained(path), _owner_and_group_only():
            listener.bind(str(path))
        try:
            listener.listen(_BACKLOG)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def resolve(address: str) -> tuple[str, int]:
    """HOST:PORT as one numeric address, IPv4 if the name has both. An empty host means every IPv4 address."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and int(port) < 1 << 16):
        raise InvalidArgument(f"{address!r} is not HOST:PORT")
    with _explained(address):
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]), int(port)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def tcp_listener(host: str, port: int) -> socket.socket:
    with _explained(join(host, port)):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")


@contextlib.contextmanager
def vsock_listener(address: str) -> Iterator[socket.socket]:
    match = re.fullmatch(r"(-1|[0-9]{1,10}):([0-9]{1,10})", address)
    if not match or max(map(int, match.groups())) >= 1 << 32:
        raise InvalidArgument(f"{address!r} is not CID:PORT")
    with contextlib.ExitStack() as stack:
        with _explained(f"vsock:{address}"):
            listener = stack.enter_context(socket.socket(socket.AF_VSOCK))
            listener.bind((int(match[1]) % (1 << 32), int(match[2])))
            listener.listen(_BACKLOG)
        yield listener


@contextlib.contextmanager
def _explained(address: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise Unavailable(f"cannot listen on {str(address)!r}: {reason}") from None
