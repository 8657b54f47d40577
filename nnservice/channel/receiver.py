"""Waiting for the next packet of burst channels: poll while that pays, and sleep when it does not.

Waking a sleeping process costs several times a small model's run. On an idle machine, polling yields the core at
every turn, in case the peer is waiting for it. On a busy one each yield gives away a whole time slice, so polling
keeps the core, and is tried only for short waits. If the peer answers only once it has the core, polling stops.
"""

import select
import socket
from collections.abc import Callable
from os import sched_yield
from threading import get_ident
from time import monotonic_ns

from nnservice.channel.cores import change_core
from nnservice.channel.packets import MAX_PACKET

# Times are nanoseconds.
_SHORTEST_POLL = 60_000
LONGEST_POLL = 600_000  # past this, waking up is a small part of the wait
_LONGEST_SPIN = 240_000  # without yielding; this is the window after a wait of 90 microseconds
_USELESS_POLL = 5_000
_WORD_READS = range(300)  # between system calls: some 10 microseconds
_LOST_CORE = 400_000  # a yield that takes this long ran another process
_JUST_AFTER = 150_000
_SHORTEST_PAUSE = 100_000
_UNRELATED = 10  # losses further apart than this many times their cost are taken for chance
_LONGEST_PAUSE = 250  # times the cost of a loss
_COST_OF_POLLING, _COST_OF_YIELDING = 300_000, 4_000_000  # the time lost when either goes wrong

_last_thread = 0


class _Backoff:
    """Pauses polling or yielding after it has lost time. The pause grows while losses follow each other closely."""

    def __init__(self, cost: int, until: int = 0) -> None:
        self.until, self._cost, self._length = until, cost, _SHORTEST_PAUSE

    def pause(self, now: int) -> None:
        again = now - self.until < _UNRELATED * self._cost
        self._length = min(4 * self._length, _LONGEST_PAUSE * self._cost) if again else _SHORTEST_PAUSE
        self.until = now + self._length


class Poller:
    """Decides how long to poll, from how long the last waits were."""

    longest = LONGEST_POLL
    """Waits that last longer are slept through."""

    def __init__(self, ready: Callable[[int], list[tuple[int, int]]], polls: bool, may_migrate: bool = False) -> None:
        """`ready` is the `poll` method of a poll or epoll object.

        With `may_migrate`, move to another core when a third process competes for this one. Only workers set it.
        """
        self.ready, self._may_migrate = ready, may_migrate
        self.events: list[tuple[int, int]] = []
        """What `ready` last reported."""
        self._window = _SHORTEST_POLL
        self._no_polling = _Backoff(_COST_OF_POLLING, 0 if polls else 1 << 63)
        self._no_yielding = _Backoff(_COST_OF_YIELDING)
        self._since = self._gave_up = self._just_missed = 0

    @property
    def polling(self) -> bool:
        """Whether polling is worth trying now. Threads that take turns would only fight for the interpreter's lock."""
        return monotonic_ns() >= self._no_polling.until and _last_thread == get_ident() and self._window > _USELESS_POLL

    def poll(self, briefly: bool = False, words: memoryview | None = None, index: int = 0, old: int = 0) -> bool:
        """Whether a packet came, or `words[index]` ceased to be `old`, within the time that polling is worth now."""
        global _last_thread
        thread, other = get_ident(), _last_thread
        _last_thread = thread
        self._since = now = monotonic_ns()
        if thread != other or now < self._no_polling.until:
            return False
        ready, yields = self.ready, now >= self._no_yielding.until
        if not yields and self._window > _LONGEST_SPIN:
            return False
        end = now + (_SHORTEST_POLL if briefly else self._window)
        while now < end:
            if words is None and (events := ready(0)):
                self.events = events
                return True
            before = now
            if yields:
                sched_yield()  # before any spinning, since the peer may be waiting for this very core
            now = monotonic_ns()
            if yields and now - before > _LOST_CORE:
                self._no_yielding.pause(now)
                return False
            if words is not None:
                for _ in _WORD_READS:
                    if words[index] != old:
                        return True
                if events := ready(0):
                    self.events = events
                    return True
        self._gave_up = now
        return False

    def woke(self) -> None:
        """Call it after sleeping for a packet."""
        now = monotonic_ns()
        # A packet that comes just after we give up, time and again, is from a peer that needed our core to send it.
        if now - self._gave_up < _JUST_AFTER:
            if now - self._just_missed < 4 * LONGEST_POLL:
                self._no_polling.pause(now)
                if self._may_migrate and now < self._no_yielding.until:
                    change_core()
            self._just_missed = now
        if (waited := now - self._since) < self.longest:
            self._window = min(_SHORTEST_POLL + 2 * waited, self.longest)
        else:
            self._window //= 2


class Receiver(Poller):
    """For one blocking socket."""

    def __init__(self, channel: socket.socket, polls: bool, may_migrate: bool = False) -> None:
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        super().__init__(poller.poll, polls, may_migrate)
        self._recv = channel.recv

    def receive(self, polled: bool = False) -> bytes:
        """The next packet, or nothing at the end. The kernel closes any descriptors that came with it."""
        try:
            if not polled and self.poll():
                return self._recv(MAX_PACKET)
            packet = self._recv(MAX_PACKET)
        except ConnectionError:
            return b""
        self.woke()
        return packet
