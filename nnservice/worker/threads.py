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
from collections import deque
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
_MAX_INBOX = 256  # jobs that have been read and not yet looked at
_ONCE = select.EPOLLIN | select.EPOLLONESHOT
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
        self._inbox = deque[Job]()
        self._mailbox, self._alarm, self._watchdog = Mailbox(), Timer(), Timer()
        self.call_soon = self._mailbox.post
        self.epoll.register(self._mailbox.fd, EDGE)
        self.epoll.register(self._alarm.fd, EDGE)
        self._standby = select.epoll()  # where spare threads wait
        self._standby.register(self.epoll, _ONCE)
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
        ready = {fd for fd, _ in self._standby.poll()}
        with self._lock:
            if self._reader == _NOBODY:
                if self.epoll.fileno() not in ready:
                    return
            elif self._listening or self._watchdog.fd not in ready:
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
        service, inbox = self._service, self._inbox
        scheduler = service.scheduler
        turn_ends = self._set_watchdog(monotonic_ns()) + _TURN
        while not self._retired:
            now, reading = 0, self._reader == me
            if inbox and not reading:
                self._queue_inbox()
            elif inbox:
                # While the only caller waits for each answer, a longer run keeps nobody else waiting.
                most = _TURN if self.hot and self.hot.serial else SHORT_RUN
                if (now := service.run_directly(inbox, me, most, turn_ends)) <= turn_ends:
                    self._queue_inbox()
            elif scheduler.queued and (jobs := scheduler.take(self, me, reading)):
                if jobs[0].binding.cost < SHORT_RUN:
                    now = service.run(jobs)
                else:
                    self._step_aside(me, jobs[0].binding.cost)
                    service.run(jobs)
                    now = turn_ends + 1
            else:
                if service.unsent:
                    service.flush()
                if not reading:
                    return
                turn_ends = self._listen(True) + _TURN
            if now > turn_ends:
                service.flush()
                self._reclaim(me)
                if self._reader == me and (inbox or scheduler.queued):  # what has come since may be more urgent
                    full = len(inbox) >= _MAX_INBOX
                    turn_ends = (self._set_watchdog(monotonic_ns()) if full else self._listen(False)) + _TURN
                elif self._reader == me:
                    turn_ends = self._listen(True) + _TURN
        scheduler.wake()

    def _queue_inbox(self) -> None:
        while self._inbox:
            try:
                job = self._inbox.popleft()
            except IndexError:  # another thread took it
                return
            self._service.submit(job)

    def _step_aside(self, me: int, cost: int) -> None:
        self._service.flush()
        with self._lock:
            self._used = True
            if self._reader == me:
                self._reader = _NOBODY
                self._standby.modify(self.epoll, _ONCE)
                if cost > _TURN:
                    self._watchdog_due = 0
                    self._watchdog.set(0)

    def _reclaim(self, me: int) -> None:
        with self._lock:
            if self._reader == _NOBODY:
                self._become_reader(me)

    def _set_watchdog(self, now: int) -> int:
        if now + _STALL > self._watchdog_due:
            self._watchdog_due, self._used = now + _STALL + _TURN, True
            self._watchdog.set(self._watchdog_due)
        return now

    def _listen(self, wait: bool) -> int:
        """Take in what has come, and return the time. With `wait`, poll or sleep until something has."""
        poller, hot, scheduler = self.poller, self.hot, self._service.scheduler
        bell = hot.bell if hot else None
        events: list[tuple[int, int]] = []
        rung = False
        if wait:
            self._listening, poller.events = True, events
            if self._service.took_every_core:
                self._service.took_every_core = False
            elif scheduler.free == scheduler.slots:  # or we would hold a core that a run can use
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
            self._inbox.extend(hot.take_ring(now))
        for fd, _ in events:
            if channel := self.channels.get(fd):
                if hot and hot is not channel:
                    hot.stop_watching()
                self.hot, self._last_fd = channel if fd == self._last_fd else None, fd
                self._inbox.extend(channel.read(now))
            else:
                self._mailbox.deliver()
        return now
