"""The caller's end of pipelined burst channels, on asyncio. The daemon and the asyncio client both execute by it.

Jobs that are submitted in one turn of the event loop reach the worker in one packet. A pipeline outlives its worker:
when a channel closes it opens another, and repeats the interrupted jobs one at a time, so that only a job that kills a
worker by itself fails.
"""

import asyncio
import contextlib
import itertools
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, Protocol, TypeVar

from google.protobuf.message import DecodeError

from nnservice.channel.layout import Layout
from nnservice.channel.options import DEFAULT_OPTIONS, RunOptions
from nnservice.channel.packets import MAX_PACKET
from nnservice.channel.plans import RequestPlan
from nnservice.channel.staging import NeedsPool, Staging
from nnservice.channel.wire import unpack_error
from nnservice.errors import Cancelled, Error, MissedDeadline, WorkerLost
from nnservice.v1 import execution_pb2 as pb

T = TypeVar("T")

_MAX_ATTEMPTS = 20
_FRAMING = 64  # the most that a job takes of a packet besides its message
_MAX_CANCELS = 1024  # in one packet
# An idle worker gets this many jobs at once, and runs them while the rest of the loop's turn is parsed. Otherwise
# all calls in flight travel as one group, and the daemon and the worker take turns to wait for each other.
_HEAD_START = 8


class Link(Protocol):
    """How a pipeline reaches the daemon's tables."""

    async def add_pool(self, size: int) -> tuple[int, memoryview]:
        """Allocate and register an ashmem pool, and return its id and memory."""

    async def open_burst(self, previous: int) -> socket.socket:
        """A new pipelined channel, whose first packet will say whether it opened."""


class Job:
    """One execution. A subclass sets `plan` and `layout`, and is told the outcome by `finished`."""

    plan: RequestPlan
    layout: Layout
    options: RunOptions = DEFAULT_OPTIONS
    cancelled = False
    queue_ns = engine_ns = 0
    """From the worker, once the job has finished."""

    _id = _attempts = 0
    _alone = False
    _kept_by: "_Channel | None" = None  # the channel whose worker holds results that did not fit

    def finished(self, error: Exception | None) -> None:
        """Called once, when the worker can no longer write the outputs. It must not raise."""
        raise NotImplementedError


class _Channel:
    def __init__(self, connection: socket.socket, burst: int) -> None:
        self.socket, self.burst = connection, burst
        self.jobs: dict[int, Job] = {}
        self.cancels: list[int] = []


class _Closed(NamedTuple):
    """A channel that ended while it had jobs, and the ids of those that the daemon's verdict on it can be about."""

    burst: int = 0
    alone: int = 0
    only: int = 0


