"""Waiting for the next packet of a burst channel: poll while that pays, and sleep when it does not.

Waking a sleeping process costs several times a small model's run. On an idle machine, polling yields the core at
every turn, in case the peer is waiting for it. On a busy one each yield gives away a whole time slice, so polling
keeps the core, and is tried only for short waits. If the peer answers only once it has the core, polling stops.
"""

import select
import socket
from os import sched_yield
from threading import get_ident
from time import monotonic_ns

from nnservice.channel.cores import change_core
from nnservice.channel.packets import MAX_PACKET

_SHORTEST_POLL = 60_000
_LONGEST_POLL = 600_000  # past this, waking up is a small part of the wait
_LONGEST_SPIN = 240_000  # without yielding; this is the window after a wait of 90 microseconds
_USELESS_POLL = 5_000
_GLANCES = range(300)  # at a word, between system calls: some 10 microseconds
_LOST_CORE = 400_000  # a yield that takes this long ran someone else
_JUST_AFTER = 150_000
_SHORTEST_REST = 100_000
_CHANCE = 10  # losses further apart than this many times their cost are unrelated
_LONGEST_REST = 250  # times the cost of a loss
_COST_OF_POLLING, _COST_OF_YIELDING = 300_000, 4_000_000  # when it loses

_last_thread = 0


class _Rest:
    """A pause in something that has lost time. One loss may be chance; those that follow each other's rests are not."""

    def __init__(self, cost: int, until: int = 0) -> None:
        self.until, self._cost, self._length = until, cost, _SHORTEST_REST

    def take(self, now: int) -> None:
        again = now - self.until < _CHANCE * self._cost
        self._length = min(4 * self._length, _LONGEST_REST * self._cost) if again else _SHORTEST_REST
        self.until = now + self._length


class Receiver:
    def __init__(self, channel: socket.socket, polls: bool, moves: bool = False) -> None:
        """One that `moves` leaves a core that it shares with both its peer and a stranger. Only ours do."""
        self._recv, self._moves = channel.recv, moves
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        self.ready = poller.poll
        self._window = _SHORTEST_POLL
        self._from_polling = _Rest(_COST_OF_POLLING, 0 if polls else 1 << 63)
        self._from_yielding = _Rest(_COST_OF_YIELDING)
        self._since = self._expired = self._futile = 0

    @property
    def polling(self) -> bool:
        """Whether polling is worth trying now. Threads that take turns would only fight for the interpreter's lock."""
        awake = monotonic_ns() >= self._from_polling.until
        return awake and _last_thread == get_ident() and self._window > _USELESS_POLL

    def poll(self, briefly: bool = False, words: memoryview | None = None, index: int = 0, old: int = 0) -> bool:
        """Whether a packet came, or `words[index]` ceased to be `old`, within the time that polling is worth now."""
        global _last_thread
        thread, other = get_ident(), _last_thread
        _last_thread = thread
        self._since = now = monotonic_ns()
        if thread != other or now < self._from_polling.until:
            return False
        ready, yields = self.ready, now >= self._from_yielding.until
        if not yields and self._window > _LONGEST_SPIN:
            return False
        end = now + (_SHORTEST_POLL if briefly else self._window)
        while now < end:
            if words is None and ready(0):
                return True
            before = now
            if yields:
                sched_yield()  # before any spinning, since the peer may be waiting for this very core
            now = monotonic_ns()
            if yields and now - before > _LOST_CORE:
                self._from_yielding.take(now)
                return False
            if words is not None:
                for _ in _GLANCES:
                    if words[index] != old:
                        return True
                if ready(0):
                    return True
        self._expired = now
        return False

    def receive(self, polled: bool = False) -> bytes:
        """The next packet, or nothing at the end. The kernel closes any descriptors that came with it."""
        try:
            if not polled and self.poll():
                return self._recv(MAX_PACKET)
            packet = self._recv(MAX_PACKET)
        except ConnectionError:
            return b""
        now = monotonic_ns()
        # A packet that comes just after we give up, time and again, is from a peer that needed our core to send it.
        if now - self._expired < _JUST_AFTER:
            if now - self._futile < 4 * _LONGEST_POLL:
                self._from_polling.take(now)
                if self._moves and now < self._from_yielding.until:
                    change_core()
            self._futile = now
        if (waited := now - self._since) < _LONGEST_POLL:
            self._window = min(_SHORTEST_POLL + 2 * waited, _LONGEST_POLL)
        else:
            self._window //= 2
        return packet
