"""The worker's ends of burst channels: requests become jobs, and answers become packets. See docs/protocols.md."""

import contextlib
import select
import socket
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from nnservice.channel import packets
from nnservice.channel.doorbell import COLLECT_TAG, RING, STATE
from nnservice.channel.packets import MAX_PACKET
from nnservice.errors import Cancelled
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import worker_pb2
from nnservice.worker.job import Job
from nnservice.worker.service import ModelService
from nnservice.worker.threads import Level

_LAST_RING = (1 << 64) - 1
_MAX_NICE = 19
_MAX_BACKLOG = 1 << 20  # bytes of replies that the peer has not taken, past which its requests wait too
_CANCELLED = "the execution was cancelled"


class Channel(ABC):
    """Any thread may call it. The socket closes when the last of them lets go, so its number is not reused early."""

    serial: bool

    def __init__(
        self, burst: worker_pb2.Burst, peer: socket.socket, service: ModelService, closed: Callable[["Channel"], None]
    ) -> None:
        self.id, self.lease, self.relayed, self.nice = burst.id, burst.lease, burst.relayed, burst.nice
        self.fd = peer.fileno()
        self.bell: memoryview | None = None  # the doorbell, while its STATE says that we are watching
        self.rings = 0  # the count of the last ring that was taken
        self.jobs: dict[int, Job] = {}  # the unanswered, by id
        self._socket, self._service, self._on_closed = peer, service, closed
        weakref.finalize(self, peer.close)
        peer.setblocking(False)
        self._lock = threading.RLock()
        self._level: Level | None = None
        self._events = 0  # what its level's epoll watches for
        self._draining = self._shut = self._ended = self._hung_up = self._closed = False

    def open(self) -> None:
        with self._lock:
            self.renice(self.nice)
            self._send(pb.Result(burst=self.id).SerializeToString())
            self._update()

    def renice(self, nice: int) -> None:
        scheduler = self._service.scheduler
        with self._lock, scheduler.lock:
            if not self._closed:
                level = scheduler.level(min(nice, _MAX_NICE))
                assert isinstance(level, Level)
                events = self._events
                self._leave_level()
                self.nice, self._level, level.channels[self.fd] = min(nice, _MAX_NICE), level, self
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
                self._service.interrupt(job, Cancelled(_CANCELLED))
            self._update()
        self._service.flush()

    def stop_watching(self) -> None:
        with self._lock:
            if self.bell is not None:
                self.bell[STATE], self.bell = 0, None

    def take_ring(self, now: int) -> Iterable[Job]:
        """The doorbell's RING has changed."""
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
            packet = self._socket.recv(MAX_PACKET)
        except BlockingIOError:
            return b""
        except OSError:
            packet = b""
        if not packet:
            self._ended = True
            self._update()
        return packet

    def _update(self) -> None:
        """Shut, close or listen, as the state now requires. Hold the lock."""
        if self._closed:
            return
        if self._draining and not self.jobs and not self._shut:  # until then, the peer can still cancel
            self._shut = True
            self._socket.shutdown(socket.SHUT_RD)
        events = self._wanted_events()
        self._listen_for(events)
        if self._ended and not self.jobs and not events:
            self._close()

    def _listen_for(self, events: int) -> None:
        if self._level and events != self._events:
            if not events:
                self._level.epoll.unregister(self.fd)
            else:
                (self._level.epoll.modify if self._events else self._level.epoll.register)(self.fd, events)
            self._events = events

    def _leave_level(self) -> None:
        self.stop_watching()
        self._listen_for(0)
        if level := self._level:
            self._level = None
            del level.channels[self.fd]
            if level.hot is self:
                level.hot = None

    def _close(self) -> None:
        self._closed = True
        self._leave_level()
        self._service.kept.drop(self.id)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
            while self._socket.recv(1):  # closing on unread packets would make the peer lose its unread replies
                pass
        self._on_closed(self)


