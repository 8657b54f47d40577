"""The burst channel that the daemon and asyncio clients use."""

import select
import socket
from collections import deque
from collections.abc import Callable, Iterable

from google.protobuf.message import DecodeError

from nnservice.channel.packets import MAX_PACKET
from nnservice.errors import Cancelled
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import worker_pb2
from nnservice.worker.channels.base import MAX_NICE, NEVER_BLOCK, Channel
from nnservice.worker.job import Job
from nnservice.worker.service import ModelService

_MAX_BACKLOG = 1 << 20  # bytes of replies that the peer has not taken, past which its requests wait too


class PipelinedChannel(Channel):
    """Any number of executions at a time, answered in any order."""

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
                            job.nice = min(job.nice + job.control.nice, MAX_NICE)
                self.jobs |= jobs
        if not valid:
            self.hang_up()
            return ()
        for id_ in request.cancel[:]:
            if known := self.jobs.get(id_):
                service.interrupt(known, Cancelled("the execution was cancelled"))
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
                self._socket.send(self._backlog[0], NEVER_BLOCK)
            except BlockingIOError:
                return
            except OSError:
                self._ended = True
            self._backlog_bytes -= len(self._backlog.popleft())

    def _wanted_events(self) -> int:
        reads = not self._ended and self._backlog_bytes <= _MAX_BACKLOG
        return select.EPOLLIN * reads | select.EPOLLOUT * bool(self._backlog and not self._hung_up)