class Pipeline:
    def __init__(self, link: Link, staging: Staging) -> None:
        self._link, self._staging = link, staging
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._waiting: list[Job] = []
        self._interrupted = deque[Job]()
        self._repeating: Job | None = None
        self._current: _Channel | None = None  # the one that takes new jobs
        self._channels: set[_Channel] = set()
        self._flush_due = False
        self._connecting: asyncio.Task[None] | None = None
        self._last_closed = _Closed()
        self._timer: asyncio.TimerHandle | None = None
        self._growing: set[asyncio.Task[None]] = set()
        self._allocating = asyncio.Lock()
        self._closed: Exception | None = None

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)
        elif len(self._waiting) == _HEAD_START and (channel := self._current) and not channel.jobs:
            self._send_jobs(channel)

    def cancel(self, job: Job) -> None:
        """The job still ends by `finished`, with its result if this came too late."""
        job.cancelled = True
        for channel in self._channels:
            if job._id in channel.jobs:
                channel.cancels.append(job._id)
                self._flush_soon()
                return
        self._withdraw(job, Cancelled("the execution was cancelled"))

    async def with_memory(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, adding the staging pools that it asks for."""
        async with self._allocating:  # or a hundred callers would each add the pool that all of them lack
            while True:
                try:
                    return attempt()
                except NeedsPool as need:
                    self._staging.add(need, *await self._link.add_pool(need.size))

    def close(self, reason: Exception) -> None:
        """Jobs that a worker has are still answered. All others fail with `reason`, and so do later ones."""
        self._closed = reason
        if self._connecting:
            self._connecting.cancel()
        self._fail_waiting(reason)
        self._current = None
        for channel in [channel for channel in self._channels if not channel.jobs]:
            self._drop(channel)

    def _withdraw(self, job: Job, error: Error) -> None:
        """Fail the job if it is still waiting for a worker."""
        for queue in (self._waiting, self._interrupted):
            if job in queue:
                queue.remove(job)
                self._finish(job, error)
                return

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        for channel in self._channels:
            if channel.cancels and self._send(channel, pb.Executions(cancel=channel.cancels[:_MAX_CANCELS])):
                del channel.cancels[:_MAX_CANCELS]
                self._flush_soon()
        if self._interrupted and not self._repeating:
            self._repeating = self._interrupted.popleft()
            self._waiting.insert(0, self._repeating)
        while self._waiting and (current := self._current) and self._send_jobs(current):
            pass
        if self._waiting or self._interrupted:
            self._wait_for_channel()

    def _send_jobs(self, channel: _Channel) -> bool:
        """Send as many waiting jobs as fit in one packet."""
        packet, ids, messages, size = pb.Executions(), [], [], 0
        for job in self._waiting:
            message = job.layout.message
            size += len(message) + _FRAMING
            if size > MAX_PACKET:
                break
            ids.append(id_ := job._id or next(self._ids))
            job._id = id_
            messages.append(message)
            if job.options is not DEFAULT_OPTIONS or job._alone or job._kept_by:
                control = packet.control[id_]
                control.CopyFrom(job.options.control())
                control.alone, control.deliver = job._alone, job._kept_by is channel
                if control.loop_timeout_ns:  # it is part of what the worker binds
                    limit = pb.Control(loop_timeout_ns=control.loop_timeout_ns)
                    messages[-1] += pb.Execution(control=limit).SerializeToString()
        packet.id.extend(ids)
        packet.execution.extend(messages)
        if sent := self._send(channel, packet):
            channel.jobs.update(zip(ids, self._waiting, strict=False))
            del self._waiting[: len(ids)]
        return sent

    def _send(self, channel: _Channel, packet: pb.Executions) -> bool:
        try:
            channel.socket.send(packet.SerializeToString(), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            self._loop.add_writer(channel.socket, self._writable, channel)
            return False
        except OSError:  # the worker takes no more; its last replies, or its end, are still to be read
            channel.cancels.clear()
            if channel is self._current:
                self._current = None
            return False
        return True

    def _writable(self, channel: _Channel) -> None:
        self._loop.remove_writer(channel.socket)
        self._flush_soon()

    def _read(self, channel: _Channel) -> None:
        try:
            packet = channel.socket.recv(MAX_PACKET)
            results = pb.Results.FromString(packet)
        except BlockingIOError:
            return
        except ConnectionError:
            packet = b""
        except DecodeError:
            channel.socket.shutdown(socket.SHUT_WR)  # which cancels its jobs; we go on reading until its end
            return
        if not packet:
            self._recover(channel)
            return
        jobs = channel.jobs
        for id_, reply, queued, ran in zip(
            results.id[:], results.result[:], results.queue_ns[:], results.engine_ns[:], strict=False
        ):
            if job := jobs.pop(id_, None):
                job.queue_ns, job.engine_ns = queued, ran
                if reply and reply == job.layout.reply and not job._alone and not job.layout.insufficient:
                    job.finished(None)
                else:
                    self._settle(channel, job, reply)
        if results.closing and channel is self._current:
            self._current = None
        if self._closed and not jobs and channel in self._channels:
            self._drop(channel)

    def _settle(self, channel: _Channel, job: Job, reply: bytes) -> None:
        job._kept_by = None
        try:
            complete = job.layout.accept(reply)
            if complete and not job.options.bind_only:
                job.layout.check_outputs()
        except (Error, DecodeError) as error:
            self._finish(job, error if isinstance(error, Error) else Error("the worker's reply is damaged"))
            return
        if job.layout.insufficient:
            job._kept_by = channel
        if complete:
            self._finish(job, None)
        else:
            self._growing.add(task := self._loop.create_task(self._grow(job)))
            task.add_done_callback(self._growing.discard)

    async def _grow(self, job: Job) -> None:
        try:
            job._attempts += 1
            if job._attempts > _MAX_ATTEMPTS:
                raise Error(f"an output outgrew its memory {_MAX_ATTEMPTS} times")
            await self.with_memory(lambda: job.plan.grow(job.layout))
            if job.cancelled:
                raise Cancelled("the execution was cancelled")
        except Exception as error:
            self._finish(job, error)
        else:
            self.submit(job)

    def _finish(self, job: Job, error: Exception | None) -> None:
        if (keeper := job._kept_by) and keeper in self._channels:
            keeper.cancels.append(job._id)
            self._flush_soon()
        if job is self._repeating:
            self._repeating = None
            self._flush_soon()
        job._id = job._attempts = 0
        job._alone, job._kept_by = False, None
        job.finished(error)

    def _drop(self, channel: _Channel) -> None:
        self._channels.remove(channel)
        self._loop.remove_reader(channel.socket)
        self._loop.remove_writer(channel.socket)
        channel.socket.close()
        if channel is self._current:
            self._current = None

    def _recover(self, channel: _Channel) -> None:
        """The channel has ended, so nothing can write the outputs of the jobs that it had."""
        self._drop(channel)
        jobs, now = list(channel.jobs.values()), monotonic()
        if jobs:
            alone = next((job._id for job in jobs if job._alone), 0)
            self._last_closed = _Closed(channel.burst, alone, jobs[0]._id if len(jobs) == 1 else 0)
        for job in jobs:
            job._attempts += 1
            if job.cancelled:
                self._finish(job, Cancelled("the execution was cancelled"))
            elif now >= (job.options.deadline or float("inf")):
                self._finish(job, MissedDeadline("the deadline passed before the execution finished"))
            elif job._attempts >= _MAX_ATTEMPTS:
                self._finish(job, WorkerLost(f"the execution was interrupted {_MAX_ATTEMPTS} times"))
            elif job is self._repeating:
                self._waiting.insert(0, job)
            else:
                job._alone = True
                self._interrupted.append(job)
        self._flush_soon()

    def _wait_for_channel(self) -> None:
        """No worker has the waiting and interrupted jobs, so their deadlines are ours to keep."""
        if self._closed:
            self._fail_waiting(self._closed)
            return
        now, soonest = monotonic(), float("inf")
        for job in [*self._waiting, *self._interrupted]:
            if (deadline := job.options.deadline or float("inf")) > now:
                soonest = min(soonest, deadline)
            else:
                self._withdraw(job, MissedDeadline("the deadline passed before the request was served"))
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(soonest - now, self._flush_soon) if soonest - now < 1e6 else None
        if not self._current and not self._connecting and self._waiting:
            self._connecting = self._loop.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            for _ in range(_MAX_ATTEMPTS):
                closed, self._last_closed = self._last_closed, _Closed()
                try:
                    if channel := await self._open(closed.burst):
                        self._channels.add(channel)
                        self._current = channel
                        self._loop.add_reader(channel.socket, self._read, channel)
                        return
                except (WorkerLost, MissedDeadline) as verdict:
                    if not closed.burst:
                        raise
                    self._blame(closed, verdict)
            raise WorkerLost(f"{_MAX_ATTEMPTS} workers in a row ended before they took the request")
        except Exception as error:
            self._fail_waiting(error)
        finally:
            self._connecting = None
            self._flush_soon()

    def _blame(self, closed: _Closed, verdict: Error) -> None:
        """The daemon says that a job of that channel ended its worker: by crashing it alone, or by overrunning."""
        culprit = closed.alone if isinstance(verdict, WorkerLost) else closed.only
        if self._repeating and self._repeating._id == culprit:
            self._withdraw(self._repeating, verdict)

    async def _open(self, previous: int) -> _Channel | None:
        """None if the worker ended before its greeting."""
        with contextlib.ExitStack() as undo, contextlib.suppress(ConnectionError, DecodeError):
            connection = undo.enter_context(await self._link.open_burst(previous))
            connection.setblocking(False)
            if greeting := await self._loop.sock_recv(connection, MAX_PACKET):
                result = pb.Result.FromString(greeting)
                if result.HasField("error"):
                    raise unpack_error(result.error)
                undo.pop_all()
                return _Channel(connection, result.burst)
        return None

    def _fail_waiting(self, error: Exception) -> None:
        jobs, self._waiting, self._interrupted = [*self._waiting, *self._interrupted], [], deque()
        for job in jobs:
            self._finish(job, error)
