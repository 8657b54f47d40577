"""The side socket: it carries descriptors, tells who the peer is, and its connection is the client's lease."""

import contextlib
import socket
import struct
import threading
from time import sleep

from nnservice.channel import packets
from nnservice.channel.wire import pack_error
from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import Lease
from nnservice.errors import Error, InvalidArgument
from nnservice.memory.pool import storage_error
from nnservice.v1 import side_pb2 as pb

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class SideSocket:
    def __init__(self, daemon: Daemon, listener: socket.socket) -> None:
        self._daemon, self._listener = daemon, listener
        threading.Thread(target=self._accept, name="side-socket", daemon=True).start()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], name="lease", daemon=True).start()
            except (OSError, RuntimeError):
                sleep(0.05)  # out of descriptors or threads, or closing

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            try:
                self._daemon.admit()
                lease = self._daemon.leases.open(f"uid:{_CREDENTIALS.unpack(credentials)[1]}")
            except Error as error:
                _reply(connection, pb.SideReply(error=pack_error(error)))
                return
            try:
                _reply(connection, pb.SideReply(lease=lease.pack()))
                while not lease.closed.is_set():
                    self._answer(connection, lease, *packets.receive(connection, pb.SideRequest))
            finally:
                self._daemon.close_lease(lease)

    def _answer(self, connection: socket.socket, lease: Lease, request: pb.SideRequest, fds: list[int]) -> None:
        with contextlib.ExitStack() as passed_on:
            passed_on.callback(packets.close_all, fds)
            channels: list[int] = []
            try:
                id_, channel = self._call(lease, request, fds)
                reply = pb.SideReply(id=id_)
                if channel:
                    channels.append(passed_on.enter_context(channel).fileno())
            except Error as error:
                reply = pb.SideReply(error=pack_error(error))
            except OSError as error:
                reply = pb.SideReply(error=pack_error(storage_error("take the request", error)))
            _reply(connection, reply, channels)

    def _call(self, lease: Lease, request: pb.SideRequest, fds: list[int]) -> tuple[int, socket.socket | None]:
        daemon, call = self._daemon, request.WhichOneof("call")
        if len(fds) != (call == "register_pool"):
            raise InvalidArgument(f"{len(fds)} descriptors came with {call}; only register_pool takes one")
        match call:
            case "register_pool":
                return daemon.pools.register(lease, request.register_pool, fds[0]), None
            case "release_pool":
                daemon.pools.release(lease, request.release_pool)
                return request.release_pool, None
            case "open_burst":
                daemon.admit()
                asked = request.open_burst
                model = daemon.models.find(asked.model)
                daemon.note_priority(lease, model.id, asked.priority)
                return daemon.bursts.open(lease, model, asked.priority, asked.previous)
        raise InvalidArgument("the request names no call")


def _reply(connection: socket.socket, reply: pb.SideReply, fds: list[int] | None = None) -> None:
    """A client that lets replies pile up loses its lease, and holds up nobody."""
    packets.send(connection, reply, fds or [], socket.MSG_DONTWAIT)