class SerialChannel(Channel):
    """One execution at a time. A request is a packet, or a ring of the last packet's doorbell."""

    serial = True
    _request = _reply = b""
    _unfenced: bytes | None = None  # a fenced request whose descriptors have not come yet
    _paused = False  # the next packet has come before the answer

    def read(self, now: int) -> Iterable[Job]:
        with self._lock:
            if self.jobs:
                self._paused = True
                self._update()
                return ()
            if self.bell is not None:
                self.stop_watching()
            try:
                job = self._read_job(now)
            except (DecodeError, ConnectionError):
                self._ended, job = True, None
                self._update()
            if job is None:
                return ()
            self.jobs[0] = job
            return (job,)

    def take_ring(self, now: int) -> Iterable[Job]:
        with self._lock:
            if self.bell is None or self.jobs:
                return ()
            if not self.rings + 1 == self.bell[RING] != _LAST_RING or self._draining:
                self.stop_watching()
                return ()
            self.rings += 1
            self.jobs[0] = job = Job(self, 0, self._request, now)
            job.rung = True
            return (job,)

    def answer(self, job: Job, reply: bytes) -> None:
        with self._lock:
            if not job.rung:
                if self._draining and not self._shut:  # before the reply, so that no request can follow it
                    self._shut = True
                    self._socket.shutdown(socket.SHUT_RD)
                self._reply = reply
                if not job.took_every_core:
                    self._start_watching()
                self._send(reply)
            elif self.bell is not None and reply == self._reply and not job.took_every_core:
                self.bell[STATE] = self.rings + 1
            else:
                self._reply = reply
                self.stop_watching()
            self.jobs.clear()
            if self._paused or self._ended or self._draining:
                self._paused = False
                self._update()

    def _read_job(self, now: int) -> Job | None:
        if self._unfenced is not None:
            try:
                fds = packets.receive_packet(self._socket)[1]
            except BlockingIOError:
                return None
            job, self._unfenced = self._with_control(pb.Execution.FromString(self._unfenced), now), None
            job.fences = fds
            return job
        if not (packet := self._receive()):
            return None
        if packet[0] == COLLECT_TAG and self._request:
            ring = pb.Execution.FromString(packet).collect
            if ring == self.rings:
                self._start_watching()
                self._send(self._reply)
                if self._ended:
                    self._update()
                return None
            packet, self.rings = self._request, ring
        else:
            self._request, self.rings = packet, 0
        if self._service.bindings.peek((self.lease, packet)):
            return Job(self, 0, packet, now)
        if not (request := pb.Execution.FromString(packet)).HasField("control"):
            return Job(self, 0, packet, now)
        if request.control.fenced:
            self._unfenced = packet
            return self._read_job(now)
        return self._with_control(request, now)

    def _with_control(self, request: pb.Execution, now: int) -> Job:
        control = pb.Control()
        control.CopyFrom(request.control)
        request.ClearField("control")
        job = Job(self, 0, request.SerializeToString(), now)
        job.apply(control)
        return job

    def _start_watching(self) -> None:
        level = self._level
        if not level or level.hot is not self or level.queue or self._draining or not level.poller.polling:
            return
        binding = self._service.bindings.peek((self.lease, self._request))  # none, if the request has a control
        if binding and (bell := binding.bell) and (rings := bell[RING]) != _LAST_RING:
            bell[STATE] = rings + 1
            self.bell, self.rings = bell, rings

    def _send(self, packet: bytes) -> None:
        try:
            self._socket.send(packet, socket.MSG_NOSIGNAL)
        except OSError:  # the peer has gone, or lets its replies pile up
            self._ended = True

    def _wanted_events(self) -> int:
        return 0 if self._ended or self._paused else select.EPOLLIN


class PipelinedChannel(Channel):
    """Any number of executions at a time, answered in any order."""

    serial = False

    def __init__(
        self, burst: worker_pb2.Burst, peer: socket.socket, service: ModelService, closed: Callable[[Channel], None]
    ) -> None:
        super().__init__(burst, peer, service, closed)
        self._answers = deque[tuple[int, bytes, int, int]]()
        self._backlog = deque[bytes]()  # packets for which the socket had no room
        self._backlog_bytes = 0

    def drain(self) -> None:
        with self._lock:
            if not self._draining and not self._closed:
                self._send(pb.Results(closing=True).SerializeToString())
            super().drain()

    def read(self, now: int) -> Iterable[Job]:
        service = self._service
        with self._lock:
            if self._backlog:
                self._send_backlog()
                self._update()
            if self._backlog_bytes > _MAX_BACKLOG or not (packet := self._receive()):
                return ()
            try:
                request = pb.Executions.FromString(packet)
                pairs = zip(request.id[:], request.execution[:], strict=True)
                jobs = {id_: Job(self, id_, message, now) for id_, message in pairs}
                valid = len(jobs) == len(request.id) and self.jobs.keys().isdisjoint(jobs)
            except (DecodeError, ValueError):
                valid = False
            if valid:
                for id_ in (controls := request.control):
                    if job := jobs.get(id_):
                        job.apply(controls[id_])
                        if job.control:
                            job.nice = min(job.nice + job.control.nice, _MAX_NICE)
                self.jobs |= jobs
        if not valid:
            self.hang_up()
            return ()
        for id_ in request.cancel[:]:
            if known := self.jobs.get(id_):
                service.interrupt(known, Cancelled(_CANCELLED))
            service.kept.take(self.id, id_)
        return jobs.values()

    def answer(self, job: Job, reply: bytes) -> None:
        self._answers.append((job.id, reply, job.queue_ns, job.engine_ns))
        self._service.unsent.add(self._flush)

    def _flush(self) -> None:
        with self._lock:
            if answers := [self._answers.popleft() for _ in range(len(self._answers))]:
                for answer in answers:
                    del self.jobs[answer[0]]
                self._send_answers(answers)
                if self._backlog or self._ended or self._draining:
                    self._update()

    def _send_answers(self, answers: list[tuple[int, bytes, int, int]]) -> None:
        ids, results, queued, engine = zip(*answers, strict=True)
        packet = pb.Results(id=ids, result=results, queue_ns=queued, engine_ns=engine).SerializeToString()
        if len(packet) <= MAX_PACKET or len(answers) == 1:
            self._send(packet)
        else:
            self._send_answers(answers[: len(answers) // 2])
            self._send_answers(answers[len(answers) // 2 :])

    def _send(self, packet: bytes) -> None:
        self._backlog.append(packet)
        self._backlog_bytes += len(packet)
        self._send_backlog()

    def _send_backlog(self) -> None:
        while self._backlog:
            try:
                self._socket.send(self._backlog[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except OSError:
                self._ended = True
            self._backlog_bytes -= len(self._backlog.popleft())

    def _wanted_events(self) -> int:
        reads = not self._ended and self._backlog_bytes <= _MAX_BACKLOG
        return select.EPOLLIN * reads | select.EPOLLOUT * bool(self._backlog and not self._hung_up)
