"""Protobuf messages and descriptors over SOCK_SEQPACKET sockets, one message a packet."""

import array
import errno
import os
import socket
from collections.abc import Iterable, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

MAX_PACKET = 120_000  # fits Linux's default socket buffer, and stays under the size at which malloc calls mmap
MAX_DESCRIPTORS = 64

M = TypeVar("M", bound=Message)


class OutOfDescriptors(ConnectionError):
    """A packet was dropped because this process could not take its descriptors. The socket still works."""


def pair() -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    first.setblocking(True)  # whatever socket.setdefaulttimeout says
    second.setblocking(True)
    return first, second


def adopt(fd: int) -> socket.socket:
    adopted = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
    adopted.setblocking(True)
    return adopted


def send(to: socket.socket, message: Message | bytes, fds: Sequence[int] = (), flags: int = 0) -> None:
    """The caller keeps its descriptors."""
    packet = message if isinstance(message, bytes) else message.SerializeToString()
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    to.sendmsg([packet], rights, flags | socket.MSG_NOSIGNAL)


def receive_packet(source: socket.socket) -> tuple[bytes, list[int]]:
    """The caller owns the descriptors. Raises ConnectionError at the end, and for a packet that was cut."""
    fds = array.array("i")
    space = socket.CMSG_LEN(MAX_DESCRIPTORS * fds.itemsize)
    packet, rights, flags, _ = source.recvmsg(MAX_PACKET, space, socket.MSG_CMSG_CLOEXEC)
    for level, kind, data in rights:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(data)
    if not packet or flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
        close_all(fds)
        if packet and not flags & socket.MSG_TRUNC and len(fds) < MAX_DESCRIPTORS:
            raise OutOfDescriptors(errno.EMFILE, os.strerror(errno.EMFILE))
        raise ConnectionError("a packet or its descriptors did not fit" if packet else "the peer closed the socket")
    return packet, list(fds)


def receive(source: socket.socket, kind: type[M]) -> tuple[M, list[int]]:
    packet, fds = receive_packet(source)
    try:
        return kind.FromString(packet), fds
    except DecodeError:
        close_all(fds)
        raise ConnectionError(f"the peer sent something that is not a {kind.__name__}") from None


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
