"""The two ways in which this client holds a lease: on the side socket, or in a gRPC call that stays open."""

import select
import socket
import threading
from collections.abc import Sequence

from nnservice.channel import packets
from nnservice.channel.burst import time_left
from nnservice.channel.wire import SIDE_SUFFIX, unpack_error
from nnservice.client.stub import Stub
from nnservice.errors import PermissionDenied, Unavailable
from nnservice.memory import fences
from nnservice.v1 import service_pb2
from nnservice.v1 import side_pb2 as pb


class SideLease:
    def __init__(self, path: str, patience: float) -> None:
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._unanswered = 1
        try:
            self._socket.settimeout(patience)
            self._socket.connect(path + SIDE_SUFFIX)
            self.token = self._take_reply()[0].lease.token
            self._socket.settimeout(None)
        except BaseException as error:
            self._socket.close()
            if isinstance(error, PermissionError):
                raise PermissionDenied(f"this user may not open {path + SIDE_SUFFIX!r}; join its group") from None
            if isinstance(error, OSError):
                raise Unavailable(error.strerror or str(error)) from None
            raise

    @property
    def alive(self) -> bool:
        if self._socket.fileno() < 0:
            return False
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return not poller.poll(0)

    def call(self, request: pb.SideRequest, fds: Sequence[int] = (), deadline: float | None = None) -> list[int]:
        """The descriptors that came with the reply."""
        with self._lock:
            try:
                packets.send(self._socket, request, fds)
                self._unanswered += 1
                while True:
                    while not fences.has_ended(self._socket.fileno(), time_left(deadline)):
                        pass
                    if self._unanswered == 1:
                        return self._take_reply()[1]
                    # A deadline or a KeyboardInterrupt left this one behind.
                    packets.close_all(packets.receive_packet(self._socket)[1])
                    self._unanswered -= 1
            except OSError as error:
                raise Unavailable(error.strerror or str(error)) from None

    def close(self) -> None:
        self._socket.close()

    def _take_reply(self) -> tuple[pb.SideReply, list[int]]:
        try:
            reply, fds = packets.receive(self._socket, pb.SideReply)
        except OSError:
            self._unanswered = 0
            raise
        self._unanswered -= 1
        if reply.HasField("error"):
            raise unpack_error(reply.error)
        return reply, fds


class HeldLease:
    def __init__(self, stub: Stub, patience: float) -> None:
        self._call = stub.methods["HoldLease"](service_pb2.Empty(), metadata=stub.metadata())
        # The call cannot have a deadline, but its first answer must.
        timer = threading.Timer(patience, self._call.cancel)
        timer.start()
        try:
            self.token: str = next(self._call).token
        finally:
            timer.cancel()

    @property
    def alive(self) -> bool:
        return not self._call.done()

    def close(self) -> None:
        self._call.cancel()
