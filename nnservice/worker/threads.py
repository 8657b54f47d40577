"""The threads that read requests and run them: a few for each nice level in use, however many channels it has.

One thread of a level is its reader. It waits for all the level's channels, queues what comes, and runs it itself.
Before a long run it gives up that role, and the next packet, if one comes, wakes a spare thread to take it. Short runs
keep the role, which costs no system call; should one prove long, a timer wakes the spare instead.

A few serial channels that keep calling get a thread each, which is the fastest way to wait for them.
"""

import contextlib
import os
import select
import threading
import traceback
from collections import deque
from time import monotonic_ns
from typing import TYPE_CHECKING

from nnservice.channel.receiver import Poller
from nnservice.channel.worker_stats import MAX_THREADS
from nnservice.worker.job import Job
from nnservice.worker.loop import EDGE, Mailbox, Timer
from nnservice.worker.scheduler import SHORT_RUN

if TYPE_CHECKING:
    from nnservice.worker.channels.base import Channel
    from nnservice.worker.service import ModelService

_TURN = 1_000_000  # ns of short runs, after which their answers are sent and the channels are read again
_STALL = 2_000_000  # ns for which the reader may be away, at least; at most a turn more
_MAX_ATTENDANTS = 4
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
        self._poller = Poller(self.epoll.poll, service.polls, may_migrate=True)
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
        self._threads = self._spares = self._watchdog_due = self._attendants = 0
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
        self._retired = True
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
            if not self._spares and self._threads <= self._service.scheduler.slots + _MAX_ATTENDANTS:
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
            reading, turn_over = self._reader == me, False
            if inbox:
                if not (turn_over := reading and self._run_inbox(me, turn_ends)):
                    self._queue_inbox()
            elif scheduler.queued and (jobs := scheduler.take(self, me, reading)):
                if (cost := jobs[0].binding.cost) >= SHORT_RUN:
                    self._step_aside(me, cost)
                else:
                    self._set_watchdog(monotonic_ns())
                turn_over = service.run(jobs) > turn_ends or cost >= SHORT_RUN
                del jobs  # or they would keep their pools mapped while this thread sleeps
            else:
                service.flush()
                if not reading and not self._reclaim(me):
                    return
                turn_ends = self._listen(me, True) + _TURN
            if turn_over:
                service.flush()
                if self._reclaim(me) and (inbox or scheduler.queued):  # what has come since may be more urgent
                    full = len(inbox) >= _MAX_INBOX
                    turn_ends = (self._set_watchdog(monotonic_ns()) if full else self._listen(me, False)) + _TURN
        scheduler.wake()

    def _run_inbox(self, me: int, until: int) -> bool:
        """Run new jobs without queueing them, for as long as they are short. True if it stopped for lack of time."""
        inbox, scheduler, run = self._inbox, self._service.scheduler, self._service.run_directly
        if not (used := scheduler.acquire(len(inbox))):
            return False
        now = 0
        while inbox and now <= until and not scheduler.queued:
            try:
                job = inbox.popleft()
            except IndexError:  # another thread took it
                break
            if not (now := run(job, me, SHORT_RUN, used == 1 and not inbox)):
                inbox.appendleft(job)
                break
        scheduler.release(False)
        return now > until

    def _attend(self, me: int, channel: "Channel") -> None:
        """Serve only this channel, for as long as it keeps calling, and leave the others to a spare thread."""
        self._attendants += 1
        self._step_aside(me, _STALL)
        self._service.scheduler.wake()
        self._inbox.extend(channel.attend(me))
        self._attendants -= 1
        self._reclaim(me)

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

    def _reclaim(self, me: int) -> bool:
        """Whether this thread is now the reader."""
        with self._lock:
            if self._reader == _NOBODY:
                self._become_reader(me)
            return self._reader == me

    def _set_watchdog(self, now: int) -> int:
        if now + _STALL > self._watchdog_due:
            self._watchdog_due, self._used = now + _STALL + _TURN, True
            self._watchdog.set(self._watchdog_due)
        return now

    def _listen(self, me: int, wait: bool) -> int:
        """Take in what has come, and return the time. With `wait`, poll or sleep until something has."""
        service, poller = self._service, self._poller
        if wait:
            self._listening = True
            idle = not service.took_every_core and service.scheduler.free == service.scheduler.slots
            if idle and poller.poll():  # otherwise polling would hold a core that a run or its caller can use
                events = poller.events
            else:
                events = self.epoll.poll(None, _MAX_EVENTS)
                poller.woke()
            self._listening = service.took_every_core = False
        else:
            events = self.epoll.poll(0, _MAX_EVENTS)
        now = self._set_watchdog(monotonic_ns())
        for fd, _ in events:
            if not (channel := self.channels.get(fd)):
                self._mailbox.deliver()
            elif channel.eager and len(events) == 1 and not self._inbox and self._attendants < _MAX_ATTENDANTS:
                self._attend(me, channel)
                now = self._set_watchdog(monotonic_ns())
            else:
                self._inbox.extend(channel.read(now))
        return now
