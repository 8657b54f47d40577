"""What both kinds of channel share: being listened to, drained, hung up on and closed."""

import contextlib
import socket
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from nnservice.channel.packets import MAX_PACKET
from nnservice.errors import Cancelled
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import worker_pb2
from nnservice.worker.job import Job
from nnservice.worker.service import ModelService
from nnservice.worker.threads import Level

NEVER_BLOCK = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
MAX_NICE = 19


class Channel(ABC):
    """Any thread may call it. The socket closes when the last of them lets go, so its number is not reused early."""

    eager = False
    """Whether it calls so often that it should be attended."""

    def __init__(
        self, burst: worker_pb2.Burst, peer: socket.socket, service: ModelService, closed: Callable[["Channel"], None]
    ) -> None:
        self.id, self.lease, self.relayed, self.nice = burst.id, burst.lease, burst.relayed, burst.nice
        self.fd = peer.fileno()
        self.jobs: dict[int, Job] = {}  # the unanswered, by id
        self._socket, self._service, self._on_closed = peer, service, closed
        weakref.finalize(self, peer.close)
        self._lock = threading.RLock()
        self._level: Level | None = None
        self._events = 0  # what its level's epoll watches for
        self._draining = self._shut = self._ended = self._hung_up = self._closed = self._attended = False

    def open(self) -> None:
        with self._lock:
            self.renice(self.nice)
            self._send(pb.Result(burst=self.id).SerializeToString())
            self._update()

    def renice(self, nice: int) -> None:
        scheduler = self._service.scheduler
        with self._lock, scheduler.lock:
            if not self._closed:
                level = scheduler.level(min(nice, MAX_NICE))
                assert isinstance(level, Level)
                events = self._events
                self._leave_level()
                self.nice, self._level, level.channels[self.fd] = min(nice, MAX_NICE), level, self
                self._listen_for(events)

    def drain(self) -> None:
        """Answer what has been sent, and then close. The peer's next send fails, and it opens another channel."""
        with self._lock:
            self._draining = True
            self._update()

    def peer_shut_down(self) -> None:
        if not self._shut:  # or it is our own shutdown that epoll has reported
            self.hang_up()

    def hang_up(self) -> None:
        """Cancel everything, and close once it has stopped."""
        with self._lock:
            self._ended = self._hung_up = True
            for job in list(self.jobs.values()):
                self._service.interrupt(job, Cancelled("the execution was cancelled"))
            self._update()
        self._service.flush()

    def attend(self, thread: int) -> Iterable[Job]:
        """Serve a serial channel on this thread while nothing else wants it. Returns a job that must queue, if any."""
        return ()

    @abstractmethod
    def read(self, now: int) -> Iterable[Job]:
        """The socket is ready. Returns the new jobs."""

    @abstractmethod
    def answer(self, job: Job, reply: bytes) -> None: ...

    @abstractmethod
    def _send(self, packet: bytes) -> None: ...

    @abstractmethod
    def _wanted_events(self) -> int: ...

    def _receive(self) -> bytes:
        """A packet, or nothing. Hold the lock."""
        try:
            if self._ended:
                return b""
            packet = self._socket.recv(MAX_PACKET, NEVER_BLOCK)
        except BlockingIOError:
            return b""
        except OSError:
            packet = b""
        if not packet:
            self._end()
        return packet

    def _end(self) -> None:
        """Take no more requests."""
        with self._lock:
            self._ended = True
            self._update()

    def _update(self) -> None:
        """Shut, close or listen, as the state now requires. Hold the lock."""
        if self._closed:
            return
        if self._draining and not self.jobs and not self._shut:  # until then, the peer can still cancel
            self._shut = True
            self._socket.shutdown(socket.SHUT_RD)
        events = self._wanted_events()
        self._listen_for(events)
        if self._ended and not self.jobs and not events and not self._attended:
            self._close()

    def _listen_for(self, events: int) -> None:
        if self._level and events != self._events:
            if not events:
                self._level.epoll.unregister(self.fd)
            else:
                (self._level.epoll.modify if self._events else self._level.epoll.register)(self.fd, events)
            self._events = events

    def _leave_level(self) -> None:
        self._listen_for(0)
        if level := self._level:
            self._level = None
            del level.channels[self.fd]

    def _close(self) -> None:
        self._closed = True
        self._leave_level()
        self._service.kept.drop(self.id)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
            while self._socket.recv(
                1, NEVER_BLOCK
            ):  # closing on unread packets would make the peer lose its unread replies
                pass
        self._on_closed(self)
