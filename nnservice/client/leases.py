"""The two ways in which a client holds a lease: on the side socket, or in a gRPC call that stays open."""

import asyncio
import select
import socket
from collections import deque
from collections.abc import Sequence

from nnservice.channel import packets
from nnservice.channel.wire import SIDE_SUFFIX, pack_error, unpack_error
from nnservice.client import background
from nnservice.client.stub import Stub
from nnservice.errors import Error, PermissionDenied, ResourceExhausted, Unavailable
from nnservice.v1 import service_pb2
from nnservice.v1 import side_pb2 as pb

_Reply = tuple[pb.SideReply, socket.socket | None]


class SideLease:
    """Requests go one at a time, because the daemon hangs up on a client that lets replies pile up."""

    token = ""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        background.sockets.add(self._socket)
        self._queue = deque[tuple[pb.SideRequest, Sequence[int], asyncio.Future[_Reply]]]()
        self._awaited: asyncio.Future[_Reply] | None = None
        self.alive = True

    async def open(self, path: str) -> None:
        try:
            self._socket.setblocking(False)
            self._socket.connect(path + SIDE_SUFFIX)
        except PermissionError:
            raise PermissionDenied(f"this user may not open {path + SIDE_SUFFIX!r}; join its group") from None
        except OSError as error:
            raise Unavailable(error.strerror or str(error)) from None
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._awaited = self._loop.create_future()
        self.token = _checked(await self._awaited)[0].lease.token

    async def call(self, request: pb.SideRequest, fds: Sequence[int] = ()) -> socket.socket | None:
        """The channel that came with the reply, if any."""
        return _checked(await self.post(request, fds))[1]

    def post(self, request: pb.SideRequest, fds: Sequence[int] = ()) -> asyncio.Future[_Reply]:
        self._queue.append((request, fds, reply := self._loop.create_future()))
        self._send_next()
        return reply

    def close(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._answer(_failed(Unavailable("the daemon closed its side socket")))

    def _send_next(self) -> None:
        while self._queue and not self._awaited:
            request, fds, reply = self._queue.popleft()
            if reply.cancelled():  # its descriptors may be closed by now
                continue
            if not self.alive:
                reply.set_result(_failed(Unavailable("the daemon closed its side socket")))
                continue
            self._awaited = reply
            try:
                packets.send(self._socket, request, fds)
            except OSError:
                self.close()

    def _read(self) -> None:
        try:
            reply, fds = packets.receive(self._socket, pb.SideReply)
        except BlockingIOError:
            return
        except OSError:
            poller = select.poll()
            poller.register(self._socket, select.POLLRDHUP)
            if poller.poll(0):
                self.close()
            else:  # the kernel dropped the reply's descriptor
                self._answer(_failed(ResourceExhausted("cannot open a channel: Too many open files")))
            return
        if channel := packets.adopt(fds[0]) if fds else None:
            background.sockets.add(channel)
        self._answer((reply, channel))

    def _answer(self, reply: _Reply) -> None:
        awaited, self._awaited = self._awaited, None
        if awaited and not awaited.done():
            awaited.set_result(reply)
        elif reply[1]:
            reply[1].close()
        self._send_next()


def _failed(error: Error) -> _Reply:
    return pb.SideReply(error=pack_error(error)), None


def _checked(reply: _Reply) -> _Reply:
    if reply[0].HasField("error"):
        raise unpack_error(reply[0].error)
    return reply


class HeldLease:
    """No thread reads its call after the first answer, so it counts as alive until no replica is found to know it."""

    token = ""
    alive = True

    def __init__(self, stub: Stub) -> None:
        self._call = stub.hold("HoldLease")

    async def open(self) -> None:
        if not (answer := await background.in_thread(self._call.first_reply, stop=self.close)):
            raise Unavailable("the daemon ended the lease")
        self.token = service_pb2.Lease.FromString(answer).token

    def close(self) -> None:
        self.alive = False
        self._call.close()
