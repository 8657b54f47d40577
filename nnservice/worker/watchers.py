"""What the main thread watches on behalf of jobs: their deadlines and their fences."""

import contextlib
import functools
import select
import threading
from collections.abc import Callable
from time import monotonic_ns

from nnservice.channel import packets
from nnservice.channel.worker_stats import FENCED
from nnservice.errors import Error, InvalidArgument
from nnservice.memory import fences
from nnservice.worker.job import Job
from nnservice.worker.loop import EDGE, Loop, Timer

_NEVER = 1 << 62


class Deadlines:
    """One timer, for the soonest. A job that ends in time costs no system call, since the timer is left to expire."""

    def __init__(self, loop: Loop, expire: Callable[[list[Job]], None]) -> None:
        self._jobs: set[Job] = set()
        self.discard = self._jobs.discard
        self._expire, self._lock = expire, threading.Lock()
        self._soonest, self._timer = _NEVER, Timer()
        loop.watch(self._timer.fd, EDGE, self._scan)

    def add(self, job: Job) -> None:
        self._jobs.add(job)
        if job.deadline < self._soonest:
            self._scan_at(job.deadline)

    def _scan(self) -> None:
        self._soonest = _NEVER  # first, so that a deadline added during the scan sets the timer itself
        now, jobs = monotonic_ns(), list(self._jobs)
        self._scan_at(min((job.deadline for job in jobs if job.deadline > now), default=_NEVER))
        self._expire([job for job in jobs if job.deadline <= now])

    def _scan_at(self, when: int) -> None:
        with self._lock:
            if when < self._soonest:
                self._soonest = when
                self._timer.set(when)


class FenceWatcher:
    """Any thread may call it. Only the main thread watches and closes the fences that jobs wait for."""

    def __init__(self, loop: Loop, words: memoryview) -> None:
        self._loop, self._words = loop, words
        self._jobs: set[Job] = set()

    def watch(self, job: Job, then: Callable[[Error | None], None]) -> None:
        """Call `then`, perhaps more than once, when all the job's fences are signalled or one has failed."""
        self._loop.call_soon(functools.partial(self._watch, job, then))

    def close(self, job: Job) -> None:
        packets.close_all(job.fences[:1])
        self._loop.call_soon(functools.partial(self._close, job))

    def _watch(self, job: Job, then: Callable[[Error | None], None]) -> None:
        def look() -> None:
            try:
                if fences.wait_for(job.fences[1:], timeout=0):
                    then(None)
            except Error as error:
                then(error)

        if job.done:  # it was interrupted, and its fences may be closed already
            return
        self._jobs.add(job)
        self._words[FENCED] = len(self._jobs)
        try:
            for fd in job.fences[1:]:
                with contextlib.suppress(PermissionError):  # a regular file, which is always readable
                    self._loop.watch(fd, select.EPOLLIN | select.EPOLLONESHOT, look)
        except OSError as error:
            then(InvalidArgument(f"cannot wait for a fence: {error.strerror}"))

    def _close(self, job: Job) -> None:
        self._jobs.discard(job)
        self._words[FENCED] = len(self._jobs)
        for fd in job.fences[1:]:
            self._loop.unwatch(fd)
        packets.close_all(job.fences[1:])
