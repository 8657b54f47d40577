"""The ordinary burst channel, with its doorbell and fences."""

import select
import socket
import struct
from collections.abc import Callable, Iterable
from time import monotonic_ns

from google.protobuf.message import DecodeError

from nnservice.channel import packets
from nnservice.channel.doorbell import COLLECT_TAG, RING, STATE
from nnservice.channel.receiver import Receiver
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import worker_pb2
from nnservice.worker.channels.base import NEVER_BLOCK, Channel
from nnservice.worker.job import Job
from nnservice.worker.service import ModelService
from nnservice.worker.threads import Level

_LAST_RING = (1 << 64) - 1
_ATTENTION_SPAN = struct.pack("ll", 0, 20_000)  # a timeval, after which an attended channel goes back among the others
_OFTEN, _STREAK = 50_000_000, 3  # ns between requests, and how many such in a row earn a channel a thread
_ANY_TIME = 1 << 62


class SerialChannel(Channel):
    """One execution at a time. A request is a packet, or a ring of the last packet's doorbell."""

    def __init__(
        self, burst: worker_pb2.Burst, peer: socket.socket, service: ModelService, closed: Callable[[Channel], None]
    ) -> None:
        super().__init__(burst, peer, service, closed)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ATTENTION_SPAN)
        self._receiver = Receiver(peer, service.polls, may_migrate=True)
        self._request = self._reply = b""
        self._bell: memoryview | None = None  # the doorbell, while its STATE says that we are watching
        self._ring = 0  # the one that `_reply` answers
        self._awaits_fences = False  # the descriptors of `_request` have not come yet
        self._last_read = self._streak = 0
        self._paused = False  # the next packet has come before the answer

    def read(self, now: int) -> Iterable[Job]:
        with self._lock:
            if self._attended:
                return ()
            if self.jobs:
                self._paused = True
                self._update()
                return ()
            if self._awaits_fences:
                job = self._take_fences(now)
            else:
                job = self._interpret(packet, now) if (packet := self._receive()) else None
            if job is None:
                return ()
            self._streak = self._streak + 1 if now - self._last_read < _OFTEN else 0
            self._last_read, self.eager = now, self._streak >= _STREAK
            self.jobs[0] = job
            return (job,)

    def attend(self, thread: int) -> Iterable[Job]:
        with self._lock:
            self.eager, self._streak = False, 0
            if self.jobs or self._attended or self._awaits_fences or not (level := self._level):
                return ()
            self._attended = True
            self._update()
        try:
            return self._converse(level, thread)
        except BlockingIOError:  # the caller has gone quiet
            return ()
        finally:
            with self._lock:
                self._stop_watching()
                self._attended = False
                self._update()

    def answer(self, job: Job, reply: bytes) -> None:
        if job.rung and self._bell and reply == self._reply and not job.took_every_core:
            self._bell[STATE] = self._ring + 1  # only the attending thread comes here, and it updates the state later
            self.jobs.clear()
            return
        with self._lock:
            self._reply = reply
            if job.rung:
                self._stop_watching()
            else:
                if self._draining and not self._shut:  # before the reply, so that no request can follow it
                    self._shut = True
                    self._socket.shutdown(socket.SHUT_RD)
                if self._attended and not job.took_every_core:
                    self._start_watching()
                self._send(reply)
            self.jobs.clear()
            if self._paused or self._ended or self._draining:
                self._paused = False
                self._update()

    def _converse(self, level: Level, thread: int) -> Iterable[Job]:
        service, scheduler, receiver, polled = self._service, self._service.scheduler, self._receiver, True
        job: Job | None = None
        while self._level is level and not (self._ended or self._draining or self._awaits_fences):
            bell, ring = self._bell, self._ring
            if (
                bell
                and receiver.poll(False, bell, RING, ring)
                and ring + 1 == bell[RING] != _LAST_RING
                and not self._draining
            ):
                self._ring = ring + 1
                if job and job.rung and not job.interruption:  # making a job is a tenth of a tiny model's round trip
                    job.arrived = job.ready = monotonic_ns()
                    job.done = False
                else:
                    job = Job(self, 0, self._request, monotonic_ns(), True)
            else:
                self._stop_watching()
                if not (packet := receiver.receive(polled or bell is not None)):
                    self._ended = True
                    break
                job, polled = self._interpret(packet, monotonic_ns()), False
            if job:
                self.jobs[0] = job
                if self._ended:  # read after that, so that a hang-up either finds the job or is seen here
                    self.jobs.clear()
                    break
                if used := scheduler.acquire(1):
                    answered = service.run_directly(job, thread, _ANY_TIME, used == 1)
                    scheduler.release(False)
                else:
                    answered = service.run_in_turn(job, thread)
                if scheduler.queued:
                    scheduler.wake()
                if not answered:
                    return (job,)
                polled = job.took_every_core
        return ()

    def _interpret(self, packet: bytes, now: int) -> Job | None:
        try:
            if packet[0] != COLLECT_TAG or not self._request:
                self._request, self._ring = packet, 0
            elif (ring := pb.Execution.FromString(packet).collect) == self._ring:
                if self._attended:
                    self._start_watching()
                self._send(self._reply)
                return None
            else:
                packet, self._ring = self._request, ring
            if self._service.bindings.peek((self.lease, packet)):
                return Job(self, 0, packet, now)
            request = pb.Execution.FromString(packet)
        except DecodeError:
            self._end()
            return None
        self._awaits_fences = request.control.fenced
        return self._take_fences(now) if self._awaits_fences else self._job(request, packet, now)

    def _take_fences(self, now: int) -> Job | None:
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            fds = packets.receive_packet(self._socket)[1]
        except BlockingIOError:
            return None
        except OSError:
            self._end()
            return None
        job = self._job(pb.Execution.FromString(self._request), self._request, now)
        job.fences, self._awaits_fences = fds, False
        return job

    def _job(self, request: pb.Execution, packet: bytes, now: int) -> Job:
        if not request.HasField("control"):
            return Job(self, 0, packet, now)
        control = request.control
        request.ClearField("control")  # which leaves `control` as it was
        job = Job(self, 0, request.SerializeToString(), now)
        job.apply(control)
        return job

    def _start_watching(self) -> None:
        binding = self._service.bindings.peek((self.lease, self._request))  # none, if the request has a control
        bell = binding.bell if binding and not self._draining else None
        if bell and self._receiver.polling and (ring := bell[RING]) != _LAST_RING:
            bell[STATE] = ring + 1
            self._bell, self._ring = bell, ring

    def _stop_watching(self) -> None:
        if bell := self._bell:
            bell[STATE], self._bell = 0, None

    def _send(self, packet: bytes) -> None:
        try:
            self._socket.send(packet, NEVER_BLOCK)
        except OSError:  # the peer has gone, or lets its replies pile up
            self._end()

    def _wanted_events(self) -> int:
        return 0 if self._ended or self._paused or self._attended else select.EPOLLIN
