"""The side socket: it carries descriptors, tells who the peer is, and its connection is the client's lease."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable

from nnservice.channel import packets
from nnservice.channel.wire import pack_error
from nnservice.daemon.background import close_later, spawn
from nnservice.daemon.caller import Caller
from nnservice.daemon.service import InferenceService
from nnservice.errors import Error, InvalidArgument
from nnservice.memory.pool import storage_error
from nnservice.v1 import side_pb2 as pb

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


async def serve_side_socket(
    service: InferenceService, listener: socket.socket, identify: Callable[[int], Caller]
) -> None:
    """Until it is cancelled. `identify` gives the caller for a uid."""
    listener.setblocking(False)
    while True:
        await _readable(listener)
        try:
            spawn(_serve(service, listener.accept()[0], identify))
        except OSError:
            await asyncio.sleep(0.05)  # out of descriptors


async def _serve(service: InferenceService, connection: socket.socket, identify: Callable[[int], Caller]) -> None:
    """Sending never waits, so a client that lets replies pile up loses its lease, and holds up nobody."""
    with connection, contextlib.suppress(OSError):
        connection.setblocking(False)
        _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        try:
            lease = service.open_lease(identify(uid))
        except Error as error:
            packets.send(connection, pb.SideReply(error=pack_error(error)))
            return
        try:
            packets.send(connection, pb.SideReply(lease=lease.pack()))
            while not lease.closed.is_set():
                await _readable(connection)
                await _answer(service, connection, identify(uid)._replace(lease=lease.token))
        finally:
            service.close_lease(Caller(lease=lease.token))


async def _answer(service: InferenceService, connection: socket.socket, caller: Caller) -> None:
    try:
        request, fds = packets.receive(connection, pb.SideRequest)
    except packets.OutOfDescriptors as error:
        packets.send(connection, pb.SideReply(error=pack_error(storage_error("take the request", error))))
        return
    with contextlib.ExitStack() as passed_on:
        for fd in fds:
            passed_on.callback(close_later, fd)
        call, channels = request.WhichOneof("call"), []
        try:
            if len(fds) != (call == "register_pool"):
                raise InvalidArgument(f"{len(fds)} descriptors came with {call}; only register_pool takes one")
            match call:
                case "register_pool":
                    id_ = await service.register_pool(caller, request.register_pool, fds[0])
                case "release_pool":
                    service.release_pool(caller, id_ := request.release_pool)
                case "open_burst":
                    id_, channel = service.open_burst(caller, request.open_burst)
                    channels.append(passed_on.enter_context(channel).fileno())
                case _:
                    raise InvalidArgument("the request names no call")
            reply = pb.SideReply(id=id_)
        except Error as error:
            reply = pb.SideReply(error=pack_error(error))
        except OSError as error:
            reply = pb.SideReply(error=pack_error(storage_error("take the request", error)))
        packets.send(connection, reply, channels)


async def _readable(source: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source.fileno())
