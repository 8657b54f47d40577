"""Waiting for the next packet of a burst channel: poll while that pays, and sleep when it does not.

Waking a sleeping process costs several times a small model's run, so polling wins on an idle machine. On a busy
one, each `sched_yield` gives away a whole time slice, and polling loses by far more.
"""

import select
import socket
from os import sched_yield
from threading import get_ident
from time import monotonic_ns

from nnservice.memory.packets import MAX_PACKET

_SHORTEST_POLL = 60_000
_LONGEST_POLL = 600_000  # past this, waking up is a small part of the wait
_USELESS_POLL = 5_000
_GLANCES = range(300)  # at a word, between system calls: some 10 microseconds
_LOST_CORE = 400_000  # a yield that takes this long ran someone else
_JUST_AFTER = 150_000
_SHORTEST_REST = 100_000
_CHANCE = 20_000_000  # losses further apart than this are unrelated
_LONGEST_REST = 1_000_000_000

_last_thread = 0


class Receiver:
    def __init__(self, channel: socket.socket, polls: bool) -> None:
        self._recv = channel.recv
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        self.ready = poller.poll
        self._window = _SHORTEST_POLL
        self._rest, self._since, self._expired, self._futile = _SHORTEST_REST, 0, 0, 0
        self._resume = 0 if polls else 1 << 63

    @property
    def polling(self) -> bool:
        """Whether polling is worth trying now. Threads that take turns would only fight for the interpreter's lock."""
        return _last_thread == get_ident() and self._window > _USELESS_POLL and monotonic_ns() >= self._resume

    def poll(self, briefly: bool = False, words: memoryview | None = None, index: int = 0, old: int = 0) -> bool:
        """Whether a packet came, or `words[index]` ceased to be `old`, within the time that polling is worth now."""
        global _last_thread
        thread, other = get_ident(), _last_thread
        _last_thread = thread
        self._since = now = monotonic_ns()
        if thread != other or now < self._resume:
            return False
        ready, end = self.ready, now + (_SHORTEST_POLL if briefly else self._window)
        while now < end:
            if words is None and ready(0):
                return True
            before = now
            sched_yield()  # before any spinning, since the peer may be waiting for this very core
            now = monotonic_ns()
            if now - before > _LOST_CORE:
                self._lose(now)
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
                self._lose(now)
            self._futile = now
        if (waited := now - self._since) < _LONGEST_POLL:
            self._window = min(_SHORTEST_POLL + 2 * waited, _LONGEST_POLL)
        else:
            self._window //= 2
        return packet

    def _lose(self, now: int) -> None:
        """Rest from polling. One loss may be chance; losses that follow each other's rests mean a busy machine."""
        again = now - self._resume < 4 * self._rest + _CHANCE
        self._rest = min(4 * self._rest, _LONGEST_REST) if again else _SHORTEST_REST
        self._resume = now + self._rest
