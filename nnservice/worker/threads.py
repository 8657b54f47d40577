"""The threads that read requests and run them: a few for each nice level in use, however many channels it has.

One thread of a level is its reader. It waits for all the level's channels, queues what comes, and runs it itself.
Before a long run it gives up that role, and the next packet, if one comes, wakes a spare thread to take it. Short runs
keep the role, which costs no system call; should one prove long, a timer wakes the spare instead.
"""

import contextlib
import os
import select
import threading
import traceback
from time import monotonic_ns
from typing import TYPE_CHECKING

from nnservice.channel.doorbell import RING
from nnservice.channel.receiver import Poller
from nnservice.channel.worker_stats import MAX_THREADS
from nnservice.worker.job import Job
from nnservice.worker.loop import EDGE, Mailbox, Timer
from nnservice.worker.scheduler import SHORT_RUN

if TYPE_CHECKING:
    from nnservice.worker.channels import Channel
    from nnservice.worker.service import ModelService

_TURN = 1_000_000  # ns of short runs, after which their answers are sent and the channels are read again
_STALL = 2_000_000  # ns for which the reader may be away, at least; at most a turn more
_RINGING = 100_000  # ns for which a doorbell may keep the reader from looking at other channels
_MAX_EVENTS = 64
_NOBODY = -1


class ThreadNumbers:
    """Each thread's place in `worker_stats`."""

    def __init__(self) -> None:
        self.free = list(range(MAX_THREADS))[::-1]
        self.current = threading.local()


class Level:
    def __init__(self, service: "ModelService", nice: int) -> None:
        self.queue: list[Job] = []
        self.channels: dict[int, Channel] = {}  # by descriptor
        self.epoll = select.epoll()
        self.hot: Channel | None = None
        """The channel that sent the last two requests. Only its doorbell is watched."""
        self.poller = Poller(self.epoll.poll, service.polls, may_migrate=True)
        self._service, self._nice = service, nice
        self._mailbox, self._alarm, self._watchdog = Mailbox(), Timer(), Timer()
        self.call_soon = self._mailbox.post
        self.epoll.register(self._mailbox.fd, EDGE)
        self.epoll.register(self._alarm.fd, EDGE)
        self._standby = select.epoll()  # where spare threads wait
        self._standby.register(self.epoll, 0)
        self._standby.register(self._watchdog.fd, EDGE)
        self._lock = threading.Lock()
        self._reader = _NOBODY
        self._threads = self._spares = self._watchdog_due = self._next_look = self._last_fd = 0
        self._listening = self._retired = False
        self._used = True
        self._start_thread()

    def wake(self, when: int = 0) -> None:
        if when:
            self._alarm.set(when)
        else:
            self._mailbox.wake()

    def retire_if_unused(self) -> bool:
        """End the threads if they have had no work since the last call. Hold the scheduler's lock."""
        used, self._used = self._used, False
        if used or self.channels or self.queue or self._mailbox.calls:
            return False
        self._retired, self.hot = True, None
        self._standby.register(self._mailbox.fd, select.EPOLLIN)
        self._mailbox.wake()
        return True

    def _start_thread(self) -> None:
        self._threads += 1
        self._spares += 1
        try:
            threading.Thread(target=self._main, args=[self._service.thread_numbers.free.pop()], daemon=True).start()
        except (IndexError, RuntimeError):  # the others carry on without it
            self._threads -= 1
            self._spares -= 1
            if not self._threads:
                raise

    def _main(self, me: int) -> None:
        numbers = self._service.thread_numbers
        numbers.current.number = me
        try:
            with contextlib.suppress(PermissionError):  # a thread cannot rise above the one that started it
                os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getpid()) + self._nice)
            while not self._retired:
                self._stand_by(me)
            numbers.free.append(me)
        except BaseException:  # its jobs would never be answered, so let the daemon replace the worker
            traceback.print_exc()
            os._exit(1)

    def _stand_by(self, me: int) -> None:
        """Take the reader's role when it is vacant, or its holder is stuck in a run."""
        stalled = False
        if self._reader != _NOBODY:
            stalled = any(fd == self._watchdog.fd for fd, _ in self._standby.poll())
        with self._lock:
            if self._reader != _NOBODY and (self._listening or not stalled):
                return
            self._become_reader(me)
            self._spares -= 1
            if not self._spares and self._threads <= self._service.scheduler.slots:
                self._start_thread()
        self._work(me)
        with self._lock:
            self._spares += 1

    def _become_reader(self, me: int) -> None:
        self._reader = me
        self._standby.modify(self.epoll, 0)

    def _work(self, me: int) -> None:
        """Until there is nothing to run, and another thread is the reader."""
        service = self._service
        take, run, unsent = service.scheduler.take, service.run, service.unsent
        turn_ends, sleep = 0, False
        while not self._retired:
            jobs = take(self, me, self._reader == me)
            if not jobs:
                if unsent:
                    service.flush()
                if self._reader != me:
                    return
                turn_ends, sleep = self._listen(True, sleep) + _TURN, False
            elif jobs[0].binding.cost < SHORT_RUN:
                turn_ends = turn_ends or self._set_watchdog(monotonic_ns()) + _TURN
                if run(jobs) > turn_ends:
                    self._reclaim(me)
                    service.flush()
                    if self._reader == me:
                        turn_ends = self._listen(False, False) + _TURN
            else:
                service.flush()
                with self._lock:
                    if self._reader == me:
                        self._reader = _NOBODY
                        self._standby.modify(self.epoll, select.EPOLLIN | select.EPOLLONESHOT)
                run(jobs)
                service.flush()
                self._reclaim(me)
                turn_ends, sleep, self._used = 0, jobs[0].took_every_core, True
                if self._reader == me and self.queue:  # what has come meanwhile may be more urgent
                    turn_ends = self._listen(False, False) + _TURN
        service.scheduler.wake()

    def _reclaim(self, me: int) -> None:
        with self._lock:
            if self._reader == _NOBODY:
                self._become_reader(me)

    def _set_watchdog(self, now: int) -> int:
        self._watchdog_due, self._used = now + _STALL + _TURN, True
        self._watchdog.set(self._watchdog_due)
        return now

    def _listen(self, wait: bool, sleep: bool) -> int:
        """Take in what has come, and return the time. With `wait`, poll first unless `sleep` says not to."""
        poller, hot, scheduler = self.poller, self.hot, self._service.scheduler
        bell = hot.bell if hot else None
        events: list[tuple[int, int]] = []
        rung = False
        if wait:
            self._listening, poller.events = True, events
            if not sleep and scheduler.free == scheduler.slots:  # or we would hold a core that a run can use
                found = poller.poll(False, bell, RING, hot.rings) if hot and bell else poller.poll()
                rung, events = found and not poller.events, poller.events
            if not rung and not events:
                if hot and bell:
                    hot.stop_watching()
                events = self.epoll.poll(None, _MAX_EVENTS)
                poller.woke()
            self._listening = False
        now = monotonic_ns()
        if now + _STALL > self._watchdog_due:
            self._set_watchdog(now)
        if not wait or (rung and now > self._next_look):
            events, self._next_look = self.epoll.poll(0, _MAX_EVENTS), now + _RINGING
        if rung and hot:
            hot.take_ring(now)
        for fd, _ in events:
            if channel := self.channels.get(fd):
                if hot and hot is not channel:
                    hot.stop_watching()
                self.hot, self._last_fd = channel if fd == self._last_fd else None, fd
                channel.read(now)
            else:
                self._mailbox.deliver()
        return now
